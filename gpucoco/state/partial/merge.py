"""An evaluator's state on the host, image by image, and the merging of several."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.data import padding
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import PartialFormatMismatch, PartialPartitionOverlap, option
from gpucoco.profiling import stage
from gpucoco.state.images import ImageRules

HostTable = dict[str, NDArray[Any]]
_OWN_IDS = "If each rank numbers its own images, give ids that are unique across the ranks"


@dataclass
class Contents:
    """Each table's rows are grouped by image, in the order of `images`. `counts` stands in for the `image` column."""

    images: NDArray[np.int32]  # The indices of the images given.
    image_ids: Sequence[Id] | None  # By index, if ids came with the batches.
    counts: dict[str, NDArray[np.int64]]  # For each table, each image's number of rows.
    tables: dict[str, HostTable]
    duplicates_dropped: int
    rank_id: int | None = None

    @cached_property
    def row_starts(self) -> dict[str, NDArray[np.int64]]:
        """For each table, the first row of each image, and then the number of rows."""
        return {table: np.append(0, np.cumsum(counts)) for table, counts in self.counts.items()}


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> list[slice]:
    """The row ranges of some images, with neighbours joined."""
    ends = (starts + counts)[counts > 0]
    starts = starts[counts > 0]
    if not len(starts):
        return [slice(0, 0)]
    breaks = starts[1:] != ends[:-1]
    return list(map(slice, starts[np.append(True, breaks)].tolist(), ends[np.append(breaks, True)].tolist()))


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _extents(image: NDArray[np.int32], images: NDArray[np.int32]) -> NDArray[np.int64]:
    """[2, images]: the first row of each image, and the row after its last."""
    starts = np.flatnonzero(np.append(True, image[1:] != image[:-1])[: len(image)])
    extents = np.zeros((2, len(images)), np.int64)
    extents[:, np.searchsorted(images, image[starts])] = starts, np.append(starts, len(image))[1:]
    return extents


def group_by_image(
    tables: dict[str, HostTable], images: NDArray[np.int32], owned_rows: Mapping[str, tuple[str, str]]
) -> tuple[dict[str, NDArray[np.int64]], dict[str, HostTable]]:
    """`counts` and `tables` of `Contents`, given that each image's rows are together and that `images` ascends."""
    extents = {table: _extents(columns["image"], images) for table, columns in tables.items() if "image" in columns}
    for table in owned_rows.keys() & tables.keys():
        owner, column = owned_rows[table]
        extents[table] = np.append(0, np.cumsum(tables[owner][column], dtype=np.int64))[extents[owner]]
    counts = {}
    grouped = {}
    for table, (starts, ends) in extents.items():
        counts[table] = ends - starts
        runs = _runs(starts, counts[table])
        columns = {name: column for name, column in tables[table].items() if name != "image"}
        grouped[table] = {name: _joined([column[run] for run in runs]) for name, column in columns.items()}
    return counts, grouped


def _shared_indices(
    parts: Sequence[Contents], listed: Ids | None
) -> tuple[list[NDArray[Any]], Sequence[Id] | None, int]:
    """Each part's images in one numbering, the ids that it stands for if the parts brought any, and its size."""
    if listed is not None:
        return [part.images for part in parts], None, len(listed)
    with_ids = {part.image_ids is not None for part in parts if len(part.images)}
    if len(with_ids) > 1:
        raise PartialFormatMismatch("some partials have image ids and some do not; give ids on every rank or on none")
    if with_ids == {True}:
        index: dict[Id, int] = {}
        indices = [
            np.array([index.setdefault(id, len(index)) for id in part.image_ids or ()], np.int32) for part in parts
        ]
        return indices, list(index), len(index)
    firsts = [0, *itertools.accumulate(len(part.images) for part in parts)]
    return [part.images + first for part, first in zip(parts, firsts, strict=False)], None, firsts[-1]


@dataclass
class Merge:
    """Which rows of which parts make up the union. Nothing is copied until `contents` is called."""

    parts: Sequence[Contents]
    kept: list[NDArray[np.bool_]]  # For each part, which of its images are kept.
    images: NDArray[np.int32]
    image_ids: Sequence[Id] | None

    def counts(self) -> dict[str, NDArray[np.int64]]:
        """For each table, the number of rows of each image that is kept."""
        pairs = list(zip(self.parts, self.kept, strict=True))
        return {
            table: np.concatenate([part.counts[table][kept] for part, kept in pairs]) for table in self.parts[0].counts
        }

    @stage("merge")
    def contents(self) -> Contents:
        """Copies the rows that are kept, part after part."""
        tables = {table: self._table(table, columns) for table, columns in self.parts[0].tables.items()}
        dropped = sum(
            part.duplicates_dropped + int((~kept).sum()) for part, kept in zip(self.parts, self.kept, strict=True)
        )
        return Contents(self.images, self.image_ids, self.counts(), tables, dropped)

    def _table(self, table: str, names: Mapping[str, object]) -> HostTable:
        kept_runs: dict[str, list[NDArray[Any]]] = {name: [] for name in names}
        last_id = 0
        for part, kept in zip(self.parts, self.kept, strict=True):
            counts = part.counts[table]
            columns = part.tables[table]
            if "id" in columns:  # Each part numbered its rows from 1.
                columns = {**columns, "id": columns["id"] + last_id}
                last_id = int(columns["id"].max(initial=last_id))
            runs = [slice(None)] if kept.all() else _runs((np.cumsum(counts) - counts)[kept], counts[kept])
            for name, column in columns.items():
                kept_runs[name] += [column[run] for run in runs]
        return {name: np.concatenate(columns) for name, columns in kept_runs.items()}


def plan_merge(
    parts: Sequence[Contents], rules: ImageRules, identifying: Mapping[str, Sequence[str]], only_padding: bool
) -> Merge:
    """Lowest rank first. An image in two parts is an error, unless the rules keep its first copy.

    Even then the copies must have the same ground truth. With `only_padding`, no more may have other detections than
    a sampler's padding explains. Exact copies lose nothing, however many.
    `identifying` has the table of each side, and the columns in which copies are compared.
    """
    predictions, ground_truth = identifying
    parts = sorted(parts, key=lambda part: (part.rank_id is None, part.rank_id or 0))
    indices, ids, count = _shared_indices(parts, rules.listed)
    owner = np.full(count, -1)  # The part that has each image's first copy.
    position = np.zeros(count, np.int64)  # That copy's position in its part.
    kept = []
    other_detections = 0
    for number, (part, images) in enumerate(zip(parts, indices, strict=True)):
        kept.append(owner[images] < 0)
        for repeat in np.flatnonzero(~kept[-1]).tolist():
            image = images[repeat]
            first = parts[owner[image]]
            copies = (first, int(position[image])), (part, repeat)
            if not rules.keep_first:
                advice = f". Shard the images without repeats, or pass {option('duplicates', 'first')}"
            elif ground_truth in part.tables and _differ(copies, ground_truth, identifying[ground_truth]):
                advice = f", with other ground truth in each. {_OWN_IDS}"
            else:
                other_detections += only_padding and _differ(copies, predictions, identifying[predictions])
                continue
            id = (ids or (rules.listed.values if rules.listed else ()))[image]
            raise PartialPartitionOverlap(
                f"image {id!r} is in the partials of both rank {first.rank_id} and rank {part.rank_id}{advice}"
            )
        owner[images[kept[-1]]] = number
        position[images[kept[-1]]] = np.flatnonzero(kept[-1])
    given = sum(map(len, indices))
    if not padding.could_be_padding(other_detections, given, len(parts)):
        raise PartialPartitionOverlap(
            f"{other_detections:,} of the ranks' {given:,} images repeat the id of another rank's image but have other "
            f"{predictions}, which is more than a sampler's padding explains. {_OWN_IDS}"
        )
    images = np.concatenate([images[mask] for images, mask in zip(indices, kept, strict=True)]).astype(np.int32)
    return Merge(parts, kept, images, ids)


def _differ(copies: Sequence[tuple[Contents, int]], table: str, names: Sequence[str]) -> bool:
    """Whether two copies of an image, each a part and a position in it, differ in these columns, order aside."""
    rows = []
    for part, position in copies:
        own = slice(*part.row_starts[table][position : position + 2])
        rows.append(sorted(zip(*(part.tables[table][name][own].tolist() for name in names), strict=True)))
    return rows[0] != rows[1]

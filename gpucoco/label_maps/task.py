"""The way of a batch of label maps into the store, as far as semantic and panoptic segmentation share it.

The device counts the pixels of each pair of labels. Those counts, a few hundred for an image, come to the host, where
they are checked and made into the rows of the table "counts". The table "images" has a row for each image.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Table
from gpucoco.data.batches import Batch
from gpucoco.data.encoding import to_json
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.errors import option
from gpucoco.label_maps.maps import LABEL_LIMIT, DeviceMaps, MapBatch
from gpucoco.label_maps.pairs import PairCount, Pairs
from gpucoco.state.images import ImageRules
from gpucoco.state.partial.format import Count, PartialRules, StoredTable, between, require
from gpucoco.state.partial.merge import Contents, HostTable
from gpucoco.state.store import ColumnTypes, Schema, row_bytes
from gpucoco.state.task import Task

_INDEX = np.dtype(np.int32)
_MOST_DEFERRED_PAIRS = 1 << 22  # of a batch's room. Their tables take 40 bytes each, or up to twice that.


@dataclass
class Progress:
    """Shared by an epoch's states."""

    room: int = 256  # An image had room for so many pairs in the last batch.


class Header(msgspec.Struct, forbid_unknown_fields=True):
    """What must agree before partials can be merged, and the rank that orders them."""

    task: str
    settings: bytes  # JSON
    dataset_hash: None
    params_hash: str
    rank_id: Count | None


class MapPartials(PartialRules):
    version = 1
    needs_ranks = False

    def __init__(self, task: MapTask) -> None:
        self.task_name = task.name
        self.owned_rows = {}
        self.identifying_columns = {"counts": [*task.columns], "images": ["fingerprint"]}
        self._schema = task.schema
        self._limits = task.limits()
        self._settings = bytes(to_json(task.settings()))

    def header(self, rank_id: int | None) -> Header:
        return Header(self.task_name, self._settings, None, xxhash.xxh3_128_hexdigest(self._settings), rank_id)

    def schema_of(self, theirs: Header, ours: Header) -> Schema:
        msgspec.json.decode(theirs.settings, type=dict)
        return self._schema

    def upgrade(self, version: int, tables: dict[str, StoredTable]) -> None:
        """Every version has the same columns."""

    def check_rows(self, contents: Contents, theirs: Header, ours: Header) -> None:
        require((contents.counts["images"] == 1).all(), "images")
        if theirs.params_hash == ours.params_hash:  # Any other partial is refused later, with a better cause.
            for name, (low, end) in self._limits.items():
                require(between(contents.tables["counts"][name], low, end), f"{name} values")

    def other_params(self, theirs: Header, ours: Header) -> str:
        given, own = msgspec.json.decode(theirs.settings), msgspec.json.decode(ours.settings)
        differing = [name for name in own if given.get(name) != own[name]]
        return "; ".join(f"its {name} is {given.get(name)!r:.80}, not {own[name]!r:.80}" for name in differing)


class MapTask(Task):
    """The sides are the predictions and the targets, as `MapBatch`."""

    name: ClassVar[str]
    columns: ClassVar[ColumnTypes]  # of the table "counts", beside `image`
    has_rims = False
    side_tables = "counts", "images"
    headings: Mapping[str | None, str] = {None: "counts"}
    allows_non_finite = False

    def __init__(self, backend: Backend, keep_first: bool) -> None:
        self.backend = backend
        self.schema = {
            "counts": {"image": _INDEX, **self.columns},
            "images": {"image": _INDEX, "fingerprint": np.dtype(np.uint64)},
        }
        self.images = ImageRules(None, None, None, keep_first, _read_sizes)

    @property
    def partials(self) -> MapPartials:
        return MapPartials(self)

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Whatever decides the rows."""

    @abstractmethod
    def limits(self) -> Mapping[str, tuple[float, float]]:
        """The lowest value of some columns, and a value above their highest."""

    @abstractmethod
    def maps(self, predictions: BatchReader, targets: BatchReader) -> tuple[DeviceMaps, DeviceMaps]:
        """The predicted and the true labels to count."""

    @abstractmethod
    def most_labels(self, side: MapBatch) -> int | None:
        """How many labels a good image of this side can have, if that is known."""

    @abstractmethod
    def tally(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> HostTable:
        """The batch's rows, image by image, with each one's `slot`. Raises for labels that cannot be scored."""

    def constant_arrays(self) -> Iterable[tuple[str, Array]]:
        return ()

    def start(self, contents: Contents | None) -> tuple[Progress, int]:
        return Progress(), 0

    def can_defer(self, batch: Batch) -> bool:
        assert isinstance(batch, MapBatch)
        labels = self.most_labels(batch)
        if labels is None or labels**2 * np.size(batch.counts) > _MOST_DEFERRED_PAIRS:  # type: ignore[arg-type]
            return not self.backend.is_asynchronous
        return all(map(self.backend.can_hand_back, batch.parts))

    def read(
        self,
        progress: Progress,
        sides: Sequence[BatchReader],
        slot_images: Sequence[Array],
        destinations: Sequence[DeviceBatch] | None,
        never_wait: bool,
    ) -> tuple[list[DeviceBatch], Later | None]:
        batches: list[MapBatch] = [side.detached().batch for side in sides]  # type: ignore[misc]
        predictions, targets = self.maps(*sides)
        for slot in np.flatnonzero((predictions.sizes != targets.sizes).any(axis=1))[:1].tolist():
            sizes = ("{} high and {} wide".format(*maps.sizes[slot]) for maps in (predictions, targets))
            raise batches[0].image_error(slot, "it is {}, but its target is {}. Resize it to that".format(*sizes))

        def launched(room: int) -> PairCount:
            return PairCount(self.backend, targets, predictions, room, self.has_rims)

        if never_wait:  # There can be no second try, so there must be room for every pair of good labels.
            count = launched((self.most_labels(batches[0]) or 0) * (self.most_labels(batches[1]) or 0))
            nbytes = count.nbytes + len(targets.rows) * count.room * row_bytes(self.schema["counts"])
            return [], Later([*count.awaited, slot_images[1]], lambda got: self._sides(count, got, batches), nbytes)
        while True:
            count = launched(progress.room)
            got = self.backend.download_all([*count.awaited, slot_images[1]])
            if not len(count.overflowed(got)):
                break
            progress.room *= 4
        if 8 * got[0][:-1].max() < progress.room > Progress.room:
            progress.room //= 2
        return [], Later([], lambda _: self._sides(count, got, batches), int(got[0][-1]) * row_bytes(self.columns))

    def _sides(self, count: PairCount, got: Sequence[NDArray[Any]], batches: Sequence[MapBatch]) -> list[DeviceBatch]:
        pairs = count.pairs(got)
        for batch, labels in zip(batches, (pairs.predicted, pairs.target), strict=True):
            if (is_bad := labels >> self.has_rims == -LABEL_LIMIT).any():
                problem = f"it has a value that is no whole number within ±{LABEL_LIMIT:,}, and so is no label"
                raise batch.image_error(int(pairs.slot[is_bad.argmax()]), problem)
        for slot in count.overflowed(got)[:1].tolist():
            self.check_labels(pairs, *batches)
            problem = f"it has too many labels for {option('checks', 'deferred')}. List every segment"
            raise batches[1].image_error(slot, problem)
        rows = self.tally(pairs, *batches)
        image = got[-1]
        rows["image"] = image[rows["slot"]]
        is_kept = rows["image"] >= 0
        counts = {name: rows[name][is_kept].astype(dtype) for name, dtype in self.schema["counts"].items()}
        images = {"image": image[image >= 0], "fingerprint": _fingerprints(pairs, len(image))[image >= 0]}
        upload = self.backend.upload
        return [DeviceBatch({name: upload(column) for name, column in table.items()}) for table in (counts, images)]

    def check_labels(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> None:
        """Raises for a bad label among some of a batch's pairs."""

    def scores_without_waiting(self, sides: Sequence[DeviceBatch]) -> bool:
        return True

    def demote_non_finite(self, predictions: DeviceBatch, rows: int) -> int:
        return 0

    def score(
        self,
        progress: Progress,
        sides: Sequence[DeviceBatch],
        *,
        image_count: int,
        notes: int,
        reserve: Callable[[Mapping[str, int]], None],
    ) -> tuple[Mapping[str, Table], Progress]:
        reserve({})  # Only now is it known how many rows the sides have.
        return {table: side.columns for table, side in zip(self.side_tables, sides, strict=True)}, progress


def _read_sizes(targets: BatchReader) -> list[NDArray[np.int64]]:
    """A repeat is told from another image by its size, which is known before any pixel is read."""
    maps = targets.batch.masks
    shapes = [part.shape for part in maps] if isinstance(maps, list) else [maps.shape[1:]] * targets.slots  # type: ignore[union-attr]
    return [np.arange(targets.slots), np.array([np.prod(shape) for shape in shapes], np.int64)]


def _fingerprints(pairs: Pairs, images: int) -> NDArray[np.uint64]:
    """A hash of each image's true labels and their areas, which no prediction changes."""
    mixed = (pairs.target.view(np.uint64) + np.uint64(LABEL_LIMIT)) * np.uint64(0x9E3779B97F4A7C15)
    sums = np.zeros(images, np.uint64)
    np.add.at(sums, pairs.slot, (mixed ^ mixed >> np.uint64(29)) * pairs.pixels.view(np.uint64))
    return sums

"""Which images or annotations each slice holds: by their fields or a table of metadata, in bins and crossed."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import checked_count
from gpucoco.atomic import cached_property
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option, warn
from gpucoco.io.attributes import read_attributes

Metadata: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | None"
Bins: TypeAlias = Mapping[str, int | Sequence[float]] | None
_KEYS = ("ground_truth_id", "image_id", "file_name")
_MOST_BINS = 1000


class Members(NamedTuple):
    """A slice: ascending positions of images, and for a slice of annotations their positions in the dataset."""

    images: NDArray[np.int32]
    annotations: NDArray[np.int32] | None = None


def _read_csv(path: str | os.PathLike[str]) -> dict[str, list[Any]]:
    """The columns as text, with None for an empty cell. Spreadsheets part cells by commas, semicolons or tabs."""
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [(lines.line_num, [cell.strip() or None for cell in row]) for row in lines if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidAnnotation(f"{path}: {error}; save it as CSV in UTF-8") from None
    header = [name or "" for name in rows[0][1]] if rows else []
    for name, uses in collections.Counter(filter(None, header)).items():
        if uses > 1:
            raise InvalidAnnotation(f"{path}: {uses} columns are called {name!r}")
    for line, row in rows:
        if len(row) != len(header):
            raise InvalidAnnotation(f"{path}: line {line} has {len(row)} cells, but the header has {len(header)}")
    return {name: [row[place] for _, row in rows[1:]] for place, name in enumerate(header)}


class Fields:
    """The fields of an evaluation's images, and of its dataset's annotations."""

    def __init__(self, dataset: Dataset | None, images: Ids, metadata: Metadata, *, warns: bool = True) -> None:
        self._warns = warns
        self._dataset = dataset
        self._images = images
        self._where = "metadata" if isinstance(metadata, Mapping | None) else os.fspath(metadata)
        self._columns: Mapping[str, Any] = {}
        self._coco: Mapping[str, Any] | None = None
        if isinstance(metadata, Mapping) and "annotations" in metadata:
            self._coco = metadata
        elif metadata is not None:
            self._columns = metadata if isinstance(metadata, Mapping) else _read_csv(metadata)
            if not (key := next((name for name in _KEYS if name in self._columns), None)):
                raise InvalidAnnotation(f"{self._where} needs one of the columns {', '.join(_KEYS)}")
            self._key = key

    def _needs_dataset(self) -> Dataset:
        if self._dataset is None:
            raise InvalidConfig(
                "without a dataset images have no fields; pass slice_by {name: image ids}, or metadata by image_id"
            )
        return self._dataset

    @cached_property
    def _rows(self) -> list[int]:
        """Each image's or annotation's row of the metadata, or -1."""
        keys = [*map(str, self._columns[self._key])]
        if self._key == "ground_truth_id":
            ids = [*map(str, self._needs_dataset().annotation_ids.tolist())]
            if len(set(ids)) < len(ids):
                raise InvalidAnnotation(f"{self._where} names annotations by id, but their ids are not distinct")
        elif self._key == "image_id" and (self._dataset is None or "file_name" not in self._columns):
            ids = [*map(str, self._images.values)]
        else:
            dataset = self._needs_dataset()
            ids = [str(dataset.images.position(id)) for id in self._images.values]
            names = [*map(str, self._columns["file_name"])]
            keys = [str(at) if (at := dataset.position_of_file(name)) >= 0 else f"no {name}" for name in names]
        row_of: dict[str, int] = {}
        for row, key in enumerate(keys):
            if row_of.setdefault(key, row) != row:
                raise InvalidAnnotation(f"{self._where} has two rows for {self._columns[self._key][row]!r}")
        rows = [row_of.get(id, -1) for id in ids]
        what = "annotations" if self._key == "ground_truth_id" else "images"
        if (absent := rows.count(-1)) == len(rows) > 0:
            raise InvalidAnnotation(f"{self._where}: its {self._key} column names none of the {what}")
        if absent and self._warns:
            warn(f"{self._where} has no row for {absent:,} of the {len(rows):,} {what}, which get a slice of their own")
        return rows

    @cached_property
    def _annotations(self) -> list[Mapping[str, Any]]:
        return read_attributes(self._needs_dataset(), self._coco)

    def read(self, name: str) -> tuple[list[Any], bool]:
        """A field's values, and whether they are the annotations' and not the images'."""
        if name in self._columns:
            values = [*self._columns[name], None]
            return [values[row] for row in self._rows], self._key == "ground_truth_id"
        dataset = self._needs_dataset()
        by_id = dict(zip(dataset.image_ids, dataset.image_field(name), strict=True))
        if not by_id or any(value is not None for value in by_id.values()):
            return [by_id[id] for id in self._images.values], False
        values = [each.get(name) for each in self._annotations]
        if any(value is not None for value in values):
            return values, True
        others = f"other fields come from {option('metadata')}"
        if self._columns:
            others = f"it is no column of {self._where} ({', '.join(self._columns)})"
        raise InvalidConfig(f"no image or annotation of {dataset.source} has the field {name!r}, and {others}")

    def members(
        self, names: Sequence[str], bins: Bins, scored: NDArray[np.int32], categories: Ids | None = None
    ) -> dict[Any, Members]:
        """A slice for each value, or tuple of values. A list is in the slice of each element, and a gap under None.

        Only the `scored` images are in a slice, and only the annotations of the `categories`.
        """
        read = [self.read(name) for name in names]
        of_annotations = any(is_theirs for _, is_theirs in read)
        image = np.arange(len(self._images), dtype=np.int32)
        if of_annotations:
            dataset = self._needs_dataset()
            image = np.append(self._images.find(dataset.images.array), np.int32(-1))[dataset.image]
            if categories is not None:
                image[np.append(categories.find(dataset.categories.array), np.int32(-1))[dataset.category] < 0] = -1
        items = np.flatnonzero(np.isin(image, scored)).astype(np.int32)
        columns, ranks = [], []
        for name, (values, is_theirs) in zip(names, read, strict=True):
            own = [_keys(name, values[at]) for at in (items if is_theirs else image[items]).tolist()]
            own, order = _binned(name, own, bins[name]) if bins and name in bins else (own, _numbers_in_order(own))
            columns.append(own)
            ranks.append({key: rank for rank, key in enumerate(dict.fromkeys(itertools.chain(order, *own)))})
        members = collections.defaultdict(list)
        for item, keys in zip(items.tolist(), map(itertools.product, *columns), strict=True):
            for crossed in keys:
                members[crossed].append(item)
        slices = {}
        for crossed in sorted(members, key=lambda crossed: [*map(dict.get, ranks, crossed)]):
            positions = np.unique(np.array(members[crossed], np.int32))
            chosen = Members(np.unique(image[positions]), positions) if of_annotations else Members(positions)
            slices[crossed if len(names) > 1 else crossed[0]] = chosen
        return slices


def _keys(name: str, value: Any) -> list[Hashable]:
    if type(value) in (int, str, bool):
        return [value]
    keys = (value or [None]) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(key, Hashable) for key in keys):
        raise InvalidConfig(f"{name} has the value {value!r:.100}; slice by a number, text or list of them")
    return [key if key == key else None for key in keys]  # NaN is a missing value.


def _numbers_in_order(keys: list[list[Any]]) -> list[Any]:
    """The distinct keys, ascending, if all are numbers or the text of one. Others stay in the order they come in."""
    try:
        return sorted(dict.fromkeys(key for own in keys for key in own if key is not None), key=float)
    except (TypeError, ValueError, OverflowError):
        return []


def _binned(name: str, keys: list[list[Any]], bins: int | Sequence[float]) -> tuple[list[list[Any]], list[str]]:
    """The keys as the names of their bins, and all those names in order. A bin includes its lower edge."""
    try:
        given = [key for own in keys for key in own if key is not None]
        numbers = np.array([*map(float, given)])
        if isinstance(bins, int | np.integer):
            count = checked_count("bins", bins, _MOST_BINS)
            ascending = np.sort(numbers[~np.isnan(numbers)])
            edges = ascending[np.arange(1, count) * len(ascending) // count] if len(ascending) else ascending
            edges = edges[edges > ascending[:1]]
        else:
            edges = np.array([*map(float, bins)])
    except InvalidConfig:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidConfig(f"{option('bins')} for {name!r} need numbers: {error}") from None
    edges = np.unique(edges)
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    labels = [f"[{low}, {high})" for low, high in itertools.pairwise(["-inf", *texts, "inf"])]
    places = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers, side="right")).tolist()
    label_of = {key: labels[place] for key, place in zip(given, places, strict=True) if place >= 0}
    return [[*map(label_of.get, own)] for own in keys], labels

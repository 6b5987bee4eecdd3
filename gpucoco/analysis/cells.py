"""A copy of an evaluator's matches that later updates leave alone."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.methods import Analyses
from gpucoco.analysis.outcomes import classes_of, judged_rows
from gpucoco.config import sizes_in_areas
from gpucoco.data.ids import Id
from gpucoco.stages.match import ImageIds, Matches


class Cell(NamedTuple):
    """One image's detections of one class, best first and within the cap, and its objects in the order given."""

    scores: NDArray[np.float64]  # [D]
    matched: NDArray[np.bool_]  # [A, T, D]
    ignored: NDArray[np.bool_]  # [A, T, D]
    gt_ignored: NDArray[np.bool_]  # [A, G]


class _Rows:
    """A table on the host, by cell. A cell's key is class * I + image, and a negative key leaves the row out."""

    def __init__(self, keys: NDArray[np.int64], columns: list[NDArray[Any]]) -> None:
        self._order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        self.keys, self._columns = keys[self._order], columns

    def of_cell(self, key: int) -> list[NDArray[Any]]:
        rows = self._order[slice(*np.searchsorted(self.keys, [key, key + 1]))]
        return [column[rows] for column in self._columns]


class Cells(Analyses, Mapping[tuple[Id, Id], Cell]):
    """The matches as of one snapshot. It has the evaluator's analyses, such as `calibration`, and `compare` takes it.

    It is also {(category id, image id): Cell} for every cell with a detection or an object.
    """

    def __init__(self, matches: Matches, submitted: NDArray[np.int32]) -> None:
        self._submitted = submitted
        self._matches = matches  # the store's arrays never change, so sharing them is as good as a copy

    @contextmanager
    def matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        with self._matches.backend.active():
            yield self._matches.on_images(image_ids, lambda: self._submitted)

    @functools.cached_property
    def _tables(self) -> tuple[_Rows, _Rows]:
        with self.matches() as matches:
            backend, rows, objects = matches.backend, matches.detections, matches.ground_truth
            places = backend.empty(len(rows["image"]), np.int32)
            backend.launch("list_classes", len(places), judged_rows(matches), places)
            keys = backend.download(places).astype(np.int64) * len(matches.images) + backend.download(rows["image"])
            columns = [backend.download(rows[name]) for name in ("score", "size", "matched", "ignored")]
            image, category, size = (backend.download(objects[name]) for name in ("image", "category", "size"))
        object_keys = category.astype(np.int64) * matches.config.params.use_cats * len(matches.images) + image
        return _Rows(keys, columns), _Rows(np.where(np.isin(image, matches.scored_images), object_keys, -1), [size])

    @functools.cached_property
    def _keys(self) -> dict[tuple[Id, Id], int]:
        keys = np.union1d(*(table.keys for table in self._tables))
        category, image = np.divmod(keys, max(1, len(self._matches.images)))
        ids = classes_of(self._matches).ids[category].tolist(), self._matches.images.array[image].tolist()
        return dict(zip(zip(*ids, strict=True), keys.tolist(), strict=True))

    def __getitem__(self, cell: tuple[Id, Id]) -> Cell:
        (scores, size, *flags), (object_size,) = (table.of_cell(self._keys[cell]) for table in self._tables)
        grid, inside = self._matches.grid, sizes_in_areas(self._matches.config.params).T
        matched, ignored = (
            np.unpackbits(bits, axis=1, count=grid.criterion_count, bitorder="little")
            .T.reshape(grid.area_count, grid.threshold_count, len(scores))
            .astype(np.bool_)
            for bits in flags
        )
        return Cell(scores, matched, ignored | (~matched & ~inside[:, None, size]), ~inside[:, object_size])

    def __iter__(self) -> Iterator[tuple[Id, Id]]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cells lie on a device and cannot be pickled; pickle the evaluator, or take its partial")

"""Spells stored matches out as pycocotools' `ious` and `evalImgs`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.compat.inputs import Inputs
from gpucoco.compat.sources import Record
from gpucoco.config import sizes_in_areas
from gpucoco.data.ids import Id, id_array
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator

Cell = tuple[Id, Id]  # image and category; the category is -1 without useCats


def _match_values(ids: NDArray[Any]) -> NDArray[np.float64]:
    """What stands for each id in `dtMatches` and `gtMatches`, where 0 means no match. A last entry is that 0.

    Id 0 becomes 0.5, which is true and truncates to the id. Ids that are not numbers become places, counted from 1.
    """
    values = np.arange(1.0, len(ids) + 1) if ids.dtype == object else np.where(ids == 0, 0.5, ids)
    return np.append(values, 0.0)


class Cells:
    """The cells that have objects or detections. The evaluator must retain IoUs, and have had one update."""

    def __init__(self, inputs: Inputs, evaluator: StreamingEvaluator) -> None:
        self._evaluator, self.params = evaluator, evaluator.params
        with evaluator.matches() as matches:
            download, tables = (
                matches.backend.download,
                {"detections": matches.detections, "objects": matches.ground_truth},
            )
            rows, objects = (
                {name: download(tables[table][name]) for name in ("image", "category", "size", "id", *more)}
                for table, more in (("detections", ("score", "rank", "pairs")), ("objects", ()))
            )
            self._similarity = download(matches.ious["iou"])
            image_ids, category_ids = matches.images.array, matches.categories.array
        if not self.params.use_cats:
            category_ids = np.array([-1])
        row_cell, self._object_cell = (
            table["image"] * np.int64(len(category_ids)) + table["category"] * self.params.use_cats
            for table in (rows, objects)
        )
        self._first_object = np.searchsorted(self._object_cell, row_cell).astype(np.int32)
        self._kept = rows["rank"] < self.params.caps[-1]
        rows, row_cell = {name: column[self._kept] for name, column in rows.items()}, row_cell[self._kept]
        self._scores, self._row_sizes, self._object_sizes = rows["score"], rows["size"], objects["size"]
        self._object_ids = inputs.dataset.annotation_ids[objects["id"]]
        self._row_ids = rows["id"] if inputs.detection_ids is None else id_array(inputs.detection_ids)[rows["id"] - 1]

        cells = np.union1d(row_cell, self._object_cell)
        image, category = np.divmod(cells, max(1, len(category_ids)))
        self.names: list[Cell] = list(zip(image_ids[image].tolist(), category_ids[category].tolist(), strict=True))
        row_ends, object_ends = (
            np.append(0, np.searchsorted(of, cells, "right")) for of in (row_cell, self._object_cell)
        )
        self._runs = [_slices(ends) for ends in (row_ends, object_ends)]
        self._pair_runs = _slices(np.append(0, np.cumsum(rows["pairs"], dtype=np.int64))[row_ends])

    def _with_pairs(self) -> Iterator[tuple[Cell, slice, tuple[int, int]]]:
        for name, pairs, rows, objects in zip(self.names, self._pair_runs, *self._runs, strict=True):
            if pairs.start < pairs.stop:
                yield name, pairs, (rows.stop - rows.start, objects.stop - objects.start)

    def ious(self) -> dict[Cell, NDArray[np.float64]]:
        """[D, G] for each cell that has both."""
        similarity = self._similarity.copy()
        return {name: similarity[pairs].reshape(shape) for name, pairs, shape in self._with_pairs()}

    def _replaced(self, ious: Mapping[Cell, Any]) -> NDArray[np.float64]:
        similarity = self._similarity.copy()
        for name, pairs, shape in self._with_pairs():
            given = np.asarray(ious.get(name, ()), np.float64)
            if given.shape != shape or np.isnan(given).any():
                raise InvalidConfig(
                    f"ious[{name}] must be {list(shape)} numbers: a row per detection, best first, and a column per "
                    "object. Fill `ious` for every cell before the first evaluateImg, or call evaluate()"
                )
            similarity[pairs] = given.ravel()
        return similarity

    def _partners(self, similarity: NDArray[np.float64]) -> NDArray[np.int32]:
        """[A, T, D]: the object that each detection matches, or -1. The matcher records one lane per run."""
        with self._evaluator.matches() as matches:
            backend, grid, rows = matches.backend, matches.grid, matches.detections
            objects, count = matches.ground_truth, len(rows["rank"])
            spans = backend.upload(self._first_object), rows["pairs"]
            pairs = spans[0], backend.offsets(spans[1]), None, backend.upload(similarity)
            given = {"count": len(objects["image"]), **objects}, grid, pairs
            flags = [backend.zeros((count, grid.flag_bytes), np.uint8) for _ in range(2)]
            taken = backend.zeros((grid.criterion_count, len(objects["image"]), grid.words), np.uint64)
            partners = backend.zeros((grid.criterion_count, count), np.int32)
            for lane in range(grid.criterion_count if len(similarity) else 0):
                matching = count, rows["rank"], *spans, taken[lane : lane + 1], *flags, partners[lane : lane + 1], lane
                backend.launch("match_pairs", count, matching, *given, cost=4)
            numbers = backend.download(partners)[:, self._kept].reshape(
                grid.area_count, grid.threshold_count, len(self._scores)
            )
        return np.asarray(numbers - 1, np.int32)

    def entries(self, ious: Mapping[Cell, Any] | None = None) -> list[dict[Cell, Record]]:
        """Per area range, each cell's entry of `evalImgs`; optionally from matching on other similarities."""
        partners = self._partners(self._similarity if ious is None else self._replaced(ious))
        outside = ~sizes_in_areas(self.params).T
        return list(map(self._area_entries, map(list, self.params.areas.values()), partners, outside))

    def _area_entries(self, ends: list[float], partner: NDArray[np.int32], outside: NDArray[np.bool_]) -> Any:
        ignored = outside[self._object_sizes]
        order = np.lexsort((ignored, self._object_cell))  # within a cell, the ignored objects come last
        row_matches = _match_values(self._object_ids)[partner]
        row_ignored = np.where(partner >= 0, np.append(ignored, False)[partner], outside[self._row_sizes])
        latest = np.full((len(partner), len(order)), -1)  # a crowd keeps the last of its detections
        threshold, row = np.nonzero(partner >= 0)
        np.maximum.at(latest, (threshold, partner[threshold, row]), row)
        object_matches = _match_values(self._row_ids)[latest[:, order]]
        object_ids, object_ignored = self._object_ids[order].tolist(), ignored[order].astype(np.int64)
        row_ids, scores, cap = self._row_ids.tolist(), self._scores.tolist(), self.params.caps[-1]
        return {
            name: {
                "image_id": name[0],
                "category_id": name[1],
                "aRng": ends,
                "maxDet": cap,
                "dtIds": row_ids[rows],
                "gtIds": object_ids[objects],
                "dtMatches": row_matches[:, rows],
                "gtMatches": object_matches[:, objects],
                "dtScores": scores[rows],
                "gtIgnore": object_ignored[objects],
                "dtIgnore": row_ignored[:, rows],
            }
            for name, rows, objects in zip(self.names, *self._runs, strict=True)
        }


def _slices(ends: NDArray[Any]) -> Sequence[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(ends.tolist())))

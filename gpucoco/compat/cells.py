"""Writes stored matches out as pycocotools' `ious` and `evalImgs`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.compat.inputs import Inputs
from gpucoco.compat.sources import Record
from gpucoco.data.ids import Id, id_array
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator

Cell = tuple[Id, Id]  # These are an image and a category, which is -1 without useCats.


def _match_values(ids: NDArray[Any]) -> NDArray[np.float64]:
    """What stands for each id in `dtMatches` and `gtMatches`, where 0 means no match. A last entry is that 0.

    Id 0 becomes 0.5, which is true and truncates to the id. Ids that are not numbers become positions, counted from 1.
    """
    values = np.arange(1.0, len(ids) + 1) if ids.dtype == object else np.where(ids == 0, 0.5, ids)
    return np.append(values, 0.0)


class Cells:
    """The cells that have GTs or detections. The evaluator must retain IoUs, and have had one update."""

    def __init__(self, inputs: Inputs, evaluator: StreamingEvaluator) -> None:
        self._evaluator = evaluator
        with evaluator._open_matches() as matches:
            store = self._store = ByCell(matches)
            self._runs = store.runs
            self._iou_runs = {(image, category): run for (category, image), run in store.iou_runs().items()}
            self._ious = store.ious()
            self._scores = store.detection_column("score")
            self._gt_ids = store.gt_ids()
            self._gt_ignored = store.gt_ignored()
            numbers = store.detection_column("id")
        self._detection_ids = numbers if inputs.detection_ids is None else id_array(inputs.detection_ids)[numbers - 1]

    def _matrices(self, ious: NDArray[np.float64]) -> dict[Cell, NDArray[np.float64]]:
        return {name: ious[first:end].reshape(-1, gts) for name, (first, end, gts) in self._iou_runs.items()}

    def ious(self) -> dict[Cell, NDArray[np.float64]]:
        """[D, G] for each cell that has both."""
        return self._matrices(self._ious.copy())

    def _replaced(self, ious: Mapping[Cell, Any]) -> NDArray[np.float64]:
        replaced = self._ious.copy()
        for name, matrix in self._matrices(replaced).items():
            given = np.asarray(ious.get(name, ()), np.float64)
            if given.shape != matrix.shape or np.isnan(given).any():
                raise InvalidConfig(
                    f"ious[{name}] must be {list(matrix.shape)} numbers: a row per detection, best first, and a column "
                    "per object. Fill `ious` for every cell before the first evaluateImg, or call evaluate()"
                )
            matrix[:] = given
        return replaced

    def entries(self, ious: Mapping[Cell, Any] | None = None) -> list[dict[Cell, Record]]:
        """Per area range, each cell's entry of `evalImgs`; optionally from matching on other similarities."""
        with self._evaluator._open_matches():
            partners, ignored = self._store.match_again(self._ious if ious is None else self._replaced(ious))
        runs = self._runs
        slices = (itertools.starmap(slice, side.tolist()) for side in (runs.detections, runs.ground_truth))
        cells = list(zip(runs.names, *slices, strict=True))
        areas = zip(self._evaluator.params.areas.values(), partners, ignored, self._gt_ignored, strict=True)
        return [self._area_entries(cells, list(ends), *arrays) for ends, *arrays in areas]

    def _area_entries(
        self,
        cells: Sequence[tuple[tuple[Id, Id], slice, slice]],
        ends: list[float],
        partner: NDArray[np.int32],
        ignored: NDArray[np.bool_],
        gt_ignored: NDArray[np.bool_],
    ) -> dict[Cell, Record]:
        """`partner` and `ignored` are [T, D], and `gt_ignored` is [G]."""
        gt_cell = np.searchsorted(np.sort(self._runs.ground_truth[:, 1]), np.arange(len(gt_ignored)), "right")
        order = np.lexsort((gt_ignored, gt_cell))  # Within a cell, the ignored GTs come last.
        latest = np.full((len(partner), len(order)), -1)  # A crowd keeps the last of its detections.
        threshold, row = np.nonzero(partner >= 0)
        np.maximum.at(latest, (threshold, partner[threshold, row]), row)
        detection_matches = _match_values(self._gt_ids)[partner]
        gt_matches = _match_values(self._detection_ids)[latest[:, order]]
        gt_ids = self._gt_ids[order].tolist()
        gt_flags = gt_ignored[order].astype(np.int64)
        detection_ids = self._detection_ids.tolist()
        scores = self._scores.tolist()
        cap = self._evaluator.params.caps[-1]
        return {
            (image, category): {
                "image_id": image,
                "category_id": category,
                "aRng": ends,
                "maxDet": cap,
                "dtIds": detection_ids[rows],
                "gtIds": gt_ids[gts],
                "dtMatches": detection_matches[:, rows],
                "gtMatches": gt_matches[:, gts],
                "dtScores": scores[rows],
                "gtIgnore": gt_flags[gts],
                "dtIgnore": ignored[:, rows],
            }
            for (category, image), rows, gts in cells
        }

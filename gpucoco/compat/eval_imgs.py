"""pycocotools' own structures: `ious` and `evalImgs` from stored matches, and `eval` from a summary or `evalImgs`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import Params, Summary
from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.summaries import MatchedCells, summarize_cells
from gpucoco.compat.inputs import Inputs, from_cells
from gpucoco.compat.sources import Record
from gpucoco.data.ids import Id, id_array
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator

Cell = tuple[Id, Id]  # An image and a category, which is -1 without useCats.
Grouped = Mapping[Cell, list[Record]]
Arrays = dict[str, NDArray[np.float64]]


def _match_values(ids: NDArray[Any]) -> NDArray[np.float64]:
    """What stands for each id in `dtMatches` and `gtMatches`, where 0 means no match. A last entry is that 0.

    Id 0 becomes 0.5, which is true and truncates to the id. Ids that are not numbers become positions, counted from 1.
    """
    values = np.arange(1.0, len(ids) + 1) if ids.dtype == object else np.where(ids == 0, 0.5, ids)
    return np.append(values, 0.0)


class EvalImgsBuilder:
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


def _changed(what: str) -> InvalidConfig:
    return InvalidConfig(
        f"{what} changed between cells, but gpucoco evaluates all cells at once. Make the change in params or "
        "_prepare(), or run a gpucoco.StreamingEvaluator for each setting"
    )


def _essentials(records: list[Record]) -> list[Any]:
    return [
        (
            *map(record.get, ("id", "score", "area", "iscrowd", "ignore")),
            *(record["bbox"] if record.get("bbox") is not None else ()),
            *(record["keypoints"] if record.get("keypoints") is not None else ()),
            id(record.get("segmentation")),
        )
        for record in records
    ]


def _settings(p: Any) -> tuple[Any, ...]:
    return p.iouType, p.useCats, p.maxDets[-1], *p.iouThrs, *getattr(p, "kpt_oks_sigmas", ())


class PerCell:
    """Serves `computeIoU` and `evaluateImg` for one pair of `_gts` and `_dts`. The first call evaluates all cells."""

    def __init__(
        self, coco_gt: Any, gts: Grouped, dts: Grouped, p: Any, params: Params, options: dict[str, Any]
    ) -> None:
        self.gts = gts
        self.dts = dts
        self._coco_gt = coco_gt
        self._params = params
        self._options = options
        self._settings = _settings(p)
        self._builder: EvalImgsBuilder | None = None
        self._ious: dict[Cell, Any] | None = None
        self._entries: list[dict[Cell, Record]] | None = None
        self._matched_on: dict[Cell, Any] = {}
        self._areas = [list(ends) for ends in params.areas.values()]
        self._as_read = {cell: self._records(cell) for cell in (*gts, *dts)}

    def _records(self, cell: Cell) -> tuple[list[Any], list[Any]]:
        return _essentials(self.gts.get(cell, [])), _essentials(self.dts.get(cell, []))

    def _is_empty(self, cell: Cell, p: Any) -> bool:
        """Raises if the cell is no longer what was evaluated."""
        empty = True
        for part in [cell] if p.useCats else [(cell[0], id) for id in p.catIds]:
            if self.gts.get(part) or self.dts.get(part):
                empty = False
                if self._records(part) != self._as_read.get(part):
                    raise _changed("an annotation")
        if not empty and _settings(p) != self._settings:
            raise _changed("params")
        return empty

    def _evaluate(self, *, measured: bool) -> EvalImgsBuilder:
        gts, detections = ([record for records in side.values() for record in records] for side in (self.gts, self.dts))
        given = from_cells(self._coco_gt, gts, detections, self._params, measured=measured)
        self._builder = EvalImgsBuilder(given, given.evaluate(retain_iou=True, **self._options))
        return self._builder

    def ious(self, cell: Cell, p: Any) -> Any:
        """[D, G], or an empty list."""
        if self._is_empty(cell, p):
            return []
        if self._ious is None:
            self._ious = self._evaluate(measured=True).ious()
        return self._ious[cell].copy() if cell in self._ious else []

    def entry(self, cell: Cell, area: Any, cap: int, p: Any, ious: Mapping[Cell, Any]) -> Record | None:
        """The cell's entry of `evalImgs`, from matching on the caller's `ious`, whatever they were computed from."""
        if self._is_empty(cell, p):
            return None
        if self._entries is None:
            self._entries = (self._builder or self._evaluate(measured=False)).entries(ious)
            self._matched_on = {name: np.array(values) for name, values in ious.items() if len(values)}
        if cell in self._matched_on and not np.array_equal(self._matched_on[cell], ious[cell]):
            raise _changed("ious")
        if list(area) not in self._areas or cap != self._params.caps[-1] or cell not in self._entries[0]:
            raise _changed("the area range, the cap or the category")
        return dict(self._entries[self._areas.index(list(area))][cell])


def arrays_of(summary: Summary, names: Sequence[str] = ("precision", "recall", "scores")) -> Arrays:
    """The summary's arrays in pycocotools' shapes, which end in [K, A, M] under every protocol."""
    last_axes = len(summary.category_ids), len(summary.params.areas), len(summary.max_dets)
    arrays = {name: getattr(summary, name) for name in names}
    return {name: a.reshape(*a.shape[: 1 if name == "recall" else 2], *last_axes) for name, a in arrays.items()}


def accumulate_entries(entries: NDArray[Any], params: Params, *, parity: str, device: str) -> Arrays:
    """The arrays of `eval` from the entries of `evalImgs` [K, A, I], at the caps and recall points of `params`.

    An entry says for itself what is ignored, so each (category, area range) is scored as a category of its own.
    """
    categories, areas, images = entries.shape
    thresholds = len(params.iou_thresholds)
    flat = entries.ravel().tolist()
    cells = np.flatnonzero([entry is not None for entry in flat])
    filled: list[Record] = [flat[cell] for cell in cells.tolist()]

    def flags(key: str, *rows: int) -> NDArray[np.bool_]:
        return np.asarray(np.concatenate([np.empty((*rows, 0), bool), *(e[key] for e in filled)], axis=-1) != 0)

    try:
        given = MatchedCells(
            shape=(categories * areas, images),
            cells=cells,
            detection_counts=np.array([len(entry["dtScores"]) for entry in filled], np.int64),
            gt_counts=np.array([len(entry["gtIgnore"]) for entry in filled], np.int64),
            scores=np.array([score for entry in filled for score in entry["dtScores"]], np.float64),
            matched=flags("dtMatches", thresholds),
            ignored=flags("dtIgnore", thresholds),
            gt_ignored=flags("gtIgnore"),
        )
        detections_agree = given.matched.shape == given.ignored.shape == (thresholds, len(given.scores))
        if not detections_agree or len(given.gt_ignored) != given.gt_counts.sum():
            raise ValueError("their lengths differ")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidConfig(
            f"each entry of evalImgs must be None, or have dtScores [D], dtMatches and dtIgnore [{thresholds}, D] and "
            f"gtIgnore [G] ({error!r})"
        ) from None
    arrays = arrays_of(summarize_cells(given, params, parity=parity, device=device))
    return {name: a.reshape(*a.shape[:-3], categories, areas, a.shape[-1]) for name, a in arrays.items()}

"""pycocotools' `COCOeval`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import gpucoco.params
from gpucoco.backend import backend_for
from gpucoco.compat import inputs
from gpucoco.compat.accumulation import Arrays, SummaryOfArrays, accumulate_entries, arrays_of
from gpucoco.compat.cells import Cell, Cells
from gpucoco.compat.params import Params, copied, grid_of, sorted_ids
from gpucoco.compat.per_cell import ByHand, Grouped
from gpucoco.compat.sources import Record, unread_columns
from gpucoco.config import Config
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.summarize import Summary
from gpucoco.state.budget import MemoryBudget

__all__ = ["COCOeval", "Params"]

_BUILT_WHEN_READ = ("evalImgs", "ious", "eval", "_gts", "_dts", "_cells")


def _category_axis(p: Any) -> list[Any]:
    return list(p.catIds) if p.useCats else [-1]


def _sort_axes(p: Any) -> None:
    """In place, as pycocotools does. Without `useCats` the categories' order decides ties, and stays."""
    p.maxDets = sorted(p.maxDets)
    if p.useCats:
        p.catIds = sorted_ids("catIds", p.catIds)


def _places(name: str, wanted: Sequence[Any], evaluated: Sequence[Any]) -> list[int]:
    places = {value: place for place, value in reversed(list(enumerate(evaluated)))}
    if missing := [value for value in wanted if value not in places]:
        raise InvalidConfig(f"{name} has {missing[0]}, which was not evaluated; call evaluate() with it first")
    return [places[value] for value in wanted]


class COCOeval:
    """Set `params`, then call `evaluate`, `accumulate` and `summarize`. Keyword options are `StreamingEvaluator`'s.

    `evalImgs`, `ious` and `eval` are built when they are first read. Once read or assigned, they are what the next step
    works from.
    """

    _protocol = "coco"
    _inputs: inputs.Inputs | None = None
    _evaluator: StreamingEvaluator | None = None
    _by_hand: ByHand | None = None
    _summary: Summary | None = None
    _accumulated: Record  # the entries of `eval` that are not arrays
    _retain_iou = False  # set once cells have been read: the next batch's will be too

    def __init__(
        self,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str = "segm",
        *,
        parity: str = "corrected",
        device: Any = "auto",
        budget: MemoryBudget | None = None,
    ) -> None:
        self.cocoGt, self.cocoDt = cocoGt, cocoDt
        self.params = Params(iouType)
        self.stats: Any = []
        self._paramsEval: Any = {}
        self._options: dict[str, Any] = {"parity": parity, "device": str(device), "budget": budget}
        vars(self).update(evalImgs=defaultdict(list), ious={}, eval={}, _gts=defaultdict(list), _dts=defaultdict(list))
        if cocoGt is not None:
            columns = unread_columns(cocoGt)
            self.params.imgIds = list(columns.image_ids) if columns else sorted_ids("images", cocoGt.getImgIds())
            self.params.catIds = list(columns.category_ids) if columns else sorted_ids("categories", cocoGt.getCatIds())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_cells", "_by_hand")}

    def _print(self, line: str) -> None:
        print(line)  # looked up on each call: DETR replaces `print` to silence all ranks but one

    # Matching

    def evaluate(self) -> None:
        """Match the detections on `params.imgIds`."""
        start, p = time.perf_counter(), self.params
        self._print("Running per image evaluation...")
        if p.useSegm is not None:
            p.iouType = "segm" if p.useSegm == 1 else "bbox"
            self._print(f"useSegm (deprecated) is not None. Running {p.iouType} evaluation")
        self._print(f"Evaluate annotation type *{p.iouType}*")
        p.imgIds = sorted_ids("imgIds", p.imgIds)
        params = self._matching_params(image_ids=p.imgIds)
        self._start_from(None)
        if any(getattr(getattr(self, name), "__func__", None) is not own for name, own in _STEPS.items()):
            self._evaluate_by_hand()
        else:
            given = inputs.from_objects(self.cocoGt, self.cocoDt, params, self._options["parity"])
            self._evaluator, self._inputs = given.evaluate(retain_iou=self._retain_iou, **self._options), given
            given.warn_of_dropped(self._evaluator)
            self._evaluator.warn_of_missing_images()
        self._paramsEval = copied(p)
        self._print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def _matching_params(self, image_ids: Sequence[Any] | None = None) -> gpucoco.params.Params:
        _sort_axes(self.params)
        return grid_of(self.params, self._protocol, category_ids=self.params.catIds, image_ids=image_ids)

    def _start_from(self, evaluator: StreamingEvaluator | None) -> None:
        """Forget the last evaluation, and take these matches if there are any."""
        for name in (*_BUILT_WHEN_READ, "_inputs", "_by_hand", "_summary"):
            vars(self).pop(name, None)
        self._evaluator = evaluator

    @functools.cached_property
    def _cells(self) -> Cells:
        if self._inputs is None or self._evaluator is None or self._protocol == "lvis":
            raise InvalidConfig(
                "evalImgs and ious are kept only by COCOeval.evaluate(), and not for LVIS. To evaluate batch by batch "
                "use gpucoco.torch.CocoEvaluator; for the matches, StreamingEvaluator with Params(retain_iou=True)"
            )
        self._retain_iou, retained = True, self._evaluator.params.retain_iou
        evaluator = self._evaluator if retained else self._inputs.evaluate(retain_iou=True, **self._options)
        return Cells(self._inputs, evaluator)

    @functools.cached_property
    def ious(self) -> dict[Cell, Any]:
        """{(image, category): [D, G]}, or an empty list where either is missing."""
        found, categories = self._cells.ious(), _category_axis(self._paramsEval)
        return {(image, category): [] for image in self._paramsEval.imgIds for category in categories} | found

    @functools.cached_property
    def evalImgs(self) -> Any:
        """An entry per (category, area range, image), or None where the cell is empty."""
        by_area, p = self._cells.entries(), self._paramsEval
        return [entries.get((i, k)) for k in _category_axis(p) for entries in by_area for i in p.imgIds]

    # The steps of `evaluate`, for code that calls or overrides them

    def _evaluate_by_hand(self) -> None:
        p, categories = self.params, _category_axis(self.params)
        self._prepare()
        measure = self.computeOks if p.iouType == "keypoints" else self.computeIoU
        self.ious = {(i, k): measure(i, k) for i in p.imgIds for k in categories}
        cap = p.maxDets[-1]
        self.evalImgs = [self.evaluateImg(i, k, area, cap) for k in categories for area in p.areaRng for i in p.imgIds]

    def _grouped(self, coco: Any, is_truth: bool) -> Grouped:
        """Copies of the annotations, so that the caller's stay as they are."""
        p, cells = self.params, defaultdict(list)
        categories = set(p.catIds)
        for given in inputs.annotations_on(coco, p.imgIds):
            if given["category_id"] in categories:
                record = dict(given)
                if p.iouType == "segm":
                    record["segmentation"] = coco.annToRLE(record)
                if is_truth:
                    labelled = p.iouType != "keypoints" or record.get("num_keypoints", any(record["keypoints"][2::3]))
                    record["ignore"] = int(bool(record.get("iscrowd")) or not labelled)
                cells[record["image_id"], record["category_id"]].append(record)
        return cells

    @functools.cached_property
    def _gts(self) -> Grouped:
        return self._grouped(self.cocoGt, is_truth=True)

    @functools.cached_property
    def _dts(self) -> Grouped:
        return self._grouped(self.cocoDt, is_truth=False)

    def _prepare(self) -> None:
        self._start_from(None)
        vars(self).update(_gts=self._gts, _dts=self._dts, evalImgs=defaultdict(list), ious={}, eval={})

    def _hand(self) -> ByHand:
        hand = self._by_hand
        if hand is None or hand.gts is not self._gts or hand.dts is not self._dts:
            if self._protocol == "lvis":
                raise InvalidConfig("LVIS cannot be evaluated cell by cell; use gpucoco.StreamingEvaluator")
            params = grid_of(self.params, "coco", category_ids=self.params.catIds)  # the caller's order stays
            hand = self._by_hand = ByHand(self.cocoGt, self._gts, self._dts, self.params, params, self._options)
        return hand

    def computeIoU(self, imgId: Any, catId: Any) -> Any:
        """[D, G] with the best detection first, or an empty list."""
        return self._hand().ious((imgId, catId), self.params)

    def computeOks(self, imgId: Any, catId: Any) -> Any:
        return self._hand().ious((imgId, catId), self.params)

    def evaluateImg(self, imgId: Any, catId: Any, aRng: Any, maxDet: int) -> Record | None:
        """One entry of `evalImgs`, from matching on `ious`."""
        return self._hand().entry((imgId, catId), aRng, maxDet, self.params, self.ious)

    # Results

    def _config(self, p: Any) -> Config:
        dataset = self._evaluator.dataset if self._evaluator else None
        return Config(dataset, grid_of(p, self._protocol), self._options["parity"], None, "error", "error")

    def accumulate(self, p: Any = None) -> None:
        """Make the curves. `p` may select images, categories, area ranges and thresholds, and lower the caps."""
        start, p, evaluated = time.perf_counter(), p or self.params, self._paramsEval
        self._print("Accumulating evaluation results...")
        if not evaluated:
            raise InvalidConfig("Please run evaluate() first")
        _sort_axes(p)
        _places("maxDets", [max(p.maxDets[-1], evaluated.maxDets[-1])], evaluated.maxDets)
        _places("useCats", [bool(p.useCats)], [bool(evaluated.useCats)])
        thresholds = _places("iouThrs", list(p.iouThrs), list(evaluated.iouThrs))
        areas = _places("areaRng", list(map(tuple, p.areaRng)), list(map(tuple, evaluated.areaRng)))
        whole = copy.copy(p)
        whole.iouThrs, whole.areaRng = evaluated.iouThrs, evaluated.areaRng
        config, arrays = self._config(whole), None
        vars(self).pop("eval", None)
        self._summary, self._accumulated = None, {"params": p, "date": time.strftime("%Y-%m-%d %H:%M:%S")}
        if "evalImgs" in vars(self):
            arrays = self._accumulate_entries(p, config)
        else:
            self._summary = self._accumulate_matches(p, config)
        if (thresholds, areas) != (list(range(len(whole.iouThrs))), list(range(len(whole.areaRng)))):
            arrays = arrays or arrays_of(self._summary)  # type: ignore[arg-type]
            arrays = {name: array[thresholds].take(areas, axis=-2) for name, array in arrays.items()}
        if arrays:
            self.eval = self._as_eval(arrays)
        self._print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def _accumulate_matches(self, p: Any, config: Config) -> Summary:
        if self._evaluator is None:
            raise InvalidConfig("Please run evaluate() first")
        with self._evaluator.matches() as matches:
            everything = list(p.imgIds) == list(matches.images.values)
            weights = None if everything else matches.image_weights(matches.positions("image_ids", p.imgIds))
            ranking = Ranking(dataclasses.replace(matches, config=config), category_ids=p.catIds if p.useCats else None)
            return Summary(config, Curves(ranking, weights), self._evaluator.device)

    def _accumulate_entries(self, p: Any, config: Config) -> Arrays:
        evaluated, flat = self._paramsEval, self.evalImgs
        shape = len(_category_axis(evaluated)), len(evaluated.areaRng), len(evaluated.imgIds)
        if len(flat) != np.prod(shape):
            raise InvalidConfig(
                f"evalImgs has {len(flat)} entries, but _paramsEval describes {list(shape)} (categories, area ranges, "
                "images). To merge batches or ranks, use gpucoco.torch.CocoEvaluator"
            )
        _places("imgIds", p.imgIds, evaluated.imgIds)
        categories, wanted = _places("catIds", _category_axis(p), _category_axis(evaluated)), set(p.imgIds)
        entries = np.fromiter(flat, object, len(flat)).reshape(shape)[categories]
        entries = entries.compress([id in wanted for id in evaluated.imgIds], axis=-1)
        device = self._options["device"]
        return accumulate_entries(entries, config, backend_for("cpu" if device == "auto" else device))

    def _as_eval(self, arrays: Arrays) -> Record:
        return {**self._accumulated, "counts": list(arrays["precision"].shape), **arrays}

    @functools.cached_property
    def eval(self) -> Record:
        """`precision` and `scores` [T, R, K, A, M], `recall` [T, K, A, M], `params`, `counts` and `date`."""
        return self._as_eval(arrays_of(self._summary)) if self._summary else {}

    def _figures(self) -> Summary:
        ready = None if "eval" in vars(self) else self._summary
        if ready and self._config(self._accumulated["params"]).params == ready.params:
            return ready
        if not self.eval:
            raise InvalidConfig("Please run accumulate() first")
        p = self.eval.get("params", self.params)
        return SummaryOfArrays(self._config(p), _category_axis(p), self.eval)

    def summarize(self) -> None:
        """Print the familiar lines, and set `stats`."""
        summary = self._figures()
        for line in str(summary).splitlines():
            self._print(line)
        self.stats = summary.stats.copy()

    def __str__(self) -> str:
        return str(self._figures()) if self._summary or self.eval else repr(self)


_STEPS = {name: vars(COCOeval)[name] for name in ("_prepare", "computeIoU", "computeOks", "evaluateImg")}

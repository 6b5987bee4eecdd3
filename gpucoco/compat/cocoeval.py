"""pycocotools' `COCOeval`."""

import copy
import dataclasses
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import gpucoco.params
from gpucoco import MemoryBudget, Summary
from gpucoco.analysis.summaries import SummaryOfArrays, summarize_under
from gpucoco.atomic import cached_property
from gpucoco.compat import inputs
from gpucoco.compat.eval_imgs import Arrays, Cell, EvalImgsBuilder, Grouped, PerCell, accumulate_entries, arrays_of
from gpucoco.compat.params import Params, copied, grid_of, sorted_ids
from gpucoco.compat.sources import Record, unread_columns
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.protocols import PROTOCOLS

__all__ = ["COCOeval", "Params"]

_BUILT_WHEN_READ = ("evalImgs", "ious", "eval", "_gts", "_dts", "_builder")


def _category_axis(p: Any) -> list[Any]:
    return list(p.catIds) if p.useCats else [-1]


def _sort_axes(p: Any) -> None:
    """Sorts `p` in place, as pycocotools does. Without `useCats` the categories' order decides ties, and stays."""
    p.maxDets = sorted(p.maxDets)
    if p.useCats:
        p.catIds = sorted_ids("catIds", p.catIds)


def _positions(name: str, wanted: Sequence[Any], evaluated: Sequence[Any]) -> list[int]:
    positions = {value: position for position, value in reversed(list(enumerate(evaluated)))}
    if missing := [value for value in wanted if value not in positions]:
        raise InvalidConfig(f"{name} has {missing[0]}, which was not evaluated; call evaluate() with it first")
    return [positions[value] for value in wanted]


def _keypoint_count(record: Record) -> Any:
    return record.get("num_keypoints", np.count_nonzero(record["keypoints"][2::3]))


class COCOeval:
    """pycocotools' `COCOeval`. Set `params`, then call `evaluate`, `accumulate` and `summarize`.

    The keyword options are those of `StreamingEvaluator`. `evalImgs`, `ious` and `eval` are built when they are first
    read. Once read or assigned, they are what the next step works from.
    """

    _protocol = "coco"
    _inputs: inputs.Inputs | None = None
    _evaluator: StreamingEvaluator | None = None
    _per_cell: PerCell | None = None
    _summary: Summary | None = None
    _accumulated: Record  # The entries of `eval` that are not arrays.
    _retain_iou = False  # Set once cells have been read, since the next batch's will be too.

    def __init__(
        self,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str = "segm",
        *,
        parity: str = "corrected",
        device: object = "auto",
        budget: MemoryBudget | None = None,
    ) -> None:
        self.cocoGt = cocoGt
        self.cocoDt = cocoDt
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
        return {name: value for name, value in vars(self).items() if name not in ("_builder", "_per_cell")}

    def _print(self, line: str) -> None:
        print(line)  # Looked up on each call, since DETR replaces `print` to silence all ranks but one.

    # Matching

    def evaluate(self) -> None:
        """Match the detections on `params.imgIds`."""
        start = time.perf_counter()
        p = self.params
        self._print("Running per image evaluation...")
        if p.useSegm is not None:
            p.iouType = "segm" if p.useSegm == 1 else "bbox"
            self._print(f"useSegm (deprecated) is not None. Running {p.iouType} evaluation")
        self._print(f"Evaluate annotation type *{p.iouType}*")
        p.imgIds = sorted_ids("imgIds", p.imgIds)
        params = self._matching_params(image_ids=p.imgIds)
        self._start_from(None)
        if self._has_other_steps():
            self._evaluate_per_cell()
        else:
            with inputs.numbering_as_given(self.cocoGt, self.cocoDt, params, self._options):
                given = self._read_inputs(params)
                self._evaluator = given.evaluate(retain_iou=self._retain_iou, **self._options)
            self._inputs = given
            given.warn_of_dropped(self._evaluator)
            self._evaluator.warn_of_missing_images()
        self._paramsEval = copied(p)
        self._print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def _has_other_steps(self) -> bool:
        """Whether a step of `evaluate` has been overridden, so that it must be called cell by cell."""
        return any(getattr(getattr(self, name), "__func__", None) is not own for name, own in _STEPS.items())

    def _read_inputs(self, params: gpucoco.params.Params) -> inputs.Inputs:
        return inputs.from_objects(self.cocoGt, self.cocoDt, params, self._options["parity"])

    def _matching_params(self, image_ids: Sequence[Any] | None = None) -> gpucoco.params.Params:
        _sort_axes(self.params)
        return grid_of(self.params, self._protocol, category_ids=self.params.catIds, image_ids=image_ids)

    def _start_from(self, evaluator: StreamingEvaluator | None) -> None:
        """Forget the last evaluation, and take these matches if there are any."""
        for name in (*_BUILT_WHEN_READ, "_inputs", "_per_cell", "_summary"):
            vars(self).pop(name, None)
        self._evaluator = evaluator

    def _check_has_cells(self) -> None:
        if self._protocol != COCOeval._protocol:
            raise InvalidConfig("LVIS has no evalImgs, ious or steps for single cells; use gpucoco.StreamingEvaluator")

    @cached_property
    def _builder(self) -> EvalImgsBuilder:
        self._check_has_cells()
        if self._inputs is None or self._evaluator is None:
            raise InvalidConfig(
                "evalImgs and ious are kept only by COCOeval.evaluate(). To evaluate batch by batch "
                "use gpucoco.torch.CocoEvaluator; for the matches, StreamingEvaluator with Params(retain_iou=True)"
            )
        self._retain_iou = True
        retained = self._evaluator.params.retain_iou
        evaluator = self._evaluator if retained else self._inputs.evaluate(retain_iou=True, **self._options)
        return EvalImgsBuilder(self._inputs, evaluator)

    @cached_property
    def ious(self) -> dict[Cell, Any]:
        """{(image, category): [D, G]}, or an empty list where either is missing."""
        filled = self._builder.ious()
        categories = _category_axis(self._paramsEval)
        return {(image, category): [] for image in self._paramsEval.imgIds for category in categories} | filled

    @cached_property
    def evalImgs(self) -> Any:
        """An entry per (category, area range, image), or None where the cell is empty."""
        by_area = self._builder.entries()
        p = self._paramsEval
        return [entries.get((i, k)) for k in _category_axis(p) for entries in by_area for i in p.imgIds]

    # The steps of `evaluate`, for code that calls or overrides them

    def _evaluate_per_cell(self) -> None:
        p = self.params
        categories = _category_axis(p)
        self._prepare()
        measure = self.computeOks if p.iouType == "keypoints" else self.computeIoU
        self.ious = {(i, k): measure(i, k) for i in p.imgIds for k in categories}
        cap = p.maxDets[-1]
        self.evalImgs = [self.evaluateImg(i, k, area, cap) for k in categories for area in p.areaRng for i in p.imgIds]

    def _grouped(self, coco: Any, is_ground_truth: bool) -> Grouped:
        """Copies of the annotations, so that the caller's stay as they are."""
        p = self.params
        ignores = PROTOCOLS["coco"].ignores
        cells = defaultdict(list)
        categories = set(p.catIds)
        for given in inputs.annotations_on(coco, p.imgIds):
            if given["category_id"] in categories:
                record = dict(given)
                if p.iouType in ("segm", "boundary"):
                    record["segmentation"] = coco.annToRLE(record)
                if is_ground_truth:
                    has_no_keypoints = p.iouType == "keypoints" and not _keypoint_count(record)
                    is_crowd = bool(record.get("iscrowd"))
                    record["ignore"] = int(ignores(is_crowd=is_crowd, has_no_keypoints=has_no_keypoints))
                cells[record["image_id"], record["category_id"]].append(record)
        return cells

    @cached_property
    def _gts(self) -> Grouped:
        return self._grouped(self.cocoGt, is_ground_truth=True)

    @cached_property
    def _dts(self) -> Grouped:
        return self._grouped(self.cocoDt, is_ground_truth=False)

    def _prepare(self) -> None:
        self._start_from(None)
        vars(self).update(_gts=self._gts, _dts=self._dts, evalImgs=defaultdict(list), ious={}, eval={})

    def _all_cells(self) -> PerCell:
        cells = self._per_cell
        if cells is None or cells.gts is not self._gts or cells.dts is not self._dts:
            self._check_has_cells()
            params = grid_of(self.params, "coco", category_ids=self.params.catIds)  # The caller's order stays.
            cells = self._per_cell = PerCell(self.cocoGt, self._gts, self._dts, self.params, params, self._options)
        return cells

    def computeIoU(self, imgId: Id, catId: Id) -> Any:
        """[D, G] by `params.iouType`, with the best detection first, or an empty list."""
        return self._all_cells().ious((imgId, catId), self.params)

    computeOks = computeIoU

    def evaluateImg(self, imgId: Id, catId: Id, aRng: Sequence[float], maxDet: int) -> Record | None:
        """One entry of `evalImgs`, from matching on `ious`."""
        return self._all_cells().entry((imgId, catId), aRng, maxDet, self.params, self.ious)

    # Results

    def accumulate(self, p: Any = None) -> None:
        """Make the curves. `p` may select images, categories, area ranges and thresholds, and lower the caps."""
        start = time.perf_counter()
        p = p or self.params
        evaluated = self._paramsEval
        self._print("Accumulating evaluation results...")
        if not evaluated:
            raise InvalidConfig("Please run evaluate() first")
        _sort_axes(p)
        _positions("maxDets", [max(p.maxDets[-1], evaluated.maxDets[-1])], evaluated.maxDets)
        _positions("useCats", [bool(p.useCats)], [bool(evaluated.useCats)])
        thresholds = _positions("iouThrs", list(p.iouThrs), list(evaluated.iouThrs))
        areas = _positions("areaRng", list(map(tuple, p.areaRng)), list(map(tuple, evaluated.areaRng)))
        whole = copy.copy(p)
        whole.iouThrs = evaluated.iouThrs
        whole.areaRng = evaluated.areaRng
        params = grid_of(whole, self._protocol)
        arrays = None
        vars(self).pop("eval", None)
        self._summary = None
        self._accumulated = {"params": p, "date": time.strftime("%Y-%m-%d %H:%M:%S")}
        if "evalImgs" in vars(self):
            arrays = self._accumulate_entries(p, params)
        else:
            self._summary = self._accumulate_matches(p, params)
        if (thresholds, areas) != (list(range(len(whole.iouThrs))), list(range(len(whole.areaRng)))):
            arrays = arrays or arrays_of(self._summary)  # type: ignore[arg-type]
            arrays = {name: array[thresholds].take(areas, axis=-2) for name, array in arrays.items()}
        if arrays:
            self.eval = self._as_eval(arrays)
        self._print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def _accumulate_matches(self, p: Any, params: gpucoco.params.Params) -> Summary:
        if self._evaluator is None:
            raise InvalidConfig("Please run evaluate() first")
        with self._evaluator._open_matches() as matches:
            category_ids = p.catIds if p.useCats else None
            parity = self._options["parity"]
            return summarize_under(matches, params, parity=parity, image_ids=p.imgIds, category_ids=category_ids)

    def _accumulate_entries(self, p: Any, params: gpucoco.params.Params) -> Arrays:
        evaluated = self._paramsEval
        flat = self.evalImgs
        shape = len(_category_axis(evaluated)), len(evaluated.areaRng), len(evaluated.imgIds)
        if len(flat) != np.prod(shape):
            raise InvalidConfig(
                f"evalImgs has {len(flat)} entries, but _paramsEval describes {list(shape)} (categories, area ranges, "
                "images). To merge batches or ranks, use gpucoco.torch.CocoEvaluator"
            )
        _positions("imgIds", p.imgIds, evaluated.imgIds)
        categories = _positions("catIds", _category_axis(p), _category_axis(evaluated))
        wanted = set(p.imgIds)
        entries = np.fromiter(flat, object, len(flat)).reshape(shape)[categories]
        entries = entries.compress([id in wanted for id in evaluated.imgIds], axis=-1)
        return accumulate_entries(entries, params, parity=self._options["parity"], device=self._options["device"])

    def _as_eval(self, arrays: Arrays) -> Record:
        return {**self._accumulated, "counts": list(arrays["precision"].shape), **arrays}

    @cached_property
    def eval(self) -> Record:
        """`precision` and `scores` [T, R, K, A, M], `recall` [T, K, A, M], `params`, `counts` and `date`."""
        return self._as_eval(arrays_of(self._summary)) if self._summary else {}

    def _figures(self) -> Summary:
        ready = None if "eval" in vars(self) else self._summary
        if ready and grid_of(self._accumulated["params"], self._protocol) == ready.params:
            return ready
        if not self.eval:
            raise InvalidConfig("Please run accumulate() first")
        p = self.eval.get("params", self.params)
        return SummaryOfArrays(
            self.eval,
            grid_of(p, self._protocol),
            parity=self._options["parity"],
            dataset=self._evaluator.dataset if self._evaluator else None,
            category_ids=_category_axis(p),
        )

    def summarize(self) -> None:
        """Print the familiar lines, and set `stats`."""
        summary = self._figures()
        for line in str(summary).splitlines():
            self._print(line)
        self.stats = summary.stats.copy()

    def analyses(self, *, retain_iou: bool = True, error_analysis: bool = True) -> gpucoco.Cells:
        """What `evaluate` scored, as `Cells`. It matches again, with this `retain_iou` and `error_analysis`."""
        if self._inputs is None:
            raise InvalidConfig(
                "analyses() needs evaluate() first, with no step overridden. A CocoEvaluator has its own analyses()"
            )
        params = self._inputs.params
        params = dataclasses.replace(params, error_analysis=error_analysis and params.use_cats)
        evaluator = dataclasses.replace(self._inputs, params=params).evaluate(retain_iou=retain_iou, **self._options)
        if self._evaluator is not None:
            evaluator._warn_once = self._evaluator._warn_once
        return evaluator.snapshot_with_cells()[1]

    def __str__(self) -> str:
        """The lines of `summarize`. Like the originals, it sets `stats`."""
        if not self._summary and not self.eval:
            return repr(self)
        summary = self._figures()
        if not len(self.stats) or len(self.stats) == len(summary.stats):  # A subclass may have figures of its own.
            self.stats = summary.stats.copy()
        return str(summary)


_STEPS = {name: vars(COCOeval)[name] for name in ("_prepare", "computeIoU", "computeOks", "evaluateImg")}

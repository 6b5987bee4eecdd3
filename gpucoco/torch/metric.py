"""torchmetrics' `MeanAveragePrecision`, on an `EvaluatorGroup`."""

from __future__ import annotations

import copy
import functools
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.utilities import rank_zero_warn
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from gpucoco import Cells, Frame, MemoryBudget, Summary, pickling
from gpucoco.analysis.by_cell import column_by_image
from gpucoco.analysis.summaries import mean_of_defined, summarize_in_order
from gpucoco.atomic import Lock, assignment
from gpucoco.backend.arrays import never_compiled
from gpucoco.backend.base import staying_warm
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.ids import Id
from gpucoco.data.objects import BOX_FORMAT, class_names_of
from gpucoco.errors import InvalidConfig, WarnOnce
from gpucoco.group import ClassNames, EvaluatorGroup, FileNames
from gpucoco.params import Params, check_choice, names_by_label, one_iou_type, sorted_caps
from gpucoco.torch import coco_files, inputs, legacy
from gpucoco.torch.inputs import GEOMETRY_KEYS, Dicts, evaluator_name

M = TypeVar("M", bound=type)
_SIZES = ("small", "medium", "large")
# torchmetrics' lists of one tensor per image: the table and column that each is read from, and those that are not kept.
_STATE_LISTS = {
    "detection_labels": ("detections", "category"),
    "detection_scores": ("detections", "score"),
    "groundtruth_labels": ("ground_truth", "category"),
}
_NOT_KEPT = ("detection_box", "detection_mask", *(f"groundtruth_{name}" for name in ("box", "mask", "crowds", "area")))


def _given_or(values: Any, default: Any) -> Any:
    """An empty list asks for the default too. `values or default` would fail for an array."""
    return default if values is None or (isinstance(values, list | tuple) and not values) else values


def _iou_types(given: str | Sequence[str]) -> tuple[str, ...]:
    iou_types = (given,) if isinstance(given, str) else tuple(given)
    for each in iou_types or [None]:
        check_choice("iou_type", each, tuple(GEOMETRY_KEYS))
    return iou_types


def _float32(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _wrapping_its_methods(cls: M) -> M:
    """Has the class wrap `update` and `compute` at each call. Threads take turns at them, and neither is compiled.

    `Metric` keeps such wrappers in each instance. They refer back to it, so its memory would wait for a cyclic
    collection, which a full GPU does not bring about.
    """

    def wrapped(name: str, method: Any) -> Any:
        @functools.wraps(method)
        def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                if self.__class__ is not cls:  # A subclass calls, from within its own wrapper.
                    return method(self, *args, **kwargs)
                return getattr(self, f"_wrap_{name}")(types.MethodType(method, self))(*args, **kwargs)

        return never_compiled(run)

    for name in ("update", "compute"):
        setattr(cls, name, wrapped(name, getattr(cls, name)))
    return cls


@pickling.public("gpucoco.torch")
@_wrapping_its_methods
class MeanAveragePrecision(Metric):
    """`torchmetrics.detection.MeanAveragePrecision`, with the same arguments, inputs and results.

    It matches on the tensors' device. If every target has an `image_id`, a sampler's repeats are left out.
    `compute_on_cpu` changes nothing.

    Args:
        backend: Decides only the cap of `map`: 100 for "pycocotools", and the largest for "faster_coco_eval".
        parity: As in `StreamingEvaluator`.
        budget: Likewise.
        checks: Likewise.
        retain_iou: As in `Params`, for `analyses`.
        error_analysis: Likewise.
        class_names: {label: name}, or a list that labels index, for `analyses`. It changes no figure.
        file_names: {image id: path}, or a list that ids index, for targets that have no `file_name`.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    warn_on_many_detections = True
    keep_inputs = False  # If true, `update` also copies its inputs to the host, for `tm_to_coco`.
    class_names = None  # Not annotated, for TorchScript.
    file_names = None
    _object_names = None  # {label: name}, from other packages' objects

    def __init__(
        self,
        box_format: str = "xyxy",
        iou_type: str | Sequence[str] = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: str = "macro",
        backend: str = "pycocotools",
        *,
        parity: str = "corrected",
        budget: MemoryBudget | None = None,
        checks: str = "immediate",
        retain_iou: bool = False,
        error_analysis: bool = False,
        class_names: ClassNames | None = None,
        file_names: FileNames | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_up(WarnOnce())
        self._inputs: list[list[list[coco_files.Record]]] = []  # each image's detections and GTs, with `keep_inputs`
        self.iou_type = _iou_types(iou_type)
        check_choice("box_format", box_format, tuple(BOX_FORMATS))
        for name, flag in {"class_metrics": class_metrics, "extended_summary": extended_summary}.items():
            if not isinstance(flag, bool | np.bool_):
                raise InvalidConfig(f"{name} is {flag!r}; it must be True or False")
        check_choice("average", average, ("macro", "micro"))
        check_choice("backend", backend, ("pycocotools", "faster_coco_eval"))
        check_choice("parity", parity, ("corrected", "strict"))
        check_choice("checks", checks, ("immediate", "deferred"))
        if self.dist_sync_fn is not None:
            raise InvalidConfig("dist_sync_fn cannot be used: the state is not tensors. Pass process_group instead")
        self.box_format = box_format
        self.average = average
        self.parity = parity
        self.budget = budget
        self.checks = checks
        self.retain_iou = retain_iou
        self.error_analysis = error_analysis
        self.class_names = None if class_names is None else names_by_label(class_names)
        self.file_names = file_names
        self.class_metrics = class_metrics
        self.extended_summary = extended_summary
        self.backend = backend
        grid = Params(  # torchmetrics' default grids are rounded to float32.
            iou_thresholds=_given_or(iou_thresholds, torch.linspace(0.5, 0.95, 10, device="cpu")),
            recall_thresholds=_given_or(rec_thresholds, torch.linspace(0.0, 1.0, 101, device="cpu")),
        )
        self.iou_thresholds = list(grid.iou_thresholds)
        self.rec_thresholds = list(grid.recall_thresholds)
        caps = grid.caps if max_detection_thresholds is None else max_detection_thresholds
        self.max_detection_thresholds = list(sorted_caps(caps))
        if len(self.max_detection_thresholds) != 3:
            raise InvalidConfig(f"max_detection_thresholds is {max_detection_thresholds}; it must have length 3")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _wrapping_its_methods(cls)

    def _set_up(self, warn_once: WarnOnce) -> None:
        """What no pickle holds. Metrics that share a `WarnOnce` give each warning once among them."""
        for name in ("update", "compute"):
            vars(self).pop(name, None)
        self._lock = Lock()
        self._warn_once = warn_once
        warn_once.given.add("cap")  # torchmetrics' own warning takes its place.
        for holder in (vars(self), vars(self)["_cache"] or {}):  # `sync` puts this rank's own group aside.
            if "_group" in holder:
                holder["_group"].warn_through(warn_once)

    # The state. None of it goes through `add_state`, so a MetricCollection never takes two metrics for one.

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = super().__getstate__()
        return pickling.versioned({name: state[name] for name in state if name not in ("_lock", "_warn_once")})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.upgraded(state) if pickling.pop_version(state) < 2 else state)
        self._set_up(WarnOnce())

    @torch.jit.unused
    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, and return its own result.

        torchmetrics would put the state aside meanwhile, and an interruption would lose it. A twin scores the batch.
        """
        if self._is_synced:
            raise TorchMetricsUserError("the metric is synced; call unsync() before giving it a batch")
        with self._lock, staying_warm():
            self.update(*args, **kwargs)
            twin = type(self).__new__(type(self))
            settings = {name: value for name, value in vars(self).items() if name != "_group"}
            vars(twin).update(settings | copy.deepcopy(self._defaults))
            twin._update_count = 0
            twin._to_sync = self.dist_sync_on_step
            twin.warn_on_many_detections = False
            twin.keep_inputs = False
            twin.update(*args, **kwargs)
            self._forward_cache: Any = twin.compute()
            del twin  # What it frees stays cached only within this block.
            return self._forward_cache

    def _params(self) -> dict[str, Params]:
        """Those of each evaluator that the attributes call for, by its name."""
        keys = [(iou_type, self.average) for iou_type in self.iou_type]
        # Micro averaging hides the classes, which are reported all the same.
        keys += [(iou_type, "macro") for iou_type in (self.iou_type if self.class_metrics else [min(self.iou_type)])]
        return {
            evaluator_name(iou_type, average): Params(
                iou_type=iou_type,
                iou_thresholds=self.iou_thresholds,
                recall_thresholds=self.rec_thresholds,
                max_dets=self.max_detection_thresholds,
                retain_iou=(self.extended_summary or self.retain_iou) and average == self.average,
                error_analysis=self.error_analysis and average == self.average,
            )
            for iou_type, average in keys
        }

    def _check_settings(self) -> None:
        """torchmetrics matches in `compute`, so its attributes may change until then. Here `update` has matched."""
        for key, wanted in self._params().items():
            used = self._group.evaluators[key].params if key in self._group.evaluators else None
            same_grid = used is not None and all(
                getattr(used, name) == getattr(wanted, name) for name in ("iou_thresholds", "recall_thresholds", "caps")
            )
            if used is None or not same_grid or wanted.retain_iou > used.retain_iou:
                raise InvalidConfig(
                    "the metric's settings changed after update(), which has already matched with the old ones. "
                    "Change them before the first update(), or after reset()"
                )

    def __getattr__(self, name: str) -> Any:
        if name == "_group":  # Made at first use, so that attributes set after construction count, as in torchmetrics.
            options = {"parity": self.parity, "budget": self.budget, "checks": self.checks}
            self._group: EvaluatorGroup = EvaluatorGroup.start(None, self._params(), self._warn_once, **options)
            return self._group
        if name in _STATE_LISTS:
            if "_group" not in vars(self):
                return []
            with self._group.evaluators[min(self.iou_type)]._open_matches() as matches:
                values, counts = column_by_image(matches, *_STATE_LISTS[name])
            return list(torch.split(torch.from_numpy(values), counts))
        if name in _NOT_KEPT:
            raise AttributeError(f"{name} is not kept: this metric holds matches, not inputs. Keep what you pass to it")
        return super().__getattr__(name)

    def _copy_state_dict(self) -> dict[str, Any]:
        """What `sync` puts aside. It then replaces the group and never changes it, so that needs no copy."""
        return {**super()._copy_state_dict(), "_group": self._group}

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        super()._sync_dist(dist_sync_fn, process_group)
        self._group = self._group.gather(process_group or self.process_group)

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        before = self.device
        super()._apply(fn, exclude_state)
        if self.device != before and "_group" in vars(self):
            for evaluator in self._group.evaluators.values():
                evaluator.to("auto")  # It leaves the old device, and follows the next batch.
        return self

    def reset(self) -> None:
        """Forget every batch."""
        super().reset()
        self._warn_once.start_epoch()
        self._inputs = []
        vars(self).pop("_object_names", None)
        vars(self).pop("_group", None)  # Dropping the evaluators gives their memory back.

    def persistent(self, mode: bool = False) -> None:
        """Only False is accepted, since the state is not tensors."""
        if mode:
            raise InvalidConfig("this metric's state cannot go into a state_dict; pickle the metric to keep it")

    def update(
        self,
        preds: Dicts,
        target: Dicts,
        *,  # They are named one by one, since a MetricCollection would hand `**options` the other metrics' too.
        frame: Frame | None = None,
        target_frame: Frame | None = None,
        mask_threshold: float | None = None,
        mask_extent: str = "input",
        rescore_by: str | None = None,
        mask_grid: tuple[int, int] | None = None,
    ) -> None:
        """Add a batch, given as one dict per image. Both have `labels`, and `boxes` or `masks` or both.

        `preds` also have `scores`; `target` may have `iscrowd`, `area`, `image_id` and `file_name`.

        For a model's raw output, `preds` may have `prototypes` and `coefficients`. `frame`, `mask_threshold`,
        `mask_extent`, `rescore_by` and `mask_grid` are those of `Detections`, and `target_frame` is the targets' own
        frame. An image's size is either dict's `image_size`, or else that of the target's masks.
        """
        geometry = {GEOMETRY_KEYS[iou_type] for iou_type in self.iou_type}
        options = {
            "frame": frame,
            "mask_threshold": mask_threshold,
            "mask_extent": mask_extent,
            "rescore_by": rescore_by,
            "mask_grid": mask_grid,
        }
        preds, target = inputs.as_dicts(preds, target, geometry)
        detections, targets = inputs.read(preds, target, geometry, self.box_format, self._group, target_frame, options)
        if self.keep_inputs and (detections._resamples_masks or target_frame):
            raise InvalidConfig("keep_inputs needs inputs in the image's pixels. Write raw output with gpucoco.export")
        cap = self.max_detection_thresholds[-1]
        if self.warn_on_many_detections and max(cast("list[int]", detections.counts), default=0) > cap:
            rank_zero_warn(  # Callers filter it by its first sentence, which is torchmetrics'.
                f"Encountered more than {cap} detections in a single image. Only that many of each class are "
                "scored. Raise max_detection_thresholds, or set the metric's warn_on_many_detections to False",
                UserWarning,
            )
        pairs = zip(preds, target, strict=True) if self.keep_inputs else ()
        kept = [
            [coco_files.as_records(entry, geometry, entry.get(BOX_FORMAT, self.box_format)) for entry in pair]
            for pair in pairs
        ]
        also = [functools.partial(self._inputs.extend, kept)]
        if named := class_names_of(preds, target):
            also.append(assignment(self, "_object_names", (self._object_names or {}) | named))
        names = inputs.names(preds, target, targets)
        self._group.update(detections, targets, names=names, adapt=self._for_evaluator, also=also)

    _for_evaluator = staticmethod(inputs.for_average)

    # The results

    def compute(self) -> dict[str, Any]:
        """torchmetrics' result dict, as tensors on the CPU."""
        if self._update_count and "_group" not in vars(self):
            raise InvalidConfig("this metric cannot share another's state: leave it out of compute_groups")
        self._check_settings()
        result = self._result()  # Its summaries are freed with its frame.
        self._group.release_scratch()
        return result

    def _scored_images(self, group: EvaluatorGroup) -> dict[Id, int]:
        return group.scored_images()

    def _result(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        images = self._scored_images(self._group)

        @functools.cache
        def summary_of(name: str) -> Summary:
            with self._group.evaluators[name]._open_matches() as matches:
                return summarize_in_order(matches, list(images.values()))

        caps = self.max_detection_thresholds
        names = ["map", "map_50", "map_75", *(f"map_{size}" for size in _SIZES)]
        names += [f"mar_{suffix}" for suffix in (*caps, *_SIZES)]
        for iou_type in self.iou_type:
            evaluator = self._group.evaluators[evaluator_name(iou_type, self.average)]
            own: dict[str, Any]
            if not images or (self.iou_type == ("segm",) and not evaluator.detections_seen):
                own = {name: _float32(-1) for name in names}  # torchmetrics evaluates nothing then.
            else:
                summary = summary_of(evaluator_name(iou_type, self.average))
                own = dict(zip(names, _float32(summary.stats), strict=True))
                map_cap = caps[-1] if self.backend == "faster_coco_eval" else summary.figures[0].cap
                if map_cap != summary.figures[0].cap:
                    own["map"] = _float32(mean_of_defined(summary.precision[:, :, :, 0, -1]))
                if self.extended_summary:
                    own["ious"] = _ious(evaluator.retained_ious or {}, images, summary.category_ids)
                    own |= {
                        name: torch.from_numpy(getattr(summary, name)) for name in ("precision", "recall", "scores")
                    }
                by_class = _per_class(summary_of(iou_type), map_cap) if self.class_metrics else (-1, -1)
                own["map_per_class"], own[f"mar_{caps[-1]}_per_class"] = map(_float32, by_class)
            prefix = f"{iou_type}_" if len(self.iou_type) > 1 else ""
            result |= {prefix + name: value for name, value in own.items()}
        classes = summary_of(min(self.iou_type)).category_ids
        return result | {"classes": torch.tensor(classes, dtype=torch.int32, device="cpu")}

    def analyses(self, iou_type: str | None = None) -> Cells:
        """The matches that `compute` scores, as `Cells`. Every rank must call it, as it must `compute`."""
        name = evaluator_name(one_iou_type(iou_type, self.iou_type), self.average)
        with self._lock:
            self._check_settings()
            merges = self.sync_on_compute and not self._is_synced and self.distributed_available_fn()
            group = self._group.gather(self.process_group) if merges else self._group
            positions = self._scored_images(group).values()
            class_names = self._object_names if self.class_names is None else self.class_names
            if class_names and self.average == "micro":  # Its one class has the label 0.
                class_names = {0: "all"}
            return group.analyses(name, positions, class_names=class_names, file_names=self.file_names)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a sequence of them; by default, that of `compute`."""
        return self._plot(val, ax)

    # COCO's files

    def tm_to_coco(self, name: str = "tm_map_input") -> None:
        """Write this rank's images as `{name}_preds.json` and `{name}_target.json`. It needs `keep_inputs`."""
        with self._lock:
            if "_group" in vars(self) and len(self._inputs) != len(self._group.scored_images()):
                raise InvalidConfig(
                    "tm_to_coco needs the inputs, and this metric holds only matches. "
                    "Set metric.keep_inputs = True before the first update(), and call it while not synced"
                )
            coco_files.write(name, self._inputs)

    @staticmethod
    def coco_to_tm(
        coco_preds: str | os.PathLike[str],
        coco_target: str | os.PathLike[str],
        iou_type: str | Sequence[str] = ("bbox",),
        backend: str = "pycocotools",
    ) -> tuple[list[dict[str, torch.Tensor]], list[dict[str, torch.Tensor]]]:
        """`preds` and `target`, with xywh boxes, from a results file and an annotation file. `backend` is not used.

        As in torchmetrics, images without ground truth are left out.
        """
        return coco_files.read(coco_preds, coco_target, [GEOMETRY_KEYS[each] for each in _iou_types(iou_type)])


def _per_class(summary: Summary, cap: int) -> tuple[Any, Any]:
    """[K] each: AP at `cap`, and recall at the largest. A class with no GTs is -1 throughout."""
    classes = len(summary.category_ids)
    recall = np.ascontiguousarray(summary.recall[:, :, 0, -1].T).mean(axis=1)
    if cap not in summary.max_dets or not classes:
        return np.full(classes, -1.0), recall
    precision = summary.precision[:, :, :, 0, summary.max_dets.index(cap)].reshape(-1, classes)
    return np.ascontiguousarray(precision.T).mean(axis=1), recall


def _ious(retained: Mapping[tuple[Id, Id], Any], images: Mapping[Id, int], classes: Sequence[Id]) -> dict[Any, Any]:
    """{(image, class): float32 [D, G]}, with an empty list where either is missing."""
    return {
        (name, label): _float32(retained[label, position]) if (label, position) in retained else []
        for name, position in images.items()
        for label in classes
    }

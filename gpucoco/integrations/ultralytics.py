"""Validators and trainers for Ultralytics. After `install()`, `model.train()` and `model.val()` use them.

They subclass the package's own, whose loop over the images still runs for `save_json`, `save_txt` and `visualize`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from gpucoco import Cells, InvalidConfig, Params, StreamingEvaluator, distributed
from gpucoco.analysis.by_cell import column_by_image
from gpucoco.analysis.summaries import class_curves
from gpucoco.analysis.tables import per_image
from gpucoco.group import EvaluatorGroup, Names
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.ultralytics_batches import (
    Batches,
    Columns,
    RawMasks,
    Tensors,
    at_mask_size,
    gt_counts,
    mask_columns,
    pose_columns,
)
from gpucoco.integrations.versions import check_version
from gpucoco.label_maps.counting import CountsPairs
from gpucoco.params import one_iou_type

check_version("ultralytics")  # An older release fails obscurely in the lines below.

import ultralytics  # noqa: E402
from ultralytics.models.yolo import YOLO, detect, obb, pose, segment, semantic  # noqa: E402
from ultralytics.nn.tasks import guess_model_task, yaml_model_load  # noqa: E402
from ultralytics.utils import DEFAULT_CFG, LOGGER, RANK, checks, metrics, ops  # noqa: E402

_AXIS = np.linspace(0, 1, 1000)  # The curves are sampled at these scores, or at these recalls.
_RESULT_NAMES = {"bbox": "box", "probiou": "box", "segm": "seg", "keypoints": "pose"}
_PLOT_PREFIXES = {"box": "Box", "seg": "Mask", "pose": "Pose"}
_CONFUSION_IOU = 0.45  # A pair counts in the confusion matrix if its IoU is above this.
_CONFUSES_BY_SCORE = checks.check_version(ultralytics.__version__, ">=8.4.184")  # Earlier ones go by IoU first.
_IGNORED_PIXEL = 255
_OPTIONS = "report", "retain_iou", "error_analysis", "class_names"
_MOST_REPORTED_PAIRS = 10**8  # The report's pictures keep an IoU, of 8 bytes, for each pair in a cell.


def install() -> None:
    """Make every `YOLO` model train and validate with gpucoco, for each task that it scores.

    Those are detection, segmentation, poses, oriented boxes and semantic segmentation. Other tasks, other model
    classes, and a `trainer` or `validator` that you pass are left as they are.
    """
    if not isinstance(YOLO.task_map, _TaskMap):
        YOLO.task_map = _TaskMap(YOLO.task_map)


class _TaskMap:
    """`YOLO.task_map` with our classes in the place of the package's own. A trainer's class reaches its other ranks."""

    def __init__(self, stock: property) -> None:
        self.stock = stock

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        tasks = self.stock.__get__(model)
        for trainer in (DetectionTrainer, SegmentationTrainer, PoseTrainer, OBBTrainer, SemanticSegmentationTrainer):
            tasks[trainer._VALIDATOR._TASK] |= {"trainer": trainer, "validator": trainer._VALIDATOR}
        return tasks


def _check_task(user: object, own_task: str, task: str | None) -> None:
    if task not in (None, own_task):
        raise InvalidConfig(
            f"{type(user).__name__} is for the task {own_task!r}, but this model's is {task!r}. Leave the class out, "
            "and call gpucoco.integrations.ultralytics.install() first, which picks the right one"
        )


@contextlib.contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    """For work on the report, whose failure must not cost a finished training its results."""
    try:
        yield
    except Exception as error:  # torch, CuPy and matplotlib each have errors of their own, as for a lack of memory.
        LOGGER.warning(f"{consequence} ({type(error).__name__}: {error})")


class _OfOneTask:
    """A validator that refuses a model of another task."""

    _TASK: ClassVar[str]

    def __init__(self, dataloader: Any = None, save_dir: Any = None, args: Any = None, _callbacks: Any = None) -> None:
        if isinstance(args, dict) and args.get("model"):  # `model.val` names its model, and that one's task.
            _check_task(self, self._TASK, args.get("task"))
        super().__init__(dataloader, save_dir, args, _callbacks)  # type: ignore[call-arg]

    def init_metrics(self, model: torch.nn.Module) -> None:
        inner = getattr(model, "model", None)  # An exported model has its task itself, and torch's is wrapped.
        _check_task(self, self._TASK, getattr(model, "task", None) or getattr(inner, "task", None))
        super().init_metrics(model)  # type: ignore[misc]


class _Filled:
    """The validator fills these results in, so they collect and compute nothing themselves."""

    _group: EvaluatorGroup | None = None
    _captions: Mapping[str, Any] = {}

    def update_stats(self, stat: object) -> None:
        pass

    def process(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def analyses(self, iou_type: str | None = None) -> Cells:
        """The matches behind these results, as `Cells`. With masks or poses, name "bbox", "segm" or "keypoints"."""
        if self._group is None:
            raise InvalidConfig("analyses() needs a validation that has ended, and on several ranks the first rank")
        return self._group.analyses(one_iou_type(iou_type, list(self._group.evaluators)), **self._captions)


class DetMetrics(_Filled, metrics.DetMetrics):  # type: ignore[misc]
    """The results of `DetectionValidator`."""


class SegmentMetrics(_Filled, metrics.SegmentMetrics):  # type: ignore[misc]
    """The results of `SegmentationValidator`."""


class PoseMetrics(_Filled, metrics.PoseMetrics):  # type: ignore[misc]
    """The results of `PoseValidator`."""


class OBBMetrics(_Filled, metrics.OBBMetrics):  # type: ignore[misc]
    """The results of `OBBValidator`."""


class DetectionValidator(_OfOneTask, Analysable, detect.DetectionValidator):  # type: ignore[misc]
    """For `model.val(validator=...)`. It matches each batch on the device that made it.

    Attributes:
        evaluators: The last run's `StreamingEvaluator` for "box", and for "seg" or "pose", with every rank's images.
        report: Whether a validation with `plots=True`, other than an epoch's, writes report.html to its folder.
    """

    report = True
    _TASK = "detect"
    _BOX_IOU = "bbox"
    _RESULTS: ClassVar[type] = DetMetrics
    _BATCHES_PER_UPDATE = 16  # An update for each adds a fifth to the time for boxes, and doubles it for poses.

    def __init__(self, dataloader: Any = None, save_dir: Any = None, args: Any = None, _callbacks: Any = None) -> None:
        super().__init__(dataloader, save_dir, args, _callbacks)
        self.metrics = self._RESULTS()

    @property
    def evaluators(self) -> dict[str, StreamingEvaluator]:
        return {_RESULT_NAMES[iou_type]: each for iou_type, each in self._group.evaluators.items()}

    def _further_params(self) -> dict[str, Params]:
        return {}

    def init_metrics(self, model: torch.nn.Module) -> None:
        """Ultralytics' hook at the start of a run."""
        super().init_metrics(model)
        args = self.args
        plots_on_host = args.plots and (args.visualize or not _CONFUSES_BY_SCORE)
        self._runs_stock_loop = args.save_json or args.save_txt or plots_on_host
        self._writes_report = self.report and args.plots and not self.training and self.dataloader is not None
        draws = self._writes_report and self._most_pairs() <= _MOST_REPORTED_PAIRS
        boxes = Params(protocol="ultralytics", iou_type=self._BOX_IOU, error_analysis=self._writes_report and not draws)
        # The CPU has no waits to save, and is quicker on rows that are still in its cache.
        self._checks = "immediate" if self.device.type == "cpu" else "deferred"
        self._group = self._new_group(None, {self._BOX_IOU: boxes, **self._further_params()}, checks=self._checks)
        self._confusions = self._new_confusions() if args.plots and not self._runs_stock_loop else None
        self._last_group = self.metrics._group = None
        self._drawn: EvaluatorGroup | None = None
        self._waiting = Batches(in_photographs=self.retain_iou)
        self._to_draw = Batches(in_photographs=True) if draws else None

    def _most_pairs(self) -> int:
        labels = getattr(self.dataloader.dataset, "labels", ())
        return int(self.args.max_det * sum(len(image["cls"]) for image in labels))

    def _new_confusions(self) -> EvaluatorGroup:
        """An evaluator whose error analysis pairs boxes across classes, as the package's confusion matrix does."""
        own = self.evaluators["box"].params
        threshold = math.nextafter(_CONFUSION_IOU, 1)
        params = dataclasses.replace(
            own, protocol="coco", iou_thresholds=[threshold], retain_iou=False, error_analysis=True
        )
        return EvaluatorGroup.start(None, {"confusions": params}, self._warn_once, checks=self._checks)

    def preprocess(self, batch: Tensors) -> Any:
        """Counts the GTs while they are still on the host."""
        return super().preprocess(batch | {"gt_counts": gt_counts(batch)})

    def _shapes(self, preds: list[Tensors], batch: Tensors) -> tuple[Columns, Columns]:
        """The detections' and the GTs' masks or keypoints, if the task has any."""
        return {}, {}

    def update_metrics(self, preds: list[Tensors], batch: Tensors) -> None:
        """Adds a batch."""
        preds = [self._prepare_pred(pred) for pred in preds]
        self._waiting.add(preds, batch, self._shapes(preds, batch))
        if self._to_draw is not None:
            self._to_draw.add(preds, batch)
        if len(self._waiting) >= self._BATCHES_PER_UPDATE:
            self._match_waiting()
        if self._runs_stock_loop:
            super().update_metrics(preds, batch)
        else:
            self.seen += len(preds)

    def _match_waiting(self) -> None:
        waiting, self._waiting = self._waiting, Batches(in_photographs=self.retain_iou)
        if waiting:
            sides: list[Any] = [self._group.within_reach(side) for side in waiting.sides()]

            def adapt(iou_type: str, side: Any) -> Any:
                return at_mask_size(sides[0], side) if iou_type == "segm" else side

            self._group.update(*sides, names=Names(files=waiting.files), adapt=adapt)
            if self._confusions:
                self._confusions.update(*sides)

    def _process_batch(self, preds: Tensors, batch: Tensors) -> dict[str, Any]:
        """The package's own matching is left out."""
        return {}

    def gather_stats(self) -> None:
        """Merges the ranks' partials. The package adds up their confusion matrices."""
        self._match_waiting()
        if self._confusions:
            self._count_confusions(self._confusions.evaluators["confusions"])
            self._confusions = None
        super().gather_stats()
        if RANK >= 0:
            self._group = self._group.gather()
        self._drawn = self._match_for_pictures()

    def _match_for_pictures(self) -> EvaluatorGroup | None:
        """Matches all boxes again, and keeps their IoUs. That takes waits, so it is left to the end."""
        batches, self._to_draw = self._to_draw, None
        if batches is None:
            return None
        params = dataclasses.replace(self.evaluators["box"].params, retain_iou=True, error_analysis=True)
        with _only_warning("gpucoco's report will have no pictures"):
            with distributed.fail_together() if RANK >= 0 else contextlib.nullcontext():
                group = EvaluatorGroup.start(None, {self._BOX_IOU: params}, self._warn_once)
                if batches:
                    group.update(*batches.sides(), names=Names(files=batches.files))
            return group.gather() if RANK >= 0 else group
        return None

    def _count_confusions(self, evaluator: StreamingEvaluator) -> None:
        """The package has a row for each predicted class. Its last row and column are the background."""
        found = evaluator.confusion_matrix(min_score=math.nextafter(float(np.float32(self.args.conf)), math.inf))
        labels = np.array([*found.category_ids, self.nc])
        self.confusion_matrix.matrix[np.ix_(labels, labels)] += found.counts.T

    def get_stats(self) -> Any:
        """Fills in `metrics`, and returns its figures by name."""
        self._group.check()
        self._last_group = self.metrics._group = self._group
        self._known = {"class_names": self.names}
        self.metrics._captions = {"class_names": self.class_names or self.names}
        image_names = [os.path.basename(file or "") for file in self._group.file_names()]
        self._count_ground_truth()
        for name, evaluator in self.evaluators.items():
            self._fill(getattr(self.metrics, name), evaluator, image_names)
            if self.args.plots and self.metrics.nt_per_class.any():
                self._plot_curves(getattr(self.metrics, name), _PLOT_PREFIXES[name])
        if self._drawn:
            self._group.evaluators |= self._drawn.evaluators
        if self._writes_report:
            self._write_report()
        self._group.release_scratch()
        return super().get_stats()

    def _write_report(self) -> None:
        path = self.save_dir / "report.html"
        with _only_warning(f"gpucoco could not write {path}"):
            self.analyses(self._BOX_IOU).write_report(path, title=self.save_dir.name)
            LOGGER.info(f"gpucoco's report is in {path}")

    def _count_ground_truth(self) -> None:
        with self.evaluators["box"]._open_matches() as matches:
            labels, counts = column_by_image(matches, "ground_truth", "category")
        labels = labels.astype(int)
        in_images = np.unique(np.arange(len(counts)).repeat(counts) << 32 | labels) & 0xFFFFFFFF
        self.metrics.nt_per_class = np.bincount(labels, minlength=len(self.names))
        self.metrics.nt_per_image = np.bincount(in_images, minlength=len(self.names))

    def _fill(self, results: Any, evaluator: StreamingEvaluator, image_names: list[str]) -> None:
        """The results cover only the classes that have GTs."""
        with evaluator._open_matches() as matches:
            curves = class_curves(matches, _AXIS.tolist())
            by_image = per_image(matches)
        classes = curves.category_ids.astype(int)
        by_recall = curves.precision if len(classes) else np.zeros((1, len(_AXIS)))
        precision = curves.figures["precision"]
        recall = curves.figures["recall"]
        results.nc = len(self.names)
        at_best = (precision, recall, _f1(precision, recall), curves.ap, classes)
        results.update((*at_best, *curves.samples, _f1(*curves.samples), _AXIS.copy(), by_recall))
        counts = (by_image[column].tolist() for column in ("tp_at_50", "n_gt", "n_dt"))
        for name, found, gts, detections in zip(image_names, *counts, strict=True):
            results.update_image_metrics(np.array([[found]]), np.empty(gts), np.empty(detections), name)

    def _plot_curves(self, results: Any, prefix: str) -> None:
        names = dict(enumerate(self.names[label] for label in results.ap_class_index))
        path = self.save_dir / f"{prefix}PR_curve.png"
        metrics.plot_pr_curve(_AXIS, results.prec_values, results.all_ap, path, names, on_plot=self.on_plot)
        for short, label in {"F1": "F1", "P": "Precision", "R": "Recall"}.items():
            curve = getattr(results, f"{short.lower()}_curve")
            path = self.save_dir / f"{prefix}{short}_curve.png"
            metrics.plot_mc_curve(_AXIS, curve, path, names, ylabel=label, on_plot=self.on_plot)


def _f1(precision: Any, recall: Any) -> Any:
    return 2 * precision * recall / (precision + recall + 1e-16)


class SegmentationValidator(DetectionValidator, segment.SegmentationValidator):  # type: ignore[misc]
    """`DetectionValidator` for boxes and masks, which it scores from the prototypes and their coefficients."""

    _TASK = "segment"
    _RESULTS = SegmentMetrics
    _BATCHES_PER_UPDATE = 1  # Masks are too large to keep.

    def init_metrics(self, model: torch.nn.Module) -> None:
        """Ultralytics' hook at the start of a run."""
        super().init_metrics(model)
        if not self._runs_stock_loop:
            self.process = RawMasks

    def _further_params(self) -> dict[str, Params]:
        return {"segm": Params(protocol="ultralytics", iou_type="segm")}

    def _shapes(self, preds: list[Tensors], batch: Tensors) -> tuple[Columns, Columns]:
        return mask_columns(preds, batch, self.args.overlap_mask)

    def plot_predictions(self, batch: Tensors, preds: list[Tensors], *args: Any, **kwargs: Any) -> None:
        """Only the few batches that are plotted have their masks drawn."""
        for pred in preds:
            if isinstance(pred["masks"], RawMasks):
                pred["masks"] = ops.process_mask(*pred["masks"])
        super().plot_predictions(batch, preds, *args, **kwargs)


class PoseValidator(DetectionValidator, pose.PoseValidator):  # type: ignore[misc]
    """`DetectionValidator` for boxes and poses."""

    _TASK = "pose"
    _RESULTS = PoseMetrics

    def _further_params(self) -> dict[str, Params]:
        return {"keypoints": Params(protocol="ultralytics", iou_type="keypoints", sigmas=self.sigma)}

    def _shapes(self, preds: list[Tensors], batch: Tensors) -> tuple[Columns, Columns]:
        return pose_columns(preds, batch, self.kpt_shape[0])


class OBBValidator(DetectionValidator, obb.OBBValidator):  # type: ignore[misc]
    """`DetectionValidator` for oriented boxes, by probabilistic IoU."""

    _TASK = "obb"
    _BOX_IOU = "probiou"
    _RESULTS = OBBMetrics


class SemanticSegmentationValidator(_OfOneTask, CountsPairs, semantic.SemanticSegmentationValidator):  # type: ignore[misc]
    """For the semantic task. It counts pixels straight from the logits, which it does not enlarge.

    The package's own code makes the figures from those counts, and enlarges the logits of what it plots or saves.
    """

    _TASK = "semantic"

    def init_metrics(self, model: torch.nn.Module) -> None:
        """Ultralytics' hook at the start of a run."""
        super().init_metrics(model)
        self._confusion = np.zeros((self.metrics.cm_nc,) * 2, np.int64)

    def postprocess(self, preds: Any) -> Any:
        """Logits [B, K, h, w] stay as they are. An exported model may give labels [B, H, W] instead."""
        preds = preds[0] if isinstance(preds, tuple | list) else preds
        return preds if preds.ndim == 4 and not self.args.save_json else super().postprocess(preds)

    def _labels(self, preds: torch.Tensor) -> Any:
        return super().postprocess(preds)

    def update_metrics(self, preds: torch.Tensor, batch: dict[str, Any]) -> None:
        """Adds a batch. As in the package, a pixel with a label out of range is left out."""
        if self.args.save_json:
            self.save_pred_masks(preds, batch)
        pairs = self._count_pairs(preds, batch["semantic_mask"])
        if preds.ndim == 4 and (pairs.predicted < 0).any():  # The logits have a NaN, for which torch has a label.
            pairs = self._count_pairs(self._labels(preds), batch["semantic_mask"])
        size = len(self._confusion)
        labels = np.stack([pairs.target, pairs.predicted])
        pairs = pairs.where(((labels >= 0) & (labels < size)).all(axis=0) & (pairs.target != _IGNORED_PIXEL))
        np.add.at(self._confusion, (pairs.target, pairs.predicted), pairs.pixels)
        images = np.bincount(np.unique(pairs.slot * size + pairs.target) % size, minlength=size)
        self.metrics.nt_per_image += images[-self.nc :]  # A model of one class does not report its background.
        self.seen += len(preds)

    def gather_stats(self) -> None:
        """Hands the counts to the package, whose matrix is float32."""
        self.metrics.matrix = torch.from_numpy(self._confusion).float().to(self.device)
        super().gather_stats()

    def plot_predictions(self, batch: dict[str, Any], preds: torch.Tensor, ni: int) -> None:
        """The package's picture of a batch."""
        super().plot_predictions(batch, self._labels(preds), ni)


def _set_options(options: Mapping[str, Any], trainer: Any) -> None:
    vars(trainer.validator).update(options)


class _Trainer:
    _VALIDATOR: ClassVar[Any]

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: Any = None, _callbacks: Any = None) -> None:
        self._given_task = (overrides or {}).get("task")  # `model.train` gives its model's.
        _check_task(self, self._VALIDATOR._TASK, self._given_task)
        super().__init__(cfg, overrides, _callbacks)  # type: ignore[call-arg]

    def train(self: Any) -> None:
        """Ranks start in new processes. They get the callbacks, but not what was set on the validator's class."""
        if self.ddp and issubclass(self._VALIDATOR, DetectionValidator):
            options = {name: getattr(self._VALIDATOR, name) for name in _OPTIONS}
            self.add_callback("on_train_start", functools.partial(_set_options, options))
        super().train()  # type: ignore[misc]

    def get_model(self, cfg: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Refuses a model of another task."""
        if cfg and not self._given_task:
            task = guess_model_task(cfg if isinstance(cfg, dict) else yaml_model_load(cfg))
            _check_task(self, self._VALIDATOR._TASK, task)
        return super().get_model(cfg, *args, **kwargs)  # type: ignore[misc]

    def get_validator(self: Any) -> Any:
        """The validator of each epoch, and of the best weights at the end."""
        return self._VALIDATOR(self.test_loader, self.save_dir, copy.copy(self.args), self.callbacks)


class DetectionTrainer(_Trainer, detect.DetectionTrainer):  # type: ignore[misc]
    """Validates with `DetectionValidator`."""

    _VALIDATOR = DetectionValidator


class SegmentationTrainer(_Trainer, segment.SegmentationTrainer):  # type: ignore[misc]
    """Validates with `SegmentationValidator`."""

    _VALIDATOR = SegmentationValidator


class PoseTrainer(_Trainer, pose.PoseTrainer):  # type: ignore[misc]
    """Validates with `PoseValidator`."""

    _VALIDATOR = PoseValidator


class OBBTrainer(_Trainer, obb.OBBTrainer):  # type: ignore[misc]
    """Validates with `OBBValidator`."""

    _VALIDATOR = OBBValidator


class SemanticSegmentationTrainer(_Trainer, semantic.SemanticSegmentationTrainer):  # type: ignore[misc]
    """Validates with `SemanticSegmentationValidator`."""

    _VALIDATOR = SemanticSegmentationValidator

"""Validators and trainers for Ultralytics: `model.val(validator=...)` and `model.train(trainer=...)`.

They subclass the package's own, which still makes the confusion matrix and the files of `save_json` and `save_txt`.
"""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from ultralytics.models.yolo import detect, pose, segment
from ultralytics.utils import RANK, metrics, ops

from gpucoco import Detections, Params, StreamingEvaluator, Targets
from gpucoco.analysis.by_cell import column_by_image
from gpucoco.analysis.summaries import class_curves
from gpucoco.analysis.tables import per_image
from gpucoco.group import Names
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.versions import check_version

Tensors = dict[str, torch.Tensor]
Columns = dict[str, Any]  # arguments of `Detections` or `Targets`.
_AXIS = np.linspace(0, 1, 1000)  # The curves are sampled at these scores, or at these recalls.
_PRED_KEYS = {"boxes": "bboxes", "scores": "conf", "category_ids": "cls"}
_RESULT_NAMES = {"bbox": "box", "segm": "seg", "keypoints": "pose"}
_PLOT_PREFIXES = {"box": "Box", "seg": "Mask", "pose": "Pose"}


def _joined(batches: Sequence[Columns]) -> Columns:
    """A column is a tensor or a list."""
    parts = {name: [batch[name] for batch in batches] for name in batches[0]}
    return {
        name: list(itertools.chain(*each)) if isinstance(each[0], list) else torch.cat(each)
        for name, each in parts.items()
    }


class _Filled:
    """The validator fills these results in, so they collect and compute nothing themselves."""

    def update_stats(self, stat: object) -> None:
        pass

    def process(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}


class DetMetrics(_Filled, metrics.DetMetrics):  # type: ignore[misc]
    """The results of `DetectionValidator`."""


class SegmentMetrics(_Filled, metrics.SegmentMetrics):  # type: ignore[misc]
    """The results of `SegmentationValidator`."""


class PoseMetrics(_Filled, metrics.PoseMetrics):  # type: ignore[misc]
    """The results of `PoseValidator`."""


class DetectionValidator(Analysable, detect.DetectionValidator):  # type: ignore[misc]
    """For `model.val(validator=...)`. It matches each batch on the device that made it.

    Attributes:
        evaluators: The last run's `StreamingEvaluator` for "box", and for "seg" or "pose", with every rank's images.
    """

    _RESULTS: ClassVar[type] = DetMetrics
    _BATCHES_PER_UPDATE = 16  # An update for each adds a fifth to the time for boxes, and doubles it for poses.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_version("ultralytics")
        super().__init__(*args, **kwargs)
        self.metrics = self._RESULTS()

    @property
    def evaluators(self) -> dict[str, StreamingEvaluator]:
        return {_RESULT_NAMES[iou_type]: each for iou_type, each in self._group.evaluators.items()}

    def _further_params(self) -> dict[str, Params]:
        return {}

    def init_metrics(self, model: torch.nn.Module) -> None:
        """Ultralytics' hook at the start of a run."""
        super().init_metrics(model)
        params = {"bbox": Params(protocol="ultralytics"), **self._further_params()}
        self._group = self._new_group(None, params)
        self._last_group = None
        self._waiting: list[tuple[Columns, Columns, Columns]] = []

    def _shapes(self, preds: list[Tensors], batch: dict[str, Any]) -> tuple[Columns, Columns]:
        """The detections' and the GTs' masks or keypoints, if the task has any."""
        return {}, {}

    def update_metrics(self, preds: list[Tensors], batch: dict[str, Any]) -> None:
        """Adds a batch. Its GTs are flat, image after image, and their boxes are centred and run from 0 to 1."""
        preds = [self._prepare_pred(pred) for pred in preds]
        height, width = batch["img"].shape[2:]
        detections, targets = self._shapes(preds, batch)
        detections |= {name: torch.cat([pred[key] for pred in preds]).float() for name, key in _PRED_KEYS.items()}
        detections["counts"] = [pred["cls"].shape[0] for pred in preds]
        targets["category_ids"] = batch["cls"].reshape(-1)
        targets["boxes"] = ops.xywh2xyxy(batch["bboxes"]) * batch["bboxes"].new_tensor([width, height] * 2)
        targets["counts"] = (batch["batch_idx"] == torch.arange(len(preds), device=self.device)[:, None]).sum(1)
        self._waiting.append((detections, targets, {"files": list(batch["im_file"])}))
        if len(self._waiting) >= self._BATCHES_PER_UPDATE:
            self._match_waiting()
        if self.args.plots or self.args.save_json or self.args.save_txt:
            super().update_metrics(preds, batch)
        else:
            self.seen += len(preds)

    def _match_waiting(self) -> None:
        if self._waiting:
            detections, targets, names = map(_joined, zip(*self._waiting, strict=True))
            self._waiting = []
            sides = Detections(box_format="xyxy", **detections), Targets(box_format="xyxy", **targets)
            self._group.update(*sides, names=Names(**names))

    def _process_batch(self, preds: Tensors, batch: dict[str, Any]) -> dict[str, Any]:
        """The package's own matching is left out."""
        return {}

    def gather_stats(self) -> None:
        """Merges the ranks' partials."""
        self._match_waiting()
        super().gather_stats()
        if RANK >= 0:
            self._group = self._group.gather()

    def get_stats(self) -> Any:
        """Fills in `metrics`, and returns its figures by name."""
        self._last_group = self._group
        self._known = {"class_names": self.names}
        self._image_names = [os.path.basename(str(file)) for file in self._group.file_names()]
        self._count_ground_truth()
        for name, evaluator in self.evaluators.items():
            self._fill(getattr(self.metrics, name), evaluator)
            if self.args.plots and self.metrics.nt_per_class.any():
                self._plot_curves(getattr(self.metrics, name), _PLOT_PREFIXES[name])
        self._group.release_scratch()
        return super().get_stats()

    def _count_ground_truth(self) -> None:
        with self.evaluators["box"]._open_matches() as matches:
            labels, counts = column_by_image(matches, "ground_truth", "category")
        labels = labels.astype(int)
        in_images = np.unique(np.arange(len(counts)).repeat(counts) << 32 | labels) & 0xFFFFFFFF
        self.metrics.nt_per_class = np.bincount(labels, minlength=len(self.names))
        self.metrics.nt_per_image = np.bincount(in_images, minlength=len(self.names))

    def _fill(self, results: Any, evaluator: StreamingEvaluator) -> None:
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
        for name, found, gts, detections in zip(self._image_names, *counts, strict=True):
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
    """`DetectionValidator` for boxes and masks."""

    _RESULTS = SegmentMetrics
    _BATCHES_PER_UPDATE = 1  # Masks are too large to keep.

    def _further_params(self) -> dict[str, Params]:
        return {"segm": Params(protocol="ultralytics", iou_type="segm")}

    def _shapes(self, preds: list[Tensors], batch: dict[str, Any]) -> tuple[Columns, Columns]:
        targets = [self._prepare_batch(position, batch) for position in range(len(preds))]
        masks, gt_masks = ([image["masks"] for image in side if len(image["cls"])] for side in (preds, targets))
        return {"masks": masks}, {"masks": gt_masks}


class PoseValidator(DetectionValidator, pose.PoseValidator):  # type: ignore[misc]
    """`DetectionValidator` for boxes and poses."""

    _RESULTS = PoseMetrics

    def _further_params(self) -> dict[str, Params]:
        return {"keypoints": Params(protocol="ultralytics", iou_type="keypoints", sigmas=self.sigma)}

    def _shapes(self, preds: list[Tensors], batch: dict[str, Any]) -> tuple[Columns, Columns]:
        """A model may give no third value for a keypoint. It is not read."""
        height, width = batch["img"].shape[2:]
        points = torch.cat([pred["keypoints"] for pred in preds])
        gt_points = batch["keypoints"].reshape(-1, self.kpt_shape[0], 3)
        return (
            {"keypoints": torch.nn.functional.pad(points, (0, 3 - points.shape[2]))},
            {"keypoints": gt_points * gt_points.new_tensor([width, height, 1])},
        )


class _Trainer:
    _VALIDATOR: ClassVar[type[DetectionValidator]]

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

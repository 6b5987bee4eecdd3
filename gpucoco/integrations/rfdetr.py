"""RF-DETR's evaluation callback, with its mAP and F1 figures from gpucoco. Call `install()` before training."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from rfdetr.training import callbacks
from rfdetr.training import trainer as trainer_module
from torchvision.ops import box_iou

from gpucoco import Detections, Params, Targets, distributed
from gpucoco.group import EvaluatorGroup
from gpucoco.integrations.analysable import Analysable
from gpucoco.torch.inputs import GEOMETRY_KEYS, Dicts
from gpucoco.torch.metric import MeanAveragePrecision

Tensors = dict[str, torch.Tensor]
Matching = dict[int, dict[str, Any]]  # what RF-DETR's F1 sweep reads, by class.
_ALL_SIZES = {"all": (0, 1e10)}
_F1_IOU = 0.5
_IMAGES_PER_UPDATE = 64  # of those matched twice. An update for each batch's few adds a fifth to the whole time.
_F1_SCORES = np.linspace(0, 1, 101)


def install() -> None:
    """Make `model.train`, `model.evaluate` and `build_trainer` use this module's callback."""
    trainer_module.COCOEvalCallback = COCOEvalCallback


class _Withheld:
    """A batch's targets, which seem empty to the callback's own matcher. It offers no other way to switch that off."""

    def __init__(self, images: Dicts) -> None:
        self.images = images

    def __iter__(self) -> Iterator[Tensors]:
        return iter(())


def _overlaps(shapes: torch.Tensor, crowd: torch.Tensor) -> torch.Tensor:
    """[D]: the plain IoU of each xyxy box, or of each mask, with one more."""
    if shapes.ndim == 2:
        ious: torch.Tensor = box_iou(shapes, crowd[None])[:, 0]
        return ious
    each = [(mask & crowd).count_nonzero() / (mask | crowd).count_nonzero() for mask in shapes.bool()]
    return torch.stack(each) if each else crowd.new_empty(0, dtype=torch.float32)


def _without_crowds(
    pred: Mapping[str, Any], image: Mapping[str, Any], crowds: list[int], key: str
) -> tuple[Tensors, Tensors]:
    """A copy of an image. A detection on a crowd gets an area out of range, so it counts only if it finds a GT."""
    areas = torch.ones_like(pred["scores"], dtype=torch.float32)
    for crowd in crowds:
        (rows,) = torch.where(pred["labels"] == image["labels"][crowd])
        areas[rows[_overlaps(pred[key][rows], image[key][crowd]) >= _F1_IOU]] = 2e10
    others = [position for position in range(len(image["labels"])) if position not in crowds]
    detections = {name: pred[name].clone() for name in ("labels", "scores", key)}
    return detections | {"area": areas}, {name: image[name][others] for name in ("labels", key)}


class _Metric(MeanAveragePrecision):
    """What the callback asks of its metric, and the matches of its F1 sweep.

    That sweep differs from COCO's matching in two ways: it has no cap, and it measures a crowd by plain IoU. The few
    images in which either could matter are therefore matched a second time.
    """

    def __init__(self, stock: Any, owner: Analysable) -> None:
        super().__init__(
            iou_type=stock.iou_type,
            max_detection_thresholds=stock.max_detection_thresholds,
            class_metrics=stock.class_metrics,
            backend="faster_coco_eval",
            sync_on_compute=False,
            retain_iou=owner.retain_iou,
            error_analysis=owner.error_analysis,
        )
        self._set_up(owner._warn_once)
        self.reset()

    def _params(self) -> dict[str, Params]:
        """The callback reports no figure by size."""
        return {key: dataclasses.replace(each, area_ranges=_ALL_SIZES) for key, each in super()._params().items()}

    def reset(self) -> None:
        super().reset()
        params = Params(
            iou_type=self.iou_type[-1], iou_thresholds=[_F1_IOU], area_ranges=_ALL_SIZES, max_dets=[2**31 - 1]
        )
        self._second = EvaluatorGroup.start(None, {"F1": params}, self._warn_once)
        self._is_matched_twice = bytearray()  # by image
        self._waiting: list[tuple[Tensors, Tensors]] = []
        self._is_merged = False

    @property
    def has_updates(self) -> bool:
        return self.update_called

    def update(self, preds: Dicts, target: Dicts | _Withheld) -> None:  # type: ignore[override]
        if not isinstance(target, _Withheld):  # The class-agnostic metric has no F1.
            return super().update(preds, target)
        images = target.images
        super().update(preds, images)
        flags = [image["iscrowd"] if "iscrowd" in image else torch.zeros_like(image["labels"]) for image in images]
        is_crowd = iter(torch.cat(flags).tolist() if flags else [])
        for pred, image, own in zip(preds, images, flags, strict=True):
            crowds = [position for position in range(own.shape[0]) if next(is_crowd)]
            twice = bool(crowds) or pred["labels"].shape[0] > self.max_detection_thresholds[-1]
            self._is_matched_twice.append(twice)
            if twice:
                self._waiting.append(_without_crowds(pred, image, crowds, GEOMETRY_KEYS[self.iou_type[-1]]))
        if len(self._waiting) >= _IMAGES_PER_UPDATE or "segm" in self.iou_type:  # Masks are too large to keep.
            self._match_waiting()

    def _match_waiting(self) -> None:
        if self._waiting:
            preds, target = zip(*self._waiting, strict=True)
            self._waiting = []
            detections = Detections.from_dicts(preds, box_format="xyxy")
            detections.areas = torch.cat([pred["area"] for pred in preds])
            self._second.update(detections, Targets.from_dicts(target, box_format="xyxy"))

    def merge_distributed_state(self) -> None:
        """Give every rank the images of all, once. RF-DETR has left out the sampler's padding."""
        self._match_waiting()
        if self._is_merged or distributed.is_alone():
            return
        self._group = self._group.gather(in_turns=False)
        self._second = self._second.gather()
        self._is_matched_twice = bytearray().join(distributed.exchange(bytes(self._is_matched_twice)))
        self._is_merged = True
        self._update_count = max(self._update_count, 1)

    def matching(self) -> Matching:
        """Each class's outcomes, with every score lowered to the sweep's next threshold, which changes no count."""
        first = self._group.evaluators[self.iou_type[-1]]
        once = [position for position, twice in enumerate(self._is_matched_twice) if not twice]
        counts: dict[int, Any] = {}
        for evaluator, image_ids in ((first, once), (self._second.evaluators["F1"], None)):
            points = evaluator.operating_points(iou=_F1_IOU, thresholds=_F1_SCORES.tolist(), image_ids=image_ids)
            columns = [points.curve_per_class[name].to_numpy() for name in ("category_id", "tp", "fp", "fn")]
            for block in np.column_stack(columns).reshape(-1, len(_F1_SCORES), 4):
                counts[int(block[0, 0])] = counts.get(int(block[0, 0]), 0) + block[:, 1:]
        return {label: _as_outcomes(reaching) for label, reaching in counts.items()}


def _as_outcomes(reaching: Any) -> dict[str, Any]:
    """`reaching` [thresholds, 3] has a class's true positives, false positives and misses at each threshold."""
    between = -np.diff(reaching[:, :2], axis=0, append=0).ravel()
    matches = np.tile([True, False], len(_F1_SCORES)).repeat(between)
    return {
        "scores": _F1_SCORES.repeat(2).repeat(between),
        "matches": matches,
        "ignore": np.zeros_like(matches),
        "total_gt": int(reaching[0, 0] + reaching[0, 2]),
    }


class COCOEvalCallback(Analysable, callbacks.COCOEvalCallback):  # type: ignore[misc]
    """RF-DETR's callback, with its arguments, keys and tables. Boxes and masks are matched where the tensors lie."""

    map_metric_ema: Any

    def _replace_metrics(self) -> None:
        for name in ("map_metric", "map_metric_train", "map_metric_ema", "map_metric_agnostic"):
            if not isinstance(stock := getattr(self, name), _Metric | None):
                setattr(self, name, _Metric(stock, self))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's hook, which makes the metrics."""
        super().setup(trainer, pl_module, stage)
        self._replace_metrics()

    def _prepare_ema_metric(self, trainer: Any) -> None:
        super()._prepare_ema_metric(trainer)
        self._replace_metrics()

    def _convert_targets(self, *args: Any, **kwargs: Any) -> _Withheld:
        return _Withheld(super()._convert_targets(*args, **kwargs))

    def _update_agnostic_metric(self, preds: Sequence[Tensors], targets: _Withheld) -> None:
        super()._update_agnostic_metric(preds, targets.images)

    def _compute_and_log(self, trainer: Any, pl_module: Any, split: str, *, metric: Any = None) -> None:
        """F1 is that of the base model if it was evaluated, and else that of its moving average."""
        swept = self.map_metric if metric is None else metric
        if split == "val" and self.map_metric_ema is not None and not self._any_rank_has_updates(swept, pl_module):
            swept = self.map_metric_ema
        swept.merge_distributed_state()
        self._matching = swept.matching()
        self._last_group = group = swept._group
        super()._compute_and_log(trainer, pl_module, split, metric=metric)
        del self._matching
        group.release_scratch()

    def _class_support(self, merged: Matching) -> Any:
        return super()._class_support(self._matching)

    def _compute_and_log_f1_metrics(self, *args: Any, merged: Matching | None = None) -> Any:
        return super()._compute_and_log_f1_metrics(*args, merged=self._matching)

"""RF-DETR's evaluation callback, with its mAP and F1 figures from gpucoco. Call `install()` before training."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpucoco import Detections, Frame, Params, Targets, distributed
from gpucoco.data.ids import Id
from gpucoco.group import EvaluatorGroup
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.versions import check_version
from gpucoco.torch.inputs import GEOMETRY_KEYS, Dicts
from gpucoco.torch.metric import MeanAveragePrecision

check_version("rfdetr")  # Other releases lack the modules below.

from rfdetr.models.postprocess import PostProcess  # noqa: E402
from rfdetr.training import RFDETRDataModule, callbacks  # noqa: E402
from rfdetr.training import trainer as trainer_module  # noqa: E402

Tensors = dict[str, torch.Tensor]
Matching = dict[int, dict[str, Any]]  # what RF-DETR's F1 sweep reads, by class.
_ALL_SIZES = {"all": (0, 1e10)}
_F1_IOU = 0.5
_IMAGES_PER_UPDATE = 64  # of those matched twice. An update for each batch's few adds a fifth to the whole time.
_F1_SCORES = np.linspace(0, 1, 101)
_WHOLE_IMAGE = Frame("stretch", (1, 1))


def install() -> None:
    """Make `model.train`, `model.evaluate` and `build_trainer` use this module's callback."""
    check_version("rfdetr")
    trainer_module.COCOEvalCallback = COCOEvalCallback


class _Withheld:
    """A batch's targets, which seem empty to the callback's own matcher. It offers no other way to switch that off."""

    def __init__(self, images: Dicts, crowds: Sequence[Sequence[int]]) -> None:
        self.images = images
        self.crowds = crowds  # the rows of each image's crowds

    def __iter__(self) -> Iterator[Tensors]:
        return iter(())


class _RawResult(dict[str, Any]):
    """An image's detections with their `mask_logits`. Its "masks" are made only if another callback asks for them."""

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "masks":
            raise KeyError(key)
        size = self["image_size"].tolist()
        parts = self["mask_logits"][:, None].split(32)  # to bound the memory
        return torch.cat([torch.nn.functional.interpolate(part, size, mode="bilinear") > 0 for part in parts])

    def __contains__(self, key: object) -> bool:
        return key == "masks" or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _raw_results(*batch: Any, score_threshold: float | None = None) -> list[Any]:
    """Takes the place of `PostProcess._postprocess_masks`, which resizes every mask to its image."""
    *columns, at_image_size = batch
    if score_threshold is not None or not at_image_size:
        return list(PostProcess._postprocess_masks(*batch, score_threshold=score_threshold))
    return [
        _RawResult(scores=scores, labels=labels, boxes=boxes, mask_logits=masks.index_select(0, rows), image_size=size)
        for masks, scores, labels, boxes, rows, size in zip(*columns, strict=True)
    ]


def _as_masks(name: str, side: Any) -> Any:
    """The boxes are in the image's pixels, so only the masks have a frame."""
    is_raw = name == "segm" and isinstance(side, Detections) and side.image_sizes is not None
    return dataclasses.replace(side, boxes=None, frame=_WHOLE_IMAGE, mask_threshold=0) if is_raw else side


def _with_plain_crowds(image: Mapping[str, Any], crowds: Sequence[int], copies: int, key: str) -> dict[str, Any]:
    """An ignored GT is measured by plain IoU, but a match uses it up. So a crowd becomes one for each detection."""

    def parts(column: torch.Tensor) -> list[torch.Tensor]:
        return [column, *(column[row].expand(copies, *column.shape[1:]) for row in crowds)]

    flags = image["iscrowd"] if "iscrowd" in image else torch.zeros_like(image["labels"])
    columns = {"category_ids": parts(image["labels"]), "ignore": parts(flags), key: parts(image[key])}
    return {name: each if name == "masks" else torch.cat(each) for name, each in columns.items()}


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
            checks="deferred",
            retain_iou=owner.retain_iou,
            error_analysis=owner.error_analysis,
        )
        self._set_up(owner._warn_once)
        self.reset()

    _for_evaluator = staticmethod(_as_masks)

    def _scored_images(self, group: EvaluatorGroup) -> dict[Id, int]:
        """Equal scores rank in the order of arrival, whatever the images' ids."""
        return group.images_in_turns()

    def _params(self) -> dict[str, Params]:
        """The callback reports no figure by size."""
        return {key: dataclasses.replace(each, area_ranges=_ALL_SIZES) for key, each in super()._params().items()}

    def reset(self) -> None:
        super().reset()
        grid: dict[str, Any] = {"iou_thresholds": [_F1_IOU], "area_ranges": _ALL_SIZES, "max_dets": [2**31 - 1]}
        params = Params(iou_type=self.iou_type[-1], honor_ignore=True, **grid)
        self._second = EvaluatorGroup.start(None, {params.iou_type: params}, self._warn_once, checks="deferred")
        self._is_matched_twice = bytearray()  # by image
        self._waiting: list[tuple[Tensors, dict[str, Any]]] = []
        self._is_merged = False

    @property
    def has_updates(self) -> bool:
        return self.update_called

    def update(self, preds: Dicts, target: Dicts | _Withheld) -> None:  # type: ignore[override]
        if not isinstance(target, _Withheld):  # The class-agnostic metric has no F1.
            return super().update(preds, target)
        super().update(preds, target.images)
        key = GEOMETRY_KEYS[self.iou_type[-1]]
        for pred, image, crowds in zip(preds, target.images, target.crowds, strict=True):
            count = pred["labels"].shape[0]
            twice = bool(crowds) or count > self.max_detection_thresholds[-1]
            self._is_matched_twice.append(twice)
            if twice:  # Boxes wait beyond this batch, whose memory may be used again.
                own = {name: pred[name] if key == "masks" else pred[name].clone() for name in ("labels", "scores", key)}
                own |= {"image_size": pred["image_size"]} if "image_size" in pred else {}
                self._waiting.append((own, _with_plain_crowds(image, crowds, count, key)))
        if len(self._waiting) >= _IMAGES_PER_UPDATE or "segm" in self.iou_type:  # Masks are too large to keep.
            self._match_waiting()

    def _match_waiting(self) -> None:
        if self._waiting:
            preds, target = zip(*self._waiting, strict=True)
            self._waiting = []
            columns: dict[str, Any] = {"counts": [len(image["category_ids"]) for image in target]}
            for name in target[0]:
                parts = [image[name] for image in target]
                columns[name] = [*filter(len, itertools.chain(*parts))] if name == "masks" else torch.cat(parts)
            sides = Detections.from_dicts(preds, box_format="xyxy"), Targets(box_format="xyxy", **columns)
            self._second.update(*sides, adapt=_as_masks)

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
        for evaluator, image_ids in ((first, once), (self._second.evaluators[self.iou_type[-1]], None)):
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


def _leave_masks_raw(module: Any) -> None:
    """A subclass of the post-processor may make its masks in another way, and is left alone."""
    if type(process := getattr(module, "postprocess", None)) is PostProcess:
        vars(process)["_postprocess_masks"] = _raw_results


def _files_of(trainer: Any, split: str) -> dict[str, Any]:
    dataset = getattr(getattr(trainer, "datamodule", None), f"_dataset_{split}", None)
    images = getattr(getattr(dataset, "coco", None), "imgs", {})
    names = {id: image["file_name"] for id, image in images.items() if image.get("file_name")}
    return {"file_names": names, "image_folder": str(root) if (root := getattr(dataset, "root", None)) else None}


class COCOEvalCallback(Analysable, callbacks.COCOEvalCallback):  # type: ignore[misc]
    """RF-DETR's callback, with its arguments, keys and tables. Boxes and masks are matched where the tensors lie."""

    map_metric_ema: Any
    _has_own_data = False  # RF-DETR's own datasets leave crowds out of their targets.

    def _replace_metrics(self) -> None:
        for name in ("map_metric", "map_metric_train", "map_metric_ema", "map_metric_agnostic"):
            if not isinstance(stock := getattr(self, name), _Metric | None):
                setattr(self, name, _Metric(stock, self))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's hook, which makes the metrics."""
        super().setup(trainer, pl_module, stage)
        self._replace_metrics()
        self._has_own_data = type(getattr(trainer, "datamodule", None)) is RFDETRDataModule

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook. Until the loop ends, the module leaves its masks as the model gave them."""
        super().on_validation_start(trainer, pl_module)
        _leave_masks_raw(pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """Likewise."""
        super().on_test_start(trainer, pl_module)
        _leave_masks_raw(pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any, exception: BaseException | None = None) -> None:
        """Lightning's hook."""
        vars(getattr(pl_module, "postprocess", pl_module)).pop("_postprocess_masks", None)

    on_test_end = on_exception = on_validation_end

    def _prepare_ema_metric(self, trainer: Any) -> None:
        super()._prepare_ema_metric(trainer)
        self._replace_metrics()

    def _convert_preds(self, preds: Sequence[Tensors]) -> Any:
        raw = ({**pred, "masks": pred["mask_logits"]} if "mask_logits" in pred else pred for pred in preds)
        return super()._convert_preds(list(raw))

    def _convert_targets(self, targets: Dicts, preds: Dicts | None = None, **options: Any) -> _Withheld:
        """Without `preds`, the targets' masks get the size of their images."""
        images = super()._convert_targets(targets, None if preds and "mask_logits" in preds[0] else preds, **options)
        pairs = list(zip(targets, images, strict=True))
        for given, image in pairs:
            image.update({"image_id": given["image_id"]} if "image_id" in given else {})
        if self._has_own_data:  # The crowds are then the rows that were appended, which takes no wait to tell.
            return _Withheld(images, [range(len(given["labels"]), len(image["labels"])) for given, image in pairs])
        flags = [image["iscrowd"] if "iscrowd" in image else torch.zeros_like(image["labels"]) for image in images]
        is_crowd = iter(torch.cat(flags).tolist() if flags else [])
        return _Withheld(images, [[row for row in range(len(own)) if next(is_crowd)] for own in flags])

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
        self._known = {"class_names": self._cat_id_to_name, **_files_of(trainer, split)}
        super()._compute_and_log(trainer, pl_module, split, metric=metric)
        del self._matching
        group.release_scratch()

    def _class_support(self, merged: Matching) -> Any:
        return super()._class_support(self._matching)

    def _compute_and_log_f1_metrics(self, *args: Any, merged: Matching | None = None) -> Any:
        return super()._compute_and_log_f1_metrics(*args, merged=self._matching)

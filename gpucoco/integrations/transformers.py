"""transformers' `Trainer` for detection, instance masks and semantic maps, with the keys of that library's examples."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

from gpucoco import Detections, Frame, InvalidConfig, SemanticEvaluator, SemanticSummary, Targets, distributed
from gpucoco.data.ids import Id
from gpucoco.errors import WarnOnce
from gpucoco.group import EvaluatorGroup, Names
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.versions import check_version
from gpucoco.torch.inputs import corners
from gpucoco.torch.metric import MeanAveragePrecision

_MASK_MODELS = (
    "Mask2FormerForUniversalSegmentation",
    "MaskFormerForInstanceSegmentation",
    "RfDetrForInstanceSegmentation",
)
# The image processors of these models use their threshold only as in `scores[scores > threshold]`.
_ONLY_INDEX_BY_THRESHOLD = {"conditional_detr", "deformable_detr", "detr", "rf_detr", "rt_detr", "yolos"}
_WHOLE_INPUT = Frame("stretch", (1, 1))


class _NoThreshold:
    """`scores > this` selects every row by a slice. A mask would make the host wait for their number."""

    def __lt__(self, scores: torch.Tensor) -> slice:
        return slice(None)


class _Metric(MeanAveragePrecision):
    """Takes whole batches. Equal scores rank in the dataset's order, as in the examples, whatever the images' ids."""

    batch_size = 1

    def update(self, detections: Detections, targets: Targets, names: Names) -> None:  # type: ignore[override]
        self._group.update(detections, targets, names=names)

    def _scored_images(self, group: EvaluatorGroup) -> dict[Id, int]:
        return group.images_in_turns(self.batch_size)


def _mask_family(model: Any) -> str | None:
    """None for a detector. A model of the user's own is taken for one, and its outputs are checked when they come."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    classes = [cls for cls in type(getattr(model, "_orig_mod", model)).__mro__ if "For" in cls.__name__]
    names = [cls.__name__ for cls in classes if cls.__module__.startswith("transformers.models.")]
    if names and names[0] in _MASK_MODELS:
        return names[0].rpartition("For")[0]
    if names and not names[0].endswith("ForObjectDetection"):
        raise InvalidConfig(
            f"DetectionTrainer scores the models for object detection, and {', '.join(_MASK_MODELS)}. {names[0]} has "
            "another task or other masks. Use SemanticTrainer for semantic segmentation, or else Trainer, with "
            "gpucoco.torch.MeanAveragePrecision in compute_metrics"
        )
    return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """In half precision a corner in pixels would be rounded by several pixels."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _names(labels: Sequence[Mapping[str, Any]]) -> Names:
    if all(torch.is_tensor(id := image.get("image_id")) and id.numel() == 1 for image in labels):
        return Names(torch.cat([image["image_id"].reshape(1) for image in labels]))
    return Names([None] * len(labels))


def _box_batch(
    processor: Any, threshold: float, outputs: Sequence[torch.Tensor], labels: Sequence[Mapping[str, Any]]
) -> tuple[Detections, Targets, Names]:
    """A model's first two tensors are its logits and boxes. Both sides' boxes are centred, and run from 0 to 1."""
    has_labels = all(isinstance(own, Mapping) and {"boxes", "class_labels", "orig_size"} <= {*own} for own in labels)
    if [each.ndim for each in outputs[:2]] != [3, 3] or outputs[1].shape[2] != 4 or not has_labels:
        raise InvalidConfig(
            "DetectionTrainer needs a model whose first outputs are logits [B, Q, K] and boxes [B, Q, 4], and labels "
            "that are a dict for each image, with boxes, class_labels and orig_size"
        )
    sizes = torch.stack([image["orig_size"] for image in labels])
    process = processor.post_process_object_detection
    package, _, module = getattr(process, "__module__", "").rpartition(".")[0].rpartition(".")
    keeps_all = package == "transformers.models" and module in _ONLY_INDEX_BY_THRESHOLD
    given = SimpleNamespace(logits=_widened(outputs[0]), pred_boxes=_widened(outputs[1]))
    preds = process(given, threshold=_NoThreshold() if keeps_all else threshold, target_sizes=sizes)
    detections = Detections.from_dicts(preds, box_format="xyxy")
    if keeps_all:
        detections.valid = torch.as_tensor(detections.scores) > threshold
    counts = [len(image["class_labels"]) for image in labels]
    boxes = torch.split(corners(_widened(torch.cat([image["boxes"].reshape(-1, 4) for image in labels]))), counts)
    scaled = zip(boxes, sizes.flip(1).repeat(1, 2), labels, strict=True)
    target = [{"boxes": own * scale, "labels": image["class_labels"]} for own, scale, image in scaled]
    return detections, Targets.from_dicts(target, box_format="xyxy"), _names(labels)


def _best_pairs(by_class: torch.Tensor, masks: torch.Tensor) -> dict[str, Any]:
    """Of scores [B, Q, K] and mask logits [B, Q, h, w], the columns of each image's Q best pairs of query and class."""
    images, queries, classes = by_class.shape
    scores, pairs = by_class.flatten(1).topk(queries)
    masks = masks[torch.arange(images, device=pairs.device)[:, None], pairs // classes]
    return {"category_ids": pairs % classes, "scores": scores, "masks": masks}


def _mask_batch(
    family: str, threshold: float, outputs: Sequence[torch.Tensor], labels: Sequence[Mapping[str, Any]]
) -> tuple[Detections, Targets, Names]:
    """What the family's `post_process_instance_segmentation` does. Each image has `masks` and `class_labels`."""
    logits = _widened(outputs[0])
    if family == "RfDetr":  # The boxes come between the logits and the masks.
        columns = _best_pairs(logits.sigmoid(), outputs[2])
        columns["valid"] = columns["scores"] > threshold
    else:  # The last class is the background.
        columns = _best_pairs(logits.softmax(-1)[..., :-1], outputs[1])
        grid = (384, 384) if family == "Mask2Former" else outputs[1].shape[-2:]  # 384 is fixed in the processor.
        columns |= {"valid": columns["scores"] >= threshold, "rescore_by": "logits", "mask_grid": grid}
    sizes = [tuple(image["masks"].shape[-2:]) for image in labels]
    detections = Detections(**columns, mask_threshold=0, frame=_WHOLE_INPUT, image_sizes=sizes)
    target = [{"masks": image["masks"].bool(), "labels": image["class_labels"]} for image in labels]
    return detections, Targets.from_dicts(target), _names(labels)


class _ScoringTrainer(transformers.Trainer, ABC):  # type: ignore[misc]
    """Hands each rank's own batches to a scorer, and adds its figures to the metrics."""

    _scorer: Any = None  # Only while an evaluation runs.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_version("transformers")
        super().__init__(*args, **kwargs)
        self._warn_once = WarnOnce()

    @abstractmethod
    def _start_scoring(self) -> None:
        """Sets `_scorer`."""

    @abstractmethod
    def _score(self, outputs: Any, labels: Any, images: slice) -> None:
        """Adds these images of a batch."""

    @abstractmethod
    def _final_figures(self, scorer: Any, /) -> dict[str, float]:
        """Every rank calls it."""

    def evaluation_loop(
        self,
        dataloader: torch.utils.data.DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """`Trainer`'s loop, whose metrics gain the scorer's."""
        self._warn_once.start_epoch()
        self._start_scoring()
        self._has_batches = False
        self._keeps_outputs = description == "Prediction" or self.compute_metrics is not None
        try:
            output = super().evaluation_loop(dataloader, description, None, ignore_keys, metric_key_prefix)
        finally:
            scorer, self._scorer = self._scorer, None
        if self._has_batches:
            figures = self._final_figures(scorer)
            output.metrics.update({f"{metric_key_prefix}_{key}": value for key, value in figures.items()})
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """`Trainer`'s step, after which this rank's batch is scored."""
        loss, outputs, labels = super().prediction_step(*args, **kwargs)
        if self._scorer is None or outputs is None or labels is None:
            return loss, outputs, labels
        # The ranks take consecutive batches. Images beyond the remainder of the last step are padding.
        state = self.accelerator.gradient_state
        real = None
        if state.end_of_dataloader and state.remainder > 0:
            real = max(state.remainder - self.args.eval_batch_size * self.accelerator.process_index, 0)
        if real != 0:
            self._score(outputs, labels, slice(real))
        self._has_batches = True
        return (loss, outputs, labels) if self._keeps_outputs else (loss, None, None)


class DetectionTrainer(Analysable, _ScoringTrainer):
    """A `Trainer` that needs no `compute_metrics`, for a detector, or the masks of Mask2Former, MaskFormer or RF-DETR.

    A detector's `processing_class` must be its image processor. Each rank matches its own batches as they come, and
    `evaluate` gathers and keeps no predictions. A `compute_metrics` could not do that: it is given gathered labels,
    which lose rows when the last batch is short.

    Attributes:
        threshold: Only detections with a higher score are kept. For masks, that is the score of the class.
    """

    threshold = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._mask_family = _mask_family(self.model)
        if not self._mask_family and not hasattr(self.processing_class, "post_process_object_detection"):
            raise InvalidConfig("DetectionTrainer needs the detector's image processor as processing_class")

    def evaluation_loop(self, dataloader: torch.utils.data.DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loop, whose metrics gain the mAP."""
        if isinstance(dataloader, importlib.import_module("accelerate.data_loader").DataLoaderDispatcher):
            raise InvalidConfig(
                "accelerate dispatches these batches, as it does for an iterable dataset, and so cuts each image's "
                'labels to the batch size. Give TrainingArguments accelerator_config={"dispatch_batches": False}'
            )
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _start_scoring(self) -> None:
        kept: dict[str, Any] = {"retain_iou": self.retain_iou, "error_analysis": self.error_analysis}
        iou_type = "segm" if self._mask_family else "bbox"
        metric = self._scorer = _Metric(iou_type=iou_type, class_metrics=True, checks="deferred", **kept)
        metric.batch_size = self.args.eval_batch_size
        metric._set_up(self._warn_once)

    def _score(self, outputs: Any, labels: Any, images: slice) -> None:
        self._scorer.update(*self._batch(outputs, labels, images))

    def _final_figures(self, metric: _Metric) -> dict[str, float]:
        """torchmetrics' twelve, and each class's `map_` and `mar_100_`."""
        metric._update_count = max(metric._update_count, 1)  # A rank may have had only padding.
        metric.sync()  # The ranks are merged once, for the figures and for the analyses.
        metric._to_sync = False
        names = self.model.config.id2label
        figures = _figures(metric.compute(), names)
        self._last_group = metric._group
        self._known = {"class_names": names, "images": list(metric._scored_images(metric._group).values())}
        return figures

    def _batch(self, outputs: Any, labels: Any, images: slice) -> tuple[Detections, Targets, Names]:
        tensors = [each[images] for each in outputs if isinstance(each, torch.Tensor) and each.ndim]
        if not self._mask_family:
            return _box_batch(self.processing_class, self.threshold, tensors, labels[images])
        if self._mask_family != "RfDetr":  # The others take two lists in the place of a list of dicts.
            given = dict(zip(self.label_names, labels, strict=True))
            pairs = zip(given["mask_labels"], given["class_labels"], strict=True)
            labels = [{"masks": masks, "class_labels": classes} for masks, classes in pairs]
        return _mask_batch(self._mask_family, self.threshold, tensors, labels[images])


def _figures(result: Mapping[str, torch.Tensor], names: Mapping[int, str]) -> dict[str, float]:
    lists = {key: value.reshape(-1).tolist() for key, value in result.items()}
    classes = lists.pop("classes")
    by_class = {kind: lists.pop(f"{kind}_per_class", []) for kind in ("map", "mar_100")}
    figures = {key: value for key, (value,) in lists.items()}
    for position, label in enumerate(classes):
        figures |= {f"{kind}_{names.get(label, label)}": values[position] for kind, values in by_class.items()}
    return {key: round(value, 4) for key, value in figures.items()}


class SemanticTrainer(_ScoringTrainer):
    """A `Trainer` that needs no `compute_metrics`, for SegFormer and the other models for semantic segmentation.

    Each rank scores its own logits as they come. `evaluate` neither enlarges, gathers nor keeps them.

    Attributes:
        ignore_label: The label of pixels that do not count. By default, the one that the model's loss ignores.
        summary: The last evaluation's `SemanticSummary`, with every rank's images. An image's id is its position.
    """

    ignore_label: int | None = None
    summary: SemanticSummary | None = None

    def _start_scoring(self) -> None:
        config = self.model.config
        of_loss = getattr(config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", 255))
        ignored = of_loss if self.ignore_label is None else self.ignore_label
        names = [name for _, name in sorted(config.id2label.items())]
        names = ["background", *names] if len(names) == 1 else names
        self._scorer = SemanticEvaluator(len(names), ignore_label=ignored, class_names=names, checks="deferred")
        self._scorer._warn_once = self._warn_once
        self._images_before = 0
        self.summary = None

    def _score(self, outputs: Any, labels: Any, images: slice) -> None:
        if not isinstance(labels, torch.Tensor) or labels.ndim < 3:
            raise InvalidConfig(
                f"SemanticTrainer needs labels that are one map for each image, which {self.label_names} are not. "
                "For a model such as Mask2Former, give its post-processed maps to gpucoco.SemanticEvaluator"
            )
        batch_size = max(len(labels), self.args.eval_batch_size)  # A loader of the user's own may have more.
        first = self._images_before + batch_size * self.accelerator.process_index
        self._images_before += batch_size * self.accelerator.num_processes
        logits = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
        ids = range(first, first + len(labels))[images]
        threshold = 0.0 if self.model.config.num_labels == 1 else None
        self._scorer.update(logits[images], labels[images], image_ids=ids, threshold=threshold)

    def _final_figures(self, evaluator: SemanticEvaluator) -> dict[str, float]:
        """Those of Hugging Face's `mean_iou`. Unlike the summary's mIoU, it averages an ignored class, if predicted."""
        summary = (distributed.gather(evaluator) if self.accelerator.num_processes > 1 else evaluator).finalize()
        self.summary = summary.on_images(sorted(summary.image_ids))
        iou = summary.classes["iou"]
        figures = {
            "mean_iou": np.nan if np.isnan(iou).all() else float(np.nanmean(iou)),
            "mean_accuracy": summary.metrics["mAcc"],
            "overall_accuracy": summary.metrics["pAcc"],
        }
        for kind in ("accuracy", "iou"):
            by_class = zip(summary.settings["class_names"], summary.classes[kind].tolist(), strict=True)
            figures |= {f"{kind}_{name}": figure for name, figure in by_class}
        return figures

"""transformers' `Trainer` for object detection, with the keys of that library's example and figures from gpucoco."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from gpucoco.integrations.analysable import Analysable
from gpucoco.torch.inputs import corners
from gpucoco.torch.metric import MeanAveragePrecision


class DetectionTrainer(Analysable, transformers.Trainer):  # type: ignore[misc]
    """A `Trainer` that needs no `compute_metrics`. Its `processing_class` must be the model's image processor.

    Each rank matches its own batches as they come, and `evaluate` gathers and keeps no predictions. A
    `compute_metrics` could not do that: it is given gathered labels, which lose rows when the last batch is short.

    Attributes:
        threshold: Only detections with a higher score are kept.
    """

    threshold = 0.0
    _metric: MeanAveragePrecision | None = None

    def evaluation_loop(
        self,
        dataloader: torch.utils.data.DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """`Trainer`'s loop. Its metrics gain torchmetrics' twelve, and each class's `map_` and `mar_100_`."""
        metric = self._metric = MeanAveragePrecision(
            class_metrics=True, retain_iou=self.retain_iou, error_analysis=self.error_analysis
        )
        self._warn_once.start_epoch()
        metric._set_up(self._warn_once)
        self._images_before = 0
        self._keeps_outputs = description == "Prediction" or self.compute_metrics is not None
        try:
            output = super().evaluation_loop(dataloader, description, None, ignore_keys, metric_key_prefix)
        finally:
            self._metric = None
        if self._images_before:
            metric.sync()  # The ranks are merged once, for the figures and for the analyses.
            self._last_group = metric._group
            metric._to_sync = False
            figures = _figures(metric.compute(), self.model.config.id2label)
            output.metrics.update({f"{metric_key_prefix}_{key}": value for key, value in figures.items()})
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """`Trainer`'s step, after which this rank's batch is matched."""
        loss, outputs, labels = super().prediction_step(*args, **kwargs)
        if self._metric is None or outputs is None or labels is None:
            return loss, outputs, labels
        # The ranks take consecutive batches. Images beyond the remainder of the last step are padding.
        state = self.accelerator.gradient_state
        step = self.args.eval_batch_size * self.accelerator.num_processes
        first = self.args.eval_batch_size * self.accelerator.process_index
        end = state.remainder if state.end_of_dataloader and state.remainder > 0 else step
        self._match(self._metric, outputs, labels, range(self._images_before + first, self._images_before + end))
        self._images_before += step
        return (loss, outputs, labels) if self._keeps_outputs else (loss, None, None)

    def _match(
        self, metric: MeanAveragePrecision, outputs: Sequence[Any], labels: Sequence[Mapping[str, Any]], ids: range
    ) -> None:
        """A model's first two tensors are its logits and boxes. Both sides' boxes are centred, and run from 0 to 1."""
        logits, boxes, *_ = (output for output in outputs if isinstance(output, torch.Tensor))
        sizes = torch.stack([image["orig_size"] for image in labels])
        preds = self.processing_class.post_process_object_detection(
            SimpleNamespace(logits=logits, pred_boxes=boxes), threshold=self.threshold, target_sizes=sizes
        )
        counts = [len(image["class_labels"]) for image in labels]
        gt_boxes = torch.split(corners(torch.cat([image["boxes"].reshape(-1, 4) for image in labels])), counts)
        target = [
            {"boxes": own * scale, "labels": image["class_labels"], "image_id": id}
            for own, scale, image, id in zip(gt_boxes, sizes.flip(1).repeat(1, 2), labels, ids, strict=False)
        ]
        metric.update(preds[: len(target)], target)


def _figures(result: Mapping[str, torch.Tensor], names: Mapping[int, str]) -> dict[str, float]:
    lists = {key: value.reshape(-1).tolist() for key, value in result.items()}
    classes = lists.pop("classes")
    by_class = {kind: lists.pop(f"{kind}_per_class", []) for kind in ("map", "mar_100")}
    figures = {key: value for key, (value,) in lists.items()}
    for position, label in enumerate(classes):
        figures |= {f"{kind}_{names.get(label, label)}": values[position] for kind, values in by_class.items()}
    return {key: round(value, 4) for key, value in figures.items()}

"""The state of a `MeanAveragePrecision`: its evaluators, fed by torchmetrics' rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torchmetrics.utilities import rank_zero_warn

from gpucoco import Summary, distributed
from gpucoco.analysis.by_cell import column_by_image
from gpucoco.analysis.summaries import summarize_in_order
from gpucoco.atomic import publish
from gpucoco.data.batches import Detections, Targets
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidAnnotation
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.torch.coco_files import Record, as_records
from gpucoco.torch.devices import B, joined
from gpucoco.torch.image_log import ImageLog, read_ids

Dicts = Sequence[Mapping[str, Any]]
GEOMETRY_KEYS = {"bbox": "boxes", "segm": "masks"}


def _corners(given: Any) -> torch.Tensor:
    """torchmetrics takes centre boxes to corners first, and the round trip can change a width's last bit."""
    boxes = torch.as_tensor(given)
    if boxes.shape[1:] != (4,):  # They are empty, or the evaluator will refuse them.
        return boxes
    centres = boxes[:, :2]
    halves = 0.5 * boxes[:, 2:]
    return torch.cat([centres - halves, centres + halves], dim=1)


def _pixel_counts(masks: Any, step: int = 1) -> torch.Tensor:
    """Each mask's number of pixels, counting every `step`-th row and column."""
    if not all(getattr(part, "ndim", 0) >= 3 for part in masks):
        raise InvalidAnnotation("targets: masks must be one [N, H, W] tensor per image")
    sampled = (torch.as_tensor(part)[..., ::step, ::step] for part in masks)
    return torch.cat(
        [(p > 0.5 if p.is_floating_point() else p.bool()).flatten(1).sum(1, dtype=torch.int32) for p in sampled]
    )


def _one_class(batch: B) -> B:
    return dataclasses.replace(batch, category_ids=torch.zeros_like(torch.as_tensor(batch.category_ids)))


class Tally:
    """One evaluator for each (IoU type, "macro" or "micro"). All hold the same images at the same positions."""

    def __init__(self, evaluators: dict[tuple[str, str], StreamingEvaluator], box_format: str, log: ImageLog) -> None:
        self.evaluators = evaluators
        self._box_format = box_format
        self._geometry = {GEOMETRY_KEYS[iou_type] for iou_type, _ in evaluators}
        self._log = log
        self.inputs: list[list[list[Record]]] = []  # These are each image's detections and GTs, if they are kept.

    def _checked_log(self) -> ImageLog:
        """The log, without the deferred batches that were bad. It raises their errors, once."""
        for evaluator in self.evaluators.values():
            evaluator.check()
            self._log.leave_out(evaluator.batches_left_out)
        return self._log

    def as_plain(self) -> dict[str, Any]:
        """For a pickle, which names only public classes."""
        plain = {
            "evaluators": self.evaluators,
            "box_format": self._box_format,
            "images": self._checked_log().as_lists(),
        }
        inputs = vars(self).get("inputs")  # One that gpucoco 0.1.0 pickled has none.
        return plain | {"inputs": inputs} if inputs else plain

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Tally:
        """The inverse of `as_plain`."""
        for key, evaluator in saved["evaluators"].items():
            if evaluator.options["non_finite"] == "error":  # It was pickled by gpucoco 0.1.0.
                options = evaluator.options | {"non_finite": "false_positive"}
                partials = [evaluator.snapshot_to_partial(0)]
                saved["evaluators"][key] = StreamingEvaluator.from_partials(None, evaluator.params, partials, **options)
        tally = cls(saved["evaluators"], saved["box_format"], ImageLog(saved["images"]))
        tally.inputs += saved.get("inputs", [])
        return tally

    def update(self, preds: Dicts, target: Dicts, warn_above: int | None = None, keep_inputs: bool = False) -> None:
        """An image with more than `warn_above` detections gets torchmetrics' warning, before anything is stored."""
        if not isinstance(preds, Sequence) or not isinstance(target, Sequence) or len(preds) != len(target):
            raise InvalidAnnotation("preds and target must be lists of the same length, with one dict per image")
        warn = next(iter(self.evaluators.values()))._warn_once
        box_format = "xyxy" if self._box_format == "cxcywh" else self._box_format
        detections = joined(Detections, preds, {"scores", *self._geometry}, box_format, warn)
        targets = joined(Targets, target, {"iscrowd", "area", *self._geometry}, box_format, warn)
        detection_counts, gt_counts = (cast("list[int]", batch.counts) for batch in (detections, targets))
        if warn_above is not None and max(detection_counts, default=0) > warn_above:
            rank_zero_warn(  # Callers filter it by its first sentence, which is torchmetrics'.
                f"Encountered more than {warn_above} detections in a single image. Only that many of each class are "
                "scored. Raise max_detection_thresholds, or set the metric's warn_on_many_detections to False",
                UserWarning,
            )
        for batch in (detections, targets):
            if self._box_format == "cxcywh" and batch.boxes is not None:
                batch.boxes = _corners(batch.boxes)
        self._settle_areas(targets)
        ids = read_ids([entry.get("image_id") for entry in target]) if target and "image_id" in target[0] else None
        gt_rows = None if ids is None else self._describe(targets)
        changes = [self._log.adding(ids, gt_counts, gt_rows)]
        for (_, average), evaluator in self.evaluators.items():
            sides = (detections, targets) if average == "macro" else (_one_class(detections), _one_class(targets))
            changes.append(evaluator._prepare_update(*sides).change)
        if keep_inputs:
            pairs = zip(preds, target, strict=True)
            kept = [[as_records(entry, self._geometry, self._box_format) for entry in pair] for pair in pairs]
            changes.append(functools.partial(self.inputs.extend, kept))
        publish(*changes)

    def _settle_areas(self, targets: Targets) -> None:
        """An area that is not positive counts as missing. If masks are scored at all, they stand in for it."""
        derived: Any = torch.nan
        if len(self._geometry) > 1 and targets.masks:
            derived = _pixel_counts(targets.masks).double()
        if targets.areas is not None:
            given = torch.as_tensor(targets.areas)
            targets.areas = torch.where(given > 0, given, derived)
        elif derived is not torch.nan:
            targets.areas = derived

    @staticmethod
    def _describe(targets: Targets) -> torch.Tensor | None:
        """A row of numbers per GT that tells one image's ground truth from another's."""
        try:
            labels = torch.as_tensor(targets.category_ids)
            if not labels.numel():
                return torch.empty(0)
            shapes = _pixel_counts(targets.masks, step=4) if targets.boxes is None else torch.as_tensor(targets.boxes)
            return torch.column_stack([labels, shapes])
        except (RuntimeError, TypeError, ValueError):  # If it is a fault, the evaluator names it.
            return None

    def gather(self, group: Any, in_turns: bool = True) -> Tally:
        """Every rank's images, in a new tally. See `ImageLog.gather`."""
        evaluators = {key: distributed.gather(each, group) for key, each in self.evaluators.items()}
        return Tally(evaluators, self._box_format, self._checked_log().gather(group, in_turns))

    def scored_images(self) -> dict[Id, int]:
        """See `ImageLog.scored`."""
        return self._checked_log().scored()

    def per_image(self, table: str, column: str) -> list[torch.Tensor]:
        """The "category" or "score" of the "detections" or "ground_truth" of each image, by class and then score."""
        evaluator = next(each for (_, average), each in self.evaluators.items() if average == "macro")
        with evaluator._open_matches() as matches:
            values, counts = column_by_image(matches, table, column)
        return list(torch.split(torch.from_numpy(values), counts))

    def summary(self, key: tuple[str, str], positions: Sequence[int]) -> Summary:
        """The summary over the images at these positions, with ties broken in this order."""
        with self.evaluators[key]._open_matches() as matches:
            return summarize_in_order(matches, positions)

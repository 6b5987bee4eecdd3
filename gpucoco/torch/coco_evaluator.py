"""The `CocoEvaluator` of torchvision's references and the DETR family, on `StreamingEvaluator`."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from gpucoco import Cells, MemoryBudget, distributed
from gpucoco.atomic import Change, Lock, publish
from gpucoco.backend import backend_for
from gpucoco.backend.arrays import never_compiled
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.inputs import new_evaluator, unlisted_findings
from gpucoco.compat.params import copied, sorted_ids
from gpucoco.compat.sources import unread_columns
from gpucoco.data.batches import Detections, as_array
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, plain_ids
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.geometry import GEOMETRIES
from gpucoco.params import check_choice, one_iou_type
from gpucoco.state.partial.merge import could_be_padding
from gpucoco.torch.devices import WarnOncePerTraining, all_on_host, release_scratch

_NO_PADDING = (
    "A sampler's padding does not explain that. Give each image once, under its id in the dataset, and call cleanup() "
    "before each epoch"
)


class _Batch(NamedTuple):
    ids: Sequence[Id]
    labels: torch.Tensor


class CocoEvaluator:
    """The evaluator of torchvision's references and of the DETR family.

    It scores the images that it is given, and of an image that a sampler repeats as padding, the first copy.
    `coco_eval[iou_type]` is a `COCOeval` whose `params` may be changed before the first update. `label_map`, `parity`,
    `device`, `budget` and `checks` are those of `StreamingEvaluator`.

    Args:
        coco_gt: Anything that `Dataset.load` takes. It is read once, here.
        iou_types: A list, such as ["bbox", "segm"].
        lvis_style: Score by the rules of LVIS.
        retain_iou: As in `Params`, for `analyses`.
        error_analysis: Likewise.
    """

    def __init__(
        self,
        coco_gt: Any,
        iou_types: Sequence[str],
        lvis_style: bool = False,
        *,
        label_map: Mapping[Any, Id] | Sequence[Id] | None = None,
        parity: str = "corrected",
        device: str | torch.device = "auto",
        budget: MemoryBudget | None = None,
        checks: str = "immediate",
        retain_iou: bool = False,
        error_analysis: bool = False,
    ) -> None:
        if not isinstance(iou_types, list | tuple):
            raise InvalidConfig(f'iou_types is {iou_types!r}; it must be a list, such as ["bbox", "segm"]')
        for iou_type in iou_types:
            check_choice("iou_type", iou_type, tuple(GEOMETRIES))
        check_choice("checks", checks, ("immediate", "deferred"))
        # Several evaluators must all take a batch or all leave it out, so they check it at once.
        self._checks = checks if len(iou_types) == 1 else "immediate"
        self._device = str(device)
        self.coco_gt = coco_gt
        self.iou_types = iou_types
        self._label_map = label_map
        self._kept: dict[str, Any] = {"retain_iou": retain_iou, "error_analysis": error_analysis}
        self._dataset = unread_columns(coco_gt) or Dataset.load(coco_gt)
        self.coco_eval = {
            iou_type: COCOeval_faster(
                iouType=iou_type, lvis_style=lvis_style, parity=parity, device=device, budget=budget
            )
            for iou_type in iou_types
        }
        for each in self.coco_eval.values():
            each.cocoGt = coco_gt
            each.params.catIds = list(self._dataset.category_ids)
        self._evaluators: dict[str, StreamingEvaluator] = {}
        self._lock = Lock()
        self._warn_once = WarnOncePerTraining(coco_gt)
        self.cleanup()

    def cleanup(self) -> None:
        """Start the next epoch with the same parameters. The `COCOeval` objects of the last one keep their results."""
        devices = {evaluator.device for evaluator in self._evaluators.values()}
        self.coco_eval.update({iou_type: self._afresh(last) for iou_type, last in self.coco_eval.items()})
        self.img_ids: list[Id] = []
        self._seen: set[Id] = set()
        self._unchecked: list[_Batch] = []
        self._batches_checked = 0
        self._is_merged = False
        self._evaluators = {}
        self._handed_over = -1  # The `COCOeval` objects know of this many of `img_ids`.
        self._warn_once.start_epoch()
        for device in devices:
            backend_for(device).release_memory()

    def _afresh(self, last: COCOeval_faster) -> COCOeval_faster:
        fresh = copy.copy(last)
        fresh._start_from(None)
        fresh.params = copied(last.params)
        fresh.params.imgIds = list(self._dataset.image_ids)
        fresh._paramsEval = {}
        fresh.stats = []
        return fresh

    def _started(self) -> dict[str, StreamingEvaluator]:
        for iou_type, each in self.coco_eval.items():
            if iou_type not in self._evaluators:
                options = {"label_map": self._label_map, "duplicates": "first", "non_finite": "false_positive"}
                options["checks"] = self._checks
                params = dataclasses.replace(each._matching_params(), **self._kept)
                evaluator = new_evaluator(self._dataset, params, **each._options, **options)
                evaluator._warn_once = self._warn_once
                each._paramsEval = copied(each.params)
                self._evaluators[iou_type] = evaluator
        return self._evaluators

    @never_compiled
    def update(self, predictions: Mapping[Any, Mapping[str, Any]]) -> None:
        """Add {image id: dict}, with `scores`, `labels`, and xyxy `boxes`, `masks` or `keypoints`, or empty.

        After any error, every IoU type has the batch or none has.
        """
        try:
            ids = plain_ids(predictions.keys())
            dicts = list(predictions.values())
        except (AttributeError, TypeError) as error:
            raise InvalidAnnotation(f"predictions must be a dict from image id to that image's dict: {error}") from None
        keys = {"scores", *(GEOMETRIES[iou_type].column for iou_type in self.coco_eval)}
        batch = Detections(image_ids=ids, box_format="xyxy", mask_threshold=0.5, **Detections._join_dicts(dicts, keys))
        with self._lock:
            try:
                self._refuse_repeats(ids)
            except InvalidAnnotation:  # The first copy may be in a deferred batch that is to be left out.
                self._forget_bad_batches()
                self._refuse_repeats(ids)
            batch, _ = within_reach(batch, self._device, self._warn_once)  # One copy serves every IoU type.
            changes: list[Change] = [
                functools.partial(self.img_ids.extend, ids),
                functools.partial(self._seen.update, ids),
            ]
            if self._checks == "deferred":  # The labels are copied, since the caller may overwrite them.
                changes.append(
                    functools.partial(self._unchecked.append, _Batch(ids, torch.as_tensor(batch.category_ids).clone()))
                )
            for evaluator in self._started().values():
                report, change = evaluator._prepare_update(batch)
                changes.append(change)
                is_short = report.n_detections_accepted < len(as_array(batch.category_ids, "labels"))
                if is_short and "unlisted" not in self._warn_once.given:
                    self._warn_of_unlisted(batch.category_ids, evaluator.options["label_map"])
            publish(*changes)

    def _refuse_repeats(self, ids: Sequence[Id]) -> None:
        """A sampler's padding comes after all the other images, and before the results."""
        repeated = next((id for id in ids if id in self._seen), None)
        if repeated is not None and self._handed_over >= 0:
            raise InvalidAnnotation(
                f"image {repeated!r} has already been scored. Call cleanup() before each epoch, or make a new evaluator"
            )
        if len(self.img_ids) > len(self._seen) and self._handed_over < 0 and not self._seen.issuperset(ids):
            raise InvalidAnnotation(f"new images follow a repeated one. {_NO_PADDING}")

    def _warn_of_unlisted(self, labels: Any, label_map: Mapping[Id, Id] | None) -> None:
        given = torch.unique(torch.as_tensor(labels)).tolist()
        position = self._dataset.categories.position
        unlisted = [label for label in given if position(label if label_map is None else label_map.get(label)) < 0]
        self._warn_once(unlisted_findings(unlisted))

    def _forget_bad_batches(self) -> None:
        """Waits for the deferred batches, and takes the images of the bad ones out of `img_ids`. It raises nothing."""
        if not self._unchecked:
            return
        (evaluator,) = self._evaluators.values()
        bad = set(evaluator.batches_left_out)
        sound = [batch for number, batch in enumerate(self._unchecked, self._batches_checked) if number not in bad]
        if labels := all_on_host(batch.labels for batch in sound if batch.labels.numel()):
            self._warn_of_unlisted(torch.cat(labels), evaluator.options["label_map"])
        ids = self.img_ids[: len(self.img_ids) - sum(len(batch.ids) for batch in self._unchecked)]
        ids += [id for batch in sound for id in batch.ids]
        checked = self._batches_checked + len(self._unchecked)
        vars(self).update(img_ids=ids, _seen=set(ids), _unchecked=[], _batches_checked=checked)

    def _check(self) -> None:
        self._forget_bad_batches()
        for evaluator in self._started().values():
            evaluator.check()

    def _check_repeats_are_few(self) -> None:
        repeats = len(self.img_ids) - len(self._seen)
        if self._handed_over < 0 and repeats > 1 and not could_be_padding(repeats, len(self.img_ids)):
            raise InvalidAnnotation(f"{repeats:,} of the {len(self.img_ids):,} images given are repeats. {_NO_PADDING}")

    def synchronize_between_processes(self) -> None:
        """Give every rank the images of all. Every rank must call it, even one that had no batch."""
        with self._lock:
            with distributed.fail_together():
                evaluators = self._started()
                self._check()
                self._check_repeats_are_few()
            sent = distributed.exchange(msgspec.json.encode(self.img_ids))
            if len(sent) > 1:
                gathered = {iou_type: distributed.gather(each) for iou_type, each in evaluators.items()}
                ids = [id for own in sent for id in msgspec.json.decode(own)]
                vars(self).update(
                    _evaluators=gathered, img_ids=ids, _seen=set(ids), _batches_checked=0, _is_merged=True
                )
            self._hand_over()

    def _hand_over(self) -> None:
        image_ids = sorted_ids("img_ids", self.img_ids)
        for iou_type, evaluator in self._started().items():
            each = self.coco_eval[iou_type]
            each._start_from(evaluator)
            each.params.imgIds = list(image_ids)
        self._handed_over = len(self.img_ids)

    def accumulate(self) -> None:
        """Make each IoU type's curves, over the images given so far."""
        with self._lock:
            self._check()
            if len(self.img_ids) != self._handed_over:
                self._check_repeats_are_few()
                self._hand_over()
            for each in self.coco_eval.values():
                each.accumulate()
            release_scratch(self._evaluators.values())

    def analyses(self, iou_type: str | None = None) -> Cells:
        """All ranks' matches, as `Cells`. Unless they have synchronized, every rank must call it."""
        iou_type = one_iou_type(iou_type, list(self.coco_eval))
        with self._lock:
            self._forget_bad_batches()
            own = self._started()[iou_type]
            return (own if self._is_merged else distributed.gather(own)).snapshot_with_cells(image_ids="submitted")[1]

    def summarize(self) -> None:
        """Print each IoU type's lines, and set its `stats`."""
        for iou_type, each in self.coco_eval.items():
            print(f"IoU metric: {iou_type}")
            each.summarize()
        release_scratch(self._evaluators.values())

    @property
    def stats_as_dict(self) -> dict[str, dict[str, float]]:
        """Each IoU type's figures, under faster-coco-eval's names."""
        return {iou_type: each.stats_as_dict for iou_type, each in self.coco_eval.items()}

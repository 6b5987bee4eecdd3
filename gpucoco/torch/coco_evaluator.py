"""The `CocoEvaluator` of torchvision's references and the DETR family, on `StreamingEvaluator`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from gpucoco import distributed
from gpucoco.backend import backend_for
from gpucoco.backend.tensors import never_compiled
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.inputs import new_evaluator, warn_of_unlisted
from gpucoco.compat.params import copied, sorted_ids
from gpucoco.compat.sources import unread_columns
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, plain_ids
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.params import check_choice
from gpucoco.state.budget import MemoryBudget

_GEOMETRY_KEYS = {"bbox": "boxes", "segm": "masks", "boundary": "masks", "keypoints": "keypoints"}


class CocoEvaluator:
    """Scores the images that it is given; of an image given again, the first copy.

    `coco_gt` is anything that `Dataset.load` takes, and is read once, here. `coco_eval[iou_type]` is a `COCOeval` whose
    `params` may be changed before the first update. Options other than `lvis_style` are `StreamingEvaluator`'s.
    """

    def __init__(
        self,
        coco_gt: Any,
        iou_types: Sequence[str],
        lvis_style: bool = False,
        *,
        label_map: Any = None,
        parity: str = "corrected",
        device: Any = "auto",
        budget: MemoryBudget | None = None,
    ) -> None:
        if not isinstance(iou_types, list | tuple):
            raise InvalidConfig(f'iou_types is {iou_types!r}; it must be a list, such as ["bbox", "segm"]')
        for iou_type in iou_types:
            check_choice("iou_type", iou_type, tuple(_GEOMETRY_KEYS))
        self.coco_gt, self.iou_types, self._label_map = coco_gt, iou_types, label_map
        self._dataset = unread_columns(coco_gt) or Dataset.load(coco_gt)
        self.coco_eval = {
            iou_type: COCOeval_faster(
                iouType=iou_type, lvis_style=lvis_style, parity=parity, device=device, budget=budget
            )
            for iou_type in iou_types
        }
        for each in self.coco_eval.values():
            each.cocoGt, each.params.catIds = coco_gt, list(self._dataset.category_ids)
        self._evaluators: dict[str, StreamingEvaluator] = {}
        self.cleanup()

    def cleanup(self) -> None:
        """Start the next epoch with the same parameters. The `COCOeval` objects of the last one keep their results."""
        devices = {evaluator.device for evaluator in self._evaluators.values()}
        self.coco_eval.update({iou_type: self._afresh(last) for iou_type, last in self.coco_eval.items()})
        self.img_ids: list[Id] = []
        self._evaluators = {}
        self._handed_over = -1  # how many of `img_ids` the `COCOeval` objects know of
        self._warned = False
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
                options = each._options | {"label_map": self._label_map, "duplicates": "first"}
                self._evaluators[iou_type] = new_evaluator(self._dataset, each._matching_params(), **options)
                each._paramsEval = copied(each.params)
        return self._evaluators

    @never_compiled
    def update(self, predictions: Mapping[Any, Mapping[str, Any]]) -> None:
        """Add {image id: dict}, with `scores`, `labels`, and xyxy `boxes`, `masks` or `keypoints`, or empty."""
        try:
            ids, dicts = plain_ids(predictions.keys()), list(predictions.values())
        except (AttributeError, TypeError) as error:
            raise InvalidAnnotation(f"predictions must be a dict from image id to that image's dict: {error}") from None
        keys = {"scores", *map(_GEOMETRY_KEYS.__getitem__, self.coco_eval)}
        # The original takes `masks > 0.5` of whatever it is given.
        batch = Detections(image_ids=ids, box_format="xyxy", mask_threshold=0.5, **Detections.join_dicts(dicts, keys))
        for evaluator in self._started().values():
            if evaluator.update(batch).n_detections_accepted < sum(batch.counts) and not self._warned:
                self._warn_of_unlisted(batch.category_ids, evaluator.options["label_map"])
        self.img_ids += ids

    def _warn_of_unlisted(self, labels: Any, label_map: Mapping[Id, Id] | None) -> None:
        given = torch.unique(torch.as_tensor(labels)).tolist()
        position = self._dataset.categories.position
        unlisted = [label for label in given if position(label if label_map is None else label_map.get(label)) < 0]
        self._warned = bool(unlisted)
        warn_of_unlisted(unlisted)

    def synchronize_between_processes(self) -> None:
        """Give every rank the images of all. Every rank must call it, even one that had no batch."""
        with distributed.fail_together():
            evaluators = self._started()
        sent = distributed.exchange(msgspec.json.encode(self.img_ids))
        if len(sent) > 1:
            self._evaluators = {iou_type: distributed.gather(each) for iou_type, each in evaluators.items()}
            self.img_ids = [id for ids in sent for id in msgspec.json.decode(ids)]
        self._hand_over()

    def _hand_over(self) -> None:
        image_ids, self._handed_over = sorted_ids("img_ids", self.img_ids), len(self.img_ids)
        for iou_type, evaluator in self._started().items():
            each = self.coco_eval[iou_type]
            each._start_from(evaluator)
            each.params.imgIds = list(image_ids)

    def accumulate(self) -> None:
        if len(self.img_ids) != self._handed_over:
            self._hand_over()
        for each in self.coco_eval.values():
            each.accumulate()

    def summarize(self) -> None:
        for iou_type, each in self.coco_eval.items():
            print(f"IoU metric: {iou_type}")
            each.summarize()

    @property
    def stats_as_dict(self) -> dict[str, dict[str, float]]:
        return {iou_type: each.stats_as_dict for iou_type, each in self.coco_eval.items()}

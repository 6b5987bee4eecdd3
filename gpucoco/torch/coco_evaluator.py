"""The `CocoEvaluator` of torchvision's references and the DETR family, on an `EvaluatorGroup`."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpucoco import Cells, MemoryBudget, distributed, pickling
from gpucoco.atomic import Lock, cached_property
from gpucoco.backend.arrays import never_compiled
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.params import copied, sorted_ids
from gpucoco.compat.sources import unread_columns
from gpucoco.data import objects, padding
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, plain_ids
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.geometry import GEOMETRIES
from gpucoco.group import ClassNames, EvaluatorGroup, FileNames, Names, WarnOncePerTraining
from gpucoco.params import check_choice, names_by_label, one_iou_type
from gpucoco.torch import legacy

_Batch = legacy.UncheckedBatch  # Pickles of release 0.2.0 name it.
_NEEDED_BY = {"mask_extent": ["boxes"], "prototypes": ["boxes", "coefficients"]}  # keys of the dicts, by option
_NO_PADDING = (
    "A sampler's padding does not explain that. Give each image once, under its id in the dataset, and call cleanup() "
    "before each epoch"
)


@pickling.public("gpucoco.torch")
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
        class_names: {category id: name}, for `analyses`, where `coco_gt` has none.
        file_names: {image id: path}, likewise.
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
        class_names: ClassNames | None = None,
        file_names: FileNames | None = None,
    ) -> None:
        if not isinstance(iou_types, list | tuple) or not iou_types:
            raise InvalidConfig(f'iou_types is {iou_types!r}; it must be a list, such as ["bbox", "segm"]')
        for iou_type in iou_types:
            check_choice("iou_type", iou_type, tuple(GEOMETRIES))
        check_choice("checks", checks, ("immediate", "deferred"))
        options: dict[str, Any] = {"parity": parity, "device": str(device), "budget": budget}
        self._options = options | {"label_map": label_map, "checks": checks, "duplicates": "first"}
        self.coco_gt = coco_gt
        self.iou_types = iou_types
        self.class_names = None if class_names is None else names_by_label(class_names)
        self.file_names = file_names
        self._kept: dict[str, Any] = {"retain_iou": retain_iou, "error_analysis": error_analysis}
        self._dataset = unread_columns(coco_gt) or Dataset.load(coco_gt)
        self.coco_eval = {each: COCOeval_faster(iouType=each, lvis_style=lvis_style, **options) for each in iou_types}
        for each in self.coco_eval.values():
            each.cocoGt = coco_gt
            each.params.catIds = list(self._dataset.category_ids)
        self._lock = Lock()
        self._warn_once = WarnOncePerTraining(coco_gt)
        self.cleanup()

    def __getstate__(self) -> dict[str, Any]:
        return pickling.versioned(
            {name: own for name, own in vars(self).items() if name not in ("_lock", "_warn_once")}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if pickling.pop_version(state) < 2:
            state = legacy.upgraded_coco_evaluator(state)
        vars(self).update(state, _lock=Lock(), _warn_once=WarnOncePerTraining(state["coco_gt"]))
        if "_group" in state:
            self._group.warn_through(self._warn_once)

    def cleanup(self) -> None:
        """Start the next epoch with the same parameters. The `COCOeval` objects of the last one keep their results."""
        self.coco_eval.update({iou_type: self._afresh(last) for iou_type, last in self.coco_eval.items()})
        self.img_ids: list[Id] = []
        self._seen: set[Id] = set()
        self._is_merged = False
        self._handed_over = -1  # how many of `img_ids` the `COCOeval` objects know of
        self._warn_once.start_epoch()
        vars(self).pop("_group", None)  # Dropping the evaluators gives their memory back.

    def _afresh(self, last: COCOeval_faster) -> COCOeval_faster:
        fresh = copy.copy(last)
        fresh._start_from(None)
        fresh.params = copied(last.params)
        fresh.params.imgIds = list(self._dataset.image_ids)
        fresh._paramsEval = {}
        fresh.stats = []
        return fresh

    @cached_property
    def _group(self) -> EvaluatorGroup:
        """Made at first use, since `coco_eval[iou_type].params` may change until then."""
        params = {}
        for iou_type, each in self.coco_eval.items():
            params[iou_type] = dataclasses.replace(each._matching_params(), **self._kept)
            each._paramsEval = copied(each.params)
        return EvaluatorGroup.start(self._dataset, params, self._warn_once, **self._options)

    @never_compiled
    def update(self, predictions: Mapping[Any, Mapping[str, Any]], **options: Any) -> None:
        """Add {image id: dict}, with `scores`, `labels`, and xyxy `boxes`, `masks` or `keypoints`, or empty.

        For a model's raw output, the dicts may have `prototypes` and `coefficients`, and the `options` are those of
        `Detections`, such as `frame`. Here `box_format` is "xyxy", and `mask_threshold` is 0.5 for masks at the
        image's size. After any error, every IoU type has the batch or none has.
        """
        try:
            ids = plain_ids(predictions.keys())
            dicts = list(predictions.values())
        except (AttributeError, TypeError) as error:
            raise InvalidAnnotation(f"predictions must be a dict from image id to that image's dict: {error}") from None
        keys = {"scores", *(GEOMETRIES[iou_type].column for iou_type in self.coco_eval)}
        for_masks = (key for option, needed in _NEEDED_BY.items() if option in options for key in needed)
        columns = Detections._join_dicts(objects.as_dicts(dicts, keys), {*keys, *for_masks})
        defaults: dict[str, Any] = {"box_format": "xyxy"}
        batch = Detections(image_ids=ids, **defaults | objects.with_options(columns, options))
        if batch.mask_threshold is None and not batch._resamples_masks:  # Raw logits must not be cut at 0.5 unasked.
            batch.mask_threshold = 0.5
        with self._lock:
            try:
                self._refuse_repeats(ids)
            except InvalidAnnotation:  # The first copy may be in a deferred batch that is to be left out.
                self._read_ids()
                self._refuse_repeats(ids)
            noted = functools.partial(self.img_ids.extend, ids), functools.partial(self._seen.update, ids)
            self._group.update(batch, names=Names(ids), also=noted)

    def _refuse_repeats(self, ids: Sequence[Id]) -> None:
        """A sampler's padding comes after all the other images, and before the results."""
        repeated = next((id for id in ids if id in self._seen), None)
        if repeated is not None and self._handed_over >= 0:
            raise InvalidAnnotation(
                f"image {repeated!r} has already been scored. Call cleanup() before each epoch, or make a new evaluator"
            )
        if self._handed_over < 0 and padding.follows_padding(ids, self._seen, len(self.img_ids)):
            raise InvalidAnnotation(f"new images follow a repeated one. {_NO_PADDING}")

    def _read_ids(self) -> None:
        """Waits for the deferred batches. The images of the bad ones leave `img_ids`."""
        ids = self._group.image_ids()
        vars(self).update(img_ids=ids, _seen=set(ids))

    def _check(self) -> None:
        if self._options["checks"] == "deferred":
            self._read_ids()
        self._group.check()
        given = len(self.img_ids)
        repeats = given - len(self._seen)
        # The number of ranks is not known here. Two let a rank have the one repeat that evens them out.
        if self._handed_over < 0 and not padding.could_be_padding(repeats, given, ranks=2):
            raise InvalidAnnotation(f"{repeats:,} of the {given:,} images given are repeats. {_NO_PADDING}")

    def synchronize_between_processes(self) -> None:
        """Give every rank the images of all. Every rank must call it, even one that had no batch."""
        with self._lock:
            with distributed.fail_together():
                self._check()
            if not distributed.is_alone():
                vars(self).update(_group=self._group.gather(), _is_merged=True)
                self._read_ids()
            self._hand_over()

    def _hand_over(self) -> None:
        image_ids = sorted_ids("img_ids", self.img_ids)
        for iou_type, each in self.coco_eval.items():
            each._start_from(self._group.evaluators[iou_type])
            each.params.imgIds = list(image_ids)
        self._handed_over = len(self.img_ids)

    def accumulate(self) -> None:
        """Make each IoU type's curves, over the images given so far."""
        with self._lock:
            self._check()
            if len(self.img_ids) != self._handed_over:
                self._hand_over()
            for each in self.coco_eval.values():
                each.accumulate()
            self._group.release_scratch()

    def analyses(self, iou_type: str | None = None) -> Cells:
        """All ranks' matches, as `Cells`. Unless they have synchronized, every rank must call it."""
        iou_type = one_iou_type(iou_type, list(self.coco_eval))
        with self._lock:
            self._read_ids()
            group = self._group if self._is_merged else self._group.gather()
            return group.analyses(iou_type, "submitted", class_names=self.class_names, file_names=self.file_names)

    def summarize(self) -> None:
        """Print each IoU type's lines, and set its `stats`."""
        for iou_type, each in self.coco_eval.items():
            print(f"IoU metric: {iou_type}")
            each.summarize()
        self._group.release_scratch()

    @property
    def stats_as_dict(self) -> dict[str, dict[str, float]]:
        """Each IoU type's figures, under faster-coco-eval's names."""
        return {iou_type: each.stats_as_dict for iou_type, each in self.coco_eval.items()}

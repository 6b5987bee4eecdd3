"""The way from each integration to the analyses."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpucoco import Cells, Dataset, InvalidConfig, Params
from gpucoco.atomic import cached_property
from gpucoco.errors import WarnOnce
from gpucoco.group import ClassNames, EvaluatorGroup, FileNames
from gpucoco.params import one_iou_type


class Analysable:
    """What the evaluators, metrics, validators and callbacks of all frameworks share: a way to the analyses.

    Attributes:
        retain_iou: As in `Params`. Set it, on the class or on the object, before the evaluation starts.
        error_analysis: Likewise.
        class_names: {label: name}, or a list that labels index, in place of the framework's names.
        file_names: {image id: path}, or a list that ids index, for a framework whose batches name no files.
    """

    retain_iou = False
    error_analysis = False
    class_names: ClassNames | None = None
    file_names: FileNames | None = None
    _last_group: EvaluatorGroup | None = None  # with every rank's images
    _known: Mapping[str, Any] = {}  # what the framework knows of the arguments of `EvaluatorGroup.analyses`

    @cached_property
    def _warn_once(self) -> WarnOnce:
        """For the evaluators of every epoch and task, so that a training hears each warning once."""
        return WarnOnce()

    def _new_group(self, dataset: Dataset | None, params: Mapping[str, Params], **options: Any) -> EvaluatorGroup:
        self._warn_once.start_epoch()
        kept = {
            name: dataclasses.replace(
                p,
                retain_iou=p.retain_iou or self.retain_iou,
                error_analysis=p.error_analysis or (self.error_analysis and p.use_cats),
            )
            for name, p in params.items()
        }
        options = {"unknown_categories": "error", "checks": "deferred", **options}
        return EvaluatorGroup.start(dataset, kept, self._warn_once, **options)

    def analyses(self, iou_type: str | None = None) -> Cells:
        """The matches of the last evaluation on all ranks, as `Cells`. Any one rank may call it."""
        if self._last_group is None:
            raise InvalidConfig("analyses() needs an evaluation that has ended, and that had detections")
        iou_type = one_iou_type(iou_type, list(self._last_group.evaluators))
        given = {name: names for name in ("class_names", "file_names") if (names := getattr(self, name)) is not None}
        return self._last_group.analyses(iou_type, **{**self._known, **given})

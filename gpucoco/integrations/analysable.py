"""The way from each integration to the analyses."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gpucoco import Cells, Dataset, InvalidConfig, Params
from gpucoco.atomic import cached_property
from gpucoco.errors import WarnOnce
from gpucoco.group import EvaluatorGroup
from gpucoco.params import one_iou_type


class Analysable:
    """What the evaluators, metrics, validators and callbacks of all frameworks share: a way to the analyses.

    Attributes:
        retain_iou: As in `Params`. Set it, on the class or on the object, before the evaluation starts.
        error_analysis: Likewise.
    """

    retain_iou = False
    error_analysis = False
    _last_group: EvaluatorGroup | None = None  # with every rank's images
    _image_names: Sequence[str] = ()  # The analyses call its images by these, if they all differ.

    @cached_property
    def _warn_once(self) -> WarnOnce:
        """For the evaluators of every epoch and task, so that a training hears each warning once."""
        return WarnOnce()

    def _new_group(self, dataset: Dataset | None, params: Mapping[str, Params], **options: Any) -> EvaluatorGroup:
        self._warn_once.start_epoch()
        kept = {
            name: dataclasses.replace(p, retain_iou=self.retain_iou, error_analysis=self.error_analysis and p.use_cats)
            for name, p in params.items()
        }
        return EvaluatorGroup.start(dataset, kept, self._warn_once, unknown_categories="error", **options)

    def analyses(self, iou_type: str | None = None) -> Cells:
        """The matches of the last evaluation on all ranks, as `Cells`. Any one rank may call it."""
        if self._last_group is None:
            raise InvalidConfig("analyses() needs an evaluation that has ended, and that had detections")
        iou_type = one_iou_type(iou_type, list(self._last_group.evaluators))
        positions: dict[Any, int] = {name: position for position, name in enumerate(self._image_names)}
        return self._last_group.analyses(iou_type, positions if 0 < len(positions) == len(self._image_names) else None)

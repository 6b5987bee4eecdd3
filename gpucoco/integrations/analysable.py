"""The way from each integration to the analyses."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from gpucoco import Cells, InvalidConfig, Params, StreamingEvaluator
from gpucoco.analyses import cells_in_order
from gpucoco.atomic import cached_property
from gpucoco.errors import WarnOnce
from gpucoco.params import one_iou_type


class Analysable:
    """What the evaluators, metrics, validators and callbacks of all frameworks share: a way to the analyses.

    Attributes:
        retain_iou: As in `Params`. Set it, on the class or on the object, before the evaluation starts.
        error_analysis: Likewise.
    """

    retain_iou = False
    error_analysis = False
    _last_evaluators: Mapping[str, StreamingEvaluator] = {}  # These hold every rank's images.
    _image_names: Sequence[str] = ()  # These name the images of evaluators that have no dataset, if they all differ.

    @cached_property
    def _warn_once(self) -> WarnOnce:
        """For the evaluators of every epoch and task, so that a training hears each warning once."""
        return WarnOnce()

    def _for_analyses(self, params: Params) -> Params:
        return dataclasses.replace(
            params, retain_iou=self.retain_iou, error_analysis=self.error_analysis and params.use_cats
        )

    def analyses(self, iou_type: str | None = None) -> Cells:
        """The matches of the last evaluation on all ranks, as `Cells`. Any one rank may call it."""
        if not self._last_evaluators:
            raise InvalidConfig("analyses() needs an evaluation that has ended, and that had detections")
        evaluator = self._last_evaluators[one_iou_type(iou_type, list(self._last_evaluators))]
        positions = {name: position for position, name in enumerate(self._image_names)}
        if not 0 < len(positions) == len(self._image_names):
            return evaluator.snapshot_with_cells()[1]
        with evaluator._open_matches() as matches:
            return cells_in_order(matches, dict(positions.items()))

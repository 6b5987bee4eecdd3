"""An epoch's evaluators, for frameworks that score several tasks, such as boxes and masks, against one file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpucoco import Dataset, Detections, Params, StreamingEvaluator, distributed
from gpucoco.compat.inputs import new_evaluator
from gpucoco.data.ids import Id


class Tasks:
    """One evaluator for each task that has been given images. `params` has all the tasks that may occur."""

    def __init__(
        self, dataset: Dataset, params: Mapping[str, Params], label_map: Mapping[int, Id] | Sequence[Id] | None
    ) -> None:
        self._dataset = dataset
        self._params = params
        self._label_map = label_map
        self._evaluators: dict[str, StreamingEvaluator] = {}

    def _evaluator(self, task: str) -> StreamingEvaluator:
        if task not in self._evaluators:
            self._evaluators[task] = new_evaluator(
                self._dataset,
                self._params[task],
                label_map=self._label_map,
                unknown_categories="error",
                non_finite="false_positive",
            )
        return self._evaluators[task]

    def update(self, task: str, image_ids: Sequence[Id], dicts: Sequence[Mapping[str, Any]]) -> None:
        """Adds one dict per image, with torchvision's keys and xyxy boxes."""
        self._evaluator(task).update(Detections.from_dicts(dicts, image_ids, box_format="xyxy"))

    def with_detections(self, *, across_ranks: bool) -> dict[str, StreamingEvaluator]:
        """The evaluators that have any detection. With `across_ranks`, every rank must call it, and gets them all."""
        tasks = [task for task, evaluator in self._evaluators.items() if evaluator.detections_seen]
        if not across_ranks or len(sent := distributed.exchange(msgspec.json.encode(tasks))) == 1:
            return {task: self._evaluators[task] for task in tasks}
        on_any_rank = sorted({task for own in sent for task in msgspec.json.decode(own)})
        return {task: distributed.gather(self._evaluator(task)) for task in on_any_rank}

"""An epoch's evaluators, for frameworks that score several tasks, such as boxes and masks, against one file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpucoco import Dataset, Detections, Params, StreamingEvaluator, distributed
from gpucoco.compat.inputs import new_evaluator
from gpucoco.data.ids import Id
from gpucoco.data.reach import within_reach
from gpucoco.errors import WarnOnce


class Tasks:
    """One evaluator for each task that has been given images. `params` has all the tasks that may occur."""

    def __init__(
        self,
        dataset: Dataset,
        params: Mapping[str, Params],
        label_map: Mapping[int, Id] | Sequence[Id] | None,
        warn_once: WarnOnce,
    ) -> None:
        self._dataset = dataset
        self._params = params
        self._label_map = label_map
        self._evaluators: dict[str, StreamingEvaluator] = {}
        self._warn_once = warn_once
        warn_once.start_epoch()

    def _evaluator(self, task: str) -> StreamingEvaluator:
        if task not in self._evaluators:
            self._evaluators[task] = new_evaluator(
                self._dataset,
                self._params[task],
                label_map=self._label_map,
                unknown_categories="error",
                non_finite="false_positive",
            )
            self._evaluators[task]._warn_once = self._warn_once
        return self._evaluators[task]

    def read(self, image_ids: Sequence[Id], dicts: Sequence[Mapping[str, Any]]) -> Detections:
        """One batch for all tasks, within the kernels' reach. The dicts have torchvision's keys and xyxy boxes."""
        return within_reach(Detections.from_dicts(dicts, image_ids, box_format="xyxy"), "auto", self._warn_once)[0]

    def update(self, task: str, batch: Detections) -> None:
        """Adds a batch to one task."""
        self._evaluator(task).update(batch)

    def with_detections(self, *, across_ranks: bool) -> dict[str, StreamingEvaluator]:
        """The evaluators that have any detection. With `across_ranks`, every rank must call it, and gets them all."""
        tasks = [task for task, evaluator in self._evaluators.items() if evaluator.detections_seen]
        if not across_ranks or len(sent := distributed.exchange(msgspec.json.encode(tasks))) == 1:
            return {task: self._evaluators[task] for task in tasks}
        on_any_rank = sorted({task for own in sent for task in msgspec.json.decode(own)})
        return {task: distributed.gather(self._evaluator(task)) for task in on_any_rank}

"""How an evaluator gets from one state to the next: which device it is on, and when it matches, checks and warns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from gpucoco.analysis.retained import RetainedIous
from gpucoco.atomic import Lock
from gpucoco.backend import Backend, Device, backend_at, backend_for
from gpucoco.backend.arrays import copied_to_host, device_of, never_compiled
from gpucoco.backend.status import Note
from gpucoco.config import Config, read_label_map
from gpucoco.counters import Counters
from gpucoco.data.batches import ArrayLike, Detections, Targets
from gpucoco.data.dataset import Dataset, DatasetSource
from gpucoco.data.ids import LabelMap
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.io.results import ResultsSource, as_detections
from gpucoco.mistakes import (
    Findings,
    WarnOnce,
    estimated_areas,
    ground_truth_findings,
    warn_of_corrections,
)
from gpucoco.params import Params
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.deferred import checked
from gpucoco.state.manager import Manager, State
from gpucoco.state.partial.merge import Contents, plan_merge

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="Feeding")
_DEFAULT_PARAMS = Params()


def in_turn(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Threads that share an evaluator take turns at this method, and `torch.compile` leaves it alone."""

    @functools.wraps(method)
    def run(self: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            return method(self, *args, **kwargs)

    return never_compiled(run)


@dataclass(frozen=True)
class UpdateReport:
    """What one `StreamingEvaluator.update` added.

    A deferred update has not read its batch, so it reports the rows given, and the images of a padded or ragged batch.

    Attributes:
        n_detections_accepted: The detections that were not dropped, counted before `max_dets` applies.
        n_images_in_batch: The images that were added.
        soft_warn_triggered: Whether this update gave the warning that the `MemoryBudget` is nearly used up.
    """

    n_detections_accepted: int
    n_images_in_batch: int
    soft_warn_triggered: bool


def _report(before: State, after: State, near_budget: bool) -> UpdateReport:
    if after.unchecked is not None:
        reader = after.unchecked.readers[0]
        return UpdateReport(reader.rows, reader.slots if reader.per_image else 0, near_budget)
    return UpdateReport(
        after.totals.detections - before.totals.detections, after.totals.images - before.totals.images, near_budget
    )


class Feeding(Counters):
    """The inner steps of `StreamingEvaluator`, which has the public methods."""

    def _set_up(
        self,
        dataset: DatasetSource | None,
        params: Params | None,
        *,
        device: Device,
        budget: MemoryBudget | None,
        label_map: LabelMap | None,
        **choices: str,
    ) -> None:
        """All of the constructor that a merge or a pickle needs too. Those take whatever selection was once taken."""
        loaded = dataset if dataset is None or isinstance(dataset, Dataset) else Dataset.load(dataset)
        if not isinstance(params, Params | None) or not isinstance(budget, MemoryBudget | None):
            raise InvalidConfig("params must be a gpucoco.Params, and budget a gpucoco.MemoryBudget")
        params = (params or _DEFAULT_PARAMS).resolved(loaded.protocol if loaded else "coco")
        self._config = Config(loaded, params, label_map=read_label_map(label_map), **choices)
        self._device = str(device)
        self._given_budget = budget or MemoryBudget()
        self._rank_id = None
        self._retained: tuple[object, RetainedIous] | None = None
        self._lock = Lock()
        self.warn_once = WarnOnce()
        if self._device != "auto" or label_map is not None:  # Either may be refused, which should happen now.
            self._state = self._state_on(backend_for("cpu" if self._device == "auto" else self._device))
        warn_of_corrections(self._config)

    @functools.cached_property
    def _state(self) -> State:  # type: ignore[override]
        """Under `device="auto"` the first update makes the state where its batch lies, unless it is needed before."""
        return self._state_on(backend_for("cpu"))

    def _state_on(self, backend: Backend, parts: Sequence[Contents] = (), only_padding: bool = False) -> State:
        """A new state that holds the union of the parts."""
        with backend.active():
            manager = Manager(backend, self._config, self._given_budget)
            return manager.load(plan_merge(parts, self._config, only_padding)) if parts else manager.empty_state()

    def _live_state(self) -> State:
        if self._state.finalized:
            raise InvalidConfig("this evaluator was finalized; call reset() to use it again")
        return self._state

    def _after_update(
        self, detections: ResultsSource, targets: Targets | None, image_ids: ArrayLike | None
    ) -> tuple[UpdateReport, State]:
        before: State | None = vars(self).get("_state")
        is_plain = type(detections) is Detections and targets is None and image_ids is None
        is_plain = is_plain and before is not None and detections.device() in ("cpu", before.manager.backend.device)  # type: ignore[union-attr]
        if (
            before
            and before.replay
            and is_plain
            and (after := self._step(before.manager.add_again, before, detections))
        ):
            return _report(before, after, False), after
        return self._after_any_update(detections, targets, image_ids)

    def _step(self, add: Callable[..., T], state: State, *batches: object) -> T:
        backend = state.manager.backend
        try:
            with backend.active():
                return add(state, *batches)
        finally:
            backend.hand_back(self._config.checks == "deferred")

    def _after_any_update(
        self, detections: ResultsSource, targets: Targets | None, image_ids: Any
    ) -> tuple[UpdateReport, State]:
        config = self._config
        if not isinstance(targets, type(None) if config.dataset else Targets):
            raise InvalidConfig(
                "update takes gpucoco.Targets if, and only if, the evaluator was made without a dataset"
            )
        batch = (
            detections
            if isinstance(detections, Detections)
            else as_detections(detections, config.params, config.dataset)
        )
        batch, device = within_reach(batch, self._device, self.warn_once)
        named = None
        if image_ids is not None:
            if device_of(image_ids, "image_ids") not in ("cpu", device):
                image_ids = copied_to_host(image_ids, "image_ids")
            nothing = np.zeros(len(image_ids), np.int64)
            named = Targets(image_ids=image_ids, counts=nothing, category_ids=nothing[:0], source="image_ids")
        before = (
            self._following(self._live_state(), device)
            if "_state" in vars(self)
            else self._state_on(backend_at(device))
        )
        if targets is not None:
            targets, device = within_reach(targets, self._device, self.warn_once)
            before = self._following(before, device)
        while (after := self._step(before.manager.add, before, batch, targets, named)) is None:
            before = self._checked()
        if after.totals.notes & Note.MISSING_AREA and config.estimates_areas:
            self.warn_once([estimated_areas(config, "targets: some")])
        near_budget = self._warn_if_near_budget(after)
        return _report(before, after, near_budget), after

    def _following(self, state: State, device: str) -> State:
        """The state on a batch's device. Host arrays suit any device; those on a GPU must be on ours."""
        own = state.manager.backend.device
        if device in ("cpu", own):
            return state
        if self._device != "auto" or own != "cpu":
            raise InvalidAnnotation(f"the arrays are on {device}, but this evaluator runs on {own}; move either")
        return self._moved(backend_for(device))

    def _moved(self, backend: Backend) -> State:
        if backend is self._state.manager.backend:
            return self._state
        state = self._checked()
        moved = self._state_on(backend, [self._export()] if state.totals.images else [])
        return moved._replace(totals=state.totals, finalized=state.finalized)

    def _warn_if_near_budget(self, state: State) -> bool:
        used = state.manager.memory_used(state)
        limit = state.manager.budget_bytes
        if used < self._given_budget.soft_warn_fraction * limit or "budget" in self.warn_once.given:
            return False
        self.warn_once([("budget", f"the evaluator holds {used:,} bytes of its budget of {limit:,}")])
        return True

    def _clear(self, *, finalized: bool) -> None:
        manager = self._state.manager
        with manager.backend.active():
            self._state = manager.empty_state()._replace(finalized=finalized)
        self._retained = None
        self.warn_once.start_epoch()
        manager.backend.release_memory()

    @in_turn
    def _checked(self) -> State:
        if self._state.unchecked is not None:
            with self._state.manager.backend.active():
                self._state = checked(self._state)
        return self._state

    def _settled(self) -> State:
        """The state with nothing pending and its columns joined. Each step is published, which frees the last one's."""
        manager = self._live_state().manager
        self._checked()
        with manager.backend.active():
            self._state = manager.match_pending(self._state)
            for table, name in self._state.store.scattered_columns():
                self._state = self._state._replace(store=self._state.store.with_column_joined(table, name))
        return self._state

    def _export(self) -> Contents:
        state = self._settled()
        with state.manager.backend.active():
            return state.manager.export(state)

    def _warn_of_mistakes(self, state: State, evidence: Findings) -> None:
        totals = state.totals
        if totals.non_finite:
            message = f"{totals.non_finite:,} detection(s) were not finite, and count as false positives"
            self.warn_once([("non-finite", message)])
        self.warn_once(evidence)
        box_format = state.evidence.box_formats[1]
        self.warn_once(ground_truth_findings(self._config, totals.notes, totals.ground_truth, box_format))

    def __del__(self) -> None:
        """A model may need the memory. The state has to go first, since only blocks that are free can be released."""
        if "_state" in vars(self) and not sys.is_finalizing():
            backend = self._state.manager.backend
            vars(self).clear()
            backend.release_memory()

"""What every evaluator does with its state, whatever its task: publishing it, moving it and writing it out."""

from __future__ import annotations

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from gpucoco.atomic import Lock
from gpucoco.backend import Backend, Device, backend_at, backend_for
from gpucoco.backend.arrays import never_compiled
from gpucoco.data.batches import Batch
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidAnnotation, InvalidConfig, OutOfBudget, WarnOnce, worded
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.manager import State, StateManager
from gpucoco.state.queue import error_for
from gpucoco.state.task import Task

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="Evaluator")


def in_turn(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Threads that share an evaluator take turns at this method, and `torch.compile` leaves it alone."""

    @functools.wraps(method)
    def run(self: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            return method(self, *args, **kwargs)

    return never_compiled(run)


class Evaluator(ABC):
    """The methods that all evaluators share. Threads that share an evaluator take turns."""

    def _start(self, device: Device, budget: MemoryBudget | None, checks: str) -> None:
        """Under "auto" the first update makes the state, where its batch lies."""
        if not isinstance(budget, MemoryBudget | None):
            raise InvalidConfig("budget must be a gpucoco.MemoryBudget")
        self._given_device = str(device)
        self._given_budget = budget or MemoryBudget()
        self._checks = checks
        self._rank_id: int | None = None
        self._lock = Lock()
        self._warn_once = WarnOnce()
        self._published: State | None = None

    @abstractmethod
    def _task_on(self, backend: Backend) -> Task:
        """It is called with the backend active."""

    @abstractmethod
    def _merged(self, partials: Sequence[bytes | memoryview], options: dict[str, Any]) -> Self:
        """An evaluator like this one, but with these `options`, that holds the partials of a sampler's ranks."""

    @abstractmethod
    def __getstate__(self) -> dict[str, Any]: ...

    @abstractmethod
    def __setstate__(self, saved: dict[str, Any]) -> None: ...

    def _drop_caches(self) -> None:  # noqa: B027
        """Lets go of whatever was derived from a state that is gone."""

    def _before_partial(self, state: State) -> None:  # noqa: B027
        """The last chance to warn of what a partial does not carry."""

    # Updates

    def _within_reach(self, sides: Iterable[Batch], first_side: str) -> tuple[list[Batch], str]:
        """The sides of a batch where the kernels can reach them, and the GPU that any of them lies on."""
        batches: list[Batch] = []
        device = "cpu"
        for given in sides:
            batch, own = within_reach(given, self._given_device, self._warn_once)
            if "cpu" not in (own, device) and own != device:
                raise InvalidAnnotation(f"the targets are on {own}, but the {first_side} are on {device}; move either")
            batches.append(batch)
            device = device if own == "cpu" else own
        return batches, device

    def _state_on(self, device: str, task_on: Callable[[Backend], Task] | None = None) -> State:
        """The state for a batch on this device, perhaps with another task. Host arrays suit any device."""
        if self._published is None:
            return self._empty_state(backend_at(device), task_on)
        backend = self._live_state().manager.backend
        if device not in ("cpu", backend.device):
            if self._given_device != "auto" or backend.device != "cpu":
                raise InvalidAnnotation(
                    f"the arrays are on {device}, but this evaluator runs on {self.device}; move either"
                )
            backend = backend_at(device)
        return self._moved(backend, task_on)

    def _accept(self, state: State, batches: Sequence[Batch]) -> tuple[State, State]:
        """The states just before the batch and after it. Earlier batches may have had to be settled first."""
        manager = state.manager
        may_defer = self._checks == "deferred"
        try:
            with manager.backend.active():
                if may_defer and manager.can_defer(batches):
                    state = self._settled() if state.queue and not state.queue.is_pending else state
                    # An earlier batch that is to be left out may be the cause. If not, it is raised again below.
                    with suppress(InvalidAnnotation, OutOfBudget):
                        if queued := manager.enqueue(state, batches, defer=True):
                            return state, queued
                state = self._settled() if state.queue else state
                queued = manager.enqueue(state, batches)
                assert queued is not None
                return state, manager.settle(queued)
        finally:
            manager.backend.hand_back(is_unread=may_defer)

    def _warn_if_near_budget(self, state: State) -> bool:
        used = state.manager.memory_used(state)
        limit = state.manager.budget_bytes
        if used < self._given_budget.soft_warn_fraction * limit or "budget" in self._warn_once.given:
            return False
        self._warn_once([("budget", f"the evaluator holds {used:,} bytes of its budget of {limit:,}")])
        return True

    @in_turn
    def with_rank(self, rank_id: int) -> Self:
        """Label this evaluator's partials with `rank_id`, and return it. Call it before the first update."""
        if self._settled().totals.rows[0]:
            raise InvalidConfig("with_rank must be called before the first detection or image is given")
        self._rank_id = _checked_rank(rank_id)
        return self

    @in_turn
    def to(self, device: Device) -> Self:
        """Move to another `device`, with everything given so far, and return this evaluator."""
        previous = self._state.manager.backend
        self._published = self._moved(backend_to_start_on(device))
        self._given_device = str(device)
        if previous is not self._state.manager.backend:
            self._drop_caches()
            previous.release_memory()
        return self

    @in_turn
    def reset(self) -> None:
        """Empty the evaluator for the next epoch, also after `finalize`. Any prepared ground truth is kept."""
        self._clear(finalized=False)

    # The state

    @property
    def _state(self) -> State:
        if self._published is None:
            self._published = self._empty_state(backend_for("cpu"))
        return self._published

    def _empty_state(self, backend: Backend, task_on: Callable[[Backend], Task] | None = None) -> State:
        with backend.active():
            return StateManager((task_on or self._task_on)(backend), self._given_budget).empty_state()

    def _live_state(self) -> State:
        if self._state.finalized:
            raise InvalidConfig("this evaluator was finalized; call reset() to use it again")
        return self._state

    @in_turn
    def _settled(self) -> State:
        state = self._state
        if state.queue is not None:
            with state.manager.backend.active():
                self._published = state.manager.settle(state)
        return self._state

    def _stored(self) -> State:
        """The state with every row in the store, and its columns joined. Publishing each step frees the last one's."""
        manager = self._live_state().manager
        with manager.backend.active():
            self._published = manager.score_pending(self._settled())
            for table, name in self._state.store.scattered_columns():
                self._published = self._state._replace(store=self._state.store.with_column_joined(table, name))
        return self._state

    def _moved(self, backend: Backend, task_on: Callable[[Backend], Task] | None = None) -> State:
        """The state on another device. While it has no rows, it may take another task too."""
        state = self._state
        if backend is state.manager.backend and task_on is None:
            return state
        state = self._stored() if self._settled().totals.images else self._state
        with state.manager.backend.active():
            parts = [state.manager.export(state)] if state.totals.images else []
            progress = state.manager.task.save_progress(state.progress)
        with backend.active():
            moved = StateManager((task_on or self._task_on)(backend), self._given_budget).load(parts)
        moved.manager.task.restore_progress(moved.progress, progress)
        return moved._replace(totals=state.totals, finalized=state.finalized)

    def _clear(self, *, finalized: bool) -> None:
        manager = self._state.manager
        with manager.backend.active():
            self._published = manager.empty_state()._replace(finalized=finalized)
        self._drop_caches()
        self._warn_once.start_epoch()
        manager.backend.release_memory()

    def __del__(self) -> None:
        """A model may need the memory. The state has to go first, since only blocks that are free can be released."""
        if vars(self).get("_published") and sys and not sys.is_finalizing():  # At exit, a module's names become None.
            backend = self._state.manager.backend
            vars(self).clear()
            backend.release_memory()

    # Results

    @in_turn
    def check(self) -> None:
        """Wait for the deferred batches, and raise `InvalidAnnotation` for the bad ones. Each is raised once."""
        totals = self._settled().totals
        if totals.reported < len(totals.left_out):
            self._published = self._state._replace(totals=totals._replace(reported=len(totals.left_out)))
            raise error_for(totals.left_out[totals.reported :])

    @in_turn
    def snapshot_to_partial(self, rank_id: int | None = None) -> bytes:
        """A partial: the state as bytes, for `from_partials`. Its label is `rank_id`, or else the evaluator's own."""
        rank_id = self._rank_id if rank_id is None else _checked_rank(rank_id)
        self.check()
        state = self._stored()
        with state.manager.backend.active():
            self._before_partial(state)
            return state.manager.to_partial(state, rank_id)

    @in_turn
    def finalize_to_partial(self) -> bytes:
        """`snapshot_to_partial`, and then give the memory back."""
        partial = self.snapshot_to_partial()
        self._clear(finalized=True)
        return partial

    def __copy__(self) -> Self:
        """An independent evaluator on the same device, sharing any dataset."""
        twin = type(self).__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "options": {**self.options, "device": self.device}})
        twin._given_device = self._given_device
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    # What the evaluator tells of itself. With deferred checks the counts wait, but raise nothing.

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that this evaluator was made with."""
        return {"device": self._given_device, "budget": self._given_budget, "checks": self._checks}

    @property
    def batches_left_out(self) -> tuple[int, ...]:
        """The numbers of the deferred batches that were bad. Updates are numbered from 0, and anew after `reset`."""
        return tuple(number for number, _ in self._settled().totals.left_out)

    @property
    def device(self) -> str:
        """The device that holds the state now: "cpu" or "cuda:N"."""
        return self._state.manager.backend.device

    @property
    def rank_id(self) -> int | None:
        """The label of this evaluator's partials, from `with_rank`."""
        return self._rank_id

    @property
    def budget(self) -> MemoryBudget:
        """The budget, with the device's default filled in."""
        return MemoryBudget(self._state.manager.budget_bytes, self._given_budget.soft_warn_fraction)

    @property
    def duplicates_dropped(self) -> int:
        """How many repeated images `duplicates="first"` has left out."""
        return self._settled().totals.duplicates_dropped

    @property
    def memory_used_bytes(self) -> int:
        """The bytes held on the device between calls."""
        state = self._state
        with state.manager.backend.active():
            return state.manager.memory_used(state)


def backend_to_start_on(device: Device) -> Backend:
    return backend_for("cpu" if str(device) == "auto" else str(device))


def _checked_rank(rank_id: object) -> int:
    if not isinstance(rank_id, int | np.integer) or not 0 <= rank_id < 2**31:
        raise InvalidConfig(f"{worded('rank_id', '--rank')} is {rank_id!r}; it must be a non-negative integer")
    return operator.index(rank_id)

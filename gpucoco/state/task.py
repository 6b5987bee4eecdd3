"""What the state manager asks of a task: the part of an evaluation that knows what is scored, and how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpucoco.backend import Array, Backend, Table
from gpucoco.data.batches import Batch
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.state.images import ImageRules
from gpucoco.state.store import ColumnTypes, Schema

if TYPE_CHECKING:
    from gpucoco.state.partial.format import PartialRules
    from gpucoco.state.partial.merge import Contents


class Task(ABC):
    """Turns batches into rows for the store, on one device. It holds only constants.

    A batch has one or two *sides*: the predictions, and their ground truth if that comes with the batch. Whatever a
    task must remember between batches is its *progress*, which the state carries and never looks into.

    Attributes:
        schema: The tables of the store.
        side_tables: The table that gets a row for each row of each side.
        pending_columns: What `read` writes for each side, if that is all it writes and its rows may wait to be scored
            with those of later batches.
        headings: The heading in a memory breakdown of each column. That of None is for all the others.
        allows_non_finite: Whether predictions that are not finite are demoted, and not refused.
    """

    backend: Backend
    schema: Schema
    side_tables: tuple[str, ...]
    pending_columns: Sequence[ColumnTypes] = ()
    headings: Mapping[str | None, str]
    allows_non_finite: bool
    images: ImageRules

    @property
    @abstractmethod
    def partials(self) -> PartialRules:
        """What its partials hold, and when they may be merged."""

    @abstractmethod
    def constant_arrays(self) -> Iterable[tuple[str, Array]]:
        """What the task keeps on the device, by column name. It counts towards the budget."""

    @abstractmethod
    def start(self, contents: Contents | None) -> tuple[Any, int]:
        """The progress, and the bits of `Note`, of a state that is empty or holds these contents."""

    def save_progress(self, progress: Any) -> Any:  # noqa: B027
        """What of it should follow a state to another device, on the host."""

    def restore_progress(self, progress: Any, saved: Any) -> None:  # noqa: B027
        """Adds what `save_progress` gave to the progress of a state that has just been loaded."""

    @abstractmethod
    def read(
        self,
        progress: Any,
        sides: Sequence[BatchReader],
        slot_images: Sequence[Array],
        destinations: Sequence[DeviceBatch] | None,
        never_wait: bool,
    ) -> tuple[list[DeviceBatch], Later | None]:
        """Copies each side out of the caller's arrays, to its destination if it has one. Faults go to its status.

        With `never_wait`, what would take a wait for the device is left for later. So may any checks on the host be.
        """

    @abstractmethod
    def can_defer(self, batch: Batch) -> bool:
        """Whether `read` can take this side with `never_wait`."""

    @abstractmethod
    def scores_without_waiting(self, sides: Sequence[DeviceBatch]) -> bool: ...

    @abstractmethod
    def demote_non_finite(self, predictions: DeviceBatch, rows: int) -> int:
        """Makes a wrong prediction of each row that is not finite, and says how many there are."""

    @abstractmethod
    def score(
        self,
        progress: Any,
        sides: Sequence[DeviceBatch],
        *,
        image_count: int,
        notes: int,
        reserve: Callable[[Mapping[str, int]], None],
    ) -> tuple[Mapping[str, Table], Any]:
        """The store's new rows for sides that have been checked, and the new progress.

        `reserve` must be told the rows of any table beyond `side_tables` before they are allocated, and may raise.
        """

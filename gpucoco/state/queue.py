"""Batches that have been read into the device, and whose statuses the host has not yet seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.errors import InvalidAnnotation

_MOST_NAMED = 5  # bad batches in one error


class Statuses:
    """Zeroed statuses in one array, so that one download serves many batches.

    None is handed out twice, since a failed update may have written to it.
    """

    def __init__(self, backend: Backend, count: int) -> None:
        self.array = backend.new_statuses(count)
        self.used = 0

    def take(self, count: int) -> range:
        self.used += count
        return range(self.used - count, self.used)

    def arrays(self, rows: range) -> list[Array]:
        return [self.array] if len(self.array) == 1 else [self.array[row : row + 1] for row in rows]


class Queued(NamedTuple):
    """One batch. They form a linked list, so that each state shares the earlier ones with the last."""

    earlier: Queued | None
    number: int  # Updates are numbered from 0.
    statuses: Statuses
    status_rows: range
    readers: Sequence[BatchReader]  # Those of a deferred batch are detached from the caller's arrays.
    sides: Sequence[DeviceBatch]
    is_pending: bool  # The sides lie in the pending buffers. Any other batch is alone in the queue.
    marks: tuple[int, int]  # The image marks before the batch and after it.
    new_images: int  # As far as the host has counted them. The device's counts are in the statuses.
    repeated_images: int
    later: Later | None
    # For a batch that is alone, and deferred or with a `later`: its statuses, and then what that awaits.
    # It waits for no newer work.
    arrival: Callable[[], list[NDArray[Any]]] | None
    nbytes: int  # What it holds outside the pending buffers.


def with_statuses(backend: Backend, last: Queued | None) -> list[tuple[Queued, list[list[int]]]]:
    """Each batch, oldest first, and the words of its readers' statuses. It waits once."""
    if last is not None and last.earlier is None:
        words = last.arrival()[0] if last.arrival else backend.download(last.statuses.array)
        return [(last, words[last.status_rows.start : last.status_rows.stop].tolist())]
    batches = []
    while last is not None:
        batches.append(last)
        last = last.earlier
    arrays: list[Array] = list({batch.statuses.array: None for batch in batches})
    lists = {array: values.tolist() for array, values in zip(arrays, backend.download_all(arrays), strict=True)}
    return [(batch, [lists[batch.statuses.array][row] for row in batch.status_rows]) for batch in reversed(batches)]


def error_for(faults: Sequence[tuple[int, str]]) -> InvalidAnnotation:
    """`faults` has each bad batch's number and what is wrong with it."""
    lines = [f"batch {number} was left out: {problem}" for number, problem in faults[:_MOST_NAMED]]
    if len(faults) > _MOST_NAMED:
        lines.append(f"{len(faults) - _MOST_NAMED:,} more were left out too")
    return InvalidAnnotation("\n".join(lines))

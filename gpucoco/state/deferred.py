"""Batches that were queued under `checks="deferred"`, and whose statuses the host has not read yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpucoco.backend import Array, Backend, Table
from gpucoco.errors import InvalidAnnotation
from gpucoco.stages.intake import BatchReader

_STATUSES_AT_ONCE = 128
_MOST_NAMED = 5  # An error describes so many bad batches.


class Statuses:
    """Zeroed statuses for many updates. None is handed out twice, since a failed update may have written to it."""

    def __init__(self, backend: Backend) -> None:
        self.array = backend.new_statuses(_STATUSES_AT_ONCE)
        self._used = 0

    def take(self, count: int) -> int | None:
        """The first of so many rows, or None if there are not that many left."""
        first = self._used
        self._used = first + count
        return first if self._used <= _STATUSES_AT_ONCE else None


class Unchecked(NamedTuple):
    """One such batch. They form a linked list, so that each state shares the earlier ones with the last."""

    earlier: Unchecked | None
    number: int
    statuses: Statuses
    first_status: int
    readers: Sequence[BatchReader]  # These hold no arrays.
    places: Sequence[tuple[Table, int]]  # Each side's rows are in this pending buffer, from this row on.
    marks: tuple[int, int]  # These are the image marks before the batch and after it.
    new_images: int  # The host has counted these.


def with_statuses(backend: Backend, last: Unchecked | None) -> list[tuple[Unchecked, list[list[int]]]]:
    """Each batch, oldest first, and the words of its readers' statuses. It waits once."""
    batches = []
    while last is not None:
        batches.append(last)
        last = last.earlier
    arrays: list[Array] = list({batch.statuses.array: None for batch in batches})
    words = dict(zip(arrays, (values.tolist() for values in backend.download_all(arrays)), strict=True))
    return [
        (batch, words[batch.statuses.array][batch.first_status : batch.first_status + len(batch.readers)])
        for batch in reversed(batches)
    ]


def error_for(faults: Sequence[tuple[int, str]]) -> InvalidAnnotation:
    """`faults` has each bad batch's number and what is wrong with it."""
    lines = [f"batch {number} was left out: {problem}" for number, problem in faults[:_MOST_NAMED]]
    if len(faults) > _MOST_NAMED:
        lines.append(f"{len(faults) - _MOST_NAMED:,} more were left out too")
    return InvalidAnnotation("\n".join(lines))

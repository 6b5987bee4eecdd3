"""Batches that were queued under `checks="deferred"`, and whose statuses the host has not read yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend, Table
from gpucoco.data.batches import Batch
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.base import DeviceBatch
from gpucoco.stages.intake import BatchReader
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.labels import relabel
from gpucoco.state.store import PENDING_ROW_BYTES, Pending

if TYPE_CHECKING:
    from gpucoco.state.manager import Manager, State

DEFERRED_ROWS = 1 << 24  # Rows wait until there are this many, or until they take half of the budget.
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


def can_defer(manager: Manager, batches: Sequence[Batch]) -> bool:
    """Without a dataset, telling a repeat from another image takes its labels, and so a wait."""
    config = manager.config
    if not manager.can_wait or (
        config.dataset is None
        and config.duplicates == "first"
        and any(batch.image_ids is not None for batch in batches)
    ):
        return False
    columns = (getattr(batch, name) for batch in batches for name in ("image_ids", "counts", *batch.COLUMNS))
    return all(manager.backend.can_hand_back(column) for column in columns if column is not None)


def next_statuses(backend: Backend, last: Unchecked | None, count: int) -> tuple[Statuses, int]:
    if last is not None and (row := last.statuses.take(count)) is not None:
        return last.statuses, row
    statuses = Statuses(backend)
    return statuses, statuses.take(count) or 0


def add_unchecked(manager: Manager, state: State, batches: Sequence[Batch], sides: int) -> State | None:
    """Queues the batch's intake. It gives None if there is no room for its rows to wait."""
    statuses, row = next_statuses(manager.backend, state.unchecked, len(batches))
    readers = manager.readers(batches, statuses.array, row)
    counts = [reader.rows for reader in readers[:sides]]
    spare_bytes = manager.reserve(state, *counts)
    waiting = sum(counts) + state.pending[0].rows + state.pending[1].rows
    if waiting > min(DEFERRED_ROWS, manager.budget_bytes // (2 * PENDING_ROW_BYTES)):
        return None
    places = manager.places_to_wait(state, counts, DEFERRED_ROWS, None) if any(counts) else []
    if places is None:
        return None
    claim = state.images.claim(readers, state.image_mark)
    read = manager.intake.read(readers[:sides], claim.slot_images, places, manager.dataset_truth) if places else []
    if isinstance(state.images, ListedImages):
        state.images.release_if_faulty(readers, claim, manager.lenient)
    totals = state.totals
    unchecked = Unchecked(
        earlier=state.unchecked,
        number=totals.batches,
        statuses=statuses,
        first_status=row,
        readers=[reader.detached() for reader in readers],
        places=[(rows.columns, rows.first) for rows in read],
        marks=(state.image_mark, claim.mark),
        new_images=claim.new,
    )
    state = state._replace(
        image_mark=claim.mark, totals=totals._replace(batches=totals.batches + 1), unchecked=unchecked
    )
    return manager.with_pending(state, readers, read, spare_bytes) if read else state


def checked(state: State) -> State:
    """The state once the deferred batches have been checked, with the bad ones noted and left out. It waits."""
    if state.unchecked is None:
        return state
    manager = state.manager
    totals = state.totals
    faults = []
    bad_marks = []
    for batch, words in _with_statuses(manager.backend, state.unchecked):
        counts = [reader.rows for reader in batch.readers]
        try:
            statuses = manager.check(batch.readers, words)
        except InvalidAnnotation as error:
            faults.append((batch.number, str(error)))
            bad_marks.append(batch.marks)
            for (columns, first), count in zip(batch.places, counts, strict=False):
                manager.backend.launch("leave_rows_out", count, image=columns["image"][first : first + count])
            continue
        non_finite = 0
        if statuses[0].first_non_finite:
            non_finite = manager.intake.demote_non_finite(DeviceBatch(*batch.places[0]), counts[0])
        totals = totals.plus(counts, statuses, batch.new_images, 0, non_finite, batches=0)
    kept = totals.detections - state.totals.detections, totals.ground_truth - state.totals.ground_truth
    detections, targets = map(Pending.longer, state.pending, (0, 0), kept)
    state = state._replace(
        pending=(detections, targets), totals=totals._replace(left_out=(*totals.left_out, *faults)), unchecked=None
    )
    return _without_images(state, bad_marks) if bad_marks and manager.config.dataset is None else state


def _without_images(state: State, bad_marks: list[tuple[int, int]]) -> State:
    """Closes the gaps among images that are numbered as they arrive. Only pending rows come after a gap."""
    assert isinstance(state.images, ArrivingImages)
    is_kept = np.ones(state.image_mark, np.bool_)
    for first, end in bad_marks:
        is_kept[first:end] = False
    old = np.flatnonzero(is_kept)
    sides = []
    for pending in state.pending:
        if pending.buffer is not None:
            rows = pending.joined(state.manager.backend)
            relabel(state.manager.backend, [(rows.columns, "image")], np.append(-1, old), np.arange(-1, len(old)))
            pending = Pending().plus(state.manager.backend, rows, pending.rows)
        sides.append(pending)
    return state._replace(images=state.images.keeping(is_kept), image_mark=len(old), pending=(sides[0], sides[1]))


def _with_statuses(backend: Backend, last: Unchecked | None) -> list[tuple[Unchecked, list[list[int]]]]:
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

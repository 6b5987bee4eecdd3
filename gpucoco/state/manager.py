"""An evaluator's state, and the steps from one state to the next.

There is one way in. `enqueue` reserves memory, claims a batch's images and launches the reading of its rows. `settle`
waits for the device, and commits or drops each queued batch. An immediate update is the two in a row.

Each step returns a new state, which the evaluator publishes in one assignment, so whatever interrupts a step, the
evaluator has the old state or the new one. Two members are shared and do change: the register of images, of which a
state counts only the part before its mark; and the task's progress, which decides no figure.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpucoco.backend import MOST_ROWS, Backend
from gpucoco.data.batches import PER_SLOT, Batch
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.profiling import stage
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.labels import relabel
from gpucoco.state.queue import Queued, Statuses, with_statuses
from gpucoco.state.store import Pending, Store, bytes_of, new_table, row_bytes
from gpucoco.state.task import Task

if TYPE_CHECKING:
    from gpucoco.state.partial.merge import Contents


PENDING_ROWS = 1 << 17  # Rows that have been checked wait until there are this many.
DEFERRED_ROWS = 1 << 24  # Deferred rows wait until there are this many, or until they take half of the budget.
_DEFERRED_STATUSES = 128  # are allocated at once
_NOTHING_PENDING = Pending(), Pending()


@functools.cache
def _default_budget_bytes(backend: Backend) -> int:
    return min(8 << 30, backend.total_memory() // 2)


class Totals(NamedTuple):
    """What the settled batches have come to."""

    rows: tuple[int, int] = (0, 0)  # Kept of each side: the predictions, and ground truth that came with them.
    unscored: tuple[int, int] = (0, 0)  # How many of those are not yet in the store.
    images: int = 0
    duplicates_dropped: int = 0
    non_finite: int = 0
    notes: int = 0  # The bits of `Note` that any batch has set.
    batches: int = 0
    left_out: tuple[tuple[int, str], ...] = ()  # The number and the fault of each deferred batch that was bad.
    reported: int = 0  # How many of those have been raised.


class Held(NamedTuple):
    """A linked list of settled batches that are not yet scored, because that would take a wait."""

    earlier: Held | None
    sides: Sequence[DeviceBatch]
    nbytes: int  # of the whole list

    def batches(self) -> list[Sequence[DeviceBatch]]:
        """Oldest first."""
        link: Held | None = self
        batches = []
        while link:
            batches.append(link.sides)
            link = link.earlier
        return batches[::-1]


class State(NamedTuple):
    manager: StateManager
    images: ListedImages | ArrivingImages
    image_mark: int
    progress: Any  # the task's
    store: Store
    totals: Totals
    pending: tuple[Pending, ...] = _NOTHING_PENDING  # by side
    held: Held | None = None
    queue: Queued | None = None  # The newest batch that is not settled.
    finalized: bool = False

    @property
    def pending_rows(self) -> int:
        return self.pending[0].rows + self.pending[1].rows

    @property
    def has_rows(self) -> bool:
        """Whether any row is kept, or may turn out to be."""
        return any(self.totals.rows) or self.pending_rows > 0 or bool(self.queue and self.queue.nbytes)

    def held_sides(self) -> list[Sequence[DeviceBatch]]:
        return self.held.batches() if self.held else []


class StateManager:
    """Owns the images, the queue, the store, the budget and the partials of one task. Call it in `backend.active()`."""

    def __init__(self, task: Task, budget: MemoryBudget) -> None:
        self.task = task
        self.backend = backend = task.backend
        self.budget_bytes = int(budget.bytes or _default_budget_bytes(backend))
        self._row_bytes = {table: row_bytes(columns) for table, columns in task.schema.items()}
        self._side_bytes = [self._row_bytes.get(table, 0) for table in task.side_tables]
        self._rounding = sum(map(len, task.schema.values())) * (backend.allocation_unit - 1)
        self._pending_row_bytes = max(map(row_bytes, task.pending_columns), default=1)
        self._constant_bytes: int | None = None

    def empty_state(self, contents: Contents | None = None) -> State:
        """A state with no rows, which allocates nothing. It has been given the images of `contents`, if any."""
        rules = self.task.images
        images: ListedImages | ArrivingImages
        if rules.listed is not None:
            images = ListedImages(self.backend, rules, contents.images if contents else None)
        elif contents is None:
            images = ArrivingImages(self.backend, rules)
        else:
            images = ArrivingImages(self.backend, rules, len(contents.images), contents.image_ids)
        progress, notes = self.task.start(contents)
        store = Store(self.backend, self.task.schema, {})
        return State(self, images, images.first_mark, progress, store, Totals(notes=notes))

    # Taking a batch

    def can_defer(self, batches: Sequence[Batch]) -> bool:
        """Whether these could be read without a wait, and their arrays be left to the caller's streams."""
        rules = self.task.images
        # Without a list of images, telling a repeat from another image takes its labels, and so a wait.
        compares_repeats = rules.listed is None and rules.keep_first and any(b.image_ids is not None for b in batches)
        if compares_repeats or not all(map(self.task.can_defer, batches)):
            return False
        columns = (getattr(batch, name) for batch in batches for name in (*PER_SLOT, *batch.COLUMNS))
        return all(self.backend.can_hand_back(column) for column in columns if column is not None)

    @stage("update")
    def enqueue(self, state: State, batches: Sequence[Batch], *, defer: bool = False) -> State | None:
        """The state with one more batch in its queue. `batches` has its sides, and perhaps one that only names images.

        Unless the batch is deferred, the caller must keep its arrays until `settle`. The queue must be empty, unless
        the batch is deferred and the task has pending columns. One that is to be deferred gives None if it has no room
        to wait.
        """
        is_alone = not self.task.pending_columns
        statuses = state.queue.statuses if state.queue else None
        if statuses is None or statuses.used + len(batches) > len(statuses.array):
            statuses = Statuses(self.backend, _DEFERRED_STATUSES if defer and not is_alone else len(batches))
        status_rows = statuses.take(len(batches))
        readers = [BatchReader(self.backend, *each) for each in zip(batches, statuses.arrays(status_rows), strict=True)]
        sides = readers[: 1 + (self.task.images.listed is None)]
        counts = [reader.rows for reader in sides]
        if state.held and not defer:  # Held batches take more of the budget than their rows will in the store.
            state = self.score_pending(state)
        self._reserve(state, dict(zip(self.task.side_tables, counts, strict=False)))

        most_rows = min(DEFERRED_ROWS, self.budget_bytes // (2 * self._pending_row_bytes)) if defer else PENDING_ROWS
        destinations = self._pending_destinations(state, counts, most_rows)
        if defer and (state.held and 2 * state.held.nbytes > self.budget_bytes):
            return None
        if destinations is None and any(counts) and not (defer and is_alone):
            if defer:
                return None
            state = self.score_pending(state)
            destinations = self._pending_destinations(state, counts, most_rows)

        claim = state.images.claim(readers, state.image_mark)
        never_wait = defer and self.backend.is_asynchronous
        read, later = self.task.read(state.progress, sides, claim.slot_images, destinations, never_wait)
        arrival = None
        nbytes = 0
        if later or (defer and is_alone):
            arrival = self.backend.download_unhurried([statuses.array, *(later.awaited if later else ())])
        if defer and is_alone:
            nbytes = self._bytes_of(read) + (later.nbytes if later else 0)
            if self.memory_used(state) + nbytes > self.budget_bytes:
                return None
        elif defer:
            state.images.release_if_faulty(readers, claim, self.task.allows_non_finite)
        if defer:
            readers = [reader.detached() for reader in readers]

        pending = state.pending
        if destinations is not None:
            grown = map(Pending.plus, pending, itertools.repeat(self.backend), read, counts)
            pending = (*grown, *pending[len(read) :])
        queued = Queued(
            earlier=state.queue,
            number=state.queue.number + 1 if state.queue else state.totals.batches,
            statuses=statuses,
            status_rows=status_rows,
            readers=readers,
            sides=read,
            is_pending=destinations is not None or not (is_alone or any(counts)),
            marks=(state.image_mark, claim.mark),
            new_images=claim.new,
            repeated_images=claim.repeated,
            later=later,
            arrival=arrival,
            nbytes=nbytes,
        )
        return state._replace(image_mark=claim.mark, pending=pending, queue=queued)

    def _pending_destinations(self, state: State, counts: list[int], most_rows: int) -> list[DeviceBatch] | None:
        """Where in the pending buffers each side's rows go, or None if they cannot wait beside those already there.

        A new buffer has room to spare for as many rows as have been seen, within a small part of the budget.
        """
        rows = sum(counts)
        rows_left = most_rows - state.pending_rows - rows
        if not self.task.pending_columns or not rows or rows_left < 0:
            return None
        found = [pending.room_for(count) for pending, count in zip(state.pending, counts, strict=False)]
        if all(found):
            return found  # type: ignore[return-value]
        spare = min(max(state.totals.rows[0], state.pending[0].rows), rows_left, self.budget_bytes >> 10)
        rounding = sum(map(len, self.task.pending_columns)) * self.backend.allocation_unit
        if self.memory_used(state) + (rows + spare) * self._pending_row_bytes + rounding > self.budget_bytes:
            return None
        return [
            destination or DeviceBatch(new_table(self.backend, columns, count + spare * count // rows))
            for destination, columns, count in zip(found, self.task.pending_columns, counts, strict=False)
        ]

    @stage("update")
    def settle(self, state: State) -> State:
        """The state with an empty queue, after one wait. A bad batch raises, or if deferred is noted and left out."""
        totals = state.totals
        bad_marks = []
        for batch, words in with_statuses(self.backend, state.queue):
            try:
                statuses = [
                    reader.check(own, self.task.allows_non_finite and not reader.is_ground_truth)
                    for reader, own in zip(batch.readers, words, strict=True)
                ]
                if batch.later and batch.arrival:
                    batch = batch._replace(sides=batch.later.finish(batch.arrival()[1:]))
            except InvalidAnnotation as error:
                if not batch.readers[0].is_detached:
                    raise
                totals = totals._replace(
                    batches=batch.number + 1, left_out=(*totals.left_out, (batch.number, str(error)))
                )
                if not batch.is_pending:  # No later batch has claimed anything, so the mark can simply go back.
                    return state._replace(totals=totals, queue=None, image_mark=batch.marks[0])
                self._leave_rows_out(batch)
                bad_marks.append(batch.marks)
            else:
                totals = self._commit(totals, batch, statuses)
                if not batch.is_pending:
                    return self._score_or_hold(state._replace(totals=totals, queue=None), batch)
        state = state._replace(totals=totals, queue=None)
        return self._without_images(state, bad_marks) if bad_marks else state

    def _score_or_hold(self, state: State, batch: Queued) -> State:
        """A deferred batch is settled by the next update, which a wait would hold up until the device is idle."""
        if not any(reader.rows for reader in batch.readers):
            return state
        sides = batch.sides
        state = self._hand_over_counts(state, sides)
        if batch.arrival is None or not self.backend.is_asynchronous or self.task.scores_without_waiting(sides):
            return self._score(state, sides)
        nbytes = self._bytes_of(sides) + (state.held.nbytes if state.held else 0)
        if self.memory_used(state) + self._bytes_of(sides) > self.budget_bytes:
            return self._score(self.score_pending(state), sides)
        return state._replace(held=Held(state.held, sides, nbytes))

    @staticmethod
    def _hand_over_counts(state: State, sides: Sequence[DeviceBatch]) -> State:
        """Tells the sides how many of their rows are kept, and stops counting those as unscored."""
        for side, kept in zip(sides, state.totals.unscored, strict=False):
            side.kept = kept
        return state._replace(totals=state.totals._replace(unscored=(0, 0)))

    def _commit(self, totals: Totals, batch: Queued, statuses: Sequence[Any]) -> Totals:
        readers = batch.readers
        non_finite = self.task.demote_non_finite(batch.sides[0], readers[0].rows) if statuses[0].first_non_finite else 0
        predictions = readers[0].rows - statuses[0].dropped_rows
        targets = readers[1].rows - statuses[1].dropped_rows if len(batch.sides) > 1 else 0
        images, repeated, notes = batch.new_images, batch.repeated_images, totals.notes
        for status in statuses:
            images += status.new_images
            repeated += status.repeated_images
            notes |= status.notes
        return Totals(
            rows=(totals.rows[0] + predictions, totals.rows[1] + targets),
            unscored=(totals.unscored[0] + predictions, totals.unscored[1] + targets),
            images=totals.images + images,
            duplicates_dropped=totals.duplicates_dropped + repeated,
            non_finite=totals.non_finite + non_finite,
            notes=notes,
            batches=batch.number + 1,
            left_out=totals.left_out,
            reported=totals.reported,
        )

    def _leave_rows_out(self, batch: Queued) -> None:
        for side, reader in zip(batch.sides, batch.readers, strict=False):
            image = side.columns["image"][side.first : side.first + reader.rows]
            self.backend.launch("leave_rows_out", reader.rows, image=image)

    def _without_images(self, state: State, bad_marks: list[tuple[int, int]]) -> State:
        """Closes the gaps among images that are numbered as they arrive. Only pending rows come after a gap."""
        if isinstance(state.images, ListedImages):  # The device has given up those claims by itself.
            return state
        is_kept = np.ones(state.image_mark, np.bool_)
        for first, end in bad_marks:
            is_kept[first:end] = False
        old = np.flatnonzero(is_kept)
        sides = []
        for pending in state.pending:
            if pending.buffer is not None:
                rows = DeviceBatch(pending.joined(self.backend))
                relabel(self.backend, [(rows.columns, "image")], np.append(-1, old), np.arange(-1, len(old)))
                pending = Pending().plus(self.backend, rows, pending.rows)
            sides.append(pending)
        return state._replace(images=state.images.keeping(is_kept), image_mark=len(old), pending=tuple(sides))

    def score_pending(self, state: State) -> State:
        """The state with its pending and its held rows in the store. It must be settled."""
        if sides := [DeviceBatch(each.joined(self.backend)) for each in state.pending if each.buffer is not None]:
            return self._score(self._hand_over_counts(state._replace(pending=_NOTHING_PENDING), sides), sides)
        return functools.reduce(self._score, state.held_sides(), state._replace(held=None)) if state.held else state

    def _score(self, state: State, sides: Sequence[DeviceBatch]) -> State:
        own = {table: len(side.columns["image"]) for table, side in zip(self.task.side_tables, sides, strict=False)}
        tables, progress = self.task.score(
            state.progress,
            sides,
            image_count=state.images.count(state.image_mark),
            notes=state.totals.notes,
            reserve=lambda further: self._reserve_bytes(state, own | dict(further)),
        )
        return state._replace(store=state.store.plus(tables), progress=progress)

    # The budget

    def _constants(self, state: State) -> Iterable[tuple[str, Any]]:
        return itertools.chain(self.task.constant_arrays(), state.images.arrays())

    def memory_used(self, state: State) -> int:
        if self._constant_bytes is None:
            self._constant_bytes = bytes_of(self.backend, (array for _, array in self._constants(state)))
        waiting = (state.held.nbytes if state.held else 0) + (state.queue.nbytes if state.queue else 0)
        return self._constant_bytes + state.store.nbytes + state.pending[0].nbytes + state.pending[1].nbytes + waiting

    def _bytes_of(self, sides: Sequence[DeviceBatch]) -> int:
        return bytes_of(self.backend, (array for side in sides for _, array in side.arrays()))

    def memory_breakdown(self, state: State) -> dict[str, int]:
        headings = self.task.headings
        breakdown = dict.fromkeys(headings.values(), 0)
        for arrays in (self._constants(state), state.store.arrays(), *(side.arrays() for side in state.pending)):
            for name, array in arrays:
                breakdown[headings.get(name, headings[None])] += self.backend.footprint(array.nbytes)
        breakdown[headings[None]] += self.memory_used(state) - sum(breakdown.values())  # held and queued batches
        return breakdown

    def _reserve_bytes(self, state: State, rows: Mapping[str, int]) -> None:
        """Raises unless the store has room for the pending rows and these, each as a chunk of its own."""
        first, second = state.pending
        pending = first.rows * self._side_bytes[0] + second.rows * self._side_bytes[1]
        given = 0
        for table, count in rows.items():
            given += count and count * self._row_bytes[table]
        needed = self.memory_used(state) - first.nbytes - second.nbytes
        needed += (pending and pending + self._rounding) + (given and given + self._rounding)
        if needed > self.budget_bytes:
            raise OutOfBudget(self.memory_used(state), needed, self.budget_bytes, self.memory_breakdown(state))

    def _reserve(self, state: State, rows: Mapping[str, int]) -> None:
        self._reserve_bytes(state, rows)
        table = self.task.side_tables[0]
        if state.totals.rows[0] + state.pending[0].rows + rows[table] > MOST_ROWS:
            raise InvalidAnnotation(f"an evaluator holds at most {MOST_ROWS:,} {table}")

    # Reading a state

    def images_seen(self, state: State) -> int:
        """How many images have a prediction. It is counted when asked for, which keeps it out of the updates."""
        marked = self.backend.zeros(state.images.count(state.image_mark), np.uint32)
        waiting = [part["image"] for part in state.pending[0].parts()]
        waiting += [sides[0].columns["image"] for sides in state.held_sides()]
        for image in state.store.chunks(self.task.side_tables[0], "image") + waiting:
            self.backend.launch("mark_images", len(image), image=image, marked=marked)
        return int(np.count_nonzero(self.backend.download(marked)))

    @stage("export")
    def export(self, state: State) -> Contents:
        """The state on the host, where it may share the store's memory. It must be all in the store, and joined."""
        from gpucoco.state.partial.merge import Contents, group_by_image

        tables = {
            table: {name: self.backend.download(column) for name, column in columns.items()}
            for table, columns in state.store.tables().items()
        }
        images = state.images.given(state.image_mark)
        counts, grouped = group_by_image(tables, images, self.task.partials.owned_rows)
        return Contents(images, state.images.ids(state.image_mark), counts, grouped, state.totals.duplicates_dropped)

    # Partials

    def to_partial(self, state: State, rank_id: int | None) -> bytes:
        """The state must be as `export` needs it."""
        from gpucoco.state.partial.format import write_partial

        return write_partial(self.export(state), self.task.partials, rank_id)

    def from_partials(
        self, partials: Iterable[bytes | memoryview], *, check_ranks: bool = True, only_padding: bool = False
    ) -> State:
        from gpucoco.state.partial.format import read_partials

        return self.load(read_partials(partials, self.task.partials, self.task.images, check_ranks), only_padding)

    @stage("merge")
    def load(self, parts: Sequence[Contents], only_padding: bool = False) -> State:
        """The state that holds the union of the parts. `plan_merge` says what becomes of repeated images."""
        from gpucoco.state.partial.merge import plan_merge

        if not parts:
            return self.empty_state()
        merge = plan_merge(parts, self.task.images, self.task.partials.identifying_columns, only_padding)
        rows = {table: int(counts.sum()) for table, counts in merge.counts().items()}
        self._reserve(self.empty_state(), rows)
        contents = merge.contents()
        tables = {}
        for table, columns in contents.tables.items():
            if "image" in self.task.schema[table]:
                columns = {"image": np.repeat(contents.images, contents.counts[table]), **columns}
            tables[table] = {name: self.backend.upload(column) for name, column in columns.items()}
        state = self.empty_state(contents)
        totals = state.totals._replace(
            rows=(rows[self.task.side_tables[0]], 0),
            images=len(contents.images),
            duplicates_dropped=contents.duplicates_dropped,
        )
        return state._replace(store=state.store.plus(tables), totals=totals)

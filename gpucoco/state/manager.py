"""An evaluator's state, and the steps from one state to the next.

A state never changes. Each step reserves memory, reads, checks, and returns a new state, which the evaluator publishes
in one assignment. So whatever interrupts a step, the evaluator has either the old state or the new one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpucoco.backend import MOST_ROWS, Array, Backend
from gpucoco.backend.status import STATUS_BYTES, Note, Status
from gpucoco.config import Config, make_grid
from gpucoco.data.batches import Batch, Detections, Targets
from gpucoco.data.ids import Ids, id_array
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.geometry.base import DeviceBatch, GroundTruth
from gpucoco.mistakes import Evidence
from gpucoco.profiling import stage
from gpucoco.stages.error_types import ErrorTyper
from gpucoco.stages.ground_truth import GroundTruthSorter
from gpucoco.stages.intake import BatchReader, Intake
from gpucoco.stages.match import Matches, match
from gpucoco.state import deferred
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.deferred import Unchecked
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.labels import distinct_labels, relabel
from gpucoco.state.partial.merge import Contents, Merge, group_by_image
from gpucoco.state.replay import Replay
from gpucoco.state.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.state.store import (
    DETECTION_COLUMNS,
    GROUND_TRUTH_COLUMNS,
    PENDING_ROW_BYTES,
    Account,
    Pending,
    Store,
    new_buffer,
)

PENDING_ROWS = 1 << 17  # Small box batches wait until there are this many rows.
_TABLES = ("detections", "objects", "ious")
_NOTHING_PENDING = (Pending(), Pending())


@functools.cache
def _default_budget_bytes(backend: Backend) -> int:
    return min(8 << 30, backend.total_memory() // 2)


class Totals(NamedTuple):
    """What all the updates so far have come to."""

    detections: int = 0
    images: int = 0
    duplicates_dropped: int = 0
    non_finite: int = 0
    ground_truth: int = 0  # This counts the annotations that came with the batches.
    notes: int = 0  # These are the bits of `Note` that any batch has set.
    batches: int = 0
    left_out: tuple[
        tuple[int, str], ...
    ] = ()  # These are the number and the fault of each bad batch that was deferred.
    reported: int = 0  # So many of those have been raised.

    def plus(
        self, counts: Sequence[int], statuses: Sequence[Any], images: int, repeated: int, non_finite: int, batches: int
    ) -> Totals:
        """With a checked batch, whose sides have `counts` rows. `images` and `repeated` are the host's counts."""
        notes = self.notes
        for status in statuses:
            images += status.new_images
            repeated += status.repeated_images
            notes |= status.notes
        return Totals(
            self.detections + counts[0] - statuses[0].dropped_rows,
            self.images + images,
            self.duplicates_dropped + repeated,
            self.non_finite + non_finite,
            self.ground_truth + (counts[1] - statuses[1].dropped_rows if len(counts) > 1 else 0),
            notes,
            self.batches + batches,
            self.left_out,
            self.reported,
        )


class State(NamedTuple):
    manager: Manager
    images: ListedImages | ArrivingImages
    image_mark: int
    evidence: Evidence
    store: Store
    pending: tuple[Pending, Pending] = _NOTHING_PENDING  # These are the detections and their ground truth.
    totals: Totals = Totals()
    next_ids: tuple[int, int] = (1, 1)  # The next detection and the next annotation get these numbers.
    finalized: bool = False
    unchecked: Unchecked | None = None  # The totals and `Pending.kept` leave these batches out.
    replay: Replay | None = None


class Manager:
    """Takes the steps, for one config on one device. Call its methods within `backend.active()`."""

    def __init__(self, backend: Backend, config: Config, budget: MemoryBudget) -> None:
        self.backend = backend
        self.config = config
        self.budget_bytes = int(budget.bytes or _default_budget_bytes(backend))
        params = config.params
        self._grid = grid = config.shared(backend, "grid", lambda: make_grid(backend, params))
        self._geometry = config.geometry(backend, config, 0.0 if params.retain_iou else grid.lowest_threshold)
        self.can_wait = self._geometry.reads_only_boxes and not params.retain_iou
        self.lenient = config.non_finite == "false_positive"
        self.intake = Intake(backend, config, self._geometry)
        self._error_typer = ErrorTyper(backend, config, grid) if params.error_analysis else None
        geometries = [self._geometry, self._error_typer.geometry] if self._error_typer else [self._geometry]
        self._sorter = GroundTruthSorter(backend, config, grid, geometries)
        self._schema = store_schema(
            criteria=grid.criterion_count,
            retain_iou=config.params.retain_iou,
            error_analysis=config.params.error_analysis,
            own_ground_truth=config.dataset is None,
        )
        tables = [self._schema.get(table, {}) for table in _TABLES]
        self._row_bytes = [sum(dtype.itemsize for dtype in columns.values()) for columns in tables]
        self._rounding = sum(map(len, tables)) * (backend.allocation_unit - 1)
        self._fixed_account: Account | None = None

    def empty_state(self, contents: Contents | None = None) -> State:
        """A state with no rows. It has been given the images of `contents`, if any."""
        images: ListedImages | ArrivingImages
        if self.config.dataset is not None:
            images = ListedImages(self.backend, self.config, contents.images if contents else None)
        elif contents is None:
            images = ArrivingImages(self.backend, self.config)
        else:
            images = ArrivingImages(self.backend, self.config, len(contents.images), contents.image_ids)
        evidence = Evidence(self.backend, self.config)
        return State(self, images, images.first_mark, evidence, Store(self.backend, self._schema, {}))

    @functools.cached_property
    def dataset_truth(self) -> GroundTruth | None:
        """The dataset's ground truth. It is prepared at first use, by when `device="auto"` has settled where."""
        dataset = self.config.dataset
        if dataset is None:
            return None
        return self.config.shared(self.backend, "ground truth", lambda: self._sorter.of_dataset(self.intake, dataset))

    # Memory

    def _accounts(self, state: State) -> tuple[Account, Account, Account, Account]:
        """The bytes that every state holds, those of the store, and those of the two kinds of pending rows."""
        if self._fixed_account is None:
            ground_truth = () if self.dataset_truth is None else self.dataset_truth.arrays()
            self._fixed_account = Account().plus(self.backend, [*ground_truth, *state.images.arrays()])
        return self._fixed_account, state.store.account, state.pending[0].account, state.pending[1].account

    def memory_breakdown(self, state: State) -> dict[str, int]:
        return dict(zip(Account._fields, map(sum, zip(*self._accounts(state), strict=True)), strict=True))

    def memory_used(self, state: State) -> int:
        return sum(map(sum, self._accounts(state)))

    def _chunk_bytes(self, detections: int, targets: int, ious: int = 0) -> int:
        """The most that one more chunk of the store would take, with this many rows in each table."""
        per_detection, per_target, per_iou = self._row_bytes
        exact = detections * per_detection + targets * per_target + ious * per_iou
        return exact and exact + self._rounding

    def reserve(self, state: State, detections: int, targets: int = 0, ious: int = 0) -> int:
        """Raises unless the store has room for the pending rows and these. Returns the bytes that this would leave."""
        fixed, stored, _, _ = self._accounts(state)
        needed = sum(fixed) + sum(stored) + self._chunk_bytes(state.pending[0].rows, state.pending[1].rows)
        needed += self._chunk_bytes(detections, targets, ious)
        if needed > self.budget_bytes:
            raise OutOfBudget(self.memory_used(state), needed, self.budget_bytes, self.memory_breakdown(state))
        if state.totals.detections + state.pending[0].rows + detections > MOST_ROWS:
            raise InvalidAnnotation(f"an evaluator holds at most {MOST_ROWS:,} detections")
        return self.budget_bytes - needed

    # Updates

    @stage("update")
    def add(self, state: State, detections: Detections, targets: Targets | None, named: Batch | None) -> State | None:
        """The state after one more batch, or None if this one must be checked first. `named` only names images."""
        batches: list[Batch] = [*filter(None, (detections, targets, named))]
        state.evidence.box_formats = detections.box_format, targets.box_format if targets else None
        if self.config.checks == "deferred" and deferred.can_defer(self, batches):
            try:
                if after := deferred.add_unchecked(self, state, batches, sides=1 + (targets is not None)):
                    return after
            except (InvalidAnnotation, OutOfBudget):  # The cause may be an earlier batch that is to be left out.
                if state.unchecked is None:
                    raise
        return None if state.unchecked else self._add_checked(state, batches, sides=1 + (targets is not None))

    def readers(self, batches: Sequence[Batch], statuses: Array, first: int) -> list[BatchReader]:
        if len(statuses) == 1:
            return [BatchReader(self.backend, batches[0], statuses)]
        return [BatchReader(self.backend, batch, statuses[row : row + 1]) for row, batch in enumerate(batches, first)]

    def _add_checked(self, state: State, batches: Sequence[Batch], sides: int) -> State:
        status_words = self.backend.new_statuses(len(batches))
        readers = self.readers(batches, status_words, 0)

        # Reserve.
        counts = [reader.rows for reader in readers[:sides]]
        spare_bytes = self.reserve(state, *counts)
        is_due = sum(counts) + state.pending[0].rows + state.pending[1].rows > PENDING_ROWS
        places = self.places_to_wait(state, counts, PENDING_ROWS, spare_bytes if is_due else None)

        # Read.
        claim = state.images.claim(readers, state.image_mark)
        read = self.intake.read(readers[:sides], claim.slot_images, places, self.dataset_truth)

        # Check. This is the one wait, and after it a GPU has finished with the caller's arrays.
        statuses = self.check(readers, self.backend.download(status_words).tolist())
        non_finite = self.intake.demote_non_finite(read[0], counts[0]) if statuses[0].first_non_finite else 0
        totals = state.totals.plus(counts, statuses, claim.new, claim.repeated, non_finite, batches=1)
        for rows, count, status in zip(read, counts, statuses, strict=False):
            rows.kept = count - status.dropped_rows

        if is_due or (places is None and any(counts)):
            state = self.match_pending(state)
        state = state._replace(image_mark=claim.mark, totals=totals)
        if places is not None:
            return self.with_pending(state, readers, read, spare_bytes)
        if not any(counts):
            return state
        # Matching may reserve memory for pairs, and then counts this batch's rows itself.
        before = totals._replace(detections=totals.detections - read[0].kept)
        return self._match(state._replace(totals=before), *read)._replace(totals=totals)

    def check(self, readers: Sequence[BatchReader], words: Sequence[list[int]]) -> list[Any]:
        return [
            reader.check(own, self.lenient and not reader.is_ground_truth)
            for reader, own in zip(readers, words, strict=True)
        ]

    def places_to_wait(
        self, state: State, counts: list[int], most_rows: int, spare_bytes: int | None
    ) -> list[DeviceBatch] | None:
        """Where in the pending buffers each side's rows go, or None if the batch is to be matched at once.

        `spare_bytes` is given if the rows that wait now are to be matched first. A new buffer has room to spare for as
        many rows as have been seen, within a small part of the budget.
        """
        rows = sum(counts)
        if not self.can_wait or not 0 < rows <= most_rows:
            return None
        pending = state.pending if spare_bytes is None else _NOTHING_PENDING
        places = list(map(Pending.room_for, pending, counts))
        if None not in places:
            return places  # type: ignore[return-value]
        seen = max(state.totals.detections, pending[0].rows)
        spare = min(seen, most_rows - pending[0].rows - pending[1].rows - rows, self.budget_bytes >> 10)
        if (
            spare_bytes is None
        ):  # The pending rows will stay as they are, and take more memory than they would in the store.
            spare_bytes = self.budget_bytes - self.memory_used(state)
        if (rows + spare) * PENDING_ROW_BYTES + 10 * self.backend.allocation_unit > spare_bytes:
            return None
        return [
            place or new_buffer(self.backend, dtypes, count + spare * count // rows)
            for place, dtypes, count in zip(places, (DETECTION_COLUMNS, GROUND_TRUTH_COLUMNS), counts, strict=False)
        ]

    def with_pending(
        self, state: State, readers: Sequence[BatchReader], read: Sequence[DeviceBatch], spare_bytes: int
    ) -> State:
        """With rows that were written to the pending buffers. The store has `spare_bytes` left beyond those."""
        grown = [
            pending.plus(self.backend, rows, reader.rows)
            for pending, rows, reader in zip(state.pending, read, readers, strict=False)
        ]
        reader = readers[0]
        replay = None
        # Under deferred checks, only a batch that was deferred has made the launches that the next will need.
        is_usual = (state.unchecked is not None) == (self.config.checks == "deferred")
        if len(readers) == 1 and is_usual and reader.is_replayable:
            room = min(
                len(read[0].columns["image"]) - grown[0].used,
                spare_bytes // self._row_bytes[0],
                MOST_ROWS - state.totals.detections - grown[0].rows,
            )
            replay = Replay(reader, grown[0].used + room - reader.rows) if room >= reader.rows else None
        return state._replace(pending=(grown[0], (*grown, state.pending[1])[1]), replay=replay)

    @stage("update")
    def add_again(self, state: State, detections: Detections) -> State | None:
        """A quicker `add`, for a sound batch with the layout of the last one. For any other it gives None."""
        manager, images, mark, evidence, store, (pending, no_targets), totals, next_ids, _, unchecked, replay = state
        if replay is None or pending.used > replay.last_first or (views := replay.views_of(detections)) is None:
            return None
        assert isinstance(images, ListedImages)
        assert pending.buffer is not None
        reader = replay.reader
        after = mark + reader.slots
        kept = 0
        images.begin_claim(mark)
        if self.config.checks == "deferred":
            statuses, row = deferred.next_statuses(self.backend, unchecked, 1)
            replay.run(views, mark, pending.used, statuses.array.pointer + row * STATUS_BYTES)
            unchecked = Unchecked(
                unchecked, totals.batches, statuses, row, (reader,), ((pending.buffer, pending.used),), (mark, after), 0
            )
            totals = Totals(*totals[:6], totals.batches + 1, *totals[7:])
        else:
            words = self.backend.new_statuses()
            replay.run(views, mark, pending.used, words.pointer)
            status = Status(*self.backend.download(words).tolist()[0])
            if status.first_fault or status.first_non_finite:
                return None
            totals = totals.plus((reader.rows,), (status,), 0, 0, 0, 1)
            kept = reader.rows - status.dropped_rows
        return State(
            manager,
            images,
            after,
            evidence,
            store,
            (pending.longer(reader.rows, kept), no_targets),
            totals,
            next_ids,
            False,
            unchecked,
            replay,
        )

    def match_pending(self, state: State) -> State:
        """The state must have been checked."""
        sides = [pending.joined(self.backend) for pending in state.pending if pending.buffer is not None]
        return self._match(state._replace(pending=_NOTHING_PENDING, replay=None), *sides) if sides else state

    def _match(self, state: State, detections: DeviceBatch, targets: DeviceBatch | None = None) -> State:
        """Takes a checked batch through the second and the third stage, into the store."""
        image_count = state.images.count(state.image_mark)
        first_detection, first_target = state.next_ids
        detection_rows = len(detections.columns["image"])
        target_rows = 0 if targets is None else len(targets.columns["image"])
        ground_truth = self.dataset_truth if targets is None else self._sorter.sort(targets, image_count, first_target)
        assert ground_truth is not None
        matched = match(
            self._geometry,
            self._grid,
            detections,
            ground_truth,
            image_count=image_count,
            wide_scores=bool(state.totals.notes & Note.WIDE_SCORES),
            first_id=first_detection,
            reserve_pairs=lambda pairs: self.reserve(state, detection_rows, target_rows, pairs),
        )
        if self._error_typer:
            matched.tables["detections"] |= self._error_typer.columns(detections, ground_truth, matched)
        state.evidence.inspect(detections, matched, ground_truth)
        return state._replace(
            store=state.store.plus({**matched.tables, "objects": ground_truth.columns}),
            next_ids=(first_detection + detection_rows, first_target + target_rows),
        )

    @stage("merge")
    def load(self, merge: Merge) -> State:
        """The state that holds the union of some partials."""
        rows = {table: int(counts.sum()) for table, counts in merge.counts().items()}
        self.reserve(self.empty_state(), *(rows.get(table, 0) for table in _TABLES))
        contents = merge.contents()
        tables = {}
        for table, columns in contents.tables.items():
            if "image" in self._schema[table]:
                columns = {"image": np.repeat(contents.images, contents.counts[table]), **columns}
            tables[table] = {name: self.backend.upload(column) for name, column in columns.items()}
        ids = [contents.tables.get(table, {}).get("id", np.empty(0)) for table in ("detections", "objects")]
        score_bits = int(np.bitwise_or.reduce(contents.tables["detections"]["score"].view(np.uint64)))
        notes = Note.WIDE_SCORES if score_bits % 2**29 else 0  # A float32 leaves that many low bits at 0.
        state = self.empty_state(contents)
        return state._replace(
            store=state.store.plus(tables),
            totals=Totals(rows["detections"], len(contents.images), contents.duplicates_dropped, notes=notes),
            next_ids=(int(ids[0].max(initial=0)) + 1, int(ids[1].max(initial=0)) + 1),
        )

    # Reading a state

    def images_seen(self, state: State) -> int:
        """How many images have a detection. It is counted when asked for, which keeps it out of `add`."""
        marked = self.backend.zeros(state.images.count(state.image_mark), np.uint32)
        waiting = [part["image"] for part in state.pending[0].parts()]
        for image in state.store.chunks("detections", "image") + waiting:
            self.backend.launch("mark_images", len(image), image=image, marked=marked)
        return int(np.count_nonzero(self.backend.download(marked)))

    def matches(self, state: State) -> Matches:
        """The state must have nothing pending, and its columns joined."""
        backend = self.backend
        config = self.config
        tables = {table: state.store.table(table) for table in self._schema}
        if self.dataset_truth is not None:
            tables["objects"] = self.dataset_truth.columns
        images = config.images
        if images is None:
            ids = state.images.ids(state.image_mark)
            images = Ids(ids or range(state.image_mark))
            if ids:  # Ties are broken in the order of the ids, so the rows are renumbered from the order of arrival.
                indexed = [(tables["detections"], "image"), (tables["objects"], "image")]
                relabel(backend, indexed, np.arange(len(ids)), images.find(id_array(ids)))
        categories = config.categories
        if categories is None:
            labelled = [(table, name) for table in tables.values() for name in CATEGORY_COLUMNS if name in table]
            labels = distinct_labels(backend, [table[name] for table, name in labelled])
            categories = Ids(labels.tolist())
            relabel(backend, labelled, labels, np.arange(len(labels)))
        wide_scores = bool(state.totals.notes & Note.WIDE_SCORES)
        ious = tables.get("ious", {})
        return Matches(
            backend, config, self._grid, images, categories, tables["detections"], tables["objects"], ious, wide_scores
        )

    @stage("export")
    def export(self, state: State) -> Contents:
        """The state on the host, where it may share the store's memory. It must be as `matches` needs it."""
        tables = {
            table: {name: self.backend.download(column) for name, column in state.store.table(table).items()}
            for table in self._schema
        }
        images = state.images.given(state.image_mark)
        ids = state.images.ids(state.image_mark)
        return Contents(images, ids, *group_by_image(tables, images), state.totals.duplicates_dropped)

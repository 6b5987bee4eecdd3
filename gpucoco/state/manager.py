"""An evaluator's state, and the steps from one state to the next.

A state never changes. Each step reserves memory, reads, checks, and returns a new state, which the evaluator publishes
in one assignment. So whatever interrupts a step, the evaluator has either the old state or the new one.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from gpucoco.backend import MOST_ROWS, Backend
from gpucoco.data.batches import Batch, Detections, Targets
from gpucoco.data.ids import Ids, id_array
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.pipeline.intake import Note, start_intakes
from gpucoco.pipeline.labels import distinct_labels, relabel
from gpucoco.pipeline.matches import Matches
from gpucoco.pipeline.matching import Matcher
from gpucoco.pipeline.mistakes import Evidence
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows
from gpucoco.pipeline.truth import dataset_objects
from gpucoco.profiling import stage
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.contents import Contents, Merge, group_by_image
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.pending import DETECTION_COLUMNS, GROUND_TRUTH_COLUMNS, Pending, new_buffer
from gpucoco.state.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.state.store import Account, Store

PENDING_ROWS = 1 << 17  # Small box batches wait until there are this many rows.
_PENDING_ROW_BYTES = 56
_NOTHING_PENDING = (Pending(), Pending())


class Totals(NamedTuple):
    """What all the updates so far have come to."""

    detections: int = 0
    images: int = 0
    duplicates_dropped: int = 0
    non_finite: int = 0
    ground_truth: int = 0  # This counts the annotations that came with the batches.
    notes: int = 0  # These are the bits of `Note` that any batch has set.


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


class Manager:
    """Takes the steps, for one plan on one device. Call its methods within `backend.active()`."""

    def __init__(self, backend: Backend, plan: Plan, budget: MemoryBudget) -> None:
        self.backend = backend
        self.plan = plan
        self.budget = budget.on(backend)
        self._budget_bytes = self.budget.bytes or 0
        self._matcher = Matcher(backend, plan)
        self._schema = store_schema(
            lanes=self._matcher.grid.lanes,
            retain_iou=plan.params.retain_iou,
            error_analysis=plan.params.error_analysis,
            own_objects=plan.dataset is None,
        )
        tables = [self._schema.get(table, {}) for table in ("detections", "objects", "ious")]
        self._row_bytes = [sum(dtype.itemsize for dtype in columns.values()) for columns in tables]
        self._rounding = sum(map(len, tables)) * (backend.allocation_unit - 1)
        self._fixed_account: Account | None = None

    def empty_state(self, contents: Contents | None = None) -> State:
        """A state with no rows. It has been given the images of `contents`, if any."""
        images: ListedImages | ArrivingImages
        if self.plan.dataset is not None:
            images = ListedImages(self.backend, self.plan, contents.images if contents else None)
        elif contents is None:
            images = ArrivingImages(self.backend, self.plan)
        else:
            images = ArrivingImages(self.backend, self.plan, len(contents.images), contents.image_ids)
        evidence = Evidence(self.backend, self.plan)
        return State(self, images, images.first_mark, evidence, Store(self.backend, self._schema, {}))

    @functools.cached_property
    def _objects(self) -> Rows | None:
        """The dataset's ground truth. It is prepared at first use, by when `device="auto"` has settled where."""
        return None if self.plan.dataset is None else dataset_objects(self._matcher)

    # Memory

    def _accounts(self, state: State) -> tuple[Account, Account, Account, Account]:
        """The bytes that every state holds, those of the store, and those of the two kinds of pending rows."""
        if self._fixed_account is None:
            objects = () if self._objects is None else self._objects.arrays()
            self._fixed_account = Account().plus(self.backend, [*objects, *state.images.arrays()])
        return self._fixed_account, state.store.account, state.pending[0].account, state.pending[1].account

    def memory_breakdown(self, state: State) -> dict[str, int]:
        return dict(zip(Account._fields, map(sum, zip(*self._accounts(state), strict=True)), strict=True))

    def memory_used(self, state: State) -> int:
        return sum(map(sum, self._accounts(state)))

    def _chunk_bytes(self, detections: int, objects: int, ious: int = 0) -> int:
        """The most that one more chunk of the store would take, with this many rows in each table."""
        per_detection, per_object, per_iou = self._row_bytes
        exact = detections * per_detection + objects * per_object + ious * per_iou
        return exact and exact + self._rounding

    def _reserve(self, state: State, detections: int, objects: int = 0, ious: int = 0) -> int:
        """Raises unless the store has room for the pending rows and these. Returns the bytes that this would leave."""
        fixed, stored, _, _ = self._accounts(state)
        needed = sum(fixed) + sum(stored) + self._chunk_bytes(state.pending[0].rows, state.pending[1].rows)
        needed += self._chunk_bytes(detections, objects, ious)
        if needed > self._budget_bytes:
            raise OutOfBudget(self.memory_used(state), needed, self._budget_bytes, self.memory_breakdown(state))
        if state.totals.detections + detections > MOST_ROWS:
            raise InvalidAnnotation(f"an evaluator holds at most {MOST_ROWS:,} detections")
        return self._budget_bytes - needed

    # Updates

    @stage("update")
    def add(self, state: State, detections: Detections, targets: Targets | None, named: Batch | None) -> State:
        """The state after one more batch. `named` only names images."""
        backend = self.backend
        status_words, intakes = start_intakes(backend, *filter(None, (detections, targets, named)))
        sides = intakes[: 1 if targets is None else 2]

        # Reserve.
        counts = [intake.rows for intake in sides]
        spare_bytes = self._reserve(state, *counts)
        is_due = sum(counts) + state.pending[0].rows + state.pending[1].rows > PENDING_ROWS
        places = self._places_to_wait(state, counts, is_due, spare_bytes)

        # Read.
        claim = state.images.claim(intakes, state.image_mark)
        read = self._matcher.read_batch(sides, claim.slot_images, places)

        # Check. This is the one wait, and after it a GPU has finished with the caller's arrays.
        words = backend.download(status_words).tolist()
        lenient = self.plan.non_finite == "false_positive"
        statuses = [
            intake.check(own, lenient and intake is sides[0]) for intake, own in zip(intakes, words, strict=True)
        ]
        non_finite = self._matcher.demote_non_finite(read[0], counts[0]) if statuses[0].first_non_finite else 0
        kept = [count - status.dropped_rows for count, status in zip(counts, statuses, strict=False)]

        images = claim.new
        repeated = claim.repeated
        before = state.totals
        notes = before.notes
        for status in statuses:
            images += status.new_images
            repeated += status.repeated_images
            notes |= status.notes
        totals = Totals(
            before.detections + kept[0],
            before.images + images,
            before.duplicates_dropped + repeated,
            before.non_finite + non_finite,
            before.ground_truth + sum(kept[1:]),
            notes,
        )
        state.evidence.box_formats = detections.box_format, targets.box_format if targets else None
        if is_due or (places is None and any(counts)):
            state = self.match_pending(state)
        pending = state.pending
        if places is not None:
            grown = map(Pending.plus, pending, (backend, backend), read, counts, kept)
            pending = (next(grown), next(grown, pending[1]))
        state = State(self, state.images, claim.mark, state.evidence, state.store, pending, totals, state.next_ids)
        if places is None and any(counts):
            for rows, count in zip(read, kept, strict=True):
                rows.kept = count
            state = self._match(state._replace(totals=totals._replace(detections=before.detections)), *read)
            state = state._replace(totals=totals)
        return state

    def _places_to_wait(self, state: State, counts: list[int], is_due: bool, spare_bytes: int) -> list[Rows] | None:
        """Where in the pending buffers each side's rows go, or None if the batch is to be matched at once.

        A new buffer has room to spare for as many rows as have been seen, within a small part of the budget.
        """
        rows = sum(counts)
        if not self._matcher.reads_only_boxes or not 0 < rows <= PENDING_ROWS:
            return None
        places = [
            None if is_due else pending.room_for(count) for pending, count in zip(state.pending, counts, strict=False)
        ]
        if None not in places:
            return places  # type: ignore[return-value]
        waiting = 0 if is_due else state.pending[0].rows + state.pending[1].rows
        spare = min(state.totals.detections, PENDING_ROWS - waiting - rows, self._budget_bytes >> 10)
        if not is_due:  # The pending rows will stay as they are, and take more memory than they would in the store.
            spare_bytes = self._budget_bytes - self.memory_used(state)
        if (rows + spare) * _PENDING_ROW_BYTES + 10 * self.backend.allocation_unit > spare_bytes:
            return None
        return [
            place or new_buffer(self.backend, dtypes, count + spare * count // rows)
            for place, dtypes, count in zip(places, (DETECTION_COLUMNS, GROUND_TRUTH_COLUMNS), counts, strict=False)
        ]

    def match_pending(self, state: State) -> State:
        sides = [pending.joined(self.backend) for pending in state.pending if pending.buffer is not None]
        return self._match(state._replace(pending=_NOTHING_PENDING), *sides) if sides else state

    def _match(self, state: State, detections: Rows, given_objects: Rows | None = None) -> State:
        image_count = state.images.count(state.image_mark)
        first_detection, first_object = state.next_ids
        objects = self._objects
        object_count = 0
        if given_objects is not None:
            objects = self._matcher.sort_objects(given_objects, image_count, first_object)
            object_count = len(given_objects)
        assert objects is not None
        tables, order = self._matcher.match(
            detections,
            objects,
            image_count=image_count,
            wide_scores=bool(state.totals.notes & Note.WIDE_SCORES),
            first_id=first_detection,
            reserve_pairs=lambda pairs: self._reserve(state, len(detections), object_count, pairs),
        )
        state.evidence.inspect(detections, order, tables["detections"], objects)
        return state._replace(
            store=state.store.plus({**tables, "objects": objects.columns}),
            next_ids=(first_detection + len(detections), first_object + object_count),
        )

    @stage("merge")
    def load(self, merge: Merge) -> State:
        """The state that holds the union of some partials."""
        rows = {table: int(counts.sum()) for table, counts in merge.counts().items()}
        self._reserve(self.empty_state(), **rows)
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
            self.backend.launch("mark_images", len(image), image, marked)
        return int(np.count_nonzero(self.backend.download(marked)))

    def matches(self, state: State) -> Matches:
        """The state must have nothing pending, and its columns joined."""
        backend = self.backend
        plan = self.plan
        tables = {table: state.store.table(table) for table in self._schema}
        if self._objects is not None:
            tables["objects"] = self._objects.columns
        images = plan.images
        if images is None:
            ids = state.images.ids(state.image_mark)
            images = Ids(ids or range(state.image_mark))
            if ids:  # Ties are broken in the order of the ids, so the rows are renumbered from the order of arrival.
                indexed = [(tables["detections"], "image"), (tables["objects"], "image")]
                relabel(backend, indexed, np.arange(len(ids)), images.find(id_array(ids)))
        categories = plan.categories
        if categories is None:
            labelled = [(table, name) for table in tables.values() for name in CATEGORY_COLUMNS if name in table]
            labels = distinct_labels(backend, [table[name] for table, name in labelled])
            categories = Ids(labels.tolist())
            relabel(backend, labelled, labels, np.arange(len(labels)))
        wide_scores = bool(state.totals.notes & Note.WIDE_SCORES)
        return Matches(backend, plan, self._matcher.grid, images, categories, tables, wide_scores)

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

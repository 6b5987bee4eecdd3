"""An evaluator's state, and the steps from one state to the next.

A state never changes. Each step reserves memory, reads, checks, and returns a new state, which the evaluator publishes
in one assignment. So whatever interrupts a step, the evaluator has either the old state or the new one.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from gpucoco.backend import MOST_ROWS, Backend
from gpucoco.backend.status import Note
from gpucoco.config import Config, make_grid
from gpucoco.data.batches import Batch, Detections, Targets
from gpucoco.data.ids import Ids, id_array
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.geometry import geometry_for
from gpucoco.geometry.base import DeviceBatch, GroundTruth
from gpucoco.mistakes import Evidence
from gpucoco.profiling import stage
from gpucoco.stages.error_types import ErrorTyper
from gpucoco.stages.ground_truth import GroundTruthSorter
from gpucoco.stages.intake import BatchReader, Intake
from gpucoco.stages.match import Matches, match
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.labels import distinct_labels, relabel
from gpucoco.state.partial.merge import Contents, Merge, group_by_image
from gpucoco.state.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.state.store import DETECTION_COLUMNS, GROUND_TRUTH_COLUMNS, Account, Pending, Store, new_buffer

PENDING_ROWS = 1 << 17  # Small box batches wait until there are this many rows.
_PENDING_ROW_BYTES = 56
_TABLES = ("detections", "objects", "ious")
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
    """Takes the steps, for one config on one device. Call its methods within `backend.active()`."""

    def __init__(self, backend: Backend, config: Config, budget: MemoryBudget) -> None:
        self.backend = backend
        self.config = config
        self.budget = budget.on(backend)
        self._budget_bytes = self.budget.bytes or 0
        params = config.params
        self._grid = grid = config.shared(backend, "grid", lambda: make_grid(backend, params))
        self._geometry = geometry_for(backend, config, 0.0 if params.retain_iou else grid.lowest_threshold)
        self._can_wait = self._geometry.reads_only_boxes and not params.retain_iou
        self._intake = Intake(backend, config, self._geometry)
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
    def _dataset_truth(self) -> GroundTruth | None:
        """The dataset's ground truth. It is prepared at first use, by when `device="auto"` has settled where."""
        dataset = self.config.dataset
        if dataset is None:
            return None
        return self.config.shared(self.backend, "ground truth", lambda: self._sorter.of_dataset(self._intake, dataset))

    # Memory

    def _accounts(self, state: State) -> tuple[Account, Account, Account, Account]:
        """The bytes that every state holds, those of the store, and those of the two kinds of pending rows."""
        if self._fixed_account is None:
            ground_truth = () if self._dataset_truth is None else self._dataset_truth.arrays()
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

    def _reserve(self, state: State, detections: int, targets: int = 0, ious: int = 0) -> int:
        """Raises unless the store has room for the pending rows and these. Returns the bytes that this would leave."""
        fixed, stored, _, _ = self._accounts(state)
        needed = sum(fixed) + sum(stored) + self._chunk_bytes(state.pending[0].rows, state.pending[1].rows)
        needed += self._chunk_bytes(detections, targets, ious)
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
        batches = [*filter(None, (detections, targets, named))]
        status_words = backend.new_statuses(len(batches))
        if len(batches) == 1:
            readers = [BatchReader(backend, detections, status_words)]
        else:
            readers = [BatchReader(backend, batch, status_words[n : n + 1]) for n, batch in enumerate(batches)]
        sides = readers[: 1 if targets is None else 2]

        # Reserve.
        counts = [reader.rows for reader in sides]
        spare_bytes = self._reserve(state, *counts)
        is_due = sum(counts) + state.pending[0].rows + state.pending[1].rows > PENDING_ROWS
        places = self._places_to_wait(state, counts, is_due, spare_bytes)

        # Read.
        claim = state.images.claim(readers, state.image_mark)
        read = self._intake.read(sides, claim.slot_images, places, self._dataset_truth)

        # Check. This is the one wait, and after it a GPU has finished with the caller's arrays.
        words = backend.download(status_words).tolist()
        lenient = self.config.non_finite == "false_positive"
        statuses = [
            reader.check(own, lenient and reader is sides[0]) for reader, own in zip(readers, words, strict=True)
        ]
        non_finite = self._intake.demote_non_finite(read[0], counts[0]) if statuses[0].first_non_finite else 0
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

    def _places_to_wait(
        self, state: State, counts: list[int], is_due: bool, spare_bytes: int
    ) -> list[DeviceBatch] | None:
        """Where in the pending buffers each side's rows go, or None if the batch is to be matched at once.

        A new buffer has room to spare for as many rows as have been seen, within a small part of the budget.
        """
        rows = sum(counts)
        if not self._can_wait or not 0 < rows <= PENDING_ROWS:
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

    def _match(self, state: State, detections: DeviceBatch, targets: DeviceBatch | None = None) -> State:
        """Takes a checked batch through the second and the third stage, into the store."""
        image_count = state.images.count(state.image_mark)
        first_detection, first_target = state.next_ids
        detection_rows = len(detections.columns["image"])
        target_rows = 0 if targets is None else len(targets.columns["image"])
        ground_truth = self._dataset_truth if targets is None else self._sorter.sort(targets, image_count, first_target)
        assert ground_truth is not None
        matched = match(
            self._geometry,
            self._grid,
            detections,
            ground_truth,
            image_count=image_count,
            wide_scores=bool(state.totals.notes & Note.WIDE_SCORES),
            first_id=first_detection,
            reserve_pairs=lambda pairs: self._reserve(state, detection_rows, target_rows, pairs),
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
        self._reserve(self.empty_state(), *(rows.get(table, 0) for table in _TABLES))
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
        if self._dataset_truth is not None:
            tables["objects"] = self._dataset_truth.columns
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

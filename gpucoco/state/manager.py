"""Owns an evaluator's device arrays, and changes them only in whole updates that fit the budget."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend
from gpucoco.data.batches import Batch, Detections, Targets
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.pipeline.intake import Intake, Status, start_intakes
from gpucoco.pipeline.labels import distinct_labels, relabel
from gpucoco.pipeline.matches import Matches
from gpucoco.pipeline.matching import Matcher
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows
from gpucoco.pipeline.truth import dataset_objects
from gpucoco.profiling import stage
from gpucoco.state.contents import Contents, group_by_image, plan_merge
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.state.store import Account, Store
from gpucoco.state.waiting import Queue

PENDING_ROWS = 1 << 17  # small box batches wait until there are this many rows


class StateManager:
    """Call its methods within `backend.active()`."""

    def __init__(self, backend: Backend, plan: Plan, budget_bytes: int) -> None:
        self.backend, self.plan, self._budget_bytes = backend, plan, budget_bytes
        self._matcher = Matcher(backend, plan)
        self._schema = store_schema(
            lanes=self._matcher.grid.lanes,
            retain_iou=plan.params.retain_iou,
            error_analysis=plan.params.error_analysis,
            own_objects=plan.dataset is None,
        )
        self.clear()

    def clear(self) -> None:
        """Forget every update. The prepared ground truth stays."""
        self._store = Store(self.backend, self._schema)
        self._images = (ArrivingImages if self.plan.dataset is None else ListedImages)(self.backend, self.plan)
        self._queues = Queue(self.backend, score=np.float64), Queue(self.backend, flags=np.uint8)
        self._wide_scores = False
        self._next_id = {"detections": 1, "objects": 1}
        self._images_seen: int | None = 0
        self.detections_seen = self.duplicates_dropped = 0

    @functools.cached_property
    def _objects(self) -> Rows | None:
        """The dataset's, prepared at first use: by then `device="auto"` has settled where."""
        return None if self.plan.dataset is None else dataset_objects(self._matcher)

    @functools.cached_property
    def _fixed_account(self) -> Account:
        objects = () if self._objects is None else self._objects.arrays()
        return Account(self.backend, [*objects, *self._images.arrays()])

    def memory_breakdown(self) -> dict[str, int]:
        accounts = self._fixed_account, self._store.account, *(queue.account for queue in self._queues)
        return {group: sum(account.breakdown[group] for account in accounts) for group in accounts[0].breakdown}

    def memory_used(self) -> int:
        detections, objects = self._queues
        return self._fixed_account.total + self._store.account.total + detections.account.total + objects.account.total

    def _reserve(self, detections: int, objects: int = 0, ious: int = 0) -> None:
        """Raises unless the store has room for the waiting rows and these."""
        store, queues = self._store, self._queues
        needed = self._fixed_account.total + store.account.total + store.bytes_for(queues[0].rows, queues[1].rows)
        needed += store.bytes_for(detections, objects, ious)
        if needed > self._budget_bytes:
            raise OutOfBudget(self.memory_used(), needed, self._budget_bytes, self.memory_breakdown())
        if self.detections_seen + detections > MOST_ROWS:
            raise InvalidAnnotation(f"an evaluator holds at most {MOST_ROWS:,} detections")

    @stage("update")
    def add(self, detections: Detections, targets: Targets | None, named: Batch | None) -> tuple[int, int]:
        """Take a batch, or raise and stay as before. Returns how many detections and images were accepted."""
        backend, matcher = self.backend, self._matcher
        status_words, intakes = start_intakes(backend, *filter(None, (detections, targets, named)))
        found, truth = intakes[0], None if targets is None else intakes[1]
        object_rows = 0 if truth is None else truth.rows
        self._reserve(found.rows, object_rows)
        rows = found.rows + object_rows
        waiting = rows + self._queues[0].rows + self._queues[1].rows
        if matcher.reads_only_boxes and 0 < rows <= PENDING_ROWS:
            self._make_room(self._queues[0], found, rows, waiting)
            if truth is not None:
                self._make_room(self._queues[1], truth, rows, waiting)
        else:  # it is matched within this call, and the CPU has finished by its end. That spares a copy
            found.outlasts_matching = backend.device == "cpu"
        try:
            slot_images = self._images.claim(intakes)
            objects = None if truth is None else matcher.read_targets(truth, slot_images[1])
            sides = [matcher.read_detections(found, slot_images[0])] + ([] if objects is None else [objects])
            words = backend.download(status_words).tolist()  # the one wait; a GPU is then done with the caller's arrays
            statuses = [*map(Intake.check, intakes, words)]
            self._wide_scores |= bool(statuses[0].wide_scores)  # harmless if the update fails after all
            if waiting > PENDING_ROWS:
                self._match_waiting()
            if rows:
                self._accept(intakes, sides, statuses)
        except BaseException:
            self._images.roll_back()
            raise
        images, repeats = self._images.commit(statuses)
        accepted = found.rows - statuses[0].dropped_rows
        self.detections_seen += accepted
        self.duplicates_dropped += repeats
        self._images_seen = None
        return accepted, images

    def _make_room(self, queue: Queue, intake: Intake, rows: int, waiting: int) -> None:
        """A new buffer has room to spare for as many rows as have been seen, within a small part of the budget."""
        due = waiting > PENDING_ROWS
        if due or not queue.has_room(intake.rows):
            spare = min(self.detections_seen, PENDING_ROWS - (rows if due else waiting), self._budget_bytes >> 10)
            intake.room = queue.new_buffer(intake.rows + spare * intake.rows // rows)
        else:
            intake.room, intake.first_row = queue.buffer, queue.used

    def _accept(self, intakes: Sequence[Intake], sides: list[Rows], statuses: Sequence[Status]) -> None:
        """Queue the rows if they may wait and the budget allows it; otherwise match them."""
        may_wait = intakes[0].room is not None
        if may_wait:
            growth = sum(map(Queue.bytes_to_keep, self._queues, sides))
            if not growth or self.memory_used() + growth <= self._budget_bytes:
                for queue, side, intake, status in zip(self._queues, sides, intakes, statuses, strict=False):
                    queue.keep(side, intake.rows, intake.rows - status.dropped_rows)
                return
            sides = [side.part(intake.first_row, intake.rows) for side, intake in zip(sides, intakes, strict=False)]
            self._match_waiting()
        for side, status in zip(sides, statuses, strict=False):
            side.kept = len(side) - status.dropped_rows
        self._match(*sides)

    def _match_waiting(self) -> None:
        if sides := [queue.joined() for queue in self._queues if queue.buffer is not None]:
            self._match(*sides)
            for queue in self._queues:
                queue.clear()

    def _match(self, detections: Rows, given_objects: Rows | None = None) -> None:
        objects, counts = self._objects, {"detections": len(detections), "objects": len(given_objects or ())}
        if given_objects is not None:
            objects = self._matcher.sort_objects(given_objects, self._images.count, self._next_id["objects"])
        assert objects is not None
        tables = self._matcher.match(
            detections,
            objects,
            image_count=self._images.count,
            wide_scores=self._wide_scores,
            first_id=self._next_id["detections"],
            reserve_pairs=lambda pairs: self._reserve(**counts, ious=pairs),
        )
        self._store.append({**tables, "objects": objects.columns})
        self._next_id = {table: self._next_id[table] + count for table, count in counts.items()}

    def images_seen(self) -> int:
        """Counted when asked for, which keeps it out of `add`."""
        if self._images_seen is None:
            marked = self.backend.zeros(self._images.count, np.uint32)
            waiting = (part["image"] for part in self._queues[0].parts())
            for image in (*self._store.chunks("detections", "image"), *waiting):
                self.backend.launch("mark_images", len(image), image, marked)
            self._images_seen = int(np.count_nonzero(self.backend.download(marked)))
        return self._images_seen

    def submitted(self) -> NDArray[np.int32]:
        """The indices of the images given so far."""
        return self._images.submitted()

    def matches(self) -> Matches:
        self._match_waiting()
        backend, plan = self.backend, self.plan
        tables = {table: self._store.whole(table) for table in self._schema}
        images, categories = plan.images, plan.categories
        if self._objects is not None:
            tables["objects"] = self._objects.columns
        if isinstance(self._images, ArrivingImages):
            images, places = self._images.in_id_order()
            if places is not None:
                indexed = [(tables["detections"], "image"), (tables["objects"], "image")]
                relabel(backend, indexed, np.arange(len(places)), places)
        if categories is None:
            labelled = [(table, name) for table in tables.values() for name in CATEGORY_COLUMNS if name in table]
            labels = distinct_labels(backend, [table[name] for table, name in labelled])
            categories = Ids(labels.tolist())
            relabel(backend, labelled, labels, np.arange(len(labels)))
        assert images is not None
        return Matches(backend, plan, self._matcher.grid, images, categories, tables, self._wide_scores)

    @stage("export")
    def export(self) -> Contents:
        """The state on the host. It may share memory with the store, whose arrays never change."""
        self._match_waiting()
        ids = self._images.ids if isinstance(self._images, ArrivingImages) else None
        tables = {
            table: {name: self.backend.download(column) for name, column in self._store.whole(table).items()}
            for table in self._schema
        }
        images = self.submitted()
        return Contents(images, ids, *group_by_image(tables, images), self.duplicates_dropped)

    @stage("merge")
    def load(self, parts: Sequence[Contents]) -> None:
        """Fill an empty manager with the union of the parts."""
        if not parts:
            return
        merge = plan_merge(parts, self.plan)
        rows = {table: int(counts.sum()) for table, counts in merge.counts().items()}
        self._reserve(**rows)
        contents = merge.contents()
        tables = {}
        for table, columns in contents.tables.items():
            if "image" in self._schema[table]:
                columns = {"image": np.repeat(contents.images, contents.counts[table]), **columns}
            tables[table] = {name: self.backend.upload(column) for name, column in columns.items()}
            if "id" in columns:
                self._next_id[table] = int(columns["id"].max(initial=0)) + 1
        self._store.append(tables)
        self._images.restore(contents.images, contents.image_ids)  # type: ignore[arg-type]
        score_bits = np.bitwise_or.reduce(contents.tables["detections"]["score"].view(np.uint64))
        self._wide_scores = bool(int(score_bits) % 2**29)
        self._images_seen = None
        self.detections_seen, self.duplicates_dropped = rows["detections"], contents.duplicates_dropped

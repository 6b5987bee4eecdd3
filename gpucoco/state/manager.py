"""Owns an evaluator's device arrays, and changes them only in whole updates that fit the budget."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend
from gpucoco.data.batches import Batch, Detections, Targets
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation, OutOfBudget
from gpucoco.pipeline.intake import Intake, new_statuses
from gpucoco.pipeline.labels import distinct_labels, relabel
from gpucoco.pipeline.matches import Matches
from gpucoco.pipeline.matching import Matcher
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows, concatenate_rows
from gpucoco.pipeline.truth import dataset_objects
from gpucoco.profiling import stage
from gpucoco.state.contents import Contents, Merge, group_by_image
from gpucoco.state.images import ArrivingImages, ListedImages
from gpucoco.state.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.state.store import Account, Store

# Small box batches wait until there are this many rows, and are then matched together: matching takes a dozen
# launches whatever its size.
PENDING_ROWS = 1 << 17


class Arrival(NamedTuple):
    """Checked rows that are not matched yet."""

    detections: Rows
    objects: Rows | None  # None with a dataset

    def arrays(self) -> list[tuple[str, Array]]:
        return [*self.detections.arrays(), *(self.objects.arrays() if self.objects is not None else ())]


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
        self._clear_pending()
        self._wide_scores = False
        self._next_id = {"detections": 1, "objects": 1}
        self._images_seen: int | None = 0
        self.detections_seen = self.duplicates_dropped = 0

    def _clear_pending(self) -> None:
        self._pending: list[Arrival] = []
        self._pending_rows = {"detections": 0, "objects": 0}
        self._pending_account = Account(self.backend)

    @functools.cached_property
    def _objects(self) -> Rows | None:
        """The dataset's, prepared at first use: by then `device="auto"` has settled where."""
        return None if self.plan.dataset is None else dataset_objects(self._matcher)

    @functools.cached_property
    def _fixed_account(self) -> Account:
        objects = () if self._objects is None else self._objects.arrays()
        return Account(self.backend, [*objects, *self._images.arrays()])

    def memory_breakdown(self) -> dict[str, int]:
        accounts = self._fixed_account, self._store.account, self._pending_account
        return {group: sum(account.breakdown[group] for account in accounts) for group in accounts[0].breakdown}

    def memory_used(self) -> int:
        return self._fixed_account.total + self._store.account.total + self._pending_account.total

    def _reserve(self, rows: dict[str, int]) -> None:
        """Raises unless the store has room for the pending rows and these."""
        store = self._store
        needed = self._fixed_account.total + store.account.total + store.bytes_for(self._pending_rows)
        needed += store.bytes_for(rows)
        if needed > self._budget_bytes:
            raise OutOfBudget(self.memory_used(), needed, self._budget_bytes, self.memory_breakdown())
        if self.detections_seen + rows["detections"] > MOST_ROWS:
            raise InvalidAnnotation(f"an evaluator holds at most {MOST_ROWS:,} detections")

    @stage("update")
    def add(self, detections: Detections, targets: Targets | None, named: Batch | None) -> tuple[int, int]:
        """Take a batch, or raise and stay as before. Returns how many detections and images were accepted."""
        backend, matcher = self.backend, self._matcher
        batches = [batch for batch in (detections, targets, named) if batch is not None]
        status_words, status_arrays = new_statuses(backend, len(batches))
        intakes = [Intake(backend, batch, status) for batch, status in zip(batches, status_arrays, strict=True)]
        rows = {"detections": intakes[0].rows, "objects": 0 if targets is None else intakes[1].rows}
        self._reserve(rows)
        # A large batch is matched within this call, and the CPU has finished by its end. That spares a copy.
        intakes[0].outlasts_matching = intakes[0].rows > PENDING_ROWS and backend.device == "cpu"
        try:
            slot_images = self._images.claim(intakes)
            objects = None if targets is None else matcher.read_targets(intakes[1], slot_images[1])
            arrival = Arrival(matcher.read_detections(intakes[0], slot_images[0]), objects)
            words = backend.download(status_words)  # the one wait; a GPU is done with the caller's arrays after it
            statuses = [intake.check(row) for intake, row in zip(intakes, words, strict=True)]
            for part, status in zip(arrival, statuses, strict=False):
                if part is not None:
                    part.kept = len(part) - status.dropped_rows
            self._wide_scores |= bool(statuses[0].wide_scores)  # harmless if the update fails after all
            self._accept(arrival, rows)
        except BaseException:
            self._images.roll_back()
            raise
        images, repeats = self._images.commit(statuses)
        self.detections_seen += arrival.detections.kept
        self.duplicates_dropped += repeats
        self._images_seen = None
        return arrival.detections.kept, images

    def _accept(self, arrival: Arrival, rows: dict[str, int]) -> None:
        count = sum(rows.values())
        if not count:
            return
        if count + sum(self._pending_rows.values()) > PENDING_ROWS:
            self._match_pending()
        if not self._matcher.needs_pairs and count <= PENDING_ROWS:
            arrays = arrival.arrays()
            self._pending_account.add(arrays)
            if self.memory_used() <= self._budget_bytes:
                self._pending.append(arrival)
                self._pending_rows = {table: self._pending_rows[table] + rows[table] for table in rows}
                return
            self._pending_account.add(arrays, sign=-1)
        self._match_pending()
        self._match(arrival, rows)

    def _match_pending(self) -> None:
        if self._pending:
            detections = concatenate_rows(self.backend, [arrival.detections for arrival in self._pending])
            objects = [arrival.objects for arrival in self._pending if arrival.objects is not None]
            self._match(
                Arrival(detections, concatenate_rows(self.backend, objects) if objects else None), self._pending_rows
            )
            self._clear_pending()

    def _match(self, arrival: Arrival, rows: dict[str, int]) -> None:
        objects = self._objects
        if arrival.objects is not None:
            objects = self._matcher.sort_objects(arrival.objects, self._images.count, self._next_id["objects"])
        assert objects is not None
        tables = self._matcher.match(
            arrival.detections,
            objects,
            image_count=self._images.count,
            wide_scores=self._wide_scores,
            first_id=self._next_id["detections"],
            reserve_pairs=lambda pairs: self._reserve({**rows, "ious": pairs}),
        )
        self._store.append({**tables, "objects": objects.columns})
        self._next_id = {table: self._next_id[table] + rows[table] for table in rows}

    def images_seen(self) -> int:
        """Counted when asked for, which keeps it out of `add`."""
        if self._images_seen is None:
            marked = self.backend.zeros(self._images.count, np.uint32)
            for image in (*self._store.chunks("detections", "image"), *(a.detections["image"] for a in self._pending)):
                self.backend.launch("mark_images", len(image), image, marked)
            self._images_seen = int(np.count_nonzero(self.backend.download(marked)))
        return self._images_seen

    def submitted(self) -> NDArray[np.int32]:
        """The indices of the images given so far."""
        return self._images.submitted()

    def matches(self) -> Matches:
        self._match_pending()
        backend, plan = self.backend, self.plan
        tables = {table: self._store.whole(table) for table in self._schema}
        images, categories = plan.images, plan.categories
        if self._objects is not None:
            tables["objects"] = self._objects.columns
        if isinstance(self._images, ArrivingImages):
            images, places = self._images.in_id_order()
            if places is not None:
                for table in (tables["detections"], tables["objects"]):
                    table["image"] = relabel(backend, table["image"], np.arange(len(places)), places)
        if categories is None:
            labelled = [(table, name) for table in tables.values() for name in CATEGORY_COLUMNS if name in table]
            labels = distinct_labels(backend, [table[name] for table, name in labelled])
            categories = Ids(labels.tolist())
            for table, name in labelled:
                table[name] = relabel(backend, table[name], labels, np.arange(len(labels)))
        assert images is not None
        return Matches(backend, plan, self._matcher.grid, images, categories, tables, self._wide_scores)

    @stage("export")
    def export(self) -> Contents:
        """The state on the host. It may share memory with the store, whose arrays never change."""
        self._match_pending()
        ids = self._images.ids if isinstance(self._images, ArrivingImages) else None
        tables = {
            table: {name: self.backend.download(column) for name, column in self._store.whole(table).items()}
            for table in self._schema
        }
        images = self.submitted()
        return Contents(images, ids, *group_by_image(tables, images), self.duplicates_dropped)

    @stage("merge")
    def load(self, merge: Merge) -> None:
        """Fill an empty manager."""
        rows = {table: int(counts.sum()) for table, counts in merge.counts().items()}
        self._reserve(rows)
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

"""The way of a batch of detections into the store, and from there to the `Matches` that all results are made of."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend, Table
from gpucoco.backend.status import Note
from gpucoco.data.batches import Batch
from gpucoco.data.ids import Ids, id_array
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.geometry.base import GroundTruth
from gpucoco.instances.error_types import ErrorTyper
from gpucoco.instances.ground_truth import GroundTruthSorter
from gpucoco.instances.intake import Intake, image_lookup, read_slots
from gpucoco.instances.match import Matches, match
from gpucoco.instances.mistakes import Evidence
from gpucoco.instances.schema import CATEGORY_COLUMNS, LABEL_COLUMNS, store_schema
from gpucoco.spec import Spec, make_grid
from gpucoco.state.images import ImageRules
from gpucoco.state.labels import distinct_labels, relabel
from gpucoco.state.manager import State
from gpucoco.state.task import Task

if TYPE_CHECKING:
    from gpucoco.state.partial.format import PartialRules
    from gpucoco.state.partial.merge import Contents


class Progress(NamedTuple):
    evidence: Evidence  # Shared by an epoch's states, and added to by every match.
    next_ids: tuple[int, ...]  # The numbers of the next detection and of the next annotation.


class Instances(Task):
    side_tables = "detections", "objects"
    headings: Mapping[str | None, str] = {
        None: "cells",
        "score": "scores",
        "matched": "match_flags",
        "ignored": "match_flags",
    }

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self.backend = backend
        self.spec = spec
        params = spec.params
        self._grid = grid = spec.shared(backend, "grid", lambda: make_grid(backend, params))
        self._geometry = spec.geometry(backend, spec.for_geometry, 0.0 if params.retain_iou else grid.lowest_threshold)
        self._intake = Intake(backend, spec, self._geometry)
        self._error_typer = ErrorTyper(backend, spec, grid) if params.error_analysis else None
        geometries = [self._geometry, self._error_typer.geometry] if self._error_typer else [self._geometry]
        self._sorter = GroundTruthSorter(backend, spec, grid, geometries)

        self.schema = store_schema(
            criteria=grid.criterion_count,
            retain_iou=params.retain_iou,
            error_analysis=params.error_analysis,
            own_ground_truth=spec.dataset is None,
            lrp_areas=len(params.areas) * params.lrp,
        )
        if not params.retain_iou:  # Retained IoUs must be reserved by the update that brings them.
            self.pending_columns = [*map(operator.or_, LABEL_COLUMNS, self._geometry.pending_columns())]
        self.allows_non_finite = spec.non_finite == "false_positive"
        self.images = ImageRules(
            listed=spec.images,
            lookup=None if spec.images is None else image_lookup(backend, spec),
            wanted=params.image_ids,
            keep_first=spec.duplicates == "first",
            read_labels=_read_labels,
        )

    @property
    def partials(self) -> PartialRules:
        from gpucoco.instances.partials import InstancePartials

        return InstancePartials(self.spec)

    @cached_property
    def _dataset_truth(self) -> GroundTruth | None:
        """Prepared at first use, by when `device="auto"` has settled where."""
        dataset = self.spec.dataset
        if dataset is None:
            return None
        return self.spec.shared(self.backend, "ground truth", lambda: self._sorter.of_dataset(self._intake, dataset))

    def constant_arrays(self) -> Iterable[tuple[str, Array]]:
        return () if self._dataset_truth is None else self._dataset_truth.arrays()

    def start(self, contents: Contents | None) -> tuple[Progress, int]:
        evidence = Evidence(self.backend, self.spec)
        if contents is None:
            return Progress(evidence, (1, 1)), 0
        ids = [contents.tables.get(table, {}).get("id", np.empty(0)) for table in self.side_tables]
        score_bits = int(np.bitwise_or.reduce(contents.tables["detections"]["score"].view(np.uint64)))
        notes = Note.WIDE_SCORES if score_bits % 2**29 else 0  # A float32 leaves that many low bits at 0.
        return Progress(evidence, tuple(int(own.max(initial=0)) + 1 for own in ids)), notes

    def save_progress(self, progress: Progress) -> Any:
        return progress.evidence.saved()

    def restore_progress(self, progress: Progress, saved: Any) -> None:
        progress.evidence.restore(saved)

    def read(
        self,
        progress: Progress,
        sides: Sequence[BatchReader],
        slot_images: Sequence[Array],
        destinations: Sequence[DeviceBatch] | None,
        never_wait: bool,
    ) -> tuple[list[DeviceBatch], Later | None]:
        progress.evidence.box_formats = sides[0].batch.box_format, sides[1].batch.box_format if sides[1:] else None
        return self._intake.read(sides, slot_images, destinations, self._dataset_truth, never_wait=never_wait)

    def can_defer(self, batch: Batch) -> bool:
        return not self.spec.params.retain_iou and self._geometry.can_defer(batch)

    def scores_without_waiting(self, sides: Sequence[DeviceBatch]) -> bool:
        return self._geometry.measures_without_waiting(sides[0].kept, self._dataset_truth or sides[1])

    def demote_non_finite(self, predictions: DeviceBatch, rows: int) -> int:
        return self._intake.demote_non_finite(predictions, rows)

    def score(
        self,
        progress: Progress,
        sides: Sequence[DeviceBatch],
        *,
        image_count: int,
        notes: int,
        reserve: Callable[[Mapping[str, int]], None],
    ) -> tuple[Mapping[str, Table], Progress]:
        detections, *targets = sides
        first_detection, first_target = progress.next_ids
        ground_truth = self._dataset_truth or self._sorter.sort(targets[0], image_count, first_target)
        matched = match(
            self.spec,
            self._geometry,
            self._grid,
            detections,
            ground_truth,
            image_count=image_count,
            wide_scores=bool(notes & Note.WIDE_SCORES),
            first_id=first_detection,
            reserve_pairs=lambda pairs: reserve({"ious": pairs}),
        )
        if self._error_typer:
            matched.tables["detections"] |= self._error_typer.columns(detections, ground_truth, matched)
        progress.evidence.inspect(self._geometry, detections, matched, ground_truth)
        target_rows = sum(len(side.columns["image"]) for side in targets)
        next_ids = first_detection + len(detections.columns["image"]), first_target + target_rows
        return {**matched.tables, "objects": ground_truth.columns}, progress._replace(next_ids=next_ids)

    def matches(self, state: State) -> Matches:
        """The state must be all in the store, and joined."""
        backend = self.backend
        spec = self.spec
        tables = state.store.tables()
        if self._dataset_truth is not None:
            tables["objects"] = self._dataset_truth.columns
        images = spec.images
        if images is None:
            ids = state.images.ids(state.image_mark)
            images = Ids(ids or range(state.image_mark))
            if ids:  # Ties are broken in the order of the ids, so the rows are renumbered from the order of arrival.
                indexed = [(tables[table], "image") for table in self.side_tables]
                relabel(backend, indexed, np.arange(len(ids)), images.find(id_array(ids)))
        categories = spec.categories
        if categories is None:
            labelled = [(table, name) for table in tables.values() for name in CATEGORY_COLUMNS if name in table]
            labels = distinct_labels(backend, [table[name] for table, name in labelled])
            categories = Ids(labels.tolist())
            relabel(backend, labelled, labels, np.arange(len(labels)))
        wide_scores = bool(state.totals.notes & Note.WIDE_SCORES)
        ious = tables.get("ious", {})
        return Matches(
            backend, spec, self._grid, images, categories, tables["detections"], tables["objects"], ious, wide_scores
        )


def _read_labels(targets: BatchReader) -> list[Any]:
    reader = BatchReader(targets.backend, targets.batch)  # It has a status of its own, which is not read.
    read = read_slots(reader)
    return reader.backend.download_all([read["image"], read["category"]])

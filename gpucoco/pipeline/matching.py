"""From checked batches to rows of the store: rank, find candidates, match."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpucoco.backend import MOST_ROWS, Array, Backend, index_key, score_key
from gpucoco.backend.arrays import ABSENT
from gpucoco.data.batches import Targets
from gpucoco.pipeline.geometry import geometry_for
from gpucoco.pipeline.geometry.base import Candidates, Geometry
from gpucoco.pipeline.grid import iou_floors, make_grid, with_one_lane
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.lvis import federate
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows, Table
from gpucoco.profiling import stage

BACKGROUND_IOU = 0.1  # TIDE's: a detection that overlaps no object more than this is on the background


class Spans(NamedTuple):
    """int32 [N] each: the run of objects that each ranked detection might match."""

    first: Array
    length: Array


class Matching(NamedTuple):
    """`struct Matching` of matching.cu."""

    rows: int
    rank: Array
    span_first: Array
    span_length: Array
    taken: Array
    matched: Array
    ignored: Array
    partner: Array | None
    partner_lane: int


def objects_struct(objects: Rows) -> tuple[Any, ...]:
    """`struct Objects` of cells.cuh."""
    return (len(objects), *(objects[name] for name in ("image", "category", "box", "flags", "size")))


class Matcher:
    """The stages that run on each batch, for one plan on one device."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self.backend, self.plan = backend, plan
        self.grid = plan.shared(backend, "grid", lambda: make_grid(backend, plan.params))
        self.geometry = geometry_for(backend, plan)
        self._detection_categories = plan.shared(
            backend,
            "categories",
            lambda: plan.category_lookup(backend, plan.label_map),
            plan.label_map,
            plan.unknown_categories,
        )
        self._target_categories = plan.category_lookup(backend, None)
        self.needs_pairs = plan.params.retain_iou or not self.geometry.is_box_iou

    @stage("intake")
    def read_detections(self, intake: Intake, slot_image: Array) -> Rows:
        labels, image, category = intake.labels(slot_image, self._detection_categories)
        score = self.backend.empty(intake.rows, np.float64)
        self.backend.launch("intake_detections", intake.rows, labels, intake.column("scores"), score, intake.status)
        return self.read_geometry(intake, Rows({"image": image, "category": category, "score": score}))

    @stage("intake")
    def read_targets(self, intake: Intake, slot_image: Array) -> Rows:
        labels, image, category = intake.labels(slot_image, self._target_categories)
        flags = self.backend.empty(intake.rows, np.uint8)
        crowd = intake.optional_column("iscrowd")
        ignore = intake.optional_column("ignore") if self.plan.params.honor_ignore else ABSENT
        self.backend.launch("intake_objects", intake.rows, labels, crowd, ignore, flags, intake.status)
        return self.read_geometry(intake, Rows({"image": image, "category": category, "flags": flags}))

    def read_geometry(self, intake: Intake, rows: Rows) -> Rows:
        self.geometry.read(intake, rows)
        batch = intake.batch
        if batch.areas is not None and (isinstance(batch, Targets) or self.plan.params.detection_area is None):
            self.backend.launch(
                "intake_areas", intake.rows, intake.column("areas"), rows["image"], rows["area"], intake.status
            )
        return rows

    @stage("prepare ground truth")
    def sort_objects(self, given: Rows, image_count: int, first_id: int) -> Rows:
        """The kept objects by image and category, with `size`, and with `id` counting from `first_id` as given."""
        backend = self.backend
        keys = [index_key(given["image"], image_count), index_key(given["category"], self.plan.category_count)]
        order = backend.order(keys, len(given))[: given.kept]
        columns = {name: backend.take(column, order) for name, column in given.columns.items()}
        columns["size"] = backend.empty(given.kept, np.uint16)
        backend.launch("classify_objects", given.kept, columns["area"], columns["flags"], self.grid, columns["size"])
        columns["id"] = self._number(order, first_id)
        return Rows(columns, given.kept, given.pools)

    def _number(self, order: Array, first_id: int) -> Array:
        ids = self.backend.empty(len(order), np.int64)
        self.backend.launch("number_rows", len(order), order, first_id, ids)
        return ids

    @stage("rank")
    def _rank(self, given: Rows, objects: Rows, image_count: int, wide_scores: bool) -> tuple[Array, Table]:
        backend, use_cats = self.backend, self.plan.params.use_cats
        image, score = index_key(given["image"], image_count), score_key(given["score"], wide_scores)
        if self.plan.lvis:
            given = federate(backend, self.plan, given, [image, score], objects)
        category = index_key(given["category"], self.plan.category_count)
        # Without categories, the reference lists an image's detections category by category, which decides ties.
        order = backend.order([image, category, score] if use_cats else [image, score, category], len(given))
        order = order[: given.kept]
        return order, self._in_order(given, order, use_cats)

    def _in_order(self, given: Rows, order: Array, use_cats: bool) -> Table:
        backend = self.backend
        dtypes = {"image": np.int32, "category": np.int32, "score": np.float64, "rank": np.int32, "size": np.uint16}
        ranked = {name: backend.empty(given.kept, dtype) for name, dtype in dtypes.items()}
        columns = tuple(given[name] for name in ("image", "category", "score", "area"))
        backend.launch("rank_detections", given.kept, columns, order, use_cats, self.grid, tuple(ranked.values()))
        return ranked

    @stage("candidates")
    def _find_spans(
        self, given: Rows, order: Array, ranked: Table, objects: Rows, use_cats: bool, cap: int, floor: float
    ) -> Spans:
        spans = Spans(self.backend.empty(given.kept, np.int32), self.backend.empty(given.kept, np.int32))
        self.backend.launch(
            "find_spans",
            given.kept,
            *(tuple(ranked.values()), order, given.boxes, objects_struct(objects)),
            *(use_cats, cap, floor, *spans),
            cost=4,
        )
        return spans

    @stage("similarity")
    def _measure(
        self,
        geometry: Geometry,
        given: Rows,
        order: Array,
        spans: Spans,
        objects: Rows,
        reserve_pairs: Callable[[int], object],
    ) -> tuple[Array, Array]:
        backend = self.backend
        offsets = backend.offsets(spans.length)
        count = int(backend.download(offsets[-1:])[0])
        reserve_pairs(count)
        return offsets, geometry.measure(Candidates(order, spans.first, offsets, count), given, objects)

    @stage("match")
    def match(
        self,
        given: Rows,
        objects: Rows,
        *,
        image_count: int,
        wide_scores: bool,
        first_id: int,
        reserve_pairs: Callable[[int], object],
    ) -> dict[str, Table]:
        """New rows for the store's tables, by image, cell and rank. Rows beyond the largest cap match nothing.

        `reserve_pairs` is told the number of pairs before they are allocated, and may raise.
        """
        backend, grid, params, count = self.backend, self.grid, self.plan.params, given.kept
        order, ranked = self._rank(given, objects, image_count, wide_scores)
        floor = self.geometry.box_floor()
        spans = self._find_spans(given, order, ranked, objects, params.use_cats, self.plan.cell_cap, floor)
        matching = self._new_matching(ranked, spans, objects, with_partners=params.retain_iou)
        tables = {"detections": {**ranked, "matched": matching.matched, "ignored": matching.ignored}}
        if self.needs_pairs:
            offsets, similarity = self._measure(self.geometry, given, order, spans, objects, reserve_pairs)
            backend.launch("match_pairs", count, matching, objects_struct(objects), grid, offsets, similarity, cost=4)
        else:
            backend.launch("match_boxes", count, matching, objects_struct(objects), grid, order, given.boxes, cost=4)
        if params.error_analysis:
            keys = [index_key(ranked["image"], image_count), score_key(ranked["score"], wide_scores)]
            tables["detections"] |= self._diagnose(given, order, ranked, matching, objects, backend.order(keys, count))
        if matching.partner is not None:
            tables["ious"] = {"iou": similarity}
            tables["detections"] |= {
                "id": self._number(order, first_id),
                "area": backend.take(given["area"], order),
                "box": backend.take(given["box"], order),
                "pairs": spans.length,
                "partner": matching.partner,
            }
        return tables

    def _new_matching(self, ranked: Table, spans: Spans, objects: Rows, *, with_partners: bool) -> Matching:
        backend, count = self.backend, len(spans.first)
        matched, ignored = (backend.zeros((count, self.grid.flag_bytes), np.uint8) for _ in range(2))
        partner = backend.zeros(count, np.int32) if with_partners else None
        taken = backend.zeros((len(objects), self.grid.words), np.uint64)
        return Matching(count, ranked["rank"], *spans, taken, matched, ignored, partner, self.plan.main_lane)

    @stage("diagnose")
    def _diagnose(
        self, given: Rows, order: Array, ranked: Table, within: Matching, objects: Rows, by_score: Array
    ) -> Table:
        """The error analysis' columns. `by_score` lists the ranked rows by image and descending score."""
        backend, plan, grid, count = self.backend, self.plan, self.grid, given.kept
        foreground = float(iou_floors(plan.params)[plan.main_lane % grid.thresholds])
        background = min(BACKGROUND_IOU, foreground)
        # A geometry need not measure below its plan's lowest threshold.
        loose = replace(plan.params, iou_thresholds=[background], retain_iou=False)
        geometry = geometry_for(backend, replace(plan, params=loose))
        order = backend.take(order, by_score)
        in_image = self._in_order(given, order, use_cats=False)
        spans = self._find_spans(given, order, in_image, objects, False, MOST_ROWS, geometry.box_floor())
        set_aside = len(plan.categories or ()) if plan.lvis else 2**32  # which no label equals
        suspects = (by_score, ranked["category"], ranked["rank"], within.matched, within.ignored)
        suspects_struct = (*suspects, plan.cell_cap, set_aside, *spans)
        backend.launch("empty_unscored_spans", count, suspects_struct)
        offsets, similarity = self._measure(geometry, given, order, spans, objects, reserve_pairs=lambda _: None)
        across, listed = self._new_matching(in_image, spans, objects, with_partners=True), objects_struct(objects)
        one_lane = plan.shared(backend, "main lane", lambda: with_one_lane(backend, grid, plan.main_lane, foreground))
        backend.launch("match_pairs", count, across, listed, one_lane, offsets, similarity, cost=4)

        dtypes = {"diagnosis": np.uint8, "blamed_category": np.int32, "paired_category": np.int32}
        columns = {name: backend.empty(count, dtype) for name, dtype in dtypes.items()}
        evidence = (offsets, similarity, across.partner, within.taken, objects["id"], plan.main_lane)
        claims = backend.empty(count, np.int32), backend.zeros(len(objects), np.uint64)
        backend.launch(
            "diagnose_detections",
            count,
            *(suspects_struct, (*evidence, foreground, background), listed, grid, tuple(columns.values()), *claims),
            cost=4,
        )
        backend.launch("mark_fixable", count, by_score, *claims, columns["diagnosis"])
        return columns

"""From checked batches to rows of the store: rank, find candidates, match."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gpucoco.backend import Array, Backend, index_key, score_key
from gpucoco.backend.arrays import ABSENT
from gpucoco.data.batches import Targets
from gpucoco.pipeline.candidates import Pairs, find_spans, measure_pairs
from gpucoco.pipeline.diagnosis import Diagnostician
from gpucoco.pipeline.faults import PERSON_SHARE_OF_BOX
from gpucoco.pipeline.geometry import geometry_for
from gpucoco.pipeline.geometry.boxes import Boxes
from gpucoco.pipeline.greedy import match_greedily
from gpucoco.pipeline.grid import iou_floors, make_grid
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.lookup import Lookup
from gpucoco.pipeline.lvis import federate
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import BoxIous, Rows, SpatialIndex, Table
from gpucoco.pipeline.spatial_index import index_cells
from gpucoco.profiling import stage

_MATCHING_NOTHING = {"box": 0.0, "mask": 0.0, "points": 1e30}  # These are an empty box, an empty mask and far points.


class Matcher:
    """The stages that run on each batch, for one plan on one device."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self.backend, self.plan = backend, plan
        self.grid = plan.shared(backend, "grid", lambda: make_grid(backend, plan.params))
        floor = 0.0 if plan.params.retain_iou else min(iou_floors(plan.params))
        self.geometry = geometry_for(backend, plan, floor)
        self._diagnostician = Diagnostician(backend, plan, self.grid) if plan.params.error_analysis else None
        self._detection_categories = plan.shared(
            backend,
            "categories",
            lambda: plan.category_lookup(backend, plan.label_map),
            plan.label_map,
            plan.unknown_categories,
        )
        self.needs_pairs = plan.params.retain_iou or not self.geometry.is_box_iou
        self.reads_only_boxes = isinstance(self.geometry, Boxes) and not self.needs_pairs

    @functools.cached_property
    def _target_categories(self) -> Lookup:
        return self.plan.category_lookup(self.backend, None)

    @stage("intake")
    def read_batch(self, sides: list[Intake], slot_images: list[Array], places: list[Rows] | None) -> list[Rows]:
        """The rows of the detections, and of the targets if there are any. They are written to `places` if given."""
        backend = self.backend
        found = sides[0]
        read = [places[0] if places else found.new_rows(slot_images[0], "score", np.float64)]
        if len(sides) > 1:
            truth = sides[1]
            read.append(places[1] if places else truth.new_rows(slot_images[1], "flags", np.uint8))
            labels = truth.labels(slot_images[1], self._target_categories, read[1])
            crowd = truth.optional_column("iscrowd")
            ignore = truth.optional_column("ignore") if self.plan.params.honor_ignore else ABSENT
            backend.launch("intake_objects", truth.rows, labels, crowd, ignore, read[1]["flags"], truth.status)
            self.read_geometry(truth, read[1])
        labels = found.labels(slot_images[0], self._detection_categories, read[0])
        backend.launch("intake_detections", found.rows, labels, found.column("scores"), read[0]["score"], found.status)
        self.read_geometry(found, read[0])
        return read

    def read_geometry(self, intake: Intake, rows: Rows) -> None:
        self.geometry.read(intake, rows)
        plan = self.plan
        is_truth = isinstance(intake.batch, Targets)
        share = PERSON_SHARE_OF_BOX if is_truth and plan.params.iou_type == "keypoints" else 1.0
        is_given = intake.batch.areas is not None and (is_truth or plan.params.detection_area is None)
        if is_given or share != 1:
            # A dataset has settled for all its annotations at once whether -1 is a placeholder.
            rule = (
                -1.0 if is_truth and plan.dataset is None else np.nan,
                np.nan if plan.strict and share != 1 else share,
            )
            outputs = rows.first, rows["image"], rows["area"], intake.status
            self.backend.launch("intake_areas", intake.rows, intake.optional_column("areas"), rule, *outputs)

    def demote_non_finite(self, rows: Rows, count: int) -> int:
        """Makes a false positive of each of a batch's detections that is not finite, and says how many. It waits."""
        backend = self.backend
        columns = {name: column[rows.first : rows.first + count] for name, column in rows.columns.items()}
        flags = backend.zeros(count, np.uint8)
        for column in columns.values():
            if column.dtype == np.float64:
                backend.launch("flag_non_finite", count, columns["image"], column, column.row_bytes // 8, flags)
        for name in _MATCHING_NOTHING.keys() & columns.keys():
            column = columns[name]
            backend.launch("blank_flagged", count, flags, column, column.row_bytes // 8, _MATCHING_NOTHING[name])
        backend.launch("demote_flagged", count, flags, columns["score"], columns["area"])
        return int(np.count_nonzero(backend.download(flags)))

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
        objects = Rows(columns, given.kept, dict(given.pools))
        index = index_cells(backend, objects, self.geometry.bounds(objects), use_cats=self.plan.params.use_cats)
        objects.pools |= index.as_pools("cells")
        if self._diagnostician:
            objects.pools |= self._diagnostician.index_images(objects)
        return objects

    def _number(self, order: Array, first_id: int) -> Array:
        ids = self.backend.empty(len(order), np.int64)
        self.backend.launch("number_rows", len(order), order, first_id, ids)
        return ids

    @stage("rank")
    def _rank(self, given: Rows, order: Array) -> Table:
        backend, use_cats = self.backend, self.plan.params.use_cats
        dtypes = {"image": np.int32, "category": np.int32, "score": np.float64, "rank": np.int32, "size": np.uint16}
        ranked = {name: backend.empty(given.kept, dtype) for name, dtype in dtypes.items()}
        columns = given["image"], given["category"], given["score"], given["area"]
        backend.launch("rank_detections", given.kept, columns, order, use_cats, self.grid, tuple(ranked.values()))
        return ranked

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
    ) -> tuple[dict[str, Table], Array]:
        """New rows for the store's tables, by image, cell and rank, and the given row of each.

        Rows beyond the largest cap match nothing.
        `reserve_pairs` is told the number of pairs before they are allocated, and may raise.
        """
        backend, plan, params = self.backend, self.plan, self.plan.params
        image, score = index_key(given["image"], image_count), score_key(given["score"], wide_scores)
        scored = federate(backend, plan, given, [image, score], objects) if plan.lvis else given
        category = index_key(scored["category"], plan.category_count)
        # Without categories, the reference lists an image's detections category by category, which decides ties.
        in_cells, in_images = [image, category, score], [image, score, category]
        order = backend.order(in_cells if params.use_cats else in_images, len(given))[: given.kept]
        ranked = self._rank(scored, order)
        ious = BoxIous(order, given["box"], SpatialIndex.in_pools(objects, "cells"))
        floor = self.geometry.box_floor()
        spans = find_spans(backend, ranked, ious, objects, use_cats=params.use_cats, cap=plan.cell_cap, floor=floor)
        pairs: Pairs | None = None
        if self.needs_pairs:
            pairs, spans = measure_pairs(self.geometry, given, ious, spans, objects, reserve_pairs)
        partner_lane = plan.main_lane if params.retain_iou else None
        source = ious if pairs is None or self.geometry.is_box_iou else pairs
        matching = match_greedily(backend, self.grid, ranked["rank"], spans, objects, source, partner_lane)
        ranked |= {"matched": matching.matched, "ignored": matching.ignored}
        if self._diagnostician:
            by_score = backend.order(in_images, len(given))[: given.kept]
            ranked |= self._diagnostician.diagnose(given, order, by_score, ranked, objects, matching.taken)
        if pairs is None or matching.partner is None:
            return {"detections": ranked}, order
        backend.launch("number_partners_in_cells", len(order), spans.first, matching.partner)
        ranked |= {
            "id": self._number(order, first_id),
            "area": backend.take(given["area"], order),
            "box": backend.take(given["box"], order),
            "pairs": spans.length,
            "partner": matching.partner,
        }
        return {"detections": ranked, "ious": {"iou": pairs.similarity}}, order

"""Matches a batch again across classes, and gives each detection its error type, for `Params(error_analysis=True)`."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import MOST_ROWS, Array, Backend
from gpucoco.pipeline.candidates import Pairs, Spans, find_spans, measure_pairs
from gpucoco.pipeline.geometry import geometry_for
from gpucoco.pipeline.greedy import match_greedily
from gpucoco.pipeline.grid import Grid, iou_floors, with_one_lane
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import BoxIous, Rows, SpatialIndex, Table, objects_struct, stored_struct
from gpucoco.pipeline.spatial_index import index_cells
from gpucoco.profiling import stage

BACKGROUND_IOU = 0.1  # TIDE's: a detection that overlaps no object more than this is on the background


class Diagnostician:
    def __init__(self, backend: Backend, plan: Plan, grid: Grid) -> None:
        self._backend, self._plan, self._grid = backend, plan, grid
        self._foreground = iou_floors(plan.params)[plan.main_lane % grid.thresholds]
        self._background = min(BACKGROUND_IOU, self._foreground)
        self._one_lane = plan.shared(
            backend, "main lane", lambda: with_one_lane(backend, grid, plan.main_lane, self._foreground, plan.params)
        )
        self._geometry = geometry_for(backend, plan, floor=self._background)

    def index_images(self, objects: Rows) -> Table:
        """The pools that `diagnose` needs among the sorted objects: a spatial index across each image's classes."""
        return index_cells(self._backend, objects, self._geometry.bounds(objects), use_cats=False).as_pools("images")

    @stage("diagnose")
    def diagnose(self, given: Rows, order: Array, by_score: Array, ranked: Table, objects: Rows, taken: Array) -> Table:
        """The error analysis' columns for the `ranked` rows, whose matching has left the objects `taken`.

        `order` lists the given rows as they were ranked, and `by_score` by image and descending score.
        """
        backend, plan, geometry, count = self._backend, self._plan, self._geometry, len(order)
        ious = BoxIous(by_score, given["box"], SpatialIndex.in_pools(objects, "images"))
        floor = 0.0 if geometry.is_box_iou else geometry.box_floor()  # for boxes a wide span costs nothing
        spans = find_spans(backend, ranked, ious, objects, use_cats=False, cap=MOST_ROWS, floor=floor)
        row, rank, blamed = (backend.empty(count, np.int32) for _ in range(3))
        ranked_row = backend.empty(len(given), np.int32)
        set_aside = len(plan.categories or ()) if plan.lvis else 2**32  # which no label equals
        suspects = stored_struct(ranked), row, plan.cell_cap, set_aside
        backend.launch("invert_order", count, order, ranked_row)
        backend.launch("line_up_suspects", count, (*suspects, *spans), by_score, ranked_row, rank)

        source: BoxIous | Pairs = ious
        if not geometry.is_box_iou:
            source, spans = measure_pairs(geometry, given, ious, spans, objects)
        dtypes = {"diagnosis": np.uint8, "blamed_category": np.int32, "paired_category": np.int32}
        columns = {name: backend.empty(count, dtype) for name, dtype in dtypes.items()}
        evidence = taken, objects["id"], plan.main_lane, self._foreground, self._background
        case = (*suspects, *spans), evidence, objects_struct(objects), self._grid
        narrowed = Spans(backend.empty(count, np.int32), spans.length)
        out = *columns.values(), blamed, narrowed.first, backend.zeros(len(objects), np.uint64)
        kernel = "diagnose_boxes" if geometry.is_box_iou else "diagnose_pairs"
        backend.launch(kernel, count, *case, source, out, cost=4)
        partner = match_greedily(backend, self._one_lane, rank, narrowed, objects, source, partner_lane=0).partner
        backend.launch("name_objects", count, *case, partner, out)
        backend.launch("mark_fixable", len(objects), row, out)
        return columns

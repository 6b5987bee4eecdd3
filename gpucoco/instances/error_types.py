"""An optional part of stage 3: matches a batch again across classes, and gives each detection its TIDE error type."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import MOST_ROWS, Backend, Packed, Table
from gpucoco.data.reader import DeviceBatch
from gpucoco.geometry.base import GroundTruth
from gpucoco.instances.match import MatchedBatch, find_spans, match_greedily
from gpucoco.profiling import stage
from gpucoco.spec import Spec, make_grid

BACKGROUND_IOU = 0.1  # In TIDE, a detection that overlaps no GT more than this is on the background.
_COLUMNS = {"diagnosis": np.uint8, "blamed_category": np.int32, "paired_category": np.int32, "finder_score": np.float64}


class ErrorTyper:
    """Gives each detection its TIDE error type while it is matched, for one `Spec` on one device."""

    def __init__(self, backend: Backend, spec: Spec, grid: Packed) -> None:
        self._backend = backend
        self._spec = spec
        self._grid = grid
        self._main_only = spec.shared(
            backend, "main grid", lambda: make_grid(backend, spec.params, spec.main_criterion)
        )
        self.geometry = spec.geometry(backend, spec.for_geometry, min(BACKGROUND_IOU, self._main_only.lowest_threshold))

    @stage("diagnose")
    def columns(self, detections: DeviceBatch, ground_truth: GroundTruth, matched: MatchedBatch) -> Table:
        """The error analysis' columns for a batch's new rows."""
        backend = self._backend
        spec = self._spec
        geometry = self.geometry
        ranked = matched.tables["detections"]
        count = detections.kept
        given_rows = len(detections.columns["image"])
        by_score = backend.order(matched.across_categories, given_rows)[:count]
        boxes = geometry.scored_boxes(detections.columns["box"])
        ious = backend.pack("BoxIous", order=by_score, boxes=boxes, index=ground_truth.indexes[1])
        threshold = geometry.diagnosing_threshold()
        spans = find_spans(backend, ranked, ious, ground_truth, use_cats=False, cap=MOST_ROWS, threshold=threshold)
        row = backend.empty(count, np.int32)
        ranked_row = backend.empty(given_rows, np.int32)
        set_aside = 2**32 if spec.set_aside is None else spec.set_aside  # No label is that.
        listed = {"ranked": ranked, "row": row, "cap": spec.cell_cap, "set_aside": set_aside}
        backend.launch("invert_order", count, order=matched.order, inverse=ranked_row)
        backend.launch(
            "list_by_score",
            count,
            detections=listed | spans,
            by_score=by_score,
            ranked_row=ranked_row,
        )

        similarities = geometry.similarities(detections, ground_truth, ious, spans)
        spans = similarities.spans
        columns = {name: backend.empty(count, dtype) for name, dtype in _COLUMNS.items()}
        out = columns | {name: backend.empty(count, np.int32) for name in ("blamed", "narrowed_first")}
        out["first_claim"] = backend.zeros(ground_truth.struct.count, np.uint64)
        rules = {
            "gt_id": ground_truth.columns["id"],
            "criterion": spec.main_criterion,
            "foreground": self._main_only.lowest_threshold,
            "background": geometry.threshold,
        }
        shared = {
            "detections": listed | spans,
            "rules": rules,
            "ground_truth": ground_truth.struct,
            "grid": self._grid,
            "out": out,
        }
        backend.launch(f"diagnose_{similarities.form}", count, **shared, similarities=similarities.struct, cost=4)
        narrowed = similarities._replace(spans=spans | {"span_first": out["narrowed_first"]})
        across = match_greedily(backend, self._main_only, ground_truth.struct, narrowed, 0, with_partners=True)
        backend.launch("name_categories", count, **shared, partner=across["partner"])
        backend.launch(
            "mark_fixable",
            ground_truth.struct.count,
            row=row,
            gt_matched_by=matched.gt_matched_by,
            score=ranked["score"],
            out=out,
        )
        return columns

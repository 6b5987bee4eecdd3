"""Pascal VOC. With oriented boxes these are DOTA's rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Packed, Table
from gpucoco.protocols.coco import Figure
from gpucoco.protocols.uncapped import Uncapped

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params
    from gpucoco.stages.accumulate import Tracer


class Voc07(Uncapped):
    """A detection may take only its most similar GT. AP is the mean precision at 11 recall points."""

    name = "voc07"
    always_honors_ignore = True
    dataset_fields = ("ignore",)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"iou_thresholds": (0.5,), "recall_thresholds": np.linspace(0, 1, 11)}

    def treat(self, has: Callable[[str], NDArray[np.bool_]]) -> dict[str, NDArray[np.bool_]]:
        """A difficult GT excuses any number of detections. Converters to COCO's format write it as a crowd."""
        difficult = has("HAS_IGNORE") | has("IS_CROWD") | has("HAS_NO_KEYPOINTS")
        return {"IGNORED": difficult, "REUSABLE": difficult}

    def scored_boxes(self, backend: Backend, config: Config, boxes: Array) -> Array:
        """Both corners of a plain box are pixels that belong to it."""
        if not config.geometry.is_box_iou:
            return boxes
        inclusive = backend.empty(boxes.shape, np.float64)
        backend.launch("include_last_pixels", len(boxes), boxes=boxes, inclusive=inclusive)
        return inclusive

    def eligible(self, backend: Backend, grid: Packed, spans: Table, gts: Packed, similarities: Packed) -> Table:
        count = len(spans["span_length"])
        nearest = {name: backend.empty(count, np.int32) for name in ("span_first", "span_length")}
        backend.launch(
            "keep_nearest_box" if similarities.struct == "BoxIous" else "keep_nearest_pair",
            count,
            spans=spans,
            ground_truth=gts,
            threshold=grid.lowest_threshold,
            similarities=similarities,
            nearest=nearest,
        )
        return nearest

    def figures(self, params: Params, caps: tuple[int, ...], strict: bool) -> list[Figure]:
        """There is an AP at each threshold, and with several thresholds their mean comes first."""
        by_iou = [Figure(f"AP{100 * iou:g}", "AP", caps[-1], iou=iou) for iou in params.iou_thresholds]
        return [Figure("AP", "AP", caps[-1]), *by_iou] if len(by_iou) > 1 else by_iou


class Voc(Voc07):
    """From 2010 on, AP is the whole area under the envelope. The recall points serve only to show the curve."""

    name = "voc"
    averages_points = False

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"recall_thresholds": np.linspace(0, 1, 101)}

    def ap_terms(self, tracer: Tracer, traced: range, params: Params) -> Array:
        backend = tracer.backend
        hits = tracer.hits
        curves = hits.thresholds * len(traced)
        envelopes = backend.pack(
            "Envelopes",
            hits=hits,
            columns=tracer.columns,
            before=tracer.before,
            count=len(traced),
            first=traced.start,
            step=traced.step,
            peaks=backend.empty((hits.chunk_count, curves), np.float64),
            sums=backend.zeros((hits.thresholds, tracer.categories, len(traced), 2), np.uint64),
        )
        areas = backend.empty((hits.thresholds, 1, tracer.categories, len(traced)), np.float64)
        cost = 4 + len(hits.score) // (hits.chunk_count + 1)
        backend.launch("find_peaks", hits.chunk_count * curves, envelopes=envelopes, cost=cost)
        backend.launch("carry_peaks", tracer.categories * curves, envelopes=envelopes, cost=4)
        backend.launch("sum_envelopes", hits.chunk_count * curves, envelopes=envelopes, cost=cost)
        backend.launch("finish_envelopes", tracer.categories * curves, envelopes=envelopes, areas=areas)
        return areas

"""The figures of Ultralytics' validator, as release 8.4.190 behaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Table
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidConfig
from gpucoco.protocols.coco import Figure
from gpucoco.protocols.uncapped import Uncapped

if TYPE_CHECKING:
    from gpucoco.params import Params
    from gpucoco.stages.accumulate import Ranking, Tracer

_SCORE_SAMPLES = enum("ScoreSampling")["SCORE_SAMPLES"]


class Ultralytics(Uncapped):
    """Matching is COCO's but for ties. AP is a trapezoid, and precision and recall are those of the best mean F1."""

    name = "ultralytics"
    averages_points = False
    reads_num_keypoints = False
    reads_pose_areas = False

    def treat(self, has: Callable[[str], NDArray[np.bool_]]) -> dict[str, NDArray[np.bool_]]:
        """Its labels leave crowds out. A pose without labelled keypoints is a GT that cannot be found."""
        return {
            "IGNORED": has("IS_CROWD") | has("HAS_IGNORE"),
            "UNMATCHABLE": has("IS_CROWD") | has("HAS_NO_KEYPOINTS"),
        }

    def recall_points(self, params: Params) -> NDArray[np.float64]:
        """Its curve has, at each point, the best precision at any recall that lies strictly above."""
        return np.nextafter(params.recall_thresholds, np.inf)

    def ap_terms(self, tracer: Tracer, traced: range, params: Params) -> Array:
        backend = tracer.backend
        ascending = np.argsort(params.recall_thresholds, kind="stable")
        steps = np.diff(np.array(params.recall_thresholds)[ascending])
        weights = np.empty(len(ascending))
        weights[ascending] = (np.append(steps, 0) + np.append(0, steps)) / 2
        precision = tracer.trace(traced)["precision"]
        thresholds, points, categories, columns = precision.shape
        areas = backend.empty((thresholds, 1, categories, columns), np.float64)
        backend.launch(
            "weigh_points",
            thresholds * categories * columns,
            precision=precision,
            weights=backend.upload(weights),
            points=points,
            curves=categories * columns,
            areas=areas,
            cost=points // 4 + 1,
        )
        return areas

    def score_curves(self, ranking: Ranking, image_weight: Array | None, gt_counts: Array) -> Table:
        matches = ranking.matches
        backend = matches.backend
        blocks = len(ranking.order) // 64 + 1
        marks = {name: backend.empty(blocks, np.uint64) for name in ("found", "counted")}
        counts = {name: backend.empty(blocks, np.uint8) for name in ("found_count", "counted_count")}
        backend.launch(
            "mark_outcomes",
            blocks,
            order=ranking.order,
            count=len(ranking.order),
            tags=ranking.tags,
            tag_bytes=ranking.tags.shape[1],
            caps=len(ranking.caps),
            rows=matches.detections,
            image_weight=image_weight,
            grid=matches.grid,
            criterion=matches.config.main_criterion,
            **marks,
            **counts,
            cost=64,
        )
        classes = len(ranking.category_ids)
        curves = {name: backend.empty((classes, _SCORE_SAMPLES), np.float64) for name in ("precision", "recall")}
        backend.launch(
            "sample_by_score",
            classes * _SCORE_SAMPLES,
            order=ranking.order,
            starts=ranking.starts,
            score=matches.detections["score"],
            **{name: {"words": marks[name], "before": backend.offsets(counts[f"{name}_count"])} for name in marks},
            gt_counts=gt_counts,
            area_count=matches.grid.area_count,
            area=matches.config.main_area,
            curves=curves,
            cost=32,
        )
        return curves

    def class_figures(self, ranking: Ranking, image_weight: Array | None, gt_counts: Array) -> Table:
        backend = ranking.matches.backend
        classes = len(ranking.category_ids)
        curves = self.score_curves(ranking, image_weight, gt_counts)
        mean_f1, smoothed = (backend.empty(_SCORE_SAMPLES, np.float64) for _ in range(2))
        backend.launch(
            "average_f1", _SCORE_SAMPLES, curves=curves, classes=classes, mean_f1=mean_f1, cost=1 + classes // 4
        )
        backend.launch("smooth_f1", _SCORE_SAMPLES, mean_f1=mean_f1, smoothed=smoothed, cost=16)
        chosen = {name: backend.empty(classes, np.float64) for name in curves}
        backend.launch("take_at_best_f1", 1, smoothed=smoothed, curves=curves, classes=classes, chosen=chosen)
        return chosen

    def figures(self, params: Params, caps: tuple[int, ...], strict: bool) -> list[Figure]:
        cap = caps[-1]
        return [
            Figure("AP", "AP", cap),
            Figure("AP50", "AP", cap, iou=0.5),
            Figure("AP75", "AP", cap, iou=0.75),
            *(Figure(name, name, cap, iou=0.5) for name in ("precision", "recall")),
        ]

    def check_params(self, params: Params) -> None:
        if 0.5 not in params.iou_thresholds or "all" not in params.areas:
            raise InvalidConfig(
                'the ultralytics protocol takes precision and recall at IoU 0.5 in the area range "all", so '
                "iou_thresholds and area_ranges must include those"
            )

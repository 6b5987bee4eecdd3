"""The protocols' ways from hits to AP, and Ultralytics' precision and recall at the best F1."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpucoco.backend import Array, Backend, Table
from gpucoco.backend.source import enum
from gpucoco.instances.accumulate import Ranking, Tracer
from gpucoco.spec import Spec

_SCORE_SAMPLES = enum("ScoreSampling")["SCORE_SAMPLES"]


def ap_terms(spec: Spec, tracer: Tracer, traced: range) -> Array:
    """[T, terms, K, traced columns]: a curve's AP is the mean of its terms. They are negative without GTs."""
    match spec.protocol.ap_rule:
        case "points":
            return tracer.trace(traced)["precision"]
        case "envelope":
            return _area_under_envelope(tracer, traced)
        case "trapezoid":
            return _trapezoid(tracer, traced, spec.params.recall_thresholds)


def _area_under_envelope(tracer: Tracer, traced: range) -> Array:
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


def _trapezoid(tracer: Tracer, traced: range, recalls: Sequence[float]) -> Array:
    backend = tracer.backend
    ascending = np.argsort(recalls, kind="stable")
    steps = np.diff(np.array(recalls)[ascending])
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


def score_curves(ranking: Ranking, image_weight: Array | None, gt_counts: Array) -> Table:
    """`precision` and `recall` as functions of the score: float64 [K, scores]. `gt_counts` is [K, A]."""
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
        criterion=matches.spec.main_criterion,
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
        area=matches.spec.main_area,
        curves=curves,
        cost=32,
    )
    return curves


def at_best_f1(backend: Backend, curves: Table) -> Table:
    """Each class's `precision` and `recall` at the score with the best mean F1: float64 [K], -1 without GTs."""
    classes = len(curves["recall"])
    mean_f1, smoothed = (backend.empty(_SCORE_SAMPLES, np.float64) for _ in range(2))
    backend.launch("average_f1", _SCORE_SAMPLES, curves=curves, classes=classes, mean_f1=mean_f1, cost=1 + classes // 4)
    backend.launch("smooth_f1", _SCORE_SAMPLES, mean_f1=mean_f1, smoothed=smoothed, cost=16)
    chosen = {name: backend.empty(classes, np.float64) for name in curves}
    backend.launch("take_at_best_f1", 1, smoothed=smoothed, curves=curves, classes=classes, chosen=chosen)
    return chosen

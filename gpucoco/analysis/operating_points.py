"""Precision, recall and F1 of the detections that reach a score threshold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import ArrowTable, Nullable, make_table, nan_as_null
from gpucoco.analysis.outcomes import (
    checked_number,
    classes_of,
    count_objects,
    criterion_at,
    iou_of,
    judged_rows,
    ratio,
)
from gpucoco.analysis.sweeps import Sweep
from gpucoco.errors import InvalidConfig, option
from gpucoco.instances.match import Matches
from gpucoco.profiling import stage
from gpucoco.showing import Shown

MinScore: TypeAlias = float | Literal["best"] | None


@dataclass(frozen=True)
class OperatingPoints(Shown):
    """Precision, recall and F1 by score threshold. A threshold keeps the detections with at least that score.

    Overall figures pool the classes' counts. Every table has the columns `threshold`, `precision`, `recall`, `f1`,
    `tp`, `fp` and `fn`.

    Attributes:
        iou: The IoU threshold of the matches.
        best: Those columns at the threshold with the greatest F1 of any. It is None without a true positive.
        at_precision: The same at the lowest threshold that reaches `min_precision`, or None if none does or was asked.
        curve: One row per threshold asked for.
        best_per_class: Each class at its own best threshold.
        curve_per_class: One row per class and threshold.
    """

    iou: float
    best: dict[str, Any]
    curve: ArrowTable = field(repr=False)
    best_per_class: ArrowTable = field(repr=False)
    curve_per_class: ArrowTable = field(repr=False)
    at_precision: dict[str, Any] | None = None


@stage("operating points")
def find_operating_points(
    matches: Matches,
    iou: float | None = None,
    thresholds: Sequence[float] | None = None,
    min_precision: float | None = None,
) -> OperatingPoints:
    """See `Analyses.operating_points`."""
    criterion = criterion_at(matches.spec, iou)
    classes = classes_of(matches)
    gt_counts = count_objects(matches, "category")
    overall = Sweep.overall(matches, criterion)
    if thresholds is None:
        ends = overall.read(overall.score, np.array([len(overall.score) - 1, 0])) if len(overall.score) else (0, 1)
        grid = np.arange(101) / 100 if 0 <= ends[0] <= ends[1] <= 1 else np.linspace(ends[0], ends[1], 101)
    else:
        grid = np.array([checked_number("a threshold", value) for value in np.ravel(thresholds).tolist()], np.float64)
    total = gt_counts.sum(keepdims=True)
    by_class = overall.by_class()
    class_curve = _columns(by_class, gt_counts, grid, by_class.cuts(grid))
    return OperatingPoints(
        iou_of(matches.spec, criterion),
        _row(_best(overall, total)),
        make_table(_columns(overall, total, grid, overall.cuts(grid))),
        make_table(classes.columns() | _best(by_class, gt_counts)),
        make_table(classes.columns(np.arange(len(gt_counts)).repeat(len(grid))) | class_curve),
        _at_precision(overall, total, min_precision),
    )


@stage("operating points")
def pooled_points(matches: Matches, min_precision: float | None = None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Only `best` and `at_precision` of `OperatingPoints`, at the main criterion, which take no tables."""
    sweep = Sweep.overall(matches, matches.spec.main_criterion)
    total = count_objects(matches, "category").sum(keepdims=True)
    return _row(_best(sweep, total)), _at_precision(sweep, total, min_precision)


@stage("operating points")
def pooled_point_at(matches: Matches, threshold: float) -> dict[str, Any]:
    """The row that `OperatingPoints.curve` has for one threshold, at the main criterion."""
    sweep = Sweep.overall(matches, matches.spec.main_criterion)
    total = count_objects(matches, "category").sum(keepdims=True)
    grid = np.array([checked_number("min_score", threshold)])
    return _row(_columns(sweep, total, grid, sweep.cuts(grid)))


def score_threshold(matches: Matches, min_score: MinScore) -> float | None:
    """The number that `min_score` stands for. None keeps everything, as "best" does without a true positive."""
    if not isinstance(min_score, str):
        return None if min_score is None else checked_number("min_score", min_score)
    if min_score != "best":
        raise InvalidConfig(f'{option("min_score")} is {min_score!r}; it must be a number or "best"')
    threshold: float | None = pooled_points(matches)[0]["threshold"]
    return threshold


def from_score(matches: Matches, min_score: MinScore) -> Matches:
    """The matches without the detections below `min_score`. Those came last in matching, so the rest keep theirs."""
    threshold = score_threshold(matches, min_score)
    if threshold is None:
        return matches
    count = len(matches.detections["category"])
    category = matches.backend.empty(count, np.int32)
    judged = judged_rows(matches, min_score=threshold)
    matches.backend.launch("set_aside_unscored", count, rows=judged, category=category)
    return replace(matches, detections=matches.detections | {"category": category})


def _columns(
    sweep: Sweep, gt_counts: NDArray[np.int64], thresholds: NDArray[np.float64], cuts: NDArray[np.int64]
) -> dict[str, Any]:
    """The columns at some cuts [segments, thresholds], segment after segment."""
    begins = sweep.bounds[:-1, None]
    tp = sweep.read(sweep.tp_before, cuts) - sweep.read(sweep.tp_before, begins)
    kept = cuts - begins
    wanted = gt_counts[:, None]
    rates = {
        "threshold": np.broadcast_to(thresholds, cuts.shape),
        "precision": ratio(tp, kept),
        "recall": ratio(tp, wanted),
        "f1": ratio(2 * tp, kept + wanted),
    }
    counts = {"tp": tp, "fp": kept - tp, "fn": wanted - tp}
    return {name: nan_as_null(rate.ravel()) for name, rate in rates.items()} | {
        name: count.ravel() for name, count in counts.items()
    }


def _best(sweep: Sweep, gt_counts: NDArray[np.int64]) -> dict[str, Any]:
    """The columns at each segment's best threshold."""
    best = sweep.best_cuts(gt_counts)[:, None]
    thresholds = np.full(best.shape, np.nan)
    thresholds[best >= 0] = sweep.read(sweep.score, best[best >= 0] - 1) + 0.0  # Adding 0 turns -0 into 0.
    return _columns(sweep, gt_counts, thresholds, np.maximum(best, sweep.bounds[:-1, None]))


def _at_precision(sweep: Sweep, total: NDArray[np.int64], min_precision: float | None) -> dict[str, Any] | None:
    """Precision need not fall with the threshold, so every distinct score is tried."""
    if min_precision is None:
        return None
    if not 0 <= checked_number("min_precision", min_precision) <= 1:
        raise InvalidConfig(f"{option('min_precision')} is {min_precision!r}; it must be from 0 to 1")
    cuts = np.arange(len(sweep.score)) + 1
    cuts = cuts[sweep.read(sweep.tp_before, cuts) / cuts >= min_precision]
    scores = sweep.read(sweep.score, np.arange(len(sweep.score)))
    cuts = cuts[scores[cuts - 1] != np.append(scores, np.nan)[cuts]]  # A threshold cannot part equal scores.
    return _row(_columns(sweep, total, scores[cuts[-1:] - 1] + 0.0, cuts[None, -1:])) if len(cuts) else None


def _row(columns: dict[str, Any]) -> dict[str, Any]:
    """Columns of one row, as Python's numbers and None."""
    values = {
        name: (column.values if isinstance(column, Nullable) else column).item() for name, column in columns.items()
    }
    return {name: value if value == value else None for name, value in values.items()}

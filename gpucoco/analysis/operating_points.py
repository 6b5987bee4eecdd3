"""Precision, recall and F1 of the detections that reach a score threshold."""

from __future__ import annotations

import decimal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis import outcomes
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.outcomes import ScoreLimits, checked_number, count_objects, judged_rows, ratio
from gpucoco.backend import Array, index_key, score_key
from gpucoco.errors import InvalidConfig, option
from gpucoco.instances.match import Matches
from gpucoco.profiling import stage
from gpucoco.showing import Shown

MinScore: TypeAlias = float | Literal["best"] | Mapping[Any, float | None] | None
_SHORT_DECIMALS = 6


@pickling.public()
@dataclass(frozen=True)
class OperatingPoints(pickling.PickledByFields, Shown):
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
    _shown_best: float | None = field(default=None, repr=False, compare=False)  # It gives the counts of `best`.
    _similarity: str = field(default="IoU", repr=False, compare=False)


class Sweep:
    """The samples (the true and false positives of one criterion) by segment and descending score."""

    def __init__(self, matches: Matches, rows: Array, score: Array, is_tp: Array, starts: Array) -> None:
        backend = self._backend = matches.backend
        self._matches = matches
        self._rows = rows
        self._is_tp = is_tp
        self.score = score
        self._segments = len(starts) - 1
        self.bounds = backend.download(starts).astype(np.int64)  # [segments + 1]
        self.tp_before = backend.offsets(is_tp)
        self._struct = backend.pack(
            "Sweep", segments=self._segments, starts=starts, score=score, tp_before=self.tp_before
        )

    @classmethod
    def overall(cls, matches: Matches, criterion: int, min_score: ScoreLimits = None) -> Sweep:
        """All classes, in one segment."""
        backend = matches.backend
        scores = matches.detections["score"]
        flags = {name: backend.empty(len(scores), np.uint8) for name in ("is_sample", "is_tp")}
        judged = judged_rows(matches, min_score=min_score)
        backend.launch("flag_samples", len(scores), rows=judged, grid=matches.grid, criterion=criterion, **flags)
        rows = outcomes.select(backend, flags["is_sample"])[0]
        score = backend.take(scores, rows)
        order = backend.order([score_key(score, matches.wide_scores)], len(rows))
        rows = backend.take(rows, order)
        starts = backend.upload(np.array([0, len(rows)], np.int32))
        return cls(matches, rows, backend.take(score, order), backend.take(flags["is_tp"], rows), starts)

    def by_class(self) -> Sweep:
        """The same samples, with a segment for each class."""
        backend = self._backend
        matches = self._matches
        if not matches.spec.params.use_cats:
            return self
        classes = len(matches.categories)
        key = index_key(backend.take(matches.detections["category"], self._rows), classes)
        order = backend.order([key], len(self._rows))
        rows, score, is_tp = (backend.take(column, order) for column in (self._rows, self.score, self._is_tp))
        return Sweep(matches, rows, score, is_tp, backend.segment_starts(key, order, classes))

    def read(self, column: Array, positions: NDArray[Any]) -> NDArray[Any]:
        """`column[positions]`, on the host."""
        backend = self._backend
        taken = backend.take(column, backend.upload(positions.astype(np.int32).ravel()))
        return backend.download(taken).reshape(positions.shape)

    def cuts(self, thresholds: NDArray[np.float64]) -> NDArray[np.int64]:
        """[segments, thresholds]: where the samples with at least that score end. They begin at `bounds`."""
        backend = self._backend
        count = len(thresholds)
        cuts = backend.empty((self._segments, count), np.int32)
        given = backend.upload(thresholds)
        items = self._segments * count
        backend.launch("find_cuts", items, sweep=self._struct, thresholds=given, count=count, cuts=cuts, cost=16)
        return backend.download(cuts).astype(np.int64)

    def own_cuts(self, thresholds: NDArray[np.float64]) -> NDArray[np.int64]:
        """[segments, 1]: `cuts` at a threshold for each segment. NaN keeps no sample."""
        sizes = np.diff(self.bounds)
        is_kept = self.read(self.score, np.arange(len(self.score))) >= thresholds.repeat(sizes)
        kept = np.diff(np.append(0, is_kept.cumsum())[self.bounds])
        return np.asarray(self.bounds[:-1] + kept)[:, None]

    def best_cuts(self, gt_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """[segments]: the cut with the greatest F1, or -1 without a true positive."""
        backend = self._backend
        counts = backend.upload(gt_counts)
        best = backend.zeros(self._segments, np.uint64)
        cuts = backend.upload(np.full(self._segments, -1, np.int64).view(np.uint64))
        backend.launch("find_best_f1", len(self.score), sweep=self._struct, gt_counts=counts, best=best)
        backend.launch("find_best_cut", len(self.score), sweep=self._struct, gt_counts=counts, best=best, cuts=cuts)
        return backend.download(cuts).view(np.int64)

    def score_sums(self, cuts: NDArray[np.int64]) -> NDArray[np.float64]:
        """The sum of the scores between neighbouring cuts. The scores must lie from 0 to 1."""
        backend = self._backend
        digits = {name: backend.empty(len(self.score), np.uint32) for name in ("high", "low")}
        backend.launch("split_scores", len(self.score), score=self.score, **digits)
        high, low = (np.abs(np.diff(self.read(backend.offsets(digit), cuts))) for digit in digits.values())
        sums: NDArray[np.float64] = high * 2.0**-31 + low * 2.0**-62
        return sums


@stage("operating points")
def find_operating_points(
    matches: Matches,
    iou: float | None = None,
    thresholds: Sequence[float] | None = None,
    min_precision: float | None = None,
) -> OperatingPoints:
    criterion = outcomes.criterion_at(matches.spec, iou)
    classes = outcomes.classes_of(matches)
    gt_counts = count_objects(matches, "category")
    overall = Sweep.overall(matches, criterion)
    if thresholds is None:
        ends = overall.read(overall.score, np.array([len(overall.score) - 1, 0])) if len(overall.score) else (0, 1)
        grid = np.arange(101) / 100 if 0 <= ends[0] <= ends[1] <= 1 else np.linspace(ends[0], ends[1], 101)
    else:
        grid = np.array([checked_number("a threshold", value) for value in np.ravel(thresholds).tolist()], np.float64)
    total = gt_counts.sum(keepdims=True)
    by_class = overall.by_class()
    repeated = classes.repeated(np.arange(len(gt_counts)).repeat(len(grid)))
    best = _row(best_columns(overall, total))
    kept = best["tp"] + best["fp"]
    next_below = overall.read(overall.score, np.arange(kept, min(kept + 1, len(overall.score))))
    return OperatingPoints(
        outcomes.iou_of(matches.spec, criterion),
        best,
        make_table(point_columns(overall, total, grid), nan_is_null=True),
        make_table(classes.columns() | best_columns(by_class, gt_counts), nan_is_null=True),
        make_table(repeated | point_columns(by_class, gt_counts, grid), nan_is_null=True),
        _at_precision(overall, total, min_precision),
        None if best["threshold"] is None else short_among(best["threshold"], next_below),
        matches.spec.geometry.similarity_name,
    )


@stage("operating points")
def pooled_points(matches: Matches, min_precision: float | None = None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Only `best` and `at_precision` of `OperatingPoints`, at the main criterion, which take no tables."""
    sweep = Sweep.overall(matches, matches.spec.main_criterion)
    total = count_objects(matches, "category").sum(keepdims=True)
    return _row(best_columns(sweep, total)), _at_precision(sweep, total, min_precision)


@stage("operating points")
def points_at(matches: Matches, min_score: MinScore) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The pooled row and the classes' columns at `min_score`, at the main criterion."""
    limits = score_limits(matches, min_score)
    sweep = Sweep.overall(matches, matches.spec.main_criterion, limits)
    gt_counts = count_objects(matches, "category")

    def of_all(own: Sweep, counts: NDArray[np.int64], thresholds: ScoreLimits) -> dict[str, NDArray[Any]]:
        shown = np.array(thresholds, np.float64).reshape(-1, 1)
        return point_columns(own, counts, shown, own.bounds[1:, None])

    pooled = _row(of_all(sweep, gt_counts.sum(keepdims=True), None if isinstance(limits, np.ndarray) else limits))
    if isinstance(limits, np.ndarray):
        limits = np.where(limits == np.inf, np.nan, limits)
    return pooled, outcomes.classes_of(matches).columns() | of_all(sweep.by_class(), gt_counts, limits)


def score_threshold(matches: Matches, min_score: MinScore) -> float | None:
    """The number that `min_score` stands for. None keeps everything, as "best" does without a true positive."""
    if isinstance(min_score, Mapping):
        raise InvalidConfig(f'{option("min_score")} must be one number or "best" here, and not one for each class')
    if not isinstance(min_score, str):
        return None if min_score is None else checked_number("min_score", min_score)
    if min_score != "best":
        raise InvalidConfig(f'{option("min_score")} is {min_score!r}; it must be a number or "best"')
    threshold: float | None = pooled_points(matches)[0]["threshold"]
    return threshold


def shortened(threshold: float, next_below: float) -> float:
    """`threshold` cut to the fewest digits, but at least three, that leave it above the next score below it."""
    for digits in range(3, 17):
        cut = float(decimal.Context(digits, decimal.ROUND_FLOOR).create_decimal(repr(float(threshold))))
        if cut > next_below:
            return cut
    return float(threshold)


def short_among(threshold: float, scores: NDArray[Any]) -> float:
    """A threshold that keeps the same of these `scores`. One that is short already, as a user's is, stays as it is."""
    if round(threshold, _SHORT_DECIMALS) == threshold:
        return threshold
    return shortened(threshold, scores[scores < threshold].max(initial=-np.inf))


def score_limits(matches: Matches, min_score: MinScore) -> ScoreLimits:
    """`score_threshold`, or from a mapping each class's threshold. Its None keeps no detection."""
    if not isinstance(min_score, Mapping):
        return score_threshold(matches, min_score)
    classes = outcomes.classes_of(matches)
    limits = []
    for label, id in zip(classes.labels(), classes.ids.tolist(), strict=True):
        if label not in min_score and id not in min_score:
            raise InvalidConfig(f"{option('min_score')} has no threshold for the class {label!r}; give each class one")
        given = min_score[label if label in min_score else id]
        limits.append(np.inf if given is None else checked_number(f"the threshold of {label!r}", given))
    return np.array(limits, np.float64)


def from_score(matches: Matches, min_score: MinScore) -> Matches:
    """The matches without the detections below `min_score`. Those came last in matching, so the rest keep theirs."""
    threshold = score_limits(matches, min_score)
    if threshold is None:
        return matches
    count = len(matches.detections["category"])
    category = matches.backend.empty(count, np.int32)
    judged = judged_rows(matches, min_score=threshold)
    matches.backend.launch("set_aside_unscored", count, rows=judged, category=category)
    return replace(matches, detections=matches.detections | {"category": category})


def point_columns(
    sweep: Sweep, gt_counts: NDArray[np.int64], thresholds: NDArray[np.float64], cuts: NDArray[np.int64] | None = None
) -> dict[str, NDArray[Any]]:
    """The columns at the thresholds, whose `cuts` may be known already, segment after segment. NaN is undefined."""
    cuts = sweep.cuts(thresholds) if cuts is None else cuts
    begins = sweep.bounds[:-1, None]
    tp = sweep.read(sweep.tp_before, cuts) - sweep.read(sweep.tp_before, begins)
    kept = cuts - begins
    wanted = gt_counts[:, None]
    rates = {"precision": ratio(tp, kept), "recall": ratio(tp, wanted), "f1": ratio(2 * tp, kept + wanted)}
    columns = {"threshold": np.broadcast_to(thresholds, cuts.shape), **rates, "tp": tp, "fp": kept - tp}
    return {name: column.ravel() for name, column in (columns | {"fn": wanted - tp}).items()}


def best_columns(sweep: Sweep, gt_counts: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    """The columns at each segment's best threshold."""
    best = sweep.best_cuts(gt_counts)[:, None]
    thresholds = np.full(best.shape, np.nan)
    thresholds[best >= 0] = sweep.read(sweep.score, best[best >= 0] - 1) + 0.0  # Adding 0 turns -0 into 0.
    return point_columns(sweep, gt_counts, thresholds, np.maximum(best, sweep.bounds[:-1, None]))


def checked_rate(name: str, value: object) -> float:
    if not 0 <= (rate := checked_number(name, value)) <= 1:
        raise InvalidConfig(f"{option(name)} is {value!r}; it must be from 0 to 1")
    return rate


def precise_cuts(sweep: Sweep, min_precision: float) -> NDArray[np.int64]:
    """[segments]: the last cut that reaches the precision, or -1. It need not fall with the score, so all are tried."""
    count = len(sweep.score)
    scores, tp_before = sweep.read(sweep.score, np.arange(count)), sweep.read(sweep.tp_before, np.arange(count + 1))
    cuts = np.arange(count) + 1
    begins = sweep.bounds[:-1].repeat(np.diff(sweep.bounds))
    can_cut = scores != np.append(scores, np.nan)[1:]  # A threshold cannot part equal scores.
    can_cut[sweep.bounds[sweep.bounds > 0] - 1] = True
    cuts = np.append(-1, cuts[can_cut & ((tp_before[1:] - tp_before[begins]) / (cuts - begins) >= min_precision)])
    last = cuts[np.searchsorted(cuts, sweep.bounds[1:], side="right") - 1]
    return np.where(last > sweep.bounds[:-1], last, -1)


def _at_precision(sweep: Sweep, total: NDArray[np.int64], min_precision: float | None) -> dict[str, Any] | None:
    if min_precision is None or (cuts := precise_cuts(sweep, checked_rate("min_precision", min_precision))) < 0:
        return None
    return _row(point_columns(sweep, total, sweep.read(sweep.score, cuts - 1) + 0.0, cuts[None]))


def _row(columns: dict[str, NDArray[Any]]) -> dict[str, Any]:
    return {name: None if np.isnan(column[0]) else column.item() for name, column in columns.items()}

"""Optimal LRP (Oksuz et al., 2018): one error for placement, false positives and misses, at each class's best cut."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.outcomes import OUTCOMES, classes_of, count_objects, judged_rows, list_outcomes, ratio
from gpucoco.errors import InvalidConfig, worded
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import mean_or_undefined
from gpucoco.profiling import stage
from gpucoco.showing import Tabulated

_COLUMNS = ("olrp", "loc", "fp", "fn", "threshold")


@pickling.public()
@dataclass(frozen=True)
class Lrp(pickling.PickledByFields, Tabulated):
    """The optimal localisation-recall-precision error, from 0 to 1. Lower is better.

    Attributes:
        iou: The IoU threshold of the matches, which is the first of the parameters.
        metrics: "oLRP", its components "loc", "fp" and "fn", and oLRP in each further area range. -1 is undefined.
        per_class: `olrp`, `loc`, `fp`, `fn` and the score `threshold` of each class. What is undefined is null.
    """

    iou: float
    metrics: dict[str, float]
    per_class: ArrowTable = field(repr=False)
    _similarity: str = field(default="IoU", repr=False, compare=False)

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.3f}" for name, value in self.metrics.items())
        return f"LRP error at {self._similarity} {self.iou:g} (lower is better): {figures}"


def _optimum(
    is_tp: NDArray[np.bool_], ious: NDArray[np.float64], scores: NDArray[np.float64], objects: int, threshold: float
) -> NDArray[np.float64]:
    """`_COLUMNS` at the first minimum, for one class's true and false positives in the order of the ranking."""
    if not is_tp.any():
        return np.array([1, np.nan, np.nan, 1, np.nan])
    tp, fp = np.cumsum(is_tp), np.cumsum(~is_tp)
    fn = objects - tp
    misplacement: NDArray[np.float64] = tp - np.cumsum(ious * is_tp)
    errors = (misplacement / (1 - threshold) + fp + fn) / (tp + fp + fn)
    at = errors.argmin()
    parts = ratio([misplacement[at], fp[at], fn[at]], [tp[at], tp[at] + fp[at], objects])
    return np.array([errors[at], *parts, scores[at]])


@stage("LRP")
def optimal_lrp(matches: Matches) -> Lrp:
    backend = matches.backend
    params = matches.spec.params
    if not params.lrp:
        raise InvalidConfig(f"this needs each match's IoU: evaluate with {worded('Params(lrp=True)', '--lrp')}")
    threshold = params.iou_thresholds[0]
    ranking = Ranking(matches)
    starts = backend.download(ranking.starts)
    order = ranking.order[: int(starts[-1])]
    ious, scores = (backend.download(backend.take(matches.detections[name], order)) for name in ("match_iou", "score"))
    by_area = np.full((len(params.areas), len(_COLUMNS), len(starts) - 1), np.nan)
    for area in range(len(params.areas)):
        criterion = area * len(params.iou_thresholds)
        outcome = backend.download(list_outcomes(matches, judged_rows(matches), order, criterion))
        is_tp = outcome == OUTCOMES["TRUE_POSITIVE"]
        counted = np.flatnonzero(is_tp | (outcome == OUTCOMES["FALSE_POSITIVE"]))
        by_class = np.split(counted, np.searchsorted(counted, starts[1:-1]))
        objects = count_objects(matches, "category", criterion)
        for place in np.flatnonzero(objects):
            rows = by_class[place]
            by_area[area, :, place] = _optimum(is_tp[rows], ious[rows, area], scores[rows], objects[place], threshold)
    main = matches.spec.main_area
    averaged = dict(zip(("oLRP", *_COLUMNS[1:-1]), by_area[main], strict=False))
    averaged |= {label: by_area[area, 0] for area, label in enumerate(params.areas) if area != main}
    columns = classes_of(matches).columns() | dict(zip(_COLUMNS, by_area[main], strict=True))
    metrics = {name: mean_or_undefined(values[~np.isnan(values)]) for name, values in averaged.items()}
    return Lrp(threshold, metrics, make_table(columns, nan_is_null=True), matches.spec.geometry.similarity_name)

"""Whether scores are probabilities: in each bin of scores, the share of true positives against the mean score."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.operating_points import Sweep
from gpucoco.analysis.outcomes import checked_count, classes_of, criterion_at, iou_of, ratio
from gpucoco.errors import InvalidConfig
from gpucoco.instances.match import Matches
from gpucoco.params import check_choice
from gpucoco.profiling import stage
from gpucoco.showing import Shown

_Z = 1.959963984540054  # A 95% interval reaches this many standard deviations to each side.
_MOST_BINS = 10_000


class NotProbabilities(InvalidConfig):
    """Some scores lie outside [0, 1], so calibration has no meaning for them."""


@pickling.public()
@dataclass(frozen=True)
class Calibration(pickling.PickledByFields, Shown):
    """The calibration of the scores at one IoU threshold. Figures are NaN where there is nothing to measure.

    Attributes:
        ece: The expected calibration error: the bins' mean |accuracy - mean score|, weighted by their counts.
        mce: The greatest such gap.
        iou: The IoU threshold at which a detection counts as right.
        n_detections: How many detections were measured.
        effective_n_bins: The bins that remain once repeated edges have merged.
        reliability: One row per bin.
        per_class: `ece`, `mce` and `n` of each class, on the same bins. None without `per_class=True`.
        reliability_per_class: One row per class and bin, or likewise None.
    """

    ece: float
    mce: float
    n_detections: int
    effective_n_bins: int
    iou: float
    reliability: ArrowTable = field(repr=False)
    per_class: ArrowTable | None = field(repr=False)
    reliability_per_class: ArrowTable | None = field(repr=False)
    _similarity: str = field(default="IoU", repr=False, compare=False)


@stage("calibration")
def calibrate(
    matches: Matches,
    iou: float | None = None,
    n_bins: int = 15,
    binning: str = "quantile",
    min_score: float = 0.05,
    per_class: bool = False,
) -> Calibration:
    check_choice("binning", binning, ("quantile", "equal_width"))
    criterion = criterion_at(matches.spec, iou)
    n_bins = checked_count("n_bins", n_bins, _MOST_BINS)
    sweep = Sweep.overall(matches, criterion, min_score)
    edges = _edges(sweep, n_bins, binning)
    bins, figures = _bin(sweep, edges)
    class_tables = [None, None]
    if per_class:
        classes = classes_of(matches)
        class_bins, class_figures = _bin(sweep.by_class(), edges)
        positions = np.arange(len(classes.ids))
        repeated = positions.repeat(len(bins["count"]))
        class_tables = [
            make_table({"class_id": positions, **class_figures, **classes.columns()}),
            make_table({"class_id": repeated, **class_bins, **classes.repeated(repeated)}),
        ]
    ece, mce, count = (figures[name].item() for name in ("ece", "mce", "n"))
    iou, similarity = iou_of(matches.spec, criterion), matches.spec.geometry.similarity_name
    by_class, bins_by_class = class_tables
    return Calibration(ece, mce, count, len(bins["count"]), iou, make_table(bins), by_class, bins_by_class, similarity)


def _edges(sweep: Sweep, n_bins: int, binning: str) -> NDArray[np.float64]:
    """The bins' edges, distinct and ascending. Quantiles are np.quantile's, from the scores on either side."""
    last = len(sweep.score) - 1
    if last < 0:
        return np.zeros(1)
    positions = last * (np.arange(n_bins + 1) / n_bins)
    below, part = np.divmod(positions, 1)
    neighbours = last - np.stack([below, np.minimum(below + 1, last)])
    low, high = sweep.read(sweep.score, neighbours) + 0.0  # Adding 0 turns -0 into 0.
    if low[0] < 0 or high[-1] > 1:
        raise NotProbabilities(
            f"calibration needs scores from 0 to 1, and these run from {low[0]:g} to {high[-1]:g}; pass probabilities"
        )
    if binning == "equal_width":
        return np.unique(np.linspace(low[0], 1, n_bins + 1))
    return np.unique(np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part)))


def _bin(sweep: Sweep, edges: NDArray[np.float64]) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
    """The reliability columns, by segment and bin, and the figures of each segment."""
    cuts = sweep.cuts(np.append(edges[:-1], math.inf))  # The last bin is closed.
    count = -np.diff(cuts)
    tp = -np.diff(sweep.read(sweep.tp_before, cuts))
    mean_score = ratio(sweep.score_sums(cuts), count)
    accuracy = ratio(tp, count)
    gap = accuracy - mean_score
    n = np.where(count > 0, count, np.nan)
    middle = accuracy + _Z**2 / (2 * n)  # Wilson's interval
    scale = 1 + _Z**2 / n
    reach = _Z * np.sqrt(accuracy * (1 - accuracy) / n + _Z**2 / (4 * n**2))
    bin_id = np.zeros_like(count) + np.arange(len(edges) - 1)
    columns = {
        "bin_id": bin_id,
        "score_lo": edges[:-1][bin_id],
        "score_hi": edges[1:][bin_id],
        "mean_score": mean_score,
        "accuracy": accuracy,
        "count": count,
        "gap": gap,
        "ci_lo": np.minimum(np.maximum((middle - reach) / scale, 0), accuracy),
        "ci_hi": np.minimum(np.maximum((middle + reach) / scale, accuracy), 1),
    }
    figures = {
        "ece": ratio(np.nansum(count * np.abs(gap), axis=1), count.sum(axis=1)),
        "mce": np.fmax.reduce(np.abs(gap), axis=1, initial=np.nan),
        "n": np.diff(sweep.bounds),
    }
    return {name: column.ravel() for name, column in columns.items()}, figures

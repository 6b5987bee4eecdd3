"""The steps of a model's score slider."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.operating_points import (
    MinScore,
    find_operating_points,
    from_score,
    score_limits,
    short_among,
    shortened,
)
from gpucoco.analysis.outcomes import classes_of, count_objects
from gpucoco.instances.match import Matches

_MOST_NINES = 6  # The steps go on to 0.999999 if the scores do.


class Slider:
    """Every threshold that the report shows comes from here, so as `min_score` it gives the counts beside it.

    Attributes:
        points: The model's `OperatingPoints`.
        class_names: By id, in the order of the model's category axis.
        start: The threshold at which the slider starts, or None for its lowest step.
        floors: [K], if each class was given a threshold of its own. The slider then only raises those.
        steps: [T], ascending.
    """

    def __init__(self, matches: Matches, min_score: MinScore, name: str) -> None:
        store = ByCell(matches)
        self._name = name
        classes = classes_of(matches)
        self.class_names = dict(zip(classes.ids.tolist(), classes.names.tolist(), strict=True))
        self._scores = store.detection_column("score")
        self._classes = store.detection_column("category") * matches.spec.params.use_cats
        self.points = find_operating_points(matches)
        limits = score_limits(matches, min_score)
        self.floors = np.nan_to_num(limits) if isinstance(limits, np.ndarray) else None
        self.start = self.short(float(np.nan_to_num(limits))) if isinstance(limits, float) else None
        even = np.nan_to_num(self.points.curve["threshold"].to_numpy()).tolist()
        steps = [*map(shortened, even, [-np.inf, *even]), *([] if self.start is None else [self.start])]
        for digits in range(3, _MOST_NINES + 1):
            if even[-1] == 1 and np.any((self._scores > 1 - 10.0 ** (1 - digits)) & (self._scores < 1)):
                steps += [(10**digits - step) / 10**digits for step in range(1, 10)]
        self.steps: NDArray[np.float64] = np.unique(steps)
        above_floors = matches if self.floors is None else from_score(matches, min_score)
        curves = find_operating_points(above_floors, None, self.steps.tolist()).curve_per_class
        self._counts = {kind: curves[kind].to_numpy().reshape(-1, len(self.steps)) for kind in ("tp", "fp")}
        self._counts["gts"] = count_objects(matches, "category")

    def __str__(self) -> str:
        """What is kept at the start."""
        if self.floors is not None:
            return "each class's own threshold"
        return "all scores" if self.start is None else f"scores from {self.start!r}"

    def floor_texts(self) -> list[str]:
        """Each class's own threshold, if they have any."""
        floors = [] if self.floors is None else self.floors.tolist()
        return ["keeps none" if floor == np.finfo(float).max else repr(self.short(floor)) for floor in floors]

    def keeps(self, classes: NDArray[Any], scores: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether each of these is kept at the start. A score of -inf never is."""
        if self.floors is not None:
            return np.asarray(scores >= self.floors[classes])
        return scores > -np.inf if self.start is None else scores >= self.start

    def short(self, threshold: float) -> float:
        """A threshold that keeps the same detections."""
        return short_among(threshold, self._scores)

    def best_per_class(self) -> list[float | None]:
        """[K]: each class's best threshold, cut as far as that class's scores allow."""
        best = self.points.best_per_class["threshold"].to_numpy()
        is_below = self._scores < best[self._classes]
        next_below = np.full(len(best), -np.inf)
        np.maximum.at(next_below, self._classes[is_below], self._scores[is_below])
        return [None if np.isnan(own) else shortened(own, below) for own, below in zip(best, next_below, strict=True)]

    def tally(self, classes: NDArray[Any], scores: NDArray[np.float64]) -> dict[int, list[int]]:
        """For each class of some detections, how many of them have each step as the last one that they reach."""
        last = np.searchsorted(self.steps, scores, "right") - 1
        if self.floors is not None:
            last[~self.keeps(classes, scores)] = -1
        classes, last = classes[last >= 0], last[last >= 0]
        present, position = np.unique(classes, return_inverse=True)
        counts = np.zeros((len(present), len(self.steps)), np.int64)
        np.add.at(counts, (position, last), 1)
        return {own: np.trim_zeros(row, "b").tolist() for own, row in zip(present.tolist(), counts, strict=True)}

    def for_script(self) -> dict[str, object]:
        """`tp` and `fp` are [K, T], and `gts` and `floors` are [K]."""
        start = 0 if self.start is None else int(np.searchsorted(self.steps, self.start))
        counts = {kind: counts.tolist() for kind, counts in self._counts.items()}
        counts["floors"] = None if self.floors is None else self.floors.tolist()
        return {"name": self._name, "thresholds": self.steps.tolist(), "start": start, **counts}

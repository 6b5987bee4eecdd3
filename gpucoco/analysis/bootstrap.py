"""A summary's figures, and each class's AP, when every image counts as often as it was drawn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import judged_rows, list_outcomes, main_area, select
from gpucoco.analysis.reweighting import GroupRuns, Lineup, Mean, mean_per_category, padded_weightings
from gpucoco.backend import Array, index_key
from gpucoco.protocols import Figure
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import Matches
from gpucoco.stages.summarize import place_of


class _Curve:
    """What the figures of one cap and area range share."""

    def __init__(self, ranking: Ranking, cap: int, area: int, with_precision: bool) -> None:
        matches = ranking.matches
        backend, grid, image = matches.backend, matches.grid, matches.detections["image"]
        judged = judged_rows(matches, cap=ranking.caps[cap])
        is_hit, is_false = (backend.empty(len(image), np.uint8) for _ in range(2))
        backend.launch("flag_hits", len(image), judged, grid, area, is_hit, is_false)
        self.lineup = Lineup(
            backend, matches.config, ranking.order, ranking.starts, is_hit, is_false if with_precision else None, image
        )
        self.outcome = list_outcomes(
            matches, judged, self.lineup.hit_rows, area * grid.threshold_count, grid.threshold_count
        )
        self.objects = _objects_by_class(matches, area, self.lineup.categories)
        self.means: list[tuple[int, str, Mean]] = []  # the figure's place, its kind and its terms


def _objects_by_class(matches: Matches, area: int, classes: int) -> GroupRuns:
    backend, objects = matches.backend, matches.ground_truth
    count = len(objects["image"])
    key = index_key(objects["category"] if matches.config.params.use_cats else backend.zeros(count, np.int32), classes)
    order, regular = backend.order([key], count), backend.empty(count, np.uint8)
    backend.launch("flag_regular_objects", count, order, objects["size"], matches.grid, area, regular)
    kept = select(backend, regular)
    starts = backend.take(kept.before, backend.segment_starts(key, order, classes))
    return GroupRuns(starts[:-1], starts[1:], backend.take(objects["image"], backend.take(order, kept.places)))


class Resampler:
    """Use it with the ranking's device active. `curves` are those of all the images that may be drawn."""

    def __init__(self, ranking: Ranking, curves: Curves, figures: Sequence[Figure]) -> None:
        matches = ranking.matches
        config, thresholds = matches.config, matches.grid.threshold_count
        self._backend, self._thresholds, self._figures = matches.backend, thresholds, len(figures)
        self._classes, self._main = len(curves.category_ids), (curves.caps.index(curves.caps[-1]), main_area(config))
        wanted: dict[tuple[int, int], list[Any]] = defaultdict(list, {self._main: []})
        for place, figure in enumerate(figures):
            if (found := place_of(figure, config, curves.caps, curves.category_ids)) is not None:
                wanted[found[:2]].append((place, figure, *found[2:]))
        self._curves = {}
        for key, entries in wanted.items():
            with_precision = key == self._main or any(figure.kind == "AP" for _, figure, *_ in entries)
            curve = self._curves[key] = _Curve(ranking, *key, with_precision)
            for place, figure, chosen, categories in entries:
                rows, points = np.arange(thresholds)[chosen], curve.lineup.point_places
                rows = np.add.outer(rows * len(points), points).ravel() if figure.kind == "AP" else rows
                defined = curves.objects[:, key[1]] > 0
                terms = np.flatnonzero(defined if categories is None else defined & categories)
                terms = terms.repeat(curves.caps.count(figure.cap))
                curve.means.append((place, figure.kind, Mean(self._backend, rows, terms)))

        hits = max(len(curve.lineup.hit_rows) for curve in self._curves.values())
        entries_per_draw = thresholds * len(config.params.recall_thresholds) * self._classes
        scratch = self._backend.bootstrap_bytes
        self.draws_at_once = padded_weightings(
            1 + scratch // (8 * entries_per_draw + 4 * (hits + len(matches.images)) + 1)
        )

    def score(self, counts: NDArray[np.uint32]) -> NDArray[np.float64]:
        """[draws, figures + K] from [draws, I]; NaN where undefined."""
        backend, draws = self._backend, len(counts)
        padded = np.zeros((counts.shape[1], padded_weightings(draws)), np.uint32)
        padded[:, :draws] = counts.T
        weights = backend.upload(padded)
        results = backend.upload(np.full((self._figures + self._classes, padded.shape[1]), np.nan))
        for key, curve in self._curves.items():
            self._score_curve(curve, weights, results, with_classes=key == self._main)
        return backend.download(results).T[:draws]

    def _score_curve(self, curve: _Curve, weights: Array, results: Array, *, with_classes: bool) -> None:
        objects = curve.objects.sum_weights(self._backend, weights)
        precision, recall = curve.lineup.trace(curve.outcome, self._thresholds, weights, objects)
        for place, kind, mean in curve.means:
            mean.compute(precision if kind == "AP" else recall, objects, results[place : place + 1])
        if with_classes:
            mean_per_category(self._backend, precision, objects, results[self._figures :])

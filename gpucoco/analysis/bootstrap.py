"""A summary's figures, and each class's AP, when every image counts as often as it was drawn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import select
from gpucoco.analysis.reweighting import Reweighted, mean_per_category, padded_weightings, sum_weights
from gpucoco.backend import Array, Table, index_key
from gpucoco.instances.accumulate import Ranking, list_hits
from gpucoco.instances.ap_rules import ap_terms
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import place_of
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import MeanTable
from gpucoco.protocols import Figure


class _Scope(NamedTuple):
    """What the figures of one area range, cap and subset of the images share."""

    reweighted: Reweighted
    gts_by_class: Table
    with_precision: bool
    figure_numbers: list[int]
    table: MeanTable | None


def _gts_by_class(matches: Matches, area: int, classes: int) -> Table:
    """`GroupRuns`: for each class, the images of its GTs that count in the area range."""
    backend = matches.backend
    gts = matches.ground_truth
    count = len(gts["image"])
    key = index_key(gts["category"] if matches.spec.params.use_cats else backend.zeros(count, np.int32), classes)
    order = backend.order([key], count)
    regular = backend.empty(count, np.uint8)
    backend.launch(
        "flag_regular_gts", count, order=order, size=gts["size"], grid=matches.grid, area=area, regular=regular
    )
    positions, before = select(backend, regular)
    starts = backend.take(before, backend.segment_starts(key, order, classes))
    return {
        "begin": starts[:-1],
        "end": starts[1:],
        "group": backend.take(gts["image"], backend.take(order, positions)),
    }


class Resampler:
    """Use it with the ranking's device active. `curves` are those of the chosen images, and have given a result."""

    def __init__(self, ranking: Ranking, curves: Curves, figures: Sequence[Figure]) -> None:
        matches = ranking.matches
        spec = matches.spec
        self._backend = backend = matches.backend
        self._spec = spec
        self._figure_count = len(figures)
        self._classes = len(curves.category_ids)
        self._main = spec.main_area, curves.caps.index(curves.caps[-1]), None
        wanted: dict[tuple[int, int, str | None], list[int]] = defaultdict(list, {self._main: []})
        for number, figure in enumerate(figures):
            if place := place_of(figure, spec, curves.caps, curves.category_ids):
                wanted[place.area, place.cap, figure.images].append(number)

        listed = list_hits(ranking, matches.chosen_weights, curves.hit_count)
        ranked_image = backend.take(matches.detections["image"], ranking.order)
        self._scopes = {}
        for (area, cap, images), numbers in wanted.items():
            own = [figures[number] for number in numbers]
            with_precision = (area, cap, images) == self._main or any(figure.kind == "AP" for figure in own)
            self._scopes[area, cap, images] = _Scope(
                Reweighted(ranking, listed, ranked_image, area, cap, with_precision),
                _gts_by_class(matches, area, self._classes),
                with_precision,
                numbers,
                MeanTable(spec, curves, own, weighted=True) if own else None,
            )

        thresholds = matches.grid.threshold_count
        entries = thresholds * (len(spec.params.recall_thresholds) * self._classes + listed.hits.chunk_count)
        bytes_per_draw = 8 * entries + 4 * (curves.hit_count + len(matches.images)) + 1
        self.draws_at_once = padded_weightings(1 + backend.bootstrap_bytes // bytes_per_draw)

    def score(self, counts: NDArray[np.uint32]) -> NDArray[np.float64]:
        """[draws, figures + K] from [draws, I]. It is NaN where undefined."""
        backend = self._backend
        draws = len(counts)
        padded = np.zeros((counts.shape[1], padded_weightings(draws)), np.uint32)
        padded[:, :draws] = counts.T
        weights: dict[str | None, Array] = {None: backend.upload(padded)}
        weights |= {
            name: backend.upload(padded * members[:, None]) for name, members in self._spec.image_subsets.items()
        }
        parts = [
            part
            for key, scope in self._scopes.items()
            for part in self._means(scope, weights[key[2]], key == self._main)
        ]
        results = np.full((self._figure_count + self._classes, padded.shape[1]), np.nan)
        for (rows, _), means in zip(parts, backend.download_all([means for _, means in parts]), strict=True):
            results[rows] = means
        return results.T[:draws]

    def _means(self, scope: _Scope, weights: Array, with_classes: bool) -> list[tuple[list[int] | slice, Array]]:
        """Some rows of the results, and their values."""
        backend = self._backend
        spec = self._spec
        weightings = weights.shape[1]
        gt_counts = backend.empty((self._classes, weightings), np.uint32)
        sum_weights(backend, scope.gts_by_class, weights, gt_counts)
        tracer = scope.reweighted.tracer(weights, gt_counts)
        precision = ap_terms(spec, tracer, range(weightings)) if scope.with_precision else None
        parts: list[tuple[list[int] | slice, Array]] = []
        if scope.table:
            parts.append((scope.figure_numbers, scope.table.means(tracer, precision, weightings)))
        if with_classes and precision is not None:
            parts.append((slice(self._figure_count, None), mean_per_category(backend, precision)))
        return parts

"""Curves and figures under many weightings of the detections at once: TIDE's fixes, or the bootstrap's draws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import checked_count, checked_number, select
from gpucoco.backend import Array, Backend, Table, index_key
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidConfig, option
from gpucoco.instances.accumulate import ListedHits, Ranking, Tracer, list_hits, scan_columns
from gpucoco.instances.ap_rules import ap_terms
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import place_of
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import MeanTable
from gpucoco.protocols import Figure

_WEIGHTINGS_PER_SUM = enum("Reweighting")["WEIGHTINGS_PER_SUM"]
_MOST_DRAWS = 1_000_000


class Bootstrap:
    """Draws of the images with replacement, and the percentile intervals of what is measured on them."""

    def __init__(self, n_bootstrap: int, seed: int, confidence: float) -> None:
        self.count = checked_count("n_bootstrap", n_bootstrap, _MOST_DRAWS)
        if not 0 < checked_number("confidence", confidence) < 1:
            raise InvalidConfig(f"{option('confidence')} is {confidence!r}; it must be between 0 and 1")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InvalidConfig(f"{option('seed')} is {seed!r}; it must be a non-negative integer")
        self.seed = seed
        self._tails = [(1 - confidence) / 2, (1 + confidence) / 2]

    def draws(self, images: int, at_once: int) -> Iterator[NDArray[np.uint32]]:
        """How often each image is drawn, in parts of [at most `at_once`, images]. Every call gives the same."""
        rng = np.random.default_rng(self.seed)
        for begin in range(0, self.count, at_once):
            drawn = np.empty((min(at_once, self.count - begin), images), np.uint32)
            for counts in drawn:
                counts[:] = np.bincount(rng.integers(images, size=images), minlength=images)
            yield drawn

    def interval(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """[2, N] from [draws, N], over the draws that are not NaN."""
        is_defined = ~np.isnan(values).all(axis=0)
        interval = np.full((2, values.shape[1]), np.nan)
        if is_defined.any():
            interval[:, is_defined] = np.nanquantile(values[:, is_defined], self._tails, axis=0)
        return interval

    def interval_about(self, value: float, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """[2]: the normal interval of a figure from 0 to 1, with the spread of those of its `draws` that are not NaN.

        A draw has fewer distinct objects, which raises AP. So the draws' percentiles need not even include the figure.
        """
        draws = draws[~np.isnan(draws)]
        spread = draws.std(ddof=1) if len(draws) > 1 else np.nan
        margin = float(spread * NormalDist().inv_cdf(self._tails[1]))
        return np.array([value - margin, value + margin]).clip(0, 1)


def padded_weightings(count: int) -> int:
    return -(-count // _WEIGHTINGS_PER_SUM) * _WEIGHTINGS_PER_SUM


def _sum_weights(backend: Backend, runs: Table, weights: Array, sums: Array) -> None:
    """Fills the first rows of `sums` with the weights [groups, B] of each of the `GroupRuns`."""
    count, members, length = len(runs["begin"]), len(runs["group"]), backend.chunk_rows
    of = backend.pack("WeightSums", length=length, weightings=weights.shape[1], weight=weights, sums=sums)
    eights = weights.shape[1] // _WEIGHTINGS_PER_SUM
    backend.launch("sum_weights", count * eights, runs=runs, of=of, cost=4 + min(length, members // max(1, count)))
    backend.launch("add_later_weights", members // length * eights, runs=runs, run_count=count, of=of, cost=length)


class Reweighted:
    """The hits of one area range and cap, and the runs of plain false positives between them.

    The hits must have been listed with a capacity of exactly their number. `ranked_group` is the group of each row of
    the ranking. Without `with_precision`, only recall can be traced.
    """

    def __init__(
        self, ranking: Ranking, listed: ListedHits, ranked_group: Array, area: int, cap: int, with_precision: bool
    ) -> None:
        self._backend = backend = ranking.matches.backend
        self._listed = listed
        self._points = ranking.axes.points
        self._scope = area * len(ranking.caps) + cap
        positions = listed.arrays["position"]
        self._group = backend.take(ranked_group, positions)
        self.gaps: Table | None = None
        if with_precision:
            flags = backend.empty(len(ranked_group), np.uint8)
            backend.launch("flag_plain_false_positives", len(flags), rows=listed.rows, area=area, cap=cap, flags=flags)
            false_positions, false_before = select(backend, flags)
            ends = {name: backend.empty(len(positions), np.int64) for name in ("begin", "end")}
            backend.launch(
                "find_gaps",
                len(positions),
                hit_position=positions,
                starts=ranking.starts,
                categories=len(ranking.category_ids),
                false_before=false_before,
                **ends,
                cost=4,
            )
            self.gaps = ends | {"group": backend.take(ranked_group, false_positions)}

    def tracer(self, weights: Array, gt_counts: Array) -> Tracer:
        """For uint32 weights [groups, B], under which there are `gt_counts` [K, B]."""
        backend = self._backend
        ahead = {}
        if self.gaps is not None:
            sums = backend.empty((len(self._group) + 1, weights.shape[1]), np.uint32)
            _sum_weights(backend, self.gaps, weights, sums)
            scan_columns(backend, sums)
            ahead = {"ahead": sums[1:], "ahead_base": backend.take(sums, self._listed.arrays["starts"])}
        columns = backend.pack(
            "CurveSet",
            count=weights.shape[1],
            gt_counts=gt_counts,
            weight=weights,
            group=self._group,
            scope=self._scope,
            **ahead,
        )
        return Tracer(backend, self._listed.hits, columns, self._points)


def mean_per_category(backend: Backend, precision: Array) -> Array:
    """[K, B] from [T, R, K, B]. It is NaN without GTs."""
    thresholds, points, categories, weightings = precision.shape
    means = backend.empty((categories, weightings), np.float64)
    rows = thresholds * points
    columns = categories * weightings
    backend.launch(
        "mean_per_category", columns, precision=precision, rows=rows, columns=columns, means=means, cost=rows
    )
    return means


class _Scope(NamedTuple):
    """What the figures of one area range, cap and subset of the images share."""

    reweighted: Reweighted
    gts_by_class: Table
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
    images = backend.take(gts["image"], backend.take(order, positions))
    return {"begin": starts[:-1], "end": starts[1:], "group": images}


class Resampler:
    """A summary's figures, and each class's AP, when every image counts as often as it was drawn.

    Use it with the ranking's device active. `curves` are those of the chosen images, and have given a result. Without
    `by_class`, the classes' AP is NaN.
    """

    def __init__(self, ranking: Ranking, curves: Curves, figures: Sequence[Figure], *, by_class: bool = True) -> None:
        matches = ranking.matches
        spec = matches.spec
        self._backend = backend = matches.backend
        self._spec = spec
        self._image_count = len(matches.images)
        self._figure_count = len(figures)
        self._classes = len(curves.category_ids)
        self._main = (spec.main_area, curves.caps.index(curves.caps[-1]), None) if by_class else None
        wanted: dict[tuple[int, int, str | None], list[int]] = defaultdict(list, {self._main: []} if self._main else {})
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
                numbers,
                MeanTable(spec, curves, own, weighted=True) if own else None,
            )

        thresholds = matches.grid.threshold_count
        entries = thresholds * (len(spec.params.recall_thresholds) * self._classes + listed.hits.chunk_count)
        bytes_per_draw = 8 * entries + 4 * (curves.hit_count + len(matches.images)) + 1
        self.draws_at_once = padded_weightings(1 + backend.bootstrap_bytes // bytes_per_draw)

    def score(self, counts: NDArray[np.uint32], images: NDArray[np.int32]) -> NDArray[np.float64]:
        """[draws, figures + K] from the counts [draws, N] of the images at N positions. It is NaN where undefined."""
        backend = self._backend
        draws = len(counts)
        padded = np.zeros((self._image_count, padded_weightings(draws)), np.uint32)
        padded[images, :draws] = counts.T
        subsets = {name: padded * members[:, None] for name, members in self._spec.image_subsets.items()}
        weights = {name: backend.upload(each) for name, each in ({None: padded} | subsets).items()}
        parts = [part for key in self._scopes for part in self._means(key, weights[key[2]])]
        results = np.full((self._figure_count + self._classes, padded.shape[1]), np.nan)
        for (rows, _), means in zip(parts, backend.download_all([means for _, means in parts]), strict=True):
            results[rows] = means
        return results.T[:draws]

    def _means(self, key: tuple[int, int, str | None], weights: Array) -> Iterator[tuple[list[int] | slice, Array]]:
        """A scope's rows of the results, and their values."""
        scope = self._scopes[key]
        weightings = weights.shape[1]
        gt_counts = self._backend.empty((self._classes, weightings), np.uint32)
        _sum_weights(self._backend, scope.gts_by_class, weights, gt_counts)
        tracer = scope.reweighted.tracer(weights, gt_counts)
        precision = ap_terms(self._spec, tracer, range(weightings)) if scope.reweighted.gaps else None
        if scope.table:
            yield scope.figure_numbers, scope.table.means(tracer, precision, weightings)
        if key == self._main and precision is not None:
            yield slice(self._figure_count, None), mean_per_category(self._backend, precision)

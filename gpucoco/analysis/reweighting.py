"""Curves under many weightings of the detections at once, without leaving the device."""

from __future__ import annotations

import numpy as np

from gpucoco.analysis.outcomes import select
from gpucoco.backend import Array, Backend, Table
from gpucoco.backend.source import enum
from gpucoco.instances.accumulate import ListedHits, Ranking, Tracer, scan_columns

_WEIGHTINGS_PER_SUM = enum("Reweighting")["WEIGHTINGS_PER_SUM"]


def padded_weightings(count: int) -> int:
    return -(-count // _WEIGHTINGS_PER_SUM) * _WEIGHTINGS_PER_SUM


def sum_weights(backend: Backend, runs: Table, weights: Array, sums: Array) -> None:
    """Fills the first rows of `sums` with the weights [groups, B] of each of the `GroupRuns`."""
    count = len(runs["begin"])
    weightings = weights.shape[1]
    cost = 4 + len(runs["group"]) // max(1, count)
    backend.launch(
        "sum_weights",
        count * weightings // _WEIGHTINGS_PER_SUM,
        runs=runs,
        weight=weights,
        weightings=weightings,
        sums=sums,
        cost=cost,
    )


class Reweighted:
    """The hits of one area range and cap, and the runs of plain false positives between them.

    The hits must have been listed with a capacity of exactly their number. `ranked_group` is the group of each row of
    the ranking. Without `with_precision`, only recall can be traced.
    """

    def __init__(
        self,
        ranking: Ranking,
        listed: ListedHits,
        ranked_group: Array,
        area: int,
        cap: int,
        with_precision: bool = True,
    ) -> None:
        self._backend = backend = ranking.matches.backend
        self._listed = listed
        self._points = ranking.axes.points
        self._scope = area * len(ranking.caps) + cap
        positions = listed.arrays["position"]
        self._group = backend.take(ranked_group, positions)
        self._gaps: Table | None = None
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
            self._gaps = ends | {"group": backend.take(ranked_group, false_positions)}

    def tracer(self, weights: Array, gt_counts: Array) -> Tracer:
        """For uint32 weights [groups, B], under which there are `gt_counts` [K, B]."""
        backend = self._backend
        ahead = {}
        if self._gaps is not None:
            sums = backend.empty((len(self._group) + 1, weights.shape[1]), np.uint32)
            sum_weights(backend, self._gaps, weights, sums)
            scan_columns(backend, sums)
            ahead = {"ahead": sums[1:], "ahead_base": backend.take(sums, self._listed.arrays["starts"])}
        columns = backend.pack(
            "Columns",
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

"""Curves and their means under many weightings of the detections at once, without leaving the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import select
from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.config import Config

# np.mean adds this many terms pairwise, and then such blocks one after another.
_SUM_BLOCK = 8192 if np.lib.NumpyVersion(np.__version__) < "2.3.0" else 2**62


def padded_weightings(count: int) -> int:
    unit = enum("Reweighting")["WEIGHTINGS_PER_ITEM"]
    return -(-count // unit) * unit


class GroupRuns(NamedTuple):
    """`struct GroupRuns` of reweighting.cu."""

    begin: Array
    end: Array
    group: Array

    def sum_weights(self, backend: Backend, weights: Array) -> Array:
        """uint32 [runs, B] from uint32 [groups, B]."""
        runs, weightings = len(self.begin), weights.shape[1]
        sums, items = backend.empty((runs, weightings), np.uint32), runs * weightings // padded_weightings(1)
        backend.launch("sum_weights", items, self, weights, weightings, sums, cost=4 + len(self.group) // max(1, runs))
        return sums


class Lineup:
    """A ranking reduced to its hits, and the runs of false positives between them.

    `order` lists rows by category and descending score, with `starts` [K + 1]. `is_hit`, `is_false` and `group` are by
    row. Without `is_false`, only recall is traced.
    """

    def __init__(
        self,
        backend: Backend,
        config: Config,
        order: Array,
        starts: Array,
        is_hit: Array,
        is_false: Array | None,
        group: Array,
    ) -> None:
        self._backend, self.categories = backend, len(starts) - 1
        hits = select(backend, backend.take(is_hit, order))
        self.hit_rows = backend.take(order, hits.places)
        self._hits = backend.take(hits.before, starts), backend.take(group, self.hit_rows)
        self._gaps, points = None, np.empty(0)
        if is_false is not None:
            false, points = select(backend, backend.take(is_false, order)), np.array(config.params.recall_thresholds)
            begin, end = (backend.empty(len(hits.places), np.int64) for _ in range(2))
            backend.launch(
                "find_gaps", len(begin), hits.places, starts, self.categories, false.before, begin, end, cost=4
            )
            self._gaps = GroupRuns(begin, end, backend.take(group, backend.take(order, false.places)))
        # The reference stops at the first recall point, in the caller's order, that is not reached.
        ascending, needed = np.argsort(points), np.maximum.accumulate(points) if config.strict else points
        self._points = len(points), backend.upload(points[ascending]), backend.upload(needed[ascending])
        self.point_places = np.argsort(ascending)  # of the caller's recall points on the R axis

    def trace(self, outcome: Array, thresholds: int, weights: Array, objects: Array) -> tuple[Array, Array]:
        """Precision [T * R, K, B] and recall [T, K, B], where `objects` [K, B] is not 0. `outcome` is [T, hits]."""
        backend, categories, weightings, points = self._backend, self.categories, weights.shape[1], self._points[0]
        gaps = None if self._gaps is None else self._gaps.sum_weights(backend, weights)
        precision = backend.empty((thresholds * points, categories, weightings), np.float64)
        recall = backend.empty((thresholds, categories, weightings), np.float64)
        lineup = categories, thresholds, len(self.hit_rows), *self._hits, outcome
        width = backend.curves_per_item
        backend.launch(
            "trace_reweighted",
            categories * thresholds * weightings // width,
            *(lineup, self._points, (weightings, weights, objects, gaps, precision, recall), width),
            cost=1 + points + len(self.hit_rows) // max(1, categories),
        )
        return precision, recall


def mean_per_category(backend: Backend, values: Array, objects: Array, means: Array) -> None:
    """[rows, K, B] into `means` [K, B], which are NaN without objects."""
    rows, categories, weightings = values.shape
    columns = categories * weightings
    backend.launch("mean_per_category", columns, values, rows, columns, objects, means, cost=rows)


class Mean:
    """np.mean over some rows of [rows, K, B] and those of some categories that have objects, for each weighting."""

    def __init__(self, backend: Backend, rows: NDArray[np.integer], categories: NDArray[np.integer]) -> None:
        self._backend = backend
        self._rows, self._categories = (backend.upload(listed.astype(np.int32)) for listed in (rows, categories))
        most = max(1, len(rows) * len(categories))
        self._blocks, self._depth, part = -(-most // _SUM_BLOCK), 0, min(most, _SUM_BLOCK)
        while part > 128:
            self._depth, part = self._depth + 1, part // 2 + 8  # the larger half has no more terms than this

    def compute(self, values: Array, objects: Array, means: Array) -> None:
        """Fills `means` [B]; NaN where there are no terms."""
        backend, (_, categories, weightings), listed = self._backend, values.shape, len(self._categories)
        defined = backend.empty((listed, weightings), np.int32), backend.empty(weightings, np.int32)
        terms = values, categories, weightings, self._rows, len(self._rows), *defined
        leaves = backend.empty((self._blocks << self._depth) * weightings, np.float64)
        tree = _SUM_BLOCK, self._blocks, self._depth, leaves
        backend.launch("list_defined", weightings, terms, self._categories, listed, objects, cost=listed)
        backend.launch("sum_leaves", len(leaves), terms, tree, cost=128)
        backend.launch("join_leaves", weightings, terms, tree, means, cost=len(leaves) // weightings)

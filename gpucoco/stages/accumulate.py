"""Recall and precision from a ranking, for every area range, threshold and cap."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Packed, backend_for, index_key, score_key, starts
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.params import sorted_caps
from gpucoco.profiling import stage
from gpucoco.stages.match import Matches

Floats = NDArray[np.float64]
MOST_RESULT_ENTRIES = 2**30  # of `precision`: 8 GiB


class Ranking:
    """The detections by category, descending score, image and rank. Any number of `Curves` can share it."""

    @stage("accumulate")
    def __init__(
        self, matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
    ) -> None:
        self.matches = matches
        backend, params, rows = matches.backend, matches.config.params, matches.detections
        self.caps = params.caps if max_dets is None else self._lower_caps(max_dets)
        self.category_ids, category_axis = self._category_axis(category_ids)
        self.category_axis = backend.upload(category_axis)
        categories, count = len(self.category_ids), len(rows["image"])
        entries = matches.grid.criterion_count * len(params.recall_thresholds) * categories * len(self.caps)
        if entries > MOST_RESULT_ENTRIES:
            raise InvalidConfig(f"the grid has {entries:,} entries, over the limit of {MOST_RESULT_ENTRIES:,}")

        segment, tag = backend.empty(count, np.int32), backend.empty(count, np.uint32)
        cell_caps = self.caps if matches.config.protocol.caps_cells else [MOST_ROWS]
        caps = backend.upload(np.array(cell_caps, np.int64))
        backend.launch(
            "tag_rows", count, matches.detections, matches.grid, caps, len(caps), self.category_axis, segment, tag
        )
        # Within an image the store is in rank order, and the sort is stable.
        by_segment = index_key(segment, categories)
        keys = [
            by_segment,
            score_key(rows["score"], matches.wide_scores),
            index_key(rows["image"], len(matches.images)),
        ]
        self.order = backend.order(keys, count)
        self.starts = backend.segment_starts(by_segment, self.order, categories)  # [K + 1]; unscored rows follow
        self.tag = backend.take(tag, self.order)

    def _lower_caps(self, max_dets: Iterable[int]) -> tuple[int, ...]:
        caps, config = sorted_caps(max_dets), self.matches.config
        if caps[-1] > config.params.caps[-1] or (not config.protocol.caps_cells and caps != config.params.caps):
            raise InvalidConfig(
                f"max_dets={list(caps)} needs new matching, since this evaluator matched with {list(config.params.caps)}"
            )
        return caps

    def _category_axis(self, wanted: Iterable[Id] | None) -> tuple[tuple[Id, ...], NDArray[np.int32]]:
        """The ids along the results' K axis, and each stored category's place on it."""
        stored = self.matches.categories
        axis = np.arange(len(stored) + 1, dtype=np.int32)
        axis[-1] = -1  # for those that LVIS sets aside
        if not self.matches.config.params.use_cats:
            if wanted is not None:
                raise InvalidConfig("without use_cats, selecting categories needs new matching: pass them in Params")
            axis[:-1] = 0
            return (-1,), axis
        if wanted is None:
            return stored.values, axis
        places, axis[:] = self.matches.positions("category_ids", wanted), -1
        axis[places] = np.arange(len(places))
        return tuple(stored.array[places].tolist()), axis


class Chunks(NamedTuple):
    """`struct Chunks` of chunks.cuh."""

    categories: int
    starts: Array
    length: int

    def needed_for(self, rows: int) -> int:
        return rows // self.length + self.categories if self.categories else 0


class Hits(NamedTuple):
    """`struct Hits` of hits.cuh."""

    size: int
    score: Array
    first_cap: Array
    found: Array
    flipped: Array
    ahead: Array


def _scan(backend: Backend, chunks: Chunks, counts: Array) -> tuple[Array, NDArray[np.uint32]]:
    """Per-chunk counters summed over each chunk's predecessors, and per category on the host."""
    counters = counts.shape[1]
    before, totals = backend.empty(counts.shape, np.uint32), backend.empty((chunks.categories, counters), np.uint32)
    backend.launch("scan_chunks", chunks.categories * counters, chunks, counters, counts, before, totals)
    return before, backend.download(totals)


class Curves:
    """The curves of a ranking, on the images whose `image_weight` (uint32 [I]) is 1 rather than 0; default all.

    It keeps only the hits, not the store. `recall` is ready at once; precision is traced one cap at a time, on demand.
    """

    @stage("accumulate")
    def __init__(self, ranking: Ranking, image_weight: Array | None = None) -> None:
        matches = ranking.matches
        self.backend, self.caps, self.category_ids = matches.backend, ranking.caps, ranking.category_ids
        self._grid, self._strict = matches.grid, matches.config.strict
        self._recall_points = matches.config.params.recall_thresholds
        self._list_hits(ranking, image_weight)
        self.objects = self._count_objects(ranking, image_weight)  # [K, A]
        self.recall = self._count_hits()  # [T, K, A, M]
        self._columns = np.add.accumulate(self.objects > 0, dtype=np.int32)
        self._firsts = [0, *itertools.accumulate(self._columns.max(axis=0, initial=0).tolist())]

    def _list_hits(self, ranking: Ranking, image_weight: Array | None) -> None:
        backend, grid, caps, categories = self.backend, self._grid, len(self.caps), len(self.category_ids)
        counters = caps * grid.size_classes + 1
        rows = (ranking.order, ranking.tag, image_weight, caps, counters), ranking.matches.detections
        chunks = Chunks(categories, ranking.starts, max(backend.chunk_rows, counters))
        counts = backend.zeros((chunks.needed_for(len(ranking.order)), counters), np.uint32)
        cost = len(ranking.order) // max(1, len(counts))
        backend.launch("count_rows", len(counts), *rows, chunks, counts, cost=cost)
        running, totals = _scan(backend, chunks, counts)

        hit_starts = starts(totals[:, -1]).astype(np.int32)
        size = int(hit_starts[-1])
        self._chunks = Chunks(
            categories, backend.upload(hit_starts), max(backend.chunk_rows // 4, grid.criterion_count)
        )
        self._hits = Hits(
            size,
            score=backend.empty(size, np.float64),
            first_cap=backend.empty(size, np.uint16),
            found=backend.empty((size, grid.words), np.uint64),
            flipped=backend.empty((size, grid.words), np.uint64),
            ahead=backend.empty((caps, size, grid.area_count), np.uint32),
        )
        backend.launch(
            "list_hits", len(counts), *rows, chunks, grid, self._chunks.starts, running, self._hits, cost=4 * cost
        )
        self._top_score = backend.empty(categories, np.float64)
        backend.launch("find_top_scores", categories, *rows, chunks, self._top_score)

    def _count_objects(self, ranking: Ranking, image_weight: Array | None) -> NDArray[np.uint32]:
        backend, objects = self.backend, ranking.matches.ground_truth
        counts = backend.zeros((len(self.category_ids), self._grid.size_classes), np.uint32)
        columns = objects["image"], objects["category"], objects["size"]
        # A cost of 0 keeps this on one CPU thread: several would fight over the common categories' counters.
        backend.launch(
            "count_ground_truth",
            len(columns[0]),
            *columns,
            image_weight,
            ranking.category_axis,
            self._grid,
            counts,
            cost=0,
        )
        return np.asarray(backend.download(counts) @ self._grid.sizes_in_areas, np.uint32)

    def _count_hits(self) -> NDArray[np.float64]:
        backend, grid, caps, hits = self.backend, self._grid, len(self.caps), self._hits
        counts = backend.empty((self._chunks.needed_for(hits.size), caps * 2 * grid.criterion_count), np.uint32)
        cost = 8 * hits.size // max(1, len(counts)) + grid.criterion_count
        backend.launch("count_hits", len(counts) * caps, hits, self._chunks, grid, caps, counts, cost=cost)
        self._before, totals = _scan(backend, self._chunks, counts)
        found = totals.reshape(-1, caps, 2, grid.area_count, grid.threshold_count)[:, :, 0].transpose(3, 0, 2, 1)
        objects = self.objects[:, :, None]
        recall: NDArray[np.float64] = np.divide(found, objects, out=np.full(found.shape, -1.0), where=objects > 0)
        return recall

    def _layout(self, backend: Backend) -> tuple[Any, ...]:
        """`struct CurveLayout` of curves.cu."""
        sizes = len(self.category_ids), self._grid.area_count, self._grid.threshold_count, len(self._recall_points)
        return *sizes, *map(backend.upload, (self.objects, self._columns, np.array(self._firsts)))

    def _by_area(self, traced: Floats) -> list[Floats]:
        shape = self._grid.threshold_count, len(self._recall_points)
        size = shape[0] * shape[1]
        return [traced[size * a : size * b].reshape(*shape, b - a) for a, b in itertools.pairwise(self._firsts)]

    @stage("curves")
    def _trace(self, cap: int, with_scores: bool) -> list[Floats]:
        """[precision] or [precision, scores] at `caps[cap]`, on the host, as `CurveLayout` describes."""
        backend, grid, hits, points = self.backend, self._grid, self._hits, self._recall_points
        ascending, chunks = sorted(points), len(self._before)
        with backend.active():
            size = self._firsts[-1] * grid.threshold_count * len(points)
            precision = backend.zeros(size, np.float64)
            scores = backend.zeros(size, np.float64) if with_scores else None
            curves = *self._layout(backend), backend.upload(np.array(ascending)), precision, scores
            cost = 8 * hits.size // max(1, chunks) + 8 * grid.threshold_count
            arguments = hits, self._chunks, grid, len(self.caps), cap, self._before, chunks, curves
            backend.launch("trace_curves", grid.area_count * chunks, *arguments, cost=cost)
            items = grid.criterion_count * len(self.category_ids)
            backend.launch("finish_curves", items, self._top_score, curves, cost=1 + len(points) // 4)
            traced = [backend.download(array) for array in (precision, scores) if array is not None]
        if ascending != list(points):
            for values in traced:
                self._to_given_order(values, cap)
        return traced

    def _to_given_order(self, traced: Floats, cap: int) -> None:
        points = self._recall_points
        for area, values in enumerate(self._by_area(traced)):
            values[:] = values[:, np.argsort(np.argsort(points))]
            if self._strict:  # the reference stops at the first point that is not reached, and leaves the rest 0
                recall = self.recall[:, self.objects[:, area] > 0, area, cap]
                values[recall[:, None] < np.maximum.accumulate(points)[:, None]] = 0

    def precision(self, cap: int = -1) -> list[Floats]:
        """At `caps[cap]`, for each area range: [T, R, its categories that have objects]."""
        return self._by_area(self._trace(cap % len(self.caps), with_scores=False)[0])

    def full_arrays(self) -> list[Floats]:
        """Precision and scores as the reference has them: [T, R, K, A, M], with -1 where there are no objects."""
        host, (thresholds, categories, areas, caps) = backend_for("cpu"), self.recall.shape
        shape, layout = (thresholds, len(self._recall_points), categories, areas, caps), self._layout(host)
        arrays = [host.empty(shape, np.float64) for _ in range(2)]
        for cap in range(caps):
            for array, values in zip(arrays, self._trace(cap, with_scores=True), strict=True):
                given = layout, host.upload(values), caps, cap
                host.launch("spread_curves", shape[0] * shape[1], *given, array, cost=categories * areas)
        return [host.download(array) for array in arrays]

    def moved_to(self, backend: Backend) -> Curves:
        moved = copy.copy(self)
        vars(moved).update({name: _move(value, self.backend, backend) for name, value in vars(self).items()})
        moved.backend = backend
        return moved


def _move(value: Any, source: Backend, target: Backend) -> Any:
    if isinstance(value, Array | Packed):
        return target.adopt(value, source)
    return type(value)(*(_move(member, source, target) for member in value)) if hasattr(value, "_fields") else value

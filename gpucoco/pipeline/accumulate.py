"""One sort of the stored matches, and precision/recall curves from it for every area, threshold and cap."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, index_key, score_key
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.params import sorted_caps
from gpucoco.pipeline.grid import sizes_in_areas
from gpucoco.pipeline.matches import Matches
from gpucoco.profiling import stage

MOST_RESULT_ENTRIES = 2**30  # of `precision`: 8 GiB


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


class Ranking:
    """The detections by category, descending score, image and rank. Any number of `Curves` can share it."""

    @stage("accumulate")
    def __init__(
        self, matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
    ) -> None:
        self.matches = matches
        backend, params, rows = matches.backend, matches.plan.params, matches.tables["detections"]
        self.caps = params.caps if max_dets is None else self._lower_caps(max_dets)
        self.category_ids, category_axis = self._category_axis(category_ids)
        self.category_axis = backend.upload(category_axis)
        categories, count = len(self.category_ids), len(rows["image"])
        entries = matches.grid.lanes * len(params.recall_thresholds) * categories * len(self.caps)
        if entries > MOST_RESULT_ENTRIES:
            raise InvalidConfig(f"the grid has {entries:,} entries, over the limit of {MOST_RESULT_ENTRIES:,}")

        segment, tag = backend.empty(count, np.int32), backend.empty(count, np.uint32)
        cell_caps = [MOST_ROWS] if matches.plan.lvis else self.caps  # LVIS' cap is per image, and already applied
        caps = backend.upload(np.array(cell_caps, np.int64))
        backend.launch(
            "tag_rows", count, matches.stored, matches.grid, caps, len(caps), self.category_axis, segment, tag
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
        caps, plan = sorted_caps(max_dets), self.matches.plan
        if caps[-1] > plan.params.caps[-1] or (plan.lvis and caps != plan.params.caps):
            raise InvalidConfig(
                f"max_dets={list(caps)} needs new matching, since this evaluator matched with {list(plan.params.caps)}"
            )
        return caps

    def _category_axis(self, wanted: Iterable[Id] | None) -> tuple[tuple[Id, ...], NDArray[np.int32]]:
        """The ids along the results' K axis, and each stored category's place on it."""
        stored = self.matches.categories
        axis = np.full(len(stored) + 1, -1, np.int32)
        if not self.matches.plan.params.use_cats:
            if wanted is not None:
                raise InvalidConfig("without use_cats, selecting categories needs new matching: pass them in Params")
            axis[:-1] = 0
            return (-1,), axis
        places = np.arange(len(stored)) if wanted is None else self.matches.positions("category_ids", wanted)
        axis[places] = np.arange(len(places))
        return tuple(stored.array[places].tolist()), axis


class Curves:
    """The curves of a ranking, on the images whose `image_weight` (uint32 [I]) is 1 rather than 0; default all.

    It keeps only the hits, not the store. `recall` is ready at once; precision is traced one cap at a time, on demand.
    """

    @stage("accumulate")
    def __init__(self, ranking: Ranking, image_weight: Array | None = None) -> None:
        matches = ranking.matches
        self.backend, self.caps, self.category_ids = matches.backend, ranking.caps, ranking.category_ids
        self._grid, self._strict = matches.grid, matches.plan.strict
        self._recall_points = np.array(matches.plan.params.recall_thresholds)
        self._list_hits(ranking, image_weight)
        self.objects = self._count_objects(ranking, image_weight)  # [K, A]
        self.recall = self._count_hits()  # [T, K, A, M]

    def _list_hits(self, ranking: Ranking, image_weight: Array | None) -> None:
        backend, grid, caps, categories = self.backend, self._grid, len(self.caps), len(self.category_ids)
        counters = caps * grid.size_classes + 1
        rows = (ranking.order, ranking.tag, image_weight, caps, counters), ranking.matches.stored
        chunks = Chunks(categories, ranking.starts, max(backend.chunk_rows, counters))
        counts = backend.zeros((chunks.needed_for(len(ranking.order)), counters), np.uint32)
        cost = len(ranking.order) // max(1, len(counts))
        backend.launch("count_rows", len(counts), *rows, chunks, counts, cost=cost)
        running, totals = _scan(backend, chunks, counts)

        hit_starts = np.concatenate([[0], np.cumsum(totals[:, -1])]).astype(np.int32)
        size = int(hit_starts[-1])
        self._chunks = Chunks(categories, backend.upload(hit_starts), max(backend.chunk_rows // 4, grid.lanes))
        self._hits = Hits(
            size,
            score=backend.empty(size, np.float64),
            first_cap=backend.empty(size, np.uint16),
            found=backend.empty((size, grid.words), np.uint64),
            flipped=backend.empty((size, grid.words), np.uint64),
            ahead=backend.empty((caps, size, grid.areas), np.uint32),
        )
        backend.launch(
            "list_hits", len(counts), *rows, chunks, grid, self._chunks.starts, running, self._hits, cost=4 * cost
        )
        self._top_score = backend.empty(categories, np.float64)
        backend.launch("find_top_scores", categories, *rows, chunks, self._top_score)

    def _count_objects(self, ranking: Ranking, image_weight: Array | None) -> NDArray[np.uint32]:
        backend, objects = self.backend, ranking.matches.tables["objects"]
        counts = backend.zeros((len(self.category_ids), self._grid.size_classes), np.uint32)
        columns = objects["image"], objects["category"], objects["size"]
        # A cost of 0 keeps this on one CPU thread: several would fight over the common categories' counters.
        backend.launch(
            "count_objects", len(columns[0]), *columns, image_weight, ranking.category_axis, self._grid, counts, cost=0
        )
        return np.asarray(backend.download(counts) @ sizes_in_areas(ranking.matches.plan.params), np.uint32)

    def _count_hits(self) -> NDArray[np.float64]:
        backend, grid, caps, hits = self.backend, self._grid, len(self.caps), self._hits
        counts = backend.empty((self._chunks.needed_for(hits.size), caps * 2 * grid.lanes), np.uint32)
        cost = 8 * hits.size // max(1, len(counts)) + grid.lanes
        backend.launch("count_hits", len(counts) * caps, hits, self._chunks, grid, caps, counts, cost=cost)
        self._before, totals = _scan(backend, self._chunks, counts)
        found = totals.reshape(-1, caps, 2, grid.areas, grid.thresholds)[:, :, 0].transpose(3, 0, 2, 1)
        objects = self.objects[:, :, None]
        recall: NDArray[np.float64] = np.divide(found, objects, out=np.full(found.shape, -1.0), where=objects > 0)
        return recall

    @stage("curves")
    def _trace_ascending(self, cap: int, with_scores: bool) -> list[Array]:
        backend, grid, hits, categories = self.backend, self._grid, self._hits, len(self.category_ids)
        shape = grid.areas, grid.thresholds, len(self._recall_points), categories
        traced = [backend.zeros(shape, np.float64) for _ in range(1 + with_scores)]
        points, objects = backend.upload(np.sort(self._recall_points)), backend.upload(self.objects)
        curves = (categories, len(points), points, objects, traced[0], traced[1] if with_scores else None)
        chunks = len(self._before)
        cost = 8 * hits.size // max(1, chunks) + 8 * grid.thresholds
        arguments = hits, self._chunks, grid, len(self.caps), cap, self._before, chunks, curves
        backend.launch("trace_curves", grid.areas * chunks, *arguments, cost=cost)
        backend.launch("finish_curves", grid.lanes * categories, grid, self._top_score, curves, cost=len(points) // 2)
        return traced

    def trace(self, cap: int, with_scores: bool = False) -> list[NDArray[np.float64]]:
        """[precision] or [precision, scores] at `caps[cap]`, each [A, T, R, K]."""
        with self.backend.active():
            traced = [self.backend.download(array) for array in self._trace_ascending(cap, with_scores)]
        points = self._recall_points
        if (np.diff(points) >= 0).all():
            return traced
        traced = [array[:, :, np.argsort(np.argsort(points))] for array in traced]
        if self._strict:  # the reference stops at the first point that is not reached, and leaves the rest 0
            recall = self.recall[..., cap].transpose(2, 0, 1)[:, :, None]
            stopped = (recall >= 0) & (recall < np.maximum.accumulate(points)[:, None])
            traced = [np.where(stopped, 0.0, array) for array in traced]
        return traced

    def moved_to(self, backend: Backend) -> Curves:
        moved = copy.copy(self)
        vars(moved).update({name: _move(value, self.backend, backend) for name, value in vars(self).items()})
        moved.backend = backend
        return moved


def _move(value: Any, source: Backend, target: Backend) -> Any:
    if isinstance(value, Array):
        return target.upload(source.download(value))
    return type(value)(*(_move(member, source, target) for member in value)) if hasattr(value, "_fields") else value

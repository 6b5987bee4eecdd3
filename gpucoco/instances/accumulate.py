"""Sorts all the stored matches once, reduces them to their hits, and traces recall and precision."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Packed, Table, index_key, score_key
from gpucoco.backend.source import enum
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.instances.match import Matches
from gpucoco.params import distinct_ids, sorted_caps
from gpucoco.profiling import stage
from gpucoco.spec import Spec

MOST_RESULT_ENTRIES = 2**30  # `precision` then takes 8 GiB.
_FIRST_CAP_BIT = enum("TagBit")["FIRST_CAP_BIT"]
_FURTHER_COUNTERS = enum("RowCounter")["FURTHER_COUNTERS"]


class Axes(NamedTuple):
    """The axes of the results, and the constant tables that kernels need for them."""

    caps: tuple[int, ...]
    category_ids: tuple[Id, ...]
    for_tags: dict[str, Any]  # Arguments of `tag_rows`.
    points: Packed  # `RecallPoints`


def _lower_caps(spec: Spec, max_dets: Iterable[int]) -> tuple[int, ...]:
    caps = sorted_caps(max_dets)
    if caps[-1] > spec.caps[-1] or (spec.protocol.cap_scope == "image" and caps != spec.caps):
        raise InvalidConfig(
            f"max_dets={list(caps)} needs new matching, since this evaluator matched with {list(spec.caps)}"
        )
    return caps


def _category_axis(matches: Matches, wanted: Iterable[Id] | None) -> tuple[tuple[Id, ...], NDArray[np.int32]]:
    """The ids along the results' K axis, and each stored category's position on it."""
    stored = matches.categories
    axis = np.arange(len(stored) + 1, dtype=np.int32)
    axis[-1] = -1  # For the rows that are set aside.
    if not matches.spec.params.use_cats:
        if wanted is not None:
            raise InvalidConfig("without use_cats, selecting categories needs new matching: pass them in Params")
        axis[:-1] = 0
        return (-1,), axis
    if wanted is None:
        return stored.values, axis
    positions = matches.positions("category_ids", wanted)
    axis[:] = -1
    axis[positions] = np.arange(len(positions))
    return tuple(stored.array[positions].tolist()), axis


def make_axes(matches: Matches, caps: tuple[int, ...], wanted: Iterable[Id] | None) -> Axes:
    spec = matches.spec
    category_ids, category_axis = _category_axis(matches, wanted)
    points = np.array(spec.params.recall_thresholds)
    if spec.protocol.ap_rule == "trapezoid":
        points = np.nextafter(points, np.inf)
    entries = matches.grid.criterion_count * len(points) * len(category_ids) * len(caps)
    if entries > MOST_RESULT_ENTRIES:
        raise InvalidConfig(f"the grid has {entries:,} entries, over the limit of {MOST_RESULT_ENTRIES:,}")

    def as_tags(first_bit: int, bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
        tags = np.zeros((len(bits), _FIRST_CAP_BIT + len(caps) + matches.grid.area_count), np.bool_)
        tags[:, first_bit : first_bit + bits.shape[1]] = bits
        return np.packbits(tags, axis=1, bitorder="little")

    ascending = np.argsort(points, kind="stable").astype(np.int32)
    # The reference stops at the first point, in the caller's order, that is not reached, and leaves the rest at 0.
    cutoffs = np.maximum.accumulate(points) if spec.strict else points
    tables: dict[str, NDArray[Any]] = {
        "caps": np.array(caps if spec.protocol.cap_scope == "cell" else [MOST_ROWS], np.int64),
        "cap_tags": as_tags(_FIRST_CAP_BIT, np.arange(len(caps) + 1)[:, None] <= np.arange(len(caps))),
        "size_tags": as_tags(_FIRST_CAP_BIT + len(caps), matches.grid.sizes_in_areas),
        "category_axis": category_axis,
    }
    value, row, cutoff, *uploaded = matches.backend.upload_all(
        [points[ascending], ascending, cutoffs[ascending], *tables.values()]
    )
    sizes = {"cap_count": len(caps), "tag_bytes": tables["cap_tags"].shape[1], "flag_bytes": matches.grid.flag_bytes}
    packed = matches.backend.pack(
        "RecallPoints",
        count=len(points),
        value=value,
        row=row,
        cutoff=cutoff,
        epsilon=spec.protocol.precision_epsilon,
    )
    return Axes(caps, category_ids, dict(zip(tables, uploaded, strict=True)) | sizes, packed)


class Ranking:
    """The detections by category, descending score, image and rank. One serves all criteria, caps and images."""

    @stage("accumulate")
    def __init__(
        self, matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
    ) -> None:
        self.matches = matches
        backend = matches.backend
        spec = matches.spec
        caps = spec.caps if max_dets is None else _lower_caps(spec, max_dets)
        wanted = None if category_ids is None else distinct_ids("category_ids", category_ids)
        depends_on = caps, wanted, matches.categories, matches.grid
        self.axes = spec.shared(backend, "axes", lambda: make_axes(matches, caps, wanted), depends_on)
        self.caps = caps
        self.category_ids = self.axes.category_ids

        rows = matches.detections
        count = len(rows["image"])
        segment = backend.empty(count, np.int32)
        self.tags = backend.empty((count, self.axes.for_tags["tag_bytes"]), np.uint8)
        backend.launch("tag_rows", count, rows=rows, **self.axes.for_tags, segment=segment, tags=self.tags)
        by_segment = index_key(segment, len(self.category_ids))
        # Within an image the store is in rank order, and the sort is stable.
        keys = [
            by_segment,
            score_key(rows["score"], matches.wide_scores),
            index_key(rows["image"], len(matches.images.values)),
        ]
        self.order = backend.order(keys, count)
        self.starts = backend.segment_starts(by_segment, self.order, len(self.category_ids))  # Unscored rows follow.


def make_chunks(starts: Array, rows: int, length: int) -> tuple[dict[str, Any], int]:
    """`Chunks` of about this length over at most so many rows, and how many there are."""
    categories = len(starts) - 1
    shift = (length - 1).bit_length()
    return {"categories": categories, "starts": starts, "shift": shift}, categories and (rows >> shift) + categories


def scan_columns(backend: Backend, counts: Array) -> None:
    """Turns uint32 counts, with one spare row at the end, into the sums above each."""
    rows = len(counts) - 1
    columns = counts.row_bytes // 4
    backend.launch("scan_columns", columns, counts=counts, rows=rows, columns=columns, cost=1 + rows)


class ListedHits(NamedTuple):
    hits: Packed
    rows: Packed  # `RankedRows`
    arrays: Table  # The arrays of the `HitList`.


def list_hits(ranking: Ranking, image_weight: Array | None, capacity: int) -> ListedHits:
    """The hits on the images whose `image_weight` is not 0. They are whole only if `total` is within the capacity."""
    matches = ranking.matches
    backend = matches.backend
    grid = matches.grid
    stored = matches.detections
    order = ranking.order
    count = len(order)
    caps = len(ranking.caps)
    scopes = grid.area_count * caps
    tag_planes = 8 * ranking.tags.shape[1]
    tags: dict[str, Any] = {"count": tag_planes, "words": backend.empty((-(-count // 64), tag_planes), np.uint64)}
    backend.launch(
        "pack_rows",
        8 * len(tags["words"]),
        order=order,
        count=count,
        tags=ranking.tags,
        image=stored["image"],
        image_weight=image_weight,
        planes=tags,
        cost=4,
    )
    # A chunk is at least as long as it has counters, so that those never take more memory than the rows.
    counters = scopes + _FURTHER_COUNTERS
    chunk_length = max(2 * backend.chunk_rows, counters)
    chunks, chunk_count = make_chunks(ranking.starts, count, chunk_length)
    rows = backend.pack("RankedRows", chunks=chunks, tags=tags, caps=caps, scopes=scopes, chunk_count=chunk_count)
    before = backend.empty((chunk_count + 1, counters), np.uint32)
    cost = 2 + count // (32 * chunk_count + 1)
    backend.launch("count_rows", chunk_count * counters, rows=rows, counts=before, cost=cost)
    scan_columns(backend, before)

    allocate = backend.empty if chunk_count else backend.zeros
    listed = {
        "total": allocate(1, np.int64),
        "starts": allocate(len(ranking.starts), np.int32),
        "position": backend.empty(capacity, np.int32),
        "ahead": backend.empty((capacity, scopes), np.uint32),
        "top_score": backend.empty(len(ranking.category_ids), np.float64),
    }
    parts, part_count = make_chunks(ranking.starts, count, -(-chunk_length // backend.chunk_parts))
    backend.launch(
        "list_hits",
        part_count * counters,
        rows=rows,
        parts=parts,
        before=before,
        order=order,
        score=stored["score"],
        list={"capacity": capacity, **listed},
        cost=4 * cost,
    )
    planes = tag_planes + 16 * grid.flag_bytes
    words = backend.empty((-(-capacity // 64), planes), np.uint64)
    chunks, chunk_count = make_chunks(listed["starts"], capacity, max(backend.chunk_hits, grid.criterion_count))
    hits = backend.pack(
        "Hits",
        chunks=chunks,
        planes={"count": planes, "words": words},
        first_found_plane=tag_planes,
        first_counted_plane=tag_planes + 8 * grid.flag_bytes,
        caps=caps,
        thresholds=grid.threshold_count,
        score=backend.empty(capacity, np.float64),
        top_score=listed["top_score"],
        chunk_count=chunk_count,
    )
    backend.launch(
        "pack_hits",
        64 * len(words) // backend.group_values,
        position=listed["position"],
        order=order,
        tags=ranking.tags,
        rows=stored,
        grid=grid,
        hits=hits,
        cost=32,
    )
    return ListedHits(hits, rows, listed)


class Tracer:
    """Traces the curves of some `Hits` in a `CurveSet`. `recall` [T, K, B] is queued at once."""

    def __init__(self, backend: Backend, hits: Packed, columns: Packed, points: Packed) -> None:
        self.backend = backend
        self.hits = hits
        self.columns = columns
        self.points = points
        self.categories: int = hits.chunks["categories"]
        self._width = backend.vector if columns.members.get("weight") is not None else 1
        curves = hits.thresholds * columns.count
        self.before = backend.empty((hits.chunk_count + 1, 2 * curves), np.uint32)
        self._hits_per_chunk = len(hits.score) // (hits.chunk_count + 1)
        cost = 2 + self._hits_per_chunk // (1 if self._width > 1 else 64)
        backend.launch(
            "count_hits",
            hits.chunk_count * curves // self._width,
            hits=hits,
            columns=columns,
            counts=self.before,
            cost=cost,
        )
        scan_columns(backend, self.before)
        self.recall = backend.empty((hits.thresholds, self.categories, columns.count), np.float64)
        backend.launch(
            "measure_recall",
            curves * self.categories,
            hits=hits,
            columns=columns,
            before=self.before,
            recall=self.recall,
            cost=2,
        )

    @stage("curves")
    def trace(self, traced: range, with_scores: bool = False) -> Table:
        """`precision`, and perhaps `scores`, for some of the columns: [T, R, K, those columns]."""
        backend = self.backend
        hits = self.hits
        shape = hits.thresholds, self.points.count, self.categories, len(traced)
        arrays = {name: backend.zeros(shape, np.float64) for name in ("precision", "scores")[: 1 + with_scores]}
        out = backend.pack("Traced", count=len(traced), first=traced.start, step=traced.step, **arrays)
        shared = {"hits": hits, "columns": self.columns, "points": self.points, "out": out}
        gt_counts = self.columns.gt_counts
        needed = backend.empty(math.prod(gt_counts.shape) * (self.points.count + 1), np.uint32)
        backend.launch("count_needed", len(needed), gt_counts=gt_counts, points=self.points, needed=needed)
        items = hits.chunk_count * hits.thresholds * len(traced) // self._width
        cost = (16 + self._hits_per_chunk // 8) * self._width
        backend.launch("trace_curves", items, **shared, before=self.before, needed=needed, cost=cost)
        items = hits.thresholds * -(-self.categories * len(traced) // backend.vector)
        finish = "finish_few_curves" if items <= backend.few_items else "finish_curves"
        backend.launch(finish, items, **shared, recall=self.recall, cost=1 + self.points.count * len(arrays))
        return arrays

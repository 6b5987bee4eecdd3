"""Narrows each ranked detection's objects down to a span, and provides its similarity to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.geometry.base import Candidates, Geometry, PairList
from gpucoco.pipeline.rows import BoxIous, Rows, Table, objects_struct
from gpucoco.profiling import stage


class Spans(NamedTuple):
    """int32 [N] each: the range of places that holds the objects that each ranked detection might match."""

    first: Array
    length: Array


class Pairs(NamedTuple):
    """`struct Pairs` of similarities.cuh."""

    first: Array
    offsets: Array
    object: Array | None
    similarity: Array


@stage("candidates")
def find_spans(
    backend: Backend, ranked: Table, ious: BoxIous, objects: Rows, *, use_cats: bool, cap: int, floor: float
) -> Spans:
    count = len(ious.order)
    spans = Spans(backend.empty(count, np.int32), backend.empty(count, np.int32))
    cells = ranked["image"], ranked["category"], ranked["rank"]
    backend.launch("find_spans", count, *cells, ious, objects_struct(objects), use_cats, cap, floor, *spans, cost=4)
    return spans


@stage("similarity")
def measure_pairs(
    geometry: Geometry,
    given: Rows,
    ious: BoxIous,
    spans: Spans,
    objects: Rows,
    reserve_pairs: Callable[[int], object] = lambda pairs: None,
) -> tuple[Pairs, Spans]:
    """The similarities of the pairs that the geometry finds within `spans`, and each row's span among those pairs.

    `reserve_pairs` is told the number of pairs before they are allocated, and may raise.
    """
    backend = geometry.backend
    pair_list = PairList(ious.order, *spans, counts=spans.length)
    if geometry.floor > 0:  # otherwise every object of a span makes a pair
        pair_list = pair_list._replace(counts=backend.empty(len(ious.order), np.int32))
        geometry.list_pairs(pair_list, ious, given, objects)
    offsets = backend.offsets(pair_list.counts)
    count = int(backend.download(offsets[-1:])[0])  # waits
    reserve_pairs(count)
    pair_list = pair_list._replace(offsets=offsets)
    if not geometry.is_box_iou:
        pair_list = pair_list._replace(detection=backend.empty(count, np.int32), object=backend.empty(count, np.int32))
        geometry.list_pairs(pair_list, ious, given, objects)
    similarity = geometry.measure(Candidates(ious, pair_list, count), given, objects)
    return Pairs(spans.first, offsets, pair_list.object, similarity), Spans(spans.first, pair_list.counts)

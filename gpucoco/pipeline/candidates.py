"""Narrows each ranked detection's objects down to a span, and provides its similarity to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.pipeline.geometry.base import Candidates, Geometry
from gpucoco.pipeline.rows import BoxIous, Rows, Table, objects_struct
from gpucoco.profiling import stage


class Spans(NamedTuple):
    """int32 [N] each: the run of objects that each ranked detection might match."""

    first: Array
    length: Array


class Pairs(NamedTuple):
    """`struct Pairs` of similarities.cuh."""

    first: Array
    offsets: Array
    similarity: Array


def make_sieves(backend: Backend, boxes: Array, flags: Array) -> Array:
    """Of the sorted objects; see sieve.cuh."""
    count, (per_sieve, _, axes, words) = len(boxes), enum("SieveSize").values()
    sieves = backend.empty((-(-count // per_sieve) * axes, words), np.uint64)
    backend.launch("make_sieves", len(sieves), boxes, flags, count, sieves, cost=2 * per_sieve)
    return sieves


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
    order: Array,
    spans: Spans,
    objects: Rows,
    reserve_pairs: Callable[[int], object] = lambda pairs: None,
) -> Pairs:
    """`reserve_pairs` is told the number of pairs before they are allocated, and may raise."""
    offsets = geometry.backend.offsets(spans.length)
    count = int(geometry.backend.download(offsets[-1:])[0])  # waits
    reserve_pairs(count)
    return Pairs(spans.first, offsets, geometry.measure(Candidates(order, spans.first, offsets, count), given, objects))

"""Runs the greedy matching of matching.cu on either source of similarities."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.candidates import Pairs, Spans
from gpucoco.pipeline.grid import Grid
from gpucoco.pipeline.rows import BoxIous, Rows, objects_struct


class Matching(NamedTuple):
    """`struct Matching` of matching.cu."""

    rows: int
    rank: Array
    span_first: Array
    span_length: Array
    taken: Array
    matched: Array
    ignored: Array
    partner: Array | None
    partner_lane: int


def match_greedily(
    backend: Backend,
    grid: Grid,
    rank: Array,
    spans: Spans,
    objects: Rows,
    similarities: BoxIous | Pairs,
    partner_lane: int | None,
) -> Matching:
    """With a `partner_lane`, it also records which object each detection takes in that lane."""
    count = len(rank)
    taken = backend.zeros((len(objects), grid.words), np.uint64)
    matched, ignored = (backend.zeros((count, grid.flag_bytes), np.uint8) for _ in range(2))
    partner = None if partner_lane is None else backend.zeros(count, np.int32)
    matching = Matching(count, rank, *spans, taken, matched, ignored, partner, partner_lane or 0)
    kernel = "match_boxes" if isinstance(similarities, BoxIous) else "match_pairs"
    backend.launch(kernel, count, matching, objects_struct(objects), grid, similarities, cost=4)
    return matching

"""The tree over boxes that rules pairs out. Its kernels are in instances/ground_truth.cu."""

from __future__ import annotations

import itertools

import numpy as np

from gpucoco.backend import Array, Backend, Packed, starts
from gpucoco.backend.source import enum

INDEX_SIZES = enum("IndexSize")


def index_boxes(backend: Backend, boxes: Array, flags: Array, order: Array | None = None) -> Packed:
    """The `SpatialIndex` of some boxes (float64 [G, 4] xywh), which it lists in `order` or else as they are given."""
    children = INDEX_SIZES["NODE_CHILDREN"]
    axes = INDEX_SIZES["NODE_AXES"]
    level_sizes = [-(-len(boxes) // children)]
    while level_sizes[-1] > 1 and len(boxes) > INDEX_SIZES["FEW_GTS"]:
        level_sizes.append(-(-level_sizes[-1] // children))
    nodes = backend.empty((sum(level_sizes), axes * INDEX_SIZES["AXIS_WORDS"]), np.uint64)
    levels = [nodes[first:end] for first, end in itertools.pairwise(starts(level_sizes).tolist())]
    index = backend.pack("SpatialIndex", count=len(boxes), order=order, nodes=nodes)
    cost = 2 * children
    backend.launch(
        "index_boxes", axes * len(levels[0]), index=index, boxes=boxes, flags=flags, level=levels[0], cost=cost
    )
    for below, level in itertools.pairwise(levels):
        backend.launch("index_nodes", axes * len(level), below=below, count=len(below), level=level, cost=cost)
    return index

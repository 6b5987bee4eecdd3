"""Builds the spatial index that spatial_index.cuh describes."""

from __future__ import annotations

import itertools

import numpy as np

from gpucoco.backend import Array, Backend, index_key
from gpucoco.backend.source import enum
from gpucoco.pipeline.rows import Rows, SpatialIndex, objects_struct

_SIZES = enum("IndexSize")


def index_cells(backend: Backend, objects: Rows, boxes: Array, *, use_cats: bool) -> SpatialIndex:
    """The index for searches within the cells of the sorted objects, which lie in `boxes` (float64 [G, 4] xywh)."""
    count = len(objects)
    if count <= _SIZES["FEW_OBJECTS"]:
        return index_boxes(backend, boxes, objects["flags"])
    cell_first, high, low = (backend.empty(count, np.int32) for _ in range(3))
    backend.launch("make_locality_keys", count, objects_struct(objects), boxes, use_cats, cell_first, high, low, cost=4)
    order = backend.order([index_key(cell_first, count), index_key(high, None), index_key(low, None)], count)
    return index_boxes(backend, boxes, objects["flags"], order)


def index_boxes(backend: Backend, boxes: Array, flags: Array, order: Array | None = None) -> SpatialIndex:
    """The index of boxes that are listed in `order`, or as they are given."""
    children, axes = _SIZES["NODE_CHILDREN"], _SIZES["NODE_AXES"]
    counts = [-(-len(boxes) // children)]  # of the nodes in each level
    while counts[-1] > 1 and len(boxes) > _SIZES["FEW_OBJECTS"]:
        counts.append(-(-counts[-1] // children))
    nodes = backend.empty((sum(counts), axes * _SIZES["AXIS_WORDS"]), np.uint64)
    levels = [nodes[first:end] for first, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    index = SpatialIndex(len(boxes), order, nodes)
    backend.launch("index_boxes", axes * counts[0], index, boxes, flags, levels[0], cost=2 * children)
    for below, level in itertools.pairwise(levels):
        backend.launch("index_nodes", axes * len(level), below, len(below), level, cost=2 * children)
    return index

"""The tables behind grid.cuh: lanes of (area range, IoU threshold), and size classes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.params import Params


class Grid(NamedTuple):
    """`struct Grid` of grid.cuh."""

    thresholds: int
    areas: int
    words: int
    flag_bytes: int
    edge_count: int
    floors: Array
    reached: Array
    edges: Array
    inside: Array
    area_sizes: Array

    @property
    def lanes(self) -> int:
        return self.areas * self.thresholds

    @property
    def size_classes(self) -> int:
        return 2 * self.edge_count + 1


def iou_floors(params: Params) -> list[float]:
    """The least similarity that meets each threshold. The reference lets 1 - 1e-10 stand for 1."""
    return [min(threshold, 1 - 1e-10) for threshold in params.iou_thresholds]


def area_edges(params: Params) -> list[float]:
    return sorted({end for ends in params.areas.values() for end in ends})


def area_sizes(params: Params) -> list[tuple[int, int]]:
    """The first and last size class of each area range."""
    size_of = {edge: 2 * place + 1 for place, edge in enumerate(area_edges(params))}
    return [(size_of[low], size_of[high]) for low, high in params.areas.values()]


def sizes_in_areas(params: Params) -> NDArray[np.bool_]:
    """[size classes, A]: whether each size class lies in each area range."""
    inside = np.zeros((2 * len(area_edges(params)) + 1, len(params.areas)), np.bool_)
    for area, (first, last) in enumerate(area_sizes(params)):
        inside[first : last + 1, area] = True
    return inside


def _as_words(lanes: NDArray[Any]) -> NDArray[np.uint64]:
    padded = np.zeros((len(lanes), -(-lanes.shape[1] // 64) * 64), np.bool_)
    padded[:, : lanes.shape[1]] = lanes
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint64)


def make_grid(backend: Backend, params: Params) -> Grid:
    floors, edges, in_areas = iou_floors(params), area_edges(params), sizes_in_areas(params)
    thresholds, areas = len(floors), in_areas.shape[1]
    floor_places = np.argsort(np.argsort(floors))
    reached = _as_words(np.tile(floor_places < np.arange(thresholds + 1)[:, None], areas))
    return Grid(
        thresholds=thresholds,
        areas=areas,
        words=reached.shape[1],
        flag_bytes=-(-areas * thresholds // 8),
        edge_count=len(edges),
        floors=backend.upload(np.sort(floors)),
        reached=backend.upload(reached),
        edges=backend.upload(np.array(edges)),
        inside=backend.upload(_as_words(np.repeat(in_areas, thresholds, axis=1))),
        area_sizes=backend.upload(np.array(area_sizes(params), np.int32)),
    )


def with_one_lane(backend: Backend, grid: Grid, lane: int, floor: float, params: Params) -> Grid:
    """A grid for the matcher alone, whose only lane is this one of `grid`."""
    inside = _as_words(sizes_in_areas(params)[:, [lane // grid.thresholds]])
    tables = {"floors": np.array([floor]), "reached": np.array([[0], [1]], np.uint64), "inside": inside}
    uploaded: dict[str, Any] = {name: backend.upload(table) for name, table in tables.items()}
    return grid._replace(thresholds=1, areas=1, words=1, flag_bytes=1, **uploaded)

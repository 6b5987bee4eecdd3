"""Detections or objects as columns on a device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpucoco.backend import Array

Table = dict[str, Array]  # columns of one length


def stored_struct(rows: Table) -> tuple[Array, ...]:
    """`struct Stored` of stored.cuh."""
    return tuple([rows[name] for name in ("image", "category", "score", "rank", "size", "matched", "ignored")])


@dataclass
class Rows:
    """The output of an intake.

    Every row has `image` and `category` (int32), `box` (float64 xywh) and `area`. Detections add `score`, objects add
    `flags`, and a geometry may add more. Rows with image -1 are left out, and their other values mean nothing.
    """

    columns: Table
    kept: int = 0
    pools: Table = field(default_factory=dict)  # data of varying length, which columns index into
    first: int = 0  # In columns that several batches share, a batch is written from this row on.

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self.columns["image"])

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from self.columns.items()
        yield from self.pools.items()


class SpatialIndex(NamedTuple):
    """`struct SpatialIndex` of spatial_index.cuh."""

    places: int
    order: Array | None
    nodes: Array

    def as_pools(self, name: str) -> Table:
        """Its arrays, to be kept among the pools of the objects, where they count towards the budget."""
        return {f"{name} nodes": self.nodes} | ({} if self.order is None else {f"{name} order": self.order})

    @staticmethod
    def in_pools(objects: Rows, name: str) -> SpatialIndex:
        return SpatialIndex(len(objects), objects.pools.get(f"{name} order"), objects.pools[f"{name} nodes"])


class BoxIous(NamedTuple):
    """`struct BoxIous` of similarities.cuh."""

    order: Array
    boxes: Array
    spatial_index: SpatialIndex


def objects_struct(objects: Rows) -> tuple[Any, ...]:
    """`struct Objects` of cells.cuh."""
    return len(objects), objects["image"], objects["category"], objects["box"], objects["flags"], objects["size"]

"""Masks on a device, as runs of pixels. masks.cuh describes the form."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum, struct
from gpucoco.errors import InvalidAnnotation

Integers = NDArray[np.int64]

FIELDS = {field.name: place for place, field in enumerate(struct("Mask"))}
STRIP_COLUMNS = enum("MaskStrip")["STRIP_COLUMNS"]
LONGEST_SIDE = 65_535  # pixels are numbered in 32 bits


class BadMask(InvalidAnnotation):
    """`problem` completes a sentence about the mask in `row`, so that a caller can name that its own way."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(int(row), problem)
        self.row, self.problem = int(row), problem

    def __str__(self) -> str:
        return f"mask {self.row} {self.problem}"


def refuse_any(rows: Integers, bad: Any, problem: str) -> None:
    if bad.any():
        raise BadMask(rows[bad.argmax()], problem)


class Masks(NamedTuple):
    table: Array  # uint64 [N, len(FIELDS)]: `struct Mask`
    runs: Array  # uint32 [R, 2]


def new_table(backend: Backend, sizes: Integers) -> Array:
    """Empty masks of the given heights and widths."""
    table = np.zeros((len(sizes), len(FIELDS)), np.uint64)
    table[:, :2] = sizes
    return backend.upload(table)


class Builder:
    """Collects the runs of masks that come in several groups."""

    def __init__(self, backend: Backend, sizes: Integers) -> None:
        self.backend, self.sizes = backend, sizes
        self.table = new_table(backend, sizes)
        self._pools: list[Array] = []
        self.filled = 0

    def group(self, rows: Integers, first_item: Integers) -> tuple[Any, ...]:
        """`struct MaskGroup`. Its runs must be the next to be added."""
        return len(rows), self.backend.upload(rows), self.backend.upload(first_item), self.table, self.filled

    def add(self, runs: Array) -> Array:
        self._pools.append(runs)
        self.filled += len(runs)
        return runs

    def allocate(self, count: int) -> Array:
        return self.add(self.backend.empty((count, 2), np.uint32))

    def finish(self) -> Masks:
        if not self._pools:
            self.allocate(0)
        return Masks(self.table, self._pools[0] if len(self._pools) == 1 else self.backend.concatenate(self._pools))

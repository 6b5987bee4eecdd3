"""Masks on a device, as runs of pixels. runs.cuh describes the form."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum, struct
from gpucoco.errors import InvalidAnnotation

Integers = NDArray[np.int64]

FIELDS = {field.name: position for position, field in enumerate(struct("Mask"))}
STRIP_COLUMNS = enum("MaskStrip")["STRIP_COLUMNS"]
LONGEST_SIDE = enum("MaskLimit")["LONGEST_SIDE"]


class BadMask(InvalidAnnotation):
    """`problem` completes a sentence about the mask in `row`, so that a caller can name that its own way."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(int(row), problem)
        self.row = int(row)
        self.problem = problem

    def __str__(self) -> str:
        return f"mask {self.row} {self.problem}"


def refuse_any(rows: Integers, bad: NDArray[np.bool_] | np.bool_, problem: str) -> None:
    """Raises for the first of the rows that is bad, if any."""
    if bad.any():
        raise BadMask(rows[bad.argmax()], problem)


class Masks(NamedTuple):
    """A `Mask` for each row, and the pool of runs that those point into."""

    table: Array  # uint64 [N, len(FIELDS)]
    runs: Array  # uint32 [R, 2]


def new_table(backend: Backend, sizes: Integers) -> Array:
    """Empty masks of the given heights and widths."""
    table = np.zeros((len(sizes), len(FIELDS)), np.uint64)
    table[:, :2] = sizes
    return backend.upload(table)


class Builder:
    """Collects the runs of a table's masks, which come in several groups."""

    def __init__(self, backend: Backend, table: Array) -> None:
        self.backend = backend
        self.table = table
        self.filled = 0
        self.probabilities: Array | None = None  # uint64 [N, 2]: each mask's sum and count of them, if wanted
        self._pools: list[Array] = []

    def allocate(self, count: int) -> Array:
        """The next runs of the pool, to be written."""
        return self.add(self.backend.empty((count, 2), np.uint32))

    def add(self, runs: Array) -> Array:
        self._pools.append(runs)
        self.filled += len(runs)
        return runs

    def finish(self) -> Masks:
        if not self._pools:
            self.allocate(0)
        return Masks(self.table, self._pools[0] if len(self._pools) == 1 else self.backend.concatenate(self._pools))


def mask_group(masks: Array, rows: Array, first_item: Array, base: int) -> dict[str, Any]:
    """A `MaskGroup` of some rows of a table."""
    return {"count": len(rows), "rows": rows, "first_item": first_item, "masks": masks, "base": base}

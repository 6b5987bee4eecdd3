"""Finds the column that is at fault when those of a batch disagree on its rows."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from gpucoco.backend import Backend
from gpucoco.data.batches import Batch
from gpucoco.errors import InvalidAnnotation

Shape = tuple[int, ...]

# How many axes a column may have beyond those that number the rows. The other columns have none.
_PART_AXES = {
    "boxes": (1,),
    "rotated_boxes": (1,),
    "coefficients": (1,),
    "corners": (1, 2),
    "keypoints": (1, 2),
    "masks": (2, 3),
}


def _shape_of(name: str, column: Any) -> Shape | None:
    if hasattr(column, "shape") and not (name == "masks" and getattr(column, "dtype", None) == np.dtype(object)):
        return tuple(column.shape)
    with contextlib.suppress(TypeError, ValueError):
        if name == "masks":  # A list holds one mask, or one stack of them, in each entry.
            return sum(part.shape[0] if getattr(part, "ndim", 0) > 2 else 1 for part in column), 0, 0
        return tuple(np.shape(column))
    return None


def _fits(name: str, shape: Shape, rows: Shape) -> bool:
    return shape[: len(rows)] == rows and len(shape) - len(rows) in _PART_AXES.get(name, (0,))


def agreed_rows(backend: Backend, batch: Batch) -> list[Shape]:
    """The shapes of the rows, [N] or [B, N], that most of the batch's fields fit. There are several if they tie."""
    given = {name: getattr(batch, name) for name in ("image_ids", "counts", *batch.COLUMNS) if name != "prototypes"}
    shapes = {
        name: shape for name, column in given.items() if column is not None and (shape := _shape_of(name, column))
    }
    per_image = [shapes.pop(name) for name in ("image_ids", "counts") if name in shapes]
    total = None
    if batch.counts is not None:
        with contextlib.suppress(InvalidAnnotation, TypeError):
            total = backend.to_host(batch.counts, "counts").sum()

    def support(rows: Shape) -> tuple[int, bool]:
        fields = sum(_fits(name, shape, rows) for name, shape in shapes.items())
        if len(rows) == 1 and batch.counts is not None:  # A ragged batch's ids say nothing of its rows.
            return fields + bool(total == rows[0]) * len(per_image), True
        return fields + per_image.count(rows[:1]), rows[1:] != (1,)  # [N, 1] is seldom meant as N padded images.

    supports = {shape[:axes]: support(shape[:axes]) for shape in shapes.values() for axes in (1, 2)}
    return [rows for rows, own in supports.items() if own == max(supports.values())]

"""Polygons to runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import starts
from gpucoco.errors import option
from gpucoco.geometry.masks.runs import STRIP_COLUMNS, BadMask, Builder, Integers, mask_group, refuse_any

LARGEST_COORDINATE = 1_000_000
MOST_VERTICES = 200_000  # for one mask
MOST_RUNS = 1 << 22  # For one mask too: a few bytes of zigzag can ask for very many runs.


class Outlines(NamedTuple):
    """The polygons of M masks, end to end."""

    coordinates: NDArray[np.float64]  # [V, 2]
    first_vertex: Integers  # [parts + 1]
    first_part: Integers  # [M + 1]


def box_outlines(boxes: NDArray[Any]) -> list[list[list[float]]]:
    """Each xywh box as a polygon."""
    left, top, width, height = boxes.T
    right = left + width
    bottom = top + height
    return [[outline] for outline in np.array([left, top, left, bottom, right, bottom, right, top]).T.tolist()]


def tidy_parts(row: int, polygons: Any) -> list[list[float]]:
    """Flat lists, from one part or a list of them. A part is a flat list of numbers or a list of (x, y) points."""

    def is_point(value: Any) -> bool:
        return np.ndim(value) == 1 and len(value) == 2

    try:
        is_one_part = len(polygons) and (np.ndim(polygons[0]) == 0 or all(map(is_point, polygons)))
        parts = [np.asarray(part, np.float64) for part in ([polygons] if is_one_part else polygons)]
        if all(part.ndim == 1 or (part.ndim > 1 and part.shape[-1] == 2) for part in parts):
            # The reference drops an odd last number.
            return [part.reshape(-1)[: part.size // 2 * 2].tolist() for part in parts]
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadMask(row, "is not a list of polygons, each a list of numbers x1, y1, x2, y2 and so on")


def _flatten(polygons: Sequence[Any]) -> Outlines:
    """Raises unless each is a list of lists of an even number of numbers."""
    parts = list(chain.from_iterable(polygons))
    lengths = np.fromiter(map(list.__len__, parts), np.int64, len(parts))
    first_part = starts(np.fromiter(map(len, polygons), np.int64, len(polygons)))
    if (lengths % 2).any():
        raise ValueError
    coordinates = np.fromiter(chain.from_iterable(parts), np.float64, lengths.sum())
    return Outlines(coordinates.reshape(-1, 2), starts(lengths // 2), first_part)


def _most_vertices(outlines: Outlines) -> Integers:
    """[M]: the number of vertices in each mask's longest part."""
    vertices = np.diff(outlines.first_vertex, append=outlines.first_vertex[-1])
    first_part = outlines.first_part
    return np.where(np.diff(first_part) > 0, np.maximum.reduceat(vertices, first_part[:-1]), 0)


def read_outlines(rows: Integers, polygons: Sequence[Any], fewest_points: int) -> Outlines:
    """Checks the polygons of these rows, and joins them."""
    try:
        outlines = _flatten(polygons)
        is_tidy = not fewest_points or _most_vertices(outlines).min() >= fewest_points
    except (TypeError, ValueError, OverflowError):
        is_tidy = False
    if not is_tidy:
        outlines = _flatten(list(map(tidy_parts, rows, polygons)))
        refuse_any(
            rows,
            _most_vertices(outlines) < fewest_points,
            "has no polygon of three or more points. Give it one, remove the record, or score boxes "
            f"({option('iou_type', 'bbox')})",
        )
    first_vertex = outlines.first_vertex[outlines.first_part]
    refuse_any(rows, np.diff(first_vertex) > MOST_VERTICES, f"has over {MOST_VERTICES:,} vertices. Give it as an RLE")
    if not (usable := np.abs(outlines.coordinates) <= LARGEST_COORDINATE).all():
        position = int(usable.argmin())
        raise BadMask(
            rows[np.searchsorted(first_vertex, position // 2, side="right") - 1],
            f"has the coordinate {outlines.coordinates.flat[position]}; "
            f"it must be within ±{LARGEST_COORDINATE:,} pixels",
        )
    return outlines


def add_polygons(builder: Builder, rows: Integers, sizes: Integers, outlines: Outlines) -> None:
    """Draws each of these rows' outlines on an image of its height and width."""
    backend = builder.backend
    first_vertex = outlines.first_vertex[outlines.first_part]
    heights, widths = sizes.T
    refuse_any(
        rows,
        (heights >= 8) & (np.diff(outlines.first_part) == heights) & (np.diff(first_vertex) == heights * (widths // 2)),
        "is a list with a row of numbers for each row of the image. Give a dense mask as an array, or encode it",
    )
    vertices = (5 * outlines.coordinates + 0.5).astype(np.int32)
    # Only the columns between a mask's outermost vertices need strips. A last entry serves masks without vertices.
    fine_x = np.append(vertices[:, 0], vertices[-1:, 0] if len(vertices) else 0)
    left, right = (
        np.minimum(np.maximum(extreme.reduceat(fine_x, first_vertex[:-1]) + 2, 0) // 5, widths)
        for extreme in (np.minimum, np.maximum)
    )
    first_strip = starts(-((left - right) // STRIP_COLUMNS))
    strips = int(first_strip[-1])
    arrays: list[NDArray[Any]] = [rows, first_strip, vertices, outlines.first_vertex, outlines.first_part, left]
    own_rows, first_item, *members = backend.upload_all(arrays)
    given = {
        "strips": mask_group(builder.table, own_rows, first_item, builder.filled),
        "polygons": dict(zip(("vertices", "first_vertex", "first_part", "left"), members, strict=True)),
    }
    run_counts = backend.empty(strips, np.uint32)
    backend.launch("count_polygon_runs", strips, **given, run_counts=run_counts, cost=32)
    first_run = backend.offsets(run_counts)
    first_of_mask = backend.download(first_run)[first_strip]
    refuse_any(
        rows,
        np.diff(first_of_mask) > MOST_RUNS,
        f"crosses the image's columns over {2 * MOST_RUNS:,} times. Simplify it",
    )
    runs = builder.allocate(int(first_of_mask[-1]))
    backend.launch("fill_polygons", strips, **given, first_run=first_run, runs=runs, cost=128)

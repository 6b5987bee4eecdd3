"""Each geometry as SVG paths, in the annotations' pixels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import contourpy
import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import backend_for
from gpucoco.geometry.masks.forms import Forms
from gpucoco.geometry.masks.runs import FIELDS

Outline = dict[str, Any]  # It has `path` and `bounds` (xyxy), and may have `dots` and `filled`.
Points = NDArray[np.float64]  # [n, 2]

_MASK_SAMPLES = 96  # A mask is traced on a grid of at most so many points each way.
_FARTHEST = 1e7  # Browsers draw in single precision.
# These join COCO's 17 keypoints: the face, the arms, the trunk and the legs.
_PERSON_LIMBS = (
    *((3, 1), (1, 0), (0, 2), (2, 4)),
    *((9, 7), (7, 5), (5, 6), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12)),
    *((11, 13), (13, 15), (12, 14), (14, 16)),
)


def _points(values: Any) -> Points:
    points = np.nan_to_num(np.asarray(values, np.float64).reshape(-1, 2))
    return points.clip(-_FARTHEST, _FARTHEST).round(1)


def _path(lines: Sequence[Points], ending: str) -> str:
    return "".join("M" + " ".join(f"{value:g}" for value in line.ravel().tolist()) + ending for line in lines)


def _bounds(points: Points) -> list[float]:
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def _polygons(parts: Sequence[Any]) -> Outline | None:
    lines = [_points(part) for part in parts if len(part)]
    return {"path": _path(lines, "Z"), "bounds": _bounds(np.concatenate(lines))} if lines else None


def box_outline(box: Sequence[float]) -> Outline:
    """The outline of an xywh box."""
    x, y, width, height = map(float, box)
    corners = _points([x, y, x + width, y, x + width, y + height, x, y + height])
    return {"path": _path([corners], "Z"), "bounds": _bounds(corners)}


def _trace(rle: Mapping[str, Any]) -> list[Points]:
    """The borders of a mask. It is sampled from its runs, so the time does not grow with the image."""
    cpu = backend_for("cpu")
    masks = Forms([], [rle], np.ones(1, np.bool_)).to_runs(cpu, cpu.new_statuses())
    height, first, end = (int(cpu.download(masks.table)[0, FIELDS[name]]) for name in ("height", "first", "end"))
    runs = cpu.download(masks.runs)[first:end].astype(np.int64)  # [n, 2]: they count pixels column by column.
    if not len(runs):
        return []
    columns, rows = np.divmod(runs - [0, 1], height)
    wraps = (columns[:, 0] != columns[:, 1]).any()
    spans = (columns.min(), columns.max() + 1), ((0, height) if wraps else (rows.min(), rows.max() + 1))
    steps = [max(1.0, (high - low) / _MASK_SAMPLES) for low, high in spans]
    x, y = (np.arange(low + step / 2, high, step) for (low, high), step in zip(spans, steps, strict=True))
    inside = np.zeros((len(y) + 2, len(x) + 2))  # The empty frame closes every border.
    inside[1:-1, 1:-1] = np.searchsorted(runs.ravel(), x.astype(int)[:, None] * height + y.astype(int), "right").T & 1
    borders = []
    for line in contourpy.contour_generator(z=inside, line_type="Separate").lines(0.5):
        points = np.concatenate([line[-2:-1], line])  # A line ends where it begins, so each point has two neighbours.
        turns = (points[:-2] + points[2:] != 2 * points[1:-1]).any(axis=1)
        borders.append((points[1:-1][turns] - 1) * steps + [x[0], y[0]])
    return borders


def _mask(segmentation: Any) -> Outline | None:
    if isinstance(segmentation, Mapping):
        outline = _polygons(_trace(segmentation))
    else:
        parts = [np.ravel(part) for part in segmentation]
        outline = _polygons([part[: len(part) // 2 * 2] for part in parts if len(part) >= 6])
    return outline and outline | {"filled": True}


def _keypoints(values: Any) -> Outline | None:
    """Points with visibility 0 are left out, unless a detector gives that for all of its points."""
    joints = np.asarray(values, np.float64).reshape(-1, 3)
    points = _points(joints[:, :2])
    shown = np.where((joints[:, 2] > 0).any(), joints[:, 2] > 0, points.any(axis=1))
    if not shown.any():
        return None
    limbs = [points[list(limb)] for limb in _PERSON_LIMBS if len(joints) == 17 and shown[list(limb)].all()]
    return {"path": _path(limbs, ""), "dots": _path(list(points[shown]), "h0"), "bounds": _bounds(points[shown])}


# This is keyed by `Geometry.column`. A geometry that is not here, or a shape that gives None, is drawn as its box.
OUTLINES: dict[str, Callable[[Any], Outline | None]] = {
    "masks": _mask,
    "keypoints": _keypoints,
    "corners": lambda corners: _polygons([corners]),
}

"""The rules of pycocotools' `loadRes`: which geometry gives the results their boxes and areas, and how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import backend_for
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.oriented import describe_quads
from gpucoco.io import columns, schema

GEOMETRY_FIELDS = "bbox", "segmentation", "keypoints", "corners"


def deciding_field(first: Mapping[str, Any], where: str) -> str | None:
    """The first of the GEOMETRY_FIELDS that the first record has. That field gives every record its area."""
    given = [name for name in GEOMETRY_FIELDS if columns.is_given(first.get(name))]
    box = columns.from_objects([first], schema.lenient(schema.extended(schema.Record, "bbox"), "bbox"), where)["bbox"]
    if np.isnan(columns.row_array(box, 4)).all():  # A box that has no reading gives way to any other geometry.
        given.sort(key="bbox".__eq__)
    return given[0] if given else None


def measure_rles(masks: Sequence[Any], boxes: NDArray[np.float64], where: str, first: int = 0) -> NDArray[np.float64]:
    """Each RLE's pixel count, and NaN for other entries. An RLE's tight box fills its row of `boxes` if that is NaN.

    A polygon gets no box, since the box of its vertices and that of its pixels differ, and both are in use.
    """
    from gpucoco.geometry.masks.forms import Forms
    from gpucoco.geometry.masks.iou import describe_masks
    from gpucoco.geometry.masks.rle import raise_fault
    from gpucoco.geometry.masks.runs import BadMask

    cpu = backend_for("cpu")
    is_rle = np.array([isinstance(mask, Mapping) for mask in masks], np.bool_)
    status = cpu.new_statuses()
    try:
        runs, _ = Forms([], masks, is_rle).measure(cpu, status)
        raise_fault(cpu.download(status))
    except BadMask as error:
        raise InvalidAnnotation(f"{where}: record {first + error.row}: segmentation {error.problem}") from None
    described = describe_masks(cpu, runs)
    np.copyto(boxes, cpu.download(described["box"]), where=(is_rle & np.isnan(boxes).all(axis=1))[:, None])
    return np.where(is_rle, cpu.download(described["area"]), np.nan)


def measure_corners(corners: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """From polygons [N, 2P] of x and y: the xywh box around each [N, 4], and its area [N]. NaN gives NaN."""
    if corners.shape[1] == 8:  # Four corners are measured as they are scored, even if their sides cross.
        cpu = backend_for("cpu")
        quads = describe_quads(cpu, cpu.upload(corners.copy()))
        return cpu.download(quads["box"]), cpu.download(quads["area"])
    xs = corners[:, 0::2]
    ys = corners[:, 1::2]
    with np.errstate(all="ignore"):
        left = xs.min(axis=1)
        top = ys.min(axis=1)
        boxes = np.stack([left, top, xs.max(axis=1) - left, ys.max(axis=1) - top], axis=1)
        # Measuring from the first point keeps the shoelace formula exact for a small shape far from the origin.
        xs = xs - xs[:, :1]
        ys = ys - ys[:, :1]
        return boxes, np.abs((xs[:, :-1] * ys[:, 1:] - xs[:, 1:] * ys[:, :-1]).sum(axis=1)) / 2


def extents(poses: Sequence[Sequence[float] | None]) -> NDArray[np.float64]:
    """[N, 4]: the box around all of each pose's keypoints, labelled or not. It is NaN if they have none."""
    boxes = np.full((len(poses), 4), np.nan)
    rows_of_width = defaultdict(list)
    for row, pose in enumerate(poses):
        rows_of_width[0 if pose is None or len(pose) % 3 else len(pose)].append(row)
    rows_of_width.pop(0, None)
    for width, listed in rows_of_width.items():
        rows = np.array(listed)
        own = poses if len(rows) == len(poses) else [poses[row] for row in listed]
        points = columns.row_array(own, width).T.reshape(-1, 3, len(rows))[:, :2].copy()  # [J, 2, n]
        with np.errstate(all="ignore"):
            corner = points.min(axis=0)
            is_sound = ~np.isnan(points.sum(axis=(0, 1)))
            boxes[rows[is_sound]] = np.vstack([corner, points.max(axis=0) - corner]).T[is_sound]
    return boxes

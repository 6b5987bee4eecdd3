"""Boxes and areas for records that have only a mask or only keypoints, as pycocotools' `loadRes` finds them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import backend_for
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.masks.forms import Forms
from gpucoco.geometry.masks.iou import tight_boxes
from gpucoco.geometry.masks.rle import raise_fault
from gpucoco.geometry.masks.runs import BadMask
from gpucoco.io import schema


def measure_rles(masks: Sequence[Any], boxes: NDArray[np.float64], where: str, first: int = 0) -> NDArray[np.float64]:
    """Each RLE's pixel count, and NaN for other entries. An RLE's tight box fills its row of `boxes` if that is NaN.

    A polygon gets no box, since the box of its vertices and that of its pixels differ, and both are in use.
    """
    cpu, is_rle = backend_for("cpu"), np.array([isinstance(mask, Mapping) for mask in masks], np.bool_)
    status, pixels = cpu.new_statuses(), np.full(len(masks), np.nan)
    try:
        runs, _ = Forms([], masks, is_rle).survey(cpu, status)
        raise_fault(cpu.download(status))
    except BadMask as error:
        raise InvalidAnnotation(f"{where}: record {first + error.row}: segmentation {error.problem}") from None
    tight = cpu.download(tight_boxes(cpu, runs, cpu.upload(pixels)))
    np.copyto(boxes, tight, where=(is_rle & np.isnan(boxes).all(axis=1))[:, None])
    return np.where(is_rle, pixels, np.nan)


def extent(points: Sequence[float] | None) -> schema.Box | None:
    """The box around all the keypoints, labelled or not."""
    if points is None or not len(points) or len(points) % 3 or math.isnan(sum(points[0::3]) + sum(points[1::3])):
        return None
    left, right, top, bottom = (float(end(points[axis::3])) for axis in (0, 1) for end in (min, max))
    return left, top, right - left, bottom - top

"""Mask IoU and boundary IoU of listed pairs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import struct
from gpucoco.geometry.masks.rle import Strings
from gpucoco.geometry.masks.runs import Masks


class MaskPairs(NamedTuple):
    """`struct MaskPairs` of masks_iou.cu."""

    detection: Array
    object: Array
    detection_masks: Array
    detection_runs: Array
    object_masks: Array
    object_runs: Array
    object_flags: Array
    floor: float


def tight_boxes(backend: Backend, masks: Masks, area: Array, area_of_box: bool = False) -> Array:
    """float64 [N, 4] xywh. Where `area` is NaN, it gets the mask's pixel count, or the box's area."""
    box = backend.empty((len(area), 4), np.float64)
    backend.launch("describe_masks", len(area), masks.table, area_of_box, box, area)
    return box


def read_needed_runs(backend: Backend, pairs: MaskPairs, strings: Strings) -> MaskPairs:
    """For detections that have only been surveyed. Most are too far from any object for their runs to matter."""
    run_counts = backend.zeros(len(pairs.detection_masks), np.uint32)
    backend.launch("count_needed_runs", len(pairs.object), pairs, run_counts, cost=4)
    first_run = backend.offsets(run_counts)
    runs = backend.empty((int(backend.download(first_run[-1:])[0]), 2), np.uint32)  # waits
    strings.launch(backend, "read_rle_strings", pairs.detection_masks, 0, first_run, runs)
    return pairs._replace(detection_runs=runs)


def _intersect(backend: Backend, pairs: MaskPairs) -> tuple[Array, Array]:
    """[P] each: the number of pixels in both masks of a pair, and their IoU."""
    count, parts = len(pairs.object), backend.mask_shares
    shared, similarity = backend.zeros(count, np.uint32), backend.empty(count, np.float64)
    backend.launch("intersect_masks", count * parts, pairs, parts, shared, cost=64)
    backend.launch("measure_masks", count, pairs, shared, similarity)
    return shared, similarity


def mask_iou(backend: Backend, pairs: MaskPairs) -> Array:
    return _intersect(backend, pairs)[1]


def _erode(backend: Backend, pairs: MaskPairs, reaches: Array, similarity: Array) -> tuple[Array, Array, int]:
    """`struct Cores` of masks_boundary.cu, for the pairs whose mask IoU is high enough for their bands to matter."""
    detections = len(pairs.detection_masks)
    masks = detections + len(pairs.object_masks)
    mask_reaches = backend.zeros(masks, np.uint32)
    backend.launch("choose_masks_to_erode", len(pairs.object), pairs, reaches, similarity, detections, mask_reaches)
    run_counts = backend.empty(masks, np.int64)
    backend.launch("bound_core_runs", masks, pairs, detections, mask_reaches, run_counts, cost=16)
    first_run = backend.offsets(run_counts)
    runs = backend.empty((int(backend.download(first_run[-1:])[0]), 2), np.uint32)  # waits
    cores = backend.empty((masks, len(struct("Core"))), np.int64), runs, detections
    backend.launch("erode_masks", masks, pairs, mask_reaches, first_run, cores, cost=64)
    return cores


def boundary_iou(backend: Backend, pairs: MaskPairs, reaches: Array) -> Array:
    """`reaches` is the width of each detection's band, and its objects'."""
    count, parts = len(pairs.object), backend.mask_shares
    shared, similarity = _intersect(backend, pairs)
    cores = _erode(backend, pairs, reaches, similarity)
    backend.launch("intersect_bands", count * parts, pairs, parts, cores, similarity, shared, cost=64)
    backend.launch("measure_bands", count, pairs, cores, shared, similarity)
    return similarity

"""Mask IoU and boundary IoU of listed pairs."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import Array, Backend, Packed, Table
from gpucoco.backend.source import struct
from gpucoco.geometry.masks.rle import read_runs
from gpucoco.geometry.masks.runs import Masks


def describe_masks(backend: Backend, masks: Masks, area_of_box: bool = False, given_area: Array | None = None) -> Table:
    """`box`, the tight one as xywh; and `area`, which is the one given, or else the mask's or that box's."""
    rows = len(masks.table)
    described = {"box": backend.empty((rows, 4), np.float64), "area": backend.empty(rows, np.float64)}
    backend.launch(
        "describe_masks", rows, masks=masks.table, area_of_box=area_of_box, given_area=given_area, **described
    )
    return described


def mask_pairs(
    backend: Backend,
    detections: Masks,
    gts: Masks,
    gt_flags: Array,
    *,
    count: Array,
    detection: Array,
    gt: Array,
    threshold: float,
) -> Packed:
    """The `MaskPairs` of the first `count[0]` entries of `detection` and `gt`."""
    return backend.pack(
        "MaskPairs",
        count=count,
        detection=detection,
        gt=gt,
        detection_masks=detections.table,
        detection_runs=detections.runs,
        gt_masks=gts.table,
        gt_runs=gts.runs,
        gt_flags=gt_flags,
        threshold=threshold,
    )


def read_needed_runs(backend: Backend, pairs: Packed, strings: Table) -> Packed:
    """The pairs, with runs for detections that are still strings. Most are too far from any GT to need them."""
    run_counts = backend.zeros(len(pairs.detection_masks), np.uint32)
    backend.launch("count_needed_runs", len(pairs.gt), pairs=pairs, run_counts=run_counts, cost=4)
    first_run, total = backend.offsets_and_total(run_counts)
    runs = backend.empty((total, 2), np.uint32)
    read_runs(backend, strings, pairs.detection_masks, first_run, runs)
    return backend.pack("MaskPairs", **pairs.members | {"detection_runs": runs})


def mask_iou(backend: Backend, pairs: Packed, shared: Array | None = None) -> Array:
    """float64 [P]. The number of pixels in both masks of each pair is written to `shared`."""
    similarity = backend.empty(len(pairs.gt), np.float64)
    backend.launch("measure_masks", len(similarity), pairs=pairs, shared=shared, similarity=similarity, cost=64)
    return similarity


def _erode(backend: Backend, pairs: Packed, reaches: Array, similarity: Array) -> Packed:
    """The `Cores` of the pairs whose mask IoU is high enough for their bands to matter."""
    detections = len(pairs.detection_masks)
    masks = detections + len(pairs.gt_masks)
    chosen = {"pairs": pairs, "mask_reaches": backend.zeros(masks, np.uint32)}
    backend.launch(
        "choose_masks_to_erode", len(pairs.gt), **chosen, reaches=reaches, similarity=similarity, detections=detections
    )
    run_counts = backend.zeros(masks, np.int64)
    backend.launch("bound_core_runs", masks, **chosen, detections=detections, run_counts=run_counts, cost=16)
    first_run, total = backend.offsets_and_total(run_counts)
    table = backend.empty((masks, len(struct("Core"))), np.int64)
    cores = backend.pack("Cores", table=table, runs=backend.empty((total, 2), np.uint32), detections=detections)
    backend.launch("erode_masks", masks, **chosen, first_run=first_run, cores=cores, cost=64)
    return cores


def boundary_iou(backend: Backend, pairs: Packed, reaches: Array) -> Array:
    """float64 [P]. `reaches` is the width of each detection's band, and of its GTs'."""
    shared = backend.empty(len(pairs.gt), np.uint32)
    similarity = mask_iou(backend, pairs, shared)
    cores = _erode(backend, pairs, reaches, similarity)
    backend.launch(
        "measure_bands", len(shared), pairs=pairs, cores=cores, shared=shared, similarity=similarity, cost=64
    )
    return similarity

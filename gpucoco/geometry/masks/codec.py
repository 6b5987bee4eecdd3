"""What only the codec and the export need: runs to strings and to pixels, merging, and whole matrices of IoUs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.geometry.masks.iou import mask_iou, mask_pairs
from gpucoco.geometry.masks.runs import FIELDS, Integers, Masks, new_table
from gpucoco.geometry.spatial_index import index_boxes


def encode_counts(backend: Backend, counts: Integers) -> bytes:
    """One mask's counts as a string, zeros included."""
    codes = backend.empty(len(counts), np.uint64)
    backend.launch("encode_counts", len(counts), counts=backend.upload(counts), codes=codes)
    return backend.download(codes).tobytes().translate(None, b"\0")


def encode_masks(backend: Backend, masks: Masks) -> list[dict[str, Any]]:
    """Each mask as {"size": [height, width], "counts": bytes}."""
    count = len(masks.table)
    edges = 2 * len(masks.runs)
    codes = backend.zeros(edges + count, np.uint64)  # The pool may have runs that belong to no mask.
    backend.launch(
        "encode_masks", count, masks=masks.table, runs=masks.runs, codes=codes[:edges], tails=codes[edges:], cost=512
    )
    text = backend.download(codes).tobytes()
    table = backend.download(masks.table)[:, [FIELDS[name] for name in ("height", "width", "first", "end")]]
    return [
        {
            "size": [height, width],
            "counts": (text[16 * first : 16 * end] + text[tail : tail + 8]).translate(None, b"\0"),
        }
        for (height, width, first, end), tail in zip(table.tolist(), range(8 * edges, len(text), 8), strict=True)
    ]


def decode_masks(backend: Backend, masks: Masks, height: int, width: int) -> NDArray[np.uint8]:
    """[H, W, N] in Fortran order, from masks of that size."""
    pixels = backend.zeros((len(masks.table), width, height), np.uint8)
    backend.launch("decode_masks", len(pixels), masks=masks.table, runs=masks.runs, pixels=pixels, cost=2048)
    return backend.download(pixels).T


def merge_masks(backend: Backend, masks: Masks, size: Integers, depth: int) -> Masks:
    """One mask of the pixels that at least `depth` of these have. They all have that height and width."""
    merged = Masks(new_table(backend, size[None]), backend.empty(masks.runs.shape, np.uint32))
    backend.launch(
        "merge_masks",
        1,
        masks=masks.table,
        count=len(masks.table),
        runs=masks.runs,
        depth=depth,
        merged=merged.table,
        merged_runs=merged.runs,
    )
    return merged


def mask_iou_matrix(backend: Backend, detections: Masks, gts: Masks, gt_flags: Array) -> NDArray[np.float64]:
    """[D, G] in Fortran order."""
    shape = len(gts.table), len(detections.table)
    gt, detection = map(backend.upload, np.indices(shape, np.int32).reshape(2, -1))
    count = backend.upload(np.array([len(gt)], np.int64))
    pairs = mask_pairs(backend, detections, gts, gt_flags, count=count, detection=detection, gt=gt, threshold=0.0)
    return backend.download(mask_iou(backend, pairs)).reshape(shape).T


def box_iou_matrix(backend: Backend, boxes: Array, gt_boxes: Array, gt_flags: Array) -> NDArray[np.float64]:
    """[D, G] in Fortran order, from xywh boxes."""
    iou = backend.empty((len(boxes), len(gt_boxes)), np.float64)
    backend.launch(
        "measure_all_boxes",
        len(boxes),
        boxes=boxes,
        index=index_boxes(backend, gt_boxes, gt_flags),
        gt_boxes=gt_boxes,
        gt_flags=gt_flags,
        iou=iou,
        cost=len(gt_boxes),
    )
    return np.asfortranarray(backend.download(iou))

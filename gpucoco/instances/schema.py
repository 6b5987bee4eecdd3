"""The store's tables and columns. Partials hold the same ones, so a change here is a change of their format."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpucoco.state.store import Schema

# The columns that hold categories: as indices, or as labels while the classes are not yet fixed.
CATEGORY_COLUMNS = ("category", "blamed_category", "paired_category")

# What the intake writes for detections and for targets, whatever their geometry.
_CELL = {"image": np.dtype("i4"), "category": np.dtype("i4")}
LABEL_COLUMNS = _CELL | {"score": np.dtype("f8")}, _CELL | {"facts": np.dtype("u1")}


@functools.cache
def store_schema(
    *, criteria: int, retain_iou: bool, error_analysis: bool, own_ground_truth: bool, lrp_areas: int = 0
) -> Schema:
    """`own_ground_truth` says that ground truth arrives with the batches, and so is stored too."""
    flags = ("u1", (-(-criteria // 8),))
    tables: dict[str, dict[str, Any]] = {
        "detections": {
            "image": "<i4",
            "category": "<i4",
            "score": "<f8",
            "rank": "<i4",  # Its position in its cell, from 0.
            "size": "<u2",  # The size class of its area.
            "matched": flags,  # One bit per criterion.
            "ignored": flags,  # The criteria at which it matches an ignored GT.
        }
    }
    if own_ground_truth:
        tables["objects"] = {"image": "<i4", "category": "<i4", "size": "<u2"}  # An ignored GT has size class 0.
    if retain_iou:
        tables["detections"] |= {
            "id": "<i8",
            "area": "<f8",
            "box": ("<f8", (4,)),
            "pairs": "<i4",  # Its rows in "ious": one per GT of its cell, or none beyond the largest cap.
            "partner": "<i4",  # 1 + the position in the cell of its GT at the main criterion, or 0.
        }
        tables["ious"] = {"iou": "<f8"}  # It runs detection after detection, so it needs no `image`.
        if own_ground_truth:
            tables["objects"] |= {"id": "<i8", "box": ("<f8", (4,))}
    if lrp_areas:  # The IoU of its match at the first threshold in each area range, or 0.
        tables["detections"]["match_iou"] = ("<f8", (lrp_areas,))
    if error_analysis:
        tables["detections"] |= {
            "diagnosis": "u1",  # Its error type and flags, as in error_types.cuh.
            "blamed_category": "<i4",  # That of the GT which its error is about, or else its own.
            "paired_category": "<i4",  # That of the GT which it takes across classes, or else its own.
            # If it is the best error about a GT that another detection finds, that one's score; else infinity.
            "finder_score": "<f8",
        }
    return {table: {name: np.dtype(dtype) for name, dtype in columns.items()} for table, columns in tables.items()}

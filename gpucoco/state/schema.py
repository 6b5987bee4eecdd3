"""The store's tables and columns. Partials hold the same ones, so a change here is a change of their format."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

Schema = dict[str, dict[str, np.dtype[Any]]]  # a dtype's shape is that of one row

# The columns that hold categories: as indices, or as labels while the classes are not yet fixed.
CATEGORY_COLUMNS = ("category", "blamed_category", "paired_category")


@functools.cache
def store_schema(*, criteria: int, retain_iou: bool, error_analysis: bool, own_ground_truth: bool) -> Schema:
    """`own_ground_truth` says that ground truth arrives with the batches, and so is stored too."""
    flags = ("u1", (-(-criteria // 8),))
    tables: dict[str, dict[str, Any]] = {
        "detections": {
            "image": "<i4",
            "category": "<i4",
            "score": "<f8",
            "rank": "<i4",  # in its cell, from 0
            "size": "<u2",  # size class of its area
            "matched": flags,  # one bit per lane
            "ignored": flags,  # lanes matched to an ignored object
        }
    }
    if own_ground_truth:
        tables["objects"] = {"image": "<i4", "category": "<i4", "size": "<u2"}  # size class 0 if ignored
    if retain_iou:
        tables["detections"] |= {
            "id": "<i8",
            "area": "<f8",
            "box": ("<f8", (4,)),
            "pairs": "<i4",  # its rows in "ious": one per object of the cell, or none beyond the largest cap
            "partner": "<i4",  # 1 + the place in the cell of the object matched in the config's main lane, or 0
        }
        tables["ious"] = {"iou": "<f8"}  # detection after detection, so it needs no `image`
        if own_ground_truth:
            tables["objects"]["id"] = "<i8"
    if error_analysis:
        tables["detections"] |= {
            "diagnosis": "u1",  # error type and flags, as in diagnosis.cuh
            "blamed_category": "<i4",  # of the object that its error is about, or else its own
            "paired_category": "<i4",  # of the object that it takes when classes do not matter, or else its own
        }
    return {table: {name: np.dtype(dtype) for name, dtype in columns.items()} for table, columns in tables.items()}

"""Turns each form of results into `Detections`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpucoco.data import schema
from gpucoco.data.batches import Detections, as_array
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import id_array
from gpucoco.errors import InvalidAnnotation
from gpucoco.params import Params
from gpucoco.profiling import stage


def as_detections(results: Any, params: Params, dataset: Dataset | None) -> Detections:
    """From `Detections`, an [N, 7] array, a path, JSON bytes or a list of records."""
    if isinstance(results, Detections):
        return results
    if hasattr(results, "shape") or hasattr(results, "__dlpack__"):
        return _from_array(as_array(results, "results"))
    return _from_records(results, params.iou_type)


def _from_array(rows: Any) -> Detections:
    """pycocotools' [N, 7]: image, x, y, width, height, score, category. Its area is a product in the array's dtype."""
    if tuple(rows.shape) == (0,):
        rows = rows.reshape(0, 7)
    if rows.ndim != 2 or rows.shape[1] != 7:
        raise InvalidAnnotation(
            f"results: the array has shape {list(rows.shape)}; it must be [N, 7]: image, x, y, width, height, score, "
            "category. For [N, 6] rows use Detections.from_rows"
        )
    with np.errstate(all="ignore"):  # the intake names the record
        areas = rows[:, 3] * rows[:, 4] if str(rows.dtype).endswith("float32") else None
    return Detections(
        image_ids=rows[:, 0],
        boxes=rows[:, 1:5],
        box_format="xywh",
        scores=rows[:, 5],
        category_ids=rows[:, 6],
        areas=areas,
        source="results",
    )


@stage("read results")
def _from_records(source: Any, iou_type: str) -> Detections:
    records, name = schema.decode(source, list[schema.Result], "results")
    # As in loadRes, if the first record has a box, boxes give the areas whatever is scored.
    has_boxes = iou_type == "bbox" or (bool(records) and records[0].bbox is not None)
    boxes = np.array([r.bbox or (np.nan,) * 4 for r in records], np.float64).reshape(-1, 4) if has_boxes else None
    return Detections(
        image_ids=id_array([r.image_id for r in records]),
        category_ids=id_array([r.category_id for r in records]),
        scores=np.array([r.score for r in records], np.float64),
        boxes=boxes,
        box_format="xywh",
        areas=boxes[:, 2] * boxes[:, 3] if boxes is not None and iou_type != "bbox" else None,
        masks=[r.segmentation for r in records] if iou_type in ("segm", "boundary") else None,
        keypoints=[r.keypoints for r in records] if iou_type == "keypoints" else None,
        source=name,
    )

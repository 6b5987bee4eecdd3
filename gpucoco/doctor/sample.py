"""A small generated example of each main IoU type, to compare two devices on."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import synthetic
from gpucoco.data.batches import Detections
from gpucoco.evaluator import evaluate
from gpucoco.params import Params

DESCRIPTION = "boxes, masks and keypoints"
Upload = Callable[[NDArray[Any]], Any]

_SHAPE = synthetic.Shape(images=4, categories=3, objects_per_image=6, detections_per_image=12)
_JOINTS = np.linspace(0, 1, 17)[:, None]  # Each pose lies along its box's diagonal.


def uploader(owner: str, device: str) -> Upload:
    """A function that copies a NumPy array to a GPU, as an array of "torch" or "CuPy". That GPU must be current."""
    module = importlib.import_module(owner.lower())
    return lambda values: module.asarray(values, device=device) if owner == "torch" else module.asarray(values)


def _poses(boxes: NDArray[Any]) -> NDArray[Any]:
    """[N, 17, 3], all visible."""
    points = boxes[:, None, :2] + _JOINTS * boxes[:, None, 2:]
    return np.dstack([points, np.full(points.shape[:2], 2.0)])


def _filled(boxes: NDArray[Any]) -> Any:
    """Booleans [N, H, W]: the pixels whose centres lie in each box."""
    x, y, width, height = boxes.T[:, :, None, None]
    rows, columns = np.ogrid[0.5 : synthetic.HEIGHT, 0.5 : synthetic.WIDTH]
    return (y <= rows) & (rows < y + height) & (x <= columns) & (columns < x + width)


def evaluate_all(upload: Upload, device: str) -> dict[str, bytes]:
    """The bits of each IoU type's results, by name. `upload` puts the detections' arrays where they should lie."""
    ground_truth, results = synthetic.generate(_SHAPE)
    x, y, width, height = ground_truth["bbox"].T
    ground_truth["segmentation"] = np.stack([x, y, x + width, y, x + width, y + height, x, y + height], 1)[:, None]
    ground_truth["keypoints"] = _poses(ground_truth["bbox"]).reshape(len(x), -1)
    dataset = synthetic.as_annotation_file(_SHAPE, ground_truth, results)
    shapes: dict[str, dict[str, Any]] = {
        "bbox": {"boxes": upload(results["bbox"]), "box_format": "xywh"},
        "segm": {"masks": upload(_filled(results["bbox"]))},
        "keypoints": {"keypoints": upload(_poses(results["bbox"]))},
    }
    bits = {}
    for iou_type, columns in shapes.items():
        detections = Detections(
            image_ids=upload(results["image_id"]),
            category_ids=upload(results["category_id"]),
            scores=upload(results["score"]),
            **columns,
        )
        summary = evaluate(dataset, detections, Params(iou_type=iou_type), device=device)
        for name in ("stats", "precision", "recall", "scores"):
            bits[f"{iou_type} {name}"] = getattr(summary, name).tobytes()
    return bits

"""Seeded, detector-shaped box data, for `gpucoco demo` and the benchmark.

Classes are skewed (one holds about 30% of the objects), about 1% of the objects are crowds, each object draws several
jittered detections, and the rest is low-score clutter, mostly in the image's own classes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import Detections

WIDTH, HEIGHT = 640, 480
Columns = dict[str, NDArray[Any]]  # under COCO's field names


@dataclass(frozen=True)
class Shape:
    images: int
    categories: int
    objects_per_image: float
    detections_per_image: int
    typical_side: float = 60.0
    score_decimals: int | None = None


def _boxes(rng: np.random.Generator, count: int, side: float) -> NDArray[Any]:
    size = side * np.exp(rng.normal(0, 0.9, (count, 1)) + rng.normal(0, 0.3, (count, 2)))
    size = np.clip(size, 2, (WIDTH, HEIGHT))
    return np.hstack([rng.random((count, 2)) * ((WIDTH, HEIGHT) - size), size])


def generate(shape: Shape, seed: int = 0) -> tuple[Columns, Columns]:
    """Ground truth and float32 detections with xywh boxes, grouped by image, best first."""
    rng = np.random.default_rng(seed)
    image_ids = np.sort(rng.choice(shape.images * 100, shape.images, replace=False)) + 1
    weights = 1 / np.arange(1, shape.categories + 1) ** 1.2
    weights /= weights.sum()

    def categories(size: int | tuple[int, int]) -> NDArray[Any]:
        return rng.choice(shape.categories, size, p=weights) + 1

    counts = rng.poisson(rng.gamma(2, shape.objects_per_image / 2, shape.images))
    gt_image = np.repeat(np.arange(shape.images), counts)
    themes = categories((shape.images, 4))
    gt_box = _boxes(rng, len(gt_image), shape.typical_side).round(2)
    gt_category = themes[gt_image, rng.integers(0, 4, len(gt_image))]
    truth = {
        "image_id": image_ids[gt_image],
        "category_id": gt_category,
        "bbox": gt_box,
        "area": gt_box[:, 2] * gt_box[:, 3] * rng.uniform(0.4, 0.9, len(gt_image)),
        "iscrowd": (rng.random(len(gt_image)) < 0.012).astype(np.int64),
    }

    total = shape.images * shape.detections_per_image
    image, slot = np.divmod(np.arange(total), shape.detections_per_image)
    objects = np.maximum(counts[image], 1)
    attempt = slot // objects
    aimed = (counts[image] > 0) & (attempt < 6) & (rng.random(total) < 0.85)
    target = np.minimum((np.cumsum(counts) - counts)[image] + slot % objects, len(gt_box) - 1)
    error = (0.07 + 0.06 * attempt)[:, None] * rng.normal(size=(total, 4))
    near = gt_box[target]
    near = np.hstack([near[:, :2] + error[:, :2] * near[:, 2:], near[:, 2:] * np.exp(error[:, 2:] * aimed[:, None])])
    box = np.where(aimed[:, None], near, _boxes(rng, total, shape.typical_side))
    themed = themes[image, rng.integers(0, 4, total)]
    clutter = np.where(rng.random(total) < 0.6, themed, categories(total))
    category = np.where(aimed & (rng.random(total) < 0.9), gt_category[target], clutter)
    score = np.where(aimed, rng.beta(5, 2, total) / (1 + 2 * attempt), rng.beta(1, 18, total))
    if shape.score_decimals is not None:
        score = score.round(shape.score_decimals)
    order = np.lexsort((-score, image))
    return truth, {
        "image_id": image_ids[image],
        "category_id": category[order],
        "bbox": box[order].astype(np.float32),
        "score": score[order].astype(np.float32),
    }


def as_records(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def as_annotation_file(shape: Shape, truth: Columns, results: Columns) -> dict[str, Any]:
    return {
        "info": {},
        "images": [{"id": id, "width": WIDTH, "height": HEIGHT} for id in np.unique(results["image_id"]).tolist()],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, shape.categories + 1)],
        "annotations": as_records({"id": np.arange(1, len(truth["area"]) + 1), **truth}),
    }


def as_detections(results: Columns) -> Detections:
    return Detections(
        image_ids=results["image_id"],
        category_ids=results["category_id"],
        scores=results["score"],
        boxes=results["bbox"],
        box_format="xywh",
    )

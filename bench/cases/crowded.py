"""One crowded image at two sizes, ten times apart and of one density. The notes give the growth of time and memory.

The objects are listed in random order, and each has a detection near it. Five objects are half as wide as the image,
and two of those are crowds. Preparing the ground truth is part of the time, since it builds the spatial index.
"""

import functools
import statistics

import numpy as np

import gpucoco
from bench.cases.keypoints import skeletons
from bench.cases.oriented import CONVENTION, turned
from bench.harness import Case, Goal, measured, our_peak_bytes

GROWTH_TARGET = 15  # the most that ten times the objects may cost, in time and in memory


def one_image(iou_type, count, setting, **options):
    """A function that evaluates the image, with its ground truth given in the batch."""
    rng, side = np.random.default_rng(setting.seed), int(40 * count**0.5)
    sizes = rng.uniform(10, 24, (count, 2))
    sizes[:5] = side / 2
    boxes = np.hstack([rng.random((count, 2)) * (side - sizes), sizes])
    found = boxes * (1, 1, 0.95, 0.95) + rng.normal(0, 1, (count, 4))
    pose = rng.random((17, 2))
    angles = np.linspace(0, np.pi, count)

    def shapes(xywh):
        if iou_type == "bbox":
            return {"boxes": setting.put(xywh), "box_format": "xywh"}
        if iou_type == "keypoints":
            points = skeletons(xywh, pose, rng, 0.02)
            return {"keypoints": setting.put(points), "boxes": setting.put(xywh), "box_format": "xywh"}
        if iou_type == "obb":
            return {"rotated_boxes": setting.put(turned(xywh, angles)), **CONVENTION}
        corners = xywh[:, None, :2] + xywh[:, None, 2:] * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        return {"masks": corners.reshape(count, 1, 8).tolist()}

    labels = {name: setting.put(np.ones(count, np.int64)) for name in ("image_ids", "category_ids")}
    targets = gpucoco.Targets(**labels, **shapes(boxes), iscrowd=setting.put(np.arange(count) < 2))
    detections = gpucoco.Detections(**labels, **shapes(found), scores=setting.put(rng.random(count)))
    params = gpucoco.Params(iou_type=iou_type, max_dets=[count], **options)

    def run():
        evaluator = gpucoco.StreamingEvaluator(None, params, device=setting.device)
        evaluator.update(detections, targets)
        return evaluator.finalize().stats

    return run


def growth(iou_type, setting, count=100_000, **options):
    small, large = (one_image(iou_type, size, setting, **options) for size in (count // 10, count))

    def notes(seconds):
        turns = [[measured(run, setting)[0] for run in (small, large)] for _ in range(5)]
        ratios = {"time": statistics.median(larger / smaller for smaller, larger in turns)}
        if smaller := our_peak_bytes(small, setting):
            ratios["memory"] = our_peak_bytes(large, setting) / smaller
        return {f"growth of {name}": Goal(ratio, GROWTH_TARGET, at_most=True) for name, ratio in ratios.items()}

    return Case(ours=large, peers={}, notes=notes)


CASES = {
    "crowded/boxes": functools.partial(growth, "bbox"),
    "crowded/masks": functools.partial(growth, "segm"),
    "crowded/keypoints": functools.partial(growth, "keypoints"),
    "crowded/oriented": functools.partial(growth, "obb"),
    "crowded/error-types": functools.partial(growth, "bbox", error_analysis=True),
}

"""The resampling kernels beside NumPy. These tests need no torch, so that they also run under the sanitizers."""

import itertools
import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import gpucoco
from gpucoco import Detections, Frame, Params, StreamingEvaluator

pytestmark = pytest.mark.kernels
ROWS = 4
FORMS = ["input", "box", "prototypes"]


def weights(pixels, low, high, nodes, has_border):
    """[pixels, nodes]: each node's bilinear share of each pixel, where the nodes cover from `low` to `high`."""
    position = (np.arange(pixels) + 0.5 - low) * nodes / (high - low) - 0.5
    position = position if has_border else position.clip(0, nodes - 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(nodes)), 0)


def columns_of(form, nodes, boxes):
    if form == "prototypes":
        return {"prototypes": nodes[None], "coefficients": np.eye(ROWS), "boxes": boxes}
    return {"masks": nodes, "boxes": boxes}


def batch_of(put, form, nodes, boxes, size, **options):
    columns = columns_of(form, nodes, boxes) | {"scores": np.ones(ROWS), "category_ids": np.ones(ROWS, int)}
    options |= {"mask_extent": form if "box" in form else "input", "box_format": "xyxy", "rescore_by": "logits"}
    columns = {name: put(column) for name, column in columns.items()}
    return Detections(image_ids=[1], counts=[ROWS], image_sizes=[size], **columns, **options)


def exported(path, batch):
    gpucoco.export(batch, path / "results.json")
    return json.loads((path / "results.json").read_text())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", FORMS)
def test_noise_of_odd_sizes(device, tmp_path, form, seed):
    rng = np.random.default_rng(seed)
    (rows, columns), size = rng.choice([1, 2, 16, 17, 32, 33, 64, 101], (2, 2)).tolist()
    nodes = rng.normal(size=(ROWS, rows, columns)).astype(np.float32)
    corner = rng.uniform(-0.3, 0.7, (ROWS, 2)) * size[::-1]
    boxes = np.hstack([corner, corner + rng.uniform(0.01, 1.2, (ROWS, 2)) * size[::-1]])
    found = exported(tmp_path, batch_of(device.put, form, nodes, boxes, size))
    y, x = np.indices(size)
    for own, (x1, y1, x2, y2), record in zip(nodes, boxes, found, strict=True):
        left, top, right, bottom = (x1, y1, x2, y2) if form == "box" else (0, 0, size[1], size[0])
        down = weights(size[0], top, bottom, rows, form == "box")
        expected = down @ own @ weights(size[1], left, right, columns, form == "box").T > 0
        if form == "prototypes":
            expected &= (x1 <= x) & (x < x2) & (y1 <= y) & (y < y2)
        assert record["segmentation"]["counts"] == coco_mask.encode(np.asfortranarray(expected))["counts"].decode()


def nearest(pixels, grid):
    return np.minimum((np.arange(pixels, dtype=np.float32) * np.float32(grid / pixels)).astype(int), grid - 1)


@pytest.mark.parametrize("seed", range(12))
def test_noise_by_way_of_a_grid(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    (rows, columns), grid, size = rng.choice([1, 2, 16, 17, 32, 33, 64, 82, 101], (3, 2)).tolist()
    nodes = rng.normal(size=(ROWS, rows, columns)).astype(np.float32)
    batch = batch_of(device.put, "input", nodes, np.ones((ROWS, 4)), size, mask_grid=grid)
    for own, record in zip(nodes, exported(tmp_path, batch), strict=True):
        logits = weights(grid[0], 0, grid[0], rows, False) @ own @ weights(grid[1], 0, grid[1], columns, False).T
        expected = (logits > 0)[np.ix_(*map(nearest, size, grid))]
        assert record["segmentation"]["counts"] == coco_mask.encode(np.asfortranarray(expected))["counts"].decode()
        probabilities = 1 / (1 + np.exp(-logits[logits > 0]))
        assert record["score"] == pytest.approx(probabilities.mean() if expected.any() else 0, rel=1e-5)


@pytest.mark.parametrize(
    ("form", "grid"),
    [*(("input", grid) for grid in (384, (0, 4), (2.5, 4), (4, 4, 4), (4, 70_000))), ("box", (4, 4))],
)
def test_a_bad_grid_is_refused(tmp_path, form, grid):
    with pytest.raises(gpucoco.InvalidAnnotation, match="mask_grid"):
        exported(
            tmp_path, batch_of(np.asarray, form, np.ones((ROWS, 2, 2)), np.ones((ROWS, 4)), (8, 8), mask_grid=grid)
        )


@pytest.mark.parametrize("form", [*FORMS, "rounded box"])
def test_extreme_boxes_frames_and_values_stay_within_the_image(device, tmp_path, form):
    rng = np.random.default_rng(0)
    nodes = rng.choice([-1e300, -1, 0, 1e-320, 1e300] + [-np.inf, np.inf] * (form != "prototypes"), (ROWS, 33, 17))
    boxes = np.array([[-1e100, -1e100, 1e100, 1e100], [3, 3, 3, 3], [0, 0, 1e-300, 1e-300], [1e18, 2, 2e18, 9]])
    frames = None, Frame("letterbox", (1, 1e6)), Frame("pad", (64, 64), [[63, 0, 1e-9, 64]])
    for frame, size in itertools.product(frames, [(1, 300), (37, 21)]):
        batch = batch_of(device.put, form, nodes, boxes, size, frame=frame)
        found = exported(tmp_path, batch)
        annotations = [{"id": id, "area": 1, **record} for id, record in enumerate(found, 1)]
        truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": annotations}
        for annotation in annotations:
            assert coco_mask.decode(annotation["segmentation"]).shape == size
            del annotation["score"], annotation["bbox"]
        evaluator = StreamingEvaluator(truth, Params(iou_type="segm"), device=device, checks="deferred")
        evaluator.update(batch)
        with_pixels = np.mean([coco_mask.area(each["segmentation"]) > 0 for each in annotations])
        assert evaluator.snapshot().metrics["AR100"] == pytest.approx(with_pixels)

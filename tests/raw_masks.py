"""A model's raw masks, and what the frameworks' own post-processing makes of them in torch."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import gpucoco

torch = pytest.importorskip("torch")
F = torch.nn.functional

ROUNDING = 2e-5  # of the largest value. torch computes positions as well as values in float32.


def blobs(rng, *shape, noise=0.0):
    """float32 logits with a few smooth regions."""
    coarse = torch.tensor(rng.normal(size=(int(np.prod(shape[:-2])), 1, 3, 4)) * 3)
    smooth = F.interpolate(coarse, shape[-2:], mode="bicubic").reshape(shape).numpy()
    return (smooth + noise * rng.normal(size=shape)).astype(np.float32)


def awkward_boxes(rng, count, size):
    """float32 xyxy. Some leave the image, and some are thinner than a pixel."""
    height, width = size
    corner = rng.uniform(-0.3, 1, (count, 2)) * [width, height]
    extent = rng.uniform(0, 0.9, (count, 2)) * [width, height]
    extent = np.where(rng.random((count, 2)) < 0.15, rng.uniform(0.05, 1, (count, 2)), extent + 0.1)
    return np.concatenate([corner, corner + extent], axis=1).astype(np.float32)


def enlarged(nodes, size):
    return F.interpolate(torch.as_tensor(nodes)[None], tuple(size), mode="bilinear", align_corners=False)[0].numpy()


def sampled(nodes, boxes, size, padding_mode="zeros"):
    """Each mask laid over its xyxy box, as detectron2 and mmdetection paste it."""
    nodes, boxes = torch.as_tensor(nodes), torch.as_tensor(boxes)
    x, y = (
        (torch.arange(size[1 - axis]) + 0.5 - boxes[:, [axis]]) / (boxes[:, [axis + 2]] - boxes[:, [axis]]) * 2 - 1
        for axis in (0, 1)
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3).to(nodes.dtype)
    return F.grid_sample(nodes[:, None], grid, align_corners=False, padding_mode=padding_mode)[:, 0].numpy()


def records(path, detections, **options):
    gpucoco.export(detections, path / "results.json", **options)
    return json.loads((path / "results.json").read_text())


def decoded(found):
    return np.stack([coco_mask.decode(record["segmentation"]) for record in found]).astype(bool)


def assert_thresholded(masks, values, threshold, rounding=ROUNDING):
    """A pixel may differ only where its value is within rounding of the threshold."""
    assert masks.shape == values.shape
    differs = masks != (values > threshold)
    assert np.abs(values - threshold)[differs].max(initial=0) <= rounding * np.abs(values[np.isfinite(values)]).max()

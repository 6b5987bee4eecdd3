"""Detector-shaped outputs for a framework's loop to replay, since a model without weights detects nothing."""

import itertools

import numpy as np
import torch

from gpucoco import synthetic

SIZE = torch.tensor([synthetic.WIDTH, synthetic.HEIGHT] * 2)


def images(shape, seed=0):
    """Each image's detections and ground truth, as dicts of tensors. Boxes are xyxy from 0 to 1; labels begin at 0."""
    truth, results = synthetic.generate(shape, seed)
    ids = np.unique(results["image_id"])

    def dicts(columns, key, field):
        corner, sides = torch.tensor(columns["bbox"], dtype=torch.float32).chunk(2, dim=1)
        joined = {
            "boxes": torch.cat([corner, corner + sides], dim=1) / SIZE,
            "labels": torch.tensor(columns["category_id"]) - 1,
            key: torch.tensor(columns[field]),
        }
        runs = itertools.pairwise([0, *np.searchsorted(columns["image_id"], ids, "right")])
        return [{name: column[start:end] for name, column in joined.items()} for start, end in runs]

    return dicts(results, "scores", "score"), dicts(truth, "iscrowd", "iscrowd")


def centred(boxes):
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], dim=1)


def masks(boxes, height, width):
    """bool [N, height, width]: the diamond inside each box."""
    x, y, box_width, box_height = centred(boxes).T[:, :, None, None]
    columns = (torch.arange(width) + 0.5) / width
    rows = (torch.arange(height)[:, None] + 0.5) / height
    return (columns - x).abs() / box_width < 0.5 - (rows - y).abs() / box_height


def mask_logits(boxes, height, width):
    """float32 [N, height, width]: positive within about those diamonds."""
    x, y, box_width, box_height = centred(boxes).T[:, :, None, None]
    columns = (torch.arange(width) + 0.5) / width
    rows = (torch.arange(height)[:, None] + 0.5) / height
    return (20 * (0.5 - (columns - x).abs() / box_width - (rows - y).abs() / box_height)).clamp(min=-12)


def diamond(box):
    """The outline of a box's mask: x and y of each corner."""
    left, top, right, bottom = box
    x = (left + right) / 2
    y = (top + bottom) / 2
    return [x, top, right, y, x, bottom, left, y]

"""Scenes as the per-image dicts of tensors that torchmetrics and torchvision take."""

import numpy as np
import torch
from pycocotools import mask

from tests.scenes import column, image_ids, on_images, scene


def _boxes(records, box_format):
    x, y, width, height = column(records, "bbox").T
    columns = {
        "xywh": (x, y, width, height),
        "xyxy": (x, y, x + width, y + height),
        "cxcywh": (x + width / 2, y + height / 2, width, height),
    }
    return np.column_stack(columns[box_format])


def _masks(records):
    """Wedges, so that their areas are not the boxes'."""
    rows, columns = np.ogrid[:130, :150]
    x, y, width, height = column(records, "bbox").T[:, :, None, None]
    return (columns >= x + (rows - y) / 3) & (columns < x + width) & (rows >= y) & (rows < y + height)


def metric_inputs(seed, box_format="xyxy", masks=False, dtype=torch.float32, scale=1.0, device="cpu", **shape):
    """`preds` and `target`. Some targets lack `area` or `iscrowd`, and some areas are 0."""
    truth, results = scene(seed, **shape)
    preds, target = [], []
    for number, id in enumerate(image_ids(truth)):
        for records, side in ((on_images(results, [id]), preds), (on_images(truth["annotations"], [id]), target)):
            entry = {
                "labels": torch.tensor(column(records, "category_id", np.int64)),
                "boxes": torch.tensor(_boxes(records, box_format) * scale if records else []).to(dtype),
            }
            if masks:
                entry["masks"] = torch.tensor(_masks(records))
            if side is preds:
                entry["scores"] = torch.tensor(column(records, "score", np.float32))
            elif number % 4:
                entry["iscrowd"] = torch.tensor(column(records, "iscrowd", np.int64))
                entry["area"] = torch.tensor(column(records, "area", np.float32) * (column(records, "id") % 3 > 0))
            side.append({key: value.to(device) for key, value in entry.items()})
    return preds, target


def predictions(results, ids, device="cpu"):
    """{image id: dict}, as torchvision's models give them, with whatever geometry the results have."""
    found = {}
    for id in ids:
        records = on_images(results, [id])
        entry = {"labels": column(records, "category_id", np.int64), "scores": column(records, "score", np.float32)}
        if "bbox" in results[0]:
            entry["boxes"] = _boxes(records, "xyxy").astype(np.float32)
        if "keypoints" in results[0]:
            entry["keypoints"] = column(records, "keypoints").reshape(-1, 17, 3)
        if "segmentation" in results[0]:
            dense = np.array([mask.decode(record["segmentation"]) for record in records], np.float32)
            entry["masks"] = 0.5 + dense.reshape(-1, 1, 240, 320) / 4
        found[id] = (
            {key: torch.tensor(value, device=device) for key, value in entry.items()} if records or id % 2 else {}
        )
    return found


def assert_same_result(ours, theirs):
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        torch.testing.assert_close(ours[key], expected, rtol=0, atol=0, msg=lambda text, key=key: f"{key}: {text}")

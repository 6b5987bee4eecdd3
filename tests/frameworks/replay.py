"""Scenes for a model that replays its predictions inside a framework's own loop."""

import json

import numpy as np
import torch
from pycocotools import mask

from tests.compat_calls import masked
from tests.scenes import column, image_ids, on_images, scene
from tests.test_keypoints import figures
from tests.test_lvis import federated


def _tidy(truth, results):
    """Frameworks expect file names, and categories in the order of their ids."""
    truth["categories"].sort(key=lambda category: category["id"])
    truth["info"] = {}
    for image in truth["images"]:
        image["file_name"] = f"{image['id']}.jpg"
        image["coco_url"] = f"val2017/{image['id']}.jpg"
    return truth, results


def _off_the_grid(results, seed):
    """Moves the boxes by a little, so that the dtype in which their corners are subtracted decides matches."""
    rng = np.random.default_rng(seed)
    for result in results[::2]:
        result["bbox"] = (result["bbox"] + rng.normal(0, 1e-5, 4)).clip(0).tolist()
    return results


def with_masks(seed):
    truth, results = masked(seed, boxes=True)
    return _tidy(truth, _off_the_grid(results, seed))


def with_keypoints(seed):
    return _tidy(*figures(seed, boxes=True))


def lvis_with_masks(seed):
    """Its categories are numbered from 1, and it has no crowds, as in LVIS."""
    truth, results = federated(seed, lambda seed, **shape: masked(seed, boxes=True, **shape))
    numbers = {id: number + 1 for number, id in enumerate(sorted(each["id"] for each in truth["categories"]))}
    for category in truth["categories"]:
        category["id"] = numbers[category["id"]]
    for record in (*truth["annotations"], *results):
        record["category_id"] = numbers[record["category_id"]]
    for image in truth["images"]:
        for key in ("neg_category_ids", "not_exhaustive_category_ids"):
            image[key] = [numbers[id] for id in image[key]]
    truth["annotations"] = [each for each in truth["annotations"] if not each.pop("iscrowd")]
    return _tidy(truth, results)


def with_boxes(seed, **shape):
    return _tidy(*scene(seed, **shape))


def saved(truth, path):
    path.write_text(json.dumps(truth))
    return str(path)


def tensors(truth, results):
    """{image id: dict of float32, int64 and bool tensors}. A label is a position in the file's categories."""
    labels = {category["id"]: label for label, category in enumerate(truth["categories"])}
    fields = results[0] if results else {}
    by_image = {}
    for id in image_ids(truth):
        records = on_images(results, [id])
        boxes = column(records, "bbox").reshape(-1, 4)
        entry = {
            "labels": np.array([labels[record["category_id"]] for record in records], np.int64),
            "scores": column(records, "score", np.float32),
            "boxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).astype(np.float32),
        }
        if "segmentation" in fields:
            entry["masks"] = np.array([mask.decode(r["segmentation"]) for r in records], bool).reshape(-1, 240, 320)
        if "keypoints" in fields:
            entry["keypoints"] = column(records, "keypoints", np.float32).reshape(-1, 17, 3)
        by_image[id] = {key: torch.from_numpy(value) for key, value in entry.items()}
    return by_image


def figure_lines(text):
    """The lines of a log that hold figures: pycocotools' lines, tables and lines to copy."""
    return [
        line[line.find("copypaste") if "copypaste" in line else 0 :] for line in text.splitlines() if _has_figures(line)
    ]


def _has_figures(line):
    return line.startswith((" Average", "|")) or "copypaste" in line

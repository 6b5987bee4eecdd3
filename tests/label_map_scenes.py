"""Seeded label maps, and short NumPy models of what is made of them."""

import json

import numpy as np
from PIL import Image

CATEGORIES = [{"id": id, "isthing": int(id < 8), "name": f"c{id}"} for id in (7, 0, 3, 92, 11)]


def patches(rng, shape, labels, count=12):
    """Rectangles of these labels, some of one pixel."""
    labels = np.asarray(labels)
    image = np.full(shape, rng.choice(labels))
    for _ in range(count):
        top, left = rng.integers(0, shape)
        height, width = (1, 1) if rng.random() < 0.2 else rng.integers(1, np.add(shape, 1))
        image[top : top + height, left : left + width] = rng.choice(labels)
    return image


def confusion(predictions, targets, classes, ignored=255):
    matrix = np.zeros((classes, classes), np.int64)
    for predicted, target in zip(predictions, targets, strict=True):
        np.add.at(matrix, (target[target != ignored], predicted[target != ignored]), 1)
    return matrix


def panoptic_image(rng, shape, segments=9, squares=0):
    """A prediction and its ground truth, each as ids and segments_info. `squares` tiles the image with that side."""
    ids = rng.choice(2**24 - 1, segments, replace=False) + 1
    truth = patches(rng, shape, [0, *ids], segments)
    if squares:
        rows, columns = np.indices(shape) // squares
        truth = 1 + 257 * (rows * shape[1] + columns)
    found = np.roll(truth, rng.integers(0, 2, 2), (0, 1))
    extra = patches(rng, shape, [-1, -1, -1, 0, 5, 6], 3) if not squares else -1
    found = np.where(extra < 0, found, extra)
    kinds = [each["id"] for each in CATEGORIES]
    category = {id: int(rng.choice(kinds)) for id in np.union1d(truth, found).tolist()}
    true_info = [
        {"id": id, "category_id": category[id], "iscrowd": int(rng.random() < 0.3), "area": area}
        for id, area in zip(*(column.tolist() for column in np.unique(truth, return_counts=True)), strict=True)
        if id
    ]
    rng.shuffle(true_info)
    info = [
        {"id": id, "category_id": category[id] if rng.random() < 0.8 else int(rng.choice(kinds))}
        for id in np.unique(found).tolist()
        if id
    ]
    return (found, info), (truth, true_info)


def panoptic_scene(seed, images=6):
    """Predictions and targets, of which the last image is void."""
    rng = np.random.default_rng(seed)
    pairs = [panoptic_image(rng, tuple(rng.integers(1, 90, 2))) for _ in range(images - 1)]
    pairs.append([(np.zeros((3, 4), int), [])] * 2)
    return [list(side) for side in zip(*pairs, strict=True)]


def with_stuff_fused(ids, info):
    """Each stuff class takes its lowest id."""
    ids, info = ids.copy(), [dict(each) for each in info]
    for category in (each["id"] for each in CATEGORIES if not each["isthing"]):
        parts = [each for each in info if each["category_id"] == category and not each.get("iscrowd")]
        parts.sort(key=lambda each: each["id"])
        for part in parts[1:]:
            ids[ids == part["id"]] = parts[0]["id"]
            parts[0]["area"] = int((ids == parts[0]["id"]).sum())
            info.remove(part)
    return ids, info


def colours(ids):
    return (ids[..., None] >> [0, 8, 16]).astype(np.uint8)


def write_panoptic(folder, predictions, targets):
    """Writes gt.json, dt.json and their folders, and returns the annotations of each."""
    written = []
    for name, side in (("gt", targets), ("dt", predictions)):
        (folder / name).mkdir()
        annotations = []
        for number, (ids, info) in enumerate(side):
            Image.fromarray(colours(ids)).save(folder / name / f"{number}.png")
            annotations.append({"image_id": f"im{-number}", "file_name": f"{number}.png", "segments_info": info})
        text = json.dumps({"annotations": annotations, "categories": CATEGORIES})
        (folder / f"{name}.json").write_text(text)
        written.append(json.loads(text)["annotations"])
    return written


def rim(mask, ratio):
    radius = max(1, round(ratio * np.hypot(*mask.shape)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mask, radius), (2 * radius + 1,) * 2)
    return mask & ~windows.all(axis=(2, 3))


def boundary_matches(prediction, target, ratio):
    """(true id, predicted id, IoU) of each true positive of boundary PQ."""
    (found, info), (truth, true_info) = prediction, target
    for true in sorted(true_info, key=lambda each: each["id"]):
        for own in info:
            if own["category_id"] == true["category_id"] and not true["iscrowd"]:
                masks = truth == true["id"], found == own["id"]
                both = masks, [rim(mask, ratio) for mask in masks]
                iou = min((a & b).sum() / (a | b & (truth != 0)).sum() for a, b in both)
                if iou > 0.5:
                    yield true["id"], own["id"], iou

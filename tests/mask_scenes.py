"""Small seeded mask scenes, made to be awkward, and the plain definition of boundary IoU."""

import contextlib
import copy
import io

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval

from tests.oracle import load_coco
from tests.scenes import column, on_images

SIZES = [(1, 1), (1, 37), (45, 1), (32, 16), (33, 17), (64, 96), (70, 101), (150, 131), (97, 200)]


def random_polygon(rng, height, width):
    """It may cross itself, repeat points and leave the canvas. Many vertices lie where the rounding is on a tie."""
    centre, radius = rng.random(2) * (width, height), rng.choice([0.1, 0.3, 0.6, 2]) * max(height, width, 4)
    count = rng.integers(3, 12)
    angles = rng.random(count) * 2 * np.pi
    angles = np.sort(angles) if rng.random() < 0.6 else angles
    points = centre + radius * rng.uniform(0.5, 1, (count, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    points = points.round(rng.choice([0, 1, 1, 6]))
    return points[np.sort(rng.integers(0, count, count + 3))].ravel().tolist()


def random_polygons(rng, height, width):
    return [random_polygon(rng, height, width) for _ in range(rng.choice([1, 1, 2, 4]))]


def rasterised(polygons, height, width):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))).astype(bool, order="C")


def random_mask(rng, height, width):
    kind = rng.integers(8)
    if kind < 2:
        return np.full((height, width), bool(kind))
    if kind == 2:
        return rng.random((height, width)) < rng.choice([0.002, 0.5, 0.998])
    return rasterised(random_polygons(rng, height, width), height, width) ^ (kind == 3)


def as_rle(pixels):
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return {**rle, "counts": rle["counts"].decode()}


def as_counts(pixels, rng=None):
    """An uncompressed RLE. With `rng`, some runs are split by runs of length zero."""
    edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=False))
    if rng is not None:
        edges = np.sort(np.concatenate([edges, rng.integers(0, pixels.size + 1, 6).repeat(2)]))
    return {"size": list(pixels.shape), "counts": np.diff(edges, prepend=0, append=pixels.size).tolist()}


def pixels_of(record, truth):
    image = next(image for image in truth["images"] if image["id"] == record["image_id"])
    segmentation, size = record["segmentation"], (image["height"], image["width"])
    if isinstance(segmentation, list):
        return rasterised(segmentation, *size)
    if isinstance(segmentation["counts"], list):
        segmentation = coco_mask.frPyObjects(segmentation, *size)
    return coco_mask.decode(segmentation).astype(bool, order="C")


def mask_scene(seed, images=7, categories=3, objects=5, detections=9):
    """An annotation file with every form of mask, and results as compressed RLEs, most of them near an object."""
    rng = np.random.default_rng(seed)
    truth = {"images": [], "categories": [{"id": 3 * n + 1} for n in range(categories)], "annotations": []}
    results = []
    for image_id in rng.choice(1000, images, replace=False).tolist():
        height, width = SIZES[rng.integers(len(SIZES))] if rng.random() < 0.5 else SIZES[-1 - rng.integers(3)]
        truth["images"].append({"id": image_id, "height": height, "width": width})
        own = []
        for _ in range(rng.integers(objects + 1)):
            record = {"image_id": image_id, "category_id": 3 * int(rng.integers(categories)) + 1}
            form, pixels = rng.integers(4), random_mask(rng, height, width)
            record["segmentation"] = [
                as_rle(pixels),
                as_counts(pixels, rng),
                *[random_polygons(rng, height, width)] * 2,
            ][form]
            own.append((record["category_id"], pixels := pixels_of(record, truth)))
            extras = {"area": int(pixels.sum()), "iscrowd": int(rng.random() < 0.15)}
            truth["annotations"].append({"id": len(truth["annotations"]) + 1, **record, **extras})
        for _ in range(rng.integers(detections + 1)):
            category, pixels = 3 * int(rng.integers(categories)) + 1, random_mask(rng, height, width)
            if own and rng.random() < 0.75:
                category, pixels = own[rng.integers(len(own))]
                pixels = np.roll(pixels, rng.choice([0, 0, 0, 1, -1, 3], 2), (0, 1))
            score = float(rng.choice([0.25, 0.5, np.float32(rng.random())]))
            results.append(
                {"image_id": image_id, "category_id": category, "score": score, "segmentation": as_rle(pixels)}
            )
    return truth, [results[n] for n in rng.permutation(len(results))]


def as_dicts(records, truth, form, put=np.asarray):
    """Per-image dicts with masks "as given", "dense", as "rle" or as "counts"."""
    keys = {"category_id": "labels", "score": "scores", "iscrowd": "iscrowd"}
    dicts = []
    for image in truth["images"]:
        own = on_images(records, [image["id"]])
        pixels = np.array([pixels_of(record, truth) for record in own]).reshape(-1, image["height"], image["width"])
        masks = {
            "as given": [record["segmentation"] for record in own],
            "dense": put(pixels),
            "rle": list(map(as_rle, pixels)),
            "counts": list(map(as_counts, pixels)),
        }
        dicts.append({"masks": masks[form], **{keys[n]: put(column(own, n)) for n in keys if n in records[0]}})
    return dicts


def band(pixels, ratio):
    reach = max(1, round(ratio * np.sqrt(pixels.shape[0] ** 2 + pixels.shape[1] ** 2)))
    eroded = pixels
    for _ in range(reach):
        padded = np.pad(eroded, 1)
        columns = padded[:-2] & padded[1:-1] & padded[2:]
        eroded = columns[:, :-2] & columns[:, 1:-1] & columns[:, 2:]
    return pixels & ~eroded


def boundary_reference(truth, results, ratio=0.02):
    """An evaluated COCOeval whose IoU is the lesser of the masks' and of their bands', except for crowds."""

    class BoundaryEval(COCOeval):
        def computeIoU(self, image_id, category_id):
            mask_iou = super().computeIoU(image_id, category_id)
            if not len(mask_iou):
                return mask_iou
            objects = self._gts[image_id, category_id]
            detections = sorted(self._dts[image_id, category_id], key=lambda record: -record["score"])
            bands = [[as_rle(band(pixels_of(r, truth), ratio)) for r in side] for side in (detections, objects)]
            band_iou = coco_mask.iou(*bands, [0] * len(objects))
            return np.where([o["iscrowd"] for o in objects], mask_iou, np.minimum(mask_iou, band_iou))

    with contextlib.redirect_stdout(io.StringIO()):
        coco = load_coco(truth)
        run = BoundaryEval(coco, coco.loadRes(copy.deepcopy(results)), "segm")
        run.evaluate()
        run.accumulate()
        run.summarize()
    return run

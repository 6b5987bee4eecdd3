"""Small seeded box scenes, made to be awkward.

Corners and sizes come from a few multiples of 8, so IoUs are often equal to each other or exactly to a threshold, and
areas often lie on 32**2 or 96**2. Scores come from a short list, so they tie across images.
"""

import numpy as np

import gpucoco

SCORES = {
    "tied": [0.125, 0.25, 0.5, 0.75, 1.0],
    "below float32 precision": [0.5 + n * 2.0**-40 for n in range(-3, 4)] + [0.1, 0.3],
    "denormal": [0.0, -0.0, 2.0**-149, 2.0**-148, 2.0**-130, -(2.0**-149), 0.5],
    "float64 denormal": [0.0, 5e-324, 1e-323, -5e-324, 1e-310],
    "logits": [-7.5, -1.0, -0.25, 0.0, 3.0, 1e30],
    "distinct": None,
}


def scene(seed, scores="tied", images=9, categories=4, objects=6, detections=14):
    """An annotation file and a list of results, both shuffled. Some images and one category stay empty."""
    rng = np.random.default_rng(seed)
    image_ids = rng.choice(1000, images, replace=False).tolist()
    category_ids = rng.choice(50, categories + 1, replace=False).tolist()

    def box():
        return [
            *(8.0 * rng.integers(0, 4, 2)).tolist(),
            *rng.choice([16.0, 24, 32, 32, 40, 64, 96, 96, 128], 2).tolist(),
        ]

    annotations, results = [], []
    for image_id in image_ids:
        own = [
            {"image_id": image_id, "category_id": int(rng.choice(category_ids[1:])), "bbox": box()}
            for _ in range(rng.integers(objects + 1) * (rng.random() > 0.15))
        ]
        for annotation in own:
            area = rng.choice([annotation["bbox"][2] * annotation["bbox"][3], 1024, 9216, 500, 5000, 20000])
            annotations.append({**annotation, "area": float(area), "iscrowd": int(rng.random() < 0.15)})
        for _ in range(rng.integers(detections + 1) * (rng.random() > 0.15)):
            result = {"image_id": image_id, "category_id": int(rng.choice(category_ids)), "bbox": box()}
            if own and rng.random() < 0.7:
                aim = own[rng.integers(len(own))]
                shrink = rng.choice([1, 1, 0.5, 0.75, 0.875, 1.25], 2)
                result = {**aim, "bbox": [*aim["bbox"][:2], *(aim["bbox"][2:] * shrink).tolist()]}
            score = np.float32(rng.random()) if SCORES[scores] is None else rng.choice(SCORES[scores])
            results.append({**result, "score": float(score)})
    annotations = [{**annotations[n], "id": place + 1} for place, n in enumerate(rng.permutation(len(annotations)))]
    truth = {
        "images": [{"id": id, "width": 320, "height": 240} for id in image_ids],
        "categories": [{"id": id, "name": f"class {id}"} for id in category_ids],
        "annotations": annotations,
    }
    return truth, [results[n] for n in rng.permutation(len(results))]


def image_ids(truth):
    return [image["id"] for image in truth["images"]]


def reaching(results, threshold):
    return [result for result in results if result["score"] >= threshold]


def on_images(records, ids):
    return [record for record in records if record["image_id"] in ids]


def column(records, name, dtype=None):
    return np.array([record[name] for record in records], dtype).reshape((-1, 4) if name == "bbox" else -1)


def as_detections(results, put=np.asarray, dtype=np.float64):
    return gpucoco.Detections(
        image_ids=put(column(results, "image_id", np.int64)),
        category_ids=put(column(results, "category_id", np.int64)),
        scores=put(column(results, "score", dtype)),
        boxes=put(column(results, "bbox", dtype)),
        box_format="xywh",
    )


def as_dicts(records, ids, put=np.asarray):
    """torchvision's per-image dicts, for results or for annotations."""
    keys = {"category_id": "labels", "bbox": "boxes", "score": "scores", "area": "area", "iscrowd": "iscrowd"}
    present = [name for name in keys if name in records[0]]
    return [{keys[name]: put(column(on_images(records, [id]), name)) for name in present} for id in ids]


def padded(results, ids, width, put=np.asarray):
    """The arguments of `Detections` for the first `width` results on each of these images, as [B, width] columns."""
    rows = np.zeros((len(ids), width, 6))
    counts = np.zeros(len(ids), np.int64)
    for slot, id in enumerate(ids):
        own = [[*record["bbox"], record["score"], record["category_id"]] for record in on_images(results, [id])[:width]]
        counts[slot] = len(own)
        rows[slot, : len(own)] = np.reshape(own, (-1, 6))
    columns = {"boxes": rows[..., :4], "scores": rows[..., 4], "category_ids": rows[..., 5], "counts": counts}
    return {"image_ids": list(ids), "box_format": "xywh"} | {name: put(each.copy()) for name, each in columns.items()}

"""Seeded scenes of one crowded image, listed in random order and made to be awkward.

Corners and sizes are multiples of 4, and objects come in mirrored twins around a detection, so IoUs are often equal.
A few objects cover much of the image, some are crowds, and some boxes are empty.
"""

import numpy as np


def crowded_scene(seed, objects=600, detections=200, categories=2):
    """An annotation file and a list of results, with boxes. The density of objects does not depend on their number."""
    rng, side = np.random.default_rng(seed), 4 * int(5 * objects**0.5)
    half = objects // 2
    middles = 4.0 * np.hstack([rng.integers(1, side // 4 - 8, (half, 2)), rng.integers(3, 8, (half, 2))])
    middles[:3] = [[4, 4, side - 8, side - 8], [4, 4, side // 2, side - 8], [side // 2, 4, side // 4, side // 4]]
    step = 4.0 * np.eye(4)[rng.integers(2, size=half)]
    boxes = np.vstack([middles - step, middles + step])
    boxes[5::23, 2] = 0
    labels = np.tile(rng.integers(1, categories + 1, half), 2)
    labels[::7] = 1
    annotations = [
        {
            "image_id": 1,
            "category_id": int(labels[n]),
            "bbox": boxes[n].tolist(),
            "area": float(boxes[n, 2] * boxes[n, 3]),
            "iscrowd": int(n == 1 or rng.random() < 0.05),
            "id": id,
        }
        for id, n in enumerate(rng.permutation(len(boxes)), 1)
    ]
    # Most detections share their twins with another, so it matters which of the two the better one takes.
    aims = rng.integers(min(half, detections // 2), size=detections)
    found = middles[aims] + rng.choice([-1, 0, 0, 1, 4], (detections, 1)) * step[aims]
    found[::19, 3] *= rng.choice([0, -1], len(found[::19]))
    found_labels = np.where(rng.random(detections) < 0.8, labels[aims], rng.integers(1, categories + 1, detections))
    results = [
        {"image_id": 1, "category_id": label, "bbox": box, "score": int(rng.integers(20)) / 20}
        for label, box in zip(found_labels.tolist(), found.tolist(), strict=True)
    ]
    truth = {
        "images": [{"id": 1, "height": side, "width": side}],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, categories + 1)],
        "annotations": annotations,
    }
    return truth, results


def with_masks(truth, results):
    """Each record gets its box's outline as a polygon."""
    for record in (*truth["annotations"], *results):
        x, y, width, height = record["bbox"]
        record["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    return truth, results


def with_keypoints(truth, results, joints=17):
    """Each record gets a skeleton. Objects have all, one or none of their joints labelled, and detections put a fifth
    of theirs at the origin, as models do with those that they did not find.
    """
    rng = np.random.default_rng(0)
    pose = rng.random((joints, 2))

    def skeleton(record):
        return record["bbox"][:2] + pose * record["bbox"][2:] + rng.normal(0, 1, (joints, 2))

    for record in truth["annotations"]:
        labelled = rng.permutation(joints) < rng.choice([joints, joints, 1, 1, 0])
        record["keypoints"] = np.column_stack([skeleton(record), 2 * labelled]).ravel().tolist()
        record["num_keypoints"] = int(labelled.sum())
    for record in results:
        points = skeleton(record) * (rng.random((joints, 1)) > 0.2)
        record["keypoints"] = np.column_stack([points, np.ones(joints)]).ravel().tolist()
    return truth, results

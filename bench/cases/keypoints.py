"""Keypoints from arrays to the summary figures: people in the boxes of the generator, 20 detections per image."""

import functools

import numpy as np

import gpucoco
from bench import peers
from bench.harness import Case
from gpucoco import synthetic


def skeletons(boxes, pose, rng, noise):
    points = boxes[:, None, :2] + (pose + rng.normal(0, noise, (len(boxes), 17, 2))) * boxes[:, None, 2:]
    return np.dstack([points, 2.0 * (rng.random((len(boxes), 17)) < 0.7)])


def keypoints(images, setting):
    shape, rng = synthetic.Shape(images, 1, 2.5, 20, typical_side=110), np.random.default_rng(setting.seed)
    objects, results = synthetic.generate(shape, setting.seed)
    pose = rng.random((17, 2))
    labelled = skeletons(objects["bbox"], pose, rng, 0.01)
    objects |= {"keypoints": labelled.reshape(-1, 51), "num_keypoints": np.count_nonzero(labelled[..., 2], axis=1)}
    truth = synthetic.as_annotation_file(shape, objects, results)
    found = skeletons(results["bbox"], pose, rng, 0.02).astype(np.float32)
    low, high = found[..., :2].min(axis=1).astype(float), found[..., :2].max(axis=1).astype(float)
    results |= {"bbox": np.hstack([low, high - low]), "keypoints": found.reshape(-1, 51)}

    # The peers' inputs are made outside their timing, and on the host even when ours are on a GPU.
    records = synthetic.as_records(results)
    columns = {"boxes": results["bbox"], "scores": results["score"].astype(float), "labels": results["category_id"]}
    columns["keypoints"] = found.astype(float)
    per_image = [
        {"image_id": int(results["image_id"][at]), **{name: column[at : at + 20] for name, column in columns.items()}}
        for at in range(0, len(found), 20)
    ]
    dataset, params = gpucoco.Dataset.load(truth), gpucoco.Params(iou_type="keypoints")
    detections = gpucoco.Detections(
        image_ids=setting.put(results["image_id"]),
        category_ids=setting.put(results["category_id"]),
        scores=setting.put(results["score"]),
        keypoints=setting.put(found),
    )
    return Case(
        ours=lambda: gpucoco.evaluate(dataset, detections, params).stats,
        peers=peers.contenders(
            setting, truth, lambda peer: per_image if peer == "vernier" else records, [20], "keypoints"
        ),
        target=2,
    )


CASES = {"keypoints/small": functools.partial(keypoints, 100), "keypoints/coco": functools.partial(keypoints, 5_000)}

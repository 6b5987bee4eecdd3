"""Keypoints to the summary figures: people in the boxes of the generator, 20 detections per image, or real ones."""

import functools

import numpy as np

import gpucoco
from bench import peers, real
from bench.agreement import Agreement
from bench.harness import Case
from bench.workloads import image_rows
from gpucoco import synthetic
from gpucoco.compat import xtcoco

CAPS = [20]
CROWDPOSE_AREA = 0.53  # the share of its box that is a pose's area


def skeletons(boxes, pose, rng, noise):
    points = boxes[:, None, :2] + (pose + rng.normal(0, noise, (len(boxes), *pose.shape))) * boxes[:, None, 2:]
    return np.dstack([points, 2.0 * (rng.random(points.shape[:2]) < 0.7)])


def with_boxes(results):
    """A result's box is the one around its keypoints."""
    points = results["keypoints"].reshape(len(results["score"]), -1, 3)[..., :2].astype(float)
    low = points.min(axis=1)
    return results | {"bbox": np.hstack([low, points.max(axis=1) - low])}


def generated(images, seed, joints=17):
    """The ground truth, and the results' columns."""
    shape = synthetic.Shape(images, 1, 2.5, 20, typical_side=110)
    rng = np.random.default_rng(seed)
    objects, results = synthetic.generate(shape, seed)
    pose = rng.random((joints, 2))
    labelled = skeletons(objects["bbox"], pose, rng, 0.01)
    objects["keypoints"] = labelled.reshape(-1, 3 * joints)
    objects["num_keypoints"] = np.count_nonzero(labelled[..., 2], axis=1)
    results["keypoints"] = skeletons(results["bbox"], pose, rng, 0.02).astype(np.float32).reshape(-1, 3 * joints)
    return synthetic.as_annotation_file(shape, objects, results), with_boxes(results)


def tiled(images, seed):
    """Four of COCO's images, with a pose model's results."""
    truth, records = real.tiled("coco_val2017_keypoints", images, seed)
    return truth, with_boxes(real.columns(records, "score", "keypoints"))


def contenders(truth, results, setting, sigmas=None):
    """The peers' inputs are made outside their timing, and on the host even when ours are on a GPU."""
    records = synthetic.as_records(results) if setting.peers else None
    columns = {"boxes": results["bbox"], "scores": results["score"].astype(float), "labels": results["category_id"]}
    columns["keypoints"] = results["keypoints"].astype(float).reshape(len(results["score"]), -1, 3)
    per_image = [
        {"image_id": int(results["image_id"][rows.start]), **{name: column[rows] for name, column in columns.items()}}
        for rows in image_rows(results["image_id"])
    ]
    return peers.contenders(
        setting, truth, lambda peer: per_image if peer == "vernier" else records, CAPS, "keypoints", sigmas=sigmas
    )


def evaluation(truth, results, params, setting):
    """Our job, from arrays to a Summary."""
    dataset = gpucoco.Dataset.load(truth)
    detections = gpucoco.Detections(
        image_ids=setting.put(results["image_id"]),
        category_ids=setting.put(results["category_id"]),
        scores=setting.put(results["score"]),
        keypoints=setting.put(results["keypoints"]),
    )
    return lambda: gpucoco.evaluate(dataset, detections, params)


def keypoints(source, images, setting):
    truth, results = source(images, setting.seed)
    ours = evaluation(truth, results, gpucoco.Params(iou_type="keypoints"), setting)
    return peers.both_ratios(ours, contenders(truth, results, setting), CAPS)


def wholebody(images, setting):
    """No peer has the protocol, but with its sigmas and all 133 keypoints in one field, COCO's gives its figures."""
    params = gpucoco.Params(iou_type="keypoints", protocol="wholebody")
    truth, results = generated(images, setting.seed, len(params.sigmas))
    jobs = contenders(truth, results, setting, params.sigmas)
    return peers.both_ratios(evaluation(truth, results, params, setting), jobs, CAPS)


def crowdpose(images, setting):
    """The peers run COCO's protocol, with CrowdPose's sigmas and areas."""
    params = gpucoco.Params(iou_type="keypoints", protocol="crowdpose")
    truth, results = generated(images, setting.seed, len(params.sigmas))
    for image, crowding in zip(truth["images"], np.random.default_rng(setting.seed).random(images), strict=True):
        image["crowdIndex"] = float(crowding)
    for annotation in truth["annotations"]:
        annotation["area"] = annotation["bbox"][2] * annotation["bbox"][3] * CROWDPOSE_AREA
    ours = evaluation(truth, results, params, setting)

    def without_sizes(job):
        return lambda: np.take(job(), [0, 1, 2, 5, 6, 7])

    jobs = {peer: without_sizes(job) for peer, job in contenders(truth, results, setting, params.sigmas).items()}
    why = "The peers make no figures by crowding, which our time includes."
    agreement = Agreement("AP and AR, but not AP_easy, AP_medium or AP_hard", why=why, first=6)
    return Case(lambda: ours().stats, jobs, agreement=agreement)


def xtcocotools_classes(images, setting):
    """The drop-in classes that mmpose gets, from its list of records."""
    truth, results = generated(images, setting.seed)
    loaded = xtcoco.COCO(str(peers.write_truth(truth, setting)))
    records = synthetic.as_records(results)

    def ours():
        run = xtcoco.COCOeval(loaded, loaded.loadRes(records), "keypoints")
        run.evaluate()
        return peers.finish(run)

    given = synthetic.as_records(results)
    jobs = peers.contenders(setting, truth, lambda peer: given, CAPS, "keypoints")
    return Case(
        ours,
        jobs,
    )


CASES = {
    "keypoints/small": functools.partial(keypoints, generated, 100),
    "keypoints/coco": functools.partial(keypoints, generated, 5_000),
    "keypoints/real-poses": functools.partial(keypoints, tiled, 2_000),
    "crowdpose/small": functools.partial(crowdpose, 100),
    "crowdpose/2000-images": functools.partial(crowdpose, 2_000),
    "wholebody/small": functools.partial(wholebody, 100),
    "wholebody/1000-images": functools.partial(wholebody, 1_000),
    "compat-xtcocotools/small": functools.partial(xtcocotools_classes, 100),
    "compat-xtcocotools/1000-images": functools.partial(xtcocotools_classes, 1_000),
}

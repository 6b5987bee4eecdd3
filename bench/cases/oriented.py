"""Oriented boxes from arrays to the summary figures, beside hotcoco: the box workloads, with each box turned."""

import functools

import numpy as np

import gpucoco
from bench import peers
from bench.workloads import workload
from gpucoco import synthetic

CONVENTION = {"angle_unit": "radians", "angle_direction": "clockwise"}


def turned(boxes, angles):
    """[N, 5] from xywh."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:], angles])


def oriented(name, setting):
    load = workload(name, setting.seed)
    rng = np.random.default_rng(setting.seed)

    def rotated(columns):
        """The boxes of one image and class are nearly parallel, so those that matched upright mostly still do."""
        angles = (columns["image_id"] + columns["category_id"]) % np.pi
        return turned(columns["bbox"], angles + rng.normal(0, 0.03, len(angles)))

    labelled = rotated(load.objects)
    along = labelled[:, 2:3] / 2 * np.column_stack([np.cos(labelled[:, 4]), np.sin(labelled[:, 4])])
    across = labelled[:, 3:4] / 2 * np.column_stack([-np.sin(labelled[:, 4]), np.cos(labelled[:, 4])])
    corners = np.hstack([labelled[:, :2] + x * along + y * across for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))])
    truth = synthetic.as_annotation_file(load.shape, load.objects | {"corners": corners, "obb": labelled}, load.results)
    found = rotated(load.results).astype(np.float32)
    dataset = gpucoco.Dataset.load(truth)
    params = gpucoco.Params(iou_type="obb", max_dets=load.caps)
    detections = gpucoco.Detections(
        image_ids=setting.put(load.results["image_id"]),
        category_ids=setting.put(load.results["category_id"]),
        scores=setting.put(load.results["score"]),
        rotated_boxes=setting.put(found),
        **CONVENTION,
    )
    # hotcoco's records are made outside its timing.
    records = synthetic.as_records(load.results | {"obb": found}) if "hotcoco" in setting.peers else None
    jobs = peers.contenders(setting, truth, lambda peer: records, load.caps, "obb", only=["hotcoco"])
    return peers.both_ratios(lambda: gpucoco.evaluate(dataset, detections, params), jobs, load.caps)


CASES = {f"oriented/{name}": functools.partial(oriented, name) for name in ("small", "coco", "dense")}

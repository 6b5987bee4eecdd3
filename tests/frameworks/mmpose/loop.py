"""Prints what mmpose's metrics make of replayed poses: on xtcocotools, or with "install" on gpucoco."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

from gpucoco import compat
from tests.frameworks import replay
from tests.test_keypoints import figures

PARTS = {"keypoints": 17, "foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}

# name: (joints, the metric's options)
CASES = {
    "coco": (17, {"type": "CocoMetric"}),
    "without areas": (14, {"type": "CocoMetric", "use_area": False, "score_mode": "bbox"}),
    "crowdpose": (14, {"type": "CocoMetric", "use_area": False, "iou_type": "keypoints_crowd"}),
    "wholebody": (133, {"type": "CocoWholeBodyMetric"}),
}


def poses(joints):
    truth, results = figures(0, joints, boxes=True)
    truth["categories"] = [{"id": 1, "name": "person"}]
    for number, image in enumerate(truth["images"]):
        image["crowdIndex"] = (0.1, 0.2, 0.5, 0.8)[number % 4]
    for annotation in truth["annotations"]:
        annotation["category_id"] = 1
        values = iter(annotation["keypoints"])
        for part, count in PARTS.items() if joints == 133 else ():
            annotation[part] = [next(values) for _ in range(3 * count)]
    return truth, results


def sample(number, result):
    from mmengine.structures import InstanceData
    from mmpose.structures import PoseDataSample

    points = np.reshape(result["keypoints"], (1, -1, 3))
    x, y, width, height = result["bbox"]
    boxes = np.array([[x, y, x + width, y + height]])
    return PoseDataSample(
        metainfo={"id": number, "img_id": result["image_id"], "category_id": 1},
        pred_instances=InstanceData(keypoints=points[..., :2], keypoint_scores=points[..., 2] / 2),
        gt_instances=InstanceData(bboxes=boxes, bbox_scores=np.array([result["score"]])),
    )


def main(folder, install):
    if install:
        compat.install(xtcocotools=True)
    else:  # Its mask codec was built for NumPy 1, and keypoints do not use it.
        sys.modules["xtcocotools._mask"] = importlib.import_module("pycocotools._mask")
        importlib.import_module("xtcocotools")._mask = sys.modules["xtcocotools._mask"]
    from mmengine.evaluator import Evaluator
    from mmengine.registry import init_default_scope
    from mmpose.evaluation.metrics import coco_metric

    init_default_scope("mmpose")
    assert issubclass(coco_metric.COCOeval, compat.COCOeval) == install
    for name, (joints, options) in CASES.items():
        truth, results = poses(joints)
        evaluator = Evaluator({"ann_file": replay.saved(truth, folder / "gt.json"), **options})
        evaluator.dataset_meta = {"num_keypoints": joints, "sigmas": np.linspace(0.03, 0.1, joints)}
        evaluator.process([sample(number, result) for number, result in enumerate(results)])
        print("|", name, json.dumps(evaluator.evaluate(len(results))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["install"])

"""mmdetection's validation loop on a replayed model. Under torchrun, it compares the metrics across ranks."""

import sys
import uuid
from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import InstanceData

from tests import manual
from tests.frameworks import replay

RECIPE = manual.run_framework_samples("mmdetection")


class Replay(BaseModel):
    def __init__(self, predictions):
        super().__init__()
        self.predictions = predictions

    def forward(self, inputs, data_samples, mode):
        for sample in data_samples:
            entry = dict(self.predictions[sample.img_id])
            sample.pred_instances = InstanceData(bboxes=entry.pop("boxes"), **entry)
        return data_samples


def _pack(image):
    meta = {"img_id": image["img_id"], "ori_shape": (image["height"], image["width"]), "instances": image["instances"]}
    return {"inputs": torch.zeros(1), "data_samples": DetDataSample(metainfo=meta)}


def runner(truth, predictions, folder, metric, batch_size=1, classes=None):
    """A runner whose `val_evaluator` is `metric`, with the annotation file unless that says otherwise."""
    path = replay.saved(truth, folder / "gt.json")
    cfg = Config.fromstring(f"custom_imports = {RECIPE['custom_imports']}", ".py")
    dataset = {
        "type": "LVISV1Dataset" if "LVIS" in metric["type"] else "CocoDataset",
        "ann_file": path,
        "metainfo": {"classes": classes or [category["name"] for category in truth["categories"]]},
        "data_prefix": {"img": ""},
        "test_mode": True,
        "pipeline": [_pack],
    }
    return Runner(
        Replay(predictions),
        work_dir=str(folder),
        val_dataloader={
            "dataset": dataset,
            "batch_size": batch_size,
            "sampler": {"type": "DefaultSampler", "shuffle": False},
        },
        val_evaluator={"ann_file": path} | metric,
        val_cfg={},
        default_scope="mmdet",
        experiment_name=uuid.uuid4().hex,
        cfg=cfg,
    )


def compare_across_ranks(folder):
    """The sampler pads the nine images to ten."""
    torch.distributed.init_process_group("gloo")
    (folder := folder / str(torch.distributed.get_rank())).mkdir()
    truth, results = replay.with_masks(1)
    predictions = replay.tensors(truth, results)
    options = {"metric": ["bbox", "segm"], "classwise": True}
    own, stock = (
        runner(truth, predictions, folder, {"type": kind, **options}).val() for kind in ("GpuCocoMetric", "CocoMetric")
    )
    np.testing.assert_equal(own, stock)
    assert own["coco/segm_mAP"] > 0
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    compare_across_ranks(Path(sys.argv[1]))

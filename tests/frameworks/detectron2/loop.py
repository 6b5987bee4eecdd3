"""detectron2's test loop on a replayed model. Under torchrun, it compares the evaluators across ranks."""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from detectron2 import evaluation
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.structures import Boxes, Instances

from gpucoco.integrations import detectron2 as ours
from tests.frameworks import replay

_NUMBERS = itertools.count()
_FIELDS = {"labels": "pred_classes", "scores": "scores", "masks": "pred_masks", "keypoints": "pred_keypoints"}


def register(truth, folder, lvis=False):
    """The name of a new dataset."""
    name = f"scene{next(_NUMBERS)}"
    path = replay.saved(truth, folder / f"{name}.json")
    if lvis:  # detectron2's own function knows only the published splits.
        DatasetCatalog.register(name, lambda: [{"image_id": image["id"]} for image in truth["images"]])
        MetadataCatalog.get(name).json_file = path
    else:
        register_coco_instances(name, {}, path, "")
    return name


def output(entry):
    fields = {_FIELDS[key]: value for key, value in entry.items() if key in _FIELDS}
    if "keypoints" in entry:  # detectron2's evaluators change them in place.
        fields["pred_keypoints"] = entry["keypoints"].clone()
    return {"instances": Instances((240, 320), pred_boxes=Boxes(entry["boxes"]), **fields)}


def validate(name, predictions, evaluator, batch_size=1):
    class Trainer(DefaultTrainer):
        @classmethod
        def build_test_loader(cls, cfg, dataset_name):
            return build_detection_test_loader(DatasetCatalog.get(dataset_name), mapper=dict, batch_size=batch_size)

    cfg = get_cfg()
    cfg.DATASETS.TEST = (name,)
    return Trainer.test(cfg, lambda inputs: [output(predictions[each["image_id"]]) for each in inputs], evaluator)


def compare_across_ranks(folder):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    (folder := folder / str(rank)).mkdir()
    truth, results = replay.with_masks(1)
    name = register(truth, folder)
    first_ids = sorted(image["id"] for image in truth["images"])[:4]
    for given in (results, [result for result in results if result["image_id"] in first_ids]):  # Rank 1 may find none.
        predictions = replay.tensors(truth, given)
        expected = validate(name, predictions, evaluation.COCOEvaluator(name, use_fast_impl=False))
        np.testing.assert_equal(validate(name, predictions, ours.COCOEvaluator(name)), expected)
        assert list(expected) == ([] if rank else ["bbox", "segm"])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    compare_across_ranks(Path(sys.argv[1]))

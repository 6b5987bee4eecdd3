"""RF-DETR's own module, data and trainer, with replayed detections. As a script it is one rank of a comparison."""

import collections
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytorch_lightning
import torch
from PIL import Image
from rfdetr import config
from rfdetr.models.postprocess import PostProcess
from rfdetr.training import RFDETRDataModule, RFDETRModelModule, build_trainer, callbacks, trainer

from gpucoco.integrations import rfdetr
from gpucoco.synthetic import Shape
from tests import manual
from tests.frameworks import replayed

CLASSES = 5
PREDS, TARGET = replayed.images(Shape(13, CLASSES, 5.0, 30, typical_side=150.0, score_decimals=2))
HEIGHT = 96
FIRST_WIDTH = 128  # Each image is a pixel wider than the last, which tells the replay which one it has.


def write_dataset(folder):
    """Every fourth annotation of every third image is a crowd."""
    images = []
    annotations = []
    for id, target in enumerate(TARGET):
        images.append({"id": id, "file_name": f"{id}.jpg", "height": HEIGHT, "width": FIRST_WIDTH + id})
        boxes = target["boxes"] * torch.tensor([FIRST_WIDTH + id, HEIGHT] * 2)
        for position, (box, label) in enumerate(zip(boxes.tolist(), target["labels"].tolist(), strict=True)):
            sides = [box[2] - box[0], box[3] - box[1]]
            annotation = {"id": len(annotations) + 1, "image_id": id, "category_id": label, "bbox": box[:2] + sides}
            annotation |= {"area": sides[0] * sides[1], "iscrowd": int(id % 3 == position % 4 == 0)}
            annotations.append(annotation | {"segmentation": [replayed.diamond(box)]})
    categories = [{"id": id, "name": f"class {id}", "supercategory": "none"} for id in range(CLASSES)]
    for split in ("train", "valid", "test"):
        (folder / split).mkdir()
        contents = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(contents))
        for image in images:
            Image.new("RGB", (image["width"], HEIGHT)).save(folder / split / image["file_name"])


class Replay(torch.nn.Module):
    """Stands in for the post-processor. An image loses a detection at each pass, so that no two metrics agree."""

    def __init__(self, with_masks):
        super().__init__()
        self.with_masks = with_masks
        self.passes = collections.Counter()

    def forward(self, outputs, sizes, **options):
        results = []
        for height, width in sizes.tolist():
            pred = {key: column[self.passes[width] :] for key, column in PREDS[width - FIRST_WIDTH].items()}
            self.passes[width] += 1
            if self.with_masks and not self.training:  # The model gives no dense masks in training.
                pred["masks"] = replayed.masks(pred["boxes"], height, width)[:, None]
            results.append(pred | {"boxes": pred["boxes"] * torch.tensor([width, height] * 2)})
        return results


def as_outputs(preds, classes, mask_size=None):
    """What a model would give for these detections: a query for each, with a logit for its class alone."""
    scores, labels, boxes = (torch.stack([pred[key] for pred in preds]) for key in ("scores", "labels", "boxes"))
    is_own = torch.nn.functional.one_hot(labels, classes).bool()
    outputs = {"pred_logits": torch.where(is_own, scores.logit(1e-3)[..., None], -20.0)}
    outputs["pred_boxes"] = torch.stack(list(map(replayed.centred, boxes)))
    if mask_size:
        outputs["pred_masks"] = torch.stack([replayed.mask_logits(own, *mask_size) for own in boxes])
    return outputs


def replay_outputs(postprocess, arguments):
    """A hook before RF-DETR's own post-processor. In training the model gives no dense masks."""
    outputs, sizes = arguments
    preds = [PREDS[width - FIRST_WIDTH] for _, width in sizes.tolist()]
    return as_outputs(preds, CLASSES, (24, 24) if "pred_masks" in outputs else None), sizes


def figures(folder, ours, stage, with_masks=False, devices=1, raw=False, **options):
    """All that a run logs about its detections, the tables that it prints, and its F1 at every threshold."""
    kind = config.RFDETRSegNanoConfig if with_masks else config.RFDETRNanoConfig
    small = {"resolution": 96, "num_queries": 20, "num_select": 20, "group_detr": 1, "dec_layers": 1}
    small["out_feature_indexes"] = [1]
    model_config = kind(pretrain_weights=None, num_classes=CLASSES, device="cpu", **small)
    options = {"epochs": 1, "batch_size": 2, "num_workers": 0, "tensorboard": False, "multi_scale": "off"} | options
    train_config = config.TrainConfig(dataset_dir=folder, output_dir=folder / "output", **options)
    pytorch_lightning.seed_everything(0)
    module = RFDETRModelModule(model_config, train_config, load_encoder_weights=False)
    if raw:
        assert type(module.postprocess) is PostProcess
        module.postprocess.register_forward_pre_hook(replay_outputs)
    else:
        module.postprocess = Replay(with_masks)
    sweeps = []

    def sweep(*args, real=callbacks.coco_eval.sweep_confidence_thresholds):
        sweeps.append(real(*args))
        return sweeps[-1]

    with (
        mock.patch.object(callbacks.coco_eval, "sweep_confidence_thresholds", sweep),
        mock.patch.object(trainer, "COCOEvalCallback", callbacks.COCOEvalCallback),
        mock.patch.object(callbacks.COCOEvalCallback, "_print_metrics_tables") as tables,
    ):
        if ours:
            manual.run_framework_samples("rfdetr")  # The recipe calls `rfdetr.install()`.
        loop = build_trainer(
            train_config,
            model_config,
            accelerator="cpu",
            devices=devices,
            include_training_callbacks=stage == "fit",
            limit_train_batches=1,
        )
        assert any(isinstance(each, rfdetr.COCOEvalCallback) for each in loop.callbacks) == ours
        getattr(loop, stage)(module, RFDETRDataModule(model_config, train_config))
    assert "_postprocess_masks" not in vars(module.postprocess)
    is_loss = re.compile("loss|mask_ce|mask_dice").search
    logged = {key: float(value) for key, value in loop.callback_metrics.items() if not is_loss(key)}
    return logged, [call.args[1:] for call in tables.call_args_list], sweeps


def compare(folder, stage, **options):
    stock = figures(folder, False, stage, **options)
    ours = figures(folder, True, stage, **options)
    np.testing.assert_equal(ours, stock)
    assert 0.1 < ours[0]["test/F1" if stage == "test" else "val/F1"] < 1
    return ours[0]


if __name__ == "__main__":
    shared = {"devices": int(os.environ["WORLD_SIZE"]), "log_per_class_metrics": True}
    compare(Path(sys.argv[1]), "validate", with_masks=True, raw=True, **shared)
    compare(Path(sys.argv[1]), "fit", class_agnostic_eval=True, min_class_support=5, **shared)

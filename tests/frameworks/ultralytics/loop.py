"""Ultralytics' own loops on a small dataset, with replayed detections. As a script it is one rank of a comparison."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image
from ultralytics.models import yolo
from ultralytics.utils import RANK, ops

from gpucoco.integrations import ultralytics as ours
from gpucoco.synthetic import Shape
from tests.frameworks import replayed

CLASS_NAMES = ["ant", "bee", "cat", "dog", "elk", "fox"]  # The last has no GTs.
CLASSES = len(CLASS_NAMES)
PREDS, TARGET = replayed.images(Shape(14, CLASSES - 1, 4.0, 30, typical_side=170.0))
PREDS[1]["labels"][::3] = CLASSES - 1
PREDS[2] = {key: column[:0] for key, column in PREDS[2].items()}
TARGET[4] = {key: column[:0] for key, column in TARGET[4].items()}
WIDTH, HEIGHT = 128, 96
NAMES = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}
MODELS = {task: str(Path(__file__).with_name("models") / f"{task}.yaml") for task in NAMES}  # of two layers and a head
COMMON = {"imgsz": WIDTH, "batch": 4, "device": "cpu", "workers": 0, "plots": False}


def classes(task, kind):
    """The stock "Validator" or "Trainer" of a task, and ours."""
    return [getattr(module, NAMES[task] + kind) for module in (getattr(yolo, task), ours)]


def keypoints(boxes, count):
    """[N, count, 2]: points along each box's diagonal."""
    return torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], torch.linspace(0.1, 0.9, count)[:, None])


def turned(boxes):
    """[N, 5]: each box at half its size, turned by an angle that follows from its shape."""
    centres, sides = replayed.centred(boxes).chunk(2, dim=1)
    return torch.column_stack([centres, sides / 2, torch.atan2(*sides.T)])


def prototypes_and_coefficients(boxes, height, width):
    """Each mask is an ellipse in its box. Every third one is so large that the box cuts it."""
    y, x = torch.meshgrid((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width, indexing="ij")
    centres, sides = replayed.centred(boxes).chunk(2, dim=1)
    weights = (sides * torch.where(torch.arange(len(boxes)) % 3 == 2, 0.6, 0.4)[:, None]) ** -2
    coefficients = torch.column_stack([1 - (weights * centres**2).sum(1), 2 * weights * centres, -weights])
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y]), coefficients


def write_dataset(folder, task, kpt_shape=(17, 3), scale=1):
    """Returns the path of its description. The keypoints of every fifth pose are not labelled."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for id, target in enumerate(TARGET):
        boxes = target["boxes"].clamp(0, 1)
        rows = replayed.centred(boxes)
        if task == "segment":
            rows = torch.tensor(list(map(replayed.diamond, boxes.tolist())))
        if task == "obb":
            size = torch.tensor([WIDTH, HEIGHT] * 2)
            rows = (ops.xywhr2xyxyxyxy(turned(boxes * size)) / size[:2]).flatten(1).clamp(0, 1)
        if task == "pose":
            points = keypoints(boxes, kpt_shape[0])
            visibility = (torch.arange(kpt_shape[0]) % 3) * (torch.arange(len(boxes))[:, None] % 5 < 4)
            rows = torch.hstack([rows, torch.dstack([points, visibility])[..., : kpt_shape[1]].flatten(1)])
        lines = [[label, *row] for label, row in zip(target["labels"].tolist(), rows.tolist(), strict=True)]
        (folder / "labels" / f"{id}.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
        Image.new("RGB", (scale * WIDTH, scale * HEIGHT)).save(folder / "images" / f"{id}.png")
    description = {"path": str(folder), "train": "images", "val": "images", "names": CLASS_NAMES}
    (folder / "data.yaml").write_text(json.dumps(description | ({"kpt_shape": kpt_shape} if task == "pose" else {})))
    return str(folder / "data.yaml")


@contextlib.contextmanager
def replaying(task):
    """Replaces the post-processed detections with others of the same keys, dtypes and sizes."""
    stock = classes(task, "Validator")[0]
    real = stock.postprocess

    def postprocess(validator, outputs):
        batch = validator.replayed_batch
        results = []
        for like, file, (_, pad) in zip(real(validator, outputs), batch["im_file"], batch["ratio_pad"], strict=True):
            pred = PREDS[int(Path(file).stem)]
            boxes = pred["boxes"] * torch.tensor([WIDTH, HEIGHT] * 2) + torch.tensor([*pad, *pad])
            result = {"bboxes": boxes, "conf": pred["scores"], "cls": pred["labels"], "extra": boxes[:, :0]}
            if task == "obb":
                result["bboxes"] = turned(boxes)
            if task == "pose":
                count, values = like["keypoints"].shape[1:]
                result["keypoints"] = torch.nn.functional.pad(keypoints(boxes, count), (0, values - 2), value=0.9)
            results.append({key: result[key].to(like[key].dtype, copy=True) for key in like if key != "masks"})
            if task == "segment":
                height, width = batch["img"].shape[2:]
                raw = prototypes_and_coefficients(boxes / torch.tensor([width, height] * 2), height // 4, width // 4)
                results[-1]["masks"] = validator.process(*raw, results[-1]["bboxes"], shape=[height, width])
        return results

    def preprocess(validator, batch, real=stock.preprocess):
        validator.replayed_batch = real(validator, batch)
        return validator.replayed_batch

    with mock.patch.multiple(stock, preprocess=preprocess, postprocess=postprocess):
        yield


def assert_same_results(results, expected):
    """Sums are taken in another order, so the last bits may differ."""

    def assert_close(value, wanted, name):
        np.testing.assert_allclose(value, wanted, rtol=0, atol=1e-12, err_msg=name, strict=True)

    assert list(results.results_dict) == list(expected.results_dict)
    for key, wanted in expected.results_dict.items():
        assert_close(results.results_dict[key], wanted, key)
    for name in ("nt_per_class", "nt_per_image", "maps"):
        assert_close(getattr(results, name), getattr(expected, name), name)
    assert results.summary() == expected.summary()
    assert_close(results.confusion_matrix.matrix, expected.confusion_matrix.matrix, "confusion matrix")
    for part in {"box", "seg", "pose"} & set(vars(expected)):
        own, stock = (dict(vars(getattr(each, part))) for each in (results, expected))
        assert own.pop("image_metrics") == stock.pop("image_metrics")
        for name, wanted in stock.items():
            assert_close(own[name], wanted, f"{part}.{name}")


def validate_as_a_rank(kind, task, data, folder):
    """An epoch's validation as a trainer starts it. The package can train on several ranks only with GPUs."""
    trainer = kind(overrides={"model": MODELS[task], "data": data, "project": folder, **COMMON})
    torch.manual_seed(0)
    trainer.setup_model()
    trainer.set_model_attributes()
    trainer.world_size = 2
    trainer.amp = False
    trainer.ema = SimpleNamespace(ema=trainer.model)
    trainer.stopper = SimpleNamespace(possible_stop=False)
    trainer.epoch = 0
    trainer.test_loader = trainer.get_dataloader(trainer.data["val"], 4, RANK, "val")
    validator = trainer.get_validator()
    validator.device = trainer.device
    trainer.loss_items = trainer.model.loss(validator.preprocess(next(iter(trainer.test_loader))))[1]
    with replaying(task):
        return validator(trainer), validator.metrics


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for task in NAMES:
        folder = Path(sys.argv[1], task)
        runs = [validate_as_a_rank(kind, task, folder / "data.yaml", folder) for kind in classes(task, "Trainer")]
        (stock_figures, stock_results), (figures, results) = runs
        assert figures == stock_figures
        if RANK == 0:
            assert isinstance(results, ours._Filled)
            assert len(results.box.image_metrics) == len(TARGET)
            assert_same_results(results, stock_results)
    torch.distributed.destroy_process_group()

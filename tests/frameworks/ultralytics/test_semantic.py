"""The semantic task's validator gives the figures and files of Ultralytics' own."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.models.yolo import semantic
from ultralytics.nn.tasks import SemanticSegmentationModel

from gpucoco import InvalidConfig
from gpucoco.integrations.ultralytics import SemanticSegmentationValidator, install
from tests import accelerator_tensors
from tests.label_map_scenes import patches

typical = accelerator_tensors.typical
COMMON = {"imgsz": 64, "batch": 4, "device": "cpu", "workers": 0, "plots": False}


def write_dataset(folder, classes):
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for id in range(7):
        shape = (48, 64) if id % 2 else (64, 40)
        labels = patches(rng, shape, [255, *range(max(2, classes - 1))], 4)
        Image.fromarray(labels.astype(np.uint8)).save(folder / "masks" / f"{id}.png")
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(folder / "images" / f"{id}.png")
    description = {"path": str(folder), "train": "images", "val": "images", "masks_dir": "masks", "nc": classes}
    (folder / "data.yaml").write_text(json.dumps(description))
    return str(folder / "data.yaml")


def validated(kind, data, folder, classes, output=lambda logits: logits, **options):
    """An untrained model gives one class everywhere, so its logits are replaced with noise."""
    model = SemanticSegmentationModel("yolo26n-sem.yaml", nc=classes, verbose=False)
    rng = np.random.default_rng(1)

    def noise(module, inputs, logits):
        return output(torch.from_numpy(rng.normal(size=logits.shape)).float())

    model.model[-1].register_forward_hook(noise)
    validator = kind(save_dir=folder, args=COMMON | {"data": data, "task": "semantic"} | options)
    figures = validator(model=model)
    masks = {path.name: path.read_bytes() for path in folder.glob("results/*.png")}
    files = sorted(path.name for path in folder.rglob("*.*"))
    return figures, validator.metrics.summary(), validator.confusion_matrix.matrix, validator.seen, masks, files


def with_nan(logits):
    logits[0, 1, 3, 3] = torch.nan
    return logits


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (5, {}),
        (1, {}),
        (5, {"save_json": True}),
        (5, {"plots": True}),
        (5, {"output": with_nan}),
        (5, {"output": lambda logits: logits.argmax(1) * 2}),  # An exported model's labels, some out of range.
    ],
)
def test_validation(tmp_path, classes, options):
    data = write_dataset(tmp_path, classes)
    stock = validated(semantic.SemanticSegmentationValidator, data, tmp_path / "stock", classes, **options)
    ours = validated(SemanticSegmentationValidator, data, tmp_path / "ours", classes, **options)
    assert stock[0]["metrics/mIoU"] > 0
    assert len(stock[4]) == 7 * ("save_json" in options)
    np.testing.assert_equal(ours, stock)


def test_on_an_accelerator(typical, tmp_path):
    """The model itself stays on the CPU. What it hands to the validator does not."""

    class OnTheAccelerator(SemanticSegmentationValidator):
        def update_metrics(self, preds, batch):
            super().update_metrics(*typical.put((preds, batch)))

    data = write_dataset(tmp_path, 5)
    with accelerator_tensors.sharing_with_a_trainer(typical):
        ours = validated(OnTheAccelerator, data, tmp_path / "ours", 5)
    np.testing.assert_equal(ours, validated(semantic.SemanticSegmentationValidator, data, tmp_path / "stock", 5))


def test_training_after_install(tmp_path, monkeypatch):
    monkeypatch.setattr(YOLO, "task_map", YOLO.task_map)
    options = COMMON | {"data": write_dataset(tmp_path, 3), "project": tmp_path}

    def trained():
        model = YOLO("yolo26n-sem.yaml")
        results = model.train(epochs=2, amp=False, **options)
        return type(model.trainer.validator), results.results_dict, model.val(**options).results_dict

    stock = trained()
    install()
    assert trained() == (SemanticSegmentationValidator, *stock[1:])
    assert stock[1]["fitness"] > 0


def test_a_model_of_another_task_is_refused(tmp_path):
    with pytest.raises(InvalidConfig, match="for the task 'semantic', but this model's is 'detect'"):
        YOLO("yolo26n.yaml").val(validator=SemanticSegmentationValidator, data=write_dataset(tmp_path, 3), **COMMON)

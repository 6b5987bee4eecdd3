"""Ultralytics gives the same results, tables and files with our validators and trainers as with its own."""

import csv
import pickle

import pytest
from ultralytics import YOLO
from ultralytics.nn import tasks

from tests import accelerator_tensors, manual
from tests.frameworks.ultralytics import loop
from tests.torchrun import torchrun

typical = accelerator_tensors.typical


def validate(task, folder, kpt_shape=(17, 3), **options):
    """Our results, after comparing them and the files that were written with the stock validator's."""
    data = loop.write_dataset(folder, task, kpt_shape)
    model = YOLO(loop.MODELS[task])
    shape = {"data_kpt_shape": kpt_shape} if task == "pose" else {}
    model.model = getattr(tasks, f"{loop.NAMES[task]}Model")(loop.MODELS[task], nc=loop.CLASSES, **shape)
    with loop.replaying(task):
        stock, ours = (
            model.val(validator=kind, data=data, project=folder / "runs", **loop.COMMON | options)
            for kind in loop.classes(task, "Validator")
        )
    loop.assert_same_results(pickle.loads(pickle.dumps(ours)), stock)

    def files(results):
        """The legend of a PR curve rounds each AP, which its last bit can tip."""
        return {path.name: "PR_" in path.name or path.read_bytes() for path in results.save_dir.rglob("*.*")}

    assert ours.save_dir != stock.save_dir
    assert files(ours) == files(stock)
    return ours


@pytest.mark.parametrize("task", loop.NAMES)
def test_validation(task, tmp_path):
    assert min(validate(task, tmp_path).mean_results()) > 0.05


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {"single_cls": True}),
        ("detect", {"save_json": True, "save_txt": True}),
        ("detect", {"batch": 1}),
        ("segment", {"plots": True}),
        ("segment", {"overlap_mask": False, "batch": 1}),
        ("segment", {"save_json": True}),
        ("pose", {"kpt_shape": (4, 2), "batch": 1}),
    ],
    ids=str,
)
def test_options(task, options, tmp_path):
    validate(task, tmp_path, **options)


def test_no_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "TARGET", [loop.TARGET[4]] * 3)
    assert validate("detect", tmp_path).fitness == 0


@pytest.mark.parametrize("task", loop.NAMES)
def test_training(task, tmp_path):
    data = loop.write_dataset(tmp_path, task)

    def train(kind):
        model = YOLO(loop.MODELS[task])
        results = model.train(trainer=kind, data=data, project=tmp_path, epochs=2, amp=False, **loop.COMMON)
        with model.trainer.csv.open() as file:
            epochs = [{key: value for key, value in row.items() if key != "time"} for row in csv.DictReader(file)]
        return results, epochs, model.trainer.best_fitness

    with loop.replaying(task):
        (stock, *stock_log), (ours, *log) = map(train, loop.classes(task, "Trainer"))
    assert type(ours).__module__ == "gpucoco.integrations.ultralytics"
    assert log == stock_log
    loop.assert_same_results(ours, stock)


def test_two_ranks(tmp_path):
    for task in loop.NAMES:
        loop.write_dataset(tmp_path / task, task)
    torchrun(2, "-m", "tests.frameworks.ultralytics.loop", tmp_path)


def test_analyses(tmp_path):
    validators = []
    model = YOLO(loop.MODELS["detect"])
    model.model = tasks.DetectionModel(loop.MODELS["detect"], nc=loop.CLASSES)
    model.add_callback("on_val_end", validators.append)
    data = loop.write_dataset(tmp_path, "detect", (17, 3))
    with loop.replaying("detect"):
        results = model.val(
            validator=loop.classes("detect", "Validator")[1], data=data, project=tmp_path, **loop.COMMON
        )
    rows = validators[0].analyses().tables(["per_image"]).per_image.to_pylist()
    assert {row["image_id"]: row["tp_at_50"] for row in rows} == {
        name: image["tp"] for name, image in results.box.image_metrics.items()
    }


def test_the_manuals_recipe(tmp_path):
    settings = {"data": loop.write_dataset(tmp_path, "detect"), "project": tmp_path, "epochs": 1, "amp": False}
    model = YOLO(loop.MODELS["detect"])
    with loop.replaying("detect"):
        results = manual.run_framework_samples("ultralytics", model=model, settings=settings | loop.COMMON)["results"]
    assert type(model.trainer).__module__ == type(results).__module__ == "gpucoco.integrations.ultralytics"
    assert results.box.map > 0.05


@pytest.mark.parametrize(
    ("task", "typical"),
    [
        ("detect", "no cupy"),
        pytest.param("detect", "cuda", marks=pytest.mark.emulated),
        ("segment", "mps"),
        ("pose", "mps"),
    ],
    indirect=["typical"],
)
def test_training_on_an_accelerator(task, typical, tmp_path, monkeypatch):
    """The model itself stays on the CPU. What it hands to the validator does not."""
    settings = {"data": loop.write_dataset(tmp_path, task), "project": tmp_path, "amp": False, **loop.COMMON}
    stock, validator = loop.classes(task, "Validator")
    update_metrics = validator.update_metrics

    def on_the_accelerator(self, preds, batch):
        with monkeypatch.context() as patch:
            patch.setattr(self, "device", typical.device)
            update_metrics(self, *typical.put((preds, batch)))

    monkeypatch.setattr(validator, "update_metrics", on_the_accelerator)
    model = YOLO(loop.MODELS[task])
    with loop.replaying(task):
        with accelerator_tensors.sharing_with_a_trainer(typical):
            results = model.train(trainer=loop.classes(task, "Trainer")[1], epochs=2, **settings)
        expected = model.val(validator=stock, **settings | {"batch": model.trainer.test_loader.batch_size})
    assert model.trainer.best.exists()
    loop.assert_same_results(results, expected)

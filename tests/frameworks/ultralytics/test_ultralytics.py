"""Ultralytics gives the same results, tables and files with our validators and trainers as with its own."""

import contextlib
import csv
import importlib
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import ultralytics
from ultralytics import YOLO
from ultralytics.nn import tasks

import gpucoco
from gpucoco.integrations import ultralytics as integration
from tests import accelerator_tensors, manual
from tests.device_arrays import no_wait_for_own_work
from tests.frameworks.ultralytics import loop, ranks
from tests.torchrun import LOOPBACK, torchrun

typical = accelerator_tensors.typical
torch_cuda = accelerator_tensors.torch_cuda


@pytest.fixture(autouse=True)
def _uninstalled_afterwards(monkeypatch):
    monkeypatch.setattr(YOLO, "task_map", YOLO.task_map)


def new_model(task, kpt_shape=(17, 3)):
    model = YOLO(loop.MODELS[task])
    shape = {"data_kpt_shape": kpt_shape} if task == "pose" else {}
    model.model = getattr(tasks, f"{loop.NAMES[task]}Model")(loop.MODELS[task], nc=loop.CLASSES, **shape)
    model.model.names = dict(enumerate(loop.CLASS_NAMES))
    return model


def validate(task, folder, kpt_shape=(17, 3), scale=1, **options):
    """Our results, after comparing them and the files that were written with the stock validator's."""
    settings = {"data": loop.write_dataset(folder, task, kpt_shape, scale), "project": folder / "runs"}
    model = new_model(task, kpt_shape)
    with loop.replaying(task):
        stock = model.val(**settings, **loop.COMMON | options)
        integration.install()
        ours = model.val(**settings, **loop.COMMON | options)
    assert type(stock).__module__ != type(ours).__module__ == integration.__name__
    loop.assert_same_results(pickle.loads(pickle.dumps(ours)), stock)

    def files(results):
        """The legend of a PR curve rounds each AP, which its last bit can tip."""
        paths = [path for path in results.save_dir.rglob("*.*") if path.name != "report.html"]
        return {path.name: "PR_" in path.name or path.read_bytes() for path in paths}

    assert ours.save_dir != stock.save_dir
    assert files(ours) == files(stock)
    assert (ours.save_dir / "report.html").exists() == options.get("plots", False)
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
        ("segment", {"plots": True, "scale": 3}),
        ("segment", {"mask_ratio": 1}),
        ("segment", {"mask_ratio": 8, "overlap_mask": False}),
        ("segment", {"overlap_mask": False, "batch": 1}),
        ("segment", {"save_json": True}),
        ("pose", {"kpt_shape": (4, 2), "batch": 1}),
        ("obb", {"plots": True, "scale": 2}),
        ("obb", {"save_txt": True, "batch": 1}),
    ],
    ids=str,
)
def test_options(task, options, tmp_path):
    validate(task, tmp_path, **options)


@pytest.mark.parametrize("task", ["detect", "segment", "obb"])
def test_no_labels(task, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "TARGET", [loop.TARGET[4]] * 3)
    assert validate(task, tmp_path).fitness == 0


@pytest.mark.parametrize("task", loop.NAMES)
def test_no_detections(task, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "PREDS", [loop.PREDS[2]] * len(loop.PREDS))
    assert validate(task, tmp_path, plots=task == "segment").fitness == 0


@pytest.mark.parametrize("task", loop.NAMES)
def test_boxes_with_negative_sides(task, tmp_path, monkeypatch):
    """YOLO26 gives some, early in a training."""
    flipped = [pred | {"boxes": pred["boxes"].clone()} for pred in loop.PREDS]
    for pred in flipped:
        pred["boxes"][::3] = pred["boxes"][::3, [2, 3, 0, 1]]
    monkeypatch.setattr(loop, "PREDS", flipped)
    assert validate(task, tmp_path).fitness > 0.05


def test_pictures_that_cannot_be_made_cost_no_result(tmp_path, monkeypatch):
    def fail():
        raise torch.cuda.OutOfMemoryError("no room")

    monkeypatch.setattr(integration.Batches, "_frame", lambda self: fail() if self._in_photographs else {})
    report = validate("detect", tmp_path, plots=True).save_dir / "report.html"
    assert "data:image/jpeg" not in report.read_text(encoding="utf-8")


def test_a_report_that_cannot_be_written_costs_no_training(tmp_path):
    settings = {"data": loop.write_dataset(tmp_path, "detect"), "project": tmp_path, "epochs": 1, "amp": False}
    integration.install()
    model = YOLO(loop.MODELS["detect"])
    with (
        loop.replaying("detect"),
        mock.patch.object(gpucoco.Cells, "write_report", side_effect=MemoryError("no room")),
        mock.patch.object(integration.LOGGER, "warning") as warn,
    ):
        results = model.train(**settings | loop.COMMON | {"plots": True})
    assert results.box.map > 0.05
    assert model.ckpt
    warn.assert_any_call(f"gpucoco could not write {results.save_dir / 'report.html'} (MemoryError: no room)")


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


def test_analyses_have_the_names_and_the_pixels_of_the_dataset(tmp_path):
    results = validate("pose", tmp_path, scale=3, plots=True)
    tables = results.analyses("bbox").tables(with_boxes=True)
    rows = tables.per_image.to_pylist()
    assert {row["image_id"]: row["tp_at_50"] for row in rows} == {
        name: image["tp"] for name, image in results.box.image_metrics.items()
    }
    assert all(row["file_name"] == row["image_id"] for row in rows)
    assert tables.per_class["category_name"].to_pylist() == loop.CLASS_NAMES
    assert results.analyses("keypoints").per_class_metrics()["ap/ant"] == pytest.approx(results.pose.ap[0])

    best = max(
        (row for row in tables.per_detection.to_pylist() if row["image_id"] == "0.png"), key=lambda r: r["score"]
    )
    corner = loop.PREDS[0]["boxes"][loop.PREDS[0]["scores"].argmax(), :2] * torch.tensor([loop.WIDTH, loop.HEIGHT])
    assert [best["bbox_x"], best["bbox_y"]] == pytest.approx((3 * corner).tolist(), abs=1e-3)
    assert_has_photographs(results.save_dir / "report.html", "elk")


def test_runs_on_images_in_subfolders_compare_in_any_order(tmp_path):
    data = loop.write_dataset(tmp_path, "detect")
    for kind, suffix in (("images", ".png"), ("labels", ".txt")):
        (tmp_path / kind / "night").mkdir()
        (tmp_path / kind / f"1{suffix}").rename(tmp_path / kind / "night" / f"0{suffix}")
    loop.Image.new("RGB", (loop.HEIGHT, loop.WIDTH)).save(tmp_path / "images" / "0.png")  # `rect` sorts by shape.
    integration.install()
    with loop.replaying("detect"):
        runs = [
            new_model("detect").val(data=data, project=tmp_path, rect=rect, **loop.COMMON) for rect in (True, False)
        ]
    orders = [run.analyses().tables(["per_image"]).per_image["image_id"].to_pylist() for run in runs]
    assert orders[0] != orders[1]
    assert {"0.png", "night/0.png"} < set(orders[0]) == set(orders[1])
    comparison = gpucoco.compare(*(run.analyses() for run in runs), n_bootstrap=4)
    assert comparison.metrics["a"][0].as_py() == pytest.approx(runs[0].box.map)


@pytest.mark.parametrize(("own", "other"), [("detect", "obb"), ("detect", "segment"), ("pose", "detect")])
def test_a_model_of_another_task_is_refused(own, other, tmp_path):
    settings = {"data": loop.write_dataset(tmp_path, other), "project": tmp_path, **loop.COMMON}
    validator, trainer = (loop.classes(own, kind)[1] for kind in ("Validator", "Trainer"))
    model = YOLO(loop.MODELS[other])
    ways = [
        lambda: model.val(validator=validator, **settings),
        lambda: model.train(trainer=trainer, **settings),
    ]
    if own == "detect":
        ways.append(lambda: trainer(overrides={"model": loop.MODELS[other], **settings}).train())
        ways.append(lambda: validator(args=settings)(model=model.model))
    for way in ways:
        with pytest.raises(gpucoco.InvalidConfig, match=f"for the task '{own}', but this model's is '{other}'"):
            way()


def test_a_release_that_matches_by_other_rules_is_refused(monkeypatch):
    monkeypatch.setattr(ultralytics, "__version__", "8.4.175")
    monkeypatch.delitem(sys.modules, integration.__name__)
    with pytest.raises(gpucoco.InvalidConfig, match=r"ultralytics>=8\.4\.176"):
        importlib.import_module(integration.__name__)


def test_install_leaves_the_rest_alone_and_may_be_repeated():
    model = YOLO(loop.MODELS["detect"])
    before = model.task_map
    integration.install()
    integration.install()
    changed = {(task, key) for task, own in model.task_map.items() for key in own if own[key] is not before[task][key]}
    assert changed == {(task, key) for task in (*loop.NAMES, "semantic") for key in ("trainer", "validator")}
    assert pickle.loads(pickle.dumps(model.task_map["obb"]["trainer"])) is integration.OBBTrainer  # as for other ranks


WITHOUT_GPUCOCO = """
import sys
sys.modules["gpucoco"] = None
from ultralytics import YOLO
YOLO(sys.argv[1])
print(YOLO(sys.argv[2]).val(data=sys.argv[3], project=sys.argv[4], imgsz=64, plots=False, workers=0).box.map)
"""


class Interrupted(Exception):
    pass


def white_squares(folder):
    """The settings with which a model learns to find them."""
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for id in range(31):
        x, y, side = *rng.integers(0, 40, 2), rng.integers(16, 24)
        pixels = rng.integers(0, 60, (64, 64, 3), np.uint8)
        pixels[y : y + side, x : x + side] = 255 if id else 30  # The report shows only mistakes, so one is sure.
        loop.Image.fromarray(pixels).save(folder / f"images/{id}.png")
        label = 0, (x + side / 2) / 64, (y + side / 2) / 64, side / 64, side / 64
        (folder / f"labels/{id}.txt").write_text(" ".join(map(str, label)))
    data = folder / "data.yaml"
    data.write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [square]")
    learning = {"epochs": 12, "nbs": 4, "optimizer": "Adam", "lr0": 0.01, "warmup_epochs": 0, "mosaic": 0, "scale": 0}
    return (
        loop.COMMON | learning | {"data": str(data), "project": str(folder), "amp": False, "imgsz": 64, "plots": True}
    )


def assert_has_photographs(report, class_name):
    page = report.read_text(encoding="utf-8")
    assert class_name in page
    assert "data:image/jpeg" in page


def test_a_real_training_resumes_and_its_checkpoints_need_no_gpucoco(tmp_path):
    settings = white_squares(tmp_path)

    def interrupt(trainer):
        if trainer.epoch == 4:
            raise Interrupted

    integration.install()
    model = YOLO(loop.MODELS["detect"])
    model.add_callback("on_train_epoch_start", interrupt)
    with pytest.raises(Interrupted):
        model.train(**settings)
    unfinished = tmp_path / "unfinished.pt"
    unfinished.write_bytes(model.trainer.last.read_bytes())
    assert not (model.trainer.save_dir / "report.html").exists()

    model = YOLO(model.trainer.last)
    results = model.train(resume=True)
    assert model.trainer.start_epoch == 4
    assert results.analyses().per_class_metrics()["ap/square"] == pytest.approx(results.box.map)
    assert results.box.map50 > 0.5
    assert_has_photographs(model.trainer.save_dir / "report.html", "square")

    command = [sys.executable, "-c", WITHOUT_GPUCOCO, unfinished, model.trainer.best, settings["data"], tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert float(printed.split()[-1]) == pytest.approx(results.box.map, abs=1e-9)


def test_a_real_training_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setattr(integration.DetectionValidator, "class_names", ["white square"])
    model = YOLO(loop.MODELS["detect"])
    settings = white_squares(tmp_path) | {"epochs": 8}
    model.train(trainer=ranks.TrainerOnTwoRanks, **settings)
    assert_has_photographs(model.trainer.save_dir / "report.html", "white square")
    results = torch.load(model.trainer.save_dir / "results.pickle", weights_only=False)
    assert results.box.map50 > 0.5
    assert results.analyses().tables(["per_image"]).per_image.num_rows == 31
    loop.assert_same_results(results, model.val(**settings))


@pytest.mark.parametrize("task", loop.NAMES)
def test_no_batch_makes_the_host_wait_for_it(task, torch_cuda, tmp_path, monkeypatch):
    """Also with the confusion matrix and the report. The model itself stays on the CPU."""
    waits = []

    class Counting(loop.classes(task, "Validator")[1]):
        _BATCHES_PER_UPDATE = 1
        _plot_curves = plot_predictions = plot_val_samples = lambda *_: None

        def init_metrics(self, model):
            with monkeypatch.context() as patch:
                patch.setattr(self, "device", torch_cuda.device)
                super().init_metrics(model)

        def update_metrics(self, preds, batch):
            given = torch_cuda.put((preds, batch))
            earlier = no_wait_for_own_work(torch_cuda.runtime) if waits else contextlib.nullcontext()
            with torch_cuda.counting() as own, earlier:  # The first update prepares the device.
                super().update_metrics(*given)
            waits.append(own.total() - own["kernels"])

    monkeypatch.setattr(ultralytics.utils.metrics.ConfusionMatrix, "plot", lambda *_, **__: None)
    monkeypatch.setattr(ultralytics.utils.metrics, "plot_pr_curve", lambda *_, **__: None)
    monkeypatch.setattr(ultralytics.utils.metrics, "plot_mc_curve", lambda *_, **__: None)
    settings = {"data": loop.write_dataset(tmp_path, task), "project": tmp_path, **loop.COMMON}
    settings["plots"] = True
    model = new_model(task)
    with loop.replaying(task):
        results = model.val(validator=Counting, **settings)
        loop.assert_same_results(results, model.val(**settings))
    assert waits == [0] * 4
    assert_has_photographs(results.save_dir / "report.html", "elk")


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

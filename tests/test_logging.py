"""The flat dict, and the Lightning callback that logs it."""

import importlib

import pytest

from gpucoco import InvalidConfig, Params, StreamingEvaluator
from tests.oracle import reference
from tests.test_flat_tables import RESULTS, TRUTH


def test_flat_metrics(device):
    evaluator = StreamingEvaluator(
        TRUTH | {"categories": [*TRUTH["categories"], {"id": 9, "name": "none"}]}, device=device
    )
    assert "best/f1" not in evaluator.flat_metrics()
    evaluator.update(RESULTS)
    figures = evaluator.flat_metrics("val/")
    expected = reference(TRUTH, RESULTS, Params())
    assert figures["val/AP"] == expected.stats[0]
    assert figures["val/ap/cat"] == expected.eval["precision"][:, :, 0, 0, -1].mean()
    assert figures["val/best/threshold"] == evaluator.operating_points().best["threshold"]
    assert "val/ap/none" not in figures
    assert all(type(value) is float and 0 <= value <= 1 for value in figures.values())


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:pytorch_lightning")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callback_in_a_training(package, tmp_path):
    pl = pytest.importorskip(package)
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    torch = importlib.import_module("torch")
    from gpucoco.integrations.lightning import LogMetric
    from gpucoco.torch import MeanAveragePrecision
    from tests.torch_scenes import metric_inputs

    preds, target = metric_inputs(8, images=6)
    plain = MeanAveragePrecision()
    plain.update(preds, target)
    expected = plain.compute()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.map = MeanAveragePrecision(class_names={expected["classes"][0].item(): "cat"}, error_analysis=True)

        def training_step(self, batch):
            return self.weight.sum()

        def validation_step(self, batch):
            self.map.update([preds[n] for n in batch], [target[n] for n in batch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Pictures(pl.loggers.CSVLogger):
        keys = ()

        def log_image(self, key, images, step):
            self.keys += (key,)

    loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    best = pl.callbacks.ModelCheckpoint(monitor="val/AP", mode="max")
    loggers = [pl.loggers.TensorBoardLogger(tmp_path), Pictures(tmp_path / "csv")]
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=2, logger=loggers, callbacks=[LogMetric("map"), best], **options)
    trainer.fit(module := Module(), loader, loader)
    assert best.best_model_score == expected["map"]
    assert len(module.map.detection_labels) == 6
    assert {"val/ap/cat", "val/best/threshold"} <= trainer.callback_metrics.keys()
    plots = ["val/classes", "val/thresholds", "val/errors", "val/confusions"]
    assert events.EventAccumulator(trainer.log_dir).Reload().Tags()["images"] == plots
    assert list(loggers[1].keys) == plots * 2
    with pytest.raises(InvalidConfig, match=r"Module\.metric must be"):
        pl.Trainer(logger=False, callbacks=[LogMetric()], **options).validate(module, loader)


def test_the_callback_in_a_run_without_a_local_folder(tmp_path, monkeypatch):
    pl = pytest.importorskip("lightning.pytorch")
    from gpucoco.integrations.lightning import LogMetric
    from gpucoco.torch import MeanAveragePrecision
    from tests.torch_scenes import metric_inputs

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.metric = MeanAveragePrecision()

        def validation_step(self, batch):
            self.metric.update(*metric_inputs(8, images=6))

    def saved(**options):
        trainer = pl.Trainer(callbacks=[LogMetric()], accelerator="cpu", enable_progress_bar=False, **options)
        assert "val/AP" in trainer.validate(Module(), [0], verbose=False)[0]
        return sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png"))

    monkeypatch.chdir(tmp_path)
    charts = ["plots/val/classes.png", "plots/val/thresholds.png"]
    assert saved(fast_dev_run=True) == []
    for _ in range(2):
        assert saved(logger=False, default_root_dir=f"memory://{tmp_path.name}") == []
    memory = importlib.import_module("fsspec").filesystem("memory")
    assert memory.find(f"/{tmp_path.name}") == [f"/{tmp_path.name}/{name}" for name in charts]
    assert saved(logger=pl.loggers.logger.DummyLogger()) == charts  # Like MLflow's with a server, it has no folder.

"""`DetectionTrainer` logs the figures that `Trainer` logs with torchmetrics."""

import pytest
from transformers import Trainer

from gpucoco.integrations.transformers import DetectionTrainer
from tests import accelerator_tensors, manual
from tests.frameworks.transformers import loop
from tests.torchrun import torchrun

typical = accelerator_tensors.typical
WHOLE_BATCHES = list(range(20))  # `Trainer` cuts the labels of a short last batch.


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_every_epoch(threshold, tmp_path):
    def stock_metrics(given):
        batches = zip(given.predictions, given.label_ids, strict=True)
        return loop.stock_metrics([(*outputs[1:3], labels) for outputs, labels in batches], threshold=threshold)

    expected = loop.figures(loop.trainer(Trainer, tmp_path, WHOLE_BATCHES, stock_metrics).evaluate())
    assert len(expected) == 20
    assert expected["map"] > 0.05
    options = {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "map"}
    ours = loop.trainer(DetectionTrainer, tmp_path, WHOLE_BATCHES, **options)
    ours.threshold = threshold
    ours.train()
    assert [loop.figures(entry) for entry in ours.state.log_history if "eval_loss" in entry] == [expected] * 2
    predicted = ours.predict(WHOLE_BATCHES, metric_key_prefix="eval")
    assert loop.figures(predicted.metrics) == expected
    assert len(predicted.predictions) == 5


def test_short_last_batches(tmp_path):
    loop.compare_at_each_length(loop.trainer(DetectionTrainer, tmp_path, None))


def test_two_ranks(tmp_path):
    torchrun(2, "-m", "tests.frameworks.transformers.loop", tmp_path)


def test_analyses(tmp_path):
    ours = loop.trainer(DetectionTrainer, tmp_path, WHOLE_BATCHES)
    ours.error_analysis = True
    logged = ours.evaluate()
    assert ours.analyses().error_types().ap == pytest.approx(logged["eval_map_50"], abs=1e-4)


def test_the_manuals_recipe(tmp_path, capsys):
    stock = loop.trainer(Trainer, tmp_path, WHOLE_BATCHES)
    given = {"model": stock.model, "training_args": stock.args, "collate": stock.data_collator}
    manual.run_framework_samples("transformers", **given, val_set=WHOLE_BATCHES, image_processor=loop.PROCESSOR)
    printed = float(capsys.readouterr().out.split()[-1])
    assert printed == loop.stock_metrics([(loop.LOGITS[:20], loop.BOXES[:20], loop.LABELS[:20])])["map"]


def test_training_on_an_accelerator(typical, tmp_path, monkeypatch):
    """The model itself stays on the CPU. What its step gives does not."""
    step = Trainer.prediction_step

    def on_the_accelerator(*args, **kwargs):
        loss, *others = step(*args, **kwargs)
        return loss, *typical.put(others)

    monkeypatch.setattr(Trainer, "prediction_step", on_the_accelerator)
    ours = loop.trainer(DetectionTrainer, tmp_path, WHOLE_BATCHES, num_train_epochs=2, eval_strategy="epoch")
    with accelerator_tensors.sharing_with_a_trainer(typical):
        ours.train()
    expected = loop.stock_metrics([(loop.LOGITS[:20], loop.BOXES[:20], loop.LABELS[:20])])
    assert [loop.figures(entry) for entry in ours.state.log_history if "eval_loss" in entry] == [expected] * 2

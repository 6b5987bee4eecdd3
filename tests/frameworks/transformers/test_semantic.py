"""`SemanticTrainer` logs what `Trainer` logs from enlarged logits. Run as a script, it is one of two ranks."""

import sys

import numpy as np
import pytest
import torch
import transformers

from gpucoco import InvalidAnnotation, InvalidConfig
from gpucoco.integrations.transformers import SemanticTrainer
from tests import accelerator_tensors
from tests.label_map_scenes import confusion, patches
from tests.torchrun import torchrun

typical = accelerator_tensors.typical


def images(count, labels=(0, 1, 2, 255)):
    rng = np.random.default_rng(0)
    maps = [torch.from_numpy(patches(rng, (32, 48), labels)) for _ in range(count)]
    return [{"pixel_values": torch.tensor(rng.normal(size=(3, 32, 48))).float(), "labels": each} for each in maps]


def segformer(classes=4, **options):
    torch.manual_seed(0)
    blocks = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "num_attention_heads": [1, 1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=8, initializer_range=0.5, num_labels=classes, **blocks, **options
    )
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    logits = model(images(1)[0]["pixel_values"][None]).logits.detach()
    model.decode_head.classifier.bias.data -= logits.mean((0, 2, 3))  # Or else one class would win everywhere.
    return model


def trainer(kind, model, folder, compute_metrics=None, **options):
    options |= {"use_cpu": True, "report_to": "none", "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments(folder, **options)
    return kind(model, arguments, train_dataset=images(4), eval_dataset=images(6), compute_metrics=compute_metrics)


def stock_metrics(ignored=255):
    """The library's example enlarges the logits, and gives their labels to `mean_iou`, which is modelled here."""

    def compute_metrics(given):
        logits = torch.from_numpy(given.predictions).double()
        logits = torch.nn.functional.interpolate(logits, given.label_ids.shape[1:], mode="bilinear")
        names = [f"LABEL_{label}" for label in range(logits.shape[1])]
        labels = logits.argmax(1)
        if len(names) == 1:
            names, labels = ["background", *names], (logits[:, 0] > 0).long()
        matrix = confusion(labels.numpy(), given.label_ids, len(names), ignored)
        right, true = matrix.diagonal(), matrix.sum(1)
        with np.errstate(invalid="ignore"):
            by_class = {"accuracy": right / true, "iou": right / (true + matrix.sum(0) - right)}
        figures = {f"mean_{kind}": np.nanmean(each) for kind, each in by_class.items()}
        for kind, each in by_class.items():
            figures |= {f"{kind}_{name}": figure for name, figure in zip(names, each, strict=True)}
        return figures | {"overall_accuracy": right.sum() / true.sum()}

    return compute_metrics


def figures(logged):
    chosen = {key: value for key, value in logged.items() if "iou" in key or "accuracy" in key}
    assert chosen["eval_mean_iou"] > 0.02
    return chosen


def assert_as_stock(ours, dataset, ignored=255):
    stock = transformers.Trainer(ours.model, ours.args, compute_metrics=stock_metrics(ignored))
    np.testing.assert_equal(figures(ours.evaluate(dataset)), figures(stock.evaluate(dataset)))
    assert list(ours.summary.image_ids) == list(range(len(dataset)))


@pytest.mark.parametrize(
    ("classes", "labels", "ignored"), [(4, (0, 1, 255), 255), (3, (0, 1), 0), (1, (0, 1, 255), 255)]
)
def test_evaluate(tmp_path, classes, labels, ignored):
    ours = trainer(SemanticTrainer, segformer(classes, semantic_loss_ignore_index=ignored), tmp_path)
    assert_as_stock(ours, images(7, labels), ignored)


def test_another_ignored_label(tmp_path):
    ours = trainer(SemanticTrainer, segformer(), tmp_path)
    ours.ignore_label = 0
    assert_as_stock(ours, images(5, (0, 1, 2)), 0)


def test_every_epoch_and_predict(tmp_path):
    options = {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "best"}
    logs = []
    for kind, compute_metrics in ((transformers.Trainer, stock_metrics()), (SemanticTrainer, None)):
        each = trainer(kind, segformer(), tmp_path, compute_metrics, metric_for_best_model="mean_iou", **options)
        each.train()
        predicted = each.predict(images(5), metric_key_prefix="eval")
        assert predicted.predictions.shape == (5, 4, 8, 12)
        logs.append([figures(log) for log in [*each.state.log_history, predicted.metrics] if "eval_loss" in log])
    assert len(logs[0]) == 3
    np.testing.assert_equal(*logs)


def test_labels_that_are_no_maps(tmp_path):
    ours = trainer(SemanticTrainer, segformer(), tmp_path, label_names=["labels", "pixel_values"])
    with pytest.raises(InvalidConfig, match="one map for each image"):
        ours.evaluate()


def test_a_label_out_of_range_names_the_image(tmp_path):
    ours = trainer(SemanticTrainer, segformer(), tmp_path)
    ours.ignore_label = 0
    with pytest.raises(InvalidAnnotation, match="image 5: it has label 255"):
        ours.evaluate([*images(5, (0, 1)), *images(1, (255, 1))])


def test_a_loader_with_larger_batches(tmp_path):
    ours = trainer(SemanticTrainer, segformer(), tmp_path)
    ours.get_eval_dataloader = lambda dataset: torch.utils.data.DataLoader(dataset, 5)
    assert_as_stock(ours, images(12))


def test_training_on_an_accelerator(typical, tmp_path, monkeypatch):
    """The model itself stays on the CPU. What its step gives does not."""
    step = transformers.Trainer.prediction_step

    def on_the_accelerator(*args, **kwargs):
        loss, *others = step(*args, **kwargs)
        return loss, *typical.put(others)

    ours = trainer(SemanticTrainer, segformer(), tmp_path, num_train_epochs=2, eval_strategy="epoch")
    with monkeypatch.context() as patch, accelerator_tensors.sharing_with_a_trainer(typical):
        patch.setattr(transformers.Trainer, "prediction_step", on_the_accelerator)
        ours.train()
    np.testing.assert_equal(figures(ours.state.log_history[1]), figures(ours.evaluate()))


def test_two_ranks(tmp_path):
    torchrun(2, "-m", "tests.frameworks.transformers.test_semantic", tmp_path)


if __name__ == "__main__":
    rank = trainer(SemanticTrainer, segformer(), sys.argv[1], ddp_backend="gloo")
    assert rank.accelerator.num_processes == 2
    for count in (13, 10, 8, 3):  # The second rank has padding, both have, neither has, and one has only that.
        assert_as_stock(rank, images(count))

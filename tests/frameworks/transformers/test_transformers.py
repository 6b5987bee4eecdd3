"""`DetectionTrainer` logs the figures that `Trainer` logs with torchmetrics."""

import pytest
import torch
import transformers
from transformers import Trainer

from gpucoco import InvalidConfig, compare
from gpucoco.integrations import transformers as integration
from gpucoco.integrations.transformers import DetectionTrainer
from gpucoco.synthetic import Shape
from tests import accelerator_tensors, manual
from tests.device_arrays import no_wait_for_own_work
from tests.frameworks.transformers import loop
from tests.torchrun import torchrun

typical = accelerator_tensors.typical
torch_cuda = accelerator_tensors.torch_cuda
MASKS = Shape(6, 4, 5.0, 20, typical_side=150.0)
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


def test_an_iterable_dataset(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(21))

    with pytest.raises(InvalidConfig, match="dispatch_batches"):
        loop.trainer(DetectionTrainer, tmp_path, None).evaluate(Stream())
    trainer = loop.trainer(DetectionTrainer, tmp_path, None, accelerator_config={"dispatch_batches": False})
    assert loop.figures(trainer.evaluate(Stream())) == loop.stock_metrics([(loop.LOGITS, loop.BOXES, loop.LABELS)])


def test_two_ranks(tmp_path):
    torchrun(2, "-m", "tests.frameworks.transformers.loop", tmp_path)


def test_analyses(tmp_path):
    ours = loop.trainer(DetectionTrainer, tmp_path, WHOLE_BATCHES)
    ours.error_analysis = True
    logged = ours.evaluate()
    assert ours.analyses().error_types().ap == pytest.approx(logged["eval_map_50"], abs=1e-4)
    cells = ours.analyses()
    assert "ap/class 2" in cells.flat_metrics()
    assert cells.tables().per_image["image_id"].to_pylist() == list(range(900, 760, -7))
    ours.evaluate(WHOLE_BATCHES[::-1])
    assert abs(compare(cells, ours.analyses(), 10).metrics["difference"][0].as_py()) < 0.02  # Only ties differ.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_outputs_are_widened(dtype, tmp_path, monkeypatch):
    logits, boxes = loop.LOGITS.to(dtype), loop.BOXES.to(dtype)
    monkeypatch.setattr(loop, "LOGITS", logits)
    monkeypatch.setattr(loop, "BOXES", boxes)
    logged = loop.trainer(DetectionTrainer, tmp_path, list(range(21))).evaluate()
    assert loop.figures(logged) == loop.stock_metrics([(logits.float(), boxes.float(), loop.LABELS)])


@pytest.mark.parametrize("backend", ["", "Pil", "Fast"])
@pytest.mark.parametrize("family", ["ConditionalDetr", "DeformableDetr", "Detr", "RfDetr", "RTDetr", "Yolos"])
def test_each_processor_keeps_the_same_detections(family, backend):
    if not hasattr(transformers, name := f"{family}ImageProcessor{backend}"):
        pytest.skip(f"this release has no {name}")
    processor, given = getattr(transformers, name)(), (loop.LOGITS, loop.BOXES)
    ours = integration._box_batch(processor, 0.9, given, loop.LABELS)[0]
    outputs = loop.SimpleNamespace(logits=loop.LOGITS, pred_boxes=loop.BOXES)
    stock = processor.post_process_object_detection(outputs, 0.9, torch.tensor([[480, 640]] * 21))
    assert 0 < ours.valid.sum() < len(ours.valid)
    assert ours.boxes[ours.valid].equal(torch.cat([image["boxes"] for image in stock]))


def test_a_model_of_another_task_or_release_is_refused(tmp_path, monkeypatch):
    stock = loop.trainer(Trainer, tmp_path, WHOLE_BATCHES)
    config = stock.model.config.backbone_config
    with pytest.raises(InvalidConfig, match="ResNetForImageClassification has another task"):
        DetectionTrainer(transformers.ResNetForImageClassification(config), stock.args)
    with pytest.raises(InvalidConfig, match="processing_class"):
        DetectionTrainer(stock.model, stock.args)
    with pytest.raises(InvalidConfig, match=r"boxes \[B, Q, 4\]"):
        integration._box_batch(loop.PROCESSOR, 0, [loop.LOGITS, loop.LOGITS], loop.LABELS)
    monkeypatch.setattr("transformers.__version__", "4.30.0")
    with pytest.raises(InvalidConfig, match="transformers>="):
        DetectionTrainer(stock.model, stock.args, processing_class=loop.PROCESSOR)


@pytest.mark.parametrize("size", [(150, 211), (400, 512)], ids=str)
@pytest.mark.parametrize("family", loop.MASK_OUTPUTS)
def test_instance_masks(family, size, tmp_path):
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this release has no {family}")
    scene = loop.mask_scene(MASKS, (40, 48), size)
    expected = loop.stock_mask_metrics(family, [scene])
    assert expected["map"] > 0.1
    assert loop.figures(loop.mask_trainer(family, tmp_path, scene).evaluate()) == expected


@pytest.mark.parametrize("with_masks", [False, True], ids=["boxes", "masks"])
def test_no_step_waits(torch_cuda, with_masks, tmp_path, monkeypatch):
    ours = loop.trainer(DetectionTrainer, tmp_path, WHOLE_BATCHES)
    if with_masks:
        ours = loop.mask_trainer("Mask2Former", tmp_path, loop.mask_scene(MASKS, (8, 8), (16, 16)))
    expected, step, own_step, waits = loop.figures(ours.evaluate()), Trainer.prediction_step, ours.prediction_step, []

    def on_the_accelerator(*args, **kwargs):
        loss, *others = step(*args, **kwargs)
        return loss, *torch_cuda.put(others)

    def counted(*args, **kwargs):
        with torch_cuda.counting() as counter, no_wait_for_own_work(torch_cuda.runtime):
            result = own_step(*args, **kwargs)
        del counter["kernels"]  # Masks may wait for the batch before.
        waits.append(+counter)
        return result

    monkeypatch.setattr(Trainer, "prediction_step", on_the_accelerator)
    ours.prediction_step = counted
    assert loop.figures(ours.evaluate()) == expected
    assert waits == [{}] * (2 if with_masks else 5)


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

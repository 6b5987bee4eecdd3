"""Every figure that RF-DETR logs or prints is its own callback's, bit for bit."""

import pytest

from gpucoco.integrations.rfdetr import COCOEvalCallback
from tests import accelerator_tensors
from tests.frameworks.rfdetr import loop
from tests.torchrun import torchrun

typical = accelerator_tensors.typical
EVERYTHING = {"log_per_class_metrics": True, "class_agnostic_eval": True, "min_class_support": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    loop.write_dataset(folder := tmp_path_factory.mktemp("dataset"))
    return folder


@pytest.mark.parametrize("with_masks", [False, True], ids=["boxes", "masks"])
@pytest.mark.parametrize(("stage", "options"), [("validate", {}), ("test", EVERYTHING)], ids=["validate", "test"])
def test_evaluation(folder, stage, options, with_masks):
    loop.compare(folder, stage, with_masks=with_masks, **options)


@pytest.mark.filterwarnings("ignore:Encountered more than")
def test_f1_has_no_cap(folder):
    loop.compare(folder, "validate", eval_max_dets=11, log_per_class_metrics=True)


def test_two_epochs_on_the_moving_average(folder):
    assert "val/ema_mAP_50_95_gated" in loop.compare(folder, "fit", epochs=2, **EVERYTHING)


def test_base_model_and_training_split(folder):
    logged = loop.compare(folder, "fit", eval_base_model=True, compute_train_metrics=True)
    assert logged["val/ema_mAP_50_95"] != logged["val/mAP_50_95"]
    assert "train/F1" in logged


def test_two_ranks(folder):
    torchrun(2, "-m", "tests.frameworks.rfdetr.loop", folder)


def test_a_training_split_without_masks_is_left_out(folder):
    assert "train/F1" not in loop.compare(folder, "fit", with_masks=True, compute_train_metrics=True)


def test_analyses(folder, monkeypatch):
    callbacks = []
    setup = COCOEvalCallback.setup
    monkeypatch.setattr(
        COCOEvalCallback, "setup", lambda *args, **kwargs: callbacks.append(args[0]) or setup(*args, **kwargs)
    )
    monkeypatch.setattr(COCOEvalCallback, "error_analysis", True)
    logged = loop.compare(folder, "validate")
    assert callbacks[-1].analyses().error_types().ap == pytest.approx(logged["val/mAP_50"], abs=1e-6)


@pytest.mark.parametrize("with_masks", [False, True], ids=["boxes", "masks"])
def test_training_on_an_accelerator(folder, typical, with_masks, monkeypatch):
    """The model itself stays on the CPU. What it hands to the callback does not."""
    batch_end = COCOEvalCallback.on_validation_batch_end

    def on_the_accelerator(callback, trainer, module, outputs, *args):
        batch_end(callback, trainer, module, typical.put(outputs), *args)

    monkeypatch.setattr(COCOEvalCallback, "on_validation_batch_end", on_the_accelerator)
    with accelerator_tensors.sharing_with_a_trainer(typical):
        loop.compare(folder, "fit", epochs=2, with_masks=with_masks, **EVERYTHING)

"""Every figure that RF-DETR logs or prints is its own callback's, bit for bit."""

from unittest import mock

import pytest
import torch
from rfdetr.models.postprocess import PostProcess

from gpucoco import InvalidConfig
from gpucoco.integrations.rfdetr import COCOEvalCallback, _raw_results, install
from tests import accelerator_tensors
from tests.device_arrays import no_wait_for_own_work
from tests.frameworks.rfdetr import loop
from tests.torchrun import torchrun

typical = accelerator_tensors.typical
torch_cuda = accelerator_tensors.torch_cuda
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
    cells = callbacks[-1].analyses()
    assert "ap/class 3" in cells.flat_metrics()
    images = cells.tables().per_image
    assert images["file_name"].to_pylist() == [f"{id}.jpg" for id in images["image_id"].to_pylist()]
    assert cells._matches.captions.image_folder == str(folder / "valid")


@pytest.mark.filterwarnings("ignore:Encountered more than")
@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("test", EVERYTHING | {"eval_max_dets": 11}),
        ("fit", {"eval_base_model": True}),
        ("validate", {"eval_masks_head_resolution": True}),
    ],
    ids=["test", "fit", "head resolution"],
)
def test_raw_masks(folder, stage, options):
    resize = PostProcess._postprocess_masks
    stock = loop.figures(folder, False, stage, with_masks=True, raw=True, **options)
    with mock.patch.object(PostProcess, "_postprocess_masks", side_effect=resize) as resized:
        torch.testing.assert_close(
            ours := loop.figures(folder, True, stage, with_masks=True, raw=True, **options)[0], stock[0], rtol=0, atol=0
        )
    assert resized.called == ("eval_masks_head_resolution" in options)
    assert max(value for key, value in ours.items() if "segm_mAP" in key) > 0.1


def test_another_callback_still_gets_masks():
    outputs, sizes = loop.as_outputs(loop.PREDS[:2], loop.CLASSES, (24, 24)), torch.tensor([[96, 128], [50, 40]])
    process = PostProcess(20)
    expected = process(outputs, sizes)
    process._postprocess_masks = _raw_results
    for raw, stock in zip(process(outputs, sizes), expected, strict=True):
        assert "masks" in raw
        assert raw["masks"].equal(stock["masks"])


def test_crowds_in_the_targets_of_another_data_module(folder, monkeypatch):
    monkeypatch.setattr("gpucoco.integrations.rfdetr.RFDETRDataModule", None)
    loop.compare(folder, "validate")


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr("rfdetr.__version__", "1.12.0", raising=False)
    with pytest.raises(InvalidConfig, match=r"rfdetr>=1\.13"):
        install()


@pytest.mark.parametrize("with_masks", [False, True], ids=["boxes", "masks"])
def test_only_rfdetrs_own_code_waits(folder, torch_cuda, with_masks, monkeypatch):
    """Its conversion of the targets reads their sizes, and uploads each image's scale and crowds."""
    batch_end, convert = COCOEvalCallback.on_validation_batch_end, COCOEvalCallback.__mro__[2]._convert_targets
    waits, its_own = [], []

    def counted(into, function, *args, **kwargs):
        with torch_cuda.counting() as counter:
            result = function(*args, **kwargs)
        del counter["kernels"]  # Masks may wait for the batch before.
        into.append(counter)
        return result

    def on_the_accelerator(callback, trainer, module, outputs, *args):
        moved = torch_cuda.put(outputs | {"results": list(map(dict, outputs["results"]))})
        with no_wait_for_own_work(torch_cuda.runtime):
            counted(waits, batch_end, callback, trainer, module, moved, *args)

    monkeypatch.setattr(COCOEvalCallback, "on_validation_batch_end", on_the_accelerator)
    monkeypatch.setattr(
        COCOEvalCallback.__mro__[2], "_convert_targets", lambda *a, **k: counted(its_own, convert, *a, **k)
    )
    monkeypatch.setattr("gpucoco.integrations.rfdetr._IMAGES_PER_UPDATE", 1)
    assert loop.figures(folder, True, "validate", with_masks, raw=True)[0]["val/F1"] > 0.1
    assert len(waits) == 7
    assert [+(all - own) for all, own in zip(waits, its_own, strict=True)] == [{}] * 7


@pytest.mark.parametrize("with_masks", [False, True], ids=["boxes", "masks"])
def test_training_on_an_accelerator(folder, typical, with_masks, monkeypatch):
    """The model itself stays on the CPU. What it hands to the callback does not."""
    batch_end = COCOEvalCallback.on_validation_batch_end

    def on_the_accelerator(callback, trainer, module, outputs, *args):
        batch_end(callback, trainer, module, typical.put(outputs), *args)

    monkeypatch.setattr(COCOEvalCallback, "on_validation_batch_end", on_the_accelerator)
    with accelerator_tensors.sharing_with_a_trainer(typical):
        loop.compare(folder, "fit", epochs=2, with_masks=with_masks, **EVERYTHING)

"""The evaluators against detectron2's own, in `DefaultTrainer.test`."""

import contextlib
import functools
import logging
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("detectron2", reason="detectron2 is not on PyPI; see requirements.txt")

from detectron2 import evaluation
from detectron2.data import DatasetCatalog, MetadataCatalog

from gpucoco import InvalidAnnotation, InvalidConfig
from gpucoco.integrations import detectron2 as ours
from tests import accelerator_tensors, manual
from tests.device_arrays import no_wait_for_own_work
from tests.frameworks import replay
from tests.frameworks.detectron2.loop import register, validate
from tests.torchrun import torchrun

typical = accelerator_tensors.typical
torch_cuda = accelerator_tensors.torch_cuda


@pytest.fixture
def compare(capsys, caplog):
    """Asserts that two evaluators give the same results, bit for bit, and print and log the same figures."""
    caplog.set_level(logging.INFO, "detectron2")

    def run(name, predictions, evaluator, batch_size):
        caplog.clear()
        results = validate(name, predictions, evaluator, batch_size)
        return results, replay.figure_lines(capsys.readouterr().out + "\n".join(caplog.messages))

    def both(name, predictions, own, stock, batch_size=1):
        expected, expected_lines = run(name, predictions, stock, batch_size)
        for _ in range(2):  # An evaluator serves one epoch after another.
            results, lines = run(name, predictions, own, batch_size)
            np.testing.assert_equal(results, expected)
            assert lines == expected_lines
        assert any("copypaste" in line for line in lines)
        return results

    return both


@pytest.mark.parametrize(
    ("make_scene", "options", "batch_size", "tasks"),
    [
        (replay.with_boxes, {}, 1, ["bbox"]),
        (replay.with_masks, {}, 1, ["bbox", "segm"]),
        (replay.with_masks, {"max_dets_per_image": 300}, 4, ["bbox", "segm"]),
        (replay.with_masks, {"max_dets_per_image": 2, "tasks": ["segm"]}, 1, ["segm"]),
        (replay.with_keypoints, {}, 1, ["bbox", "keypoints"]),
        (replay.with_keypoints, {"kpt_oks_sigmas": [0.1] * 17}, 2, ["bbox", "keypoints"]),
    ],
)
def test_coco(compare, tmp_path, make_scene, options, batch_size, tasks):
    truth, results = make_scene(1)
    name = register(truth, tmp_path)
    predictions = replay.tensors(truth, results)
    stock = evaluation.COCOEvaluator(name, use_fast_impl=False, **options)
    figures = compare(name, predictions, ours.COCOEvaluator(name, **options), stock, batch_size)
    assert list(figures) == tasks
    by_default = validate(name, predictions, evaluation.COCOEvaluator(name, **options))
    for task in tasks:
        assert figures[task] == pytest.approx(by_default[task], abs=1e-10, nan_ok=True)


@pytest.mark.parametrize("cap", [None, 5])
def test_lvis(compare, tmp_path, monkeypatch, cap):
    monkeypatch.setattr(np, "float", float, raising=False)  # The lvis package was written for NumPy 1.
    truth, results = replay.lvis_with_masks(0)
    name = register(truth, tmp_path, lvis=True)
    evaluators = [module.LVISEvaluator(name, max_dets_per_image=cap) for module in (ours, evaluation)]
    if cap is None:
        compare(name, replay.tensors(truth, results), *evaluators)
    else:  # detectron2 prints 300 whatever the cap.
        np.testing.assert_equal(*(validate(name, replay.tensors(truth, results), each) for each in evaluators))


def test_no_detections_and_some_images(compare, tmp_path):
    truth, results = replay.with_boxes(0)
    name = register(truth, tmp_path)
    evaluators = ours.COCOEvaluator(name), evaluation.COCOEvaluator(name, use_fast_impl=False)
    compare(name, replay.tensors(truth, []), *evaluators)
    compare(name, replay.tensors(truth, results), *evaluators)
    for evaluator in evaluators:
        evaluator.evaluate = functools.partial(evaluator.evaluate, [image["id"] for image in truth["images"][:4]])
    compare(name, replay.tensors(truth, results), *evaluators)


def test_a_dataset_in_detectron2s_own_format(compare, tmp_path):
    truth, results = replay.with_boxes(0)
    dicts = DatasetCatalog.get(register(truth, tmp_path))
    DatasetCatalog.register("dicts", lambda: dicts)
    MetadataCatalog.get("dicts").thing_classes = [category["name"] for category in truth["categories"]]
    own = ours.COCOEvaluator("dicts", output_dir=str(tmp_path))
    compare("dicts", replay.tensors(truth, results), own, evaluation.COCOEvaluator("dicts", use_fast_impl=False))


def test_errors(tmp_path):
    truth, results = replay.with_boxes(0)
    with pytest.raises(InvalidConfig, match="no annotations"):
        ours.COCOEvaluator(register(truth | {"annotations": []}, tmp_path))
    name = register(truth, tmp_path)
    with pytest.raises(InvalidAnnotation, match="proposals"):
        ours.COCOEvaluator(name).process([{"image_id": 1}], [{"proposals": None}])
    predictions = {id: each | {"labels": each["labels"] + 9} for id, each in replay.tensors(truth, results).items()}
    with pytest.raises(InvalidAnnotation, match="label"):
        validate(name, predictions, ours.COCOEvaluator(name))


def test_two_ranks(tmp_path):
    torchrun(2, "-m", "tests.frameworks.detectron2.loop", tmp_path)


def test_the_stock_evaluators_after_install(tmp_path):
    script = """
import pathlib, sys
import numpy as np
from tests.frameworks import replay
import gpucoco.compat
gpucoco.compat.install(lvis=True)
from tests.frameworks.detectron2.loop import evaluation, ours, register, validate
assert sys.modules["detectron2.evaluation.coco_evaluation"].COCOeval is gpucoco.compat.COCOeval
for make_scene, kind in ((replay.with_masks, "COCOEvaluator"), (replay.lvis_with_masks, "LVISEvaluator")):
    truth, results = make_scene(0)
    name = register(truth, pathlib.Path(sys.argv[1]), lvis=kind == "LVISEvaluator")
    own, stock = (validate(name, replay.tensors(truth, results), getattr(m, kind)(name)) for m in (ours, evaluation))
    for task in ("bbox", "segm"):
        np.testing.assert_allclose(list(own[task].values()), list(stock[task].values()), rtol=0, atol=1e-10)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_analyses(tmp_path):
    truth, results = replay.with_boxes(0)
    name = register(truth, tmp_path)
    evaluator = ours.COCOEvaluator(name)
    evaluator.error_analysis = True
    figures = validate(name, replay.tensors(truth, results), evaluator)
    assert 100 * evaluator.analyses().error_types().ap == pytest.approx(figures["bbox"]["AP50"])


def test_the_manuals_recipe(compare, tmp_path):
    truth, results = replay.with_boxes(1)
    name = register(truth, tmp_path)
    own = manual.run_framework_samples("detectron2", dataset_name=name)["evaluator"]
    assert isinstance(own, ours.COCOEvaluator)
    assert compare(name, replay.tensors(truth, results), own, evaluation.COCOEvaluator(name, use_fast_impl=False))


@pytest.mark.parametrize("make_scene", [replay.with_masks, replay.with_keypoints])
def test_on_an_accelerator(typical, make_scene, tmp_path):
    """A trainer builds a new evaluator for each validation."""
    truth, results = make_scene(1)
    name = register(truth, tmp_path)
    predictions = replay.tensors(truth, results)
    expected = validate(name, predictions, evaluation.COCOEvaluator(name, use_fast_impl=False))
    with accelerator_tensors.sharing_with_a_trainer(typical):
        for _ in range(2):
            np.testing.assert_equal(validate(name, typical.put(predictions), ours.COCOEvaluator(name)), expected)
    each_once = sum(column.nbytes for entry in predictions.values() for column in entry.values())
    assert typical.downloaded == (0 if typical.kind == "cuda" else 2 * each_once)


@pytest.mark.parametrize("make_scene", [replay.with_masks, replay.with_keypoints])
def test_no_batch_waits_once_the_ground_truth_is_there(torch_cuda, make_scene, tmp_path):
    truth, results = make_scene(1)
    name = register(truth, tmp_path)
    evaluator = ours.COCOEvaluator(name)
    process, waits = evaluator.process, []

    def counted(*args):
        kernels = no_wait_for_own_work(torch_cuda.runtime) if waits else contextlib.nullcontext()
        with torch_cuda.counting() as counter, kernels:
            process(*args)
        del counter["kernels"]  # Masks may wait for the batch before.
        waits.append(+counter)

    evaluator.process = counted
    validate(name, torch_cuda.put(replay.tensors(truth, results)), evaluator)
    assert waits[1:] == [{}] * (len(truth["images"]) - 1)

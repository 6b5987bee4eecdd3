"""The metrics against mmdetection's own, in `Runner.val`."""

import subprocess
import sys

import numpy as np
import pytest
from mmdet.datasets.api_wrappers import COCOeval

from gpucoco import InvalidAnnotation
from tests import accelerator_tensors
from tests.frameworks import replay
from tests.frameworks.mmdetection.loop import RECIPE, runner
from tests.oracle import assert_same_bits
from tests.torchrun import torchrun

typical = accelerator_tensors.typical


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """Asserts that the two metrics give the same results in the same order, and print and log the same figures.

    mmdetection rounds its results, so the figures before rounding are compared too.
    """
    monkeypatch.setattr(np, "float", float, raising=False)  # The lvis package was written for NumPy 1.
    unrounded = []
    summarize = COCOeval.summarize
    monkeypatch.setattr(COCOeval, "summarize", lambda run: (summarize(run), unrounded.append(run.stats)))

    def both(truth, predictions, kind="CocoMetric", batch_size=1, classes=None, **options):
        expected = runner(truth, predictions, tmp_path, {"type": kind, **options}, batch_size, classes).val()
        printed = capsys.readouterr().out.replace("| None ", "|      ")  # a table's empty cells.
        expected_lines = sorted(replay.figure_lines(printed))
        own = runner(truth, predictions, tmp_path, {"type": f"Gpu{kind}", **options}, batch_size, classes)
        for _ in range(2):  # A metric serves one epoch after another.
            np.testing.assert_equal(list(own.val().items()), list(expected.items()))
            assert sorted(replay.figure_lines(capsys.readouterr().out)) == expected_lines
        summaries = own.val_evaluator.metrics[0].summaries
        for summary, stats in zip(summaries.values(), unrounded, strict=False):
            assert_same_bits(summary.stats, stats)
        assert len(expected_lines) >= 12 * len(summaries)
        return list(summaries)

    return both


@pytest.mark.parametrize(
    "options",
    [
        {"metric": ["bbox", "segm", "proposal"], "classwise": True},
        {"metric": ["segm"], "batch_size": 4, "proposal_nums": (1, 3, 100), "metric_items": ["mAP", "AR@100"]},
        {"metric": ["bbox"], "iou_thrs": np.array([0.3, 0.5]), "prefix": "val"},
    ],
)
def test_coco(compare, options):
    truth, results = replay.with_masks(1)
    assert compare(truth, replay.tensors(truth, results), **options) == options["metric"]


def test_masks_with_scores_of_their_own(compare):
    truth, results = replay.with_masks(2)
    predictions = {id: e | {"mask_scores": 1 - e["scores"]} for id, e in replay.tensors(truth, results).items()}
    assert compare(truth, predictions, metric=["bbox", "segm"])


def test_some_of_the_classes_in_a_file_that_is_out_of_order(compare):
    truth, results = replay.with_masks(0)
    truth["categories"].reverse()
    chosen = truth["categories"][:3]
    results = [result for result in results if result["category_id"] in [category["id"] for category in chosen]]
    classes = [category["name"] for category in chosen]
    assert compare(truth, replay.tensors(truth, results), classes=classes, metric=["bbox", "proposal"])


@pytest.mark.parametrize("options", [{"classwise": True}, {"metric_items": ["APr", "ARs@300"]}])
def test_lvis(compare, options):
    truth, results = replay.lvis_with_masks(0)
    assert compare(truth, replay.tensors(truth, results), "LVISMetric", metric=["bbox", "segm"], **options)


def test_no_detections(compare):
    truth, _ = replay.with_boxes(0)
    assert not compare(truth, replay.tensors(truth, []))


def test_what_needs_the_predictions_on_the_host_is_left_to_mmdetection(compare, tmp_path):
    truth, results = replay.with_boxes(0)
    for options in ({"outfile_prefix": str(tmp_path / "found")}, {"ann_file": None}):
        assert not compare(truth, replay.tensors(truth, results), **options)
    assert (tmp_path / "found.bbox.json").exists()


def test_two_ranks(tmp_path):
    torchrun(2, "-m", "tests.frameworks.mmdetection.loop", tmp_path)


def test_the_stock_metrics_after_install(tmp_path):
    script = """
import pathlib, sys
import numpy as np
from tests.frameworks import replay
import gpucoco.compat
gpucoco.compat.install(lvis=True)
from tests.frameworks.mmdetection.loop import runner
for make_scene, kind in ((replay.with_masks, "CocoMetric"), (replay.lvis_with_masks, "LVISMetric")):
    truth, results = make_scene(0)
    metrics = [{"type": name, "metric": ["bbox", "segm"], "classwise": True} for name in (kind, "Gpu" + kind)]
    predictions = replay.tensors(truth, results)
    np.testing.assert_equal(*(runner(truth, predictions, pathlib.Path(sys.argv[1]), each).val() for each in metrics))
assert sys.modules["mmdet.evaluation.metrics.coco_metric"].COCOeval is gpucoco.compat.COCOeval
assert sys.modules["mmdet.evaluation.metrics.lvis_metric"].LVISEval is gpucoco.compat.LVISEval
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_analyses(tmp_path):
    truth, results = replay.with_masks(1)
    config = {"type": "GpuCocoMetric", "metric": ["segm", "proposal"]}
    own = runner(truth, replay.tensors(truth, results), tmp_path, config, 1, None)
    metric = own.val_evaluator.metrics[0]
    metric.error_analysis = True
    figures = own.val()
    assert metric.analyses("segm").error_types().ap == pytest.approx(figures["coco/segm_mAP_50"], abs=5e-4)


def test_the_manuals_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The runner writes gt.json there.
    truth, results = replay.with_boxes(1)
    predictions = replay.tensors(truth, results)
    own = runner(truth, predictions, tmp_path, RECIPE["val_evaluator"])
    assert own.val() == runner(truth, predictions, tmp_path, {"type": "CocoMetric"}).val()
    assert list(own.val_evaluator.metrics[0].summaries) == ["bbox"]


def test_on_an_accelerator(typical, tmp_path):
    truth, results = replay.with_masks(1)
    predictions = replay.tensors(truth, results)
    for entry in predictions.values():
        entry["mask_scores"] = 1 - entry["scores"]
    options = {"metric": ["bbox", "segm", "proposal"]}
    expected = runner(truth, predictions, tmp_path, {"type": "CocoMetric", **options}).val()
    own = runner(truth, typical.put(predictions), tmp_path, {"type": "GpuCocoMetric", **options})
    with accelerator_tensors.sharing_with_a_trainer(typical):
        assert [own.val(), own.val()] == [expected] * 2
    each_once = sum(column.numpy().nbytes for entry in predictions.values() for column in entry.values())
    assert typical.downloaded == (0 if typical.kind == "cuda" else 2 * each_once)


def test_a_model_of_another_task_is_refused(tmp_path):
    truth, results = replay.with_masks(1)
    predictions = replay.tensors(truth, results)
    own = runner(truth, predictions, tmp_path, {"type": "GpuCocoMetric", "metric": "segm"})
    (metric,) = own.val_evaluator.metrics
    with pytest.raises(InvalidAnnotation, match="another task"):
        metric.process(None, [{"img_id": 1, "pred_sem_seg": {}}])
    with pytest.raises(InvalidAnnotation, match="needs masks"):
        metric.process(None, [{"img_id": 1, "pred_instances": dict.fromkeys(["labels", "scores", "bboxes"], ())}])

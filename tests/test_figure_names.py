"""Each figure has a name of its own, and `stats` does not depend on the names."""

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, StreamingEvaluator, compat
from gpucoco.compat.faster import COCOeval_faster
from tests.compat_calls import opened
from tests.oracle import assert_same_bits, reference
from tests.scenes import image_ids, scene
from tests.test_keypoints import figures


def mean_recall(run, cap, area=0):
    recall = run.eval["recall"][:, :, area, run.params.maxDets.index(cap)]
    return np.mean(recall[recall > -1])


@pytest.mark.parametrize("caps", [[20, 50], [20, 75], [20, 50, 75], [20, 20, 50]], ids=str)
def test_keypoint_caps_of_50_and_75(device, caps):
    truth, results = figures(0)
    params = Params(iou_type="keypoints", max_dets=caps)
    run = reference(truth, results, params)
    evaluator = StreamingEvaluator(truth, params, device=device)
    evaluator.update(results)
    for summary in (evaluator.snapshot(), evaluator.slice_by({"all": image_ids(truth)})["all"]):
        assert_same_bits(summary.stats, run.stats)
        assert f"{summary}\n" == run.printed
        assert [summary.metrics["AR50"], summary.metrics["AR75"]] == run.stats[6:8].tolist()
        assert summary.metrics[f"AR_at_{caps[-1]}"] == mean_recall(run, caps[-1]) not in run.stats[6:8]


def test_a_comparison_resamples_both_figures():
    pytest.importorskip("pyarrow")
    truth, results = figures(0)
    evaluator = StreamingEvaluator(truth, Params(iou_type="keypoints", max_dets=[20, 50]))
    evaluator.update(results)
    comparison = gpucoco.compare(evaluator, evaluator, 20)
    observed = {row["metric"]: row["a"] for row in comparison.metrics.to_pylist()}
    assert [observed[name] for name in ("AR50", "AR_at_50")] == [
        comparison.a.stats[6],
        comparison.a.metrics["AR_at_50"],
    ]
    assert (comparison.draws["AR50"] > comparison.draws["AR_at_50"]).all()


@pytest.mark.parametrize("read_eval", [False, True])
def test_through_compat(read_eval):
    truth, results = figures(0)
    coco = opened(compat, truth)
    run = COCOeval_faster(coco, coco.loadRes(results), "keypoints")
    run.params.maxDets = [20, 50]
    run.evaluate()
    run.accumulate()
    if read_eval:
        assert run.eval["recall"].shape[-1] == 2
    run.summarize()
    expected = reference(truth, results, Params(iou_type="keypoints", max_dets=[20, 50])).stats
    assert_same_bits(run.stats, expected)
    assert_same_bits(list(run.stats_as_dict.values()), expected)


@pytest.mark.parametrize("caps", [[50, 75, 100], [1, 50, 100, 100], [50, 50, 100, 175]], ids=str)
def test_box_caps_keep_their_names(caps):
    truth, results = scene(0)
    summary = gpucoco.evaluate(truth, results, Params(max_dets=caps))
    run = reference(truth, results, Params(max_dets=caps))
    assert_same_bits(summary.stats, run.stats)
    assert summary.metrics["AR50"] == pytest.approx(mean_recall(run, 50), rel=1e-15)


def test_an_area_label_that_reads_like_a_column():
    pytest.importorskip("pyarrow")
    truth, results = scene(0)
    evaluator = StreamingEvaluator(truth, Params(area_ranges={"all": (0, 1e10), "small": (0, 1024), "s": (0, 1e10)}))
    evaluator.update(results)
    columns = evaluator.snapshot_with_tables(["per_class"])[1]["per_class"].to_pydict()
    assert columns["ap_s"] == columns["ap"] != columns["ap_small"]


def test_an_area_label_that_reads_like_a_cap():
    truth, results = scene(0)
    ranges = {"all": (0, 1e10), "at_300": (0, 2000), "at_300_area": (2000, 1e10)}
    params = Params(max_dets=[1, 10, 100, 300], area_ranges=ranges)
    metrics, run = gpucoco.evaluate(truth, results, params).metrics, reference(truth, results, params)
    assert metrics["AP_at_300"] == metrics["AP"] != metrics["AP_at_300_area_area"]
    assert metrics["AR_at_300_area_area"] == mean_recall(run, 100, area=1)
    assert metrics["AR_at_300_area"] == mean_recall(run, 100, area=2)

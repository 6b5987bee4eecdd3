"""Every protocol through every interface. The files beside this one compare each with its oracle."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, PartialError, StreamingEvaluator
from gpucoco.cli import main
from tests.analysis_scenes import ROUTES, fed
from tests.oracle import assert_same_summary
from tests.scenes import image_ids, on_images, scene
from tests.test_pose_benchmarks import CROWDPOSE, crowds
from tests.test_resampling import draw_of, drawn_datasets, without_ties

pytestmark = pytest.mark.kernels
for_boxes = pytest.mark.parametrize("protocol", ["voc", "voc07", "ultralytics"])


@for_boxes
@pytest.mark.parametrize("route", ROUTES)
def test_routes_and_slices_change_no_bit(device, route, protocol):
    truth, results = scene(4, images=12)
    params = Params(protocol=protocol)
    evaluator = fed(truth, results, params, route, device=device)
    assert_same_summary(evaluator.snapshot(), gpucoco.evaluate(truth, results, params, device="cpu"))
    chosen = image_ids(truth)[:7]
    fresh = gpucoco.evaluate(truth, results, dataclasses.replace(params, image_ids=chosen), device="cpu")
    assert_same_summary(evaluator.slice_by({"some": chosen})["some"], fresh)


@for_boxes
def test_caps_ranges_and_categories_on_request(device, protocol):
    truth, results = scene(2, images=12, categories=2)
    ranges = {"little": (0, 2000), "all": (0, 1e10)}
    evaluator = fed(truth, results, Params(protocol=protocol, max_dets=[2, 50], area_ranges=ranges), device=device)
    metrics = evaluator.snapshot().metrics
    assert metrics.items() >= gpucoco.evaluate(truth, results, Params(protocol=protocol)).metrics.items()
    assert metrics.keys() >= {"AP_little", "AP_at_2"}
    categories = [category["id"] for category in truth["categories"][1:2]]
    fresh = Params(protocol=protocol, max_dets=[2], area_ranges=ranges, category_ids=categories)
    assert_same_summary(
        evaluator.snapshot(max_dets=[2], category_ids=categories), gpucoco.evaluate(truth, results, fresh)
    )


@pytest.mark.parametrize("protocol", ["voc", "voc07", "ultralytics", "crowdpose"])
def test_each_draw_equals_a_fresh_run(device, protocol):
    truth, results = crowds(1) if protocol == "crowdpose" else scene(3, images=25, categories=2)
    params = CROWDPOSE if protocol == "crowdpose" else Params(protocol=protocol)
    results = without_ties(results, 0)
    evaluator = fed(truth, results, params, device=device)
    comparison = gpucoco.compare(evaluator, evaluator, 3, seed=5)
    names = [name for name in evaluator.snapshot().metrics if name not in ("precision", "recall")]
    for draw, drawn in enumerate(drawn_datasets(truth, results, 5, 3)):
        metrics = gpucoco.evaluate(*drawn, params).metrics
        np.testing.assert_allclose(draw_of(comparison, draw, 0, names), [metrics[name] for name in names], atol=1e-14)


@for_boxes
def test_analyses_use_the_protocols_matches_and_ap(device, protocol, tmp_path):
    truth, results = scene(5, images=12)
    params = Params(protocol=protocol, error_analysis=True, retain_iou=True)
    evaluator = fed(truth, results, params, "merged", device=device)
    summary, tables = evaluator.snapshot_with_tables(with_boxes=True)
    assert_same_summary(summary, gpucoco.evaluate(truth, results, Params(protocol=protocol)))
    assert evaluator.error_types().ap == pytest.approx(summary.metrics["AP50"], abs=1e-14)
    detections = tables["per_detection"].to_pylist()
    found = sum(row["match_status_at_50"] == "tp" for row in detections)
    assert found == sum(row["tp_at_50"] for row in tables["per_image"].to_pylist()) > 0
    assert evaluator.confusion_matrix().counts.min() >= 0
    if device == "cpu":
        evaluator.write_report(tmp_path / "report.html")
    assert_same_summary(pickle.loads(pickle.dumps(evaluator)).snapshot(), summary)
    assert str(pickle.loads(pickle.dumps(evaluator.finalize()))) == str(summary)


def test_a_partial_of_another_protocol_is_refused_by_name():
    truth, results = scene(1)
    partial = fed(truth, on_images(results, image_ids(truth)), Params(protocol="voc")).snapshot_to_partial()
    with pytest.raises(PartialError, match='protocol="voc"'):
        StreamingEvaluator.from_partials(truth, Params(protocol="voc07"), [partial])
    with pytest.raises(PartialError):
        StreamingEvaluator.from_partials(truth, Params(), [partial])


def test_public_data_through_the_command(device, real_data, capsys):
    folder = real_data / "voc_100_detr"
    for run in json.loads((folder / "protocols.json").read_text()):
        paths = [str(folder / run[side]) for side in ("gt", "dt")]
        assert not main(["eval", *paths, "--protocol", run["protocol"], "--device", device, "--json"])
        metrics = json.loads(capsys.readouterr().out)["metrics"]
        assert {name: metrics[name] for name in run["metrics"]} == pytest.approx(run["metrics"], abs=1e-6)


def test_the_command_takes_a_split_and_class_names(tmp_path, capsys):
    for name in ("Annotations", "ImageSets/Main"):
        (tmp_path / name).mkdir(parents=True)
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for stem in "ab":
        text = f"<annotation><filename>{stem}.jpg</filename><object><name>cat</name>{box}</object></annotation>"
        (tmp_path / "Annotations" / f"{stem}.xml").write_text(text)
    (tmp_path / "ImageSets/Main/test.txt").write_text("a\n")
    result = {"image_id": "a", "category_id": "cat", "bbox": [1, 1, 8, 8], "score": 0.5}
    (tmp_path / "dt.json").write_text(json.dumps([result]))
    command = ["eval", str(tmp_path / "Annotations"), str(tmp_path / "dt.json"), "--protocol", "voc", "--json"]
    for flags, expected in (([], 0.5), (["--split", "test"], 1)):
        assert not main([*command, *flags])
        assert json.loads(capsys.readouterr().out)["metrics"] == {"AP50": expected}

    record = {"image_id": 1, "category_id": 0, "bbox": [1, 1, 8, 8]}
    (tmp_path / "gt.json").write_text(json.dumps({"annotations": [record]}))
    (tmp_path / "dt.json").write_text(json.dumps([result | {"image_id": 1}]))
    for names in ("cat", "0=cat"):
        assert not main(["eval", str(tmp_path / "gt.json"), *command[2:], "--class-names", names, "--per-class"])
        assert json.loads(capsys.readouterr().out)["per_class"][0]["category_name"] == "cat"

"""Pickles name only public classes, and those of every released version still open."""

import dataclasses
import importlib.util
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import gpucoco
from gpucoco import Detections, InvalidConfig, Params, StreamingEvaluator, Targets, legacy
from tests.analysis_scenes import ROUTES, fed
from tests.oracle import assert_matches_reference, assert_same_summary, reference
from tests.scenes import as_dicts, image_ids, on_images

STORED = Path(__file__).parent / "stored_pickles"
INPUTS = json.loads((STORED.parent / "stored_partials" / "inputs.json").read_text())
TRUTH, RESULTS = INPUTS["truth"], INPUTS["results"]
GIVEN, REST = image_ids(TRUTH)[:3], image_ids(TRUTH)[3:]
VERSIONS = [0, 1, 2]
ONLY_RESTORE = {"gpucoco.pickling.restore"}


def stored(version, name):
    """Each version's release wrote its files after the first three images. Never write them again."""
    return pickle.loads((STORED / f"v{version}-{name}.pickle").read_bytes())


def names_in(value):
    """gpucoco's names in a pickle of the value."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("gpucoco")}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["boxes", "analysed", "masks", "keypoints"])
def test_stored_evaluators_go_on(device, version, name):
    evaluator = stored(version, name).to(device)
    assert (evaluator.rank_id, evaluator.detections_seen) == (2, len(on_images(RESULTS, GIVEN)))
    if name == "boxes":
        assert (evaluator.budget.bytes, evaluator.options["duplicates"]) == (1 << 30, "first")
    evaluator.update(on_images(RESULTS, REST))
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS, evaluator.params))
    assert evaluator.dataset.image_field("width") == [image["width"] for image in TRUTH["images"]]
    assert names_in(evaluator) == ONLY_RESTORE


@pytest.mark.parametrize("version", VERSIONS)
def test_other_stored_evaluators(version):
    assert "finalized" in repr(stored(version, "finalized"))
    evaluator = stored(version, "per-batch")
    sides = (Detections, RESULTS), (Targets, TRUTH["annotations"])
    evaluator.update(*(kind.from_dicts(as_dicts(records, REST), REST, box_format="xywh") for kind, records in sides))
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["metric", "metric-unused", "metric-with-ids"])
def test_stored_metrics_go_on(version, name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import MeanAveragePrecision

    def feed(metric, ids):
        preds, target = (as_dicts(side, ids, torch.from_numpy) for side in (RESULTS, TRUTH["annotations"]))
        named = [entry | {"image_id": id} for entry, id in zip(target, ids, strict=True)]
        metric.update(preds, named if "ids" in name else target)
        return metric

    fresh = MeanAveragePrecision("xywh", **({} if "ids" in name else {"class_metrics": True, "average": "micro"}))
    metric = feed(stored(version, name), REST)
    expected = feed(fresh, REST if "unused" in name else GIVEN + REST).compute()
    torch.testing.assert_close(metric.compute(), expected, rtol=0, atol=0)
    assert names_in(metric) == ONLY_RESTORE
    not_finite = {"boxes": torch.ones(1, 4), "labels": torch.ones(1), "scores": torch.tensor([torch.nan])}
    metric.update([not_finite], [{}])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["coco-evaluator", "coco-evaluator-deferred"])
def test_stored_coco_evaluators_go_on(version, name):
    torch = pytest.importorskip("torch")
    from gpucoco.torch import CocoEvaluator

    def finished(evaluator, ids):
        evaluator.update(dict(zip(ids, as_dicts(RESULTS, ids, torch.from_numpy), strict=True)))
        evaluator.synchronize_between_processes()
        evaluator.accumulate()
        return evaluator.img_ids, evaluator.coco_eval["bbox"].eval["precision"].tobytes()

    expected = finished(CocoEvaluator(TRUTH, ["bbox"]), GIVEN + REST)
    evaluator = stored(version, name)
    assert finished(evaluator, REST) == expected
    evaluator.cleanup()
    assert finished(evaluator, GIVEN + REST) == expected


def test_a_summary_names_only_public_classes():
    summary = gpucoco.evaluate(TRUTH, RESULTS)
    assert names_in(summary) == ONLY_RESTORE
    copy = pickle.loads(pickle.dumps(summary))
    assert_same_summary(copy, summary)
    assert str(copy) == str(summary)


@pytest.mark.parametrize("value", [Params(), gpucoco.Dataset.load(TRUTH), StreamingEvaluator()])
def test_a_later_version_is_refused(monkeypatch, value):
    with monkeypatch.context() as later:
        later.setattr("gpucoco.pickling.VERSION", 99)
        pickled = pickle.dumps(value)
    with pytest.raises(InvalidConfig, match="version 99"):
        pickle.loads(pickled)


@pytest.mark.parametrize("version", [0, 2])
def test_a_stored_summary(version):
    summary = stored(version, "summary")
    expected = gpucoco.evaluate(TRUTH, RESULTS, summary.params)
    assert_same_summary(summary, expected)
    assert str(summary) == str(expected)


def test_stored_results_are_whole():
    results = stored(1, "results")
    params = Params(retain_iou=True, error_analysis=True, iou_thresholds=[0.5], recall_thresholds=[0, 0.5, 1])
    a, b = StreamingEvaluator(TRUTH, params), fed(TRUTH, RESULTS[::2], params)
    assert (results["report"], results["grid"]) == (a.update(RESULTS), a.grid_meta)
    today = {
        "summary": a.snapshot(),
        "comparison": gpucoco.compare(a, b, 8),
        "confusions": a.confusion_matrix(),
        "errors": a.error_types(),
        "calibration": a.calibration(per_class=True),
        "points": a.operating_points(thresholds=[0.5], min_precision=0.1),
        "slices": a.slice_by("width"),
    }
    # That release had no test of each class's fall, and did not keep the draws that one would need.
    with pytest.raises(InvalidConfig, match="compare again"):
        results["comparison"].fallen_classes  # noqa: B018
    comparison = today["comparison"]
    today["comparison"] = dataclasses.replace(comparison, per_class=comparison.per_class.drop_columns("p_fall"))
    for name, expected in today.items():
        for copy in (results[name], pickle.loads(pickle.dumps(expected))):
            assert type(copy) is type(expected)
            assert vars(copy).keys() == vars(expected).keys()
            assert copy._repr_html_() == expected._repr_html_()
    assert results["confusions"].category_ids == today["confusions"].category_ids
    assert names_in(results["comparison"]) == ONLY_RESTORE
    for name, table in results["tables"].items():
        assert table == a.tables()[name].select(table.column_names)
    first = next(iter(a.snapshot_with_cells()[1].values()))
    assert [each.tolist() for each in results["cell"]] == [each.tolist() for each in first]


@pytest.mark.parametrize("module", legacy.MOVED)
def test_a_moved_module_is_found_before_gpucoco_is_imported(module):
    name = {"cells": "Cell", "comparison": "Comparison", "counters": "GridMeta", "feeding": "UpdateReport"}
    name |= {"retained": "RetainedIous", "mistakes": "WarnOnce", "summary": "Figure"}
    name |= {"tally": "Tally", "image_log": "Image"}
    if ".torch." in module:
        pytest.importorskip("torchmetrics")
    assert importlib.util.find_spec(module)
    pickled = f"c{module}\n{name[module.rpartition('.')[2]]}\n.".encode()
    subprocess.run(
        [sys.executable, "-c", f"import pickle; pickle.loads({pickled!r})"], cwd=STORED.parents[1], check=True
    )


def test_a_stored_cocoeval_evaluates_again():
    run = stored(1, "cocoeval")
    run.accumulate()
    run.summarize()
    before = run.stats.tolist()
    run.params.imgIds = REST
    run.evaluate()
    run.accumulate()
    run.summarize()
    assert before == reference(TRUTH, RESULTS).stats.tolist()
    assert run.stats.tolist() == reference(TRUTH, RESULTS, Params(image_ids=REST)).stats.tolist()


def test_stored_lvis_evaluators_go_on():
    fresh, evaluated = stored(1, "lviseval")
    fresh.run()
    evaluated.accumulate()
    evaluated.summarize()
    assert fresh.results == evaluated.results == pickle.loads(pickle.dumps(fresh)).results
    assert fresh.results["AP"] == gpucoco.evaluate(fresh.lvis_gt.dataset, RESULTS).metrics["AP"] > 0


def test_stored_ious():
    expected = fed(TRUTH, RESULTS, Params(retain_iou=True)).retained_ious
    found = {cell: ious.tolist() for cell, ious in stored(1, "retained-ious").items()}
    assert found == {cell: ious.tolist() for cell, ious in expected.items()} != {}


@pytest.mark.parametrize("route", ROUTES)
def test_cells_keep_every_analysis(device, route):
    evaluator = fed(TRUTH, RESULTS, Params(retain_iou=True, error_analysis=True, lrp=True), route, device=device)
    cells = evaluator.snapshot_with_cells(image_ids=REST)[1]
    copy = pickle.loads(pickle.dumps(cells))
    assert names_in(cells) == ONLY_RESTORE
    assert (list(copy), copy.tables(), copy.lrp()) == (list(cells), cells.tables(), cells.lrp())
    assert str(copy.error_types()) == str(cells.error_types())
    assert set(gpucoco.compare(cells, copy, 8).per_class["difference"].to_pylist()) == {0}
    ious = pickle.loads(pickle.dumps(evaluator.retained_ious))
    assert {cell: each.tolist() for cell, each in ious.items()} == {
        cell: each.tolist() for cell, each in evaluator.retained_ious.items()
    }

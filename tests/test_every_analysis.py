"""Every protocol and IoU type, crossed with every analysis, plot and gate, and with both reports."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator
from gpucoco.cli import main
from gpucoco.geometry import GEOMETRIES
from gpucoco.protocols import PROTOCOLS
from tests.oracle import assert_same_summary
from tests.test_pose_benchmarks import PARTS

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
IMAGES = 12


def is_allowed(protocol, iou_type):
    try:
        Params(protocol=protocol, iou_type=iou_type)
    except InvalidConfig:
        return False
    return True


def shape(x, y, protocol, visibility=2):
    """Every geometry of one object, 40 pixels wide."""
    parts = PARTS if protocol.startswith("wholebody") else {"keypoints": 14 if protocol == "crowdpose" else 17}
    corners = [x, y, x + 40, y, x + 40, y + 40, x, y + 40]
    poses = {
        field: [value for joint in range(count) for value in (x + joint * 7 % 40, y + joint * 11 % 40, visibility)]
        for field, count in parts.items()
    }
    return {"bbox": [x, y, 40, 40], "segmentation": [corners], "corners": corners, **poses}


def cross_scene(protocol):
    """Each image has an object of either class, a crowd, and a false positive. A few objects are not found."""
    facts = {"width": 200, "height": 120, "neg_category_ids": [], "not_exhaustive_category_ids": []}
    truth = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "crowdIndex": n / IMAGES, **facts} for n in range(IMAGES)],
        "categories": [{"id": 1, "name": "cat", "frequency": "f"}, {"id": 2, "name": "dog", "frequency": "r"}],
        "annotations": [],
    }
    results = []
    for n in range(IMAGES):
        for x, category, is_crowd in ((5, 1, 0), (60, 2, 0), (120, 1, 1)):
            labels = {"image_id": n, "category_id": category}
            known = {"id": len(truth["annotations"]) + 1, "area": 1600, "iscrowd": is_crowd, "num_keypoints": 14}
            truth["annotations"].append(labels | known | shape(x, 5, protocol))
            if (n, category) != (0, 1):
                results.append(labels | shape(x, 5, protocol) | {"score": 0.9 - n / 20})
        results.append({"image_id": n, "category_id": 1 + n % 2, "score": 0.3, **shape(60, 70, protocol)})
    return truth, [{"image_id": 0, "category_id": 1, "score": 0.3, **shape(5, 70, protocol, visibility=0)}, *results]


crossed = pytest.mark.parametrize(
    ("protocol", "iou_type"), [(name, kind) for name in PROTOCOLS for kind in GEOMETRIES if is_allowed(name, kind)]
)


@crossed
def test_every_analysis_and_plot(protocol, iou_type):
    truth, results = cross_scene(protocol)
    settings = {"protocol": protocol, "iou_type": iou_type}
    evaluator = StreamingEvaluator(truth, Params(**settings, retain_iou=True, error_analysis=True, lrp=True))
    evaluator.update(results)
    summary, cells = evaluator.snapshot_with_cells()
    tables = evaluator.tables(with_boxes=True)
    points = evaluator.operating_points(thresholds=[0, 0.5], min_precision=1)
    calibration = evaluator.calibration(per_class=True)
    slices = evaluator.slice_by({"one": [0], "most": range(1, IMAGES), "none": []})
    errors = evaluator.error_types()
    confusions = evaluator.confusion_matrix()
    comparison = gpucoco.compare(evaluator, cells, 8)

    counts = points.curve.to_pylist()[0]
    statuses = tables.per_detection["match_status_at_50"].to_pylist()
    for kind in ("tp", "fp"):
        assert counts[kind] == statuses.count(kind) == sum(tables.per_image[f"{kind}_at_50"].to_pylist()) > 0
    assert counts["fn"] == len(tables.missed) == errors.counts["FalseNeg"] > 0
    assert counts["fp"] == errors.counts["FalsePos"]
    assert counts["tp"] == np.trace(confusions.counts)
    assert counts["tp"] + counts["fp"] == calibration.n_detections
    assert min(tables.per_detection["score"].to_pylist()) == 0.3
    assert errors.ap == pytest.approx(summary.metrics["AP50"])
    assert evaluator.worst_images(1, min_score=None)["image_id"].to_pylist() == [0]
    by_class = evaluator.per_class_metrics()
    assert (by_class["ap/cat"] + by_class["ap/dog"]) / 2 == pytest.approx(summary.stats[0])
    assert comparison.metrics["a"][0].as_py() == summary.stats[0]
    assert len(cells[2, 0].scores) == 1
    for name, ids in {"one": [0], "most": range(1, IMAGES)}.items():
        assert_same_summary(slices[name], gpucoco.evaluate(truth, results, Params(**settings, image_ids=ids)))
    assert evaluator.thresholds().per_class.drop_columns("met") == points.best_per_class
    assert set(evaluator.label_errors(min_score=None)["kind"].to_pylist()) == {"not labelled"}
    assert 0 < evaluator.lrp().metrics["oLRP"] < 0.3
    everything = evaluator.slice_table("width", n_bootstrap=8).to_pylist()[0]
    assert everything[summary.figures[0].name] == summary.stats[0] == pytest.approx(everything["whole_set"])
    by_id = {"ground_truth_id": evaluator.dataset.annotation_ids, "all": [1] * len(truth["annotations"])}
    assert_same_summary(evaluator.slice_by("all", metadata=by_id)[1], summary)
    for result in (summary, tables, points, calibration, slices, errors, confusions, comparison):
        assert result.plot().axes[0].has_data()
        assert "<td>" in result._repr_html_()


@crossed
def test_every_gate_and_report(protocol, iou_type, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    truth, results = cross_scene(protocol)
    cats = [result for result in results if result["category_id"] == 1]
    for name, content in {"gt": truth, "dt": results, "cats": cats}.items():
        Path(name).write_text(json.dumps(content))

    def command(line):
        status = main([*line.split(), "--protocol", protocol, "--iou-type", iou_type, "--json"])
        return status, json.loads(capsys.readouterr().out)

    status, printed = command("eval gt dt --report one.html --min-score 0.3 --require recall>0.9 --require precision<1")
    assert status == 0
    assert '"kind":"tp"' in Path("one.html").read_text()
    gates = " ".join(f"--require {name}>=0" for name, value in printed["metrics"].items() if value >= 0)
    assert command(f"eval gt dt {gates} --require f1>0.5")[0] == 0
    status, printed = command("eval gt dt --min-score 0.8 --require recall>0.9 --require f1>0.9 --require precision>0")
    assert (status, len(printed["failed"])) == (3, 2)

    assert command("compare gt cats dt --fail-on-drop --n-bootstrap 64")[0] == 0
    status, printed = command("compare gt dt cats --fail-on-drop --n-bootstrap 64 --report two.html")
    assert status == 3
    headline, lost = printed["failed"]
    assert headline.startswith(f"{next(iter(printed['metrics']))} fell")
    assert "'dog' fell" in lost
    assert '"kind":"tp"' in Path("two.html").read_text()


@pytest.mark.parametrize("protocol", ["crowdpose", "wholebody", "wholebody_foot"])
def test_a_pose_without_a_visible_keypoint_is_in_no_analysis(device, protocol, tmp_path):
    truth, results = cross_scene(protocol)
    params = Params(protocol=protocol, iou_type="keypoints", retain_iou=True, error_analysis=True)
    seen = []
    for given in (results, results[1:]):
        evaluator = StreamingEvaluator(truth, params, device=device)
        evaluator.update(given)
        tables = evaluator.tables(["per_image", "per_class", "missed"])
        evaluator.write_report(tmp_path / "report.html", results=given)
        page = (tmp_path / "report.html").read_text()
        ious = {cell: matrix.tolist() for cell, matrix in evaluator.retained_ious.items()}
        seen.append((tables, evaluator.error_types().counts, evaluator.confusion_matrix().counts.tolist(), ious, page))
    assert seen[0] == seen[1]
    first_pose = json.loads(page.split('"views":[[')[1].split("}")[0] + "}")
    assert first_pose["dots"].count("M") == len(params.sigmas)

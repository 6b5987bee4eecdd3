"""Plots, notebook display and the flat dict."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpucoco import InvalidConfig, Params, StreamingEvaluator, compare
from gpucoco.cli import main
from tests.analysis_scenes import fed
from tests.oracle import reference
from tests.picture_scenes import picture_scene
from tests.scenes import image_ids, scene
from tests.test_tables import expected_per_class

NAME = "<b>&$\\nope{$"


def results_of(truth, results):
    evaluator = fed(truth, results, Params(retain_iou=True, error_analysis=True))
    return {
        "summary": evaluator.snapshot(),
        "tables": evaluator.tables(),
        "slices": evaluator.slice_by({NAME: image_ids(truth)[:4], None: []}),
        "points": evaluator.operating_points(min_precision=0.1),
        "calibration": evaluator.calibration(),
        "errors": evaluator.error_types(),
        "confusions": evaluator.confusion_matrix(),
        "comparison": compare(evaluator, fed(truth, results[::3], evaluator.params), 8),
    }


def oddly_named():
    truth, results = scene(1)
    for category in truth["categories"]:
        category["name"] = f"{NAME}{category['id']}"
    for image in truth["images"]:
        image["file_name"] = NAME
    return truth, results


def test_names_stay_text_in_a_notebook():
    for kind, result in results_of(*oddly_named()).items():
        page = ElementTree.fromstring(f"<body>{result._repr_html_().replace('&ndash;', '-')}</body>")
        cells = [cell.text for cell in page.iter("td")]
        assert cells
        assert not page.findall(".//td/*")
        assert any(NAME in text for text in cells) == (kind not in ("summary", "calibration", "errors"))


@pytest.mark.parametrize("missing", ["nothing", "detections", "annotations"])
def test_everything_is_drawn(missing):
    pytest.importorskip("matplotlib")
    truth, results = oddly_named()
    truth["annotations"] *= missing != "annotations"
    for result in results_of(truth, results * (missing != "detections")).values():
        result.plot().savefig(io.BytesIO(), format="png", dpi=30)
        assert result._repr_html_()


def test_bars_have_the_references_figures():
    pytest.importorskip("matplotlib")
    truth, results = oddly_named()
    run = reference(truth, results)
    evaluator = fed(truth, results)
    (axes,) = evaluator.tables().plot().axes
    drawn = {label.get_text(): bar.get_width() for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}
    assert drawn == {row["category_name"]: row["ap"] for row in expected_per_class(run) if row["ap"] is not None}
    assert [bar.get_width() for bar in evaluator.snapshot().plot().axes[0].patches] == list(run.stats[run.stats >= 0])
    with pytest.raises(InvalidConfig, match="per_class"):
        evaluator.tables(["per_image"]).plot()


def test_a_plot_keeps_to_the_users_style_and_changes_no_setting():
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        for result in results_of(*scene(1)).values():
            assert result.plot().axes[0].get_facecolor() == (0, 0, 0, 1)
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_matplotlib_is_imported_late_and_pyplot_never():
    pytest.importorskip("matplotlib")
    program = """import sys, gpucoco
summary = gpucoco.StreamingEvaluator().snapshot()
summary._repr_html_()
assert "matplotlib" not in sys.modules
summary.plot()
assert "matplotlib.pyplot" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def test_the_flat_dict(device):
    truth, results = scene(1)
    for category in truth["categories"][:2]:
        category["name"] = "twin"
    expected = {}
    for row in expected_per_class(reference(truth, results)):
        name = row["category_name"].replace("twin", f"twin ({row['category_id']})")
        expected |= {f"{key}/{name}": value for key, value in row.items() if key[0] == "a" and value is not None}
    assert fed(truth, results, device=device).per_class_metrics() == expected


NOTEBOOK = """
import pyarrow
from IPython.core.interactiveshell import InteractiveShell
from tests.test_showing import NAME, fed, oddly_named

shown = InteractiveShell.instance().display_formatter.format
table = fed(*oddly_named()).worst_images()
for each in (table, table.sort_by("fp")):
    page = shown(each)[0]["text/html"]
    assert "<td>&lt;b&gt;&amp;" in page and NAME not in page
assert "text/html" not in shown(pyarrow.table({"theirs": [1]}))[0]
"""


def test_a_notebook_shows_only_our_arrow_tables_as_html(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=Path(__file__).parents[1], check=True)


def test_a_threshold_that_is_shown_gives_the_counts_that_are_shown(tmp_path, capsys):
    """Three digits would round the best threshold up, and cut to three it would take in the false positive."""
    truth = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "cat"}]}
    truth["annotations"] = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "area": 81}]
    found = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 0.456789123}
    results = [found, found | {"score": 0.4561}]
    gt, dt = tmp_path / "gt.json", tmp_path / "dt.json"
    gt.write_text(json.dumps(truth))
    dt.write_text(json.dumps(results))
    assert main(["compare", str(gt), str(dt), str(dt), "--n-bootstrap", "2"]) == 0
    assert "(a with scores from 0.4567, b with scores from 0.4567)" in capsys.readouterr().out
    assert main(["eval", str(gt), str(dt), "--thresholds"]) == 0
    assert "0.456789123" in capsys.readouterr().out.splitlines()[-1].split()
    points = fed(truth, results).operating_points()
    assert points._repr_html_().count("<td>0.456789123</td>") == 2
    pytest.importorskip("matplotlib")
    assert points.plot().get_suptitle().endswith("best F1 1.000, at 0.4567")


def test_keypoints_are_matched_by_oks(tmp_path, capsys):
    files = [str(tmp_path / name) for name in ("gt.json", "dt.json")]
    for path, content in zip(files, picture_scene(tmp_path, "keypoints", 3), strict=True):
        Path(path).write_text(json.dumps(content))
    assert main(["eval", *files, "--iou-type", "keypoints", "--lrp"]) == 0
    texts = capsys.readouterr().out.split("\n\n")[1:]
    evaluator = StreamingEvaluator(files[0], Params(iou_type="keypoints", error_analysis=True, lrp=True))
    evaluator.update(files[1])
    shown = [evaluator.operating_points(), evaluator.calibration(), evaluator.confusion_matrix()]
    texts += [
        pickle.loads(pickle.dumps(each))._repr_html_() for each in (*shown, evaluator.thresholds(), evaluator.lrp())
    ]
    assert all("at OKS 0.5" in text and "IoU" not in text for text in texts)
    pytest.importorskip("matplotlib")
    assert all("at OKS 0.5" in each.plot().get_suptitle() for each in shown)

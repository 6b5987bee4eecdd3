"""The HTML report."""

import html.parser
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("matplotlib")

from gpucoco import InvalidConfig, Params, StreamingEvaluator
from gpucoco.analysis.operating_points import shortened
from gpucoco.report import charts
from tests.analysis_scenes import fed
from tests.picture_scenes import picture_scene
from tests.scenes import scene
from tests.test_lvis import federated

HOSTILE = ["<script>alert(1)</script>", '"><img src=x>', "$\\frac{", "=1+1 &amp;", "猫 {title}"]


class Page(html.parser.HTMLParser):
    def __init__(self, evaluator, path, **options):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        evaluator.write_report(path / "report.html", **options)
        self.feed((path / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def says(self, words):
        return any(words in text for text in self.texts)


def test_a_full_report_keeps_names_as_text(device, tmp_path):
    truth, results = scene(0, "distinct", images=12)
    for category, name in zip(truth["categories"], HOSTILE, strict=True):
        category["name"] = name
    for image in truth["images"]:
        image["file_name"] = f"</td><iframe src='{image['id']}'>.png"
    evaluator = fed(
        truth, results, Params(error_analysis=True, area_ranges={"all": (0, 1e9), "<i>": (0, 999)}), device=device
    )
    page = Page(evaluator, tmp_path, title="</title><b>run")
    assert page.tags.count("svg") == 5
    assert page.tags.count("script") == 2  # These are the data and the controls.
    assert not {"img", "iframe", "b", "i", "link", "image"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert {*HOSTILE, "</title><b>run", "AP_<i>", f"{evaluator.snapshot().stats[0]:.3f}"} <= set(page.texts)
    assert page.texts.count("$\\frac{") > 1  # in a chart too
    assert page.says("</td><iframe src=")
    assert page.says(f"best F1 is {evaluator.operating_points().best['f1']:.3f}")


@pytest.mark.parametrize(
    ("make", "charts", "words"),
    [
        (lambda: StreamingEvaluator(), 0, "Nothing to score"),
        (lambda: fed(scene(0)[0], [], Params(error_analysis=True)), 4, "No detection is a true positive"),
        (lambda: fed(*scene(0, "logits"), Params(use_cats=False, iou_thresholds=[0.3])), 2, "not probabilities"),
        (lambda: fed(*scene(0, categories=45, objects=20), route="per batch"), 3, "AP per class"),
        (lambda: fed(*federated(0)), 3, "error_analysis=True"),
    ],
    ids=["empty", "no detections", "logits", "many classes", "lvis"],
)
def test_reports_of_other_evaluations(tmp_path, make, charts, words):
    page = Page(make(), tmp_path)
    assert page.tags.count("svg") == charts
    assert page.says(words)


@pytest.mark.parametrize(("count", "named"), [(1, 1), (17, 17), (100, 100), (101, 50)])
def test_the_chart_names_its_classes_or_the_best_and_worst(count, named):
    names = [f"class {position}." for position in range(count)]
    rows = [{"category_name": name, "ap": 1 - position / count} for position, name in enumerate(names)]
    chart = charts.as_svg(charts.class_ap, rows[::-1])
    assert [name for name in names if name in chart] == (names if count == named else names[:25] + names[-25:])


@pytest.mark.parametrize(("classes", "named"), [(100, 100), (101, 50)])
def test_the_report_names_its_classes_or_the_best_and_worst(tmp_path, classes, named):
    found = [{"image_id": 1, "category_id": id, "bbox": [0, 0, 9, 9], "score": 0.5} for id in range(1, classes + 1)]
    truth = {
        "images": [{"id": 1}],
        "categories": [{"id": record["category_id"], "name": "a"} for record in found],
        "annotations": [record | {"id": record["category_id"], "area": 81} for record in found],
    }
    assert Page(fed(truth, found[::2]), tmp_path).tags.count("li") == named


@pytest.mark.parametrize(
    ("threshold", "next_below", "short"),
    [
        (0.918972, 0.9, 0.918),
        (0.918972, 0.918, 0.9189),
        (0.99996, 0.99981, 0.9999),
        (-2.34567, -2.35, -2.346),
        (1.23456e-9, -np.inf, 1.23e-9),
        (0.1 + 0.2, 0.3, 0.1 + 0.2),
    ],
)
def test_a_threshold_is_cut_only_as_far_as_it_keeps_the_same_scores(threshold, next_below, short):
    assert shortened(threshold, next_below) == short


@pytest.mark.parametrize("squeeze", [lambda s: s, lambda s: 1 - s / 1e5, lambda s: 9 * s - 7], ids=["", "1", "logits"])
def test_every_threshold_shown_gives_the_figures_beside_it(tmp_path, squeeze):
    truth, results = scene(0, "distinct", images=12)
    rng = np.random.default_rng(0)
    evaluator = fed(truth, [record | {"score": squeeze(rng.random())} for record in results])
    evaluator.write_report(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    points = evaluator.operating_points()
    (shown,) = set(re.findall(r"scores from (-?\d[\d.e-]*\d)", text))
    (row,) = evaluator.operating_points(thresholds=[float(shown)]).curve.to_pylist()
    assert row == points.best | {"threshold": float(shown)}
    rows = re.findall(r'<tr data-class="(\d+)">.*<td>(-?\d[\d.e-]*)</td><td>\d+</td><td>\d+</td></tr>', text)
    assert len(rows) > 2
    for position, shown in rows:
        own = evaluator.operating_points(thresholds=[float(shown)]).curve_per_class.to_pylist()[int(position)]
        assert own == points.best_per_class.to_pylist()[int(position)] | {"threshold": float(shown)}


def test_keypoints_say_oks(tmp_path):
    truth, results = picture_scene(tmp_path, "keypoints", images=3)
    page = Page(fed(truth, results, Params(iou_type="keypoints", retain_iou=True, error_analysis=True)), tmp_path)
    assert page.says("OKS 0.5")
    assert not page.says("IoU")


def test_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for name in ("contents", "charts"):
        monkeypatch.delitem(sys.modules, f"gpucoco.report.{name}", raising=False)
        monkeypatch.delattr(f"gpucoco.report.{name}", raising=False)
    with pytest.raises(InvalidConfig, match="pip install matplotlib"):
        fed(*scene(0)).write_report(tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


def test_analysis_libraries_load_only_when_used():
    check = "import sys, gpucoco.cli; sys.exit(bool({'pyarrow', 'matplotlib', 'PIL', 'tabulate'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("reach", [0.0009, 0.0035, 0.035, 0.17, 0.9])
def test_the_numbers_on_an_axis_of_small_gains_do_not_overlap(reach):
    from gpucoco.report import charts

    def draw(figure):
        row = {"name": "a class with a long name", "difference": -reach / 2, "ci_lo": -reach, "ci_hi": reach / 9}
        charts.differences(figure, [row], "name")
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        assert len(boxes) > 1
        assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))

    charts.as_svg(draw)

"""The report in a real browser. These tests skip unless Playwright is installed and Chromium is on PATH."""

import shutil

import pytest

import gpucoco
from gpucoco import Params, synthetic
from tests.analysis_scenes import fed
from tests.picture_scenes import picture_scene
from tests.test_report import HOSTILE
from tests.test_report_pictures import IOU_TYPES, drawable, without_charts  # noqa: F401

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NOTHING = [[0, 0, 0]]
# This gives {image id: for each model, how many true positives, false positives and misses can be seen}.
DRAWN = """() => Object.fromEntries([...document.querySelectorAll("#images figure:not([hidden])")].map((figure) => [
    figure.dataset.image,
    [...figure.querySelectorAll("svg")].map((view) => ["tp", "fp", "miss"].map((kind) =>
        [...view.querySelectorAll(`g.${kind}`)].filter((shape) => shape.getBoundingClientRect().width > 0).length)),
]))"""


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that must raise no error, open no dialog, and load nothing but its own file."""
    page = browser.new_page()
    events = []
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request.url))
    yield page
    page.close()
    assert not events


def visit(page, folder):
    page.goto((folder / "report.html").as_uri())
    if (more := page.locator("#images ~ button")).is_visible():
        more.click()


def slide(page, position, model=0):
    """Moves a slider, and returns its threshold."""
    page.locator("input[type=range]").nth(model).fill(str(position))
    return page.evaluate(f"data.models[{model}].thresholds[{position}]")


def counts_in(evaluator, threshold):
    rows = evaluator.tables(["per_image"], min_score=threshold).per_image.to_pylist()
    return {str(row["image_id"]): [row[f"{kind}_at_50"] for kind in ("tp", "fp", "fn")] for row in rows}


def assert_totals(page, row):
    assert page.inner_text("output").startswith(f"{row['tp']:,} found · {row['fp']:,} false · {row['fn']:,} missed")


@pytest.mark.parametrize("iou_type", IOU_TYPES)
def test_what_is_drawn_agrees_with_the_tables(page, tmp_path, iou_type):
    truth, results = picture_scene(tmp_path, iou_type)
    evaluator = drawable(truth, results, iou_type)
    evaluator.write_report(tmp_path / "report.html", images=tmp_path, results=results)
    visit(page, tmp_path)
    assert_totals(page, evaluator.operating_points().best)
    worst = list(map(str, evaluator.worst_images(24)["image_id"].to_pylist()))
    for position in (0, 17, 40, 55, 68, 81, 93, 100):  # Scores have two decimals, so some equal each threshold.
        threshold = slide(page, position)
        counts = counts_in(evaluator, threshold)
        assert page.evaluate(DRAWN) == {id: [counts[id]] for id in worst}
        assert_totals(page, evaluator.operating_points(thresholds=[threshold]).curve.to_pylist()[0])
        captions = page.locator("#background figure:visible .tally").all_inner_texts()
        assert all(float(caption.split()[-1]) >= threshold for caption in captions)
    page.click("button:text('Reset')")
    assert_totals(page, evaluator.operating_points().best)


def test_the_class_filter_and_the_switches(page, tmp_path):
    truth, results = picture_scene(tmp_path)
    for category, name in zip(truth["categories"], [*HOSTILE, "</script><!--"], strict=True):
        category["name"] = name
    truth["images"][0]["file_name"] = "</script><img src=x onerror=alert(1)>"
    evaluator = drawable(truth, results)
    evaluator.write_report(tmp_path / "report.html", images=tmp_path)
    visit(page, tmp_path)
    worst = list(page.evaluate(DRAWN))
    threshold = slide(page, 30)
    for category in truth["categories"]:
        page.select_option("#class", label=category["name"])
        alone = fed(truth, results, Params(category_ids=[category["id"]]))
        counts = counts_in(alone, threshold)
        assert dict.fromkeys(worst, NOTHING) | page.evaluate(DRAWN) == {id: [counts[id]] for id in worst}
        assert_totals(page, alone.operating_points(thresholds=[threshold]).curve.to_pylist()[0])
        assert page.locator("tr[data-class]:visible td:nth-child(2)").all_inner_texts() == [category["name"]]
        assert all(category["name"] in text for text in page.locator(".crops .tally:visible").all_inner_texts())
    page.select_option("#class", label="All classes")
    assert truth["images"][0]["file_name"] in page.locator("figcaption").all_text_contents()
    assert not page.locator("img").count()
    page.uncheck("input[value=fp]")
    assert not any(fp for ((_, fp, _),) in page.evaluate(DRAWN).values())
    figure = page.locator("figure").first
    width = figure.bounding_box()["width"]
    figure.click()
    assert figure.bounding_box()["width"] > 2 * width


def test_as_many_classes_as_lvis_has(page, tmp_path):
    shape = synthetic.Shape(images=200, categories=1203, objects_per_image=12, detections_per_image=40)
    truth, results = synthetic.generate(shape)
    evaluator = drawable(synthetic.as_annotation_file(shape, truth, results), synthetic.as_detections(results))
    evaluator.write_report(tmp_path / "report.html")
    visit(page, tmp_path)
    assert page.locator("#class option").count() == 1204
    threshold = slide(page, 35)
    counts = counts_in(evaluator, threshold)
    assert page.evaluate(DRAWN) == {
        str(id): [counts[str(id)]] for id in evaluator.worst_images(24)["image_id"].to_pylist()
    }
    rows = evaluator.operating_points(thresholds=[threshold]).curve_per_class.to_pylist()
    for row in (rows[0], rows[-1]):
        page.select_option("#class", label=row["category_name"])
        assert_totals(page, row)


def test_each_model_of_a_comparison_has_its_slider(page, tmp_path):
    a, b = (drawable(*picture_scene(tmp_path, sloppiness=sloppiness)) for sloppiness in (1, 3))
    gpucoco.compare(a, b, 20).write_report(tmp_path / "report.html", a, b, images=tmp_path)
    visit(page, tmp_path)
    drawn = page.evaluate(DRAWN)
    counts = counts_in(a, "best"), counts_in(b, "best")
    assert set(drawn) == {id for id in counts[0] if sum(counts[1][id][1:]) > sum(counts[0][id][1:])} != set()
    counts = counts_in(a, slide(page, 20, 0)), counts_in(b, slide(page, 75, 1))
    assert page.evaluate(DRAWN) == {id: [counts[0][id], counts[1][id]] for id in drawn}

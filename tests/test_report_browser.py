"""The report in a real browser. These tests skip unless Playwright is installed and Chromium is on PATH."""

import csv
import io
import re
import shutil

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, synthetic
from gpucoco.analyses import cells_in_order
from tests.analysis_scenes import as_batch, fed
from tests.label_map_scenes import CATEGORIES, panoptic_scene
from tests.picture_scenes import picture_scene
from tests.test_report import HOSTILE
from tests.test_report_pictures import IOU_TYPES, drawable, without_charts  # noqa: F401

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
ERROR_GALLERIES = {"wrong_class": "Cls", "wrong_place": "Loc", "duplicate": "Dupe", "background": "Bkg"}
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
    page.on(
        "request", lambda request: re.search("/report.html$|^blob:|^data:", request.url) or events.append(request.url)
    )
    yield page
    page.close()
    assert not events


def visit(page, folder):
    page.goto((folder / "report.html").as_uri())
    if (more := page.locator("#images ~ button")).is_visible():
        more.click()


def slide(page, position, model=0):
    """Moves a slider, and returns the threshold that it shows."""
    page.locator("input[type=range]").nth(model).fill(str(position))
    return float(page.locator(".slider b").nth(model).inner_text())


def counts_in(evaluator, threshold):
    rows = evaluator.tables(["per_image"], min_score=threshold).per_image.to_pylist()
    return {str(row["image_id"]): [row[f"{kind}_at_50"] for kind in ("tp", "fp", "fn")] for row in rows}


def counted(page, gallery):
    counts = page.locator(f"#count-{gallery}").all_inner_texts()
    return int(counts[0].split()[0].replace(",", "")) if counts else 0


def assert_counted(page, evaluator, min_score, category_id=None):
    rows = evaluator.tables(["per_detection"], min_score=min_score).per_detection.to_pylist()
    types = [row["error_type"] for row in rows if category_id in (None, row["category_id"])]
    assert [counted(page, key) for key in ERROR_GALLERIES] == [*map(types.count, ERROR_GALLERIES.values())]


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
        assert_counted(page, evaluator, threshold, category["id"])
        assert counted(page, "missed") == sum(missed for *_, missed in counts.values())
    page.select_option("#class", label="All classes")
    assert truth["images"][0]["file_name"] in page.locator("figcaption").all_text_contents()
    assert not page.locator("img").count()
    page.uncheck("input[value=fp]")
    assert not any(fp for ((_, fp, _),) in page.evaluate(DRAWN).values())
    figure = page.locator("figure").first
    width = figure.bounding_box()["width"]
    for action, is_large in (
        (figure.locator("svg").click, True),
        (lambda: page.keyboard.press("Escape"), False),
        (lambda: figure.press(" "), True),
        (lambda: figure.press("Enter"), False),
        (lambda: figure.locator("figcaption").click(click_count=3), False),
    ):
        action()
        assert (figure.bounding_box()["width"] > 2 * width) == is_large
    assert page.evaluate("getSelection().toString()").strip() == figure.locator("figcaption").inner_text()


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


def test_three_models_are_ranked_and_drawn_side_by_side(page, tmp_path):
    models = {f"<b>{level}": drawable(*picture_scene(tmp_path, sloppiness=level)) for level in (2, 3, 1)}
    comparisons = gpucoco.compare_all(models, n_bootstrap=20)
    comparisons.write_report(tmp_path / "report.html", models, images=tmp_path)
    visit(page, tmp_path)
    ranking = page.locator("section", has_text="Ranking").locator("td:nth-child(-n + 2)").all_inner_texts()
    assert ranking == ["C", "<b>1", "A", "<b>2", "B", "<b>3"]
    worse = {str(id) for each in comparisons.values() for id in each.worse_images["image_id"].to_pylist()}
    counts = [counts_in(model, slide(page, 20 + 25 * number, number)) for number, model in enumerate(models.values())]
    assert page.evaluate(DRAWN) == {id: [own[id] for own in counts] for id in worse} != {}
    figures = page.locator("section", has_text="Figures: C against A").locator("td").all_inner_texts()
    assert figures[3] == f"{comparisons['<b>1'].metrics['difference'][0].as_py():+.4f}"
    for wrong, results in (({"<b>1": models["<b>1"]}, None), (models, {"other": []})):
        with pytest.raises(gpucoco.InvalidConfig, match="models"):
            comparisons.write_report(tmp_path / "report.html", wrong, results=results)


def test_models_without_a_dataset_may_differ_in_their_classes_and_their_order_of_images(page, tmp_path):
    truth, results = picture_scene(tmp_path, images=6)
    worse = picture_scene(tmp_path, images=6, sloppiness=3)[1]
    stray = results[0] | {"category_id": 0, "score": 1.0}
    a, b = (gpucoco.StreamingEvaluator(None, Params(retain_iou=True)) for _ in range(2))
    a.update(*as_batch(truth, [*results, stray], [1, 2, 3, 4, 5, 6]))
    b.update(*as_batch(truth, worse, [1, 2, 3, 4, 5, 6]))
    backwards = cells_in_order(b.snapshot_with_cells()[1]._matches, {id: id - 1 for id in range(6, 0, -1)})
    gpucoco.compare(a, backwards, 5).write_report(tmp_path / "report.html", a, backwards)
    visit(page, tmp_path)
    counts = counts_in(a, "best"), counts_in(b, "best")
    drawn = page.evaluate(DRAWN)
    assert drawn == {id: [counts[0][id], counts[1][id]] for id in drawn} != {}
    page.select_option("#class", label="0")
    assert [text[:17] for text in page.locator("output").all_inner_texts()] == [
        "0 found · 1 false",
        "0 found · 0 false",
    ]


def test_each_class_may_have_its_own_threshold(page, tmp_path):
    truth, results = picture_scene(tmp_path)
    evaluator = drawable(truth, results)
    floors = dict(zip((each["name"] for each in truth["categories"]), (0.1, 0.8, None, 0.5, 0.62, 0.3), strict=True))
    evaluator.write_report(tmp_path / "report.html", min_score=floors)
    visit(page, tmp_path)
    for position in (0, 55):
        threshold = slide(page, position)
        raised = {name: floor and max(floor, threshold) for name, floor in floors.items()}
        counts = counts_in(evaluator, raised)
        drawn = page.evaluate(DRAWN)
        assert drawn == {id: [counts[id]] for id in drawn} != {}
        assert "{} found · {} false · {} missed".format(*np.sum([*counts.values()], 0)) in page.inner_text("output")
        assert_counted(page, evaluator, raised)


def one_image(objects, guesses):
    """Objects are a left edge and a category, and guesses have a score too."""
    truth = {
        "images": [{"id": 1, "file_name": "=1+1.png", "width": 640, "height": 480}],
        "categories": [{"id": 1, "name": "chair"}, {"id": 2, "name": "@sofa"}],
        "annotations": [
            {"id": 70 + n, "image_id": 1, "category_id": category, "bbox": [x, 90, 40, 40], "area": 1600}
            for n, (x, category) in enumerate(objects)
        ],
    }
    found = [{"image_id": 1, "category_id": id, "bbox": [x, 90, 40, 40], "score": score} for x, id, score in guesses]
    return drawable(truth, found)


def test_scores_near_1_are_told_apart_and_a_second_guess_is_a_confusion(page, tmp_path):
    evaluator = one_image([(0, 1), (300, 1)], [(0, 1, 0.99996), (0, 2, 0.99951), (300, 1, 0.9991234)])
    evaluator.write_report(tmp_path / "report.html")
    visit(page, tmp_path)
    assert page.inner_text(".slider b") == "0.999"
    assert page.inner_text("#wrong_class .tally") == "@sofa 0.9995, labelled chair"
    assert page.inner_text("h3:has(#count-confusion-0)").startswith("chair detected as @sofa")
    assert counted(page, "confusion-0") == 1
    last = int(page.get_attribute("input[type=range]", "max"))
    assert [slide(page, position) for position in (last, last - 1)] == [1, 0.99999]
    assert counted(page, "confusion-0") == counted(page, "wrong_class") == 0


def test_every_label_error_is_listed_and_saved(page, tmp_path):
    truth, results = picture_scene(tmp_path, images=150)
    truth["annotations"] = truth["annotations"][::3]
    for annotation in truth["annotations"][::4]:
        annotation["category_id"] = annotation["category_id"] % 6 + 1
    for image in truth["images"]:
        image["file_name"] = f"=<b>{image['id']}"
    evaluator = drawable(truth, results)
    evaluator.write_report(tmp_path / "report.html", max_mb=0.2)
    visit(page, tmp_path)
    suspects = evaluator.label_errors().to_pylist()
    assert len(suspects) > 200
    assert sum(counted(page, f"label-{kind}") for kind in range(3)) == len(suspects)
    assert "left out to keep the report within 0.2 MB" in page.locator(".left-out").first.inner_text()
    page.click("#label-errors .more")
    listed = [page.locator(f"#label-errors td:nth-child({n})").all_inner_texts() for n in (1, 2, 5)]
    dash = "\N{EN DASH}"
    assert [*zip(*listed, strict=True)] == [
        (row["kind"], row["file_name"], str(row["ground_truth_id"] or dash)) for row in suspects
    ]
    page.select_option("#class", label="star")
    stars = [row for row in suspects if "star" in (row["category_name"], row["suggested_category_name"])]
    assert page.locator("#label-errors tbody tr").count() == len(stars)
    with page.expect_download() as download:
        page.click("#save-csv")
    download.value.save_as(tmp_path / "saved.csv")
    text = (tmp_path / "saved.csv").read_text("utf-8")
    saved = [(row["file_name"], row["ground_truth_id"]) for row in csv.DictReader(io.StringIO(text))]
    assert saved == [("'" + row["file_name"], str(row["ground_truth_id"] or "")) for row in suspects]
    page.click("#copy-csv")
    page.wait_for_selector("#copy-csv:text('Copied')")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.press("textarea", "ControlOrMeta+v")
    assert page.input_value("textarea") == text


def test_names_do_not_pile_up(page, tmp_path):
    lefts = range(0, 600, 9)
    one_image([(x, 1) for x in lefts], [(x + 3, 1, 0.5) for x in lefts[::2]]).write_report(tmp_path / "report.html")
    visit(page, tmp_path)
    named = []
    for _ in ("small", "large"):
        boxes = "(all) => all.map((name) => name.getBBox()).map((b) => [b.x, b.y, b.x + b.width, b.y + b.height])"
        low, high = np.hsplit(np.array(page.eval_on_selector_all("#images text", boxes)), 2)
        overlaps = (np.minimum(high, high[:, None]) - np.maximum(low, low[:, None]) > 1).all(axis=2)
        assert overlaps.sum() == len(low)
        named.append(len(low))
        page.locator("#images figure").press(" ")
    assert 4 < named[0] < named[1]


def test_the_reports_on_label_maps_have_no_controls_and_fit_a_phone(page, tmp_path):
    semantic = gpucoco.SemanticEvaluator(len(HOSTILE), class_names=HOSTILE)
    semantic.update(*np.random.default_rng(0).integers(len(HOSTILE), size=(2, 3, 8, 8)))
    panoptic = gpucoco.PanopticEvaluator(CATEGORIES)
    panoptic.update(*panoptic_scene(1))
    page.set_viewport_size({"width": 390, "height": 800})
    for source in (semantic, panoptic, gpucoco.compare(semantic, semantic, 5)):
        source.write_report(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("h2").last.inner_text() == "Classes"
        assert not page.locator("#controls").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390

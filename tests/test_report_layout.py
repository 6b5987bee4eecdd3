"""The report on paper, on a phone and in the dark, in a real browser."""

import base64
import re
import shutil
import subprocess

import pytest

import gpucoco
from gpucoco import Params
from tests.analysis_scenes import fed
from tests.picture_scenes import picture_scene
from tests.test_report_browser import browser, page  # noqa: F401
from tests.test_report_pictures import drawable

# ruff: noqa: F811
NAMES = "evaluation", "comparison", "three"
PHONE = {"width": 390, "height": 844}
A4 = {"width": 703, "height": 1032}  # Within the margins, in CSS pixels.
# This gives the elements that reach beyond the page's right edge, or beyond a box that scrolls or clips.
CUT_OFF = """() => [...document.querySelectorAll("html, main *:not(svg *, select, input)")].filter((node) =>
    node.clientWidth && (node.scrollWidth > node.clientWidth + 1 ||
        (node.matches(".rows") && node.scrollHeight > node.clientHeight + 1)))
    .map((node) => node.className || node.tagName)"""
TEXT_PIXELS = """(texts) => texts.map((text) => {
    const { a, b } = text.getScreenCTM();
    return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
})"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """An evaluation with 84 classes, long names and more columns than usual, and comparisons of two and three."""
    folder = tmp_path_factory.mktemp("reports")
    truth, results = picture_scene(folder, images=42)
    a, b = drawable(truth, results), drawable(*picture_scene(folder, images=42, sloppiness=3))
    for name in NAMES:
        (folder / name).mkdir()
    gpucoco.compare(a, b, 20).write_report(folder / "comparison/report.html", a, b, images=folder)
    models = {"old": a, "sloppy": b, "nearly old": drawable(truth, results[3:])}
    gpucoco.compare_all(models, n_bootstrap=20).write_report(folder / "three/report.html", models, images=folder)
    for record in (*truth["annotations"], *results):
        record["category_id"] += 6 * (record["image_id"] % 14)
    truth["categories"] = [{"id": id, "name": f"a_long_name_of_class_{id}"} for id in range(1, 85)]
    ranges = {"all": (0, 1e9), **{f"range{n}": (1000 * n, 1e9) for n in range(5)}}
    evaluator = fed(truth, results, Params(retain_iou=True, error_analysis=True, area_ranges=ranges))
    evaluator.write_report(folder / "evaluation/report.html", images=folder)
    return {name: (folder / name / "report.html").as_uri() for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost_on_a4(page, reports, name):
    page.set_viewport_size(A4)
    page.goto(reports[name])
    assert page.locator("#images figure:visible").count() == 8
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(CUT_OFF) == []
    assert page.locator("#images figure:visible").count() == page.locator("#images figure").count() > 8
    assert min(page.eval_on_selector_all("section > svg text", TEXT_PIXELS)) > 7
    assert page.evaluate("getComputedStyle(document.querySelector('td')).printColorAdjust") == "exact"


def assert_printed(pdf, headings, pictures):
    if not shutil.which("pdftotext"):
        pytest.skip("there is no pdftotext on PATH")
    printed = subprocess.check_output(["pdftotext", "-layout", pdf, "-"], encoding="utf-8")
    assert {"AR100", "Detections", *" ".join(headings).split()} <= set(printed.split())
    assert len(re.findall(r"\d found · \d+ false", printed)) == 1 + pictures


def test_the_printed_file_has_every_heading_and_picture(page, reports, tmp_path):
    page.goto(reports["evaluation"])
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    assert_printed(
        tmp_path / "report.pdf", page.locator("th").all_inner_texts(), page.locator("#images figure").count()
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_phone_has_legible_charts_and_enlarges_a_picture(page, reports, name):
    page.set_viewport_size(PHONE)
    page.goto(reports[name])
    assert set(page.evaluate(CUT_OFF)) <= {"rows"}  # A table scrolls.
    assert min(page.eval_on_selector_all("section > svg text", TEXT_PIXELS)) >= 9
    assert min(page.eval_on_selector_all("#images figure:not([hidden]) text", TEXT_PIXELS)) >= 11
    for gallery in ("#images", ".crops")[: 1 + (name == "evaluation")]:
        picture = page.locator(f"{gallery} svg:visible").first
        width = picture.bounding_box()["width"]
        picture.click()
        assert picture.bounding_box()["width"] > 1.9 * width
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_on_a_phone_both_sliders_stay_in_view_with_both_models_pictures(page, reports):
    page.set_viewport_size(PHONE)
    page.goto(reports["comparison"])
    figure = page.locator("#images figure").nth(5)
    figure.evaluate("(node) => node.scrollIntoView()")
    sliders, pictures = page.locator("#sliders").bounding_box(), figure.bounding_box()
    assert page.locator("#sliders input").count() == 2
    assert sliders["y"] == pytest.approx(0, abs=1)
    assert sliders["height"] <= pictures["y"] <= PHONE["height"] - pictures["height"]


def test_every_card_says_which_controls_it_follows(page, reports):
    for report in reports.values():
        page.goto(report)
        cards = page.locator("section:has(svg, table, li)")
        before = cards.all_inner_texts()
        page.locator("input[type=range]").first.fill("5")
        slid = cards.all_inner_texts()
        page.select_option("#class", index=1)
        for first, second, third in zip(before, slid, cards.all_inner_texts(), strict=True):
            follows = first != second, second != third
            words = {(True, True): "the score and the class", (False, True): "the class, not the score"}
            assert f"Follows {words.get(follows, 'neither')}" in first


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_in_either_theme(page, reports, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(reports["evaluation"])

    def lightness(selector, name):
        color = page.eval_on_selector(selector, "(node, name) => getComputedStyle(node)[name]", name)
        return sum(map(int, re.findall(r"\d+", color)[:3])) / 765

    card = lightness("section", "backgroundColor")
    assert (card < 0.2) == (scheme == "dark")
    for selector, name in (("td", "color"), ("section p", "color"), ("section > svg text", "fill")):
        assert abs(lightness(selector, name) - card) > 0.5


@pytest.fixture(scope="module")
def firefox():
    """Playwright drives only a Firefox of its own, so Selenium drives this one. Neither downloads anything."""
    program, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (program and driver):
        pytest.skip("Firefox and geckodriver are not both on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    options.binary_location = program
    options.enable_bidi = True  # A window cannot be as narrow as a phone, but a viewport can.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as firefox:
        yield firefox


def test_firefox_prints_every_heading_and_picture(firefox, reports, tmp_path):
    from selenium.webdriver.common.print_page_options import PrintOptions

    firefox.get(reports["evaluation"])
    options = PrintOptions()
    options.set_page_size(PrintOptions.A4)
    options.shrink_to_fit = False
    (tmp_path / "report.pdf").write_bytes(base64.b64decode(firefox.print_page(options)))
    headings = firefox.execute_script("return [...document.querySelectorAll('th')].map((th) => th.textContent)")
    assert_printed(tmp_path / "report.pdf", headings, len(firefox.find_elements("css selector", "#images figure")))


@pytest.mark.parametrize("name", NAMES)
def test_firefox_at_a_phones_width(firefox, reports, name):
    firefox.browsing_context.set_viewport(context=firefox.current_window_handle, viewport=PHONE)
    firefox.get(reports[name])
    assert set(firefox.execute_script(f"return ({CUT_OFF})()")) <= {"rows"}
    texts = "[...document.querySelectorAll('section > svg text')]"
    assert min(firefox.execute_script(f"return ({TEXT_PIXELS})({texts})")) >= 8.5  # A scroll bar takes 12 px.
    picture = firefox.find_element("css selector", "#images svg")
    width = picture.rect["width"]
    picture.click()
    assert picture.rect["width"] > 1.9 * width
    assert firefox.execute_script("return document.getElementById('sliders').getBoundingClientRect().top") == 0

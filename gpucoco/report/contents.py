"""The cards of the report on one evaluation, and of that on several models."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from gpucoco.analysis.arrow import ArrowTable, cell_text, make_table
from gpucoco.analysis.calibration import NotProbabilities, calibrate
from gpucoco.analysis.errors import count_confusions, weigh_errors
from gpucoco.analysis.label_errors import find_label_errors
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.outcomes import classes_of
from gpucoco.analysis.tables import greatest_rows, image_outcomes, per_class
from gpucoco.data.ids import Id
from gpucoco.instances.curves import Curves
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary, curves_of
from gpucoco.profiling import stage
from gpucoco.report import charts
from gpucoco.report.charts import as_svg
from gpucoco.report.galleries import Crops, whole_images
from gpucoco.report.page import FOLLOWS_CLASS, FOLLOWS_NEITHER, Markup, Page, defined_figures, table
from gpucoco.report.photos import with_file_names
from gpucoco.report.shapes import Results
from gpucoco.report.slider import Slider
from gpucoco.report.suspects import Suspects

WORST_IMAGES = 25
_WORSE_IMAGES = 100
CONFUSED_CLASSES = 8
_CALIBRATED_FROM = 0.05
_COMPARED_CLASSES = 16
_IMAGE_HEADINGS = {"n_gt": "Objects", "tp": "Found", "fp": "False positives", "fn": "Missed"}
_IMAGE_HEADINGS |= {"fp_a": "False in A", "fp_b": "False in {}", "fn_a": "Missed by A", "fn_b": "Missed by {}"}
_IMAGE_HEADINGS |= {"pixels": "Pixels", "wrong": "Wrong", "wrong_a": "Wrong in A", "wrong_b": "Wrong in {}"}


@stage("report")
def write_evaluation(page: Page, matches: Matches, results: Results | None, min_score: MinScore) -> None:
    slider = page.add_model(matches, results, min_score, "")
    curves = curves_of(matches)
    classes = make_table(per_class(matches, curves)).to_pylist()
    best_f1 = slider.points.best_per_class["f1"].to_pylist()
    for position, threshold in enumerate(slider.best_per_class()):
        best = {"best_threshold": None if threshold is None else repr(threshold), "best_f1": best_f1[position]}
        classes[position] |= {"position": position, **best}
    for row, floor in zip(classes, slider.floor_texts(), strict=False):
        row["own_threshold"] = floor
    if ranked := sorted((row for row in classes if row["ap"] is not None), key=lambda row: -row["ap"]):
        kept = f"At {matches.spec.geometry.similarity_name} {slider.points.iou:g}, with {slider}"
        images = image_outcomes(from_score(matches, min_score)) | {"position": matches.scored_images}
        worst = greatest_rows(images, images["fp"] + images["fn"], max(WORST_IMAGES, page.pictures * len(page.shapes)))
        positions = worst["position"].to_pylist()
        if page.shapes:
            note = f"{kept}, these had the most false positives and misses. {page.album.remarks()}"
            pictured = positions[: page.pictures]
            page.add_galleries("Worst images", note, [whole_images(page.shapes, pictured)] if pictured else [])
            _add_label_errors(page, matches, slider)
            _add_crops(page, matches, slider)
        _add_charts(page, matches, curves, slider, kept)
        note = f"The mean over {matches.spec.geometry.similarity_name} thresholds, for the classes that have objects."
        add_class_bars(page, ranked, "AP", note)
        note = f"{kept}: those with the most false positives and misses."
        page.add_card(
            "Images", note, image_table(worst, map(page.files.name, positions)), follows=FOLLOWS_NEITHER, wide=True
        )
        listed = _class_table([*ranked[::-1], *(row for row in classes if row["ap"] is None)])
        page.add_card("Classes", "Worst first.", listed, follows=FOLLOWS_CLASS, wide=True)
        _explain_lack_of_pictures(page)
    else:
        page.sliders.clear()
        page.add_card("Nothing to score", "These images have no objects that count.")
    facts = [*_facts(matches), f"{len(classes):,} classes"]
    facts += [f"{sum(row[n] for row in classes):,} {what}" for n, what in (("n_gt", "objects"), ("n_dt", "detections"))]
    figures = defined_figures(Summary(matches.spec, curves, matches.backend.device))
    page.write("Evaluation report", facts, figures)


def _facts(matches: Matches) -> list[str]:
    spec = matches.spec
    return [f"{spec.protocol.name.upper()} {spec.params.iou_type}", f"{len(matches.scored_images):,} images"]


def _explain_lack_of_pictures(page: Page) -> None:
    if page.pictures and len(page.shapes) < len(page.sliders):
        page.add_card("Pictures", "These need Params(retain_iou=True), or --retain-iou.", wide=True)


def _add_label_errors(page: Page, matches: Matches, slider: Slider) -> None:
    best = slider.points.best["threshold"]
    if best is None or not page.shapes[0].gts["has_box"].all():
        return
    found = make_table(find_label_errors(with_file_names(matches, page.file_names), best))
    among = f"false positives with scores from {slider.short(best)!r}, where F1 is best"
    if not len(found):
        page.add_card("Likely label errors", f"None of the {among}, points to one.", wide=True)
        return
    suspects = Suspects(page.shapes[0], found)
    page.label_errors = suspects.for_script()
    note = f"Suspects among the {among}. Red is the detection, and blue the annotation that may be wrong."
    page.add_galleries("Likely label errors", note, [*suspects.galleries()], suspects.as_html(), FOLLOWS_CLASS)


def _add_crops(page: Page, matches: Matches, slider: Slider) -> None:
    crops = Crops(page.shapes[0], slider)
    chosen = f"The examples were chosen with {slider}."
    if not matches.spec.params.error_analysis:
        page.add_galleries("Mistakes", chosen, [*crops.misses()])
        return
    note = f"Red is the detection, and blue the labelled object that it is about. {chosen}"
    page.add_galleries("Mistakes by type", note, [*crops.error_types(), *crops.misses()])
    note = f"The errors of the wrong class, by pair of classes. The pairs were chosen with {slider}."
    page.add_galleries("Commonest confusions", note, [*crops.confusions()])


def _add_charts(page: Page, matches: Matches, curves: Curves, slider: Slider, kept: str) -> None:
    def add(heading: str, note: str, chart: str) -> None:
        page.add_card(heading, note, chart, follows=FOLLOWS_NEITHER if chart else "")

    spec, points = matches.spec, slider.points
    similarity = spec.geometry.similarity_name
    ap = [terms.mean() for terms in curves.ap_terms()[spec.main_area]]
    precision = curves.precision()[spec.main_area].mean(axis=-1)
    chart = as_svg(charts.precision_recall, spec.params, precision, ap, similarity)
    add("Precision and recall", f"The mean over classes, at each {similarity} threshold.", chart)
    best = points.best
    note = f"No detection is a true positive at {similarity} {points.iou:g}."
    if best["threshold"] is not None:
        note = (
            f"At {similarity} {points.iou:g} the best F1 is {best['f1']:.3f}, with scores from "
            f"{slider.short(best['threshold'])!r}: precision {best['precision']:.3f}, recall {best['recall']:.3f}."
        )
    add("Score threshold", note, as_svg(charts.f1, points))
    add("Reliability", *_reliability(matches))
    if spec.params.error_analysis:
        note = (
            "What each of TIDE's error types costs on its own, at all scores. TIDE also counts ignored detections, "
            "and calls an object missed only if no error of class or location explains it."
        )
        add("Error types", note, as_svg(charts.error_costs, weigh_errors(matches), similarity))
        cut = f" Of the classes, the {CONFUSED_CLASSES} most confused or else commonest." * (
            len(curves.category_ids) > CONFUSED_CLASSES
        )
        note = f"{kept}.{cut} Only an object's best-scoring detection counts for it. Any other counts as background."
        add(
            "Confusions",
            note,
            as_svg(
                charts.confusions,
                count_confusions(matches, slider.start if slider.floors is None else slider.floors),
                CONFUSED_CLASSES,
            ),
        )
    elif spec.params.use_cats:
        add("Error types and confusions", "These need Params(error_analysis=True), or --error-analysis.", "")


def add_class_bars(page: Page, ranked: Sequence[dict[str, Any]], figure: str, note: str) -> None:
    """The bars are HTML, so that they fall into as many columns as the screen or the paper has room for."""
    column = figure.lower()

    def bars(rows: Sequence[dict[str, Any]]) -> str:
        items = (f"<li><span>{escape(row['category_name'])}</span>{with_bar(row[column])}</li>" for row in rows)
        return f'<ul class="bars">{"".join(items)}</ul>'

    content = bars(ranked)
    if len(ranked) > charts.MOST_BARS:
        ends = charts.BARS_PER_COLUMN
        content = as_svg(charts.all_classes, [row[column] for row in ranked], figure)
        content += f"<h3>The best {ends}</h3>{bars(ranked[:ends])}<h3>The worst {ends}</h3>{bars(ranked[-ends:])}"
    is_wide = len(ranked) > charts.BARS_PER_COLUMN or not page.sliders  # Without sliders it has no neighbour.
    page.add_card(f"{figure} per class", note, content, follows=FOLLOWS_NEITHER, wide=is_wide)


def _reliability(matches: Matches) -> tuple[str, str]:
    """The card's note and chart."""
    try:
        calibration = calibrate(matches, min_score=_CALIBRATED_FROM)
    except NotProbabilities:
        return "The scores are not probabilities, so they have no calibration.", ""
    if not calibration.effective_n_bins:
        return "There are too few distinct scores to measure calibration.", ""
    counted = f"the {calibration.n_detections:,} true and false positives that score {_CALIBRATED_FROM} or more"
    note = f"ECE {calibration.ece:.3f}, MCE {calibration.mce:.3f}, over {counted}."
    return note, as_svg(charts.reliability, calibration)


def image_table(images: ArrowTable, file_names: Iterable[str | None] | None = None, letter: str = "B") -> str:
    """The `file_names` are by default the table's own. `letter` names the model that is compared with A."""
    headings = {
        name: heading.format(letter) for name, heading in _IMAGE_HEADINGS.items() if name in images.column_names
    }
    named = zip(images.to_pylist(), file_names or images["file_name"].to_pylist(), strict=True)
    rows = ([str(row["image_id"]), name, *map(row.get, headings)] for row, name in named)
    return table(["Image", "File", *headings.values()], rows)


def with_bar(ap: float | None) -> Markup | None:
    return None if ap is None else Markup(f'<span class="bar" style="--part:{ap:.1%}"></span>{ap:.3f}')


def _class_table(classes: list[dict[str, Any]]) -> str:
    others = [name for name in classes[0] if name.startswith("ap") and name != "ap"]
    recall = [name for name in classes[0] if name.startswith("ar_max_")][-1]
    headings = {name: "AP" + name[2:].lstrip("_") for name in others} | {recall: "AR" + recall.removeprefix("ar_max_")}
    headings |= {"best_f1": "Best F1", "best_threshold": "at score"}
    headings |= {"own_threshold": "Own threshold"} if "own_threshold" in classes[0] else {}
    headings |= {"n_gt": "Objects", "n_dt": "Detections"}
    return table(
        ["Id", "Class", "AP", *headings.values()],
        (
            [str(row["category_id"]), row["category_name"], with_bar(row["ap"]), *map(row.get, headings)]
            for row in classes
        ),
        [row["position"] for row in classes],
    )


def letter_of(number: int) -> str:
    """What the page calls a model: A for the baseline, then B to Z, AA and so on."""
    return (letter_of(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


@stage("report")
def write_comparison(
    page: Page, matches: Matches, others: Sequence[Differences], worse: Sequence[ArrowTable], ranking: ArrowTable | None
) -> None:
    """The page has every model already, and `matches` are the last one's.

    `others` and their `worse` images have an entry for each model but the baseline. The `ranking` has each
    model's `letter` too; two models need none.
    """
    facts, figures = [*_facts(matches), "B minus A"], others[0].headlines()
    if ranking is not None:
        figure = ranking.column_names[1]
        facts.pop()
        figures = {f"{figure}, {each.letter} - A": each.headlines().get(figure) for each in others}
        rows = ([row["letter"], row["model"], with_bar(row[figure]), *_signed(row)] for row in ranking.to_pylist())
        listed = table(["", "Model", figure, "Minus A", "from", "to"], rows)
        note = f"Best first, {others[0].interval}. They do not allow for the number of models."
        page.add_card("Ranking", note, listed, follows=FOLLOWS_NEITHER, wide=True)
    notes, images = [], []
    for each, own, slider in zip(others, worse, page.sliders[1:], strict=True):
        each.add_charts()
        kept = f"With {page.sliders[0]} for A and {slider} for {each.letter}"
        notes.append(f"{kept}, {each.letter} has more false positives and misses on {len(own):,} image(s).")
        images.append(_positions(own[: each.most_images]["image_id"].to_pylist(), matches.images.values))
    in_turn = dict.fromkeys(image for turn in itertools.zip_longest(*images) for image in turn if image is not None)
    if len(page.shapes) == len(page.sliders) and in_turn:
        pictured = [whole_images(page.shapes, [*in_turn][: page.pictures])]
        page.add_galleries("Images that got worse", " ".join([*notes, page.album.remarks()]), pictured)
    for each, note, own, positions in zip(others, notes, worse, images, strict=True):
        each.add_images(note, own, map(page.files.name, positions))
        each.add_tables(_positions([row["category_id"] for row in each.classes], classes_of(matches).ids.tolist()))
    _explain_lack_of_pictures(page)
    page.write("Comparison", facts, figures)


class Differences:
    """The cards that compare the model of a `letter` with A. `class_figure` names what `by_class` compares."""

    def __init__(
        self,
        page: Page,
        metrics: ArrowTable,
        by_class: ArrowTable,
        confidence: float,
        class_figure: str,
        letter: str = "B",
    ) -> None:
        self._page = page
        self._figures = [row for row in metrics.to_pylist() if row["difference"] is not None]
        self._class_figure = class_figure
        self.letter = letter
        self.interval = f"with {100 * confidence:g}% intervals"
        self.classes = sorted(by_class.to_pylist(), key=lambda row: row["difference"])
        self.most_images = max(_WORSE_IMAGES, page.pictures)

    def _add_card(self, heading: str, note: str, content: str, follows: str = FOLLOWS_NEITHER, *, wide: bool) -> None:
        heading += f": {self.letter} against A" * (len(self._page.sliders) > 2)
        self._page.add_card(heading, note, content, follows=follows, wide=wide)

    def headlines(self) -> dict[str, str | None]:
        return {row["metric"]: f"{row['difference']:+.3f}" for row in self._figures}

    def add_charts(self) -> None:
        if self._figures and self.classes:
            axis = f"{self.letter} - A"
            chart = as_svg(charts.differences, self._figures, "metric", axis)
            self._add_card("Differences", f"{axis}, {self.interval}. Grey ones include 0.", chart, wide=False)
            note = f"The classes that lost most, or gained least, {self.interval}."
            chart = as_svg(charts.differences, self.classes[:_COMPARED_CLASSES], "category_name", axis)
            self._add_card(f"{self._class_figure} per class", note, chart, wide=False)

    def add_images(self, note: str, worse: ArrowTable, file_names: Iterable[str | None] | None = None) -> None:
        shown = worse[: self.most_images]
        note += f" These are the first {len(shown):,}." * (len(shown) < len(worse))
        self._add_card("Images", note, image_table(shown, file_names, self.letter), wide=True)

    def add_tables(self, positions: Sequence[int] = ()) -> None:
        """`positions` are those of the `classes` on the category axis, for the class filter."""
        listed = self._table({"metric": "Figure"}, self._figures)
        self._add_card("Figures", f"The summary, {self.interval}.", listed, wide=True)
        listed = self._table({"category_id": "Id", "category_name": "Class"}, self.classes, positions)
        note = f"{self._class_figure}, {self.interval}. The greatest loss comes first."
        self._add_card("Classes", note, listed, FOLLOWS_CLASS, wide=True)

    def _table(self, labels: dict[str, str], rows: list[dict[str, Any]], classes: Sequence[int] = ()) -> str:
        b = self.letter
        cells = (
            [*(str(row[name]) for name in labels), row["a"], row["b"], *_signed(row), row["b_better"]] for row in rows
        )
        return table([*labels.values(), "A", b, f"{b} - A", "from", "to", f"Draws that {b} wins"], cells, classes)


def _positions(from_table: Sequence[Id], ids: Sequence[Id]) -> list[int]:
    positions = {cell_text(id): position for position, id in enumerate(ids)}
    return [positions[str(id)] for id in from_table]


def _signed(row: dict[str, Any]) -> list[str | None]:
    return [None if row[name] is None else f"{row[name]:+.4f}" for name in ("difference", "ci_lo", "ci_hi")]

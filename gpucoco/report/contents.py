"""The cards of the report on one evaluation, and of that on two models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucoco.analysis.arrow import ArrowTable, cell_text, make_table
from gpucoco.analysis.calibration import NotProbabilities, calibrate
from gpucoco.analysis.errors import ConfusionMatrix, count_confusions, weigh_errors
from gpucoco.analysis.operating_points import MinScore, OperatingPoints, from_score, score_threshold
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
from gpucoco.report.page import Markup, Page, defined_figures, table
from gpucoco.report.shapes import Results

_WORST_IMAGES = 25
_WORSE_IMAGES = 100
_CONFUSED_CLASSES = 8
_COMPARED_CLASSES = 16
_IMAGE_HEADINGS = {"file_name": "File", "n_gt": "Objects", "tp": "Found", "fp": "False positives", "fn": "Missed"}
_IMAGE_HEADINGS |= {"fp_a": "False in A", "fp_b": "False in B", "fn_a": "Missed by A", "fn_b": "Missed by B"}


@stage("report")
def write_evaluation(page: Page, matches: Matches, results: Results | None, min_score: MinScore) -> None:
    threshold = score_threshold(matches, min_score)
    points = page.add_model(matches, results, threshold, "")
    curves = curves_of(matches)
    classes = make_table(per_class(matches, curves)).to_pylist()
    for position, best in enumerate(points.best_per_class.to_pylist()):
        classes[position] |= {"position": position, "best_threshold": best["threshold"], "best_f1": best["f1"]}
    if ranked := sorted((row for row in classes if row["ap"] is not None), key=lambda row: -row["ap"]):
        kept = f"At IoU {points.iou:g}" + ("" if threshold is None else f", keeping scores from {threshold:.3g}")
        images = image_outcomes(from_score(matches, threshold)) | {"position": matches.scored_images}
        worst = greatest_rows(images, images["fp"] + images["fn"], max(_WORST_IMAGES, page.pictures * len(page.shapes)))
        confusions = count_confusions(matches, threshold) if matches.spec.params.error_analysis else None
        if page.shapes:
            _add_pictures(page, worst["position"].to_pylist()[: page.pictures], threshold, confusions, kept)
        _add_charts(page, matches, curves, points, ranked, confusions, kept)
        page.add_card("Images", f"{kept}: the most false positives and misses.", _image_table(worst))
        unranked = [row for row in classes if row["ap"] is None]
        page.add_card("Classes", "Worst first.", _class_table([*ranked[::-1], *unranked]))
        if page.pictures and not page.shapes:
            page.add_card("Pictures", "These need a dataset, and Params(retain_iou=True) or --retain-iou.", wide=True)
    else:
        page.sliders.clear()
        page.add_card("Nothing to score", "These images have no objects that count.")
    facts = [f"{len(matches.scored_images):,} images", f"{len(classes):,} classes"]
    facts += [f"{sum(row[n] for row in classes):,} {what}" for n, what in (("n_gt", "objects"), ("n_dt", "detections"))]
    figures = defined_figures(Summary(matches.spec, curves, matches.backend.device))
    page.write(matches, "Evaluation report", facts, figures)


def _add_pictures(
    page: Page, worst: Sequence[int], threshold: float | None, confusions: ConfusionMatrix | None, kept: str
) -> None:
    note = f"{kept}, these have the most false positives and misses. {page.album.remarks()}"
    page.add_galleries("Worst images", note, [whole_images(page.shapes, worst)] if worst else [])
    crops = Crops(page.shapes[0], -np.inf if threshold is None else threshold)
    if confusions is None:
        page.add_galleries("Mistakes", "Examples from each class.", [*crops.misses()])
        return
    note = "Red is the detection, and blue the labelled object that it is about."
    confident = f"False positives that score {crops.confident_score:.3g} or more, as most true positives do. {note}"
    page.add_galleries("Likely label errors", confident, [*crops.label_errors()])
    page.add_galleries("Mistakes by type", note, [*crops.error_types(), *crops.misses()])
    if galleries := [*crops.confusions(confusions)]:
        page.add_galleries("Commonest confusions", note, galleries)
    else:
        page.add_card("Commonest confusions", f"{kept}, no object is taken for one of another class.", wide=True)


def _add_charts(
    page: Page,
    matches: Matches,
    curves: Curves,
    points: OperatingPoints,
    ranked: Sequence[dict[str, Any]],
    confusions: ConfusionMatrix | None,
    kept: str,
) -> None:
    spec = matches.spec
    ap = [terms.mean() for terms in curves.ap_terms()[spec.main_area]]
    chart = as_svg(charts.precision_recall, spec.params, curves.precision()[spec.main_area].mean(axis=-1), ap)
    page.add_card("Precision and recall", "The mean over classes, at each IoU threshold.", chart)
    note = "At IoU {iou:g} the best F1 is {f1:.3f}, at {threshold:.3g}: precision {precision:.3f}, recall {recall:.3f}."
    if points.best["threshold"] is None:
        note = "No detection is a true positive at IoU {iou:g}."
    page.add_card("Score threshold", note.format(iou=points.iou, **points.best), as_svg(charts.f1, points))
    page.add_card("Reliability", *_reliability(matches))
    if confusions is not None:
        note = "What each of TIDE's error types costs on its own, at all scores."
        page.add_card("Error types", note, as_svg(charts.error_costs, weigh_errors(matches)))
        cut = " The most confused classes." * (len(curves.category_ids) > _CONFUSED_CLASSES)
        page.add_card("Confusions", f"{kept}.{cut}", as_svg(charts.confusions, confusions, _CONFUSED_CLASSES))
    elif spec.params.use_cats:
        page.add_card("Error types and confusions", "These need Params(error_analysis=True), or --error-analysis.")
    note = "The mean over IoU thresholds. The last table lists every class."
    page.add_card("AP per class", note, as_svg(charts.class_ap, ranked), wide=len(ranked) > charts.BARS_PER_COLUMN)


def _reliability(matches: Matches) -> tuple[str, str]:
    """The card's note and chart."""
    try:
        calibration = calibrate(matches)
    except NotProbabilities:
        return "The scores are not probabilities, so they have no calibration.", ""
    if not calibration.effective_n_bins:
        return "There are too few distinct scores to measure calibration.", ""
    note = f"ECE {calibration.ece:.3f}, MCE {calibration.mce:.3f}, over {calibration.n_detections:,} detections."
    return note, as_svg(charts.reliability, calibration)


def _image_table(images: ArrowTable) -> str:
    headings = {name: heading for name, heading in _IMAGE_HEADINGS.items() if name in images.column_names}
    rows = ([str(row["image_id"]), *map(row.get, headings)] for row in images.to_pylist())
    return table(["Image", *headings.values()], rows)


def _class_table(classes: list[dict[str, Any]]) -> str:
    def with_bar(ap: float | None) -> Markup | None:
        return None if ap is None else Markup(f'<span class="bar" style="--part:{ap:.1%}"></span>{ap:.3f}')

    others = [name for name in classes[0] if name.startswith("ap") and name != "ap"]
    recall = [name for name in classes[0] if name.startswith("ar_max_")][-1]
    headings = {name: "AP" + name[2:].lstrip("_") for name in others} | {recall: "AR" + recall.removeprefix("ar_max_")}
    headings |= {"best_f1": "Best F1", "best_threshold": "at score", "n_gt": "Objects", "n_dt": "Detections"}
    return table(
        ["Id", "Class", "AP", *headings.values()],
        (
            [str(row["category_id"]), row["category_name"], with_bar(row["ap"]), *map(row.get, headings)]
            for row in classes
        ),
        [row["position"] for row in classes],
    )


@stage("report")
def write_comparison(
    page: Page, matches: Matches, metrics: ArrowTable, by_class: ArrowTable, worse: ArrowTable, confidence: float
) -> None:
    """The page has both models already, and `matches` are either's. The tables are those of a `Comparison`."""
    figures = [row for row in metrics.to_pylist() if row["difference"] is not None]
    classes = sorted(by_class.to_pylist(), key=lambda row: row["difference"])
    interval = f"with {100 * confidence:g}% intervals"
    if figures and classes:
        chart = as_svg(charts.differences, figures, "metric")
        page.add_card("Differences", f"B - A, {interval}. Grey ones include 0.", chart)
        chart = as_svg(charts.differences, classes[:_COMPARED_CLASSES], "category_name")
        page.add_card("AP per class", f"The classes that lost most, or gained least, {interval}.", chart)
    note = f"Where the sliders start, B has more false positives and misses on {len(worse):,} image(s)."
    if len(page.shapes) == 2 and len(worse):
        pictured = _positions(worse["image_id"][: page.pictures].to_pylist(), matches.images.values)
        note_on_pictures = f"{note} {page.album.remarks()}"
        page.add_galleries("Images that got worse", note_on_pictures, [whole_images(page.shapes, pictured)])
    page.add_card("Images", note, _image_table(worse[: max(_WORSE_IMAGES, page.pictures)]))
    page.add_card("Figures", f"The summary, {interval}.", _difference_table({"metric": "Figure"}, figures))
    positions = _positions([row["category_id"] for row in classes], classes_of(matches).ids.tolist())
    listed = _difference_table({"category_id": "Id", "category_name": "Class"}, classes, positions)
    page.add_card("Classes", f"AP, {interval}. The greatest loss comes first.", listed)
    facts = f"{len(matches.scored_images):,} images", "the figures are B - A"
    page.write(matches, "Comparison", facts, {row["metric"]: f"{row['difference']:+.3f}" for row in figures})


def _positions(from_table: Sequence[Id], ids: Sequence[Id]) -> list[int]:
    positions = {cell_text(id): position for position, id in enumerate(ids)}
    return [positions[str(id)] for id in from_table]


def _difference_table(labels: dict[str, str], rows: list[dict[str, Any]], classes: Sequence[int] = ()) -> str:
    def cells(row: dict[str, Any]) -> list[object]:
        signed = (None if row[name] is None else f"{row[name]:+.4f}" for name in ("difference", "ci_lo", "ci_hi"))
        return [*(str(row[name]) for name in labels), row["a"], row["b"], *signed, row["b_better"]]

    return table([*labels.values(), "A", "B", "B - A", "from", "to", "Draws that B wins"], map(cells, rows), classes)

"""The report on one evaluation."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpucoco.analysis import charts
from gpucoco.analysis.arrow import make_table
from gpucoco.analysis.calibration import NotProbabilities, calibrate
from gpucoco.analysis.errors import ConfusionMatrix, count_confusions, weigh_errors
from gpucoco.analysis.operating_points import (
    MinScore,
    OperatingPoints,
    find_operating_points,
    from_score,
    score_threshold,
)
from gpucoco.analysis.report.galleries import Album, Crops, Gallery, can_draw, whole_images
from gpucoco.analysis.report.page import Markup, card, slider, table, write_page
from gpucoco.analysis.report.shapes import Results, Shapes
from gpucoco.analysis.tables import image_outcomes, per_class
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.curves import Curves
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary
from gpucoco.profiling import stage

_LISTED_IMAGES = 25


@stage("report")
def write_report(
    matches: Matches,
    path: str | os.PathLike[str],
    *,
    title: str | None,
    images: str | os.PathLike[str] | None,
    results: Results | None,
    min_score: MinScore,
    pictures: int,
    max_mb: float,
) -> None:
    """See `Analyses.write_report`."""
    shapes = Shapes(matches, results) if can_draw(matches, images, pictures, max_mb) else None
    report = _Report(matches, score_threshold(matches, min_score))
    counts = {
        "images": len(matches.scored_images),
        "classes": len(report.classes),
        "objects": sum(row["n_gt"] for row in report.classes),
        "detections": sum(row["n_dt"] for row in report.classes),
    }
    if not report.ranked:
        cards = [card("Nothing to score", "These images have no objects that count.")]
    elif shapes is not None:
        cards = [*report.pictures(shapes, Album(shapes, images), pictures), *report.charts(), *report.tables(pictures)]
    else:
        hint = card("Pictures", "These need a dataset, and Params(retain_iou=True) or --retain-iou.", wide=True)
        cards = [*report.charts(), *report.tables(0), *[hint] * bool(pictures)]
    metrics = Summary(matches.spec, report.curves, matches.backend.device).metrics
    write_page(
        path,
        matches,
        title=title or "Evaluation report",
        facts=(f"{count:,} {what}" for what, count in counts.items()),
        figures={name: None if value < 0 else value for name, value in metrics.items()},
        cards=cards,
        sliders=[slider(matches, report.points, report.threshold)] if report.ranked else [],
        galleries=report.galleries,
        max_bytes=max_mb * 1e6,
    )


class _Report:
    """The analyses that several cards share. Counts are taken at `threshold`."""

    def __init__(self, matches: Matches, threshold: float | None) -> None:
        self._matches = matches
        self.curves = Curves(Ranking(matches), matches.chosen_weights)
        self.points = find_operating_points(matches)
        self.classes = make_table(per_class(matches, self.curves)).to_pylist()
        for position, best in enumerate(self.points.best_per_class.to_pylist()):
            self.classes[position] |= {"position": position, "best_threshold": best["threshold"], "best_f1": best["f1"]}
        self.ranked = sorted((row for row in self.classes if row["ap"] is not None), key=lambda row: -row["ap"])
        self.galleries: list[Gallery] = []
        self.threshold = threshold
        self._kept = f"At IoU {self.points.iou:g}" + (
            "" if threshold is None else f", keeping scores from {threshold:.3g}"
        )
        self._images = image_outcomes(from_score(matches, threshold))
        mistakes = self._images["fp"] + self._images["fn"]
        self._worst = np.argsort(-mistakes, kind="stable")[: np.count_nonzero(mistakes)]
        self._confusions: ConfusionMatrix | None = None
        if matches.spec.params.error_analysis:
            self._confusions = count_confusions(matches, threshold)

    def _gallery_card(self, heading: str, note: str, galleries: Sequence[Gallery]) -> Iterator[str]:
        self.galleries += galleries
        if galleries:
            yield card(heading, note, "".join(map(str, galleries)), wide=True)

    def pictures(self, shapes: Shapes, album: Album, count: int) -> Iterator[str]:
        """The cards of pictures. Their galleries are added to `galleries`."""
        worst = self._matches.scored_images[self._worst[:count]].tolist()
        note = f"{self._kept}, these have the most false positives and misses. {album.remarks()}"
        yield from self._gallery_card("Worst images", note, [whole_images(album, [shapes], worst)] if worst else [])
        crops = Crops(album, shapes, -np.inf if self.threshold is None else self.threshold)
        note = "Red is the detection, and blue the labelled object that it is about."
        if self._confusions is None:
            yield from self._gallery_card("Mistakes", "Examples from each class.", [*crops.misses()])
            return
        confident = f"False positives that score {crops.confident_score:.3g} or more, as most true positives do. {note}"
        yield from self._gallery_card("Likely label errors", confident, [*crops.label_errors()])
        yield from self._gallery_card("Mistakes by type", note, [*crops.error_types(), *crops.misses()])
        if confusions := [*crops.confusions(self._confusions.counts)]:
            yield from self._gallery_card("Commonest confusions", note, confusions)
        else:
            yield card("Commonest confusions", f"{self._kept}, no object is taken for one of another class.", wide=True)

    def charts(self) -> Iterator[str]:
        """The cards of charts."""
        matches = self._matches
        params = matches.spec.params
        precision = self.curves.precision()[matches.spec.main_area].mean(axis=-1)
        by_iou = dict(zip(params.iou_thresholds, precision, strict=True))
        terms = self.curves.ap_terms()[matches.spec.main_area]
        ap = {iou: float(each.mean()) for iou, each in zip(params.iou_thresholds, terms, strict=True)}
        yield card(
            "Precision and recall",
            "The mean over classes, at each IoU threshold.",
            charts.precision_recall(np.array(params.recall_thresholds), by_iou, ap),
        )
        yield card("Score threshold", _best_point(self.points), charts.f1(self.points))
        yield _reliability(matches)
        if self._confusions is not None:
            note = "What each of TIDE's error types costs on its own, at all scores."
            yield card("Error types", note, charts.error_costs(weigh_errors(matches)))
            cut = " The most confused classes." * (len(self.classes) > charts.MOST_CONFUSED_CLASSES)
            yield card("Confusions", f"{self._kept}.{cut}", charts.confusions(self._confusions))
        elif params.use_cats:
            yield card("Error types and confusions", "These need Params(error_analysis=True), or --error-analysis.")
        yield card(
            "AP per class",
            "The mean over IoU thresholds. The last table lists every class.",
            charts.class_ap([row["category_name"] for row in self.ranked], [row["ap"] for row in self.ranked]),
            wide=len(self.ranked) > charts.CLASSES_PER_COLUMN,
        )

    def tables(self, pictured: int) -> Iterator[str]:
        """The cards of tables. Every image that is pictured is listed."""
        worst = self._worst[: max(_LISTED_IMAGES, pictured)]
        rows = zip(*(column[worst].tolist() for column in self._images.values()), strict=True)
        headings = "Image", "File", "Objects", "Found", "False positives", "Missed"
        listed = table(headings, ((str(id), *others) for id, *others in rows))
        yield card("Images", f"{self._kept}: the most false positives and misses.", listed)
        unranked = [row for row in self.classes if row["ap"] is None]
        yield card("Classes", "Worst first.", _class_table([*self.ranked[::-1], *unranked]))


def _best_point(points: OperatingPoints) -> str:
    if points.best["threshold"] is None:
        return f"No detection is a true positive at IoU {points.iou:g}."
    note = "At IoU {iou:g} the best F1 is {f1:.3f}, at {threshold:.3g}: precision {precision:.3f}, recall {recall:.3f}."
    return note.format(iou=points.iou, **points.best)


def _reliability(matches: Matches) -> str:
    try:
        calibration = calibrate(matches)
    except NotProbabilities:
        return card("Reliability", "The scores are not probabilities, so they have no calibration.")
    if not calibration.effective_n_bins:
        return card("Reliability", "There are too few distinct scores to measure calibration.")
    note = f"ECE {calibration.ece:.3f}, MCE {calibration.mce:.3f}, over {calibration.n_detections:,} detections."
    return card("Reliability", note, charts.reliability(calibration))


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

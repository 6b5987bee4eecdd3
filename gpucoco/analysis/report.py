"""One self-contained HTML page about an evaluation. It has no script, and loads nothing."""

from __future__ import annotations

import importlib.resources
import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from gpucoco.analysis import charts
from gpucoco.analysis.arrow import make_table
from gpucoco.analysis.calibration import NotProbabilities, calibrate
from gpucoco.analysis.errors import count_confusions, weigh_errors
from gpucoco.analysis.operating_points import OperatingPoints, find_operating_points
from gpucoco.analysis.tables import per_class, per_image
from gpucoco.io.output import replacing
from gpucoco.profiling import stage
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import Matches
from gpucoco.stages.summarize import Summary

_WORST_IMAGES = 25
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
</head>
<body><main>
<h1>{title}</h1>
<p>{facts}</p>
<dl>{figures}</dl>
<div class="cards">
{cards}
</div>
</main></body>
</html>
"""


class _Markup(str):
    """Text that was made here, and so is not escaped."""


def _shown(value: Any) -> str:
    if isinstance(value, _Markup):
        return value
    if value is None:
        return "&ndash;"
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else escape(value)


def _table(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, values: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_shown(value)}</{tag}>" for value in values) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="rows" tabindex="0"><table>{line("th", headings)}{body}</table></div>'


def _card(heading: str, note: str, content: str = "") -> str:
    return f"<section><h2>{escape(heading)}</h2><p>{escape(note)}</p>{content}</section>"


@stage("report")
def write_report(matches: Matches, path: str | os.PathLike[str], title: str | None) -> None:
    """See `Analyses.write_report`."""
    config = matches.config
    curves = Curves(Ranking(matches), matches.chosen_weights)
    metrics = Summary(config, curves, matches.backend.device).metrics
    classes = make_table(per_class(matches, curves)).to_pylist()
    counts = {
        "images": len(matches.scored_images),
        "classes": len(classes),
        "objects": sum(row["n_gt"] for row in classes),
        "detections": sum(row["n_dt"] for row in classes),
    }
    facts = [
        f"{config.protocol.name.upper()} {config.params.iou_type}",
        *(f"{n:,} {what}" for what, n in counts.items()),
    ]
    page = _PAGE.format(
        title=escape(title or "Evaluation report"),
        style=importlib.resources.files("gpucoco.analysis").joinpath("report.css").read_text("utf-8"),
        facts=" &middot; ".join(facts),
        figures="".join(
            f"<div><dt>{escape(name)}</dt><dd>{_shown(None if value < 0 else value)}</dd></div>"
            for name, value in metrics.items()
        ),
        cards="\n".join(_cards(matches, curves, classes)),
    )
    with replacing(path) as file:
        file.write(page.encode("utf-8", "replace"))


def _cards(matches: Matches, curves: Curves, classes: list[dict[str, Any]]) -> Iterator[str]:
    params = matches.config.params
    points = find_operating_points(matches)
    for row, best in zip(classes, points.best_per_class.to_pylist(), strict=True):
        row |= {"best_threshold": best["threshold"], "best_f1": best["f1"]}
    ranked = sorted((row for row in classes if row["ap"] is not None), key=lambda row: -row["ap"])
    if not ranked:
        yield _card("Nothing to score", "These images have no objects that count.")
        return
    precision = curves.precision()[matches.config.main_area].mean(axis=-1)
    by_iou = dict(zip(params.iou_thresholds, precision, strict=True))
    yield _card(
        "Precision and recall",
        "The mean over classes, at each IoU threshold.",
        charts.precision_recall(np.array(params.recall_thresholds), by_iou),
    )
    yield _card(
        "AP per class",
        "The mean over IoU thresholds. The last table lists every class.",
        charts.class_ap([row["category_name"] for row in ranked], [row["ap"] for row in ranked]),
    )
    threshold = points.best["threshold"]
    kept = f"At IoU {points.iou:g}" + ("" if threshold is None else f", keeping scores from {threshold:.3g}")
    yield _card("Score threshold", _best_point(points), charts.f1(points))
    yield _reliability(matches)
    if params.error_analysis:
        note = "What each of TIDE's error types costs on its own."
        yield _card("Error types", note, charts.error_costs(weigh_errors(matches)))
        cut = " The most confused classes." * (len(classes) > charts.MOST_CONFUSED_CLASSES)
        yield _card("Confusions", f"{kept}.{cut}", charts.confusions(count_confusions(matches, threshold)))
    elif params.use_cats:
        yield _card("Error types and confusions", "These need Params(error_analysis=True), or --error-analysis.")
    yield _card("Worst images", f"{kept}: the most false positives and misses.", _worst_images(matches, threshold))
    yield _card(
        "Classes", "Worst first.", _class_table([*ranked[::-1], *(row for row in classes if row["ap"] is None)])
    )


def _best_point(points: OperatingPoints) -> str:
    if points.best["threshold"] is None:
        return f"No detection is a true positive at IoU {points.iou:g}."
    note = "At IoU {iou:g} the best F1 is {f1:.3f}, at {threshold:.3g}: precision {precision:.3f}, recall {recall:.3f}."
    return note.format(iou=points.iou, **points.best)


def _reliability(matches: Matches) -> str:
    try:
        calibration = calibrate(matches)
    except NotProbabilities:
        return _card("Reliability", "The scores are not probabilities, so they have no calibration.")
    if not calibration.effective_n_bins:
        return _card("Reliability", "There are too few distinct scores to measure calibration.")
    note = f"ECE {calibration.ece:.3f}, MCE {calibration.mce:.3f}, over {calibration.n_detections:,} detections."
    return _card("Reliability", note, charts.reliability(calibration))


def _worst_images(matches: Matches, threshold: float | None) -> str:
    ids, gt_counts, _, tp, fp, fn, *_ = per_image(matches, threshold).values()
    worst = np.argsort(-(fp + fn), kind="stable")[: min(_WORST_IMAGES, np.count_nonzero(fp + fn))]
    dataset = matches.config.dataset
    files = {} if dataset is None else dict(zip(dataset.image_ids, dataset.file_names, strict=True))
    rows = zip(*(column[worst].tolist() for column in (ids, gt_counts, tp, fp, fn)), strict=True)
    headings = "Image", "File", "Objects", "Found", "False positives", "Missed"
    return _table(headings, ((str(id), files.get(id), *counts) for id, *counts in rows))


def _class_table(classes: list[dict[str, Any]]) -> str:
    def with_bar(ap: float | None) -> _Markup | None:
        return None if ap is None else _Markup(f'<span class="bar" style="--part:{ap:.1%}"></span>{ap:.3f}')

    others = [name for name in classes[0] if name.startswith("ap") and name != "ap"]
    recall = [name for name in classes[0] if name.startswith("ar_max_")][-1]
    headings = {name: "AP" + name[2:].lstrip("_") for name in others} | {recall: "AR" + recall.removeprefix("ar_max_")}
    headings |= {"best_f1": "Best F1", "best_threshold": "at score", "n_gt": "Objects", "n_dt": "Detections"}
    return _table(
        ["Id", "Class", "AP", *headings.values()],
        (
            [str(row["category_id"]), row["category_name"], with_bar(row["ap"]), *map(row.get, headings)]
            for row in classes
        ),
    )

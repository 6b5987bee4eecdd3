"""The cards of the reports on semantic and panoptic segmentation."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.label_maps.panoptic import PanopticSummary
from gpucoco.label_maps.semantic import SemanticSummary
from gpucoco.label_maps.summary import MapSummary
from gpucoco.profiling import stage
from gpucoco.report import charts, contents
from gpucoco.report.charts import as_svg
from gpucoco.report.page import Page, table

_LISTED_CONFUSIONS = 12
_SEMANTIC_HEADINGS = {"accuracy": "Accuracy", "precision": "Precision", "dice": "Dice"}
_SEMANTIC_HEADINGS |= {"target": "True pixels", "predicted": "Predicted pixels"}
_PANOPTIC_HEADINGS = {"sq": "SQ", "rq": "RQ", "tp": "Found", "fp": "False positives", "fn": "Missed", "kind": "Kind"}


@stage("report")
def write_map_evaluation(
    path: str | os.PathLike[str], title: str | None, summary: MapSummary, slices: Mapping[str, ArrowTable]
) -> None:
    page, terms = Page(path, title), summary._terms
    figure = terms.class_column
    ranked = sorted(summary.per_class.filter(summary._averaged()).to_pylist(), key=lambda row: -row[figure])
    if ranked:
        if isinstance(summary, SemanticSummary):
            _add_confusions(page, summary)
        elif isinstance(summary, PanopticSummary):
            _add_qualities(page, summary)
        contents.add_class_bars(page, ranked, terms.class_figure, f"The classes that {terms.headline} averages.")
        for name, rows in slices.items():
            _add_slices(page, name, rows, terms.headline)
        worst = summary._worst_images(contents.WORST_IMAGES)
        note = f"Those with the most {terms.errors_in_words}." if len(worst) else f"None has {terms.errors_in_words}."
        page.add_card("Worst images", note, contents.image_table(worst) if len(worst) else "", wide=True)
        headings = _SEMANTIC_HEADINGS if isinstance(summary, SemanticSummary) else _PANOPTIC_HEADINGS
        described = (row | {"kind": "thing" if row.get("isthing") else "stuff"} for row in ranked[::-1])
        cells = (
            [str(row["category_id"]), row["category_name"], contents.with_bar(row[figure]), *map(row.get, headings)]
            for row in described
        )
        listed = table(["Id", "Class", terms.class_figure, *headings.values()], cells)
        page.add_card("Classes", "Worst first.", listed, wide=True)
    else:
        page.add_card("Nothing to score", f"These images have no {terms.unit} that count.")
    page.write("Evaluation report", _facts(summary), summary.metrics)


@stage("report")
def write_map_comparison(
    path: str | os.PathLike[str],
    title: str | None,
    summaries: Sequence[MapSummary],
    metrics: ArrowTable,
    by_class: ArrowTable,
    worse: ArrowTable,
    confidence: float,
) -> None:
    """`summaries` are A's and B's. The tables are those of a `Comparison`."""
    page, terms = Page(path, title), summaries[0]._terms
    differences = contents.Differences(page, metrics, by_class, confidence, terms.class_figure)
    differences.add_charts()
    if any(unfounded := [summary._only_predicted() for summary in summaries]):
        rows = [[model, ", ".join(names) or None] for model, names in zip("AB", unfounded, strict=True)]
        note = f"These are predicted, and in no ground truth. Each enters its model's {terms.headline} as 0."
        page.add_card("Classes that are only predicted", note, table(["Model", "Classes"], rows), wide=True)
    differences.add_images(f"B has more {terms.errors_in_words} on {len(worse):,} image(s).", worse)
    differences.add_tables()
    page.write("Comparison", [*_facts(summaries[0]), "B minus A"], differences.headlines())


def _facts(summary: MapSummary) -> list[str]:
    settings = summary.settings
    size = [f"{len(summary.image_ids):,} images", f"{summary._truth().sum():,} true {summary._terms.unit}"]
    if isinstance(summary, SemanticSummary):
        return ["Semantic segmentation", *size, f"mIoU and mDice average the classes that occur {summary._where()}"]
    boundary = [f"boundary PQ, with rims of {settings['dilation_ratio']!r} of the diagonal"] * settings["boundary"]
    return ["Panoptic segmentation", *size, *boundary, f"{settings['parity']} parity"]


def _add_confusions(page: Page, summary: SemanticSummary) -> None:
    """From the pairs that occur, since the whole matrix of thousands of classes would take gigabytes."""
    counts, names, true_pixels = summary.counts, summary._class_names(), summary.classes["target"]
    cells, cell = np.unique(counts["target"].astype(np.int64) * len(names) + counts["predicted"], return_inverse=True)
    pixels = np.bincount(cell, counts["pixels"]).astype(np.int64)
    true, predicted = np.divmod(cells, len(names))
    order = np.argsort(-pixels, kind="stable")
    wrong = order[true[order] != predicted[order]][:_LISTED_CONFUSIONS]
    commonest = np.argsort(-true_pixels, kind="stable")[: np.count_nonzero(true_pixels)]
    ranked = [*np.column_stack([true[wrong], predicted[wrong]]).ravel().tolist(), *commonest.tolist()]
    chosen = [*dict.fromkeys(ranked)][: contents.CONFUSED_CLASSES]
    place = np.full(len(names), len(chosen))
    place[chosen] = range(len(chosen))
    matrix = np.zeros((len(chosen) + 1,) * 2, np.int64)
    np.add.at(matrix, (place[true], place[predicted]), pixels)
    has_others = bool(matrix[-1].any() or matrix[:, -1].any())
    labels = [*names[chosen], *["(others)"] * has_others]
    note = "Percent of each true class's pixels." + " The classes are the most confused." * has_others
    page.add_card("Confusions", note, as_svg(charts.pixel_confusions, matrix[:-1, : len(labels)], labels))
    rows = [
        [names[true[at]], names[predicted[at]], int(pixels[at]), f"{pixels[at] / true_pixels[true[at]]:.1%}"]
        for at in wrong
    ]
    listed = table(["True class", "Predicted as", "Pixels", "Of the class"], rows) if rows else ""
    page.add_card("Commonest confusions", "By pixels." if rows else "No pixel is wrong.", listed)


def _add_qualities(page: Page, summary: PanopticSummary) -> None:
    rows = []
    for (group, chosen), suffix in zip(summary.groups.items(), ("", "_things", "_stuff"), strict=True):
        outcomes = (int(summary.classes[name][chosen].sum()) for name in ("tp", "fp", "fn"))
        rows.append([group, int(chosen.sum()), summary.metrics["PQ" + suffix], *outcomes])
    listed = table(["Group", "Classes", "PQ", "Found", "False", "Missed"], rows)
    page.add_card("Things and stuff", "A segment is found if a prediction of its class has an IoU above 0.5.", listed)
    found = summary.classes["tp"] > 0
    chart = as_svg(charts.qualities, *(summary.classes[name][found] for name in ("rq", "sq", "isthing")))
    note = "A dot for each class that was ever found. Its PQ is RQ times SQ."
    page.add_card("Recognition and segmentation", note, chart)


def _add_slices(page: Page, name: str, slices: ArrowTable, headline: str) -> None:
    sizes = slices.column_names[:4]
    rows = (
        [*map(row.get, sizes), contents.with_bar(row[headline]), row["ci_lo"], row["ci_hi"], row["whole_set"]]
        for row in slices.to_pylist()
    )
    listed = table([*map(str.title, sizes), headline, "from", "to", "Whole set"], rows)
    note = "With bootstrap intervals. The whole set's figure is that of all the images, on the slice's classes."
    page.add_card(f"Slices by {name}", note, listed, wide=True)

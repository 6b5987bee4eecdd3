"""The report on two models."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from gpucoco.analysis import charts
from gpucoco.analysis.arrow import cell_text
from gpucoco.analysis.comparison import Comparison
from gpucoco.analysis.methods import Analyses
from gpucoco.analysis.operating_points import find_operating_points
from gpucoco.analysis.outcomes import classes_of
from gpucoco.analysis.report.galleries import Album, can_draw, whole_images
from gpucoco.analysis.report.page import card, slider, table, write_page
from gpucoco.analysis.report.shapes import Results, Shapes
from gpucoco.instances.match import ImageIds
from gpucoco.profiling import stage

_CHARTED_CLASSES = 16
_LISTED_IMAGES = 100
_IMAGE_COLUMNS = {
    "file_name": "File",
    "n_gt": "Objects",
    "fp_a": "False in A",
    "fp_b": "False in B",
    "fn_a": "Missed by A",
    "fn_b": "Missed by B",
}


def _signed(value: float | None) -> str | None:
    return None if value is None else f"{value:+.4f}"


def _differences(
    headings: Sequence[str], labels: Sequence[str], rows: list[dict[str, Any]], classes: Sequence[int] = ()
) -> str:
    cells = (
        [
            *(str(row[name]) for name in labels),
            row["a"],
            row["b"],
            *(_signed(row[name]) for name in ("difference", "ci_lo", "ci_hi")),
            row["b_better"],
        ]
        for row in rows
    )
    return table([*headings, "A", "B", "B - A", "from", "to", "Draws that B wins"], cells, classes)


@stage("report")
def write_comparison(
    comparison: Comparison,
    path: str | os.PathLike[str],
    models: Sequence[Analyses],
    *,
    title: str | None,
    images: str | os.PathLike[str] | None,
    results: Sequence[Results | None],
    pictures: int,
    max_mb: float,
    image_ids: ImageIds,
) -> None:
    """See `Comparison.write_report`."""
    sliders = []
    shapes = []
    for name, model, threshold, given in zip("AB", models, comparison.min_scores, results, strict=True):
        with model._open_matches(image_ids) as matches:
            sliders.append(slider(matches, find_operating_points(matches), threshold, name))
            if can_draw(matches, images, pictures, max_mb):
                shapes.append(Shapes(matches, given))
    worse = comparison.worse_images.slice(0, max(_LISTED_IMAGES, pictures)).to_pylist()
    metrics = [row for row in comparison.metrics.to_pylist() if row["difference"] is not None]
    classes = sorted(comparison.per_class.to_pylist(), key=lambda row: row["difference"])
    positions = {cell_text(id): position for position, id in enumerate(classes_of(matches).ids.tolist())}
    interval = f"with {100 * comparison.confidence:g}% intervals"

    cards = []
    if metrics and classes:
        chart = charts.differences([row["metric"] for row in metrics], metrics)
        cards.append(card("Differences", f"B - A, {interval}. Grey ones include 0.", chart))
        first = classes[:_CHARTED_CLASSES]
        chart = charts.differences([row["category_name"] for row in first], first)
        cards.append(card("AP per class", f"The classes that lost most, or gained least, {interval}.", chart))
    galleries = []
    note = (
        f"Where the sliders start, B has more false positives and misses on {len(comparison.worse_images):,} image(s)."
    )
    if len(shapes) == len(models) and worse:
        album = Album(shapes[-1], images)
        places = {cell_text(id): position for position, id in enumerate(matches.images.values)}
        galleries.append(whole_images(album, shapes, [places[str(row["image_id"])] for row in worse[:pictures]]))
        cards.append(card("Images that got worse", f"{note} {album.remarks()}", str(galleries[0]), wide=True))
    rows = ([str(row["image_id"]), *map(row.get, _IMAGE_COLUMNS)] for row in worse)
    cards.append(card("Images", note, table(["Image", *_IMAGE_COLUMNS.values()], rows)))
    cards.append(card("Figures", f"The summary, {interval}.", _differences(["Figure"], ["metric"], metrics)))
    listed = _differences(
        ["Id", "Class"],
        ["category_id", "category_name"],
        classes,
        [positions[str(row["category_id"])] for row in classes],
    )
    cards.append(card("Classes", f"AP, {interval}. The greatest loss comes first.", listed))
    write_page(
        path,
        matches,
        title=title or "Comparison",
        facts=[f"{len(matches.scored_images):,} images", "the figures are B - A"],
        figures={row["metric"]: f"{row['difference']:+.3f}" for row in metrics},
        cards=cards,
        sliders=sliders,
        galleries=galleries,
        max_bytes=max_mb * 1e6,
    )

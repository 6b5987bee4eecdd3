"""Each result as HTML tables, for a notebook. It needs no matplotlib, and every text goes through `_text`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.comparison import Comparison
from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.analysis.slices import Slices
from gpucoco.analysis.tables import Tables
from gpucoco.instances.summary import Summary

_MOST_ROWS = 20


def _text(value: object) -> str:
    if value is None or value != value:
        return "&ndash;"
    return f"{value:.3f}" if isinstance(value, float) else escape(str(value))


def _rows(caption: str, rows: Sequence[Mapping[str, Any]], total: int = 0) -> str:
    """A table of the first rows of `total`. Its classes keep a notebook from reading a name's $ as mathematics."""
    shown = rows[:_MOST_ROWS]
    total = max(total, len(rows))
    caption += f" (the first {len(shown)} of {total:,})" if total > len(shown) else "" if shown else ": none"
    head = "".join(f"<th>{_text(name)}</th>" for row in shown[:1] for name in row)
    body = "".join("<tr>" + "".join(f"<td>{_text(value)}</td>" for value in row.values()) + "</tr>" for row in shown)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(caption)}</b></p>'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _table(caption: str, table: ArrowTable) -> str:
    return _rows(caption, table[:_MOST_ROWS].to_pylist(), len(table))


def _figures(summary: Summary) -> dict[str, float | None]:
    return {name: None if value < 0 else value for name, value in summary.metrics.items()}


@functools.singledispatch
def as_html(result: object) -> str:
    """See `Shown`."""
    raise NotImplementedError(type(result))


@as_html.register
def _summary(summary: Summary) -> str:
    return _rows(f"Summary ({summary.params.iou_type})", [_figures(summary)])


@as_html.register
def _slices(slices: Slices) -> str:
    return _rows("Slices", [{"slice": str(name), **_figures(summary)} for name, summary in slices.items()])


@as_html.register
def _tables(tables: Tables) -> str:
    return "".join(_table(name, table) for name, table in tables.items())


@as_html.register
def _operating_points(points: OperatingPoints) -> str:
    html = _rows(f"The best F1 at IoU {points.iou:g}", [points.best])
    if points.at_precision:
        html += _rows("The lowest threshold that reaches the precision", [points.at_precision])
    return html + _table("Each class at its own best", points.best_per_class)


@as_html.register
def _calibration(calibration: Calibration) -> str:
    caption = f"Calibration at IoU {calibration.iou:g}: ECE {calibration.ece:.3f}, MCE {calibration.mce:.3f}"
    return _table(caption, calibration.reliability)


@as_html.register
def _error_types(errors: ErrorTypes) -> str:
    rows = [{"error": name, "count": errors.counts[name], "delta_ap": gain} for name, gain in errors.delta_ap.items()]
    return _rows(f"Error types, and their cost in AP{100 * errors.iou:g} (now {errors.ap:.3f})", rows)


@as_html.register
def _confusions(confusions: ConfusionMatrix) -> str:
    return _table(f"Confusions at IoU {confusions.iou:g}; a dash is the background", confusions.table)


@as_html.register
def _comparison(comparison: Comparison) -> str:
    return (
        _table(f"b against a, with {100 * comparison.confidence:g}% intervals", comparison.metrics)
        + _table("Classes that got worse", comparison.worse_classes)
        + _table("Images that got worse", comparison.worse_images)
    )

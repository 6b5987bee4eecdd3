"""What `Shown` shows of each result: one of the report's charts, or tables for a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
from gpucoco.analysis.lrp import Lrp
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.analysis.slices import Slices
from gpucoco.analysis.tables import Tables
from gpucoco.analysis.thresholds import Thresholds
from gpucoco.comparison import Comparison
from gpucoco.errors import InvalidConfig
from gpucoco.instances.summary import Summary
from gpucoco.label_maps.summary import MapSummary
from gpucoco.report.page import defined_figures, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 20
_MOST_CONFUSED_CLASSES = 20


def _criterion(result: OperatingPoints | Thresholds | Lrp | Calibration | ConfusionMatrix) -> str:
    return f"{result._similarity} {result.iou:g}"


def _cell(column: str, value: object) -> object:
    """An integer may be an id, whose digits are not to be grouped. A threshold that is rounded gives other counts."""
    return str(value) if isinstance(value, int) or (column == "threshold" and value is not None) else value


def plot(result: object) -> Figure:
    from gpucoco.report import charts  # A notebook's tables need no matplotlib.

    figure = charts.new_figure()
    match result:
        case Summary():
            title = f"Summary ({result.params.iou_type})"
            charts.bars(figure, [*defined_figures(result).items()], "", "figures")
        case Slices():
            first = next(iter(result.values()), None)
            name = first._terms.headline if isinstance(first, MapSummary) else first.figures[0].name if first else "AP"
            title = f"{name} per slice"
            charts.bars(figure, [(key, defined_figures(each)[name]) for key, each in result.items()], name, "slices")
        case Tables():
            if "per_class" not in result:
                raise InvalidConfig("the tables' plot shows per_class, so ask for that table too")
            title = "AP per class"
            charts.class_ap(figure, result.per_class.to_pylist())
        case OperatingPoints():
            title = f"Operating points at {_criterion(result)}"
            if (threshold := result._shown_best or result.best["threshold"]) is not None:
                title += f": best F1 {result.best['f1']:.3f}, at {threshold!r}"
            charts.f1(figure, result)
        case Calibration():
            title = f"Reliability at {_criterion(result)}: ECE {result.ece:.3f}"
            charts.reliability(figure, result)
        case ErrorTypes():
            title = "Error types"
            charts.error_costs(figure, result, result._similarity)
        case ConfusionMatrix():
            cut = ": the most confused classes" * (len(result.category_ids) > _MOST_CONFUSED_CLASSES)
            title = f"Confusions at {_criterion(result)}{cut}"
            charts.confusions(figure, result, _MOST_CONFUSED_CLASSES)
        case Comparison():
            title = f"Comparison, with {100 * result.confidence:g}% intervals"
            charts.differences(figure, result.metrics.to_pylist(), "metric")
    figure.suptitle(title)
    return figure


def _tables(result: object) -> Iterator[tuple[str, ArrowTable | Sequence[Mapping[str, object]]]]:
    """Each table's caption and rows."""
    match result:
        case Summary():
            yield f"Summary ({result.params.iou_type})", [defined_figures(result)]
        case Slices():
            yield "Slices", [{"slice": str(name), **defined_figures(summary)} for name, summary in result.items()]
        case Tables():
            yield from result.items()
        case OperatingPoints():
            yield f"The best F1 at {_criterion(result)}", [result.best]
            if result.at_precision:
                yield "The lowest threshold that reaches the precision", [result.at_precision]
            yield "Each class at its own best", result.best_per_class
        case Thresholds():
            yield f"Thresholds for the {result.rule}, at {_criterion(result)}", result.per_class
        case Lrp():
            yield f"LRP error at {_criterion(result)}; lower is better", [result.metrics]
            yield "Each class", result.per_class
        case Calibration():
            yield f"Calibration at {_criterion(result)}: ECE {result.ece:.3f}, MCE {result.mce:.3f}", result.reliability
        case ErrorTypes():
            rows = [{"error": key, "count": n, "delta_ap": result.delta_ap[key]} for key, n in result.counts.items()]
            yield f"Error types, and their cost in AP{100 * result.iou:g} (now {result.ap:.3f})", rows
        case ConfusionMatrix():
            yield f"Confusions at {_criterion(result)}; a dash is the background", result.table
        case Comparison():
            yield f"b against a, with {100 * result.confidence:g}% intervals", result.metrics
            yield "Classes that got worse", result.worse_classes
            yield "Images that got worse", result.worse_images
        case _:
            yield "Rows", result


def as_html(result: object) -> str:
    parts = []
    for caption, rows in _tables(result):
        first = rows[:_MOST_ROWS]
        shown = first if isinstance(first, Sequence) else first.to_pylist()
        caption += f" (the first {len(shown)} of {len(rows):,})" if len(rows) > len(shown) else ": none" * (not shown)
        cells = ([*map(_cell, row, row.values())] for row in shown)
        parts.append(f"<p><b>{escape(caption)}</b></p>{table(shown[0] if shown else (), cells)}")
    # The classes keep a notebook from reading a name's $ as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

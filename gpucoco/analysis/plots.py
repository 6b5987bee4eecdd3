"""Each result as a matplotlib figure. Neither pyplot nor any global setting is touched."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.comparison import Comparison
from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.analysis.slices import Slices
from gpucoco.analysis.tables import Tables
from gpucoco.errors import InvalidConfig
from gpucoco.instances.summary import Summary

try:
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
except ImportError:
    raise InvalidConfig("plots are drawn with matplotlib: pip install matplotlib") from None

_BLUE = "#2563eb"
_TEAL = "#0d9488"
_ORANGE = "#ea580c"
_GREY = "#64748b"
_MOST_BARS = 100
_MOST_CONFUSED_CLASSES = 20
_LONGEST_NAME = 28


def _axes(title: str, height: float = 4.2, width: float = 6.4, **settings: Any) -> Axes:
    figure = Figure((width, height), layout="constrained")
    FigureCanvasAgg(figure)  # Some loggers read the pixels from the figure's own canvas.
    axes: Axes = figure.add_subplot(title=title, **settings)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _name_ticks(axis: Any, names: Iterable[object], **style: Any) -> None:
    """Names are shortened to one line, and a $ in them stays a $."""
    lines = ["".join(char if char.isprintable() else " " for char in str(name)) for name in names]
    short = [line if len(line) <= _LONGEST_NAME else line[: _LONGEST_NAME - 1] + "…" for line in lines]
    axis.set_ticks(range(len(short)), short, parse_math=False, **style)


def _column(table: ArrowTable, name: str) -> NDArray[np.float64]:
    """A null is NaN, which is not drawn."""
    return np.array(table[name].to_pylist(), np.float64)


def _rows(title: str, names: Sequence[object], label: str) -> Axes:
    """Axes with a named row for each name, from the top."""
    axes = _axes(title, 1.4 + 0.22 * len(names), xlabel=label, ylim=(max(1, len(names)) - 0.4, -0.6))
    _name_ticks(axes.yaxis, names)
    return axes


def _bars(title: str, names: Sequence[object], values: ArrayLike, label: str, *, ranked: bool = False) -> Figure:
    """NaN is left out. If there are too many bars, the highest and the lowest are drawn."""
    lengths = np.asarray(values, np.float64)
    shown = np.flatnonzero(~np.isnan(lengths))
    if ranked or len(shown) > _MOST_BARS:
        shown = shown[np.argsort(-lengths[shown], kind="stable")]
    if len(shown) > _MOST_BARS:
        each_end = _MOST_BARS // 4
        title += f": the best and worst {each_end} of {len(shown):,}"
        shown = np.append(shown[:each_end], shown[-each_end:])
    axes = _rows(title, [names[position] for position in shown.tolist()], label)
    axes.bar_label(axes.barh(range(len(shown)), lengths[shown], color=_BLUE), fmt="%.3f", padding=3, fontsize=8)
    axes.margins(x=0.12)
    return cast(Figure, axes.figure)


def _defined(value: float) -> float:
    return np.nan if value < 0 else value


@functools.singledispatch
def plot(result: object) -> Figure:
    """See `Shown.plot`."""
    raise NotImplementedError(type(result))


@plot.register
def _summary(summary: Summary) -> Figure:
    values = list(map(_defined, summary.metrics.values()))
    return _bars(f"Summary ({summary.params.iou_type})", list(summary.metrics), values, "")


@plot.register
def _slices(slices: Slices) -> Figure:
    headline = next((each.figures[0].name for each in slices.values()), "AP")
    values = [_defined(each.metrics[headline]) for each in slices.values()]
    return _bars(f"{headline} per slice", list(slices), values, headline)


@plot.register
def _tables(tables: Tables) -> Figure:
    if "per_class" not in tables:
        raise InvalidConfig("the tables' plot shows per_class, so ask for that table too")
    names = tables.per_class["category_name"].to_pylist()
    return _bars("AP per class", names, _column(tables.per_class, "ap"), "AP", ranked=True)


@plot.register
def _error_types(errors: ErrorTypes) -> Figure:
    names = [f"{name} ({count:,})" for name, count in errors.counts.items()]
    label = f"Gain in AP{100 * errors.iou:g} from fixing one type"
    return _bars("Error types", names, list(errors.delta_ap.values()), label)


@plot.register
def _operating_points(points: OperatingPoints) -> Figure:
    axes = _axes(f"Operating points at IoU {points.iou:g}", xlabel="Score threshold", ylim=(0, 1.02))
    curve = points.curve.sort_by("threshold")
    for name, color in (("Precision", _TEAL), ("Recall", _ORANGE), ("F1", _BLUE)):
        axes.plot(_column(curve, "threshold"), _column(curve, name.lower()), color=color, label=name)
    if (best := points.best["threshold"]) is not None:
        axes.plot(best, points.best["f1"], "o", color=_BLUE, label=f"Best F1 {points.best['f1']:.3f}, at {best:.3g}")
    axes.legend(frameon=False)
    return cast(Figure, axes.figure)


@plot.register
def _calibration(calibration: Calibration) -> Figure:
    title = f"Reliability at IoU {calibration.iou:g}: ECE {calibration.ece:.3f}"
    axes = _axes(title, xlabel="Mean score", ylabel="Accuracy, with its 95% interval")
    score, accuracy, low, high = (
        _column(calibration.reliability, name) for name in ("mean_score", "accuracy", "ci_lo", "ci_hi")
    )
    axes.plot(score, accuracy, "o-", color=_BLUE)
    axes.vlines(score, low, high, color=_BLUE, alpha=0.4)
    axes.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1)
    return cast(Figure, axes.figure)


@plot.register
def _confusions(confusions: ConfusionMatrix) -> Figure:
    """Colours are shares of each row. Of many classes, those with the most errors are drawn."""
    counts = confusions.counts
    classes = len(counts) - 1
    errors = (counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal())[:-1]
    shown = np.append(np.sort(np.argsort(-errors, kind="stable")[:_MOST_CONFUSED_CLASSES]), classes)
    title = f"Confusions at IoU {confusions.iou:g}"
    if classes > _MOST_CONFUSED_CLASSES:
        title += f": the worst {_MOST_CONFUSED_CLASSES} of {classes:,} classes"
    side = 4 + 0.22 * len(shown)
    axes = _axes(title, side, side, xlabel="Detected as", ylabel="Ground truth")
    entries = counts[np.ix_(shown, shown)]
    shares = entries / np.maximum(counts[shown].sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(entries), strict=True):
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, entries[row, column], ha="center", va="center", fontsize=7, color=color)
    names = [*confusions.classes.names[shown[:-1]], "(background)"]
    _name_ticks(axes.xaxis, names, rotation=90)
    _name_ticks(axes.yaxis, names)
    return cast(Figure, axes.figure)


@plot.register
def _comparison(comparison: Comparison) -> Figure:
    metrics = comparison.metrics.filter(comparison.metrics["difference"].is_valid())
    label = f"b - a, with its {100 * comparison.confidence:g}% interval"
    axes = _rows("Comparison", metrics["metric"].to_pylist(), label)
    difference, low, high = (_column(metrics, name) for name in ("difference", "ci_lo", "ci_hi"))
    colors = np.select([low > 0, high < 0], [_TEAL, _ORANGE], _GREY).tolist()
    axes.hlines(range(len(metrics)), low, high, colors=colors)
    axes.scatter(difference, range(len(metrics)), color=colors)
    axes.axvline(0, color=_GREY, linewidth=1)
    return cast(Figure, axes.figure)

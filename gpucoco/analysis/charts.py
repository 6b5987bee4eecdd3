"""The report's charts, each as an SVG element. Only this module imports matplotlib."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import cell_text
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.errors import MAIN_ERRORS, ConfusionMatrix, ErrorTypes
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.errors import InvalidConfig

try:
    import matplotlib.style
    from matplotlib.figure import Figure
except ImportError:
    raise InvalidConfig("the report is drawn with matplotlib: pip install matplotlib") from None

P = ParamSpec("P")

BLUE = "#2563eb"
TEAL = "#0d9488"
ORANGE = "#ea580c"
INK = "#0f172a"
GREY = "#64748b"
PALE = "#e2e8f0"
MOST_NAMED_CLASSES = 100
CLASSES_PER_COLUMN = 25
MOST_CONFUSED_CLASSES = 8
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpucoco",  # The same evaluation then gives the same file.
    "text.parse_math": False,  # A $ in a name stays a $.
    "font.size": 9,
    "axes.axisbelow": True,
    "axes.edgecolor": PALE,
    "axes.grid": True,
    "axes.labelcolor": GREY,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#eef2f6",
    "legend.frameon": False,
    "lines.linewidth": 2,
    "text.color": INK,
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
_ERROR_NAMES = ("Wrong class", "Poor location", "Both wrong", "Duplicate", "Background", "Missed object")


def _chart(draw: Callable[Concatenate[Any, P], None]) -> Callable[P, str]:
    """Turns a function that draws on axes into one that returns SVG."""

    @functools.wraps(draw)
    def as_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
            figure = Figure(figsize=(5.6, 3.4), layout="constrained")
            page = io.StringIO()
            draw(figure.add_subplot(), *args, **kwargs)
            figure.savefig(page, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "<svg" + page.getvalue().split("<svg", 1)[1]

    return as_svg


def _short(names: Sequence[str], width: int) -> list[str]:
    """On one line. Long names lose their middle, since related ones often differ only at the end."""
    lines = (" ".join(cell_text(name).split()) for name in names)
    return [line if len(line) <= width else f"{line[: width - 7]}…{line[-6:]}" for line in lines]


def _legend_above(axes: Any) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2, handlelength=1.4)


def _named_bars(axes: Any, names: Sequence[str], values: Any, labels: Sequence[str], color: str) -> None:
    bars = axes.barh(range(len(names)), values, height=min(0.66, 0.12 * len(names)), color=color)
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(names)), names, color=INK)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")


@_chart
def precision_recall(
    axes: Any, recall: NDArray[np.float64], precision: Mapping[float, NDArray[np.float64]], ap: Mapping[float, float]
) -> None:
    """One curve for each IoU threshold, of which up to three are coloured. Not every protocol's AP is its mean."""
    order = np.argsort(recall)
    named = [iou for iou in precision if round(iou, 9) in (0.5, 0.75, 0.9)] or list(precision)[:3]
    colors = dict(zip(named, (BLUE, TEAL, ORANGE), strict=False))
    for iou, curve in precision.items():
        if iou in colors:
            axes.plot(recall[order], curve[order], color=colors[iou], label=f"IoU {iou:g}: AP {ap[iou]:.3f}")
        else:
            axes.plot(recall[order], curve[order], color=PALE, linewidth=1, zorder=1)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    _legend_above(axes)


def _columns(axes: Any, columns: int, rows: int) -> list[Any]:
    """Replaces the axes with so many side by side, on a figure that has the height for so many names."""
    figure = axes.figure
    axes.remove()
    figure.set_size_inches(12 if columns > 1 else 5.6, max(3.4, 0.7 + 0.19 * rows))
    return list(figure.subplots(1, columns, squeeze=False)[0])


def _class_bars(axes: Any, names: Sequence[str], ap: Sequence[float], rows: int, color: str) -> None:
    _named_bars(axes, _short(names, 22), ap, [f"{value:.3f}" for value in ap], color)
    axes.set(xlabel="AP", xlim=(0, 1.2), xticks=[0, 0.5, 1], ylim=(rows - 0.5, -0.5))


@_chart
def class_ap(axes: Any, names: Sequence[str], ap: Sequence[float]) -> None:
    """The classes come best first. Of too many to name, the best and the worst stand beside a curve of them all."""
    if len(names) <= MOST_NAMED_CLASSES:
        columns = -(-len(names) // CLASSES_PER_COLUMN)
        rows = -(-len(names) // columns)
        for first, column in zip(range(0, len(names), rows), _columns(axes, columns, rows), strict=True):
            _class_bars(column, names[first : first + rows], ap[first : first + rows], rows, BLUE)
        return
    rows = CLASSES_PER_COLUMN
    best, every, worst = _columns(axes, 3, rows)
    _class_bars(best, names[:rows], ap[:rows], rows, BLUE)
    _class_bars(worst, names[-rows:], ap[-rows:], rows, ORANGE)
    best.set_title(f"The best {rows}", loc="left")
    worst.set_title(f"The worst {rows}", loc="left")
    every.stairs(ap, np.arange(len(ap) + 1), fill=True, color=BLUE, alpha=0.85)
    every.axhline(np.mean(ap), color=ORANGE, linewidth=1.5, linestyle="--", label=f"Mean {np.mean(ap):.3f}")
    every.set(xlabel=f"{len(ap):,} classes with objects, best first", ylabel="AP", xlim=(0, len(ap)), ylim=(0, 1.02))
    _legend_above(every)


@_chart
def differences(axes: Any, names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Some rows of a comparison, each with its interval. One whose interval includes 0 is grey."""
    (axes,) = _columns(axes, 1, len(names))
    gain, low, high = np.array([[row[name] for row in rows] for name in ("difference", "ci_lo", "ci_hi")], np.float64)
    colors = np.select([high < 0, low > 0], [ORANGE, TEAL], GREY)
    axes.axvline(0, color=INK, linewidth=1)
    axes.hlines(range(len(names)), low, high, colors, alpha=0.5)
    axes.scatter(gain, range(len(names)), s=22, c=colors, zorder=3)
    axes.set_yticks(range(len(names)), _short(names, 22), color=INK)
    axes.set(xlabel="B - A", ylim=(len(names) - 0.5, -0.5))


@_chart
def f1(axes: Any, points: OperatingPoints) -> None:
    """Precision, recall and F1 against the score threshold."""
    for name, color in (("precision", TEAL), ("recall", ORANGE), ("f1", BLUE)):
        axes.plot(points.curve["threshold"].to_numpy(), points.curve[name].to_numpy(), color=color, label=name.title())
    if points.best["threshold"] is not None:
        axes.axvline(points.best["threshold"], color=GREY, linewidth=1, linestyle=":")
        axes.plot(points.best["threshold"], points.best["f1"], "o", color=BLUE, markeredgecolor="white", markersize=8)
    axes.set(xlabel="Score threshold", ylim=(0, 1.02), xmargin=0)
    _legend_above(axes)


@_chart
def reliability(axes: Any, calibration: Calibration) -> None:
    """Each bin's share of true positives against its mean score."""
    names = "mean_score", "accuracy", "ci_lo", "ci_hi"
    bins = np.array([calibration.reliability[name].to_numpy() for name in names])
    score, accuracy, low, high = bins[:, ~np.isnan(bins[0])]
    axes.plot(score, accuracy, "o-", color=BLUE, markersize=4, label="Measured")
    axes.fill_between(score, low, high, color=BLUE, alpha=0.15, linewidth=0, label="95% interval")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--", label="Perfectly calibrated")
    axes.set(xlabel="Mean score", ylabel="Share of true positives", xlim=(0, 1), ylim=(0, 1.02))
    _legend_above(axes)


@_chart
def error_costs(axes: Any, errors: ErrorTypes) -> None:
    """The AP that each type of error costs."""
    costs = np.nan_to_num([errors.delta_ap[name] for name in MAIN_ERRORS])
    labels = [f"{cost:+.3f}  ({errors.counts[name]:,})" for cost, name in zip(costs, MAIN_ERRORS, strict=True)]
    _named_bars(axes, _ERROR_NAMES, costs, labels, ORANGE)
    axes.set(xlabel=f"Gain in AP at IoU {errors.iou:g} if fixed (number of errors)", xlim=(0, 1.5 * costs.max() or 1))


@_chart
def confusions(axes: Any, matrix: ConfusionMatrix) -> None:
    """The classes of the greatest mix-ups; failing those, the classes with the most GTs."""
    counts = matrix.counts
    background = len(counts) - 1
    true, detected = np.nonzero(counts[:-1, :-1])
    pairs = np.stack([true, detected], axis=1)[np.argsort(-counts[true, detected], kind="stable")]
    ranked = [*pairs[pairs[:, 0] != pairs[:, 1]].ravel(), *np.argsort(-counts[:-1].sum(axis=1), kind="stable")]
    chosen = list(dict.fromkeys(ranked))[:MOST_CONFUSED_CLASSES]
    positions = [*chosen, background]
    names = _short(matrix.classes.names[chosen].tolist(), 16)
    shown = counts[np.ix_(positions, positions)]
    share = shown / np.maximum(1, counts[positions].sum(axis=1, keepdims=True))
    axes.pcolormesh(np.sqrt(share), cmap="Blues", vmin=0, vmax=1.1, edgecolors="white", linewidth=1.5)
    for row, column in zip(*np.nonzero(shown), strict=True):
        color = "white" if share[row, column] > 0.4 else INK
        axes.text(column + 0.5, row + 0.5, f"{shown[row, column]:,}", color=color, ha="center", va="center", size=8)
    middles = np.arange(len(positions)) + 0.5
    axes.set_xticks(middles, [*names, "(missed)"], color=INK, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(middles, [*names, "(background)"], color=INK)
    axes.set(xlabel="Detected as", ylabel="True class", ylim=(len(positions), 0), frame_on=False)
    axes.grid(visible=False)

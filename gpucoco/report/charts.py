"""The charts of the report and of `.plot()`. Each draws on an empty figure, and none touches pyplot."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import cell_text
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.errors import MAIN_ERRORS, ConfusionMatrix, ErrorTypes, mix_ups
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.errors import InvalidConfig
from gpucoco.params import Params

try:
    import matplotlib.style
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure
except ImportError:
    raise InvalidConfig("charts are drawn with matplotlib: pip install matplotlib") from None

P = ParamSpec("P")

BLUE = "#2563eb"
TEAL = "#0d9488"
ORANGE = "#ea580c"
INK = "#0f172a"
GREY = "#64748b"
PALE = "#e2e8f0"
_GRID = "#eef2f6"
_PAPER = "#ffffff"
_ON_BLUE = "#f8fafc"
# In the report these colours are variables of page.css, which has a light and a dark theme.
_THEMED = {BLUE: "blue", TEAL: "teal", ORANGE: "orange", INK: "ink", GREY: "muted", PALE: "line", _GRID: "faint"}
_THEMED[_PAPER] = "card"
_REPORT_INCHES = 5, 3.3  # On a phone a point is then about a pixel.
MOST_BARS = 100
BARS_PER_COLUMN = 25
# `.plot()` keeps to the user's own style instead.
_REPORT_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpucoco",  # The same evaluation then gives the same file.
    "font.size": 11,
    "legend.fontsize": 10.5,
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "axes.edgecolor": PALE,
    "axes.grid": True,
    "axes.labelcolor": GREY,
    "grid.color": _GRID,
    "lines.linewidth": 2,
    "text.color": INK,
    **{f"{axis}tick.color": INK for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
_ERROR_NAMES = ("Wrong class", "Poor location", "Both wrong", "Duplicate", "Background", "Missed object")


def new_figure() -> Figure:
    figure = Figure((5.6, 3.4), layout="constrained")
    FigureCanvasAgg(figure)  # Some loggers read the pixels from the figure's own canvas.
    return figure


def as_svg(chart: Callable[Concatenate[Figure, P], None], *args: P.args, **kwargs: P.kwargs) -> str:
    """The chart as an element of the report."""
    with matplotlib.style.context(["default", _REPORT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure = new_figure()
        figure.set_size_inches(_REPORT_INCHES)
        page = io.StringIO()
        chart(figure, *args, **kwargs)
        figure.savefig(page, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r"<[^>]*>", _themed, "<svg" + page.getvalue().split("<svg", 1)[1])


def _themed(tag: re.Match[str]) -> str:
    text = tag[0]
    for color, name in _THEMED.items():
        text = text.replace(f": {color}", f": var(--{name})")
    return text


def _axes(figure: Figure, columns: int = 1, named_rows: int = 0) -> list[Axes]:
    """So many side by side. The figure grows to have room for the names."""
    width, height = figure.get_size_inches()
    figure.set_size_inches(12 if columns > 1 else width, max(height, 0.7 + 0.19 * named_rows))
    each: list[Axes] = list(figure.subplots(1, columns, squeeze=False)[0])
    for axes in each:
        axes.spines[["top", "right"]].set_visible(False)
    return each


def _name_ticks(axis: Any, names: Iterable[object], width: int = 22, **style: Any) -> None:
    """On one line, and a $ stays a $. Long names lose their middle, since related ones often differ only at the end."""
    printable = ("".join(char if char.isprintable() else " " for char in cell_text(name)) for name in names)
    lines = (" ".join(name.split()) for name in printable)
    short = [line if len(line) <= width else f"{line[: width - 7]}…{line[-6:]}" for line in lines]
    axis.set_ticks(range(len(short)), short, parse_math=False, **style)


def _few_ticks(axes: Axes) -> None:
    """For small gains, whose numbers are long. Names leave the axis only part of the figure's width."""
    axes.locator_params("x", nbins=4, min_n_ticks=2)


def _legend_above(axes: Axes) -> None:
    columns = 4 if sum(map(len, axes.get_legend_handles_labels()[1])) < 30 else 2
    spacing = {"borderaxespad": 0.2, "borderpad": 0, "handlelength": 1.4, "columnspacing": 1, "labelspacing": 0.2}
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, **spacing)


def _named_bars(axes: Axes, named: Sequence[tuple[object, float]], color: str, labels: Sequence[str] = ()) -> None:
    drawn = axes.barh(range(len(named)), [value for _, value in named], min(0.66, 0.12 * len(named)), color=color)
    axes.bar_label(drawn, labels or None, fmt="%.3f", padding=4)
    _name_ticks(axes.yaxis, (name for name, _ in named))
    axes.grid(visible=False, axis="y")


def _all_values(axes: Axes, descending: Sequence[float], label: str, plural: str) -> None:
    curve = np.array(descending)
    axes.stairs(curve, np.arange(len(curve) + 1), fill=True, color=BLUE, alpha=0.85)
    axes.axhline(curve.mean(), color=ORANGE, linewidth=1.5, linestyle="--", label=f"Mean {curve.mean():.3f}")
    axes.set(xlabel=f"{len(curve):,} {plural}, best first", ylabel=label, xlim=(0, len(curve)), ylim=(0, 1.02))
    _legend_above(axes)


def all_classes(figure: Figure, descending: Sequence[float], label: str) -> None:
    _all_values(_axes(figure)[0], descending, label, "classes with objects" if label == "AP" else "classes")


def bars(figure: Figure, values: Iterable[tuple[object, float | None]], label: str, plural: str) -> None:
    """Named values from 0 to 1, where defined. Of too many, the best and the worst stand beside a curve of them all."""
    named = [(name, value) for name, value in values if value is not None]
    if len(named) <= MOST_BARS:
        columns = -(-len(named) // BARS_PER_COLUMN) or 1
        rows = -(-len(named) // columns) or 1
        each = _axes(figure, columns, rows)
        for column, axes in enumerate(each):
            _named_bars(axes, named[column * rows :][:rows], BLUE)
    else:
        named.sort(key=lambda pair: -pair[1])
        rows = BARS_PER_COLUMN
        best, every, worst = _axes(figure, 3, rows)
        each = [best, worst]
        for axes, which, part, color in ((best, "best", named[:rows], BLUE), (worst, "worst", named[-rows:], ORANGE)):
            _named_bars(axes, part, color)
            axes.set_title(f"The {which} {rows}", loc="left")
        _all_values(every, [value for _, value in named], label, plural)
    for axes in each:
        axes.set(xlabel=label, xlim=(0, 1.2), xticks=[0, 0.5, 1], ylim=(rows - 0.5, -0.5))


def class_ap(figure: Figure, per_class: Iterable[Mapping[str, Any]]) -> None:
    ranked = sorted(per_class, key=lambda row: -(row["ap"] or 0))
    bars(figure, [(row["category_name"], row["ap"]) for row in ranked], "AP", "classes with objects")


def precision_recall(
    figure: Figure, params: Params, precision: NDArray[np.float64], ap: Sequence[float], similarity: str
) -> None:
    """A curve [R] and an AP, which need not be its mean, for each IoU threshold. Up to three are coloured."""
    (axes,) = _axes(figure)
    ious, order = params.iou_thresholds, np.argsort(params.recall_thresholds)
    recall = np.take(params.recall_thresholds, order)
    named = [iou for iou in ious if round(iou, 9) in (0.5, 0.75, 0.9)] or ious[:3]
    colors = dict(zip(named, (BLUE, TEAL, ORANGE), strict=False))
    for iou, curve, value in zip(ious, precision[:, order], ap, strict=True):
        if iou in colors:
            axes.plot(recall, curve, color=colors[iou], label=f"{similarity} {iou:g}: AP {value:.3f}")
        else:
            axes.plot(recall, curve, color=PALE, linewidth=1, zorder=1)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    _legend_above(axes)


def differences(figure: Figure, rows: Iterable[Mapping[str, Any]], named_by: str, axis: str = "B - A") -> None:
    """The rows of a comparison that are defined, each with its interval. One whose interval includes 0 is grey."""
    rows = [row for row in rows if row["difference"] is not None]
    (axes,) = _axes(figure, 1, len(rows))
    gain, low, high = np.array([[row[name] for row in rows] for name in ("difference", "ci_lo", "ci_hi")], np.float64)
    colors = np.select([high < 0, low > 0], [ORANGE, TEAL], GREY).tolist()
    axes.axvline(0, color=GREY, linewidth=1)
    axes.hlines(range(len(rows)), low, high, colors, alpha=0.5)
    axes.scatter(gain, range(len(rows)), s=22, color=colors, zorder=3)
    _name_ticks(axes.yaxis, (row[named_by] for row in rows))
    _few_ticks(axes)
    axes.set(xlabel=axis, ylim=(max(1, len(rows)) - 0.5, -0.5))


def f1(figure: Figure, points: OperatingPoints) -> None:
    (axes,) = _axes(figure)
    curve = points.curve.sort_by("threshold")
    for name, color in (("precision", TEAL), ("recall", ORANGE), ("f1", BLUE)):
        axes.plot(curve["threshold"].to_numpy(), curve[name].to_numpy(), color=color, label=name.title())
    if points.best["threshold"] is not None:
        axes.axvline(points.best["threshold"], color=GREY, linewidth=1, linestyle=":")
        axes.plot(points.best["threshold"], points.best["f1"], "o", color=BLUE, markeredgecolor="white", markersize=9.5)
    axes.set(xlabel="Score threshold", ylim=(0, 1.02), xmargin=0)
    _legend_above(axes)


def reliability(figure: Figure, calibration: Calibration) -> None:
    (axes,) = _axes(figure)
    bins = np.array([calibration.reliability[name].to_numpy() for name in ("mean_score", "accuracy", "ci_lo", "ci_hi")])
    score, accuracy, low, high = bins[:, ~np.isnan(bins[0])]
    axes.plot(score, accuracy, "o-", color=BLUE, markersize=4, label="Measured")
    axes.fill_between(score, low, high, color=BLUE, alpha=0.15, linewidth=0, label="95% interval")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--", label="Perfectly calibrated")
    axes.set(xlabel="Mean score", ylabel="Share of true positives", xlim=(0, 1), ylim=(0, 1.02))
    _legend_above(axes)


def error_costs(figure: Figure, errors: ErrorTypes, similarity: str = "IoU") -> None:
    (axes,) = _axes(figure)
    costs = np.nan_to_num([errors.delta_ap[name] for name in MAIN_ERRORS])
    labels = [f"{cost:+.3f}  ({errors.counts[name]:,})" for cost, name in zip(costs, MAIN_ERRORS, strict=True)]
    _named_bars(axes, [*zip(_ERROR_NAMES, costs, strict=True)], ORANGE, labels)
    reach = 1.75 * np.abs(costs).max() or 1
    axes.set(xlim=(-reach if costs.min() < 0 else 0, reach), ylim=(len(costs) - 0.5, -0.5))
    _few_ticks(axes)
    axes.set_xlabel(f"Gain in AP at {similarity} {errors.iou:g} if fixed (errors)")


def _brief(count: int) -> str:
    """A cell has room for four characters."""
    return str(count) if count < 10_000 else f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:.1f}M"


def confusions(figure: Figure, matrix: ConfusionMatrix, most_classes: int) -> None:
    """The classes of the greatest mix-ups; failing those, the ones with the most GTs. Colours are shares of a row."""
    counts = matrix.counts
    ranked = [*mix_ups(matrix).ravel(), *np.argsort(-counts[:-1].sum(axis=1), kind="stable")]
    chosen = list(dict.fromkeys(ranked))[:most_classes]
    positions = [*chosen, len(counts) - 1]
    shown = counts[np.ix_(positions, positions)]
    share = shown / np.maximum(1, counts[positions].sum(axis=1, keepdims=True))
    texts = {(row, column): _brief(shown[row, column]) for row, column in np.argwhere(shown)}
    names = matrix._classes.names[chosen]
    _heat_map(figure, share, texts, [*names, "(background)"], [*names, "(missed)"], "Detected as")


def pixel_confusions(figure: Figure, pixels: NDArray[np.int64], names: Sequence[str]) -> None:
    """Each row in percent. A cell that would round to 0 is blank. The last of the `names` may have no row."""
    share = pixels / np.maximum(1, pixels.sum(axis=1, keepdims=True))
    texts = {(row, column): f"{100 * share[row, column]:.0f}" for row, column in np.argwhere(share > 0.005)}
    _heat_map(figure, share, texts, names[: len(share)], names, "Predicted as")


def _heat_map(
    figure: Figure,
    share: NDArray[np.float64],
    texts: Mapping[tuple[int, int], str],
    row_names: Sequence[object],
    column_names: Sequence[object],
    label: str,
) -> None:
    (axes,) = _axes(figure)
    figure.set_size_inches(figure.get_size_inches() * (1, 1.15) * max(1, share.shape[1] / 11))
    down, across = (np.arange(size + 1) - 0.5 for size in share.shape)
    blues = LinearSegmentedColormap.from_list("blues", [BLUE + "0c", BLUE + "ff"])  # The ground shows through.
    axes.pcolormesh(across, down, np.sqrt(share), cmap=blues, vmin=0, vmax=1, edgecolors=_PAPER, linewidth=1.5)
    for (row, column), text in texts.items():
        color = _ON_BLUE if share[row, column] > 0.5 else None
        axes.text(column, row, text, color=color, ha="center", va="center", size=9.5)
    _name_ticks(axes.xaxis, column_names, 16, rotation=30, ha="right", rotation_mode="anchor")
    _name_ticks(axes.yaxis, row_names, 16)
    axes.set(xlabel=label, ylabel="True class", ylim=(down[-1], down[0]), frame_on=False)
    axes.grid(visible=False)


def qualities(figure: Figure, rq: NDArray[np.float64], sq: NDArray[np.float64], is_thing: NDArray[np.bool_]) -> None:
    """A match has an IoU above 0.5, so SQ has too."""
    (axes,) = _axes(figure)
    for name, chosen, color, marker in (("Things", is_thing, BLUE, "o"), ("Stuff", ~is_thing, ORANGE, "s")):
        axes.scatter(rq[chosen], sq[chosen], s=30, color=color, marker=marker, alpha=0.75, linewidths=0, label=name)
    axes.set(xlabel="RQ: how reliably it is found", ylabel="SQ: how well it fits", xlim=(0, 1.02), ylim=(0.48, 1.02))
    _legend_above(axes)

"""Draws the ratios of saved measurements: python -m bench.chart OUT.png SAVED.json..."""

import math
import sys

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bench import report
from bench.harness import OURS, WITH_CURVES

MET = "#2563eb"
MISSED = "#ea580c"
NO_TARGET = "#9ca3af"
TICKS = (0.2, 0.5, 1, 2, 5, 10, 20, 50)  # A bar stops at the ends of this range, but its label is true.
ROWS = 48  # the most bars in a column, for up to three columns


def colour(goal):
    return MISSED if goal.missed else MET if goal.target else NO_TARGET


def draw_column(axes, measurements, height):
    """Bars on a logarithmic scale from the peer's own speed. One with the curves is a paler bar below its case's."""
    place = 0
    labels = {}
    for measurement in measurements:
        for ours in (ours for ours in (OURS, WITH_CURVES) if ours in measurement.goals):
            goal = measurement.goals[ours]
            end = min(max(goal.ratio, TICKS[0]), TICKS[-1])
            axes.barh(place, end - 1, height=0.75, left=1, color=colour(goal), alpha=1 if ours == OURS else 0.45)
            if goal.target:
                axes.vlines(goal.target, place - 0.45, place + 0.45, color="black", linewidth=1)
            label = f"{goal.ratio:.1f}" + " cold" * (measurement.fastest_peer in measurement.cold)
            axes.text(1.1 * max(end, goal.target or 1, 1), place, label, fontsize=7, va="center")
            if ours == OURS:
                labels[place] = measurement.name
            place += 1
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xscale="log", xlim=(TICKS[0], 2.5 * TICKS[-1]), ylim=(height - 0.4, -0.6))
    axes.set_yticks(list(labels), labels.values(), fontsize=8)
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS], fontsize=8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def draw(measurements, path):
    """Draws the cases that have a peer, in up to three columns of about as many bars each."""
    measurements = [each for each in measurements if each.fastest_peer]
    bars = [1 + (WITH_CURVES in each.seconds) for each in measurements]
    columns = [[] for _ in range(min(3, math.ceil(sum(bars) / ROWS)))]
    for number, measurement in enumerate(measurements):
        columns[len(columns) * sum(bars[:number]) // sum(bars)].append(measurement)
    height = math.ceil(sum(bars) / len(columns)) + 1
    figure = Figure(figsize=(max(9, 4.2 * len(columns)), 1.2 + 0.165 * height), layout="constrained")
    for axes, some in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        draw_column(axes, some, height)
    legend = [
        Patch(color=MET, label="to the summary figures"),
        Patch(color=MET, alpha=0.45, label="with precision and scores read"),
        Line2D([], [], color="black", marker="|", linestyle="", label="target"),
        Patch(color=MISSED, label="missed"),
        Patch(color=NO_TARGET, label="no target"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
    figure.suptitle("The fastest peer's time over gpucoco's", fontsize=11)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw([measurement for run in report.load(sys.argv[2:]).values() for measurement in run], sys.argv[1])

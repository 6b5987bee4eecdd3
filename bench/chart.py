"""Draws the ratios of saved measurements: python -m bench.chart OUT.png SAVED.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness import Measurement

MET, MISSED = "#2563eb", "#ea580c"


def draw(measurements, path):
    """Two columns of bars, on a logarithmic scale from the peer's own speed."""
    half = -(-len(measurements) // 2)
    figure = Figure(figsize=(11, 1 + 0.19 * half), layout="constrained")
    for axes, some in zip(figure.subplots(1, 2), (measurements[:half], measurements[half:]), strict=True):
        places, ratios = range(len(some)), [m.ratio for m in some]
        colours = [MISSED if m.target and m.ratio < m.target else MET for m in some]
        axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.scatter([m.target for m in some], places, marker="|", color="black", zorder=3)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(xscale="log", xlim=(0.5, 200), ylim=(half - 0.4, -0.6))
        axes.set_yticks(places, [m.name for m in some], fontsize=8)
        axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The fastest peer's time over gpucoco's. A tick marks the target; orange missed it.", fontsize=11)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    runs = [run for file in sys.argv[2:] for run in json.loads(Path(file).read_text()).values()]
    measurements = [Measurement(**saved) for run in runs for saved in run]
    draw([measurement for measurement in measurements if measurement.ratio], sys.argv[1])

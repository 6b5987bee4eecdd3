"""Brings the state of an older pickle up to the current version. `torch/legacy.py` does so for the metric.

Version 0 (release 0.1.0) has no number, and names the modules that its classes lay in. Version 1 (release 0.2.0) names
the evaluator, the metric and their parts by their public package, and lacks an evaluator's evidence. Its other classes
still have no number, and name their modules. A class that any file in tests/stored_pickles names must therefore stay
in its module, or that module be listed in `MOVED`.
"""

from typing import Any

# Modules that such pickles name, and where their classes are now. `import gpucoco` enters them in `sys.modules`.
MOVED = {
    "gpucoco.analysis.cells": "gpucoco.analyses",
    "gpucoco.analysis.comparison": "gpucoco.comparison",
    "gpucoco.analysis.retained": "gpucoco.analysis.by_cell",
    "gpucoco.counters": "gpucoco.evaluator",
    "gpucoco.feeding": "gpucoco.evaluator",
    "gpucoco.mistakes": "gpucoco.errors",
    "gpucoco.summary": "gpucoco.instances.summary",
    "gpucoco.torch.image_log": "gpucoco.torch.legacy",
    "gpucoco.torch.tally": "gpucoco.torch.legacy",
}


def upgrade(name: str, version: int, state: dict[str, Any]) -> dict[str, Any]:
    """`name` is that of the public class."""
    if name == "Dataset" and version == 0:
        return state | {axis: state[axis].values for axis in ("images", "categories")}
    if name == "ConfusionMatrix" and version == 0:
        return state | {"_classes": state["classes"]}
    if name == "Results" and "_boxes" in state:  # Those of `COCO.loadRes`, which have no version.
        return {"_columns" if key == "_boxes" else key: value for key, value in state.items()}
    if name == "StreamingEvaluator" and version < 2:
        return state | {"evidence": None, "totals": {}}
    return state

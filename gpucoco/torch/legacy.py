"""Opens the pickles of `MeanAveragePrecision` and `CocoEvaluator` that have version 0 or 1."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpucoco.errors import WarnOnce
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.group import EvaluatorGroup, Image  # noqa: F401  # Pickles look for `Image` here.
from gpucoco.torch.inputs import evaluator_name

_ADDED_SINCE = {"backend": "pycocotools", "checks": "immediate", "retain_iou": False, "error_analysis": False}


class Saved:
    """Takes the attributes of a pickled `Tally` or `ImageLog`."""


Tally = ImageLog = Saved


class UncheckedBatch(NamedTuple):
    ids: Any
    labels: Any


def upgraded_coco_evaluator(state: dict[str, Any]) -> dict[str, Any]:
    """Pickling an evaluator checked its batches, so every image in `img_ids` counts."""
    options = next(iter(state["coco_eval"].values()))._options | {"duplicates": "first"}
    options |= {"label_map": state.pop("_label_map"), "checks": state.pop("_checks", "immediate")}
    if evaluators := state.pop("_evaluators"):
        images = [(id,) for id in state["img_ids"]]
        state["_group"] = EvaluatorGroup(evaluators, WarnOnce(), [images])
    kept = {name: value for name, value in state.items() if name not in ("_unchecked", "_batches_checked")}
    return {"_kept": {}, "class_names": None, "file_names": None, "_options": options, **kept}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A metric's state in today's layout."""
    state = {**_ADDED_SINCE, "_inputs": [], **state}
    for holder in (state, state["_cache"] or {}):  # A synced metric has put its own rank's images aside.
        if (tally := holder.pop("_tally", None)) is not None:
            saved = tally if isinstance(tally, dict) else vars(tally) | {"images": tally._log._ranks}
            evaluators = {evaluator_name(*key): _taking_nan(each) for key, each in saved["evaluators"].items()}
            holder["_group"] = EvaluatorGroup(evaluators, WarnOnce(), saved["images"])
            state["_inputs"] += saved.get("inputs", [])
    return state


def _taking_nan(evaluator: StreamingEvaluator) -> StreamingEvaluator:
    """Release 0.1.0 refused a detection that is not finite."""
    options: dict[str, Any] = evaluator.options | {"non_finite": "false_positive"}
    return StreamingEvaluator.from_partials(None, evaluator.params, [evaluator.snapshot_to_partial(0)], **options)

"""Replacements for the evaluators that PyTorch training code carries."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gpucoco.torch.coco_evaluator import CocoEvaluator

if TYPE_CHECKING:
    from gpucoco.torch.jaccard import MulticlassJaccardIndex
    from gpucoco.torch.metric import MeanAveragePrecision
    from gpucoco.torch.panoptic_quality import PanopticQuality

__all__ = ["CocoEvaluator", "MeanAveragePrecision", "MulticlassJaccardIndex", "PanopticQuality"]
_MODULES = {
    "MeanAveragePrecision": "metric",
    "MulticlassJaccardIndex": "jaccard",
    "PanopticQuality": "panoptic_quality",
}


def __getattr__(name: str) -> Any:
    """torchmetrics takes seconds to import, and `CocoEvaluator` does without it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

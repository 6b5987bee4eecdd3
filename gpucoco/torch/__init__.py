"""Replacements for the evaluators that PyTorch training code carries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpucoco.torch.coco_evaluator import CocoEvaluator

if TYPE_CHECKING:
    from gpucoco.torch.metric import MeanAveragePrecision

__all__ = ["CocoEvaluator", "MeanAveragePrecision"]


def __getattr__(name: str) -> Any:
    """torchmetrics takes seconds to import, and `CocoEvaluator` does without it."""
    if name != "MeanAveragePrecision":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpucoco.torch.metric import MeanAveragePrecision

    return MeanAveragePrecision

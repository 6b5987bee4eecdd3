"""A streaming COCO evaluator that runs on the GPU, and returns pycocotools' numbers bit for bit."""

import importlib.util
from typing import TYPE_CHECKING

from gpucoco import pickling

if TYPE_CHECKING:
    from gpucoco.analyses import Cells
    from gpucoco.analysis.calibration import Calibration
    from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
    from gpucoco.analysis.lrp import Lrp
    from gpucoco.analysis.operating_points import OperatingPoints
    from gpucoco.analysis.slices import Slices
    from gpucoco.analysis.tables import Tables
    from gpucoco.analysis.thresholds import Thresholds
    from gpucoco.comparison import Comparison, Comparisons, compare, compare_all
    from gpucoco.data.batches import Detections, Targets
    from gpucoco.data.dataset import Dataset
    from gpucoco.data.frame import Frame
    from gpucoco.errors import (
        DeviceUnavailable,
        EvalError,
        EvalWarning,
        InvalidAnnotation,
        InvalidConfig,
        OutOfBudget,
        PartialDatasetMismatch,
        PartialError,
        PartialFormatMismatch,
        PartialParamsMismatch,
        PartialPartitionOverlap,
        PartialRankCollision,
        PerPairOverflow,
        RankFailed,
    )
    from gpucoco.evaluator import GridMeta, StreamingEvaluator, UpdateReport, evaluate
    from gpucoco.instances.summary import Summary
    from gpucoco.io.export import export
    from gpucoco.label_maps.files import evaluate_panoptic, evaluate_semantic
    from gpucoco.label_maps.panoptic import PanopticEvaluator, PanopticSummary
    from gpucoco.label_maps.segments import Segments
    from gpucoco.label_maps.semantic import SemanticEvaluator, SemanticSummary
    from gpucoco.params import Params
    from gpucoco.state.budget import MemoryBudget

pickling.alias_moved_modules()

__version__ = "0.3.0"

__all__ = [
    "Calibration",
    "Cells",
    "Comparison",
    "Comparisons",
    "ConfusionMatrix",
    "Dataset",
    "Detections",
    "DeviceUnavailable",
    "ErrorTypes",
    "EvalError",
    "EvalWarning",
    "Frame",
    "GridMeta",
    "InvalidAnnotation",
    "InvalidConfig",
    "Lrp",
    "MemoryBudget",
    "OperatingPoints",
    "OutOfBudget",
    "PanopticEvaluator",
    "PanopticSummary",
    "Params",
    "PartialDatasetMismatch",
    "PartialError",
    "PartialFormatMismatch",
    "PartialParamsMismatch",
    "PartialPartitionOverlap",
    "PartialRankCollision",
    "PerPairOverflow",
    "RankFailed",
    "Segments",
    "SemanticEvaluator",
    "SemanticSummary",
    "Slices",
    "StreamingEvaluator",
    "Summary",
    "Tables",
    "Targets",
    "Thresholds",
    "UpdateReport",
    "compare",
    "compare_all",
    "evaluate",
    "evaluate_panoptic",
    "evaluate_semantic",
    "export",
]

# A public name is looked for in these modules in turn, so a program loads only those up to the last that it needs.
_MODULES = (
    "errors",
    "data.frame",
    "data.batches",
    "data.dataset",
    "params",
    "state.budget",
    "instances.summary",
    "evaluator",
    "analyses",
    "analysis.calibration",
    "analysis.errors",
    "analysis.lrp",
    "analysis.operating_points",
    "analysis.slices",
    "analysis.tables",
    "analysis.thresholds",
    "io.export",
    "comparison",
    "label_maps.panoptic",
    "label_maps.segments",
    "label_maps.semantic",
    "label_maps.files",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            members = vars(importlib.import_module(f"{__name__}.{module}"))
            globals().update({each: members[each] for each in __all__ if each in members and each not in globals()})
            if name in globals():
                return globals()[name]
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

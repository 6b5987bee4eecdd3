"""A streaming COCO evaluator that runs on the GPU, and returns pycocotools' numbers bit for bit."""

from gpucoco.data.batches import Detections, Targets
from gpucoco.data.dataset import Dataset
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
from gpucoco.params import Params
from gpucoco.state.budget import MemoryBudget
from gpucoco.summary import Summary

__all__ = [
    "Dataset",
    "Detections",
    "DeviceUnavailable",
    "EvalError",
    "EvalWarning",
    "GridMeta",
    "InvalidAnnotation",
    "InvalidConfig",
    "MemoryBudget",
    "OutOfBudget",
    "Params",
    "PartialDatasetMismatch",
    "PartialError",
    "PartialFormatMismatch",
    "PartialParamsMismatch",
    "PartialPartitionOverlap",
    "PartialRankCollision",
    "PerPairOverflow",
    "RankFailed",
    "StreamingEvaluator",
    "Summary",
    "Targets",
    "UpdateReport",
    "evaluate",
]

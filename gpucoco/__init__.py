"""A streaming COCO evaluator that runs on the GPU, and returns pycocotools' numbers bit for bit."""

from gpucoco import pickling
from gpucoco.analyses import Cells
from gpucoco.analysis.calibration import Calibration
from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
from gpucoco.analysis.lrp import Lrp
from gpucoco.analysis.operating_points import OperatingPoints
from gpucoco.analysis.slices import Slices
from gpucoco.analysis.tables import Tables
from gpucoco.analysis.thresholds import Thresholds
from gpucoco.comparison import Comparison, compare, compare_all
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

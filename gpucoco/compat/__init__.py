"""The classes of pycocotools and its relatives, on `StreamingEvaluator`."""

from __future__ import annotations

from gpucoco.compat import coco, cocoeval, mask
from gpucoco.compat.coco import COCO
from gpucoco.compat.cocoeval import COCOeval
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.installing import PYCOCOTOOLS_VERSION, install
from gpucoco.compat.lvis import LVIS, LVISEval, LVISResults
from gpucoco.compat.params import Params

__all__ = [
    "COCO",
    "LVIS",
    "COCOeval",
    "COCOeval_faster",
    "LVISEval",
    "LVISResults",
    "Params",
    "coco",
    "cocoeval",
    "install",
    "mask",
]
__version__ = PYCOCOTOOLS_VERSION

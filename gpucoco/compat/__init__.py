"""pycocotools' classes, on `StreamingEvaluator`."""

from __future__ import annotations

import importlib.util
import sys

from gpucoco.compat import coco, cocoeval, mask
from gpucoco.compat.coco import COCO
from gpucoco.compat.cocoeval import COCOeval
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.params import Params

__all__ = ["COCO", "COCOeval", "COCOeval_faster", "Params", "install", "mask"]
__version__ = "2.0.11"  # This is the pycocotools release that is imitated. mmdetection reads it.


def install(*, faster_coco_eval: bool = False) -> None:
    """Make `import pycocotools` give this package, and optionally `import faster_coco_eval` too.

    Call it before the code that imports them: names that were imported earlier keep their meaning.
    """
    package = sys.modules[__name__]
    sys.modules["pycocotools"] = package
    sys.modules.update({"pycocotools.coco": coco, "pycocotools.cocoeval": cocoeval, "pycocotools.mask": mask})
    for module in (coco, cocoeval):
        vars(module)["maskUtils"] = mask  # detectron2 imports it from there.
    if not faster_coco_eval:
        return
    if "faster_coco_eval" in sys.modules or importlib.util.find_spec("faster_coco_eval"):
        # Whatever is not replaced stays the real package's.
        vars(importlib.import_module("faster_coco_eval")).update(COCO=COCO, COCOeval_faster=COCOeval_faster)
    else:
        sys.modules.update({"faster_coco_eval": package, "faster_coco_eval.core": package})
        sys.modules["faster_coco_eval.core.mask"] = mask
        vars(package)["core"] = package

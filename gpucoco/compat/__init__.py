"""The classes of pycocotools and its relatives, and `install`, which puts them under those packages' names."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from gpucoco.compat import coco, cocoeval, faster, mask, xtcoco
from gpucoco.compat.coco import COCO
from gpucoco.compat.cocoeval import COCOeval
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.lvis import LVIS, LVISEval, LVISResults
from gpucoco.compat.lvis import Params as _LVISParams
from gpucoco.compat.panoptic import pq_compute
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
    "pq_compute",
]
__version__ = "2.0.11"  # The release of pycocotools that is imitated. mmdetection reads it.

_CODEC = {name: getattr(mask, name) for name in mask.__all__}


def _imported(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, ValueError):  # An extension that was built for NumPy 1 raises ValueError.
        return None


def _replace(modules: Mapping[str, Mapping[str, object]]) -> None:
    """Registers a copy of each module, or an empty one if there is none, with these names set. Parents come first.

    The originals stay as they are, for the code that has imported them already.
    """
    originals = {name: _imported(name) for name in modules}
    for name, replacements in modules.items():
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)  # Without it, importlib.util.find_spec would raise.
        vars(module).update(vars(original) if (original := originals[name]) else {}, **replacements)
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _replace_coco_package(name: str, coco_class: type, evaluation_class: type, **top_level: str) -> None:
    _replace(
        {
            name: top_level,
            f"{name}.mask": _CODEC,
            f"{name}.coco": {"COCO": coco_class, "maskUtils": mask},
            f"{name}.cocoeval": {"COCOeval": evaluation_class, "Params": Params, "maskUtils": mask},
        }
    )


def _replace_faster_coco_eval() -> type[COCO]:
    """Returns the `COCO` class for pycocotools to have. The package's own evaluators take no other."""
    if package := _imported("faster_coco_eval"):
        # Its submodules import these names from the package that they were loaded by, so that one is changed.
        from gpucoco.compat import beside_faster as classes

        vars(package).update(COCO=classes.COCO, COCOeval_faster=classes.COCOeval_faster)
        return classes.PycocotoolsCOCO
    names = {"COCO": faster.COCO, "COCOeval_faster": faster.InstalledCOCOeval}
    _replace(
        {
            "faster_coco_eval": names | {"mask": mask, "init_as_pycocotools": install},
            "faster_coco_eval.core": names,
            "faster_coco_eval.core.mask": _CODEC,
        }
    )
    return COCO


def _replace_lvis() -> None:
    readers = {"LVIS": LVIS, "LVISResults": LVISResults}
    _replace(
        {
            "lvis": readers | {"LVISEval": LVISEval},
            "lvis.lvis": {"LVIS": LVIS},
            "lvis.results": readers,
            "lvis.eval": readers | {"LVISEval": LVISEval, "Params": _LVISParams},
        }
    )
    if drawing := sys.modules.get("lvis.vis"):  # `LVISVis` checks the classes of its arguments.
        vars(drawing).update(readers)


def install(
    *, faster_coco_eval: bool = False, lvis: bool = False, xtcocotools: bool = False, panopticapi: bool = False
) -> None:
    """Make `import pycocotools` give gpucoco's classes.

    `faster_coco_eval`, `lvis`, `xtcocotools` and `panopticapi` do the same for those packages. Call it before the code
    that imports them: names that were imported earlier keep their meaning. Whatever gpucoco does not replace stays the
    real package's, if that is installed.
    """
    coco_class = _replace_faster_coco_eval() if faster_coco_eval else COCO
    _replace_coco_package("pycocotools", coco_class, COCOeval, __version__=__version__)
    if lvis:
        _replace_lvis()
    if xtcocotools:
        _replace_coco_package("xtcocotools", xtcoco.COCO, xtcoco.COCOeval)
    if panopticapi:
        _replace({"panopticapi": {}, "panopticapi.evaluation": {"pq_compute": pq_compute}})

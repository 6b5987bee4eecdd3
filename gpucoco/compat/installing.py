"""Puts gpucoco's classes under the names of the packages that they replace."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpucoco.compat import coco, cocoeval, faster, mask, xtcoco
from gpucoco.compat import lvis as own_lvis

PYCOCOTOOLS_VERSION = "2.0.11"  # This is the release that is imitated. mmdetection reads it.

_CODEC = {name: getattr(mask, name) for name in ("area", "decode", "encode", "frPyObjects", "iou", "merge", "toBbox")}


def _imported(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, ValueError):  # An extension that was built for NumPy 1 raises ValueError.
        return None


def _replace(modules: dict[str, dict[str, Any]]) -> None:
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
            f"{name}.cocoeval": {"COCOeval": evaluation_class, "Params": cocoeval.Params, "maskUtils": mask},
        }
    )


def _replace_faster_coco_eval() -> type[coco.COCO]:
    """Returns the `COCO` class for pycocotools to have. The package's own evaluators take no other."""
    if package := _imported("faster_coco_eval"):
        # Its submodules import these names from the package that they were loaded by, so that one is changed.
        classes = importlib.import_module("gpucoco.compat.beside_faster")
        vars(package).update(COCO=classes.COCO, COCOeval_faster=classes.COCOeval_faster)
        return classes.PycocotoolsCOCO  # type: ignore[no-any-return]
    names = {"COCO": faster.COCO, "COCOeval_faster": faster.InstalledCOCOeval}
    _replace(
        {
            "faster_coco_eval": names | {"mask": mask, "init_as_pycocotools": install},
            "faster_coco_eval.core": names,
            "faster_coco_eval.core.mask": _CODEC,
        }
    )
    return coco.COCO


def _replace_lvis() -> None:
    readers = {"LVIS": own_lvis.LVIS, "LVISResults": own_lvis.LVISResults}
    _replace(
        {
            "lvis": readers | {"LVISEval": own_lvis.LVISEval},
            "lvis.lvis": {"LVIS": own_lvis.LVIS},
            "lvis.results": readers,
            "lvis.eval": readers | {"LVISEval": own_lvis.LVISEval, "Params": own_lvis.Params},
        }
    )
    if drawing := sys.modules.get("lvis.vis"):  # `LVISVis` checks the classes of its arguments.
        vars(drawing).update(readers)


def install(*, faster_coco_eval: bool = False, lvis: bool = False, xtcocotools: bool = False) -> None:
    """Make `import pycocotools` give gpucoco's classes.

    `faster_coco_eval`, `lvis` and `xtcocotools` do the same for those packages. Call it before the code that imports
    them: names that were imported earlier keep their meaning. Whatever gpucoco does not replace stays the real
    package's, if that is installed.
    """
    coco_class = _replace_faster_coco_eval() if faster_coco_eval else coco.COCO
    _replace_coco_package("pycocotools", coco_class, cocoeval.COCOeval, __version__=PYCOCOTOOLS_VERSION)
    if lvis:
        _replace_lvis()
    if xtcocotools:
        _replace_coco_package("xtcocotools", xtcoco.COCO, xtcoco.COCOeval)

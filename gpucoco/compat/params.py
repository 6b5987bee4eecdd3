"""pycocotools' `Params`, and what they mean to `StreamingEvaluator`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

import gpucoco.params
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig


class Params:
    """What `COCOeval` evaluates. Change any attribute before `evaluate`."""

    def __init__(self, iouType: str = "segm") -> None:
        self._set_defaults(iouType)
        self.iouType = iouType
        self.useSegm: int | None = None

    def _set_defaults(self, iou_type: str) -> None:
        defaults = gpucoco.params.Params(iou_type=iou_type)
        self.imgIds: Any = []
        self.catIds: Any = []
        self.iouThrs: Any = np.array(defaults.iou_thresholds)
        self.recThrs: Any = np.array(defaults.recall_thresholds)
        self.maxDets: Any = list(defaults.caps)
        self.areaRng: Any = [list(ends) for ends in defaults.areas.values()]
        self.areaRngLbl = list(defaults.areas)
        self.useCats = 1
        if iou_type == "keypoints":
            self.kpt_oks_sigmas = np.array(gpucoco.params.Params(iou_type="keypoints").resolved("coco").sigmas)

    def setDetParams(self) -> None:
        self._set_defaults("bbox")

    def setKpParams(self) -> None:
        self._set_defaults("keypoints")


def copied(p: Any) -> Any:
    """A deep copy, without going through the ids one by one."""
    return copy.deepcopy(p, {id(ids): copy.copy(ids) for ids in (p.imgIds, p.catIds)})


def sorted_ids(name: str, ids: Any) -> list[Id]:
    return list(Ids(gpucoco.params.distinct_ids(name, ids)).values)


def grid_of(p: Any, protocol: str, **selection: Any) -> gpucoco.params.Params:
    """With the images and categories of `selection` only. `p` may be pycocotools' own."""
    labels = [*p.areaRngLbl, *(f"area{n}" for n in range(len(p.areaRngLbl), len(p.areaRng)))]
    areas = dict(zip(labels, p.areaRng, strict=False))
    if len(areas) != len(p.areaRng):
        raise InvalidConfig(f"params.areaRngLbl is {p.areaRngLbl}; give each range a label of its own")
    return gpucoco.params.Params(
        iou_type=p.iouType,
        iou_thresholds=p.iouThrs,
        recall_thresholds=p.recThrs,
        area_ranges=areas,
        max_dets=p.maxDets,
        use_cats=p.useCats,
        protocol=protocol,
        sigmas=getattr(p, "kpt_oks_sigmas", None) if p.iouType == "keypoints" else None,
        **selection,
    )

"""pycocotools' `Params`, and what they mean to `StreamingEvaluator`."""

import copy
from collections.abc import Sequence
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

    def _set_defaults(self, iouType: str) -> None:
        defaults = gpucoco.params.Params(iou_type=iouType)
        self.imgIds: Any = []
        self.catIds: Any = []
        self.iouThrs: Any = np.array(defaults.iou_thresholds)
        self.recThrs: Any = np.array(defaults.recall_thresholds)
        self.maxDets: Any = list(defaults.caps)
        self.areaRng: Any = [list(ends) for ends in defaults.areas.values()]
        self.areaRngLbl = list(defaults.areas)
        self.useCats = 1
        if iouType == "keypoints":
            self.kpt_oks_sigmas = np.array(defaults.geometry.default_sigmas)

    def setDetParams(self) -> None:
        """Go back to the defaults for boxes and masks."""
        self._set_defaults("bbox")

    def setKpParams(self) -> None:
        """Go back to the defaults for keypoints."""
        self._set_defaults("keypoints")


def copied(p: Any) -> Any:
    """A deep copy, without going through the ids one by one."""
    return copy.deepcopy(p, {id(ids): copy.copy(ids) for ids in (p.imgIds, p.catIds)})


def sorted_ids(name: str, ids: Any) -> list[Id]:
    """The distinct ids in ascending order. `name` is for the error, if they are not ids."""
    return list(Ids(gpucoco.params.distinct_ids(name, ids)).values)


def grid_of(
    p: Any, protocol: str, *, category_ids: Sequence[Id] | None = None, image_ids: Sequence[Id] | None = None
) -> gpucoco.params.Params:
    """`p` as gpucoco's parameters, without its own images and categories. `p` may be pycocotools' own."""
    labels = [*p.areaRngLbl, *(f"area{n}" for n in range(len(p.areaRngLbl), len(p.areaRng)))]
    areas = dict(zip(labels, p.areaRng, strict=False))
    if len(areas) != len(p.areaRng):
        raise InvalidConfig(f"params.areaRngLbl is {p.areaRngLbl}; give each range a label of its own")
    return gpucoco.params.Params(
        iou_type=str(p.iouType),  # None must be refused, and not stand for the default.
        iou_thresholds=p.iouThrs,
        recall_thresholds=p.recThrs,
        area_ranges=areas,
        max_dets=p.maxDets,
        use_cats=p.useCats,
        protocol=protocol,
        sigmas=getattr(p, "kpt_oks_sigmas", None) if p.iouType == "keypoints" else None,
        category_ids=category_ids,
        image_ids=image_ids,
    )

"""One similarity per IoU type."""

from __future__ import annotations

from gpucoco.backend import Backend
from gpucoco.pipeline.geometry.base import Geometry
from gpucoco.pipeline.geometry.boxes import Boxes
from gpucoco.pipeline.geometry.keypoints import Keypoints
from gpucoco.pipeline.geometry.masks import Boundaries, Segmentations, SizedByMask
from gpucoco.pipeline.plan import Plan

_GEOMETRIES: dict[str, type[Geometry]] = {
    "bbox": Boxes,
    "segm": Segmentations,
    "keypoints": Keypoints,
    "boundary": Boundaries,
}


def geometry_for(backend: Backend, plan: Plan, floor: float) -> Geometry:
    geometry = _GEOMETRIES[plan.params.iou_type](backend, plan, floor)
    if plan.params.detection_area == "mask" and not isinstance(geometry, Segmentations):
        return SizedByMask(geometry)
    return geometry

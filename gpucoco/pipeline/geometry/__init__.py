"""One similarity per IoU type."""

from __future__ import annotations

from gpucoco.backend import Backend
from gpucoco.pipeline.geometry.base import Geometry
from gpucoco.pipeline.geometry.boxes import Boxes
from gpucoco.pipeline.geometry.keypoints import Keypoints
from gpucoco.pipeline.plan import Plan

_GEOMETRIES: dict[str, type[Geometry]] = {"bbox": Boxes, "keypoints": Keypoints}


def geometry_for(backend: Backend, plan: Plan) -> Geometry:
    return _GEOMETRIES[plan.params.iou_type](backend, plan)

"""One geometry for each IoU type."""

from __future__ import annotations

from gpucoco.geometry.base import Geometry
from gpucoco.geometry.boxes import Boxes
from gpucoco.geometry.keypoints import Keypoints
from gpucoco.geometry.masks.geometry import Boundaries, Segmentations, sized_by_mask
from gpucoco.geometry.oriented import OrientedBoxes

GEOMETRIES: dict[str, type[Geometry]] = {
    each.name: each for each in (Boxes, Segmentations, Keypoints, Boundaries, OrientedBoxes)
}


def geometry_for(iou_type: str, detection_area: str | None) -> type[Geometry]:
    return sized_by_mask(GEOMETRIES[iou_type]) if detection_area == "mask" else GEOMETRIES[iou_type]

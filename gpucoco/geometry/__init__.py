"""One geometry for each IoU type."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpucoco.backend import Backend
from gpucoco.geometry.base import Geometry
from gpucoco.geometry.boxes import Boxes
from gpucoco.geometry.keypoints import Keypoints
from gpucoco.geometry.masks.geometry import Boundaries, Segmentations, sized_by_mask

if TYPE_CHECKING:
    from gpucoco.config import Config

GEOMETRIES: dict[str, type[Geometry]] = {each.name: each for each in (Boxes, Segmentations, Keypoints, Boundaries)}


def geometry_for(backend: Backend, config: Config, threshold: float) -> Geometry:
    geometry = config.geometry
    if config.params.detection_area == "mask":
        geometry = sized_by_mask(geometry)
    return geometry(backend, config, threshold)

"""One geometry for each IoU type."""

from __future__ import annotations

from collections.abc import Sequence

from gpucoco.data.batches import Batch
from gpucoco.data.dataset import Dataset
from gpucoco.geometry.base import Geometry
from gpucoco.geometry.boxes import Boxes
from gpucoco.geometry.gaussians import Gaussians
from gpucoco.geometry.keypoints import Keypoints
from gpucoco.geometry.masks.geometry import Boundaries, Segmentations, sized_by_mask
from gpucoco.geometry.oriented import OrientedBoxes

GEOMETRIES: dict[str, type[Geometry]] = {
    each.name: each for each in (Boxes, Segmentations, Keypoints, Boundaries, OrientedBoxes, Gaussians)
}
DEFAULT_IOU_TYPE = Boxes.name


def geometry_for(iou_type: str, detection_area: str | None) -> type[Geometry]:
    return sized_by_mask(GEOMETRIES[iou_type]) if detection_area == "mask" else GEOMETRIES[iou_type]


def open_iou_types(dataset: Dataset | None) -> tuple[str, ...]:
    """What `iou_type_for` may say of this ground truth, first its answer before any batch."""
    if dataset is None:
        return Boxes.name, OrientedBoxes.name
    return (OrientedBoxes.name, Boxes.name) if dataset.is_oriented else (Boxes.name,)


def iou_type_for(dataset: Dataset | None, sides: Sequence[Batch]) -> str:
    """The IoU type where the caller names none: that of oriented boxes if both sides are those.

    A batch that has neither rows nor corners says nothing.
    """
    is_oriented = [] if dataset is None else [dataset.is_oriented]
    is_oriented += [given for side in sides if (given := OrientedBoxes.is_given(side)) or side.has_rows()]
    return OrientedBoxes.name if is_oriented and all(is_oriented) else Boxes.name

"""One geometry for each IoU type."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping, Sequence

from gpucoco.data.batches import Batch
from gpucoco.data.dataset import Dataset
from gpucoco.geometry.base import Geometry
from gpucoco.geometry.boxes import Boxes
from gpucoco.geometry.oriented import OrientedBoxes

# Each IoU type's module and class.
_HOMES = {
    "bbox": ("boxes", "Boxes"),
    "segm": ("masks.geometry", "Segmentations"),
    "keypoints": ("keypoints", "Keypoints"),
    "boundary": ("masks.geometry", "Boundaries"),
    "obb": ("oriented", "OrientedBoxes"),
    "probiou": ("gaussians", "Gaussians"),
}


class _Geometries(Mapping[str, type[Geometry]]):
    """Each is loaded at its first use, since those of masks take longer to load than a small file takes to score."""

    def __getitem__(self, iou_type: str) -> type[Geometry]:
        module, name = _HOMES[iou_type]
        geometry: type[Geometry] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return geometry

    def __iter__(self) -> Iterator[str]:
        return iter(_HOMES)

    def __len__(self) -> int:
        return len(_HOMES)


GEOMETRIES = _Geometries()
DEFAULT_IOU_TYPE = Boxes.name


def geometry_for(iou_type: str, detection_area: str | None) -> type[Geometry]:
    if detection_area != "mask":
        return GEOMETRIES[iou_type]
    from gpucoco.geometry.masks.geometry import sized_by_mask

    return sized_by_mask(GEOMETRIES[iou_type])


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

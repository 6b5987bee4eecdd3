"""Polygon IoU of oriented boxes, or of any quadrilaterals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Packed, Table, View
from gpucoco.data.batches import Batch
from gpucoco.data.dataset import Dataset
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.geometry.base import Geometry, GroundTruth, Outline, Side
from gpucoco.geometry.boxes import read_boxes


def _read_corners(reader: BatchReader, image: Array) -> Array:
    """float64 [N, 8], from either form."""
    batch = reader.batch
    backend = reader.backend
    if not reader.rows:
        return backend.empty((0, 8), np.float64)
    if batch.rotated_boxes is not None:
        corners = backend.empty((reader.rows, 8), np.float64)
        backend.launch(
            "intake_rotated_boxes",
            reader.rows,
            given=reader.column("rotated_boxes", 5),
            in_degrees=batch.angle_unit == "degrees",
            is_clockwise=batch.angle_direction == "clockwise",
            refuse_negative=reader.is_ground_truth,
            image=image,
            corners=corners,
            status=reader.status,
            cost=4,
        )
        if batch.frame is None:
            return corners
        # A stretched rectangle is a parallelogram, so its corners are moved and not its sides.
        in_input = corners.view()._replace(
            shape=(*reader.shape, 8), strides=(*[64 * n for n in reader.shape[1:]], 64, 8)
        )
        return _read_points(reader, in_input, image)
    if batch.corners is None and not batch.source:
        raise batch.error("corners or rotated_boxes must be given for this IoU type")
    view = reader.view("corners")
    if view.shape not in ((*reader.shape, 8), (*reader.shape, 4, 2)):
        raise batch.error(
            f"corners has shape {list(view.shape)}; it must be {[*reader.shape, 8]} or {[*reader.shape, 4, 2]}. Give a "
            "centre, a size and an angle as rotated_boxes"
        )
    return _read_points(reader, view, image)


def _read_points(reader: BatchReader, view: View, image: Array) -> Array:
    given, y_offset = reader.points(view, parts=4, values=2)
    corners = reader.backend.empty((reader.rows, 8), np.float64)
    shared = {"image": image, "corners": corners, "status": reader.status}
    reader.backend.launch("intake_corners", reader.rows, given=given, y_offset=y_offset, **shared, cost=2)
    return corners


def describe_quads(backend: Backend, corners: Array, area_of_box: bool = False) -> Table:
    """The members of `Quads`, and `area`. The corners (float64 [N, 8]) are put in order where they lie."""
    count = len(corners)
    quads = {
        "corners": corners,
        "box": backend.empty((count, 4), np.float64),
        "polygon_area": backend.empty(count, np.float64),
    }
    area = backend.empty(count, np.float64)
    backend.launch("describe_quads", count, quads=quads, area_of_box=area_of_box, area=area, cost=2)
    return quads | {"area": area}


def _dataset_corners(dataset: Dataset) -> NDArray[np.float64]:
    """NaN stands for missing corners, so the intake names the first such annotation that is scored."""
    return np.full((len(dataset.image), 8), np.nan) if dataset.corners is None else dataset.corners


def _quad_pairs(detections: DeviceBatch, ground_truth: GroundTruth) -> dict[str, Any]:
    columns = ground_truth.columns
    return {"detections": detections.columns, "ground_truth": columns, "gt_flags": columns["flags"]}


class OrientedBoxes(Geometry):
    """Rows get the columns `corners` [8] and `polygon_area`. Their `box` is the one around the corners."""

    name = "obb"
    column = "corners"
    record_field = "corners"
    dataset_fields = ("corners",)
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0, "polygon_area": 0.0}

    @classmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        return {"corners": _dataset_corners(dataset)}

    @classmethod
    def hashed(cls, dataset: Dataset, rows: NDArray[np.intp]) -> Iterator[Any]:
        yield _dataset_corners(dataset)[rows]

    @classmethod
    def is_given(cls, batch: Batch) -> bool:
        return batch.corners is not None or batch.rotated_boxes is not None

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        for reader, batch in sides:
            image = batch.columns["image"]
            area_of_box = not reader.is_ground_truth and self.settings.detection_area == "box"
            batch.columns |= describe_quads(self.backend, _read_corners(reader, image), area_of_box)
            if area_of_box and reader.batch.boxes is not None:
                batch.columns["area"] = read_boxes(reader, image)["area"]

    def list_pairs(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> None:
        """A thin shape fills little of its box, so the boxes' IoU says nothing. The kernel has a bound of its own."""
        self.backend.launch(
            "list_pairs_by_quad",
            len(ious.order),
            list=pairs,
            index=ious.index,
            quads=_quad_pairs(detections, ground_truth),
            threshold=self.threshold,
            cost=4,
        )

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        iou = self.backend.empty(pairs.total, np.float64)
        quads = _quad_pairs(detections, ground_truth)
        self.backend.launch("measure_quads", pairs.total, list=pairs, quads=quads, iou=iou, cost=16)
        return iou

    @classmethod
    def export(cls, reader: BatchReader, read: DeviceBatch, rows: NDArray[np.intp]) -> list[Any]:
        corners = reader.backend.download(_read_corners(reader, read.columns["image"]))
        reader.wait_and_check()
        return list(corners[rows].tolist())

    @classmethod
    def outline(cls, shape: Any) -> Outline:
        return Outline([shape])

"""Box IoU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Packed, Table
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import Dataset
from gpucoco.geometry.base import DeviceBatch, Geometry, GroundTruth, Side

if TYPE_CHECKING:
    from gpucoco.stages.intake import BatchReader


def box_input(reader: BatchReader, strict: bool = False) -> dict[str, Any]:
    return {
        "column": reader.column("boxes", 4),
        "format": BOX_FORMATS[reader.batch.box_format or "xywh"],
        "is_ground_truth": reader.is_ground_truth,
        "refuse_negative": reader.is_ground_truth and not strict,
    }


def read_boxes(reader: BatchReader, image: Array, strict: bool = False) -> Table:
    """A batch's boxes as the columns `box` and `area`, for a geometry that needs them beside its own."""
    backend = reader.backend
    columns = {"box": backend.empty((reader.rows, 4), np.float64), "area": backend.empty(reader.rows, np.float64)}
    boxes = box_input(reader, strict)
    backend.launch("intake_boxes", reader.rows, boxes=boxes, image=image, **columns, status=reader.status)
    return columns


class Boxes(Geometry):
    name = "bbox"
    column = "boxes"
    record_field = "bbox"
    dataset_fields = ("bbox",)
    is_box_iou = True
    reads_only_boxes = True

    @classmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        return {}

    def box_input(self, reader: BatchReader) -> dict[str, Any]:
        return box_input(reader, self.config.strict)

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        """The intake has read the boxes already."""

    def box_threshold(self) -> float:
        return self.threshold

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        rows = len(ious.order)
        iou = self.backend.empty(pairs.total, np.float64)
        cost = 4 + pairs.total // max(1, 4 * rows)
        self.backend.launch(
            "measure_boxes", rows, list=pairs, ious=ious, ground_truth=ground_truth.struct, iou=iou, cost=cost
        )
        return iou

    @classmethod
    def export(cls, reader: BatchReader, image: Array, rows: NDArray[np.intp]) -> list[Any]:
        boxes = reader.backend.download(read_boxes(reader, image)["box"])
        reader.wait_and_check()
        return list(boxes[rows].tolist())

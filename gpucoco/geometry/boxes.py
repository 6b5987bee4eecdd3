"""Box IoU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Packed, Table
from gpucoco.backend.arrays import ABSENT
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import Dataset
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.geometry.base import Geometry, GroundTruth, Outline, Side, Similarities

NO_BOXES = {"column": ABSENT, "format": 0, "is_ground_truth": 0, "refuse_negative": 0}  # a `BoxInput`
_COLUMNS = {"area": np.dtype("f8"), "box": np.dtype(("f8", (4,)))}


def box_input(reader: BatchReader, strict: bool = False) -> dict[str, Any]:
    column = reader.column("boxes", 4)
    if reader.batch.frame is not None and reader.rows:
        positions = 2 if reader.batch.box_format == "xyxy" else 1
        column = reader.in_image_pixels(reader.view("boxes"), parts=2, values=2, positions=positions).column(
            len(reader.shape)
        )
    return {
        "column": column,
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
    """Matching takes box IoUs on the spot, with no list of pairs, and so with no wait for the device."""

    name = "bbox"
    column = "boxes"
    record_field = "bbox"
    dataset_fields = ("bbox",)
    box_formats = tuple(BOX_FORMATS)
    box_is_whole_shape = True

    @classmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        return {}

    @classmethod
    def accepting_negative_sizes(cls, boxes: NDArray[np.float64]) -> NDArray[np.float64]:
        """Such a box overlaps nothing, as does one of size 0. What is not finite stays, to be refused."""
        sizes = boxes[:, 2:]
        is_negative = (sizes < 0) & np.isfinite(sizes).all(axis=1, keepdims=True)
        return np.hstack([boxes[:, :2], np.where(is_negative, 0.0, sizes)])

    def box_input(self, reader: BatchReader) -> dict[str, Any]:
        return box_input(reader, self.settings.strict)

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        """The intake has read the boxes already."""

    def pending_columns(self) -> Sequence[dict[str, np.dtype[Any]]]:
        return _COLUMNS, _COLUMNS

    def try_column_orders(self, rows: int, **sample: Any) -> None:
        dataset, images = self.settings.dataset, self.settings.images
        if dataset and images:
            upload = lambda: self.backend.upload(dataset._sizes_of(images).astype(np.float64))  # noqa: E731
            sizes = dataset._derived(("image sizes", self.backend), images, upload)
            self.backend.launch("try_confidence_second", rows, image_sizes=sizes, **sample)

    def scored_boxes(self, boxes: Array) -> Array:
        if not self.settings.protocol.counts_last_pixels:
            return boxes
        inclusive = self.backend.empty(boxes.shape, np.float64)
        self.backend.launch("include_last_pixels", len(boxes), boxes=boxes, inclusive=inclusive)
        return inclusive

    def box_threshold(self) -> float:
        return self.threshold

    def diagnosing_threshold(self) -> float:
        return 0.0  # A wide span costs nothing, since its pairs are never listed.

    def similarities(
        self,
        detections: DeviceBatch,
        ground_truth: GroundTruth,
        ious: Packed,
        spans: Table,
        reserve_pairs: Callable[[int], object] | None = None,
    ) -> Similarities:
        if reserve_pairs is None:
            return Similarities("boxes", ious, spans, None)
        offsets, total = self.backend.offsets_and_total(spans["span_length"])  # Every GT of a span makes a pair.
        reserve_pairs(total)
        listed = {"order": ious.order, **spans, "counts": spans["span_length"], "offsets": offsets, "total": total}
        values = self.measure(self.backend.pack("PairList", **listed), ious, detections, ground_truth)
        return Similarities("boxes", ious, spans, values)

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        rows = len(ious.order)
        iou = self.backend.empty(pairs.total, np.float64)
        cost = 4 + pairs.total // max(1, 4 * rows)
        self.backend.launch(
            "measure_boxes", rows, list=pairs, ious=ious, ground_truth=ground_truth.struct, iou=iou, cost=cost
        )
        return iou

    @classmethod
    def export(cls, reader: BatchReader, read: DeviceBatch, rows: NDArray[np.intp]) -> list[Any]:
        boxes = reader.backend.download(read_boxes(reader, read.columns["image"])["box"])
        reader.wait_and_check()
        return list(boxes[rows].tolist())

    @classmethod
    def outline(cls, shape: Any) -> Outline:
        x, y, width, height = map(float, shape)
        return Outline([[x, y, x + width, y, x + width, y + height, x, y + height]])

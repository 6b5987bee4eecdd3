"""Box IoU."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import Array
from gpucoco.data.batches import BOX_FORMATS, Targets
from gpucoco.pipeline.geometry.base import Candidates, Geometry
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.rows import Rows, Table, objects_struct


def read_boxes(intake: Intake, image: Array, strict: bool = False, room: Rows | None = None) -> Table:
    """The batch's boxes as the columns `box` and `area`: those of `room` if it is given, or else new ones."""
    backend = intake.backend
    batch = intake.batch
    room = (
        room
        if room is not None
        else Rows({"box": backend.empty((intake.rows, 4), np.float64), "area": backend.empty(intake.rows, np.float64)})
    )
    boxes = intake.column("boxes", 4), BOX_FORMATS[batch.box_format or "xywh"]
    is_truth = isinstance(batch, Targets)
    outputs = room.first, image, room["box"], room["area"], intake.status
    backend.launch("intake_boxes", intake.rows, boxes, is_truth, is_truth and not strict, *outputs)
    return room.columns


class Boxes(Geometry):
    is_box_iou = True

    def read(self, intake: Intake, rows: Rows) -> None:
        if "box" in rows.columns:
            read_boxes(intake, rows["image"], self.plan.strict, rows)
        else:
            rows.columns |= read_boxes(intake, rows["image"], self.plan.strict)

    def box_floor(self) -> float:
        return self.floor

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        iou = self.backend.empty(candidates.pairs, np.float64)
        rows = len(candidates.ious.order)
        given = candidates.ious, objects_struct(objects), candidates.pair_list.span_first, candidates.pair_list.offsets
        self.backend.launch("measure_boxes", rows, *given, iou, cost=4 + len(iou) // max(1, 4 * rows))
        return iou

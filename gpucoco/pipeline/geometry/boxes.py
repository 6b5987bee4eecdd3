"""Box IoU."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import Array, Packed
from gpucoco.data.batches import BOX_FORMATS, Targets
from gpucoco.pipeline.geometry.base import Candidates, Geometry
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.rows import GivenBoxes, Rows, Table, objects_struct


def _check_boxes(intake: Intake, image: Array, strict: bool, copy: Array | None, area: Array) -> tuple[Packed, int]:
    """Returns `struct GivenBoxes`."""
    batch = intake.batch
    boxes = intake.column("boxes", 4), BOX_FORMATS[batch.box_format or "xywh"]
    refuse_negative = not strict and isinstance(batch, Targets)
    outputs = intake.first_row, image, copy, area, intake.status
    intake.backend.launch("intake_boxes", intake.rows, boxes, refuse_negative, *outputs)
    return boxes


def read_boxes(intake: Intake, image: Array, strict: bool = False) -> Table:
    """The batch's boxes as the columns `box` and `area`."""
    box, area = intake.backend.empty((intake.rows, 4), np.float64), intake.backend.empty(intake.rows, np.float64)
    _check_boxes(intake, image, strict, box, area)
    return {"box": box, "area": area}


class Boxes(Geometry):
    is_box_iou = True

    def read(self, intake: Intake, rows: Rows) -> None:
        columns, strict = rows.columns, self.plan.strict
        if rows is intake.room:
            _check_boxes(intake, columns["image"], strict, columns["box"], columns["area"])
        elif intake.outlasts_matching and not self.plan.params.retain_iou:
            area = columns["area"] = self.backend.empty(intake.rows, np.float64)
            rows.boxes_in_place = GivenBoxes(*_check_boxes(intake, columns["image"], strict, None, area))
        else:
            columns |= read_boxes(intake, columns["image"], strict)

    def box_floor(self) -> float:
        return self.floor

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        iou = self.backend.empty(candidates.pairs, np.float64)
        rows = len(candidates.ious.order)
        given = candidates.ious, objects_struct(objects), candidates.pair_list.span_first, candidates.pair_list.offsets
        self.backend.launch("measure_boxes", rows, *given, iou, cost=4 + len(iou) // max(1, 4 * rows))
        return iou

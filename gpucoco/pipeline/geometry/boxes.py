"""Box IoU."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import Array
from gpucoco.data.batches import BOX_FORMATS, Targets
from gpucoco.pipeline.geometry.base import Candidates, Geometry
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.rows import BoxIous, GivenBoxes, Rows, Table, objects_struct


def _check_boxes(intake: Intake, image: Array, strict: bool, copy: Array | None) -> tuple[GivenBoxes, Array]:
    backend, batch = intake.backend, intake.batch
    boxes = GivenBoxes(intake.column("boxes", 4), BOX_FORMATS[batch.box_format or "xywh"])
    area, refuse_negative = backend.empty(intake.rows, np.float64), isinstance(batch, Targets) and not strict
    backend.launch("intake_boxes", intake.rows, boxes, refuse_negative, image, copy, area, intake.status)
    return boxes, area


def read_boxes(intake: Intake, image: Array, strict: bool = False) -> Table:
    """The batch's boxes as the columns `box` and `area`."""
    box = intake.backend.empty((intake.rows, 4), np.float64)
    return {"box": box, "area": _check_boxes(intake, image, strict, box)[1]}


class Boxes(Geometry):
    is_box_iou = True

    def read(self, intake: Intake, rows: Rows) -> None:
        if intake.outlasts_matching and not self.plan.params.retain_iou:
            rows.boxes_in_place, rows.columns["area"] = _check_boxes(intake, rows["image"], self.plan.strict, None)
        else:
            rows.columns |= read_boxes(intake, rows["image"], self.plan.strict)

    def box_floor(self) -> float:
        return self.floor

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        iou, rows = self.backend.empty(candidates.pairs, np.float64), len(candidates.order)
        given = BoxIous.of(detections, candidates.order, objects), objects_struct(objects), *candidates[1:3]
        self.backend.launch("measure_boxes", rows, *given, iou, cost=4 + len(iou) // max(1, 4 * rows))
        return iou

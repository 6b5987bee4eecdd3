"""Box IoU."""

from __future__ import annotations

import numpy as np

from gpucoco.backend import Array
from gpucoco.data.batches import BOX_FORMATS, Targets
from gpucoco.pipeline.geometry.base import Geometry, Pairs
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.rows import Rows, Table


def read_boxes(intake: Intake, image: Array, strict: bool = False) -> Table:
    """The batch's boxes as the columns `box` and `area`."""
    backend, batch = intake.backend, intake.batch
    box, area = backend.empty((intake.rows, 4), np.float64), backend.empty(intake.rows, np.float64)
    refuse_negative = isinstance(batch, Targets) and not strict
    boxes, box_format = intake.column("boxes", 4), BOX_FORMATS[batch.box_format or "xywh"]
    backend.launch("intake_boxes", intake.rows, boxes, box_format, refuse_negative, image, box, area, intake.status)
    return {"box": box, "area": area}


class Boxes(Geometry):
    is_box_iou = True

    def read(self, intake: Intake, rows: Rows) -> None:
        rows.columns |= read_boxes(intake, rows["image"], self.plan.strict)

    def box_floor(self, floor: float) -> float:
        return floor

    def measure(self, pairs: Pairs, detections: Rows, objects: Rows) -> Array:
        count = len(pairs.object)
        iou = self.backend.empty(count, np.float64)
        self.backend.launch("measure_boxes", count, *pairs, detections["box"], objects["box"], objects["flags"], iou)
        return iou

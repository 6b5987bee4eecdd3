"""What an IoU type provides. Nothing outside this package knows boxes from masks or keypoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows


class Pairs(NamedTuple):
    """int32 [P] each: rows of the detections as given, and of the sorted objects."""

    detection: Array
    object: Array


class Geometry(ABC):
    # Whether matching can take the IoU of the `box` column on the spot. Then it needs no list of pairs and no wait for
    # the device, and small batches may be put by and matched together.
    is_box_iou = False

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self.backend, self.plan = backend, plan

    @abstractmethod
    def read(self, intake: Intake, rows: Rows) -> None:
        """Add `box`, `area` and whatever `measure` needs to rows that have their labels, and flags if objects.

        Report bad rows through `intake.status`. A batch's targets are read before its detections.
        """

    @abstractmethod
    def box_floor(self, floor: float) -> float:
        """A box IoU below which the similarity is certainly below `floor`. 0 keeps every pair of a cell."""

    @abstractmethod
    def measure(self, pairs: Pairs, detections: Rows, objects: Rows) -> Array:
        """float64 [P]: the similarity of each pair."""

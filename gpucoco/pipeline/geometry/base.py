"""What an IoU type provides. Nothing outside this package knows boxes from masks or keypoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows


class Candidates(NamedTuple):
    """For each ranked detection, a run of the sorted objects to be measured against."""

    order: Array  # int32 [N]: its row as given
    first: Array  # int32 [N]: the run's first object
    offsets: Array  # int64 [N + 1]: its first pair
    pairs: int

    def listed(self, backend: Backend) -> tuple[Array, Array]:
        """int32 [P] each: the detection and the object of every pair."""
        listed = backend.empty(self.pairs, np.int32), backend.empty(self.pairs, np.int32)
        backend.launch("list_pairs", len(self.order), *self[:3], *listed)
        return listed


class Geometry(ABC):
    # Whether matching can take the IoU of the `box` column on the spot. Then it needs no list of pairs and no wait for
    # the device.
    is_box_iou = False

    def __init__(self, backend: Backend, plan: Plan, floor: float) -> None:
        self.backend, self.plan = backend, plan
        self.floor = floor  # `measure` may give 0 for a similarity below this

    @abstractmethod
    def read(self, intake: Intake, rows: Rows) -> None:
        """Add `box`, `area` and whatever `measure` needs to rows that have their labels, and flags if objects.

        Report bad rows through `intake.status`. A batch's targets are read before its detections.
        """

    @abstractmethod
    def box_floor(self) -> float:
        """A box IoU below which the similarity is certainly below `floor`. 0 keeps every pair of a cell."""

    @abstractmethod
    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        """float64 [P]: the similarity of each pair."""

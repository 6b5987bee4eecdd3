"""What an IoU type provides. Nothing outside this package knows boxes from masks or keypoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import BoxIous, Rows, objects_struct


class PairList(NamedTuple):
    """`struct PairList` of pair_list.cuh. Without the last three, pairs are only counted."""

    order: Array
    span_first: Array
    span_length: Array
    counts: Array
    offsets: Array | None = None
    detection: Array | None = None
    object: Array | None = None


class Candidates(NamedTuple):
    """The pairs of a ranked detection and a sorted object that are to be measured."""

    ious: BoxIous
    pair_list: PairList
    pairs: int

    def listed(self, backend: Backend) -> tuple[Array, Array]:
        """int32 [P] each: the detection and the object of every pair. Box IoU has no such list."""
        assert self.pair_list.detection is not None
        assert self.pair_list.object is not None
        return self.pair_list.detection, self.pair_list.object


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

    def bounds(self, objects: Rows) -> Array:
        """float64 [G, 4] xywh: the boxes under which `list_pairs` looks the objects up in the spatial index."""
        return objects["box"]

    def list_pairs(self, pair_list: PairList, ious: BoxIous, detections: Rows, objects: Rows) -> None:
        """Count or write the pairs whose similarity may reach `floor`, within spans that `box_floor` has narrowed."""
        arguments = pair_list, ious, objects_struct(objects), self.box_floor()
        self.backend.launch("list_pairs_by_box", len(ious.order), *arguments, cost=4)

    @abstractmethod
    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        """float64 [P]: the similarity of each pair."""

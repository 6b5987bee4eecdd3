"""What an IoU type provides. Nothing outside this package asks whether it is scoring boxes, masks or keypoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Packed, Table
from gpucoco.data.batches import Batch
from gpucoco.data.dataset import Dataset

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.stages.intake import BatchReader


@dataclass(slots=True)
class DeviceBatch:
    """Detections or ground truth, checked and on a device.

    Every row has `image` and `category` (int32), `box` (float64 xywh) and `area`. Detections add `score`, ground truth
    adds `facts`, and a geometry may add more. A row whose image is -1 is left out, and its other values mean nothing.
    """

    columns: Table
    first: int = 0  # In columns that several batches share, this one is written from this row on.
    kept: int = 0  # So many rows are not left out.
    pools: Table = field(default_factory=dict)  # These hold data of varying length, which columns point into.
    image_sizes: Any = None  # A geometry may note here, on the host, what GTs say of their images.


@dataclass(slots=True)
class GroundTruth:
    """GTs that are ready for matching: sorted by image and category, and within a cell in the order given.

    Their columns are those of a `DeviceBatch`, with `flags` for `facts`, and also `size` (the size class) and `id`.
    """

    columns: Table
    pools: Table
    struct: Packed  # This is the `GroundTruth` that kernels take.
    indexes: list[Packed]  # These are spatial indexes: one within cells, and for error analysis one within images.
    for_protocol: Table = field(default_factory=dict)
    image_sizes: Any = None

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """All that counts towards the memory budget."""
        by_image = {"image_starts": self.struct.image_starts}
        for members in (
            self.columns,
            by_image,
            self.pools,
            self.for_protocol,
            *(index.members for index in self.indexes),
        ):
            yield from ((name, member) for name, member in members.items() if isinstance(member, Array))


Side = tuple["BatchReader", DeviceBatch]


class Geometry(ABC):
    """The class holds an IoU type's fields and defaults. An instance reads and measures on one device."""

    name: ClassVar[str]
    column: ClassVar[str]  # This is the attribute of `Detections` and `Targets` that is scored.
    record_field: ClassVar[str]  # This is the same in a COCO file.
    dataset_fields: ClassVar[tuple[str, ...]]  # These optional fields of an annotation file are read.
    parameters: ClassVar[tuple[str, ...]] = ()  # These attributes of `Params` count for this IoU type alone.
    default_sigmas: ClassVar[tuple[float, ...] | None] = None
    default_caps: ClassVar[tuple[int, ...]] = (1, 10, 100)
    area_labels: ClassVar[tuple[str, ...]] = ("all", "small", "medium", "large")
    reports_recall_by_iou: ClassVar[bool] = False  # Otherwise the summary reports it by cap.
    area_share: ClassVar[float] = 1.0  # A GT without an area gets this share of its geometry's.
    # A detection matches nothing once its 64-bit columns have been filled with these values.
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0}

    is_box_iou = False  # Matching can then take IoUs on the spot, with no list of pairs and no wait for the device.
    reads_only_boxes = False  # A batch can then wait in the pending buffers.

    def __init__(self, backend: Backend, config: Config, threshold: float) -> None:
        self.backend = backend
        self.config = config
        self.threshold = threshold  # `measure` may give 0 for a similarity below this.

    # A dataset's ground truth

    @classmethod
    @abstractmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        """The arguments of `Targets`, beyond boxes and areas, that hold the dataset's geometry."""

    @classmethod
    def dataset_facts(cls, dataset: Dataset) -> NDArray[np.uint8] | int:
        """[G]: the `Fact` bits that only this IoU type reads from each annotation."""
        return 0

    @classmethod
    def hashed(cls, dataset: Dataset, rows: NDArray[np.intp]) -> Iterator[Any]:
        """All that is scored of these annotations' geometry. Partials store the hash, so this must never change."""
        yield dataset.boxes[rows]

    @classmethod
    def corrections(cls, config: Config) -> Iterator[tuple[str, str]]:
        """The kind and the message of each way in which the default parity departs from pycocotools' figures here."""
        yield from ()

    # Reading

    def box_input(self, reader: BatchReader) -> dict[str, Any] | None:
        """A `BoxInput`, if the intake is to read the batch's boxes into `box` and `area` together with its labels."""
        return None

    @abstractmethod
    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        """Completes each side's columns, and reports bad rows in its reader's status.

        The sides are a batch's detections and then its targets if it has any, or else a dataset's annotations alone.
        """

    # Measuring

    @abstractmethod
    def box_threshold(self) -> float:
        """A box IoU below which the similarity is certainly below `threshold`. 0 keeps every pair of a cell."""

    def bounds(self, ground_truth: Table) -> Array:
        """float64 [G, 4] xywh: the boxes under which `list_pairs` looks the GTs up in the spatial index."""
        return ground_truth["box"]

    def most_pairs(self, ground_truth: GroundTruth, rows: int) -> int | None:
        """A bound on the pairs of so many detections, if the host knows one and `measure` can take it as `total`."""
        return None

    def list_pairs(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> None:
        """Counts or writes the `PairList` of those pairs within the spans whose similarity may reach `threshold`."""
        self.backend.launch(
            "list_pairs_by_box",
            len(ious.order),
            list=pairs,
            ious=ious,
            ground_truth=ground_truth.struct,
            threshold=self.box_threshold(),
            cost=4,
        )

    @abstractmethod
    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        """float64 [P]: the similarity of each pair of a `PairList`, which has `total` of them."""

    # Writing

    @classmethod
    def is_given(cls, batch: Batch) -> bool:
        """Whether a batch has this geometry, in any form."""
        return getattr(batch, cls.column) is not None

    @classmethod
    @abstractmethod
    def export(cls, reader: BatchReader, image: Array, rows: NDArray[np.intp]) -> list[Any]:
        """The value of `record_field` for each of these rows of a batch. `image` is -1 for the others."""

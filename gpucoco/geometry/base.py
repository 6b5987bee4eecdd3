"""What an IoU type provides. Nothing outside this package asks whether it is scoring boxes, masks or keypoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucoco.backend import Array, Backend, Packed, Table
from gpucoco.data.batches import Batch, Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.profiling import stage
from gpucoco.protocols import Figure, Protocol


class Settings(NamedTuple):
    """The part of an evaluation's `Spec` that a geometry reads."""

    dataset: Dataset | None
    images: Ids | None
    protocol: Protocol
    strict: bool
    use_cats: bool
    sigmas: Sequence[float]
    dilation_ratio: float
    detection_area: str | None


class Similarities(NamedTuple):
    """Where matching finds the similarity of each detection to the GTs of its span."""

    form: str  # The kernels that take `struct` have names that end in this.
    struct: Packed
    spans: Table  # `span_first` and `span_length` of each ranked row
    values: Array | None  # float64 [pairs], if they were listed


@dataclass(slots=True)
class GroundTruth:
    """GTs that are ready for matching: sorted by image and category, and within a cell in the order given.

    Their columns are those of a `DeviceBatch`, with `flags` for `facts`, and also `size` (the size class) and `id`.
    """

    columns: Table
    pools: Table
    struct: Packed  # The `GroundTruth` that kernels take.
    indexes: list[Packed]  # Spatial indexes: one within cells, and for error analysis one within images.
    judged_cells: Table = field(default_factory=dict)
    image_sizes: Any = None

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """All that counts towards the memory budget."""
        by_image = {"image_starts": self.struct.image_starts}
        for members in (
            self.columns,
            by_image,
            self.pools,
            self.judged_cells,
            *(index.members for index in self.indexes),
        ):
            yield from ((name, member) for name, member in members.items() if isinstance(member, Array))


class Outline(NamedTuple):
    """How a shape is drawn, in the annotations' pixels. Each line is a sequence of x and y, flat or in pairs."""

    lines: Sequence[ArrayLike]
    is_closed: bool = True
    is_filled: bool = False
    dots: Sequence[ArrayLike] = ()


Side = tuple[BatchReader, DeviceBatch]


class Geometry(ABC):
    """The class holds an IoU type's fields and defaults. An instance reads and measures on one device."""

    name: ClassVar[str]
    column: ClassVar[str]  # The attribute of `Detections` and `Targets` that is scored.
    record_field: ClassVar[str]  # The same in a COCO file.
    dataset_fields: ClassVar[tuple[str, ...]]  # The optional fields of an annotation file that are read.
    similarity_name: ClassVar[str] = "IoU"
    default_sigmas: ClassVar[tuple[float, ...] | None] = None
    default_caps: ClassVar[tuple[int, ...]] = (1, 10, 100)
    area_labels: ClassVar[tuple[str, ...]] = ("all", "small", "medium", "large")
    area_share: ClassVar[float] = 1.0  # A GT without an area gets this share of its box's, or of its own.
    box_formats: ClassVar[tuple[str, ...]] = ()  # The formats that the scored shapes could have been mistaken for.
    box_is_whole_shape: ClassVar[bool] = False  # Of a detection's shape, the store keeps only the box.
    # A detection matches nothing once its 64-bit columns have been filled with these values.
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0}

    def __init__(self, backend: Backend, settings: Settings, threshold: float) -> None:
        self.backend = backend
        self.settings = settings
        self.threshold = threshold  # `measure` may give 0 for a similarity below this.

    # Parameters and figures

    @classmethod
    def fits(cls, protocol: Protocol) -> bool:
        return bool(protocol.defaults.get("iou_type", cls.name) == cls.name)

    @classmethod
    def own_parameters(cls, settings: Settings) -> dict[str, Any]:
        """The fields of `Params` that count for this IoU type alone, and their values."""
        return {}

    @classmethod
    def coco_figures(cls, caps: tuple[int, ...], strict: bool) -> tuple[list[Figure], list[Figure]]:
        """pycocotools' figures of precision, and of recall. Its AP is -1 unless the default cap is evaluated."""
        literal = cls.default_caps[-1]
        cap = caps[:3][-1]
        precision = cls._block("AP", literal if len(caps) >= 3 and (literal in caps or strict) else cap, cap)
        return precision, [Figure(f"AR{each}", "AR", each) for each in caps[:3]] + cls._block("AR", cap, cap)[3:]

    @classmethod
    def _block(cls, kind: str, headline_cap: int, cap: int) -> list[Figure]:
        by_iou = [Figure(f"{kind}50", kind, cap, iou=0.5), Figure(f"{kind}75", kind, cap, iou=0.75)]
        by_size = [Figure(kind + size[0], kind, cap, size) for size in cls.area_labels[1:]]
        return [Figure(kind, kind, headline_cap), *by_iou, *by_size]

    @classmethod
    def further_caps(cls, caps: tuple[int, ...], main_cap: int) -> tuple[int, ...]:
        """The caps at which `coco_figures` has no recall."""
        return caps[3:]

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
    def accepting_negative_sizes(cls, boxes: NDArray[np.float64]) -> NDArray[np.float64] | None:
        """[G, 4]: boxes that score as pycocotools scores these, of which some have a negative size. None if unread."""
        return None

    @classmethod
    def corrections(cls, settings: Settings) -> Iterator[tuple[str, str]]:
        """The kind and the message of each way in which the default parity departs from pycocotools' figures here."""
        yield from ()

    @classmethod
    def missing_area_findings(cls, settings: Settings, subject: Callable[[], str | None]) -> Iterator[tuple[str, str]]:
        """Likewise, if the geometry can only estimate an area. `subject` names the GTs that have none, if any."""
        yield from ()

    # Reading

    @classmethod  # noqa: B027
    def check_results(cls, detections: Detections, strict: bool) -> None:
        """Refuses the rows of a file or of records if `loadRes` would make up all their shapes."""

    def box_input(self, reader: BatchReader) -> dict[str, Any] | None:
        """A `BoxInput`, if the intake is to read the batch's boxes into `box` and `area` together with its labels."""
        return None

    @abstractmethod
    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        """Completes each side's columns, and reports bad rows in its reader's status.

        The sides are a batch's detections and then its targets if it has any, or else a dataset's annotations alone.
        """

    def can_defer(self, batch: Batch) -> bool:
        """Whether `read_later` can take this side of a batch."""
        return True

    def read_later(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> Later | None:
        """As `read`, but it never waits for the device. It leaves for later what it cannot do without."""
        self.read(sides, dataset_truth)
        return None

    def listed_sizes(self, dataset_truth: GroundTruth) -> NDArray[np.int64]:
        """[I, 2]: the height and width of the dataset's evaluated images, or 0 where they are not known."""
        dataset, images = self.settings.dataset, self.settings.images
        assert dataset is not None
        assert images is not None
        return dataset._sizes_of(images)

    def _takes_areas(self, reader: BatchReader) -> bool:
        return reader.batch.areas is not None and (reader.is_ground_truth or self.settings.detection_area is None)

    def read_areas(self, reader: BatchReader, out: DeviceBatch) -> None:
        """Puts the areas that were given in the place of the geometry's own."""
        if self._takes_areas(reader):
            self._take_areas(reader, out, reader.optional_column("areas"), 1.0)

    def _take_areas(self, reader: BatchReader, out: DeviceBatch, areas: Packed, share: float) -> None:
        """A row without an area gets this `share` of its geometry's, or is refused if that is NaN."""
        # A dataset has settled for all its annotations at once whether -1 is a placeholder.
        placeholder = -1.0 if reader.is_ground_truth and self.settings.dataset is None else np.nan
        given = {"areas": areas, "placeholder": placeholder, "share": share, "is_ground_truth": reader.is_ground_truth}
        self.backend.launch(
            "intake_areas", reader.rows, **given, out=out.columns, first=out.first, status=reader.status
        )

    def pending_columns(self) -> Sequence[dict[str, np.dtype[Any]]]:
        """What is read for detections and for targets, if it can be written into the buffers that batches share."""
        return ()

    def try_column_orders(self, rows: int, **sample: Any) -> None:  # noqa: B027
        """Adds to the evidence of mistakes whether a sample would match with its columns in another order."""

    # Measuring

    def filter_detections(self, detections: Table) -> Table:
        """The detections, with the area under which they are to be ranked."""
        return detections

    def scored_boxes(self, boxes: Array) -> Array:
        """The boxes of either side, float64 [N, 4] xywh, as their overlap is measured."""
        return boxes

    def box_threshold(self) -> float:
        """A box IoU below which the similarity is certainly below `threshold`. 0 keeps every pair of a cell."""
        return 0.0

    def diagnosing_threshold(self) -> float:
        """`box_threshold` for the error analysis, which looks at the GTs of all categories."""
        return self.box_threshold()

    @stage("similarity")
    def similarities(
        self,
        detections: DeviceBatch,
        ground_truth: GroundTruth,
        ious: Packed,
        spans: Table,
        reserve_pairs: Callable[[int], object] | None = None,
    ) -> Similarities:
        """Lists the pairs within the spans that may reach `threshold`, and measures them.

        `ious` is the `BoxIous` of the ranked rows. `reserve_pairs` is given if the similarities are to be kept. It is
        told the number of pairs before they are allocated, and may raise.
        """
        backend = self.backend
        listed = {"order": ious.order, **spans, "counts": spans["span_length"]}
        if self.threshold > 0:  # Otherwise every GT of a span makes a pair.
            listed["counts"] = backend.empty(len(ious.order), np.int32)
            self.list_pairs(backend.pack("PairList", **listed), ious, detections, ground_truth)
        # A small bound spares the wait for the number of pairs. Retained IoUs, at threshold 0, need the exact one.
        total = self.most_pairs(ground_truth, len(ious.order)) if self.threshold > 0 else None
        if total is not None and total <= backend.spare_pairs:
            listed["offsets"] = backend.offsets(listed["counts"])
        else:
            listed["offsets"], total = backend.offsets_and_total(listed["counts"])
        if reserve_pairs:
            reserve_pairs(total)
        listed |= {"detection": backend.empty(total, np.int32), "gt": backend.empty(total, np.int32)}
        list_pairs = type(self).list_pairs if self.threshold > 0 else Geometry.list_pairs
        list_pairs(self, backend.pack("PairList", **listed), ious, detections, ground_truth)
        similarity = self.measure(backend.pack("PairList", **listed, total=total), ious, detections, ground_truth)
        pairs = backend.pack(
            "Pairs", first=spans["span_first"], offsets=listed["offsets"], gt=listed["gt"], similarity=similarity
        )
        return Similarities("pairs", pairs, spans | {"span_length": listed["counts"]}, similarity)

    def bounds(self, ground_truth: Table) -> Array:
        """float64 [G, 4] xywh: the boxes under which `list_pairs` looks the GTs up in the spatial index."""
        return ground_truth["box"]

    def most_pairs(self, ground_truth: GroundTruth, rows: int) -> int | None:
        """A bound on the pairs of so many detections, if the host knows one and `measure` can take it as `total`."""
        return None

    def measures_without_waiting(self, rows: int, ground_truth: GroundTruth | DeviceBatch) -> bool:
        """Whether the `similarities` of so many detections need no wait for the device."""
        return False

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
    def export(cls, reader: BatchReader, read: DeviceBatch, rows: NDArray[np.intp]) -> list[Any]:
        """The value of `record_field` for each of these rows of a batch. `read` has its labels and scores."""

    # Drawing

    @classmethod
    @abstractmethod
    def outline(cls, shape: Any) -> Outline:
        """For a value of `record_field`. It has no points if there is nothing to draw."""

    @classmethod
    def dataset_shapes(cls, dataset: Dataset, protocol: Protocol) -> Any:
        """Each annotation's shape, as `outline` takes it."""
        return cls.dataset_columns(dataset)[cls.column]

    @classmethod
    def takes_part(cls, shape: Any, protocol: Protocol) -> bool:
        """Whether `filter_detections` keeps a detection with this value of `record_field`."""
        return True

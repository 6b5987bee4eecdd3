"""Stage 1: brings a batch onto the device as checked columns, with indices in the place of its ids."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Packed, Table, View, starts
from gpucoco.backend.arrays import ABSENT, host_array
from gpucoco.backend.source import enum
from gpucoco.backend.status import Status
from gpucoco.config import Config
from gpucoco.data.batches import Batch, Targets, as_array
from gpucoco.data.ids import Id, Ids, id_array, plain_id
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.geometry.base import DeviceBatch, Geometry, GroundTruth
from gpucoco.profiling import stage
from gpucoco.stages.faults import describe_fault, raise_fault
from gpucoco.stages.shapes import agreed_rows

REFUSE, DROP, KEEP_ID = (enum("NoIndex")[name] for name in ("REFUSE", "DROP", "KEEP_ID"))
_DESCRIBING = ("is_ground_truth", "shape", "rows", "slots", "per_image", "row_offsets")
_NO_BOXES = {"column": ABSENT, "format": 0, "is_ground_truth": 0, "refuse_negative": 0}


def make_id_map(backend: Backend, ids: NDArray[Any], indices: NDArray[Any], otherwise: int) -> Packed:
    """An `IdMap` that gives `indices[n]` for `ids[n]`, and `otherwise` for the rest."""
    if not len(ids):
        return backend.pack("IdMap", buckets=0, lowest=0, shift=0, otherwise=otherwise)
    by_id = np.argsort(ids, kind="stable")
    ids = ids[by_id].astype(np.int64)
    distances = (ids - ids[0]).view(np.uint64)  # These are right even where the subtraction wraps.
    shift = max(0, int(distances[-1]).bit_length() - (2 * len(ids)).bit_length())
    counts = np.bincount((distances >> np.uint64(shift)).view(np.int64))
    return backend.pack(
        "IdMap",
        ids=backend.upload(ids),
        indices=backend.upload(indices[by_id].astype(np.int64)),
        starts=backend.upload(starts(counts).astype(np.int32)),
        buckets=len(counts),
        lowest=int(ids[0]),
        shift=shift,
        otherwise=otherwise,
    )


def _whole_number(value: Any) -> int:
    """The value if it is an int32, and otherwise something that KEEP_ID refuses."""
    try:
        return max(-REFUSE, min(int(plain_id(value)), REFUSE))
    except (TypeError, ValueError):
        return REFUSE


class Lookup:
    """Gives `indices[n]` for `ids.values[n]`, and `otherwise` for the rest. The default index is the position."""

    def __init__(self, backend: Backend, ids: Ids | None, otherwise: int, indices: NDArray[Any] | None = None) -> None:
        self._backend = backend
        self._ids = Ids(()) if ids is None else ids
        self._indices = np.arange(len(self._ids.values)) if indices is None else indices
        self._otherwise = otherwise
        self._numeric = self._ids.array.dtype != object

    @functools.cached_property
    def _by_id(self) -> Packed:
        return make_id_map(self._backend, self._ids.array, self._indices, self._otherwise)

    @functools.cached_property
    def _by_position(self) -> Packed:
        return make_id_map(self._backend, np.arange(len(self._ids)), self._indices, self._otherwise)

    def reads_in_place(self, ids: Any) -> bool:
        return self._numeric and not (isinstance(ids, np.ndarray) and ids.dtype.kind in "OUT")

    def read(self, ids: Any, field: str) -> tuple[View, Packed]:
        """A view of the ids, and the map to read it through. Text and huge ids are resolved on the host."""
        backend = self._backend
        if self.reads_in_place(ids):
            return backend.view(ids, field), self._by_id
        ids = backend.to_host(ids, field)
        if self._otherwise == KEEP_ID:
            return backend.view(np.vectorize(_whole_number, [np.int64])(ids), field), self._by_id
        return backend.view(self._ids.find(ids), field), self._by_position


def image_lookup(backend: Backend, config: Config) -> Lookup:
    otherwise = REFUSE if config.params.image_ids is None else DROP
    return config.shared(backend, "images", lambda: Lookup(backend, config.images, otherwise))


def _category_lookup(backend: Backend, config: Config, label_map: Mapping[Id, Id] | None) -> Lookup:
    categories = config.categories
    otherwise = REFUSE
    if config.strict or config.unknown_categories == "ignore" or config.params.category_ids is not None:
        # A detection that a protocol sets aside still takes up one of its image's places under the cap.
        otherwise = len(categories or ()) if config.protocol.extra_categories else DROP
    if label_map is None:
        return Lookup(backend, categories, KEEP_ID if categories is None else otherwise)
    labels = Ids(label_map)
    ids = [label_map[label] for label in labels.values]
    if categories is not None:
        positions = np.array(categories.places(ids), np.int64)
        return Lookup(backend, labels, otherwise, np.where(positions >= 0, positions, otherwise))
    if not all(isinstance(id, int) and -(2**31) <= id < 2**31 for id in ids):
        raise InvalidConfig("without a dataset or category_ids, label_map must map to 32-bit integers")
    return Lookup(backend, labels, otherwise, np.array(ids, np.int64))


def _id_column(ids: Any, field: str) -> Any:
    """Ids as an array that keeps them exact, on the device where they lie."""
    if type(ids) is np.ndarray:
        return ids
    if not isinstance(ids, (list, tuple, range)):
        return as_array(ids, field) if hasattr(ids, "__dlpack__") else host_array(ids, field)
    return host_array(ids, field) if ids and isinstance(ids[0], (list, tuple)) else id_array(ids)


class BatchReader:
    """Gives kernels a batch's columns where they lie. It holds them, so it must live until its status is downloaded.

    Attributes:
        shape: That of the axes which number the rows.
        slots: How many image ids the batch has, or would have: one per image if `per_image`, otherwise one per row.
        status: The `Status` that kernels report to.
        views: The columns that kernels have been given, by name.
        launches: The kernel, the items and the packed arguments of each call of `launch`.
    """

    row_offsets: NDArray[np.int64] | None = None
    _reads_ids_in_place = True
    is_detached = False

    def __init__(self, backend: Backend, batch: Batch, status: Array | None = None) -> None:
        self.backend = backend
        self.batch = batch
        self.status = backend.new_statuses() if status is None else status
        self.is_ground_truth = isinstance(batch, Targets)
        self.category_ids = _id_column(batch.category_ids, "category_ids")
        self.image_ids = None if batch.image_ids is None else _id_column(batch.image_ids, "image_ids")
        self.shape = shape = tuple(self.category_ids.shape)
        self.views: dict[str, View] = {}
        self.launches: list[tuple[str, int, bytes]] = []
        if not 0 < len(shape) < 3:
            raise self._shape_error("category_ids", shape, "[N] or [B, N]")
        padded = len(shape) == 2
        slots = shape[0]
        width = shape[1] if padded else 1
        self.rows: int = slots * width
        if self.rows > MOST_ROWS:
            raise batch.error(f"{self.rows:,} rows are more than the limit of {MOST_ROWS:,}")
        self.per_image = padded or batch.counts is not None
        self._layout: dict[str, Any] = {"width": width, "counts": ABSENT, "valid": ABSENT}
        if self.per_image and not padded:
            self.row_offsets = self._ragged_offsets()
            self._layout["offsets"] = backend.upload(self.row_offsets)
            slots = len(self.row_offsets) - 1
        self.slots: int = slots
        if self.image_ids is not None and self.image_ids.shape != (slots,):
            each = "image of the batch" if self.per_image else "row (or pass counts, for one per image)"
            if self.row_offsets is not None:
                each = "entry of counts"
            raise self._shape_error("image_ids", self.image_ids.shape, f"[{slots}]: one per {each}")
        if padded and batch.counts is not None:
            if (view := self.view("counts")).shape != (slots,):
                raise self._shape_error("counts", view.shape, f"[{slots}]")
            self._layout["counts"] = view.column()
        if batch.valid is not None:
            self._layout["valid"] = self.column("valid")

    def _ragged_offsets(self) -> NDArray[np.int64]:
        given = self.backend.to_host(self.batch.counts, "counts")
        counts = given.tolist()
        if given.ndim != 1 or (counts and (given.dtype.kind not in "iu" or min(counts) < 0 or max(counts) > self.rows)):
            problem = f"counts must be one integer from 0 to {self.rows} per image, not {given!r:.100}"
            raise self.blame(self.batch.error(problem))
        if sum(counts) != self.rows:
            raise self.blame(self.batch.error(f"counts add up to {sum(counts)}, but there are {self.rows} rows"))
        return starts(given.astype(np.int64, copy=False))

    def _shape_error(self, name: str, shape: Any, wanted: str) -> InvalidAnnotation:
        error = self.batch.error(f"{self.batch.field_name(name)} has shape {list(shape)}; it must be {wanted}")
        return error if name == "category_ids" else self.blame(error)

    def blame(self, error: InvalidAnnotation) -> InvalidAnnotation:
        """The error to raise for a column that was refused. Columns are held against the categories, which may err."""
        agreed = agreed_rows(self.backend, self.batch)
        if agreed == [self.shape] or not agreed:
            return error
        own = f"{self.batch.field_name('category_ids')} has shape {list(self.shape)}"
        if self.shape not in agreed:
            return self.batch.error(f"{own}; it must be {list(agreed[0])}, to go with the other columns")
        return error if own in str(error) else InvalidAnnotation(f"{error}. Or else the labels are wrong: {own}")

    def view(self, name: str, value: Any = None) -> View:
        """A field of the batch, or a value that stands for one, on the device."""
        batch = self.batch
        value = getattr(batch, name) if value is None else value
        if value is None:
            raise batch.error(f"{batch.field_name(name)} must be given for this IoU type")
        try:
            view = self.backend.view(value, batch.field_name(name) if batch.source else name)
        except InvalidAnnotation as error:
            raise batch.error(str(error)) from None
        self.views[name] = view
        return view

    def column(self, name: str, *parts: int) -> Packed:
        """A field whose rows have the shape `parts`. In a batch with no rows, any shape will do, or none."""
        if not self.rows and (getattr(self.batch, name) is None or not math.prod(self.view(name).shape)):
            return ABSENT
        view = self.view(name)
        if view.shape != self.shape + parts:
            raise self._shape_error(name, view.shape, f"{[*self.shape, *parts]}, to go with the other columns")
        return view.column(len(self.shape))

    def optional_column(self, name: str) -> Packed:
        return ABSENT if getattr(self.batch, name) is None else self.column(name)

    def ids(self, name: str, lookup: Lookup) -> tuple[Packed, Packed]:
        """The column `image_ids` or `category_ids`, and the map to read it through."""
        view, id_map = lookup.read(getattr(self, name), self.batch.field_name(name) if self.batch.source else name)
        self._reads_ids_in_place &= lookup.reads_in_place(getattr(self, name))
        self.views[name] = view
        return view.column(len(view.shape)), id_map

    def new_columns(self, slot_image: Array, with_boxes: bool) -> Table:
        """Room for what `read_labels` writes. In a flat batch the slots' images are the rows' too."""
        empty = self.backend.empty
        columns = {"image": empty(self.rows, np.int32) if self.per_image else slot_image}
        columns["category"] = empty(self.rows, np.int32)
        if self.is_ground_truth:
            columns["facts"] = empty(self.rows, np.uint8)
        else:
            columns["score"] = empty(self.rows, np.float64)
        if with_boxes:
            columns["box"] = empty((self.rows, 4), np.float64)
            columns["area"] = empty(self.rows, np.float64)
        return columns

    def read_labels(
        self, slot_image: Array, categories: Lookup, boxes: dict[str, Any] | None, out: DeviceBatch, **more: Packed
    ) -> None:
        """Writes each row's image and category, its score or its facts, and its box if a `BoxInput` is given."""
        labels = self._layout
        labels["slots"] = self.slots
        labels["slot_image"] = slot_image
        labels["category_ids"], labels["categories"] = self.ids("category_ids", categories)
        if self.is_ground_truth:
            more = {"iscrowd": ABSENT, "ignore": ABSENT, "facts": ABSENT} | more
        else:
            more = {"scores": self.column("scores")}
        kernel = "intake_ground_truth" if self.is_ground_truth else "intake_detections"
        self.launch(
            kernel,
            self.rows,
            labels=labels,
            boxes=boxes or _NO_BOXES,
            out=out.columns,
            first=out.first,
            status=self.status,
            **more,
        )

    def read_slots(self, any_category: int = KEEP_ID) -> Table:
        """The labels alone. A row's image is its slot, and its category is its own label or else `any_category`."""
        slots = self.backend.upload(np.arange(self.slots, dtype=np.int32))
        columns = self.new_columns(slots, with_boxes=False)
        self.read_labels(slots, Lookup(self.backend, None, any_category), None, DeviceBatch(columns))
        return columns

    @property
    def is_replayable(self) -> bool:
        """Whether the kernels have read the batch's own columns, with nothing worked out on the host."""
        return self._reads_ids_in_place and self.row_offsets is None and self.batch.areas is None

    def launch(self, kernel: str, items: int, /, **arguments: Any) -> None:
        self.launches.append((kernel, items, self.backend.launch(kernel, items, **arguments)))

    def detached(self) -> BatchReader:
        """A copy that can word this batch's faults, and holds none of its arrays."""
        twin = object.__new__(BatchReader)
        twin.batch = object.__new__(type(self.batch))
        vars(twin.batch).update(vars(self.batch), **dict.fromkeys(("image_ids", "counts", *self.batch.COLUMNS)))
        vars(twin).update({name: getattr(self, name) for name in _DESCRIBING}, is_detached=True)
        return twin

    def describe_row(self, row: int) -> str:
        if not self.per_image:
            return self.batch.record_name(row)
        if self.row_offsets is None:
            slot, record = divmod(row, self.shape[1])
        else:
            slot = int(np.searchsorted(self.row_offsets, row, side="right")) - 1
            record = row - int(self.row_offsets[slot])
        return f"image {slot} of the batch, record {record}"

    def check(self, words: list[int], allow_non_finite: bool = False) -> Any:
        """The downloaded words as a `Status`. Raises the first fault that they report."""
        status = Status(*words)
        if status.first_fault or (status.first_non_finite and not allow_non_finite):
            raise_fault(self, status.first_fault, 0 if allow_non_finite else status.first_non_finite)
        return status

    def wait_and_check(self) -> None:
        self.check(self.backend.download(self.status)[0].tolist())

    def fault(self, name: str, record: int) -> InvalidAnnotation:
        """The error for a member of `enum Fault` that the host has found."""
        error = describe_fault(self, name, record)
        # Flat labels of shape [N, 1] are taken for N padded images, whose ids then repeat.
        return self.blame(error) if self.shape[1:] == (1,) and not self.is_detached else error


class Intake:
    """The first stage, for one configuration on one device."""

    def __init__(self, backend: Backend, config: Config, geometry: Geometry) -> None:
        self._backend = backend
        self._config = config
        self._geometry = geometry
        self._detection_categories = config.shared(
            backend,
            "categories",
            lambda: _category_lookup(backend, config, config.label_map),
            config.label_map,
            config.unknown_categories,
        )

    @functools.cached_property
    def _truth_categories(self) -> Lookup:
        """A dataset's annotations come with their indices already."""
        config = self._config
        return Lookup(self._backend, None, KEEP_ID) if config.dataset else _category_lookup(self._backend, config, None)

    @stage("intake")
    def read(
        self,
        readers: Sequence[BatchReader],
        slot_images: Sequence[Array],
        places: Sequence[DeviceBatch] | None = None,
        dataset_truth: GroundTruth | None = None,
        facts: Packed = ABSENT,
    ) -> list[DeviceBatch]:
        """Reads a batch's detections and any targets, or a dataset's annotations with their further `facts`.

        `slot_images` has each reader's image indices. The rows are written to `places` if those are given.
        """
        geometry = self._geometry
        sides = []
        for side, reader in enumerate(readers):
            boxes = geometry.box_input(reader)
            out = places[side] if places else DeviceBatch(reader.new_columns(slot_images[side], boxes is not None))
            if reader.is_ground_truth:
                ignore = reader.optional_column("ignore") if self._config.honors_ignore else ABSENT
                more = {"iscrowd": reader.optional_column("iscrowd"), "ignore": ignore, "facts": facts}
                reader.read_labels(slot_images[side], self._truth_categories, boxes, out, **more)
            else:
                reader.read_labels(slot_images[side], self._detection_categories, boxes, out)
            sides.append((reader, out))
        try:
            geometry.read(sides, dataset_truth)
        except InvalidAnnotation as error:
            at_fault = (each for each in readers if str(error).startswith(str(each.batch.error(""))))
            raise next((reader.blame(error) for reader in at_fault), error) from None
        for reader, out in sides:
            if reader.batch.areas is not None or (reader.is_ground_truth and geometry.area_share != 1):
                self._read_areas(reader, out)
        return [out for _, out in sides]

    def _read_areas(self, reader: BatchReader, out: DeviceBatch) -> None:
        config = self._config
        if not reader.is_ground_truth and config.params.detection_area is not None:
            return
        share = self._geometry.area_share if reader.is_ground_truth else 1.0
        self._backend.launch(
            "intake_areas",
            reader.rows,
            areas=ABSENT if reader.is_ground_truth and config.derives_areas else reader.optional_column("areas"),
            # A dataset has settled for all its annotations at once whether -1 is a placeholder.
            placeholder=-1.0 if reader.is_ground_truth and config.dataset is None else np.nan,
            share=np.nan if config.strict and share != 1 and config.estimates_areas else share,
            out=out.columns,
            first=out.first,
            status=reader.status,
        )

    def demote_non_finite(self, detections: DeviceBatch, rows: int) -> int:
        """Makes a false positive of each of a batch's detections that is not finite, and says how many. It waits."""
        backend = self._backend
        columns = {
            name: column[detections.first : detections.first + rows] for name, column in detections.columns.items()
        }
        flags = backend.zeros(rows, np.uint8)
        for column in columns.values():
            if column.dtype == np.float64:
                width = column.row_bytes // 8
                backend.launch("flag_non_finite", rows, image=columns["image"], values=column, width=width, flags=flags)
        for name, blank in self._geometry.matching_nothing.items():
            width = columns[name].row_bytes // 8
            backend.launch("blank_flagged", rows, flags=flags, values=columns[name], width=width, blank=blank)
        backend.launch("demote_flagged", rows, flags=flags, score=columns["score"], area=columns["area"])
        return int(np.count_nonzero(backend.download(flags)))

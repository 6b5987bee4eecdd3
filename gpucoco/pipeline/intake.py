"""Brings one batch onto the device as checked, canonical columns."""

from __future__ import annotations

import itertools
import math
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Packed, View
from gpucoco.backend.arrays import ABSENT
from gpucoco.backend.source import enum
from gpucoco.backend.status import decode_fault
from gpucoco.data.batches import Batch, Detections
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation
from gpucoco.pipeline.faults import FAULTS, RECORD_PROBLEMS
from gpucoco.pipeline.lookup import KEEP_ID, Lookup, id_column
from gpucoco.pipeline.rows import Rows

_WORDS = enum("StatusWord")
_NON_FINITE_ADVICE = '. To count such a detection as wrong instead, pass non_finite="false_positive"'


def exact_ids(dtype: object) -> float:
    """Ids of this dtype, of any framework, are exact below this."""
    limits = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
    return limits.get(str(dtype).removeprefix("torch."), math.inf)


class Status(NamedTuple):
    """The words of `enum StatusWord`, downloaded."""

    first_fault: int
    first_non_finite: int
    new_images: int
    repeated_images: int
    dropped_rows: int
    notes: int


assert [*map(str.upper, Status._fields), "STATUS_WORDS"] == list(_WORDS)
Note = types.SimpleNamespace(**enum("Note"))


class Intake:
    """A batch being read. It holds the caller's arrays, so it must live until its status has been downloaded.

    Attributes:
        shape: Of the axes that number the rows.
        slots: How many image ids it has, or would have: one per image if `per_image`, otherwise one per row.
    """

    row_offsets: NDArray[np.int64] | None = None

    def __init__(self, backend: Backend, batch: Batch, status: Array) -> None:
        self.backend, self.batch, self.status = backend, batch, status
        self._views: list[View] = []
        self.category_ids = id_column(batch.category_ids, "category_ids")
        self.image_ids = None if batch.image_ids is None else id_column(batch.image_ids, "image_ids")
        self.shape = shape = tuple(self.category_ids.shape)
        if not 0 < len(shape) < 3:
            raise self._shape_error("category_ids", shape, "[N] or [B, N]")
        padded, offsets, counts = len(shape) == 2, None, ABSENT
        slots, width = shape if padded else (shape[0], 1)
        self.rows: int = slots * width
        if self.rows > MOST_ROWS:
            raise batch.error(f"{self.rows:,} rows are more than the limit of {MOST_ROWS:,}")
        self.per_image = padded or batch.counts is not None
        if self.per_image and not padded:
            self.row_offsets = self._ragged_offsets()
            slots, offsets = len(self.row_offsets) - 1, backend.upload(self.row_offsets)
        self.slots: int = slots
        if self.image_ids is not None and self.image_ids.shape != (slots,):
            each = "image of the batch" if self.per_image else "row (or pass counts, for one per image)"
            raise self._shape_error("image_ids", self.image_ids.shape, f"[{slots}]: one per {each}")
        if padded and batch.counts is not None:
            if (view := self.view("counts")).shape != (slots,):
                raise self._shape_error("counts", view.shape, f"[{slots}]")
            counts = view.column()
        self._layout = slots, width, offsets, counts, ABSENT if batch.valid is None else self.column("valid")

    def _ragged_offsets(self) -> NDArray[np.int64]:
        given = self.backend.to_host(self.batch.counts, "counts")
        counts = given.tolist()
        if given.ndim != 1 or (counts and (given.dtype.kind not in "iu" or min(counts) < 0 or max(counts) > self.rows)):
            raise self.batch.error(f"counts must be one integer from 0 to {self.rows} per image, not {given!r:.100}")
        if sum(counts) != self.rows:
            raise self.batch.error(f"counts add up to {sum(counts)}, but there are {self.rows} rows")
        return np.array([0, *itertools.accumulate(counts)], np.int64)

    def _shape_error(self, name: str, shape: Any, wanted: str) -> InvalidAnnotation:
        return self.batch.error(f"{self.batch.field_name(name)} has shape {list(shape)}; it must be {wanted}")

    def view(self, name: str, value: Any = None) -> View:
        """A field of the batch, or a part of one, on the device."""
        value = getattr(self.batch, name) if value is None else value
        if value is None:
            raise self.batch.error(f"{self.batch.field_name(name)} must be given for this IoU type")
        try:
            view = self.backend.view(value, self.batch.field_name(name))
        except InvalidAnnotation as error:
            raise self.batch.error(str(error)) from None
        self._views.append(view)
        return view

    def column(self, name: str, *parts: int) -> Packed:
        """A field whose rows have the shape `parts`. In a batch with no rows, any shape will do, or none."""
        value = getattr(self.batch, name)
        if not self.rows and (value is None or not math.prod(self.view(name).shape)):
            return ABSENT
        view = self.view(name, value)
        if view.shape != self.shape + parts:
            raise self._shape_error(name, view.shape, f"{[*self.shape, *parts]}, to go with the categories")
        return view.column(len(self.shape))

    def optional_column(self, name: str) -> Packed:
        return ABSENT if getattr(self.batch, name) is None else self.column(name)

    def ids(self, name: str, lookup: Lookup) -> tuple[Packed, Packed]:
        """`image_ids` or `category_ids`, and the map to read them through."""
        view, id_map = lookup.read(getattr(self, name), self.batch.field_name(name))
        self._views.append(view)
        return view.column(len(view.shape)), id_map

    def labels(self, slot_image: Array, categories: Lookup, rows: Rows) -> tuple[Any, ...]:
        """`struct Labels` of intake.cu, which writes `image` and `category` of the rows."""
        ids, id_map = self.ids("category_ids", categories)
        return *self._layout, slot_image, ids, id_map, rows["image"], rows["category"], rows.first

    def new_rows(self, slot_image: Array, name: str, dtype: DTypeLike) -> Rows:
        """Room for `image`, `category` and the named column. In a flat batch the slots' images are the rows'."""
        empty = self.backend.empty
        image = empty(self.rows, np.int32) if self.per_image else slot_image
        return Rows({"image": image, "category": empty(self.rows, np.int32), name: empty(self.rows, dtype)})

    def labels_by_slot(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The slot and the label of each row that is not padding, on the host. Waits for the device."""
        backend = self.backend
        slots = backend.upload(np.arange(self.slots, dtype=np.int32))
        rows = self.new_rows(slots, "flags", np.uint8)
        labels = self.labels(slots, Lookup(backend, Ids(()), np.empty(0, np.int64), KEEP_ID), rows)
        unread_status = backend.zeros(self.status.shape, np.uint64)
        backend.launch("intake_objects", self.rows, labels, ABSENT, ABSENT, rows["flags"], unread_status)
        slot = backend.download(rows["image"])
        return slot[slot >= 0], backend.download(rows["category"])[slot >= 0]

    def describe_row(self, row: int) -> str:
        if not self.per_image:
            return f"record {row}"
        if self.row_offsets is None:
            slot, place = divmod(row, self.shape[1])
        else:
            slot = int(np.searchsorted(self.row_offsets, row, side="right")) - 1
            place = row - int(self.row_offsets[slot])
        return f"image {slot} of the batch, record {place}"

    def check(self, words: list[int], allow_non_finite: bool = False) -> Status:
        """Raises the first fault in the downloaded status."""
        status = Status(*words)
        if status.first_non_finite > status.first_fault and not allow_non_finite:
            advice = _NON_FINITE_ADVICE if isinstance(self.batch, Detections) else ""
            raise self.fault(*decode_fault(status.first_non_finite), advice)
        if status.first_fault:
            raise self.fault(*decode_fault(status.first_fault))
        return status

    def fault(self, name: str, record: int, advice: str = "") -> InvalidAnnotation:
        field, problem = FAULTS[name]
        if self.batch.source:
            problem = RECORD_PROBLEMS.get(name, problem)
        of_slot = field in ("image_ids", "counts")
        where = f"image {record} of the batch" if of_slot and self.per_image else self.describe_row(record)
        if "{value" in problem:
            values = self.backend.to_host(given := getattr(self, field, getattr(self.batch, field)), field)
            value = values[record if of_slot else np.unravel_index(record, self.shape)]
            value, dtype = value.tolist() if hasattr(value, "tolist") else value, getattr(given, "dtype", None)
            if field.endswith("_ids") and isinstance(value, float) and abs(value) >= exact_ids(dtype):
                problem = f"is {value!r}, but {dtype} cannot hold ids that large exactly. Give them as integers"
            problem = problem.format(value=value)
        return self.batch.error(f"{where}: {self.batch.field_name(field)} {problem}{advice}")


def start_intakes(backend: Backend, *batches: Batch) -> tuple[Array, list[Intake]]:
    """Their status words are the rows of one array, so that one download serves them all."""
    words = backend.zeros((len(batches), len(Status._fields)), np.uint64)
    if len(batches) == 1:
        return words, [Intake(backend, batches[0], words)]
    return words, [Intake(backend, batch, words[index : index + 1]) for index, batch in enumerate(batches)]

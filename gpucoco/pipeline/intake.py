"""Brings one batch onto the device as checked, canonical columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Column, View
from gpucoco.backend.arrays import ABSENT
from gpucoco.backend.source import enum
from gpucoco.backend.status import decode_fault
from gpucoco.data.batches import Batch, as_array
from gpucoco.errors import InvalidAnnotation
from gpucoco.pipeline.faults import FAULTS
from gpucoco.pipeline.lookup import Lookup, id_column

_WORDS = enum("StatusWord")


def exact_ids(dtype: object) -> float:
    """Ids of this dtype, of any framework, are exact below this."""
    limits = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
    return limits.get(str(dtype).removeprefix("torch."), math.inf)


class Status(NamedTuple):
    """The words of `enum StatusWord`, downloaded."""

    first_fault: int
    new_images: int
    repeated_images: int
    dropped_rows: int
    wide_scores: int


assert [*map(str.upper, Status._fields), "STATUS_WORDS"] == list(_WORDS)


class Layout(NamedTuple):
    """`struct Layout` of intake.cu."""

    slots: int
    width: int
    offsets: Array | None
    counts: Column
    valid: Column


class Intake:
    """A batch being read. It holds the caller's arrays, so it must live until its status has been downloaded."""

    def __init__(self, backend: Backend, batch: Batch, status: Array) -> None:
        self.backend, self.batch, self.status = backend, batch, status
        self._views: list[View] = []
        self.outlasts_matching = False  # whether the caller's arrays may be read again after the status
        self.category_ids = self._id_column("category_ids")
        self.image_ids = None if batch.image_ids is None else self._id_column("image_ids")
        self.shape: tuple[int, ...] = tuple(self.category_ids.shape)  # of the axes that number the rows
        if len(self.shape) not in (1, 2):
            raise self._shape_error("category_ids", self.shape, "[N] or [B, N]")
        self.rows = math.prod(self.shape)
        if self.rows > MOST_ROWS:
            raise batch.error(f"{self.rows:,} rows are more than the limit of {MOST_ROWS:,}")
        self.padded = len(self.shape) == 2
        self.per_image = self.padded or batch.counts is not None  # whether a slot is an image or a row
        self.row_offsets = self._ragged_offsets() if self.per_image and not self.padded else None
        slots = self.shape[0] if self.row_offsets is None else len(self.row_offsets) - 1
        if self.image_ids is not None and tuple(self.image_ids.shape) != (slots,):
            each = "image of the batch" if self.per_image else "row (or pass counts, for one per image)"
            raise self._shape_error("image_ids", self.image_ids.shape, f"[{slots}]: one per {each}")
        counts = ABSENT
        if self.padded and batch.counts is not None:
            if (view := self.view("counts")).shape != (slots,):
                raise self._shape_error("counts", view.shape, f"[{slots}]")
            counts = view.column()
        self.layout = Layout(
            slots,
            self.shape[1] if self.padded else 1,
            None if self.row_offsets is None else backend.upload(self.row_offsets),
            counts,
            self.optional_column("valid"),
        )

    def _id_column(self, name: str) -> Any:
        return as_array(id_column(getattr(self.batch, name), name), name)

    def _ragged_offsets(self) -> NDArray[np.int64]:
        counts = self.backend.to_host(self.batch.counts, "counts")
        whole = counts.dtype.kind in "iu" or not counts.size
        if counts.ndim != 1 or not whole or not all(0 <= count <= self.rows for count in counts.tolist()):
            raise self.batch.error(f"counts must be one integer from 0 to {self.rows} per image, not {counts!r:.100}")
        offsets = np.zeros(len(counts) + 1, np.int64)
        np.add.accumulate(counts.astype(np.int64), out=offsets[1:])
        if offsets[-1] != self.rows:
            raise self.batch.error(f"counts add up to {offsets[-1]}, but there are {self.rows} rows")
        return offsets

    def _shape_error(self, name: str, shape: Any, wanted: str) -> InvalidAnnotation:
        return self.batch.error(f"{self.batch.field_name(name)} has shape {list(shape)}; it must be {wanted}")

    def view(self, name: str, value: Any = None) -> View:
        """A field of the batch, or a part of one, on the device."""
        value = getattr(self.batch, name) if value is None else value
        if value is None:
            raise self.batch.error(f"{self.batch.field_name(name)} must be given for this IoU type")
        view = self.backend.view(value, f"{self.batch.source or self.batch.KIND}: {self.batch.field_name(name)}")
        self._views.append(view)
        return view

    def column(self, name: str, *parts: int) -> Column:
        """A field whose rows have the shape `parts`. In a batch with no rows, any shape will do, or none."""
        if not self.rows and getattr(self.batch, name) is None:
            return ABSENT
        view = self.view(name)
        if not self.rows and not math.prod(view.shape):
            return ABSENT
        if view.shape != (*self.shape, *parts):
            raise self._shape_error(name, view.shape, f"{[*self.shape, *parts]}, to go with the categories")
        return view.column(len(self.shape))

    def optional_column(self, name: str) -> Column:
        return ABSENT if getattr(self.batch, name) is None else self.column(name)

    def ids(self, name: str, lookup: Lookup) -> tuple[Column, Any]:
        """`image_ids` or `category_ids`, and the map to read them through."""
        view, id_map = lookup.read(getattr(self, name), self.batch.field_name(name))
        self._views.append(view)
        return view.column(len(view.shape)), id_map

    def labels(self, slot_image: Array, categories: Lookup) -> tuple[Any, Array, Array]:
        """`struct Labels` of intake.cu, and its outputs: each row's image and category."""
        image = self.backend.empty(self.rows, np.int32) if self.per_image else slot_image
        category = self.backend.empty(self.rows, np.int32)
        return (self.layout, slot_image, *self.ids("category_ids", categories), image, category), image, category

    def describe_row(self, row: int) -> str:
        if not self.per_image:
            return f"record {row}"
        if self.row_offsets is None:
            slot, place = divmod(row, self.shape[1])
        else:
            slot = int(np.searchsorted(self.row_offsets, row, side="right")) - 1
            place = row - int(self.row_offsets[slot])
        return f"image {slot} of the batch, record {place}"

    def check(self, words: NDArray[np.uint64]) -> Status:
        """Raises the first fault in the downloaded status."""
        status = Status(*words.tolist())
        if status.first_fault:
            raise self.fault(*decode_fault(status.first_fault))
        return status

    def fault(self, name: str, record: int) -> InvalidAnnotation:
        field, problem = FAULTS[name]
        of_slot = field in ("image_ids", "counts")
        where = f"image {record} of the batch" if of_slot and self.per_image else self.describe_row(record)
        if "{value" in problem:
            values = self.backend.to_host(given := getattr(self, field, getattr(self.batch, field)), field)
            value = values[record if of_slot else np.unravel_index(record, self.shape)]
            value, dtype = value.tolist() if hasattr(value, "tolist") else value, getattr(given, "dtype", None)
            if field.endswith("_ids") and isinstance(value, float) and abs(value) >= exact_ids(dtype):
                problem = f"is {value!r}, but {dtype} cannot hold ids that large exactly. Give them as integers"
            problem = problem.format(value=value)
        return self.batch.error(f"{where}: {self.batch.field_name(field)} {problem}")


def new_statuses(backend: Backend, count: int) -> tuple[Array, list[Array]]:
    """Zeroed status words for several intakes in one array, so that one download serves them all."""
    words = backend.zeros((count, _WORDS["STATUS_WORDS"]), np.uint64)
    return words, [words] if count == 1 else [words[index : index + 1] for index in range(count)]

"""Gives kernels a batch's columns where they lie, in whatever layout, and words the faults that they report."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Packed, Table, View, starts
from gpucoco.backend.arrays import ABSENT, host_array
from gpucoco.backend.source import enum, struct
from gpucoco.backend.status import Status, decode_fault
from gpucoco.data.batches import PER_SLOT, Batch, Targets, as_array
from gpucoco.data.faults import FAULTS, RECORD_FAULTS, non_finite_advice
from gpucoco.data.float_ids import exact_below
from gpucoco.data.ids import id_array
from gpucoco.data.lookup import Lookup
from gpucoco.data.shapes import agreed_rows
from gpucoco.errors import InvalidAnnotation

_FRAME_KINDS = {name.lower(): code for name, code in enum("FrameKind").items()}
_DESCRIBING = ("is_ground_truth", "shape", "rows", "slots", "per_image", "row_offsets")


@dataclass(slots=True)
class DeviceBatch:
    """Detections or ground truth, checked and on a device.

    Every row has `image` and `category` (int32), `box` (float64 xywh) and `area`. Detections add `score`, ground truth
    adds `facts`, and a geometry may add more. A row whose image is -1 is left out, and its other values mean nothing.
    """

    columns: Table
    first: int = 0  # In columns that several batches share, this one is written from this row on.
    kept: int = 0  # So many rows are not left out.
    pools: Table = field(default_factory=dict)  # Data of varying length, which columns point into.
    image_sizes: Any = None  # A geometry may note here, on the host, what GTs say of their images.

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return itertools.chain(self.columns.items(), self.pools.items())


class Later(NamedTuple):
    """What is left of reading a deferred batch. `finish` takes the values of `awaited`, and gives its whole sides."""

    awaited: Sequence[Array]
    finish: Callable[[Sequence[NDArray[Any]]], list[DeviceBatch]]
    nbytes: int  # It holds about so much on the device until then.


def _id_column(ids: Any, field: str) -> Any:
    """Ids as an array that keeps them exact, on the device where they lie."""
    if type(ids) is np.ndarray:
        return ids
    if not isinstance(ids, (list, tuple, range)):
        return as_array(ids, field) if hasattr(ids, "__dlpack__") else host_array(ids, field)
    return host_array(ids, field) if ids and isinstance(ids[0], (list, tuple)) else id_array(ids)


class BatchReader:
    """One side of a batch. It holds the caller's arrays, so it must live until its status is downloaded.

    Attributes:
        shape: That of the axes which number the rows.
        slots: How many image ids the batch has, or would have: one per image if `per_image`, otherwise one per row.
        layout: The members of its `Layout`.
        status: The `Status` that kernels report to.
    """

    row_offsets: NDArray[np.int64] | None = None
    is_detached = False
    _placements: Array | None = None

    def __init__(self, backend: Backend, batch: Batch, status: Array | None = None) -> None:
        self.backend = backend
        self.batch = batch
        self.status = backend.new_statuses() if status is None else status
        self.is_ground_truth = isinstance(batch, Targets)
        self.category_ids = _id_column(batch.category_ids, "category_ids")
        self.image_ids = None if batch.image_ids is None else _id_column(batch.image_ids, "image_ids")
        self.shape = shape = tuple(self.category_ids.shape)
        self._views: list[View] = []
        if not 0 < len(shape) < 3:
            raise self._shape_error("category_ids", shape, "[N] or [B, N]")
        padded = len(shape) == 2
        slots = shape[0]
        width = shape[1] if padded else 1
        self.rows: int = slots * width
        if self.rows > MOST_ROWS:
            raise batch.error(f"{self.rows:,} rows are more than the limit of {MOST_ROWS:,}")
        self.per_image = padded or batch.counts is not None
        self.layout: dict[str, Any] = {"width": width, "counts": ABSENT, "valid": ABSENT}
        if self.per_image and not padded:
            self.row_offsets = self._ragged_offsets()
            self.layout["offsets"] = backend.upload(self.row_offsets)
            slots = len(self.row_offsets) - 1
        self.slots: int = slots
        self.layout["slots"] = slots
        if self.image_ids is not None and self.image_ids.shape != (slots,):
            each = self.one_per_slot if self.row_offsets is None else "one per entry of counts"
            raise self._shape_error("image_ids", self.image_ids.shape, f"[{slots}]: {each}")
        if padded and batch.counts is not None:
            if (view := self.view("counts")).shape != (slots,):
                raise self._shape_error("counts", view.shape, f"[{slots}]")
            self.layout["counts"] = view.column()
        if batch.valid is not None:
            self.layout["valid"] = self.column("valid")

    @property
    def one_per_slot(self) -> str:
        return "one per image of the batch" if self.per_image else "one per row (or pass counts, for one per image)"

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
        self._views.append(view)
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
        self._views.append(view)
        return view.column(len(view.shape)), id_map

    def labels(self, slot_image: Array, categories: Lookup) -> dict[str, Any]:
        """A `Labels`, from which a kernel finds each row's image and category. `slot_image` has the slots' indices."""
        ids, id_map = self.ids("category_ids", categories)
        return self.layout | {"slot_image": slot_image, "category_ids": ids, "categories": id_map}

    def locate(self, slot_image: Array, image_sizes: Any, listed_sizes: Callable[[], Array] | None = None) -> None:
        """Says where the images' sizes are, should they be needed: given for each slot, or listed by image index."""
        self._slot_image = slot_image
        self._image_sizes = image_sizes
        self._listed_sizes = listed_sizes

    def placements(self) -> Array:
        """The `Placement` of each slot's image in the model's input."""
        if self._placements is not None:
            return self._placements
        backend, frame = self.backend, self.batch.frame
        sizes = ABSENT
        if self._image_sizes is not None:
            if (view := self.view("image_sizes", self._image_sizes)).shape != (self.slots, 2):
                wanted = f"[{self.slots}, 2]: {self.one_per_slot}"
                raise self.batch.error(f"image_sizes has shape {list(view.shape)}; it must be {wanted}")
            sizes = view.column()
        rectangles = frame.rectangles if frame else None
        if rectangles is not None and len(rectangles) != self.slots:
            wanted = f"{self.slots}: {self.one_per_slot}"
            raise self.batch.error(f"frame has {len(rectangles)} rectangles; it must have {wanted}")
        placements = backend.empty((self.slots, 2 * len(struct("PlacedAxis"))), np.float64)
        backend.launch(
            "place_images",
            self.slots,
            kind=_FRAME_KINDS[frame.kind if frame else "no_frame"],
            input_height=frame.size[0] if frame else 0,
            input_width=frame.size[1] if frame else 0,
            rectangles=None if rectangles is None else backend.upload(rectangles),
            given_sizes=sizes,
            listed_sizes=self._listed_sizes() if self._listed_sizes and sizes is ABSENT else None,
            slot_image=self._slot_image,
            placements=placements,
            status=self.status,
        )
        self._placements = placements
        return placements

    def _as_points(self, view: View, values: int) -> tuple[Packed, int]:
        value_stride = view.strides[-1]
        if len(view.shape) == len(self.shape) + 1:
            view = view._replace(strides=(*view.strides[:-1], values * value_stride))
        return view.column(len(self.shape)), value_stride

    def in_image_pixels(self, view: View, *, parts: int, values: int, positions: int | None = None) -> View:
        """A column of points in the frame's coordinates, as float64 [..., parts * values] in the image's.

        Each point has an x, a y and perhaps further values. From point `positions` on they are a width and a height.
        """
        given, value_stride = self._as_points(view, values)
        out = self.backend.empty((*self.shape, parts * values), np.float64)
        self.backend.launch(
            "unframe_points",
            self.rows,
            layout=self.layout,
            placements=self.placements(),
            given=given,
            parts=parts,
            positions=parts if positions is None else positions,
            values=values,
            value_stride=value_stride,
            slot_image=self._slot_image,
            out=out,
            cost=parts * values,
        )
        return out.view()

    def points(self, view: View, *, parts: int, values: int) -> tuple[Packed, int]:
        """A `Column` whose parts are points in the image's pixels, and the bytes from one value of a point to the next.

        A row's shape is [parts, values] or [parts * values].
        """
        in_image = view if self.batch.frame is None else self.in_image_pixels(view, parts=parts, values=values)
        return self._as_points(in_image, values)

    def detached(self) -> BatchReader:
        """A copy that can word this batch's faults, and holds none of its arrays."""
        twin = object.__new__(BatchReader)
        twin.batch = object.__new__(type(self.batch))
        vars(twin.batch).update(vars(self.batch), **dict.fromkeys((*PER_SLOT, *self.batch.COLUMNS)))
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
            earliest = max(status.first_fault, 0 if allow_non_finite else status.first_non_finite)
            could_be_allowed = earliest != status.first_fault and not self.is_ground_truth
            raise self.fault(*decode_fault(earliest), non_finite_advice() if could_be_allowed else "")
        return status

    def wait_and_check(self, allow_non_finite: bool = False) -> None:
        self.check(self.backend.download(self.status)[0].tolist(), allow_non_finite)

    def fault(self, name: str, record: int, advice: str = "") -> InvalidAnnotation:
        """The error for a member of `enum Fault`."""
        batch = self.batch
        column, problem, lead, own_advice = (RECORD_FAULTS if batch.source else FAULTS)[name]
        problem += own_advice()
        of_slot = column in PER_SLOT
        where = f"image {record} of the batch" if of_slot and self.per_image else self.describe_row(record)
        if not lead.quoting or self.is_detached:  # The caller may have overwritten the value by now.
            problem = lead.plain + problem
        else:
            given = self._image_sizes if column == "image_sizes" else getattr(self, column, getattr(batch, column))
            value = self.backend.to_host(given, column)[record if of_slot else np.unravel_index(record, self.shape)]
            value = value.tolist() if hasattr(value, "tolist") else value
            dtype = getattr(given, "dtype", None)
            problem = lead.quoting.format(value) + problem
            if column.endswith("_ids") and isinstance(value, float) and abs(value) >= exact_below(dtype):
                problem = f"is {value!r}, but {dtype} cannot hold ids that large exactly. Give them as integers"
        error = batch.error(f"{where}: {batch.field_name(column)} {problem}{advice}")
        # Flat labels of shape [N, 1] are taken for N padded images, whose ids then repeat.
        return self.blame(error) if self.shape[1:] == (1,) and not self.is_detached else error

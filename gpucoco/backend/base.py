"""What the rest of gpucoco may ask of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucoco.backend.arrays import Array, Packed, View
from gpucoco.backend.signature import struct_signature

MOST_ROWS = 2**31 - 1  # orders number their rows in int32
Shape = int | tuple[int, ...]


WARM_BYTES: ContextVar[int] = ContextVar("warm bytes", default=0)


@contextmanager
def staying_warm() -> Iterator[None]:
    """For a short job that will be run again: up to 256 MiB stay cached, since allocating would outlast the job."""
    token = WARM_BYTES.set(256 << 20)
    try:
        yield
    finally:
        WARM_BYTES.reset(token)


class Key(NamedTuple):
    """`struct Key` of keys.cuh: a column to sort by."""

    indices: Array | None
    scores: Array | None
    bits: int


def index_key(indices: Array, count: int | None) -> Key:
    """Ascending indices in [0, count), then -1. Without a count, any int32."""
    return Key(indices, None, 32 if count is None else max(1, count.bit_length()))


def score_key(scores: Array, wide: bool) -> Key:
    """Descending scores. `wide` says that some have more significant bits than a float32."""
    return Key(None, scores, 64 if wide else 35)


class Backend(ABC):
    """One device. Use it only within `with backend.active():`."""

    device: str
    chunk_rows: int  # how many rows of a running count make one work item
    allocation_unit: int

    def selected(self) -> AbstractContextManager[object]:
        """Make the device current, and afterwards the caller's again."""
        return nullcontext()

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Make the device, its stream and its memory pool current."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def upload(self, values: NDArray[Any]) -> Array:
        """The result may share memory with `values`."""

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """Waits for the device. The result may share memory with `array`."""

    @abstractmethod
    def view(self, value: Any, field: str) -> View:
        """The caller's array on this device, after the work that produces it. Host arrays are uploaded.

        Drop the view only after a `download` that follows the last kernel to read it.
        """

    @abstractmethod
    def to_host(self, value: Any, field: str) -> NDArray[Any]:
        """The caller's array as NumPy, wherever it lies. Waits for the device if it lies there."""

    @abstractmethod
    def launch(self, kernel: str, items: int, *arguments: Any, cost: int = 1) -> None:
        """Run a kernel over `items` work items, each about as much work as `cost` rows; 0 means one CPU thread."""

    @abstractmethod
    def concatenate(self, arrays: Sequence[Array]) -> Array: ...

    @abstractmethod
    def offsets(self, counts: Array) -> Array:
        """int64 [N + 1]: the sum of the counts before each place."""

    @abstractmethod
    def order(self, keys: Sequence[Key], rows: int) -> Array:
        """int32 [rows]: the stable order by up to three keys, major first. Rows whose major index is -1 come last,
        in any order.
        """

    @abstractmethod
    def total_memory(self) -> int: ...

    def release_memory(self) -> None:  # noqa: B027
        """Give cached memory that no array uses back to the device, unless `staying_warm` says to keep it."""

    def pack(self, struct: str, *members: Any) -> Packed:
        """A struct that many launches will take, checked once."""
        return Packed(struct, struct_signature(struct).pack(members, self.device), self.device, members)

    def footprint(self, nbytes: int) -> int:
        """The memory that an array of this size takes."""
        return -(-nbytes // self.allocation_unit) * self.allocation_unit

    def take(self, array: Array, rows: Array) -> Array:
        taken = self.empty((len(rows), *array.shape[1:]), array.dtype)
        self.launch("take_rows", len(rows), array, array.row_bytes, rows, taken)
        return taken

    def segment_starts(self, segment: Key, order: Array, segments: int) -> Array:
        """int32 [segments + 1]: where each segment begins in an order whose major key is `segment`."""
        starts = self.empty(segments + 1, np.int32)
        self.launch("find_segments", segments + 1, segment, order, len(order), starts, cost=32)
        return starts

"""What the rest of gpucoco may ask of a device."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucoco.backend.arrays import Array, Packed, View
from gpucoco.backend.signature import kernel_signature, struct_signature
from gpucoco.backend.status import Status

MOST_ROWS = 2**31 - 1  # An order numbers its rows in int32.
Shape = int | tuple[int, ...]
Table = dict[str, Array]  # columns of one length, by name
Key = dict[str, Any]  # the members of a `Key`: a column to sort by

KEPT_SCRATCH_BYTES = 16 << 20
_WARM_BYTES = 256 << 20
NO_CONTEXT = nullcontext()


class _Job:
    """Lives as long as the frame that runs it."""


class _WarmJobs(threading.local):
    """They are held weakly, so that a Ctrl-C which skips a job's end cannot keep the memory cached for good."""

    def __init__(self) -> None:
        self.running: weakref.WeakSet[_Job] = weakref.WeakSet()


_WARM_JOBS = _WarmJobs()


@contextmanager
def staying_warm() -> Iterator[None]:
    """For a short job that will be run again: memory stays cached, since allocating would outlast the job."""
    job = _Job()
    try:
        _WARM_JOBS.running.add(job)
        yield
    finally:
        _WARM_JOBS.running.discard(job)


def warm_bytes() -> int:
    """How much may stay cached for this thread's jobs."""
    return _WARM_BYTES if _WARM_JOBS.running else 0


def index_key(indices: Array, count: int | None) -> Key:
    """Sorts indices below `count` in ascending order, and -1 last. Without a count it sorts any int32."""
    return {"indices": indices, "bits": 32 if count is None else max(1, count.bit_length())}


def score_key(scores: Array, wide: bool) -> Key:
    """Sorts scores in descending order. `wide` says that some have more significant bits than a float32."""
    return {"scores": scores, "bits": 64 if wide else 35}


class Backend(ABC):
    """One device. Use it only within `with backend.active():`."""

    device: str
    is_asynchronous = False  # Whether launches return before their work is done.

    # Each device sets the sizes that suit it. A GPU wants many small work items, and a CPU a few large ones.
    allocation_unit: int  # Memory is handed out in multiples of this many bytes.
    chunk_rows: int  # The rows of a running count in one work item.
    chunk_parts: int  # A chunk's hits are listed in this many parts, each a work item.
    chunk_hits: int  # The hits of a curve in one work item.
    few_items: int  # Up to this many curves, or leaves of a sum, get a group of lanes each and not a thread.
    spare_pairs: int  # Up to this many pairs are allocated by a bound, instead of waiting for their number.
    tiles_at_once: int  # This many tiles of dense masks are packed in one launch.
    band_pixels: int  # About so many pixels of a label map make one work item.
    vector: int  # the kernels' VECTOR
    group_values: int  # their GROUP_VALUES
    bootstrap_bytes: int  # The bootstrap takes as many draws at once as fit this much scratch.

    def selected(self) -> AbstractContextManager[object]:
        """Make the device current, and afterwards the caller's again."""
        return NO_CONTEXT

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

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """As `upload`, in one transfer. The results may share one allocation."""
        return list(map(self.upload, arrays))

    @abstractmethod
    def download_later(self, array: Array) -> Callable[[], NDArray[Any]]:
        """Queues a download. The function that gives its result waits only if nothing has waited in between."""

    def download(self, array: Array) -> NDArray[Any]:
        """Waits for the device. The result may share memory with `array`."""
        return self.download_later(array)()

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """As `download`, with one wait."""
        return [result() for result in [*map(self.download_later, arrays)]]

    def download_unhurried(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Queues downloads. The function that gives their results never waits for work that is queued after them."""
        results = [*map(self.download_later, arrays)]
        wait = self._wait_for_now()

        def arrived() -> list[NDArray[Any]]:
            wait()
            return [result() for result in results]

        return arrived

    def _wait_for_now(self) -> Callable[[], object]:
        """A function that waits for all the work that has been queued so far."""
        return lambda: None

    @abstractmethod
    def view(self, value: Any, field: str) -> View:
        """The caller's array on this device, after the work that produces it. Host arrays are uploaded.

        Drop the view only after a `download` or a `hand_back` that follows the last kernel to read it.
        """

    @abstractmethod
    def to_host(self, value: Any, field: str) -> NDArray[Any]:
        """The caller's array as NumPy, wherever it lies. Waits for the device if it lies there."""

    def launch(self, kernel: str, items: int, /, *, cost: Any = 1, **arguments: Any) -> None:
        """Runs a kernel over `items` work items, with its arguments by name.

        An item is about as much work as `cost` rows. A cost of 0 keeps the kernel on one CPU thread.
        """
        self.launch_packed(kernel, items, kernel_signature(kernel).pack_arguments(arguments, self.device), cost)

    @abstractmethod
    def launch_packed(self, kernel: str, items: int, packed: bytes, cost: int = 1) -> None: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """Joins arrays of one dtype and one shape of row."""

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

    def can_hand_back(self, value: object) -> bool:
        """Whether `hand_back` covers this array of the caller's."""
        return True

    def hand_back(self, is_unread: bool) -> None:  # noqa: B027
        """Ends an update. Call it outside `active`. The host does not wait.

        If the caller's arrays may still be unread, the later work of its streams is ordered after ours.
        """

    def release_memory(self, kept_bytes: int = 0) -> None:  # noqa: B027
        """Give cached memory that no array uses back to the device, if it exceeds `kept_bytes` and `warm_bytes`."""

    def release_scratch(self) -> None:
        """Call it once a result has been made. Training may go on, and torch cannot take back what our pool caches."""
        self.release_memory(KEPT_SCRATCH_BYTES)

    def pack(self, struct: str, /, **members: Any) -> Packed:
        """A struct that many launches will take, checked once. Further members are kept, but are not laid out."""
        return Packed(struct, struct_signature(struct).pack(members, self.device), self.device, members)

    def adopt(self, value: Any, source: Backend) -> Any:
        """A copy on this device of an array, a struct or a dict of the source's. Anything else is returned as it is."""
        if isinstance(value, Packed):
            return self.pack(value.struct, **self.adopt(value.members, source))
        if isinstance(value, dict):
            return {name: self.adopt(member, source) for name, member in value.items()}
        return self.upload(source.download(value)) if isinstance(value, Array) else value

    def new_statuses(self, count: int = 1) -> Array:
        """Zeroed `Status` structs. They are the rows of one array, so that one download serves several batches."""
        return self.zeros((count, len(Status._fields)), np.uint64)

    def offsets_and_total(self, counts: Array) -> tuple[Array, int]:
        """`offsets`, and their last value on the host, to allocate that many rows with. Waits for the device."""
        offsets = self.offsets(counts)
        return offsets, int(self.download(offsets[-1:])[0])

    def footprint(self, nbytes: int) -> int:
        """The memory that an array of this size takes."""
        return -(-nbytes // self.allocation_unit) * self.allocation_unit

    def take(self, array: Array, rows: Array) -> Array:
        taken = self.empty((len(rows), *array.shape[1:]), array.dtype)
        self.launch("take_rows", len(rows), source=array, row_bytes=array.row_bytes, rows=rows, target=taken)
        return taken

    def segment_starts(self, segment: Key, order: Array, segments: int) -> Array:
        """int32 [segments + 1]: where each segment begins in an order whose major key is `segment`."""
        starts = self.empty(segments + 1, np.int32)
        self.launch("find_segments", segments + 1, key=segment, order=order, rows=len(order), starts=starts, cost=32)
        return starts

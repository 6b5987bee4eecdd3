"""Runs the kernels on a CUDA GPU through CuPy.

All work goes on the device's legacy default stream. That is also torch's default stream, so the usual producer needs
no event, and the memory pool has one stream to cache for.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucoco.backend import source
from gpucoco.backend.arrays import (
    DTYPE_NAMES,
    Array,
    View,
    address_of,
    checked_view,
    device_of,
    free_torch_cache,
    host_array,
    host_view,
    is_tensor,
    plain_tensor,
    starts,
    tensor_view,
)
from gpucoco.backend.base import NO_CONTEXT, Backend, Key, Shape, warm_bytes
from gpucoco.backend.signature import Signature, kernel_signature
from gpucoco.backend.transfers import LARGEST_STAGED, TransfersByThread
from gpucoco.errors import InvalidAnnotation
from gpucoco.profiling import stage

T = TypeVar("T")

COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")
_BLOCK_THREADS = 128
_LANES = 32
_MOST_BLOCKS = 4096  # About twice what an H100 keeps resident. Beyond it, a thread takes several items.
_OUT_OF_MEMORY = 2  # the driver's CUDA_ERROR_OUT_OF_MEMORY
_NO_KEY = {"key": {"bits": 0}, "shift": 0}
_ITEMS = struct.Struct("=q")  # Every kernel's first parameter is its number of items.
_as_dtype: Callable[[Any], np.dtype[Any]] = functools.cache(np.dtype)


class _Launcher:
    """A loaded kernel, and a buffer for its arguments. The driver takes the address of each one in that buffer.

    Calling a `cupy.RawKernel` would convert every argument again, which takes longer than a small launch itself.
    """

    def __init__(self, loaded: Any, signature: Signature, in_groups: bool) -> None:
        self._loaded = loaded
        self.function: int = loaded.ptr
        self.items_per_block = _BLOCK_THREADS // _LANES if in_groups else _BLOCK_THREADS
        offsets = starts([_ITEMS.size, *map(struct.calcsize, signature.formats)])
        arguments = np.zeros(offsets[-1], np.uint8)
        self.buffer = arguments.data
        self._addresses = address_of(arguments) + offsets[:-1]
        self.parameters = address_of(self._addresses)


def _cupy_view(array: Any, field: str) -> View:
    memory = array.data
    dtype = DTYPE_NAMES.get(array.dtype)
    view = View(array, memory.ptr, f"cuda:{memory.device_id}", dtype or array.dtype.name, array.shape, array.strides)
    return view if dtype else checked_view(view, field)


class CudaBackend(Backend):
    is_asynchronous = True
    allocation_unit = 512
    chunk_rows = 256
    chunk_parts = 8
    chunk_hits = 64
    few_items = 8192  # An H100 keeps about so many warps resident.
    band_pixels = 2048
    vector = source.enum("Vector")["GPU_VECTOR"]
    group_values = _LANES * vector
    spare_pairs = 1 << 18  # They take 4 MiB.
    tiles_at_once = 1 << 21  # Each such launch costs a wait.
    bootstrap_bytes = 256 << 20  # It takes many draws at once to fill a GPU.

    def __init__(self, cupy: Any, index: int) -> None:
        self.device = f"cuda:{index}"
        self.pool = cupy.cuda.MemoryPool()  # It is private, so that CuPy's and torch's caches are left alone.
        self._cupy = cupy
        self._index = index
        self._modules: dict[str, Any] = {}
        self._launchers = threading.local()  # Each thread has its own buffers for arguments.
        self._transfers = TransfersByThread(cupy, [])
        self._per_thread = threading.local()  # `torch_stream` is that of the last tensor which was viewed.
        self._launch_kernel = cupy.cuda.driver.launchKernel

    @contextmanager
    def selected(self) -> Iterator[None]:
        """CuPy's `with Device` would end by selecting GPU 0, which makes a context there if there is none.

        A new thread has a current device but no context, and the driver neither loads nor launches without one.
        """
        runtime = self._cupy.cuda.runtime
        callers_context = self._cupy.cuda.driver.ctxGetCurrent()
        if runtime.getDevice() == self._index:
            if not callers_context:
                runtime.setDevice(self._index)
            yield
            return
        try:
            runtime.setDevice(self._index)
            yield
        finally:
            self._cupy.cuda.driver.ctxSetCurrent(callers_context)

    def active(self) -> AbstractContextManager[object]:
        cuda = self._cupy.cuda
        if (
            cuda.runtime.getDevice() == self._index
            and cuda.driver.ctxGetCurrent()
            and not cuda.get_current_stream().ptr
        ):
            return NO_CONTEXT
        return self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        cuda = self._cupy.cuda
        with self.selected():
            callers_stream = cuda.get_current_stream()
            if callers_stream.ptr:
                self._order(callers_stream.ptr, 0)  # That stream produces the caller's CuPy arrays.
            try:
                cuda.Stream.null.use()  # Leaving a `with` block would undo the caller's own `use()`.
                yield
            finally:
                callers_stream.use()

    def can_hand_back(self, value: object) -> bool:
        """We cannot reach another framework's streams. A large host array may be pinned, and is then read later."""
        if isinstance(value, self._cupy.ndarray | list | tuple | range | None):
            return True
        if device_of(value, "a column") == "cpu":
            return bool(getattr(value, "nbytes", 0) <= LARGEST_STAGED)
        return is_tensor(value)

    def hand_back(self, is_unread: bool) -> None:
        torch_stream = vars(self._per_thread).pop("torch_stream", 0)
        for stream in (self._cupy.cuda.get_current_stream(self._index).ptr, torch_stream) if is_unread else ():
            if stream:
                with self.selected():
                    self._order(0, stream)

    def _order(self, earlier: int, later: int) -> None:
        """Orders one stream's later work after all that is now on another. The host does not wait."""
        cuda = self._cupy.cuda
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, earlier)
        cuda.runtime.streamWaitEvent(later, event.ptr)

    def _making_room(self, function: Callable[..., T], argument: object) -> T:
        """Calls a function that takes device memory. If there is none, what the frameworks have cached is freed."""
        try:
            return function(argument)
        except MemoryError:
            pass
        except self._cupy.cuda.driver.CUDADriverError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
        free_torch_cache()
        self._cupy.get_default_memory_pool().free_all_blocks()
        self.pool.free_all_blocks()
        return function(argument)

    def _allocate(self, size: int) -> Any:
        return self._making_room(self.pool.malloc, size)

    def _as_cupy(self, array: Array) -> Any:
        return self._cupy.ndarray(array.shape, array.dtype, array.data + (array.pointer - array.data.ptr))

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        shape = shape if isinstance(shape, tuple) else (shape,)
        dtype = _as_dtype(dtype)
        memory = self._making_room(self.pool.malloc, math.prod(shape) * dtype.itemsize)
        return Array(memory, memory.ptr, self.device, shape, dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        if size := array.nbytes:
            self._cupy.cuda.runtime.memsetAsync(array.pointer, 0, size, 0)
        return array

    def upload(self, values: NDArray[Any]) -> Array:
        array = self.empty(values.shape, values.dtype)
        self._transfers.own.upload(values, array.pointer)
        return array

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        firsts = [0, *itertools.accumulate(-(-values.nbytes // 32) * 32 for values in arrays)]
        joined = np.zeros(firsts[-1], np.uint8)
        for values, first in zip(arrays, firsts, strict=False):
            np.ndarray(values.shape, values.dtype, joined, first)[...] = values
        whole = self.upload(joined)
        return [
            Array(whole.data, whole.pointer + first, self.device, values.shape, values.dtype)
            for values, first in zip(arrays, firsts, strict=False)
        ]

    def download_later(self, array: Array) -> Callable[[], NDArray[Any]]:
        return self._transfers.own.download_later(array)

    def _wait_for_now(self) -> Callable[[], object]:
        return self._transfers.own.wait_for_now()

    def view(self, value: Any, field: str) -> View:
        if isinstance(value, self._cupy.ndarray):  # Its stream was waited for on entry.
            view = _cupy_view(value, field)
        elif (device := device_of(value, field)) == "cpu":
            return self._upload_view(host_view(value, field))
        elif is_tensor(value):
            view = tensor_view(value, device, field)
            producer = self._per_thread.torch_stream = sys.modules["torch"].cuda.current_stream(self._index).cuda_stream
            if producer:
                self._order(producer, 0)
        else:  # DLPack makes our stream wait for the producer's.
            view = _cupy_view(self._cupy.from_dlpack(value), field)
        if not view.is_aligned:  # Reading it would fault, and end every other use of the GPU in this process.
            raise InvalidAnnotation(f"{field} is not aligned to its dtype in GPU memory; give a copy of it")
        return view

    def _upload_view(self, view: View) -> View:
        """NumPy lacks bfloat16, so torch's is sent as plain bits."""
        values = view.owner
        if is_tensor(values):
            values = values.detach()
            values = np.asarray(values.view(sys.modules["torch"].int16) if view.dtype == "bfloat16" else values)
        array = self.upload(values)
        return View(array, array.pointer, self.device, view.dtype, array.shape, array.strides)

    def to_host(self, value: Any, field: str) -> NDArray[Any]:
        if device_of(value, field) != "cpu":
            value = plain_tensor(value, field).cpu() if is_tensor(value) else self.view(value, field).owner.get()
        return host_array(value, field)

    def launch_packed(self, kernel: str, items: int, packed: bytes, cost: int = 1) -> None:
        launcher = getattr(self._launchers, kernel, None) or self._load(kernel)
        if items:
            launcher.buffer[:] = _ITEMS.pack(items) + packed
            blocks = min(_MOST_BLOCKS, -(-items // launcher.items_per_block))
            self._launch_kernel(launcher.function, blocks, 1, 1, _BLOCK_THREADS, 1, 1, 0, 0, launcher.parameters, 0)

    @stage("compile")
    def _load(self, kernel: str) -> _Launcher:
        file = source.kernel(kernel).file
        if file not in self._modules:
            self._modules[file] = self._cupy.RawModule(code=source.translation_unit(file), options=COMPILE_OPTIONS)
        function = self._making_room(self._modules[file].get_function, kernel)
        launcher = _Launcher(function.kernel, kernel_signature(kernel), source.kernel(kernel).in_groups)
        setattr(self._launchers, kernel, launcher)
        return launcher

    def compile_all(self) -> int:
        """Compiles every kernel now, into CuPy's cache on disk, and returns how many there are."""
        with self.active():
            return len([*map(self._load, source.kernel_names())])

    def description(self) -> str:
        """The card, and the software that drives it."""
        runtime = self._cupy.cuda.runtime
        name = runtime.getDeviceProperties(self._index)["name"].decode()
        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        return f"{self.device} is {name}, with CuPy {self._cupy.__version__} and a driver for CUDA {major}.{minor}"

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        joined = self.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        with self._cupy.cuda.using_allocator(self._allocate):
            self._cupy.concatenate([*map(self._as_cupy, arrays)], out=self._as_cupy(joined))
        return joined

    def offsets(self, counts: Array) -> Array:
        offsets = self.zeros(len(counts) + 1, np.int64)
        if len(counts):
            with self._cupy.cuda.using_allocator(self._allocate):
                self._cupy.cumsum(self._as_cupy(counts), dtype=np.int64, out=self._as_cupy(offsets[1:]))
        return offsets

    @stage("sort")
    def order(self, keys: Sequence[Key], rows: int) -> Array:
        """Joins the keys into one long integer, and sorts on 64 bits of it at a time, lowest first."""
        if not rows:
            return self.empty(0, np.int32)
        lowest_bits = [sum(key["bits"] for key in keys[position + 1 :]) for position in range(len(keys))]
        order = None
        for start in range(0, lowest_bits[0] + keys[0]["bits"], 64):
            parts = [
                {"key": key, "shift": low - start} if -key["bits"] < low - start < 64 else _NO_KEY
                for key, low in zip(keys, lowest_bits, strict=True)
            ]
            major, middle, minor, *_ = *parts, _NO_KEY, _NO_KEY
            packed = self.empty(rows, np.uint64)
            self.launch("pack_keys", rows, major=major, middle=middle, minor=minor, order=order, packed=packed)
            with self._cupy.cuda.using_allocator(self._allocate):
                result = self._as_cupy(packed).argsort()  # CuPy's sort is stable.
            latest = Array(result.data, result.data.ptr, self.device, result.shape, result.dtype)
            chained = self.empty(rows, np.int32)
            self.launch("chain_orders", rows, earlier=order, latest=latest, order=chained)
            order = chained
        assert order is not None
        return order

    def total_memory(self) -> int:
        return int(self._cupy.cuda.runtime.memGetInfo()[1])

    def release_memory(self, kept_bytes: int = 0) -> None:
        with self.selected():
            if self.pool.free_bytes() > max(kept_bytes, warm_bytes()):
                self.pool.free_all_blocks()

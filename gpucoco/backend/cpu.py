"""Runs the host build of the kernels on threads, over NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucoco.backend import container, source
from gpucoco.backend.arrays import Array, address_of, host_array, host_view, starts
from gpucoco.backend.base import NO_CONTEXT, Backend, Key, Shape
from gpucoco.backend.signature import struct_signature
from gpucoco.errors import InvalidConfig
from gpucoco.profiling import stage

_ROWS_PER_TASK = 16_384  # So many take tens of microseconds, which is about what waking a thread costs.
_THREADED_BYTES = 1 << 20  # A smaller array is zeroed or joined on one thread.
_LAUNCH = Struct("=QqqQq")  # the head of the buffer that `launch` in library.cpp takes


@functools.cache
def library() -> ctypes.CDLL:
    # The name is the same on every system, since no loader minds the suffix.
    loaded = ctypes.CDLL(str(source.FILES / "libkernels.so"))
    pointer = ctypes.c_void_p
    number = ctypes.c_int64
    loaded.new_thread_pool.restype = pointer
    loaded.stable_order.argtypes = (ctypes.c_char_p, number, number, pointer, number, pointer, pointer)
    loaded.stable_order.restype = ctypes.c_bool
    loaded.fill_with_zeros.argtypes = (pointer, number, pointer, number)
    loaded.join_parts.argtypes = (pointer, pointer, number, pointer, pointer, number)
    loaded.running_sum.argtypes = (pointer, number, number, number, pointer)
    return loaded


@functools.cache
def entry_point(kernel: str) -> int:
    return ctypes.cast(library()[f"kernel_{kernel}"], ctypes.c_void_p).value or 0


@functools.cache
def _prepared(kernel: str) -> tuple[Any, int]:
    return library().launch, entry_point(kernel)


@functools.cache
def _thread_pool(process_id: int) -> int:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return int(library().new_thread_pool())


def _threads() -> tuple[int, int]:
    """The pool, and how many threads a job may use."""
    return _thread_pool(os.getpid()), thread_count()


def thread_count() -> int:
    """GPUCOCO_NUM_THREADS, or the number of CPUs that this process may run on, within its container's quota."""
    setting = os.environ.get("GPUCOCO_NUM_THREADS")
    if not setting:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return math.ceil(min(cpus, container.limits().cpus))
    if not setting.isdecimal() or int(setting) < 1:
        raise InvalidConfig(f"GPUCOCO_NUM_THREADS is {setting!r}; it must be a positive integer")
    return int(setting)


def _own(data: NDArray[Any]) -> Array:
    return Array(data, address_of(data), "cpu", data.shape, data.dtype)


class CpuBackend(Backend):
    device = "cpu"
    allocation_unit = 1
    chunk_rows = 8192
    chunk_parts = 1
    chunk_hits = 4096
    few_items = 0
    spare_pairs = 0
    tiles_at_once = 1 << 18  # So many stay in the cache.
    band_pixels = 1 << 17
    vector = source.enum("Vector")["CPU_VECTOR"]
    group_values = vector
    bootstrap_bytes = 4 << 20  # So much stays in the cache.

    def active(self) -> AbstractContextManager[object]:
        return NO_CONTEXT

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        data = np.empty(shape, dtype)
        return Array(data, address_of(data), "cpu", data.shape, data.dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Array:
        # np.zeros maps untouched pages, and each would fault twice: when first read, and when first written.
        array = self.empty(shape, dtype)
        if array.data.nbytes < _THREADED_BYTES:
            array.data.fill(0)
        else:
            library().fill_with_zeros(array.pointer, array.data.nbytes, *_threads())
        return array

    def upload(self, values: NDArray[Any]) -> Array:
        return _own(values if values.flags.c_contiguous and values.flags.aligned else values.copy())

    def download(self, array: Array) -> NDArray[Any]:
        data: NDArray[Any] = array.data
        return data

    def download_later(self, array: Array) -> Callable[[], NDArray[Any]]:
        return functools.partial(self.download, array)

    view = staticmethod(host_view)
    to_host = staticmethod(host_array)

    def launch_packed(self, kernel: str, items: int, packed: bytes, cost: int = 1) -> None:
        run, entry = _prepared(kernel)
        per_task = (_ROWS_PER_TASK // cost if cost else items) or 1
        pool, threads = _threads() if items > per_task else (0, 1)
        run(_LAUNCH.pack(entry, items, per_task, pool, threads) + packed)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        joined = self.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        parts = np.array([array.pointer for array in arrays], np.uintp)
        firsts = starts([array.data.nbytes for array in arrays])
        assert firsts[-1] == joined.data.nbytes
        threads = _threads() if joined.data.nbytes >= _THREADED_BYTES else (0, 1)
        library().join_parts(address_of(parts), address_of(firsts), len(arrays), joined.pointer, *threads)
        return joined

    def offsets(self, counts: Array) -> Array:
        offsets = self.empty(len(counts) + 1, np.int64)
        element_type = counts.view().element_type
        library().running_sum(counts.pointer, element_type, counts.row_bytes, len(counts), offsets.pointer)
        return offsets

    @stage("sort")
    def order(self, keys: Sequence[Key], rows: int) -> Array:
        order = self.empty(rows, np.int32)
        scratch = self.empty(rows, np.uint64)  # It is allocated here because NumPy asks for huge pages.
        packed = b"".join(struct_signature("Key").pack(key, "cpu") for key in keys)
        if not library().stable_order(packed, len(keys), rows, *_threads(), order.pointer, scratch.pointer):
            raise MemoryError("out of memory while sorting")
        return order

    def total_memory(self) -> int:
        if sys.platform == "win32":
            import psutil

            return int(psutil.virtual_memory().total)
        return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), container.limits().memory_bytes))

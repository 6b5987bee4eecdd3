"""Copies between the host and a GPU, on its default stream.

Small copies pass through pinned memory of our own, so they are queued at once and never make the host wait. CuPy's
global pool of pinned memory is left alone, since it never shrinks. Large copies are left to the driver to stage.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.arrays import Array, address_of

_BLOCK_BYTES = 1 << 20
LARGEST_STAGED = _BLOCK_BYTES // 4
_TICKETS = itertools.count(1)  # Downloads and waits take these in turn.


class Transfers:
    """One thread's pinned memory, which therefore needs no lock."""

    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
        self._runtime = cupy.cuda.runtime
        self._pool = cupy.cuda.PinnedMemoryPool()
        self._block = np.empty(0, np.uint8)
        self._address = 0
        self._used = 0
        self._full: collections.deque[tuple[Any, NDArray[np.uint8]]] = collections.deque()
        self._finished = 0  # Downloads with a lower ticket have arrived.

    def _stage(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> tuple[NDArray[Any], int]:
        """A pinned array and its address. A full block returns to the pool once it is no longer in use."""
        if self._used + size > len(self._block):
            self._full.append((self._cuda.Stream.null.record(), self._block))
            while self._full and self._full[0][0].done:
                self._full.popleft()
            memory = self._pool.malloc(_BLOCK_BYTES)
            self._used = _BLOCK_BYTES  # An interrupt then never leaves the block and its address at odds.
            self._block = np.frombuffer(memory, np.uint8, _BLOCK_BYTES)
            self._address = memory.ptr
            self._used = 0
        first = self._used
        self._used += -(-size // 16) * 16
        return np.ndarray(shape, dtype, self._block, first), self._address + first

    def upload(self, values: NDArray[Any], target: int) -> None:
        runtime = self._runtime
        size = values.nbytes
        if size > LARGEST_STAGED:
            values = np.ascontiguousarray(values)
            runtime.memcpyAsync(target, address_of(values), size, runtime.memcpyHostToDevice, 0)
        elif size:
            staged, address = self._stage(values.shape, values.dtype, size)
            staged[...] = values
            runtime.memcpyAsync(target, address, size, runtime.memcpyHostToDevice, 0)

    def download_later(self, array: Array) -> Callable[[], NDArray[Any]]:
        runtime = self._runtime
        size = array.nbytes
        if not 0 < size <= LARGEST_STAGED:
            values = np.empty(array.shape, array.dtype)
            if size:
                ticket = next(_TICKETS)
                runtime.memcpy(address_of(values), array.pointer, size, runtime.memcpyDeviceToHost)
                self._finished = ticket
            return lambda: values
        staged, address = self._stage(array.shape, array.dtype, size)
        runtime.memcpyAsync(address, array.pointer, size, runtime.memcpyDeviceToHost, 0)
        own_ticket = next(_TICKETS)

        def result() -> NDArray[Any]:
            if self._finished < own_ticket:
                ticket = next(_TICKETS)
                runtime.streamSynchronize(0)
                self._finished = ticket
            return staged.copy()

        return result

    def wait_for_now(self) -> Callable[[], None]:
        """A function that waits for the work queued so far, after which the earlier downloads need no wait."""
        event = self._cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, 0)
        ticket = next(_TICKETS)

        def wait() -> None:
            if self._finished < ticket:
                event.synchronize()
                self._finished = max(self._finished, ticket)

        return wait


class _Token:
    """Lives as long as the thread that holds it."""


class TransfersByThread(threading.local):
    """A thread that ends leaves its `Transfers` in `spare` for the next one.

    Freeing pinned memory or an event would wait for the device, and make a context on that thread's current GPU.
    """

    def __init__(self, cupy: Any, spare: list[Transfers]) -> None:
        try:
            self.own = spare.pop()
        except IndexError:
            self.own = Transfers(cupy)
        self._token = _Token()
        weakref.finalize(self._token, spare.append, self.own)

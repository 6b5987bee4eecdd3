"""A device's memory, and a shadow of it that holds the state of each byte. checker.cpp describes the states."""

import collections
import mmap

import numpy as np

ARENA_BYTES = 8 << 30
ALIGNMENT = 512  # Also the gap between two allocations, which belongs to neither.
GARBAGE = 0xA5
ALLOCATED = 1
INITIALISED = 2
MAP_NORESERVE = 0x4000


class DeviceFault(AssertionError):
    """Queued work did something that a card would punish, or that compute-sanitizer would report."""


def _reserve(size, dtype):
    """Address space that takes memory only where it is written."""
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE), dtype)


class Memory:
    def __init__(self):
        self.bytes = _reserve(ARENA_BYTES, np.uint8)
        self.shadow = _reserve(8 * ARENA_BYTES, np.uint64)
        self.base = self.bytes.ctypes.data
        self.capacity = ARENA_BYTES // 2  # A test may lower this.
        self.used = 0
        self._sizes = {}
        self._reusable = collections.defaultdict(list)
        self._top = self.base + ALIGNMENT

    def __contains__(self, address):
        return 0 <= address - self.base < ARENA_BYTES

    def _range(self, address, size):
        return slice(address - self.base, address - self.base + size)

    def allocate(self, size):
        """The address, or None if the device is full."""
        if self.used + size > self.capacity:
            return None
        room = max(2 * ALIGNMENT, 1 << (size + ALIGNMENT - 1).bit_length())
        if self._reusable[room]:
            address = self._reusable[room].pop()
        else:
            address = self._top
            self._top += room
            assert self._top in self, "the emulated GPU has run out of addresses"
        self._sizes[address] = size, room
        self.used += size
        self.mark_fresh(address, size)
        return address

    def free(self, address):
        size, room = self._sizes.pop(address)
        self.used -= size
        self.mark_unused(address, size)
        self._reusable[room].append(address)

    def mark_fresh(self, address, size):
        self.bytes[self._range(address, size)] = GARBAGE
        self.shadow[self._range(address, size)] = ALLOCATED

    def mark_unused(self, address, size):
        self.shadow[self._range(address, size)] = 0

    def _elements(self, address, shape, strides, dtype):
        """An array in this memory, and the states of its bytes along a further axis."""
        size = np.dtype(dtype).itemsize
        offset = address - self.base
        values = np.ndarray(shape, dtype, self.bytes, offset, strides)
        states = np.ndarray((*shape, size), np.uint64, self.shadow, 8 * offset, [8 * step for step in (*strides, 1)])
        return values, states

    def read(self, what, address, shape, strides=(1,), dtype=np.uint8):
        """An array that a copy, or a kernel of CuPy's, is about to read."""
        values, states = self._elements(address, shape, strides, dtype)
        common = np.bitwise_and.reduce(states, axis=None)
        if not common & ALLOCATED:
            raise DeviceFault(f"{what}: a read out of bounds")
        if not common & INITIALISED:
            raise DeviceFault(f"{what}: a read of uninitialised memory")
        return values

    def write(self, what, address, shape, strides=(1,), dtype=np.uint8):
        """An array that is about to be written in full."""
        values, states = self._elements(address, shape, strides, dtype)
        if not np.bitwise_and.reduce(states, axis=None) & ALLOCATED:
            raise DeviceFault(f"{what}: a write out of bounds")
        states[...] = ALLOCATED | INITIALISED
        return values

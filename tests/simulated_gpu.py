"""A stand-in for CuPy, so that the real CUDA backend runs without a GPU.

Its arrays cannot be read by host code and start as garbage. It runs the host build of each kernel one item at a time
in shuffled order, and counts launches, waits and bytes. Passing on it is no evidence that the code ran on a GPU.
"""

import collections
import contextlib
import ctypes
import struct
import types
import weakref

import numpy as np

from gpucoco.backend.cpu import entry_point, library


class ndarray:
    __module__ = "cupy"

    def __init__(self, gpu, values, base=None):
        self._gpu, self._values, self._base = gpu, values, base
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides
        self.ndim, self.nbytes = values.ndim, values.nbytes
        self.data = types.SimpleNamespace(ptr=values.ctypes.data)

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        values = self._values[(*index, ...) if isinstance(index, tuple) and ... not in index else index]
        assert isinstance(values, np.ndarray), "reading an element would wait for the device"
        return ndarray(self._gpu, values, self)

    def reshape(self, *shape):
        return ndarray(self._gpu, self._values.reshape(*shape), self)

    def __mul__(self, other):
        return ndarray(self._gpu, self._values * other._values)

    def get(self):
        self._gpu.counts.update(waits=1, downloaded=self.nbytes)
        return self._values.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("host code cannot read a device array")

    def __dlpack__(self, **options):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, 0


class ForeignArray:
    """A device array of some other framework, which offers nothing but DLPack."""

    def __init__(self, array):
        self._array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class MemoryPool:
    def __init__(self):
        self.used = self.peak = self.cached = 0
        self.allocations_left = None  # set it to make a later allocation fail

    def malloc(self, array):
        if self.allocations_left is not None:
            if self.allocations_left == 0:
                raise MemoryError("simulated: out of memory")
            self.allocations_left -= 1
        size = -(-array.nbytes // 512) * 512
        self.used, self.cached = self.used + size, max(0, self.cached - size)
        self.peak = max(self.peak, self.used)
        weakref.finalize(array, self._free, size)

    def _free(self, size):
        self.used, self.cached = self.used - size, self.cached + size

    def used_bytes(self):
        return self.used

    def free_bytes(self):
        return self.cached

    def total_bytes(self):
        return self.used + self.cached

    def free_all_blocks(self):
        self.cached = 0


class Stream:
    def __init__(self, gpu, ptr):
        self._gpu, self.ptr = gpu, ptr
        self.waited_for = []

    def __enter__(self):
        self._gpu.streams.append(self)

    def __exit__(self, *exception):
        self._gpu.streams.pop()

    def record(self):
        return self

    def wait_event(self, event):
        self.waited_for.append(event)


class SimulatedCupy(types.ModuleType):
    ndarray = ndarray
    float32 = np.float32

    def __init__(self):
        super().__init__("cupy")
        self.counts = collections.Counter()
        self.streams = [Stream(self, 0)]
        self._allocators = []
        self._rng = np.random.default_rng(0)
        device = type("Device", (contextlib.nullcontext,), {"mem_info": (80 << 30, 80 << 30)})
        self.cuda = types.SimpleNamespace(
            Device=device,
            MemoryPool=MemoryPool,
            Stream=types.SimpleNamespace(null=self.streams[0]),
            get_current_stream=lambda: self.streams[-1],
            using_allocator=self._using_allocator,
            runtime=types.SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0, CUDARuntimeError=RuntimeError),
        )

    def to_device(self, values):
        """An array of the caller's, with the same strides."""
        return ndarray(self, np.asarray(values))

    @contextlib.contextmanager
    def _using_allocator(self, allocator):
        self._allocators.append(allocator)
        try:
            yield
        finally:
            self._allocators.pop()

    def _check_active(self):
        assert self._allocators, "the backend was used outside backend.active()"
        assert self.streams[-1].ptr == 0

    def _allocate(self, values):
        self._check_active()
        array = ndarray(self, values)
        self._allocators[-1](array)
        return array

    def empty(self, shape, dtype):
        values = np.empty(shape, dtype)
        values.reshape(-1).view(np.uint8)[:] = 0xA5
        return self._allocate(values)

    def zeros(self, shape, dtype):
        return self._allocate(np.zeros(shape, dtype))

    def asarray(self, values, order):
        assert type(values) is np.ndarray
        self.counts.update(uploaded=values.nbytes)
        return self._allocate(values.copy(order))

    def full_like(self, array, value, dtype):
        return ndarray(self, np.full(array.shape, value, dtype))

    def from_dlpack(self, foreign):
        return foreign._array

    def concatenate(self, arrays, out=None):
        self.counts.update(launches=1)
        joined = np.concatenate([array._values for array in arrays], out=None if out is None else out._values)
        return ndarray(self, joined) if out is None else out

    def cumsum(self, array, dtype, out):
        self.counts.update(launches=1)
        np.cumsum(array._values, dtype=dtype, out=out._values)

    def argsort(self, array):
        self.counts.update(launches=1)
        return self._allocate(np.argsort(array._values, kind="stable"))

    def RawModule(self, code, options):
        assert "--fmad=false" in options

        def get_function(name):
            assert f"KERNEL({name}," in code
            return lambda grid, block, arguments: self._launch(name, grid, block, *arguments)

        return types.SimpleNamespace(get_function=get_function)

    def _launch(self, name, grid, block, items, *arguments):
        self._check_active()
        assert grid[0] > 0
        assert 0 < block[0] <= 1024
        self.counts.update(launches=1)
        schedule = self._rng.permutation(items)
        packed = b"".join(map(_as_cupy_passes, arguments))
        library().launch_in_order(
            ctypes.c_void_p(entry_point(name)), packed, ctypes.c_int64(items), ctypes.c_void_p(schedule.ctypes.data)
        )


def _as_cupy_passes(value):
    if type(value) is np.ndarray:
        assert value.size == 1
        assert value.dtype.names
        return value.tobytes()
    return struct.pack({int: "q", float: "d"}[type(value)], value)

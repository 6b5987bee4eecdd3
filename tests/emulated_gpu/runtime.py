"""The mock of the CUDA runtime and driver: two devices, each with a context, memory and streams.

A call of the runtime that needs a context makes one, on the thread's current device. A call of the driver never does,
and fails without one. Modules, streams and events belong to the device on which they were made.
"""

import collections
import ctypes
import itertools
import random
import threading

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.emulated_gpu.memory import GARBAGE, DeviceFault, Memory
from tests.emulated_gpu.streams import Streams

DEVICES = 2
NAME = "emulated GPU"
CUDA_VERSION = 13000
ATTRIBUTES = {75: 9, 76: 0, 10: 32, 16: 132}  # The compute capability, the warp's size and the SMs.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_READY = 600
MOST_SHARED_BYTES = 48 << 10
MODULE_BYTES = 1 << 16  # A loaded module takes device memory too.


def _host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _driver_error(status, message):
    error = driver.CUDADriverError.__new__(driver.CUDADriverError, message)  # Its `__init__` would ask the driver.
    error.status = status
    return error


class Runtime:
    """What tests may look at.

    Attributes:
        counts: "launches", "waits", "uploads", "memsets" and "allocations", and bytes "uploaded" and "downloaded".
        contexts: The devices on which a context has been made.
        pinned: The blocks of pinned host memory, by address.
        random: It decides the order and the strides of threads.
    """

    def __init__(self, memory_type=Memory):
        self.counts = collections.Counter()
        self.contexts = set()
        self.pinned = {}
        self.random = random.Random(0)
        self.memories = [memory_type() for _ in range(DEVICES)]
        self.streams = Streams(DEVICES)
        self.modules = {}  # Each has `prepare(name, arguments, threads)`, which gives the work of one launch.
        self._loaded = {}  # The device of each module that is loaded.
        self._functions = {}
        self._events = {}
        self._handles = itertools.count(100)
        self._thread = threading.local()

    # Devices. As in CUDA 12 and later, selecting a device makes its context. A context's handle is its device plus 1.

    def _context(self):
        return getattr(self._thread, "context", 0)

    def _set_context(self, context):
        self._thread.context = context

    def device(self):
        return max(0, self._context() - 1)

    def _set_device(self, device):
        if not 0 <= device < DEVICES:
            raise runtime.CUDARuntimeError(INVALID_DEVICE)
        self.contexts.add(device)
        self._set_context(device + 1)

    def _use_device(self):
        """The current device, for a call of the runtime that needs its context."""
        self._set_device(self.device())
        return self.device()

    def _ensure_context(self):
        """CuPy calls this before it launches or loads. It acts only the first time for each thread and device."""
        ensured = vars(self._thread).setdefault("ensured", set())
        if self.device() not in ensured:
            ensured.add(self._use_device())

    def _driver_device(self):
        """The current device, for a call of the driver."""
        if not self._context():
            raise _driver_error(INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT: this thread has no context")
        return self.device()

    @property
    def memory(self):
        return self.memories[self.device()]

    def _synchronize_device(self):
        self.counts["waits"] += 1
        self.streams.drain(self._use_device())

    # Streams and events

    def stream(self, handle):
        if (stream := self.streams.find(handle, self._use_device())) is None:
            raise runtime.CUDARuntimeError(INVALID_HANDLE)
        return stream

    def _destroy_stream(self, handle):
        self.stream(handle).is_destroyed = True

    def _is_capturing(self, handle):
        self.stream(handle)
        return 0

    def queue(self, handle, work):
        stream = self.stream(handle)
        if stream.device != self.device():
            raise DeviceFault(f"work for device {self.device()} was queued on a stream of device {stream.device}")
        self.streams.queue(stream, work)

    def _wait(self, point):
        self.counts["waits"] += 1
        self.streams.wait(*point)

    def _create_event(self, flags):
        """An event is a stream and a point in it. Until it is recorded, that point has been reached."""
        event = next(self._handles)
        self._events[event] = self.stream(0), 0
        return event

    def _event(self, event):
        if event not in self._events:
            raise runtime.CUDARuntimeError(INVALID_HANDLE)
        return self._events[event]

    def _record_event(self, event, handle):
        stream = self.stream(handle)
        if stream.device != self._event(event)[0].device:
            raise runtime.CUDARuntimeError(INVALID_HANDLE)
        self._events[event] = self.streams.mark(stream)

    def _destroy_event(self, event):
        self._use_device()
        self._event(event)
        del self._events[event]

    def _status(self, stream, point):
        return 0 if stream.has_reached(point) else NOT_READY

    # Memory

    def memory_of(self, address):
        """None for an address on the host."""
        return next((memory for memory in self.memories if address in memory), None)

    def _is_pinned(self, address):
        return any(0 <= address - start < len(block) for start, block in self.pinned.items())

    def _free_and_total(self):
        memory = self.memories[self._use_device()]
        return memory.capacity - memory.used, memory.capacity

    def _allocate(self, size):
        address = self.memories[self._use_device()].allocate(size)
        if address is None:
            raise runtime.CUDARuntimeError(OUT_OF_MEMORY)
        return address

    def _free(self, address):
        self._use_device()
        memory = self.memory_of(address)
        device = self.memories.index(memory)
        self.streams.drain(device)
        self.streams.default[device].append(lambda: memory.free(address))
        self.streams.drain(device)

    def _allocate_pinned(self, size, flags):
        self._use_device()
        block = np.full(size + 4096, GARBAGE, np.uint8)
        block = block[-block.ctypes.data % 4096 :][:size]
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def _free_pinned(self, address):
        self._use_device()
        self.streams.drain()
        del self.pinned[address]

    def _pointer_attributes(self, address):
        if memory := self.memory_of(address):
            return runtime.PointerAttributes(self.memories.index(memory), address, 0, runtime.memoryTypeDevice)
        kind = runtime.memoryTypeHost if self._is_pinned(address) else runtime.memoryTypeUnregistered
        return runtime.PointerAttributes(0, 0, address, kind)

    def _copy_later(self, target, source, size, kind, handle):
        """Pageable memory is read at once, as CUDA promises. Everything else is read and written in its turn."""
        target_memory = self.memory_of(target)
        source_memory = self.memory_of(source)
        direction = 2 * (source_memory is not None) + (target_memory is not None)  # As `cudaMemcpyKind` numbers them.
        if kind not in (direction, runtime.memcpyDefault):
            raise DeviceFault(f"a copy of kind {kind} was given the pointers of kind {direction}")
        sent = None
        if source_memory is None:
            self.counts.update(uploads=1, uploaded=size)
            sent = _host_bytes(source, size)
            sent = sent if self._is_pinned(source) else sent.copy()
        elif target_memory is None:
            self.counts.update(downloaded=size)
            _host_bytes(target, size)[:] = GARBAGE

        def copy():
            values = sent if source_memory is None else source_memory.read("a copy", source, (size,))
            room = (
                _host_bytes(target, size) if target_memory is None else target_memory.write("a copy", target, (size,))
            )
            room[:] = values

        self.queue(handle, copy)

    def _copy(self, target, source, size, kind):
        """A copy within the devices does not wait. One from pageable memory waits only for the work before it."""
        earlier = self.streams.mark(self.stream(0))
        self._copy_later(target, source, size, kind, 0)
        if self.memory_of(target) is None or self._is_pinned(source):
            self._wait(self.streams.mark(self.stream(0)))
        elif self.memory_of(source) is None:
            self._wait(earlier)

    def _fill_later(self, target, value, size, handle=0):
        self.counts["memsets"] += 1
        memory = self.memories[self._use_device()]
        if target not in memory:
            raise runtime.CUDARuntimeError(INVALID_VALUE)
        self.queue(handle, lambda: memory.write("a memset", target, (size,)).fill(value))

    # Modules and launches

    def _load_module(self, binary):
        device = self._driver_device()
        if self.memory.used + MODULE_BYTES > self.memory.capacity:
            raise _driver_error(OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY")
        module = next(self._handles)
        self._loaded[module] = device
        return module

    def _check_module(self, module, name):
        if self._loaded.get(module) != self._driver_device():
            raise _driver_error(INVALID_HANDLE, f"CUDA_ERROR_INVALID_HANDLE: {name} is not loaded on this device")

    def _find_function(self, module, name):
        self._check_module(module, name)
        handle = next(self._handles)
        self._functions[handle] = module, name
        return handle

    def _launch(self, function, blocks, grid_y, grid_z, block_threads, block_y, block_z, shared, handle, arguments, _):
        module, name = self._functions[function]
        self._check_module(module, name)
        if shared > MOST_SHARED_BYTES:
            raise DeviceFault(f"{name} was launched with {shared} bytes of shared memory")
        if not (0 < blocks < 2**31 and 0 < block_threads <= 1024 and grid_y == grid_z == block_y == block_z == 1):
            raise DeviceFault(f"{name} was launched with {blocks} blocks of {block_threads} threads")
        self.counts["launches"] += 1
        pointers = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        self.queue(handle, self._prepare(self.modules[module], name, pointers, blocks, block_threads))

    def _prepare(self, module, name, pointers, blocks, block_threads):
        return module.prepare(name, pointers, blocks, block_threads)

    def as_mock(self, function):
        """Marks a function that stands in for CUDA or its libraries, for a subclass that keeps time."""
        return function

    def cuda_calls(self):
        """The mocks, under CuPy's names."""
        streams = self.streams
        return {
            "runtimeGetVersion": lambda: CUDA_VERSION,
            "driverGetVersion": lambda: CUDA_VERSION,
            "getDeviceCount": lambda: DEVICES,
            "getDeviceProperties": lambda device: {"name": NAME.encode()},
            "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
            "deviceCanAccessPeer": lambda device, peer: 0,
            "getDevice": self.device,
            "setDevice": self._set_device,
            "ctxGetCurrent": self._context,
            "ctxSetCurrent": self._set_context,
            "_ensure_context": self._ensure_context,
            "deviceSynchronize": self._synchronize_device,
            "streamCreateWithPriority": lambda flags, priority: streams.create(self._use_device(), blocking=not flags),
            "streamDestroy": self._destroy_stream,
            "streamIsCapturing": self._is_capturing,
            "streamQuery": lambda handle: self._status(self.stream(handle), self.stream(handle).queued),
            "streamSynchronize": lambda handle: self._wait(streams.mark(self.stream(handle))),
            "streamWaitEvent": lambda handle, event: self.stream(handle).wait_for(*self._event(event)),
            "eventCreateWithFlags": self._create_event,
            "eventDestroy": self._destroy_event,
            "eventRecord": self._record_event,
            "eventQuery": lambda event: self._status(*self._event(event)),
            "eventSynchronize": lambda event: self._wait(self._event(event)),
            "memGetInfo": self._free_and_total,
            "malloc": self._allocate,
            "free": self._free,
            "hostAlloc": self._allocate_pinned,
            "freeHost": self._free_pinned,
            "pointerGetAttributes": self._pointer_attributes,
            "pointerGetMemoryType": lambda address: self._pointer_attributes(address).type,
            "memcpy": self._copy,
            "memcpyAsync": self._copy_later,
            "memset": self._fill_later,
            "memsetAsync": self._fill_later,
            "moduleLoadData": self._load_module,
            "moduleUnload": self._loaded.pop,
            "moduleGetFunction": self._find_function,
            "funcGetAttribute": lambda attribute, function: 1024,
            "funcSetAttribute": lambda function, attribute, value: None,
            "launchKernel": self._launch,
        }

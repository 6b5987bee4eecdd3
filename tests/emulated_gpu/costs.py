"""A runtime that counts and times, and checks nothing. It has no shadow of memory, and CuPy's own pools.

Work runs as soon as it is queued, so every event and stream is ready when asked. The host therefore takes the same path
in a real run and in a replay, where no work runs and each download is given the bytes that it got in the real run.
"""

import contextlib
import ctypes
import time
import timeit
from unittest import mock

import numpy as np

from tests.emulated_gpu.kernels import CheckedModule, Tally
from tests.emulated_gpu.memory import Memory
from tests.emulated_gpu.runtime import Runtime

FREE_CALLS = (
    "launchKernel",
    "memset",
    "memsetAsync",
    "deviceSynchronize",
    "streamSynchronize",
    "streamQuery",
    "streamWaitEvent",
    "eventQuery",
    "eventSynchronize",
)
# Thrust's radix sort makes a pass for each byte of its keys, and each pass is a memset and a kernel. Before them come
# CuPy's copy of the keys, the numbering of the rows, two memsets, a histogram and its scan.
OPERATIONS_PER_PASS = 2
OPERATIONS_BEFORE_PASSES = 6


class ReplayError(RuntimeError):
    """A run did not do what the recorded one did, so its time would mean nothing."""


class UncheckedMemory(Memory):
    def mark_fresh(self, address, size):
        pass

    mark_unused = mark_fresh

    def read(self, what, address, shape, strides=(1,), dtype=np.uint8):
        return np.ndarray(shape, dtype, self.bytes, address - self.base, strides)

    write = read


class CostRuntime(Runtime):
    """Install it with `put_under_cupy`.

    Attributes:
        launches: The module, name, blocks and `Tally` of each launch of a kernel of ours.
        excluded_ns: The time so far that was spent in mocks, or in measuring.
    """

    def __init__(self):
        super().__init__(UncheckedMemory)
        self.launches = []
        self.excluded_ns = 0
        self._downloads = []
        self._replayed = None  # In a replay, this is an iterator over the downloads.
        self._unseen_ns = 0  # Calling a mock takes this much more than the mock can see on its own clock.

    def host_ns(self):
        """A clock that stands still in the mocks."""
        return time.perf_counter_ns() - self.excluded_ns

    def count_of(self, what):
        """One of the counts. "operations" is all that was queued on the device: kernels, memsets and copies."""
        parts = ("launches", "memsets", "copies", "in_sorts") if what == "operations" else (what,)
        return sum(self.counts[part] for part in parts)

    def as_mock(self, function, in_replay=None):
        clock = time.perf_counter_ns

        def timed(*arguments, **options):
            start = clock() - self.excluded_ns  # This way a mock within a mock is not taken off twice.
            result = (in_replay if in_replay and self._replayed else function)(*arguments, **options)
            self.excluded_ns = clock() - start + self._unseen_ns
            return result

        return timed

    def _calibrate(self):
        self._unseen_ns = 0
        idle = self.as_mock(lambda *arguments: 0)
        self._unseen_ns = min(timeit.repeat(lambda: idle(0, 0), timer=self.host_ns, number=100, repeat=20)) // 100

    def queue(self, handle, work):
        if not self._replayed:
            work()

    def _status(self, stream, point):
        return 0

    def _prepare(self, module, name, pointers, blocks, block_threads):
        if not isinstance(module, CheckedModule):
            return module.prepare(name, pointers, blocks, block_threads)
        tally = Tally()
        self.launches.append((module, name, blocks, tally))
        return module.prepare(name, pointers, blocks, block_threads, tally)

    def _copy_later(self, target, source, size, kind, handle):
        super()._copy_later(target, source, size, kind, handle)
        self.counts["copies"] += 1
        if self.memory_of(target) is None:
            self._downloads.append(ctypes.string_at(target, size))

    def _replay_copy(self, target, source, size, kind, handle=0):
        if self.memory_of(target) is None:
            recorded = next(self._replayed, None)
            if recorded is None or len(recorded) != size:
                raise ReplayError(f"a download of {size} bytes was not in the recorded run")
            ctypes.memmove(target, recorded, size)
        return 0

    def cuda_calls(self):
        in_replay = dict.fromkeys(FREE_CALLS, lambda *arguments: 0)
        in_replay |= dict.fromkeys(("memcpy", "memcpyAsync"), self._replay_copy)
        return {name: self.as_mock(call, in_replay.get(name)) for name, call in super().cuda_calls().items()}

    @contextlib.contextmanager
    def recording(self):
        """Starts the counts, the launches and the downloads afresh, and counts sorts and what the pools hand out."""
        import cupy

        counts = self.counts

        class CountAllocations(cupy.cuda.MemoryHook):
            def malloc_preprocess(self, device_id, size, mem_size):
                counts["allocations"] += size > 0

        argsort = cupy.cuda.thrust.argsort

        def count_sort(dtype, *rest, **options):
            """CuPy's copy of the keys and the mock of the sort each count as a launch, which is taken back."""
            passes = np.dtype(dtype).itemsize
            counts.update(sorts=1, sort_passes=passes)
            counts["launches"] -= 2
            counts["in_sorts"] += OPERATIONS_BEFORE_PASSES + OPERATIONS_PER_PASS * passes
            return argsort(dtype, *rest, **options)

        counts.clear()
        self.launches.clear()
        self._downloads.clear()
        with CountAllocations(), mock.patch.object(cupy.cuda.thrust, "argsort", count_sort):
            yield

    @contextlib.contextmanager
    def replaying(self):
        """Within this, the recorded run may be repeated once with every device call free. Time it with `host_ns`."""
        self._calibrate()
        self._replayed = iter(self._downloads)
        try:
            yield
            if next(self._replayed, None) is not None:
                raise ReplayError("the recorded run made more downloads")
        finally:
            self._replayed = None

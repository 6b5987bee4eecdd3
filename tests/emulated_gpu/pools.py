"""A CuPy memory pool that marks where each array begins and ends, so that an overrun within a block is seen."""

import cupy

from tests.emulated_gpu.memory import ALIGNMENT


class _Lease:
    """Holds an array's memory. Both its ends are marked in stream order, which is how a pool reuses memory."""

    def __init__(self, pool, pointer, size):
        self._pool = pool
        self._pointer = pointer
        self._size = size
        self._rounded = -(-size // ALIGNMENT) * ALIGNMENT
        self._memory = memory = pool.runtime.memories[pointer.device_id]
        self._stream = pool.runtime.streams.find(cupy.cuda.get_current_stream().ptr, pointer.device_id)
        address = pointer.ptr
        rounded = self._rounded
        pool.used += rounded
        pool.peak = max(pool.peak, pool.used)

        def mark():
            memory.mark_unused(address + size, rounded - size)
            memory.mark_fresh(address, size)

        self._stream.append(mark)

    def __del__(self):
        memory, address, size = self._memory, self._pointer.ptr, self._size
        self._pool.used -= self._rounded
        self._stream.append(lambda: memory.mark_unused(address, size))


class WatchedPool(cupy.cuda.MemoryPool):
    """`used` and `peak` are in bytes. Set `allocations_left` to make later allocations fail."""

    runtime = None
    used = 0
    peak = 0
    allocations_left = None

    def malloc(self, size):
        if self.allocations_left is not None:
            if self.allocations_left == 0:
                raise cupy.cuda.memory.OutOfMemoryError(size, self.used)
            self.allocations_left -= 1
        pointer = super().malloc(size)
        if not size:
            return pointer
        self.runtime.counts["allocations"] += 1
        lease = _Lease(self, pointer, size)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer.ptr, size, lease, pointer.device_id), 0)


def install(runtime):
    WatchedPool.runtime = runtime
    cupy.cuda.MemoryPool = WatchedPool
    cupy._default_memory_pool = WatchedPool()
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)

"""The emulated GPU catches each kind of fault that it is there to catch."""

import importlib.metadata
import sys

import numpy as np
import pytest

from gpucoco.backend import source
from tests import emulated_gpu
from tests.emulated_gpu import on_a_new_thread
from tests.emulated_gpu.memory import DeviceFault

FAULTY_KERNELS = """
KERNEL(number, i32* values) { FOR_EACH(item) values[item] = item; }
KERNEL(assume_consecutive_items, i32* values) {
  i64 previous = -1;
  FOR_EACH(item) {
    values[item] = previous < 0 ? item : previous + 1;
    previous = item;
  }
}
KERNEL(list_turns, i32* values, i32* turn) { FOR_EACH(item) values[atomic_add(turn, 1)] = item; }
KERNEL(write_one_word, i32* values) { FOR_EACH(item) values[0] = 1; }
KERNEL(read_a_neighbour, i32* values) { FOR_EACH(item) values[item] = values[item ^ 1] + 1; }
KERNEL(read_a_counter, i32* values) { FOR_EACH(item) if (item == 7) values[1] = values[0]; else atomic_add(values, 1); }
KERNEL(write_past_the_end, i32* values) { FOR_EACH(item) values[item + 1] = 1; }
KERNEL(read_past_the_end, i32* values) { FOR_EACH(item) if (item == 0) values[0] = values[items]; }
KERNEL(read_askew, i32* values) { FOR_EACH(item) if (item == 0) values[0] = load<i32>((const char*)values + 6); }
KERNEL(overrun_a_local, i32* values) {
  FOR_EACH(item) {
    i32 local[4] = {};
    ++local[item];
    values[item] = local[item % 4];
  }
}
KERNEL(increment, i32* values) { FOR_EACH(item) ++values[item]; }
GROUP_KERNEL(disagree, i32* values) {
  FOR_EACH_GROUP(item) {
    if (lane() == 3) values[item] = ballot(true);
    else if (ballot(false) == 7) values[0] = 0;
  }
}
GROUP_KERNEL(leave_a_lane_behind, i32* values) { FOR_EACH_GROUP(item) if (lane() != 9) sync_lanes(); }
GROUP_KERNEL(forget_to_sync, i32* values) {
  FOR_EACH_GROUP(item) {
    if (lane() == 0) values[item] = 1;
    ballot(true);
    if (lane() == 1) ++values[item];
  }
}
GROUP_KERNEL(share_between_groups, i32* values) { FOR_EACH_GROUP(item) if (lane() == 0) values[0] = 1; }
KERNEL(vote_alone, i32* values) { FOR_EACH(item) values[item] = ballot(true); }
GROUP_KERNEL(work_together, i32* values) {
  FOR_EACH_GROUP(item) {
    const i32 scanned = group_scan(lane() + (i32)item);
    const u32 even = ballot(lane() % 2 == 0);
    if (lane() == 5) values[item] = 1000 * scanned + votes_before(even);
    sync_lanes();
    const i64 total = group_sum((i64)lane()) + broadcast(lane(), 7);
    if (lane() == 20) values[item] += total;
  }
}
"""


@pytest.fixture
def cupy(emulated):
    return sys.modules["cupy"]


@pytest.fixture
def module(cupy):
    return cupy.RawModule(code=source.translation_unit("common/groups.cuh") + FAULTY_KERNELS)


@pytest.fixture
def launch(module):
    return lambda kernel, *arrays: module.get_function(kernel)((1,), (128,), (100, *arrays))


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("write_one_word", "race"),
        ("read_a_neighbour", "race"),
        ("read_a_counter", "race"),
        ("write_past_the_end", "write out of bounds"),
        ("read_past_the_end", "read out of bounds"),
        ("read_askew", "misaligned"),
        ("overrun_a_local", "fixed array"),
        ("disagree", "disagree about a collective"),
        ("leave_a_lane_behind", "disagree about a collective"),
        ("forget_to_sync", "race between two lanes"),
        ("share_between_groups", "race between two items"),
        ("vote_alone", "outside a group"),
    ],
)
def test_faulty_kernels(cupy, launch, kernel, fault):
    for _ in range(8):  # The fault is found whatever the threads' strides.
        launch(kernel, values := cupy.zeros(100, np.int32))
        with pytest.raises(DeviceFault, match=f"{kernel}: .*{fault}"):
            values.get()


def test_lanes_run_in_lock_step(cupy, launch):
    for _ in range(8):
        launch("work_together", values := cupy.empty(100, np.int32))
        assert values.get().tolist() == [1000 * (15 + 6 * item) + 3 + 496 + 7 for item in range(100)]


def test_uninitialised_freed_and_foreign_memory(cupy, launch):
    def fault(address):
        launch("increment", address)
        with pytest.raises(DeviceFault) as raised:
            cupy.cuda.runtime.deviceSynchronize()
        return str(raised.value)

    on_host = np.zeros(100, np.int32)
    with cupy.cuda.Device(1):
        elsewhere = cupy.zeros(100, np.int32)
    assert "uninitialised" in fault(cupy.empty(100, np.int32))
    freed = cupy.zeros(100, np.int32).data.ptr
    assert "out of bounds" in fault(freed)
    assert "outside this device" in fault(on_host.ctypes.data)
    assert "outside this device" in fault(elsewhere.data.ptr)
    with pytest.raises(DeviceFault, match="uninitialised"):
        cupy.empty(100, np.int32).get()


def test_threads_take_strided_items_in_shuffled_order(cupy, launch):
    def results(kernel):
        for _ in range(8):
            launch(kernel, values := cupy.empty(100, np.int32), cupy.zeros(1, np.int32))
            yield values.get().tolist()

    in_order = list(range(100))
    assert all(values == in_order for values in results("number"))
    assert any(values != in_order for values in results("assume_consecutive_items"))
    assert all(values != in_order == sorted(values) for values in results("list_turns"))


@pytest.mark.parametrize(("non_blocking", "waits", "expected"), [(True, False, 0), (True, True, 1), (False, False, 1)])
def test_work_runs_only_when_something_waits_for_it(cupy, launch, non_blocking, waits, expected):
    values = cupy.zeros(100, np.int32)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=non_blocking) as producer:
        launch("increment", values)
    if waits:
        cupy.cuda.Stream.null.wait_event(producer.record())
    assert values.get().tolist() == [expected] * 100
    producer.synchronize()


def test_a_download_is_garbage_until_it_is_waited_for(cupy):
    downloaded = cupy.zeros(100, np.int32).get(blocking=False)
    assert downloaded.all()
    cupy.cuda.Stream.null.synchronize()
    assert not downloaded.any()


def test_a_buffer_that_is_reused_too_early(cupy, launch):
    with cupy.cuda.Stream(non_blocking=True) as producer:
        given = cupy.zeros(100, np.int32)
        cupy.cuda.Stream.null.wait_event(producer.record())
    copy = given.copy()
    with producer:
        launch("increment", given)
    producer.synchronize()
    assert copy.get().all()


@pytest.fixture
def number(module):
    """A kernel that is loaded on GPU 0."""
    return module.get_function("number")


def test_only_the_runtime_makes_a_context(cupy):
    runtime = cupy.cuda.runtime

    def has_context_after(call):
        return bool(on_a_new_thread(lambda: (call(), cupy.cuda.driver.ctxGetCurrent())[1]))

    cupy.empty(100)  # Its block stays in the pool.
    for call in (runtime.getDevice, runtime.getDeviceCount, cupy.cuda.get_current_stream, lambda: cupy.empty(100)):
        assert not has_context_after(call)
    events = [cupy.cuda.Event()]
    pinned = runtime.hostAlloc(64, 0)
    for call in (runtime.memGetInfo, cupy.cuda.Event, events.clear, lambda: runtime.freeHost(pinned)):
        assert has_context_after(call)


def test_the_driver_needs_the_context_of_the_module(cupy, number):
    driver = cupy.cuda.driver
    kernel = number.kernel
    calls = (
        lambda: driver.launchKernel(kernel.ptr, 1, 1, 1, 32, 1, 1, 0, 0, 0, 0),
        lambda: driver.moduleGetFunction(kernel.module.ptr, "number"),
    )
    for call in calls:
        with pytest.raises(driver.CUDADriverError, match="INVALID_CONTEXT"):
            on_a_new_thread(call)
        with cupy.cuda.Device(1), pytest.raises(driver.CUDADriverError, match="INVALID_HANDLE"):
            call()


def test_cupy_makes_a_threads_context_only_once(cupy, number):
    def launch_twice():
        number((1,), (32,), (0, None))
        cupy.cuda.driver.ctxSetCurrent(0)
        with pytest.raises(cupy.cuda.driver.CUDADriverError, match="INVALID_CONTEXT"):
            number((1,), (32,), (0, None))

    on_a_new_thread(launch_twice)


@pytest.mark.parametrize(("threads", "shared"), [(1025, 0), (32, 49 << 10)])
def test_a_launch_past_the_limits(number, threads, shared):
    with pytest.raises(DeviceFault, match="was launched with"):
        number((1,), (threads,), (0, None), shared_mem=shared)


def test_handles_and_pointers_belong_to_a_device(cupy):
    runtime = cupy.cuda.runtime
    event = cupy.cuda.Event()
    values = cupy.zeros(100, np.uint8)
    destroyed = cupy.cuda.Stream().ptr
    assert event.done
    with cupy.cuda.Device(1):
        cupy.cuda.Stream.null.wait_event(event)
        for call, error in (
            (event.record, "InvalidResourceHandle"),
            (lambda: runtime.streamSynchronize(destroyed), "InvalidResourceHandle"),
            (lambda: runtime.memsetAsync(values.data.ptr, 0, 100, 0), "InvalidValue"),
            (lambda: runtime.setDevice(2), "InvalidDevice"),
        ):
            with pytest.raises(runtime.CUDARuntimeError, match=error):
                call()
    with pytest.raises(DeviceFault, match="a copy of kind"):
        runtime.memcpyAsync(values.data.ptr, values.data.ptr + 50, 50, runtime.memcpyHostToDevice, 0)


@pytest.mark.parametrize("origin", ["pageable", "pinned", "device"])
def test_only_a_copy_from_pinned_memory_has_arrived_when_memcpy_returns(cupy, origin):
    runtime = cupy.cuda.runtime
    values = cupy.zeros(100, np.uint8)
    on_device = cupy.ones(100, np.uint8)
    memory = cupy.cuda.alloc_pinned_memory(100) if origin == "pinned" else bytearray(100)
    on_host = np.frombuffer(memory, np.uint8, 100)
    on_host[:] = 1
    runtime.deviceSynchronize()
    address = on_device.data.ptr if origin == "device" else on_host.ctypes.data
    runtime.memcpy(values.data.ptr, address, 100, runtime.memcpyDefault)
    with cupy.cuda.Stream(non_blocking=True):
        assert values.get().all() == (origin == "pinned")
    assert values.get().all()


def test_the_test_extra_pins_the_cupy_that_is_emulated():
    pins = [line.partition(";")[0] for line in importlib.metadata.requires("gpucoco") if '"test"' in line]
    assert f"cupy-cuda13x=={emulated_gpu.CUPY_VERSION}" in pins

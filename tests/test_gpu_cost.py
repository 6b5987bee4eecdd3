"""The counters of `python -m bench --gpu-cost`. They need a runtime of their own, and so a process of their own."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[1]
KERNELS = """
KERNEL(copy, const i32* given, i32* values) { FOR_EACH(item) values[item] = given[item]; }
KERNEL(scatter, const i32* given, i32* values) { FOR_EACH(item) values[8 * item] = 1; }
KERNEL(one_long_item, const i32* given, i32* values) {
  FOR_EACH(item) if (item == 40) for (int step = 0; step < 500; ++step) atomic_add(values, given[step]);
}
KERNEL(long_arithmetic, const i32* given, i32* values) {
  FOR_EACH(item) {
    f64 x = given[item];
    for (int step = 0; step < (item == 40 ? 500 : 0); ++step)
      x = (((x * 0.3 + 0.1) * x + 0.2) * x + 0.4) / (x * x * x + 9);
    values[item] = x;
  }
}
GROUP_KERNEL(in_groups, const i32* given, i32* values) {
  FOR_EACH_GROUP(item) {
    const i64 total = group_sum((i64)given[lane()]);
    if (lane() == 0) values[item] = total;
  }
}
"""


def measure_known_work():
    from bench import gpu_cost
    from gpucoco.backend import source

    runtime = gpu_cost.emulated_gpu.put_under_cupy(gpu_cost.CostRuntime())
    import cupy

    cuda = cupy.cuda.runtime
    module = cupy.RawModule(code=source.translation_unit("common/groups.cuh") + KERNELS)
    pinned = cuda.hostAlloc(4096, 0)
    on_host = np.ctypeslib.as_array((ctypes.c_int32 * 1024).from_address(pinned))
    stream = cupy.cuda.Stream(non_blocking=True)
    pool = cupy.cuda.MemoryPool()

    def run():
        given = pool.malloc(4096)
        values = pool.malloc(8192)
        on_host[:] = 2
        cuda.memcpyAsync(given.ptr, pinned, 4096, cuda.memcpyHostToDevice, stream.ptr)
        assert stream.record().done
        cuda.memsetAsync(values.ptr, 0, 8192, stream.ptr)
        for kernel, blocks in (
            ("copy", 2),
            ("scatter", 1),
            ("one_long_item", 2),
            ("long_arithmetic", 2),
            ("in_groups", 8),
        ):
            module.get_function(kernel)((blocks,), (128,), (256, given.ptr, values.ptr), stream=stream)
        cuda.memcpyAsync(pinned, values.ptr, 16, cuda.memcpyDeviceToHost, stream.ptr)
        cuda.streamSynchronize(stream.ptr)
        assert on_host[:4].tolist() == [64] * 4
        return on_host[:4].copy()

    gpu_cost.REPLAY_SECONDS = 0
    keys = cupy.zeros(100, np.uint64)
    sort = gpu_cost.measure("sort", lambda: len(keys.argsort()), runtime)
    print(json.dumps([gpu_cost.measure("known", run, runtime, with_compile=True), sort]))


def python(*arguments):
    run = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_known_counts():
    cost, sort = json.loads(python("-c", f"import tests.{Path(__file__).stem} as test; test.measure_known_work()"))
    expected = {"waits": 1, "uploads": 1, "launches": 5, "allocations": 2, "memsets": 1, "downloaded": 16}
    assert {key: cost[key] for key in expected} == expected
    assert (cost["operations"], cost["sorts"]) == (8, 0)
    assert [sort[key] for key in ("operations", "sorts", "sort_passes", "launches", "waits")] == [22, 1, 8, 0, 0]
    most_accesses = {name: own["most_accesses"] for name, own in cost["kernels"].items()}
    assert most_accesses == {"copy": 2, "scatter": 2, "one_long_item": 1000, "long_arithmetic": 2, "in_groups": 16}
    # Each of the 500 steps is ten operations in one basic block. The compiler adds a few to count and to move.
    longest = cost["longest_thread"]
    assert longest["copy"] < 200
    assert 500 * 10 < longest["long_arithmetic"] < 500 * 30
    assert cost["kernels"]["copy"]["warp_instructions"] == 8 * longest["copy"]
    assert {
        name: (own["blocks"], own["accesses"], own["sectors_per_access"]) for name, own in cost["kernels"].items()
    } == {
        "copy": (2, 512, 4),
        "scatter": (1, 256, 32),
        "one_long_item": (2, 1000, None),  # Its one busy warp is not sampled.
        "long_arithmetic": (2, 512, 4),
        "in_groups": (8, 256 * 33, 2.5),
    }
    assert {"python_us", "compile_s"} <= cost.keys()


def test_the_command(tmp_path):
    printed = python("-m", "bench", "--gpu-cost", "evaluate/small", "stream-16/small", "--save", tmp_path / "cost.json")
    costs = json.loads((tmp_path / "cost.json").read_text())
    assert "Counts and estimates" in printed
    assert costs["evaluate/small"]["longest_thread"]
    assert 0 < costs["stream-16/small"]["per_update"]["launches"] < costs["stream-16/small"]["launches"]

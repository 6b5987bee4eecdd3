"""Counts and estimates of what a case would cost on a GPU, from the emulated one. bench/README.md gives the method."""

import collections
import contextlib
import functools
import gc
import io
import json
import statistics
import tempfile
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
from tabulate import tabulate

from bench.cases import frameworks
from bench.harness import Setting
from gpucoco import StreamingEvaluator
from tests import emulated_gpu
from tests.device_arrays import as_cuda_tensor
from tests.emulated_gpu.costs import CostRuntime, ReplayError

COUNTS = (
    "waits",
    "operations",
    "uploads",
    "launches",
    "sorts",
    "sort_passes",
    "allocations",
    "memsets",
    "uploaded",
    "downloaded",
)
WITH_TENSORS = ("metric/", "coco-evaluator/")
STREAMING = ("stream-", "masks/dense", *WITH_TENSORS)
FEWEST_REPLAYS = 5
REPLAY_SECONDS = 2


@contextlib.contextmanager
def emulated_tensors(runtime):
    """Torch cannot compute on the emulated GPU. What the torch classes ask of it is done on the host, as one launch."""
    import cupy
    import torch

    make = torch.tensor
    convert = torch.as_tensor
    stream = types.SimpleNamespace(cuda_stream=0)

    def to_device(tensor):
        values = tensor.numpy()
        array = cupy.empty(values.shape, values.dtype)
        if values.size:
            runtime.memory.write("torch", array.data.ptr, array.shape, array.strides, array.dtype)[...] = values
        return as_cuda_tensor(array)

    def to_host(value):
        if isinstance(value, list):
            return [to_host(part) for part in value]
        if not getattr(value, "is_cuda", False):
            return value
        array = value.owner
        if not array.size:
            return torch.empty(array.shape, dtype=value.dtype)
        values = runtime.memory.read("torch", array.data.ptr, array.shape, array.strides, array.dtype)
        return torch.from_numpy(values)

    def on_host(function):
        def call(first, *rest):
            if not getattr(first[0] if isinstance(first, list) else first, "is_cuda", False):
                return function(first, *rest)
            runtime.counts["launches"] += 1
            return to_device(function(to_host(first), *map(to_host, rest)))

        return runtime.as_mock(call)

    def tensor(values, device="cpu", **options):
        made = make(values, **options)
        return made if str(device) == "cpu" else to_device(made)

    def as_tensor(value, **options):
        return value if getattr(value, "is_cuda", False) and not options else convert(value, **options)

    with (
        mock.patch.multiple(torch, tensor=tensor, concatenate=on_host(torch.concatenate), where=on_host(torch.where)),
        mock.patch.object(torch.Tensor, "__gt__", on_host(torch.Tensor.__gt__)),
        mock.patch.object(torch, "as_tensor", as_tensor),
        mock.patch.multiple(torch.cuda, current_stream=lambda device=None: stream),
    ):
        yield


def watch_updates(name, runtime, updates):
    """A context in which each update of a streaming case adds its counts and its `python_us` to `updates`."""

    def read_counts():
        return [runtime.count_of(key) for key in COUNTS]

    def watched(update):
        def call(*arguments, **options):
            entered = runtime.host_ns()
            before = read_counts()
            start = runtime.host_ns()
            result = update(*arguments, **options)
            taken = runtime.host_ns() - start
            counts = {key: now - earlier for key, now, earlier in zip(COUNTS, read_counts(), before, strict=True)}
            updates.append(counts | {"python_us": taken / 1e3})
            runtime.excluded_ns = time.perf_counter_ns() - entered - taken  # The watching is no part of the run.
            return result

        return call

    if name.startswith(WITH_TENSORS):
        feed = frameworks.timed_updates
        return mock.patch.object(frameworks, "timed_updates", lambda update, *rest: feed(watched(update), *rest))
    if name.startswith(STREAMING):
        return mock.patch.object(StreamingEvaluator, "update", watched(StreamingEvaluator.update))
    return contextlib.nullcontext()


def kernel_costs(launches):
    """For each kernel, the worst first. `blocks` and those of a thread are the most in any one of its launches."""
    by_kernel = collections.defaultdict(list)
    for _, name, blocks, tally in launches:
        by_kernel[name].append((blocks, tally))
    costs = {}
    for name, own in by_kernel.items():
        tallies = [tally for _, tally in own]
        sampled = [tally for tally in tallies if tally.sampled_warp_accesses]
        sectors = [tally.sampled_sectors / tally.sampled_warp_accesses for tally in sampled]
        weights = [tally.accesses for tally in sampled]
        costs[name] = {
            "launches": len(own),
            "blocks": max(blocks for blocks, _ in own),
            "longest_thread": max(tally.most_instructions for tally in tallies),
            "most_accesses": max(tally.most_accesses for tally in tallies),
            "warp_instructions": sum(tally.warp_instructions for tally in tallies),
            "accesses": sum(tally.accesses for tally in tallies),
            "sectors_per_access": round(statistics.fmean(sectors, weights), 1) if sampled else None,
        }
    return dict(sorted(costs.items(), key=lambda entry: -entry[1]["longest_thread"]))


@functools.cache
def compile_seconds(module):
    """Processor time, since NVRTC uses one thread and other processes should not count."""
    start = time.process_time()
    module.compile_again()
    return time.process_time() - start


def replay(run, runtime, expected, updates):
    """The least microseconds of the whole run, and of each of its updates."""
    whole = []
    each = []
    deadline = time.perf_counter() + REPLAY_SECONDS
    while len(whole) < FEWEST_REPLAYS or time.perf_counter() < deadline:
        updates.clear()
        with runtime.replaying():
            start = runtime.host_ns()
            result = run()
            whole.append((runtime.host_ns() - start) / 1e3)
        is_figures = isinstance(expected, np.ndarray | list | float)  # An analysis gives tables, which print theirs.
        if not (np.array_equal(result, expected, equal_nan=True) if is_figures else str(result) == str(expected)):
            raise ReplayError(f"the replay gives {result}, the recorded run {expected}")
        each.append([update["python_us"] for update in updates])
    return min(whole), np.min(each, axis=0).tolist()


def measure(name, run, runtime, with_compile=False):
    """Runs a case to warm it up, again to count, and then many times in replay."""
    updates = []
    with watch_updates(name, runtime, updates), contextlib.redirect_stdout(io.StringIO()):
        with runtime.recording():
            run()
        modules = {module for module, *_ in runtime.launches}
        updates.clear()
        with runtime.recording():
            expected = run()
        cost = {key: runtime.count_of(key) for key in COUNTS}
        kernels = kernel_costs(runtime.launches)
        counted = updates.copy()
        gc.collect()
        whole_us, update_us = replay(run, runtime, expected, updates)
    cost["python_us"] = round(whole_us, 1)
    if with_compile:
        cost["compile_s"] = round(sum(map(compile_seconds, modules)), 2)
    if counted:
        warm = slice(len(counted) // 2, None)
        cost["per_update"] = {key: statistics.median_high(update[key] for update in counted[warm]) for key in COUNTS}
        cost["per_update"]["python_us"] = round(statistics.median(update_us[warm]), 1)
        cost["per_update"]["most_waits"] = max(update["waits"] for update in counted[warm])
    cost["longest_thread"] = {kernel: own["longest_thread"] for kernel, own in kernels.items()}
    cost["kernels"] = kernels
    return cost


def report(name, cost):
    """The text for one case."""

    def listed(figures):
        return ", ".join(f"{key} {value}" for key, value in figures.items() if not isinstance(value, dict))

    lines = [f"{name}: {listed(cost)}"]
    if "per_update" in cost:
        lines.append(f"  per update: {listed(cost['per_update'])}")
    rows = [{"kernel": kernel, **own} for kernel, own in cost["kernels"].items()]
    return "\n".join(["", *lines, "", tabulate(rows, headers="keys", tablefmt="github", intfmt=",")])


def main(cases, seed, with_compile, file):
    """Measures {name: function from a Setting to a Case}. The file, if there is one, is written after each case."""
    runtime = emulated_gpu.put_under_cupy(CostRuntime())
    print("Counts and estimates from the emulated GPU. Nothing here was measured on a card.")
    costs = {}
    for name, build in cases.items():
        tensors = emulated_tensors(runtime) if name.startswith(WITH_TENSORS) else contextlib.nullcontext()
        with tempfile.TemporaryDirectory() as folder, tensors:
            setting = Setting("cuda:0", (), seed, Path(folder))
            with contextlib.redirect_stdout(io.StringIO()):
                case = build(setting)
            costs[name] = measure(name, case.ours, runtime, with_compile)
        print(report(name, costs[name]), flush=True)
        if file:
            file.write_text(json.dumps(costs, indent=1))

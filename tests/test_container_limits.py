"""A container's CPU quota and memory limit, read from made-up control groups."""

import math
import os

import pytest

from gpucoco import StreamingEvaluator
from gpucoco.backend import container
from gpucoco.backend.container import Limits, read_limits
from gpucoco.backend.cpu import CpuBackend, thread_count

VERSION_2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
VERSION_1 = (
    "31 25 0:27 {top} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {top} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {top} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
)
IN_VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n0::/\n"

# name: (the process's groups, the mounts, files under /sys/fs/cgroup, the limits)
SYSTEMS = {
    "version 2": ("0::/\n", VERSION_2, {"cpu.max": "150000 100000\n", "memory.max": "4096\n"}, (1.5, 4096)),
    "version 2 without limits": (
        "0::/\n",
        VERSION_2,
        {"cpu.max": "max 100000\n", "memory.max": "max\n"},
        (math.inf, math.inf),
    ),
    "version 2, limited further up": (
        "0::/job/step\n",
        VERSION_2,
        {
            "job/cpu.max": "200000 100000",
            "job/step/cpu.max": "800000 100000",
            "job/memory.max": "8192",
            "job/step/memory.max": "max",
            "other/memory.max": "1",
        },
        (2, 8192),
    ),
    "version 1 with its own group on top": (
        IN_VERSION_1,
        VERSION_1.format(top="/docker/a"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": "4096\n",
        },
        (0.5, 4096),
    ),
    "version 1 from the host": (
        IN_VERSION_1,
        VERSION_1.format(top="/"),
        {
            "cpu,cpuacct/docker/a/cpu.cfs_quota_us": "-1\n",
            "cpu,cpuacct/docker/a/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
            "memory/docker/a/memory.limit_in_bytes": "4096\n",
        },
        (math.inf, 4096),
    ),
    "garbled": ("0::/\nnonsense", VERSION_2 + "?", {"cpu.max": "1 0", "memory.max": ""}, (math.inf, math.inf)),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_limits_are_read(tmp_path, system):
    groups, mounts, limit_files, expected = SYSTEMS[system]
    files = {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_limits(tmp_path) == expected


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert read_limits(tmp_path) == (math.inf, math.inf)


@pytest.mark.parametrize(("quota", "threads"), [(0.2, 1), (2, 2), (2.5, 3), (100, 8), (math.inf, 8)])
def test_threads_keep_within_the_quota_unless_they_are_set(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    monkeypatch.setattr(container, "limits", lambda: Limits(quota, math.inf))
    monkeypatch.delenv("GPUCOCO_NUM_THREADS", raising=False)
    assert thread_count() == threads
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "5")
    assert thread_count() == 5


def test_the_default_budget_is_half_of_the_memory_limit(monkeypatch):
    monkeypatch.setattr(container, "limits", lambda: Limits(math.inf, 1 << 28))
    monkeypatch.setattr("gpucoco.state.evaluator.backend_for", lambda device: CpuBackend())
    assert StreamingEvaluator(device="cpu").budget.bytes == 1 << 27

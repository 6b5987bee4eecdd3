"""The limits that a container puts on this process, from Linux control groups of either version."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limits(NamedTuple):
    """Each is infinite where there is no limit."""

    cpus: float  # the CPU quota, which may be a fraction of a CPU
    memory_bytes: float


@functools.cache
def limits() -> Limits:
    """This process's limits, as they were when first asked for."""
    return read_limits(Path("/"))


def read_limits(root: Path) -> Limits:
    """The tightest limits of the process's groups and of the groups above them. `root` is that of the file system."""
    cpus = memory_bytes = math.inf
    for group in _groups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(quota_and_period := _numbers(group / "cpu.max") or version_1) == 2:
            cpus = min(cpus, quota_and_period[0] / quota_and_period[1])
    for group in _groups(root, "memory"):
        memory_bytes = min([memory_bytes, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
    return Limits(cpus, memory_bytes)


def _text(file: Path) -> str:
    """A file that is missing or unreadable sets no limit."""
    try:
        return file.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    """The positive numbers in a file. That leaves out "max" and -1, which both mean no limit."""
    return [int(word) for word in _text(file).split() if word.isdecimal() and int(word) > 0]


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the groups whose limits on a controller apply to this process, as far up as they are mounted."""
    # A line is "number:controllers:path". Version 2 has one hierarchy for all controllers, and names none.
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        for top, mount_point in _mounts(root, controller if controllers else None):
            # A container often has its own group mounted as the top, though the path is still the host's.
            own = PurePosixPath(path)
            below_top = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
            if ".." not in below_top.parts:
                yield from (mount_point / group for group in (below_top, *below_top.parents))


def _mounts(root: Path, controller: str | None) -> Iterator[tuple[str, Path]]:
    """The top group and the mount point of each mount of a version 1 controller, or of version 2 if none is named."""
    line = r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$"
    for top, mount_point, kind, options in re.findall(line, _text(root / "proc/self/mountinfo"), re.MULTILINE):
        if kind == "cgroup2" if controller is None else controller in options.split(","):
            yield top, root / mount_point

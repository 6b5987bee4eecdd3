"""Times each kernel of a case, beside the time that the device needs just to move the arrays that it is given."""

from collections import Counter, defaultdict
from unittest import mock

import numpy as np
from tabulate import tabulate

from bench.harness import measured, timed
from gpucoco.backend import Packed, backend_for


def _arrays(value):
    """Every array within a launch's arguments."""
    if isinstance(value, Packed):
        yield from _arrays(value.members)
    elif isinstance(value, dict):
        yield from _arrays(list(value.values()))
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _arrays(member)
    elif hasattr(value, "nbytes"):
        yield value


def bytes_per_second(setting):
    """Read and written by a plain copy; on the CPU, by one thread."""
    source, target = (setting.put(np.ones(1 << 25)) for _ in range(2))
    return 2 * source.nbytes / min(timed(lambda: target.__setitem__(..., source), setting)[0] for _ in range(3))


def _profile(run, setting):
    """The calls, seconds and bytes of each kernel. The sort counts as one."""
    backend, found, within = backend_for(setting.device), defaultdict(Counter), []

    def watched(method, name_of):
        def call(*arguments, **options):
            if within:
                return method(*arguments, **options)
            within.append(method)
            seconds, result = timed(lambda: method(*arguments, **options), setting)
            within.clear()
            sizes = {id(array): array.nbytes for array in _arrays((arguments, options, result))}
            found[name_of(arguments)].update(calls=1, seconds=seconds, bytes=sum(sizes.values()))
            return result

        return call

    launch, order = watched(backend.launch, lambda given: given[0]), watched(backend.order, lambda given: "sort")
    with mock.patch.multiple(backend, launch=launch, order=order):
        measured(run, setting)
    return found


def kernel_table(run, setting, repeats):
    """Each kernel's least time over the runs. The device is waited for around each launch."""
    whole = min(measured(run, setting)[0] for _ in range(repeats))
    runs = [_profile(run, setting) for _ in range(repeats)]
    speed, rows = bytes_per_second(setting), []
    for name, first in runs[0].items():
        seconds = min(own[name]["seconds"] for own in runs)
        rows.append((name, first["calls"], 1e3 * seconds, first["bytes"] / 1e6, 1e3 * first["bytes"] / speed))
    rows.sort(key=lambda row: -row[2])
    totals = (sum(row[column] for row in rows) for column in range(1, 5))
    rows += [("all kernels", *totals), ("the whole run", None, 1e3 * whole)]
    headers = "kernel", "launches", "ms", "MB given", f"ms to move that at {speed / 1e9:.0f} GB/s"
    return tabulate(rows, headers, tablefmt="github", floatfmt=("", ".0f", ".3f", ".1f", ".3f"))

"""Measures one case: check that the results agree, then time the contenders in turn, then weigh them."""

import contextlib
import ctypes
import gc
import io
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpucoco.backend import backend_for
from gpucoco.profiling import time_stages


@dataclass(frozen=True)
class Setting:
    device: str  # "cpu" or "cuda:N"
    peers: tuple[str, ...]  # the distributions to compare with
    seed: int
    folder: Path  # for files; removed after the case

    @property
    def on_gpu(self):
        return self.device != "cpu"

    def put(self, array):
        """A NumPy array on the device."""
        return __import__("cupy").asarray(array) if self.on_gpu else array

    def fetch(self, array):
        """The inverse of `put`. Peers call it inside their timing."""
        return array if isinstance(array, np.ndarray) else array.get()

    def synchronize(self):
        if self.on_gpu:
            __import__("cupy").cuda.runtime.deviceSynchronize()


def same_figures(ours, theirs):
    """Peers sum in their own order. Where pycocotools' rule gives a headline of -1, some copy it."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    start = int(theirs.ndim == 1 and theirs[0] == -1)
    return ours.shape == theirs.shape and np.allclose(ours[start:], theirs[start:], rtol=0, atol=1e-9)


@dataclass
class Case:
    """Each contender does the whole job when called, and returns the figures to compare."""

    ours: Callable
    peers: dict[str, Callable]
    target: float | None = None  # the ratio to reach
    agree: Callable = same_figures
    # Further figures for the table, from the median seconds of each contender ("gpucoco" is ours).
    notes: Callable[[dict[str, float]], dict[str, str]] = lambda seconds: {}


@dataclass
class Measurement:
    name: str
    target: float | None
    seconds: dict[str, float]
    peak_bytes: dict[str, int]
    stages: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def fastest_peer(self):
        return min((name for name in self.seconds if name != "gpucoco"), key=self.seconds.get, default=None)

    @property
    def ratio(self):
        return self.fastest_peer and self.seconds[self.fastest_peer] / self.seconds["gpucoco"]


def timed(run, setting):
    """The seconds until the device has finished too, and the result."""
    setting.synchronize()
    start = time.perf_counter()
    result = run()
    setting.synchronize()
    return time.perf_counter() - start, result


def measured(run, setting):
    """`timed` for a whole contender: after a collection of garbage, and in silence."""
    gc.collect()
    with contextlib.redirect_stdout(io.StringIO()):
        return timed(run, setting)


def _resident(entry):
    return 1024 * int(re.search(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_host_bytes(run, setting):
    """How far the process's resident memory rises during one run (Linux with glibc), or None in a sandbox."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _resident("VmRSS")
    measured(run, setting)
    return _resident("VmHWM") - before


def _peak_device_bytes(run, setting):
    """The most that gpucoco's pool has handed out at once during one run."""
    import cupy

    pool, peak = backend_for(setting.device).pool, [0]

    class Watch(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **details):
            peak[0] = max(peak[0], pool.used_bytes())

    before = pool.used_bytes()
    with Watch():
        measured(run, setting)
    return max(0, peak[0] - before)


def measure(name, case, setting, repeats, patience):
    """The first run of each contender warms it up. One that has taken `patience` seconds in all is not run again."""
    contenders = {"gpucoco": case.ours, **case.peers}
    first, peak_bytes, results = {}, {}, {}
    for contender, run in contenders.items():
        first[contender], results[contender] = measured(run, setting)
        if contender != "gpucoco" and not case.agree(results["gpucoco"], results[contender]):
            raise SystemExit(f"{name}: {contender} gives {results[contender]}, gpucoco {results['gpucoco']}")
    times = {contender: [] for contender in contenders}
    for _ in range(repeats):
        for contender, run in contenders.items():
            if contender == "gpucoco" or first[contender] + sum(times[contender]) < patience:
                times[contender].append(measured(run, setting)[0])
    seconds = {contender: statistics.median(times[contender] or [first[contender]]) for contender in contenders}
    with time_stages(setting.synchronize) as stages, contextlib.redirect_stdout(io.StringIO()):
        case.ours()
    measurement = Measurement(name, case.target, seconds, peak_bytes, dict(stages), case.notes(seconds))
    peak_bytes["gpucoco"] = (_peak_device_bytes if setting.on_gpu else _peak_host_bytes)(case.ours, setting)
    if (peer := measurement.fastest_peer) and seconds[peer] < patience:
        peak_bytes[peer] = _peak_host_bytes(contenders[peer], setting)
    return measurement

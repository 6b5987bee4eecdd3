"""Measures one case: check that the results agree, then time the contenders in turn, then weigh them."""

import contextlib
import ctypes
import gc
import io
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.agreement import SUMMARY_FIGURES, Agreement
from bench.targets import targets_of
from gpucoco.backend import backend_for
from gpucoco.profiling import time_stages

OURS = "gpucoco"
WITH_CURVES = "gpucoco with curves"
# Another turn is taken while the turns so far are fewer, and took fewer seconds, than one of these pairs.
TURNS = ((3, 10), (7, 3), (51, 2))
# A peer that takes this many times as long as the fastest cannot decide a ratio. It gets one warm run, and none if
# its warm-up took over this many seconds.
OUTPACED = 3
OUTPACED_SECONDS = 1


class Unavailable(Exception):
    """The case needs a package or data that is absent."""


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


class SelfTimed(NamedTuple):
    """The result of a contender that counts only a part of its time."""

    seconds: float
    figures: list


class Check(NamedTuple):
    """A further comparison with one peer, outside the timing."""

    peer: str
    ours: Callable
    theirs: Callable
    agreement: Agreement


class Goal(NamedTuple):
    """A ratio and its target."""

    ratio: float
    target: float | None
    at_most: bool = False

    @property
    def reached(self):
        """The share of the target that is reached: under 1 is a miss."""
        return self.target / self.ratio if self.at_most else self.ratio / self.target

    @property
    def missed(self):
        return self.target is not None and self.reached < 1


@dataclass
class Case:
    """Each contender does the whole job when called, and returns the figures to compare."""

    ours: Callable
    peers: dict[str, Callable]
    agreement: Agreement = SUMMARY_FIGURES
    # Further text or Goals for the table, from the median seconds of each contender.
    notes: Callable[[dict[str, float]], dict[str, str | Goal]] = lambda seconds: {}
    with_curves: Callable | None = None  # our job again, with `precision` and `scores` read
    checks: list[Check] = field(default_factory=list)


@dataclass
class Measurement:
    """What is saved of a case. One that was skipped or failed has no times."""

    name: str
    target: float | None = None
    curves_target: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # the median of each contender's warm runs
    runs: dict[str, int] = field(default_factory=dict)  # how many those were
    cold: list[str] = field(default_factory=list)  # the peers whose time is that of their warm-up
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    stages: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    other_goals: dict[str, Goal] = field(default_factory=dict)
    agreements: list[dict] = field(default_factory=list)  # each has a rule, its tolerance and the largest difference
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each peer that did not run
    skipped: str | None = None
    failure: str | None = None

    @property
    def fastest_peer(self):
        return min(self.seconds.keys() - {OURS, WITH_CURVES}, key=self.seconds.get, default=None)

    @property
    def goals(self):
        """The fastest peer's time over ours, to the figures and with the curves, and then the case's other goals."""
        targets = {OURS: self.target, WITH_CURVES: self.curves_target} if self.fastest_peer else {}
        ratios = {
            ours: Goal(self.seconds[self.fastest_peer] / self.seconds[ours], target)
            for ours, target in targets.items()
            if ours in self.seconds
        }
        return ratios | {name: Goal(*goal) for name, goal in self.other_goals.items()}


def timed(run, setting):
    """The seconds until the device has finished too, and the result."""
    setting.synchronize()
    start = time.perf_counter()
    result = run()
    setting.synchronize()
    return result if isinstance(result, SelfTimed) else (time.perf_counter() - start, result)


def settle():
    """Finishes what the last contender left undone, so that the next does not pay for it."""
    gc.collect()
    # A peer may free its results on a thread of its own, for tens of milliseconds after it has returned.
    for _ in range(200):
        busy = time.process_time()
        time.sleep(0.01)  # Another thread's time is counted only at a tick of the system's clock.
        if time.process_time() - busy < 0.001:
            break
    # glibc puts off joining the small blocks that were freed until someone asks for a large one.
    bytearray(1 << 16)


def measured(run, setting):
    """`timed` for a whole contender: in a process that is at rest, and in silence."""
    settle()
    with contextlib.redirect_stdout(io.StringIO()):
        return timed(run, setting)


def _resident(entry):
    return 1024 * int(re.search(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))[1])


def _peak_host_bytes(run, setting):
    """How far the process's resident memory rises during one run. It is None in a sandbox, and without glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_bytes(b"5")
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


def our_peak_bytes(run, setting):
    return (_peak_device_bytes if setting.on_gpu else _peak_host_bytes)(run, setting)


def is_due(peer, times, patience):
    """Whether a peer runs in the next turn. `times` has each peer's seconds so far, with its warm-up first."""
    warm_up, *warm = times[peer]
    if min(times[peer]) > OUTPACED * min(map(min, times.values())):
        return not warm and warm_up < min(patience, OUTPACED_SECONDS)
    return warm_up < patience


def _take_turns(ours, peers, times, setting, repeats, patience):
    """Adds the seconds of the warm runs to `times`."""
    limits = ((repeats, np.inf),) if repeats else TURNS
    start = time.perf_counter()
    turns = 0
    while any(turns < most and time.perf_counter() - start < seconds for most, seconds in limits):
        # The peers run after each job of ours. Our second would otherwise find its rows cached and its memory mapped.
        for job, run in ours.items():
            times[job].append(measured(run, setting)[0])
            for peer in peers:
                if is_due(peer, {name: times[name] for name in peers}, patience):
                    times[peer].append(measured(peers[peer], setting)[0])
        turns += 1


def _warm_up(ours, case, setting):
    """Runs everything once, and compares the results. Gives the seconds of each contender, and the agreements."""
    times = {}
    results = {}
    for contender, run in (ours | case.peers).items():
        seconds, results[contender] = measured(run, setting)
        times[contender] = [seconds]
    largest = {}
    if case.peers:
        largest[case.agreement] = max(case.agreement.check(peer, results[OURS], results[peer]) for peer in case.peers)
    for check in case.checks:
        figures = (measured(run, setting)[1] for run in (check.ours, check.theirs))
        largest[check.agreement] = check.agreement.check(check.peer, *figures)
    return times, [
        {"rule": str(rule), "tolerance": rule.tolerance, "largest": found} for rule, found in largest.items()
    ]


@contextlib.contextmanager
def _inputs_frozen():
    """Keeps the collector away from the inputs, so that no contender pays for walking over another's."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_inputs_frozen()
def measure(name, case, setting, repeats, patience):
    """A peer whose warm-up takes `patience` seconds is not run again, and is marked as cold."""
    ours = {OURS: case.ours} | ({WITH_CURVES: case.with_curves} if case.with_curves else {})
    times, agreements = _warm_up(ours, case, setting)
    _take_turns(ours, case.peers, times, setting, repeats, patience)
    settle()
    with contextlib.redirect_stdout(io.StringIO()), time_stages(setting.synchronize) as stages:
        case.ours()
    seconds = {contender: statistics.median(taken[1:] or taken) for contender, taken in times.items()}
    with contextlib.redirect_stdout(io.StringIO()):
        notes = case.notes(seconds)
    measurement = Measurement(
        name,
        *targets_of(name, setting.on_gpu),
        seconds,
        runs={contender: len(taken) - 1 for contender, taken in times.items()},
        cold=[contender for contender, taken in times.items() if len(taken) == 1],
        peak_bytes={contender: our_peak_bytes(run, setting) for contender, run in ours.items()},
        stages=dict(stages),
        notes={label: note for label, note in notes.items() if isinstance(note, str)},
        other_goals={label: note for label, note in notes.items() if isinstance(note, Goal)},
        agreements=agreements,
    )
    if (peer := measurement.fastest_peer) and seconds[peer] < patience / 2:
        measurement.peak_bytes[peer] = _peak_host_bytes(case.peers[peer], setting)
    return measurement

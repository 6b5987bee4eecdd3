"""Runs named cases beside the peers, and prints ratios, time per stage and peak memory."""

import argparse
import contextlib
import dataclasses
import fnmatch
import io
import platform
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from bench import peers, report
from bench.cases import all_cases, by_workload
from bench.harness import Measurement, Setting, Unavailable, measure
from bench.kernels import kernel_table
from bench.targets import TARGETS
from gpucoco import DeviceUnavailable
from gpucoco.backend import backend_for
from gpucoco.backend.cpu import thread_count

FAST_PEERS = ("ultrafast-pycocotools", "hotcoco", "vernier")
SLOW_PEERS = ("faster-coco-eval", "pycocotools")


def devices(wanted):
    if wanted:
        return [backend_for(wanted).device]
    try:
        return ["cpu", backend_for("cuda").device]
    except DeviceUnavailable:
        return ["cpu"]


def describe(device, arguments):
    machine = f"{platform.machine()} CPU, {thread_count()} threads"
    if device != "cpu":
        properties = __import__("cupy").cuda.runtime.getDeviceProperties(int(device[5:]))
        machine = f"{properties['name'].decode()}; peers on {machine}"
    versions = [f"{peer} {version}" for peer in arguments.peers if (version := peers.version(peer))]
    return f"{machine}; " + ", ".join([f"seed {arguments.seed}", *versions])


def in_milliseconds(seconds):
    return ", ".join(f"{name} {value * 1e3:.1f}" for name, value in seconds.items() if value >= 5e-5)


def run_case(name, build, device, arguments):
    """A Measurement, also of a case that is skipped or that fails."""
    left_out = peers.left_out(name, arguments.peers)
    running = tuple(peer for peer in arguments.peers if peer not in left_out)
    try:
        with tempfile.TemporaryDirectory() as folder:
            setting = Setting(device, running, arguments.seed, Path(folder))
            with contextlib.redirect_stdout(io.StringIO()):
                case = build(setting)
            measurement = measure(name, case, setting, arguments.repeats, arguments.patience)
            if arguments.kernels:
                print(f"\n{name} on {device}\n\n{kernel_table(case.ours, setting, arguments.repeats or 7)}\n")
        return dataclasses.replace(measurement, left_out=left_out)
    except Unavailable as error:
        return Measurement(name, skipped=str(error))
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and missing.partition(".")[0] not in ("bench", "gpucoco", "tests"):
            return Measurement(name, skipped=f"{missing} is not installed")
        traceback.print_exc()
        return Measurement(name, failure=f"{type(error).__name__}: {error}")


def progress(measurement):
    """The lines that are printed as a case ends."""
    if not measurement.seconds:
        return f"skipped: {measurement.skipped}" if measurement.skipped else f"FAILED: {measurement.failure}"
    return f"ms: {in_milliseconds(measurement.seconds)}\n  stages: {in_milliseconds(measurement.stages)}"


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=list(TARGETS), metavar="CASE", help="names or patterns: '*' is all"
    )
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--skip", action="append", default=[], metavar="CASE", help="leave out a name or a pattern")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the CPU, and the GPU if there is one")
    parser.add_argument("--peers", nargs="*", default=FAST_PEERS, choices=(*FAST_PEERS, *SLOW_PEERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, help="warm runs; default: up to 51, and the fewer the slower the case")
    parser.add_argument(
        "--patience", type=float, default=15, help="a peer whose warm-up takes this many seconds is timed cold"
    )
    parser.add_argument("--allow-misses", action="store_true", help="exit with 0 even if a target is missed")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel, beside its floor")
    parser.add_argument("--gpu-cost", action="store_true", help="instead, count and estimate on the emulated GPU")
    parser.add_argument("--compile", action="store_true", help="with --gpu-cost, also time NVRTC with no cache")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the measurements as JSON, after every case")
    return parser


def main(argv=None):
    """The exit status is 1 if a case failed, disagreed or missed a target."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    warnings.filterwarnings("ignore", "hotcoco: (max_dets|oriented|kpt_oks_sigmas)")
    cases = all_cases()
    if arguments.list:
        return print(*cases, sep="\n")
    for pattern in (*arguments.patterns, *arguments.skip):
        if not fnmatch.filter(cases, pattern):
            parser.error(f"no case matches {pattern!r}; see --list")
    unwanted = {name for pattern in arguments.skip for name in fnmatch.filter(cases, pattern)}
    matches = (name for pattern in arguments.patterns for name in fnmatch.filter(cases, pattern))
    chosen = {name: cases[name] for name in matches if name not in unwanted}
    if arguments.gpu_cost:
        from bench import gpu_cost  # It needs the `test` extra.

        return gpu_cost.main(chosen, arguments.seed, arguments.compile, arguments.save)

    runs = {}
    for device in devices(arguments.device):
        title = describe(device, arguments)
        done = {}
        runs[title] = []
        for name in by_workload(chosen):
            start = time.perf_counter()
            done[name] = run_case(name, chosen[name], device, arguments)
            print(f"{name} on {device} ({time.perf_counter() - start:.0f} s), {progress(done[name])}", file=sys.stderr)
            runs[title] = [done[name] for name in chosen if name in done]
            if arguments.save:
                report.save(runs, arguments.save)
        print(f"\n{report.text(title, runs[title])}", flush=True)
    measurements = [measurement for run in runs.values() for measurement in run]
    is_missed = not arguments.allow_misses and report.misses(measurements)
    return int(bool(is_missed) or any(measurement.failure for measurement in measurements))


if __name__ == "__main__":
    sys.exit(main())

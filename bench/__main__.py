"""Runs named cases beside the peers, and prints ratios, time per stage and peak memory."""

import argparse
import dataclasses
import fnmatch
import importlib.metadata
import json
import platform
import sys
import tempfile
import warnings
from pathlib import Path

from tabulate import tabulate

from bench.cases import all_cases
from bench.harness import Setting, measure
from bench.kernels import kernel_table
from gpucoco import DeviceUnavailable
from gpucoco.backend import backend_for
from gpucoco.backend.cpu import thread_count

FAST_PEERS = ("ultrafast-pycocotools", "hotcoco", "vernier")
SLOW_PEERS = ("faster-coco-eval", "pycocotools")
DEFAULT_CASES = [f"evaluate/{name}" for name in ("small", "coco", "rfdetr", "ties", "dense", "many-classes")]


def devices(wanted):
    if wanted:
        return [backend_for(wanted).device]
    try:
        return ["cpu", backend_for("cuda").device]
    except DeviceUnavailable:
        return ["cpu"]


def describe(setting):
    machine = f"{platform.machine()} CPU, {thread_count()} threads"
    if setting.on_gpu:
        properties = __import__("cupy").cuda.runtime.getDeviceProperties(int(setting.device[5:]))
        machine = f"{properties['name'].decode()}; peers on {machine}"
    return f"{machine}; " + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in setting.peers)


def table(measurements):
    def megabytes(size):
        return "" if size is None else f"{size / 1e6:.0f}"

    rows = [
        {
            "case": m.name,
            "gpucoco ms": f"{m.seconds['gpucoco'] * 1e3:.1f}",
            "fastest peer": m.fastest_peer or "",
            "its ms": f"{m.seconds[m.fastest_peer] * 1e3:.1f}" if m.ratio else "",
            "ratio": f"{m.ratio:.1f}x" if m.ratio else "",
            "target": f"{m.target:g}x{' MISSED' if m.ratio < m.target else ''}" if m.ratio and m.target else "",
            "peak MB": megabytes(m.peak_bytes["gpucoco"]),
            "its peak MB": megabytes(m.peak_bytes.get(m.fastest_peer)),
            "notes": "; ".join(f"{name} {value}" for name, value in m.notes.items()),
        }
        for m in measurements
    ]
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def in_milliseconds(seconds):
    return ", ".join(f"{name} {value * 1e3:.1f}" for name, value in seconds.items() if value >= 5e-5)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=DEFAULT_CASES, metavar="CASE", help="names or patterns: '*' is all"
    )
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the CPU, and the GPU if there is one")
    parser.add_argument("--peers", nargs="*", default=FAST_PEERS, choices=(*FAST_PEERS, *SLOW_PEERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--patience", type=float, default=8, help="seconds after which a peer is not timed again")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel, beside its floor")
    parser.add_argument("--gpu-cost", action="store_true", help="instead, count and estimate on the emulated GPU")
    parser.add_argument("--compile", action="store_true", help="with --gpu-cost, also time NVRTC with no cache")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the measurements as JSON")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "hotcoco: (max_dets|oriented)")
    cases = all_cases()
    if arguments.list:
        return print(*cases, sep="\n")
    chosen = [fnmatch.filter(cases, pattern) for pattern in arguments.patterns]
    if not all(chosen):
        parser.error(f"no case matches {arguments.patterns[chosen.index([])]!r}; see --list")

    names = dict.fromkeys(name for matches in chosen for name in matches)
    if arguments.gpu_cost:
        from bench import gpu_cost  # It needs the `test` extra.

        return gpu_cost.main({name: cases[name] for name in names}, arguments.seed, arguments.compile, arguments.save)

    saved = {}
    for device in devices(arguments.device):
        measurements = []
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                setting = Setting(device, tuple(arguments.peers), arguments.seed, Path(folder))
                case = cases[name](setting)
                measurements.append(m := measure(name, case, setting, arguments.repeats, arguments.patience))
                if arguments.kernels:
                    print(f"\n{name} on {device}\n\n{kernel_table(case.ours, setting, arguments.repeats)}\n")
                del case
            print(
                f"{name} on {device}, ms: {in_milliseconds(m.seconds)}\n  stages: {in_milliseconds(m.stages)}",
                file=sys.stderr,
            )
        print(f"\n{describe(setting)}\n\n{table(measurements)}", flush=True)
        saved[describe(setting)] = [dataclasses.asdict(m) for m in measurements]
    if arguments.save:
        arguments.save.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()

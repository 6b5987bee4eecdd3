"""Checks gpucoco on this machine's GPU, in under eight minutes and with no network.

It installs the wheels and this source tree into a temporary folder, runs the GPU tests, three compute-sanitizer tools
and the benchmark, and prints a table. The exit status is 0 only if every check ran and passed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS, TEST_SECONDS = 470, 170
BENCHMARKS = {
    "benchmark": [
        "--device=cuda",
        "evaluate/rfdetr",
        "stream-16/rfdetr",
        "masks/dense",
        "metric/rfdetr",
        "compare/coco",
    ],
    "kernels": ["--device=cuda", "--kernels", "evaluate/rfdetr", "--peers"],
    "host input": ["from-host/*"],
}
NAME_THE_GPU = (
    "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode(), 'with CuPy', cupy.__version__)"
)
TIME_THE_FIRST_CALL = """
import time, cupy, gpucoco
from gpucoco import synthetic
shape = synthetic.Shape(100, 80, 7.3, 100)
objects, found = synthetic.generate(shape)
dataset = gpucoco.Dataset.load(synthetic.as_annotation_file(shape, objects, found))
detections = synthetic.as_detections({name: cupy.asarray(column) for name, column in found.items()})
start = time.perf_counter()
gpucoco.evaluate(dataset, detections)
print(f"{time.perf_counter() - start:.2f} s")
"""


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


class Runner:
    def __init__(self, folder, logs):
        self.site, self.logs, self.deadline = folder / "site", logs, time.monotonic() + TOTAL_SECONDS
        path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {
            "PYTHONPATH": path,
            "CUPY_CACHE_DIR": str(folder / "cache"),
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, name, *command, limit=TOTAL_SECONDS):
        start, log = time.monotonic(), self.logs / f"{name.replace(' ', '-')}.log"
        with log.open("w") as output:
            try:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=self.environment, stdout=output, stderr=output, start_new_session=True
                )
            except FileNotFoundError:
                return Outcome(name, "NOT RUN", 0, f"{command[0]} is not on the PATH")
            try:
                verdict = "FAILED" if process.wait(min(limit, self.deadline - start)) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        return Outcome(name, verdict, time.monotonic() - start, log.read_text(errors="replace").strip())


def preparations(runner, wheels):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", runner.site]
    if wheels:
        yield runner.run("install wheels", *pip, *wheels)
    yield runner.run("find the GPU", sys.executable, "-c", NAME_THE_GPU)
    yield runner.run("build", *pip, "--no-build-isolation", ROOT)


def checks(runner):
    for name in ("first call cold", "first call cached"):
        yield runner.run(name, sys.executable, "-c", TIME_THE_FIRST_CALL)
    pytest = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", "--require-gpu", "-m"]
    jobs = {"tests": [*pytest, "gpu and not whole_gpu"]}
    for tool in ("memcheck", "racecheck", "initcheck"):
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        jobs[tool] = [*sanitizer, *pytest, "gpu and kernels", "--unpooled", "-k", "not torch"]
    with ThreadPoolExecutor(len(jobs)) as pool:
        yield from pool.map(lambda name: runner.run(name, *jobs[name], limit=TEST_SECONDS), jobs)
    yield runner.run("full memory", *pytest, "whole_gpu", limit=45)
    for name, cases in BENCHMARKS.items():
        yield runner.run(name, sys.executable, "-m", "bench", "--repeats=5", "--patience=2", *cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder of the wheels that this Python lacks; it may be empty")
    parser.add_argument("--logs", type=Path, default=Path("gpu-logs"), help="where each step's output goes")
    arguments = parser.parse_args()
    if not arguments.wheels.is_dir():
        parser.error(f"{arguments.wheels} is not a folder")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    outcomes = []

    def record(outcome):
        outcomes.append(outcome)
        last_line = outcome.output.rpartition("\n")[2][:100]
        print(f"{outcome.name:<18} {outcome.verdict:<9} {outcome.seconds:4.0f} s  {last_line}", flush=True)
        return outcome.verdict == "passed"

    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), arguments.logs)
        if all(map(record, preparations(runner, sorted(arguments.wheels.resolve().glob("*.whl"))))):
            for outcome in checks(runner):
                record(outcome)
    reports = "\n".join(outcome.output for outcome in outcomes if outcome.name in BENCHMARKS)
    print(*(line for line in reports.splitlines() if line.startswith("|") or " threads; " in line), sep="\n")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

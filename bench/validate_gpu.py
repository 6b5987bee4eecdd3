"""Checks gpucoco on this machine's GPU, in under nine minutes and with no network.

It installs the wheels and this source tree into a temporary folder, and then runs the tests, the benchmark and
compute-sanitizer. The most valuable steps come first, and each is printed and saved as it ends, so a run that is cut
short keeps what it has. The exit status is 0 only if every step ran and passed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NAME_THE_GPU = (
    "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode(), 'with CuPy', cupy.__version__)"
)
TIME_THE_FIRST_CALL = """
import os, sys, time
os.environ["CUPY_CACHE_DIR"] = sys.argv[1]
import cupy, gpucoco
from gpucoco import synthetic
shape = synthetic.Shape(100, 80, 7.3, 100)
objects, found = synthetic.generate(shape)
dataset = gpucoco.Dataset.load(synthetic.as_annotation_file(shape, objects, found))
detections = synthetic.as_detections({name: cupy.asarray(column) for name, column in found.items()})
start = time.perf_counter()
gpucoco.evaluate(dataset, detections)
print(f"{time.perf_counter() - start:.2f} s")
"""
TRAINING_TESTS = ("tests/test_examples.py", "tests/test_distributed.py", "tests/test_coco_evaluator.py")


class Step(NamedTuple):
    name: str
    arguments: list  # These follow `python`.
    seconds: float = 120  # The step is stopped after this long.
    under: tuple = ()  # This is a program that runs `python`.
    needs_card: bool = False  # It computes with torch on the GPU, which cannot be emulated.


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def preparations(site, wheels):
    pip = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site]
    if wheels:
        yield Step("install wheels", [*pip, *wheels])
    yield Step("find the GPU", ["-c", NAME_THE_GPU])
    yield Step("build", [*pip, "--no-build-isolation", ROOT])


def checks(folder, emulated):
    """Lists of steps that run at the same time. A step that is timed, or that fills the GPU, runs alone."""
    marker, option = ("emulated", "--emulate") if emulated else ("gpu", "--require-gpu")

    def tests(selection, *rest):
        pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", option]
        pytest.append("--continue-on-collection-errors")  # A missing oracle fails the step, but stops no other test.
        return [*pytest, "-m", f"{marker} and {selection}", *rest]

    def benchmark(*arguments):
        return ["-m", "bench", f"--repeats={1 if emulated else 5}", "--patience=2", *arguments]

    def sanitized(tool):
        # The kernels have no shared memory, which is all that racecheck looks at. The emulated GPU finds their races.
        sanitizer = () if emulated else ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")
        selection = tests("kernels", "--unpooled", "--one-case-each", "-k", "not torch and not fuzz")
        return Step(tool, selection, 200, sanitizer)

    others = [f"--ignore={file}" for file in TRAINING_TESTS]
    yield [
        Step("doctor", ["-m", "gpucoco", "doctor", "--device=cuda"]),
        Step("kernel tests", tests("kernels", *others), 150),
        Step("other tests", tests("not kernels and not whole_gpu", *others), 150),
    ]
    yield [Step("headline", benchmark("--device=cuda", "evaluate/rfdetr"))]
    yield [Step("streaming", benchmark("--device=cuda", "stream-16/rfdetr", "stream-16-deferred/rfdetr"))]
    yield [Step("dense masks", benchmark("--device=cuda", "masks/dense"))]
    yield [Step("each kernel", benchmark("--device=cuda", "--kernels", "evaluate/rfdetr", "--peers"))]
    yield [
        sanitized("memcheck"),
        sanitized("initcheck"),
        Step("training", tests("not whole_gpu", *TRAINING_TESTS), 200),
    ]
    yield [Step("full memory", tests("whole_gpu"), 60, needs_card=True)]
    for name in ("first call cold", "first call cached"):
        yield [Step(name, ["-c", TIME_THE_FIRST_CALL, folder / "first call"])]
    yield [Step("metric", benchmark("--device=cuda", "metric/rfdetr"), needs_card=True)]
    yield [Step("bootstrap", benchmark("--device=cuda", "compare/small" if emulated else "compare/coco"))]
    yield [Step("host input", benchmark("from-host/*"))]


class Runner:
    def __init__(self, folder, seconds, emulated):
        self.folder = folder
        self.emulated = emulated
        self.deadline = time.monotonic() + seconds
        self.processes = []
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])),
            "CUPY_CACHE_DIR": str(folder / "cache"),
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, step):
        start = time.monotonic()
        if self.emulated and step.needs_card:
            return Outcome(step.name, "needs a card", 0, "")
        if start >= self.deadline:
            return Outcome(step.name, "NOT RUN", 0, "no time was left")
        launcher = ["-m", "tests.emulated_gpu"] if self.emulated and "pip" not in step.arguments else []
        command = [*step.under, sys.executable, *launcher, *step.arguments]
        log = self.folder / f"{step.name}.log"
        with log.open("w") as output:
            try:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=self.environment, stdout=output, stderr=output, start_new_session=True
                )
            except FileNotFoundError:
                return Outcome(step.name, "NOT RUN", 0, f"{command[0]} is not on the PATH")
        self.processes.append(process)
        try:
            status = process.wait(min(self.deadline - start, step.seconds * (10 if self.emulated else 1)))
            verdict = "FAILED" if status else "rehearsed" if self.emulated else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            stop(process)
        return Outcome(step.name, verdict, time.monotonic() - start, log.read_text(errors="replace").strip())


def stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report(outcome, archive):
    """Prints a line for the step, with its tables or its failures, and saves all its output. Says whether it passed."""
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as logs:
        logs.writestr(f"{outcome.name.replace(' ', '-')}.log", outcome.output)
    lines = outcome.output.splitlines() or [""]
    tables = [line for line in lines if line.startswith("|") or " threads; " in line]
    failures = [line[:200] for line in lines if line.startswith(("FAILED", "ERROR"))][:10]
    last_line = "" if tables and outcome.verdict.islower() else lines[-1][:100]
    print(f"{outcome.name:<18} {outcome.verdict:<12} {outcome.seconds:4.0f} s  {last_line}", flush=True)
    for line in tables + failures:
        print(f"    {line}", flush=True)
    return outcome.verdict.islower()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder of the wheels that this Python lacks; it may be empty")
    parser.add_argument("--logs", type=Path, default=Path("gpu-logs.zip"), help="the archive of every step's output")
    parser.add_argument("--seconds", type=float, help="the limit on the whole run; default: 530")
    parser.add_argument("--emulated", action="store_true", help="rehearse on the emulated GPU; its times mean nothing")
    arguments = parser.parse_args()
    if not arguments.wheels.is_dir():
        parser.error(f"{arguments.wheels} is not a folder")
    zipfile.ZipFile(arguments.logs, "w").close()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(3) as pool:
        folder = Path(name)
        runner = Runner(folder, arguments.seconds or (3600 if arguments.emulated else 530), arguments.emulated)
        try:
            wheels = sorted(arguments.wheels.resolve().glob("*.whl"))
            for step in preparations(folder / "site", wheels):
                if not report(pool.submit(runner.run, step).result(), arguments.logs):
                    return 1
            outcomes = (
                outcome for steps in checks(folder, arguments.emulated) for outcome in pool.map(runner.run, steps)
            )
            passes = [report(outcome, arguments.logs) for outcome in outcomes]
            return int(not all(passes))
        finally:
            for process in runner.processes:
                stop(process)


if __name__ == "__main__":
    sys.exit(main())

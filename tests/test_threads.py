"""The CPU's threads: results do not depend on them, their number is respected, and they survive a fork."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpucoco
from gpucoco import synthetic
from tests.oracle import assert_matches_reference, assert_same_summary, reference

SHAPE = synthetic.Shape(images=700, categories=3, objects_per_image=2, detections_per_image=100, score_decimals=3)
OBJECTS, FOUND = synthetic.generate(SHAPE)
TRUTH = synthetic.as_annotation_file(SHAPE, OBJECTS, FOUND)


def evaluate(dataset=TRUTH):
    return gpucoco.evaluate(dataset, synthetic.as_detections(FOUND))


def test_any_number_of_threads_gives_the_references_bits(monkeypatch):
    expected = reference(TRUTH, synthetic.as_records(FOUND))
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("GPUCOCO_NUM_THREADS", threads)
        assert_matches_reference(evaluate(), expected)
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "0")
    with pytest.raises(gpucoco.InvalidConfig, match="GPUCOCO_NUM_THREADS"):
        evaluate()


def test_evaluators_on_several_threads_share_a_dataset():
    with ThreadPoolExecutor(4) as pool:
        summaries = list(pool.map(evaluate, [gpucoco.Dataset.load(TRUTH)] * 8))
    for summary in summaries:
        assert_same_summary(summary, summaries[0])


COUNT_THREADS = """
import os, sys
from tests.test_threads import evaluate

def threads_started():
    before = len(os.listdir("/proc/self/task"))
    stats = evaluate().stats.tolist()
    return len(os.listdir("/proc/self/task")) - before, stats

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
started, expected = threads_started()
assert started == 0
os.environ["GPUCOCO_NUM_THREADS"] = "3"
assert threads_started() == (2, expected)
if os.fork() == 0:
    os._exit(threads_started() != (2, expected))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_affinity_the_setting_and_fork():
    environment = {name: value for name, value in os.environ.items() if name != "GPUCOCO_NUM_THREADS"}
    run = subprocess.run(
        [sys.executable, "-c", COUNT_THREADS], cwd=Path(__file__).parents[1], env=environment, timeout=120
    )
    assert run.returncode == 0

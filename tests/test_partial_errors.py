"""Partials that were made with other parameters, and writing one without enough memory."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpucoco import Params, PartialError, StreamingEvaluator
from tests.untidy import FIRST, Files

TRUTH = Files("bbox").set("annotations", "ignore", 1, FIRST).truth


pytestmark = pytest.mark.filterwarnings("ignore:.*have ignore set")


def refusal(theirs, ours, truth=TRUTH):
    partial = StreamingEvaluator(truth, Params(**theirs)).snapshot_to_partial()
    with pytest.raises(PartialError) as error:
        StreamingEvaluator.from_partials(truth, Params(**ours), [partial])
    return str(error.value)


@pytest.mark.parametrize("truth", [TRUTH, None], ids=["dataset", "per batch"])
@pytest.mark.parametrize(
    ("name", "value", "iou_type"),
    [
        ("max_dets", [1, 10, 300], "bbox"),
        ("max_dets", [50], "keypoints"),
        ("iou_thresholds", [0.75], "bbox"),
        ("iou_thresholds", [0.31, 0.32, 0.33], "bbox"),
        ("iou_thresholds", np.linspace(0.5, 0.95, 10, dtype=np.float32), "bbox"),
        ("recall_thresholds", np.linspace(0, 1, 11), "bbox"),
        ("area_ranges", [(0, 1e10)], "bbox"),
        ("use_cats", False, "bbox"),
        ("honor_ignore", True, "bbox"),
        ("detection_area", "box", "segm"),
        ("dilation_ratio", 0.01, "boundary"),
    ],
)
def test_the_parameter_is_named_whichever_side_changed_it(name, value, iou_type, truth):
    default = {"iou_type": iou_type}
    changed = default | {name: value}
    for message in (refusal(changed, default, truth), refusal(default, changed, truth)):
        assert name in message
        assert "compare its" not in message


@pytest.mark.parametrize("name", ["image_ids", "category_ids"])
def test_a_selection_is_named(name):
    assert f"its {name} differ" in refusal({name: [1, 2]}, {})


def test_several_forgotten_parameters_are_named_with_their_values():
    message = refusal({}, {"max_dets": [7], "use_cats": False})
    assert "it has max_dets=[1, 10, 100] and use_cats=True, and this evaluation has max_dets=[7] and use" in message


def test_a_value_that_cannot_be_guessed_is_among_those_to_compare():
    message = refusal({"iou_type": "keypoints", "sigmas": [0.123] * 17}, {"iou_type": "keypoints"})
    assert "sigmas" in message.partition("compare its")[2]


def test_a_pickle_is_named():
    with pytest.raises(PartialError, match="it is a Python pickle"):
        StreamingEvaluator.from_partials(None, None, [pickle.dumps(TRUTH)])


WITHOUT_MEMORY = """
import resource
import numpy as np
import gpucoco

rows = 200_000
evaluator = gpucoco.StreamingEvaluator({"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": []})
evaluator.update(np.ones((rows, 7)))
expected = evaluator.snapshot_to_partial()
unlimited = resource.getrlimit(resource.RLIMIT_AS)
failures = 0
for spare in range(1 << 20, 1 << 30, 1 << 20):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, unlimited[1]))
    try:
        partial = evaluator.snapshot_to_partial()
        break
    except MemoryError:
        failures += 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
assert failures and partial == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_writing_without_enough_memory_raises_and_loses_nothing():
    # With a fixed threshold the allocator gives large blocks back, so that the limit applies to them again.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "GPUCOCO_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WITHOUT_MEMORY]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

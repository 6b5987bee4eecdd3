"""How much of a whole `model.val` gpucoco saves: `python -m bench.ultralytics_share`, in Ultralytics' environment.

The nano model of each task runs on blank images of 640 by 480. Having no weights, it finds nothing, so its output is
replaced before post-processing, by one with 300 candidates for each image. Times are the CPU time of the one
thread that validates. Arguments name the tasks; all by default.
"""

import collections
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ.update(GPUCOCO_NUM_THREADS="1", YOLO_VERBOSE="false")

import torch
from tabulate import tabulate

from gpucoco.synthetic import Shape
from tests.frameworks import replayed
from tests.frameworks.ultralytics import loop
from tests.frameworks.ultralytics.test_ultralytics import new_model

IMAGES = 128
NANO = {"detect": "yolo11n.yaml", "segment": "yolo11n-seg.yaml", "pose": "yolo11n-pose.yaml", "obb": "yolo11n-obb.yaml"}
HOOKS = "postprocess", "update_metrics", "gather_stats", "get_stats"


def replaced(task, outputs, batch, preds):
    """The head's output [B, 4 + classes + further values, anchors], and for masks the prototypes."""
    like = outputs[0][0] if task == "segment" else outputs[0]
    raw = torch.zeros_like(like)
    height, width = batch["img"].shape[2:]
    for own, file, (_, pad) in zip(raw, batch["im_file"], batch["ratio_pad"], strict=True):
        pred = preds[int(Path(file).stem)]
        boxes = pred["boxes"] * replayed.SIZE + torch.tensor([*pad, *pad])
        rows = own.T[: len(boxes)]
        rows[:, :4] = loop.turned(boxes)[:, :4] if task == "obb" else replayed.centred(boxes)
        rows[torch.arange(len(boxes)), 4 + pred["labels"]] = pred["scores"].float()
        further = rows[:, 4 + loop.CLASSES :]
        if task == "segment":
            fractions = boxes / torch.tensor([width, height] * 2)
            prototypes, further[:, :5] = loop.prototypes_and_coefficients(fractions, height // 4, width // 4)
            outputs[0][1][:, :5] = prototypes
        if task == "pose":
            further[:] = torch.nn.functional.pad(loop.keypoints(boxes, 17), (0, 1), value=1).flatten(1)
        if task == "obb":
            further[:] = loop.turned(boxes)[:, 4:]
    like.copy_(raw)
    return outputs


def measure(task, validator, preds, data, **options):
    """The results, and the seconds in each hook and in the "whole", which leaves the replacing out."""
    seconds = collections.Counter()

    def timed(name, function):
        def run(*args, **kwargs):
            start = time.thread_time()
            result = function(*args, **kwargs)
            seconds[name] += time.thread_time() - start
            return result

        return run

    hooks = {name: timed(name, getattr(validator, name)) for name in HOOKS}

    class Timed(type("Hooks", (validator,), hooks)):
        def preprocess(self, batch):
            self.batch = super().preprocess(batch)
            return self.batch

        def postprocess(self, outputs):
            return super().postprocess(timed("replacing", replaced)(task, outputs, self.batch, preds))

    settings = loop.COMMON | {"data": data, "project": Path(data).parent, "imgsz": 640, "batch": 16} | options
    results = timed("whole", new_model(task).val)(validator=Timed, **settings)
    seconds["whole"] -= seconds["replacing"]
    return results, seconds


def compared(task, preds, data, plots):
    (expected, stock), (results, ours) = (
        measure(task, validator, preds, data, plots=plots) for validator in loop.classes(task, "Validator")
    )
    difference = max(abs(results.results_dict[key] - value) for key, value in expected.results_dict.items())
    before, after = (sum(seconds[name] for name in HOOKS) for seconds in (stock, ours))
    shares = 1 - after / before, (before - after) / stock["whole"]
    return [task, plots, stock["whole"], before, after, *(f"{s:.1%}" for s in shares), expected.fitness, difference]


def main():
    torch.set_num_threads(1)
    rows = []
    for task in sys.argv[1:] or loop.NAMES:
        classes = {"pose": 1, "obb": 15}.get(task, 80)
        preds, target = replayed.images(Shape(IMAGES, classes, 7.3, 300))
        names = {"CLASSES": classes, "CLASS_NAMES": [f"class {label}" for label in range(classes)]}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.multiple(loop, MODELS=NANO, TARGET=target, WIDTH=640, HEIGHT=480, **names),
        ):
            data = loop.write_dataset(Path(folder), task)
            measure(
                task, loop.classes(task, "Validator")[1], preds, data, plots=True, fraction=[1, 4]
            )  # for the imports
            rows += [compared(task, preds, data, plots) for plots in (False, True)]
    headers = "task", "plots", "whole, s", "from the output, s", "with gpucoco, s", "saved of that", "of the whole"
    print(tabulate(rows, [*headers, "fitness", "figures differ by"], floatfmt=".3g"))


if __name__ == "__main__":
    main()

"""The evaluator's time inside detectron2's and mmdetection's own validation loops, for the cases `in-NAME/*`.

A model replays 100 detections on each 640 x 480 image, one image at a time, which is both frameworks' default. Only
the evaluator's own calls are timed. That includes its constructor in detectron2, which makes one for each validation.
"""

import functools
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from bench.cases.masks import scene
from bench.harness import SelfTimed
from gpucoco import synthetic
from gpucoco.compat import mask


class Predictions:
    """Each image's tensors. Dense masks are decoded on demand, since all of them would fill the memory."""

    def __init__(self, made, with_masks):
        self.made = made
        self.with_masks = with_masks
        self.rows = {int(made.results["image_id"][rows.start]): rows for rows in made.images()}

    def __getitem__(self, id):
        rows = self.rows[id]
        boxes = self.made.results["bbox"][rows].astype(np.float32)
        entry = {
            "labels": self.made.results["category_id"][rows] - 1,
            "scores": self.made.results["score"][rows].astype(np.float32),
            "boxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        }
        if self.with_masks:
            entry["masks"] = np.ascontiguousarray(mask.decode(self.made.rles[rows]).transpose(2, 0, 1)).view(bool)
        return {key: torch.from_numpy(value) for key, value in entry.items()}


class Clock:
    """Adds up the seconds of the calls that it wraps."""

    def __init__(self):
        self.seconds = 0

    def timed(self, function):
        @functools.wraps(function, updated=())
        def run(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return run

    def watch(self, evaluator):
        evaluator.process = self.timed(evaluator.process)
        evaluator.evaluate = self.timed(evaluator.evaluate)
        return evaluator


def detectron2(truth, predictions, folder, protocol, ours, clock):
    from tests.frameworks.detectron2 import loop

    name = loop.register(truth, folder, lvis=protocol == "LVIS")
    evaluator = clock.timed(getattr(loop.ours if ours else loop.evaluation, f"{protocol}Evaluator"))(name)
    return [figures["AP"] for figures in loop.validate(name, predictions, clock.watch(evaluator)).values()]


def mmdetection(truth, predictions, folder, protocol, ours, clock):
    from tests.frameworks.mmdetection import loop

    kind = "Gpu" * ours + ("LVISMetric" if protocol == "LVIS" else "CocoMetric")
    metrics = ["bbox", "segm"] if predictions.with_masks else ["bbox"]
    runner = loop.runner(truth, predictions, folder, {"type": kind, "metric": metrics})
    clock.watch(runner.val_evaluator.metrics[0])
    return list(runner.val().values())


def workload(images, protocol, seed):
    categories = 1203 if protocol == "LVIS" else 80
    made = scene(synthetic.Shape(images, categories, 7.3, 100), seed)
    for image in made.truth["images"]:
        image.update(file_name="none.jpg", coco_url="none.jpg")
        if protocol == "LVIS":
            image.update(neg_category_ids=[], not_exhaustive_category_ids=[])
    if protocol == "LVIS":
        for category in made.truth["categories"]:
            category["frequency"] = "rcf"[category["id"] % 3]
        made.truth["annotations"] = [each for each in made.truth["annotations"] if not each["iscrowd"]]
    return made


def jobs(framework, protocol, with_masks, images, seed):
    """Ours and the stock one."""
    validate = {"detectron2": detectron2, "mmdetection": mmdetection}[framework]
    made = workload(images, protocol, seed)

    def run(ours):
        clock = Clock()
        # The lvis package was written for NumPy 1.
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(np, "float", float, create=True):
            figures = validate(made.truth, Predictions(made, with_masks), Path(folder), protocol, ours, clock)
        return SelfTimed(clock.seconds, figures)

    return lambda: run(ours=True), lambda: run(ours=False)

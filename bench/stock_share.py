"""How much of detectron2's and mmdetection's evaluator time is gone, measured inside their own validation loops.

Run it with the framework's environment: `build/frameworks/NAME/bin/python -m bench.stock_share NAME`.
A model replays 100 detections on each 640 x 480 image, one image at a time, which is both frameworks' default. Only
the evaluator's own calls are timed. That includes its constructor in detectron2, which makes one for each validation.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from bench.cases.masks import scene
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
    """Adds up the wall-clock and CPU seconds of the calls that it wraps."""

    def __init__(self):
        self.seconds = np.zeros(2)

    def timed(self, function):
        def run(*args, **kwargs):
            start = np.array([time.perf_counter(), time.process_time()])
            result = function(*args, **kwargs)
            self.seconds += np.array([time.perf_counter(), time.process_time()]) - start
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


def workload(images, protocol):
    categories = 1203 if protocol == "LVIS" else 80
    made = scene(synthetic.Shape(images, categories, 7.3, 100), seed=0)
    for image in made.truth["images"]:
        image.update(file_name="none.jpg", coco_url="none.jpg")
        if protocol == "LVIS":
            image.update(neg_category_ids=[], not_exhaustive_category_ids=[])
    if protocol == "LVIS":
        for category in made.truth["categories"]:
            category["frequency"] = "rcf"[category["id"] % 3]
        made.truth["annotations"] = [each for each in made.truth["annotations"] if not each["iscrowd"]]
    return made


def main():
    frameworks = {"detectron2": detectron2, "mmdetection": mmdetection}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("--images", type=int, default=1000, help="for boxes; masks and LVIS take a fraction")
    arguments = parser.parse_args()
    np.float = float  # The lvis package was written for NumPy 1.
    cases = [("COCO", False, 1, 0.9), ("COCO", True, 10, 0.75), ("LVIS", False, 4, 0.9)]
    for protocol, with_masks, divisor, target in cases:
        made = workload(arguments.images // divisor, protocol)
        clocks = {"gpucoco": Clock(), "stock": Clock()}
        figures = []
        for name, clock in clocks.items():
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                given = made.truth, Predictions(made, with_masks), Path(folder), protocol
                figures.append(frameworks[arguments.framework](*given, name == "gpucoco", clock))
        np.testing.assert_allclose(*figures, rtol=0, atol=1e-9)
        wall, cpu = 1 - clocks["gpucoco"].seconds / clocks["stock"].seconds
        print(
            f"{protocol} {'boxes and masks' if with_masks else 'boxes'}, {len(made.truth['images'])} images: "
            f"{clocks['stock'].seconds[0]:.2f} s to {clocks['gpucoco'].seconds[0]:.2f} s; "
            f"{wall:.1%} of the time is gone ({cpu:.1%} of the CPU time; target {target:.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()

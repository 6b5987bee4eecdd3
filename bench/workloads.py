"""The named box workloads."""

import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path

import msgspec
import numpy as np

import gpucoco
from bench import real
from gpucoco import synthetic
from gpucoco.synthetic import Shape

COCO = Shape(5_000, 80, 7.3, 100)


def _rows_at_random(truth, results, rng):
    order = rng.permutation(len(results["score"]))
    return {name: column[order] for name, column in results.items()}


def _images_at_random(truth, results, rng):
    order = rng.permutation(np.arange(len(results["score"])).reshape(COCO.images, -1)).ravel()
    return {name: column[order] for name, column in results.items()}


def _float64(truth, results, rng):
    return results | {name: results[name] * rng.uniform(0.999, 1, results[name].shape) for name in ("score", "bbox")}


def _on_the_objects(truth, results, rng):
    """Nine detections in ten lie closely on an object of their own."""
    kept = np.isin(truth["image_id"], results["image_id"])
    boxes, count = truth["bbox"][kept], int(kept.sum())
    error = np.where(rng.random((count, 1)) < 0.9, 0.03, 1) * rng.normal(size=(count, 2))
    return {
        "image_id": truth["image_id"][kept],
        "category_id": truth["category_id"][kept],
        "bbox": np.hstack([boxes[:, :2] + error * boxes[:, 2:], boxes[:, 2:]]).astype(np.float32),
        "score": rng.random(count, np.float32),
    }


# name: (shape, a change to the generated detections)
WORKLOADS = {
    "small": (Shape(100, 80, 7.3, 100), None),
    "coco": (COCO, None),
    "rfdetr": (Shape(5_000, 80, 7.3, 300), None),
    "ties": (Shape(1_000, 80, 7.3, 100, score_decimals=2), None),
    "dense": (Shape(1_000, 1, 150.0, 400, typical_side=25.0), None),
    "many-classes": (Shape(20_000, 1_203, 12.0, 300), None),
    "ten-times": (Shape(50_000, 80, 7.3, 300), None),
    "one-class": (Shape(5_000, 1, 7.3, 100), None),
    "5000-classes": (Shape(2_000, 5_000, 12.0, 100), None),
    "equal-scores": (COCO, lambda truth, results, rng: results | {"score": np.ones_like(results["score"])}),
    "unsorted": (COCO, _rows_at_random),
    "shuffled-images": (COCO, _images_at_random),
    "float64": (COCO, _float64),
    "one-image": (Shape(1, 1, 500.0, 100_000, typical_side=12.0), None),
    "mostly-matching": (Shape(5_000, 80, 60.0, 100), _on_the_objects),
}
# name: (folder of public data, images). The detections are DETR's, 10 to 100 for an image.
TILED = {"real-detr-small": ("voc_100_detr", 100), "real-detr": ("voc_100_detr", 5_000)}
NAMES = (*WORKLOADS, *TILED)


def image_rows(image_ids, size=1):
    """A slice for each `size` images, of rows that are grouped by image."""
    starts = np.flatnonzero(np.diff(image_ids, prepend=-1))[::size].tolist()
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(image_ids)])))


def as_json(value):
    """The text of `json.dumps`, but for the spelling of exponents, in a fraction of its time."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0)


def write_results(columns, path):
    """A float32 takes up to 17 digits, as it does after `tolist`."""
    step = 100_000
    with path.open("wb") as file:
        for at in range(0, len(columns["score"]), step):
            records = synthetic.as_records({name: column[at : at + step] for name, column in columns.items()})
            file.write((b", " if at else b"[") + as_json(records)[1:-1])
        file.write(b"]")
    return path


@dataclasses.dataclass
class Workload:
    shape: Shape
    objects: dict  # columns under COCO's field names
    results: dict  # likewise
    truth: dict  # as an annotation file holds it
    caps: list

    @property
    def params(self):
        return gpucoco.Params(max_dets=self.caps)

    @functools.cached_property
    def _folder(self):
        return tempfile.TemporaryDirectory()

    @functools.cached_property
    def results_file(self):
        """It is written once for all cases, and is removed with the workload."""
        return write_results(self.results, Path(self._folder.name) / "dt.json")

    def rows(self):
        """pycocotools' [N, 7], float64."""
        return np.column_stack([self.results[name] for name in ("image_id", "bbox", "score", "category_id")])


def _tiled(source, images, seed):
    truth, records = real.tiled(source, images, seed)
    objects = real.columns(truth["annotations"], "bbox")
    shape = Shape(images, len(truth["categories"]), len(truth["annotations"]) / images, 100)
    return Workload(shape, objects, real.columns(records, "bbox", "score"), truth, caps=[1, 10, 100])


@functools.lru_cache(maxsize=1)
def workload(name, seed=0):
    if name in TILED:
        return _tiled(*TILED[name], seed)
    shape, change = WORKLOADS[name]
    objects, results = synthetic.generate(shape, seed)
    truth = synthetic.as_annotation_file(shape, objects, results)
    results = change(objects, results, np.random.default_rng(seed)) if change else results
    return Workload(shape, objects, results, truth, caps=[1, 10, shape.detections_per_image])

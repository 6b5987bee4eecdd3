"""For making the same calls on pycocotools and on `compat`, and comparing all that they leave behind."""

import copy
from types import SimpleNamespace

import numpy as np
from pycocotools import coco, cocoeval, mask

from gpucoco import compat
from tests.oracle import assert_same_bits
from tests.scenes import scene
from tests.test_keypoints import figures

OURS = compat
THEIRS = SimpleNamespace(COCO=coco.COCO, COCOeval=cocoeval.COCOeval, Params=cocoeval.Params)


def _wedge(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width, y + height, x + width / 3, y + height]]


def masked(seed, boxes=False, **shape):
    """A box scene with a wedge in each box: polygons for objects, and RLE for crowds and results."""
    truth, results = scene(seed, **shape)

    def rle(record):
        encoded = mask.frPyObjects(_wedge(record["bbox"]), 240, 320)[0]
        return encoded | {"counts": encoded["counts"].decode()}

    for annotation in truth["annotations"]:
        annotation["segmentation"] = rle(annotation) if annotation["iscrowd"] else _wedge(annotation["bbox"])
    return truth, [{k: v for k, v in r.items() if boxes or k != "bbox"} | {"segmentation": rle(r)} for r in results]


# What the results hold: (a scene from a seed, the IoU types that it can be scored by)
KINDS = {
    "boxes": (lambda seed: (masked(seed)[0], scene(seed)[1]), ["bbox", "segm"]),
    "masks": (masked, ["bbox", "segm"]),
    "both": (lambda seed: masked(seed, boxes=True), ["segm"]),
    "keypoints": (figures, ["bbox", "keypoints"]),
}


def opened(api, truth):
    truth_object = api.COCO()
    truth_object.dataset = copy.deepcopy(truth)
    truth_object.createIndex()
    return truth_object


def finished(run, evaluate=True):
    if evaluate:
        run.evaluate()
    run.accumulate()
    run.summarize()
    return run


def assert_same_results(ours, theirs):
    assert_same_bits(ours.stats, theirs.stats)
    assert ours.eval.keys() == theirs.eval.keys()
    assert ours.eval["counts"] == theirs.eval["counts"]
    for name in ("precision", "recall", "scores"):
        assert_same_bits(ours.eval[name], theirs.eval[name])


def assert_same_cells(ours, theirs):
    assert list(ours.ious) == list(theirs.ious)
    ulps = 4 if theirs.params.iouType == "keypoints" else 0
    for cell, expected in theirs.ious.items():
        np.testing.assert_allclose(ours.ious[cell], expected, rtol=ulps * 2.0**-52, atol=1e-300)
    for entry, expected in zip(ours.evalImgs, theirs.evalImgs, strict=True):
        plain = [e and {key: np.asarray(value).tolist() for key, value in e.items()} for e in (entry, expected)]
        assert plain[0] == plain[1]

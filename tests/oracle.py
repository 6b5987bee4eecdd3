"""pycocotools as the oracle, and bit-for-bit comparison with it."""

import contextlib
import copy
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpucoco


def load_coco(truth):
    coco = COCO()
    coco.dataset = {"info": {}, **copy.deepcopy(truth)}
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


def reference(truth, results, params=None):
    """An accumulated COCOeval with the same parameters; summarized too, where it can be. `printed` is its output."""
    params = params or gpucoco.Params()
    with contextlib.redirect_stdout(io.StringIO()):
        coco = load_coco(truth)
        run = COCOeval(coco, coco.loadRes(copy.deepcopy(results)) if len(results) else COCO(), params.iou_type)
        run.params.iouThrs, run.params.recThrs = np.array(params.iou_thresholds), np.array(params.recall_thresholds)
        run.params.areaRng, run.params.areaRngLbl = list(map(list, params.areas.values())), list(params.areas)
        run.params.maxDets, run.params.useCats = list(params.caps), int(params.use_cats)
        if params.image_ids is not None:
            run.params.imgIds = list(params.image_ids)
        if params.category_ids is not None:
            run.params.catIds = list(params.category_ids)
        if params.sigmas is not None:
            run.params.kpt_oks_sigmas = np.array(params.sigmas)
        run.evaluate()
        run.accumulate()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if len(params.caps) >= 3 or params.iou_type == "keypoints":
            run.summarize()
    run.printed = printed.getvalue()
    return run


def assert_same_bits(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs, np.float64)
    assert ours.dtype == np.float64
    assert ours.shape == theirs.shape
    if ours.tobytes() != theirs.tobytes():
        np.testing.assert_array_equal(ours, theirs)
        raise AssertionError("equal as numbers, but not as bits")


def assert_matches_reference(summary, run):
    for name in ("recall", "precision", "scores"):
        assert_same_bits(getattr(summary, name), run.eval[name])
    if len(run.stats):
        corrected = int(run.stats[0] == -1 and 100 not in run.params.maxDets)  # tested on its own
        assert_same_bits(summary.stats[corrected:], run.stats[corrected:])


def assert_same_summary(ours, theirs):
    for name in ("stats", "recall", "precision", "scores"):
        assert_same_bits(getattr(ours, name), getattr(theirs, name))

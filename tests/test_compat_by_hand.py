"""Code that assigns `evalImgs`, or calls or overrides the steps of `evaluate`, gets the right figures or an error."""

import copy
import json
import pickle

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params, compat
from tests.compat_calls import KINDS, OURS, THEIRS, assert_same_cells, assert_same_results, finished, opened
from tests.oracle import reference
from tests.scenes import image_ids, on_images, scene

TRUTH, RESULTS = scene(5)


def step_by_step(run):
    """DETR's way: `evaluate`, spelled out from outside."""
    p = run.params
    run._prepare()
    measure = run.computeOks if p.iouType == "keypoints" else run.computeIoU
    run.ious = {(i, k): measure(i, k) for i in p.imgIds for k in p.catIds}
    entries = [run.evaluateImg(i, k, area, p.maxDets[-1]) for k in p.catIds for area in p.areaRng for i in p.imgIds]
    run._paramsEval = copy.deepcopy(p)
    return entries


def in_one_call(run):
    """torchvision's way."""
    run.evaluate()
    return run.evalImgs


def batch_by_batch(run, batches, results, evaluate):
    """A new cocoDt and imgIds for each batch; then the entries are merged and assigned."""
    blocks = []
    for ids in batches:
        found = on_images(results, ids)
        run.cocoDt = compat.COCO.loadRes(run.cocoGt, copy.deepcopy(found)) if found else compat.COCO()
        run.params.imgIds = list(np.unique(ids))
        blocks.append(np.asarray(evaluate(run)).reshape(-1, len(run.params.areaRng), len(ids)))
    ids, first = np.unique(np.concatenate([np.unique(ids) for ids in batches]), return_index=True)
    run.evalImgs = list(np.concatenate(pickle.loads(pickle.dumps(blocks)), axis=2)[..., first].flatten())
    run.params.imgIds = list(ids)


@pytest.mark.parametrize("evaluate", [in_one_call, step_by_step])
@pytest.mark.parametrize(("iou_type", "kind"), [("bbox", "boxes"), ("segm", "masks"), ("keypoints", "keypoints")])
def test_the_torchvision_pattern(iou_type, kind, evaluate, device, tmp_path):
    truth, results = KINDS[kind][0](4)
    (tmp_path / "gt.json").write_text(json.dumps(truth))
    ids = image_ids(truth)
    results = on_images(results, ids[1:])
    run = compat.COCOeval(copy.deepcopy(compat.COCO(tmp_path / "gt.json")), iouType=iou_type, device=device)
    batch_by_batch(run, [ids[:1], ids[1:3], ids[2:8]], results, evaluate)
    with pytest.raises(InvalidConfig, match="CocoEvaluator"):
        run.accumulate()
    run._paramsEval = copy.deepcopy(run.params)
    expected = reference(truth, results, Params(iou_type=iou_type, image_ids=ids[:8]))
    assert_same_results(finished(run, evaluate=False), expected)


def test_entries_made_by_pycocotools_or_changed_in_place():
    theirs = reference(TRUTH, RESULTS)
    ours = compat.COCOeval_faster(theirs.cocoGt, iouType="bbox")
    ours._evalImgs_cpp, ours._paramsEval = copy.deepcopy(theirs.evalImgs), theirs._paramsEval
    assert_same_results(finished(ours, evaluate=False), theirs)
    ours.cocoDt = theirs.cocoDt
    ours.evaluate()
    for run in (ours, theirs):
        for entry in filter(None, run.evalImgs):
            entry["dtIgnore"][:, :1] = True
    assert_same_results(finished(ours, evaluate=False), finished(theirs, evaluate=False))
    next(filter(None, ours.evalImgs))["dtScores"].append(0.1)
    with pytest.raises(InvalidConfig, match="each entry of evalImgs"):
        ours.accumulate()


def softer_iou(base):
    class Softer(base):
        def computeIoU(self, imgId, catId):
            return np.sqrt(super().computeIoU(imgId, catId))

    return Softer


def own_geometry(base):
    class ByWidth(base):
        """Its boxes have five numbers, as detectron2's rotated ones do."""

        def _prepare(self):
            super()._prepare()
            for records in (*self._gts.values(), *self._dts.values()):
                for record in records:
                    record["bbox"] = [*record["bbox"], 30.0]

        def computeIoU(self, imgId, catId):
            found = sorted(self._dts[imgId, catId], key=lambda record: -record["score"])
            widths = [[record["bbox"][2] for record in side] for side in (found, self._gts[imgId, catId])]
            return np.minimum.outer(*widths) / np.maximum.outer(*widths)

    return ByWidth


def more_ignored(base):
    class Lenient(base):
        def _prepare(self):
            super()._prepare()
            for records in self._gts.values():
                records[0]["ignore"] = 1

    return Lenient


def own_matching(base):
    return type("Own", (base,), {"evaluateImg": THEIRS.COCOeval.evaluateImg})


def edited_entries(base):
    class Edited(base):
        def evaluateImg(self, imgId, catId, aRng, maxDet):
            return super().evaluateImg(imgId, catId, aRng, maxDet) if imgId % 2 else None

    return Edited


@pytest.mark.parametrize(
    ("subclass", "use_cats"),
    [(softer_iou, 1), (softer_iou, 0), (own_geometry, 1), (more_ignored, 1), (own_matching, 1), (edited_entries, 1)],
)
def test_overridden_steps_are_honoured(subclass, use_cats):
    def calls(api):
        coco = opened(api, TRUTH)
        run = subclass(api.COCOeval)(coco, coco.loadRes(copy.deepcopy(RESULTS)), "bbox")
        run.params.useCats = use_cats
        return finished(run)

    ours, theirs = calls(OURS), calls(THEIRS)
    assert_same_results(ours, theirs)
    assert_same_cells(ours, theirs)


def test_a_step_replaced_on_the_object_is_honoured():
    coco = opened(OURS, TRUTH)
    run = compat.COCOeval(coco, coco.loadRes(RESULTS), "bbox")
    run.computeIoU = lambda *cell: np.zeros_like(compat.COCOeval.computeIoU(run, *cell))
    assert finished(run).stats[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda run, cell: setattr(run.params, "iouThrs", run.params.iouThrs * 0.99),
        lambda run, cell: [record.update(area=record["area"] + 1) for record in run._gts[cell]],
        lambda run, cell: run.ious.update({cell: np.multiply(run.ious[cell], 0.99)}),
    ],
    ids=["params", "annotations", "ious"],
)
def test_changes_between_cells_are_refused(change):
    class Changing(compat.COCOeval):
        def evaluateImg(self, imgId, catId, aRng, maxDet):
            change(self, (imgId, catId))
            return super().evaluateImg(imgId, catId, aRng, maxDet)

    coco = opened(OURS, TRUTH)
    with pytest.raises(InvalidConfig, match="StreamingEvaluator"):
        Changing(coco, coco.loadRes(RESULTS), "bbox").evaluate()

"""CrowdPose and COCO-WholeBody against xtcocotools."""

import contextlib
import copy
import io
import json
import sys
import warnings
from dataclasses import replace

import numpy as np
import pycocotools._mask
import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, InvalidConfig, Params, StreamingEvaluator, Targets
from gpucoco.cli import main
from gpucoco.compat import xtcoco
from tests.analysis_scenes import fed
from tests.oracle import assert_same_bits, assert_same_summary
from tests.scenes import column, image_ids
from tests.test_keypoints import figures

pytestmark = pytest.mark.kernels

CROWDPOSE = Params(protocol="crowdpose", iou_type="keypoints")
PARTS = {"keypoints": 17, "foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}
IOU_TYPES = {
    "wholebody": "keypoints_wholebody",
    "wholebody_body": "keypoints",
    **{f"wholebody_{part}": f"keypoints_{part}" for part in ("foot", "face", "lefthand", "righthand")},
}


@pytest.fixture
def xtcocotools(monkeypatch, tmp_path):
    """Runs it. Its compiled mask module needs NumPy 1, and poses never use that, so pycocotools' stands in."""
    package = pytest.importorskip("xtcocotools")
    monkeypatch.setitem(sys.modules, "xtcocotools._mask", pycocotools._mask)
    monkeypatch.setattr(package, "_mask", pycocotools._mask, raising=False)
    from xtcocotools.coco import COCO
    from xtcocotools.cocoeval import COCOeval

    def run(truth, results, iou_type, sigmas, use_area=True):
        (tmp_path / "oracle.json").write_text(json.dumps(truth))
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            coco = COCO(str(tmp_path / "oracle.json"))
            oracle = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), iou_type, np.array(sigmas), use_area)
            oracle.evaluate()
            oracle.accumulate()
            arrays = oracle.eval
            oracle.summarize()
        return oracle.stats, arrays

    return run


def crowds(seed, boxes=False):
    """A fifth of the detections have no visible keypoint. Every level of crowding has images, some on its edge."""
    truth, results = figures(seed, 14, boxes)
    for number, image in enumerate(truth["images"]):
        image["crowdIndex"] = [0.1, 0.2, 0.8, 0, 0.5, 0.95][number % 6]
    category = truth["categories"][1]
    for record in (*truth["annotations"], *results):
        record["category_id"] = category["id"]
    for annotation in truth["annotations"][::2]:
        del annotation["area"]
    truth["annotations"][0]["id"] = 10_000
    return truth | {"categories": [category]}, results


def whole_bodies(seed, boxes=False):
    """Each part may be unlabelled, and may have a score of its own."""
    truth, results = figures(seed, 133, boxes=True)
    rng = np.random.default_rng(seed)
    pose = rng.random((133, 2))
    for record in (*truth["annotations"], *results):
        points = np.reshape(record["keypoints"], (133, 3))
        points[:, :2] = record["bbox"][:2] + pose * record["bbox"][2:] + rng.normal(0, 0.2, (133, 2))
        for field, part in zip(PARTS, np.split(points, np.cumsum([*PARTS.values()])[:-1]), strict=True):
            record[field] = (part * [1, 1, rng.random() > 0.2]).ravel().tolist()
    for result in results:
        if not boxes:
            del result["bbox"]
        for part in ("wholebody", "foot", "face", "lefthand", "righthand"):
            result |= {f"{part}_score": float(rng.integers(5) / 4)} if rng.random() < 0.7 else {}
    return truth, results


def check_arrays(summary, arrays):
    for name in ("precision", "recall"):
        assert_same_bits(getattr(summary, name), arrays[name])
    assert_same_bits(summary.scores[:, 1:], arrays["scores"][:, 1:])


@pytest.mark.parametrize("parity", ["corrected", "strict"])
@pytest.mark.parametrize("seed", range(4))
def test_crowdpose(xtcocotools, device, seed, parity):
    truth, results = crowds(seed, boxes=seed % 2)
    summary = gpucoco.evaluate(truth, results, CROWDPOSE, device=device, parity=parity)
    stats, arrays = xtcocotools(truth, results, "keypoints_crowd", CROWDPOSE.sigmas, use_area=False)
    assert list(summary.metrics) == ["AP", "AP50", "AP75", "AR", "AR50", "AR75", "AP_easy", "AP_medium", "AP_hard"]
    assert stats[0] > 0
    assert_same_bits(summary.stats[:6], stats[:6])
    assert_same_bits(summary.stats[6:].round(4), stats[6:])
    check_arrays(summary, arrays)


def test_crowd_levels_are_slices_on_every_route(device):
    truth, results = crowds(1)
    evaluator = fed(truth, results, replace(CROWDPOSE, retain_iou=True, error_analysis=True), "merged", device=device)
    assert_same_summary(evaluator.snapshot(), gpucoco.evaluate(truth, results, CROWDPOSE, device="cpu"))
    chosen = image_ids(truth)[:7]
    easy = [image["id"] for image in truth["images"][:7] if image["crowdIndex"] < 0.2]
    assert evaluator.snapshot(image_ids=chosen).metrics["AP_easy"] == evaluator.snapshot(image_ids=easy).metrics["AP"]
    assert "type=  easy" in str(evaluator.finalize())


def test_crowdpose_per_batch_has_no_levels(device):
    truth, results = crowds(2)
    for annotation in truth["annotations"]:
        annotation["num_keypoints"] = np.count_nonzero(annotation["keypoints"][2::3])

    def columns(records, **names):
        names |= {"image_ids": "image_id", "category_ids": "category_id"}
        points = column(records, "keypoints").reshape(-1, 14, 3)
        return {"keypoints": device.put(points), **{key: device.put(column(records, names[key])) for key in names}}

    evaluator = StreamingEvaluator(None, CROWDPOSE, device=device)
    evaluator.update(
        Detections(**columns(results, scores="score")),
        Targets(**columns(truth["annotations"], boxes="bbox", iscrowd="iscrowd"), box_format="xywh"),
    )
    expected = gpucoco.evaluate(truth, results, CROWDPOSE).stats
    assert evaluator.snapshot().stats.tolist() == [*expected[:6], -1, -1, -1]


@pytest.mark.parametrize("protocol", IOU_TYPES)
@pytest.mark.parametrize("seed", range(2))
def test_whole_body(xtcocotools, device, seed, protocol):
    truth, results = whole_bodies(seed, boxes=seed)
    params = Params(protocol=protocol, iou_type="keypoints")
    stats, arrays = xtcocotools(truth, results, IOU_TYPES[protocol], params.sigmas)
    given = (json.dumps(side).encode() if seed else side for side in (truth, results))
    summary = gpucoco.evaluate(*given, params, device=device)
    assert stats[0] > 0
    assert_same_bits(summary.stats, stats)
    check_arrays(summary, arrays)
    assert_same_summary(fed(truth, results, params, "merged", device=device).snapshot(), summary)


def test_a_whole_body_in_one_list_serves_for_each_part():
    truth, results = whole_bodies(1, boxes=True)

    def flat(record):
        joined = [number for field in PARTS for number in record[field]]
        return {name: value for name, value in record.items() if name not in PARTS} | {"keypoints": joined}

    for protocol in IOU_TYPES:
        params = Params(protocol=protocol, iou_type="keypoints")
        joined = truth | {"annotations": list(map(flat, truth["annotations"]))}, list(map(flat, results))
        assert_same_summary(gpucoco.evaluate(*joined, params), gpucoco.evaluate(truth, results, params))


def test_the_command_knows_that_poses_are_meant(tmp_path, capsys):
    truth, results = crowds(0)
    (tmp_path / "gt.json").write_text(json.dumps(truth))
    (tmp_path / "dt.json").write_text(json.dumps(results))
    main(["eval", str(tmp_path / "gt.json"), str(tmp_path / "dt.json"), "--protocol", "crowdpose", "--json"])
    assert json.loads(capsys.readouterr().out)["metrics"] == gpucoco.evaluate(truth, results, CROWDPOSE).metrics


def test_what_is_missing_is_named():
    with pytest.raises(InvalidConfig, match='iou_type="keypoints"'):
        Params(protocol="crowdpose", iou_type="bbox")
    with pytest.raises(InvalidAnnotation, match="crowdIndex is missing"):
        gpucoco.evaluate(*figures(0, 14), CROWDPOSE)
    with pytest.raises(InvalidConfig, match="face_kpts"):
        gpucoco.evaluate(*figures(0), Params(protocol="wholebody_face", iou_type="keypoints"))
    truth, results = whole_bodies(0)
    del results[3]["face_kpts"]
    with pytest.raises(InvalidAnnotation, match="record 3"):
        gpucoco.evaluate(truth, results, Params(protocol="wholebody_face", iou_type="keypoints"))


@pytest.mark.parametrize("given", ["records", "file", "records that were read"])
@pytest.mark.parametrize("seed", range(2))
def test_the_drop_in_class_leaves_out_poses_without_keypoints(xtcocotools, tmp_path, given, seed):
    truth, results = crowds(seed, boxes=seed % 2)
    stats, arrays = xtcocotools(truth, results, "keypoints_crowd", CROWDPOSE.sigmas, use_area=False)
    (tmp_path / "dt.json").write_text(json.dumps(results))
    coco = xtcoco.COCO(ann_data=truth)
    loaded = coco.loadRes(str(tmp_path / "dt.json") if given == "file" else copy.deepcopy(results))
    if given == "records that were read":
        assert len(loaded.anns) == len(results)
    run = xtcoco.COCOeval(coco, loaded, "keypoints_crowd", np.array(CROWDPOSE.sigmas), use_area=False)
    run.evaluate()
    scored = {id for entry in run.evalImgs if entry for id in entry["dtIds"]}
    run.accumulate()
    run.summarize()
    assert_same_bits(run.stats, stats)
    assert_same_bits(run.eval["precision"], arrays["precision"])
    assert len(results) > len(scored) > 0
    assert all(max(results[id - 1]["keypoints"][2::3]) > 0 for id in scored)

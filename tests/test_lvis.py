"""The LVIS protocol against the lvis package, bit for bit."""

import contextlib
import io
import json
import sys
import types

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator
from tests.mask_scenes import mask_scene
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import image_ids, on_images, scene

pytestmark = pytest.mark.kernels


def federated(seed, make_scene=scene):
    truth, results = make_scene(seed, categories=7, detections=40)
    rng = np.random.default_rng(seed)
    listed = [category["id"] for category in truth["categories"]]
    for place, category in enumerate(truth["categories"]):
        category["frequency"] = "rcf"[place % 3]
    for image in truth["images"]:
        present = {annotation["category_id"] for annotation in on_images(truth["annotations"], [image["id"]])}
        image["neg_category_ids"] = [id for id in listed if id not in present and rng.random() < 0.5]
        image["not_exhaustive_category_ids"] = [id for id in listed if rng.random() < 0.3]
    for annotation in truth["annotations"]:
        annotation["ignore"] = int(rng.random() < 0.1)
        annotation["area"] *= rng.random() > 0.1
    for result in results[::9]:
        if "bbox" in result:  # a mask scene has empty masks of its own
            result["bbox"][2] = 0
    return truth, results


@pytest.fixture
def lvis_reference(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))  # only for drawing, and it needs libGL
    lvis = pytest.importorskip("lvis")
    monkeypatch.setattr(np, "float", float, raising=False)

    def run(truth, results, params):
        (tmp_path / "gt.json").write_text(json.dumps(truth))
        (tmp_path / "dt.json").write_text(json.dumps(results))
        dataset, cap = lvis.LVIS(str(tmp_path / "gt.json")), params.max_dets[0]
        evaluation = lvis.LVISEval(dataset, lvis.LVISResults(dataset, str(tmp_path / "dt.json"), cap), params.iou_type)
        evaluation.params.max_dets = cap
        evaluation.params.img_ids = list(params.image_ids or evaluation.params.img_ids)
        evaluation.params.cat_ids = sorted(params.category_ids or evaluation.params.cat_ids)
        evaluation.run()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            evaluation.print_results()
        evaluation.printed = printed.getvalue()
        return evaluation

    return run


def assert_matches_lvis(summary, evaluation):
    assert_same_bits(summary.precision, evaluation.eval["precision"])
    assert_same_bits(summary.recall, evaluation.eval["recall"])
    assert_same_bits(summary.stats, list(evaluation.results.values()))
    assert f"{summary}\n" == evaluation.printed


@pytest.mark.parametrize("cap", [300, 11])
@pytest.mark.parametrize("seed", range(4))
def test_against_lvis(device, lvis_reference, seed, cap):
    truth, results = federated(seed)
    params = Params(max_dets=[cap])
    shards = [StreamingEvaluator(truth, params, device=device) for _ in range(2)]
    for number, id in enumerate(image_ids(truth)):
        shards[number % 2].update(on_images(results, [id]))
    merged = StreamingEvaluator.from_partials(truth, params, [s.finalize_to_partial() for s in shards], device=device)
    assert_matches_lvis(merged.snapshot(), lvis_reference(truth, results, params))


@pytest.mark.parametrize(("seed", "cap"), [(0, 300), (1, 300), (2, 11)])
def test_masks_against_lvis(device, lvis_reference, seed, cap):
    truth, results = federated(seed, mask_scene)
    params = Params(iou_type="segm", max_dets=[cap])
    assert_matches_lvis(gpucoco.evaluate(truth, results, params, device=device), lvis_reference(truth, results, params))


def test_other_categories_still_use_up_the_cap(device, lvis_reference):
    truth, results = federated(5)
    params = Params(
        max_dets=[9], category_ids=[c["id"] for c in truth["categories"][2:6]], image_ids=image_ids(truth)[1:]
    )
    assert_matches_lvis(gpucoco.evaluate(truth, results, params, device=device), lvis_reference(truth, results, params))


@pytest.mark.filterwarnings("ignore:.*have ignore set")
def test_protocol_can_be_named():
    truth, results = federated(0)
    assert_matches_reference(gpucoco.evaluate(truth, results, Params(protocol="coco")), reference(truth, results))
    with pytest.raises(InvalidConfig, match='protocol="coco"'):
        gpucoco.evaluate(truth, results, Params(max_dets=[1, 10, 100]))
    with pytest.raises(InvalidConfig, match="neg_category_ids"):
        gpucoco.evaluate(*scene(0), Params(protocol="lvis"))

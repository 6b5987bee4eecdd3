"""OKS against pycocotools: similarities within a few ULP, and the same results."""

import json

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidAnnotation, Params, StreamingEvaluator, Targets
from tests.oracle import assert_matches_reference, assert_same_summary, reference
from tests.scenes import column, image_ids, on_images, scene

pytestmark = pytest.mark.kernels


def figures(seed, joints=17, boxes=False):
    """A box scene with a skeleton in each box. Some objects have no labelled joint, or miscount theirs."""
    truth, results = scene(seed, categories=2, detections=30)
    rng = np.random.default_rng(seed)
    pose = rng.random((joints, 2))
    for record in (*truth["annotations"], *results):
        points = record["bbox"][:2] + pose * record["bbox"][2:] + rng.normal(0, 1.5, (joints, 2))
        labelled = rng.integers(0, 3, joints) * (rng.random() > 0.2)
        record["keypoints"] = np.column_stack([points, labelled]).ravel().tolist()
        record["num_keypoints"] = int(np.count_nonzero(labelled) if rng.random() > 0.2 else rng.integers(2))
    return truth, [{k: v for k, v in r.items() if k != "num_keypoints" and (boxes or k != "bbox")} for r in results]


@pytest.mark.parametrize("boxes", [False, True], ids=["area from points", "area from box"])
@pytest.mark.parametrize(("seed", "joints"), [(0, 17), (1, 17), (2, 1), (3, 8), (4, 133)])
def test_against_the_reference(device, seed, joints, boxes):
    truth, results = figures(seed, joints, boxes)
    sigmas = None if joints == 17 else np.linspace(0.02, 0.1, joints)
    params = Params(iou_type="keypoints", sigmas=sigmas, retain_iou=True)
    evaluator = StreamingEvaluator(truth, params, device=device)
    evaluator.update(results)
    run = reference(truth, results, params)
    assert_matches_reference(evaluator.snapshot(), run)
    assert f"{evaluator.snapshot()}\n" == run.printed
    assert run.stats[0] > 0
    for (category_id, image_id), ours in evaluator.retained_ious.items():
        np.testing.assert_allclose(ours, run.ious[image_id, category_id], rtol=4 * 2.0**-52, atol=1e-300)


def test_tensors_per_batch_and_through_partials(device):
    truth, results = figures(5)
    for annotation in truth["annotations"]:
        annotation["num_keypoints"] = np.count_nonzero(annotation["keypoints"][2::3])
    params = Params(iou_type="keypoints", category_ids=[category["id"] for category in truth["categories"]])

    def columns(records, **names):
        points = np.asfortranarray(column(records, "keypoints").reshape(-1, 17, 3))
        names |= {"image_ids": "image_id", "category_ids": "category_id"}
        return {
            "keypoints": device.put(points),
            **{field: device.put(column(records, n)) for field, n in names.items()},
        }

    partials = []
    for ids in (image_ids(truth)[:4], image_ids(truth)[4:]):
        evaluator = StreamingEvaluator(None, params, device=device)
        objects = columns(on_images(truth["annotations"], ids), boxes="bbox", areas="area", iscrowd="iscrowd")
        evaluator.update(
            Detections(**columns(on_images(results, ids), scores="score")), Targets(**objects, box_format="xywh")
        )
        partials.append(evaluator.finalize_to_partial())
    merged = StreamingEvaluator.from_partials(None, params, partials, device=device)
    assert_matches_reference(merged.snapshot(), reference(truth, results, params))


def test_without_categories():
    truth, results = figures(0)
    params = Params(iou_type="keypoints", use_cats=False)
    assert_matches_reference(
        gpucoco.evaluate(truth, results, params, parity="strict"), reference(truth, results, params)
    )
    with pytest.warns(EvalWarning, match="matches no keypoints"):
        corrected = gpucoco.evaluate(truth, results, params)

    def one_class(records):
        return [{**record, "category_id": 1} for record in sorted(records, key=lambda record: record["category_id"])]

    pooled = {**truth, "categories": [{"id": 1}], "annotations": one_class(truth["annotations"])}
    assert_same_summary(corrected, gpucoco.evaluate(pooled, one_class(results), Params(iou_type="keypoints")))


def test_bad_keypoints(device):
    truth, results = figures(0)
    params = Params(iou_type="keypoints")
    with pytest.raises(InvalidAnnotation, match="sigmas"):
        gpucoco.evaluate(*figures(0, joints=5), params, device=device)
    flat = {"image_ids": [results[0]["image_id"]], "category_ids": [results[0]["category_id"]], "scores": [1.0]}
    with pytest.raises(InvalidAnnotation, match=r"keypoints has shape \[1, 17, 2\]"):
        gpucoco.evaluate(truth, Detections(**flat, keypoints=np.ones((1, 17, 2))), params, device=device)
    with pytest.raises(InvalidAnnotation, match="record 0: keypoints"):
        gpucoco.evaluate(truth, Detections(**flat, keypoints=np.full((1, 51), np.inf)), params, device=device)
    results[4]["keypoints"].pop()
    with pytest.raises(InvalidAnnotation, match="record 4: keypoints"):
        gpucoco.evaluate(truth, results, params, device=device)


def test_public_data(device, real_data):
    folder = real_data / "coco_val2017_keypoints"
    truth, results = (json.loads((folder / name).read_text()) for name in ("gt.json", "dt.json"))
    params = Params(iou_type="keypoints")
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), reference(truth, results, params))

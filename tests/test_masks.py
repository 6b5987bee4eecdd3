"""Mask and boundary evaluation against pycocotools, for every form and layout."""

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, Params, StreamingEvaluator, Targets
from tests.mask_scenes import QUIET_PYCOCOTOOLS, as_counts, as_rle, boundary_reference, mask_scene, pixels_of
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import column, image_ids, on_images

pytestmark = [pytest.mark.kernels, QUIET_PYCOCOTOOLS]

SEGM = Params(iou_type="segm")


def as_dicts(records, truth, form, put=np.asarray):
    """Per-image dicts with masks "as given", "dense", as "rle" or as "counts"."""
    keys = {"category_id": "labels", "score": "scores", "iscrowd": "iscrowd"}
    dicts = []
    for image in truth["images"]:
        own = on_images(records, [image["id"]])
        pixels = np.array([pixels_of(record, truth) for record in own]).reshape(-1, image["height"], image["width"])
        masks = {
            "as given": [record["segmentation"] for record in own],
            "dense": put(pixels),
            "rle": list(map(as_rle, pixels)),
            "counts": list(map(as_counts, pixels)),
        }
        dicts.append({"masks": masks[form], **{keys[n]: put(column(own, n)) for n in keys if n in records[0]}})
    return dicts


def assert_same_ious(evaluator, run):
    cells = [cell for cell, matrix in run.ious.items() if len(matrix)]
    assert cells
    for image_id, category_id in cells:
        assert_same_bits(evaluator.retained_ious[category_id, image_id], run.ious[image_id, category_id])


@pytest.mark.parametrize("seed", range(6))
def test_records_against_pycocotools(device, seed):
    truth, results = mask_scene(seed)
    params = Params(iou_type="segm", use_cats=seed != 1, **({"iou_thresholds": [0, 0.01, 1]} if seed == 2 else {}))
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), reference(truth, results, params))


@pytest.mark.parametrize("seed", range(3))
def test_retained_ious(device, seed):
    truth, results = mask_scene(seed)
    evaluator = StreamingEvaluator(truth, Params(iou_type="segm", retain_iou=True), device=device)
    evaluator.update(results)
    assert_same_ious(evaluator, reference(truth, results, SEGM))


@pytest.mark.parametrize(("seed", "ratio"), [(0, 0.02), (1, 0.02), (2, 0), (3, 0.05), (4, 0.1), (5, 0.2), (6, 1)])
def test_boundary_against_a_plain_erosion(device, seed, ratio):
    truth, results = mask_scene(seed)
    run = boundary_reference(truth, results, ratio)
    for retain_iou in (False, True):
        params = Params(iou_type="boundary", dilation_ratio=ratio, retain_iou=retain_iou)
        evaluator = StreamingEvaluator(truth, params, device=device)
        evaluator.update(results)
        assert_matches_reference(evaluator.snapshot(), run)
    assert_same_ious(evaluator, run)


@pytest.mark.parametrize("form", ["dense", "counts"])
def test_streamed_forms_with_a_dataset(device, form):
    truth, results = mask_scene(7)
    dicts, ids = as_dicts(results, truth, form, device.put), image_ids(truth)
    shards = [StreamingEvaluator(truth, SEGM, device=device) for _ in range(2)]
    for shard, part in zip(shards, (slice(3), slice(3, None)), strict=True):
        shard.update(Detections.from_dicts(dicts[part], ids[part]))
    merged = StreamingEvaluator.from_partials(truth, SEGM, [s.finalize_to_partial() for s in shards], device=device)
    assert_matches_reference(merged.snapshot(), reference(truth, results, SEGM))


@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
@pytest.mark.parametrize(
    ("detection_form", "target_form"), [("dense", "dense"), ("rle", "dense"), ("dense", "as given")]
)
def test_targets_per_batch(device, iou_type, detection_form, target_form):
    truth, results = mask_scene(8)
    truth["annotations"] = on_images(truth["annotations"], column(results, "image_id"))
    detections = as_dicts(results, truth, detection_form, device.put)
    targets = as_dicts(truth["annotations"], truth, target_form, device.put)
    evaluator, ids = StreamingEvaluator(None, Params(iou_type=iou_type), device=device), image_ids(truth)
    for part in (slice(2), slice(2, 3), slice(3, None)):
        evaluator.update(Detections.from_dicts(detections[part], ids[part]), Targets.from_dicts(targets[part]))
    run = reference(truth, results, SEGM) if iou_type == "segm" else boundary_reference(truth, results)
    assert_matches_reference(evaluator.snapshot(), run)

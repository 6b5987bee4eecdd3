"""Ground truth with missing keypoint areas, infinite boxes or wrong image sizes, against pycocotools."""

import copy
import json

import numpy as np
import pytest

import gpucoco
from gpucoco import Dataset, Detections, EvalWarning, InvalidAnnotation, Params, StreamingEvaluator, Targets, compat
from tests.compat_calls import finished, opened
from tests.mask_scenes import as_rle, mask_scene, pixels_of
from tests.oracle import assert_matches_reference, assert_same_bits, assert_same_summary, reference
from tests.scenes import column, scene
from tests.test_keypoints import figures
from tests.test_mask_inputs import OUTLINE, PIXELS, RLE, files

KEYPOINTS, SEGM = Params(iou_type="keypoints"), Params(iou_type="segm")


def without_areas(truth):
    """A copy in which every other annotation has no area. `truth` gets xtcocotools' areas there."""
    stripped = copy.deepcopy(truth)
    for annotation, twin in zip(truth["annotations"][1::2], stripped["annotations"][1::2], strict=True):
        annotation["area"] = annotation["bbox"][3] * annotation["bbox"][2] * 0.53
        del twin["area"]
    return stripped


def test_a_missing_keypoint_area_is_a_share_of_the_box(device):
    truth, results = figures(0)
    dataset = Dataset.load(without_areas(truth))
    with pytest.warns(EvalWarning, match="no area.*0.53") as caught:
        summaries = [gpucoco.evaluate(dataset, results, KEYPOINTS, device=device) for _ in range(2)]
    assert len(caught) == 1
    assert_matches_reference(summaries[1], reference(truth, results, KEYPOINTS))
    with pytest.raises(InvalidAnnotation, match=r"record 1: area is missing.*strict"):
        gpucoco.evaluate(dataset, results, KEYPOINTS, device=device, parity="strict")


@pytest.mark.parametrize("all_missing", [False, True])
def test_a_missing_keypoint_area_in_targets(device, all_missing):
    truth, results = figures(0)
    objects = truth["annotations"]
    areas = column(objects, "area", float)
    areas[:: 1 if all_missing else 2] = np.nan
    for annotation, area in zip(objects, areas, strict=True):
        annotation["num_keypoints"] = np.count_nonzero(annotation["keypoints"][2::3])
        if np.isnan(area):
            annotation["area"] = annotation["bbox"][3] * annotation["bbox"][2] * 0.53

    def columns(records, **names):
        names |= {"image_ids": "image_id", "category_ids": "category_id"}
        given = {field: device.put(column(records, name)) for field, name in names.items()}
        return given | {"keypoints": device.put(column(records, "keypoints").reshape(-1, 17, 3))}

    found = Detections(**columns(results, scores="score"))
    given = columns(objects, boxes="bbox", iscrowd="iscrowd")
    targets = Targets(**given, areas=None if all_missing else device.put(areas), box_format="xywh")
    evaluator = StreamingEvaluator(None, KEYPOINTS, device=device)
    with pytest.warns(EvalWarning, match="no area.*0.53"):
        evaluator.update(found, targets)
    assert_same_bits(evaluator.snapshot().stats, reference(truth, results, KEYPOINTS).stats)
    with pytest.raises(InvalidAnnotation, match=r"record 0: areas is missing.*strict"):
        StreamingEvaluator(None, KEYPOINTS, device=device, parity="strict").update(found, targets)


class OwnSimilarity(compat.COCOeval):
    def computeOks(self, imgId, catId):
        return self.given[imgId, catId]


@pytest.mark.parametrize("route", ["plain", "negative box", "own similarity"])
def test_a_missing_keypoint_area_through_compat(route):
    truth, results = figures(0)
    if route == "negative box":
        truth["annotations"][0]["bbox"][2] *= -1
    coco = opened(compat, without_areas(truth))
    expected = reference(truth, results, KEYPOINTS)
    run = (OwnSimilarity if route == "own similarity" else compat.COCOeval)(coco, coco.loadRes(results), "keypoints")
    run.given = expected.ious
    with pytest.warns(EvalWarning) as caught:
        finished(run)
    assert sum("0.53" in str(warning.message) for warning in caught) == 1
    assert_same_bits(run.stats, expected.stats)


@pytest.mark.parametrize("parity", ["corrected", "strict"])
def test_the_infinite_box_of_an_empty_shape_matches_nothing(device, parity):
    truth, results = scene(0)
    for annotation in truth["annotations"][::3]:
        annotation["bbox"] = [np.inf, np.inf, -np.inf, -np.inf]
    expected = reference(truth, results)
    summary = gpucoco.evaluate(json.dumps(truth).encode(), results, device=device, parity=parity)
    assert_matches_reference(summary, expected)
    coco = opened(compat, truth)
    assert_same_bits(
        finished(compat.COCOeval(coco, coco.loadRes(results), "bbox", parity=parity)).stats, expected.stats
    )


@pytest.mark.parametrize("box", [[0, 0, np.inf, np.inf], [0, 0, np.nan, -np.inf]], ids=str)
def test_other_boxes_that_are_not_finite_are_refused(box):
    truth, results = scene(0)
    truth["annotations"][2]["bbox"] = box
    with pytest.raises(InvalidAnnotation, match="record 2: bbox"):
        gpucoco.evaluate(truth, results)


@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
def test_rles_that_agree_outrank_the_image_record(device, iou_type):
    truth, results = mask_scene(0)
    for record in (*truth["annotations"], *results):
        record["segmentation"] = as_rle(pixels_of(record, truth))
    without_objects = results[0]["image_id"]
    truth["annotations"] = [each for each in truth["annotations"] if each["image_id"] != without_objects]
    swapped = truth | {"images": [i | {"height": i["width"], "width": i["height"]} for i in truth["images"]]}
    params = Params(iou_type=iou_type)
    summary = gpucoco.evaluate(swapped, results, params, device=device)
    assert_same_summary(summary, gpucoco.evaluate(truth, results, params))
    if iou_type == "segm":
        assert_matches_reference(summary, reference(swapped, results, params))


@pytest.mark.parametrize(
    ("masks", "culprit"),
    [
        ({"truth_mask": [OUTLINE]}, "annotations: record 0"),
        ({"truth_mask": as_rle(PIXELS.T)}, "annotations: record 0"),
        ({"result_mask": as_rle(PIXELS.T)}, "record 1"),
        ({"result_mask": [OUTLINE]}, "record 1"),
    ],
    ids=["polygon object", "objects differ", "detection differs", "polygon detection"],
)
def test_masks_that_disagree_do_not(masks, culprit):
    with pytest.raises(InvalidAnnotation, match=f"{culprit}: segmentation has the size"):
        gpucoco.evaluate(*files(**masks, size=RLE["size"][::-1]), SEGM)


def test_an_image_without_objects_takes_no_other_size():
    truth, results = files(size=(60, 80))
    with pytest.raises(InvalidAnnotation, match=r"has the size \[30, 40\]"):
        gpucoco.evaluate(truth | {"annotations": []}, results, SEGM)

"""The Pascal VOC protocols against a plain reference, which is written from the development kit's documentation."""

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, Params, StreamingEvaluator, Targets
from tests.mask_scenes import mask_scene, pixels_of
from tests.scenes import scene
from tests.test_oriented import corners_of, shapely_ious

pytestmark = pytest.mark.kernels


def pixel_iou(result, annotation):
    """Both corners belong to a box."""
    a, b = np.array(result["bbox"]), np.array(annotation["bbox"])
    sides = np.minimum(a[:2] + a[2:], b[:2] + b[2:]) - np.maximum(a[:2], b[:2]) + 1
    shared = sides.clip(0).prod()
    return shared / ((a[2:] + 1).prod() + (b[2:] + 1).prod() - shared)


def reference(truth, results, protocol, threshold=0.5, similarity=pixel_iou):
    """The AP of each class that has GTs. Equal scores go by image, and then by their order in the list."""
    ranked = sorted(results, key=lambda result: (-result["score"], result["image_id"]))
    aps = {}
    for category in sorted(category["id"] for category in truth["categories"]):
        gts = [gt for gt in truth["annotations"] if gt["category_id"] == category]
        difficult = {gt["id"] for gt in gts if gt.get("ignore") or gt["iscrowd"]}
        if len(gts) == len(difficult):
            continue
        found = set()
        outcomes = []
        for result in (result for result in ranked if result["category_id"] == category):
            own = [gt for gt in gts if gt["image_id"] == result["image_id"]]
            nearest = max(own, key=lambda gt: similarity(result, gt), default=None)
            if nearest is None or similarity(result, nearest) < threshold:
                outcomes.append(False)
            elif nearest["id"] not in difficult:
                outcomes.append(nearest["id"] not in found)
                found.add(nearest["id"])
        recall = np.cumsum(outcomes) / (len(gts) - len(difficult))
        precision = np.cumsum(outcomes) / np.arange(1, len(outcomes) + 1)
        if protocol == "voc07":
            aps[category] = np.mean([precision[recall >= point].max(initial=0) for point in np.arange(11) * 0.1])
        else:
            aps[category] = np.diff(recall, prepend=0) @ np.maximum.accumulate(precision[::-1])[::-1]
    return aps


def difficult_scene(seed, scores="tied", **sizes):
    """Sides are one less than the box scene's, so that inclusive IoUs tie and lie on thresholds."""
    truth, results = scene(seed, scores, **sizes)
    for number, record in enumerate((*truth["annotations"], *results)):
        record["bbox"] = [*record["bbox"][:2], record["bbox"][2] - 1, record["bbox"][3] - 1]
        if "id" in record:
            record["ignore"] = int(number % 7 == 0)
    return truth, results


def check(device, truth, results, params, **options):
    evaluator = StreamingEvaluator(truth, params, device=device)
    evaluator.update(results)
    summary, tables = evaluator.snapshot_with_tables(["per_class"])
    for threshold in params.iou_thresholds:
        aps = reference(truth, results, params.protocol, threshold, **options)
        assert summary.metrics[f"AP{100 * threshold:g}"] == pytest.approx(np.mean([*aps.values()]), abs=1e-14)
    aps = reference(truth, results, params.protocol, **options)
    assert max(aps.values()) > 0
    ours = {row["category_id"]: row["ap50"] for row in tables["per_class"].to_pylist() if row["n_gt"]}
    assert ours == pytest.approx(aps, abs=1e-14)


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
@pytest.mark.parametrize("scores", ["distinct", "tied"])
@pytest.mark.parametrize("seed", range(4))
def test_boxes(device, seed, scores, protocol):
    params = Params(protocol=protocol, iou_thresholds=[0.75, 0.5, 0.25], retain_iou=seed == 0)
    check(device, *difficult_scene(seed, scores, images=12, categories=2, objects=10, detections=30), params)


def test_a_class_of_many_chunks_and_a_crowded_cell(device):
    check(device, *difficult_scene(0, images=300, categories=1), Params(protocol="voc"))
    truth, results = difficult_scene(3, images=40, categories=1, objects=20, detections=5)
    for record in (*truth["annotations"], *results):
        record["image_id"] = truth["images"][0]["id"]
    assert len(truth["annotations"]) > 256
    check(device, truth, results, Params(protocol="voc"))


@pytest.mark.parametrize("seed", range(3))
def test_masks_are_not_widened(device, seed):
    truth, results = mask_scene(seed)

    def mask_iou(*records):
        a, b = (pixels_of(record, truth).astype(bool) for record in records)
        return (a & b).sum() / max(1, (a | b).sum())

    check(device, truth, results, Params(protocol="voc", iou_type="segm"), similarity=mask_iou)


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
def test_oriented_boxes_have_dotas_rules(device, protocol):
    truth, results = difficult_scene(1, categories=2)
    rng = np.random.default_rng(1)
    for record in (*truth["annotations"], *results):
        box = record.pop("bbox") + rng.random(4)  # Between equal polygon IoUs, rounding would decide.
        record["corners"] = corners_of([[*box, rng.normal(0.5, 0.1)]]).ravel().tolist()

    def polygon_iou(result, annotation):
        return shapely_ious(result["corners"], annotation["corners"], False).item()

    check(device, truth, results, Params(protocol=protocol, iou_type="obb"), similarity=polygon_iou)


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
def test_difficult_targets_and_a_perfect_score(device, protocol):
    boxes = device.put(np.array([[0.0, 0, 9, 9], [50, 50, 59, 59], [90, 90, 99, 99]]))
    labels = {"image_ids": [1, 1, 1], "category_ids": device.put(np.zeros(3, np.int64)), "box_format": "xyxy"}
    evaluator = StreamingEvaluator(None, Params(protocol=protocol), device=device)
    found = device.put(np.array([[0.0, 0, 9, 9], [0, 0, 9, 9], [50, 50, 59, 54]]))
    evaluator.update(
        Detections(**labels, boxes=found, scores=device.put(np.array([0.9, 0.8, 0.7]))),
        Targets(**labels, boxes=boxes, ignore=device.put(np.array([True, False, True]))),
    )
    summary = evaluator.snapshot()
    assert summary.metrics == {"AP50": 1.0}
    assert str(summary) == " Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=all ] = 1.000"
    assert "AP50=1.000" in repr(summary)


def test_nothing_to_score(device):
    truth, results = scene(0)
    params = Params(protocol="voc")
    assert gpucoco.evaluate(truth, [], params, device=device).metrics == {"AP50": 0}
    assert gpucoco.evaluate(truth | {"annotations": []}, results, params, device=device).metrics == {"AP50": -1}

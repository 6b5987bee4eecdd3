"""Cells of hundreds or thousands of objects: the spatial index loses no match, keeps the tie rules and stays linear."""

import functools

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, StreamingEvaluator, Targets
from gpucoco.geometry.spatial_index import index_boxes
from gpucoco.instances import ground_truth
from tests.crowded_scenes import crowded_scene, with_keypoints, with_masks
from tests.mask_scenes import as_rle, rasterised
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import as_detections, column

pytestmark = pytest.mark.kernels

GRID = {"iou_thresholds": [0.3, 0.75], "area_ranges": {"all": (0, 1e10), "small": (0, 400)}, "max_dets": [1000]}
SHAPES = {"bbox": lambda *scene: scene, "segm": with_masks, "boundary": with_masks, "keypoints": with_keypoints}


@functools.cache
def scored_scene(iou_type, objects, detections, use_cats=True, thresholds=(0.3, 0.75)):
    truth, results = SHAPES[iou_type](*crowded_scene(objects, objects, detections))
    if iou_type == "segm":  # pycocotools takes only RLEs as results
        side = truth["images"][0]["width"]
        results = [r | {"segmentation": as_rle(rasterised(r["segmentation"], side, side))} for r in results]
    params = Params(iou_type=iou_type, use_cats=use_cats, **GRID | {"iou_thresholds": thresholds})
    run = reference(truth, results, params)
    run.stats = []  # pycocotools has none for this cap
    return truth, results, params, run


@pytest.mark.parametrize(
    "scene",
    [
        ("bbox", 700, 200),
        ("bbox", 700, 200, False),
        ("bbox", 600, 60, True, (0, 0.5)),
        ("bbox", 4400, 60, False),  # enough for three levels
        ("segm", 600, 100),
        ("segm", 300, 100, False),
        ("keypoints", 600, 60),
        ("keypoints", 600, 40, True, (0.01, 0.95)),
    ],
    ids=str,
)
def test_against_pycocotools(device, scene):
    truth, results, params, run = scored_scene(*scene)
    assert (run.eval["recall"] > 0).any()
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), run)


def test_ground_truth_per_batch(device):
    truth, results, params, run = scored_scene("bbox", 700, 200)
    names = {"image_ids": "image_id", "category_ids": "category_id", "boxes": "bbox", "iscrowd": "iscrowd"}
    columns = {field: device.put(column(truth["annotations"], name)) for field, name in names.items()}
    evaluator = StreamingEvaluator(None, params, device=device)
    evaluator.update(as_detections(results, device.put), Targets(**columns, box_format="xywh"))
    assert_matches_reference(evaluator.snapshot(), run)


@pytest.mark.parametrize("scene", [("bbox", 700, 200), ("segm", 600, 100)], ids=str)
def test_retained_ious_are_in_the_given_order(device, scene):
    truth, results, params, run = scored_scene(*scene)
    evaluator = StreamingEvaluator(truth, Params(iou_type=params.iou_type, retain_iou=True, **GRID), device=device)
    evaluator.update(results)
    assert_matches_reference(evaluator.snapshot(), run)
    for (image_id, category_id), expected in run.ious.items():
        assert_same_bits(evaluator.retained_ious[category_id, image_id], expected)


@pytest.mark.parametrize(("offset", "scale"), [(-300, 1), (2.0**55, 1), (1e9 / 3, 1 / 3), (0, 1e-160), (0, 1e148)])
def test_coordinates_of_any_size(device, offset, scale):
    """Boxes to the right of the middle are moved, so that one cell holds both kinds."""
    truth, results = crowded_scene(1, 300, 60, categories=1)
    for record in (*truth["annotations"], *results):
        if record["bbox"][0] > 170:
            record["bbox"] = (np.array(record["bbox"]) * scale + [offset, 0, 0, 0]).tolist()
    params = Params(iou_thresholds=[0.5], area_ranges={"all": (0, np.inf)})
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), reference(truth, results, params))


@pytest.mark.parametrize("iou_type", SHAPES)
@pytest.mark.parametrize("retain_iou", [False, True])
def test_the_order_of_the_index_decides_no_tie(device, monkeypatch, iou_type, retain_iou):
    """A partial holds each detection's matches, error type and blamed class. They are those of the given order."""
    truth, results = SHAPES[iou_type](*crowded_scene(2, 500, 40 if retain_iou else 300))
    params = Params(iou_type=iou_type, error_analysis=True, retain_iou=retain_iou, max_dets=[1000])

    def partial():
        evaluator = StreamingEvaluator(truth, params, device=device)
        evaluator.update(results)
        return evaluator.finalize_to_partial()

    def in_given_order(backend, cells, boxes, use_cats):
        return index_boxes(backend, boxes, cells.flags)

    reordered = partial()
    monkeypatch.setattr(ground_truth, "index_cells", in_given_order)
    assert reordered == partial()


@pytest.mark.parametrize("iou_type", ["segm", "keypoints"])
def test_pairs_grow_in_proportion_to_the_objects(device, monkeypatch, iou_type):
    """Both the matching and the error analysis list pairs, and their memory is that of the list."""
    geometry = Params(iou_type=iou_type).geometry
    measure = geometry.measure
    pairs = []
    monkeypatch.setattr(geometry, "measure", lambda self, *given: pairs.append(given[0].total) or measure(self, *given))
    for count in (400, 4000):
        truth, results = SHAPES[iou_type](*crowded_scene(3, count, count, categories=1))
        params = Params(iou_type=iou_type, error_analysis=True, max_dets=[count])
        StreamingEvaluator(truth, params, device=device).update(results)
    assert len(pairs) == 4
    assert (np.array(pairs[2:]) < 15 * np.array(pairs[:2])).all(), pairs

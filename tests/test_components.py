"""The rare paths of matching and accumulation: large components, many offers, and a wrong guess of the hits."""

import numpy as np
import pytest

import gpucoco
from gpucoco import Params
from tests.oracle import assert_matches_reference, reference

pytestmark = pytest.mark.kernels


def one_image(gt_boxes, boxes, rng, crowd_share=0.0):
    """Areas and scores are drawn from a few values, so that ranges differ and ties are common."""
    annotations = [
        {
            "id": id,
            "image_id": 1,
            "category_id": 1,
            "bbox": box,
            "area": area,
            "iscrowd": int(rng.random() < crowd_share),
        }
        for id, (box, area) in enumerate(
            zip(gt_boxes.tolist(), rng.choice([50, 5000, 50000], len(gt_boxes)).tolist(), strict=True), 1
        )
    ]
    scores = rng.integers(1, 50, len(boxes)) / 50
    results = [
        {"image_id": 1, "category_id": 1, "bbox": box, "score": score}
        for box, score in zip(boxes.tolist(), scores.tolist(), strict=True)
    ]
    return {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": annotations}, results


def assert_right(device, truth, results, **changes):
    params = Params(max_dets=[1, 100, len(results)], **changes)
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), reference(truth, results, params))


@pytest.mark.parametrize("length", [4, 300])
def test_one_component_of_heaped_or_chained_boxes(device, length):
    """In a short row every detection reaches dozens of GTs. In a long one each links a few neighbours."""
    rng = np.random.default_rng(length)

    def along_a_row(count):
        return np.column_stack([rng.integers(0, length, count), rng.integers(0, 3, count), np.full((count, 2), 30)])

    assert_right(device, *one_image(along_a_row(90), along_a_row(150), rng, crowd_share=0.05))


def test_far_more_hits_than_ground_truth(device):
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.integers(0, 80, (1500, 2)), rng.integers(15, 21, (1500, 2))])
    truth, results = one_image(np.array([[0, 0, 100, 100], [10, 10, 20, 20], [50, 40, 18, 18]]), boxes, rng)
    truth["annotations"][0]["iscrowd"] = 1
    assert_right(device, truth, results, iou_thresholds=[0.3, 0.5, 0.75])

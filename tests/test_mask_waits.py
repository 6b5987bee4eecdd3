"""An update of dense masks that lie on a GPU waits twice, and its figures do not depend on how its pairs are sized."""

import numpy as np
import pytest

from gpucoco import Detections, Params, StreamingEvaluator, Targets
from gpucoco.backend import backend_for
from tests.device_arrays import to_device
from tests.mask_scenes import as_rle

IMAGES = 8
PER_IMAGE = 6
SIZE = (40, 50)


def rectangles(rng, corners):
    masks = np.zeros((*corners.shape[:2], *SIZE), np.bool_)
    for index in np.ndindex(corners.shape[:2]):
        top, left = corners[index] + rng.integers(3, size=2)
        masks[index][top : top + 15, left : left + 15] = True
    return masks


def evaluate(put, device, with_dataset, counts=None):
    """Two updates, of which `counts` gets the second."""
    rng = np.random.default_rng(0)
    corners = rng.integers(25, size=(IMAGES, PER_IMAGE, 2))
    gts = rectangles(rng, corners)
    detected = rectangles(rng, corners)
    dataset = {
        "images": [{"id": id, "height": SIZE[0], "width": SIZE[1]} for id in range(IMAGES)],
        "categories": [{"id": 1}],
        "annotations": [
            {"id": id, "image_id": index[0], "category_id": 1, "segmentation": as_rle(gts[index])}
            for id, index in enumerate(np.ndindex(IMAGES, PER_IMAGE), 1)
        ],
    }
    evaluator = StreamingEvaluator(dataset if with_dataset else None, Params(iou_type="segm"), device=device)
    for ids in np.split(np.arange(IMAGES), 2):
        rows = len(ids) * PER_IMAGE
        labels = {"image_ids": ids, "counts": [PER_IMAGE] * len(ids), "category_ids": put(np.ones(rows, np.int64))}
        detections = Detections(**labels, scores=put(rng.random(rows)), masks=list(map(put, detected[ids])))
        targets = None if with_dataset else Targets(**labels, masks=list(map(put, gts[ids])))
        if counts is not None:
            counts.clear()
        evaluator.update(detections, targets)
    return evaluator


@pytest.mark.parametrize(("with_dataset", "uploads"), [(True, 3), (False, 7)])
def test_an_update_waits_twice(emulated, with_dataset, uploads):
    evaluate(to_device, "cuda:0", with_dataset, emulated.counts)
    assert emulated.counts["waits"] == 2
    assert emulated.counts["uploads"] <= uploads


@pytest.mark.parametrize("spare_pairs", [0, 1 << 18])
@pytest.mark.parametrize("with_dataset", [True, False])
def test_pairs_sized_by_a_bound_or_by_their_count(device, monkeypatch, with_dataset, spare_pairs):
    expected = evaluate(np.asarray, "cpu", True).snapshot().stats
    assert 0 < expected[0] < 1
    monkeypatch.setattr(type(backend_for(device)), "spare_pairs", spare_pairs)
    np.testing.assert_array_equal(evaluate(device.put, device, with_dataset).snapshot().stats, expected)

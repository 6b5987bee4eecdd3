"""Probabilistic IoU, against Ultralytics' own."""

import numpy as np
import pytest

from gpucoco import Detections, Params, StreamingEvaluator, Targets
from tests import ultralytics_oracle
from tests.oracle import assert_same_summary

pytestmark = pytest.mark.kernels

RADIANS = {"angle_unit": "radians", "angle_direction": "clockwise"}


def crowded_image(seed, count=90):
    """The GTs, and two detections near each: [N, 5]."""
    rng = np.random.default_rng(seed)
    gts = np.hstack(
        [rng.uniform(0, 300, (count, 2)), 2 ** rng.uniform(1, 6, (count, 2)), rng.uniform(-4, 4, (count, 1))]
    )
    found = gts.repeat(2, axis=0)
    noise = rng.normal(size=found.shape) * rng.uniform(0, 0.5, (len(found), 1))
    found[:, :2] += noise[:, :2] * found[:, 2:4].min(axis=1, keepdims=True)
    found[:, 2:4] *= 2 ** noise[:, 2:4].clip(-1, 1)
    found[:, 4] += noise[:, 4] / 3
    return gts, found


def fed(gts, found, device, non_finite="error", **params):
    params = Params(iou_type="probiou", protocol="ultralytics", **params)
    evaluator = StreamingEvaluator(None, params, device=device, non_finite=non_finite)

    def columns(boxes):
        return {"image_ids": [0] * len(boxes), "category_ids": [0] * len(boxes), "rotated_boxes": boxes, **RADIANS}

    evaluator.update(Detections(scores=np.linspace(1, 0.1, len(found)), **columns(found)), Targets(**columns(gts)))
    return evaluator


def test_the_ious_are_those_of_ultralytics(device):
    try:
        ultralytics_oracle.package()
    except ImportError:
        pytest.skip("needs Ultralytics")
    from ultralytics.utils.metrics import batch_probiou

    gts, found = crowded_image(0)
    ious = fed(gts, found, device, retain_iou=True).retained_ious[0, 0]
    expected = batch_probiou(found, gts).numpy()
    assert np.count_nonzero(expected > 0.5) > 100
    assert np.all(abs(ious - expected) < np.where(expected <= 0.95, 1e-5, 1e-3))


@pytest.mark.parametrize("lowest", [0.01, 0.2, 0.5])
def test_the_spatial_index_loses_no_pair(lowest, device):
    """Retained IoUs are measured for every pair."""
    scene = crowded_image(1)
    thresholds = sorted({lowest, 0.5, 0.9})
    runs = [fed(*scene, device, iou_thresholds=thresholds, retain_iou=kept).snapshot() for kept in (False, True)]
    assert 0.1 < runs[0].metrics["AP"] < 0.9
    assert_same_summary(*runs)


def test_a_shape_without_an_area_or_a_place_matches_nothing(device):
    gts = np.array([[5.0, 5, 4, 2, 0], [20, 20, 4, 0, 0]])
    found = np.array([[5, 5, np.nan, 2, 0], [5, 5, -4, 2, 0], [20, 20, 4, 0, 0], [5, 5, 2, 4, np.pi / 2]])
    with pytest.warns(match="finite"):
        ious = fed(gts, found, device, "false_positive", retain_iou=True).retained_ious[0, 0]
    np.testing.assert_allclose(ious, [[0, 0], [0, 0], [0, 0], [1, 0]], rtol=0, atol=1e-7)

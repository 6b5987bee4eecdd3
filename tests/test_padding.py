"""Rows that are left out change nothing. The emulated GPU also refuses any read of what the intake leaves unwritten."""

import numpy as np
import pytest

from gpucoco import Detections, Params, StreamingEvaluator, Targets
from tests.oracle import assert_same_summary

pytestmark = pytest.mark.kernels

COUNTS = [3, 0, 5, 1]
WIDTH = 5
KINDS = {
    **{protocol: ("boxes", {"protocol": protocol}) for protocol in ("coco", "voc", "ultralytics")},
    "error analysis": ("boxes", {"error_analysis": True}),
    "masks": ("masks", {"iou_type": "segm"}),
    "boundaries": ("masks", {"iou_type": "boundary"}),
    "corners": ("corners", {"iou_type": "obb"}),
    "keypoints": ("keypoints", {"iou_type": "keypoints"}),
    "crowdpose": ("keypoints", {"iou_type": "keypoints", "protocol": "crowdpose"}),
    "wholebody": ("keypoints", {"iou_type": "keypoints", "protocol": "wholebody"}),
}


def objects(field, params):
    """[images, WIDTH] objects as that field and as boxes. The first pose of each image has no visible keypoint."""
    rng = np.random.default_rng(0)
    shape = len(COUNTS), WIDTH
    corner = rng.integers(0, 20, (*shape, 2))
    boxes = np.concatenate([corner, corner + rng.integers(5, 20, corner.shape)], axis=-1).astype(np.float64)
    columns = {"category_ids": rng.integers(1, 3, shape), "boxes": boxes}
    if field == "masks":
        left, top, right, bottom = np.moveaxis(boxes, -1, 0)[..., None, None]
        y, x = np.mgrid[:40, :40]
        columns["masks"] = (left <= x) & (x < right) & (top <= y) & (y < bottom)
    elif field == "corners":
        columns = {"category_ids": columns["category_ids"], "corners": boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]]}
    elif field == "keypoints":
        columns["keypoints"] = rng.uniform(1, 20, (*shape, len(params.sigmas or range(17)), 3))
        columns["keypoints"][:, 0, :, 2] = 0
        columns["areas"] = np.full(shape, 400.0)
    return columns


@pytest.mark.filterwarnings("ignore:1 detection.* not finite")
@pytest.mark.parametrize("non_finite", ["error", "false_positive"])
@pytest.mark.parametrize("kind", KINDS)
def test_padded_rows_score_as_flat_ones(device, kind, non_finite):
    field, options = KINDS[kind]
    params = Params(**options, retain_iou=non_finite == "error")
    truth = objects(field, params)
    found = truth | {"scores": np.random.default_rng(1).random((len(COUNTS), WIDTH))}
    if field != "boxes":
        found = {name: values for name, values in found.items() if name not in ("boxes", "areas")}
    if non_finite == "false_positive":
        found["scores"][2, 1] = np.nan
    in_use = np.arange(WIDTH) < np.array(COUNTS)[:, None]

    def score(select, **layout):
        def batch(side, columns):
            given = {name: device.put(select(values)) for name, values in columns.items()}
            return side(**given, **layout, box_format="xyxy" if "boxes" in given else None)

        evaluator = StreamingEvaluator(None, params, device=device, non_finite=non_finite)
        evaluator.update(batch(Detections, found), batch(Targets, truth))
        return evaluator.snapshot()

    flat = score(lambda values: values[in_use], counts=COUNTS)
    assert flat.stats[0] > 0
    assert_same_summary(score(np.asarray, counts=COUNTS), flat)

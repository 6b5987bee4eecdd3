"""Boundary IoU from eroded runs: masks whose erosion has many runs, and masks of very few runs on a huge canvas."""

import numpy as np
import pytest

from gpucoco import Params, StreamingEvaluator
from tests.mask_scenes import as_counts, band

pytestmark = pytest.mark.kernels


def boundary_ious(detections, objects, ratio, device):
    """[D, G], for RLEs of one size."""
    (height, width), cell = objects[0]["size"], {"image_id": 1, "category_id": 1}
    truth = {
        "images": [{"id": 1, "height": height, "width": width}],
        "categories": [{"id": 1}],
        "annotations": [{**cell, "id": id, "segmentation": rle} for id, rle in enumerate(objects, 1)],
    }
    params = Params(iou_type="boundary", dilation_ratio=ratio, retain_iou=True)
    evaluator = StreamingEvaluator(truth, params, device=device)
    evaluator.update([{**cell, "segmentation": rle, "score": 0.5} for rle in detections])
    return evaluator.retained_ious[1, 1]


@pytest.mark.parametrize("reach", [1, 2, 3, 4, 7, 16])
def test_scattered_holes_against_a_plain_erosion(device, reach):
    """Each hole cuts a run in a whole window of columns, which fills the room that the erosion is given."""
    rng, (height, width) = np.random.default_rng(reach), (120, 90)
    masks = [rng.random((height, width)) > share / (2 * reach + 1) ** 2 for share in (0, 0.1, 0.3, 1, 3)]
    masks.append(np.ones((height, width), bool))
    masks[-1][2 * reach + 1 :: 2 * reach + 2, width // 2] = False  # as many runs in a column as there can be
    ratio = reach / np.hypot(height, width)

    def ious(pixels):
        return np.array([[(a & b).sum() / (a | b).sum() for b in pixels] for a in pixels])

    expected = np.minimum(ious(masks), ious([band(mask, ratio) for mask in masks]))
    rles = [as_counts(mask, rng) for mask in masks]
    np.testing.assert_array_equal(boundary_ious(rles, rles, ratio, device), expected)


@pytest.mark.parametrize("ratio", [0, 0.002, 0.02, 0.3])
def test_single_runs_on_the_largest_canvas(device, ratio):
    """The object is the whole image, and the detection lacks its first column."""
    side = 65_535
    reach = max(1, round(ratio * np.sqrt(2 * side**2)))
    whole, narrower = ({"size": [side, side], "counts": [gap, side * side - gap]} for gap in (0, side))
    inner = side - 2 * reach
    in_whole_band = side * side - inner * inner
    in_both = in_whole_band - side
    in_either = in_whole_band + inner  # the detection's band reaches one column further in
    assert boundary_ious([narrower], [whole], ratio, device).tolist() == [[in_both / in_either]]

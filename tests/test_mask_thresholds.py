"""Which pixels of a dense mask are set, and which are refused."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from gpucoco import Detections, InvalidAnnotation, Params, StreamingEvaluator, Targets, export
from gpucoco.compat import mask
from tests.optional import BFLOAT16

pytestmark = pytest.mark.kernels

FLOATS = [np.float16, BFLOAT16, np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64]


def exact_matches(device, masks, expected, put=None, **options):
    """For each of the [N, H, W] masks, whether exactly the expected pixels are set."""
    rows = {"counts": [len(masks)], "category_ids": np.arange(len(masks))}
    columns = {"category_ids": rows["category_ids"], "scores": np.ones(len(masks)), "masks": masks}
    columns = {name: (put or device.put)(values) for name, values in columns.items()}
    evaluator = StreamingEvaluator(None, Params(iou_type="segm", iou_thresholds=[1.0]), device=device)
    evaluator.update(Detections(**rows | columns, **options), Targets(**rows, masks=expected))
    return evaluator.snapshot().recall[0, :, 0, -1] == 1


def one_value_each(values, brightest):
    """A mask for each value, which fills all but one corner pixel. So no mask is empty, and most tiles are uniform."""
    masks = np.tile(values[:, None, None], (1, 70, 53))
    masks[:, 0, 0] = brightest
    return masks


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([n for n in (low, low + 1, -3, -2, -1, 0, 1, 100, 101, high // 2 + 1, high) if n >= low], dtype)
    masks = one_value_each(values, high)
    binary = np.where(np.indices(masks.shape).sum(0) % 7, masks, 0).astype(dtype)[values != 0, 1:]
    assert exact_matches(device, binary, binary != 0).all()
    for threshold in (-np.inf, float(low), -2.5, -1, 0, 0.5, 100, 0.75 * high):
        expected = one_value_each(np.array([value > threshold for value in values.tolist()]), True)
        assert exact_matches(device, masks, expected, mask_threshold=threshold).all(), threshold
    assert not exact_matches(device, masks, masks == high, mask_threshold=np.inf).any()


LAYOUTS = {
    "aligned rows": lambda pixels: pixels[:, :, :64].copy(),
    "rows": lambda pixels: pixels[:, :, :69].copy(),
    "columns": lambda pixels: pixels.swapaxes(1, 2).copy().swapaxes(1, 2),
    "neither": lambda pixels: np.asfortranarray(pixels),
}


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_integer_mask_has_one_value_besides_zero(device, dtype, layout):
    """The odd pixel differs in its lowest or its highest bit. It lies among the others, or in a tile of its own."""
    masks = np.zeros((3, 70, 70), dtype)
    masks[:, 3:40, 5:30] = np.array([1, 3, 100], dtype)[:, None, None]
    masks = LAYOUTS[layout](masks)
    assert exact_matches(device, masks, masks != 0).all()
    highest_bit = np.array(1, dtype) << np.array(8 * masks.itemsize - 1, dtype)
    odd_at_the_top = highest_bit | np.array(3, dtype)
    for row, column, value in (
        (3, 5, 2),
        (31, 15, odd_at_the_top),
        (39, 29, 7),
        (69, -1, 1),
        (0, 40, odd_at_the_top),
    ):
        odd = masks.copy("K")
        odd[1, row, column] = value
        with pytest.raises(InvalidAnnotation, match=r"detections: .*record 1: masks .*several values.*mask_threshold"):
            exact_matches(device, odd, odd != 0)


def test_bytes_of_probabilities_need_a_threshold(device):
    truth = np.zeros((1, 40, 40), np.uint8)
    truth[:, :10, :10] = 1
    probabilities = truth * 240 + 3
    assert exact_matches(device, probabilities, truth, mask_threshold=127).all()
    with pytest.raises(InvalidAnnotation, match=r"detections: .*masks > 127.*mask_threshold"):
        exact_matches(device, probabilities, truth, put=np.asarray)
    with pytest.raises(InvalidAnnotation, match=r"targets: .*masks > 127.*mask_threshold"):
        exact_matches(device, truth, probabilities)
    with pytest.raises(InvalidAnnotation, match=r"mask 0 .*several values"):
        mask.encode(probabilities[0])


def test_values_beside_a_view_or_in_the_bytes_of_booleans_do_not_count(device):
    whole = np.full((2, 40, 48), 9, np.uint8)
    whole[:, 1:-1, 3:-3] = 255
    inner = device.put(whole)[:, 1:-1, 3:-3]
    full = np.ones(inner.shape, np.bool_)
    assert exact_matches(
        device, inner, full, put=lambda values: values if values is inner else device.put(values)
    ).all()
    assert exact_matches(device, whole.view(np.bool_), whole != 0).all()


def test_booleans_need_no_threshold_and_ignore_one(device):
    masks = one_value_each(np.array([False, True]), True)
    assert exact_matches(device, masks, masks, mask_threshold=127).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(device, dtype):
    probabilities = one_value_each(np.array([-0.0, 0, 1e-7, 0.5, 0.51, 1]).astype(dtype), 1)
    assert exact_matches(device, probabilities, probabilities > 0.5).all()
    logits = one_value_each(np.array([-np.inf, -3, -1, -0.0, 0, 2, 3, np.inf]).astype(dtype), 9)
    for threshold in (-1, 0, 0.5, 2):
        assert exact_matches(device, logits, logits > threshold, mask_threshold=threshold).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_one_bad_pixel_is_refused(device, dtype, order):
    cases = [(value, None, "outside 0 to 1") for value in (1.01, -1e-7, np.inf, -np.inf)]
    cases += [(value, threshold, "NaN") for value in (np.nan, -np.nan) for threshold in (None, 0.5, -1)]
    for number, (value, threshold, words) in enumerate(cases):
        masks = np.zeros((3, 100, 70), dtype)
        masks[1, 11 * number, 69 - 7 * number] = value
        masks = masks if order == "C" else masks.swapaxes(1, 2)
        with pytest.raises(InvalidAnnotation, match=f"record 1: masks .*{words}.*mask_threshold"):
            exact_matches(device, masks, masks == 0, mask_threshold=threshold)


def test_the_last_bit_of_a_float64_counts(device):
    masks = one_value_each(np.array([0.5, np.nextafter(0.5, 1)]), 1)
    assert exact_matches(device, masks, masks > 0.5).all()
    masks[1, 40, 20] = np.nextafter(1, 2)
    with pytest.raises(InvalidAnnotation, match="outside 0 to 1"):
        exact_matches(device, masks, masks > 0.5)


def test_host_masks_and_targets_are_checked_on_any_device(device):
    good = np.ones((2, 9, 9), np.float32)
    bad = good * np.float32([1, 2])[:, None, None]
    with pytest.raises(InvalidAnnotation, match=r"detections: .*record 1: masks .*outside 0 to 1"):
        exact_matches(device, bad, good, put=np.asarray)
    with pytest.raises(InvalidAnnotation, match=r"targets: .*record 1: masks .*outside 0 to 1"):
        exact_matches(device, good, bad)


def test_padding_is_not_checked(device):
    masks = np.float32([1, np.nan])[None, :, None, None] * np.ones((1, 2, 40, 40), np.float32)
    rows = {"counts": [1], "category_ids": device.put(np.ones((1, 2))), "masks": device.put(masks)}
    evaluator = StreamingEvaluator(None, Params(iou_type="segm"), device=device)
    evaluator.update(Detections(**rows, scores=device.put(np.ones((1, 2)))), Targets(**rows))
    assert evaluator.snapshot().metrics["AR100"] == 1


def test_the_threshold_cannot_be_nan():
    with pytest.raises(InvalidAnnotation, match="mask_threshold is nan"):
        Detections.from_dicts([], mask_threshold=np.nan)


def test_encode():
    probabilities = np.random.default_rng(0).random((20, 30, 2))
    assert mask.encode(probabilities) == coco_mask.encode(np.asfortranarray(probabilities > 0.5, np.uint8))
    for value, words in ((-2, "outside 0 to 1"), (np.nan, "NaN")):
        probabilities[3, 4, 1] = value
        with pytest.raises(InvalidAnnotation, match=f"mask 1 .*{words}"):
            mask.encode(probabilities)


def test_export(device, tmp_path):
    logits = np.random.default_rng(0).normal(size=(1, 20, 30))
    columns = {"category_ids": np.ones(1), "scores": np.ones(1), "masks": logits}
    columns = {name: device.put(values) for name, values in columns.items()}
    with pytest.raises(InvalidAnnotation, match=r"record 0: masks .*mask_threshold"):
        export(Detections(image_ids=[1], **columns), tmp_path / "dt.json")
    assert export(Detections(image_ids=[1], **columns, mask_threshold=0), tmp_path / "dt.json") == 1


def test_coco_evaluator_thresholds_as_its_original_does():
    torch = pytest.importorskip("torch")
    from gpucoco.torch import CocoEvaluator

    logits = np.random.default_rng(0).normal(size=(1, 1, 20, 30))
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "segmentation": mask.encode(logits[0, 0] > 0.5)}
    evaluator = CocoEvaluator({"annotations": [annotation]}, ["segm"])
    evaluator.update({1: {"labels": torch.ones(1), "scores": torch.ones(1), "masks": torch.tensor(logits)}})
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.coco_eval["segm"].stats[8] == 1

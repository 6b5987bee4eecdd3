"""Semantic segmentation from label maps and from logits."""

import json
import tracemalloc

import numpy as np
import pytest

import gpucoco
from gpucoco import Frame, InvalidAnnotation, InvalidConfig, SemanticEvaluator
from gpucoco.backend import backend_for
from tests.conftest import SHARED
from tests.label_map_scenes import confusion, patches

pytestmark = pytest.mark.kernels


def scene(seed, classes=7, shapes=((1, 1), (5, 300), (37, 65), (70, 129))):
    rng = np.random.default_rng(seed)
    targets = [patches(rng, shape, [*range(classes), 100]) for shape in shapes]
    return [patches(rng, shape, range(classes), 30) for shape in shapes], targets


def labels_of(logits, size, device, **how):
    """The class of each pixel, read off a confusion in which every pixel has a true class of its own."""
    pixels = size[0] * size[1]
    classes = max(pixels, logits.shape[0])
    evaluator = SemanticEvaluator(classes)
    padded = np.concatenate([logits, np.full((classes - len(logits), *logits.shape[1:]), -np.inf, logits.dtype)])
    evaluator.update(device.put(padded[None]), device.put(np.arange(pixels).reshape(1, *size)), **how)
    return evaluator.snapshot().counts["predicted"].reshape(size)


def resized(logits, size, **how):
    torch = pytest.importorskip("torch")
    return torch.nn.functional.interpolate(torch.from_numpy(logits), size, mode="bilinear", **how).numpy()


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4"])
def test_maps_of_any_dtype_and_size_give_the_exact_confusion(device, dtype):
    predictions, targets = scene(0)
    evaluator = SemanticEvaluator(7, ignore_label=100)
    evaluator.update([device.put(each.astype(dtype)) for each in predictions], [*map(device.put, targets)])
    assert evaluator.device == device
    assert np.array_equal(evaluator.snapshot().confusion, confusion(predictions, targets, 7, 100))


def test_the_true_of_a_one_bit_image_is_label_1(device):
    masks = np.array([[[0, 255, 255], [0, 0, 255]]], np.uint8)  # Pillow's bytes
    evaluator = SemanticEvaluator(2, ignore_label=255)
    evaluator.update(device.put(masks // 255), device.put(masks.view(bool)))
    assert evaluator.snapshot().confusion.tolist() == [[3, 0], [0, 3]]


@pytest.mark.parametrize(
    "view", [np.s_[:, ::2, ::3], np.s_[::-1, ::-1, ::-1], np.s_[:, 3:, 1:], np.s_[:, None], np.s_[:, :0]]
)
def test_a_batch_may_have_any_strides(device, view):
    predictions, targets = (np.stack(side)[view] for side in scene(1, shapes=[(20, 150)] * 3))
    evaluator = SemanticEvaluator(7, ignore_label=100)
    evaluator.update(device.put(predictions), device.put(np.ascontiguousarray(targets, np.uint8)))
    assert np.array_equal(evaluator.snapshot().confusion, confusion(predictions, targets, 7, 100))


@pytest.mark.parametrize("checks", ["immediate", "deferred"])
def test_noise_with_more_pairs_than_first_fit(device, checks):
    predictions, targets = np.random.default_rng(2).integers(0, 150, (2, 2, 100, 150), np.uint8)
    evaluator = SemanticEvaluator(150, checks=checks)
    evaluator.update(device.put(predictions), device.put(targets))
    assert np.array_equal(evaluator.snapshot().confusion, confusion(predictions, targets, 150))


def test_a_large_image_is_shared_among_threads():
    predictions, targets = scene(3, shapes=[(701, 903)])
    evaluator = SemanticEvaluator(7, ignore_label=100)
    evaluator.update(predictions, targets)
    assert np.array_equal(evaluator.snapshot().confusion, confusion(predictions, targets, 7, 100))


@pytest.mark.parametrize("layout", ["flattened", "two rows with gaps", "one column"])
def test_a_long_row_is_shared_among_threads(device, layout):
    pixels = 5 * backend_for(device).band_pixels // 2 + 2
    sides = [side[0] for side in scene(3, shapes=[(4, pixels // 2)])]
    if layout == "two rows with gaps":
        predictions, targets = ([side[::2, 1:]] for side in sides)
    else:
        predictions, targets = ([side[:2].reshape((1, -1) if layout == "flattened" else (-1, 1))] for side in sides)
    evaluator = SemanticEvaluator(7, ignore_label=100)
    evaluator.update([*map(device.put, predictions)], [*map(device.put, targets)])
    assert np.array_equal(evaluator.snapshot().confusion, confusion(predictions, targets, 7, 100))


@pytest.mark.parametrize(("seed", "ignored"), [(0, 100), (1, 100), (2, 0)])
def test_the_mean_is_that_of_torchmetrics(seed, ignored):
    torch, torchmetrics = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
    predictions, targets = scene(seed, 20)
    targets = [np.where(target == 100, ignored, target) for target in targets]
    oracle = torchmetrics.classification.MulticlassJaccardIndex(25, ignore_index=ignored)
    for predicted, target in zip(predictions, targets, strict=True):
        oracle.update(torch.from_numpy(predicted), torch.from_numpy(target))
    evaluator = SemanticEvaluator(25, ignore_label=ignored)
    evaluator.update([*map(torch.from_numpy, predictions)], [*map(torch.from_numpy, targets)])
    summary = evaluator.snapshot()
    assert np.array_equal(summary.confusion, oracle.confmat)
    assert summary.metrics["mIoU"] == pytest.approx(float(oracle.compute()), rel=1e-6)  # It computes in float32.


def test_ade20k_gives_the_references_figures():
    folder = SHARED / "label_maps" / "ade20k_semantic_3"
    if not folder.is_dir():
        pytest.skip("the public data is not at ../shared/label_maps")
    expected = json.loads((folder / "expect.json").read_text())
    summary = gpucoco.evaluate_semantic(folder / "gt", folder / "dt", 150, reduce_zero_label=True)
    cells = [f"{row} {column} {summary.confusion[row, column]}" for row, column in np.argwhere(summary.confusion)]
    assert cells == expected["confusion"]["cells"]
    reference = expected["huggingface"]
    figures = [reference[name] for name in ("mean_iou", "mean_accuracy", "overall_accuracy")]
    assert [summary.metrics[name] for name in ("mIoU", "mAcc", "pAcc")] == figures
    assert summary.per_class["iou"].to_pylist() == reference["per_category_iou"]
    assert summary.per_class["accuracy"].to_pylist() == reference["per_category_accuracy"]
    assert summary.metrics["mDice"] == pytest.approx(expected["mmsegmentation"]["mDice"], rel=1e-6)
    assert "in the ground truth or the predictions" in str(summary)
    summary = gpucoco.evaluate_semantic(
        folder / "gt", folder / "dt", 150, reduce_zero_label=True, mean_over="ground_truth"
    )
    for ours, theirs in (("mIoU", "mIoU"), ("fwIoU", "fwIoU"), ("mAcc", "mACC"), ("pAcc", "pACC")):
        assert 100 * summary.metrics[ours] == pytest.approx(expected["detectron2"][theirs], rel=1e-15)
    assert str(summary).endswith("in the ground truth.")


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("small", "size"), [((3, 4), (12, 16)), ((2, 3), (13, 11)), ((9, 7), (9, 7)), ((20, 17), (6, 5)), ((1, 1), (3, 2))]
)
def test_logits_are_resized_as_torch_does(device, small, size, align_corners):
    logits = np.random.default_rng(4).normal(size=(40, *small))
    expected = resized(logits[None], size, align_corners=align_corners)[0].argmax(axis=0)
    assert np.array_equal(labels_of(logits, size, device, align_corners=align_corners), expected)


@pytest.mark.parametrize(
    ("classes", "small", "size"), [(19, (30, 300), (120, 1200)), (300, (12, 9), (47, 40)), (5, (3, 270), (3, 270))]
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "channels_last"])
def test_a_pixel_differs_from_torch_only_within_rounding(classes, small, size, dtype):
    torch = pytest.importorskip("torch")
    logits = torch.randn(2, classes, *small, generator=torch.Generator().manual_seed(5))
    logits[:, 3, : small[0] // 2] += 6
    logits = (
        logits.to(memory_format=torch.channels_last) if dtype == "channels_last" else logits.to(getattr(torch, dtype))
    )
    full = resized(logits.float().numpy(), size)
    second, best = np.moveaxis(np.sort(full, axis=1)[:, -2:], 1, 0)
    evaluator = SemanticEvaluator(classes, ignore_label=-1)
    evaluator.update(logits, np.where(best - second < 1e-4, -1, full.argmax(axis=1)))
    summary = evaluator.snapshot()
    assert summary.metrics["pAcc"] == 1
    assert summary.confusion.sum() > 0.98 * best.size


def test_the_first_of_equal_classes_wins(device):
    logits = np.zeros((3, 2, 2), np.float32)
    logits[0] = -1
    logits[1] = -0.0
    for size in ((2, 2), (3, 5)):
        assert (labels_of(logits, size, device) == 1).all()


@pytest.mark.parametrize(
    ("frame", "crop"),
    [
        (Frame("pad", (32, 32)), np.s_[:4]),
        (Frame("letterbox", (32, 32)), np.s_[2:6]),
        (Frame("pad", (32, 32), [[4, 8, 20, 12]]), np.s_[2:5, 1:6]),
    ],
)
def test_a_frame_cuts_the_padding_off_before_resizing(device, frame, crop):
    logits = np.random.default_rng(6).normal(size=(5, 8, 8))
    expected = resized(logits[(None, slice(None), *np.index_exp[crop])], (9, 18))[0].argmax(axis=0)
    assert np.array_equal(labels_of(logits, (9, 18), device, frame=frame), expected)


def test_one_channel_takes_a_threshold(device):
    logits = np.random.default_rng(7).normal(size=(2, 1, 4, 5))
    evaluator = SemanticEvaluator(2)
    targets = device.put(resized(logits, (11, 17)) > 0.25)
    with pytest.raises(InvalidAnnotation, match="give a threshold"):
        evaluator.update(device.put(logits), targets)
    evaluator.update(device.put(logits), targets, threshold=0.25)
    assert evaluator.snapshot().metrics["mIoU"] == 1


def test_no_full_size_logits_are_allocated():
    logits, targets = np.zeros((1, 150, 64, 64), np.float32), np.zeros((1, 256, 256), np.uint8)
    evaluator = SemanticEvaluator(150)
    evaluator.update(logits, targets)
    tracemalloc.start()
    evaluator.update(logits, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * targets.size


@pytest.mark.parametrize(
    ("predicted", "target", "message"),
    [
        (0, 255, r"targets: image 'b': it has label 255, but the classes are 0 to 2. .*ignore_label=255"),
        (0, -100, "ignore_label=-100"),
        (0, 3, "reduce_zero_label=True"),
        (3, 0, "predictions: image 'b': it has label 3.*count from 0"),
        (0.5, 0, "no whole number"),
        (0, 2**40, "no whole number"),
    ],
)
def test_a_label_out_of_range_names_the_image_and_the_cause(device, predicted, target, message):
    evaluator = SemanticEvaluator(3)
    sides = [device.put(np.array([[[0, 1]], [[1, last]]])) for last in (predicted, target)]
    with pytest.raises(InvalidAnnotation, match=message):
        evaluator.update(*sides, image_ids=["a", "b"])
    assert evaluator.images_seen == 0


@pytest.mark.parametrize(
    ("shift", "reduces", "message"),
    [(-1, False, "below their own.*ADE20K.*reduce_zero_label=True"), (0, True, "above.*whether"), (1, False, "alike$")],
)
def test_labels_that_are_off_by_one_get_one_warning(shift, reduces, message):
    targets = np.arange(1, 7).reshape(1, 2, 3)
    evaluator = SemanticEvaluator(8, reduce_zero_label=reduces)
    evaluator.update(targets + shift, targets)
    with pytest.warns(gpucoco.EvalWarning, match=f"6 classes are mostly predicted as the class.*{message}"):
        evaluator.snapshot()
    assert evaluator.snapshot().metrics["mIoU"] == 0


def test_other_bad_input_is_refused(device):
    evaluator = SemanticEvaluator(3)
    labels = np.zeros((2, 4, 4), np.uint8)
    logits = np.zeros((2, 3, 2, 2), np.float32)
    logits[1, 2, 0, 0] = -np.nan
    for predictions, message in [
        (logits, "image 1 of the batch: its logits have a NaN"),
        (logits[:, :2], "2 channel"),
        (labels[:, :3], "3 high and 4 wide, but its target is 4 high"),
        (labels[:1], "1 predictions, but 2 targets"),
        (labels[0], r"must be \[B, H, W\]"),
        (logits.astype(bool), "it is bool of shape"),
    ]:
        with pytest.raises(InvalidAnnotation, match=message):
            evaluator.update(device.put(predictions), device.put(labels))
    assert np.isnan(list(evaluator.snapshot().metrics.values())).all()
    for options in ({"mean_over": "all"}, {"class_names": ["a"]}, {"ignore_label": 0.5}, {"checks": "never"}):
        with pytest.raises(InvalidConfig):
            SemanticEvaluator(3, **options)

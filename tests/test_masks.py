"""Mask and boundary evaluation against pycocotools, for every form and layout."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import gpucoco
from gpucoco import Detections, OutOfBudget, Params, StreamingEvaluator, Targets
from gpucoco.backend import backend_for
from tests.device_arrays import to_device
from tests.mask_scenes import (
    as_counts,
    as_dicts,
    as_rle,
    boundary_reference,
    mask_scene,
    pixels_of,
    random_mask,
    random_polygons,
)
from tests.optional import BFLOAT16, ml_dtypes
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import as_detections, column, image_ids, on_images

pytestmark = pytest.mark.kernels

SEGM = Params(iou_type="segm")


def assert_same_ious(evaluator, run):
    cells = [cell for cell, matrix in run.ious.items() if len(matrix)]
    assert cells
    for image_id, category_id in cells:
        assert_same_bits(evaluator.retained_ious[category_id, image_id], run.ious[image_id, category_id])


@pytest.mark.parametrize("seed", range(6))
def test_records_against_pycocotools(device, seed):
    truth, results = mask_scene(seed)
    params = Params(iou_type="segm", use_cats=seed != 1, **({"iou_thresholds": [0, 0.01, 1]} if seed == 2 else {}))
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), reference(truth, results, params))


@pytest.mark.parametrize("seed", range(3))
def test_retained_ious(device, seed):
    truth, results = mask_scene(seed)
    evaluator = StreamingEvaluator(truth, Params(iou_type="segm", retain_iou=True), device=device)
    evaluator.update(results)
    assert_same_ious(evaluator, reference(truth, results, SEGM))


@pytest.mark.parametrize(("seed", "ratio"), [(0, 0.02), (1, 0.02), (2, 0), (3, 0.05), (4, 0.1), (5, 0.2), (6, 1)])
def test_boundary_against_a_plain_erosion(device, seed, ratio):
    truth, results = mask_scene(seed)
    run = boundary_reference(truth, results, ratio)
    for retain_iou in (False, True):
        params = Params(iou_type="boundary", dilation_ratio=ratio, retain_iou=retain_iou)
        evaluator = StreamingEvaluator(truth, params, device=device)
        evaluator.update(results)
        assert_matches_reference(evaluator.snapshot(), run)
    assert_same_ious(evaluator, run)


@pytest.mark.parametrize("form", ["dense", "counts"])
def test_streamed_forms_with_a_dataset(device, form):
    truth, results = mask_scene(7)
    dicts, ids = as_dicts(results, truth, form, device.put), image_ids(truth)
    shards = [StreamingEvaluator(truth, SEGM, device=device) for _ in range(2)]
    for shard, part in zip(shards, (slice(3), slice(3, None)), strict=True):
        shard.update(Detections.from_dicts(dicts[part], ids[part]))
    merged = StreamingEvaluator.from_partials(truth, SEGM, [s.finalize_to_partial() for s in shards], device=device)
    assert_matches_reference(merged.snapshot(), reference(truth, results, SEGM))


@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
@pytest.mark.parametrize(
    ("detection_form", "target_form"), [("dense", "dense"), ("rle", "dense"), ("dense", "as given")]
)
def test_targets_per_batch(device, iou_type, detection_form, target_form):
    truth, results = mask_scene(8)
    truth["annotations"] = on_images(truth["annotations"], column(results, "image_id"))
    detections = as_dicts(results, truth, detection_form, device.put)
    targets = as_dicts(truth["annotations"], truth, target_form, device.put)
    evaluator, ids = StreamingEvaluator(None, Params(iou_type=iou_type), device=device), image_ids(truth)
    for part in (slice(2), slice(2, 3), slice(3, None)):
        evaluator.update(Detections.from_dicts(detections[part], ids[part]), Targets.from_dicts(targets[part]))
    run = reference(truth, results, SEGM) if iou_type == "segm" else boundary_reference(truth, results)
    assert_matches_reference(evaluator.snapshot(), run)


def one_size(seed, size=(70, 101), count=12):
    """Three images of one size, with `count` masks each, that are their own ground truth but for a shift."""
    rng = np.random.default_rng(seed)
    pixels = np.array([[random_mask(rng, *size) for _ in range(count)] for _ in range(3)])
    scores = rng.random((3, count))
    truth = {"images": [{"id": n, "height": size[0], "width": size[1]} for n in range(3)], "categories": [{"id": 1}]}
    results = [
        {"image_id": image, "category_id": 1, "score": scores[image, n], "segmentation": as_rle(pixels[image, n])}
        for image, n in np.ndindex(3, count)
    ]
    truth["annotations"] = [
        {**result, "id": 1 + n, "iscrowd": 0, "area": int(mask.sum()), "segmentation": as_rle(np.roll(mask, 1, axis=1))}
        for n, (result, mask) in enumerate(zip(results, pixels.reshape(-1, *size), strict=True))
    ]
    return truth, results, pixels, scores


def assert_same_masks(device, truth, results, batch):
    evaluator = StreamingEvaluator(truth, Params(iou_type="segm", retain_iou=True), device=device)
    evaluator.update(batch)
    run = reference(truth, results, SEGM)
    assert_same_ious(evaluator, run)
    assert_matches_reference(evaluator.snapshot(), run)


def unaligned(pixels):
    return np.frombuffer(b"\0" + pixels.astype(np.float32).tobytes(), np.float32, offset=1).reshape(pixels.shape)


def probabilities(pixels, dtype):
    return np.where(pixels, 0.75, np.random.default_rng(0).choice([0, -0.0, 0.25, 0.5], pixels.shape)).astype(dtype)


STORAGES = {
    "uint8 of 255": lambda pixels: pixels * np.uint8(255),
    "int16": lambda pixels: pixels * np.int16(-256),
    "int64": lambda pixels: pixels * np.int64(1 << 40),
    **{
        np.dtype(dtype).name: lambda pixels, dtype=dtype: probabilities(pixels, dtype)
        for dtype in (np.float16, np.float32, np.float64)
    },
    "bfloat16": lambda pixels: probabilities(pixels, ml_dtypes.bfloat16),
    "with a channel": lambda pixels: pixels[:, :, None],
    "by columns": lambda pixels: np.ascontiguousarray(pixels.swapaxes(2, 3)).swapaxes(2, 3),
    "Fortran": np.asfortranarray,
    "cropped": lambda pixels: np.pad(pixels, 3, constant_values=True)[3:-3, 3:-3, 3:-3, 3:-3],
    "flipped": lambda pixels: pixels[::-1, :, ::-1, ::-1].copy()[::-1, :, ::-1, ::-1],
    "upside down": lambda pixels: pixels[:, :, ::-1].copy()[:, :, ::-1],
    "every other column": lambda pixels: pixels.repeat(2, axis=3)[..., ::2],
}


@pytest.mark.parametrize("size", [(70, 101), (64, 96), (5, 1100)])
@pytest.mark.parametrize("storage", STORAGES)
def test_dense_dtypes_and_strides(device, storage, size):
    truth, results, pixels, scores = one_size(0, size, count=5)
    columns = {"category_ids": np.ones((3, 5)), "scores": scores, "masks": STORAGES[storage](pixels)}
    batch = Detections(image_ids=[0, 1, 2], **{name: device.put(values) for name, values in columns.items()})
    assert_same_masks(device, truth, results, batch)


def test_host_masks_on_any_device(device):
    truth, results, pixels, scores = one_size(1)
    batch = Detections(image_ids=[0, 1, 2], category_ids=np.ones((3, 12)), scores=scores, masks=unaligned(pixels))
    assert_same_masks(device, truth, results, batch)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
@pytest.mark.parametrize("threshold", [0.0, -0.0, 0.3, -0.3, 1e-40, -1e-40, 1e30, np.inf, -np.inf])
def test_threshold_is_compared_in_the_masks_dtype(device, dtype, threshold):
    with np.errstate(over="ignore"):
        values = np.array([0, 1e-45, 1e-40, 2e-40, 6e-8, 0.299, 0.3, 0.3001, 0.302, 1e30, np.inf, 2]).astype(dtype)
        cut = np.array(threshold).astype(dtype).astype(float)
    values = np.concatenate([values, -values])
    masks = np.tile(values[:, None, None], (1, 40, 48))
    found = Detections(counts=[24], category_ids=device.put(np.arange(24)), scores=device.put(np.ones(24)))
    found.masks, found.mask_threshold = device.put(masks), threshold
    evaluator = StreamingEvaluator(None, SEGM, device=device)
    evaluator.update(found, Targets(counts=[24], category_ids=np.arange(24), masks=np.ones(masks.shape, bool)))
    np.testing.assert_array_equal(evaluator.snapshot().recall[0, :, 0, -1], values.astype(float) > cut)


@pytest.mark.parametrize("layout", ["flat", "ragged and mixed", "padded lists", "padded with gaps", "one by one"])
def test_layouts(device, layout):
    truth, results, pixels, scores = one_size(2, count=4)
    rles, put = [result["segmentation"] for result in results], device.put
    flat = {"category_ids": put(np.ones(12)), "scores": put(scores.ravel())}
    padded = {
        "image_ids": [0, 1, 2],
        "category_ids": put(np.ones((3, 5))),
        "scores": put(np.pad(scores, ((0, 0), (0, 1)))),
    }
    given = {
        "flat": {**flat, "image_ids": np.arange(3).repeat(4), "masks": put(pixels.reshape(12, 70, 101))},
        "ragged and mixed": {**flat, "image_ids": [0, 1, 2], "counts": [4, 4, 4]}
        | {"masks": [put(pixels[0]), *rles[4:7], as_counts(pixels[1, 3]), put(pixels[2, :, None] * 0.9)]},
        "padded lists": {**padded, "counts": [4, 4, 4], "masks": [put(pixels[0]), [*rles[4:8], "junk"], rles[8:]]},
        "padded with gaps": {**padded, "valid": put(np.tile(np.arange(5) < 4, (3, 1)))}
        | {"masks": put(np.pad(pixels, ((0, 0), (0, 1), (0, 0), (0, 0)), constant_values=True))},
        "one by one": {
            **flat,
            "image_ids": np.arange(3).repeat(4),
            "masks": list(map(put, pixels.reshape(12, 70, 101))),
        },
    }
    assert_same_masks(device, truth, results, Detections(**given[layout]))


def test_torch_masks(device):
    torch = pytest.importorskip("torch")
    truth, results, pixels, scores = one_size(3)
    found = {
        id: {
            "labels": torch.ones(12, dtype=torch.int64, device=device.for_torch),
            "scores": torch.tensor(scores[id], device=device.for_torch),
            "masks": torch.tensor(pixels[id][:, None], dtype=dtype, device=device.for_torch, requires_grad=id > 0),
        }
        for id, dtype in enumerate((torch.bool, torch.bfloat16, torch.float32))
    }
    assert_same_masks(device, truth, results, Detections.from_dicts(found))


def test_polygon_results_equal_their_rles(device):
    truth, results = mask_scene(9)
    rng, sizes = np.random.default_rng(0), {i["id"]: (i["height"], i["width"]) for i in truth["images"]}
    outlined = [{**result, "segmentation": random_polygons(rng, *sizes[result["image_id"]])} for result in results]
    assert_same_masks(device, truth, [{**r, "segmentation": as_rle(pixels_of(r, truth))} for r in outlined], outlined)


def test_boxes_place_results_and_stand_in_for_missing_masks(device):
    truth, results = mask_scene(10)
    rng = np.random.default_rng(0)
    for result in results:
        result["bbox"] = rng.uniform(0, 120, 4).round(1).tolist()
    for result in results[::3]:
        del result["segmentation"]
    assert_same_masks(device, truth, results, results)
    rows = np.array([[r["image_id"], *r["bbox"], r["score"], r["category_id"]] for r in results])
    with pytest.raises(gpucoco.InvalidAnnotation, match="no result has a segmentation"):
        gpucoco.evaluate(truth, rows, gpucoco.Params(iou_type="segm"), device=device)


@pytest.mark.parametrize("as_records", [False, True])
@pytest.mark.parametrize(("iou_type", "area"), [("segm", "mask"), ("segm", "box"), ("segm", "tight"), ("bbox", "mask")])
def test_detection_area(device, iou_type, area, as_records):
    truth, results = mask_scene(11, detections=30)
    rng = np.random.default_rng(0)
    for record in (*truth["annotations"], *results):
        record["bbox"] = rng.uniform((0, 0, 30, 30), (9, 9, 130, 130)).tolist()
    areas = {
        "mask": [pixels_of(result, truth).sum() for result in results],
        "box": [result["bbox"][2] * result["bbox"][3] for result in results],
        "tight": [coco_mask.toBbox(result["segmentation"])[2:].prod() for result in results],
    }
    run = reference(truth, results, Params(iou_type=iou_type))
    for record, own in zip(run.cocoDt.dataset["annotations"], areas[area], strict=True):
        record["area"] = own
    run.evaluate(), run.accumulate(), run.summarize()
    batch = as_detections(results, device.put)
    batch.masks = [device.put(pixels_of(result, truth)) for result in results]
    if area == "tight":
        batch.boxes, results = None, [{**result, "bbox": None} for result in results]
    params = Params(iou_type=iou_type, detection_area="mask" if area == "mask" else "box")
    assert_matches_reference(gpucoco.evaluate(truth, results if as_records else batch, params, device=device), run)


def test_keypoints_placed_by_their_masks(device):
    """The second detection hits nothing, so its area decides whether it counts against the large objects."""
    points, labels = np.tile([5.0, 5, 2], (1, 17, 1)), {"category_ids": [1, 1], "counts": [2]}
    targets = Targets(
        areas=[10000], category_ids=[1], counts=[1], keypoints=points, boxes=[[0, 0, 100, 100]], box_format="xywh"
    )
    found = Detections(**labels, scores=[0.5, 0.9], keypoints=[*points, *points + 999], masks=np.ones((2, 100, 100)))
    for area, precision in ((None, 1), ("mask", 0.5)):
        evaluator = StreamingEvaluator(None, Params(iou_type="keypoints", detection_area=area), device=device)
        evaluator.update(found, targets)
        assert evaluator.snapshot().metrics["APl"] == pytest.approx(precision)


def test_masks_that_only_give_areas_must_have_their_images_size(device):
    dataset = {"images": [{"id": 1, "height": 8, "width": 9}], "categories": [{"id": 1}], "annotations": []}
    evaluator = StreamingEvaluator(dataset, Params(detection_area="mask"), device=device)
    columns = {"image_ids": np.ones(1, int), "category_ids": np.ones(1, int), "scores": np.ones(1)}
    with pytest.raises(gpucoco.InvalidAnnotation, match=r"has the size \[4, 4\]"):
        evaluator.update(Detections(**columns, boxes=np.ones((1, 4)), box_format="xywh", masks=np.ones((1, 4, 4))))


def test_more_launches_change_nothing(device, monkeypatch):
    monkeypatch.setattr(type(backend_for(device)), "tiles_at_once", 50)
    truth, results = mask_scene(12)
    batch = Detections.from_dicts(as_dicts(results, truth, "dense", device.put), image_ids(truth))
    assert_same_masks(device, truth, results, batch)


def disc_batch(put, images, count, first_id=0):
    """Detections, and targets that are the first two of each image."""
    disc = np.hypot(*np.ogrid[-20:44, -30:66]) < 15
    ids = list(range(first_id, first_id + images))

    def columns(rows):
        masks = [put(np.tile(disc, (rows, 1, 1))) for _ in ids]
        return {
            "image_ids": ids,
            "counts": [rows] * images,
            "category_ids": put(np.ones(images * rows)),
            "masks": masks,
        }

    return Detections(**columns(count), scores=put(np.ones(images * count))), Targets(**columns(2))


@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
def test_launches_waits_and_downloads(emulated, iou_type):
    """Dense masks stay on the device, and more of them take no more calls."""
    counts = []
    for images, count in ((1, 2), (8, 30)):
        evaluator = StreamingEvaluator(None, Params(iou_type=iou_type), device="cuda:0")
        emulated.counts.clear()
        evaluator.update(*disc_batch(to_device, images, count))
        counts.append(emulated.counts.copy())
    assert counts[0]["launches"] == counts[1]["launches"]
    assert counts[0]["waits"] == counts[1]["waits"] == {"segm": 2, "boundary": 3}[iou_type]
    assert counts[1]["downloaded"] < 5 * 8 * 32


def test_streaming_holds_only_the_store(pool):
    evaluator = StreamingEvaluator(None, SEGM, device="cuda:0")
    masks, runs, scratch = 50 * 12, 50 * 12 * 29, []
    for first_id in range(0, 1000, 50):
        pool.peak = pool.used
        evaluator.update(*disc_batch(to_device, 50, 10, first_id))
        scratch.append(pool.peak - pool.used)
    assert pool.used < evaluator.memory_used_bytes + 20_000 < 60 * 20 * masks
    assert max(scratch[10:]) <= max(scratch[:10])
    assert scratch[0] < masks * (64 * 96 // 6 + 400) + 16 * runs  # the documented bound


def test_ground_truth_is_rasterised_once_and_counts_against_the_budget(device, monkeypatch):
    truth, results = mask_scene(13)
    dataset = gpucoco.Dataset.load(truth)
    evaluator = StreamingEvaluator(dataset, SEGM, device=device)
    held = evaluator.memory_used_bytes
    assert held > 8 * sum(np.count_nonzero(np.diff(pixels_of(a, truth).ravel("F"))) // 2 for a in truth["annotations"])
    monkeypatch.delattr("gpucoco.geometry.masks.forms.add_polygons")
    assert_matches_reference(gpucoco.evaluate(dataset, results, SEGM, device=device), reference(truth, results, SEGM))
    with pytest.raises(OutOfBudget):
        gpucoco.evaluate(dataset, results, SEGM, device=device, budget=gpucoco.MemoryBudget(held))

"""Untidy masks give the tidy ones' figures; bad ones get a quick error that names the record."""

import copy
import json
import os

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import gpucoco
from gpucoco import Detections, InvalidAnnotation, Params, StreamingEvaluator, Targets
from tests.mask_fuzzing import fuzz_dense, fuzz_polygons, fuzz_strings
from tests.mask_scenes import as_counts, as_rle
from tests.oracle import assert_same_summary

pytestmark = pytest.mark.kernels

SEEDS = range(int(os.environ.get("GPUCOCO_FUZZ_SEEDS", 150)))
SEGM = Params(iou_type="segm")
OUTLINE = [5.0, 4.0, 30.0, 4.0, 30.0, 25.0, 5.0, 25.0]
PIXELS = np.pad(np.ones((21, 25), bool), ((4, 5), (5, 10)))
RLE, COUNTS = as_rle(PIXELS), as_counts(PIXELS)["counts"]


def files(truth_mask=RLE, result_mask=RLE, size=(30, 40)):
    """The masks are those of record 1."""
    record = {"image_id": 1, "category_id": 1}
    annotations = [{**record, "id": n + 1, "segmentation": mask} for n, mask in enumerate((RLE, truth_mask))]
    results = [{**record, "score": 0.5, "segmentation": mask} for mask in (RLE, result_mask)]
    images = [{"id": 1, "height": size[0], "width": size[1]}]
    return {"images": images, "categories": [{"id": 1}], "annotations": annotations}, results


UNTIDY = {
    "flat": OUTLINE,
    "points": np.reshape(OUTLINE, (4, 2)).tolist(),
    "nested points": [np.reshape(OUTLINE, (4, 2)).tolist()],
    "numbers as text": [list(map(str, OUTLINE))],
    "tuples": (tuple(OUTLINE),),
    "arrays": [np.array(OUTLINE)],
    "degenerate parts": [[1, 1, 9, 9], [], OUTLINE, [3, 3]],
    "a stray number": [[*OUTLINE, 7]],
    "bytes": {**RLE, "counts": RLE["counts"].encode()},
    "size as floats": {**RLE, "size": [30.0, 40.0]},
    "size as text": {**RLE, "size": ["30", "40"]},
    "size as an array": {**RLE, "size": np.array([30, 40])},
    "counts as floats": {**RLE, "counts": list(map(float, COUNTS))},
    "counts as an array": {**RLE, "counts": np.uint32(COUNTS)},
    "wrapped": [RLE],
}


@pytest.mark.parametrize("form", UNTIDY)
def test_untidy_forms(device, form):
    params = Params(iou_type="segm", iou_thresholds=[1.0])
    for given in (files(truth_mask=UNTIDY[form]), files(result_mask=UNTIDY[form])):
        assert gpucoco.evaluate(*given, params, device=device).metrics["AR100"] == 1


ZIGZAG = [[coordinate for n in range(200) for coordinate in (n % 2 * 65_000, n)]]
BAD = {
    "none": (None, "is missing"),
    "empty": ([], "no polygon of three"),
    "empty part": ([[]], "no polygon of three"),
    "two points": ([[1, 1, 9, 9]], "no polygon of three"),
    "a box": ([1, 1, 9, 9], "no polygon of three"),
    "words": ([["a", "b", "c", "d", "e", "f"]], "not a list of polygons"),
    "digits": (["123456"], "no polygon of three"),
    "ragged": ([[1, 2, [3, 4], 5, 6, 7]], "not a list of polygons"),
    "pixels as lists": (PIXELS.astype(int).tolist(), "a row of numbers for each row"),
    "two RLEs": ([RLE, RLE], "not a list of polygons"),
    "null coordinate": ([[0, 0, 5, None, 5, 5]], "coordinate nan"),
    "absurd coordinate": ([[0, 0, 1e18, 0, 5, 5]], r"coordinate 1e\+18"),
    "absurd integer": ([[0, 0, 10**400, 0, 5, 5]], "not a list of polygons"),
    "too many vertices": ([[1.0] * 400_002], "over 200,000 vertices"),
    "a bare string": (RLE["counts"], "must be a list of polygons, or an RLE"),
    "no size": ({"counts": RLE["counts"]}, "must be a list of polygons, or an RLE"),
    "short size": ({**RLE, "size": [30]}, "must be .height, width."),
    "zero size": ({"size": [0, 0], "counts": ""}, "must be .height, width."),
    "fractional size": ({**RLE, "size": [30.5, 40]}, "must be .height, width."),
    "huge size": ({**RLE, "size": [2**31, 2**31]}, "from 1 to 65,535"),
    "swapped size": ({**RLE, "size": [40, 30]}, r"size \[40, 30\], but .* \[30, 40\]"),
    "bad character": ({**RLE, "counts": RLE["counts"][:5] + " " + RLE["counts"][5:]}, "not a COCO run-length string"),
    "accent": ({**RLE, "counts": "é" + RLE["counts"]}, "not a COCO run-length string"),
    "cut inside a count": ({**RLE, "counts": RLE["counts"] + "P"}, "not a COCO run-length string"),
    "endless count": ({**RLE, "counts": "o" * 50_000 + "0"}, "not a COCO run-length string"),
    "too few pixels": ({**RLE, "counts": "345"}, "do not add up"),
    "too many pixels": ({**RLE, "counts": RLE["counts"] + "5"}, "do not add up"),
    "no counts": ({**RLE, "counts": ""}, "do not add up"),
    "negative run": ({**RLE, "counts": "aU1O"}, "do not add up"),
    "sum wraps around": ({**RLE, "counts": "PPPPPP2PPPPPP2`U1"}, "do not add up"),
    "short list": ({**RLE, "counts": COUNTS[:-1]}, "do not add up"),
    "negative count": ({**RLE, "counts": [1201, -1]}, "list of whole numbers"),
    "fractional count": ({**RLE, "counts": [0.5, 1199.5]}, "list of whole numbers"),
    "null counts": ({**RLE, "counts": None}, "list of whole numbers"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_masks_are_named(device, kind):
    mask, message = BAD[kind]
    truth, results = files(result_mask=mask)
    evaluator = StreamingEvaluator(truth, SEGM, device=device)
    batch = Detections(image_ids=[1, 1], category_ids=[1, 1], scores=[0.5, 0.5], masks=[RLE, mask])
    with pytest.raises(InvalidAnnotation, match=f"record 1: masks .*{message}"):
        evaluator.update(batch)
    with pytest.raises(InvalidAnnotation, match="record 1"):
        evaluator.update(json.dumps(results).encode())
    evaluator.update(files()[1])
    assert evaluator.snapshot().metrics["AR100"] == 1
    with pytest.raises(InvalidAnnotation, match="annotations: record 1"):
        gpucoco.evaluate(*files(truth_mask=mask), SEGM, device=device)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (None, "must be given"),
        (np.ones((3, 30, 40)), r"shape \[3, 30, 40\]; it must be \[2, H, W\]"),
        (np.ones((2, 3, 30, 40)), "has shape"),
        ([np.ones((2, 3, 30, 40))], "has an array of shape"),
        ([RLE], "has 1 masks, but there are 2 rows"),
        (RLE, "is a dict"),
        (np.ones((2, 28, 28)), r"record 0: masks has the size \[28, 28\], but"),
        (np.ones((2, 0, 40)), "record 0: masks has the size"),
        (np.ones((2, 30, 40), complex), "real numbers"),
    ],
)
def test_bad_layouts(device, masks, message):
    batch = Detections(image_ids=[1, 1], category_ids=[1, 1], scores=[1, 1], masks=masks)
    with pytest.raises(InvalidAnnotation, match=message):
        gpucoco.evaluate(files()[0], batch, SEGM, device=device)


def test_a_zigzag_cannot_ask_for_much_memory(device):
    truth, results = files(truth_mask=ZIGZAG, size=(300, 65_000))
    del truth["annotations"][0]
    with pytest.raises(InvalidAnnotation, match=r"record 0: segmentation crosses .* Simplify"):
        gpucoco.evaluate(truth, results[:0], SEGM, device=device)


def test_masks_of_rows_that_are_left_out_are_not_read(device):
    truth, results = files()
    other = copy.deepcopy(truth)
    other["categories"].append({"id": 2})
    other["annotations"].append({"id": 9, "image_id": 1, "category_id": 2, "segmentation": []})
    results.append({"image_id": 1, "category_id": 2, "score": 1, "segmentation": {"size": [1, 1], "counts": "!"}})
    summary = gpucoco.evaluate(other, results, Params(iou_type="segm", category_ids=[1]), device=device)
    assert_same_summary(summary, gpucoco.evaluate(*files(), SEGM))


def test_images_without_a_size(device):
    """An RLE tells its image's size. Without one, a dataset's polygon cannot be drawn."""
    truth, results = files(truth_mask=[OUTLINE], size=(None, None))
    dataset = gpucoco.Dataset.load(truth)
    for _ in range(2):
        assert gpucoco.evaluate(dataset, results, SEGM, device=device).metrics["AR100"] == 1
        with pytest.raises(InvalidAnnotation, match=r"size \[40, 30\]"):
            gpucoco.evaluate(dataset, [{**results[0], "segmentation": as_rle(PIXELS.T)}], SEGM, device=device)
    del truth["annotations"][0]
    with pytest.raises(InvalidAnnotation, match=r"record 0: segmentation is a polygon, so its image needs a height"):
        gpucoco.evaluate(truth, results, SEGM, device=device)


def per_batch(device, detection_mask, target_mask, iou_type="segm"):
    evaluator = StreamingEvaluator(None, Params(iou_type=iou_type, iou_thresholds=[1.0]), device=device)
    labels = {"counts": [1], "category_ids": [1]}
    evaluator.update(Detections(**labels, scores=[1], masks=[detection_mask]), Targets(**labels, masks=[target_mask]))
    return evaluator.snapshot().metrics["AR100"]


def test_sizes_without_a_dataset(device):
    beyond = [[-9, -9, 90, 3, 20, 70]]
    clipped = coco_mask.frPyObjects(beyond, 30, 40)[0]
    assert per_batch(device, clipped, beyond) == per_batch(device, beyond, clipped, "boundary") == 1
    assert per_batch(device, beyond, beyond) == 1
    with pytest.raises(InvalidAnnotation, match="boundary IoU needs the size"):
        per_batch(device, beyond, beyond, "boundary")
    with pytest.raises(
        InvalidAnnotation, match=r"detections: image 0 of the batch, record 0: masks has the size \[40,"
    ):
        per_batch(device, PIXELS.T, RLE)


def test_mask_areas_need_masks():
    truth, results = files(result_mask=None)
    for record in (*truth["annotations"], *results):
        record["bbox"] = [0, 0, 5, 5]
    with pytest.raises(InvalidAnnotation, match='record 1: segmentation must be an RLE, for detection_area="mask"'):
        gpucoco.evaluate(truth, results, Params(detection_area="mask"))


@pytest.mark.parametrize("fuzz", [fuzz_strings, fuzz_polygons])
def test_fuzzing(device, fuzz):
    outcomes = [fuzz(device, seed) for seed in SEEDS]
    assert 0.1 < np.mean(outcomes) < 0.9  # some were taken and some refused


def test_fuzzing_dense_views(device):
    assert all(fuzz_dense(device, seed) for seed in SEEDS)

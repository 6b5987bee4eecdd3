"""Boxes against pycocotools, bit for bit, on every backend."""

import json

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, synthetic
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import SCORES, as_detections, image_ids, scene

pytestmark = pytest.mark.kernels


def check(truth, results, params, device, **options):
    summary = gpucoco.evaluate(truth, as_detections(results, device.put), params, device=device, **options)
    assert summary.device == device
    assert_matches_reference(summary, reference(truth, results, params))
    return summary


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("seed", range(5))
def test_awkward_scenes(device, scores, seed):
    check(*scene(seed, scores), Params(), device)


def test_float32_denormal_scores_stay_distinct(device):
    truth, results = scene(7, "denormal")
    summary = gpucoco.evaluate(truth, as_detections(results, device.put, np.float32), device=device)
    assert_matches_reference(summary, reference(truth, results))


@pytest.mark.filterwarnings("ignore:.*Raise max_dets")
@pytest.mark.parametrize("seed", range(3))
def test_more_than_64_overlapping_objects(device, seed):
    truth, results = scene(seed, images=4, categories=1, objects=200, detections=150)
    assert max(np.unique([a["image_id"] for a in truth["annotations"]], return_counts=True)[1]) > 64
    check(truth, results, Params(iou_thresholds=[0.1, 0.5, 0.75]), device)


ODD_PLACES = {  # offset and scale
    "plain": (0, 1),
    "negative": (-1000, 1),
    "sides lost to rounding": (2.0**55, 1),
    "sides that round a little": (1e9 / 3, 1 / 3),
    "tiny": (0, 1e-160),
    "huge": (0, 1e148),
}


@pytest.mark.parametrize("place", ODD_PLACES)
@pytest.mark.parametrize("threshold", [1e-6, 0.002, 0.25, 0.5, 1.0])
def test_no_match_is_sifted_out_of_a_crowded_cell(device, place, threshold):
    """Half of the images are moved, so that one sieve holds both kinds. Some boxes have no area."""
    truth, results = scene(3, images=6, categories=1, objects=70, detections=40)
    rng, (offset, scale), moved = np.random.default_rng(0), ODD_PLACES[place], image_ids(truth)[::2]
    for record in truth["annotations"] + results:
        x, y, width, height = record["bbox"]
        box = np.array([x + 40 * (y % 16), y, width, height * (rng.random() > 0.05)])
        record["bbox"] = (box * scale + [offset, 0, 0, 0] if record["image_id"] in moved else box).tolist()
    params = Params(iou_thresholds=[threshold], area_ranges={"all": (0, np.inf)})
    assert check(truth, results, params, device).stats[0] > 0


def test_a_match_that_only_rounding_makes(device):
    """At 2**55 both widths round to 8, so the IoU is 1 although one area is under half of the other."""
    place = {"image_id": 1, "category_id": 1}
    boxes = [[2.0**55, 0, 11.5, 10], *([20 * n, 0, 3 + n, 10] for n in range(9))]
    objects = [{**place, "id": id, "bbox": box, "area": 100, "iscrowd": 0} for id, box in enumerate(boxes, 1)]
    truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": objects}
    results = [{**place, "bbox": [2.0**55, 0, 4.5, 10], "score": 0.5}]
    assert check(truth, results, Params(), device).recall[-1, 0, 0, -1] == 0.1


GRIDS = {
    "one threshold": {"iou_thresholds": [0.75]},
    "unsorted and repeated thresholds": {"iou_thresholds": [0.75, 0.5, 1.0, 0.5, 0.25]},
    "threshold 0": {"iou_thresholds": [0.0, 0.5]},
    "three words of lanes": {"iou_thresholds": np.linspace(0.05, 1, 39)},
    "exactly one word": {"iou_thresholds": np.linspace(0.2, 0.95, 16)},
    "11 recall points": {"recall_thresholds": np.linspace(0, 1, 11)},
    "recall points without 0": {"recall_thresholds": [0.25, 0.25, 1 / 3, 0.9]},
    "float32 grids": {
        "iou_thresholds": np.linspace(0.5, 0.95, 10, dtype=np.float32),
        "recall_thresholds": np.linspace(0, 1, 101, dtype=np.float32),
    },
    "overlapping areas": {
        "area_ranges": {"large": (1024, np.inf), "all": (0, 1e10), "dot": (1024, 1024), "small": (0, 5000)}
    },
    "many areas": {"area_ranges": [(n * 400, n * 400 + 3000) for n in range(12)]},
    "low caps": {"max_dets": [1, 2, 3]},
    "five caps": {"max_dets": [2, 100, 1, 5, 3]},
    "repeated caps": {"max_dets": [1, 100, 100]},
    "no categories": {"use_cats": False, "max_dets": [1, 5, 100]},
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("seed", range(2))
def test_any_grid(device, grid, seed):
    check(*scene(seed, categories=2), Params(**GRIDS[grid]), device)


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_subsets_in_any_order(device, use_cats, seed):
    truth, results = scene(seed)
    categories = [999, *(category["id"] for category in truth["categories"][1:4])]
    params = Params(image_ids=image_ids(truth)[2:7], category_ids=categories, use_cats=use_cats)
    summary = gpucoco.evaluate(
        truth, as_detections(results, device.put), params, device=device, unknown_categories="ignore"
    )
    assert_matches_reference(summary, reference(truth, results, params))


def test_unsorted_recall_points(device):
    truth, results = scene(1)
    shuffle = np.random.default_rng(0).permutation(101)
    params = Params(recall_thresholds=np.linspace(0, 1, 101)[shuffle])
    ours = gpucoco.evaluate(truth, results, params, device=device)
    assert_same_bits(ours.precision, reference(truth, results).eval["precision"][:, shuffle])
    check(truth, results, params, device, parity="strict")


@pytest.mark.parametrize("caps", [[1, 10, 100], [100, 1, 10], [7], [1, 10, 300]], ids=str)
def test_each_cap_equals_a_run_with_that_cap_alone(device, caps):
    truth, results = scene(3, images=4, categories=1, objects=40, detections=400)
    together = check(truth, results, Params(max_dets=caps), device)
    for place, cap in enumerate(sorted(caps)):
        alone = gpucoco.evaluate(truth, results, Params(max_dets=[cap]), device=device)
        for name in ("precision", "recall", "scores"):
            assert_same_bits(getattr(together, name)[..., place], getattr(alone, name)[..., 0])


def test_detector_shaped_data(device):
    shape = synthetic.Shape(images=40, categories=6, objects_per_image=7, detections_per_image=100, score_decimals=2)
    objects, found = synthetic.generate(shape)
    check(synthetic.as_annotation_file(shape, objects, found), synthetic.as_records(found), Params(), device)


@pytest.mark.parametrize("missing", ["results", "annotations", "both"])
def test_nothing_to_score(device, missing):
    truth, results = scene(0)
    truth = truth if missing == "results" else {**truth, "annotations": []}
    check(truth, results if missing == "annotations" else [], Params(), device)


def test_no_images_or_categories(device):
    summary = gpucoco.evaluate({"images": [], "categories": [], "annotations": []}, [], device=device)
    assert summary.stats.tolist() == [-1] * 12
    assert summary.precision.shape == (10, 101, 0, 4, 3)


def test_detections_of_negative_or_zero_size(device):
    truth, results = scene(2)
    for result, size in zip(results, [(-8, 8), (-8, -8), (0, 8), (0, 0)] * 4, strict=False):
        result["bbox"][2:] = size
    check(truth, results, Params(), device)


def test_printed_lines_are_the_references():
    truth, results = scene(0)
    assert f"{gpucoco.evaluate(truth, results)}\n" == reference(truth, results).printed


@pytest.mark.parametrize("folder", ["coco_val2014_bbox", "voc_100_bbox"])
def test_public_data(device, real_data, folder):
    summary = gpucoco.evaluate(real_data / folder / "gt.json", real_data / folder / "dt.json", device=device)
    expected = json.loads((real_data / folder / "expect.json").read_text())["stats"]
    # NumPy before 2.3 sums in another order than the one that made these figures.
    assert summary.stats.tolist() == (
        expected if np.lib.NumpyVersion(np.__version__) >= "2.3.0" else pytest.approx(expected)
    )


def test_one_dataset_under_changing_settings(device):
    """A dataset keeps what the last evaluator prepared, which the next must not use unless it fits."""
    truth, results = scene(0)
    dataset, areas = gpucoco.Dataset.load(truth), list(Params().areas.items())
    for settings in ({}, {"area_ranges": dict(areas[::-1])}, {"image_ids": image_ids(truth)[:4]}, {"use_cats": False}):
        params = Params(**settings)
        summary = gpucoco.evaluate(dataset, results, params, device=device)
        assert_matches_reference(summary, reference(truth, results, params))

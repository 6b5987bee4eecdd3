"""Where the corrected and strict modes differ, and how the summary follows the grid."""

import copy
import pickle

import pytest

import gpucoco
from gpucoco import EvalWarning, InvalidAnnotation, InvalidConfig, Params
from tests.oracle import assert_matches_reference, assert_same_bits, assert_same_summary, reference
from tests.scenes import scene


@pytest.mark.parametrize("renumber", [lambda n: n, lambda n: n % 7, lambda n: n % 7 + 1], ids=["0", "both", "repeats"])
@pytest.mark.parametrize("seed", range(4))
def test_annotation_ids(device, renumber, seed):
    clean, results = scene(seed)
    truth = copy.deepcopy(clean)
    for number, annotation in enumerate(truth["annotations"]):
        annotation["id"] = renumber(number)
    assert_matches_reference(
        gpucoco.evaluate(truth, results, parity="strict", device=device), reference(truth, results)
    )
    dataset = gpucoco.Dataset.load(truth)
    with pytest.warns(EvalWarning, match="pycocotools would"):
        corrected = gpucoco.evaluate(dataset, results, device=device)
    assert_matches_reference(corrected, reference(clean, results))
    gpucoco.evaluate(dataset, results, device=device)  # warns only once


def test_missing_annotation_ids():
    clean, results = scene(0)
    truth = {**clean, "annotations": [{k: v for k, v in a.items() if k != "id"} for a in clean["annotations"]]}
    assert_matches_reference(gpucoco.evaluate(truth, results), reference(clean, results))
    with pytest.raises(InvalidAnnotation, match="id is missing"):
        gpucoco.evaluate(truth, results, parity="strict")


def test_headline_without_cap_100():
    truth, results = scene(0)
    params = Params(max_dets=[1, 10, 300])
    run = reference(truth, results, params)
    assert_same_bits(gpucoco.evaluate(truth, results, params, parity="strict").stats, run.stats)
    precision = run.eval["precision"][:, :, :, 0, 2]
    assert gpucoco.evaluate(truth, results, params).stats[0] == precision[precision > -1].mean()


def test_unlisted_category(device):
    truth, results = scene(0)
    results[5]["category_id"] = 777
    with pytest.raises(
        InvalidAnnotation, match=r'record 5: category_id is 777.*label_map.*unknown_categories="ignore"'
    ):
        gpucoco.evaluate(truth, results, device=device)
    for options in ({"parity": "strict"}, {"unknown_categories": "ignore"}):
        assert_matches_reference(gpucoco.evaluate(truth, results, device=device, **options), reference(truth, results))


def test_object_of_negative_size(device):
    truth, results = scene(0)
    truth["annotations"][3]["bbox"][2] = -5
    with pytest.raises(InvalidAnnotation, match=r"annotations: record 3: bbox .*negative.*strict"):
        gpucoco.evaluate(truth, results, device=device)
    assert_matches_reference(
        gpucoco.evaluate(truth, results, parity="strict", device=device), reference(truth, results)
    )


def test_objects_on_unlisted_images_are_counted_and_left_out():
    truth, results = scene(0)
    extra = [{**a, "image_id": 5000, "id": 900 + n} for n, a in enumerate(truth["annotations"][:2])]
    with pytest.warns(EvalWarning, match="2 annotation"):
        summary = gpucoco.evaluate({**truth, "annotations": truth["annotations"] + extra}, results)
    assert_matches_reference(summary, reference(truth, results))


@pytest.mark.filterwarnings("ignore:.*have ignore set")
def test_honor_ignore():
    truth, results = scene(0)
    outside = copy.deepcopy(truth)
    for flagged, moved in zip(truth["annotations"][::3], outside["annotations"][::3], strict=True):
        flagged["ignore"], moved["area"] = 1, -1  # the reference ignores an object that is in no area range
    assert_matches_reference(gpucoco.evaluate(truth, results), reference(truth, results))
    assert_matches_reference(gpucoco.evaluate(truth, results, Params(honor_ignore=True)), reference(outside, results))


@pytest.mark.parametrize(
    ("caps", "names"),
    [
        ([7], "AP AP50 AP75 APs APm APl AR7 ARs ARm ARl"),
        ([100, 5], "AP AP50 AP75 APs APm APl AR5 AR100 ARs ARm ARl"),
        ([1, 10, 100, 300], "AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl AP_at_300 AR300"),
    ],
)
def test_figures_follow_the_caps(caps, names):
    truth, results = scene(0)
    summary = gpucoco.evaluate(truth, results, Params(max_dets=caps))
    assert list(summary.metrics) == names.split()
    assert summary.stats.tolist() == list(summary.metrics.values())[:12]
    assert summary.metrics["AP"] == reference(truth, results).stats[0]  # no cell has more than 7 detections


def test_further_area_ranges_get_metrics():
    truth, results = scene(0)
    summary = gpucoco.evaluate(truth, results, Params(area_ranges={"all": (0, 1e10), "tiny": (0, 1024)}))
    expected = reference(truth, results).stats
    assert (summary.metrics["AP_tiny"], summary.metrics["AR_tiny"], summary.metrics["APs"]) == (
        expected[3],
        expected[9],
        -1,
    )


def test_summary_pickles(device):
    summary = gpucoco.evaluate(*scene(0), device=device)
    assert_same_summary(pickle.loads(pickle.dumps(summary)), summary)


@pytest.mark.parametrize(
    "settings",
    [
        {"iou_type": "box"},
        {"area_ranges": []},
        {"area_ranges": [(5, 1)]},
        {"max_dets": []},
        {"max_dets": [0]},
        {"max_dets": [1.5]},
        {"max_dets": 100},
        {"iou_thresholds": [50]},
        {"iou_thresholds": [float("nan")]},
        {"recall_thresholds": [0.5] * 200_000},
        {"image_ids": "123"},
        {"sigmas": [0]},
    ],
    ids=lambda settings: f"{settings!s:.40}",
)
def test_bad_parameters_are_named(settings):
    with pytest.raises(InvalidConfig, match=next(iter(settings))):
        Params(**settings)

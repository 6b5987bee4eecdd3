"""TIDE's errors against the tidecv package, and the confusion matrix against pycocotools without categories."""

import dataclasses
import json
import sys
from unittest import mock

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator, synthetic
from tests.analysis_scenes import ROUTES, as_batch, cells_of, fed
from tests.mask_scenes import as_rle, mask_scene, pixels_of
from tests.oracle import assert_matches_reference, reference
from tests.scenes import image_ids, reaching, scene
from tests.test_keypoints import figures
from tests.test_lvis import federated

pytestmark = pytest.mark.kernels

ERRORS = Params(error_analysis=True)
LIKE_TIDE = Params(error_analysis=True, recall_thresholds=np.arange(101) / 100)


@pytest.fixture(scope="module")
def tidecv():
    drawing = ("cv2", "seaborn", "pandas", "matplotlib", "matplotlib.pyplot", "matplotlib.lines")
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in drawing}):
        return pytest.importorskip("tidecv")


def assert_like_tide(tidecv, ours, truth, results, masks=False):
    """tidecv gives a class without objects an AP of 0, so here its mean is taken over the others."""
    objects, detections = tidecv.Data("truth", max_dets=10**6), tidecv.Data("results")

    def shape(record):
        return {"mask": as_rle(pixels_of(record, truth))} if masks else {"box": record["bbox"]}

    for id in sorted(image_ids(truth)):
        objects.add_image(id, str(id))
    for record in truth["annotations"]:
        add = objects.add_ignore_region if record["iscrowd"] else objects.add_ground_truth
        add(record["image_id"], record["category_id"], **shape(record))
    for record in results:
        detections.add_detection(record["image_id"], record["category_id"], record["score"], **shape(record))
    run = tidecv.TIDE().evaluate(objects, detections, mode="mask" if masks else "bbox")
    present = {id for id, count in run.ap_data.get_gt_positives().items() if count}

    def mean_ap(data):
        return np.mean([data.objs[id].get_ap() for id in present if not data.objs[id].is_empty()]) / 100

    fixed = {kind.short_name: run.fix_errors(lambda error, kind=kind: type(error) is kind) for kind in run.error_dict}
    fixed["FalsePos"] = run.fix_errors(transform=tidecv.FalsePositiveError.fix)
    fixed["FalseNeg"] = run.fix_errors(false_neg_dict=run.false_negatives)
    assert {kind.short_name: count for kind, count in run.count_errors().items()}.items() <= ours.counts.items()
    assert ours.ap == pytest.approx(mean_ap(run.ap_data), abs=1e-12)
    assert ours.delta_ap == pytest.approx({name: mean_ap(data) - ours.ap for name, data in fixed.items()}, abs=1e-12)
    for row in ours.per_class.to_pylist():
        if row["ap"] is not None:
            expected = fixed["Cls"].objs[row["category_id"]].get_ap() / 100
            assert row["ap"] + row["delta_ap_cls"] == pytest.approx(expected, abs=1e-12)


def generated(seed):
    shape = synthetic.Shape(images=24, categories=9, objects_per_image=9, detections_per_image=25)
    objects, results = synthetic.generate(shape, seed)
    objects["iscrowd"][::11] = 1
    results["score"] = np.random.default_rng(seed).permutation(len(results["score"])) / 1e3 + results["score"]
    return synthetic.as_annotation_file(shape, objects, results), synthetic.as_records(results)


@pytest.mark.parametrize(("seed", "route"), list(enumerate(ROUTES)))
def test_error_types_against_tidecv(device, tidecv, seed, route):
    truth, results = generated(seed)
    evaluator = fed(truth, results, LIKE_TIDE, route, device=device)
    ours = evaluator.error_types()
    assert min(ours.counts.values()) > 0
    assert ours.ap == pytest.approx(evaluator.snapshot().metrics["AP50"], abs=1e-14)
    assert_like_tide(tidecv, ours, truth, results)
    assert_matches_reference(evaluator.snapshot(), reference(truth, results, LIKE_TIDE))


@pytest.mark.parametrize(("seed", "route"), list(enumerate(ROUTES)))
def test_error_types_from_a_score_against_tidecv(device, tidecv, seed, route):
    """An error about a GT becomes fixable when the threshold removes the true positive that found the GT."""
    truth, results = generated(seed)
    evaluator = fed(truth, results, LIKE_TIDE, route, device=device)
    for low in np.quantile([result["score"] for result in results], [0.3, 0.6]):
        assert_like_tide(tidecv, evaluator.error_types(min_score=low), truth, reaching(results, low))


def test_mask_error_types_against_tidecv(device, tidecv):
    truth, results = mask_scene(3, images=12)
    results = [result | {"score": (37 * number % 101) / 101} for number, result in enumerate(results)]
    ours = fed(truth, results, dataclasses.replace(LIKE_TIDE, iou_type="segm"), device=device).error_types()
    assert ours.counts["Loc"] > 0
    assert_like_tide(tidecv, ours, truth, results, masks=True)


def test_error_types_of_real_data_against_tidecv(real_data, tidecv):
    truth, results = (
        json.loads((real_data / "coco_val2014_bbox" / f"{name}.json").read_text()) for name in ("gt", "dt")
    )
    results = [result | {"score": result["score"] - 1e-9 * number} for number, result in enumerate(results)]
    assert_like_tide(tidecv, fed(truth, results, LIKE_TIDE).error_types(), truth, results)


def expected_confusions(truth, results, params, min_score):
    run = reference(truth, results, dataclasses.replace(params, error_analysis=False, use_cats=False, max_dets=[999]))
    place = {id: k for k, id in enumerate(sorted(category["id"] for category in truth["categories"]))}
    counts = np.zeros((len(place) + 1,) * 2, int)
    for cell in cells_of(run):
        true = {id: place[run.cocoGt.anns[id]["category_id"]] for id in cell["gtIds"]}
        np.add.at(counts[:, -1], [true[id] for id, out in zip(true, cell["gtIgnore"], strict=True) if not out], 1)
        for d, id in enumerate(cell["dtIds"]):
            if cell["dtScores"][d] >= min_score and not cell["dtIgnore"][0, d]:
                row = true.get(cell["dtMatches"][0, d], -1)
                counts[row, place[run.cocoDt.anns[id]["category_id"]]] += 1
                counts[row, -1] -= row >= 0
    return counts


@pytest.mark.parametrize(
    ("make", "iou_type", "route"),
    [*((scene, "bbox", route) for route in ROUTES), (mask_scene, "segm", "merged")],
)
def test_confusions_against_the_reference(device, make, iou_type, route):
    truth, results = make(2, images=12)
    params = Params(error_analysis=True, iou_type=iou_type)
    evaluator = fed(truth, results, params, route, device=device)
    for min_score in (None, 0.5):
        ours = evaluator.confusion_matrix(min_score=min_score)
        np.testing.assert_array_equal(ours.counts, expected_confusions(truth, results, params, min_score or 0))
    assert ours.counts[:-1, :-1].sum() > ours.counts.trace() > 0
    listed, place = np.zeros_like(ours.counts), {id: k for k, id in enumerate([*ours.category_ids, None])}
    for row in ours.table.to_pylist():
        listed[place[row["true_category_id"]], place[row["detected_category_id"]]] = row["count"]
    np.testing.assert_array_equal(listed, ours.counts)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (figures, {"iou_type": "keypoints"}),
        (mask_scene, {"iou_type": "boundary"}),
        (federated, {"max_dets": [15]}),
        (scene, {"max_dets": [2]}),
    ],
    ids=["keypoints", "boundary", "lvis", "capped"],
)
def test_errors_account_for_every_scored_detection(device, make, settings):
    truth, results = make(1)
    evaluator = fed(truth, results, Params(error_analysis=True, **settings), "merged", device=device)
    summary, tables = evaluator.snapshot_with_tables()
    total = {name: sum(column) for name, column in tables.per_image.drop_columns(["file_name"]).to_pydict().items()}
    errors, confusions = evaluator.error_types(), evaluator.confusion_matrix().counts
    assert errors.ap == pytest.approx(summary.metrics["AP50"], abs=1e-14)
    assert (
        sum(errors.counts[name] for name in ("Cls", "Loc", "Both", "Dupe", "Bkg")) == total["n_dt"] - total["tp_at_50"]
    )
    assert (errors.counts["FalsePos"], errors.counts["FalseNeg"]) == (total["fp_at_50"], total["fn_at_50"])
    assert min(errors.delta_ap.values()) >= 0
    assert confusions.min() >= 0
    assert confusions[:-1].sum() == total["n_gt"]
    assert 0 < confusions[:, :-1].sum() <= total["n_dt"]


def test_labels_that_arrive_with_the_batches(device):
    truth, results = generated(5)
    for record in (*truth["annotations"], *results):
        record["category_id"] = 1000 * record["category_id"] - 3500
    truth["categories"] = [{"id": 1000 * category["id"] - 3500} for category in truth["categories"]]
    evaluator, ids = StreamingEvaluator(params=ERRORS, device=device), image_ids(truth)
    for batch in (ids[10:], ids[:10]):
        evaluator.update(*as_batch(truth, results, batch))
    listed = fed(truth, results, ERRORS)
    assert (
        evaluator.error_types(image_ids=ids[5:])
        == fed(truth, results, dataclasses.replace(ERRORS, image_ids=ids[5:])).error_types()
    )
    np.testing.assert_array_equal(evaluator.confusion_matrix().counts, listed.confusion_matrix().counts)


def test_it_is_asked_for_up_front_and_counts_toward_the_budget():
    truth, results = generated(0)
    plain, asked = fed(truth, results), fed(truth, results, ERRORS)
    for analysis in (plain.error_types, plain.confusion_matrix):
        with pytest.raises(InvalidConfig, match="error_analysis=True"):
            analysis()
    with pytest.raises(InvalidConfig, match="use_cats"):
        Params(error_analysis=True, use_cats=False)
    with pytest.raises(gpucoco.PartialFormatMismatch, match="error_analysis is False"):
        StreamingEvaluator.from_partials(truth, ERRORS, [plain.snapshot_to_partial()])
    asked.snapshot()
    second_index = asked.memory_used_bytes - plain.memory_used_bytes - 9 * len(results)
    assert 0 < second_index <= 31 * len(truth["annotations"]) + 4096
    with pytest.raises(gpucoco.OutOfBudget):
        fed(truth, results, ERRORS, budget=gpucoco.MemoryBudget(asked.memory_used_bytes - 1))

"""Analyses from a score threshold up, against pycocotools on results that were filtered beforehand."""

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params
from tests.analysis_scenes import ROUTES, cells_of, fed, samples_of
from tests.mask_scenes import mask_scene
from tests.oracle import assert_matches_reference, assert_same_summary, reference
from tests.scenes import image_ids, reaching, scene
from tests.test_lvis import federated
from tests.test_tables import assert_same_rows, expected_detections_and_pairs, expected_per_class, expected_per_image

pytestmark = pytest.mark.kernels


def named_scene(seed):
    truth, results = scene(seed, categories=3, detections=24)
    for image in truth["images"][1:]:
        image["file_name"] = f"{image['id']}.jpg"
    return truth, results


def best_threshold(run):
    scores, correct, _ = samples_of(run)
    gts = sum(np.count_nonzero(cell["gtIgnore"] == 0) for cell in cells_of(run))
    return max(set(scores), key=lambda low: (2 * correct[scores >= low].sum() / ((scores >= low).sum() + gts), low))


def expected_missed(run):
    anns = run.cocoGt.anns
    return sorted(
        (id, cell["image_id"], cell["category_id"], anns[id]["area"], *anns[id].get("bbox", ()))
        for cell in cells_of(run)
        for id, match, ignored in zip(cell["gtIds"], cell["gtMatches"][0], cell["gtIgnore"], strict=True)
        if not match and not ignored
    )


def listed_missed(tables):
    rows = tables.missed.drop_columns(["category_name", "file_name"]).to_pylist()
    return sorted(tuple(row.values()) for row in rows)


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize("route", ROUTES[:3])
def test_tables_at_the_best_threshold(device, route, use_cats):
    truth, results = named_scene(1)
    params = Params(retain_iou=True, max_dets=[1, 2, 6], use_cats=use_cats)
    kept = reaching(results, best_threshold(reference(truth, results, params)))
    assert 0 < len(kept) < len(results)
    run = reference(truth, kept, params)
    evaluator = fed(truth, results, params, route, device=device)
    summary, tables = evaluator.snapshot_with_tables(min_score="best")
    assert_matches_reference(summary, run)
    assert tables.per_image.to_pylist() == expected_per_image(run)
    assert tables.per_class.to_pylist() == expected_per_class(run)
    detections, pairs = expected_detections_and_pairs(run, sorted(c["id"] for c in truth["categories"]))
    assert_same_rows(tables.per_detection, detections, [({"detection_id"}, {})])
    assert_same_rows(tables.per_pair, pairs, [({"detection_id"}, {})])
    assert listed_missed(evaluator.tables(min_score="best", with_boxes=True)) == expected_missed(run) != []
    for row in tables.missed.to_pylist():
        assert row["file_name"] == run.cocoGt.imgs[row["image_id"]].get("file_name")
    assert evaluator.snapshot_with_cells()[1].tables(min_score="best") == tables
    assert_matches_reference(evaluator.snapshot(), reference(truth, results, params))


def test_missed_masks_on_some_images(device):
    truth, results = mask_scene(0)
    ids = image_ids(truth)[1:]
    evaluator = fed(truth, results, Params(iou_type="segm", retain_iou=True), device=device)
    run = reference(truth, reaching(results, 0.5), Params(iou_type="segm", image_ids=ids))
    missed = listed_missed(evaluator.tables(min_score=0.5, image_ids=ids))
    assert missed == [row[:4] for row in expected_missed(run)] != []


def test_missed_without_a_dataset(device):
    truth, results = named_scene(2)
    evaluator = fed(truth, results, Params(retain_iou=True), "per batch", device=device)
    missed = listed_missed(evaluator.tables(min_score=0.5, with_boxes=True))
    expected = expected_missed(reference(truth, reaching(results, 0.5)))
    assert sorted(row[1:] for row in missed) == sorted((*row[1:3], *[None] * 5) for row in expected)


def test_worst_images(device):
    truth, results = named_scene(3)
    evaluator = fed(truth, results, device=device)
    for min_score, threshold in (("best", best_threshold(reference(truth, results))), (None, -np.inf), (0.8, 0.8)):
        rows = [
            {name: row[name] for name in ("image_id", "file_name", "n_gt")}
            | {name: row[f"{name}_at_50"] for name in ("tp", "fp", "fn")}
            for row in expected_per_image(reference(truth, reaching(results, threshold)))
        ]
        expected = sorted((row for row in rows if row["fp"] + row["fn"]), key=lambda row: -row["fp"] - row["fn"])
        assert evaluator.worst_images(100, min_score=min_score).to_pylist() == expected
    assert evaluator.worst_images(3) == evaluator.worst_images(100, min_score="best")[:3]


def test_slices(device):
    truth, results = named_scene(4)
    ids = image_ids(truth)
    slices = {"first": ids[:4], "rest": ids[4:]}
    kept = reaching(results, best_threshold(reference(truth, results)))
    for name, summary in fed(truth, results, device=device).slice_by(slices, min_score="best").items():
        assert_matches_reference(summary, reference(truth, kept, Params(image_ids=slices[name])))


def test_lvis(device):
    truth, results = federated(0)
    params = Params(retain_iou=True, max_dets=[12])
    summary, tables = fed(truth, results, params, device=device).snapshot_with_tables(min_score=0.5)
    fresh = fed(truth, reaching(results, 0.5), params)
    assert_same_summary(summary, fresh.snapshot())
    assert tables.missed == fresh.tables().missed
    assert len(tables.missed) == sum(tables.per_image["fn_at_50"].to_pylist()) > 0


@pytest.mark.parametrize("seed", range(3))
def test_error_types(device, seed):
    truth, results = named_scene(seed)
    params = Params(error_analysis=True)
    kept = reaching(results, best_threshold(reference(truth, results)))
    evaluator = fed(truth, results, params, device=device)
    fresh = fed(truth, kept, params)
    errors = evaluator.error_types(min_score="best")
    assert errors.ap == pytest.approx(reference(truth, kept).stats[1], abs=1e-12)
    assert errors == fresh.error_types()
    assert np.array_equal(evaluator.confusion_matrix(min_score="best").counts, fresh.confusion_matrix().counts)


@pytest.mark.parametrize("protocol", ["coco", "voc", "ultralytics"])
@pytest.mark.parametrize("parity", ["corrected", "strict"])
def test_error_types_from_every_score(device, protocol, parity):
    truth, results = scene(7, categories=3, detections=24)
    params = Params(error_analysis=True, protocol=protocol)
    evaluator = fed(truth, results, params, device=device, parity=parity)
    for low in sorted({result["score"] for result in results})[::2]:
        assert (
            evaluator.error_types(min_score=low)
            == fed(truth, reaching(results, low), params, parity=parity).error_types()
        )


def test_nothing_to_keep_and_bad_arguments():
    truth, results = named_scene(0)
    params = Params(retain_iou=True, error_analysis=True)
    empty = fed(truth, [], params)
    assert fed(truth, results, params).tables(min_score=np.inf) == empty.tables(min_score="best")
    assert sum(empty.worst_images(100)["fn"].to_pylist()) == empty.error_types(min_score="best").counts["Miss"] > 0
    for bad in ("worst", np.nan, [0.5]):
        with pytest.raises(InvalidConfig, match="min_score"):
            empty.tables(min_score=bad)
    with pytest.raises(InvalidConfig, match="n is 0"):
        empty.worst_images(0)

"""The table of suspect labels, and each detection's error type."""

import collections
import json

import pytest

from bench import label_errors as planting
from gpucoco import InvalidConfig, Params
from tests.analysis_scenes import fed

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
PARAMS = Params(retain_iou=True, error_analysis=True)


def scene():
    """Image 1 has an unlabelled cat beside a labelled one, 2 a cat labelled dog, 3 a shifted box, 4 second guesses."""
    labels = [(1, 1, 0), (2, 2, 0), (3, 1, 20), (4, 1, 0)]
    found = [(1, 1, 0, 0.99), (1, 1, 25, 0.9), (2, 1, 0, 0.95), (2, 2, 0, 0.1), (3, 1, 0, 0.8)]
    found += [(4, 1, 0, 0.99), (4, 1, 2, 0.97), (4, 2, 0, 0.96), (4, 2, 100, 0.2)]
    truth = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(1, 5)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"id": 10 * image, "image_id": image, "category_id": label, "bbox": [x, 0, 40, 40], "area": 1600}
            for image, label, x in labels
        ],
    }
    return truth, [{"image_id": n, "category_id": c, "bbox": [x, 0, 40, 40], "score": s} for n, c, x, s in found]


@pytest.mark.parametrize("route", ["at once", "streamed", "merged"])
def test_each_kind_is_listed_and_second_guesses_are_not(device, route):
    table = fed(*scene(), PARAMS, route, device=device).label_errors(min_score=0.5)
    names = "kind score file_name ground_truth_id category_name suggested_category_name bbox_x label_bbox_x"
    assert [tuple(row.values()) for row in table.select(names.split()).to_pylist()] == [
        ("wrong class", 0.95, "2.jpg", 20, "dog", "cat", 0, 0),
        ("not labelled", 0.9, "1.jpg", None, None, "cat", 25, None),
        ("badly placed", 0.8, "3.jpg", 30, "cat", "cat", 0, 20),
    ]


def test_selections_and_empty_sides():
    truth, results = scene()
    evaluator = fed(truth, results, PARAMS)
    assert evaluator.label_errors(min_score=0.5, image_ids=[3])["image_id"].to_pylist() == [3]
    assert evaluator.tables(["label_errors"]).label_errors == evaluator.label_errors()
    assert len(fed(truth, [], PARAMS).label_errors()) == 0
    assert set(fed(truth | {"annotations": []}, results, PARAMS).label_errors()["kind"].to_pylist()) == {"not labelled"}
    pooled = fed(truth, results, Params(retain_iou=True, use_cats=False)).label_errors(min_score=0.5)
    assert pooled["kind"].to_pylist() == ["not labelled", "badly placed"]
    with pytest.raises(InvalidConfig, match="retain_iou"):
        fed(truth, results).label_errors()


def test_per_detection_has_the_error_types_that_are_counted():
    evaluator = fed(*scene(), PARAMS)
    types = collections.Counter(evaluator.tables().per_detection["error_type"].to_pylist())
    assert types.pop(None) == 3
    assert types == {name: evaluator.error_types().counts[name] for name in ("Cls", "Loc", "Dupe", "Bkg")}


def test_planted_errors_that_the_model_is_sure_of_are_listed(real_data):
    files = (json.loads((real_data / "voc_100_detr" / name).read_text()) for name in ("gt.json", "dt.json"))
    counts = planting.count(*files, seeds=3)
    for kind in planting.KINDS:
        assert counts[kind]["sure and listed"] >= 0.9 * counts[kind]["sure"] > 0


def test_ground_truth_may_come_with_the_batches():
    names = ["kind", "image_id", "category_id", "bbox_x", "label_bbox_x"]
    tables = (
        fed(*scene(), PARAMS, route).label_errors(min_score=0.5).select(names) for route in ("per batch", "merged")
    )
    assert next(tables) == next(tables)

"""A threshold for each class, against trying every score on results that are filtered beforehand."""

import pickle

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params, Thresholds
from tests.analysis_scenes import fed, samples_of
from tests.oracle import reference
from tests.scenes import scene

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rule", [{}, *({rate: x} for rate in ("min_precision", "min_recall") for x in (0, 0.3, 1))])
def test_each_class_gets_the_score_that_a_search_finds(device, seed, rule):
    truth, results = scene(seed)
    scores, correct, category = samples_of(reference(truth, results))
    evaluator = fed(truth, results, device=device)
    chosen = evaluator.thresholds(**rule)
    for row in chosen.per_class.to_pylist():
        own = category == row["category_id"]
        tried = np.unique(scores[own])
        kept = scores[own] >= tried[:, None]
        tp, objects = (kept & correct[own]).sum(axis=1), row["tp"] + row["fn"]
        if "min_precision" in rule:
            fitting = tried[tp / kept.sum(axis=1) >= rule["min_precision"]][:1]
        elif "min_recall" in rule:
            fitting = tried[(tp > 0) & (tp / max(objects, 1) >= rule["min_recall"])][-1:]
        else:
            f1 = 2 * tp / (kept.sum(axis=1) + objects)
            fitting = tried[(tp > 0) & (f1 == f1.max(initial=0))][-1:]
        assert fitting.tolist() == [row["threshold"]] * row["met"]
    assert evaluator.per_class_points(min_score=chosen) == chosen.per_class.drop_columns("met")


@pytest.mark.parametrize("seed", range(3))
def test_analyses_equal_those_of_filtered_results(device, seed):
    truth, results = scene(seed)
    ids = [category["id"] for category in truth["categories"]]
    limits = dict(zip(ids, np.random.default_rng(seed).random(len(ids)).tolist(), strict=True)) | {ids[0]: None}
    kept = [each for each in results if each["score"] >= (limits[each["category_id"]] or np.inf)]
    whole, filtered = (fed(truth, given, device=device) for given in (results, kept))
    assert whole.tables(min_score=limits) == filtered.tables()


def test_error_types_count_a_label_whose_finder_is_below_its_own_threshold():
    truth = {"annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "area": 81}]}
    truth["images"] = [{"id": 1}]
    truth["categories"] = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    results = [{"image_id": 1, "category_id": c, "bbox": [0, 0, 9, 9], "score": s} for c, s in ((1, 0.6), (2, 0.5))]
    whole, filtered = (fed(truth, given, Params(error_analysis=True)) for given in (results, results[1:]))
    assert str(whole.error_types(min_score={"cat": 0.7, "dog": 0.4})) == str(filtered.error_types())


def test_the_file_and_the_pickle_keep_every_digit(tmp_path):
    evaluator = fed(*scene(0))
    chosen = evaluator.thresholds(min_precision=0.5)
    chosen.save(tmp_path / "t.json")
    copy = pickle.loads(pickle.dumps(chosen))
    assert Thresholds.load(tmp_path / "t.json") == chosen == copy
    assert copy.as_json() == chosen.as_json()
    assert "<td>" in chosen._repr_html_()


@pytest.mark.parametrize("text", ["[]", "{}", '{"min_scores": {"cat": "high"}}'])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(InvalidConfig, match=r"t\.json: .*min_scores"):
        Thresholds.load(tmp_path / "t.json")


def test_bad_requests_are_refused():
    evaluator = fed(*scene(0))
    with pytest.raises(InvalidConfig, match="no threshold for the class"):
        evaluator.tables(min_score={"unicorn": 0.5})
    with pytest.raises(InvalidConfig, match="not both"):
        evaluator.thresholds(min_precision=0.5, min_recall=0.5)
    assert set(fed(scene(0)[0], []).thresholds().values()) == {None}

"""`compat`'s LVIS classes, run through the same calls as the lvis package's own."""

import copy
import json
import sys

import numpy as np
import pytest

from gpucoco import compat
from tests.compat_calls import masked
from tests.oracle import assert_same_bits
from tests.scenes import image_ids
from tests.test_lvis import federated, lvis_reference  # noqa: F401

pytestmark = pytest.mark.usefixtures("lvis_reference")


@pytest.fixture(params=[False, True], ids=["masks", "masks and boxes"])
def files(tmp_path, request):
    truth, results = federated(1, lambda seed, **shape: masked(seed, boxes=request.param, **shape))
    for name, content in (("gt.json", truth), ("dt.json", results)):
        (tmp_path / name).write_text(json.dumps(content))
    return truth, results, str(tmp_path / "gt.json"), str(tmp_path / "dt.json")


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize(("cap", "form"), [(300, "path"), (5, "path"), (5, "dicts read"), (-1, "list"), (300, "some")])
def test_the_usual_calls_give_the_same_results_and_output(files, iou_type, cap, form, capsys):
    truth, results, truth_path, results_path = files

    def calls(api):
        ground_truth = api.LVIS(truth_path)
        found = api.LVISResults(ground_truth, results_path if form == "path" else copy.deepcopy(results), cap)
        if form == "dicts read":
            assert found.anns
        run = api.LVISEval(ground_truth, found, iou_type)
        if form == "list":
            run.params.max_dets = cap
        if form == "some":
            run.params.img_ids = image_ids(truth)[2:]
            run.params.cat_ids = run.params.cat_ids[1:]
        run.run()
        run.print_results()
        return run, capsys.readouterr().out

    ours, our_lines = calls(compat)
    theirs, their_lines = calls(sys.modules["lvis"])
    assert our_lines == their_lines
    assert list(ours.get_results().items()) == list(theirs.get_results().items())
    assert ours.eval["counts"] == theirs.eval["counts"]
    for name in ("precision", "recall"):
        assert_same_bits(ours.eval[name], theirs.eval[name])


def test_queries(files, tmp_path):
    truth, _, truth_path, results_path = files
    ids = image_ids(truth)
    (tmp_path / "none.json").write_text("[]")

    def calls(api):
        ground_truth = api.LVIS(truth_path)
        found = api.LVISResults(ground_truth, results_path, 4)
        categories = ground_truth.get_cat_ids()
        for nothing in ([], str(tmp_path / "none.json")):
            with pytest.raises(IndexError):
                api.LVISResults(ground_truth, nothing)
        return [
            [categories, ground_truth.get_img_ids(), ground_truth.get_ann_ids(), ground_truth.get_ann_ids([])],
            [
                ground_truth.get_ann_ids(ids[:5], categories[:4]),
                ground_truth.get_ann_ids(None, categories, [600, 5000]),
            ],
            [ground_truth.load_anns(), ground_truth.load_cats(None), ground_truth.load_imgs(ids[:2])],
            [ground_truth.cat_img_map, ground_truth.ann_to_mask(truth["annotations"][0])],
            [[(each["id"], each["area"], each["score"]) for each in found.get_top_results(id, 0.3)] for id in ids],
        ]

    np.testing.assert_equal(calls(compat), calls(sys.modules["lvis"]))


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("whose", ["truth", "results", "both", "truth, with a path"])
def test_the_lvis_packages_own_objects_are_taken(files, iou_type, whose):
    *_, truth_path, results_path = files
    real = sys.modules["lvis"]
    cap = 300 if "path" in whose else 5
    theirs = real.LVISEval(real.LVIS(truth_path), real.LVISResults(truth_path, results_path, cap), iou_type)
    theirs.run()
    truth = (compat if whose == "results" else real).LVIS(truth_path)
    found = (
        compat.LVISResults(truth, results_path, cap)
        if whose == "truth"
        else real.LVISResults(truth_path, results_path, cap)
    )
    ours = compat.LVISEval(truth, results_path if "path" in whose else found, iou_type)
    ours.run()
    assert ours.lvis_gt is truth
    assert ours.get_results() == theirs.get_results()
    assert_same_bits(ours.eval["precision"], theirs.eval["precision"])


def test_the_results_of_load_res_are_capped_as_their_figures_say(files):
    *_, truth_path, results_path = files
    real = sys.modules["lvis"]
    theirs = real.LVISEval(truth_path, real.LVISResults(truth_path, results_path, 5), "bbox")
    truth = compat.COCO(truth_path)
    ours = compat.LVISEval(truth, truth.loadRes(results_path), "bbox")
    for run in (ours, theirs):
        run.params.max_dets = 5
        run.run()
    assert ours.get_results() == theirs.get_results()
    with pytest.raises(TypeError, match="a dict was given"):
        compat.LVISEval(files[0], results_path)


def test_an_evaluation_builds_no_dicts(files):
    *_, truth_path, results_path = files
    run = compat.LVISEval(truth_path, results_path, "bbox")
    run.run()
    assert "anns" not in vars(run.lvis_gt) | vars(run.lvis_dt)

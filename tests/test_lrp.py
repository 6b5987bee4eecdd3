"""Optimal LRP, against its authors' figures and a short model on pycocotools' matches."""

import json
import pickle

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params, PartialError, StreamingEvaluator
from tests.analysis_scenes import ROUTES, cells_of, fed
from tests.oracle import reference
from tests.scenes import scene

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")


def modelled(run, area):
    """{category id: oLRP} for the classes that have objects in the area range."""
    rows, objects = {}, {}
    for cell in cells_of(run, area):
        image, category = cell["image_id"], cell["category_id"]
        objects[category] = objects.get(category, 0) + np.count_nonzero(cell["gtIgnore"] == 0)
        given = [gt["id"] for gt in run._gts[image, category]]
        for rank, (score, gt) in enumerate(zip(cell["dtScores"], cell["dtMatches"][0], strict=True)):
            if not cell["dtIgnore"][0][rank]:
                iou = run.ious[image, category][rank, given.index(gt)] if gt else 0
                rows.setdefault(category, []).append((score, iou))
    figures = {}
    for category in filter(objects.get, objects):
        ious = np.array([iou for _, iou in sorted(rows.get(category, []), key=lambda row: -row[0])])
        tp, fp = np.cumsum(ious > 0), np.cumsum(ious == 0)
        fn = objects[category] - tp
        figures[category] = (((tp - np.cumsum(ious)) / 0.5 + fp + fn) / (tp + fp + fn)).min(initial=1)
    return figures


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_the_models(device, seed, route):
    truth, results = scene(seed)
    run = reference(truth, results)
    found = fed(truth, results, Params(lrp=True), route, device=device).lrp()
    by_class = {row["category_id"]: row["olrp"] for row in found.per_class.to_pylist() if row["olrp"] is not None}
    assert by_class == modelled(run, 0)
    for area, name in enumerate(("oLRP", "small", "medium", "large")):
        assert found.metrics[name] == np.mean([*modelled(run, area).values()] or -1)
    assert pickle.loads(pickle.dumps(found)) == found


def test_the_reference_figures(real_data):
    folder = real_data / "coco_val2014_bbox"
    expected = json.loads((folder / "olrp.json").read_text())
    evaluator = StreamingEvaluator(folder / "gt.json", Params(lrp=True))
    evaluator.update(folder / "dt.json")
    found = evaluator.lrp()
    assert found.metrics == {name: expected[name] for name in ("oLRP", "loc", "fp", "fn", "small", "medium", "large")}
    for name, values in expected["per_class"].items():
        assert found.per_class[name.rpartition("olrp_")[2].replace("lrp_opt_thr", "threshold")].to_pylist() == [
            None if value == -1 else value for value in values
        ]


def test_it_must_be_asked_for_before_matching():
    truth, results = scene(0)
    plain = fed(truth, results)
    with pytest.raises(InvalidConfig, match="lrp=True"):
        plain.lrp()
    with pytest.raises(PartialError, match="its lrp is False"):
        StreamingEvaluator.from_partials(truth, Params(lrp=True), [plain.snapshot_to_partial()])
    with pytest.raises(InvalidConfig, match="below 1"):
        Params(lrp=True, iou_thresholds=[1])

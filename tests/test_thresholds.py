"""Calibration and operating points, against a few lines of NumPy on pycocotools' matches."""

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params
from tests.analysis_scenes import ROUTES, cells_of, fed, samples_of
from tests.oracle import reference
from tests.scenes import scene

pytestmark = pytest.mark.kernels

PARAMS = Params(max_dets=[1, 2, 6])


def plain_bins(score, correct, edges):
    place = np.minimum(np.searchsorted(edges, score, side="right") - 1, len(edges) - 2)
    count, scores, hits = (np.bincount(place, weights, len(edges) - 1) for weights in (None, score, correct))
    with np.errstate(invalid="ignore"):
        return count, scores / count, hits / count


def plain_errors(count, mean_score, accuracy):
    gaps = np.abs(accuracy - mean_score)[count > 0]
    return [np.average(gaps, weights=count[count > 0]), gaps.max()] if count.any() else [np.nan] * 2


@pytest.mark.parametrize("scores", ["distinct", "tied", "below float32 precision"])
@pytest.mark.parametrize(("binning", "n_bins", "threshold"), [("quantile", 15, 0), ("equal_width", 40, 8)])
def test_calibration(device, scores, binning, n_bins, threshold):
    truth, results = scene(1, scores, images=14, detections=30)
    cells = fed(truth, results, PARAMS, device=device).snapshot_with_cells()[1]
    ours = cells.calibration(iou=0.5 + threshold / 20, n_bins=n_bins, binning=binning, min_score=0.25, per_class=True)
    score, correct, category = samples_of(reference(truth, results, PARAMS), threshold)
    score, correct, category = (column[score >= 0.25] for column in (score, correct, category))
    steps = np.arange(n_bins + 1) / n_bins
    edges = np.unique(np.quantile(score, steps) if binning == "quantile" else np.linspace(score.min(), 1, n_bins + 1))
    count, mean_score, accuracy = plain_bins(score, correct, edges)

    table = ours.reliability.to_pydict()
    assert (ours.n_detections, ours.effective_n_bins) == (len(score), len(edges) - 1)
    assert [*table["score_lo"], table["score_hi"][-1]] == edges.tolist()
    assert table["count"] == count.tolist()
    np.testing.assert_allclose([table["mean_score"], table["accuracy"]], [mean_score, accuracy], rtol=1e-14)
    np.testing.assert_allclose([ours.ece, ours.mce], plain_errors(count, mean_score, accuracy), rtol=1e-12)
    for end in (np.array(table["ci_lo"]), np.array(table["ci_hi"])):  # Wilson's ends solve this equation
        np.testing.assert_allclose(count * (accuracy - end) ** 2, 1.959963984540054**2 * end * (1 - end), atol=1e-12)
    assert (np.array(table["ci_lo"]) < table["ci_hi"])[count > 0].all()
    by_class = ours.reliability_per_class["count"].to_numpy().reshape(-1, len(count))
    for row in ours.per_class.to_pylist():
        own = category == row["category_id"]
        bins = plain_bins(score[own], correct[own], edges)
        assert (row["n"], by_class[row["class_id"]].tolist()) == (own.sum(), bins[0].tolist())
        np.testing.assert_allclose([row["ece"], row["mce"]], plain_errors(*bins), rtol=1e-12)


def test_calibration_of_one_score_is_undefined():
    truth, results = scene(1)
    ours = fed(truth, [result | {"score": 0.5} for result in results]).calibration(per_class=True)
    assert np.isnan([ours.ece, ours.mce, *ours.per_class["ece"].to_pylist()]).all()
    assert (ours.effective_n_bins, len(ours.reliability)) == (0, 0)
    assert sum(ours.per_class["n"].to_pylist()) == ours.n_detections > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_bins": 0}, "n_bins"),
        ({"iou": 0.52}, "thresholds evaluated"),
        ({"binning": "wide"}, "binning"),
        ({"min_score": np.nan}, "min_score"),
        ({}, "scores from 0 to 1"),
    ],
)
def test_calibration_refuses(options, message):
    with pytest.raises(InvalidConfig, match=message):
        fed(*scene(1, "logits")).calibration(**options)


def plain_point(score, correct, objects, threshold):
    kept = np.zeros(len(score), bool) if threshold is None else score >= threshold
    tp, fp = int((kept & correct).sum()), int((kept & ~correct).sum())
    rates = {"precision": (tp, tp + fp), "recall": (tp, objects), "f1": (2 * tp, tp + fp + objects)}
    rates = {name: above / below if below else None for name, (above, below) in rates.items()}
    return {"threshold": threshold, **rates, "tp": tp, "fp": fp, "fn": objects - tp}


def plain_best(score, correct, objects):
    points = [plain_point(score, correct, objects, threshold) for threshold in np.unique(score)[::-1].tolist()]
    return max(points, key=lambda point: point["f1"]) if correct.any() else plain_point(score, correct, objects, None)


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize("scores", ["distinct", "tied", "logits", "denormal"])
def test_operating_points(device, scores, use_cats):
    truth, results = scene(2, scores, images=14, detections=20)
    params = Params(max_dets=[1, 2, 6], use_cats=use_cats)
    ours = fed(truth, results, params, device=device).operating_points(iou=0.75)
    run = reference(truth, results, params)
    score, correct, category = samples_of(run, 5)
    objects = dict.fromkeys(run.params.catIds, 0)
    for cell in cells_of(run):
        objects[cell["category_id"]] += int(np.count_nonzero(cell["gtIgnore"] == 0))
    total, grid = sum(objects.values()), ours.curve["threshold"].to_pylist()
    assert grid[0] <= score.min() < score.max() <= grid[-1]
    assert ours.best == plain_best(score, correct, total)
    assert ours.curve.to_pylist() == [plain_point(score, correct, total, threshold) for threshold in grid]
    by_class = [(score[category == id], correct[category == id], count) for id, count in objects.items()]
    best, curve = (
        table.drop_columns(["category_id", "category_name"]).to_pylist()
        for table in (ours.best_per_class, ours.curve_per_class)
    )
    assert best == [plain_best(*own) for own in by_class]
    assert curve == [plain_point(*own, threshold) for own in by_class for threshold in grid]


@pytest.mark.parametrize("route", ROUTES[1:])
def test_neither_route_nor_device_changes_a_bit(device, route):
    truth, results = scene(3, "distinct", images=12)
    ours, theirs = fed(truth, results, route=route, device=device), fed(truth, results, device="cpu")
    assert ours.calibration() == theirs.calibration()
    points = [evaluator.operating_points(thresholds=[0.7, 0.2]) for evaluator in (ours, theirs)]
    assert (points[0].best, points[0].curve) == (points[1].best, points[1].curve)
    assert points[0].curve["threshold"].to_pylist() == [0.7, 0.2]

"""Thresholds, what got worse, and the commands' gates, against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params, compare
from gpucoco.cli import main
from tests.analysis_scenes import cells_of, fed, samples_of
from tests.oracle import reference
from tests.test_lvis import federated
from tests.test_min_score import best_threshold, named_scene, reaching
from tests.test_tables import expected_per_class, expected_per_image

TRUTH, RESULTS = named_scene(1)
FEWER = RESULTS[::3]
RUN = reference(TRUTH, RESULTS)
AP = float(RUN.stats[0])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lvis_truth, lvis_results = federated(0)
    files = {"gt": TRUTH, "dt": RESULTS, "fewer": FEWER, "none": [], "lvis": lvis_truth, "lvis_dt": lvis_results}
    files["empty"] = TRUTH | {"annotations": []}
    for name, content in files.items():
        Path(name).write_text(json.dumps(content))
    return lambda line: (main(line.split()), *capsys.readouterr())


def point_at(threshold):
    scores, correct, _ = samples_of(RUN)
    gts = sum(np.count_nonzero(cell["gtIgnore"] == 0) for cell in cells_of(RUN))
    kept = np.count_nonzero(scores >= threshold)
    tp = correct[scores >= threshold].sum()
    rates = {"threshold": threshold, "precision": tp / kept, "recall": tp / gts, "f1": 2 * tp / (kept + gts)}
    return rates | {"tp": tp, "fp": kept - tp, "fn": gts - tp}


def lowest_reaching(precision):
    points = map(point_at, sorted(set(next(samples_of(RUN)))))
    return next((point for point in points if point["precision"] >= precision), None)


def test_the_lowest_threshold_that_reaches_a_precision(device):
    evaluator = fed(TRUTH, RESULTS, device=device)
    for precision in {0, 1, *(point_at(score)["precision"] for score in set(next(samples_of(RUN))))}:
        assert evaluator.operating_points(min_precision=precision).at_precision == lowest_reaching(precision)
    assert fed(TRUTH, [], device=device).operating_points(min_precision=0).at_precision is None
    with pytest.raises(InvalidConfig, match="from 0 to 1"):
        evaluator.operating_points(min_precision=90)


@pytest.mark.parametrize("min_score", ["best", 0.3])
def test_what_got_worse(device, min_score):
    comparison = compare(fed(TRUTH, RESULTS, device=device), fed(TRUTH, FEWER, device=device), 8, min_score=min_score)
    runs = RUN, reference(TRUTH, FEWER)
    thresholds = tuple(map(best_threshold, runs)) if min_score == "best" else (min_score, min_score)
    assert comparison.min_scores == thresholds
    sides = [expected_per_image(reference(TRUTH, kept)) for kept in map(reaching, (RESULTS, FEWER), thresholds)]
    rises = [
        (b["fp_at_50"] + b["fn_at_50"] - a["fp_at_50"] - a["fn_at_50"], a["image_id"], a["file_name"], b["fn_at_50"])
        for a, b in zip(*sides, strict=True)
    ]
    listed = comparison.worse_images.select(["more_errors", "image_id", "file_name", "fn_b"]).to_pylist()
    expected = sorted((row for row in rises if row[0] > 0), key=lambda row: -row[0])
    assert [tuple(row.values()) for row in listed] == expected != []
    pairs = zip(*map(expected_per_class, runs), strict=True)
    falls = sorted((b["ap"] - a["ap"], a["category_id"]) for a, b in pairs if a["ap"] and b["ap"] < a["ap"])
    assert [(row["difference"], row["category_id"]) for row in comparison.worse_classes.to_pylist()] == falls != []


def test_the_command_prints_thresholds(command):
    best = point_at(best_threshold(RUN))
    printed = json.loads(
        command("eval gt dt --json --min-precision 0.1 --worst-images 2 --per-class --min-score best")[1]
    )
    kept = reference(TRUTH, reaching(RESULTS, best["threshold"]))
    assert printed["best"] == {"iou": 0.5, **best}
    assert printed["at_precision"] == {"iou": 0.5, **lowest_reaching(0.1)}
    assert printed["stats"] == RUN.stats.tolist()
    assert printed["per_class"] == expected_per_class(kept)
    assert printed["worst_images"] == fed(TRUTH, RESULTS).worst_images(2).to_pylist()
    line = command("eval gt dt")[1].splitlines()[-1]
    assert f"precision {best['precision']:.3f}, recall {best['recall']:.3f}" in line
    assert float(line.split()[-1]) == best["threshold"]
    assert command("eval gt none --min-precision 0.5")[1].endswith(
        ": none\nLowest threshold with precision 0.5: none\n"
    )


def test_requirements(command):
    assert command(f"eval gt dt --require AP>={AP!r} --require AP<={AP!r} --require AR100>0")[::2] == (0, "")
    status, out, err = command(f"eval gt dt --json --tables out --require AP>{AP!r} --require AP50>0 --require AR1<0")
    assert (status, len(json.loads(out)["failed"]), err.count("gpucoco: failed:")) == (3, 2, 2)
    assert Path("out/per_class.parquet").exists()
    status, _, err = command("eval empty dt --require AP<=1 --min-precision 0")
    assert (status, "AP is undefined" in err) == (3, True)
    assert command("eval lvis lvis_dt --require APf>=0")[0] == 0
    assert command("eval gt dt --max-dets 1,10,100,300 --require AR300>0")[0] == 0
    assert command("eval gt dt --partial part --require AP>0")[0] == 1
    assert command("eval gt dt --partial part")[0] == 0
    assert command("merge gt part --shards 1 --require AP>0.99")[0] == 3


@pytest.mark.parametrize(
    "line",
    [
        *(f"eval absent absent --require {text}" for text in ("mAP>=0.4", "AP", "AP=0.4", "AP>=40", "AP>=nan")),
        "eval gt absent --require APr>=0.1",
        "merge absent absent --require AR500>0",
    ],
)
def test_a_wrong_requirement_is_refused_before_the_work(command, line):
    with pytest.raises(SystemExit, match="2"):
        command(line)


def test_fail_on_drop(command):
    status, out, err = command("compare gt dt none --fail-on-drop --n-bootstrap 50")
    assert (status, "AP fell" in err, "Classes that got worse: 3" in out) == (3, True, True)
    for line in ("dt none", "none dt --fail-on-drop", "dt dt --fail-on-drop"):
        assert command(f"compare gt {line} --n-bootstrap 50")[0] == 0
    assert command("compare empty dt dt --fail-on-drop --n-bootstrap 50")[0] == 3
    printed = json.loads(command("compare gt dt fewer --json --n-bootstrap 8")[1])
    assert printed["worse_images"] == compare(fed(TRUTH, RESULTS), fed(TRUTH, FEWER), 8).worse_images.to_pylist()


@pytest.mark.parametrize("threshold", [0.3, 0.6, 2.0])
def test_rates_are_read_at_min_score(command, threshold):
    printed = json.loads(command(f"eval gt dt --min-score {threshold} --json")[1])["at_min_score"]
    if threshold > 1:
        assert (printed["precision"], printed["recall"]) == (None, 0)
        assert command("eval gt dt --min-score 2 --require precision>=0")[0] == 3
        return
    expected = point_at(threshold)
    assert printed == {"iou": 0.5, **expected}
    for name in ("precision", "recall", "f1"):
        gate = f"eval gt dt --min-score {threshold} --require {name}"
        assert command(f"{gate}>={float(expected[name])!r}")[0] == 0
        status, out, err = command(f"{gate}>{float(expected[name])!r}")
        assert (status, f"at scores from {threshold}" in err, "At --min-score: precision" in out) == (3, True, True)


def test_without_min_score_rates_are_those_that_are_printed(command):
    own = fed(TRUTH, RESULTS, Params(protocol="ultralytics")).snapshot().metrics["recall"]
    for protocol, recall in (("coco", float(point_at(best_threshold(RUN))["recall"])), ("ultralytics", own)):
        assert (
            command(f"eval gt dt --protocol {protocol} --require recall>={recall} --require recall<={recall}")[0] == 0
        )


@pytest.mark.parametrize("line", ["gt dt", "lvis lvis_dt", "gt dt --protocol voc", "gt dt --max-dets 5,50"])
@pytest.mark.parametrize("wrong", ["recal", "APr", "AR10"])
def test_every_name_that_is_offered_is_accepted(command, capsys, line, wrong):
    try:
        status, out, _ = command(f"eval {line} --json --require {wrong}>=0")
    except SystemExit:
        offered = capsys.readouterr().err.partition("choose from ")[2].strip().split(", ")
        assert {"AP50", "recall"} <= set(offered)
        assert command(f"eval {line} " + " ".join(f"--require {name}>=0" for name in offered))[0] in (0, 3)
    else:
        assert status in (0, 3)
        assert wrong in json.loads(out)["metrics"]


def one_object_per_image(sizes):
    """Ground truth with so many objects in each class, and perfect results."""
    labels = np.repeat(np.arange(len(sizes)), sizes).tolist()
    objects = [{"image_id": n, "category_id": label, "bbox": [0, 0, 9, 9]} for n, label in enumerate(labels)]
    truth = {
        "images": [{"id": n} for n in range(len(labels))],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(len(sizes))],
        "annotations": [each | {"id": each["image_id"] + 1} for each in objects],
    }
    return truth, [each | {"score": 0.9} for each in objects]


def test_fail_on_drop_sees_a_lost_class_under_a_rising_mean(command):
    truth, perfect = one_object_per_image([40, 40, 40])
    a = [each for each in perfect if each["category_id"] == 0 or each["image_id"] % 5 == 0]
    for name, content in {"gt": truth, "a": a, "b": perfect[40:]}.items():
        Path(name).write_text(json.dumps(content))
    status, out, _ = command("compare gt a b --fail-on-drop --json")
    printed = json.loads(out)
    assert (status, printed["metrics"]["AP"]["ci_lo"] > 0) == (3, True)
    assert [line.split(" fell")[0] for line in printed["failed"]] == ["AP of 'class 0'"]


@pytest.mark.parametrize(("classes", "fewest"), [(3, 7), (80, 13), (1200, 19)])
def test_a_lost_class_needs_more_images_among_more_classes(classes, fewest):
    params = Params(iou_thresholds=[0.5], recall_thresholds=[0.5])
    truth, perfect = one_object_per_image([fewest, fewest - 2, 1, *[1] * (classes - 3)])
    lost = [each for each in perfect if each["category_id"] > 2]
    comparison = compare(fed(truth, perfect, params), fed(truth, lost, params), 200)
    assert len(comparison.worse_classes) == 3
    assert comparison.fallen_classes["category_id"].to_pylist() == [0]


@pytest.mark.parametrize("sizes", [[60] * 3, [1, 2, 3, 5, 8, 13, 21, 34] * 10])
def test_equally_good_models_seldom_have_a_fallen_class(sizes):
    params = Params(iou_thresholds=[0.5], max_dets=[100])
    truth, perfect = one_object_per_image(sizes)
    rng = np.random.default_rng(0)
    alarms = 0
    for seed in range(40):
        a, b = (fed(truth, [each for each in perfect if rng.random() < 0.6], params) for _ in range(2))
        alarms += len(compare(a, b, 100, seed).fallen_classes) > 0
    assert alarms <= 3  # At most 1 is expected.

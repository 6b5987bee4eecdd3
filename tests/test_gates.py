"""Thresholds, what got worse, and the commands' gates, against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpucoco import InvalidConfig, compare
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
    assert command("merge gt part --require AP>0.99")[0] == 3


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

"""Thresholds, label errors, slices, oLRP and comparisons of several models, through the command."""

import json
from pathlib import Path

import pytest

import gpucoco
from gpucoco import Params
from gpucoco.cli import main
from gpucoco.cli.provenance import telling_names
from tests.analysis_scenes import fed
from tests.test_slice_fields import labelled

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
TRUTH, RESULTS = labelled(6)
RUNS = {"old": RESULTS, "same": RESULTS, "bad": RESULTS[:1]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command as text and with --json, and returns the status, the object and the text."""
    monkeypatch.chdir(tmp_path)
    for name, content in {"gt": TRUTH, "dt": RESULTS, **{f"{name}/dt": own for name, own in RUNS.items()}}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(content))

    def command(line, *further):
        status = main([*line.split(), *further])
        out, err = capsys.readouterr()
        assert main([*line.split(), *further, "--json"]) == status
        return status, json.loads(capsys.readouterr().out or "null"), out + err

    return command


@pytest.mark.parametrize(
    ("flags", "rule"),
    [("", {}), ("--min-precision 0.4", {"min_precision": 0.4}), ("--min-recall 0.2", {"min_recall": 0.2})],
)
def test_saved_thresholds_give_the_figures_that_chose_them(run, flags, rule):
    expected = fed(TRUTH, RESULTS).thresholds(**rule)
    assert run(f"eval gt dt --save-thresholds t.json {flags}")[1]["thresholds"] == expected.as_json()
    _, printed, text = run("eval gt dt --min-score t.json")
    assert printed["per_class_points"] == expected.per_class.drop_columns("met").to_pylist()
    assert printed["at_min_score"]["tp"] == sum(expected.per_class["tp"].to_pylist())
    assert printed["inputs"] == {"ground_truth": "gt", "results": "dt", "min_score_file": "t.json"}
    assert "each class's own threshold" in text
    row = max(printed["per_class_points"], key=lambda row: row["tp"])
    for relation, status in ((">=", 0), (">", 3)):
        gate = f"recall/{row['category_name']} {relation} {row['recall']!r}"
        assert run("eval gt dt --min-score t.json --require", gate)[0] == status


def test_gates_on_a_classes_ap(run, capsys):
    figures = fed(TRUTH, RESULTS).per_class_metrics()
    for name in (f"ap50/{category['name']}" for category in TRUTH["categories"]):
        assert run("eval gt dt --require", f"{name}>={figures.get(name, 0)!r}")[0] == (0 if name in figures else 3)
    for gate, cause in (("ap/unicorn", "no class 'unicorn'"), ("speed/x", "no 'speed'")):
        with pytest.raises(SystemExit, match="2"):
            run(f"eval gt absent --require {gate}>=0")
        assert cause in capsys.readouterr().err


def test_label_errors_and_lrp(run):
    evaluator = fed(TRUTH, RESULTS, Params(retain_iou=True, lrp=True))
    suspects = evaluator.label_errors(min_score=0.1)
    _, printed, text = run("eval gt dt --label-errors --lrp --min-score 0.1 --tables out --table-format csv")
    assert printed["label_errors"] == suspects.to_pylist() != []
    assert len(Path("out/label_errors.csv").read_text().splitlines()) == 1 + len(suspects)
    assert evaluator.lrp().metrics.items() <= printed["lrp"].items()
    assert str(evaluator.lrp()) in text
    assert main(["eval", "gt", "dt", "--lrp", "--partial", "p"]) == 0
    assert run("merge gt p --shards 1 --lrp")[1]["lrp"] == printed["lrp"]


def test_slices(run):
    Path("m.csv").write_text("file_name,lux\n" + "".join(f"p{n}.jpg,{n}\n" for n in range(len(TRUTH["images"]))))
    line = "eval gt dt --slice-by time,lux --slice-by occluded --metadata m.csv --n-bootstrap 8 --bins"
    evaluator = fed(TRUTH, RESULTS, Params(retain_iou=True))
    for flag, bins in (("lux=3", [3]), ("lux/2", 2)):
        crossed = evaluator.slice_table(["time", "light"], bins={"light": bins}, n_bootstrap=8)
        occluded = evaluator.slice_table("occluded", metadata=TRUTH, n_bootstrap=8)
        assert run(line, flag)[1]["slices"] == {"time,lux": crossed.to_pylist(), "occluded": occluded.to_pylist()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval gt absent --slice-by wether", "has the field 'wether'"),
        ("eval gt absent --metadata gt", "add --slice-by"),
        ("eval gt absent --slice-by time --bins light/2", "no --slice-by names"),
        ("eval gt absent --min-precision 0.5 --min-recall 0.5", "not both"),
        ("eval gt dt --save-thresholds dt", "would replace the input"),
        ("eval gt dt --min-score absent.json", "absent.json"),
        ("eval gt dt --min-score dt", "min_scores"),
        ("eval gt dt --partial p --label-errors", "to merge"),
        ("eval gt dt --report out --save-thresholds ./out", "two outputs"),
    ],
)
def test_refusals(run, line, cause):
    status, printed, text = run(line)
    assert (status, printed) == (1, None)
    assert cause in text


def test_three_models(run):
    status, printed, text = run("compare gt old/dt same/dt bad/dt --n-bootstrap 40 --fail-on-drop")
    expected = gpucoco.compare_all({name: fed(TRUTH, own) for name, own in RUNS.items()}, n_bootstrap=40)
    assert printed["names"] == list(RUNS)
    for name, comparison in expected.items():
        assert [
            {"metric": figure} | row for figure, row in printed["comparisons"][name]["metrics"].items()
        ] == comparison.metrics.to_pylist()
        assert f"a: old, b: {name}\n{comparison}" in text
    assert status == 3
    assert {line.split(":")[0] for line in printed["failed"]} == {"bad"}
    assert (printed["version"], printed["inputs"]["results"]) == (gpucoco.__version__, [f"{name}/dt" for name in RUNS])
    assert {"n_bootstrap": 40, "max_dets": [1, 10, 100], "parity": "corrected"}.items() <= printed["parameters"].items()


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("runs/a/val/p.json runs/b/val/p.json", ["a", "b"]),
        ("r/old.json r/new.json", ["old.json", "new.json"]),
        ("r/p.json r/b/p.json", ["p.json", "b/p.json"]),
        ("r/p.json r/./p.json", ["p.json (1)", "p.json (2)"]),
    ],
)
def test_names_tell_the_paths_apart(paths, names):
    assert telling_names(paths.split()) == names


def test_the_report_takes_a_file_of_thresholds_and_three_models(run):
    floors = dict.fromkeys(fed(TRUTH, RESULTS).thresholds(), 0.4375)
    floors[min(floors)] = None
    Path("t.json").write_text(json.dumps({"min_scores": floors}))
    assert main(["eval", "gt", "dt", "--min-score", "t.json", "--report", "r.html", "--pictures", "0"]) == 0
    page = Path("r.html").read_text("utf-8")
    assert (page.count("<td>0.4375</td>"), page.count("<td>keeps none</td>")) == (len(floors) - 1, 1)
    assert main(["compare", "gt", *(f"{name}/dt" for name in RUNS), "--n-bootstrap", "8", "--report", "r.html"]) == 0
    assert "<h1>A: old, B: same, C: bad</h1>" in Path("r.html").read_text("utf-8")

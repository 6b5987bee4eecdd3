"""The command line."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpucoco import Params, compare
from gpucoco.analysis.tables import DEFAULT_TABLES
from gpucoco.cli import main
from gpucoco.io.output import replacing
from tests.analysis_scenes import fed
from tests.oracle import reference
from tests.scenes import image_ids, on_images, scene

TRUTH, RESULTS = scene(6)
IDS = image_ids(TRUTH)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {"gt": TRUTH, "dt": RESULTS, "first": on_images(RESULTS, IDS[:4]), "rest": on_images(RESULTS, IDS[4:])}
    for name, content in contents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))


def test_eval_prints_the_references_lines(tmp_path):
    command = [sys.executable, "-m", "gpucoco", "eval", tmp_path / "gt.json", tmp_path / "dt.json"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    summary, best = run.stdout.split("\n\n")
    assert (run.returncode, f"{summary}\n", run.stderr) == (0, reference(TRUTH, RESULTS).printed, "")
    assert best.startswith("Best F1")


def test_json_with_options(device, capsys):
    chosen = ",".join(map(str, IDS[:5]))
    assert (
        main(f"eval gt.json dt.json --json --max-dets 100,2,1 --no-cats --image-ids {chosen} --device {device}".split())
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    expected = reference(TRUTH, RESULTS, Params(max_dets=[1, 2, 100], use_cats=False, image_ids=IDS[:5])).stats
    assert printed["stats"] == list(printed["metrics"].values()) == expected.tolist()


def test_shards_merge(capsys):
    for rank, name in enumerate(("first", "rest", "dt")):
        assert main(f"eval gt.json {name}.json --partial {name}.partial --rank {rank}".split()) == 0
    assert main(["merge", "gt.json", "rest.partial", "first.partial", "--shards", "2"]) == 0
    assert capsys.readouterr().out.startswith(reference(TRUTH, RESULTS).printed)
    assert main(["merge", "gt.json", "dt.partial", "first.partial"]) == 1
    assert "both rank 0 and rank 2" in capsys.readouterr().err


def test_per_class_tables_and_report(capsys):
    pytest.importorskip("matplotlib")
    options = "--per-class --error-analysis --tables out --report out.html"
    assert main(f"eval gt.json dt.json {options}".split()) == 0
    summary, _, classes, errors = capsys.readouterr().out.split("\n\n")
    assert f"{summary}\n" == reference(TRUTH, RESULTS).printed
    assert all(category["name"] in classes for category in TRUTH["categories"])
    assert "Dupe" in errors
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(f"{name}.parquet" for name in DEFAULT_TABLES)
    assert Path("out.html").read_text().count("<svg") == 5


def test_explaining_merged_shards(capsys):
    for name in ("first", "rest"):
        assert main(f"eval gt.json {name}.json --partial {name}.partial --error-analysis".split()) == 0
    printed = []
    merge = "merge gt.json first.partial rest.partial --shards 2"
    for folder, command in (("a", merge), ("b", "eval gt.json dt.json")):
        options = f"--error-analysis --per-class --json --tables {folder} --table per_image --table-format csv"
        assert main(f"{command} {options}".split()) == 0
        printed.append(json.loads(capsys.readouterr().out))
    for own in printed:
        del own["inputs"], own["parameters"], own["version"]
    assert printed[0] == printed[1]
    assert list(printed[0]) == ["stats", "metrics", "best", "per_class", "errors"]
    assert [path.read_text() for path in Path("a").iterdir()] == [Path("b/per_image.csv").read_text()]


def test_compare(capsys):
    command = ["compare", "gt.json", "first.json", "dt.json", "--n-bootstrap", "30", "--seed", "2", "--per-class"]
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    expected = compare(fed(TRUTH, on_images(RESULTS, IDS[:4])), fed(TRUTH, RESULTS), 30, 2)
    assert [{"metric": name} | row for name, row in printed["metrics"].items()] == expected.metrics.to_pylist()
    assert printed["per_class"] == expected.per_class.to_pylist()
    assert main(command) == 0
    assert capsys.readouterr().out.startswith(f"a: first.json, b: dt.json\n{expected}\n\ncategory_id")


def test_demo(capsys):
    assert main(["demo"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 14


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval gt.json absent.json", "absent.json"),
        ("eval gt.json dt.json --device tpu", "tpu"),
        ("eval gt.json dt.json --budget 100", "budget"),
        ("eval gt.json dt.json --partial absent/out", "absent/out"),
        ("merge gt.json dt.json", "partial 0"),
        ("eval gt.json dt.json --partial out --report out.html", "to merge"),
        ("eval gt.json dt.json --tables gt.json", "gt.json"),
        ("compare gt.json dt.json dt.json --n-bootstrap 0", "--n-bootstrap"),
    ],
)
def test_failures_are_one_line(capsys, command, cause):
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err


@pytest.mark.parametrize("command", ["", "eval gt.json", "eval gt.json dt.json --max-dets many"])
def test_wrong_calls_exit_with_2(command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def write():
        with replacing("dt.json") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        assert main(["eval", "gt.json", "dt.json", "--partial", "pipe"]) == 0
    assert pipe.is_fifo()
    assert received.result().startswith(b"\x89GPUCOCO")


def test_each_side_names_its_box_format_as_advised(capsys):
    for folder, line in {"labels": "bus 10 20 50 80", "found": "bus 0.9 10 20 40 60"}.items():
        Path(folder).mkdir()
        Path(folder, "a.txt").write_text(line)
    command = ["eval", "labels", "found", "--json"]
    for advice in (["--gt-box-format", "xyxy"], ["--box-format", "xywh"]):
        assert main(command) == 1
        assert capsys.readouterr().err.endswith(f"Name its format with {advice[0]}\n")
        command += advice
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["AP"] == pytest.approx(1)
    for flag in ("--box-format", "--gt-box-format"):
        assert main(["eval", "gt.json", "dt.json", flag, "xyxy"]) == 1
        assert f" {flag} is " in capsys.readouterr().err


def test_oriented_boxes_and_difficult_objects_need_no_flag(capsys):
    ship = "0 10 10 0 110 100 100 110"
    for path, text in {
        "labelTxt/a.txt": f"{ship} ship 0\n200 0 210 0 210 10 200 10 ship 1",
        "along/Task1_ship.txt": f"a 0.9 {ship}",
        "across/Task1_ship.txt": "a 0.9 100 0 110 10 10 110 0 100",
    }.items():
        Path(path).parent.mkdir()
        Path(path).write_text(text)

    def printed(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert main(["eval", "labelTxt", "across", "--partial", "shard"]) == 0
    for line in ("eval labelTxt across", "merge labelTxt shard"):
        assert (printed(line)["iou_type"], printed(line)["metrics"]["AP50"]) == ("obb", 0)
    assert printed("compare labelTxt along across --n-bootstrap 8")["iou_type"] == "obb"
    assert printed("eval labelTxt along --report out.html")["metrics"]["AP50"] == pytest.approx(1)
    assert printed("eval labelTxt along --no-honor-ignore")["metrics"]["AP50"] == pytest.approx(0.5, abs=0.01)
    assert main(["eval", "labelTxt", "along", "--no-honor-ignore", "--protocol", "voc"]) == 1
    assert "always reads ignore" in capsys.readouterr().err
    upright = printed("eval labelTxt across --iou-type bbox")
    assert ("iou_type" in upright, upright["metrics"]["AP50"]) == (False, pytest.approx(1))
    assert main(["eval", "labelTxt", "along"]) == 0
    assert "--iou-type obb" in capsys.readouterr().out

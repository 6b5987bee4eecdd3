"""The command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpucoco import Params
from gpucoco.cli import main
from gpucoco.files import replacing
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
    assert (run.returncode, run.stdout, run.stderr) == (0, reference(TRUTH, RESULTS).printed, "")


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
    assert main(["merge", "gt.json", "rest.partial", "first.partial"]) == 0
    assert capsys.readouterr().out == reference(TRUTH, RESULTS).printed
    assert main(["merge", "gt.json", "dt.partial", "first.partial"]) == 1
    assert "both rank 0 and rank 2" in capsys.readouterr().err


def test_demo(capsys):
    assert main(["demo"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 12


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval gt.json absent.json", "absent.json"),
        ("eval gt.json dt.json --device tpu", "tpu"),
        ("eval gt.json dt.json --budget 100", "budget"),
        ("eval gt.json dt.json --partial absent/out", "absent/out"),
        ("merge gt.json dt.json", "partial 0"),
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

"""What the command writes, what it must leave alone, and how it words its advice."""

import contextvars
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucoco import StreamingEvaluator
from gpucoco.analysis import tables
from gpucoco.cli import main
from gpucoco.cli.options import make_parser
from gpucoco.errors import FLAGS, option
from tests.oracle import reference
from tests.picture_scenes import picture_scene
from tests.scenes import on_images
from tests.untidy import SECOND, Files, clean

TRUTH, RESULTS = clean("bbox")
EVERYWHERE = [RESULTS[0] | {"image_id": id} for id in range(1, 10)] + RESULTS


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gt.json").write_text(json.dumps(TRUTH))
    Path("dt.json").write_text(json.dumps(RESULTS))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run(command, environment=(), **options):
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, **dict(environment)}
    command = [sys.executable, "-m", "gpucoco", *command.split()]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "command",
    [
        "eval gt.json dt.json --partial dt.json",
        "eval gt.json dt.json --report ./gt.json",
        "eval gt.json dt.json --partial symbolic",
        "eval gt.json symbolic --partial hard",
        "eval gt.json per_class.csv --tables . --table-format csv",
        "merge gt.json 0.partial --report 0.partial",
    ],
)
def test_an_output_never_replaces_an_input(command, capsys):
    if "symbolic" in command:
        if os.name != "posix":
            pytest.skip("a symbolic link needs a privilege")
        os.symlink("dt.json", "symbolic")
    os.link("dt.json", "hard")
    Path("per_class.csv").write_text(json.dumps(RESULTS))
    Path("0.partial").write_bytes(StreamingEvaluator(TRUTH).snapshot_to_partial())
    before = contents()
    assert main(command.split()) == 1
    assert "would replace the input" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("output", [pytest.param("/dev/stdout", marks=pytest.mark.posix), "log"])
def test_a_log_that_stdout_is_appended_to_is_kept(output):
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        assert run(f"eval gt.json dt.json --partial {output}", stdout=log).returncode == 0
    assert main(["eval", "gt.json", "dt.json", "--partial", "alone"]) == 0
    assert Path("log").read_bytes() == b"earlier\n" + Path("alone").read_bytes()


def test_json_is_valid_in_any_locale():
    files = Files("bbox").set("categories", "name", "é樽🦓")
    Path("gt.json").write_text(json.dumps(files.truth))
    done = run("eval gt.json dt.json --json --per-class", {"PYTHONIOENCODING": "latin-1"}, stdout=subprocess.PIPE)
    printed = json.loads(done.stdout.decode("ascii"))
    assert printed["per_class"][0]["category_name"] == "é樽🦓"
    assert printed["stats"] == reference(TRUTH, RESULTS).stats.tolist()


@pytest.mark.parametrize("failing", ["write", "rename"])
def test_tables_are_replaced_all_or_none(failing, monkeypatch, capsys):
    command = ["eval", "gt.json", "dt.json", "--tables", "out"]
    assert main([*command, "--no-cats"]) == 0
    Path("out/per_class.parquet").unlink()
    before = contents()
    write, rename = tables.write_table, Path.replace

    def write_until_full(table, *rest):
        if "ground_truth_id" in table.column_names:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(table, *rest)

    def rename_unless_locked(source, target):
        if "per_pair" in str(source):
            raise PermissionError(errno.EPERM, "Operation not permitted", str(source))
        return rename(source, target)

    with monkeypatch.context() as patch:
        if failing == "write":
            patch.setattr(tables, "write_table", write_until_full)
        else:
            patch.setattr(Path, "replace", rename_unless_locked)
        assert main(command) == 1
    assert capsys.readouterr().err.endswith(f": {str(Path('out/per_pair.parquet'))!r}\n")
    assert contents() == before
    assert main(command) == 0
    assert len(os.listdir("out")) == 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.posix
def test_a_full_disk_is_named(capsys):
    os.mkdir("out")
    os.symlink("/dev/full", "out/per_image.parquet")
    for flags, name in (("--partial /dev/full", "/dev/full"), ("--tables out", "out/per_image.parquet")):
        assert main(f"eval gt.json dt.json {flags}".split()) == 1
        assert capsys.readouterr().err.endswith(f"No space left on device: '{name}'\n")
    with open("/dev/full", "wb") as full:
        done = run("eval gt.json dt.json", stdout=full)
    assert done.returncode == 1
    assert done.stderr == b"gpucoco: error: [Errno 28] No space left on device: '<stdout>'\n"


@pytest.mark.parametrize(
    ("given", "in_python", "as_flag"),
    [
        (["label_map"], "label_map", "--label-map"),
        (["parity", "strict"], 'parity="strict"', "--parity strict"),
        (["max_dets", (1, 10, 300)], "max_dets=[1, 10, 300]", "--max-dets 1,10,300"),
        (["dilation_ratio", 0.0], "dilation_ratio=0.0", "--dilation-ratio 0.0"),
        (["honor_ignore", True], "honor_ignore=True", "--honor-ignore"),
        (["honor_ignore", False], "honor_ignore=False", "no --honor-ignore"),
        (["use_cats", False], "use_cats=False", "--no-cats"),
        (["area_ranges"], "area_ranges", "area_ranges"),
    ],
)
def test_an_option_is_spelled_as_the_caller_types_it(given, in_python, as_flag):
    in_command = contextvars.copy_context()
    in_command.run(FLAGS.set, vars(make_parser().parse_args(["demo"])))
    assert (option(*given), in_command.run(option, *given)) == (in_python, as_flag)


@pytest.mark.parametrize(
    "flags",
    ["--max-dets 0", "--iou-thresholds 2", "--dilation-ratio 2", "--device tpu", "--split val", "--image-ids 99",
     "--category-ids 99", "--gt-box-format xyxy", "--min-precision 2", "--protocol lvis", "--error-analysis --no-cats"],
)  # fmt: skip
def test_a_wrong_value_is_told_by_its_flag(capsys, flags):
    assert main(["eval", "gt.json", "dt.json", *flags.split()]) == 1
    assert flags.split()[0] in capsys.readouterr().err
    assert option("max_dets") == "max_dets"


def test_errors_and_warnings_give_flags(capsys):
    files = Files("bbox").number(range(99)).set("results", "category_id", "label_map", SECOND)
    Path("gt.json").write_text(json.dumps(files.truth))
    Path("image_ids.json").write_text(json.dumps(files.results))
    assert main(["eval", "gt.json", "image_ids.json"]) == 1
    warning, error = capsys.readouterr().err.splitlines()
    assert "--parity strict" in warning
    assert "image_ids.json: record 1: category_id is 'label_map'" in error
    assert "--label-map" in error
    assert "--unknown-categories ignore" in error


def test_merge_counts_its_images_and_refuses_a_gap(capsys):
    shards = {0: [1, 2], 1: [3, 4, 5], 2: [6, 7, 8, 9]}
    for rank, ids in shards.items():
        evaluator = StreamingEvaluator(TRUTH)
        evaluator.update(on_images(RESULTS, ids), image_ids=ids)
        Path(str(rank)).write_bytes(evaluator.snapshot_to_partial(rank))
    assert main(["merge", "gt.json", "2", "0", "1"]) == 0
    assert "9 of 9 images" in capsys.readouterr().err
    for given, missing in ((["0", "2"], 1), (["1", "2"], 0)):
        assert main(["merge", "gt.json", *given]) == 1
        out, err = capsys.readouterr()
        assert not out
        assert f"no partial has rank {missing}" in err
    assert main(["merge", "gt.json", "0", "2", "--allow-missing-ranks"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith(reference(TRUTH, on_images(RESULTS, shards[0] + shards[2])).printed)
    assert "6 of 9 images" in err


def test_merge_names_the_file_and_the_flag_that_differs(capsys):
    assert main(["eval", "gt.json", "dt.json", "--partial", "shard", "--max-dets", "1,10,300"]) == 0
    assert main(["merge", "gt.json", "shard"]) == 1
    assert "shard: partial 0 was made with other parameters: it has --max-dets 1,10,300," in capsys.readouterr().err


@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize("shards", [[[1, 3, 5, 7, 9], [2, 4, 6, 8]], [[1, 2, 3, 4], [6, 7, 8, 9], [5]]])
def test_merge_refuses_a_missing_last_shard(capsys, shards, ranked):
    names = [str(rank) for rank in range(len(shards))]
    for rank, ids in enumerate(shards):
        Path("shard.json").write_text(json.dumps(on_images(EVERYWHERE, ids)))
        assert main(["eval", "gt.json", "shard.json", "--partial", names[rank], *["--rank", names[rank]] * ranked]) == 0
    for flags, cause in (([], "a shard may be missing"), (["--shards", str(len(shards))], "shards were given")):
        assert main(["merge", "gt.json", *names[:-1], *flags]) == 1
        out, err = capsys.readouterr()
        assert (out, cause in err, "--allow-missing-ranks" in err) == ("", True, True)
    assert main(["merge", "gt.json", *names]) == 0
    assert capsys.readouterr().out.startswith(reference(TRUTH, EVERYWHERE).printed)
    assert main(["merge", "gt.json", *names[:-1], "--allow-missing-ranks"]) == 0
    assert main(["merge", "gt.json", *names, "--shards", "1"]) == 1


def test_merge_takes_all_the_shards_although_an_image_has_no_detections(capsys):
    for rank, ids in enumerate(([1, 2, 4], [5, 6, 7, 8, 9])):
        Path("shard.json").write_text(json.dumps(on_images(RESULTS, ids)))
        assert main(f"eval gt.json shard.json --partial {rank} --rank {rank}".split()) == 0
    assert main(["merge", "gt.json", "0", "1"]) == 1
    assert "such as 3" in capsys.readouterr().err
    assert main(["merge", "gt.json", "0", "1", "--shards", "2"]) == 0
    assert capsys.readouterr().out.startswith(reference(TRUTH, [r for r in RESULTS if r["image_id"] != 3]).printed)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
@pytest.mark.parametrize("odd", ["\x1b[31m\x07\x9b\u202e", os.fsdecode(b"caf\xe9") if os.name == "posix" else ""])
def test_no_name_steers_the_terminal_or_stops_the_command(capsys, odd):
    """The odd text is in every path, in the ids of the images, and in the name of a class."""
    pytest.importorskip("matplotlib")
    Path(odd, "labelTxt").mkdir(parents=True)
    for n in range(12):
        Path(odd, "labelTxt", f"{odd}{n}.txt").write_text("0 0 10 0 10 10 0 10 ship 0")
    truth = {"images": [{"id": 1}], "annotations": [], "categories": [{"id": 1, "name": "ship"}]}
    Path(odd, "gt.json").write_text(json.dumps(truth))
    rename = f"--class-names 1={odd}"
    gt_and_dt = f"{odd}/labelTxt {odd}/none.json"
    Path(odd, "none.json").write_text("[]")
    explain = f"--per-class --worst-images 3 --error-analysis --tables {odd}/t --report {odd}/r.html"
    commands = {
        f"eval {gt_and_dt} {explain}": 0,
        f"eval {gt_and_dt} {explain} --table-format csv --json": 0,
        f"eval gt.json dt.json --partial {odd}/p": 0,
        f"merge gt.json {odd}/p": 1,
        f"merge gt.json {odd}/p --shards 1 --worst-images 3": 0,
        f"eval gt.json dt.json {rename} {explain}": 0,
        f"eval gt.json dt.json {rename} --per-class --json": 0,
        f"compare gt.json dt.json {odd}/none.json {rename} --per-class --fail-on-drop --report {odd}/c.html": 3,
        f"eval {odd}/absent dt.json": 1,
        f"eval {odd}/gt.json dt.json": 1,
        f"eval {odd}/labelTxt dt.json": 1,
    }
    for command, status in commands.items():
        assert main(command.split()) == status, command
    for command in (f"eval {gt_and_dt} --partial p", f"compare {gt_and_dt} {odd}/none.json"):
        assert main(command.split()) == 0
    with pytest.raises(SystemExit):
        main(["eval", "gt.json", "dt.json", odd])
    assert "".join(capsys.readouterr()).replace("\n", "").isprintable()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/stdin")
def test_masks_from_a_pipe_are_drawn_as_those_from_a_file():
    pytest.importorskip("matplotlib")
    for name, content in zip(("gt.json", "stdin"), picture_scene("images", "segm", images=2), strict=True):
        Path(name).write_text(json.dumps(content))
    command = "eval gt.json {} --iou-type segm --report {}"
    assert main(command.format("stdin", "file.html").split()) == 0
    assert run(command.format("/dev/stdin", "pipe.html"), input=Path("stdin").read_bytes()).returncode == 0
    assert Path("pipe.html").read_bytes() == Path("file.html").read_bytes()

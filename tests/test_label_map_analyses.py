"""Worst images, slices, comparisons and reports of label maps, against evaluations of just the images concerned."""

import html
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpucoco
from gpucoco import InvalidConfig, PanopticEvaluator, SemanticEvaluator
from gpucoco.cli import main
from tests.conftest import SHARED
from tests.label_map_scenes import CATEGORIES, panoptic_scene, patches, write_panoptic

IMAGES = 12
IDS = np.random.default_rng(5).permutation(IMAGES).tolist()
BY_ID = np.argsort(IDS)
HOSTILE = ["<script>alert(1)</script>", '"><img src=x>', "$\\frac{", "=1+1 &amp;", "猫 {title}"]


class Semantic:
    headline, column, errors = "mIoU", "iou", ["wrong"]
    command = "semantic", "gt", "dt", "--num-classes", "7", "--ignore-label", "255", "--baseline", "old"

    def __init__(self, mean_over="either"):
        rng = np.random.default_rng(0)
        self.arguments = {"num_classes": 7, "ignore_label": 255, "mean_over": mean_over}
        self.targets = [
            patches(rng, tuple(rng.integers(4, 30, 2)), [255, *rng.choice(5, 2)]).astype(np.uint8) for _ in IDS
        ]
        self.targets[3][:] = 255
        self.perfect = [each % 255 for each in self.targets]
        noise = [patches(rng, each.shape, [255, 255, 255, *rng.choice(6, 2)]).astype(np.uint8) for each in self.targets]
        self.found = [np.where(own == 255, right, own) for own, right in zip(noise, self.perfect, strict=True)]

    def new(self):
        return SemanticEvaluator(**self.arguments)

    def write(self, folder):
        for name, side in (("gt", self.targets), ("dt", self.found), ("old", self.perfect)):
            (folder / name).mkdir()
            for number, labels in enumerate(side):
                Image.fromarray(labels).save(folder / name / f"{number}.png")
        return [*map(str, range(IMAGES))]

    @staticmethod
    def outcomes(summary):
        pixels, correct = summary.confusion.sum(), summary.confusion.trace()
        return {"pixels": pixels, "correct": correct, "wrong": pixels - correct}

    @staticmethod
    def truth(summary):
        return summary.classes["target"]


class Panoptic:
    headline, column, errors = "PQ", "pq", ["fp", "fn"]
    command = "panoptic", "gt.json", "dt.json", "--baseline", "old/dt.json"

    def __init__(self):
        self.arguments = {"categories": CATEGORIES}
        self.found, self.targets = panoptic_scene(2, IMAGES)
        self.perfect = self.targets

    def new(self):
        return PanopticEvaluator(**self.arguments)

    def write(self, folder):
        write_panoptic(folder, self.found, self.targets)
        (folder / "old").mkdir()
        write_panoptic(folder / "old", self.perfect, self.targets)
        return [f"im{-number}" for number in range(IMAGES)]

    @staticmethod
    def outcomes(summary):
        tp, fp, fn = (summary.classes[name].sum() for name in ("tp", "fp", "fn"))
        return {"n_gt": tp + fn, "tp": tp, "fp": fp, "fn": fn}

    @staticmethod
    def truth(summary):
        return summary.classes["tp"] + summary.classes["fn"]


@pytest.fixture(params=[Semantic(), Semantic("ground_truth"), Panoptic()], ids=["either", "ground_truth", "panoptic"])
def task(request):
    return request.param


def fed(task, places=range(IMAGES), side="found", ids=IDS):
    evaluator = task.new()
    predictions, targets = ([each[place] for place in places] for each in (getattr(task, side), task.targets))
    evaluator.update(predictions, targets, image_ids=ids and [ids[place] for place in places])
    return evaluator


def alone(task, places, side="found"):
    return fed(task, places, side, ids=None).snapshot()


def resampled(task, places, count, seed, side="found"):
    """An evaluation of each draw. The `places` are in order of id."""
    rng = np.random.default_rng(seed)
    return [alone(task, places[np.sort(rng.integers(len(places), size=len(places)))], side) for _ in range(count)]


def test_an_images_row_is_that_of_evaluating_it_alone(task):
    rows = [{"image_id": IDS[at], "file_name": None, **task.outcomes(alone(task, [at]))} for at in BY_ID]
    ranked = sorted(rows, key=lambda row: -sum(map(row.get, task.errors)))
    expected = [row for row in ranked if any(map(row.get, task.errors))]
    evaluator = fed(task)
    assert 3 < len(expected) < IMAGES
    assert evaluator.worst_images(100).to_pylist() == expected
    assert evaluator.snapshot().worst_images(3).to_pylist() == expected[:3]
    assert evaluator.worst_images(image_ids=[expected[2]["image_id"]] * 2).to_pylist() == expected[2:3]


def test_a_slice_is_an_evaluation_of_its_images(task):
    places = {"a": [0, 4, 5, 9], "b": [1, 2, 3, 6, 7, 8], "c": [10], "d": [11]}
    metadata = {"image_id": [IDS[at] for own in places.values() for at in own], "kind": [*"aaaabbbbbbcd"]}
    by_ids = {name: [IDS[at] for at in own[::-1] * 2] for name, own in places.items()}
    evaluator = fed(task)
    for slices in (evaluator.slice_by("kind", metadata=metadata), evaluator.slice_by(by_ids)):
        assert slices.keys() == places.keys()
        for name, own in places.items():
            np.testing.assert_equal(slices[name].metrics, alone(task, own).metrics)
            np.testing.assert_equal(slices[name].classes, alone(task, own).classes)
    chosen = evaluator.slice_by(by_ids, image_ids=IDS[:5])
    assert [each.image_ids for each in chosen.values()] == [[IDS[0], IDS[4]], IDS[1:4], [], []]


def test_a_slices_interval_is_that_of_its_resampled_images(task):
    places = BY_ID[:7]
    whole, own = fed(task).snapshot(), alone(task, np.sort(places))
    slices = {"low": range(7), "one": [IDS[0]], "empty": []}
    low, one, empty = whole.slice_table(slices, n_bootstrap=20, seed=3, confidence=0.5).to_pylist()
    draws = [each.metrics[task.headline] for each in resampled(task, places, 20, 3)]
    averaged = own.in_mean if isinstance(task, Semantic) else own.groups["All"]
    figures = own.metrics[task.headline], *np.quantile(draws, [0.25, 0.75]), whole.classes[task.column][averaged].mean()
    assert [*low.values()] == ["low", 7, task.truth(own).sum(), averaged.sum(), *figures]
    assert (one[task.headline], one["ci_lo"]) == (alone(task, [0]).metrics[task.headline], None)
    assert [*empty.values()] == ["empty", 0, 0, 0, None, None, None, None]


def test_a_draw_has_the_bits_of_evaluating_the_resampled_images(task):
    a, b = fed(task, side="perfect"), fed(task, range(IMAGES)[::-1])
    comparison = gpucoco.compare(a, b, 20, 7, confidence=0.5)
    draws = [resampled(task, BY_ID, 20, 7, side) for side in ("perfect", "found")]
    for name, ours in comparison.draws.items():
        np.testing.assert_array_equal(ours.T, [[each.metrics[name] for each in side] for side in draws])
    assert comparison.metrics["b"].to_pylist() == [*b.snapshot().metrics.values()]
    present = task.truth(b.snapshot()) > 0
    by_class = np.array(
        [[np.where(task.truth(each), each.classes[task.column], np.nan)[present] for each in side] for side in draws]
    )
    interval = np.nanquantile(by_class[1] - by_class[0], [0.25, 0.75], axis=0)
    assert [comparison.per_class[end].to_pylist() for end in ("ci_lo", "ci_hi")] == interval.tolist()
    assert comparison.per_class["b"].to_pylist() == b.snapshot().classes[task.column][present].tolist()
    images = sum(task.truth(alone(task, [place])) > 0 for place in range(IMAGES))[present]
    assert (comparison.per_class["p_fall"].to_numpy() >= 0.5**images).all()
    worst = b.worst_images(100).to_pylist()
    assert comparison.worse_images["image_id"].to_pylist() == [row["image_id"] for row in worst]
    assert comparison.worse_images["more_errors"].to_pylist() == [sum(map(row.get, task.errors)) for row in worst]


def analyses(source, baseline):
    comparison = pickle.loads(pickle.dumps(gpucoco.compare(baseline, source, 10)))
    tables = source.worst_images(), source.slice_table({"odd": range(1, IMAGES, 2)}, n_bootstrap=10)
    return [each.to_pylist() for each in (*tables, comparison.metrics, comparison.per_class, comparison.worse_images)]


def test_merged_partials_and_pickles_give_the_same_analyses(task):
    evaluator, baseline = fed(task), fed(task, side="perfect")
    partials = [fed(task, places).snapshot_to_partial(rank) for rank, places in enumerate([range(5), range(5, IMAGES)])]
    merged = type(evaluator).from_partials(partials[::-1], **task.arguments)
    copies = pickle.loads(pickle.dumps([evaluator, evaluator.snapshot()]))
    for source in (merged, *copies):
        assert analyses(source, baseline) == analyses(evaluator, baseline)


def test_only_like_is_compared_with_like(task):
    evaluator, other = fed(task), Panoptic() if isinstance(task, Semantic) else Semantic()
    for second, options, cause in (
        (fed(task, range(5)), {}, "different images"),
        (fed(task, ids=IDS[::-1]), {}, "different ground truth"),
        (fed(other), {}, "different tasks or settings"),
        (gpucoco.StreamingEvaluator(), {}, "Evaluator and StreamingEvaluator"),
        (evaluator, {"min_score": 0.5}, "takes no min_score"),
        (evaluator, {"image_ids": [99]}, "99, an image that was not given"),
    ):
        with pytest.raises(InvalidConfig, match=cause):
            gpucoco.compare(evaluator, second, 5, **options)
    subset = gpucoco.compare_all({"a": evaluator, "b": fed(task, range(5))}, n_bootstrap=5, image_ids=iter(IDS[:5]))
    assert set(subset["b"].metrics["difference"].drop_null().to_pylist()) == {0}


def test_no_images_give_empty_analyses(task):
    empty = task.new()
    assert (len(empty.worst_images()), len(empty.slice_table({}))) == (0, 0)
    assert set(gpucoco.compare(empty, empty, 3).metrics["a"].to_pylist()) == {None}


@pytest.mark.parametrize("task", [Semantic(), Panoptic()], ids=["semantic", "panoptic"])
def test_the_commands(task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ids = task.write(tmp_path)
    Path("kinds.csv").write_text("file_name,size\n" + "".join(f"{at}.png,{at}\n" for at in range(IMAGES)))
    command = [*task.command, "--worst-images", "3", "--n-bootstrap", "30", "--seed", "4", "--fail-on-drop"]
    command += ["--slice-by", "size", "--bins", "size=4", "--metadata", "kinds.csv"]
    assert main([*command, "--json"]) == 3
    printed = json.loads(capsys.readouterr().out)
    evaluator = fed(task, ids=ids)
    worst = [row | {"file_name": f"{ids.index(row['image_id'])}.png"} for row in evaluator.worst_images(3).to_pylist()]
    assert printed["worst_images"] == worst
    slices = {"[-inf, 4)": ids[:4], "[4, inf)": ids[4:]}
    assert printed["slices"] == {"size": evaluator.slice_table(slices, n_bootstrap=30, seed=4).to_pylist()}
    comparison = gpucoco.compare(fed(task, side="perfect", ids=ids), evaluator, 30, 4)
    assert printed["comparison"]["metrics"] == {row.pop("metric"): row for row in comparison.metrics.to_pylist()}
    assert printed["comparison"]["worse_classes"] == comparison.worse_classes.to_pylist()
    assert printed["failed"][0].startswith(f"{task.headline} fell from 1.0000 to ")
    assert (printed["parameters"]["seed"], printed["inputs"]["baseline"]) == (4, task.command[-1])
    assert main(command) == 3
    text = capsys.readouterr().out
    assert all(part in text for part in (worst[0]["file_name"], "Slices by size", str(comparison), "more errors: "))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fail-on-drop"], "add --baseline"),
        (["--baseline-folder", "old"], "PNGs of --baseline"),
        (["--metadata", "kinds.csv"], "add --slice-by"),
        (["--slice-by", "weather"], "has the field 'weather'"),
        (["--worst-images", "-1"], "--worst-images is -1"),
        (["--baseline", "old/dt.json", "--report", "old/dt.json"], "would replace the input"),
    ],
)
def test_a_slip_in_a_command_is_refused(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Panoptic().write(tmp_path)
    assert main(["panoptic", "gt.json", "dt.json", *flags]) == 1
    out, error = capsys.readouterr()
    assert (out, cause in error) == ("", True)


def test_files_give_fields_to_slice_by(tmp_path):
    """1 and 01 are the same number, but different files."""
    for number, name in enumerate(["1", "01", "bonn/1", "bonn/2", "ulm/1"]):
        for side in ("gt", "dt"):
            (path := tmp_path / side / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8([[0, side == "gt" and number % 2]])).save(path)
    summary = pickle.loads(pickle.dumps(gpucoco.evaluate_semantic(tmp_path / "gt", tmp_path / "dt", 2)))
    slices = {name: sorted(own.image_ids) for name, own in summary.slice_by("folder").items()}
    assert slices == {".": ["01", "1"], "bonn": ["bonn/1", "bonn/2"], "ulm": ["ulm/1"]}
    assert summary.worst_images()["file_name"].to_pylist() == ["01.png", "bonn/2.png"]

    (folder := tmp_path / "panoptic").mkdir()
    ids = Panoptic().write(folder)
    document = json.loads((folder / "gt.json").read_text())
    document["images"] = [{"id": id, "tags": ["day", "rain"][: 1 + at % 2]} for at, id in enumerate(ids[:4])]
    (folder / "gt.json").write_text(json.dumps(document))
    summary = pickle.loads(pickle.dumps(gpucoco.evaluate_panoptic(folder / "gt.json", folder / "dt.json")))
    slices = {name: own.image_ids for name, own in summary.slice_by("tags").items()}
    assert slices == {"day": ids[:4], "rain": ids[1:4:2], None: ids[4:]}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ade20k_semantic_3", "semantic gt dt --num-classes 150 --reduce-zero-label --baseline dt --slice-by folder"),
        ("coco_panoptic_2", "panoptic gt.json dt.json --baseline dt.json --slice-by width"),
    ],
)
def test_the_commands_on_public_data(name, arguments, monkeypatch, capsys):
    if not (folder := SHARED / "label_maps" / name).is_dir():
        pytest.skip("the public data is not at ../shared/label_maps")
    monkeypatch.chdir(folder)
    flags = ["--worst-images", "9", "--per-class", "--n-bootstrap", "20", "--fail-on-drop", "--json"]
    assert main([*arguments.split(), *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    headline, figure = next(iter(printed["metrics"].items()))
    ((whole,),) = printed["slices"].values()
    assert (whole[headline], whole["images"]) == (figure, len(printed["worst_images"]))
    for column in {"correct", "tp", "fp", "fn"} & printed["per_class"][0].keys():
        assert len({sum(row[column] for row in printed[rows]) for rows in ("per_class", "worst_images")}) == 1
    comparison = printed["comparison"]
    assert [*comparison["metrics"][headline].values()] == [figure, figure, 0, 0, 0, 0.5]
    assert len(comparison["per_class"]) + len(comparison["only_predicted"][1]) == whole["classes"]


def test_slices_of_the_wrong_kind_are_refused(tmp_path):
    ids = Panoptic().write(tmp_path)
    summary = gpucoco.evaluate_panoptic(tmp_path / "gt.json", tmp_path / "dt.json")
    with pytest.raises(InvalidConfig, match="sets of images"):
        summary.slice_by("kind", metadata={"ground_truth_id": [1], "kind": ["a"]})
    for slices in (summary.slice_table({"all": ids}, n_bootstrap=2), summary.slice_by({"all": ids})):
        with pytest.raises(InvalidConfig, match="results of slice_table"):
            summary.write_report(tmp_path / "report.html", slices=slices)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_need_not_be_utf8(tmp_path):
    for label, side in enumerate(("gt", "dt")):
        (tmp_path / side).mkdir()
        Image.fromarray(np.uint8([[label]])).save(tmp_path / side / "\udce9.png")
    summary = gpucoco.evaluate_semantic(tmp_path / "gt", tmp_path / "dt", 2)
    assert summary.slice_by("folder")["."].worst_images()["file_name"].to_pylist() == ["%E9.png"]


def cells(path):
    """The page's text, as a list with an entry for each element."""
    return [html.unescape(each) for each in re.findall(r">([^<>]+)<", Path(path).read_text("utf-8"))]


@pytest.mark.parametrize("task", [Semantic(), Panoptic()], ids=["semantic", "panoptic"])
def test_the_reports_show_the_figures_and_keep_text_as_text(task, tmp_path):
    pytest.importorskip("matplotlib")
    if isinstance(task, Semantic):
        task.arguments["class_names"] = [*HOSTILE, "rare", "absent"]
    else:
        task.arguments["categories"] = [each | {"name": name} for each, name in zip(CATEGORIES, HOSTILE, strict=True)]
    ids = [f"<b>{id}" for id in IDS]
    summary, path = fed(task, ids=ids).snapshot(), tmp_path / "report.html"
    slices = summary.slice_table({HOSTILE[0]: ids[:5]}, n_bootstrap=5)
    summary.write_report(path, title=HOSTILE[1], slices={HOSTILE[0]: slices})
    figures = *summary.metrics.values(), slices["ci_lo"][0].as_py(), *summary.classes[task.column][:5]
    worst = summary.worst_images(1)["image_id"][0].as_py()
    assert {*HOSTILE, worst, *(f"{figure:.3f}" for figure in figures)} <= set(cells(path))
    assert "absent" not in cells(path)
    assert not re.search("<script>alert|<img src=x|<b>[0-9]", path.read_text("utf-8"))

    comparison = gpucoco.compare(fed(task, side="perfect", ids=ids), summary, 5)
    comparison.write_report(path)
    assert {*HOSTILE, worst, f"{summary.metrics[task.headline] - 1:+.3f}"} <= set(cells(path))
    assert not re.search("<script>alert|<img src=x|<b>[0-9]", path.read_text("utf-8"))
    assert ("rare" in cells(path)) == isinstance(task, Semantic)  # It is only predicted.
    assert summary.slice_by({"some": ids[:5]}).plot().get_suptitle() == f"{task.headline} per slice"

    task.new().write_report(path)
    assert "Nothing to score" in cells(path)
    assert "nan" not in cells(path)

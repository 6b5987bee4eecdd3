"""Slices by fields, metadata, bins and annotations, and their table."""

import json

import numpy as np
import pytest

import gpucoco
from gpucoco import EvalError, EvalWarning, Params, synthetic
from tests import label_scenes
from tests.analysis_scenes import fed
from tests.oracle import assert_same_summary
from tests.scenes import image_ids, scene

pytestmark = pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")


def labelled(seed=0):
    truth, results = scene(seed)
    truth["images"].sort(key=lambda image: image["id"])
    for number, image in enumerate(truth["images"]):
        image |= {"file_name": f"p{number}.jpg", "light": number, "time": ("day", "night")[number % 2]}
    for number, annotation in enumerate(truth["annotations"]):
        annotation["attributes"] = {"occluded": number % 3 == 0}
    return truth, results


def on(truth, results, ids):
    return gpucoco.evaluate(truth, results, Params(image_ids=ids))


def test_bins_and_crossed_fields():
    truth, results = labelled()
    ids = image_ids(truth)
    evaluator = fed(truth, results)
    slices = evaluator.slice_by(["time", "light"], bins={"light": [3]})
    assert list(slices) == [(time, light) for time in ("day", "night") for light in ("[-inf, 3)", "[3, inf)")]
    assert_same_summary(slices["night", "[3, inf)"], on(truth, results, ids[3::2]))
    halves = evaluator.slice_table("light", bins={"light": 2}, n_bootstrap=8)
    assert halves["images"].to_pylist() == [len(ids) // 2, len(ids) - len(ids) // 2]


@pytest.mark.parametrize(("mark", "comma", "suffix"), [("", ",", ".jpg"), ("\ufeff", ";", ""), ("", "\t", ".jpg")])
def test_metadata_as_spreadsheets_save_it(tmp_path, mark, comma, suffix):
    truth, results = labelled()
    lines = [f"{mark}file_name{comma}camera", f"p0{suffix}{comma}a", f"p2{suffix}{comma} a", f"other{comma}b", comma]
    (tmp_path / "m.csv").write_bytes("\r\n".join(lines).encode())
    with pytest.warns(EvalWarning, match="has no row for"):
        slices = fed(truth, results).slice_by("camera", metadata=tmp_path / "m.csv")
    assert list(slices) == ["a", None]
    assert_same_summary(slices["a"], on(truth, results, image_ids(truth)[:3:2]))


def test_metadata_needs_no_dataset():
    truth, results = labelled()
    ids = image_ids(truth)
    metadata = {"image_id": ids, "first": [id == ids[0] for id in ids]}
    tables = (
        fed(truth, results, route=route).slice_table("first", metadata=metadata) for route in ("per batch", "merged")
    )
    assert next(tables) == next(tables)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,camera\np0,a", "needs one of the columns"),
        ("file_name,camera\np0,a\np0.jpg,b", "two rows for 'p0.jpg'"),
        ("file_name,camera\nq,a", "names none of the images"),
        ("file_name,camera\np0", "line 2 has 1 cells"),
        ("file_name,lens\np0,a", r"no column of .*\(file_name, lens\)"),
        ("file_name,camera\np0,a", "need numbers"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, text, cause):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(EvalError, match=cause):
        fed(*labelled()).slice_by("camera", bins={"camera": 2}, metadata=tmp_path / "m.csv")


@pytest.mark.parametrize("seed", range(4))
def test_a_slice_of_annotations_ignores_the_others(device, seed, tmp_path):
    truth, results = labelled(seed)
    (tmp_path / "gt.json").write_text(json.dumps(truth))
    evaluator = gpucoco.StreamingEvaluator(tmp_path / "gt.json", Params(retain_iou=True), device=device)
    evaluator.update(results)
    slices = evaluator.slice_by("occluded")
    for value, summary in slices.items():
        marked = [each | {"ignore": each["attributes"]["occluded"] != value} for each in truth["annotations"]]
        params = Params(honor_ignore=True, image_ids=[each["image_id"] for each in marked if not each["ignore"]])
        assert_same_summary(summary, gpucoco.evaluate(truth | {"annotations": marked}, results, params))
    from_dict = fed(truth, results, Params(retain_iou=True)).slice_by("occluded", metadata=truth)
    assert_same_summary(from_dict[True], slices[True])
    (tmp_path / "gt.json").write_text(json.dumps(truth | {"annotations": truth["annotations"][::-1]}))
    with pytest.raises(EvalError, match="no longer those"):
        evaluator.slice_by("occluded")


def test_the_table_has_compares_draws_and_the_whole_set_on_the_same_classes(device):
    truth, results = labelled()
    ids = image_ids(truth)
    evaluator = fed(truth, results, device=device)
    day, nothing = evaluator.slice_table({"day": ids[::2], "nothing": []}, n_bootstrap=24).to_pylist()
    comparison = gpucoco.compare(evaluator, evaluator, 24, image_ids=ids[::2])
    classes = comparison.per_class["category_id"].to_pylist()
    assert (day["images"], day["classes"], day["AP"]) == (len(ids[::2]), len(classes), comparison.a.stats[0])
    margin = 1.959964 * np.nanstd(comparison.draws["AP"][:, 0], ddof=1)
    assert [day["ci_lo"], day["ci_hi"]] == pytest.approx(np.clip([day["AP"] - margin, day["AP"] + margin], 0, 1))
    assert day["whole_set"] == pytest.approx(evaluator.snapshot(category_ids=classes).stats[0])
    assert (nothing["images"], nothing["AP"], nothing["ci_lo"]) == (0, None, None)


def test_random_slices_differ_from_the_whole_set_and_not_from_chance():
    shape = synthetic.Shape(images=200, categories=20, objects_per_image=4, detections_per_image=20)
    objects, results = synthetic.generate(shape)
    truth = synthetic.as_annotation_file(shape, objects, results)
    rng = np.random.default_rng(0)
    for annotation in truth["annotations"]:
        annotation["die"] = int(rng.integers(6))
    evaluator = fed(truth, synthetic.as_detections(results), Params(retain_iou=True))
    of_images = {number: rng.choice(image_ids(truth), 25, replace=False).tolist() for number in range(30)}
    for table in evaluator.slice_table(of_images), evaluator.slice_table("die", metadata=truth):
        ap, low, high, whole, chance = (table[name].to_numpy() for name in table.column_names[4:])
        assert np.all((low < ap) & (ap < high))
        assert abs(np.mean(ap - chance)) < abs(np.mean(ap - whole)) / 3
        assert np.mean((low <= chance) & (chance <= high)) > 0.8


def test_a_slice_of_everything_gets_its_own_figure_by_chance(device):
    truth, results = labelled()
    for annotation in truth["annotations"]:
        annotation["source"] = "same"
    evaluator = fed(truth, results, Params(retain_iou=True), device=device)
    for slices, metadata in ({"all": image_ids(truth)}, None), ("source", truth):
        (row,) = evaluator.slice_table(slices, metadata=metadata, n_bootstrap=8).to_pylist()
        assert row["by_chance"] == pytest.approx(row["AP"], abs=1e-12)


def test_numbers_come_in_order_even_as_text():
    truth, results = labelled()
    ids = image_ids(truth)
    metadata = {"image_id": ids, "lux": ["10", None, "9", *["-1.5"] * (len(ids) - 3)]}
    assert list(fed(truth, results).slice_by("lux", metadata=metadata)) == ["-1.5", "9", "10", None]


def test_slices_by_the_fields_of_pascal_vocs_objects(tmp_path, monkeypatch):
    truth, results = label_scenes.scene()
    folder = label_scenes.write_voc(tmp_path / "labels", truth)
    cvat = "<attributes><attribute><name>lit</name><value>{}</value></attribute></attributes>"
    poses = []
    for path in sorted(folder.iterdir()):
        *objects, end = path.read_text().split("</object>")
        for number in range(len(objects)):
            poses.append(("Left", "Rear")[len(poses) % 2])
            objects[number] += (
                f"<pose> {poses[-1]} </pose><truncated>{len(poses) % 2}</truncated>{cvat.format(poses[-1])}"
            )
        path.write_text("</object>".join([*objects, end]))
    monkeypatch.chdir(tmp_path)
    evaluator = gpucoco.StreamingEvaluator("labels", Params(retain_iou=True))
    evaluator.update(label_scenes.named(results))
    monkeypatch.chdir(folder)
    expected = evaluator.slice_by("pose", metadata={"ground_truth_id": range(1, len(poses) + 1), "pose": poses})
    for field, value in ("pose", "Left"), ("truncated", 1), ("lit", "Left"):
        assert_same_summary(evaluator.slice_by(field)[value], expected["Left"])
    assert list(evaluator.slice_by("difficult")) == [0, 1]
    assert len(evaluator.slice_by("area", bins={"area": 2})) == 2
    first = min(folder.iterdir())
    first.write_text(first.read_text().replace("<xmax>", "<xmax>1"))
    with pytest.raises(EvalError, match="no longer those"):
        evaluator.slice_by("pose")


def test_a_table_of_boxes_is_not_read_again_as_json(tmp_path):
    (tmp_path / "gt.csv").write_text("filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,20,20\n")
    evaluator = gpucoco.StreamingEvaluator(tmp_path / "gt.csv", Params(retain_iou=True))
    assert list(evaluator.slice_by("area")) == [19 * 19]
    with pytest.raises(EvalError, match="other fields come from metadata"):
        evaluator.slice_by("occluded")


def test_annotations_of_classes_that_are_not_evaluated_are_in_no_slice():
    truth, results = labelled()
    first = truth["annotations"][0]["category_id"]
    evaluator = fed(truth, results, Params(retain_iou=True, category_ids=[first]))
    (row,) = evaluator.slice_table("category_id", metadata=truth, n_bootstrap=8).to_pylist()
    images = {each["image_id"] for each in truth["annotations"] if each["category_id"] == first}
    assert (row["slice"], row["images"]) == (str(first), len(images))

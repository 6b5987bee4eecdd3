"""YOLO, Pascal VOC and DOTA folders, oriented boxes in JSON, and names in place of ids."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
from PIL import Image

import gpucoco
from gpucoco import Dataset, Detections, InvalidAnnotation, InvalidConfig, Params, StreamingEvaluator, Targets, evaluate
from gpucoco.io import voc
from gpucoco.io.results import as_detections
from tests import oracle
from tests.label_scenes import (
    NAMES,
    STEMS,
    assert_same,
    corners,
    named,
    plain,
    scene,
    words,
    write,
    write_lines,
    write_voc,
    write_yolo,
    xyxy,
)


@pytest.fixture
def yolo(tmp_path):
    return write_yolo(tmp_path, *scene())


@pytest.fixture
def clean():
    return evaluate(*scene())


# YOLO


def test_yolo_boxes_give_the_references_figures(yolo, device):
    ground_truth, results = scene()
    oracle.assert_matches_reference(evaluate(*yolo, device=device), oracle.reference(ground_truth, plain(results)))


@pytest.mark.filterwarnings("ignore:.*area")
@pytest.mark.parametrize("iou_type", ["bbox", "own"])
@pytest.mark.parametrize(("kind", "more"), [("segm", ""), ("keypoints", ""), ("keypoints", "kpt_shape: [2, 3]")])
def test_yolo_polygons_and_poses(tmp_path, kind, more, iou_type):
    ground_truth, results = scene(kind)
    params = Params(iou_type=kind if iou_type == "own" else "bbox", sigmas=[0.1, 0.1], area_ranges=[(0, 1e10)])
    summary = evaluate(*write_yolo(tmp_path, ground_truth, results, more), params)
    assert_same(summary, evaluate(ground_truth, results, params))


def test_yolo_poses_without_visibility_and_oriented_boxes(yolo, tmp_path):
    for path in [*tmp_path.glob("*/**/*.txt")]:
        path.unlink()
    write(tmp_path / "labels/val/b.txt", "1 0.5 0 1 0.5 0.5 1 0 0.5")
    write(tmp_path / "predictions/b.txt", "1 0.5 0 1 0.5 0.5 1 0 0.5 0.9")
    dataset = Dataset.load(yolo[0])
    detections = as_detections(yolo[1], Params(), dataset)
    for side in (dataset, detections):
        assert side.corners.tolist() == [[128, 0, 256, 64, 128, 128, 0, 64]]
        assert side.boxes.tolist() == [[0, 0, 256, 128]]
        assert side.areas.tolist() == [128 * 128]
    write(tmp_path / "labels/val/b.txt", "1 0.5 0.5 1 1 0.5 1 -1 -1")
    write(yolo[0], yolo[0].read_text() + "kpt_shape: [2, 2]")
    assert Dataset.load(yolo[0]).keypoints == [[128, 128, 2, -256, -128, 0]]


def test_a_predicted_outline_may_have_too_few_points(tmp_path):
    description, predictions = write_yolo(tmp_path, *scene("segm"))
    expected = evaluate(description, predictions, Params(iou_type="segm"))
    write(predictions / "empty.txt", "0 1e-9\n0 0.5 0.5 1e-9\n0 0.1 0.1 0.3 0.5 1e-9")
    assert_same(evaluate(description, predictions, Params(iou_type="segm")), expected)


@pytest.mark.parametrize("suffix", ["jpg", "JPEG", "png", "bmp", "tif", "webp"])
def test_sizes_come_from_headers_after_rotation(yolo, tmp_path, suffix):
    (tmp_path / "images/val/b.jpg").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    is_rotated = suffix != "bmp"
    picture = Image.new("RGB", (128, 256) if is_rotated else (256, 128))
    picture.save(tmp_path / f"images/val/b.{suffix}", **({"exif": exif} if is_rotated else {}))
    assert Dataset.load(yolo[0]).image_sizes.tolist() == [[128, 256]] * 5


@pytest.mark.parametrize(
    "text",
    [
        "path: ../gone\nval: images/val\nnc: 3",
        "path: images\nval: [val]\nnames: {0: a, 1: b, 2: c}",
        "valid: ..\\images\\val\nnc: 3",
        "val: list.txt",
        "val: images\ndownload: !!python/object/apply:pathlib.Path.touch [ran]\n",
    ],
)
def test_forms_of_data_yaml(yolo, clean, tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path / "labels")
    write(tmp_path / "list.txt", "".join(f"./images/val/{stem}.jpg\r\n" for stem in STEMS))
    assert_same(evaluate(write(yolo[0], text), yolo[1]), clean)
    assert not (tmp_path / "labels/ran").exists()


def test_splits_folders_and_class_names(yolo, clean, tmp_path):
    for source in (tmp_path, tmp_path / "labels/val"):
        assert Dataset.load(source).category_names == NAMES
        assert_same(evaluate(source, yolo[1]), clean)
    with pytest.raises(InvalidAnnotation, match="test is missing"):
        Dataset.load(yolo[0], split="test")
    assert Dataset.load(write(yolo[0], "test: images/val"), split="test").image_ids == tuple(STEMS)
    with pytest.raises(InvalidConfig, match="split"):
        Dataset.load(scene()[0], split="test")
    yolo[0].unlink()
    write(tmp_path / "labels/val/classes.txt", "x\ny\n")
    assert Dataset.load(tmp_path / "labels/val").category_names == ["x", "y", "2"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_text_files(yolo, clean, tmp_path, encoding):
    for path in [*tmp_path.glob("*/**/*.txt")]:
        text = "\r\n" + path.read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
        path.unlink()
        write(path.with_suffix(".TXT"), text.encode(encoding))
        write(path.with_name("classes.txt"), "cat\n")
        write(path.with_name("._b.txt"), b"\0\5\26\7")
    write(yolo[0], yolo[0].read_text().replace("\n", "\r\n").encode(encoding))
    assert_same(evaluate(*yolo), clean)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/val/b.txt", "\n0 .5 .5 .1", r"b\.txt: line 2: '0 \.5 \.5 \.1' must be a class"),
        ("labels/val/b.txt", "0 .5 .5 .1 .1\n0 0,5 .5 .1 .1", r"b\.txt: line 2: '0,5' is not a number"),
        ("labels/val/b.txt", "0.5 .5 .5 .1 .1", "line 1: .* class index"),
        ("labels/val/b.txt", "3 .5 .5 .1 .1", "line 1: .* does not list"),
        ("labels/val/b.txt", "0 50 50 10 10", "line 1: .* pixels"),
        ("labels/val/b.txt", "0 nan .5 .1 .1", "line 1: .* not finite"),
        ("labels/val/b.txt", "0 .5 .5 -.1 .1", "line 1: .* negative"),
        ("predictions/b.txt", "0 .5 .5 .1 .1", r"b\.txt: line 1: .*save_conf"),
        ("predictions/b.txt", "\n\n7 .5 .5 .1 .1 .9", r"b\.txt: line 3: category_id is 7"),
        ("predictions/b.txt", "0 .5 .5 .1 .1 nan", r"b\.txt: line 1: score"),
        ("predictions/z.txt", "0 .5 .5 .1 .1 .9", r"z\.txt: line 1: .* does not list"),
        ("images/val/b.jpg", "", r"b\.jpg: its size cannot be read"),
        ("images/val/b.png", "", "same stem"),
        ("data.yaml", "nc: 3\nval: gone", r"data\.yaml: line 2: val is 'gone'"),
        ("data.yaml", "val: images\nnames: [[a]]", "line 2: names"),
        ("data.yaml", "val: images\n\tnc: 3", "line 2: not valid YAML"),
        ("data.yaml", "val: " + "[" * 5000, "not valid YAML"),
        ("data.yaml", "", "description"),
    ],
    ids=lambda value: value[:24],
)
def test_yolo_errors(yolo, tmp_path, file, text, message):
    write(tmp_path / file, text)
    with pytest.raises(InvalidAnnotation, match=message):
        evaluate(*yolo)


def test_labels_without_an_image_are_reported(yolo, tmp_path):
    (tmp_path / "images/val/b.jpg").unlink()
    (tmp_path / "labels/val/empty.txt").touch()
    with pytest.warns(gpucoco.EvalWarning, match=r"1 label file.*b\.txt"):
        Dataset.load(yolo[0])


def test_the_command_reads_folders(yolo, clean):
    run = subprocess.run([sys.executable, "-m", "gpucoco", "eval", *yolo, "--json"], capture_output=True, check=True)
    assert json.loads(run.stdout)["stats"] == list(clean.stats)


# Pascal VOC and DOTA


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: '\ufeff<?xml version="1.0" encoding="UTF-8"?>\r\n<!-- <object> -->' + text.replace("\n", "\r\n"),
        lambda text: text.replace("<difficult>0</difficult>", "").replace("<name>", "<name>\n "),
        lambda text: ('<?xml version="1.0" encoding="UTF-16"?>' + text).encode("utf-16"),
        lambda text: text.replace("<filename>", "<filename>old_").replace("256</width>", "</width>"),
    ],
)
def test_voc(tmp_path, clean, change, monkeypatch):
    monkeypatch.setattr(voc, "BATCH_FILES", 2)
    ground_truth, results = scene()
    for path in write_voc(tmp_path / "Annotations", ground_truth).iterdir():
        write(path, change(path.read_text()))
    dataset = Dataset.load(tmp_path)
    assert dataset.ignore.tolist() == [record["id"] % 5 == 0 for record in ground_truth["annotations"]]
    records = [r | {"image_id": r["image_id"] + ".jpg"} for r in named(results)]
    assert_same(evaluate(dataset, records, Params(honor_ignore=False)), clean)
    write(tmp_path / "ImageSets/Main/test.txt", "c\nb\n")
    assert Dataset.load(tmp_path, split="test").image_ids == ("b", "c")


OBJECT = "<annotation>\n<object><name>{}</name>\n<bndbox>{}</bndbox></object></annotation>"
SIDES = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>\n<object>", "line 2: not valid XML"),
        ("", "line 1: not valid XML"),
        ("<annotations/>", "line 1: it begins with <annotations>"),
        (OBJECT.format("", SIDES), "line 2: the object has no name"),
        (OBJECT.format("cat", SIDES.replace("5", "0")), "line 3: xmin is '1'"),
        (OBJECT.format("cat", SIDES[14:]), "line 3: xmin is missing"),
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + OBJECT.format("&e;", SIDES), "line 2: the entity &e;"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "name.ent">]>' + OBJECT.format("&e;", SIDES), "line 2: the entity &e;"),
    ],
)
def test_voc_errors(tmp_path, text, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "name.ent", "cat")
    write(write_voc(tmp_path, scene()[0]) / "b.xml", text)
    with pytest.raises(InvalidAnnotation, match=r"b\.xml: " + message):
        Dataset.load(tmp_path)


@pytest.mark.parametrize(("prefix", "shape"), [("Task1_", corners), ("Task2_", xyxy), ("comp4_det_test_", xyxy)])
def test_dota(tmp_path, clean, prefix, shape):
    ground_truth, results = scene()
    annotations = ground_truth["annotations"]
    labels = write_lines(
        tmp_path / "labelTxt", annotations, lambda r: words(*corners(r), NAMES[r["category_id"]], r["id"] % 3)
    )
    write(labels / "empty.txt", "imagesource:GoogleEarth\r\ngsd:null\r\n")
    folder = write_lines(
        tmp_path / "results",
        results,
        lambda r: words(STEMS[r["image_id"]], r["score"], *shape(r)),
        lambda r: prefix + NAMES[r["category_id"]],
    )
    dataset = pickle.loads(pickle.dumps(Dataset.load(tmp_path)))
    assert dataset.corners.tolist() == list(map(corners, annotations))
    assert dataset.ignore.tolist() == [r["id"] % 3 > 0 for r in annotations]
    assert_same(evaluate(dataset, folder, Params(iou_type="bbox", honor_ignore=False)), clean)
    assert_same(evaluate(ground_truth, folder), clean)
    for path, source in ((folder / f"{prefix}no.txt", dataset), (labels / "b.txt", labels)):
        write(path, "\n1 2 3 4 5 6 7 8 cat 3")
        with pytest.raises(InvalidAnnotation, match=f"{path.name}: line 2"):
            evaluate(source, folder)


def test_corners_in_json(clean):
    ground_truth, results = scene()
    assert Dataset.load(ground_truth).corners is None

    def oriented(records):
        return plain([record | {"corners": corners(record)} for record in records], "bbox", "area")

    ground_truth["annotations"] = oriented(ground_truth["annotations"])
    ground_truth["annotations"][0]["corners"] = np.reshape(ground_truth["annotations"][0]["corners"], (4, 2)).tolist()
    ground_truth["images"][1]["crowdIndex"] = 0.5
    dataset = Dataset.load(json.dumps(ground_truth).encode())
    assert dataset.image_field("crowdIndex") == [None, 0.5, None, None, None]
    results = oriented(results)
    for source in (results, json.dumps(results).encode(), pyarrow.Table.from_pylist(results)):
        assert_same(evaluate(dataset, source), clean)


# Names


def renumbered(stems, ids):
    ground_truth, results = scene()
    for record in ground_truth["annotations"]:
        record["image_id"] = ids[record["image_id"]]
    ground_truth["images"] = [{"id": id, "file_name": f"val/{stem}.jpg"} for id, stem in zip(ids, stems, strict=True)]
    return ground_truth, plain(results)


@pytest.mark.parametrize("form", ["{}", "{}.jpg", "{}.png", "C:\\data\\{}.jpg"])
def test_results_by_name(clean, form, device):
    ground_truth, results = scene()
    records = [record | {"image_id": form.format(record["image_id"])} for record in named(results)]
    assert_same(evaluate(ground_truth, json.dumps(records).encode(), device=device), clean)
    expected = evaluate(ground_truth, results, Params(image_ids=[1, 2], category_ids=[0]))
    assert_same(evaluate(ground_truth, records, Params(image_ids=["b", 2], category_ids=["cat"])), expected)


def test_stems_that_are_numbers(clean):
    ground_truth, results = renumbered([f"{n + 50:06}" for n in range(5)], range(5))
    assert_same(evaluate(ground_truth, [r | {"image_id": r["image_id"] + 50} for r in results]), clean)

    # Here each stem is the next image's id.
    stems = [f"{n + 1:06}" for n in range(5)]
    ground_truth, results = renumbered(stems, range(5))
    with_files = [r | {"image_id": r["image_id"] + 1, "file_name": stems[r["image_id"]] + ".jpg"} for r in results]
    assert_same(evaluate(ground_truth, json.dumps(with_files).encode()), clean)
    assert_same(evaluate(ground_truth, plain(with_files, "image_id")), clean)
    assert_same(evaluate(ground_truth, [r | {"image_id": str(r["image_id"])} for r in results]), clean)
    with pytest.raises(InvalidAnnotation, match="two readings"):
        evaluate(ground_truth, [r | {"image_id": stems[r["image_id"]]} for r in results])


def test_a_shared_name_is_refused():
    ground_truth, results = renumbered(["x/a", "y/a", "c", "d", "e"], range(5))
    evaluate(ground_truth, [results[0] | {"image_id": "val/y/a.jpg"}], Params(image_ids=[1]))
    with pytest.raises(InvalidAnnotation, match="both id 0 and id 1"):
        evaluate(ground_truth, [results[0] | {"image_id": "a"}])


def test_class_names_without_a_dataset(device):
    shared = {"image_ids": [1, 1], "boxes": np.array([[0, 0, 9, 9], [20, 20, 9, 9]]), "box_format": "xywh"}
    evaluator = StreamingEvaluator(params=Params(class_names=NAMES), device=device)
    with pytest.raises(InvalidAnnotation, match="is 3"):
        evaluator.update(
            Detections(category_ids=[3, 0], scores=[1, 1], **shared), Targets(category_ids=[0, 2], **shared)
        )
    evaluator.update(
        Detections(category_ids=["cat", "no"], scores=[1, 1], **shared), Targets(category_ids=[0, 2], **shared)
    )
    per_class = pickle.loads(pickle.dumps(evaluator)).snapshot_with_tables()[1].per_class
    assert per_class["category_name"].to_pylist() == NAMES
    assert per_class["ap"].to_pylist()[::2] == pytest.approx([1, 0])
    with pytest.raises(gpucoco.PartialParamsMismatch):
        StreamingEvaluator.from_partials(None, Params(), [evaluator.snapshot_to_partial()])


def test_parsers_are_imported_only_when_needed():
    code = "import sys, gpucoco; assert not {'yaml', 'lxml', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

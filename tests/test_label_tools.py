"""Folders as labelling tools and models really write them: each is read rightly, or is refused with its cause."""

import json
import os
import pickle
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image

from gpucoco import Dataset, EvalWarning, InvalidAnnotation, InvalidConfig, Params, StreamingEvaluator, evaluate
from gpucoco.io import BoxFolder
from gpucoco.io.image_sizes import read_sizes
from gpucoco.io.results import as_detections
from gpucoco.io.ultralytics_loader import as_read_by
from tests import label_scenes

BOX = "0 0.5 0.5 0.25 0.5"
PIXELS = [240, 120, 160, 240]
QUAD = "0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"
DIAMOND = "50 0 100 50 50 100 0 50"
YAML = "val: images/val\nnames: [bus, van]\n"
PERFECT = pytest.approx(1, abs=0.006)
pytestmark = pytest.mark.filterwarnings("ignore:.*area:gpucoco.EvalWarning")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    """{path: text, or a JSON value}. None makes an image."""
    for path, text in files.items():
        label_scenes.write(Path(path), text if isinstance(text, str | bytes) else json.dumps(text))
        if text is None:
            Image.new("L", (640, 480)).save(path)


def yolo(stems=("a",), line=BOX, description=YAML):
    """A dataset in d/, and perfect predictions in p/."""
    write({"d/data.yaml": description})
    for stem in stems:
        write({f"d/images/val/{stem}.jpg": None, f"d/labels/val/{stem}.txt": line, f"p/{stem}.txt": line + " 0.9"})


def xml(name="bus", file_name="", box=(240, 120, 400, 360)):
    sides = "".join(f"<{tag}>{side}</{tag}>" for tag, side in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    element = f"<object><name>{name}</name><bndbox>{sides}</bndbox></object>"
    return f"<annotation><filename>{file_name}</filename>{element}</annotation>"


def ap(truth="d", results="p", params=None, **options):
    return evaluate(truth, results, params, **options).metrics["AP50"]


def refused(message, truth="d", results="p", params=None, **options):
    with pytest.raises(InvalidAnnotation, match=message):
        ap(truth, results, params, **options)


# What a folder is


def split(images, labels):
    return {f"d/{images}/a.jpg": None, f"d/{labels}/a.txt": BOX}


TRAINING = {"d/images/t.jpg": None, "d/labels/t.txt": BOX, "d/train.txt": "./images/t.jpg"}
LAYOUTS = {
    "lists beside the description": split("images", "labels")
    | TRAINING
    | {"d/data.yaml": "train: train.txt\nval: val.txt\nnames: [bus]", "d/val.txt": "./images/a.jpg"},
    "description of another name": split("images/val", "labels/val") | {"d/buses.yaml": YAML, "d/args.yaml": "lr: 1"},
    "images in the description": split("images", "labels")
    | TRAINING
    | {"d/data.yaml": "val: [images/a.jpg]\nnames: [bus]"},
    "Roboflow": split("valid/images", "valid/labels") | {"d/data.yaml": "val: Buses-1/valid/images\nnames: [bus]"},
    "moved": split("valid/images", "valid/labels") | {"d/data.yaml": "val: C:\\gone\\valid\\images\nnames: [bus]"},
    "Roboflow's Darknet": split("valid", "valid") | {"d/valid/_darknet.labels": "bus", "d/README.dataset.txt": "Buses"},
    "CVAT": split("images/Test", "labels/Test")
    | {"d/data.yaml": "path: .\nTest: Test.txt\nnames: {0: bus}", "d/Test.txt": "data/images/Test/a.jpg"},
    "Darknet": split("obj_train_data", "obj_train_data")
    | {"d/obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/"}
    | {"d/obj.names": "bus\n", "d/train.txt": "data/obj_train_data/a.jpg"},
    "moved with its path": split("set/images/val", "set/labels/val") | {"d/data.yaml": YAML + "path: /gone/buses/set"},
    "moved Darknet": split("obj", "obj")
    | {"d/obj.data": "valid = /gone/buses/valid.txt\nnames = /gone/buses/obj.names", "d/obj.names": "bus"}
    | {"d/valid.txt": "/gone/buses/obj/a.jpg"},
    "Roboflow's DOTA": {"d/valid/images/a.jpg": None, "d/data.yaml": "val: ../valid/images\nnames: [bus]"}
    | {"d/valid/labelTxt/a.txt": "240 120 400 120 400 360 240 360 bus 0"},
    "Label Studio": split("images", "labels") | {"d/classes.txt": "bus\n", "d/notes.json": {"categories": []}},
    "converted": split(".", ".") | {"d/classes.txt": "bus", "d/a.xml": xml("other")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    write(LAYOUTS[layout])
    dataset = Dataset.load("d")
    assert (dataset.image_ids, dataset.category_names[0], dataset.boxes.tolist()) == (("a",), "bus", [PIXELS])


@pytest.mark.parametrize("entries", ["val: valid/images", "train: images/all\nval: foggy/images/all"])
def test_a_missing_split_is_not_looked_for_among_the_others(entries):
    write(split("images/all", "labels/all") | {"d/data.yaml": entries})
    refused("does not exist")


ALL_VOC = {"d/Annotations/a.xml": xml("0"), "d/Annotations/t.xml": xml("0")}
ALL_YOLO = split("images", "labels") | TRAINING


@pytest.mark.parametrize(
    "files",
    [
        split("images/val", "labels/val") | {"d/images/train/t.jpg": None, "d/labels/train/t.txt": BOX},
        {"d/valid/a.xml": xml("0"), "d/training/t.xml": xml("0")},
        ALL_VOC | {"d/ImageSets/Main/val.txt": "a"},
        ALL_VOC | {"d/ImageSets/Segmentation/val.txt": "a"},
        ALL_VOC | {"d/ImageSets/val.txt": "a"},
        ALL_VOC | {"d/val.txt": "JPEGImages/a.jpg Annotations/a.xml", "d/train.txt": "t"},
        ALL_YOLO | {"d/val.txt": "./images/a.jpg"},
        ALL_YOLO | {"d/ImageSets/Main/val.txt": "a"},
        ALL_YOLO | split("val/images", "val/labels") | {"d/train/images/t.jpg": None},
        {f"d/labelTxt/{stem}.txt": f"{DIAMOND} ship 0" for stem in "at"} | {"d/val.txt": "a", "d/train.txt": "t"},
    ],
)
def test_one_of_several_splits_must_be_chosen(files):
    write(files)
    refused("ass as split one of")
    refused("several splits; give their dataset's own folder", ".")
    assert Dataset.load("d", split="val").image_ids == ("a",)


# Every file


def test_a_label_file_of_any_name_could_be_that_of_a_background():
    yolo()
    write({"d/images/val/IMG_1.jpg": None, "d/labels/val/street.txt": BOX, "p/IMG_1.txt": BOX + " 0.9"})
    refused(r"street\.txt: it may hold the labels of .*IMG_1\.jpg")
    os.rename("d/labels/val/street.txt", "d/labels/val/IMG_1.txt")
    assert ap() == PERFECT


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"q/a.txt": BOX + " 0.9", "q/b.csv": "0,0.5,0.5,0.25,0.5,0.9"}, r"b\.csv"),
        ({"q/labels/.keep": "", "q/predictions.json": [{"bbox": PIXELS}]}, r"predictions\.json"),
        ({"q/a.txt": BOX + " 0.9", "q/b.txt": "0 320 240 160 240 0.9"}, r"b\.txt: line 1: .* in pixels"),
        ({"q/a.txt": "bus 0.5 0.5 0.25 0.5 0.9"}, "must begin with a class index"),
        ({"q/Task1_bus.txt": f"a {DIAMOND} 0.9"}, "seems to end with its score"),
        ({"q/Task2_bus.txt": "a 0.9 0.375 0.25 0.625 0.75"}, "in fractions"),
    ],
)
def test_results_that_would_be_lost_or_misread(files, message):
    yolo("ab")
    write(files)
    refused(message, "d", "q")


def test_subfolders_are_read():
    yolo(["a", "labels", "night/classes"])
    assert ap() == ap("d/labels/val") == PERFECT
    write({"v/a.xml": xml(), "v/night/b.xml": xml(), "t/a.txt": f"{DIAMOND} ship", "t/night/a.txt": f"{DIAMOND} ship"})
    assert (Dataset.load("v").image_ids, Dataset.load("t").image_ids) == (("a", "b"), ("a", "night/a"))
    write({"p/again/a.txt": BOX + " 0.9"})
    refused("for the same image")


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("labels/val/img_7.xml", xml()),
        ("images/val/img_7.json", {"shapes": []}),
        ("images/val/img_7.txt", BOX),
        ("labels/val/img_7.jpg.txt", BOX),
        ("labels/val/IMG-007.txt", BOX),
        ("labels/val/night/img_7.txt", BOX),
    ],
)
def test_an_image_whose_labels_are_astray_is_no_background(path, text):
    yolo()
    write({"d/images/val/img_7.jpg": None, "d/images/val/img_7.meta.json": {"camera": 1}})
    assert ap() == PERFECT
    write({f"d/{path}": text})
    refused(Path(path).name + ": .*may hold the labels of")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d/a.xml": xml(), "d/b.txt": BOX}, r"b\.txt: the other labels here are Pascal VOC"),
        ({"d/a.json": {"version": "5", "shapes": []}}, "LabelMe's JSON"),
        ({"d/a.xml": "<annotation><object><name>a</name><polygon><pt/></polygon></object></annotation>"}, "LabelMe"),
        ({"d/annotations.xml": "<annotations><version>1.1</version><image><box/></image></annotations>"}, "CVAT"),
    ],
)
def test_other_formats_are_named(files, message):
    write(files)
    refused(message)
    if len(files) == 1:
        refused(message, *files)


def test_an_empty_file_of_predictions_gives_its_image():
    yolo("abcd")
    write({"p/a.txt": "", "q/a.txt": ""})
    os.remove("p/b.txt")
    for folder, images, detections in (("p", 3, 2), ("q", 1, 0)):
        report = StreamingEvaluator("d").update(folder)
        assert (report.n_images_in_batch, report.n_detections_accepted) == (images, detections)


@pytest.mark.parametrize(
    ("line", "more", "iou_type"),
    [(QUAD, "", "obb"), (QUAD, "", "segm"), (BOX + " 0.5 0.5 2" * 17, "kpt_shape: [17, 3]", "keypoints")],
)
def test_empty_files_suit_every_iou_type(line, more, iou_type):
    yolo("ab", line, YAML + more)
    write({"p/a.txt": "", "q/a.txt": ""})
    params = Params(iou_type=iou_type)
    assert (ap(params=params), ap("d", "q", params)) == (pytest.approx(0.5, abs=0.01), 0)


@pytest.mark.parametrize(
    "fields", [{"image_id": "{}", "file_name": "{}.jpg"}, {"image_id": "{}.jpg"}, {"file_name": "{}.jpg"}]
)
def test_an_id_outranks_a_stale_file_name(fields):
    results = []
    for n in range(3):
        write({f"v/img{n}.xml": xml(file_name=f"img{(n + 1) % 3}.jpg", box=(100 * n, 0, 100 * n + 50, 50))})
        names = {key: value.format(f"img{n}") for key, value in fields.items()}
        results.append(names | {"category_id": "bus", "bbox": [100 * n, 0, 50, 50], "score": 0.9})
    assert ap("v", results) == PERFECT


# Every line

POSE = BOX + " 0.45 0.4 0.9 0.55 0.5 0.9 0.5 0.6 0.9"


def grid(line):
    return "\n".join(
        line.format(x=0.1 + 0.2 * (n % 5), y=0.2 + 0.2 * (n // 5), u=0.2 * (n % 5) + 0.2) for n in range(20)
    )


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        (BOX, BOX + " 3", "track id"),
        (BOX, BOX + " 0.9 3", "track id, after"),
        (BOX, BOX + " 87", "percentage"),
        (BOX, "0 0.9 240 120 400 360", "pixels"),
        (BOX, "bus 0.9 240 120 400 360", "BoxFolder"),
        (BOX, grid("0 0.99 {x} {y} 0.1 0.1"), "confidence second"),
        (BOX, grid("0 {x} {y} {u} 0.95 0.9"), "corners"),
        (BOX, f"{QUAD} 0.9\n{BOX[:-1]}4 0.9", "line 2: .* is a box"),
        (BOX, POSE, "keypoints|save_conf"),
        (BOX, POSE + " 0.9", "keypoints|save_conf"),
        (POSE.replace("0.9", "2"), POSE, "3 keypoints .*save_conf"),
        (BOX + " 0.9", BOX + " 0.9", "ground truth first"),
        (POSE.replace(" 0.9", ""), BOX + " 0.9", "kpt_shape"),
        (BOX + " -1" * 10, BOX + " 0.9", "kpt_shape"),
    ],
)
def test_a_line_that_does_not_fit_is_refused_with_its_cause(labels, predictions, message):
    yolo(line=labels)
    write({"p/a.txt": predictions})
    refused(message)
    refused(r"a\.txt: line \d")


def test_an_unclipped_prediction_is_in_fractions_if_its_folder_is():
    yolo(stems="abcdefghij")
    write({"p/j.txt": "0 1.0625 2.125 2.25 2.5 0.1"})
    boxes = as_detections("p", Params(), Dataset.load("d")).boxes
    assert boxes.tolist() == [PIXELS] * 9 + [[-40, 420, 1440, 1200]]
    write({"p/j.txt": "0 3 4 5 40 0.1"})
    refused(r"j\.txt: line 1: .* in pixels")
    write({f"p/{stem}.txt": "0 4 4 3 5 0.9" for stem in "ij"})
    refused(r"i\.txt: line 1: .* in pixels")


def test_declaring_keypoints_as_advised_gives_the_boxes_and_the_sigmas():
    yolo(line=POSE.replace(" 0.9", ""), description=YAML + "kpt_shape: [3, 2]\n")
    dataset = Dataset.load("d")
    assert (ap(), dataset.sigmas, as_read_by(dataset, "ultralytics").sigmas) == (PERFECT, None, (1 / 3,) * 3)
    write({"d/data.yaml": YAML + "kpt_shape: [3, 2]\nkpt_oks_sigmas: [0.1, 0.2, .3]"})
    assert Dataset.load("d").sigmas == (0.1, 0.2, 0.3)
    pairs = np.reshape(Dataset.load("d").keypoints, (3, 3))[:, :2].ravel().tolist()
    record = {"image_id": "a", "file_name": "a.jpg", "category_id": 1, "bbox": PIXELS, "keypoints": pairs, "score": 0.9}
    write({"p.json": [record], "q/a.txt": " ".join([BOX, *map(str, pairs), "0.9"])})
    assert ap("d", "p.json", Params(iou_type="keypoints")) == PERFECT
    refused("in pixels", "d", "q")
    write({"d/data.yaml": YAML + "kpt_shape: [3, 2]\nkpt_oks_sigmas: [0.1]"})
    refused("line 4: kpt_oks_sigmas")


@pytest.mark.parametrize(
    "ending", ["ship 1 # unsure", "ship 0 1", "ship 0.9", "ship hard", "ship,0", "0.5", "ship 3 0"]
)
def test_stray_text_is_no_dota_class(ending):
    write({"d/a.txt": f"{DIAMOND} ship 0\n{DIAMOND} Boeing 747 0\n{DIAMOND} {ending}"})
    refused(r"a\.txt: line 3")


def test_oriented_boxes_are_told_from_segments():
    yolo(line=QUAD)
    assert Dataset.load("d").is_oriented
    write({"d/labels/val/a.txt": "0 0.1 0.1 0.9 0.1 0.6 0.5 0.4 0.5"})
    assert not Dataset.load("d").is_oriented
    write({"d/labels/val/a.txt": f"{QUAD}\n{QUAD} 0.2 0.3"})
    refused(r"a\.txt: line 2: it must have four corners", params=Params(iou_type="obb"))


def test_rolabelimg_and_numbered_dota_classes():
    box = "<robndbox><cx>50</cx><cy>50</cy><w>100</w><h>20</h><angle>0.6435011</angle></robndbox>"
    write({"v/a.xml": f"<annotation><object><name>3</name>{box}</object></annotation>", "v/b.xml": xml("3")})
    write({"t/a.txt": "16 12 96 72 84 88 4 28 3 0", "t/b.txt": "240 120 400 120 400 360 240 360 3 0"})
    rotated, dota = Dataset.load("v"), Dataset.load("t")
    assert (rotated.is_oriented, dota.is_oriented, rotated.honors_ignore, dota.honors_ignore) == (True,) * 4
    np.testing.assert_allclose(np.c_[rotated.corners, rotated.boxes], np.c_[dota.corners, dota.boxes], atol=1e-4)


def test_records_keep_their_corners_when_boxes_are_scored():
    record = {"image_id": 1, "category_id": 1, "score": 1, "bbox": [0, 0, 9, 9], "poly": DIAMOND.split()}
    detections = as_detections([record, record | {"poly": "?"}], Params(iou_type="bbox"), None)
    assert (detections.corners[0].tolist(), detections.areas) == (list(map(float, DIAMOND.split())), None)


@pytest.mark.parametrize(
    ("box_format", "box"), [("xyxy", "0 20 110 90"), ("xywh", "0 20 110 70"), ("cxcywh", "55 55 110 70")]
)
@pytest.mark.parametrize("line", ["traffic light 0.9 {}", "traffic\xa0light {} 0.9"])
def test_boxes_in_pixels(box_format, box, line):
    write({"d/a.txt": f"traffic light {box}\nbus {box} difficult", "p/a.txt": line.format(box)})
    refused(r"a\.txt: line 1: .* box_format")
    dataset = Dataset.load("d", box_format=box_format)
    assert (dataset.boxes.tolist(), dataset.ignore.tolist()) == ([[0, 20, 110, 70]] * 2, [False, True])
    refused(r"a\.txt: line 1: .*BoxFolder", dataset)
    assert ap(dataset, BoxFolder("p", box_format), Params(protocol="voc")) == PERFECT
    with pytest.raises(InvalidAnnotation, match="line 1"):
        Dataset.load("p", box_format=box_format)
    with pytest.raises(InvalidConfig, match="box_format"):
        Dataset.load("d", box_format="ltrb")


@pytest.mark.parametrize(
    "name", ["det_test_storage tank", "comp4_1b-2c_det_test_storage tank", "Task2_storage-tank", "storage_tank"]
)
def test_names_of_results_by_class(name):
    write({"d/a 1.xml": xml("storage tank"), f"p/{name}.txt": "a 1 0.9 240 120 400 360"})
    assert ap() == PERFECT


# Class numbers


def saved_json(classes, ids, count, **more):
    """A dataset with an object of each of these classes, and perfect results under these ids."""
    write({"d/data.yaml": f"val: images/val\nnc: {count}", "d/images/val/a.jpg": None})
    write({"d/labels/val/a.txt": "\n".join(f"{c} {(n + 0.5) / 32} 0.5 {1 / 32} 0.5" for n, c in enumerate(classes))})
    boxes = ({"category_id": id, "bbox": [20 * n, 120, 20, 240], "score": 0.9} for n, id in enumerate(ids))
    write({"p.json": [{"image_id": "a", **more, **box} for box in boxes]})


@pytest.mark.parametrize("more", [{"file_name": "a.jpg"}, {}], ids=["now", "older"])
@pytest.mark.parametrize(
    ("classes", "ids", "count"),
    [([0, 1], [1, 2], 2), ([0, 1], [0, 1], 2), ([0, 11, 79], [1, 13, 90], 80), ([1, 2] * 6, [1, 2] * 6, 4)],
)
def test_classes_of_a_results_file(classes, ids, count, more):
    saved_json(classes, ids, count, **more)
    assert ap("d", "p.json") == ap("d", "p.json", label_map=dict(zip(ids, classes, strict=True))) == PERFECT


@pytest.mark.parametrize(
    ("classes", "ids", "count"), [([0, 1], [1, 2], 4), ([0, 11], [1, 13], 80), ([0, 12], [1, 13], 80)]
)
def test_ultralytics_classes_that_could_be_the_datasets(classes, ids, count):
    saved_json(classes, ids, count, file_name="a.jpg")
    assert ap("d", "p.json") == PERFECT


@pytest.mark.parametrize(
    ("classes", "ids", "more"), [([1, 2], [1, 2], {"file_name": "a.jpg"}), ([0, 1] * 6, [1, 2] * 6, {})]
)
def test_classes_that_are_in_doubt_need_a_label_map(classes, ids, more):
    saved_json(classes, ids, 4, **more)
    refused("label_map", "d", "p.json")
    assert ap("d", "p.json", label_map=dict(zip(ids, classes, strict=True))) == PERFECT


@pytest.mark.parametrize("ids", [[1, 2], [0, 1, 2], ["x", "y"]])
def test_class_indices_need_a_label_map_against_other_ids(ids):
    categories = [{"id": id, "name": name} for id, name in zip(ids[::-1], ["bus", "van", "all"], strict=False)]
    truth = {"images": [{"id": 1, "file_name": "a.jpg", "width": 640, "height": 480}], "categories": categories}
    truth["annotations"] = [{"image_id": 1, "category_id": ids[-1], "bbox": PIXELS}]
    write({"p/a.txt": BOX + " 0.9"})
    refused("label_map", truth, unknown_categories="ignore")
    assert ap(truth, label_map=["bus", "van"]) == PERFECT
    write({"p/a.txt": "0 240 120 160 240 0.9"})
    refused("label_map" if ids != ["x", "y"] else "not a known category", truth, BoxFolder("p", "xywh"))
    assert ap(truth, BoxFolder("p", "xywh"), label_map=["bus", "van"]) == PERFECT


def test_what_is_scored_must_be_given():
    yolo(line=QUAD)
    records = [{"image_id": "a", "category_id": 0, "score": 0.9, "bbox": [160, 120, 160, 120]}]
    write({"p/a.txt": "0 0.375 0.375 0.25 0.25 0.9"})
    for results in (records, "p"):
        refused("no result has a segmentation", "d", results, Params(iou_type="segm"))
        assert ap("d", results) == ap("d", results, Params(iou_type="segm"), parity="strict") == PERFECT
    table = pyarrow.Table.from_pylist(records).rename_columns(["image_id", "category_id", "score", "box"])
    refused("bbox is missing, as in every record", "d", table, non_finite="false_positive")


# Ultralytics' loader


def test_only_its_protocol_drops_what_its_loader_drops():
    yolo(["a", "day/a", "night/a"])
    write({"d/labels/val/a.txt": f"{BOX}\n{BOX}0", "d/labels/val/night/a.txt": "0 1.3 0.5 0.2 0.2"})
    dataset = pickle.loads(pickle.dumps(Dataset.load("d")))
    assert as_read_by(dataset, "coco") is dataset
    with pytest.warns(EvalWarning, match=r"1 repeated line.*night/a\.jpg"):
        assert as_read_by(dataset, "ultralytics").image_ids == ("a", "day/a")
    records = [{"image_id": id, "category_id": 0, "score": 0.9, "bbox": PIXELS} for id in dataset.image_ids]
    for results in ("p", records):
        assert ap(dataset, results, Params(protocol="ultralytics")) == PERFECT
    assert ap(dataset) < 0.6


# Names and limits


def test_one_class_in_two_unicode_forms():
    write({"v/a.xml": xml("caf\xe9"), "v/b.xml": xml("cafe\u0301")})
    write({"t/a.txt": f"{DIAMOND} caf\xe9\n{DIAMOND} cafe\u0301"})
    assert Dataset.load("v").category_ids == Dataset.load("t").category_ids == ("caf\xe9",)


@pytest.mark.posix
def test_a_file_name_that_is_not_utf8():
    try:
        yolo([os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")])
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    assert (Dataset.load("d").file_names, ap()) == (["caf%E8.jpg", "caf%E9.jpg"], PERFECT)


@pytest.mark.posix
@pytest.mark.parametrize("path", ["d/images/val/b.jpg", "d/labels/val/b.txt", "d/val.txt", "p/b.txt"])
def test_a_pipe_is_refused(path):
    yolo(description="val: [images/val, val.txt]" if path == "d/val.txt" else YAML)
    os.mkfifo(path)
    refused("it is not a file")


@pytest.mark.posix
def test_linked_folders_are_read_once():
    yolo(["a", "s0/b"])
    for n in range(12):
        os.makedirs(f"d/images/val/s{n}", exist_ok=True)
        for other in range(12):
            os.symlink(f"../s{other}", f"d/images/val/s{n}/link{other}")
    assert (Dataset.load("d").file_names, ap()) == (["a.jpg", "s0/b.jpg"], PERFECT)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('val: "D:\\UFFFFFFFF"', "backslashes"),
        ('val: "a\\0"', "does not exist"),
        (ALIASES, "limit"),
        ("#" * 2**22, "limit"),
    ],
    ids=["escape", "null", "aliases", "size"],
)
def test_bad_yaml(text, message):
    write({"d/data.yaml": text})
    refused(message)


def test_a_long_line_takes_little_memory():
    yolo()
    write({"p/a.txt": "0 " + "0.5 0.25 " * 100_000 + "0.9\n"})
    dataset = Dataset.load("d")
    tracemalloc.start()
    detections = as_detections("p", Params(), dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert detections.boxes.tolist() == [[320, 120, 0, 0]]
    assert peak < 30 * os.path.getsize("p/a.txt")


def test_sizes_of_huge_images_and_of_neighbours():
    Image.new("L", (64, 48)).save("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = (40_000).to_bytes(4, "big") * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4, "big")
    write({"huge.png": bytes(data), "empty.jpg": b""})
    for turn in (1, 8):
        exif = Image.Exif()
        exif[0x0112] = turn
        Image.new("L", (64, 48)).save(f"{turn}.jpg", exif=exif)
    sizes = read_sizes(["a.png", "a.png", "huge.png", "1.jpg", "8.jpg", "8.jpg", "empty.jpg"])
    assert sizes.tolist() == [[48, 64]] * 2 + [[40_000] * 2, [48, 64], [64, 48], [64, 48], [0, 0]]


def test_a_header_may_end_on_either_side_of_the_first_read():
    lengths = [*range(3755, 3775), 4000, 20_000]
    for length in lengths:
        Image.new("L", (length % 100 + 1, 7)).save(f"{length}.jpg", comment=b"x" * length)
    ends = [Path(f"{length}.jpg").read_bytes().index(b"\xff\xda") + 10 for length in lengths]
    assert {4095, 4096, 4097} <= set(ends)
    assert read_sizes([f"{length}.jpg" for length in lengths]).tolist() == [[7, length % 100 + 1] for length in lengths]

"""The report's pictures, as the file holds them."""

import base64
import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("matplotlib")

import gpucoco
from gpucoco import Detections, InvalidConfig, Params, StreamingEvaluator, Targets
from gpucoco.cli import main
from gpucoco.compat import mask
from gpucoco.geometry import GEOMETRIES
from gpucoco.report.shapes import as_paths
from tests.analysis_scenes import fed
from tests.mask_scenes import as_rle, mask_scene
from tests.picture_scenes import FIELDS, HEIGHT, WIDTH, picture_scene
from tests.scenes import scene
from tests.test_lvis import federated
from tests.test_partials import opened

IOU_TYPES = list(FIELDS)


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    """The charts take most of a small report's time."""
    monkeypatch.setattr("gpucoco.report.contents._add_charts", lambda *_: None)


def outline(iou_type, shape):
    return as_paths(GEOMETRIES[iou_type].outline(shape))


def drawable(truth, results, iou_type="bbox", route="at once", **options):
    return fed(truth, results, Params(iou_type=iou_type, retain_iou=True, error_analysis=True), route, **options)


def galleries_in(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])["galleries"]


def galleries_of(evaluator, folder, **options):
    evaluator.write_report(folder / "report.html", **options)
    return galleries_in(folder / "report.html")


def pixels_of(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture["photo"].partition(",")[2]))), float)


def every(galleries):
    return [picture for pictures in galleries.values() for picture in pictures]


@pytest.mark.parametrize("iou_type", IOU_TYPES)
def test_each_detection_is_drawn_with_its_own_shape_and_outcome(device, tmp_path, iou_type):
    truth, results = picture_scene(tmp_path, iou_type, images=5)
    for record in results:
        record["score"] = round(record["score"], 1)  # Ties must not swap shapes.
    evaluator = drawable(truth, results, iou_type, device=device)
    galleries = galleries_of(evaluator, tmp_path, images=tmp_path, results=results)
    worst = evaluator.worst_images(24)["image_id"].to_pylist()
    assert [int(picture["id"]) for picture in galleries["images"]] == worst
    rows = evaluator.tables().per_detection.to_pylist()
    for picture in galleries["images"]:
        expected = []
        for row in (row for row in rows if row["image_id"] == int(picture["id"])):
            given = results[row["detection_id"] - 1][FIELDS[iou_type]]
            bounds = outline(iou_type, given)["bounds"]
            assert iou_type != "bbox" or bounds == np.cumsum(np.reshape(given, (2, 2)), 0).ravel().round(1).tolist()
            expected.append((row["category_id"] - 1, row["score"], row["match_status_at_50"], *bounds))
        drawn = [(s["class"], s["score"], s["kind"], *s["bounds"]) for s in picture["views"][0] if "gt" not in s]
        assert sorted(drawn) == sorted(expected)
    merged = drawable(truth, results, iou_type, "merged", device=device)
    assert galleries_of(merged, tmp_path, images=tmp_path, results=results)["images"] == galleries["images"]


@pytest.mark.parametrize(
    ("make", "params", "options"),
    [
        (lambda: federated(0), {"error_analysis": True}, {}),
        (lambda: scene(0, "logits"), {"use_cats": False, "max_dets": (1, 3)}, {}),
        (lambda: scene(1), {"category_ids": [scene(1)[0]["categories"][1]["id"]]}, {"parity": "strict"}),
        (lambda: scene(2), {"protocol": "voc", "error_analysis": True}, {}),
        (lambda: scene(3), {"protocol": "ultralytics", "error_analysis": True}, {}),
        (lambda: mask_scene(0), {"iou_type": "segm", "use_cats": False}, {}),
        (lambda: mask_scene(1), {"iou_type": "boundary", "error_analysis": True}, {}),
    ],
    ids=["lvis", "logits and caps", "one class", "voc", "ultralytics", "masks of every form", "boundaries"],
)
def test_pictures_of_other_evaluations(tmp_path, make, params, options):
    truth, results = make()
    evaluator = fed(truth, results, Params(retain_iou=True, **params), **options)
    pictures = galleries_of(evaluator, tmp_path, results=results, min_score=None)["images"]
    rows = evaluator.worst_images(24, min_score=None).to_pylist()
    assert rows
    for picture, row in zip(pictures, rows, strict=True):
        kinds = [shape.get("kind", "fn" if shape["score"] is None else "found") for shape in picture["views"][0]]
        assert list(map(kinds.count, ("tp", "fp", "fn"))) == [row["tp"], row["fp"], row["fn"]]


@pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
def test_results_with_labels_of_their_own_and_numbers_that_are_not_finite(tmp_path):
    truth, results = picture_scene(tmp_path, "obb", images=2)
    results = [record | {"category_id": record["category_id"] - 1} for record in results]
    results[0]["score"] = np.nan
    results[1]["corners"][0] = np.inf
    evaluator = drawable(truth, results, "obb", label_map=range(1, 7), non_finite="false_positive")
    pictures = galleries_of(evaluator, tmp_path, results=results, min_score=None)["images"]
    drawn = [shape["bounds"] for picture in pictures for shape in picture["views"][0] if "gt" not in shape]
    assert len(drawn) == len(results)
    assert all(outline("obb", record["corners"])["bounds"] in drawn for record in results[2:])


def test_masks_from_dense_batches_from_records_and_from_nothing(tmp_path):
    truth, results = picture_scene(tmp_path, "segm", images=3)
    evaluator = drawable(truth, results, "segm")
    batches = [
        Detections(
            image_ids=[record["image_id"] for record in part],
            category_ids=[record["category_id"] for record in part],
            scores=[record["score"] for record in part],
            masks=np.stack([mask.decode(record["segmentation"]) for record in part]),
        )
        for part in (results[:5], results[5:])
    ]
    assert galleries_of(evaluator, tmp_path, results=batches) == galleries_of(evaluator, tmp_path, results=results)
    shapes = galleries_of(evaluator, tmp_path)["images"][0]["views"][0]
    assert all(("filled" in shape) == ("gt" in shape) for shape in shapes)
    assert "drawn as their boxes" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InvalidConfig, match="results lacks a detection"):
        galleries_of(evaluator, tmp_path, results=results[::2])


def test_a_mask_is_traced_along_its_border_and_its_holes():
    pixels = np.zeros((40, 50), np.uint8)
    assert outline("segm", as_rle(pixels)) is None
    pixels[5:30, 10:45] = 1
    pixels[10:20, 20:30] = 0
    traced = outline("segm", as_rle(pixels))
    assert traced["bounds"] == [10, 5, 45, 30]
    assert traced["path"].count("M") == 2
    assert outline("segm", as_rle(np.ones((900, 700), np.uint8)))["bounds"] == pytest.approx([0, 0, 700, 900], abs=0.1)


def test_crops_show_the_mistake_that_their_gallery_names(tmp_path):
    def record(x, category_id, **fields):
        return {"image_id": 1, "category_id": category_id, "bbox": [x, 10, 20, 20], **fields}

    truth = {
        "images": [{"id": 1, "file_name": "1.png", "width": 900, "height": 100}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [record(x, 1, id=x + 1, area=400) for x in range(0, 500, 100)],
    }
    guesses = (0, 1, 0.6), (1, 1, 0.55), (100, 2, 0.9), (212, 1, 0.7), (312, 2, 0.7), (700, 1, 0.8), (800, 1, 0.1)
    evaluator = drawable(truth, [record(x, category, score=score) for x, category, score in guesses])
    galleries = galleries_of(evaluator, tmp_path)
    del galleries["images"]
    lefts = {key: [[s["bounds"][0] for s in crop["views"][0]] for crop in crops] for key, crops in galleries.items()}
    assert lefts == {
        "label-0": [[700], [312]],
        "label-1": [[100, 100]],
        "label-2": [[212, 200]],
        "wrong_class": [[100, 100]],
        "wrong_place": [[212, 200]],
        "wrong_both": [[312, 300]],
        "duplicate": [[1, 0]],
        "background": [[700], [800]],
        "missed": [[100], [200], [300], [400]],
        "confusion-0": [[100, 100]],
    }
    assert galleries["label-1"][0]["note"] == "#1, annotation 101"


@pytest.mark.parametrize("stored", ["as it is", "halved", "turned", "16 bits", "without a size", "JPEG2000", "AVIF"])
def test_a_picture_has_the_pixels_of_its_window(tmp_path, stored):
    truth, results = picture_scene(tmp_path, images=1, sloppiness=3)
    upright = Image.open(tmp_path / "0001.png").convert("L")
    upright.putpixel((0, 0), 0)
    file = tmp_path / "0001.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    if stored == "halved":
        upright.reduce(2).save(file)
    elif stored == "turned":
        upright.transpose(Image.ROTATE_90).save(file, "JPEG", exif=exif)
    elif stored == "16 bits":
        Image.fromarray(np.asarray(upright, np.uint16) * 200).save(file)
    elif stored in ("JPEG2000", "AVIF"):
        if stored not in Image.registered_extensions().values():
            pytest.skip(f"this Pillow has no {stored}")
        upright.save(file, stored)
    elif stored == "without a size":
        del truth["images"][0]["width"], truth["images"][0]["height"]
    galleries = galleries_of(drawable(truth, results), tmp_path, images=tmp_path)
    assert galleries["images"][0]["window"] == [0, 0, WIDTH, HEIGHT]
    for picture in every(galleries):
        x, y, width, height = picture["window"]
        shown = pixels_of(picture).mean(axis=2)
        expected = np.asarray(upright.crop((x, y, x + width, y + height)).resize(shown.shape[::-1]))
        assert np.corrcoef(shown.ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.posix
def test_a_file_name_cannot_lead_outside_the_folder(tmp_path):
    folder = tmp_path / "images"
    truth, _ = picture_scene(folder, images=13)
    picture_scene(tmp_path / "images-private", images=1)
    outside = tmp_path / "images-private" / "0001.png"
    (folder / "link.png").symlink_to(outside)
    (folder / "linked").symlink_to(outside.parent)
    (folder / "loop.png").symlink_to(folder / "loop.png")
    (folder / "inside.png").symlink_to(folder / "0001.png")
    (folder / "cut.png").write_bytes(outside.read_bytes()[:500])
    os.mkfifo(folder / "pipe.png")
    (tmp_path / "alias").symlink_to(folder)
    escapes = "../images-private/0001.png", "..\\images-private\\0001.png", str(outside), "link.png", "linked/0001.png"
    unreadable = "loop.png", "cut.png", "pipe.png", "absent.png", "a\0.png", "a" * 5000
    for image, name in zip(truth["images"], (*escapes, *unreadable, "inside.png", "0002.png"), strict=True):
        image["file_name"] = name
    galleries = galleries_of(drawable(truth, []), tmp_path, images=tmp_path / "alias")
    assert len(galleries["images"]) == 13
    assert {picture["file"] for picture in every(galleries) if picture["photo"]} == {"inside.png", "0002.png"}


def test_the_size_is_kept_and_only_the_images_shown_are_opened(tmp_path, monkeypatch):
    evaluator = drawable(*picture_scene(tmp_path, images=40))
    seen = set()
    open_image = Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: seen.add(path.name) or open_image(path, **options))
    galleries = galleries_of(evaluator, tmp_path, images=tmp_path, max_mb=0.3)
    assert 250_000 < (tmp_path / "report.html").stat().st_size <= 300_000
    assert all(galleries.values())
    assert seen == {picture["file"] for picture in every(galleries)}
    assert len(seen) < 40


def test_the_pictures_are_chosen_at_the_threshold_given(tmp_path):
    evaluator = drawable(*picture_scene(tmp_path))
    for min_score in (None, 0.123, 0.9, np.inf):
        drawn = [int(picture["id"]) for picture in galleries_of(evaluator, tmp_path, min_score=min_score)["images"]]
        assert drawn == evaluator.worst_images(24, min_score=min_score)["image_id"].to_pylist()


def test_only_the_chosen_images_are_drawn(tmp_path):
    galleries = galleries_of(drawable(*picture_scene(tmp_path)), tmp_path, image_ids=[3, 7])
    assert {picture["id"] for picture in every(galleries)} == {"3", "7"}


@pytest.mark.parametrize(
    ("options", "words"),
    [({"images": "."}, "retain_iou"), ({"pictures": -1}, "pictures is -1"), ({"max_mb": 0}, "max_mb is 0")],
)
def test_bad_options_are_refused(tmp_path, options, words):
    with pytest.raises(InvalidConfig, match=words):
        fed(*picture_scene(tmp_path, images=1)).write_report(tmp_path / "report.html", **options)
    assert not (tmp_path / "report.html").exists()


def test_the_commands_find_the_images_beside_the_annotations(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    truth, results = picture_scene("val2017", "segm", images=6)
    worse = picture_scene("val2017", "segm", images=6, sloppiness=3)[1]
    (tmp_path / "annotations").mkdir()
    gt = "annotations/instances_val2017.json"
    for name, content in {gt: truth, "a.json": results, "b.json": worse}.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert not main(f"eval {gt} a.json --iou-type segm --report a.html --pictures 2".split())
    assert not main(f"compare {gt} a.json b.json --iou-type segm --n-bootstrap 20 --report ab.html".split())
    assert len(galleries_in(tmp_path / "a.html")["images"]) == 2
    for name, models in (("a.html", 1), ("ab.html", 2)):
        pictures = every(galleries_in(tmp_path / name))
        assert {(bool(picture["photo"]), len(picture["views"])) for picture in pictures} == {(True, models)}
        assert all(shape["filled"] for picture in pictures for view in picture["views"] for shape in view)
    assert main(f"eval {gt} a.json --report a.html --images absent".split()) == 1
    assert "not a folder" in capsys.readouterr().err


def test_a_folder_without_any_of_the_images_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    truth, results = picture_scene("photos/val", images=8)
    Path("gt.json").write_text(json.dumps(truth))
    Path("dt.json").write_text(json.dumps(results))
    for command in ("eval gt.json dt.json", "compare gt.json dt.json dt.json --n-bootstrap 5"):
        assert main(f"{command} --report report.html --images photos".split()) == 1
        assert "'photos', which holds none of the 8 images, such as '0001.png'" in capsys.readouterr().err
    assert not Path("report.html").exists()
    Path("photos/val/0008.png").rename("photos/0008.png")
    pictures = every(galleries_of(drawable(truth, results), tmp_path, images="photos", min_score=None))
    assert {picture["file"] for picture in pictures if not picture["lacksFile"]} == {"0008.png"}


@pytest.mark.parametrize("with_folder", [False, True])
def test_ground_truth_that_came_with_the_batches_is_drawn_as_a_dataset_is(device, tmp_path, with_folder):
    truth, results = picture_scene(tmp_path, images=7)
    names = {image["id"]: image["file_name"] for image in truth["images"]}
    options = {"file_names": {id: tmp_path / name for id, name in names.items()}}
    if with_folder:
        options = {"file_names": names, "images": tmp_path}
    drawn = galleries_of(drawable(truth, results, route="per batch", device=device), tmp_path, **options)
    expected = galleries_of(drawable(truth, results), tmp_path, images=tmp_path)
    assert drawn.keys() == expected.keys() >= {"images", "missed", "label-0"}
    for picture, other in zip(every(drawn), every(expected), strict=True):
        assert picture["photo"]
        assert Path(picture["file"]).name == other["file"]
        assert [picture[name] for name in ("views", "window", "photo")] == [
            other[name] for name in ("views", "window", "photo")
        ]


def test_masks_that_came_with_a_batch_are_drawn_as_their_boxes(tmp_path):
    masks = np.zeros((2, 40, 50), bool)
    masks[0, 5:30, 10:45] = masks[1, :4, :4] = True
    evaluator = StreamingEvaluator(None, Params(iou_type="segm", retain_iou=True))
    found = Detections(image_ids=["a"], category_ids=[1], scores=[0.5], masks=masks[1:])
    evaluator.update(found, Targets(image_ids=["a"], category_ids=[1], masks=masks[:1]))
    (picture,) = galleries_of(evaluator, tmp_path, results=[found], file_names={"a": "absent.jpg"})["images"]
    assert [shape["bounds"] for shape in picture["views"][0]] == [[10, 5, 45, 30], [0, 0, 4, 4]]
    assert (picture["file"], picture["photo"]) == ("absent.jpg", None)
    assert "Objects are drawn as their boxes" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InvalidConfig, match="file_names has none of the images: its first key is 0"):
        galleries_of(evaluator, tmp_path, file_names={0: "a.jpg"})
    with pytest.raises(InvalidConfig, match="file_names must be a mapping"):
        galleries_of(evaluator, tmp_path, file_names=["a.jpg"])


def test_an_old_partial_has_no_boxes_of_its_objects(tmp_path):
    merged = opened(2, "boxes-analysed-per-batch", "cpu")[-1]
    shapes = [shape for picture in every(galleries_of(merged, tmp_path)) for shape in picture["views"][0]]
    assert shapes
    assert not any("gt" in shape for shape in shapes)
    assert "did not record" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InvalidConfig, match="did not record"):
        merged.label_errors()


def test_a_comparison_with_nothing_to_draw(tmp_path):
    for evaluator in (gpucoco.StreamingEvaluator(), drawable(*picture_scene(tmp_path, images=2))):
        gpucoco.compare(evaluator, evaluator, 5).write_report(tmp_path / "report.html", evaluator, evaluator)
        assert not galleries_in(tmp_path / "report.html")

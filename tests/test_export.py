"""Results files written from detections, read back by pycocotools."""

import json

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, Params, export
from tests.mask_scenes import as_counts, as_dicts, as_rle, mask_scene, random_mask
from tests.oracle import assert_matches_reference, reference
from tests.scenes import as_detections, image_ids, on_images, scene

pytestmark = pytest.mark.kernels


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def test_boxes_keep_their_values(device, path):
    truth, results = scene(1, scores="distinct")
    detections = as_detections(results, device.put, np.float32)
    assert export(detections, path) == len(results)
    assert json.loads(path.read_text()) == results
    assert_matches_reference(gpucoco.evaluate(truth, detections), reference(truth, json.loads(path.read_text())))


@pytest.mark.parametrize("form", ["dense", "rle", "counts"])
def test_masks_become_the_references_strings(device, path, form):
    truth, results = mask_scene(2)
    ids = image_ids(truth)
    dicts = as_dicts(results, truth, form, device.put)
    export((Detections.from_dicts([entry], [id]) for entry, id in zip(dicts, ids, strict=True)), path)
    written, params = json.loads(path.read_text()), Params(iou_type="segm")
    assert written == [result for id in ids for result in on_images(results, [id])]
    assert_matches_reference(gpucoco.evaluate(truth, path, params), reference(truth, written, params))


def test_padded_batch_with_every_geometry(device, path):
    rng = np.random.default_rng(0)
    pixels = np.array([[random_mask(rng, 40, 50) for _ in range(2)] for _ in range(3)])
    points = rng.random((3, 2, 5, 3))
    points[1] = np.nan
    batch = Detections(
        image_ids=["a.jpg", "b.jpg", 'ü".jpg'],
        counts=[2, 0, 1],
        category_ids=device.put(np.float32([[0, 1], [np.nan, 0.5], [1, -1]])),
        scores=device.put(np.float16([[0.5, 0.25], [np.nan, 0], [1, 0]])),
        boxes=device.put(np.tile(np.float32([1, 2, 4, 8]), (3, 2, 1))),
        box_format="xyxy",
        masks=device.put(pixels[:, :, None] * np.float32(0.4)),
        mask_threshold=0.3,
        keypoints=device.put(points),
    )
    export(batch, path, label_map=[2**70, "cat"])
    kept = [("a.jpg", 2**70, 0.5, (0, 0)), ("a.jpg", "cat", 0.25, (0, 1)), ('ü".jpg', "cat", 1, (2, 0))]
    assert json.loads(path.read_bytes()) == [
        {"image_id": image, "category_id": category, "score": score, "bbox": [1, 2, 3, 6]}
        | {"segmentation": as_rle(pixels[place]), "keypoints": points[place].ravel().tolist()}
        for image, category, score, place in kept
    ]


def test_polygons_stay_polygons(path):
    pixels, triangle = np.eye(4, dtype=bool), [0, 0, 5.5, 0, 5, 5]
    masks = [triangle, as_counts(pixels), [[1, 1], triangle]]
    export(Detections(image_ids=[1, 1, 2], category_ids=[1, 1, 1], scores=[1, 1, 1], masks=masks), path)
    assert [record["segmentation"] for record in json.loads(path.read_text())] == [
        [triangle],
        as_rle(pixels),
        [triangle],
    ]


def test_nothing_gives_an_empty_list(path):
    assert export([Detections.from_dicts([{}], [1])], path) == 0
    assert json.loads(path.read_text()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [np.nan]}, "record 0: scores"),
        ({"image_ids": None}, "image_ids must be given"),
        ({"image_ids": [1.5]}, "image_ids has 1.5"),
        ({"category_ids": [2]}, "label_map lacks"),
        ({"boxes": None}, "boxes, masks, keypoints"),
        ({"keypoints": np.full((1, 2, 3), np.inf)}, "keypoints must be finite"),
        ({"keypoints": np.zeros((1, 3, 2))}, "keypoints has shape"),
        ({"masks": [{"size": [2, 2], "counts": "3"}]}, "record 0: masks has run lengths"),
        ({"masks": [[[0, 0, 1, 1, np.nan, 2]]]}, "record 0: masks has the coordinate nan"),
    ],
)
def test_an_error_leaves_the_old_file(path, change, message):
    good = {"image_ids": [1], "category_ids": [1], "scores": [1], "boxes": [[0, 0, 1, 1]], "box_format": "xywh"}
    path.write_text("old")
    with pytest.raises(InvalidAnnotation, match=message):
        export([Detections(**good), Detections(**good | change)], path, label_map={1: 1})
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.posix
def test_a_private_file_stays_private(path):
    path.write_text("[]")
    path.chmod(0o600)
    assert export(as_detections(scene(0)[1]), path) > 0
    assert path.stat().st_mode & 0o777 == 0o600

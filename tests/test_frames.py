"""Shapes in a model's input are scored, exported and drawn in their image's pixels."""

import contextlib
import json

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, Frame, InvalidAnnotation, Params, StreamingEvaluator, Targets
from gpucoco.cli import main
from tests.device_arrays import no_wait_for_own_work, to_device

pytestmark = pytest.mark.kernels
SIZES = np.array([[128, 256], [512, 128], [64, 64]])  # Powers of two keep the way to the input and back exact.
PER_IMAGE = 5
RECTANGLES = np.array([[3, 7, 128, 64], [9, 0, 32, 256], [1, 2, 16, 32]])
FRAMES = {  # Each with its images' x, y, width and height in the input.
    "fractions": (Frame("stretch", (1, 1)), [[0, 0, 1, 1]] * 3),
    "stretch": (Frame("stretch", (256, 512)), [[0, 0, 512, 256]] * 3),
    "letterbox": (Frame("letterbox", (256, 256)), [[0, 64, 256, 128], [96, 0, 64, 256], [0, 0, 256, 256]]),
    "pad": (Frame("pad", (256, 512)), [[0, 0, 512, 256], [0, 0, 64, 256], [0, 0, 256, 256]]),
    "rectangles": (Frame("letterbox", (256, 256), RECTANGLES), RECTANGLES),
}
IOU_TYPES = {"xyxy": "bbox", "xywh": "bbox", "cxcywh": "bbox", "corners": "obb", "keypoints": "keypoints"}


def shapes(kind, low, high):
    """Columns for boxes with these corners, each [B, N, 2]."""
    if kind == "corners":
        across = np.stack([high[..., 0], low[..., 1]], axis=-1)
        return {"corners": np.stack([low, across, high, low + high - across], axis=2)}
    if kind == "keypoints":
        points = low[:, :, None] + (high - low)[:, :, None] * (np.arange(17)[:, None] * [1, 3] % 16 / 16)
        return {"keypoints": np.concatenate([points, np.full_like(points[..., :1], 2)], axis=-1)}
    parts = {"xyxy": (low, high), "xywh": (low, high - low), "cxcywh": ((low + high) / 2, high - low)}[kind]
    return {"boxes": np.concatenate(parts, axis=-1), "box_format": kind}


def sides(kind, frame=None, put=np.asarray, first_image=0):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 30, (3, PER_IMAGE, 2)) + np.array([0, 24])[:, None, None, None]
    batches = []
    for corners in (truth + rng.integers(0, 3, truth.shape), truth):
        options = {"image_ids": [first_image + image for image in range(3)]}
        if frame:
            options["frame"], placed = FRAMES[frame]
            placed = np.array(placed)[:, None]
            corners = placed[..., :2] + corners * placed[..., 2:] / SIZES[:, None, ::-1]
            options["image_sizes"] = SIZES
        columns = shapes(kind, *corners.astype(float)) | {"category_ids": np.ones((3, PER_IMAGE), np.int64)}
        batches.append(options | {name: c if isinstance(c, str) else put(c) for name, c in columns.items()})
    areas = put(np.full((3, PER_IMAGE), 24.0 * 24))
    return Detections(**batches[0], scores=put(rng.random((3, PER_IMAGE)))), Targets(**batches[1], areas=areas)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("kind", IOU_TYPES)
def test_either_side_in_a_frame(device, tmp_path, kind, frame):
    in_pixels, in_frame = sides(kind), sides(kind, frame, device.put)
    partials = set()
    for pair in (in_pixels, in_frame, (in_frame[0], in_pixels[1]), (in_pixels[0], in_frame[1])):
        evaluator = StreamingEvaluator(None, Params(iou_type=IOU_TYPES[kind]), device=device)
        evaluator.update(*pair)
        partials.add(evaluator.snapshot_to_partial())
    assert len(partials) == 1
    assert 0 < evaluator.snapshot().stats[0] < 1
    for name, (detections, _) in {"pixels": in_pixels, "frame": in_frame}.items():
        gpucoco.export(detections, tmp_path / name)
    assert (tmp_path / "pixels").read_text() == (tmp_path / "frame").read_text()


def test_sizes_come_from_the_dataset_or_are_missed(device):
    detections, _ = sides("xyxy", "letterbox", device.put)
    detections.image_sizes = None
    images = [{"id": id, "height": int(height), "width": int(width)} for id, (height, width) in enumerate(SIZES)]
    boxes = sides("xywh")[1].boxes
    annotations = [
        {"id": id, "image_id": index[0], "category_id": 1, "bbox": boxes[index].tolist()}
        for id, index in enumerate(np.ndindex(3, PER_IMAGE), 1)
    ]
    dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    expected = gpucoco.evaluate(dataset, sides("xyxy")[0]).stats
    np.testing.assert_array_equal(gpucoco.evaluate(dataset, detections, device=device).stats, expected)
    with pytest.raises(InvalidAnnotation, match=r"image 2 of the batch.*image_sizes"):
        gpucoco.evaluate(dataset | {"images": [*images[:2], {"id": 2}]}, detections, device=device)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("crop", (8, 8)), "kind is 'crop'"),
        (("pad", 640), "size is 640"),
        (("pad", (0, 8)), "size is"),
        (("pad", (np.nan, 8)), "size is"),
        (("pad", ("a", "b")), "frame: size"),
        (("pad", (8, 8), [0, 0, 8, 8]), r"rectangles has shape \[4\]"),
        (("pad", (8, 8), [[0, 0, 8, 8], [4, 0, 8, 8]]), "image 1 of the batch: rectangles"),
        (("pad", (8, 8), [[0, 0, 0, 8]]), "image 0 of the batch: rectangles"),
    ],
)
def test_a_frame_that_cannot_fit(arguments, message):
    with pytest.raises(InvalidAnnotation, match=message):
        Frame(*arguments)


@pytest.mark.parametrize("kind", ["xyxy", "corners", "keypoints"])
def test_a_deferred_update_waits_only_for_earlier_work(emulated, kind):
    params = Params(iou_type=IOU_TYPES[kind])
    expected = StreamingEvaluator(None, params, device="cpu")
    evaluator = StreamingEvaluator(None, params, device="cuda", checks="deferred")
    for first in range(0, 12, 3):
        expected.update(*sides(kind, first_image=first))
        pair = sides(kind, "letterbox", to_device, first)
        with no_wait_for_own_work(emulated) if first else contextlib.nullcontext():
            evaluator.update(*pair)
    assert evaluator.snapshot_to_partial() == expected.snapshot_to_partial()


@pytest.mark.filterwarnings("ignore:the evaluator holds")
def test_held_batches_make_way_for_one_that_fits_the_budget(cuda):
    def taken(checks, budget):
        options = {"device": cuda, "checks": checks, "budget": gpucoco.MemoryBudget(budget)}
        evaluator = StreamingEvaluator(None, Params(iou_type="keypoints"), **options)
        with contextlib.suppress(gpucoco.OutOfBudget):
            for first in range(0, 30, 3):
                evaluator.update(*sides("keypoints", put=cuda.put, first_image=first))
        return evaluator.detections_seen

    for budget in (16_000, 24_000, 32_000):
        assert taken("deferred", budget) == taken("immediate", budget) > 2 * 3 * PER_IMAGE


def test_the_command_scores_several_iou_types(tmp_path, capsys):
    square = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 8, 8], "segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]}
    truth = {"images": [{"id": 1, "height": 9, "width": 9}], "categories": [{"id": 1}]}
    (tmp_path / "gt.json").write_text(json.dumps(truth | {"annotations": [square | {"id": 1, "area": 64}]}))
    (tmp_path / "dt.json").write_text(json.dumps([square | {"score": 1, "segmentation": [[0, 0, 8, 0, 8, 5, 0, 5]]}]))

    def run(iou_type, *more):
        status = main(["eval", str(tmp_path / "gt.json"), str(tmp_path / "dt.json"), "--iou-type", iou_type, *more])
        return status, *capsys.readouterr()

    apart = {name: json.loads(run(name, "--json")[1]) for name in ("bbox", "segm")}
    assert apart["bbox"]["stats"][0] > apart["segm"]["stats"][0] > 0
    assert json.loads(run("bbox,segm", "--json")[1]) == apart
    assert run("bbox,segm")[1] == f"IoU type: bbox\n{run('bbox')[1]}\nIoU type: segm\n{run('segm')[1]}"
    status, _, errors = run("bbox,segm", "--require", "AP>=0.9")
    assert (status, errors.count("failed"), "failed: segm: " in errors) == (3, 1, True)
    assert "holds one IoU type" in run("bbox,segm", "--report", str(tmp_path / "report.html"))[2]

"""Input that is valid but probably not what was meant gets one warning that names the cause, and good input none."""

import json
import warnings

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidConfig, Params, StreamingEvaluator, Targets, compat, synthetic
from gpucoco.cli import main
from tests.compat_calls import finished, opened
from tests.oracle import assert_matches_reference, reference

SHAPE = synthetic.Shape(images=60, categories=6, objects_per_image=5, detections_per_image=20)
OBJECTS, FOUND = synthetic.generate(SHAPE)
TRUTH = synthetic.as_annotation_file(SHAPE, OBJECTS, FOUND)
FORMATS = ("xywh", "xyxy", "cxcywh")


def in_format(boxes, name):
    corner, size = boxes[:, :2], boxes[:, 2:]
    return np.hstack(
        {"xywh": (corner, size), "xyxy": (corner, corner + size), "cxcywh": (corner + size / 2, size)}[name]
    )


def detections(**changes):
    columns = {"category_ids": FOUND["category_id"], "boxes": FOUND["bbox"], "box_format": "xywh"}
    return Detections(image_ids=FOUND["image_id"], scores=FOUND["score"], **columns | changes)


def targets(**changes):
    columns = {"category_ids": OBJECTS["category_id"], "boxes": OBJECTS["bbox"], "box_format": "xywh"}
    return Targets(image_ids=OBJECTS["image_id"], **columns | changes)


def messages(device, found, truth=TRUTH, params=None):
    """Those of two epochs, each with two snapshots."""
    per_batch = isinstance(truth, Targets)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        evaluator = StreamingEvaluator(None if per_batch else truth, params, device=device, unknown_categories="ignore")
        for _ in range(2):
            evaluator.update(found, truth if per_batch else None)
            evaluator.snapshot()
            evaluator.finalize()
            evaluator.reset()
    assert all(warning.category is EvalWarning and warning.filename == __file__ for warning in warned)
    return [str(warning.message) for warning in warned]


@pytest.mark.parametrize("per_batch", [False, True])
@pytest.mark.parametrize("declared", FORMATS)
@pytest.mark.parametrize("real", FORMATS)
def test_the_wrong_box_format(device, per_batch, declared, real):
    found = detections(boxes=in_format(FOUND["bbox"], real), box_format=declared)
    said = messages(device, found, targets() if per_batch else TRUTH)
    assert len(said) == (declared != real)
    assert all(f"detections' boxes were read as {declared}, but match far better as {real}" in text for text in said)


def test_ground_truth_in_the_wrong_format(device):
    corners = in_format(OBJECTS["bbox"], "xyxy")
    truth = TRUTH | {"annotations": [a | {"bbox": b} for a, b in zip(TRUTH["annotations"], corners, strict=True)]}
    (said,) = messages(device, detections(), truth)
    assert "ground truth's boxes were read as xywh, but match far better as xyxy" in said
    (said,) = messages(device, detections(boxes=in_format(FOUND["bbox"], "xyxy")), targets(boxes=corners))
    assert "as in xyxy" in said


@pytest.mark.parametrize("per_batch", [False, True])
@pytest.mark.parametrize(("step", "words"), [(-1, "next"), (1, "previous")])
def test_labels_off_by_one(device, per_batch, step, words):
    (said,) = messages(device, detections(category_ids=FOUND["category_id"] + step), targets() if per_batch else TRUTH)
    assert f"the {words} category" in said


def test_normalised_boxes(device):
    (said,) = messages(device, detections(boxes=FOUND["bbox"] / 640))
    assert "detections lie between 0 and 1" in said
    (said,) = messages(device, detections(), targets(boxes=OBJECTS["bbox"] / 640))
    assert "annotations lie between 0 and 1" in said
    assert not messages(device, detections(boxes=FOUND["bbox"] / 640), targets(boxes=OBJECTS["bbox"] / 640))


@pytest.mark.parametrize("seed", range(4))
def test_a_young_model_is_not_blamed(device, seed):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform(0, [400, 400, 20 * 4**seed, 20 * 4**seed], FOUND["bbox"].shape)
    assert not messages(device, detections(boxes=boxes, category_ids=rng.integers(1, 7, len(boxes))))
    assert not messages(device, detections(boxes=0 * boxes))


def test_nothing_but_crowds(device):
    crowds = TRUTH | {"annotations": [annotation | {"iscrowd": 1} for annotation in TRUTH["annotations"]]}
    for truth in (crowds, targets(iscrowd=np.ones(len(OBJECTS["bbox"])))):
        (said,) = messages(device, detections(), truth)
        assert "iscrowd" in said


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize(("objects", "found", "warns"), [(101, 101, True), (100, 300, False), (300, 100, False)])
@pytest.mark.parametrize("rows_before", [0, 37, 100])
def test_detections_cut_off_by_the_cap(device, use_cats, objects, found, warns, rows_before):
    def columns(count):
        boxes = np.tile([0.0, 0, 9, 9], (rows_before + count, 1))
        return {
            "counts": [rows_before, count],
            "category_ids": np.ones(len(boxes)),
            "boxes": boxes,
            "box_format": "xyxy",
        }

    scores = np.ones(rows_before + found)
    said = messages(
        device, Detections(**columns(found), scores=scores), Targets(**columns(objects)), Params(use_cats=use_cats)
    )
    assert ["max_dets" in text for text in said] == [True] * warns


def test_images_that_were_never_given(device, tmp_path, capsys):
    records = synthetic.as_records(FOUND)[:600]
    evaluator = StreamingEvaluator(TRUTH, device=device)
    evaluator.update(records)
    evaluator.snapshot()
    for finish in (
        evaluator.finalize,
        lambda: gpucoco.evaluate(TRUTH, records, device=device),
        lambda: finished(compat.COCOeval(coco := opened(compat, TRUTH), coco.loadRes(records), "bbox")),
    ):
        with pytest.warns(EvalWarning, match="were never given"):
            finish()
    evaluator = StreamingEvaluator(TRUTH, device=device)
    evaluator.update(records)
    evaluator.finalize(image_ids="submitted")
    (tmp_path / "gt.json").write_text(json.dumps(TRUTH))
    (tmp_path / "dt.json").write_text(json.dumps(records))
    assert main(["eval", str(tmp_path / "gt.json"), str(tmp_path / "dt.json")]) == 0
    assert "select it with --image-ids" in capsys.readouterr().err


def test_a_selected_category_must_be_listed():
    params = Params(category_ids=[1, 22])
    with pytest.raises(InvalidConfig, match="category_ids has 22"):
        StreamingEvaluator(TRUTH, params)
    expected = reference(TRUTH, synthetic.as_records(FOUND), params)
    for option in ({"parity": "strict"}, {"unknown_categories": "ignore"}):
        assert_matches_reference(gpucoco.evaluate(TRUTH, detections(), params, **option), expected)


def test_areas_per_batch_are_read_as_a_files_are(device):
    def stats(areas):
        evaluator = StreamingEvaluator(device=device)
        evaluator.update(detections(), targets(areas=areas))
        return evaluator.snapshot().stats.tolist()

    def of_file(area):
        truth = TRUTH | {"annotations": [a | {"area": area, "iscrowd": 0} for a in TRUTH["annotations"]]}
        return gpucoco.evaluate(truth, detections()).stats.tolist()

    count = len(OBJECTS["bbox"])
    assert stats(np.full(count, -1)) == of_file(-1)
    with pytest.warns(EvalWarning, match="every annotation has area 0") as warned:
        assert stats(np.zeros(count)) == of_file(0)
    assert len(warned) == 2
    with pytest.warns(EvalWarning, match="some areas are -1"):
        stats(np.where(np.arange(count) % 2, -1, 50))

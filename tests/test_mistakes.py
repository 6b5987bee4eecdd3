"""Input that is valid but probably not what was meant gets one warning that names the cause, and good input none."""

import json
import pickle
import re
import warnings

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidConfig, Params, StreamingEvaluator, Targets, compat, synthetic
from gpucoco.cli import main
from gpucoco.compat import xtcoco
from gpucoco.instances.mistakes import Evidence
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


def heard(call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        result = call()
    return result, " | ".join(str(warning.message) for warning in warned)


def told(truth, results, params=None, **options):
    summary, text = heard(lambda: gpucoco.evaluate(truth, results, params, **options))
    return summary.stats[0], text


@pytest.fixture
def command(tmp_path, capsys):
    """Gives the first figure and the warnings. Records and annotations are written to files first."""

    def run(*arguments):
        arguments = list(arguments)
        for place in (0, 1):
            if isinstance(arguments[place], dict | list):
                (tmp_path / f"{place}.json").write_text(json.dumps(arguments[place]))
                arguments[place] = tmp_path / f"{place}.json"
        assert main(["eval", *map(str, arguments)]) == 0
        printed = capsys.readouterr()
        return float(re.search(r"\] = (\S+)", printed.out)[1]), printed.err

    return run


def on_a_grid(labels, per_image, ids=None):
    """Annotations that lie apart, and perfect results for them."""
    places = [divmod(number, per_image) for number in range(len(labels))]
    annotations = [
        {"id": number + 1, "image_id": image, "category_id": label, "bbox": [n % 15 * 42, n // 15 * 44, 30, 36]}
        for number, ((image, n), label) in enumerate(zip(places, labels, strict=True))
    ]
    images = [{"id": id, "file_name": f"{id}.jpg", "width": 640, "height": 480} for id in range(places[-1][0] + 1)]
    truth = {"images": images, "categories": [{"id": id} for id in ids or set(labels)], "annotations": annotations}
    return truth, [each | {"score": 0.9 - each["id"] / 1e4} for each in annotations]


def with_weak_boxes(results, labels):
    """What a validation run adds: a weak box of every other class on each object, and many on nothing."""
    rng = np.random.default_rng(0)
    rivals = [each | {"category_id": label, "score": 0.002} for each in results for label in labels]
    stray = [each | {"bbox": rng.uniform(5, 300, 4).tolist(), "score": 0.001} for each in results * 8]
    return [*rivals, *results, *stray]


@pytest.mark.parametrize("wrong_side", [0, 1])
@pytest.mark.parametrize("declared", FORMATS)
@pytest.mark.parametrize("real", FORMATS)
def test_the_side_with_the_wrong_format_is_named(device, wrong_side, declared, real):
    formats = [real, real]
    formats[wrong_side] = declared
    found = detections(boxes=in_format(FOUND["bbox"], real), box_format=formats[0])
    truth = targets(boxes=in_format(OBJECTS["bbox"], real), box_format=formats[1])
    try:
        text = " ".join(messages(device, found, truth))
    except gpucoco.InvalidAnnotation as error:
        text = str(error)
    if declared == real:
        assert not text
    elif (wrong_side, declared) == (1, "xyxy"):
        assert re.match("targets: .* negative size. Check the box_format", text)
    else:
        side = ("detections'", "ground truth's")[wrong_side]
        assert f"{side} boxes were read as {declared}, but match far better as {real}" in text
        assert ("cannot tell" in text) == (declared != "xyxy")  # Only corners give themselves away.


@pytest.mark.parametrize("step", [1, -1])
def test_shifting_the_labels_as_advised(command, step):
    truth, right = on_a_grid([1, 2, 3, 4, 5, 6] * 10, 3)
    wrong = [each | {"category_id": each["category_id"] + step} for each in right]
    wrong = with_weak_boxes(wrong, range(1, 7))
    shift = {1: "Subtract 1 from each", -1: "Add 1 to each"}[step]
    assert shift in told(truth, wrong, unknown_categories="ignore")[1]
    assert f"{shift}, or pass --label-map" in command(truth, wrong, "--unknown-categories", "ignore")[1]
    label_map = {id + step: id for id in range(1, 7)}
    assert told(truth, wrong, label_map=label_map, unknown_categories="ignore") == (pytest.approx(1), "")
    flag = ",".join(f"{label}={id}" for label, id in label_map.items())
    assert command(truth, wrong, "--label-map", flag, "--unknown-categories", "ignore") == (1, "")
    still_off = {label: label for label in range(1, 7)}
    assert "mapped to" in told(truth, wrong, label_map=still_off, unknown_categories="ignore")[1]


@pytest.mark.parametrize("first", [0, 1])
def test_positions_among_ids_with_gaps_are_not_taken_for_a_shift(command, first):
    ids = [1, 2, 3, 4, 5, 6, 8, 9, 10, 13, 14]
    truth, right = on_a_grid((ids + [2] * 9) * 5, 4)
    wrong = [each | {"category_id": ids.index(each["category_id"]) + first} for each in right]
    advice = f"{first} to 1, and so on up to {first + 10} to 14"
    assert advice in told(truth, wrong, unknown_categories="ignore")[1]
    assert advice in command(truth, wrong, "--unknown-categories", "ignore")[1]
    label_map = dict(enumerate(ids, first))
    assert told(truth, wrong, label_map=label_map) == (pytest.approx(1), "")
    assert command(truth, wrong, "--label-map", ",".join(f"{a}={b}" for a, b in label_map.items())) == (1, "")


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("seed", range(3))
def test_good_boxes_with_random_labels_are_not_blamed(device, classes, seed):
    rng = np.random.default_rng(seed)
    truth, right = on_a_grid(rng.integers(0, classes, 60).tolist(), 3, range(classes))
    guessed = [each | {"category_id": int(rng.integers(classes))} for each in right]
    assert not told(truth, with_weak_boxes(guessed, range(classes)), device=device)[1]


def test_wrong_boxes_among_weak_ones_and_their_remedies(device, command):
    truth, right = on_a_grid([1] * 60, 20)

    def changed(results, change):
        return [each | {"bbox": change(np.array([each["bbox"]], float))[0].tolist()} for each in results]

    sound = with_weak_boxes(right, [])
    for words, change in (
        ("detections' boxes were read as xywh, but match far better as xyxy", lambda b: in_format(b, "xyxy")),
        ("detections' boxes were read as xywh, but match far better as cxcywh", lambda b: in_format(b, "cxcywh")),
        ("detections lie between 0 and 1", lambda b: b / [640, 480, 640, 480]),
    ):
        assert words in told(truth, changed(sound, change), device=device)[1]
        assert words in command(truth, changed(sound, change))[1]
    assert command(truth, sound) == (1, "")


@pytest.mark.parametrize("weak", [False, True])
def test_the_confidence_before_the_box(device, command, tmp_path, weak):
    image = pytest.importorskip("PIL.Image")
    _, right = on_a_grid([0] * 20, 20)

    def write(path, results, layout):
        boxes = in_format(np.array([each["bbox"] for each in results], float), "cxcywh") / [640, 480, 640, 480]
        lines = [layout.format(*box, score=each["score"]) for box, each in zip(boxes, results, strict=True)]
        (tmp_path / path).mkdir(exist_ok=True)
        (tmp_path / path / "a.txt").write_text("\n".join(lines))
        return tmp_path / path

    truth = write("labels", right, "0 {} {} {} {}")
    (tmp_path / "images").mkdir()
    image.new("RGB", (640, 480)).save(tmp_path / "images" / "a.jpg")
    results = with_weak_boxes(right, []) if weak else right
    wrong = write("found", results, "0 {score} {} {} {} {}")
    assert "Move the confidence to the end" in told(truth, wrong, device=device)[1]
    assert "Move the confidence to the end" in command(truth, wrong)[1]
    assert command(truth, write("found", results, "0 {} {} {} {} {score}")) == (1, "")


@pytest.mark.parametrize("parity", ["corrected", "strict"])
@pytest.mark.parametrize("caps", [[1, 10, 100], [1, 10, 100, 300], [1, 100, 300], [1, 10, 120]])
def test_the_cap_warns_until_it_is_raised_as_advised(device, command, caps, parity):
    truth, right = on_a_grid([1] * 150, 150)
    _, text = told(truth, right, Params(max_dets=caps), parity=parity, device=device)
    assert text.endswith("max_dets=[1, 10, 150]" + ' with parity="corrected"' * (parity == "strict"))
    assert told(truth, right, Params(max_dets=[1, 10, 150]), device=device) == (pytest.approx(1), "")
    assert "--max-dets 1,10,150" in command(truth, right, "--max-dets", ",".join(map(str, caps)))[1]
    assert command(truth, right, "--max-dets", "1,10,150") == (1, "")


def test_saved_evidence_gives_the_same_findings_on_another_device(device):
    truth, right = on_a_grid([1] * 150, 150, [1, 2])
    states = []
    for where, results in ((device, [each | {"category_id": 2} for each in right]), (device, right), ("cpu", [])):
        evaluator = StreamingEvaluator(truth, device=where)
        evaluator.update(results)
        states.append(evaluator._stored())
    joined = Evidence(states[2].manager.backend, states[2].manager.task.spec)
    for state in states[:2]:
        with state.manager.backend.active():
            saved, findings = state.progress.evidence.saved(), list(state.progress.evidence.findings())
        alone = Evidence(states[2].manager.backend, states[2].manager.task.spec)
        alone.restore(pickle.loads(pickle.dumps(saved)))
        assert list(alone.findings()) == findings != []
        joined.restore(saved)
    joined.restore(saved)
    assert list(joined.findings()) == findings


def test_an_ignore_field_that_is_not_read(command):
    truth, right = on_a_grid([1] * 10, 5)
    truth["annotations"][0] |= {"ignore": 1}
    figure, text = told(truth, right[1:])
    assert figure < 0.95
    assert re.search(r"1 annotation.* ignore set.*honor_ignore=True", text)
    assert "evaluate with --honor-ignore" in command(truth, right[1:])[1]
    assert told(truth, right[1:], Params(honor_ignore=True)) == (pytest.approx(1), "")
    assert command(truth, right[1:], "--honor-ignore") == (1, "")
    assert not told(truth, right, Params(protocol="voc"))[1]
    assert not told(truth, right, Params(image_ids=[1]))[1]
    truth["annotations"][0] |= {"iscrowd": 1}
    assert not told(truth, right)[1]


@pytest.mark.parametrize("params", [Params(protocol="voc07"), Params(honor_ignore=True)])
def test_nothing_but_difficult_objects(device, params):
    difficult = TRUTH | {"annotations": [annotation | {"ignore": 1} for annotation in TRUTH["annotations"]]}
    for truth in (difficult, targets(ignore=np.ones(len(OBJECTS["bbox"])))):
        (said,) = messages(device, detections(), truth, params)
        assert "every annotation is marked difficult" in said


def test_poses_without_visibilities(device, command):
    def posed(records, visibility, **more):
        points = [value for joint in range(14) for value in (2 * joint, joint, visibility)]
        return [each | {"keypoints": points, "area": 900, "iscrowd": 0, **more} for each in records]

    truth, right = on_a_grid([1] * 20, 1)
    truth["images"] = [image | {"crowdIndex": 0.1} for image in truth["images"]]
    truth["annotations"] = posed(truth["annotations"], 2, num_keypoints=14)
    params = Params(protocol="crowdpose", iou_type="keypoints")
    words = "20 of the 20 detected poses have no visibility above 0"
    assert words in told(truth, posed(right, 0), params, device=device)[1]
    assert words in command(truth, posed(right, 0), "--protocol", "crowdpose")[1]
    coco = xtcoco.COCO(ann_data=truth)
    run = xtcoco.COCOeval(coco, coco.loadRes(posed(right, 0)), "keypoints_crowd", params.sigmas)
    assert words in heard(run.evaluate)[1]
    assert told(truth, posed(right, 1) + posed(right, 0), params, device=device) == (pytest.approx(1), "")
    assert command(truth, posed(right, 1), "--protocol", "crowdpose") == (1, "")
    unlabelled = truth | {"annotations": posed(truth["annotations"], 2, num_keypoints=0)}
    assert "num_keypoints 0" in told(unlabelled, posed(right, 1), params)[1]


def test_selecting_the_images_that_were_run_keeps_their_misses(command):
    truth, right = on_a_grid([1] * 40, 1)
    assert "list also the images in which it found nothing" in told(truth, right[:10])[1]
    assert told(truth, right[:10], Params(image_ids=range(12))) == (pytest.approx(84 / 101), "")
    assert command(truth, right[:10], "--image-ids", ",".join(map(str, range(12)))) == (0.832, "")


def test_the_areas_of_detections_say_nothing_of_the_targets():
    rows = {"image_ids": [1, 1], "category_ids": [1, 1], "boxes": [[0, 0, 9, 9], [20, 0, 9, 9]], "box_format": "xywh"}
    evaluator = StreamingEvaluator()
    evaluator.update(Detections(**rows, scores=[0.9, 0.8], areas=[81, 81]), Targets(**rows, areas=[0, 0]))
    with pytest.warns(EvalWarning, match="every annotation has area 0"):
        evaluator.snapshot()

"""What the caller gave is kept, and what was left open follows the protocol and the data."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, Params, StreamingEvaluator, Targets

SHIP = [0, 10, 10, 0, 110, 100, 100, 110]
ACROSS = [100, 0, 110, 10, 10, 110, 0, 100]  # The other diagonal, within the same upright box.
BOUNDS = [0, 0, 110, 110]


@pytest.fixture
def dota(tmp_path):
    (tmp_path / "labelTxt").mkdir()
    for image in "ab":
        (tmp_path / "labelTxt" / f"{image}.txt").write_text(" ".join(map(str, SHIP)) + " ship 0")
    return gpucoco.Dataset.load(tmp_path / "labelTxt")


@pytest.fixture
def voc(tmp_path):
    box = "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax></bndbox>"
    objects = (
        f"<object><name>bus</name><difficult>{hard}</difficult>{box.format(*ends)}</object>"
        for hard, ends in enumerate([(10, 110), (200, 220)])
    )
    (tmp_path / "a.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    return gpucoco.Dataset.load(tmp_path)


def ships(images, put=np.asarray, **shapes):
    count = len(images)
    columns = {name: put(np.tile(np.float64(value), (count, 1))) for name, value in shapes.items()}
    labels = put(np.zeros(count, np.int64))
    return Detections(
        image_ids=list(images), category_ids=labels, scores=put(np.ones(count)), box_format="xywh", **columns
    )


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
def test_a_value_that_equals_another_protocols_default_is_kept(protocol):
    for source in (Params(), StreamingEvaluator().params):
        given = Params(
            protocol=protocol, iou_thresholds=source.iou_thresholds, recall_thresholds=source.recall_thresholds
        )
        params = StreamingEvaluator(None, given).params
        assert (len(params.iou_thresholds), len(params.recall_thresholds)) == (10, 101)


def test_defaults_stay_defaults_in_a_copy():
    for original in (Params(), pickle.loads(pickle.dumps(Params())), Params(protocol="crowdpose")):
        assert dataclasses.replace(original, protocol="voc07") == Params(protocol="voc07")
    assert dataclasses.replace(Params(protocol="voc"), protocol="coco") == Params(protocol="coco")
    assert Params(protocol="crowdpose").iou_type == "keypoints"


def test_the_public_classes_behave_as_classes_do():
    assert "def update" in inspect.getsource(StreamingEvaluator)
    for cls in (Params, gpucoco.Dataset, gpucoco.Summary, gpucoco.MemoryBudget):
        assert f"class {cls.__name__}" in inspect.getsource(cls)
    named = [Params(class_names={1: "a", 2: "b"}), Params(class_names={2: "b", 1: "a"})]
    assert len({*named, StreamingEvaluator().params, StreamingEvaluator().params}) == 2


@pytest.mark.parametrize("checks", ["immediate", "deferred"])
@pytest.mark.parametrize(
    ("params", "shapes", "iou_type", "ap"),
    [
        (None, {"corners": ACROSS, "boxes": BOUNDS}, "obb", 0),
        (Params(protocol="voc07"), {"corners": SHIP}, "obb", 1),
        (None, {"boxes": BOUNDS}, "bbox", 1),
        (Params(iou_type="bbox"), {"corners": ACROSS, "boxes": BOUNDS}, "bbox", 1),
        (dataclasses.replace(Params(), iou_type="bbox"), {"corners": ACROSS, "boxes": BOUNDS}, "bbox", 1),
    ],
)
def test_oriented_boxes_on_both_sides_are_scored_as_oriented(device, dota, checks, params, shapes, iou_type, ap):
    evaluator = StreamingEvaluator(dota, params, label_map=["ship"], checks=checks)
    evaluator.update([])
    evaluator = pickle.loads(pickle.dumps(evaluator))
    for image in "ab":
        evaluator.update(ships(image, device.put, **shapes))
    merged = StreamingEvaluator.from_partials(dota, params, [evaluator.snapshot_to_partial()])
    for each in (evaluator, merged, pickle.loads(pickle.dumps(evaluator))):
        assert each.params.iou_type == iou_type
        assert each.snapshot().metrics["AP50"] == pytest.approx(ap)


def test_the_first_rows_settle_the_iou_type_and_a_bad_batch_does_not(dota):
    evaluator = StreamingEvaluator(dota, label_map=["ship"])
    with pytest.raises(gpucoco.InvalidAnnotation, match="does not list"):
        evaluator.update(ships("z", boxes=BOUNDS))
    evaluator.update(ships("a", corners=SHIP))
    with pytest.raises(gpucoco.InvalidAnnotation, match="corners or rotated_boxes must be given"):
        evaluator.update(ships("b", boxes=BOUNDS))


def test_oriented_targets_that_come_with_the_batch():
    evaluator = StreamingEvaluator()
    truth = Targets(image_ids=["a"], category_ids=[0], corners=[SHIP], boxes=[BOUNDS], box_format="xywh")
    evaluator.update(ships("a", corners=ACROSS, boxes=BOUNDS), truth)
    assert (evaluator.params.iou_type, evaluator.snapshot().metrics["AP50"]) == ("obb", 0)


BUS = [{"image_id": "a", "category_id": "bus", "bbox": [10, 10, 100, 100], "score": 0.9}]


@pytest.mark.parametrize("protocol", [None, "voc", "voc07", "ultralytics"])
def test_difficult_objects_are_honoured_under_every_protocol(voc, protocol):
    assert gpucoco.evaluate(voc, BUS, Params(protocol=protocol)).metrics["AP50"] > 0.99


def test_a_partial_in_which_difficult_objects_count_still_opens(voc):
    """Release 0.2.0 wrote such partials by default."""
    counting = StreamingEvaluator(voc, Params(honor_ignore=False))
    counting.update(BUS)
    with pytest.warns(EvalWarning, match="without the dataset's own defaults"):
        merged = StreamingEvaluator.from_partials(voc, None, [counting.snapshot_to_partial()])
    assert merged.snapshot().metrics["AP50"] == counting.snapshot().metrics["AP50"] == pytest.approx(51 / 101)


def test_a_datasets_sigmas_yield_to_the_callers(voc):
    dataset = dataclasses.replace(voc, sigmas=(0.5, 0.5), areas=np.ones(2))
    for given, sigmas in [(None, (0.5, 0.5)), ([0.1, 0.2], (0.1, 0.2))]:
        assert StreamingEvaluator(dataset, Params(iou_type="keypoints", sigmas=given)).params.sigmas == sigmas
    assert StreamingEvaluator(dataset).params.sigmas is None


def test_warnings_survive_a_pickle_and_a_move(device):
    boxes = np.float64([[n % 15 * 40, n // 15 * 40, 30, 30] for n in range(150)])
    rows = {"image_ids": [0] * 150, "category_ids": [0] * 150, "boxes": boxes, "box_format": "xywh"}
    evaluator = StreamingEvaluator(non_finite="false_positive")
    evaluator.update(Detections(**rows, scores=[np.nan] + [0.5] * 149), Targets(**rows))
    with pytest.warns(EvalWarning) as caught:
        pickle.loads(pickle.dumps(evaluator)).to(device).snapshot()
    said = " ".join(str(each.message) for each in caught)
    assert "max_dets" in said
    assert "not finite" in said


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cat", "dog"], None),
        (["Katze", "Hund"], None),
        (["cat", "dog", "cow"], None),
        (["background", "Katze", "Hund"], ["Katze", "Hund"]),
        ({2: "Hund"}, ["cat", "Hund"]),
    ],
)
def test_class_names_never_shift_a_datasets_categories(names, expected):
    truth = {"images": [], "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}], "annotations": []}
    if expected is None:
        with pytest.raises(gpucoco.InvalidConfig, match="category 0"):
            StreamingEvaluator(truth, Params(class_names=names))
    else:
        table = StreamingEvaluator(truth, Params(class_names=names)).tables(["per_class"]).per_class
        assert table["category_name"].to_pylist() == expected


@pytest.mark.parametrize("name", ["use_cats", "honor_ignore", "retain_iou", "error_analysis"])
def test_a_switch_is_not_turned_on_by_text(name):
    with pytest.raises(gpucoco.InvalidConfig, match=f"{name} is the text 'false'"):
        Params(**{name: "false"})


def test_the_loader_checks_its_protocol():
    with pytest.raises(gpucoco.InvalidConfig, match="protocol is 'yolo'"):
        gpucoco.Dataset.load({"images": []}, protocol="yolo")

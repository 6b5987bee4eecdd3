"""Other packages' objects, made by those packages, score as the same records do."""

import json

import numpy as np
import pytest

from gpucoco import Dataset, Detections, InvalidAnnotation, Params, StreamingEvaluator, Targets, evaluate
from tests.oracle import reference
from tests.test_flat_tables import EXPECTED, FORMATS, NAMES, RESULTS, TRUTH

torch = pytest.importorskip("torch")
IDS = [image["id"] for image in TRUTH["images"]]
MODEL_NAMES = dict(enumerate(reversed(NAMES.values())))  # A model numbers its classes in its own way.
LABELS = dict(zip(reversed(NAMES), MODEL_NAMES, strict=True))


def columns(records, id, box_format="xyxy"):
    own = [record for record in records if record["image_id"] == id]
    boxes = np.array([FORMATS[box_format](*record["bbox"]) for record in own]).reshape(-1, 4)
    return boxes, np.array([r.get("score", 1) for r in own]), np.array([r["category_id"] for r in own], int)


@pytest.fixture
def sv():
    return pytest.importorskip("supervision")


@pytest.fixture
def make_results(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    kind = pytest.importorskip("ultralytics.engine.results").Results

    def make(id, **given):
        boxes, scores, classes = columns(RESULTS, id)
        given = given or {"boxes": torch.tensor(np.column_stack([boxes, scores, [LABELS[c] for c in classes]]))}
        return kind(np.zeros((300, 400, 3), np.uint8), f"/data/val/{id:04}.jpg", MODEL_NAMES, **given)

    return make


def test_supervision(sv, device):
    def objects(records):
        listed = [columns(records, id) for id in IDS]
        return [sv.Detections(b, confidence=s, class_id=c) if len(b) else sv.Detections.empty() for b, s, c in listed]

    found, truth = objects(RESULTS), objects(TRUTH["annotations"])
    assert evaluate(TRUTH, dict(zip(IDS, found, strict=True)), device=device).stats.tolist() == EXPECTED
    listed, own = StreamingEvaluator(TRUTH, device=device), StreamingEvaluator(device=device)
    listed.update(found, image_ids=IDS)
    own.update(found[:-1], truth[:-1])
    own.update(found[-1], truth[-1])
    assert listed.snapshot().stats.tolist() == own.snapshot().stats.tolist() == EXPECTED
    with pytest.raises(InvalidAnnotation, match="image_ids"):
        evaluate(TRUTH, found)
    with pytest.raises(InvalidAnnotation, match="class_id"):
        own.update(sv.Detections(np.ones((1, 4))), truth[0])


def test_ultralytics_results_go_by_their_files_and_class_names(make_results, sv):
    results = list(map(make_results, IDS))
    assert evaluate(TRUTH, results).stats.tolist() == EXPECTED
    converted = dict(zip(IDS, map(sv.Detections.from_ultralytics, results), strict=True))
    assert evaluate(TRUTH, converted).stats.tolist() == EXPECTED
    label_map = {label: id for id, label in LABELS.items()}
    assert evaluate(TRUTH, results, label_map=label_map).stats.tolist() == EXPECTED
    with pytest.raises(InvalidAnnotation, match="another task"):
        evaluate(TRUTH, make_results(1, probs=torch.ones(3)))


def test_ultralytics_masks_keypoints_and_oriented_boxes(make_results, sv):
    from ultralytics.utils.ops import scale_masks

    box = torch.tensor([[100.0, 50, 300, 250, 0.9, 0]])
    letterboxed = torch.zeros(1, 128, 128, dtype=torch.uint8)
    letterboxed[0, 32:96, 32:96] = 1
    points = torch.rand(1, 17, 2) * 200
    oriented = make_results(1, obb=torch.tensor([[200.0, 150, 100, 20, 0.5, 0.9, 0]]))
    masked = make_results(1, boxes=box, masks=letterboxed)
    cases = [
        ("segm", masked, {"masks": scale_masks(letterboxed[None], (300, 400))[0] > 0.5}),
        (
            "keypoints",
            make_results(1, boxes=box, keypoints=points),
            {"keypoints": np.dstack([points, np.ones((1, 17))])},
        ),
        ("obb", oriented, {"corners": oriented.obb.xyxyxyxy}),
    ]
    for iou_type, result, shapes in cases:
        for given in [result, *[sv.Detections.from_ultralytics(result)] * (iou_type != "keypoints")]:
            evaluator = StreamingEvaluator(params=Params(iou_type=iou_type))
            truth = Targets.from_dicts(
                [{"labels": [0], "boxes": box[:, :4], "area": [4e4]} | shapes], box_format="xyxy"
            )
            evaluator.update(given, truth)
            assert evaluator.snapshot().metrics["AP"] == pytest.approx(1), iou_type


def test_the_torch_classes_take_them(make_results, sv):
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision

    truth = [columns(TRUTH["annotations"], id) for id in IDS]
    target = [sv.Detections(boxes, class_id=np.array([LABELS[c] for c in own], int)) for boxes, _, own in truth]
    metric = MeanAveragePrecision(box_format="cxcywh")
    metric.update(list(map(make_results, IDS)), target)
    assert metric.compute()["map"].item() == pytest.approx(EXPECTED[0], abs=2e-3)  # Its grid is float32.
    assert metric.analyses().tables().per_image["file_name"][0].as_py() == "0001.jpg"
    evaluator = CocoEvaluator(TRUTH, ["bbox"], label_map=[*LABELS])
    evaluator.update({id: make_results(id) for id in IDS})
    assert evaluator.analyses().flat_metrics()["AP"] == EXPECTED[0]


@pytest.mark.parametrize("box_format", FORMATS)
def test_torchvisions_boxes_keep_their_format(box_format):
    kind = pytest.importorskip("torchvision.tv_tensors").BoundingBoxes
    from gpucoco.torch import MeanAveragePrecision

    def dicts(records, form=None):
        listed = [map(torch.tensor, columns(records, id, form or "xyxy")) for id in IDS]
        return [
            {"boxes": kind(b, format=form, canvas_size=(300, 400)) if form else b, "scores": s, "labels": c}
            for b, s, c in listed
        ]

    preds, target = dicts(RESULTS), dicts(TRUTH["annotations"], box_format)
    evaluator = StreamingEvaluator()
    evaluator.update(Detections.from_dicts(preds, box_format="xyxy"), Targets.from_dicts(target))
    assert evaluator.snapshot().stats.tolist() == EXPECTED
    assert Targets(boxes=target[0]["boxes"], category_ids=target[0]["labels"]).box_format == box_format
    assert (
        MeanAveragePrecision()(preds, target)["map"]
        == MeanAveragePrecision()(preds, dicts(TRUTH["annotations"]))["map"]
    )
    with pytest.raises(InvalidAnnotation, match="differ in format"):
        Targets.from_dicts([target[0], preds[1]], box_format="xyxy")
    with pytest.raises(InvalidAnnotation, match="CXCYWHR"):
        Targets(boxes=kind(torch.ones(1, 5), format="CXCYWHR", canvas_size=(9, 9)), category_ids=[0])


def test_rows_of_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    listed = [columns(TRUTH["annotations"], id, "xywh") for id in IDS]
    source = datasets.Dataset.from_list(
        [{"objects": {"bbox": b.tolist(), "category": c.tolist()}} for b, _, c in listed]
    )
    preds = [dict(zip(("boxes", "scores", "labels"), columns(RESULTS, id), strict=True)) for id in IDS]
    for images in (list(source), source[:]["objects"]):
        evaluator = StreamingEvaluator()
        evaluator.update(Detections.from_dicts(preds, box_format="xyxy"), Targets.from_dicts(images, box_format="xywh"))
        assert evaluator.snapshot().stats.tolist() == EXPECTED


WITH_CROWDS = TRUTH | {
    "annotations": [
        each | {"iscrowd": int(each["id"] % 4 == 0), "area": each["area"] / 3} for each in TRUTH["annotations"]
    ]
}


@pytest.mark.parametrize("as_lists", [True, False])
@pytest.mark.parametrize(
    ("label", "crowd"), [("category", "iscrowd"), ("label", "is_crowd"), ("categories", "iscrowd")]
)
def test_hugging_faces_other_spellings(as_lists, label, crowd):
    datasets = pytest.importorskip("datasets")
    names = {"bbox": "bbox", "area": "area", label: "category_id", crowd: "iscrowd"}
    listed = []
    for id in IDS:
        own = [{n: each[names[n]] for n in names} for each in WITH_CROWDS["annotations"] if each["image_id"] == id]
        listed.append({"image_id": id, "objects": {n: [each[n] for each in own] for n in names} if as_lists else own})
    source = datasets.Dataset.from_list(listed)
    expected = reference(WITH_CROWDS, RESULTS, Params()).stats.tolist()
    assert evaluate(Dataset.load(source, box_format="xywh"), RESULTS).stats.tolist() == expected != EXPECTED
    preds = [dict(zip(("boxes", "scores", "labels"), columns(RESULTS, id), strict=True)) for id in IDS]
    for form in (None, "numpy", "torch"):
        evaluator = StreamingEvaluator()
        targets = Targets.from_dicts(list(source.with_format(form)), box_format="xywh")
        evaluator.update(Detections.from_dicts(preds, IDS, box_format="xyxy"), targets)
        assert evaluator.snapshot().stats.tolist() == expected


def test_supervisions_own_reader_keeps_crowds_and_areas(sv, tmp_path):
    (tmp_path / "gt.json").write_text(json.dumps(WITH_CROWDS))
    truth = list(sv.DetectionDataset.from_coco(str(tmp_path), str(tmp_path / "gt.json")).annotations.values())
    listed = [columns(RESULTS, id) for id in IDS]
    found = [sv.Detections(b, confidence=s, class_id=np.searchsorted([*NAMES], c)) for b, s, c in listed]
    evaluator = StreamingEvaluator()
    evaluator.update(found, truth)
    assert evaluator.snapshot().stats.tolist() == reference(WITH_CROWDS, RESULTS, Params()).stats.tolist()


def test_objects_name_their_classes_and_must_number_them_alike(make_results, sv):
    from gpucoco.torch import MeanAveragePrecision

    def truth(labels):
        return [
            sv.Detections(
                b, class_id=np.array([labels[c] for c in own], int), data={"class_name": [*map(NAMES.get, own)]}
            )
            for b, _, own in (columns(TRUTH["annotations"], id) for id in IDS)
        ]

    results, metric = list(map(make_results, IDS)), MeanAveragePrecision()
    others = {id: label for label, id in enumerate(NAMES)}
    for taker in (metric, StreamingEvaluator()):
        with pytest.raises(InvalidAnnotation, match="'cat' is class 2 in the detections, and 0 in"):
            taker.update(results, truth(others))
        taker.update(results, truth(LABELS))
    assert metric.analyses().tables().per_class["category_name"].to_pylist() == [*MODEL_NAMES.values()]
    mapped = StreamingEvaluator(label_map={LABELS[id]: others[id] for id in NAMES})
    mapped.update(results, truth(others))
    assert mapped.snapshot().stats.tolist() == EXPECTED
    metric.reset()
    metric.update([{}], [{"boxes": torch.tensor([[0.0, 0, 5, 5]]), "labels": torch.tensor([0])}])
    assert metric.analyses().tables().per_class["category_name"].to_pylist() == ["0"]

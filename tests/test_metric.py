"""`gpucoco.torch.MeanAveragePrecision` against torchmetrics' own, bit for bit."""

import copy
import importlib
import json
import pickle
import sys
import warnings

import pytest

from gpucoco import Detections, InvalidAnnotation, InvalidConfig, StreamingEvaluator, compat
from gpucoco.errors import WarnOnce

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")
scenes = importlib.import_module("tests.torch_scenes")
EvaluatorGroup = importlib.import_module("gpucoco.group").EvaluatorGroup
Ours = importlib.import_module("gpucoco.torch").MeanAveragePrecision
Theirs = importlib.import_module("torchmetrics.detection").MeanAveragePrecision
metric_inputs, assert_same_result = scenes.metric_inputs, scenes.assert_same_result

EVERYTHING = {"class_metrics": True, "extended_summary": True}
PREDS, TARGET = metric_inputs(0)


def fed(kind, preds, target, **options):
    metric = kind(**options)
    metric.warn_on_many_detections = False
    for start in range(0, len(preds), 4):
        metric.update(preds[start : start + 4], target[start : start + 4])
    return metric


def compare(preds, target, **options):
    ours = fed(Ours, preds, target, **options).compute()
    assert_same_result(ours, fed(Theirs, preds, target, **options).compute())
    return ours


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_are_converted_by_the_same_route(box_format, dtype):
    preds, target = metric_inputs(1, box_format, dtype=dtype, scale=1.013)
    assert compare(preds, target, box_format=box_format, extended_summary=True)["map"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        EVERYTHING,
        {"average": "micro"},
        {"average": "micro", **EVERYTHING},
        {"iou_thresholds": [0.75, 0.3], "rec_thresholds": [0.0, 0.4, 1.0], **EVERYTHING},
        {"max_detection_thresholds": [100, 1, 2], **EVERYTHING},
        {"max_detection_thresholds": [100, 300, 1000], "class_metrics": True},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("iou_type", ["bbox", "segm", ("bbox", "segm"), ("segm", "bbox")], ids=str)
def test_options(iou_type, options):
    preds, target = metric_inputs(2, masks=True)
    if iou_type == "segm":  # see the test of images without ground truth
        preds, target = zip(*((p, t) for p, t in zip(preds, target, strict=True) if len(t["labels"])), strict=True)
    if isinstance(iou_type, tuple) and options == {"average": "micro", **EVERYTHING}:
        # torchmetrics' per-class pass leaves the second IoU type macro-averaged.
        options = {"average": "micro", "iou_type": iou_type}
        ours, theirs = fed(Ours, preds, target, class_metrics=True, **options), fed(Theirs, preds, target, **options)
        assert ours.compute()[f"{iou_type[1]}_map"] == theirs.compute()[f"{iou_type[1]}_map"]
    else:
        compare(preds, target, iou_type=iou_type, **options)


def test_on_each_device(device):
    preds, target = metric_inputs(3, masks=True, device=device.for_torch)
    options = {"iou_type": ("bbox", "segm"), **EVERYTHING}
    metric = fed(Ours, preds[:4], target[:4], **options).to(device.for_torch)
    for evaluator in metric._group.evaluators.values():
        evaluator.to(device)
    metric.update(preds[4:], target[4:])
    expected = fed(Theirs, preds, target, **options).compute()
    assert_same_result(metric.compute(), expected)
    moved = metric.cpu().clone()
    moved.update([], [])
    assert_same_result(moved.compute(), expected)


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_empty_inputs(iou_type):
    preds, target = metric_inputs(2, masks=True, images=1)
    none, nothing = ([{key: value[:0] for key, value in side[0].items()}] for side in (preds, target))
    assert len(preds[0]["labels"])
    assert len(target[0]["labels"])
    for sides in (([], []), (none, target), (none, nothing), (preds, nothing))[: 4 if iou_type == "bbox" else 3]:
        compare(*sides, iou_type=iou_type, **EVERYTHING)


def test_the_headline_is_given_without_100_among_the_caps():
    options = {"max_detection_thresholds": [1, 10, 500], "class_metrics": True}
    ours, theirs = (fed(kind, PREDS, TARGET, **options).compute() for kind in (Ours, Theirs))
    at_100 = fed(Theirs, PREDS, TARGET, class_metrics=True).compute()  # no cell has that many
    assert theirs["map"] == -1
    assert_same_result(ours, theirs | {key: at_100[key] for key in ("map", "map_per_class")})
    assert_same_result(fed(Ours, PREDS, TARGET, parity="strict", **options).compute(), theirs)


def test_masks_on_images_without_ground_truth_are_false_positives():
    preds, target = metric_inputs(2, masks=True)
    target[0] = {key: value[:0] for key, value in target[0].items()}
    ours, theirs = (fed(kind, preds, target, iou_type="segm").compute() for kind in (Ours, Theirs))
    with_boxes = fed(Theirs, preds, target, iou_type=("bbox", "segm")).compute()
    assert ours["map"] < theirs["map"]
    assert_same_result(ours, {key: with_boxes.get(f"segm_{key}", theirs[key]) for key in theirs})


def test_forward_reset_and_copies():
    ours, theirs = Ours(class_metrics=True), Theirs(class_metrics=True)
    for part in (slice(3), slice(3, 6)):
        assert_same_result(ours(PREDS[part], TARGET[part]), theirs(PREDS[part], TARGET[part]))
    twins = [ours.clone(), pickle.loads(pickle.dumps(ours)), ours.half().to("cpu")]
    theirs.update(PREDS[6:], TARGET[6:])
    for twin in twins:
        twin.update(PREDS[6:], TARGET[6:])
        assert_same_result(twin.compute(), theirs.compute())
    for metric in (ours, theirs):
        metric.reset()
        metric.update(PREDS[:2], TARGET[:2])
    assert_same_result(ours.compute(), theirs.compute())
    assert ours.state_dict() == {}


def test_a_synced_metric_can_be_pickled():
    metric = fed(Ours, PREDS[:4], TARGET[:4])
    metric.sync(distributed_available=lambda: True)
    twin = pickle.loads(pickle.dumps(metric))
    twin.unsync()
    twin.update(PREDS[4:], TARGET[4:])
    assert_same_result(twin.compute(), fed(Theirs, PREDS, TARGET).compute())


def test_in_a_collection():
    def results(kind):
        collection = torchmetrics.MetricCollection({"macro": kind(), "micro": kind(average="micro")}, prefix="val/")
        collection.update(PREDS[:3], TARGET[:3])
        collection.update(PREDS[3:6], TARGET[3:6])
        return [collection(PREDS[6:], TARGET[6:]), collection.clone().compute()]

    for ours, theirs in zip(results(Ours), results(Theirs), strict=True):
        assert_same_result(ours, theirs)


def test_sharing_state_through_a_compute_group_is_refused():
    collection = torchmetrics.MetricCollection({"a": Ours(), "b": Ours()}, compute_groups=[["a", "b"]])
    collection.update(PREDS, TARGET)
    with pytest.raises(ValueError, match="compute_groups"):
        collection.compute()


def with_ids(target, ids):
    return [entry | {"image_id": id} for entry, id in zip(target, ids, strict=True)]


@pytest.mark.parametrize("make_id", [int, "{:02}".format, torch.tensor, lambda n: torch.tensor([n])])
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_with_image_ids_order_does_not_matter(iou_type, make_id):
    preds, target = metric_inputs(0, masks=True)
    order = [4, 8, 0, 2, 7, 1, 3, 6, 5]
    named = with_ids([target[n] for n in order], map(make_id, order))
    ours = pickle.loads(pickle.dumps(fed(Ours, [preds[n] for n in order], named, iou_type=iou_type)))
    assert_same_result(ours.compute(), fed(Ours, preds, target, iou_type=iou_type).compute())


@pytest.mark.parametrize(
    "ids",
    [[0] * 9, [0, 1, 2, 3] * 2 + [0], [*range(8), 3], [*range(8), None], [torch.zeros(2)] * 9],
    ids=["constant", "place in the batch", "one collision", "missing", "not an id"],
)
def test_ids_that_do_not_identify_the_images_drop_nothing(ids):
    compare(PREDS, with_ids(TARGET, ids), **EVERYTHING)


@pytest.mark.parametrize("repeated", [1, 2, 9], ids=["one image", "a sanity check", "a second pass"])
def test_one_process_counts_every_repeat(repeated):
    named = with_ids(TARGET, range(9))
    compare(PREDS[:repeated] + PREDS, named[:repeated] + named, **EVERYTHING)


def scored_ids(ranks):
    """The ids of the images that count, given each rank's. An image's ground truth goes with its id."""
    group = EvaluatorGroup({"bbox": StreamingEvaluator()}, WarnOnce(), [[(id, id) for id in own] for own in ranks])
    ids = [id for own in ranks for id in own]
    return sorted(ids[position] for position in group.scored_images().values())


@pytest.mark.parametrize("images", [1, 2, 8, 9, 11])
@pytest.mark.parametrize("world", [1, 2, 3, 8])
def test_only_a_samplers_padding_is_dropped(images, world):
    ranks = [list(torch.utils.data.DistributedSampler(range(images), world, rank)) for rank in range(world)]
    assert scored_ids(ranks) == list(range(images))
    twice = [own * 2 for own in ranks]
    assert len(scored_ids(twice)) == sum(map(len, twice))


@pytest.mark.parametrize(
    "ranks",
    [[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[0, 1], [2, 2]]],
    ids=["as many as there are ranks", "before the end", "within a rank"],
)
def test_repeats_that_padding_does_not_explain_count(ranks):
    assert len(scored_ids(ranks)) == 4


@pytest.mark.parametrize("caps", [[1, 10, 100], [1, 100, 500], [100, 200, 300], [1, 10, 120]], ids=str)
@pytest.mark.parametrize("backend", ["pycocotools", "faster_coco_eval"])
def test_the_backend_decides_the_cap_of_map(backend, caps):
    pytest.importorskip(backend)
    corners = torch.arange(150.0)[:, None].repeat(1, 2) * 20
    crowded = {"boxes": torch.cat([corners, corners + 15], 1), "labels": PREDS[0]["labels"][:1].repeat(150)}
    preds = [*PREDS, crowded | {"scores": torch.linspace(1, 0.1, 150)}]
    options = {"backend": backend, "max_detection_thresholds": caps, "class_metrics": True}
    ours = fed(Ours, preds, [*TARGET, crowded], parity="strict", **options)
    assert_same_result(ours.compute(), fed(Theirs, preds, [*TARGET, crowded], **options).compute())


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_the_warning_of_many_detections(kind):
    most = max(len(pred["labels"]) for pred in PREDS)
    metric = kind(max_detection_thresholds=[1, 2, most - 1])
    with pytest.warns(UserWarning, match=f"^Encountered more than {most - 1} detections in a single image"):
        metric.update(PREDS, TARGET)
    metric.warn_on_many_detections = False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        metric.update(PREDS, TARGET)
        kind(max_detection_thresholds=[1, 2, most]).update(PREDS, TARGET)


def test_the_lists_of_labels_and_scores():
    def rows(metric):
        found = zip(metric.detection_labels, metric.detection_scores, strict=True)
        detections = [sorted(zip(labels.tolist(), scores.tolist(), strict=True)) for labels, scores in found]
        return detections, [sorted(labels.tolist()) for labels in metric.groundtruth_labels]

    options = {"average": "micro", "max_detection_thresholds": [1, 2, 3]}
    ours = fed(Ours, PREDS, TARGET, **options)
    assert rows(ours) == rows(fed(Theirs, PREDS, TARGET, **options))
    with pytest.raises(AttributeError, match="detection_box is not kept"):
        len(ours.detection_box)
    ours.reset()
    assert rows(ours) == ([], [])


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_detection_thresholds", [1, 2, 100]), ("iou_thresholds", [0.5]), ("extended_summary", True)],
)
def test_settings_count_until_the_first_update(name, value):
    late = fed(Ours, PREDS, TARGET)
    setattr(late, name, value)
    with pytest.raises(InvalidConfig, match="changed after update"):
        late.compute()
    late.reset()
    late.warn_on_many_detections = False
    late.update(PREDS, TARGET)
    assert_same_result(late.compute(), fed(Theirs, PREDS, TARGET, **{name: value}).compute())


def test_thresholds_may_be_tensors():
    ours = fed(Ours, PREDS, TARGET, iou_thresholds=torch.tensor([0.5, 0.75]))
    assert_same_result(ours.compute(), fed(Theirs, PREDS, TARGET, iou_thresholds=[0.5, 0.75]).compute())


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_mistakes_are_value_errors_in_both(kind):
    for options in (
        {"backend": "x"},
        {"class_metrics": "yes"},
        {"class_metrics": 0},
        {"extended_summary": None},
        {"iou_thresholds": 0.5},
        {"rec_thresholds": "all"},
        {"max_detection_thresholds": []},
        {"iou_type": ("bbox", "keypoints")},
        {"unknown": 1},
    ):
        with pytest.raises(ValueError, match=r"(?i)thresholds|max_dets|" + next(iter(options))):
            kind(**options)
    pred, truth = PREDS[0], TARGET[0]
    wrong = [(pred, truth), ([pred], []), ([pred], [truth | {"boxes": truth["boxes"][1:]}])]
    wrong += [([{key: pred[key] for key in pred if key != absent}], [truth]) for absent in pred]
    wrong += [([pred], [{key: truth[key] for key in truth if key != absent}]) for absent in ("labels", "boxes")]
    for sides in wrong:
        with pytest.raises(ValueError, match=r"preds|target|detections"):
            kind().update(*sides)


@pytest.mark.parametrize("value", [torch.tensor(1), 1, torch.IntTensor], ids=["0-d", "number", "class"])
@pytest.mark.parametrize("key", ["labels", "scores", "boxes"])
def test_a_value_without_rows_is_refused(key, value):
    with pytest.raises(InvalidAnnotation, match=r"^detections: "):
        Ours().update([PREDS[0] | {key: value}], TARGET[:1])
    with pytest.raises(InvalidAnnotation, match=f"^detections: {key} must have one row per object"):
        Detections.from_dicts([PREDS[0] | {key: value}], box_format="xyxy")


def test_lists_and_arrays_stand_for_tensors():
    preds = [{key: column.numpy() for key, column in entry.items()} for entry in PREDS]
    target = [entry | {"labels": entry["labels"].tolist()} for entry in TARGET]
    assert_same_result(fed(Ours, preds, target).compute(), fed(Theirs, PREDS, TARGET).compute())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.metric = Ours()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels * 2


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_model_that_holds_the_metric_can_be_scripted(tmp_path):
    model = Model()
    torch.jit.script(model)
    model.metric.iou_thresholds = [0.5]  # Scripting reads every attribute, which must not count as a first use.
    model.metric.update(PREDS, TARGET)
    torch.jit.script(model).save(tmp_path / "model.pt")
    assert torch.jit.load(tmp_path / "model.pt")(torch.ones(1)) == 2
    assert_same_result(model.metric.compute(), fed(Theirs, PREDS, TARGET, iou_thresholds=[0.5]).compute())


def test_mask_logits_are_refused():
    preds, target = metric_inputs(2, masks=True, images=1)
    with pytest.raises(InvalidAnnotation, match="record 0: masks has a floating-point pixel outside 0 to 1"):
        Ours(iou_type="segm").update([preds[0] | {"masks": preds[0]["masks"] * 4.0 - 2}], target)


def test_the_callers_tensors_are_neither_kept_nor_changed():
    preds, target = copy.deepcopy((PREDS, with_ids(TARGET, torch.arange(9).split(1))))
    metric = Ours()
    for pred, entry in zip(preds, target, strict=True):
        metric([pred | {"scores": pred["scores"].clone().requires_grad_()}], [entry])
    assert all(torch.equal(ours[key], given[key]) for ours, given in zip(target, TARGET, strict=True) for key in given)
    for entry in (*preds, *target):
        for tensor in entry.values():
            tensor.zero_()
    metric.update([], [])
    assert_same_result(metric.compute(), fed(Theirs, PREDS, TARGET).compute())


def test_a_refused_batch_leaves_no_trace():
    preds, target = metric_inputs(2, masks=True)
    options = {"iou_type": ("segm", "bbox")}
    metric = fed(Ours, preds[:4], target[:4], **options)
    for bad, words in (
        ([preds[0] | {"boxes": preds[0]["boxes"][:, :3]}], "boxes has shape"),
        ([preds[0] | {"scores": preds[0]["scores"][1:]}], "labels but"),
        ([{key: value for key, value in preds[0].items() if key != "masks"}], "masks"),
        (preds[:2], "same length"),
    ):
        with pytest.raises(InvalidAnnotation, match=words):
            metric.update(bad, target[:1])
    metric.update(preds[4:], target[4:])
    assert_same_result(metric.compute(), fed(Theirs, preds, target, **options).compute())


@pytest.mark.parametrize(
    "options",
    [{"box_format": "x"}, {"iou_type": "x"}, {"average": "x"}, {"max_detection_thresholds": [1]}, {"dist_sync_fn": id}],
)
def test_wrong_options(options):
    with pytest.raises(InvalidConfig, match=next(iter(options))):
        Ours(**options)


def test_torchmetrics_itself_after_install(monkeypatch):
    preds, target = metric_inputs(2, masks=True)
    options = {"iou_type": ("bbox", "segm"), **EVERYTHING}
    expected = fed(Theirs, preds, target, **options).compute()
    for name in ("", ".coco", ".cocoeval", ".mask"):
        monkeypatch.setitem(sys.modules, f"pycocotools{name}", None)
    compat.install()
    metric = fed(Theirs, preds, target, **options)
    assert metric._coco_backend.cocoeval is compat.COCOeval
    assert_same_result(metric.compute(), expected)


@pytest.mark.parametrize(
    ("iou_type", "box_format"), [("bbox", "xyxy"), ("bbox", "cxcywh"), (("bbox", "segm"), "xywh")], ids=str
)
def test_coco_files_are_written_and_read_as_torchmetrics_does(iou_type, box_format, tmp_path):
    preds, target = metric_inputs(3, box_format, masks=True, scale=1.013)
    options = {"iou_type": iou_type, "box_format": box_format}
    ours = Ours(**options)
    ours.keep_inputs = True
    ours.warn_on_many_detections = False
    ours(preds[:3], target[:3])
    ours = pickle.loads(pickle.dumps(ours))
    ours.update(preds[3:], target[3:])
    ours.tm_to_coco(str(tmp_path / "ours"))
    theirs = fed(Theirs, preds, target, **options)
    theirs.tm_to_coco(str(tmp_path / "theirs"))

    def without_area_of_each_type(record):
        return {key: value for key, value in record.items() if not key.startswith("area_")}

    files = {
        path.stem: json.loads(path.read_text(), object_hook=without_area_of_each_type) for path in tmp_path.iterdir()
    }
    assert files["ours_preds"] == files["theirs_preds"]
    assert files["ours_target"]["annotations"] == files["theirs_target"]["annotations"]
    assert [category["id"] for category in files["ours_target"]["categories"]] == ours.compute()["classes"].tolist()
    paths = [str(tmp_path / f"ours_{side}.json") for side in ("preds", "target")]
    torch.testing.assert_close(ours.coco_to_tm(*paths, iou_type), theirs.coco_to_tm(*paths, iou_type), rtol=0, atol=0)


def test_tm_to_coco_says_that_it_needs_the_inputs(tmp_path):
    with pytest.raises(InvalidConfig, match="keep_inputs"):
        fed(Ours, PREDS, TARGET).tm_to_coco(str(tmp_path / "name"))
    assert not list(tmp_path.iterdir())

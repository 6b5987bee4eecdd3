"""The drop-ins for torchmetrics' metrics of label maps, against its own, bit for bit."""

import copy
import importlib
import json
import pickle

import numpy as np
import pytest
from PIL import Image

from gpucoco import InvalidAnnotation
from tests.conftest import SHARED
from tests.label_map_scenes import patches

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")
accelerator_tensors = importlib.import_module("tests.accelerator_tensors")
MulticlassJaccardIndex = importlib.import_module("gpucoco.torch").MulticlassJaccardIndex
PanopticQuality = importlib.import_module("gpucoco.torch").PanopticQuality
StockJaccard = torchmetrics.classification.MulticlassJaccardIndex
StockQuality = torchmetrics.detection.PanopticQuality
typical = accelerator_tensors.typical
THINGS, STUFFS = {7, 0, 3}, {92, 11}


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def assert_same_state(ours, stock):
    assert_same(ours.metric_state, stock.metric_state)
    assert_same(ours.compute(), stock.compute())


def semantic_batch(seed, ignored=255):
    rng = np.random.default_rng(seed)
    sides = ([0, 1, 2, 4], [0, 1, 3] + [ignored] * (ignored is not None))
    return [torch.from_numpy(np.stack([patches(rng, (24, 30), labels) for _ in range(3)])) for labels in sides]


def panoptic_batch(seed, instances=(0, 1, 2)):
    """Category 255 is void."""
    rng = np.random.default_rng(seed)
    segments = np.array([(category, each) for category in (*THINGS, *STUFFS, 255) for each in instances])
    truth = np.stack([patches(rng, (12, 20), range(len(segments))) for _ in range(3)])
    extra = np.stack([patches(rng, (12, 20), [*[-1] * 30, *range(len(segments))], 4) for _ in range(3)])
    found = np.where(extra < 0, np.roll(truth, 1, 2), extra)
    return torch.from_numpy(segments[found]), torch.from_numpy(segments[truth])


def qualities(**options):
    options = {"allow_unknown_preds_category": True, "return_sq_and_rq": True, "return_per_class": True} | options
    return [kind(THINGS, STUFFS, **options) for kind in (PanopticQuality, StockQuality)]


def jaccards(**options):
    return [kind(6, **{"ignore_index": 255} | options) for kind in (MulticlassJaccardIndex, StockJaccard)]


BOTH = pytest.mark.parametrize(("metrics", "batch"), [(jaccards, semantic_batch), (qualities, panoptic_batch)])


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "none"])
@pytest.mark.parametrize("ignored", [None, 255, -100, 0])
def test_jaccard(average, ignored):
    ours, stock = jaccards(average=average, ignore_index=ignored)
    for seed in range(3):
        assert_same(ours(*semantic_batch(seed, ignored)), stock(*semantic_batch(seed, ignored)))
    assert_same_state(ours, stock)


@pytest.mark.parametrize(
    "convert",
    [
        torch.flatten,
        lambda side: side[0],
        lambda side: side[:, None].to(torch.uint8),
        lambda side: side.reshape(3, 2, 3, 4, 30).int(),
        lambda side: side.transpose(0, 2)[::2],
        lambda side: side.float() + 0.5 * (side < 255),
        lambda side: side == 1,
        lambda side: side[:0],
    ],
)
def test_jaccard_of_any_shape_and_dtype(convert):
    ours, stock = jaccards()
    for metric in (ours, stock):
        metric.update(*map(convert, semantic_batch(0)))
    assert_same_state(ours, stock)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("odd", [[], [np.nan], [-np.inf] * 40])
def test_jaccard_of_scores_with_ties_and_nan(dtype, odd):
    values = torch.tensor([0, -0.0, 1, 1, 1 + 1e-12, 2, -np.inf, np.inf, *odd], dtype=dtype)
    scores = values[np.random.default_rng(0).integers(0, len(values), (3, 6, 24, 30))].requires_grad_()
    ours, stock = jaccards()
    for metric in (ours, stock):
        metric.update(scores, semantic_batch(0)[1])
        metric.update(scores[:, :, 0, 0], torch.tensor([1, 2, 3]))
    assert_same_state(ours, stock)


def test_jaccard_refuses_bad_input_and_keeps_its_state():
    ours, stock = jaccards()
    preds, target = semantic_batch(0)
    ours.update(preds, target)
    stock.update(preds, target)
    with pytest.raises(InvalidAnnotation, match="preds has label 6"):
        ours.update(torch.full_like(preds, 6), target)
    with pytest.raises(InvalidAnnotation, match=r"target has label -1.*ignore_index"):
        ours.update(preds, torch.full_like(target, -1))
    with pytest.raises(ValueError, match="same shape"):
        ours.update(preds[1:], target)
    with pytest.raises(ValueError, match="number of classes"):
        ours.update(torch.zeros(3, 5, 24, 30), target)
    assert_same_state(ours, stock)


@pytest.mark.parametrize("instances", [(0, 1, 2), (-1, 5), (1, 2**24 - 1, 2**40), (2**40, 2**40 + 1)])
@pytest.mark.parametrize("per_class", [False, True])
def test_panoptic_quality(instances, per_class):
    ours, stock = qualities(return_per_class=per_class)
    for seed in range(6):
        assert_same(ours(*panoptic_batch(seed, instances)), stock(*panoptic_batch(seed, instances)))
    assert_same_state(ours, stock)
    assert all(state.sum() > 0 for state in ours.metric_state.values())


@pytest.mark.parametrize(
    "convert",
    [
        lambda side: side.flatten(1, 2),
        lambda side: side.reshape(3, 2, 6, 20, 2).int(),
        lambda side: side.reshape(-1, 4, 2)[::3],  # Many overlaps are exactly a half.
        lambda side: side.to(torch.uint8),
        lambda side: side.float(),
        lambda side: side.where(side != 255, -1),
        lambda side: torch.full_like(side, 255),
        lambda side: side[:0],
    ],
)
def test_panoptic_quality_of_any_shape_and_dtype(convert):
    ours, stock = qualities()
    sides = [*map(convert, panoptic_batch(0))]
    before = copy.deepcopy(sides)
    for metric in (ours, stock):
        metric.update(*sides)
    assert_same_state(ours, stock)
    assert_same(sides, before)


def test_panoptic_quality_refuses_bad_input_and_keeps_its_state():
    ours, _ = qualities(allow_unknown_preds_category=False)
    preds, target = panoptic_batch(0)
    preds[2, 0, 0, 0] = 255
    with pytest.raises(ValueError, match=r"Unknown categories found: preds has \[255\]"):
        ours.update(preds, target)
    with pytest.raises(ValueError, match="exactly 2 channels"):
        ours.update(preds[..., 0], target[..., 0])
    with pytest.raises(TypeError, match="Tensor"):
        ours.update(preds.numpy(), target)
    assert not any(state.any() for state in ours.metric_state.values())


def test_panoptic_quality_of_coco():
    folder = SHARED / "label_maps" / "coco_panoptic_2"
    if not folder.is_dir():
        pytest.skip("the public data is not at ../shared/label_maps")
    truth, found, expected = (json.loads((folder / f"{name}.json").read_text()) for name in ("gt", "dt", "expect"))
    kinds = ({each["id"] for each in truth["categories"] if each["isthing"] == isthing} for isthing in (1, 0))
    metric = PanopticQuality(*kinds, allow_unknown_preds_category=True, return_sq_and_rq=True)

    def read(side, annotation):
        ids = np.asarray(Image.open(folder / side / annotation["file_name"])) @ [1, 256, 65536]
        categories = np.full(ids.shape, -1)
        for segment in annotation["segments_info"]:
            categories[ids == segment["id"]] = segment["category_id"]
        return torch.from_numpy(np.dstack([categories, ids])[None])

    for prediction, target in zip(found["annotations"], truth["annotations"], strict=True):
        metric.update(read("dt", prediction), read("gt", target))
    assert metric.compute().tolist() == expected["torchmetrics"]["pq_sq_rq"]
    assert metric.iou_sum.tolist() == expected["torchmetrics"]["iou_sum"]


@BOTH
def test_pickles_and_copies_go_on(metrics, batch):
    ours, stock = metrics()
    ours.update(*batch(0))
    for seed in range(2):
        stock.update(*batch(seed))
    for twin in (pickle.loads(pickle.dumps(ours)), ours.clone(), ours):
        twin.update(*batch(1))
        assert type(twin) is type(ours)
        assert_same_state(twin, stock)


def test_in_a_collection():
    def collection(kind):
        members = {"mean": kind(6, ignore_index=255), "each": kind(6, "none", 255)}
        accuracy = torchmetrics.classification.MulticlassAccuracy(6, ignore_index=255)
        return torchmetrics.MetricCollection(members | {"accuracy": accuracy})

    ours, stock = collection(MulticlassJaccardIndex), collection(StockJaccard)
    for seed in range(3):
        ours.update(*semantic_batch(seed))
        stock.update(*semantic_batch(seed))
    assert_same(ours.compute(), stock.compute())


@BOTH
def test_batches_on_an_accelerator(typical, metrics, batch):
    ours, stock = metrics()
    with accelerator_tensors.sharing_with_a_trainer(typical):
        for seed in range(2):
            ours.update(*(side.to(typical.device) for side in batch(seed)))
            stock.update(*batch(seed))
    assert_same_state(ours, stock)

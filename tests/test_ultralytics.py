"""The ultralytics protocol against that package's validators."""

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator
from tests import ultralytics_oracle
from tests.mask_scenes import mask_scene, pixels_of
from tests.scenes import column, image_ids, on_images, scene
from tests.test_keypoints import figures

pytestmark = pytest.mark.kernels
PARAMS = Params(protocol="ultralytics")


@pytest.fixture
def torch():
    try:
        ultralytics_oracle.package()
    except ImportError:
        pytest.skip("ultralytics is not installed")
    return __import__("torch")


def oracle(torch, truth, results, iou_type="bbox"):
    """Crowds are left out, as its converter does. Equal scores get the order that gpucoco gives them."""
    results = sorted(results, key=lambda result: (-result["score"], result["image_id"]))
    if len({result["score"] for result in results}) < len(results):
        results = [
            result | {"score": result["score"] + (len(results) - rank) * 1e-13 * max(1, result["score"])}
            for rank, result in enumerate(results)
        ]
    annotations = [annotation for annotation in truth["annotations"] if not annotation["iscrowd"]]

    def tensors(records):
        boxes = np.array([record.get("bbox", [0, 0, 1, 1]) for record in records], np.float32).reshape(-1, 4)
        arrays = {
            "cls": column(records, "category_id"),
            "bboxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        }
        arrays["conf"] = np.array([record.get("score", 0.0) for record in records])
        if iou_type == "keypoints":
            arrays["keypoints"] = column(records, "keypoints").reshape(-1, 17, 3)
        if iou_type == "segm":
            arrays["masks"] = np.array([pixels_of(record, truth) for record in records], np.float32)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    images = [(tensors(on_images(results, [id])), tensors(on_images(annotations, [id]))) for id in image_ids(truth)]
    for _, labels in images:
        labels["im_file"] = ""
    return ultralytics_oracle.score(images, iou_type)


def check(torch, device, truth, results, iou_type="bbox"):
    evaluator = StreamingEvaluator(truth, Params(protocol="ultralytics", iou_type=iou_type), device=device)
    evaluator.update(results)
    summary, tables = evaluator.snapshot_with_tables(["per_class"])
    stats, by_class = oracle(torch, truth, results, iou_type)
    assert list(summary.metrics) == ultralytics_oracle.FIGURES
    assert stats[0] > 0
    # The scores that were moved to settle ties move the interpolation too.
    np.testing.assert_allclose(summary.stats[:3], stats[:3], rtol=0, atol=1e-14)
    np.testing.assert_allclose(summary.stats[3:], stats[3:], rtol=0, atol=1e-8)
    rows = [row for row in tables["per_class"].to_pylist() if row["n_gt"]]
    for name, values in by_class.items():
        np.testing.assert_allclose([row[name] for row in rows], values, rtol=0, atol=1e-8)


@pytest.mark.parametrize("scores", ["distinct", "tied", "logits"])
@pytest.mark.parametrize("seed", range(6))
def test_boxes(torch, device, seed, scores):
    check(torch, device, *scene(seed, scores, images=20, categories=3, objects=12, detections=40))


@pytest.mark.parametrize("seed", range(3))
def test_poses(torch, device, seed):
    check(torch, device, *figures(seed), "keypoints")


@pytest.mark.parametrize("seed", range(3))
def test_masks(torch, device, seed):
    check(torch, device, *mask_scene(seed), "segm")


def test_the_earlier_gt_wins_a_tie_and_nothing_is_capped(device):
    def record(x, **more):
        return {"image_id": 1, "category_id": 1, "bbox": [x, 0, 10, 10], **more}

    truth = {"images": [{"id": 1}], "annotations": [record(0, id=1), record(6, id=2)]}
    results = [*[record(500, score=0.9)] * 400, record(3, score=0.8), record(6, score=0.7)]
    assert gpucoco.evaluate(truth, results, PARAMS, device=device).recall[0].item() == 1


def test_without_detections_or_objects(device):
    truth, results = scene(0)
    assert gpucoco.evaluate(truth, [], PARAMS, device=device).stats.tolist() == [0] * 5
    assert gpucoco.evaluate(truth | {"annotations": []}, results, PARAMS, device=device).stats.tolist() == [-1] * 5


def test_a_batch_with_targets_and_no_detections(device):
    """As in the first epochs of a training."""
    evaluator = StreamingEvaluator(None, PARAMS, device=device)
    nothing = gpucoco.Detections(
        boxes=np.zeros((0, 4)), scores=np.zeros(0), category_ids=np.zeros(0, int), counts=[0], box_format="xyxy"
    )
    evaluator.update(nothing, gpucoco.Targets(boxes=[[0, 0, 5, 5]], category_ids=[0], counts=[1], box_format="xyxy"))
    assert evaluator.snapshot().stats.tolist() == [0] * 5


def test_the_grid_must_have_its_operating_point():
    with pytest.raises(InvalidConfig, match=r"IoU 0\.5"):
        Params(protocol="ultralytics", iou_thresholds=[0.75])

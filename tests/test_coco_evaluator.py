"""`gpucoco.torch.CocoEvaluator` against pycocotools, and both torch classes on two ranks."""

import importlib
import pickle

import pytest

from gpucoco import EvalWarning, InvalidAnnotation, InvalidConfig, Params
from tests.compat_calls import KINDS, OURS, THEIRS, assert_same_results, masked, opened
from tests.oracle import reference
from tests.scenes import image_ids, scene
from tests.torchrun import torchrun

torch = pytest.importorskip("torch")
CocoEvaluator = importlib.import_module("gpucoco.torch").CocoEvaluator
scenes = importlib.import_module("tests.torch_scenes")

TRUTH, RESULTS = scene(6)
IDS = image_ids(TRUTH)


def epoch(evaluator, results, ids, device="cpu"):
    for start in range(0, len(ids), 3):
        evaluator.update(scenes.predictions(results, ids[start : start + 3], device))
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval


def test_boxes_and_masks_on_the_images_given(device, capsys):
    truth, results = masked(6, boxes=True)
    ids = image_ids(truth)[:7]
    evaluator = CocoEvaluator(opened(THEIRS, truth), ["bbox", "segm"], device=device)
    runs, printed = epoch(evaluator, results, [*ids, ids[1]], device.for_torch), capsys.readouterr().out
    for iou_type, found in (("bbox", results), ("segm", masked(6)[1])):  # masks are placed by their own areas
        expected = reference(truth, found, Params(iou_type=iou_type, image_ids=ids))
        assert_same_results(runs[iou_type], expected)
        assert f"IoU metric: {iou_type}\n{expected.printed}" in printed
        assert runs[iou_type].params.imgIds == sorted(ids)
        assert evaluator.stats_as_dict[iou_type]["AP_all"] == expected.stats[0] > 0
    assert pickle.loads(pickle.dumps(runs["bbox"].eval))["counts"] == runs["bbox"].eval["counts"]


def test_keypoints():
    truth, results = KINDS["keypoints"][0](6)
    runs = epoch(CocoEvaluator(opened(OURS, truth), ("keypoints",)), results, image_ids(truth))
    assert_same_results(runs["keypoints"], reference(truth, results, Params(iou_type="keypoints")))


def test_params_and_cleanup():
    evaluator = CocoEvaluator(TRUTH, ["bbox"])
    vars(evaluator.coco_eval["bbox"].params).update(maxDets=[1, 2, 100], useCats=0)
    runs = []
    for ids in (IDS[:4], IDS[2:], []):
        evaluator.cleanup()
        runs.append((ids, epoch(evaluator, RESULTS, ids)["bbox"]))
    for ids, run in runs:
        assert_same_results(run, reference(TRUTH, RESULTS, Params(max_dets=[1, 2, 100], use_cats=False, image_ids=ids)))


def test_labels_are_mapped_and_unlisted_ones_are_left_out():
    categories = [category["id"] for category in TRUTH["categories"]]
    numbered = [result | {"category_id": categories.index(result["category_id"])} for result in RESULTS]
    runs = epoch(CocoEvaluator(TRUTH, ["bbox"], label_map=categories), numbered, IDS)
    assert_same_results(runs["bbox"], reference(TRUTH, RESULTS))
    with pytest.warns(EvalWarning, match="777") as caught:
        runs = epoch(CocoEvaluator(TRUTH, ["bbox"]), RESULTS + [r | {"category_id": 777} for r in RESULTS], IDS)
    assert len(caught) == 1
    assert_same_results(runs["bbox"], reference(TRUTH, RESULTS))


def test_unlisted_labels_are_found_in_deferred_batches():
    with pytest.warns(EvalWarning, match="777"):
        epoch(CocoEvaluator(TRUTH, ["bbox"], checks="deferred"), [r | {"category_id": 777} for r in RESULTS], IDS)


def test_boxes_beside_masks_are_not_read():
    truth, results = masked(6)
    found = scenes.predictions(results, image_ids(truth))
    evaluator = CocoEvaluator(truth, ["segm"])
    evaluator.update({id: entry and entry | {"boxes": torch.tensor(0)} for id, entry in found.items()})
    evaluator.accumulate()
    evaluator.summarize()
    assert_same_results(evaluator.coco_eval["segm"], reference(truth, results, Params(iou_type="segm")))


def test_errors():
    with pytest.raises(InvalidConfig, match="must be a list"):
        CocoEvaluator(TRUTH, "bbox")
    evaluator = CocoEvaluator(TRUTH, ["bbox"])
    scalar = {IDS[0]: {"labels": torch.tensor(1)}}
    for predictions, words in (([{}], "from image id"), ({5000: {}}, "5000"), (scalar, "one row per object")):
        with pytest.raises(InvalidAnnotation, match=words):
            evaluator.update(predictions)
    run = epoch(evaluator, RESULTS, IDS)["bbox"]
    assert_same_results(run, reference(TRUTH, RESULTS))
    with pytest.raises(InvalidConfig, match="retain_iou"):
        len(run.evalImgs)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_two_ranks_and_a_padding_sampler(tmp_path, backend):
    pytest.importorskip("torchmetrics")
    worker = importlib.import_module("tests.frameworks_worker")
    ranks = 2 if backend == "gloo" else min(2, torch.cuda.device_count())
    torchrun(ranks, "-m", "tests.frameworks_worker", tmp_path, backend)
    alone = worker.metric_result(range(len(worker.IDS)), "cpu", ids=None)
    for rank in range(ranks):
        seen = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert seen["analyses"] == worker.analysed(range(len(worker.IDS)), "cpu")
        for run in seen["evaluators"]:
            assert_same_results(run, reference(worker.TRUTH, worker.RESULTS))
        for result in seen["metrics"]:
            scenes.assert_same_result(result, alone)

"""`checks="deferred"`: an update never waits, and a bad batch is left out whole and reported before any figure."""

import pickle
import sys
import weakref

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidAnnotation, MemoryBudget, Params, StreamingEvaluator, Targets
from tests.device_arrays import ForeignArray, to_device
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import as_dicts, image_ids, on_images, padded, scene

TRUTH, RESULTS = scene(5, images=24)
IDS = image_ids(TRUTH)
WIDTH = max(len(on_images(RESULTS, [id])) for id in IDS)
PAIRS = [IDS[first : first + 2] for first in range(0, len(IDS), 2)]
FILLED = next(number for number, ids in enumerate(PAIRS) if number > 5 and len(on_images(RESULTS, ids[1:])) > 1)


def targets_on(ids, put):
    return Targets.from_dicts(as_dicts(TRUTH["annotations"], ids, put), ids, box_format="xywh")


def spoiled(field, value, put):
    """The batch FILLED, with one wrong value in its second image."""
    columns = padded(RESULTS, PAIRS[FILLED], WIDTH)
    columns["image_ids"] = np.array(columns["image_ids"])
    columns[field][(1, 1)[: columns[field].ndim]] = value
    on_device = {name: put(columns[name]) for name in ("boxes", "scores", "category_ids", "counts")}
    return Detections(**columns | on_device | {"image_ids": columns["image_ids"].tolist()})


@pytest.mark.parametrize("per_batch", [False, True])
def test_no_update_waits(emulated, per_batch):
    evaluator = StreamingEvaluator(None if per_batch else TRUTH, device="cuda", checks="deferred")
    batches = [(Detections(**padded(RESULTS, ids, WIDTH, to_device)), targets_on(ids, to_device)) for ids in PAIRS]
    for number, batch in enumerate(batches):
        evaluator.update(*batch[: 1 + per_batch])
        if number == 0:  # The first prepares the ground truth.
            emulated.counts.clear()
    assert emulated.counts["waits"] == emulated.counts["downloaded"] == 0
    at_once = StreamingEvaluator(None if per_batch else TRUTH)
    for ids in PAIRS:
        at_once.update(Detections(**padded(RESULTS, ids, WIDTH)), targets_on(ids, np.asarray) if per_batch else None)
    assert evaluator.snapshot_to_partial() == at_once.snapshot_to_partial()


def test_the_caller_may_overwrite_its_arrays_on_its_own_stream(cuda):
    cupy = sys.modules["cupy"]
    evaluator = StreamingEvaluator(TRUTH, checks="deferred")
    batches = [padded(RESULTS, ids, WIDTH, to_device) for ids in PAIRS]
    names = ("boxes", "scores", "category_ids", "counts")
    reused = {name: cupy.empty_like(batches[0][name]) for name in names}
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for batch in batches:
            for name in names:
                reused[name][...] = batch[name]
            evaluator.update(Detections(**batch | reused))
        stream.synchronize()
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


def test_the_callers_arrays_are_not_kept(device):
    evaluator = StreamingEvaluator(TRUTH, device=device, checks="deferred")
    for ids in PAIRS:
        batch = Detections(**padded(RESULTS, ids, WIDTH, device.put))
        scores = weakref.ref(batch.scores)
        evaluator.update(batch)
        del batch
        assert scores() is None


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("scores", np.nan, "image 1 of the batch, record 1: scores must be a finite number"),
        ("boxes", np.inf, "image 1 of the batch, record 1: boxes is missing or not finite;"),
        ("category_ids", 9999, "image 1 of the batch, record 1: category_ids is not a known category"),
        ("counts", -1, "image 1 of the batch: counts must be an integer"),
        ("image_ids", -7, "image 1 of the batch: image_ids is an image that the ground truth does not list"),
        ("image_ids", IDS[0], "image 1 of the batch: image_ids is an image that was already given"),
    ],
)
def test_a_bad_batch_is_left_out_and_may_be_given_again(device, field, value, message):
    evaluator = StreamingEvaluator(TRUTH, device=device, checks="deferred")
    for number, ids in enumerate(PAIRS):
        if number == FILLED:
            evaluator.update(spoiled(field, value, device.put))
        evaluator.update(Detections(**padded(RESULTS, ids, WIDTH, device.put)))
    assert (evaluator.detections_seen, evaluator.batches_left_out) == (len(RESULTS), (FILLED,))
    with pytest.raises(InvalidAnnotation, match=f"^batch {FILLED} was left out: detections: {message}"):
        evaluator.snapshot()
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.parametrize(
    "call",
    [
        StreamingEvaluator.check,
        StreamingEvaluator.finalize,
        StreamingEvaluator.snapshot_to_partial,
        StreamingEvaluator.snapshot_with_tables,
        StreamingEvaluator.calibration,
        pickle.dumps,
        lambda evaluator: evaluator.to("cpu").snapshot(),
    ],
)
def test_nothing_is_given_before_the_error(device, call):
    evaluator = StreamingEvaluator(TRUTH, device=device, checks="deferred")
    for _ in range(7):
        evaluator.update(spoiled("scores", np.nan, device.put))
    with pytest.raises(InvalidAnnotation, match=r"(?s)batch 0 was.*batch 4 was.*2 more"):
        call(evaluator)
    evaluator.check()
    assert evaluator.detections_seen == evaluator.images_seen == 0


def test_detections_that_are_not_finite_may_still_count_as_false(device):
    summaries = []
    for checks in ("immediate", "deferred"):
        evaluator = StreamingEvaluator(TRUTH, device=device, checks=checks, non_finite="false_positive")
        for number, ids in enumerate(PAIRS):
            batch = Detections(**padded(RESULTS, ids, WIDTH, device.put))
            evaluator.update(spoiled("boxes", np.nan, device.put) if number == FILLED else batch)
        with pytest.warns(EvalWarning, match="1 detection"):
            summaries.append(evaluator.snapshot())
    assert_same_bits(*(summary.precision for summary in summaries))


def test_a_small_budget_is_kept_by_waiting(device):
    roomy = StreamingEvaluator(TRUTH, device=device)
    roomy.update(RESULTS)
    roomy.snapshot()
    budget = MemoryBudget(roomy.memory_used_bytes + 24_000, 1.0)
    evaluator = StreamingEvaluator(TRUTH, device=device, checks="deferred", budget=budget)
    for ids in PAIRS:
        evaluator.update(Detections(**padded(RESULTS, ids, WIDTH, device.put)))
        assert evaluator.memory_used_bytes <= budget.bytes
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


def test_what_cannot_be_deferred_is_checked_at_once(cuda):
    foreign = spoiled("scores", np.nan, lambda values: ForeignArray(to_device(values)))
    for params, batch in ((None, foreign), (Params(retain_iou=True), spoiled("scores", np.nan, to_device))):
        with pytest.raises(InvalidAnnotation, match="scores is nan"):
            StreamingEvaluator(TRUTH, params, checks="deferred").update(batch)


def test_evaluate_raises():
    with pytest.raises(InvalidAnnotation, match="batch 0 was left out"):
        gpucoco.evaluate(TRUTH, spoiled("scores", np.nan, np.asarray), checks="deferred")


def torch_dicts(records, ids):
    import torch

    dicts = as_dicts(records, ids, torch.as_tensor)
    return [entry | {"image_id": id} for entry, id in zip(dicts, ids, strict=True)]


def with_a_bad_label(dicts):
    return [dicts[0], dicts[1] | {"labels": dicts[1]["labels"] + 0.5}]


def test_the_metric(device):
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import MeanAveragePrecision

    metrics = [MeanAveragePrecision("xywh", class_metrics=True, checks=checks) for checks in ("immediate", "deferred")]
    for metric in metrics:
        for evaluator in metric._group.evaluators.values():
            evaluator.to(device)
    for number, ids in enumerate(PAIRS):
        preds, target = torch_dicts(RESULTS, ids), torch_dicts(TRUTH["annotations"], ids)
        if number == FILLED:
            metrics[1].update(with_a_bad_label(preds), target)
        for metric in metrics:
            metric.update(preds, target)
    with pytest.raises(InvalidAnnotation, match=f"batch {FILLED} was left out"):
        metrics[1].compute()
    at_once, deferred = (metric.compute() for metric in metrics)
    assert {name: value.tolist() for name, value in deferred.items()} == {n: v.tolist() for n, v in at_once.items()}
    assert len(metrics[1].detection_scores) == len(IDS)


@pytest.mark.parametrize("given_again", [False, True])
def test_the_coco_evaluator(device, given_again):
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import CocoEvaluator

    evaluators = [CocoEvaluator(TRUTH, ["bbox"], device=device, checks=checks) for checks in ("immediate", "deferred")]
    for number, ids in enumerate(PAIRS):
        dicts = torch_dicts(RESULTS, ids)
        for entry in dicts:
            entry["boxes"][:, 2:] += entry["boxes"][:, :2]
        if number == FILLED:
            evaluators[1].update(dict(zip(ids, with_a_bad_label(dicts), strict=True)))
        for evaluator in evaluators if given_again or number != FILLED else ():
            evaluator.update(dict(zip(ids, dicts, strict=True)))
    with pytest.raises(InvalidAnnotation, match=f"batch {FILLED} was left out"):
        evaluators[1].accumulate()
    for evaluator in evaluators:
        evaluator.synchronize_between_processes()
        evaluator.accumulate()
    assert evaluators[0].img_ids == evaluators[1].img_ids
    assert_same_bits(*(evaluator.coco_eval["bbox"].eval["precision"] for evaluator in evaluators))

"""The evaluator's life: updates, counters, snapshots, ground truth per batch, copies."""

import copy
import os
import pickle
import signal
import threading

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, InvalidConfig, Params, StreamingEvaluator, Targets, UpdateReport
from gpucoco.backend.cpu import CpuBackend
from gpucoco.state import manager
from tests.oracle import assert_matches_reference, assert_same_bits, assert_same_summary, reference
from tests.scenes import as_detections, as_dicts, column, image_ids, on_images, scene

pytestmark = pytest.mark.kernels

TRUTH, RESULTS = scene(4, images=12)
IDS = image_ids(TRUTH)
DETECTED = sorted({result["image_id"] for result in RESULTS})
BATCHES = IDS[:5], IDS[5:6], IDS[6:]


def batch(ids, put=np.asarray, named=True):
    """Detections and targets of these images, as per-image dicts."""
    return tuple(
        kind.from_dicts(as_dicts(records, ids, put), ids if named else None, box_format="xywh")
        for kind, records in ((Detections, RESULTS), (Targets, TRUTH["annotations"]))
    )


@pytest.mark.parametrize("pending_rows", [0, 40, 10_000])
def test_batches_equal_one_run(device, monkeypatch, pending_rows):
    monkeypatch.setattr(manager, "PENDING_ROWS", pending_rows)
    evaluator = StreamingEvaluator(TRUTH, device=device)
    for id in IDS:
        evaluator.update(batch([id], device.put)[0])
    assert_matches_reference(evaluator.finalize(), reference(TRUTH, RESULTS))


def test_reports_and_counters(device):
    evaluator = StreamingEvaluator(TRUTH, Params(max_dets=[1]), device=device).with_rank(3)
    first = on_images(RESULTS, IDS[:5])
    assert evaluator.update(batch(IDS[:5], device.put)[0]) == UpdateReport(len(first), 5, False)
    assert evaluator.images_seen == len({result["image_id"] for result in first})
    assert evaluator.update(on_images(RESULTS, IDS[5:]), image_ids=IDS[5:]).n_images_in_batch == 7
    assert len(DETECTED) < len(IDS)
    assert (evaluator.images_seen, evaluator.images_pending) == (len(DETECTED), len(IDS) - len(DETECTED))
    assert (evaluator.detections_seen, evaluator.rank_id, evaluator.retained_ious) == (len(RESULTS), 3, None)
    meta = evaluator.grid_meta
    assert (meta.n_categories, meta.n_area_ranges, meta.n_images) == (5, 4, 12)
    assert meta.image_id_to_index == {id: place for place, id in enumerate(sorted(IDS))}
    assert f"rank 3: {len(DETECTED)} images, {len(RESULTS)} detections" in repr(evaluator)
    with pytest.raises(InvalidConfig, match="before the first detection"):
        evaluator.with_rank(1)


def test_an_image_given_again(device):
    evaluator = StreamingEvaluator(TRUTH, device=device)
    evaluator.update([], image_ids=DETECTED[:1])
    with pytest.raises(InvalidAnnotation, match=f"image_id is {DETECTED[0]}, an image that was already given"):
        evaluator.update(RESULTS)
    evaluator.update(on_images(RESULTS, DETECTED[1:]))
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, on_images(RESULTS, DETECTED[1:])))


@pytest.mark.parametrize("dataset", [TRUTH, None], ids=["dataset", "per batch"])
def test_duplicates_first(device, dataset):
    evaluator = StreamingEvaluator(
        dataset, Params(category_ids=[c["id"] for c in TRUTH["categories"]]), device=device, duplicates="first"
    )
    for ids, labelled_as in ((IDS[:6], IDS[:6]), (IDS[6:] + IDS[:3], [*IDS[6:], IDS[5], IDS[7], IDS[7]])):
        detections, targets = batch(ids, device.put)
        detections.image_ids = labelled_as
        targets = batch(labelled_as, device.put)[1]
        evaluator.update(detections, None if dataset else targets)
    assert evaluator.duplicates_dropped == 3
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


def test_snapshots_accumulate_again(device):
    evaluator = StreamingEvaluator(TRUTH, device=device)
    evaluator.update(batch(IDS[:7], device.put)[0])
    given, categories = on_images(RESULTS, IDS[:7]), [c["id"] for c in TRUTH["categories"]][:1:-1]
    early = evaluator.snapshot()
    assert_matches_reference(
        evaluator.snapshot(image_ids="submitted"), reference(TRUTH, given, Params(image_ids=IDS[:7]))
    )
    evaluator.update(batch(IDS[7:], device.put)[0])
    assert_matches_reference(early, reference(TRUTH, given))
    for options in (
        {"max_dets": [3, 1, 2]},
        {"image_ids": IDS[9:2:-1]},
        {"category_ids": categories, "image_ids": IDS[4:]},
    ):
        assert_matches_reference(evaluator.snapshot(**options), reference(TRUTH, RESULTS, Params(**options)))
    for options in ({"max_dets": [101]}, {"image_ids": [5000]}, {"category_ids": [5000]}):
        with pytest.raises(InvalidConfig, match=next(iter(options))):
            evaluator.snapshot(**options)


def test_finalize_and_reset(device):
    evaluator = StreamingEvaluator(TRUTH, device=device)
    for _ in range(2):
        evaluator.update(RESULTS)
        summary = evaluator.finalize()
        for use in (
            evaluator.snapshot,
            evaluator.finalize,
            evaluator.snapshot_to_partial,
            lambda: evaluator.update([]),
        ):
            with pytest.raises(InvalidConfig, match="finalized"):
                use()
        evaluator.reset()
        assert (evaluator.detections_seen, evaluator.images_seen) == (0, 0)
        assert_matches_reference(summary, reference(TRUTH, RESULTS))


@pytest.mark.parametrize("use_cats", [True, False])
def test_retained_ious(device, use_cats):
    params = Params(retain_iou=True, max_dets=[1, 2, 3], use_cats=use_cats)
    shards = [StreamingEvaluator(TRUTH, params, device=device) for _ in range(2)]
    for number, ids in enumerate(BATCHES):
        shards[number % 2].update(batch(ids, device.put)[0])
    merged = StreamingEvaluator.from_partials(TRUTH, params, [s.snapshot_to_partial() for s in shards], device=device)
    run = reference(TRUTH, RESULTS, params)
    assert_matches_reference(merged.snapshot(), run)
    assert len(merged.retained_ious) == sum(len(ious) > 0 for ious in run.ious.values()) > 5
    for (image_id, category_id), ious in run.ious.items():
        assert_same_bits(merged.retained_ious[category_id, image_id], ious if len(ious) else np.empty((0, 0)))


def only_seen_categories():
    seen = {record["category_id"] for record in (*RESULTS, *TRUTH["annotations"])}
    return {**TRUTH, "categories": [category for category in TRUTH["categories"] if category["id"] in seen]}


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_ground_truth_per_batch(device, named, use_cats):
    ids = IDS if named else sorted(IDS)  # without ids, arrival decides ties
    params = Params(use_cats=use_cats)
    shards = [StreamingEvaluator(None, params, device=device).with_rank(rank) for rank in range(2)]
    for rank, some in ((0, ids[:3]), (0, ids[3:7]), (1, ids[7:10])):
        assert shards[rank].update(*batch(some, device.put, named)).n_images_in_batch == len(some)
    merged = StreamingEvaluator.from_partials(
        None, params, [s.finalize_to_partial() for s in shards[::-1]], device=device
    )
    merged.update(*batch(ids[10:], device.put, named))
    assert_matches_reference(merged.snapshot(), reference(only_seen_categories(), RESULTS, params))
    assert (merged.images_seen, merged.images_pending, merged.grid_meta.n_images) == (len(DETECTED), 0, len(IDS))
    with pytest.raises(InvalidAnnotation, match="in every batch or in none"):
        merged.update(*batch(ids[:1], device.put, not named))


def test_flat_targets_with_unusual_labels(device):
    def relabelled(records):
        return [{**record, "category_id": (record["category_id"] - 25) * 80_000_000} for record in records]

    objects, results = relabelled(TRUTH["annotations"]), relabelled(RESULTS)
    evaluator = StreamingEvaluator(device=device)
    for ids in BATCHES:
        names = {
            "image_ids": "image_id",
            "category_ids": "category_id",
            "boxes": "bbox",
            "areas": "area",
            "iscrowd": "iscrowd",
        }
        columns = {field: device.put(column(on_images(objects, ids), name)) for field, name in names.items()}
        evaluator.update(as_detections(on_images(results, ids), device.put), Targets(**columns, box_format="xywh"))
    categories = [{"id": id} for id in {record["category_id"] for record in (*objects, *results)}]
    assert_matches_reference(
        evaluator.snapshot(), reference({**TRUTH, "annotations": objects, "categories": categories}, results)
    )


@pytest.mark.parametrize("largest", [2**15 - 1, 2**15, 2**31 - 1])
def test_thousands_of_labels_per_batch(device, largest):
    labels = np.append(np.random.default_rng(0).choice(largest, 8999, replace=False), largest)
    shared = {
        "counts": [9000],
        "category_ids": device.put(labels),
        "boxes": device.put(np.ones((9000, 4))),
        "box_format": "xywh",
    }
    evaluator = StreamingEvaluator(device=device)
    evaluator.update(Detections(**shared, scores=device.put(np.ones(9000))), Targets(**shared))
    assert list(evaluator.grid_meta.category_id_to_index) == sorted(labels.tolist())


def test_bad_targets_change_nothing(device):
    evaluator = StreamingEvaluator(device=device)
    detections, targets = batch(IDS, device.put)
    with pytest.raises(InvalidConfig, match="Targets"):
        evaluator.update(detections)
    with pytest.raises(InvalidAnnotation, match="there are 3 images, but 12"):
        evaluator.update(detections, batch(IDS[:3], device.put, named=False)[1])
    broken = copy.copy(targets)
    broken.boxes = device.put(np.full(targets.boxes.shape, np.nan))
    with pytest.raises(InvalidAnnotation, match=r"targets: image \d of the batch, record 0: boxes"):
        evaluator.update(detections, broken)
    evaluator.update(detections, targets)
    assert_matches_reference(evaluator.snapshot(), reference(only_seen_categories(), RESULTS))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
@pytest.mark.parametrize("parity", ["corrected", "strict"])
def test_copies_are_independent(device, clone, parity):
    original = StreamingEvaluator(TRUTH, device=device, parity=parity)
    original.update(batch(IDS[:6], device.put)[0])
    twin = clone(original)
    twin.update(batch(IDS[6:], device.put)[0])
    assert twin.device == device
    assert_matches_reference(twin.snapshot(), reference(TRUTH, RESULTS))
    assert_same_summary(original.finalize(), gpucoco.evaluate(TRUTH, on_images(RESULTS, IDS[:6])))
    assert "finalized" in repr(clone(original))


def test_moving_between_devices(device):
    evaluator = StreamingEvaluator(TRUTH, device=device)
    for ids, where in zip(BATCHES, ("cpu", device, "cpu"), strict=True):
        evaluator.update(batch(ids)[0])
        assert evaluator.to(where).device == where
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_update_goes_on(monkeypatch):
    """The update is held up while it prepares the ground truth, which it does in a cached property."""
    truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": []}
    results = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}]
    evaluator = gpucoco.StreamingEvaluator(truth, device="cpu")
    is_inside, has_forked = threading.Event(), threading.Event()
    launch = CpuBackend.launch_packed

    def held_up(*arguments):
        if threading.current_thread() is other:
            is_inside.set()
            has_forked.wait()
        launch(*arguments)

    monkeypatch.setattr(CpuBackend, "launch_packed", held_up)
    other = threading.Thread(target=evaluator.update, args=[results])
    other.start()
    is_inside.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        evaluator.update(results)
        os._exit(7 * evaluator.detections_seen)
    has_forked.set()
    other.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

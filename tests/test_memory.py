"""The budget, the account of memory, and what an update costs, counted on the emulated GPU."""

import contextlib
import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import gpucoco
from gpucoco import (
    Detections,
    EvalWarning,
    InvalidAnnotation,
    MemoryBudget,
    OutOfBudget,
    Params,
    StreamingEvaluator,
    Targets,
    synthetic,
)
from gpucoco.state import manager
from tests.device_arrays import to_device
from tests.oracle import assert_same_bits, assert_same_summary

pytestmark = pytest.mark.filterwarnings("ignore:.*were never given")

SHAPE = synthetic.Shape(images=200, categories=5, objects_per_image=5, detections_per_image=100)
OBJECTS, FOUND = synthetic.generate(SHAPE)
TRUTH = synthetic.as_annotation_file(SHAPE, OBJECTS, FOUND)


def images(first, end, put=np.asarray):
    return synthetic.as_detections({name: put(column[100 * first : 100 * end]) for name, column in FOUND.items()})


@pytest.mark.parametrize("retain_iou", [False, True])
def test_account_matches_the_pool(pool, monkeypatch, retain_iou):
    monkeypatch.setattr(manager, "PENDING_ROWS", 5000)
    evaluator = StreamingEvaluator(TRUTH, Params(retain_iou=retain_iou), device="cuda")
    for first in range(0, 200, 20):
        evaluator.update(images(first, first + 20))
        if first == 100:
            evaluator.snapshot()
        gc.collect()
        assert evaluator.memory_used_bytes == pytest.approx(pool.used, rel=0.1)
    assert list(evaluator.memory_breakdown) == ["cells", "scores", "match_flags"]


def test_account_matches_the_heap_at_40_bytes_per_detection():
    dataset = gpucoco.Dataset.load(TRUTH)
    gpucoco.evaluate(TRUTH, images(0, 1))  # fills the one-time caches
    tracemalloc.start()
    evaluator = StreamingEvaluator(dataset)
    evaluator.update(images(0, 200))
    evaluator.snapshot()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert evaluator.memory_used_bytes == pytest.approx(held, rel=0.1)
    assert held <= 40 * 20_000


@pytest.mark.parametrize("retain_iou", [False, True])
def test_budget_is_never_passed(device, retain_iou):
    params, limit = Params(retain_iou=retain_iou), 400_000
    evaluator = StreamingEvaluator(
        TRUTH, params, device=device, budget=MemoryBudget(bytes=limit, soft_warn_fraction=0.5)
    )
    reports = []

    def fill():
        for first in range(0, 200, 5):
            reports.append(evaluator.update(images(first, first + 5, device.put)))
            assert evaluator.memory_used_bytes <= limit

    with pytest.warns(EvalWarning, match="budget") as warned, pytest.raises(OutOfBudget, match="400,000") as refusal:
        fill()
    assert len(warned) == sum(report.soft_warn_triggered for report in reports) == 1
    assert refusal.value.needed_bytes > limit >= refusal.value.used_bytes == sum(refusal.value.breakdown.values())
    expected, partial = gpucoco.evaluate(TRUTH, images(0, 5 * len(reports))), evaluator.snapshot_to_partial()
    assert_same_summary(evaluator.snapshot(), expected)
    assert_same_summary(StreamingEvaluator.from_partials(TRUTH, params, [partial]).snapshot(), expected)
    with pytest.raises(OutOfBudget):
        StreamingEvaluator.from_partials(TRUTH, params, [partial], budget=MemoryBudget(bytes=limit // 2))


@pytest.mark.parametrize("limit", [150_000, 400_000, 700_000, 5_000_000])
@pytest.mark.parametrize("per_batch", [False, True])
def test_waiting_rows_of_any_size_within_any_budget(device, monkeypatch, limit, per_batch):
    """Batches fill buffers, straddle their ends and pass them by. Each is first given with a fault in its last row."""
    monkeypatch.setattr(manager, "PENDING_ROWS", 2500)
    budget, rng = MemoryBudget(bytes=limit, soft_warn_fraction=1), np.random.default_rng(limit)
    evaluator, given = StreamingEvaluator(None if per_batch else TRUTH, device=device, budget=budget), 0
    ids = FOUND["image_id"][::100]

    def targets(first, end):
        own = {name: column[np.isin(OBJECTS["image_id"], ids[first:end])] for name, column in OBJECTS.items()}
        columns = {"boxes": own["bbox"], "box_format": "xywh", "areas": own["area"], "iscrowd": own["iscrowd"]}
        return Targets(image_ids=own["image_id"], category_ids=own["category_id"], **columns) if per_batch else None

    with contextlib.suppress(OutOfBudget):
        while given < 200:
            end, used = min(200, given + rng.choice([1, 1, 1, 2, 3, 7, 30])), evaluator.memory_used_bytes
            faulty = images(given, end)
            faulty.scores = np.append(faulty.scores[:-1], np.float64("nan"))
            with pytest.raises(InvalidAnnotation, match="finite"):
                evaluator.update(faulty, targets(given, end))
            assert evaluator.memory_used_bytes == used
            evaluator.update(images(given, end, device.put), targets(given, end))
            given = end
            assert evaluator.memory_used_bytes <= limit
            assert evaluator.images_seen == given
    assert given == 200 or 32 * 100 * end > 0.6 * limit
    expected = gpucoco.evaluate(TRUTH, images(0, given), Params(image_ids=ids[:given]))
    assert_same_bits(evaluator.snapshot(image_ids="submitted").stats, expected.stats)


def test_failed_update_does_not_move_the_evaluator(emulated):
    evaluator = StreamingEvaluator(TRUTH)
    evaluator.update(images(0, 2))
    with pytest.raises(InvalidAnnotation, match="already given"):
        evaluator.update(images(1, 3, to_device))
    assert (evaluator.device, evaluator.detections_seen) == ("cpu", 200)
    evaluator.update(images(2, 3, to_device))
    assert evaluator.device == "cuda:0"
    assert_same_summary(evaluator.snapshot(), gpucoco.evaluate(TRUTH, images(0, 3)))


def test_refusal_comes_before_allocation(pool):
    evaluator = StreamingEvaluator(TRUTH, device="cuda", budget=MemoryBudget(bytes=300_000))
    evaluator.update(images(0, 1))
    pool.peak = pool.used
    with pytest.raises(OutOfBudget):
        evaluator.update(images(1, 200))
    assert pool.peak - pool.used <= 1024


@pytest.mark.parametrize("retain_iou", [False, True])
def test_failed_allocations_leave_the_state_intact(pool, monkeypatch, retain_iou):
    monkeypatch.setattr(manager, "PENDING_ROWS", 250)
    evaluator = StreamingEvaluator(TRUTH, Params(retain_iou=retain_iou), device="cuda")
    evaluator.update(images(0, 1))
    evaluator.update(images(1, 2))
    for step in (lambda: evaluator.update(images(2, 5)), evaluator.snapshot):
        for allowed in itertools.count():
            pool.allocations_left = allowed
            try:
                result = step()
                break
            except MemoryError:
                pass
        assert allowed > 10
    pool.allocations_left = None
    assert evaluator.detections_seen == 500
    assert_same_summary(result, gpucoco.evaluate(TRUTH, images(0, 5)))


def test_finalize_gives_the_memory_back(pool):
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    evaluator.update(images(0, 1))
    pool.free_all_blocks()  # CuPy picks among cached blocks by chance, and the constant tables would keep theirs.
    evaluator.snapshot()  # The dataset keeps a few constant tables from now on.
    pool.free_all_blocks()
    empty = pool.used
    evaluator.update(images(1, 200))
    summary = evaluator.finalize()
    assert pool.used <= empty
    assert pool.total_bytes() < 1.2 * empty  # A block stays if a part of it holds prepared ground truth.
    assert_same_summary(summary, gpucoco.evaluate(TRUTH, images(0, 200)))


def test_a_snapshot_gives_its_scratch_back(pool, monkeypatch):
    monkeypatch.setattr("gpucoco.backend.base.KEPT_SCRATCH_BYTES", 1 << 16)
    monkeypatch.setattr(manager, "PENDING_ROWS", 2000)
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    for first in range(0, 200, 10):
        evaluator.update(images(first, first + 10))
    summary = evaluator.snapshot()
    assert pool.total_bytes() < 1.3 * pool.used < pool.peak
    assert_same_summary(summary, gpucoco.evaluate(TRUTH, images(0, 200)))


def test_the_empty_state_keeps_no_block_of_the_last_one(pool):
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    evaluator.update(images(0, 1))
    evaluator.snapshot()
    evaluator.update(images(1, 200))
    pool.allocations_left = 0  # Whatever is allocated now may lie in a large block, which could then not be released.
    evaluator.reset()
    assert pool.used < pool.peak / 2


@pytest.mark.parametrize("per_batch", [False, True])
def test_cost_of_an_update(emulated, per_batch):
    evaluator = StreamingEvaluator(None if per_batch else TRUTH, device="cuda")
    costs = []
    for first, end in ((0, 1), (1, 2), (2, 18), (18, 200)):
        batch = images(first, end, to_device)
        columns = {
            "counts": [100] * (end - first),
            "category_ids": batch.category_ids,
            "boxes": batch.boxes,
            "box_format": "xywh",
        }
        sides = (Detections(**columns, scores=batch.scores), Targets(**columns)) if per_batch else (batch,)
        emulated.counts.clear()
        evaluator.update(*sides)
        costs.append({name: emulated.counts[name] for name in ("launches", "waits", "downloaded")})
    expected = (
        {"launches": 2, "waits": 1, "downloaded": 96} if per_batch else {"launches": 2, "waits": 1, "downloaded": 48}
    )
    assert costs[1:] == [expected] * 3  # the first prepares the ground truth


def test_matching_adds_no_wait_and_a_fixed_number_of_launches(emulated, monkeypatch):
    monkeypatch.setattr(manager, "PENDING_ROWS", 0)
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    costs = []
    for first, end in ((0, 50), (50, 52), (52, 200)):
        emulated.counts.clear()
        evaluator.update(images(first, end, to_device))
        costs.append({name: emulated.counts[name] for name in ("launches", "waits", "downloaded")})
    assert costs[1:] == [{"launches": 12, "waits": 1, "downloaded": 48}] * 2


def test_error_analysis_of_boxes_adds_no_wait(emulated, monkeypatch):
    monkeypatch.setattr(manager, "PENDING_ROWS", 0)
    evaluator = StreamingEvaluator(TRUTH, Params(error_analysis=True), device="cuda")
    evaluator.update(images(0, 1))
    emulated.counts.clear()
    evaluator.update(images(1, 200, to_device))
    assert emulated.counts["waits"] == 1


def test_large_arrays_cross_only_when_read(emulated):
    summary = gpucoco.evaluate(TRUTH, images(0, 200, to_device))
    for_stats = emulated.counts["downloaded"]
    assert for_stats < summary.precision.nbytes / 2 < emulated.counts["downloaded"] - for_stats


def test_a_warm_evaluation_waits_twice_and_uploads_nothing(emulated):
    dataset = gpucoco.Dataset.load(TRUTH)
    batch = images(0, 200, to_device)
    for _ in range(2):
        emulated.counts.clear()
        gpucoco.evaluate(dataset, batch)
    assert (emulated.counts["waits"], emulated.counts["uploads"]) == (2, 0)

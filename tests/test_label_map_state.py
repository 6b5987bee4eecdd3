"""What the evaluators of label maps have from the state manager."""

import copy
import pickle

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidAnnotation, MemoryBudget, PanopticEvaluator, SemanticEvaluator
from tests.device_arrays import to_device
from tests.label_map_scenes import CATEGORIES, panoptic_scene


class Task:
    """Six images for either evaluator."""

    def __init__(self, name):
        self.is_semantic = name == "semantic"
        self.kind, self.first = (SemanticEvaluator, 5) if self.is_semantic else (PanopticEvaluator, CATEGORIES)

    def new(self, **options):
        return self.kind(self.first, **options)

    def feed(self, evaluator, images, put=np.asarray, *, bad=False, ids=None, seed=1):
        sides = [[side[image] for image in images] for side in panoptic_scene(seed)]
        if self.is_semantic:
            sides = [[put(ids % 5 + 9 * bad) for ids, _ in side] for side in sides]
        else:
            sides = [[(put(ids + bad), info) for ids, info in side] for side in sides]
        evaluator.update(*sides, image_ids=ids or [f"im{image}" for image in images])
        return evaluator

    def whole(self):
        return self.feed(self.new(), range(6)).snapshot()


@pytest.fixture(params=["semantic", "panoptic"])
def task(request):
    return Task(request.param)


def assert_same(ours, theirs):
    assert list(ours.image_ids) == list(theirs.image_ids)
    np.testing.assert_equal(dict(ours.counts), dict(theirs.counts))
    np.testing.assert_equal(ours.metrics, theirs.metrics)
    assert np.array_equal(ours.fingerprints, theirs.fingerprints)


@pytest.mark.parametrize("checks", ["immediate", "deferred"])
def test_a_bad_batch_is_left_out_whole(task, device, checks):
    evaluator = task.feed(task.new(checks=checks), [0, 1])
    if checks == "immediate":
        with pytest.raises(InvalidAnnotation, match="image 'im2'"):
            task.feed(evaluator, [2, 3], device.put, bad=True)
    else:
        task.feed(evaluator, [2, 3], device.put, bad=True)
    for images in ([2], [], [3, 4, 5]):
        task.feed(evaluator, images, device.put)
    if checks == "deferred":
        with pytest.raises(InvalidAnnotation, match=r"batch 1 was left out: .*image 'im2'"):
            evaluator.check()
        assert evaluator.batches_left_out == (1,)
    assert evaluator.device == device
    assert_same(evaluator.finalize(), task.whole())
    evaluator.reset()
    assert evaluator.images_seen == 0


@pytest.mark.parametrize(("checks", "waits"), [("immediate", 2), ("deferred", 0)])
def test_an_update_waits_as_often_as_the_manual_says(task, emulated, checks, waits):
    def put(array):
        on_device = to_device(array)
        emulated.counts.clear()
        return on_device

    evaluator = task.feed(task.new(checks=checks), range(6), put)
    assert emulated.counts["waits"] == waits
    assert_same(evaluator.snapshot(), task.whole())


def test_partials_merge_in_the_order_of_their_ranks(task, device):
    shards = [
        task.feed(task.new().with_rank(rank), images, device.put)
        for rank, images in enumerate(([0, 1], [], [2, 3, 4, 5]))
    ]
    partials = [shard.finalize_to_partial() for shard in shards]
    assert_same(task.kind.from_partials(partials[::-1], task.first, device=device).snapshot(), task.whole())
    with pytest.raises(gpucoco.PartialPartitionOverlap):
        task.kind.from_partials(partials[:1] * 2, task.first)


def test_a_repeated_image_is_refused_or_dropped(task):
    with pytest.raises(InvalidAnnotation, match="already given"):
        task.feed(task.feed(task.new(), [0]), [0])
    evaluator = task.feed(task.feed(task.new(duplicates="first"), [0, 1, 1]), [2, 0, 3, 4, 5])
    assert evaluator.duplicates_dropped == 2
    assert_same(evaluator.snapshot(), task.whole())
    other = task.feed(task.new(), [1], ids=["im0"]).snapshot_to_partial()
    with pytest.raises(gpucoco.PartialPartitionOverlap, match="other ground truth"):
        task.kind.from_partials([evaluator.snapshot_to_partial(), other], task.first, duplicates="first")


def test_a_partial_of_another_evaluation_is_refused():
    partial = Task("semantic").feed(SemanticEvaluator(5), [0]).snapshot_to_partial()
    with pytest.raises(gpucoco.PartialParamsMismatch, match="its num_classes is 5, not 4"):
        SemanticEvaluator.from_partials([partial], 4)
    with pytest.raises(gpucoco.PartialFormatMismatch, match="its task is 'semantic'"):
        PanopticEvaluator.from_partials([partial], CATEGORIES)
    with pytest.raises(gpucoco.PartialFormatMismatch, match="its task is 'semantic'"):
        gpucoco.StreamingEvaluator.from_partials(None, None, [partial])


def test_pickles_and_copies_go_on_where_they_were(task, device):
    evaluator = task.feed(task.new(), [0, 1], device.put)
    for twin in (pickle.loads(pickle.dumps(evaluator)), copy.deepcopy(evaluator), evaluator.to("cpu")):
        summary = task.feed(twin, [2, 3, 4, 5]).snapshot()
        assert_same(pickle.loads(pickle.dumps(summary)), task.whole())


def test_the_budget_refuses_a_batch_and_loses_nothing(task):
    used = task.feed(task.new(), [0]).memory_used_bytes
    evaluator = task.feed(task.new(budget=MemoryBudget(used + 150, 1)), [0])
    with pytest.raises(gpucoco.OutOfBudget):
        task.feed(evaluator, [1, 2, 3, 4])
    assert_same(evaluator.snapshot(), task.whole().on_images(["im0"]))


def test_some_images_are_scored_as_if_given_alone(task):
    evaluator = task.feed(task.new(), range(6))
    assert_same(evaluator.snapshot(image_ids=["im4", "im5", "im1"]), task.feed(task.new(), [4, 5, 1]).snapshot())
    with pytest.raises(gpucoco.InvalidConfig, match="'im9', an image that was not given"):
        evaluator.snapshot(image_ids=["im9"])


def test_gathering_without_a_process_group_gives_the_same_kind_of_evaluator(task):
    pytest.importorskip("torch")
    from gpucoco.distributed import gather

    assert_same(gather(task.feed(task.new(), range(6))).snapshot(), task.whole())

"""Any mix of updates, failures, snapshots, round trips and merges ends where one pycocotools run does."""

import contextlib
import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from gpucoco import Dataset, Detections, InvalidAnnotation, MemoryBudget, Params, StreamingEvaluator, Targets
from gpucoco.state import manager
from tests.oracle import assert_matches_reference, reference
from tests.scenes import SCORES, as_dicts, image_ids, on_images, padded, scene

RANKS = st.integers(0, 2)


class Ranks(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.options = {}

    @initialize(
        seed=st.integers(0, 99), scores=st.sampled_from(list(SCORES)), retain=st.booleans(), per_batch=st.booleans()
    )
    def start(self, seed, scores, retain, per_batch):
        self.truth, self.results = scene(seed, scores, images=12, categories=2)
        self.dataset = None if per_batch else Dataset.load(self.truth)
        self.params = Params(
            retain_iou=retain, max_dets=[1, 3, 100], category_ids=[c["id"] for c in self.truth["categories"]]
        )
        self.waiting = image_ids(self.truth)
        self.evaluators, self.given = [self.merged([]) for _ in range(3)], [[], [], []]

    def merged(self, evaluators):
        partials = [evaluator.finalize_to_partial() for evaluator in evaluators]
        return StreamingEvaluator.from_partials(self.dataset, self.params, partials, device=self.device, **self.options)

    def feed(self, rank, ids, results):
        detections, targets = (
            kind.from_dicts(as_dicts(records, ids, self.device.put), ids, box_format="xywh")
            for kind, records in ((Detections, results), (Targets, self.truth["annotations"]))
        )
        self.evaluators[rank].update(detections, None if self.dataset else targets)

    def check(self, rank):
        ids = self.given[rank]
        truth = self.truth if self.dataset else {**self.truth, "annotations": on_images(self.truth["annotations"], ids)}
        results = on_images(self.results, ids)
        assert self.evaluators[rank].detections_seen == len(results)
        assert_matches_reference(self.evaluators[rank].snapshot(), reference(truth, results, self.params))

    @precondition(lambda self: self.waiting)
    @rule(rank=RANKS, count=st.integers(1, 4))
    def update(self, rank, count):
        ids, self.waiting = self.waiting[:count], self.waiting[count:]
        self.feed(rank, ids, self.results)
        self.given[rank] += ids

    @precondition(lambda self: self.waiting)
    @rule(rank=RANKS, repeat=st.booleans())
    def failing_update(self, rank, repeat):
        ids, results = self.waiting[:3], self.results
        if repeat and self.given[rank]:
            ids = [*ids, self.given[rank][0]]
        else:
            results = [*results, {**results[0], "image_id": ids[-1], "score": float("nan")}]
        with pytest.raises(InvalidAnnotation):
            self.feed(rank, ids, results)

    @rule(rank=RANKS)
    def snapshot(self, rank):
        self.check(rank)

    @rule(rank=RANKS)
    def checkpoint(self, rank):
        self.evaluators[rank] = pickle.loads(pickle.dumps(self.evaluators[rank]))

    @rule(rank=RANKS, step=st.integers(1, 2))
    def merge(self, rank, step):
        other = (rank + step) % 3
        self.evaluators[rank] = self.merged([self.evaluators[rank], self.evaluators[other]])
        self.evaluators[other].reset()
        self.given[rank], self.given[other] = self.given[rank] + self.given[other], []

    def teardown(self):
        if hasattr(self, "given"):
            self.merge(0, 1)
            self.merge(0, 2)
            self.check(0)


def test_any_history(device, monkeypatch):
    monkeypatch.setattr(manager, "PENDING_ROWS", 50)
    run_state_machine_as_test(lambda: Ranks(device), settings=settings(max_examples=30, stateful_step_count=20))


class DeferredRanks(Ranks):
    """Bad batches are found late. Batches are padded alike, so most are replayed, and are overwritten at once."""

    WIDTH = 40

    @initialize(seed=st.integers(0, 99), per_batch=st.booleans(), budget=st.sampled_from([None, 400_000]))
    def start(self, seed, per_batch, budget):
        self.truth, results = scene(seed, images=24, categories=2)
        self.results = [record for id in image_ids(self.truth) for record in on_images(results, [id])[: self.WIDTH]]
        self.dataset = None if per_batch else Dataset.load(self.truth)
        self.params = Params(max_dets=[1, 3, 100], category_ids=[c["id"] for c in self.truth["categories"]])
        self.options = {"checks": "deferred", "budget": MemoryBudget(budget, 1.0)}
        self.waiting = image_ids(self.truth)
        self.evaluators, self.given = [self.merged([]) for _ in range(3)], [[], [], []]
        self.unraised = [False] * 3

    def feed(self, rank, ids, results):
        columns = padded(results, ids, self.WIDTH, self.device.put)
        targets = Targets.from_dicts(as_dicts(self.truth["annotations"], ids, self.device.put), ids, box_format="xywh")
        self.evaluators[rank].update(Detections(**columns), None if self.dataset else targets)
        for name in ("scores", "boxes", "category_ids", "counts"):
            columns[name].fill(0)

    def raise_errors(self, rank, call):
        if self.unraised[rank]:
            with pytest.raises(InvalidAnnotation, match="was left out"):
                call(self.evaluators[rank])
        self.unraised[rank] = False

    @precondition(lambda self: self.waiting)
    @rule(rank=RANKS, repeat=st.booleans())
    def failing_update(self, rank, repeat):
        ids, results = self.waiting[:2], self.results
        if repeat and self.given[rank]:
            ids = [ids[0], self.given[rank][0]]
        else:
            results = [{**results[0], "image_id": ids[-1], "score": float("nan")}, *results]
        with contextlib.suppress(
            InvalidAnnotation
        ):  # The host sees some faults at once, and a full budget makes it wait.
            self.feed(rank, ids, results)
            self.unraised[rank] = True

    def check(self, rank):
        self.raise_errors(rank, StreamingEvaluator.snapshot)
        super().check(rank)

    @rule(rank=RANKS)
    def count(self, rank):
        assert self.evaluators[rank].detections_seen == len(on_images(self.results, self.given[rank]))

    @rule(rank=RANKS)
    def checkpoint(self, rank):
        self.raise_errors(rank, pickle.dumps)
        self.evaluators[rank] = pickle.loads(pickle.dumps(self.evaluators[rank])).to(self.device)

    @rule(rank=RANKS, step=st.integers(1, 2))
    def merge(self, rank, step):
        for each in (rank, (rank + step) % 3):
            self.raise_errors(each, StreamingEvaluator.finalize_to_partial)
        Ranks.merge(self, rank, step)


def test_any_history_with_deferred_checks(device):
    run_state_machine_as_test(lambda: DeferredRanks(device), settings=settings(max_examples=30, stateful_step_count=25))

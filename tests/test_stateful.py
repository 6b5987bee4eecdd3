"""Any mix of updates, failures, snapshots, round trips and merges ends where one pycocotools run does."""

import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from gpucoco import Dataset, Detections, InvalidAnnotation, Params, StreamingEvaluator, Targets
from gpucoco.state import manager
from tests.oracle import assert_matches_reference, reference
from tests.scenes import SCORES, as_dicts, image_ids, on_images, scene

RANKS = st.integers(0, 2)


class Ranks(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = device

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
        return StreamingEvaluator.from_partials(self.dataset, self.params, partials, device=self.device)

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

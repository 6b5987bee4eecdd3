"""Curves and sums give the same bits whether a GPU shares each item among a group's lanes or gives it to one thread."""

import numpy as np
import pytest

import gpucoco
from gpucoco import Params, StreamingEvaluator
from gpucoco.backend import backend_for
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.scenes import scene

pytestmark = pytest.mark.kernels

IN_GROUPS = {"finish_few_curves", "sum_few_leaves"}
IN_THREADS = {"finish_curves", "sum_leaves"}


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that the device has been given."""
    backend = backend_for(device)
    names = set()
    launch = backend.launch_packed
    monkeypatch.setattr(backend, "launch_packed", lambda name, *rest: (names.add(name), launch(name, *rest)))
    return names


@pytest.mark.parametrize(("few_items", "expected"), [(0, IN_THREADS), (2**30, IN_GROUPS)], ids=["threads", "groups"])
@pytest.mark.parametrize(("categories", "points"), [(3, 101), (7, 33), (1, 32)])
def test_both_forms_give_the_references_bits(device, launched, monkeypatch, few_items, expected, categories, points):
    monkeypatch.setattr(backend_for(device), "few_items", few_items)
    truth, results = scene(5, categories=categories)
    params = Params(recall_thresholds=np.linspace(0, 1, points))
    summary = gpucoco.evaluate(truth, results, params, device=device)
    assert_matches_reference(summary, reference(truth, results, params))
    assert launched & (IN_GROUPS | IN_THREADS) == expected


def test_a_bootstrap_of_many_draws_gives_each_item_to_a_thread(device, launched):
    """In groups, these two kernels would spend as many instructions as all the rest of the bootstrap."""
    truth, results = scene(5, categories=4)

    def draws(device):
        models = [StreamingEvaluator(truth, device=device) for _ in range(2)]
        for model, found in zip(models, (results, results[::2]), strict=True):
            model.update(found)
        return gpucoco.compare(*models, 400).draws["AP"]

    assert_same_bits(draws(device), draws("cpu"))
    assert launched >= IN_THREADS

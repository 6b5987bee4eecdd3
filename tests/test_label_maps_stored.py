"""The partials and pickles of label maps that a release wrote still open. Never write them again.

Each holds the first three images of label-maps.json, which has a prediction and a target for each image.
"""

import json

import numpy as np
import pytest

from gpucoco import PanopticEvaluator, SemanticEvaluator
from tests.test_label_map_state import assert_same
from tests.test_partials import STORED
from tests.test_pickles import ONLY_RESTORE, names_in, stored

INPUTS = json.loads((STORED / "label-maps.json").read_text())
GIVEN, REST = range(3), range(3, 5)
KINDS = {
    "semantic": (SemanticEvaluator, 5, {"ignore_label": 4, "reduce_zero_label": True, "class_names": [*"abcde"]}),
    "panoptic": (PanopticEvaluator, INPUTS["categories"], {}),
    "boundary-pq": (PanopticEvaluator, INPUTS["categories"], {"boundary": True, "parity": "strict"}),
}


def maps(images):
    """[2, B, H, W]: the predictions' ids and the targets'."""
    return np.array([[ids for ids, _ in INPUTS["images"][image]] for image in images]).swapaxes(0, 1)


def feed(evaluator, images):
    sides = maps(images) % 5
    if isinstance(evaluator, PanopticEvaluator):
        sides = zip(*([(np.array(ids), info) for ids, info in INPUTS["images"][each]] for each in images), strict=True)
    evaluator.update(*map(list, sides), image_ids=[f"im{image}" for image in images])
    return evaluator


def fresh(name, images):
    kind, first, options = KINDS[name]
    return feed(kind(first, **options).with_rank(2), images)


@pytest.mark.parametrize("name", KINDS)
def test_partials_of_version_1_go_on(device, name):
    kind, first, options = KINDS[name]
    merged = kind.from_partials([(STORED / f"v1-{name}.partial").read_bytes()], first, device=device, **options)
    assert_same(feed(merged, REST).snapshot(), fresh(name, [*GIVEN, *REST]).snapshot())


@pytest.mark.parametrize("name", KINDS)
def test_stored_evaluators_go_on(device, name):
    evaluator, expected = stored(2, name).to(device), fresh(name, [*GIVEN, *REST])
    assert (evaluator.rank_id, evaluator.settings) == (2, expected.settings)
    assert_same(feed(evaluator, REST).snapshot(), expected.snapshot())
    assert names_in(evaluator) == ONLY_RESTORE


@pytest.mark.parametrize("name", ["semantic", "panoptic"])
def test_stored_summaries_are_whole(name):
    summary, expected = stored(2, f"{name}-summary"), fresh(name, GIVEN).snapshot()
    assert_same(summary, expected)
    assert (summary.per_class, summary.worst_images()) == (expected.per_class, expected.worst_images())
    assert names_in(summary) == ONLY_RESTORE


def torch_metric(name):
    torchmetrics = pytest.importorskip("torchmetrics")
    if name == "jaccard":
        return torchmetrics.classification.MulticlassJaccardIndex(5, "none")
    return torchmetrics.detection.PanopticQuality({0, 1, 2}, {3, 4}, return_per_class=True)


def feed_torch(metric, name, images):
    labels = pytest.importorskip("torch").from_numpy(maps(images))
    metric.update(*(labels % 5 if name == "jaccard" else labels[..., None] % labels.new_tensor([5, 7])))
    return metric


@pytest.mark.parametrize("name", ["jaccard", "panoptic-quality"])
def test_stored_torch_metrics_go_on(name):
    expected = feed_torch(torch_metric(name), name, [*GIVEN, *REST]).compute()
    metric = feed_torch(stored(2, name), name, REST)
    assert metric.compute().tolist() == expected.tolist()
    assert expected.any()
    assert names_in(metric) == ONLY_RESTORE

"""An image is dropped as a repeat only where a sampler's padding explains it."""

import re
from pathlib import Path

import numpy as np
import pytest

from gpucoco import Detections, InvalidAnnotation, Params, PartialPartitionOverlap, StreamingEvaluator, Targets
from gpucoco.data import padding
from tests.oracle import assert_matches_reference, reference
from tests.scenes import as_detections, as_dicts, image_ids, on_images, scene

TRUTH, RESULTS = scene(5, "distinct", images=24)
IDS = sorted(image_ids(TRUTH))
PARAMS = Params(category_ids=[category["id"] for category in TRUTH["categories"]])


def sides(ids, named=None, truth_named=None, objects=TRUTH["annotations"], results=RESULTS):
    return (
        Detections.from_dicts(as_dicts(results, ids), named or ids, box_format="xywh"),
        Targets.from_dicts(as_dicts(objects, ids), truth_named or named or ids, box_format="xywh"),
    )


def partial(dataset, rank, *arguments, **options):
    evaluator = StreamingEvaluator(dataset, PARAMS)
    detections, targets = sides(*arguments, **options)
    evaluator.update(detections, None if dataset else targets)
    return evaluator.snapshot_to_partial(rank)


def gathered(dataset, *partials):
    return StreamingEvaluator.from_partials(dataset, PARAMS, partials, duplicates="first", only_padding=True)


@pytest.mark.parametrize("dataset", [TRUTH, None], ids=["dataset", "per batch"])
def test_padding_and_unsharded_ranks_are_dropped(dataset):
    jittered = [
        result | {"score": result["score"] * (0.99 if result["image_id"] in IDS[:3] else 1)} for result in RESULTS
    ]
    padded = partial(dataset, 0, IDS[:12]), partial(dataset, 1, IDS[12:] + IDS[:3], results=jittered)
    for partials in (padded, [partial(dataset, rank, IDS) for rank in range(3)]):
        assert_matches_reference(gathered(dataset, *partials).snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.parametrize(("dataset", "cause"), [(TRUTH, "other detections"), (None, "other ground truth")])
def test_ranks_that_number_their_own_images_are_refused(dataset, cause):
    with pytest.raises(PartialPartitionOverlap, match=f"{cause}.*unique across the ranks"):
        gathered(dataset, partial(dataset, 0, IDS[:12]), partial(dataset, 1, IDS[12:], IDS[:12]))


def test_an_update_with_other_ground_truth_is_no_repeat(device):
    evaluator = StreamingEvaluator(None, PARAMS, device=device, duplicates="first")
    evaluator.update(*sides(IDS[:12]))
    with pytest.raises(InvalidAnnotation, match="already given with other ground truth"):
        evaluator.update(*sides(IDS[12:], IDS[:12]))
    evaluator.update(*sides(IDS[10:]))
    assert evaluator.duplicates_dropped == 2
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.parametrize("spell", [str, "{:05}".format, float])
@pytest.mark.parametrize("flat", [False, True])
def test_ids_spelt_two_ways_are_one_image(device, spell, flat):
    evaluator = StreamingEvaluator(None, PARAMS, device=device)
    for ids in (IDS[:12], IDS[12:]):
        detections, targets = sides(ids, list(map(spell, ids)), ids)
        if flat:
            detections = as_detections(on_images(RESULTS, ids))
            detections.image_ids = list(map(spell, detections.image_ids.tolist()))
            targets.image_ids = np.repeat(ids, targets.counts)
            targets.counts = None
        evaluator.update(detections, targets)
    assert set(evaluator.grid_meta.image_id_to_index) <= set(IDS)
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.parametrize("use_cats", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_negative_labels_tie_as_in_a_file(device, use_cats, seed):
    truth, results = scene(seed, images=20, objects=10)
    order = sorted(category["id"] for category in truth["categories"])
    objects, results = (
        [r | {"category_id": order.index(r["category_id"]) - 3} for r in side]
        for side in (truth["annotations"], results)
    )
    truth |= {"annotations": objects, "categories": [{"id": id} for id in range(-3, 2)]}
    evaluator = StreamingEvaluator(None, Params(use_cats=use_cats), device=device)
    evaluator.update(*sides(image_ids(truth), objects=objects, results=results))
    assert_matches_reference(evaluator.snapshot(), reference(truth, results, Params(use_cats=use_cats)))


def test_a_coco_evaluator_drops_only_padding():
    pytest.importorskip("torch")
    from gpucoco.torch import CocoEvaluator
    from tests.torch_scenes import predictions

    def fed(*batches):
        evaluator = CocoEvaluator(TRUTH, ["bbox"])
        for ids in batches:
            evaluator.update(predictions(RESULTS, ids))
        evaluator.accumulate()
        return evaluator

    evaluator = fed(IDS[:20], IDS[20:] + IDS[:2], IDS[2:3])
    assert evaluator.stats_as_dict == fed(IDS).stats_as_dict
    with pytest.raises(InvalidAnnotation, match=r"already been scored. Call cleanup"):
        evaluator.update(predictions(RESULTS, IDS[:1]))
    with pytest.raises(InvalidAnnotation, match="new images follow a repeated one"):
        fed(IDS[:10], IDS[9:20], IDS[20:])
    with pytest.raises(InvalidAnnotation, match="24 of the 48 images given are repeats"):
        fed(IDS, IDS)


def test_the_rule_for_padding_has_one_home(monkeypatch):
    """Once that one function finds no padding, neither does a merge, nor `CocoEvaluator`, nor the metric's group."""
    pytest.importorskip("torch")
    from gpucoco.errors import WarnOnce
    from gpucoco.group import EvaluatorGroup
    from gpucoco.torch import CocoEvaluator
    from tests.torch_scenes import predictions

    partials = partial(TRUTH, 0, IDS[:12]), partial(TRUTH, 1, IDS[12:] + IDS[:1], results=on_images(RESULTS, IDS[1:]))
    group = EvaluatorGroup({"bbox": StreamingEvaluator()}, WarnOnce(), [[(0,), (1,)], [(2,), (0,)]])
    evaluator = CocoEvaluator(TRUTH, ["bbox"])
    for ids in (IDS, IDS[:1]):
        evaluator.update(predictions(RESULTS, ids))

    with monkeypatch.context() as patched:
        patched.setattr(padding, "could_be_padding", lambda *counts, **options: False)
        with pytest.raises(PartialPartitionOverlap, match="padding"):
            gathered(TRUTH, *partials)
        with pytest.raises(InvalidAnnotation, match="padding"):
            evaluator.accumulate()
        assert len(group.scored_images()) == 4
    assert gathered(TRUTH, *partials).duplicates_dropped == 1
    evaluator.accumulate()
    assert len(group.scored_images()) == 3

    home = Path(padding.__file__)
    sources = home.parents[1].rglob("*.py")
    assert [file for file in sources if re.search(r"def \w*(be|is|are)_padding", file.read_text("utf-8"))] == [home]

"""Slices and the bootstrap: both score other multisets of the images from the stored matches."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator, synthetic
from gpucoco.backend import backend_for
from tests.analysis_scenes import ROUTES, as_batch, fed
from tests.mask_scenes import mask_scene
from tests.oracle import assert_matches_reference, assert_same_bits, assert_same_summary, reference
from tests.scenes import image_ids, on_images, scene
from tests.test_keypoints import figures
from tests.test_lvis import federated

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("route", ROUTES)
def test_slices_equal_fresh_runs(device, route):
    truth, results = scene(4, images=12)
    ids = image_ids(truth)
    slices = {"first": ids[:7], "overlapping": ids[5:] + ids[5:6], 3: ids[3:4]}
    summaries = fed(truth, results, route=route, device=device).slice_by(slices)
    assert list(summaries) == list(slices)
    for name, chosen in slices.items():
        assert_matches_reference(summaries[name], reference(truth, results, Params(image_ids=chosen)))


def test_slices_by_a_field():
    truth, results = scene(4)
    ids = image_ids(truth)
    for image, weather in zip(truth["images"], ["rain", "sun", ["rain", "fog"], "sun", None, []], strict=False):
        image |= {"weather": weather, "camera": {"make": "x"}}
    evaluator = fed(truth, results)
    expected = {"rain": [ids[0], ids[2]], "sun": [ids[1], ids[3]], "fog": [ids[2]], None: ids[4:]}
    summaries = evaluator.slice_by("weather")
    assert summaries.keys() == expected.keys()
    for name, chosen in expected.items():
        assert_same_summary(summaries[name], gpucoco.evaluate(truth, results, Params(image_ids=chosen)))
    assert evaluator.slice_by("weather", image_ids=ids[:2]).keys() == {"rain", "sun"}
    for slices, message in (("season", "no image"), ("camera", "slice by a"), ({"a": [-5]}, "-5"), (ids, "takes")):
        with pytest.raises(InvalidConfig, match=message):
            evaluator.slice_by(slices)
    with pytest.raises(InvalidConfig, match="without a dataset"):
        fed(truth, results, route="per batch").slice_by("weather")


def test_the_memory_of_slices_grows_with_their_images():
    def bytes_held(images):
        truth, _, results = generated(images, categories=1)
        evaluator = fed(truth, results, device="cpu")
        ids = evaluator.dataset.image_ids
        evaluator.snapshot()
        tracemalloc.start()
        slices = evaluator.slice_by({first: ids[first : first + 5] for first in range(0, images, 5)})
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(slices) == images // 5
        return held

    assert bytes_held(400) < 5 * bytes_held(100)


@pytest.mark.parametrize("route", ROUTES)
def test_small_slices_equal_snapshots_of_their_images(device, route):
    truth, results = scene(3, images=30)
    ids = image_ids(truth)
    evaluator = fed(truth, results, route=route, device=device)
    wanted = {first: ids[first::10] for first in range(4)}
    for name, summary in evaluator.slice_by(wanted, image_ids=ids[1:]).items():
        assert_same_summary(summary, evaluator.snapshot(image_ids=set(wanted[name]) - {ids[0]}))


def without_ties(results, seed):
    scores = np.random.default_rng(seed).permutation(len(results)) / len(results)
    return [result | {"score": score} for result, score in zip(results, scores.tolist(), strict=True)]


def drawn_datasets(truth, results, seed, draws):
    """The documented draws, with each copy of an image under an id of its own."""
    rng, images = np.random.default_rng(seed), sorted(truth["images"], key=lambda image: image["id"])
    for _ in range(draws):
        drawn = list(enumerate(images[place] for place in rng.integers(len(images), size=len(images))))

        def copies(records, drawn=drawn):
            return [record | {"image_id": new} for new, image in drawn for record in on_images(records, [image["id"]])]

        annotations = [record | {"id": number + 1} for number, record in enumerate(copies(truth["annotations"]))]
        yield (
            truth | {"images": [image | {"id": new} for new, image in drawn], "annotations": annotations},
            copies(results),
        )


def draw_of(comparison, draw, side, names):
    return np.nan_to_num([comparison.draws[name][draw, side] for name in names], nan=-1)


@pytest.mark.parametrize(
    ("make", "params"),
    [
        (lambda seed: scene(seed, images=14, categories=12, objects=12, detections=24), Params()),
        (scene, Params(use_cats=False, max_dets=[2, 100, 100])),
        (scene, Params(max_dets=[1, 100, 300], iou_thresholds=np.linspace(0, 1, 21), recall_thresholds=[0, 0, 0.4, 1])),
        (mask_scene, Params(iou_type="segm")),
        (figures, Params(iou_type="keypoints")),
    ],
    ids=["boxes", "no categories", "other grid", "masks", "keypoints"],
)
def test_a_draw_equals_the_reference_on_repeated_images(device, make, params):
    truth, results = make(5)
    models = without_ties(results, 0), without_ties(results[::2], 1)
    comparison = gpucoco.compare(*(fed(truth, model, params, device=device) for model in models), 2, seed=7)
    for side, model in enumerate(models):
        for draw, repeated in enumerate(drawn_datasets(truth, model, 7, 2)):
            names = [figure.name for figure in comparison.a.figures]
            assert_same_bits(draw_of(comparison, draw, side, names), reference(*repeated, params).stats)


@pytest.mark.parametrize(
    ("make", "params", "parity"),
    [
        (federated, Params(max_dets=[15]), "corrected"),
        (scene, Params(max_dets=[1, 2, 3, 50], area_ranges={"odd": (600, 2000), "all": (0, 1e10)}), "corrected"),
        (scene, Params(recall_thresholds=[0.5, 0.9, 0.1, 0.3], max_dets=[1, 2, 3]), "strict"),
        (scene, Params(recall_thresholds=[0.5, 0.9, 0.1, 0.3], iou_thresholds=[0.6]), "corrected"),
    ],
    ids=["lvis", "further figures", "strict", "unsorted recall points"],
)
def test_draws_and_class_intervals_equal_fresh_runs(device, make, params, parity):
    truth, results = make(6)
    models = without_ties(results, 0), without_ties(results, 1)
    evaluators = [fed(truth, model, params, parity=parity, device=device) for model in models]
    comparison = gpucoco.compare(*evaluators, 5, confidence=0.8)
    class_ap = np.empty((2, 5, len(truth["categories"])))
    for side, model in enumerate(models):
        for draw, repeated in enumerate(drawn_datasets(truth, model, 0, 5)):
            summary, tables = fed(*repeated, params, parity=parity).snapshot_with_tables()
            assert_same_bits(draw_of(comparison, draw, side, summary.metrics), list(summary.metrics.values()))
            class_ap[side, draw] = tables.per_class["ap"].to_numpy()
    a, b = (evaluator.snapshot_with_tables()[1].per_class.to_pylist() for evaluator in evaluators)
    present = [place for place, row in enumerate(a) if row["n_gt"]]
    for place, row in zip(present, comparison.per_class.to_pylist(), strict=True):
        gains = class_ap[1, :, place] - class_ap[0, :, place]
        assert (row["category_id"], row["a"], row["b"]) == (a[place]["category_id"], a[place]["ap"], b[place]["ap"])
        np.testing.assert_allclose([row["ci_lo"], row["ci_hi"]], np.nanquantile(gains, [0.1, 0.9]), atol=1e-12)


def generated(images=60, categories=20):
    shape = synthetic.Shape(images, categories, 7.3, 30, score_decimals=2)
    truth, results = synthetic.generate(shape)
    worse = results | {"bbox": results["bbox"] * np.float32([1, 1, 1.2, 1])}
    return synthetic.as_annotation_file(shape, truth, results), *map(synthetic.as_detections, (worse, results))


def test_a_seed_gives_one_result_on_every_device_and_in_any_batches(device, monkeypatch):
    truth, *models = generated()
    expected = gpucoco.compare(*(fed(truth, model, device="cpu") for model in models), 20, seed=3)
    monkeypatch.setattr(type(backend_for(device)), "bootstrap_bytes", 0)
    a, b = (fed(truth, model, device=device) for model in models)
    ours = gpucoco.compare(a.snapshot_with_cells()[1], b, 20, seed=3)
    assert (ours.metrics, ours.per_class) == (expected.metrics, expected.per_class)
    assert_same_bits(list(ours.draws.values()), list(expected.draws.values()))

    row, gains = ours.metrics.to_pylist()[0], np.diff(ours.draws["AP"]).ravel()
    assert (row["a"], row["b"]) == (a.snapshot().stats[0], b.snapshot().stats[0])
    assert 0 < row["ci_lo"] < row["difference"] == row["b"] - row["a"] < row["ci_hi"]
    assert [row["ci_lo"], row["ci_hi"], row["b_better"]] == pytest.approx([*np.percentile(gains, [2.5, 97.5]), 1])
    assert str(ours).splitlines()[1].endswith("*")
    assert gpucoco.compare(a, b, 2, seed=4).draws["AP"].tolist() != ours.draws["AP"][:2].tolist()


@pytest.mark.parametrize("length", [1, 4, 64])
def test_long_runs_of_false_positives_and_objects_are_summed_in_pieces(device, monkeypatch, length):
    truth, *models = generated(images=30, categories=3)
    expected = gpucoco.compare(*(fed(truth, model, device="cpu") for model in models), 10)
    monkeypatch.setattr(backend_for(device), "chunk_rows", length)
    ours = gpucoco.compare(*(fed(truth, model, device=device) for model in models), 10)
    assert_same_bits(list(ours.draws.values()), list(expected.draws.values()))


def test_draws_stay_on_the_gpu(emulated):
    truth, *models = generated(images=20, categories=5)
    evaluators, costs = [fed(truth, model, device="cuda:0") for model in models], []
    for draws in (8, 8, 208):
        emulated.counts.clear()
        gpucoco.compare(*evaluators, draws)
        costs.append(emulated.counts.copy())
    assert costs[2] - costs[1] == {
        "downloaded": 200 * 2 * 8 * (12 + 5),
        "uploaded": 200 * 2 * 4 * 20,
    }


def test_comparing_mid_stream_and_per_batch(device):
    truth, results = scene(8, "distinct", images=12)
    ids, other = image_ids(truth)[:7], without_ties(results, 0)
    models = results, [other[0] | {"category_id": -1}, *other[1:]]
    expected = gpucoco.compare(*(fed(truth, m, Params(image_ids=ids), unknown_categories="ignore") for m in models), 6)
    with_dataset = [StreamingEvaluator(truth, device=device, unknown_categories="ignore") for _ in models]
    per_batch = [StreamingEvaluator(device=device) for _ in models]
    for model, listed, unlisted in zip(models, with_dataset, per_batch, strict=True):
        listed.update(on_images(model, ids), image_ids=ids)
        unlisted.update(*as_batch(truth, model, ids))
    for ours in (gpucoco.compare(*with_dataset, 6, image_ids="submitted"), gpucoco.compare(*per_batch, 6)):
        assert ours.metrics == expected.metrics
        assert ours.per_class.drop_columns("category_name") == expected.per_class.drop_columns("category_name")


def test_compare_refuses_what_is_not_paired():
    truth, results = scene(8)
    base, fewer = fed(truth, results), truth | {"annotations": truth["annotations"][1:]}
    for other, options, message in (
        (base.snapshot(), {}, "not Summary"),
        (fed(truth, results, Params(max_dets=[5])), {}, "parameters"),
        (fed(fewer, results), {}, "ground truth"),
        (fed(truth, []), {"image_ids": "submitted"}, "images"),
        (base, {"n_bootstrap": 0}, "n_bootstrap"),
        (base, {"seed": -1}, "seed"),
        (base, {"confidence": 95}, "confidence"),
    ):
        with pytest.raises(InvalidConfig, match=message):
            gpucoco.compare(base, other, **options)
    same = fed(truth, results, dataclasses.replace(base.params, retain_iou=True, error_analysis=True))
    assert set(gpucoco.compare(base, same, 4).metrics["b_better"].to_pylist()) == {0.5}

"""Panoptic quality. Cityscapes' copy of panopticapi is the oracle."""

import json

import numpy as np
import pytest

import gpucoco
from gpucoco import InvalidAnnotation, PanopticEvaluator, Segments
from tests.conftest import SHARED
from tests.label_map_scenes import (
    CATEGORIES,
    boundary_matches,
    colours,
    panoptic_image,
    panoptic_scene,
    with_stuff_fused,
    write_panoptic,
)

pytestmark = pytest.mark.kernels


def scored(predictions, targets, categories=CATEGORIES, **options):
    evaluator = PanopticEvaluator(categories, **options)
    evaluator.update(predictions, targets)
    return evaluator.snapshot()


def on(device, side, convert=np.asarray):
    return [(device.put(convert(ids)), info) for ids, info in side]


def assert_figures(summary, expected):
    for group, suffix in (("All", ""), ("Things", "_things"), ("Stuff", "_stuff")):
        ours = {name: summary.metrics[name.upper() + suffix] for name in ("pq", "sq", "rq")}
        assert ours | {"n": summary.groups[group].sum()} == expected[group]


def assert_as_reference(summary, folder, predictions, targets):
    oracle = pytest.importorskip("cityscapesscripts.evaluation.evalPanopticSemanticLabeling")
    annotations = write_panoptic(folder, predictions, targets)
    categories = {each["id"]: each for each in CATEGORIES}
    stat = oracle.pq_compute_single_core(0, [*zip(*annotations, strict=True)], folder / "gt", folder / "dt", categories)
    for ours, theirs in (("tp", "tp"), ("fp", "fp"), ("fn", "fn"), ("iou_sum", "iou")):
        assert summary.classes[ours].tolist() == [getattr(stat[id], theirs) for id in categories]
    assert_figures(summary, oracle.average_pq(stat, categories))


@pytest.mark.parametrize("seed", range(8))
def test_strict_parity_has_the_bits_of_panopticapi(device, tmp_path, seed):
    predictions, targets = panoptic_scene(seed)
    if seed % 2:  # Stale areas, and an id that is not listed.
        targets = [(ids, [each | {"area": each["area"] + 1} for each in info[1:]]) for ids, info in targets]
    sides = on(device, predictions, colours if seed % 4 < 2 else np.int32), on(device, targets)
    summary = scored(*sides, parity="strict", checks="deferred" if seed > 3 else "immediate")
    assert_as_reference(summary, tmp_path, predictions, targets)
    from_files = gpucoco.evaluate_panoptic(tmp_path / "gt.json", tmp_path / "dt.json", parity="strict")
    assert from_files.metrics == summary.metrics


def test_thousands_of_segments(device, tmp_path):
    predictions, targets = ([side] for side in panoptic_image(np.random.default_rng(0), (200, 240), squares=4))
    summary = scored(on(device, predictions), on(device, targets), parity="strict")
    assert len(targets[0][1]) == 3000
    assert_as_reference(summary, tmp_path, predictions, targets)


@pytest.mark.parametrize("reference", ["panopticapi", "boundary"])
@pytest.mark.parametrize("parity", ["corrected", "strict"])
def test_coco_gives_the_references_figures(reference, parity):
    folder = SHARED / "label_maps" / "coco_panoptic_2"
    if not folder.is_dir():
        pytest.skip("the public data is not at ../shared/label_maps")
    expected = json.loads((folder / "expect.json").read_text())[reference]
    options = {"boundary": reference == "boundary", "parity": parity}
    summary = gpucoco.evaluate_panoptic(folder / "gt.json", folder / "dt.json", **options)
    assert_figures(summary, expected)
    rows = [row | {"iou": row["iou_sum"]} for row in summary.per_class.to_pylist() if row["pq"] is not None]
    assert len(rows) == len(expected["per_class"])
    for row in rows:
        assert expected["per_class"][str(row["category_id"])].items() <= row.items()


@pytest.mark.parametrize(("seed", "ratio"), [(0, 0.02), (1, 0.05), (4, 0.005), (3, 0.05)])
def test_boundary_pq_takes_the_smaller_of_two_ious(device, seed, ratio):
    predictions, targets = panoptic_scene(seed)
    counts = scored(on(device, predictions), on(device, targets), boundary=True, dilation_ratio=ratio).counts
    ours = zip(*(counts[name][counts["outcome"] == 0].tolist() for name in ("target", "predicted", "iou")), strict=True)
    expected = [match for pair in zip(predictions, targets, strict=True) for match in boundary_matches(*pair, ratio)]
    assert expected
    assert list(ours) == expected


@pytest.mark.parametrize("ratio", [0.03, 0.13, 0.15])
def test_a_rim_may_be_wider_than_a_warp(device, ratio):
    true, found = np.ones((2, 100, 257), np.int32)
    true[:, 160:], found[:, 159:], found[:3] = 2, 2, 0
    info = [{"id": id, "category_id": 7, "iscrowd": 0} for id in (1, 2)]
    summary = scored(on(device, [(found, info)]), on(device, [(true, info)]), boundary=True, dilation_ratio=ratio)
    expected = [iou for _, _, iou in boundary_matches((found, info), (true, info), ratio)]
    assert expected
    assert summary.counts["iou"][summary.counts["outcome"] == 0].tolist() == expected


def test_the_default_parity_mends_a_stale_area_and_counts_every_crowd():
    ids = np.ones((1, 10), int)
    stale = [(ids, [{"id": 1, "category_id": 7}])], [(ids, [{"id": 1, "category_id": 7, "area": 1}])]
    assert [scored(*stale, parity=parity).metrics["PQ"] for parity in ("strict", "corrected")] == [10, 1]
    crowds = [(np.array([[1] * 5 + [2] * 5]), [{"id": id, "category_id": 7, "iscrowd": 1} for id in (1, 2)])]
    false = [scored(stale[0], crowds, parity=parity).classes["fp"].sum() for parity in ("strict", "corrected")]
    assert false == [1, 0]
    assert np.isnan(scored(*stale).metrics["PQ_stuff"])


@pytest.mark.parametrize("form", ["detectron2", "mmdetection", "cityscapes", "transformers", "contiguous"])
def test_each_frameworks_output_gives_the_same_figures(device, form):
    predictions, targets = panoptic_scene(9)
    category_ids = [each["id"] for each in CATEGORIES]
    maps, lists = [], []
    for ids, info in predictions:
        coded = np.full(ids.shape, {"mmdetection": len(CATEGORIES), "cityscapes": 255, "contiguous": 0}.get(form, -1))
        lists.append([])
        for number, segment in enumerate(info, 1):
            label = category_ids.index(segment["category_id"])
            codes = {"detectron2": 1000 * label + number, "mmdetection": label + 1000 * number}
            coded[ids == segment["id"]] = (codes | {"cityscapes": 1000 * (label + 1) + number}).get(form, number)
            lists[-1] += [{"id": number, "label_id": label}] * 2 if form == "transformers" else []
            lists[-1] += [{"id": number, "category_id": label}] if form == "contiguous" else []
        is_float = form == "transformers" and not info
        maps.append(device.put(coded[None] if form == "mmdetection" else coded.astype("f4" if is_float else "i4")))
    if form == "transformers":
        outputs = [{"segmentation": ids, "segments_info": info} for ids, info in zip(maps, lists, strict=True)]
        given = Segments.from_outputs(outputs, label_map=category_ids)
    elif form == "contiguous":
        given = Segments(maps, lists, label_map=category_ids)
    else:
        given = Segments(maps, encoding=form, label_map=dict(enumerate(category_ids, form == "cityscapes")))
    assert scored(given, on(device, targets)).metrics == scored(predictions, targets).metrics


@pytest.mark.parametrize("parity", ["corrected", "strict"])
@pytest.mark.parametrize("seed", [0, 2, 3])
def test_fused_stuff_is_scored_as_if_it_had_one_id(seed, parity):
    sides = panoptic_scene(seed)
    expected = scored(*([with_stuff_fused(*image) for image in side] for side in sides), parity=parity)
    fused = [Segments.from_outputs(side, fuse_stuff=True) for side in sides]
    np.testing.assert_equal(dict(scored(*fused, parity=parity).counts), dict(expected.counts))
    assert expected.metrics["PQ_stuff"] != scored(*sides, parity=parity).metrics["PQ_stuff"]
    with pytest.raises(gpucoco.InvalidConfig, match="fuse_stuff"):
        scored(*fused, boundary=True)


def test_a_bare_thing_of_cityscapes_is_a_crowd():
    truth = Segments([np.array([[26, 26, 26001, 7, 7, 3]])], encoding="cityscapes")
    found = Segments([np.array([[26002, 26002, 26003, 7, 7, 7]])], encoding="cityscapes")
    summary = scored(found, truth, {7: False, 26: True})
    assert summary.classes["tp"].tolist() == [1, 1]
    assert summary.metrics["PQ"] == 1


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ([], "pixels of id 4, which its segments_info does not list"),
        ([{"id": 4, "category_id": 7}, {"id": 5, "category_id": 7}], "lists id 5, which no pixel has"),
        ([{"id": 4, "category_id": 1}], "segment 4 has label 1, which is not a known category.*label_map"),
        ([{"id": 4, "category_id": 7}, {"id": 4, "category_id": 3}], "two segments are listed with the id 4"),
        ([{"id": 4, "label_id": 7, "was_fused": False}] * 2, "transformers reuses ids.*fuse_stuff=True"),
        ([{"id": 4}], "each with a numeric id and a category_id"),
        ([{"id": 4.5, "category_id": 7}], "must be whole"),
    ],
)
def test_bad_segments_are_refused(info, message):
    ids = np.array([[0, 4]])
    with pytest.raises(InvalidAnnotation, match=f"predictions: image 0 of the batch: .*{message}"):
        scored([(ids, info)], [(ids, [])])


def test_ground_truth_whose_ids_are_not_its_pixels_is_refused():
    ids = np.array([[0, 4]])
    with pytest.raises(InvalidAnnotation, match=r"targets: .*belong together"):
        scored([(0 * ids, [])], [(ids, [{"id": 5, "category_id": 7}])])

"""The partial format: its errors in their order, damage, and the stored sample of each released version."""

import json
import os
import random
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pytest
import xxhash

import gpucoco
from gpucoco import Detections, Params, PartialFormatMismatch, StreamingEvaluator, Targets
from gpucoco.state.partial.format import FRAME, VERSION
from tests.oracle import assert_matches_reference, reference
from tests.scenes import as_dicts, image_ids, on_images, reaching, scene

TRUTH, RESULTS = scene(5, images=6, categories=2, detections=8)
IDS = image_ids(TRUTH)
STORED = Path(__file__).parent / "stored_partials"


def partial(ids=IDS, rank=None, truth=TRUTH, params=None, **options):
    evaluator = StreamingEvaluator(truth, params, **options)
    detections = Detections.from_dicts(as_dicts(RESULTS, ids), ids, box_format="xywh")
    targets = Targets.from_dicts(as_dicts(TRUTH["annotations"], ids), box_format="xywh")
    evaluator.update(detections, None if truth else targets)
    return evaluator.snapshot_to_partial(rank)


def merge(*partials, truth=TRUTH, params=None, **options):
    return StreamingEvaluator.from_partials(truth, params, partials, **options)


def test_bytes_depend_on_neither_device_nor_batching(device):
    evaluator = StreamingEvaluator(TRUTH, device=device)
    for id in IDS:
        evaluator.update(on_images(RESULTS, [id]), image_ids=[id])
        evaluator.snapshot()
    assert (
        evaluator.snapshot_to_partial()
        == partial(device="cpu")
        == merge(partial(), device=device).finalize_to_partial()
    )


def test_mismatches_are_found_in_their_order():
    other_truth = {**TRUTH, "annotations": TRUTH["annotations"][1:]}
    faults = [
        (gpucoco.PartialPartitionOverlap, f"image {IDS[0]} .* rank 0 and rank 1", partial(IDS[:1], 1, parity="strict")),
        (gpucoco.PartialRankCollision, "repeats rank id 0", partial([], 0, parity="strict")),
        (
            gpucoco.PartialParamsMismatch,
            "parameters",
            partial([], 2, params=Params(iou_thresholds=[0.5]), parity="strict"),
        ),
        (gpucoco.PartialDatasetMismatch, "ground truth", partial([], 3, truth=other_truth, parity="strict")),
        (PartialFormatMismatch, "parity", partial([], 4)),
    ]
    partials = [partial(IDS, 0, parity="strict")]
    for error, message, faulty in faults:
        partials.append(faulty)
        with pytest.raises(error, match=message):
            merge(*partials, parity="strict")
    with pytest.raises(gpucoco.PartialRankCollision, match="no rank id"):
        merge(partial(parity="strict"), parity="strict")


@pytest.mark.parametrize(
    "options",
    [{"params": Params(retain_iou=True)}, {"params": Params(area_ranges=[(0, 5)])}, {"truth": None}],
    ids=["retain_iou", "areas", "no dataset"],
)
def test_other_kinds_of_evaluation(options):
    with pytest.raises(PartialFormatMismatch):
        merge(partial(**options))


def test_hashes_cover_what_changes_a_figure_and_no_more():
    cosmetic = {
        "images": [{**image, "file_name": "x.png"} for image in TRUTH["images"][::-1]],
        "categories": [{"id": category["id"]} for category in TRUTH["categories"]],
        "annotations": [{**a, "id": a["id"] + 5} for a in sorted(TRUTH["annotations"], key=lambda a: a["image_id"])],
    }
    assert merge(partial(), truth=cosmetic, params=Params(max_dets=[100, 10, 1], dilation_ratio=0.5)).detections_seen
    with pytest.raises(gpucoco.PartialDatasetMismatch):
        merge(partial(), truth={**TRUTH, "annotations": TRUTH["annotations"][::-1]})


@pytest.mark.parametrize("truth", [TRUTH, None], ids=["dataset", "per batch"])
def test_duplicates_first_keeps_the_lowest_rank(device, truth):
    params = Params(retain_iou=True, category_ids=[category["id"] for category in TRUTH["categories"]])
    later = StreamingEvaluator(truth, params).with_rank(1)
    ids = IDS[2:]
    detections = [{} if id in IDS[:4] else entry for id, entry in zip(ids, as_dicts(RESULTS, ids), strict=True)]
    targets = None if truth else Targets.from_dicts(as_dicts(TRUTH["annotations"], ids), box_format="xywh")
    later.update(Detections.from_dicts(detections, ids, box_format="xywh"), targets)
    partials = later.snapshot_to_partial(), partial(IDS[:4], 0, truth, params), partial(IDS[1:], 2, truth, params)
    merged = merge(*partials, truth=truth, params=params, duplicates="first", device=device)
    assert (merged.duplicates_dropped, merged.detections_seen) == (7, len(RESULTS))
    assert_matches_reference(merged.snapshot(), reference(TRUTH, RESULTS))


def test_every_truncation_and_changed_byte():
    dataset, whole = gpucoco.Dataset.load(TRUTH), partial(IDS[:2])
    for place in range(len(whole)):
        changed = whole[:place] + bytes([whole[place] ^ (1 << place % 8)]) + whole[place + 1 :]
        for damaged in (whole[:place], changed):
            with pytest.raises(PartialFormatMismatch):
                merge(damaged, truth=dataset)


def resealed(whole, edit):
    document = msgspec.msgpack.decode(whole[FRAME.size :])
    edit(document)
    body = msgspec.msgpack.encode(document)
    return FRAME.pack(*FRAME.unpack_from(whole)[:2], xxhash.xxh3_64_intdigest(body)) + body


@pytest.mark.parametrize(
    ("path", "dtype", "value"),
    [
        ("images", "i4", 2**31 - 1),
        ("images", "i4", -1),
        ("tables.detections.counts", "i8", 2**62),
        ("tables.detections.counts", "i8", -1),
        ("tables.ious.counts", "i8", 2**40),
        ("tables.detections.columns.category", "i4", 3),
        ("tables.detections.columns.category", "i4", -1),
        ("tables.detections.columns.rank", "i4", -5),
        ("tables.detections.columns.size", "u2", 9),
        ("tables.detections.columns.score", "f8", np.nan),
        ("tables.detections.columns.ignored", "u1", 255),
        ("tables.detections.columns.pairs", "i4", 2**30),
        ("tables.detections.columns.partner", "i4", 2**30),
        ("tables.ious.columns.iou", "f8", np.inf),
        ("tables.detections.columns.diagnosis", "u1", 6),
        ("tables.detections.columns.diagnosis", "u1", 13),
        ("tables.detections.columns.blamed_category", "i4", -1),
        ("tables.detections.columns.paired_category", "i4", 3),
        ("tables.detections.columns.finder_score", "f8", 0.5),
        ("tables.detections.columns.finder_score", None, b""),
        ("header.error_analysis", None, False),
        ("tables.detections.columns.rank", None, b""),
        ("tables.detections.columns.matched", None, b"123"),
        ("tables.detections.columns", None, {}),
        ("header.lanes", None, 2**31 - 1),
        ("header.size_classes", None, 60_000),
        ("header.rank_id", None, -1),
        ("image_ids", None, b"[1]"),
    ],
)
def test_out_of_range_contents_under_a_valid_checksum(path, dtype, value):
    def edit(node):
        *parents, leaf = path.split(".")
        for name in parents:
            node = node[name]
        node[leaf] = (
            value if dtype is None else node[leaf][: -np.dtype(dtype).itemsize] + np.array(value, dtype).tobytes()
        )

    params = Params(retain_iou=True, error_analysis=True)
    assert merge(resealed(partial(params=params), lambda document: None), params=params).detections_seen
    with pytest.raises(PartialFormatMismatch):
        merge(resealed(partial(params=params), edit), params=params)


@pytest.mark.kernels
@pytest.mark.parametrize("truth", [TRUTH, None], ids=["dataset", "per batch"])
def test_resealed_damage_is_refused_or_harmless(truth):
    """Random bytes of the columns change under a valid checksum. What opens must go through every reader in bounds."""
    params = Params(retain_iou=True, error_analysis=True, max_dets=[1, 2, 4])
    dataset, whole, outcomes = truth and gpucoco.Dataset.load(truth), partial(truth=truth, params=params), set()
    for seed in range(int(os.environ.get("GPUCOCO_FUZZ_SEEDS", 300))):
        rng = random.Random(seed)

        def edit(document, rng=rng):
            for _ in range(rng.choice([1, 1, 2, 6])):
                table = rng.choice(list(document["tables"].values()))
                node, name = rng.choice([(table, "counts"), *((table["columns"], n) for n in table["columns"])])
                node[name] = data = bytearray(node[name])
                place = rng.randrange(len(data)) & rng.choice([-1, -4])
                data[place] = rng.choice([0, 1, 2, 3, 127, 255, data[place] ^ 1 << rng.randrange(8)])

        try:
            merged = merge(resealed(whole, edit), truth=dataset, params=params)
        except PartialFormatMismatch:
            outcomes.add("refused")
            continue
        outcomes.add("opened")
        assert merged.snapshot().precision.shape[:2] == (10, 101)
        merged.snapshot_with_tables(), merged.error_types(), merged.confusion_matrix(), merged.operating_points()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gpucoco.EvalWarning)  # The damage may have made a finder's score NaN.
            merged.error_types(min_score=0.5)
        gpucoco.compare(merged, merged, n_bootstrap=2), dict(merged.retained_ious)
        assert merge(merged.snapshot_to_partial(), truth=dataset, params=params).detections_seen == len(RESULTS)
    assert outcomes == {"refused", "opened"}


STORED_SETTINGS = {
    "boxes": {},
    "boxes-per-batch": {},
    "boxes-analysed": {"retain_iou": True, "error_analysis": True},
    "boxes-analysed-per-batch": {"retain_iou": True, "error_analysis": True},
    "masks": {"iou_type": "segm"},
    "keypoints": {"iou_type": "keypoints", "sigmas": [0.1, 0.2]},
}


def opened(version, name, device):
    """The release that introduced each version wrote its files. Never write them again."""
    inputs = json.loads((STORED / "inputs.json").read_text())
    truth, params = None if name.endswith("per-batch") else inputs["truth"], Params(**STORED_SETTINGS[name])
    merged = merge((STORED / f"v{version}-{name}.partial").read_bytes(), truth=truth, params=params, device=device)
    return inputs, truth, params, merged


@pytest.mark.parametrize("name", STORED_SETTINGS)
def test_partials_of_version_1_still_open(device, name):
    inputs, truth, params, merged = opened(1, name, device)
    assert merged.detections_seen == len(inputs["results"])
    assert_matches_reference(merged.snapshot(), reference(inputs["truth"], inputs["results"], params))
    if params.retain_iou:
        fresh = StreamingEvaluator(inputs["truth"], params)
        fresh.update(inputs["results"])
        assert merged.error_types().counts == fresh.error_types().counts
        assert merged.retained_ious.keys() == fresh.retained_ious.keys()
        with pytest.warns(gpucoco.EvalWarning, match="did not record"):
            merged.error_types(min_score=0.1)
        again = merge(merged.snapshot_to_partial(), truth=truth, params=params, device=device)
        assert again.error_types() == merged.error_types()


@pytest.mark.parametrize(
    ("version", "name"), [(2, "boxes-analysed"), (2, "boxes-analysed-per-batch"), (3, "boxes-analysed-per-batch")]
)
def test_partials_of_later_versions_still_open(device, version, name):
    inputs, _, params, merged = opened(version, name, device)
    assert_matches_reference(merged.snapshot(), reference(inputs["truth"], inputs["results"], params))
    for low in {result["score"] for result in inputs["results"]}:
        fresh = StreamingEvaluator(inputs["truth"], params)
        fresh.update(reaching(inputs["results"], low))
        assert merged.error_types(min_score=low).counts == fresh.error_types().counts


def test_partials_of_version_3_still_open(device):
    inputs, _, params, merged = opened(3, "boxes-analysed-per-batch", device)
    assert_matches_reference(merged.snapshot(), reference(inputs["truth"], inputs["results"], params))
    with merged._open_matches() as matches:
        boxes = matches.backend.download(matches.ground_truth["box"]).tolist()
    assert sorted(boxes) == sorted(each["bbox"] for each in inputs["truth"]["annotations"])


def test_a_partial_has_the_oldest_version_that_holds_it_and_a_later_one_is_refused():
    whole = partial()
    magic, version, checksum = FRAME.unpack_from(whole)
    assert (version, FRAME.unpack_from(partial(params=Params(error_analysis=True)))[1]) == (1, 2)
    assert FRAME.unpack_from(StreamingEvaluator(None, Params(retain_iou=True)).snapshot_to_partial())[1] == 3
    with pytest.raises(PartialFormatMismatch, match=f"format version {VERSION + 1}"):
        merge(FRAME.pack(magic, VERSION + 1, checksum) + whole[FRAME.size :])

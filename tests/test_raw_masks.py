"""Small masks and prototypes become the masks that the frameworks' own post-processing gives."""

import contextlib
import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, Frame, InvalidAnnotation, MemoryBudget, Params, StreamingEvaluator, Targets
from gpucoco.backend import backend_for
from gpucoco.geometry.masks import resampled
from tests.device_arrays import no_wait_for_own_work, to_device
from tests.mask_scenes import as_rle
from tests.raw_masks import assert_thresholded, awkward_boxes, blobs, decoded, enlarged, records, sampled, torch
from tests.test_interruptions import interrupted

pytestmark = pytest.mark.kernels
FRACTIONS = Frame("stretch", (1, 1))
SEEDS = range(12)
ROWS = 5


def one_image(put, size, **columns):
    rows = len(columns.get("masks", columns.get("coefficients")))
    columns = {"scores": np.linspace(0.9, 0.1, rows), "category_ids": np.ones(rows, np.int64)} | columns
    columns = {name: put(value) if isinstance(value, np.ndarray) else value for name, value in columns.items()}
    return Detections(image_ids=[1], counts=[rows], image_sizes=[size], box_format="xyxy", **columns)


@pytest.fixture
def masks_of(device, tmp_path):
    """On a GPU, the records must also be the CPU's."""

    def run(size, **columns):
        found = records(tmp_path, one_image(device.put, size, **columns))
        assert device == "cpu" or found == records(tmp_path, one_image(np.asarray, size, **columns))
        return decoded(found)

    return run


def sizes(seed):
    """The generator, the nodes' shape and the image's. Either may be the larger, and a side may be 1."""
    rng = np.random.default_rng(seed)
    nodes, size = (tuple(rng.choice([1, 2, 7, 28, 33, 65, 97, 160], 2).tolist()) for _ in range(2))
    return rng, nodes, size


@pytest.mark.parametrize("seed", SEEDS)
def test_logits_that_cover_the_input(masks_of, seed):
    rng, nodes, size = sizes(seed)
    logits = blobs(rng, ROWS, *nodes, noise=seed % 3)
    threshold = [0, 0.3, -1][seed % 3]
    masks = masks_of(size, masks=logits, mask_threshold=threshold, frame=FRACTIONS)
    assert_thresholded(masks, enlarged(logits, size), threshold)


@pytest.mark.parametrize("seed", SEEDS)
def test_letterboxed_and_padded_inputs(masks_of, seed):
    rng, nodes, size = sizes(seed)
    kind = ["letterbox", "pad"][seed % 2]
    logits = blobs(rng, ROWS, *nodes)
    scale = min(96 / size[0], 128 / size[1])
    left, top = (np.array([128, 96]) / scale - size[::-1]) / 2 * (kind == "letterbox")
    covered = np.tile([-left, -top, 128 / scale - left, 96 / scale - top], (ROWS, 1))
    masks = masks_of(size, masks=logits, mask_threshold=0, frame=Frame(kind, (96, 128)))
    assert_thresholded(masks, sampled(logits.astype(float), covered, size, "border"), 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_that_cover_their_boxes(masks_of, seed):
    rng, nodes, size = sizes(seed)
    probabilities = 1 / (1 + np.exp(-blobs(rng, ROWS, *nodes, noise=seed % 2)))
    boxes = awkward_boxes(rng, ROWS, size)
    masks = masks_of(size, masks=probabilities, boxes=boxes, mask_extent="box")
    assert_thresholded(masks, sampled(probabilities, boxes, size), 0.5, rounding=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_torchvisions_pasting(masks_of, seed):
    roi_heads = pytest.importorskip("torchvision.models.detection.roi_heads")
    rng, nodes, size = sizes(seed)
    probabilities = 1 / (1 + np.exp(-blobs(rng, ROWS, 1, nodes[0], nodes[0], noise=seed % 2)))
    boxes = np.clip(awkward_boxes(rng, ROWS, size), 0, np.float32([*size[::-1]] * 2))  # Its models clip them too.
    pasted = roi_heads.paste_masks_in_image(torch.tensor(probabilities), torch.tensor(boxes), size)[:, 0].numpy()
    masks = masks_of(size, masks=probabilities, boxes=boxes, mask_extent="rounded box")
    assert_thresholded(masks, np.where(pasted == 0, -1, pasted), 0.5)


@pytest.mark.parametrize("seed", SEEDS)
def test_prototypes_as_ultralytics_combines_them(masks_of, seed):
    ops = pytest.importorskip("ultralytics.utils.ops")
    rng, nodes, size = sizes(seed)
    prototypes, boxes = blobs(rng, 7, *nodes, noise=seed % 2), awkward_boxes(rng, 60, size)
    coefficients = rng.normal(size=(60, 7)).astype(np.float32)
    values = torch.tensor(enlarged(np.tensordot(coefficients, prototypes, 1), size))
    in_box = ops.crop_mask(torch.ones_like(values), torch.tensor(boxes)).bool()
    masks = masks_of(size, prototypes=prototypes, coefficients=coefficients, boxes=boxes)
    assert not masks[~in_box].any()
    assert_thresholded(masks, torch.where(in_box, values, -1).numpy(), 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, np.uint8, np.bool_])
def test_any_dtype_and_strides(device, tmp_path, dtype):
    logits = blobs(np.random.default_rng(0), ROWS, 20, 70) * 10
    given = (logits > 0 if dtype in (np.uint8, np.bool_) else logits).astype(dtype)
    threshold = None if dtype in (np.uint8, np.bool_) else 0
    expected = enlarged(given.astype(float), (57, 131))
    turned = device.put(np.ascontiguousarray(given.T[::-1])).T[:, :, ::-1]
    for masks in (device.put(given), turned):
        batch = dataclasses.replace(one_image(device.put, (57, 131), masks=given), masks=masks, frame=FRACTIONS)
        batch.mask_threshold = threshold
        assert_thresholded(decoded(records(tmp_path, batch)), expected, 0.5 if threshold is None else 0, 1e-12)


def test_bfloat16(tmp_path):
    logits = torch.tensor(blobs(np.random.default_rng(0), ROWS, 20, 30)).bfloat16()
    batch = one_image(np.asarray, (57, 131), masks=logits, mask_threshold=0, frame=FRACTIONS)
    assert_thresholded(decoded(records(tmp_path, batch)), enlarged(logits.double(), (57, 131)), 0, 1e-12)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_mask2formers_score(device, tmp_path, kind):
    logits = blobs(np.random.default_rng(0), ROWS, 24, 24)
    logits[-1] = -3
    given, threshold = (logits, 0) if kind == "logits" else (1 / (1 + np.exp(-logits)), 0.5)
    options = {"masks": given, "mask_threshold": threshold, "frame": FRACTIONS, "rescore_by": kind}
    found = records(tmp_path, one_image(device.put, (75, 101), **options))
    values = enlarged(given.astype(float), (75, 101))
    probabilities, is_set = 1 / (1 + np.exp(-values)) if kind == "logits" else values, values > threshold
    expected = np.linspace(0.9, 0.1, ROWS) * (probabilities * is_set).sum((1, 2)) / (is_set.sum((1, 2)) + 1e-6)
    np.testing.assert_allclose([record["score"] for record in found], expected, rtol=1e-7)
    assert found == records(tmp_path, one_image(np.asarray, (75, 101), **options))


SIZES = np.array([[40, 60], [71, 33], [50, 50], [64, 90]])
COUNTS = np.array([4, 0, 2, 3])
FORMS = ["logits", "rescored", "box", "prototypes"]


def scene(form, seed=0):
    """Padded columns [4, 4, ...] in a letterbox of 64 x 64, and the options that go with them."""
    rng = np.random.default_rng(seed)
    corner = rng.uniform(5, 25, (4, 4, 2))
    columns = {"scores": rng.random((4, 4)), "category_ids": rng.integers(1, 3, (4, 4))}
    columns["boxes"] = np.concatenate([corner, corner + rng.uniform(15, 35, (4, 4, 2))], axis=2)
    options = {"frame": Frame("letterbox", (64, 64)), "box_format": "xyxy", "mask_threshold": 0}
    if form == "prototypes":
        return columns | {"coefficients": rng.normal(size=(4, 4, 3))}, options | {
            "prototypes": blobs(rng, 4, 3, 16, 16)
        }
    options |= {"box": {"mask_extent": "box"}, "rescored": {"rescore_by": "logits"}}.get(form, {})
    return columns | {"masks": blobs(rng, 4, 4, 16, 16)}, options


def laid_out(layout, columns, options, put, first_image=0, **more):
    ids = np.arange(4) + first_image
    valid = np.arange(4) < COUNTS[:, None]
    options = options | more
    if layout == "dicts":
        dicts = [{name: put(column[i, :n]) for name, column in columns.items()} for i, n in enumerate(COUNTS)]
        for i, entry in enumerate(dicts):
            entry["labels"] = entry.pop("category_ids")
            entry |= {"prototypes": put(options["prototypes"][i])} if "prototypes" in options else {}
        return Detections.from_dicts(dicts, ids, **{name: options[name] for name in options if name != "prototypes"})
    if layout == "flat":
        ids = ids.repeat(COUNTS)
        options |= {name: options[name].repeat(COUNTS, 0) for name in ("prototypes", "image_sizes") if name in options}
    elif layout == "valid":
        options["valid"] = put(valid)
    else:
        options["counts"] = COUNTS
    options |= {"prototypes": put(options["prototypes"])} if "prototypes" in options else {}
    is_padded = layout in ("padded", "valid")
    return Detections(image_ids=ids, **{n: put(c if is_padded else c[valid]) for n, c in columns.items()}, **options)


def dataset_near(found, images=4):
    """Each GT is a detection's mask, moved by a pixel or two."""
    annotations = []
    for id, record in enumerate(found, 1):
        mask = np.roll(decoded([record])[0], id % 3, axis=1)
        labels = {name: record[name] for name in ("image_id", "category_id", "bbox")}
        annotations.append({"id": id, **labels, "segmentation": as_rle(mask), "area": int(mask.sum())})
    listed = [{"id": id, "height": int(SIZES[id % 4, 0]), "width": int(SIZES[id % 4, 1])} for id in range(images)]
    return {"images": listed, "categories": [{"id": 1}, {"id": 2}], "annotations": annotations}


@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
@pytest.mark.parametrize("form", FORMS)
def test_every_layout_scores_as_its_export(device, tmp_path, form, iou_type):
    columns, options = scene(form)
    found = records(tmp_path, laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES))
    dataset, params = dataset_near(found), Params(iou_type=iou_type)
    expected = StreamingEvaluator(dataset, params, device="cpu")
    expected.update([{name: record[name] for name in record if name != "bbox"} for record in found])
    assert 0 < expected.snapshot().stats[0] < 1
    for layout in ("flat", "ragged", "padded", "valid", "dicts"):
        for sizes_given in ({}, {"image_sizes": SIZES}):
            evaluator = StreamingEvaluator(dataset, dataclasses.replace(params, detection_area="mask"), device=device)
            evaluator.update(laid_out(layout, columns, options, device.put, **sizes_given))
            for name in ("precision", "scores"):
                np.testing.assert_array_equal(getattr(evaluator.snapshot(), name), getattr(expected.snapshot(), name))
    assert records(tmp_path, laid_out("padded", columns, options, device.put), dataset=dataset) == found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
def test_deferred_updates_give_the_same_figures(device, tmp_path, form, iou_type):
    scenes = [scene(form, seed) for seed in range(4)]
    on_host = [laid_out("ragged", *each, np.asarray, 4 * n, image_sizes=SIZES) for n, each in enumerate(scenes)]
    dataset = dataset_near(records(tmp_path, on_host), images=16)
    results = []
    for checks in ("immediate", "deferred"):
        evaluator = StreamingEvaluator(dataset, Params(iou_type=iou_type), device=device, checks=checks)
        for number, (columns, options) in enumerate(scenes):
            batch = laid_out("padded", {n: c.copy() for n, c in columns.items()}, options, device.put, 4 * number)
            evaluator.update(batch)
            if device == "cpu":  # A caller may reuse its arrays.
                for name in columns:
                    getattr(batch, name)[...] = 0
        results.append(evaluator.snapshot().precision)
    np.testing.assert_array_equal(*results)
    assert results[0].max() > 0


def test_targets_take_a_frame_and_lend_their_sizes(device, tmp_path):
    columns, options = scene("logits")
    found = records(tmp_path, laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES))
    columns |= {"masks": np.roll(columns["masks"], 1, axis=3)}
    detections = laid_out("padded", columns, options, device.put)
    annotations = [{"id": id, **record} for id, record in enumerate(found, 1)]
    dataset = dataset_near(found) | {"annotations": [{n: a[n] for n in a if n != "score"} for a in annotations]}
    expected = StreamingEvaluator(dataset, Params(iou_type="segm"), device=device)
    expected.update(detections)
    truth = {name: device.put(column) for name, column in scene("logits")[0].items() if name != "scores"}
    evaluator = StreamingEvaluator(None, Params(iou_type="segm"), device=device)
    evaluator.update(detections, Targets(image_ids=range(4), counts=COUNTS, image_sizes=SIZES, **truth, **options))
    assert 0 < evaluator.snapshot().stats[0] < 1
    np.testing.assert_array_equal(evaluator.snapshot().stats, expected.snapshot().stats)


def spoiled(array, *index):
    array = array.copy()
    array[index] = np.nan
    return array


BAD = {
    "NaN in a mask": ("logits", lambda c, o: c.update(masks=spoiled(c["masks"], 2, 1, 5, 5)), "2.*masks.*NaN"),
    "NaN in a box": ("box", lambda c, o: c.update(boxes=spoiled(c["boxes"], 3, 1, 0)), "3.*boxes"),
    "no boxes": ("box", lambda c, o: c.pop("boxes"), "boxes"),
    "NaN in a coefficient": (
        "prototypes",
        lambda c, o: c.update(coefficients=spoiled(c["coefficients"], 2, 0, 1)),
        "2.*coefficients",
    ),
    "NaN in a prototype": (
        "prototypes",
        lambda c, o: o.update(prototypes=spoiled(o["prototypes"], 3, 1)),
        "3.*prototypes",
    ),
    "too few channels": ("prototypes", lambda c, o: o.update(prototypes=o["prototypes"][:, :2]), "2 channels"),
    "too few images": ("prototypes", lambda c, o: o.update(prototypes=o["prototypes"][:3]), "3 entries"),
    "an empty image": ("logits", lambda c, o: o.update(image_sizes=SIZES * [[1], [1], [0], [1]]), "2.*image_sizes"),
    "a vast image": ("logits", lambda c, o: o.update(image_sizes=SIZES * 10**6), "size"),
    "another size": ("logits", lambda c, o: o.update(image_sizes=SIZES + 1), r"\[41, 61\]"),
    "another size without a frame": (
        "prototypes",
        lambda c, o: o.update(image_sizes=SIZES + 1, frame=None),
        r"image_sizes gives \[41, 61\]",
    ),
    "too few sizes": ("logits", lambda c, o: o.update(image_sizes=SIZES[:3]), "image_sizes has shape"),
    "too few rectangles": (
        "logits",
        lambda c, o: o.update(frame=Frame("pad", (64, 64), [[0, 0, 9, 9]])),
        "1 rectangles",
    ),
}


@pytest.mark.parametrize("checks", ["immediate", "deferred"])
@pytest.mark.parametrize("fault", BAD)
def test_bad_input_is_named_and_loses_nothing(device, tmp_path, fault, checks):
    form, spoil, message = BAD[fault]
    dataset = dataset_near(records(tmp_path, laid_out("ragged", *scene(form), np.asarray, image_sizes=SIZES)), 8)
    columns, options = scene(form)
    spoil(columns, options)
    evaluator, expected = (
        StreamingEvaluator(dataset, Params(iou_type="segm"), device=device, checks=checks) for _ in range(2)
    )
    for each in (evaluator, expected):
        each.update(laid_out("padded", *scene(form, 1), device.put, 4))
    with pytest.raises(InvalidAnnotation, match=message):  # noqa: PT012
        evaluator.update(laid_out("padded", columns, options, device.put))
        evaluator.check()
    for each in (evaluator, expected):
        each.update(laid_out("padded", *scene(form), device.put))
    np.testing.assert_array_equal(evaluator.snapshot().precision, expected.snapshot().precision)


def test_a_missing_image_size_is_named(device, tmp_path):
    with pytest.raises(InvalidAnnotation, match=r"image.*image_sizes"):
        records(tmp_path, laid_out("padded", *scene("logits"), device.put))


def test_a_padded_list_may_lack_only_the_masks_of_padding(device):
    columns, options = scene("rescored")
    batch = laid_out("padded", columns, options, device.put, image_sizes=SIZES)
    evaluator = StreamingEvaluator(dataset_near([]), Params(iou_type="segm"), device=device)
    for kept, record in ((0, 0), (2, 2)):
        batch.masks = [device.put(masks[:kept]) for masks in columns["masks"]]
        with pytest.raises(InvalidAnnotation, match=f"image 0 of the batch, record {record}: masks is missing"):
            evaluator.update(batch)
    report = evaluator.update(dataclasses.replace(batch, masks=[masks[:0] for masks in batch.masks], counts=[0] * 4))
    assert (report.n_detections_accepted, report.n_images_in_batch) == (0, 4)


@pytest.mark.parametrize(
    ("key", "images", "message"),
    [("prototypes", [2], "image 2 of the batch has no prototypes"), ("coefficients", range(4), "coefficients must")],
)
def test_dicts_that_lack_half_of_a_mask(tmp_path, key, images, message):
    preds, options = as_preds("prototypes")
    for image in images:
        del preds[image][key]
    with pytest.raises(InvalidAnnotation, match=message):
        records(tmp_path, Detections.from_dicts(preds, range(4), box_format="xyxy", image_sizes=SIZES, **options))


@pytest.mark.parametrize(("form", "threshold"), [("logits", 0), ("logits", 127), ("prototypes", None)])
def test_only_probabilities_are_averaged_as_such(form, threshold):
    with pytest.raises(InvalidAnnotation, match='rescore_by="logits"'):
        laid_out("padded", *scene(form), np.asarray, rescore_by="probabilities", mask_threshold=threshold)


def test_prototypes_in_several_pieces(device, tmp_path, monkeypatch):
    found = records(tmp_path, laid_out("ragged", *scene("prototypes"), np.asarray, image_sizes=SIZES))
    expected = StreamingEvaluator(dataset_near(found), Params(iou_type="segm"), device="cpu")
    expected.update(laid_out("ragged", *scene("prototypes"), np.asarray))
    monkeypatch.setattr(resampled, "_COMBINED_BYTES", 3 * 8 * 16 * 16)
    monkeypatch.setattr(backend_for(device), "tiles_at_once", 2)
    for layout, checks in itertools.product(("valid", "dicts"), ("immediate", "deferred")):
        evaluator = StreamingEvaluator(expected.dataset, expected.params, device=device, checks=checks)
        evaluator.update(laid_out(layout, *scene("prototypes"), device.put))
        np.testing.assert_array_equal(evaluator.snapshot().precision, expected.snapshot().precision)


@pytest.mark.parametrize("per_batch", [False, True])
@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
@pytest.mark.parametrize("form", FORMS)
def test_a_deferred_update_waits_only_for_earlier_work(emulated, tmp_path, form, iou_type, per_batch):
    """The caller also overwrites its arrays as soon as each update returns."""
    scenes = [scene(form, seed) for seed in range(4)]
    truth, options = scene("logits")
    del truth["scores"]

    def batch(number, put):
        detections = laid_out("padded", *scenes[number], put, 4 * number, image_sizes=SIZES)
        columns = {name: put(column) for name, column in truth.items()}
        return detections, Targets(image_ids=detections.image_ids, counts=COUNTS, **columns, **options)

    dataset = None if per_batch else dataset_near(records(tmp_path, [batch(n, np.asarray)[0] for n in range(4)]), 16)
    expected = StreamingEvaluator(dataset, Params(iou_type=iou_type), device="cpu")
    evaluator = StreamingEvaluator(dataset, Params(iou_type=iou_type), device="cuda", checks="deferred")
    for number in range(4):
        expected.update(*batch(number, np.asarray)[: 1 + per_batch])
        sides = batch(number, to_device)[: 1 + per_batch]
        with no_wait_for_own_work(emulated) if number else contextlib.nullcontext():  # The first prepares the GTs.
            evaluator.update(*sides)
        for column in (getattr(side, name) for side in sides for name in side.COLUMNS):
            if column is not None:
                column.fill(0)
    assert evaluator.snapshot_to_partial() == expected.snapshot_to_partial()


@pytest.mark.filterwarnings("ignore:the evaluator holds")
@pytest.mark.parametrize("form", FORMS)
def test_deferred_masks_keep_to_the_budget(cuda, tmp_path, form):
    def batches(put):
        return [laid_out("padded", *scene(form, n), put, 4 * n, image_sizes=SIZES) for n in range(6)]

    dataset, params = dataset_near(records(tmp_path, batches(np.asarray)), 24), Params(iou_type="boundary")
    expected = StreamingEvaluator(dataset, params, device=cuda)
    for batch in batches(cuda.put):
        expected.update(batch)
    for spare in (8_000, 20_000, 40_000):
        budget = MemoryBudget(expected.memory_used_bytes + spare)
        evaluator = StreamingEvaluator(dataset, params, device=cuda, checks="deferred", budget=budget)
        for batch in batches(cuda.put):
            evaluator.update(batch)
            assert evaluator.memory_used_bytes <= budget.bytes
        assert evaluator.snapshot_to_partial() == expected.snapshot_to_partial()


def as_preds(form):
    """The scene as the torch classes take it, and its options."""
    columns, options = scene(form)
    columns["labels"] = columns.pop("category_ids")
    preds = [{name: torch.tensor(column[i, :n]) for name, column in columns.items()} for i, n in enumerate(COUNTS)]
    for entry, prototypes in zip(preds, options.pop("prototypes", []), strict=False):
        entry["prototypes"] = torch.tensor(prototypes)
    del options["box_format"]
    return preds, options


@pytest.mark.parametrize("form", FORMS)
def test_both_torch_classes(tmp_path, form):
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision

    columns, options = scene(form)
    found = records(tmp_path, laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES))
    dataset = dataset_near(found)
    preds, options = as_preds(form)
    expected = gpucoco.evaluate(dataset, found, Params(iou_type="segm")).stats

    if form == "prototypes":  # They may also come as the model gave them, in one tensor.
        evaluator = CocoEvaluator(dataset, ["segm"])
        rows = {id: {key: entry[key] for key in entry if key != "prototypes"} for id, entry in enumerate(preds)}
        evaluator.update(rows, prototypes=torch.stack([entry["prototypes"] for entry in preds]), **options)
        evaluator.accumulate()
        evaluator.summarize()
        np.testing.assert_array_equal(evaluator.coco_eval["segm"].stats[:3], expected[:3])

    evaluator = CocoEvaluator(dataset, ["bbox", "segm"])
    evaluator.update(dict(enumerate(preds)), **options)
    evaluator.accumulate()
    evaluator.summarize()
    np.testing.assert_array_equal(evaluator.coco_eval["segm"].stats[:3], expected[:3])
    np.testing.assert_array_equal(evaluator.coco_eval["bbox"].stats, gpucoco.evaluate(dataset, found).stats)

    target = []
    for image, size in enumerate(SIZES):
        own = [annotation for annotation in dataset["annotations"] if annotation["image_id"] == image]
        masks = torch.tensor(decoded(own)) if own else torch.zeros((0, *size), dtype=torch.bool)
        target.append({"masks": masks, "labels": torch.tensor([a["category_id"] for a in own], dtype=torch.int64)})
    metric = MeanAveragePrecision(iou_type="segm", rec_thresholds=np.linspace(0, 1, 101).tolist())
    metric.update(preds, target, **options)
    assert metric.compute()["map_50"] == np.float32(expected[1])


def test_logits_are_never_cut_at_a_half_unasked(tmp_path):
    from gpucoco.torch import CocoEvaluator

    columns, options = scene("rescored")
    found = records(tmp_path, laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES))
    unasked = laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES, mask_threshold=None)
    assert records(tmp_path, unasked) == found
    preds, options = as_preds("logits")
    with pytest.raises(InvalidAnnotation, match="mask_threshold"):
        CocoEvaluator(dataset_near(found), ["segm"]).update(dict(enumerate(preds)), frame=options["frame"])


def test_the_metric_finds_each_images_size_apart():
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import MeanAveragePrecision

    def score(target):
        metric = MeanAveragePrecision(iou_type="segm", iou_thresholds=[0.1])
        metric.update(preds, target, **options)
        return metric.compute()["map"]

    preds, options = as_preds("logits")
    target = [
        {"masks": torch.ones((n, *size), dtype=torch.bool), "labels": torch.ones(n, dtype=torch.int64)}
        for n, size in zip([1, 0, 0, 1], SIZES, strict=True)
    ]
    expected = score(target)
    assert expected > 0
    target[1] = {"labels": target[1]["labels"]}
    assert score(target) == expected
    target[2] = dict(target[1])
    with pytest.raises(InvalidAnnotation, match=r"image 2 .* image_size"):
        score(target)
    target[2]["image_size"] = SIZES[2]
    assert score(target) == expected
    options["target_frame"] = FRACTIONS  # The targets' masks then say nothing of the size.
    target[0]["image_size"] = SIZES[0]
    with pytest.raises(InvalidAnnotation, match=r"image 3 .* image_size$"):
        score(target)
    preds[3]["image_size"] = SIZES[3]
    assert score(target) == expected


@pytest.mark.filterwarnings("ignore:.*copied to the host")
@pytest.mark.parametrize("form", FORMS)
def test_tensors_that_the_kernels_cannot_reach(tmp_path, form):
    from gpucoco.torch import CocoEvaluator
    from tests.accelerator_tensors import pretending

    columns, options = scene(form)
    dataset = dataset_near(records(tmp_path, laid_out("ragged", columns, options, np.asarray, image_sizes=SIZES)))
    preds, options = as_preds(form)

    def stats(preds):
        evaluator = CocoEvaluator(dataset, ["segm"])
        evaluator.update(dict(enumerate(preds)), **options)
        evaluator.accumulate()
        evaluator.summarize()
        return evaluator.coco_eval["segm"].stats

    preds = [entry | {"image_size": torch.tensor(size)} for entry, size in zip(preds, SIZES, strict=True)]
    expected = stats(preds)
    with pretending("xpu") as accelerator:
        np.testing.assert_array_equal(stats(accelerator.put(preds)), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("form", "iou_type"), [("rescored", "boundary"), ("prototypes", "segm")])
def test_deferred_masks_outlive_ctrl_c_and_pickling(device, tmp_path, form, iou_type):
    def batches(put):
        return [laid_out("padded", *scene(form, n), put, 4 * n, image_sizes=SIZES) for n in range(3)]

    dataset = gpucoco.Dataset.load(dataset_near(records(tmp_path, batches(np.asarray)), 12))
    first, second, third = batches(device.put)

    def finish(line):
        evaluator = StreamingEvaluator(dataset, Params(iou_type=iou_type), device=device, checks="deferred")
        evaluator.update(first)
        stopped = interrupted(line, lambda: evaluator.update(second), evaluator.check)
        if evaluator.detections_seen == COUNTS.sum():
            evaluator.update(second)
        evaluator.update(third)
        return stopped, pickle.loads(pickle.dumps(evaluator)).snapshot_to_partial()

    expected = StreamingEvaluator(dataset, Params(iou_type=iou_type), device="cpu")
    for batch in batches(np.asarray):
        expected.update(batch)
    for line in itertools.count(1, 97 if device == "cpu" else 1201):
        stopped, partial = finish(line)
        assert partial == expected.snapshot_to_partial(), line
        if not stopped:
            break
    assert line > 1000

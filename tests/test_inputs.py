"""Every layout, number type and framework of detections gives the same result; bad ones get a clear error."""

import gc
import itertools
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, Params
from tests.device_arrays import ForeignArray, to_device
from tests.optional import BFLOAT16, ml_dtypes
from tests.oracle import assert_matches_reference, assert_same_summary, load_coco, reference
from tests.scenes import as_detections, as_dicts, column, image_ids, on_images, scene

pytestmark = pytest.mark.kernels

TRUTH, RESULTS = scene(11)
IDS = image_ids(TRUTH)
COUNTS = [len(on_images(RESULTS, [id])) for id in IDS]
GROUPED = [result for id in IDS for result in on_images(RESULTS, [id])]


@pytest.fixture(scope="module")
def expected():
    return reference(TRUTH, RESULTS)


def rows_of(results):
    return np.column_stack([column(results, name) for name in ("bbox", "score", "category_id")])


def padded_rows():
    """[B, N, 6], cut from a larger array so that rows are unevenly spaced. The padding is NaN."""
    rows = np.full((len(IDS), max(COUNTS) + 3, 8), np.nan)
    for slot, id in enumerate(IDS):
        rows[slot, : COUNTS[slot], :6] = rows_of(on_images(RESULTS, [id]))
    return rows[:, : max(COUNTS), :6]


def padded(put, **layout):
    rows = put(padded_rows())
    return Detections(
        image_ids=put(np.array(IDS)),
        boxes=rows[..., :4],
        scores=rows[..., 4],
        category_ids=rows[..., 5],
        box_format="xywh",
        **layout,
    )


LAYOUTS = {
    "records": lambda put: RESULTS,
    "flat": lambda put: as_detections(RESULTS, put),
    "N x 7": lambda put: put(np.column_stack([column(RESULTS, "image_id"), rows_of(RESULTS)])),
    "column-major rows": lambda put: Detections.from_rows(
        put(np.asfortranarray(rows_of(RESULTS))), put(column(RESULTS, "image_id")), box_format="xywh"
    ),
    "ragged": lambda put: Detections.from_rows(put(rows_of(GROUPED)), IDS, counts=COUNTS, box_format="xywh"),
    "list of rows": lambda put: Detections.from_rows(
        [put(rows_of(on_images(RESULTS, [id]))) for id in IDS], IDS, box_format="xywh"
    ),
    "padded with counts": lambda put: padded(put, counts=put(np.array(COUNTS))),
    "padded with host counts": lambda put: padded(put, counts=COUNTS),
    "padded with a mask": lambda put: padded(put, valid=put(np.arange(max(COUNTS)) < np.array(COUNTS)[:, None])),
    "dicts": lambda put: Detections.from_dicts(as_dicts(RESULTS, IDS, put), IDS, box_format="xywh"),
    "dicts by id": lambda put: Detections.from_dicts(
        {id: entry if count else {} for id, entry, count in zip(IDS, as_dicts(RESULTS, IDS, put), COUNTS, strict=True)},
        box_format="xywh",
    ),
    "dicts with ids": lambda put: Detections.from_dicts(
        [
            {**entry, "image_id": put(np.array([id]))}
            for id, entry in zip(IDS, as_dicts(RESULTS, IDS, put), strict=True)
        ],
        box_format="xywh",
    ),
    "plain lists": lambda put: as_detections(RESULTS, np.ndarray.tolist),
    "big-endian": lambda put: as_detections(RESULTS, lambda a: a.astype(a.dtype.newbyteorder(">"))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, expected):
    assert_matches_reference(gpucoco.evaluate(TRUTH, LAYOUTS[layout](device.put), device=device), expected)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("records", "plain lists", "big-endian")])
def test_torch_layouts(device, layout, expected):
    torch = pytest.importorskip("torch")

    def put(array):
        return torch.from_numpy(array).to(device.for_torch).requires_grad_(array.dtype.kind == "f")

    assert_matches_reference(gpucoco.evaluate(TRUTH, LAYOUTS[layout](put), device=device), expected)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
def test_boxes_become_xywh_in_their_own_dtype(device, dtype, box_format):
    rng = np.random.default_rng(0)
    scale = np.where(rng.random((400, 1)) < 0.2, float(ml_dtypes.finfo(dtype).tiny) / 300, 1)  # some are denormal
    boxes = (rng.uniform(1, 300, (400, 4)) * scale).astype(dtype)
    first, second = boxes[:, :2], boxes[:, 2:]
    xywh = {"xywh": (first, second), "xyxy": (first, second - first), "cxcywh": (first - dtype(0.5) * second, second)}
    evaluator = gpucoco.StreamingEvaluator(TRUTH, Params(retain_iou=True), device=device)
    ids, scores = np.full(400, IDS[0]), np.zeros(400, dtype)
    labels = np.full(400, TRUTH["categories"][0]["id"])
    put = device.put
    evaluator.update(
        Detections(image_ids=ids, category_ids=put(labels), scores=put(scores), boxes=put(boxes), box_format=box_format)
    )
    with evaluator._open_matches() as matches:
        stored = matches.backend.download(matches.detections["box"])
    np.testing.assert_array_equal(stored, np.hstack(xywh[box_format]).astype(np.float64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_torch_tensors(device, dtype):
    torch = pytest.importorskip("torch")
    narrow = as_detections(
        RESULTS,
        lambda a: torch.from_numpy(a).to(device.for_torch, getattr(torch, dtype) if a.dtype.kind == "f" else None),
    )
    wide = [{**r, "bbox": box} for r, box in zip(RESULTS, narrow.boxes.double().tolist(), strict=True)]
    assert_matches_reference(gpucoco.evaluate(TRUTH, narrow, device=device), reference(TRUTH, wide))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.uint64, np.float16])
def test_label_dtypes(device, dtype, expected):
    detections = as_detections(RESULTS, device.put)
    detections.category_ids = device.put(column(RESULTS, "category_id", dtype))
    assert_matches_reference(gpucoco.evaluate(TRUTH, detections, device=device), expected)


def test_float32_array_gets_float32_areas(device):
    side = np.nextafter(np.float32(32), np.float32(33)), np.float32(31.999996)  # the product rounds to 1024 in float32
    rows = np.column_stack([column(RESULTS, "image_id"), rows_of(RESULTS)]).astype(np.float32)
    rows[::3, 3:5] = side
    assert side[0] * side[1] == 1024 != float(side[0]) * float(side[1])
    assert_matches_reference(gpucoco.evaluate(TRUTH, device.put(rows), device=device), reference(TRUTH, rows))


@pytest.mark.parametrize("as_dict", [False, True])
def test_label_map(device, expected, as_dict):
    listed = [category["id"] for category in TRUTH["categories"]]
    relabelled = [{**result, "category_id": listed.index(result["category_id"])} for result in RESULTS]
    label_map = dict(enumerate(listed)) if as_dict else listed
    summary = gpucoco.evaluate(TRUTH, as_detections(relabelled, device.put), device=device, label_map=label_map)
    assert_matches_reference(summary, expected)


@pytest.mark.parametrize(
    "rename", [lambda id: f"img_{id:04}", lambda id: 2**63 - 500 + id, lambda id: (id - 500) * 18 * 10**15]
)
def test_unusual_image_ids(device, expected, rename):
    def renamed(records, key="image_id"):
        return [{**record, key: rename(record[key])} for record in records]

    truth = {**TRUTH, "images": renamed(TRUTH["images"], "id"), "annotations": renamed(TRUTH["annotations"])}
    detections = Detections.from_dicts(as_dicts(RESULTS, IDS, device.put), list(map(rename, IDS)), box_format="xywh")
    assert_matches_reference(gpucoco.evaluate(truth, detections, device=device), expected)


def test_callers_arrays_are_neither_kept_nor_written(device, expected):
    made = []
    detections = as_detections(RESULTS, lambda array: made.append((array, array.copy())) or device.put(array))
    evaluator = gpucoco.StreamingEvaluator(TRUTH, device=device)
    evaluator.update(detections)
    alive = weakref.ref(detections.boxes)
    for array, before in made:
        np.testing.assert_array_equal(array, before)
        array[...] = 0
    del detections, array, made[:]
    gc.collect()
    assert alive() is None
    assert_matches_reference(evaluator.finalize(), expected)


def test_auto_follows_any_dlpack_producer(cuda, expected):
    summary = gpucoco.evaluate(TRUTH, as_detections(RESULTS, lambda a: ForeignArray(to_device(a))))
    assert summary.device == "cuda:0"
    assert_matches_reference(summary, expected)
    assert gpucoco.evaluate(TRUTH, RESULTS).device == "cpu"


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("score", np.nan, "record 9: scores is nan"),
        ("score", -np.inf, "record 9: scores is -inf"),
        ("bbox", [0, 0, np.inf, 1], r"record 9: boxes .*\[0.0, 0.0, inf, 1.0\]"),
        ("bbox", [np.nan, 0, 1, 1], "record 9: boxes"),
        ("image_id", 2**40, f"record 9: image_ids is {2**40}, an image that"),
        ("image_id", -1, "record 9: image_ids is -1"),
        ("category_id", -(2**62), "record 9: category_ids is -4611686018427387904"),
    ],
)
def test_bad_values_name_the_first_record(device, field, value, message):
    results = [{**result, field: value} if number in (9, 30) else result for number, result in enumerate(RESULTS)]
    with pytest.raises(InvalidAnnotation, match=message):
        gpucoco.evaluate(TRUTH, as_detections(results, device.put), device=device)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("boxes", lambda a: a[:, :3], r"boxes has shape \[\d+, 3\]"),
        ("boxes", lambda a: a[1:], "boxes has shape"),
        ("scores", lambda a: a[:, None], "scores has shape"),
        ("scores", lambda a: a.astype(np.complex128), "scores has dtype complex128"),
        ("image_ids", lambda a: a[:3], "image_ids has shape"),
        ("category_ids", lambda a: a + 0.5, r"record 0: category_ids is \d+\.5"),
        ("category_ids", lambda a: a[:, None, None], "category_ids has shape"),
    ],
)
def test_bad_arrays_name_the_field(device, field, change, message):
    detections = as_detections(RESULTS, device.put)
    setattr(detections, field, device.put(change(getattr(as_detections(RESULTS), field))))
    with pytest.raises(InvalidAnnotation, match=message):
        gpucoco.evaluate(TRUTH, detections, device=device)


def test_errors_in_batches_name_the_image(device):
    def refused(detections, message):
        with pytest.raises(InvalidAnnotation, match=message):
            gpucoco.evaluate(TRUTH, detections, device=device)

    refused(padded(device.put, counts=[0, 999, *COUNTS[2:]]), "image 1 of the batch: counts is 999")
    shortest = int(np.argmin(COUNTS))
    too_many = [count + (slot == shortest) for slot, count in enumerate(COUNTS)]
    refused(
        padded(device.put, counts=too_many), f"image {shortest} of the batch, record {COUNTS[shortest]}: category_ids"
    )
    refused(
        Detections.from_rows(device.put(rows_of(GROUPED)), IDS, counts=too_many, box_format="xywh"), "counts add up"
    )
    refused(
        Detections.from_rows(device.put(rows_of(GROUPED)), [IDS[0]] * len(IDS), counts=COUNTS, box_format="xywh"),
        "already",
    )
    refused(Detections.from_dicts(as_dicts(RESULTS, IDS, device.put), box_format="xywh"), "image_ids must be given")
    with pytest.raises(InvalidAnnotation, match="image 0 of the batch has 2 labels but 1 scores"):
        Detections.from_dicts([{"labels": [1, 2], "scores": [1], "boxes": np.ones((2, 4))}], box_format="xywh")
    with pytest.raises(InvalidAnnotation, match="box_format"):
        Detections(image_ids=[1], category_ids=[1], scores=[1], boxes=[[0, 0, 1, 1]])


def test_arrays_on_different_devices(cuda):
    detections = as_detections(RESULTS, to_device)
    on_cpu = gpucoco.evaluate(TRUTH, detections, device="cpu")
    assert on_cpu.device == "cpu"
    assert_same_summary(on_cpu, gpucoco.evaluate(TRUTH, RESULTS))
    detections.scores = column(RESULTS, "score")
    with pytest.raises(InvalidAnnotation, match="scores is on cpu but category_ids is on cuda:0"):
        gpucoco.evaluate(TRUTH, detections)


def test_cuda_without_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(gpucoco.DeviceUnavailable, match=r"\[cuda12\] or \[cuda13\]"):
        gpucoco.evaluate(TRUTH, RESULTS, device="cuda")


def test_dataset_forms(tmp_path):
    (tmp_path / "gt.json").write_text(json.dumps(TRUTH))
    for source in (tmp_path / "gt.json", str(tmp_path / "gt.json"), json.dumps(TRUTH).encode(), load_coco(TRUTH)):
        assert_same_summary(gpucoco.evaluate(source, json.dumps(RESULTS).encode()), gpucoco.evaluate(TRUTH, RESULTS))


def test_import_loads_neither_cupy_nor_torch():
    code = "import sys, gpucoco; sys.exit(bool({'cupy', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("with_dataset", [True, False])
def test_ids_that_a_float_has_rounded_are_refused(device, with_dataset):
    ids = [2**24, 2**24 + 1]
    truth = {"images": [{"id": id} for id in ids], "categories": [{"id": 1}], "annotations": []}
    evaluator = gpucoco.StreamingEvaluator(truth if with_dataset else None, device=device)
    targets = None if with_dataset else gpucoco.Targets.from_dicts([{}, {}], ids)
    with pytest.raises(InvalidAnnotation, match="float32 cannot hold ids that large"):
        evaluator.update(device.put(np.float32([[ids[1], 0, 0, 5, 5, 0.5, 1]])), targets)


@pytest.mark.parametrize("layout", ["flat", "padded with counts", "column-major rows"])
@pytest.mark.parametrize("params", [Params(), Params(retain_iou=True), Params(error_analysis=True)])
def test_batches_too_large_to_wait(monkeypatch, layout, params, expected):
    monkeypatch.setattr("gpucoco.state.manager.PENDING_ROWS", 1)
    assert_matches_reference(gpucoco.evaluate(TRUTH, LAYOUTS[layout](np.asarray), params), expected)


def small_batch(kind, layout, iou_type):
    """Two images of three rows each, with only the geometry that is scored."""
    rows = (2, 3) if layout == "padded" else (6,)
    column, part = {
        "bbox": ("boxes", [0.0, 0, 9, 9]),
        "segm": ("masks", np.ones((7, 8), bool)),
        "keypoints": ("keypoints", [[joint, 2.0 * joint, 2] for joint in range(17)]),
        "obb": ("corners", [0.0, 0, 9, 0, 9, 9, 0, 9]),
    }[iou_type]
    fields = {"category_ids": np.ones(rows, int), column: np.tile(part, (*rows, *[1] * np.ndim(part)))}
    fields["scores" if kind is Detections else "areas"] = np.ones(rows)
    fields["image_ids"] = np.repeat([0, 1], 3) if layout == "flat" else np.arange(2)
    return fields | ({"counts": np.array([3, 3])} if layout == "ragged" else {})


def updated(device, iou_type, found, truth):
    evaluator = gpucoco.StreamingEvaluator(params=Params(iou_type=iou_type), device=device)
    evaluator.update(Detections(**found, box_format="xywh"), gpucoco.Targets(**truth, box_format="xywh"))
    return evaluator


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints", "obb"])
@pytest.mark.parametrize("layout", ["flat", "ragged", "padded"])
def test_a_wrong_shape_is_blamed_on_the_field_that_has_it(device, layout, iou_type):
    sound = {kind: small_batch(kind, layout, iou_type) for kind in (Detections, gpucoco.Targets)}
    changes = [lambda a: a[1:], lambda a: a[..., None, None], lambda a: a[None, None], lambda a: a[..., None]]
    if layout == "padded":
        changes += [lambda a: a[:, 1:] if a.ndim > 1 else a[1:], lambda a: a.reshape(-1, *a.shape[2:])[: a.size - 1]]
    for kind, fields in sound.items():
        for name, change in itertools.product(fields, changes):
            with pytest.raises(InvalidAnnotation, match=f"^{kind.KIND}: {name} ") as raised:
                updated(device, iou_type, *(sound | {kind: fields | {name: change(fields[name])}}).values())
            assert name == "category_ids" or "category_ids" not in str(raised.value)


def test_two_columns_that_disagree_are_both_named(device):
    truth = {"category_ids": np.ones((2, 3), int), "boxes": np.ones((2, 2, 4))}
    with pytest.raises(InvalidAnnotation, match=r"boxes has shape \[2, 2, 4\].*category_ids has shape \[2, 3\]"):
        updated(device, "bbox", small_batch(Detections, "padded", "bbox") | {"image_ids": None}, truth)


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints", "obb"])
@pytest.mark.parametrize(
    "junk", [np.full((6, 4), np.nan), np.full((6, 4), -1.0), np.ones((2, 3)), [[1], [1, 2]], np.full((6, 4), "a")]
)
def test_a_field_that_the_iou_type_never_uses_does_not_block_it(device, iou_type, junk):
    sound = [small_batch(kind, "flat", iou_type) for kind in (Detections, gpucoco.Targets)]
    unused = dict.fromkeys(("boxes", "masks", "keypoints", "corners"), junk)
    assert_same_summary(
        updated(device, iou_type, *(unused | fields for fields in sound)).snapshot(),
        updated(device, iou_type, *sound).snapshot(),
    )


@pytest.mark.parametrize("boxes", [None, np.full((6, 4), np.nan), np.ones((6, 3))])
@pytest.mark.parametrize("lacking", ["areas", "keypoints"])
def test_a_pose_without_an_area_or_a_labelled_keypoint_needs_its_box(device, boxes, lacking):
    found, truth = (small_batch(kind, "flat", "keypoints") for kind in (Detections, gpucoco.Targets))
    truth[lacking][4] = np.nan if lacking == "areas" else 0
    with pytest.raises(InvalidAnnotation, match="targets: record 4: boxes"):
        updated(device, "keypoints", found, truth | {"boxes": boxes})

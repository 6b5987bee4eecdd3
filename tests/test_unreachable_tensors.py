"""Every way of giving the evaluator a tensor takes one that the kernels cannot reach, and gives the host's result."""

import importlib

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalError, Params, StreamingEvaluator, Targets, compat
from tests.compat_calls import masked
from tests.oracle import assert_same_bits
from tests.scenes import as_detections, as_dicts, image_ids, padded, scene

torch = pytest.importorskip("torch")
tensors = importlib.import_module("tests.accelerator_tensors")
predictions = importlib.import_module("tests.torch_scenes").predictions
unreachable = tensors.unreachable

pytestmark = pytest.mark.filterwarnings("ignore:.*were never given")

TRUTH, RESULTS = scene(3)
IDS = image_ids(TRUTH)
MASK_TRUTH, MASK_RESULTS = masked(1, boxes=True)
WITH_MASKS = {id: entry for id, entry in predictions(MASK_RESULTS, image_ids(MASK_TRUTH)).items() if entry}


def placing(device):
    """MPS has no float64."""

    def put(values):
        tensor = torch.as_tensor(values)
        return (tensor.float() if tensor.is_floating_point() else tensor).to(device)

    return put


def with_valid(put):
    columns = padded(RESULTS, IDS, 5)
    valid = np.arange(5) < columns.pop("counts")[:, None]
    placed = {name: put(columns[name]) for name in ("boxes", "scores", "category_ids", "image_ids")}
    return Detections(**placed, valid=put(valid), box_format="xywh")


def in_rows(put):
    columns = padded(RESULTS, IDS, 5)
    rows = np.dstack([columns["boxes"], columns["scores"], columns["category_ids"]])
    each = [put(own[:count]) for own, count in zip(rows, columns["counts"], strict=True)]
    return Detections.from_rows(each, [put(id) for id in IDS], box_format="xywh")


def with_masks(put):
    dicts = {id: {key: put(value) for key, value in entry.items()} for id, entry in WITH_MASKS.items()}
    return Detections.from_dicts(dicts, box_format="xyxy")


def ragged(kind, records, put):
    return kind.from_dicts(as_dicts(records, IDS, put), put(IDS), box_format="xywh")


def in_an_update(put):
    evaluator = StreamingEvaluator(TRUTH)
    evaluator.update(as_detections(RESULTS, put), image_ids=put(IDS))
    return evaluator.snapshot()


def with_targets(put_detections, put_targets):
    evaluator = StreamingEvaluator(None)
    evaluator.update(ragged(Detections, RESULTS, put_detections), ragged(Targets, TRUTH["annotations"], put_targets))
    return evaluator.snapshot()


CALLS = {
    "flat": lambda put: gpucoco.evaluate(TRUTH, as_detections(RESULTS, put)),
    "ragged": lambda put: gpucoco.evaluate(TRUTH, ragged(Detections, RESULTS, put)),
    "padded": lambda put: gpucoco.evaluate(TRUTH, Detections(**padded(RESULTS, IDS, 5, put))),
    "valid": lambda put: gpucoco.evaluate(TRUTH, with_valid(put)),
    "rows": lambda put: gpucoco.evaluate(TRUTH, in_rows(put)),
    "masks": lambda put: gpucoco.evaluate(MASK_TRUTH, with_masks(put), Params(iou_type="segm")),
    "image_ids": in_an_update,
    "targets": lambda put: with_targets(put, put),
    "only targets": lambda put: with_targets(placing("cpu"), put),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_result_is_the_hosts(unreachable, call):
    expected = CALLS[call](placing("cpu"))
    with tensors.told_of_the_copy(unreachable):
        summary = CALLS[call](placing(unreachable.device))
    assert summary.device == "cpu"
    assert_same_bits(summary.precision, expected.precision)


@pytest.mark.parametrize("make", [with_valid, with_masks])
def test_export(unreachable, make, tmp_path):
    files = [tmp_path / "host.json", tmp_path / "accelerator.json"]
    for device, file in zip(("cpu", unreachable.device), files, strict=True):
        assert gpucoco.export(make(placing(device)), file)
    assert files[0].read_bytes() == files[1].read_bytes()


def test_an_explicit_gpu_stays_an_error(unreachable):
    with pytest.raises(EvalError):
        gpucoco.evaluate(TRUTH, as_detections(RESULTS, placing(unreachable.device)), device="cuda")


def test_the_mask_codec(unreachable):
    mask, boxes, crowd = torch.eye(4, dtype=torch.uint8), torch.tensor([[0.0, 0, 2, 2], [1, 1, 2, 2]]), torch.arange(2)
    assert compat.mask.encode(unreachable.put(mask)) == compat.mask.encode(mask)
    assert_same_bits(compat.mask.iou(*unreachable.put((boxes, boxes, crowd))), compat.mask.iou(boxes, boxes, crowd))


@pytest.mark.emulated
def test_dicts_of_cupy_arrays_without_a_compiler(emulated):
    ids = image_ids(TRUTH)
    dicts = as_dicts(RESULTS, ids, importlib.import_module("cupy").asarray)
    with tensors.pretending("no nvrtc", emulated) as accelerator, tensors.told_of_the_copy(accelerator):
        summary = gpucoco.evaluate(TRUTH, Detections.from_dicts(dicts, ids, box_format="xywh"))
    expected = gpucoco.evaluate(TRUTH, Detections.from_dicts(as_dicts(RESULTS, ids), ids, box_format="xywh"))
    assert_same_bits(summary.precision, expected.precision)

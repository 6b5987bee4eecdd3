"""The evaluator and the torch classes on each accelerator's tensors: their results, waits, warnings and memory."""

import contextlib
import gc
import importlib
import pickle
import weakref

import pytest

from gpucoco import Dataset, Detections, EvalError, Params, StreamingEvaluator
from gpucoco.compat import COCO
from gpucoco.errors import WarnOnce
from tests.compat_calls import masked
from tests.oracle import assert_same_bits
from tests.scenes import image_ids

torch = pytest.importorskip("torch")
pytest.importorskip("torchmetrics")
scenes = importlib.import_module("tests.torch_scenes")
tensors = importlib.import_module("tests.accelerator_tensors")
Metric = importlib.import_module("gpucoco.torch").MeanAveragePrecision
CocoEvaluator = importlib.import_module("gpucoco.torch").CocoEvaluator
accelerator, unreachable, torch_cuda = tensors.accelerator, tensors.unreachable, tensors.torch_cuda
assert_same_result, told_of_the_copy, cached = scenes.assert_same_result, tensors.told_of_the_copy, tensors.cached

TRUTH, RESULTS = masked(1, boxes=True)
IDS = image_ids(TRUTH)
FOUND = scenes.predictions(RESULTS, IDS)
FILLED = {id: entry for id, entry in FOUND.items() if entry and len(entry["labels"])}
PREDS, TARGET = scenes.metric_inputs(2, masks=True)
NAMED = [entry | {"image_id": torch.tensor([id])} for id, entry in enumerate(TARGET)]
BOTH = ("bbox", "segm")


def fed(metric, preds, target, size=5):
    for start in range(0, len(preds), size):
        metric.update(preds[start : start + size], target[start : start + size])
    return metric


def only(dicts, *keys):
    return [{key: entry[key] for key in keys if key in entry} for entry in dicts]


def bytes_in(dicts):
    return sum(tensor.nbytes for entry in dicts for tensor in entry.values())


# The tensors themselves


def test_the_tensors_obey_an_accelerators_rules(accelerator):
    there = torch.arange(4.0, device=accelerator.device)
    assert (there * 2).device == there[1:].device == accelerator.device
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.arange(4.0)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(TypeError, match="float64") if accelerator.kind == "mps" else contextlib.nullcontext():
        there.double()
    with accelerator.counting() as waits:
        assert there[there > 1].cpu().numpy().tolist() == [2, 3]
        assert there.sum().item() == 6
    assert waits == {"nonzero": 1, "download": 1, "item": 1}


def test_the_pretence_ends():
    before = torch.version.hip, torch.cuda.current_stream
    with tensors.pretending("rocm"):
        assert torch.zeros(1).cuda().is_cuda
    assert (torch.version.hip, torch.cuda.current_stream) == before
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


# StreamingEvaluator


@pytest.mark.parametrize("checks", ["immediate", "deferred"])
def test_the_evaluator(accelerator, checks):
    def epoch(evaluator, dicts):
        evaluator.reset()
        for id, entry in zip(FILLED, dicts, strict=True):
            with accelerator.counting() as waits:
                evaluator.update(Detections.from_dicts([entry], [id], box_format="xyxy"))
        return evaluator.snapshot().precision, waits

    dicts = only(FILLED.values(), "labels", "scores", "boxes")
    expected, _ = epoch(StreamingEvaluator(TRUTH), dicts)
    evaluator = StreamingEvaluator(TRUTH, checks=checks)
    with told_of_the_copy(accelerator):
        for _ in range(2):
            precision, waits = epoch(evaluator, accelerator.put(dicts))
            assert_same_bits(precision, expected)
    if accelerator.kind == "cuda":
        assert (evaluator.device, waits) == ("cuda:0", {"kernels": 1} if checks == "immediate" else {})
    else:
        assert (evaluator.device, waits) == ("cpu", {"download": 3})


# MeanAveragePrecision


@pytest.mark.parametrize(
    "options",
    [
        {"checks": "deferred"},
        {"box_format": "cxcywh", "average": "micro", "class_metrics": True},
        {"box_format": "xywh", "iou_thresholds": [0.3], "rec_thresholds": [0, 0.5], "backend": "faster_coco_eval"},
        {"iou_type": "segm", "max_detection_thresholds": [1, 50, 200], "parity": "strict", "compute_on_cpu": True},
        {"iou_type": BOTH, "class_metrics": True, "extended_summary": True, "error_analysis": True},
    ],
    ids="+".join,
)
def test_the_metric_as_lightning_drives_it(accelerator, options):
    preds, target = scenes.metric_inputs(2, options.get("box_format", "xyxy"), masks=True)
    target = [entry | {"image_id": named["image_id"]} for entry, named in zip(target, NAMED, strict=True)]
    expected = fed(Metric(**options), preds, target).compute()
    metric = Metric(**options)
    torch.nn.ModuleList([metric]).to(accelerator.device)
    assert metric.device == accelerator.device
    with told_of_the_copy(accelerator):
        for _ in range(2):
            metric.reset()
            assert_same_result(fed(metric, *accelerator.put((preds, target))).compute(), expected)
    devices = {evaluator.device for evaluator in metric._group.evaluators.values()}
    assert devices == {"cuda:0" if accelerator.kind == "cuda" else "cpu"}


def test_forward_copies_and_files(accelerator, tmp_path):
    def run(preds, target, name):
        metric = Metric(iou_type=BOTH)
        metric.keep_inputs = True
        results = [metric(preds[:4], target[:4]), metric(preds[4:], target[4:])]
        metric.tm_to_coco(str(tmp_path / name))
        results += [pickle.loads(pickle.dumps(metric)).compute(), metric.to(accelerator.device).cpu().compute()]
        return results, [(tmp_path / f"{name}_{side}.json").read_bytes() for side in ("preds", "target")]

    expected, expected_files = run(PREDS, NAMED, "host")
    with told_of_the_copy(accelerator):
        results, files = run(*accelerator.put((PREDS, NAMED)), "accelerator")
    assert files == expected_files
    for pair in zip(results, expected, strict=True):
        assert_same_result(*pair)


@pytest.mark.parametrize("left", [["iscrowd", "area"], ["labels", "scores"], ["masks"]], ids="+".join)
@pytest.mark.parametrize("images", [slice(None), slice(1, 4)], ids=["some lack area", "all have area"])
def test_any_tensor_may_be_left_on_the_host(accelerator, left, images):
    """NumPy makes an area float64, which MPS cannot hold."""
    target = [e | {"area": e["area"].double()} if "area" in e and "area" in left else e for e in NAMED]
    sides = PREDS[images], target[images]
    mixed = [[{k: v if k in left else accelerator.put(v) for k, v in e.items()} for e in side] for side in sides]
    with told_of_the_copy(accelerator):
        result = fed(Metric(iou_type=BOTH), *mixed).compute()
    assert_same_result(result, fed(Metric(iou_type=BOTH), *sides).compute())


@pytest.mark.parametrize(("checks", "expected"), [("immediate", {"kernels": 1}), ("deferred", {})])
def test_the_waits_of_the_metrics_update(torch_cuda, checks, expected):
    preds, target = torch_cuda.put((PREDS[1:4], NAMED[1:4]))
    target = [entry | only([own], "iscrowd", "area")[0] for entry, own in zip(target, NAMED[1:4], strict=True)]
    metric = fed(Metric(checks=checks), preds, target)
    with torch_cuda.counting() as waits:
        metric.update(preds, target)
    assert waits == expected


@pytest.mark.filterwarnings("ignore:arrays on")
def test_compute_waits_no_more_after_more_batches(accelerator):
    def waits_after(size):
        metric = fed(Metric(), *accelerator.put((PREDS, NAMED)), size)
        with accelerator.counting() as waits:
            metric.compute()
        return waits

    waits = waits_after(1)
    assert waits["download"] == (2 if accelerator.kind == "cuda" else 1)  # The ids, and the GTs that tell images apart.
    assert waits.total() <= waits_after(len(PREDS)).total()


@pytest.mark.filterwarnings("ignore:arrays on")
def test_the_metric_copies_a_batch_once_for_all_its_evaluators(unreachable):
    metric = Metric(iou_type=BOTH, average="micro", class_metrics=True)
    preds, target = PREDS[1:4], TARGET[1:4]
    with unreachable.counting() as waits:
        metric.update(*unreachable.put((preds, target)))
    assert len(metric._group.evaluators) == 4
    assert unreachable.downloaded == bytes_in(preds + target)
    assert waits == {"download": 3 + 4 + sum(len(entry["masks"]) > 0 for entry in preds + target)}


# CocoEvaluator


def coco_epoch(evaluator, found):
    for id, entry in found.items():
        evaluator.update({id: entry})
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval


@pytest.mark.parametrize(("iou_types", "checks"), [(BOTH, "immediate"), (["bbox"], "deferred")])
def test_the_coco_evaluator_as_torchvision_drives_it(accelerator, iou_types, checks):
    """Each epoch has a new evaluator."""
    truth = COCO()
    truth.dataset = TRUTH
    truth.createIndex()
    expected = coco_epoch(CocoEvaluator(truth, iou_types), FOUND)
    with told_of_the_copy(accelerator):
        for _ in range(2):
            runs = coco_epoch(CocoEvaluator(truth, iou_types, checks=checks), accelerator.put(FOUND))
            for iou_type in iou_types:
                assert_same_bits(runs[iou_type].eval["precision"], expected[iou_type].eval["precision"])


def test_the_waits_of_the_coco_evaluator(torch_cuda):
    evaluator = CocoEvaluator(TRUTH, ["bbox"], checks="deferred")
    for id, entry in torch_cuda.put(FILLED).items():
        with torch_cuda.counting() as waits:
            evaluator.update({id: entry})
    assert not waits
    with torch_cuda.counting() as waits:
        evaluator.accumulate()
    assert waits["download"] == 1


def test_the_coco_evaluator_told_to_use_the_cpu_copies_once_in_silence(accelerator):
    with accelerator.counting() as waits:
        CocoEvaluator(TRUTH, BOTH, device="cpu").update(accelerator.put(FILLED))
    assert accelerator.downloaded == bytes_in(FILLED.values())
    assert waits == {"download": 3 + len(FILLED)}


def test_the_coco_evaluator_told_to_use_cuda_refuses(unreachable):
    with pytest.raises(EvalError, match=r"CuPy|NVIDIA"):
        CocoEvaluator(TRUTH, ["bbox"], device="cuda").update(unreachable.put(FILLED))


# What detectron2 and mmdetection share


def test_a_group(accelerator):
    from gpucoco.group import EvaluatorGroup

    def epoch(found, warn_once):
        group = EvaluatorGroup.start(Dataset.load(TRUTH), {task: Params(iou_type=task) for task in BOTH}, warn_once)
        group.update(Detections.from_dicts(found, box_format="xyxy"))
        return [summary.stats.tolist() for summary in group.summaries(BOTH).values()]

    warn_once = WarnOnce()
    with told_of_the_copy(accelerator):
        assert [epoch(accelerator.put(FILLED), warn_once) for _ in range(2)] == [epoch(FILLED, WarnOnce())] * 2
    assert accelerator.downloaded == (0 if accelerator.kind == "cuda" else 2 * bytes_in(FILLED.values()))


# Memory


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


class Subclass(Metric):
    def update(self, preds, target):
        super().update(preds, target)


@pytest.mark.parametrize("make", [Metric, Subclass, lambda: Metric().clone()], ids=["new", "subclass", "clone"])
def test_a_dropped_metric_frees_its_memory_at_once(torch_cuda, pool, no_collection, make):
    metric = make()
    metric(*torch_cuda.put((PREDS, NAMED)))
    metric.compute()
    assert (metric.update_count, pool.used > 0) == (1, True)
    alive = weakref.ref(metric)
    del metric
    assert (alive(), pool.used, pool.total_bytes()) == (None, 0, 0)


def test_the_metric_leaves_nothing_cached_after_a_validation(torch_cuda, pool, no_collection):
    metric = fed(Metric(iou_type=BOTH, extended_summary=True), *torch_cuda.put((PREDS, NAMED)))
    metric.compute()
    assert (pool.used > 0, cached(pool)) == (True, 0)
    metric.reset()
    assert pool.total_bytes() == 0


def test_the_coco_evaluator_leaves_nothing_cached_after_a_validation(torch_cuda, pool, no_collection):
    evaluator = CocoEvaluator(TRUTH, BOTH)
    coco_epoch(evaluator, torch_cuda.put(FOUND))
    assert (pool.used > 0, cached(pool)) == (True, 0)
    before = pool.used
    evaluator.cleanup()
    assert (pool.used < before, cached(pool)) == (True, 0)  # The prepared ground truth stays for the next epoch.

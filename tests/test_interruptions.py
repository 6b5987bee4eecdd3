"""Whatever stops a call, an evaluator has all of a batch or none of it. Threads that share one take turns."""

import itertools
import pickle
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidAnnotation, MemoryBudget, Params, StreamingEvaluator, Targets
from gpucoco.state import manager
from tests.compat_calls import masked
from tests.oracle import assert_same_bits
from tests.scenes import as_dicts, image_ids, on_images, scene

TRUTH, RESULTS = scene(4, images=12)
IDS = image_ids(TRUTH)
THIRDS = IDS[:4], IDS[4:8], IDS[8:]


def interrupted(line, *calls):
    """Raises KeyboardInterrupt at that line of those run within gpucoco. Says whether the calls came so far."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        is_ours = frame.f_code.co_filename.startswith(gpucoco.__path__[0])
        # Python ignores what a finalizer raises. An error in the middle of a `with` statement's exit is not real.
        is_exempt = frame.f_code.co_name in ("__del__", "run", "selected", "active")
        return trace if is_ours and not is_exempt else None

    sys.settrace(trace)
    try:
        for call in calls:
            call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def sides(ids, per_batch):
    kinds = (Detections, RESULTS), (Targets, TRUTH["annotations"])
    return [kind.from_dicts(as_dicts(records, ids), ids, box_format="xywh") for kind, records in kinds[: 1 + per_batch]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("per_batch", [False, True])
@pytest.mark.parametrize(("pending_rows", "retain_iou"), [(10_000, False), (45, False), (0, True)])
def test_ctrl_c_at_any_line(device, monkeypatch, per_batch, pending_rows, retain_iou):
    monkeypatch.setattr(manager, "PENDING_ROWS", pending_rows)
    dataset = None if per_batch else gpucoco.Dataset.load(TRUTH)
    batches = [sides(ids, per_batch) for ids in THIRDS]

    def finish(line):
        evaluator = StreamingEvaluator(dataset, Params(retain_iou=retain_iou), device=device)
        evaluator.update(*batches[0])
        before = evaluator.detections_seen
        stopped = interrupted(line, lambda: evaluator.update(*batches[1]), evaluator.snapshot)
        if evaluator.detections_seen == before:
            evaluator.update(*batches[1])
        evaluator.update(*batches[2])
        return stopped, evaluator.snapshot_to_partial()

    _, expected = finish(0)
    for line in itertools.count(1, 7 if device == "cpu" else 151):
        stopped, partial = finish(line)
        assert partial == expected, line
        if not stopped:
            break
    assert line > 500


@pytest.mark.posix
def test_real_signals():
    dataset = gpucoco.Dataset.load(TRUTH)
    batches = [sides([id], False)[0] for id in IDS]
    expected = gpucoco.evaluate(dataset, RESULTS).stats
    armed = False

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, interrupt)
    stops = 0
    try:
        for delays in np.random.default_rng(0).uniform(1e-6, 4e-5, (100, len(IDS))):
            evaluator = StreamingEvaluator(dataset)
            for batch, delay in zip(batches, delays, strict=True):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    evaluator.update(batch)
                    armed = False
                except KeyboardInterrupt:
                    armed = False
                    stops += 1
                    try:
                        evaluator.update(batch)
                    except InvalidAnnotation as error:
                        assert "already given" in str(error)  # noqa: PT017
            assert_same_bits(evaluator.snapshot().stats, expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert stops


def test_a_warning_that_is_raised_leaves_the_batch_out(device):
    evaluator = StreamingEvaluator(TRUTH, device=device, budget=MemoryBudget(10**6, soft_warn_fraction=1e-6))
    with pytest.raises(EvalWarning, match="budget"):
        evaluator.update(RESULTS)
    assert evaluator.detections_seen == 0
    with pytest.warns(EvalWarning, match="budget"):
        assert evaluator.update(RESULTS).soft_warn_triggered


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("interface", ["coco evaluator", "metric", "forward"])
def test_the_torch_classes_feed_every_iou_type_or_none(interface):
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision
    from tests.torch_scenes import metric_inputs, predictions

    truth, results = masked(6, boxes=True)
    ids = image_ids(truth)[:3]
    dataset = gpucoco.Dataset.load(truth)
    batches = [predictions(results, [id]) for id in ids]
    preds, target = metric_inputs(3, masks=True, images=3)

    def finish(line):
        if interface == "coco evaluator":
            evaluator = CocoEvaluator(dataset, ["bbox", "segm"])
            evaluator.update(batches[0])
            stopped = interrupted(line, lambda: evaluator.update(batches[1]))
            for batch in batches[len(evaluator.img_ids) :]:
                evaluator.update(batch)
            evaluator.accumulate()
            return stopped, evaluator.stats_as_dict
        metric = MeanAveragePrecision(iou_type=("bbox", "segm"))
        metric.update(preds[:1], target[:1])
        stopped = interrupted(
            line, lambda: (metric if interface == "forward" else metric.update)(preds[1:], target[1:])
        )
        if len(metric.detection_scores) == 1:
            metric.update(preds[1:], target[1:])
        return stopped, {name: value.tolist() for name, value in metric.compute().items()}

    _, expected = finish(0)
    for line in itertools.count(1, 199 if interface == "forward" else 53):
        stopped, figures = finish(line)
        assert figures == expected, line
        if not stopped:
            break
    assert line > 500


@pytest.mark.parametrize("per_batch", [False, True])
def test_threads_take_turns(device, monkeypatch, per_batch):
    monkeypatch.setattr(manager, "PENDING_ROWS", 30)
    interval = sys.getswitchinterval()
    dataset = None if per_batch else gpucoco.Dataset.load(TRUTH)

    def figures(threads):
        evaluator = StreamingEvaluator(dataset, device=device)

        def work(id):
            evaluator.update(*sides([id], per_batch))
            return [evaluator.snapshot, lambda: pickle.dumps(evaluator), lambda: repr(evaluator)][id % 3]()

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, IDS))
        return evaluator.snapshot().stats

    expected = figures(1)
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(20 if device == "cpu" else 2):
            assert_same_bits(figures(4), expected)
    finally:
        sys.setswitchinterval(interval)


def test_threads_take_turns_at_the_torch_classes():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision

    def figures(threads):
        metric = MeanAveragePrecision("xywh")
        evaluator = CocoEvaluator(TRUTH, ["bbox"])

        def work(id):
            (found,), (truth,) = (as_dicts(side, [id], torch.from_numpy) for side in (RESULTS, TRUTH["annotations"]))
            metric.update([found], [truth | {"image_id": id}])
            evaluator.update({id: found})

        with ThreadPoolExecutor(threads) as pool, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            list(pool.map(work, IDS))
            evaluator.accumulate()
        assert sum(map(len, metric.detection_scores)) == len(on_images(RESULTS, IDS))
        return metric.compute()["map"], evaluator.stats_as_dict

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert [figures(4) for _ in range(5)] == [figures(1)] * 5
    finally:
        sys.setswitchinterval(interval)

"""Living on a GPU beside a trainer: its streams, its current device and its memory."""

import gc
import importlib.metadata
import itertools
import pickle
import sys
import threading
import types

import numpy as np
import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, Params, StreamingEvaluator
from gpucoco.backend import backend_for
from gpucoco.backend.base import staying_warm
from gpucoco.doctor import score_example
from tests.device_arrays import ForeignArray, as_cuda_tensor, to_device
from tests.emulated_gpu import on_a_new_thread
from tests.oracle import assert_matches_reference, reference
from tests.scenes import as_detections, as_dicts, image_ids, on_images, scene
from tests.test_interruptions import interrupted

TRUTH, RESULTS = scene(11)
IDS = image_ids(TRUTH)


@pytest.fixture(scope="module")
def expected():
    return reference(TRUTH, RESULTS)


@pytest.mark.parametrize("framework", ["cupy", "dlpack", "torch"])
@pytest.mark.parametrize("checks", ["immediate", "deferred"])
def test_the_producers_stream_is_waited_for_and_its_arrays_are_read_at_once(
    emulated, monkeypatch, framework, expected, checks
):
    """The arrays get their values from work that is still queued, and are overwritten as soon as `update` returns."""
    cupy = sys.modules["cupy"]
    producer = cupy.cuda.Stream(non_blocking=True)
    made = []

    class Exported(ForeignArray):
        def __init__(self, array):
            super().__init__(array)
            self.__dlpack__ = lambda **options: with_producer(array.__dlpack__, **options)

    def with_producer(function, **options):
        producer.use()
        try:
            return function(**options)
        finally:
            cupy.cuda.Stream.null.use()

    def put(values):
        with producer:
            made.append(to_device(values))
        return {"cupy": lambda array: array, "dlpack": Exported, "torch": as_cuda_tensor}[framework](made[-1])

    if framework == "torch":
        stream = types.SimpleNamespace(cuda_stream=producer.ptr)
        monkeypatch.setattr(pytest.importorskip("torch").cuda, "current_stream", lambda device: stream)
    evaluator = StreamingEvaluator(TRUTH, device="cuda", checks=checks)
    for id in IDS:
        batch = as_detections(on_images(RESULTS, [id]), put)
        with producer if framework == "cupy" else cupy.cuda.Stream.null:
            evaluator.update(batch)
        with producer:
            while made:
                made.pop().fill(0)
        producer.synchronize()
    assert_matches_reference(evaluator.finalize(), expected)


def test_the_callers_stream_and_allocator_stay_as_they_were(cuda, expected):
    cupy = sys.modules["cupy"]
    allocator = cupy.cuda.get_allocator()
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    try:
        evaluator = StreamingEvaluator(TRUTH)
        evaluator.update(as_detections(RESULTS, to_device))
        with pytest.raises(InvalidAnnotation):
            evaluator.update(as_detections(RESULTS, to_device))
        assert_matches_reference(evaluator.finalize(), expected)
        assert cupy.cuda.get_current_stream() == stream
        assert cupy.cuda.get_allocator() == allocator
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("wrap", [lambda array: array, ForeignArray], ids=["cupy", "dlpack"])
@pytest.mark.parametrize("uses_gpu_0", [False, True])
def test_a_second_gpu_leaves_the_first_alone(emulated, monkeypatch, expected, wrap, uses_gpu_0):
    """A new thread has GPU 0 as its current device, but no context there until something selects it."""
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(1):
        dicts = as_dicts(RESULTS, IDS, lambda values: wrap(to_device(values)))

    def validate():
        if uses_gpu_0:
            cupy.cuda.Device(0).use()
        evaluator = StreamingEvaluator(TRUTH)
        evaluator.update(Detections.from_dicts(dicts, IDS, box_format="xywh"))
        assert evaluator.device == "cuda:1"
        assert_matches_reference(evaluator.snapshot(), expected)
        assert_matches_reference(evaluator.finalize(), expected)
        return cupy.cuda.runtime.getDevice()

    gc.collect()  # An earlier test's stream, destroyed on the new thread, would make a context.
    monkeypatch.setattr(emulated, "contexts", set())
    assert on_a_new_thread(validate) == 0
    assert emulated.contexts == ({0, 1} if uses_gpu_0 else {1})


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("checks", ["immediate", "deferred"])
def test_every_call_may_come_from_a_new_thread(emulated, monkeypatch, expected, gpu, checks):
    """The second round finds the pool warm, so no allocation makes a context before the first launch."""
    with sys.modules["cupy"].cuda.Device(gpu):
        batches = [as_detections(on_images(RESULTS, [id]), to_device) for id in IDS]
    gc.collect()
    monkeypatch.setattr(emulated, "contexts", set())
    for _ in range(2):
        evaluator = on_a_new_thread(lambda: StreamingEvaluator(TRUTH, device=f"cuda:{gpu}", checks=checks))
        for batch in batches:
            on_a_new_thread(evaluator.update, batch)
        on_a_new_thread(assert_matches_reference, on_a_new_thread(evaluator.snapshot), expected)
        copy = on_a_new_thread(pickle.loads, on_a_new_thread(pickle.dumps, evaluator))
        on_a_new_thread(assert_matches_reference, on_a_new_thread(copy.finalize), expected)
        on_a_new_thread(evaluator.reset)
        on_a_new_thread(evaluator.update, batches[0])
        held = [evaluator, copy]
        del evaluator, copy
        on_a_new_thread(held.clear)
    on_a_new_thread(backend_for(f"cuda:{gpu}").release_memory)
    assert emulated.contexts == {gpu}


def test_masks_poses_and_analyses_on_a_second_gpu_leave_the_first_alone(emulated, monkeypatch):
    def put(values):
        with backend_for("cuda:1").selected():
            return to_device(values)

    def analyses(device):
        evaluator = StreamingEvaluator(TRUTH, Params(error_analysis=True, retain_iou=True), device=device)
        evaluator.update(RESULTS)
        summary, cells = on_a_new_thread(evaluator.snapshot_with_cells)
        return (
            on_a_new_thread(lambda: summary.precision.tobytes()),
            on_a_new_thread(lambda: cells.tables(with_boxes=True).per_image.to_pylist()),
            on_a_new_thread(cells.error_types).counts,
            on_a_new_thread(lambda: evaluator.to("cpu").snapshot().stats.tolist()),
        )

    gc.collect()
    monkeypatch.setattr(emulated, "contexts", set())
    assert on_a_new_thread(score_example, put, "auto") == score_example(np.asarray, "cpu")
    assert on_a_new_thread(analyses, "cuda:1") == analyses("cpu")
    assert emulated.contexts == {1}


def test_kernels_are_found_from_a_new_thread(emulated):
    """Their modules are loaded by then, so CuPy has no cause to make a context."""
    backend = backend_for("cuda:0")

    def find():
        with backend.active():
            backend.launch_packed("mark_images", 0, b"")
        return sys.modules["cupy"].cuda.driver.ctxGetCurrent()

    assert find() == on_a_new_thread(find) != 0


def test_a_thread_leaves_its_pinned_memory_to_the_next(emulated):
    """Freeing it would wait for the device, and allocating it takes longer than an update."""
    backend = backend_for("cuda:0")
    values = np.arange(10)

    def upload():
        with backend.active():
            return backend.upload(values)

    on_a_new_thread(upload)
    gc.collect()
    pinned = set(emulated.pinned)
    arrays = [on_a_new_thread(upload) for _ in range(5)]
    assert emulated.streams.default[0].pending
    assert set(emulated.pinned) == pinned
    with backend.active():
        assert all(np.array_equal(values, received) for received in backend.download_all(arrays))


@pytest.mark.parametrize("kernels_are_loaded", [True, False])
def test_memory_that_torch_has_cached_is_taken_back(emulated, pool, monkeypatch, expected, kernels_are_loaded):
    torch = pytest.importorskip("torch")
    backend = backend_for("cuda:0")
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    capacity = emulated.memory.capacity
    if not kernels_are_loaded:
        sys.modules["cupy"].clear_memo()
        monkeypatch.setattr(backend, "_modules", {})
        monkeypatch.setattr(backend, "_launchers", threading.local())
    sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    monkeypatch.setattr(emulated.memory, "capacity", emulated.memory.used + (0 if kernels_are_loaded else 50_000))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(emulated.memory, "capacity", capacity))
    evaluator.update(RESULTS)
    assert emulated.memory.capacity == capacity
    assert_matches_reference(evaluator.finalize(), expected)


def test_a_dropped_evaluator_gives_its_memory_back(pool):
    evaluator = StreamingEvaluator(TRUTH, device="cuda")
    evaluator.update(RESULTS)
    assert pool.total_bytes()
    del evaluator
    assert pool.free_bytes() == 0


def test_evaluate_keeps_its_scratch_for_the_next_call(emulated, pool):
    dataset = gpucoco.Dataset.load(TRUTH)
    held = []
    for _ in range(4):
        gpucoco.evaluate(dataset, RESULTS, device="cuda")
        held.append(pool.total_bytes())
    assert pool.free_bytes() > 0
    assert held[-2] == held[-1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_warm_job_keeps_no_memory_for_good(pool):
    backend = backend_for("cuda:0")

    def job():
        with staying_warm():
            backend.empty(1000, np.uint8)
            backend.release_scratch()

    for line in itertools.count(1):
        stopped = interrupted(line, job)
        backend.release_memory()
        assert pool.total_bytes() == 0, line
        if not stopped:
            break


def test_cleanup_gives_the_memory_back(pool):
    torch = pytest.importorskip("torch")
    from gpucoco.torch import CocoEvaluator

    evaluator = CocoEvaluator(TRUTH, ["bbox"], device="cuda")
    evaluator.update(dict(zip(IDS, as_dicts(RESULTS, IDS, torch.from_numpy), strict=True)))
    evaluator.accumulate()
    gc.disable()
    try:
        during = pool.used
        evaluator.cleanup()
    finally:
        gc.enable()
    assert pool.used < during
    held = pool.total_bytes()  # The results that are kept may share a block with memory that is free.
    pool.free_all_blocks()
    assert pool.total_bytes() == held


def test_pinned_memory_is_our_own_and_is_reused(emulated):
    global_pool = sys.modules["cupy"].get_default_pinned_memory_pool()
    global_pool.free_all_blocks()
    before = len(emulated.pinned)
    backend = backend_for("cuda")
    sent = [np.full(20_000, number) for number in range(40)]
    with backend.active():
        results = [backend.download_later(backend.upload(values)) for values in sent[:10]]
        assert all((result() == values).all() for result, values in zip(results, sent, strict=False))
        del results
        grown = len(emulated.pinned)
        assert all((backend.download(backend.upload(values)) == values).all() for values in sent)
    gpucoco.evaluate(TRUTH, RESULTS, device="cuda")
    assert len(emulated.pinned) == grown <= before + 5
    assert not global_pool.n_free_blocks()


def test_several_arrays_cross_together(emulated):
    backend = backend_for("cuda")
    sent = [np.arange(5, dtype=np.uint8), np.empty((0, 3)), np.arange(12.0).reshape(3, 4).T]
    emulated.counts.clear()
    with backend.active():
        received = backend.download_all(backend.upload_all(sent))
    assert all(map(np.array_equal, sent, received))
    assert (emulated.counts["uploads"], emulated.counts["waits"]) == (1, 1)


@pytest.mark.parametrize(("offset", "stride"), [(4, 8), (0, 12)])
def test_a_misaligned_view_is_refused(cuda, offset, stride):
    cupy = sys.modules["cupy"]
    detections = as_detections(RESULTS, to_device)
    memory = cupy.zeros(2 * len(RESULTS), np.float64).data
    detections.scores = cupy.ndarray(len(RESULTS), np.float64, memory + offset, (stride,))
    with pytest.raises(InvalidAnnotation, match="scores is not aligned"):
        gpucoco.evaluate(TRUTH, detections)


def test_the_first_repeat_is_named_whatever_the_order_of_threads(device):
    ids = [IDS[0], IDS[1], IDS[1], IDS[0], IDS[1]]
    for _ in range(10):
        with pytest.raises(InvalidAnnotation, match=f"image 2 of the batch: image_ids is {IDS[1]},"):
            gpucoco.evaluate(TRUTH, Detections.from_dicts([{}] * 5, ids), device=device)


def test_the_cuda_extras_can_be_installed_beside_any_torch():
    """Torch pins one release of `cuda-toolkit`, and CuPy's `ctk` extra asks for another."""
    requirements = importlib.metadata.requires("gpucoco")
    for cuda in ("cuda12", "cuda13"):
        cupy, *libraries = [line.partition(";")[0] for line in requirements if f'"{cuda}"' in line]
        assert cupy == f"cupy-{cuda}x>=14.1"
        assert all(library.startswith("nvidia-cuda-") for library in libraries)

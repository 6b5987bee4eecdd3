"""What only a real GPU can show: stream order, other frameworks' arrays, and living beside a model."""

import gc

import numpy as np
import pytest

import gpucoco
from gpucoco import StreamingEvaluator, synthetic
from gpucoco.backend import backend_for
from tests.oracle import assert_same_summary

pytestmark = pytest.mark.gpu

SHAPE = synthetic.Shape(images=2000, categories=80, objects_per_image=7.3, detections_per_image=100)


@pytest.fixture(scope="module")
def run():
    """The dataset, the results' columns, and the CPU's summary, which the other tests tie to pycocotools."""
    objects, found = synthetic.generate(SHAPE)
    dataset = gpucoco.Dataset.load(synthetic.as_annotation_file(SHAPE, objects, found))
    return dataset, found, gpucoco.evaluate(dataset, synthetic.as_detections(found), device="cpu")


def batches(found, put, rows=20_000):
    for start in range(0, len(found["score"]), rows):
        yield {name: put(column[start : start + rows]) for name, column in found.items()}


def test_torch_tensors_made_on_a_side_stream_and_freed_at_once(run):
    torch = pytest.importorskip("torch")
    dataset, found, expected = run
    evaluator, side = StreamingEvaluator(dataset), torch.cuda.Stream()
    ready = list(batches(found, lambda column: torch.from_numpy(column).cuda()))
    torch.cuda.synchronize()
    for batch in ready:
        with torch.cuda.stream(side):
            late = {name: torch.zeros_like(column) for name, column in batch.items()}
            torch.cuda._sleep(20_000_000)  # an evaluator that did not wait would read the zeros
            for name, column in batch.items():
                late[name].copy_(column)
            evaluator.update(synthetic.as_detections(late))
            del late
            for column in batch.values():
                torch.full_like(column, -1)  # reuses the freed blocks
    assert evaluator.device == "cuda:0"
    assert_same_summary(evaluator.finalize(), expected)


def test_cupy_arrays_made_on_a_side_stream(run):
    import cupy

    dataset, found, expected = run
    evaluator = StreamingEvaluator(dataset)
    busy = cupy.RawKernel(
        'extern "C" __global__ void busy() { for (auto t = clock64(); clock64() - t < 20000000;); }', "busy"
    )
    with cupy.cuda.Stream(non_blocking=True):
        for batch in batches(found, cupy.asarray):
            late = {name: cupy.zeros_like(column) for name, column in batch.items()}
            busy((1,), (1,), ())
            for name, column in batch.items():
                late[name][...] = column
            evaluator.update(synthetic.as_detections(late))
    assert_same_summary(evaluator.finalize(), expected)


def test_jax_arrays(run, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA support")
    dataset, found, expected = run
    evaluator = StreamingEvaluator(dataset)
    for batch in batches(
        found, lambda column: jax.numpy.asarray(column.astype(np.int32) if column.dtype == np.int64 else column)
    ):
        evaluator.update(synthetic.as_detections(batch))
    assert evaluator.device == "cuda:0"
    assert_same_summary(evaluator.finalize(), expected)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("model_has_finished", [False, True])
def test_beside_a_model_that_has_taken_most_of_the_memory(run, model_has_finished):
    """Run alone, the first case also loads the kernels into what is left. In the second, torch has cached it all."""
    torch = pytest.importorskip("torch")
    dataset, found, expected = run
    ready = list(batches(found, lambda column: torch.from_numpy(column).cuda()))
    gc.collect()
    backend_for("cuda").release_memory()
    left = 4 << 20 if model_has_finished else 256 << 20
    model = [torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8, device="cuda")]
    try:
        if model_has_finished:
            model.clear()
        evaluator = StreamingEvaluator(dataset)
        for batch in ready:
            evaluator.update(synthetic.as_detections(batch))
        assert_same_summary(evaluator.finalize(), expected)
        assert backend_for("cuda").pool.total_bytes() < 32 << 20
    finally:
        model.clear()
        torch.cuda.empty_cache()


@pytest.mark.parametrize("merged_on", ["cpu", "cuda"])
def test_partials_cross_between_the_devices(run, merged_on):
    dataset, found, expected = run
    shards = [StreamingEvaluator(dataset, device=device) for device in ("cuda", "cpu")]
    for number, batch in enumerate(batches(found, np.asarray)):
        shards[number % 2].update(synthetic.as_detections(batch))
    partials = [shard.finalize_to_partial() for shard in shards]
    assert_same_summary(
        StreamingEvaluator.from_partials(dataset, None, partials, device=merged_on).snapshot(), expected
    )

"""Fixtures that run a test on the CPU, and on a real GPU if there is one or else on the emulated one."""

import functools
import gc
import importlib.util
import os
import types
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from gpucoco.backend import backend_for
from gpucoco.instances import summary
from tests import emulated_gpu
from tests.device_arrays import to_device
from tests.optional import missing_for_drawing

SHARED = Path(os.environ.get("GPUCOCO_SHARED") or Path(__file__).resolve().parents[2] / "shared")

collect_ignore = ["frameworks"]  # Each needs an environment of its own, which frameworks/run.py makes.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@functools.cache
def available_gpu(config):
    """The marker of the tests that can run: "gpu" or "emulated", since one process cannot have both; or None."""
    if config.getoption("--cpu-only") or importlib.util.find_spec("cupy_backends") is None:
        return None
    return "emulated" if config.getoption("--emulate") or not emulated_gpu.has_real_gpu() else "gpu"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than emulate, without a GPU")
    parser.addoption("--emulate", action="store_true", help="use the emulated GPU even if there is a real one")
    parser.addoption("--cpu-only", action="store_true", help="use neither")
    parser.addoption("--unpooled", action="store_true", help="allocate each GPU array apart, for compute-sanitizer")
    parser.addoption("--one-case-each", action="store_true", help="run only the first parameters of each test")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "emulated: needs the emulated GPU")
    config.addinivalue_line("markers", "kernels: also run under the sanitizers")
    config.addinivalue_line("markers", "posix: needs named pipes, signals, or files as POSIX has them")
    config.addinivalue_line("markers", "whole_gpu: fills the GPU, so nothing else may be using it")
    if config.getoption("--require-gpu") and available_gpu(config) != "gpu":
        raise pytest.UsageError("--require-gpu was given, but CuPy is not installed or finds no GPU")
    if available_gpu(config) == "emulated":
        emulated_gpu.install()
    if config.getoption("--unpooled"):  # An overrun within a pool's block would go unseen.
        backend_for("cuda:0").pool = types.SimpleNamespace(
            malloc=importlib.import_module("cupy.cuda.memory")._malloc, free_bytes=lambda: 0
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests for a GPU that is absent are deselected, so that a skip always means something unusual."""
    for item in items:
        if "emulated" in item.fixturenames:
            item.add_marker("emulated")
    absent = {"gpu", "emulated"} - {available_gpu(config)}
    runs = {item: not any(map(item.get_closest_marker, absent)) for item in items}
    if config.getoption("--one-case-each"):
        seen = set()
        for item in filter(runs.get, items):
            if item.get_closest_marker(available_gpu(config)):
                runs[item] = item.function not in seen and "pool" not in item.fixturenames
                seen.add(item.function)
    config.hook.pytest_deselected(items=[item for item in items if not runs[item]])
    items[:] = filter(runs.get, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if name := missing_for_drawing(error):
            pytest.skip(f"{name} is not installed")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs a POSIX system")
    return (yield from pytest_runtest_call())


@pytest.fixture
def emulated(monkeypatch):
    """The emulated GPU's `Runtime`. Chunks are tiny, so that small tests cross their ends."""
    runtime = emulated_gpu.install()
    runtime.random.seed(0)
    runtime.counts.clear()
    monkeypatch.setattr(backend_for("cuda:0"), "chunk_rows", 16)
    monkeypatch.setattr(backend_for("cuda:0"), "chunk_hits", 8)
    yield runtime
    runtime.streams.drain()  # Work that nobody waited for may still have a fault in it.


@pytest.fixture
def pool(emulated):
    """An empty pool for gpucoco on "cuda:0", with `used`, `peak` and `allocations_left`."""
    backend = backend_for("cuda:0")
    gc.collect()
    earlier, backend.pool = backend.pool, type(backend.pool)()
    yield backend.pool
    backend.pool = earlier


class Device(str):
    """A device's name, with `put` to make a caller's array there from a NumPy one."""

    put = staticmethod(np.asarray)
    for_torch = "cpu"  # Torch's own kernels cannot run on the emulated GPU.


GPUS = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("emulated", "gpu")]


def _device(request):
    if request.param == "cpu":
        return Device("cpu")
    device = Device("cuda:0")
    device.put = to_device
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    else:
        device.for_torch = "cuda:0"
    return device


device = pytest.fixture(_device, name="device", params=["cpu", *GPUS])
cuda = pytest.fixture(_device, name="cuda", params=GPUS)


@pytest.fixture
def as_recorded(monkeypatch):
    """Recorded figures were summed by NumPy 2.3 or later. Beside an older one, gpucoco would sum as that does."""
    monkeypatch.setattr(summary, "_SUM_BLOCK", 2**40)


@pytest.fixture
def real_data():
    """Public data with reference figures, kept beside the repository."""
    if not (SHARED / "real").is_dir():
        pytest.skip("the public data is not at ../shared/real")
    return SHARED / "real"

"""Fixtures that run a test on every backend: the CPU, the simulated GPU, and a real GPU where there is one."""

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from gpucoco.backend import backend_for
from tests.simulated_gpu import SimulatedCupy

SHARED = Path(__file__).resolve().parents[2] / "shared"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@functools.cache
def has_gpu():
    return importlib.util.find_spec("cupy") is not None and importlib.import_module("cupy").is_available()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")
    parser.addoption("--unpooled", action="store_true", help="allocate each GPU array apart, for compute-sanitizer")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "kernels: also run under the sanitizers")
    config.addinivalue_line("markers", "whole_gpu: fills the GPU, so nothing else may be using it")
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("--require-gpu was given, but CuPy is not installed or finds no GPU")
    if config.getoption("--unpooled"):  # an overrun within a pool's block would go unseen
        backend_for("cuda:0").pool = types.SimpleNamespace(malloc=None, free_bytes=lambda: 0)


def pytest_collection_modifyitems(config, items):
    """Without a GPU its tests are deselected, so that a skip always means something unusual."""
    absent = [] if has_gpu() else [item for item in items if item.get_closest_marker("gpu")]
    config.hook.pytest_deselected(items=absent)
    items[:] = [item for item in items if not absent or not item.get_closest_marker("gpu")]


@pytest.fixture
def simulated_gpu(monkeypatch):
    """The stand-in for CuPy, in place as "cuda:0". Chunks are tiny, so that small tests cross their ends."""
    cupy = SimulatedCupy()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    cupy.backend = backend_for("cuda:0")
    cupy.backend.chunk_rows = 16
    return cupy


class Device(str):
    """A device's name, with `put` to make a caller's array there from a NumPy one."""

    put = staticmethod(np.asarray)
    for_torch = "cpu"  # torch cannot use the simulated GPU


@pytest.fixture(params=["cpu", "simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return Device("cpu")
    device = Device("cuda:0")
    if request.param == "simulated":
        device.put = request.getfixturevalue("simulated_gpu").to_device
    else:
        device.put, device.for_torch = sys.modules["cupy"].asarray, "cuda:0"
    return device


@pytest.fixture
def real_data():
    """Public data with reference figures, kept beside the repository."""
    if not (SHARED / "real").is_dir():
        pytest.skip("the public data is not at ../shared/real")
    return SHARED / "real"

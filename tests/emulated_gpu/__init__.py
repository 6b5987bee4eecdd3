"""An emulated GPU: the real CuPy and NVRTC over a mock CUDA runtime. A run on it is no run on a GPU.

capsules.py      puts Python functions in the place of CuPy's calls to CUDA
runtime.py       those functions: two devices, their contexts, copies, modules and launches
streams.py       queues of work, which runs only when something waits for it
memory.py        device memory and the state of each of its bytes
pools.py         a CuPy memory pool that tells memory.py where each array begins and ends
kernels.py       gpucoco's kernels, built from their CUDA branch with every load and store checked
cupy_kernels.py  CuPy's own kernels, Thrust and CUB, in NumPy
costs.py         a runtime that checks nothing, and counts and times instead
"""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.emulated_gpu.builds import CACHE

CUPY_VERSION = "14.2.0"  # The emulation reaches into CuPy's internals, so the `test` extra pins this release.


def has_real_gpu():
    """Asks CUDA without importing `cupy`, which must not be loaded before `install`."""
    if install.cache_info().currsize:
        return False
    from cupy_backends.cuda.api import runtime

    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False


def on_a_new_thread(function, *arguments):
    """It has GPU 0 as its current device, but no context. It has ended by the time this returns."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@functools.cache
def install():
    """Makes CuPy run on the emulated GPU for the rest of this process. Returns its `Runtime`."""
    from tests.emulated_gpu.runtime import Runtime

    runtime = put_under_cupy(Runtime())

    from tests.emulated_gpu import pools

    pools.install(runtime)
    return runtime


def put_under_cupy(runtime):
    """Imports CuPy with its calls to CUDA going to `runtime`, which is returned."""
    if "cupy" in sys.modules:
        raise RuntimeError("the emulated GPU must be installed before cupy is imported")
    from tests.emulated_gpu import capsules

    os.environ.setdefault("CUPY_CACHE_DIR", str(CACHE / "cupy"))
    capsules.redirect(runtime.cuda_calls())

    import cupy

    from tests.emulated_gpu import cupy_kernels

    if cupy.__version__ != CUPY_VERSION:
        raise RuntimeError(f"the emulated GPU is written for CuPy {CUPY_VERSION}, not {cupy.__version__}")
    cupy_kernels.install(runtime)
    return runtime

"""What `gpucoco doctor` finds out: which device would be used and why, and whether that device gives the right bits."""

from __future__ import annotations

import platform
import time
from collections.abc import Iterator

import numpy as np

import gpucoco
from gpucoco.backend import backend_for
from gpucoco.backend.cpu import thread_count
from gpucoco.backend.cuda import CudaBackend
from gpucoco.data.reach import why_unreachable
from gpucoco.doctor import sample
from gpucoco.doctor.torch_build import TorchBuild, advice, find_torch
from gpucoco.errors import DeviceUnavailable


def examine(device: str = "auto") -> Iterator[tuple[str, str]]:
    """Gives each finding as soon as it is made, as a topic and a sentence.

    It ends with `DeviceUnavailable` if gpucoco cannot rightly use a GPU that was asked for, or torch's NVIDIA card.
    """
    system = f"{platform.system()} {platform.machine()}"
    yield "gpucoco", f"{gpucoco.__version__}, on Python {platform.python_version()}, NumPy {np.__version__}, {system}"
    on_cpu = sample.evaluate_all(np.asarray, "cpu")
    yield "CPU", f"scored a small example of {sample.DESCRIPTION}, and uses up to {thread_count()} thread(s)"
    torch = find_torch()
    yield "torch", advice(torch)
    if torch.accelerator not in (None, "cuda"):
        yield "Tensors", _copied(str(torch.accelerator))
        if device == "auto":
            yield "Device", f"the CPU, since {why_unreachable(torch.accelerator)}"
            return
    if device == "cpu":
        yield "Device", "the CPU, as asked"
        return

    try:
        backend = backend_for("cuda" if device == "auto" else device)
    except DeviceUnavailable as error:
        yield "GPU", f"none that gpucoco can use: {error}"
        if device != "auto":
            raise
        yield "Device", "the CPU, since there is no GPU to use"
        if torch.accelerator == "cuda":
            yield "Tensors", _copied("cuda")
            raise DeviceUnavailable("torch has a GPU that gpucoco could use, but cannot yet; see above") from None
        return
    assert isinstance(backend, CudaBackend)
    yield from _examine_gpu(backend, torch, on_cpu)
    yield "Device", f"{backend.device} for arrays that lie on it, or if asked for; the CPU for files and host arrays"


def _copied(accelerator: str) -> str:
    return f"those on {accelerator} are copied to the host and scored on the CPU, with one warning"


def _examine_gpu(backend: CudaBackend, torch: TorchBuild, on_cpu: dict[str, bytes]) -> Iterator[tuple[str, str]]:
    yield "GPU", backend.description()
    try:
        start = time.perf_counter()
        kernels = backend.compile_all()
        yield "Kernels", f"{kernels} are compiled and in CuPy's cache, after {time.perf_counter() - start:.1f} s"
        # The example arrives as the user's own batches would.
        owner = "torch" if torch.accelerator == "cuda" else "CuPy"
        with backend.selected():
            on_gpu = sample.evaluate_all(sample.uploader(owner, backend.device), "auto")
    except Exception as error:  # NVRTC, the driver, CuPy and torch each have errors of their own.
        raise DeviceUnavailable(f"{backend.device} could not run the kernels: {error!r}") from error
    if differing := [name for name in on_cpu if on_gpu[name] != on_cpu[name]]:
        raise DeviceUnavailable(
            f"{backend.device} and the CPU differ in {', '.join(differing)}. Evaluate on the CPU, and report this"
        )
    yield "Check", f"from {owner}'s arrays on the GPU, the example's figures and curves equal the CPU's bit for bit"

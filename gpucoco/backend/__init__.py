"""The two devices behind one interface."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Protocol, TypeAlias

from gpucoco.backend.arrays import Array, Packed, View, starts
from gpucoco.backend.base import MOST_ROWS, Backend, Key, Table, index_key, score_key
from gpucoco.backend.cpu import CpuBackend
from gpucoco.backend.cuda import CudaBackend
from gpucoco.errors import DeviceUnavailable, InvalidConfig

__all__ = [
    "MOST_ROWS",
    "Array",
    "Backend",
    "Device",
    "Key",
    "Packed",
    "Table",
    "View",
    "backend_at",
    "backend_for",
    "index_key",
    "score_key",
    "starts",
]

_CPU = CpuBackend()
_GET_CUPY = (
    "Install gpucoco's extra for your CUDA version, [cuda12] or [cuda13] (`gpucoco doctor` says which), "
    "or keep the evaluation and its input on the CPU"
)


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


Device: TypeAlias = str | TorchDevice


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def backend_for(device: str) -> Backend:
    """The backend of "cpu", "cuda" (the current GPU) or "cuda:N"."""
    if device == "cpu":
        return _CPU
    if not re.fullmatch(r"cuda(:\d+)?", device):
        raise InvalidConfig(f'device is {device!r}; it must be "auto", "cpu", "cuda" or "cuda:N"')
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceUnavailable(f"{device} needs CuPy ({error}). {_GET_CUPY}") from None
    if _release(cupy.__version__) < (14, 1):  # 14.0 sorts wrongly when memory is short, and 13 was never tested.
        raise DeviceUnavailable(f"{device} needs CuPy 14.1 or later, not {cupy.__version__}. {_GET_CUPY}")
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceUnavailable(
            f"{device} needs an NVIDIA GPU and driver ({error}). Install them, or evaluate on the CPU"
        ) from None
    index = int(device[5:]) if ":" in device else cupy.cuda.runtime.getDevice()
    if index >= count:
        raise DeviceUnavailable(f"there is no {device}: this process sees {count} GPU(s)")
    return _cuda_backend(cupy, index)


_cuda_backend = functools.cache(CudaBackend)
backend_at = functools.cache(backend_for)  # This is for where an array lies, which never depends on the current GPU.

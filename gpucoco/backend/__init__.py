"""The two devices behind one interface."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from gpucoco.backend.arrays import Array, Packed, View, starts
from gpucoco.backend.base import MOST_ROWS, Backend, Key, Table, index_key, score_key
from gpucoco.backend.cpu import CpuBackend
from gpucoco.errors import DeviceUnavailable, InvalidConfig, option

if TYPE_CHECKING:
    from gpucoco.backend.cuda import CudaBackend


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
    "cuda_advice",
    "index_key",
    "score_key",
    "starts",
]

_CPU = CpuBackend()
_EXTRAS = {"12": "cuda12", "13": "cuda13"}  # By CUDA's major release.


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


Device: TypeAlias = str | TorchDevice


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def cuda_advice(release: str | None) -> str:
    """What to install beside a torch for this CUDA release. Two major releases in one process may clash."""
    if release is None:
        return "Install gpucoco's extra for your CUDA version, [cuda12] or [cuda13]; nvidia-smi shows which"
    if extra := _EXTRAS.get(release.partition(".")[0]):
        return f'Install gpucoco\'s extra [{extra}], which needs NumPy 2: pip install ".[{extra}]" in the clone'
    return f"No extra suits a torch for CUDA {release}; the GPU takes one for CUDA {' or '.join(_EXTRAS)}"


def _how_to_get_cupy() -> str:
    torch = sys.modules.get("torch")
    return cuda_advice(torch.version.cuda if torch else None)


def backend_for(device: str) -> Backend:
    """The backend of "cpu", "cuda" (the current GPU) or "cuda:N"."""
    if device == "cpu":
        return _CPU
    if not re.fullmatch(r"cuda(:\d+)?", device):
        raise InvalidConfig(f'{option("device")} is {device!r}; it must be "auto", "cpu", "cuda" or "cuda:N"')
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:  # A CuPy for another CUDA or NumPy fails in many ways.
        raise DeviceUnavailable(
            f"{device} needs CuPy ({' '.join(str(error).split()):.200}). {_how_to_get_cupy()}"
        ) from None
    if _release(cupy.__version__) < (14, 1):  # 14.0 sorts wrongly when memory is short, and 13 was never tested.
        raise DeviceUnavailable(f"{device} needs CuPy 14.1 or later, not {cupy.__version__}. {_how_to_get_cupy()}")
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceUnavailable(
            f"{device} needs an NVIDIA GPU, and a driver that suits this CuPy ({error}). {_how_to_get_cupy()}"
        ) from None
    index = int(device[5:]) if ":" in device else cupy.cuda.runtime.getDevice()
    if index >= count:
        raise DeviceUnavailable(f"there is no {device}: this process sees {count} GPU(s)")
    return _cuda_backend(cupy, index)


@functools.cache
def _cuda_backend(cupy: Any, index: int) -> CudaBackend:
    """CuPy imports without NVRTC or CUDA's headers, and beside a card that is too old. Only compiling tells."""
    from gpucoco.backend.cuda import CudaBackend

    backend = CudaBackend(cupy, index)
    try:
        with backend.active():
            backend.launch_packed("take_rows", 0, b"")
    except MemoryError:
        raise
    except Exception as error:  # NVRTC, the driver, CuPy and its library finder each have errors of their own.
        cause = f"{type(error).__name__}: {str(error).strip():.200}".splitlines()[0]
        raise DeviceUnavailable(f"CuPy cannot compile for cuda:{index} ({cause}). {_how_to_get_cupy()}") from error
    return backend


backend_at = functools.cache(backend_for)  # For where an array lies, which never depends on the current GPU.

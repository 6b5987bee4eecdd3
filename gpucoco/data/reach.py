"""The one rule for arrays that the kernels cannot reach: those on MPS, XPU or ROCm, or on CUDA without a working CuPy.

They are copied to the host and scored there, so that no training run is lost to its evaluator.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpucoco.backend import backend_for
from gpucoco.backend.arrays import copied_to_host, device_of
from gpucoco.data.batches import PER_SLOT, Batch
from gpucoco.errors import DeviceUnavailable, option

B = TypeVar("B", bound=Batch)
Warn = Callable[[Iterable[tuple[str, str]]], None]  # Takes pairs of a warning's kind and its message.


@functools.cache
def why_unreachable(device: str) -> str | None:
    """Why the kernels cannot run where arrays lie, with any remedy; or None if they can."""
    if device == "cpu":
        return None
    if not device.startswith("cuda"):
        return "gpucoco's kernels run only on NVIDIA GPUs and on the CPU"
    try:
        backend_for(device)
    except DeviceUnavailable as error:
        return str(error)
    return None


def within_reach(batch: B, chosen_device: str, warn: Warn) -> tuple[B, str]:
    """The batch or its copy on the host, and where that lies. `chosen_device` is the caller's `device` option."""
    device = batch.device()
    if device == "cpu":
        return batch, device
    if chosen_device != "cpu":
        if (reason := why_unreachable(device)) is None:
            return batch, device
        if chosen_device != "auto":
            raise batch.error(
                f"the arrays are on {device}, but {reason}. Pass {option('device', 'auto')} to score them on the CPU"
            )
        warn([("unreachable", f"arrays on {device} are copied to the host and scored on the CPU, because {reason}")])
    on_host = copy.copy(batch)
    for name in (*PER_SLOT, *batch.COLUMNS):
        setattr(on_host, name, _column_on_host(getattr(batch, name), name))
    return on_host, "cpu"


def _column_on_host(column: Any, name: str) -> Any:
    if name in ("masks", "prototypes") and isinstance(column, list | tuple):
        return [_column_on_host(part, "an image's masks") for part in column]
    return column if device_of(column, name) == "cpu" else copied_to_host(column, name)

"""Which torch is installed, and which accelerator it sees."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any, NamedTuple

from gpucoco.backend import cuda_advice


class TorchBuild(NamedTuple):
    version: str | None = None  # None if torch is absent or broken.
    cuda: str | None = None  # The CUDA release that it was built for.
    accelerator: str | None = None  # "cuda", "rocm", "mps" or "xpu", if it sees one.
    problem: str = "not installed"


def find_torch() -> TorchBuild:
    if importlib.util.find_spec("torch") is None:
        return TorchBuild()
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:  # It lacks one of its shared libraries.
        return TorchBuild(problem=f"installed, but it cannot be imported ({error})")
    return TorchBuild(torch.__version__, torch.version.cuda, _accelerator(torch))


def _accelerator(torch: Any) -> str | None:
    kinds = {
        "rocm" if torch.version.hip else "cuda": torch.cuda,
        "mps": torch.backends.mps,
        "xpu": getattr(torch, "xpu", None),  # Older releases lack it.
    }
    return next((kind for kind, module in kinds.items() if module and module.is_available()), None)


def advice(torch: TorchBuild) -> str:
    if torch.version is None:
        return f"{torch.problem}. For a GPU: {cuda_advice(None)}"
    if torch.cuda is None:
        seen = f"an accelerator ({torch.accelerator})" if torch.accelerator else "no accelerator"
        return f"{torch.version}, built without CUDA, and it sees {seen}. It needs no CUDA extra"
    built = f"{torch.version}, built for CUDA {torch.cuda}, and it sees {'a' if torch.accelerator else 'no'} GPU"
    return f"{built}. For a GPU: {cuda_advice(torch.cuda)}"

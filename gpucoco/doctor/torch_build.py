"""Which of gpucoco's extras suits the torch that is installed."""

from __future__ import annotations

import importlib
import importlib.util
from typing import NamedTuple

_EXTRAS = {"12": "cuda12", "13": "cuda13"}  # The keys are CUDA's major versions.
_BY_DRIVER = "For a GPU, install [cuda13] if nvidia-smi shows CUDA 13 or later, and otherwise [cuda12]"


class TorchBuild(NamedTuple):
    version: str | None = None  # It is None if torch is absent or broken.
    cuda: str | None = None  # This is the CUDA release that it was built for.
    sees_gpu: bool = False
    problem: str = "not installed"


def find_torch() -> TorchBuild:
    if importlib.util.find_spec("torch") is None:
        return TorchBuild()
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:  # It lacks one of its shared libraries.
        return TorchBuild(problem=f"installed, but it cannot be imported ({error})")
    # A build for ROCm also says that CUDA is available.
    return TorchBuild(torch.__version__, torch.version.cuda, bool(torch.version.cuda) and torch.cuda.is_available())


def advice(torch: TorchBuild) -> str:
    """Two major releases of CUDA's libraries in one process may clash, so the extra follows torch."""
    if torch.version is None:
        return f"{torch.problem}. {_BY_DRIVER}"
    if torch.cuda is None:
        return f"{torch.version}, built without CUDA. Its tensors are evaluated on the CPU, which needs no CUDA extra"
    built = f"{torch.version}, built for CUDA {torch.cuda}, and it sees {'a' if torch.sees_gpu else 'no'} GPU"
    if extra := _EXTRAS.get(torch.cuda.partition(".")[0]):
        return f'{built}. The extra for it is [{extra}]: pip install ".[{extra}]" in the clone, which needs NumPy 2'
    return f"{built}. No extra suits it: use a torch for CUDA {' or '.join(_EXTRAS)}, or move the tensors to the CPU"

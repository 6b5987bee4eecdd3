"""All that `compat`, `torch` and `cli` may take from below the evaluator, beside the analyses."""

from gpucoco.backend import backend_for
from gpucoco.backend.arrays import host_array, never_compiled, plain_tensor
from gpucoco.backend.base import staying_warm
from gpucoco.state.partial.format import rank_of
from gpucoco.state.partial.merge import could_be_padding

__all__ = [
    "could_be_padding",
    "host_array",
    "never_compiled",
    "plain_tensor",
    "rank_of",
    "release_memory",
    "staying_warm",
]


def release_memory(device: str) -> None:
    """Gives the device back the cached memory that no evaluator or summary uses."""
    backend_for(device).release_memory()

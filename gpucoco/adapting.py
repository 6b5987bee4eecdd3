"""All that `compat`, `torch` and `cli` may take from below the evaluator, beside the analyses."""

import sys

from gpucoco.backend import backend_for
from gpucoco.backend.arrays import host_array, never_compiled, plain_tensor
from gpucoco.backend.base import staying_warm
from gpucoco.data.reach import why_unreachable
from gpucoco.errors import InvalidConfig
from gpucoco.instances.figures import list_figures
from gpucoco.params import Params
from gpucoco.state.partial.format import rank_of
from gpucoco.state.partial.merge import could_be_padding

__all__ = [
    "can_reach",
    "could_be_padding",
    "figure_names",
    "host_array",
    "never_compiled",
    "plain_tensor",
    "rank_of",
    "release_memory",
    "staying_warm",
]


def can_reach(device: object) -> bool:
    """Whether the kernels can run on a device of torch's."""
    is_amd = str(device).startswith("cuda") and sys.modules["torch"].version.hip
    return not is_amd and why_unreachable(str(device)) is None


def figure_names(params: Params, protocol: str, parity: str) -> list[str]:
    """The keys that `Summary.metrics` will have under a protocol. There are none if it refuses the parameters."""
    try:
        params = params.resolved(protocol)
    except InvalidConfig:
        return []
    return [figure.name for listed in list_figures(params, params.caps, parity == "strict") for figure in listed]


def release_memory(device: str) -> None:
    """Gives the device back the cached memory that no evaluator or summary uses."""
    backend_for(device).release_memory()

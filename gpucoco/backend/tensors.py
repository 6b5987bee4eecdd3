"""What gpucoco has to know of torch. It never imports torch: a program that has tensors has done that already."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpucoco.errors import InvalidAnnotation

P = ParamSpec("P")
T = TypeVar("T")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain_tensor(tensor: Any, field: str) -> Any:
    """The same values in a tensor whose pointer and strides describe them. Most tensors are that already."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return plain_tensor(_unwrapped(tensor, field), field)
    if tensor.is_nested:
        raise InvalidAnnotation(f"{field} is a nested tensor; give one tensor per image, from its unbind()")
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _unwrapped(tensor: Any, field: str) -> Any:
    """The tensor within a wrapper, which has no memory of its own."""
    if hasattr(tensor, "trigger_wait"):  # This is the result of a functional collective, which may not have finished.
        return tensor.trigger_wait()
    if not hasattr(tensor, "placements"):
        raise InvalidAnnotation(f"{field} is a {type(tensor).__name__}, which holds no numbers; give a plain tensor")
    # A DTensor that is split among ranks is not gathered here, since the other ranks might not make the same call.
    splits = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(ranks > 1 and not placement.is_replicate() for placement, ranks in splits):
        raise InvalidAnnotation(
            f"{field} is a DTensor that is split among ranks; give its to_local() for this rank's part, or its "
            "full_tensor()"
        )
    return tensor.to_local()


def free_torch_cache() -> None:
    """Has torch give the GPU memory that it has cached, and is not using, back to the driver."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `torch.compile` run this function as it is, instead of tracing into it."""
    untraced: Callable[P, T] | None = None

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal untraced
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if untraced is None:
            untraced = sys.modules["torch"].compiler.disable(function)
        return untraced(*args, **kwargs)

    return run

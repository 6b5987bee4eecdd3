"""torchmetrics' `Metric`, for a state that is large, and that threads may share."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torchmetrics import Metric

from gpucoco.atomic import Lock
from gpucoco.backend.arrays import never_compiled

_WRAPPED = ("update", "compute")


def _wrapped_at_each_call(owner: type, name: str) -> Callable[..., Any]:
    method = getattr(owner, name)

    @functools.wraps(method)
    def run(self: BaseMetric, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not owner:  # A subclass calls, from within its own wrapper.
            return method(self, *args, **kwargs)
        with self._lock:
            return getattr(self, f"_wrap_{name}")(types.MethodType(method, self))(*args, **kwargs)

    return never_compiled(run)


class BaseMetric(Metric):
    """It is freed with its last reference. Threads take turns at `update` and `compute`, and neither is compiled.

    `Metric` keeps wrappers of those two methods in each instance. They refer back to it, so its memory would wait for a
    cyclic collection, which a full GPU does not bring about. Here the class wraps them instead.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _WRAPPED:
            setattr(cls, name, _wrapped_at_each_call(cls, name))

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._drop_wrappers()
        self._lock = Lock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_lock": Lock(), **state})
        self._drop_wrappers()

    def _drop_wrappers(self) -> None:
        for name in _WRAPPED:
            del vars(self)[name]

"""NVTX ranges around the stages, and a stopwatch on the same stages."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import nvtx

P = ParamSpec("P")
T = TypeVar("T")


class _Stopwatch:
    """Charges each moment to the innermost stage."""

    def __init__(self, synchronize: Callable[[], object]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._synchronize = synchronize
        self._current = "other"
        self._since = time.perf_counter()

    def switch_to(self, name: str) -> str:
        self._synchronize()
        now = time.perf_counter()
        self.seconds[self._current] += now - self._since
        previous, self._current, self._since = self._current, name, now
        return previous


_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


def stage(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function as a stage: a range in the NVTX domain "gpucoco"."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        annotated: Callable[P, T] = nvtx.annotate(name, domain="gpucoco")(function)

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            stopwatch = _stopwatch.get()
            if stopwatch is None:
                return annotated(*args, **kwargs)
            outer = stopwatch.switch_to(name)
            try:
                return annotated(*args, **kwargs)
            finally:
                stopwatch.switch_to(outer)

        return run

    return decorate


@contextmanager
def time_stages(synchronize: Callable[[], object] = lambda: None) -> Iterator[dict[str, float]]:
    """Collect the seconds spent in each stage. On a GPU, pass a function that waits for the device."""
    stopwatch = _Stopwatch(synchronize)
    token = _stopwatch.set(stopwatch)
    try:
        yield stopwatch.seconds
    finally:
        stopwatch.switch_to("other")
        _stopwatch.reset(token)

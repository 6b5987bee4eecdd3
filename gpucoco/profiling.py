"""NVTX ranges around the stages, and observers of the same stages: a stopwatch, or a progress bar."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# NVTX finds a profiler through this variable, which Nsight sets. Without one, loading it would only cost time.
_NVTX = importlib.import_module("nvtx") if "NVTX_INJECTION64_PATH" in os.environ and sys.platform != "darwin" else None

OUTSIDE = "other"  # the stage of whatever is in no stage


class Observer(Protocol):
    def switch_to(self, name: str) -> str:
        """Called as each stage begins or resumes. Returns the stage that it follows."""

    def advance(self, done: int, total: int) -> None:
        """How far the current stage has come, in any unit."""


class _Stopwatch:
    """Charges each moment to the innermost stage."""

    def __init__(self, synchronize: Callable[[], object]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._synchronize = synchronize
        self._current = OUTSIDE
        self._since = time.perf_counter()

    def switch_to(self, name: str) -> str:
        self._synchronize()
        now = time.perf_counter()
        self.seconds[self._current] += now - self._since
        previous, self._current, self._since = self._current, name, now
        return previous

    def advance(self, done: int, total: int) -> None:
        pass


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def report_progress(done: int, total: int) -> None:
    if (observer := _observer.get()) is not None:
        observer.advance(done, total)


def stage(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function as a stage: a range in the NVTX domain "gpucoco"."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        annotated: Callable[P, T] = _NVTX.annotate(name, domain="gpucoco")(function) if _NVTX else function

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            observer = _observer.get()
            if observer is None:
                return annotated(*args, **kwargs)
            outer = observer.switch_to(name)
            try:
                return annotated(*args, **kwargs)
            finally:
                observer.switch_to(outer)

        return run

    return decorate


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        observer.switch_to(OUTSIDE)
        _observer.reset(token)


@contextmanager
def time_stages(synchronize: Callable[[], object] = lambda: None) -> Iterator[dict[str, float]]:
    """A context manager that gives {stage: seconds}. On a GPU, `synchronize` must be a function that waits for it."""
    stopwatch = _Stopwatch(synchronize)
    with observed_by(stopwatch):
        yield stopwatch.seconds

"""Changes that happen whole or not at all, even under Ctrl-C, and one thread at a time."""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

Change = functools.partial[Any]  # One call of a built-in that cannot fail, such as `setattr` or `list.extend`.


def assignment(owner: object, name: str, value: object) -> Change:
    return functools.partial(operator.setitem, vars(owner), name, value)


def publish(*changes: Change) -> None:
    """Makes all the changes. Python handles a signal only between its own instructions, and runs none between these."""
    collections.deque(map(_call, changes), maxlen=0)


_call: Callable[[Change], object] = operator.methodcaller("__call__")


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose owner can still be copied and pickled. The copy is unlocked."""

    def __init__(self) -> None:
        _LOCKS.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A child has none of its parent's other threads. What they had not yet published is simply absent."""
    for lock in _LOCKS:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class cached_property(functools.cached_property[T]):
    """Before Python 3.12, the standard one has a lock for all instances, which a forked child may find taken."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = contextlib.nullcontext()

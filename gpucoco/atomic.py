"""Changes that happen whole or not at all, even under Ctrl-C, and one thread at a time."""

from __future__ import annotations

import _thread
import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

Change = functools.partial[Any]  # This is one call of a built-in that cannot fail, such as `setattr` or `list.extend`.


def assignment(owner: object, name: str, value: object) -> Change:
    return functools.partial(operator.setitem, vars(owner), name, value)


def publish(*changes: Change) -> None:
    """Makes all the changes. Python handles a signal only between its own instructions, and runs none between these."""
    collections.deque(map(_call, changes), maxlen=0)


_call: Callable[[Change], object] = operator.methodcaller("__call__")


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose owner can still be copied and pickled. The copy is unlocked."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()

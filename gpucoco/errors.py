"""The errors and the warning that gpucoco raises, and how their messages spell an option."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

# The options that the running command has flags for. Empty for a caller in Python.
FLAGS: ContextVar[Collection[str]] = ContextVar("FLAGS", default=())


def worded(for_python: str, for_command: str) -> str:
    """Whichever words suit the caller. Like `option`, it must be called when the message is made, not at import."""
    return for_command if FLAGS.get() else for_python


def option(name: str, value: object = ...) -> str:
    """An option as the caller would type it, with its value if one is given: max_dets=[1, 10] or --max-dets 1,10."""
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name not in FLAGS.get():
        literal = f"[{text}]" if isinstance(value, list | tuple) else f'"{text}"' if isinstance(value, str) else text
        return name if value is ... else f"{name}={literal}"
    if name == "use_cats":
        return "--no-cats" if value is False else "categories (no --no-cats)"
    flag = "--" + name.replace("_", "-")
    if value is ... or value is True:
        return flag
    return f"no {flag}" if value is None or value is False else f"{flag} {text.replace(', ', ',')}"


def box_format_option() -> str:
    """The command has a choice of box formats only for a folder of text."""
    flags = "x, y, width, height in a file; --box-format or --gt-box-format for a folder of text"
    return worded("box_format", f"box format ({flags})")


class EvalError(Exception):
    """Base of every error that gpucoco raises for its input, its configuration or its state."""


class InvalidConfig(EvalError, ValueError):
    """A parameter or option is wrong, or the call does not fit the evaluator's state."""


class InvalidAnnotation(EvalError, ValueError):
    """Ground truth or detections cannot be scored as given."""


class DeviceUnavailable(EvalError, RuntimeError):
    """The device that was asked for cannot be used."""


class OutOfBudget(EvalError, MemoryError):
    """An update or merge would hold more than the `MemoryBudget`. The evaluator is as it was before.

    It has `used_bytes`, `needed_bytes`, `budget_bytes`, and the `breakdown` of what is in use.
    """

    def __init__(self, used_bytes: int, needed_bytes: int, budget_bytes: int, breakdown: Mapping[str, int]) -> None:
        self.used_bytes, self.needed_bytes, self.budget_bytes = used_bytes, needed_bytes, budget_bytes
        self.breakdown = dict(breakdown)
        parts = ", ".join(f"{name} {size:,}" for name, size in breakdown.items())
        super().__init__(
            f"this needs {needed_bytes:,} bytes in all, over the budget of {budget_bytes:,}; {used_bytes:,} are in use "
            f"({parts}). Pass a larger {worded('MemoryBudget', '--budget')}, or fewer detections"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.used_bytes, self.needed_bytes, self.budget_bytes, self.breakdown)


class PerPairOverflow(EvalError):
    """The `per_pair` table would have more rows than allowed."""


class RankFailed(EvalError, RuntimeError):
    """Another rank of a distributed evaluation raised an error."""


class PartialError(EvalError, ValueError):
    """Base of the errors of reading and merging partials."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message if position is None else f"partial {position} {message}")
        self._position = position  # Of the partial at fault, among those given.


class PartialFormatMismatch(PartialError):
    """The bytes are damaged, are no partial, or come from another kind of evaluation."""


class PartialDatasetMismatch(PartialError):
    """The partial was made with other ground truth."""


class PartialParamsMismatch(PartialError):
    """The partial was made with other parameters."""


class PartialRankCollision(PartialError):
    """In strict mode, a rank id is missing or repeated."""


class PartialPartitionOverlap(PartialError):
    """An image is in two partials."""


class EvalWarning(UserWarning):
    """The result stands, but may rest on a mistake, differs from pycocotools', or is near the memory budget."""


def warn(message: str) -> None:
    """Gives an `EvalWarning` that points at the line which called into gpucoco."""
    import traceback

    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outermost = max(level for level, file in enumerate(files, 1) if file.startswith(os.path.dirname(__file__) + os.sep))
    warnings.warn(message, EvalWarning, stacklevel=outermost + 1)


class WarnOnce:
    """Gives each kind of warning once. One that is raised as an error does not count as given."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def __call__(self, findings: Iterable[tuple[str, str]]) -> None:
        """Each finding is a kind and its message."""
        for kind, message in findings:
            if kind not in self.given:
                warn(message)
                self.given.add(kind)

    def start_epoch(self) -> None:
        """Lets the warnings that describe one epoch's data, and no lasting mistake, be given again."""
        self.given -= {"budget", "non-finite"}

"""Shows on a terminal which stage a long run is in."""

from __future__ import annotations

import importlib
import sys
import time
from typing import Any

from gpucoco.profiling import OUTSIDE

QUIET_SECONDS = 0.5  # A shorter run shows nothing, and does not load tqdm.
REDRAW_SECONDS = 0.1


class ProgressBar:
    """An observer of the stages. It erases itself between them, which is when commands print."""

    def __init__(self) -> None:
        self._stage = OUTSIDE
        self._began = time.monotonic()
        self._next_drawing = self._began + QUIET_SECONDS
        self._bar: Any = None

    def switch_to(self, name: str) -> str:
        """Enters a stage, and returns the one before."""
        previous = self._stage
        self._stage = name
        if name == OUTSIDE:
            self.erase()
        else:
            self.advance(0, 0)
        return previous

    def advance(self, done: int, total: int) -> None:
        """Redraws the bar, if that is due. A total of 0 shows only the stage's name."""
        if (now := time.monotonic()) < self._next_drawing or self._stage == OUTSIDE:
            return
        self._next_drawing = now + REDRAW_SECONDS
        if self._bar is None:
            self._bar = importlib.import_module("tqdm").tqdm(file=sys.stderr, leave=False, bar_format="{desc}")
        self._bar.n = done
        self._bar.total = total
        self._bar.bar_format = "{desc} {percentage:3.0f}%|{bar}|" if total else "{desc}"
        self._bar.set_description_str(f"{now - self._began:.0f} s: {self._stage}")

    def erase(self) -> None:
        """Clears the line, so that something else can be printed."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

"""Checked box rows that wait to be matched together, since matching takes a dozen launches whatever its size."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpucoco.backend import Backend
from gpucoco.pipeline.rows import Rows, concatenate_rows
from gpucoco.state.store import Account


class Queue:
    """The detections or the objects. Intakes write straight into its buffers, so most updates allocate nothing."""

    def __init__(self, backend: Backend, **own_column: DTypeLike) -> None:
        self._backend = backend
        self._dtypes = {"image": np.int32, "category": np.int32, **own_column, "box": np.float64, "area": np.float64}
        self.clear()

    def clear(self) -> None:
        self.rows = self._kept = 0
        self.account = Account(self._backend)
        self._full: list[Rows] = []
        self.buffer: Rows | None = None
        self.used = 0  # of that buffer's rows

    def has_room(self, rows: int) -> bool:
        return self.buffer is not None and self.used + rows <= len(self.buffer)

    def new_buffer(self, size: int) -> Rows:
        """It joins the queue only when `keep` is given it."""
        shapes: dict[str, Any] = dict.fromkeys(self._dtypes, size) | {"box": (size, 4)}
        return Rows({name: self._backend.empty(shapes[name], dtype) for name, dtype in self._dtypes.items()})

    def bytes_to_keep(self, buffer: Rows) -> int:
        return 0 if buffer is self.buffer else Account(self._backend, buffer.arrays()).total

    def keep(self, buffer: Rows, rows: int, kept: int) -> None:
        """Add the rows that were written into the buffer: a new one, or the present one from `used` on."""
        if buffer is not self.buffer:
            self._full, self.buffer, self.used = self.parts(), buffer, 0
            self.account.add(buffer.arrays())
        self.rows += rows
        self._kept += kept
        self.used += rows

    def parts(self) -> list[Rows]:
        return [] if self.buffer is None else [*self._full, self.buffer.part(0, self.used)]

    def joined(self) -> Rows:
        rows = concatenate_rows(self._backend, self.parts())
        rows.kept = self._kept
        return rows

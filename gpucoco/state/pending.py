"""Checked box rows that wait to be matched together, since matching takes a dozen launches whatever its size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpucoco.backend import Backend
from gpucoco.pipeline.rows import Rows, Table
from gpucoco.state.store import Account

_SHARED_COLUMNS: dict[str, DTypeLike] = {"image": np.int32, "category": np.int32, "area": np.float64}
DETECTION_COLUMNS = _SHARED_COLUMNS | {"score": np.float64}
GROUND_TRUTH_COLUMNS = _SHARED_COLUMNS | {"flags": np.uint8}


def new_buffer(backend: Backend, dtypes: dict[str, DTypeLike], size: int) -> Rows:
    columns = {name: backend.empty(size, dtype) for name, dtype in dtypes.items()}
    return Rows(columns | {"box": backend.empty((size, 4), np.float64)})


class Pending(NamedTuple):
    """The waiting detections, or their ground truth. It never changes: adding rows gives a new one.

    An update writes straight into the unused end of the last buffer, so most updates allocate nothing. If the update
    fails, those rows never become part of any `Pending`.
    """

    full: tuple[Table, ...] = ()  # These are the used parts of the earlier buffers.
    buffer: Table | None = None
    used: int = 0  # This many of that buffer's rows are in use.
    rows: int = 0
    kept: int = 0  # This leaves out the rows that are padding or were dropped.
    account: Account = Account()

    def room_for(self, rows: int) -> Rows | None:
        """The place for so many more rows, if the last buffer has one."""
        if self.buffer is None or self.used + rows > len(self.buffer["image"]):
            return None
        return Rows(self.buffer, first=self.used)

    def plus(self, backend: Backend, written: Rows, rows: int, kept: int) -> Pending:
        """With the rows that were written to a place from `room_for`, or to a new buffer."""
        if written.columns is self.buffer:
            return Pending(self.full, self.buffer, self.used + rows, self.rows + rows, self.kept + kept, self.account)
        account = self.account.plus(backend, written.columns.items())
        return Pending(self.parts(), written.columns, rows, self.rows + rows, self.kept + kept, account)

    def parts(self) -> tuple[Table, ...]:
        if self.buffer is None:
            return ()
        return *self.full, {name: column[: self.used] for name, column in self.buffer.items()}

    def joined(self, backend: Backend) -> Rows:
        first, *others = parts = self.parts()
        if not others:
            return Rows(first, self.kept)
        return Rows({name: backend.concatenate([part[name] for part in parts]) for name in first}, self.kept)

"""The matched rows, the rows that wait to be matched, and the account of the memory that they take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpucoco.backend import Array, Backend, Table
from gpucoco.geometry.base import DeviceBatch
from gpucoco.state.schema import Schema

_HEADINGS = {"score": 1, "matched": 2, "ignored": 2}  # These are places in `Account`. Other columns count as "cells".
_PENDING_COLUMNS: dict[str, DTypeLike] = {"image": np.int32, "category": np.int32, "area": np.float64}
DETECTION_COLUMNS = _PENDING_COLUMNS | {"score": np.float64}
GROUND_TRUTH_COLUMNS = _PENDING_COLUMNS | {"facts": np.uint8}
PENDING_ROW_BYTES = 56


class Account(NamedTuple):
    """Bytes held, under the headings of `memory_breakdown`."""

    cells: int = 0
    scores: int = 0
    match_flags: int = 0

    def plus(self, backend: Backend, columns: Iterable[tuple[str, Array]], sign: int = 1) -> Account:
        sizes = list(self)
        for name, array in columns:
            sizes[_HEADINGS.get(name, 0)] += sign * backend.footprint(array.nbytes)
        return Account(*sizes)


class Chunks(NamedTuple):
    """A column as a linked list, so that a store can share all its earlier chunks with the store that it grew from."""

    last: Array
    earlier: Chunks | None = None


class Store(NamedTuple):
    """The matched rows, in chunks of exactly their size. It never changes: adding rows gives a new one.

    `columns` is keyed by table and column, and lacks empty tables.
    """

    backend: Backend
    schema: Schema
    columns: Mapping[tuple[str, str], Chunks]
    account: Account = Account()

    def plus(self, tables: Mapping[str, Table]) -> Store:
        """With the schema's columns of these tables added. It allocates nothing on the device."""
        added = {
            (table, name): tables[table][name]
            for table, names in self.schema.items()
            for name in names
            if len(tables[table][name])
        }
        columns = {**self.columns, **{key: Chunks(array, self.columns.get(key)) for key, array in added.items()}}
        account = self.account.plus(self.backend, ((name, array) for (_, name), array in added.items()))
        return Store(self.backend, self.schema, columns, account)

    def chunks(self, table: str, name: str) -> list[Array]:
        """A column's chunks, oldest first."""
        arrays = []
        link = self.columns.get((table, name))
        while link is not None:
            arrays.append(link.last)
            link = link.earlier
        return arrays[::-1]

    def scattered_columns(self) -> Iterator[tuple[str, str]]:
        return iter([key for key, chunks in self.columns.items() if chunks.earlier])

    def with_column_joined(self, table: str, name: str) -> Store:
        """Columns are joined one at a time, so that only one is ever held twice."""
        chunks = self.chunks(table, name)
        joined = self.backend.concatenate(chunks)
        account = self.account.plus(self.backend, ((name, chunk) for chunk in chunks), sign=-1)
        columns = {**self.columns, (table, name): Chunks(joined)}
        return Store(self.backend, self.schema, columns, account.plus(self.backend, [(name, joined)]))

    def table(self, table: str) -> Table:
        """A table whose columns have all been joined."""
        whole = {}
        for name, dtype in self.schema[table].items():
            (whole[name],) = self.chunks(table, name) or [self.backend.empty((0, *dtype.shape), dtype.base)]
        return whole


def new_buffer(backend: Backend, dtypes: dict[str, DTypeLike], size: int) -> DeviceBatch:
    columns = {name: backend.empty(size, dtype) for name, dtype in dtypes.items()}
    return DeviceBatch(columns | {"box": backend.empty((size, 4), np.float64)})


class Pending(NamedTuple):
    """Checked box rows that wait to be matched together, since matching takes a dozen launches whatever its size.

    They are detections or their ground truth. It never changes: adding rows gives a new one.

    An update writes straight into the unused end of the last buffer, so most updates allocate nothing. If the update
    fails, those rows never become part of any `Pending`.
    """

    full: tuple[Table, ...] = ()  # These are the used parts of the earlier buffers.
    buffer: Table | None = None
    used: int = 0  # This many of that buffer's rows are in use.
    rows: int = 0
    kept: int = 0  # This leaves out the rows that are padding or were dropped.
    account: Account = Account()

    def room_for(self, rows: int) -> DeviceBatch | None:
        """The place for so many more rows, if the last buffer has one."""
        if self.buffer is None or self.used + rows > len(self.buffer["image"]):
            return None
        return DeviceBatch(self.buffer, self.used)

    def longer(self, rows: int, kept: int) -> Pending:
        """With so many more rows in the last buffer."""
        return Pending(self.full, self.buffer, self.used + rows, self.rows + rows, self.kept + kept, self.account)

    def plus(self, backend: Backend, written: DeviceBatch, rows: int) -> Pending:
        """With the rows that were written to a place from `room_for`, or to a new buffer."""
        if written.columns is self.buffer:
            return self.longer(rows, written.kept)
        account = self.account.plus(backend, written.columns.items())
        return Pending(self.parts(), written.columns, rows, self.rows + rows, self.kept + written.kept, account)

    def parts(self) -> tuple[Table, ...]:
        if self.buffer is None:
            return ()
        return *self.full, {name: column[: self.used] for name, column in self.buffer.items()}

    def joined(self, backend: Backend) -> DeviceBatch:
        first, *others = parts = self.parts()
        if not others:
            return DeviceBatch(first, kept=self.kept)
        return DeviceBatch(
            {name: backend.concatenate([part[name] for part in parts]) for name in first}, kept=self.kept
        )

"""The scored rows, and the rows that wait to be scored. Neither ever changes: adding rows gives a new one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpucoco.backend import Array, Backend, Table
from gpucoco.data.reader import DeviceBatch

ColumnTypes = dict[str, np.dtype[Any]]  # A column of several numbers a row has a dtype with a shape.
Schema = dict[str, ColumnTypes]


def bytes_of(backend: Backend, arrays: Iterable[Array]) -> int:
    return sum(backend.footprint(array.nbytes) for array in arrays)


def row_bytes(columns: ColumnTypes) -> int:
    return sum(dtype.itemsize for dtype in columns.values())


def new_table(backend: Backend, columns: ColumnTypes, rows: int) -> Table:
    return {name: backend.empty((rows, *dtype.shape), dtype.base) for name, dtype in columns.items()}


class Chunks(NamedTuple):
    """A column as a linked list, so that a store can share all its earlier chunks with the store that it grew from."""

    last: Array
    earlier: Chunks | None = None


class Store(NamedTuple):
    """Rows in chunks of exactly their size. `columns` is keyed by table and column, and lacks empty tables."""

    backend: Backend
    schema: Schema
    columns: Mapping[tuple[str, str], Chunks]
    nbytes: int = 0

    def plus(self, tables: Mapping[str, Table]) -> Store:
        """With the schema's columns of these tables added. It allocates nothing on the device."""
        added = {
            (table, name): tables[table][name]
            for table, names in self.schema.items()
            for name in names
            if len(tables[table][name])
        }
        columns = {**self.columns, **{key: Chunks(array, self.columns.get(key)) for key, array in added.items()}}
        return self._replace(columns=columns, nbytes=self.nbytes + bytes_of(self.backend, added.values()))

    def chunks(self, table: str, name: str) -> list[Array]:
        """A column's chunks, oldest first."""
        arrays = []
        link = self.columns.get((table, name))
        while link is not None:
            arrays.append(link.last)
            link = link.earlier
        return arrays[::-1]

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return ((name, chunk) for table, name in self.columns for chunk in self.chunks(table, name))

    def scattered_columns(self) -> list[tuple[str, str]]:
        return [key for key, chunks in self.columns.items() if chunks.earlier]

    def with_column_joined(self, table: str, name: str) -> Store:
        """Columns are joined one at a time, so that only one is ever held twice."""
        chunks = self.chunks(table, name)
        joined = self.backend.concatenate(chunks)
        nbytes = self.nbytes - bytes_of(self.backend, chunks) + bytes_of(self.backend, [joined])
        return self._replace(columns={**self.columns, (table, name): Chunks(joined)}, nbytes=nbytes)

    def tables(self) -> dict[str, Table]:
        """The columns must have been joined."""
        return {
            table: {name: self.columns[table, name].last for name in columns}
            if (table, next(iter(columns))) in self.columns
            else new_table(self.backend, columns, 0)
            for table, columns in self.schema.items()
        }


class Pending(NamedTuple):
    """One side's rows that wait to be scored together, since scoring takes a dozen launches whatever its size.

    An update writes straight into the unused end of the last buffer, so most updates allocate nothing. If the update
    fails, those rows never become part of any `Pending`.
    """

    full: tuple[tuple[Table, int], ...] = ()  # The earlier buffers, and how many rows of each are in use.
    buffer: Table | None = None
    used: int = 0
    rows: int = 0  # In all the buffers.
    nbytes: int = 0

    def room_for(self, rows: int) -> DeviceBatch | None:
        """The destination for so many more rows, if the last buffer has one."""
        if self.buffer is None or self.used + rows > len(self.buffer["image"]):
            return None
        return DeviceBatch(self.buffer, self.used)

    def plus(self, backend: Backend, written: DeviceBatch, rows: int) -> Pending:
        """With the rows that were written to a destination from `room_for`, or to a new buffer."""
        if written.columns is self.buffer:
            return Pending(self.full, self.buffer, self.used + rows, self.rows + rows, self.nbytes)
        nbytes = self.nbytes + bytes_of(backend, written.columns.values())
        return Pending(self._buffers(), written.columns, rows, self.rows + rows, nbytes)

    def _buffers(self) -> tuple[tuple[Table, int], ...]:
        return () if self.buffer is None else (*self.full, (self.buffer, self.used))

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return (column for buffer, _ in self._buffers() for column in buffer.items())

    def parts(self) -> list[Table]:
        return [{name: column[:used] for name, column in buffer.items()} for buffer, used in self._buffers()]

    def joined(self, backend: Backend) -> Table:
        first, *others = parts = self.parts()
        return {name: backend.concatenate([part[name] for part in parts]) for name in first} if others else first

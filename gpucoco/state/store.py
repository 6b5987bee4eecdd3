"""The matched rows, in chunks of exactly their size, and the account of the memory that they take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.rows import Table
from gpucoco.state.schema import Schema

_HEADINGS = {"score": 1, "matched": 2, "ignored": 2}  # These are places in `Account`. Other columns count as "cells".


class Account(NamedTuple):
    """Bytes held, under the headings of `memory_breakdown`."""

    cells: int = 0
    scores: int = 0
    match_flags: int = 0

    def plus(self, backend: Backend, columns: Iterable[tuple[str, Array]], sign: int = 1) -> Account:
        sizes = list(self)
        for name, array in columns:
            sizes[_HEADINGS.get(name, 0)] += sign * backend.footprint(array.data.nbytes)
        return Account(*sizes)


class Chunks(NamedTuple):
    """A column as a linked list, so that a store can share all its earlier chunks with the store that it grew from."""

    last: Array
    earlier: Chunks | None = None


class Store(NamedTuple):
    """It never changes: adding rows gives a new one. `columns` is keyed by table and column, and lacks empty tables."""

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

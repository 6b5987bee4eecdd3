"""The matched rows, in chunks of exactly their size, and the account of the memory that they take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gpucoco.backend import Array, Backend
from gpucoco.pipeline.rows import Table
from gpucoco.state.schema import Schema

_GROUPS = {"score": "scores", "matched": "match_flags", "ignored": "match_flags"}  # every other column is "cells"


class Account:
    """Bytes held, under the headings of `memory_breakdown`."""

    def __init__(self, backend: Backend, arrays: Iterable[tuple[str, Array]] = ()) -> None:
        self._backend = backend
        self.breakdown = {"cells": 0, "scores": 0, "match_flags": 0}
        self.total = 0
        self.add(arrays)

    def add(self, arrays: Iterable[tuple[str, Array]], sign: int = 1) -> None:
        for name, array in arrays:
            size = sign * self._backend.footprint(array.data.nbytes)
            self.breakdown[_GROUPS.get(name, "cells")] += size
            self.total += size


class Store:
    def __init__(self, backend: Backend, schema: Schema) -> None:
        self._backend, self.schema = backend, schema
        self._chunks: dict[str, dict[str, list[Array]]] = {
            table: {name: [] for name in columns} for table, columns in schema.items()
        }
        tables = (schema.get(table, {}) for table in ("detections", "objects", "ious"))
        self._row_bytes = [sum(dtype.itemsize for dtype in columns.values()) for columns in tables]
        self._rounding = sum(map(len, schema.values())) * (backend.allocation_unit - 1)
        self.account = Account(backend)

    def bytes_for(self, detections: int, objects: int, ious: int = 0) -> int:
        """The most that one more chunk would take, with this many rows per table."""
        per_detection, per_object, per_iou = self._row_bytes
        exact = detections * per_detection + objects * per_object + ious * per_iou
        return exact and exact + self._rounding

    def append(self, tables: Mapping[str, Table]) -> None:
        """Takes the schema's columns from the given tables. It allocates nothing on the device."""
        for table, columns in self._chunks.items():
            if len(tables[table][next(iter(columns))]):
                for name, chunks in columns.items():
                    chunks.append(tables[table][name])
                self.account.add((name, tables[table][name]) for name in columns)

    def chunks(self, table: str, name: str) -> list[Array]:
        return self._chunks[table][name]

    def whole(self, table: str) -> Table:
        """The table in one piece, which replaces its chunks. One column at a time is held twice."""
        whole = {}
        for name, chunks in self._chunks[table].items():
            if len(chunks) > 1:
                joined = self._backend.concatenate(chunks)
                self.account.add(((name, chunk) for chunk in chunks), sign=-1)
                self.account.add([(name, joined)])
                chunks[:] = [joined]
            dtype = self.schema[table][name]
            whole[name] = chunks[0] if chunks else self._backend.empty((0, *dtype.shape), dtype.base)
        return whole

"""Maps the caller's ids to indices, on the device when they are numbers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend, Packed, View
from gpucoco.backend.arrays import host_array
from gpucoco.backend.source import enum
from gpucoco.data.batches import as_array
from gpucoco.data.ids import Ids, id_array, plain_id
from gpucoco.masks.runs import starts

REFUSE, DROP, KEEP_ID = (enum("NoIndex")[name] for name in ("REFUSE", "DROP", "KEEP_ID"))


def make_id_map(backend: Backend, ids: NDArray[Any], indices: NDArray[Any], otherwise: int) -> Packed:
    """`struct IdMap` of ids.cuh."""
    if not len(ids):
        return backend.pack("IdMap", None, None, None, 0, 0, 0, otherwise)
    by_id = np.argsort(ids, kind="stable")
    ids, indices = ids[by_id].astype(np.int64), indices[by_id].astype(np.int64)
    distances = (ids - ids[0]).view(np.uint64)  # right even where the subtraction wraps
    shift = max(0, int(distances[-1]).bit_length() - (2 * len(ids)).bit_length())
    counts = np.bincount((distances >> np.uint64(shift)).view(np.int64))
    tables = backend.upload(ids), backend.upload(indices), backend.upload(starts(counts).astype(np.int32))
    return backend.pack("IdMap", *tables, len(counts), int(ids[0]), shift, otherwise)


def id_column(ids: Any, field: str) -> Any:
    """Ids as an array that keeps them exact, on the device where they lie."""
    if type(ids) is np.ndarray:
        return ids
    if not isinstance(ids, (list, tuple, range)):
        return as_array(ids, field) if hasattr(ids, "__dlpack__") else host_array(ids, field)
    return host_array(ids, field) if ids and isinstance(ids[0], (list, tuple)) else id_array(ids)


def _whole_number(value: Any) -> int:
    """The value if it is an int32, otherwise something that KEEP_ID refuses."""
    try:
        return max(-REFUSE, min(int(plain_id(value)), REFUSE))
    except (TypeError, ValueError):
        return REFUSE


class Lookup:
    """Gives `indices[n]` for `ids.values[n]`, and `otherwise` for the rest."""

    def __init__(self, backend: Backend, ids: Ids, indices: NDArray[Any], otherwise: int) -> None:
        self._backend, self._ids, self._indices, self._otherwise = backend, ids, indices, otherwise
        self._numeric = ids.numeric

    @functools.cached_property
    def _by_id(self) -> Packed:
        return make_id_map(self._backend, self._ids.array, self._indices, self._otherwise)

    @functools.cached_property
    def _by_position(self) -> Packed:
        return make_id_map(self._backend, np.arange(len(self._ids)), self._indices, self._otherwise)

    def read(self, ids: Any, field: str) -> tuple[View, Packed]:
        """A view of the ids, and the map to read it through. Text and huge ids are resolved on the host."""
        backend = self._backend
        if self._numeric and not (isinstance(ids, np.ndarray) and ids.dtype.kind in "OUT"):
            return backend.view(ids, field), self._by_id
        ids = backend.to_host(ids, field)
        if self._otherwise == KEEP_ID:
            return backend.view(np.vectorize(_whole_number, [np.int64])(ids), field), self._by_id
        return backend.view(self._ids.find(ids), field), self._by_position

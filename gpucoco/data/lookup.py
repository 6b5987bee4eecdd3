"""Turns ids into indices on the device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Backend, Packed, View, starts
from gpucoco.backend.source import enum
from gpucoco.data.ids import Ids, plain_id

REFUSE, DROP, KEEP_ID = (enum("NoIndex")[name] for name in ("REFUSE", "DROP", "KEEP_ID"))


def make_id_map(backend: Backend, ids: NDArray[Any], indices: NDArray[Any], otherwise: int) -> Packed:
    """An `IdMap` that gives `indices[n]` for `ids[n]`, and `otherwise` for the rest."""
    if not len(ids):
        return backend.pack("IdMap", buckets=0, lowest=0, shift=0, otherwise=otherwise)
    by_id = np.argsort(ids, kind="stable")
    ids = ids[by_id].astype(np.int64)
    distances = (ids - ids[0]).view(np.uint64)  # Right even where the subtraction wraps.
    shift = max(0, int(distances[-1]).bit_length() - (2 * len(ids)).bit_length())
    counts = np.bincount((distances >> np.uint64(shift)).view(np.int64))
    return backend.pack(
        "IdMap",
        ids=backend.upload(ids),
        indices=backend.upload(indices[by_id].astype(np.int64)),
        starts=backend.upload(starts(counts).astype(np.int32)),
        buckets=len(counts),
        lowest=int(ids[0]),
        shift=shift,
        otherwise=otherwise,
    )


def _whole_number(value: Any) -> int:
    """The value if it is an int32, and otherwise something that KEEP_ID refuses."""
    try:
        return max(-REFUSE, min(int(plain_id(value)), REFUSE))
    except (TypeError, ValueError):
        return REFUSE


class Lookup:
    """Gives `indices[n]` for `ids.values[n]`, and `otherwise` for the rest. The default index is the position."""

    def __init__(self, backend: Backend, ids: Ids | None, otherwise: int, indices: NDArray[Any] | None = None) -> None:
        self._backend = backend
        self._ids = Ids(()) if ids is None else ids
        self._indices = np.arange(len(self._ids.values)) if indices is None else indices
        self._otherwise = otherwise

    @cached_property
    def _by_id(self) -> Packed:
        return make_id_map(self._backend, self._ids.array, self._indices, self._otherwise)

    @cached_property
    def _by_position(self) -> Packed:
        return make_id_map(self._backend, np.arange(len(self._ids)), self._indices, self._otherwise)

    def read(self, ids: Any, field: str) -> tuple[View, Packed]:
        """A view of the ids, and the map to read it through. Text and huge ids are resolved on the host."""
        backend = self._backend
        if self._ids.numeric and not (isinstance(ids, np.ndarray) and ids.dtype.kind in "OUT"):
            return backend.view(ids, field), self._by_id
        ids = backend.to_host(ids, field)
        if self._otherwise == KEEP_ID:
            return backend.view(np.vectorize(_whole_number, [np.int64])(ids), field), self._by_id
        return backend.view(self._ids.find(ids), field), self._by_position

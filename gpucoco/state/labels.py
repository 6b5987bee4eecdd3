"""Finds and renumbers labels, for ground truth that arrives with the batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Table
from gpucoco.stages.intake import REFUSE, make_id_map


def distinct_labels(backend: Backend, columns: Sequence[Array]) -> NDArray[np.int64]:
    """The values of some int32 columns, ascending."""
    bits = 12
    while True:
        found = backend.zeros((1 << bits) + 1, np.uint64)
        for column in columns:
            backend.launch("collect_labels", len(column), labels=column, bits=bits, set=found)
        entries = backend.download(found)
        if not entries[-1]:
            return np.sort(entries[entries != 0].astype(np.uint32).view(np.int32)).astype(np.int64)
        bits += 4


def relabel(backend: Backend, places: Sequence[tuple[Table, str]], labels: NDArray[Any], indices: NDArray[Any]) -> None:
    """Replaces the column at each (table, name) by a copy with `indices[n]` for `labels[n]`."""
    id_map = make_id_map(backend, labels, indices, REFUSE)
    for table, name in places:
        column = table[name]
        table[name] = backend.empty(len(column), np.int32)
        backend.launch("relabel", len(column), map=id_map, labels=column, indices=table[name])

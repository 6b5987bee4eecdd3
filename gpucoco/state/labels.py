"""Finds and renumbers labels, for ground truth that arrives with the batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Table
from gpucoco.data.lookup import REFUSE, make_id_map

_USUAL_LABELS = 1 << 15  # Labels from 0 up to this are found on the device.


def distinct_labels(backend: Backend, columns: Sequence[Array]) -> NDArray[np.int64]:
    """The values of some int32 columns, ascending."""
    marked = backend.zeros(_USUAL_LABELS + 1, np.uint32)
    for column in columns:
        backend.launch("mark_labels", len(column), labels=column, limit=_USUAL_LABELS, marked=marked)
    is_marked = backend.download(marked) > 0
    if is_marked[-1]:
        return np.unique(np.concatenate(list(map(backend.download, columns)))).astype(np.int64)
    return np.flatnonzero(is_marked)


def relabel(
    backend: Backend, columns: Sequence[tuple[Table, str]], labels: NDArray[Any], indices: NDArray[Any]
) -> None:
    """Replaces the column at each (table, name) by a copy with `indices[n]` for `labels[n]`."""
    id_map = make_id_map(backend, labels, indices, REFUSE)
    for table, name in columns:
        column = table[name]
        table[name] = backend.empty(len(column), np.int32)
        backend.launch("relabel", len(column), map=id_map, labels=column, indices=table[name])

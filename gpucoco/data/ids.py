"""Image and category ids. They may be integers of any size, or text; kernels see only int64."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Id = int | str


def plain_id(value: Any) -> Id:
    """An id as a Python int or str; 2.0 is 2. Raises TypeError for anything else."""
    if type(value) is int or type(value) is str:
        return value
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def id_array(ids: Sequence[Any]) -> NDArray[Any]:
    """int64 if that holds every id exactly, otherwise Python objects."""
    if set(map(type, ids)) <= {int}:
        try:
            return np.array(ids, np.int64)
        except OverflowError:
            pass
    return np.fromiter(ids, object, len(ids))


def _other_spelling(id: Id) -> Id | None:
    if isinstance(id, int):
        return str(id)
    return int(id) if re.fullmatch(r"-?\d{1,100}", id) else None


class Ids:
    """Distinct ids in pycocotools' order: ascending, and as text if any of them is text."""

    def __init__(self, ids: Iterable[Id], *, keep_order: bool = False) -> None:
        distinct = list(dict.fromkeys(ids))
        if not keep_order:
            distinct.sort(key=str if str in set(map(type, distinct)) else None)
        self.values: tuple[Id, ...] = tuple(distinct)
        self.array = id_array(distinct)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def numeric(self) -> bool:
        """Whether kernels can look these ids up."""
        return self.array.dtype != object

    @functools.cached_property
    def positions(self) -> dict[Id, int]:
        return dict(zip(self.values, range(len(self)), strict=True))

    def position(self, value: Any) -> int:
        """An id's place, or -1. Where "2" is not listed it means 2, and the other way round."""
        try:
            id = plain_id(value)
        except (TypeError, ValueError, RuntimeError):
            return -1
        found = self.positions.get(id)
        return self.positions.get(_other_spelling(id), -1) if found is None else found  # type: ignore[arg-type]

    def find(self, ids: NDArray[Any]) -> NDArray[np.int32]:
        """`position` of each element."""
        if ids.dtype == np.int64 and self.numeric and len(self):
            by_id = np.argsort(self.array, kind="stable")
            nearest = by_id[np.searchsorted(self.array[by_id[:-1]], ids)]
            return np.where(self.array[nearest] == ids, nearest, -1).astype(np.int32)
        values = ids.ravel().tolist()
        try:
            positions = np.fromiter(map(functools.cache(self.position), values), np.int32, len(values))
        except TypeError:  # something unhashable, which is no id
            positions = np.fromiter(map(self.position, values), np.int32, len(values))
        return positions.reshape(ids.shape)

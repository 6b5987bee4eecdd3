"""Image and category ids. They may be integers of any size, or text; kernels see only int64."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.data.float_ids import EXACT_FLOATS, exact_id

Id = int | str
LabelMap = Mapping[Any, Id] | Sequence[Id]  # A model's labels, as keys or as indices, to category ids.
_ONLY_INT = frozenset({int})
_PLAIN = frozenset({int, str})


class NameBook(Protocol):
    def id_of(self, name: str, /) -> Id | None:
        """The one id that goes by this name."""


def plain_id(value: Any) -> Id:
    """An id as a Python int or str; 2.0 is 2. Raises TypeError for anything else."""
    if type(value) is int or type(value) is str:
        return value
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def plain_ids(values: Iterable[Any]) -> Sequence[Id]:
    """`plain_id` of each value."""
    values = list(values)
    return values if _PLAIN.issuperset(map(type, values)) else list(map(plain_id, values))


def id_array(ids: Sequence[Any]) -> NDArray[Any]:
    """int64 if that holds every id exactly, otherwise Python objects."""
    if _ONLY_INT.issuperset(map(type, ids)):
        try:
            return np.array(ids, np.int64)
        except OverflowError:
            pass
    return np.fromiter(ids, object, len(ids))


def record_ids(ids: Sequence[Any] | NDArray[Any]) -> NDArray[Any]:
    """`id_array` for a column of the schema, in which 2.0 is 2 and a text that repeats is held once."""
    if isinstance(ids, np.ndarray):  # It comes from a table.
        if np.can_cast(ids.dtype, np.int64):
            return ids.astype(np.int64, copy=False)
        ids = ids.tolist()
    with contextlib.suppress(struct.error):
        return np.frombuffer(bytearray(struct.pack(f"{len(ids)}q", *ids)), np.int64)
    distinct = {id: exact_id(id) for id in set(ids)}
    return id_array(list(map(distinct.__getitem__, ids)))


def spelled_number(id: Id) -> int | None:
    """The integer that an id stands for: 139 for "139", "000139" and "139.0"."""
    if isinstance(id, int) or (id.isdecimal() and len(id) <= 100):
        return int(id)
    digits = re.fullmatch(r"(-?\d{1,100})(\.0*)?", id)
    return int(digits[1]) if digits else None


def _unique_positions(keys: Iterable[Any]) -> dict[Any, int]:
    """Each key's position, or -1 if it comes twice."""
    positions: dict[Any, int] = {}
    for position, key in enumerate(keys):
        positions[key] = -1 if key in positions else position
    return positions | {None: -1}


class Ids:
    """Distinct ids in pycocotools' order: ascending, and as text if any of them is text.

    Attributes:
        names: These resolve any text that is not an id.
    """

    names: NameBook | None = None

    def __init__(self, ids: Iterable[Id], *, keep_order: bool = False, names: NameBook | None = None) -> None:
        self.names = names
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

    @cached_property
    def positions(self) -> dict[Id, int]:
        return dict(zip(self.values, range(len(self)), strict=True))

    @cached_property
    def _by_number(self) -> dict[Any, int]:
        return _unique_positions(map(spelled_number, self.values))

    @cached_property
    def _by_float(self) -> dict[Any, int]:
        numbers = map(spelled_number, self.values)
        return _unique_positions(float(number) if number and number.bit_length() < 1000 else None for number in numbers)

    def position(self, value: Any) -> int:
        """An id's position, or -1. An id that is not listed means the one listed id, if any, that is the same number.

        A float beyond 53 bits has lost digits, so it means the one listed id, if any, that rounds to it. Other text may
        be a name.
        """
        if isinstance(value, float) and abs(value) >= EXACT_FLOATS:
            return self._by_float.get(value, -1)
        try:
            id = plain_id(value)
        except (TypeError, ValueError, RuntimeError):
            return -1
        found = self.positions.get(id)
        if found is None and isinstance(id, str) and self.names and (named := self.names.id_of(id)) is not None:
            return self.positions.get(named, -1)
        return self._by_number.get(spelled_number(id), -1) if found is None else found

    def places(self, ids: Sequence[Id]) -> list[int]:
        """`position` of each."""
        try:
            return list(map(self.positions.__getitem__, ids))
        except KeyError:
            return list(map(self.position, ids))

    def find(self, ids: NDArray[Any]) -> NDArray[np.int32]:
        """`position` of each element."""
        if ids.dtype == np.int64 and self.numeric and len(self):
            by_id = np.argsort(self.array, kind="stable")
            nearest = by_id[np.searchsorted(self.array[by_id[:-1]], ids)]
            return np.where(self.array[nearest] == ids, nearest, -1).astype(np.int32)
        values = ids.ravel().tolist()
        try:
            positions = np.fromiter(map(functools.cache(self.position), values), np.int32, len(values))
        except TypeError:  # A value is unhashable, so it is no id.
            positions = np.fromiter(map(self.position, values), np.int32, len(values))
        return positions.reshape(ids.shape)

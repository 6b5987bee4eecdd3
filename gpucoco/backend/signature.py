"""Checks a launch's arguments against the kernel's declaration, and lays them out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np

from gpucoco.backend import source
from gpucoco.backend.arrays import Array, Packed

_DTYPES = {
    f"{kind}{8 * size}": np.dtype(f"{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_SCALARS = {"i64": "q", "f64": "d"}


def _fits(array: Array, dtype: np.dtype[Any] | None) -> bool:
    return dtype is None or array.dtype == dtype


class Signature:
    """A kernel's parameters or a struct's members. A struct is passed as a tuple of its members, or `Packed`."""

    def __init__(self, name: str, fields: Sequence[source.Field]) -> None:
        self.name, self._fields, self._count = name, fields, len(fields)
        self._pointers = [(index, _DTYPES.get(field.type)) for index, field in enumerate(fields) if field.pointer]
        self.structs = {
            index: struct_signature(field.type)
            for index, field in enumerate(fields)
            if not field.pointer and field.type not in _SCALARS
        }
        self.formats: list[str] = [  # of the struct module, one for each field
            f"{self.structs[index].layout.size}s"
            if index in self.structs
            else "Q"
            if field.pointer
            else _SCALARS[field.type]
            for index, field in enumerate(fields)
        ]
        self.layout: Struct = Struct("=" + "".join(self.formats))

    def pack(self, values: Sequence[Any], device: str) -> bytes:
        """Contiguity needs no check: every `Array` has it."""
        flat = [*values]
        if len(flat) != self._count:
            raise TypeError(f"{self.name} takes {self._count} values, not {len(flat)}")
        for index, dtype in self._pointers:
            value = flat[index]
            if type(value) is Array and value.device == device and (value.dtype is dtype or _fits(value, dtype)):
                flat[index] = value.pointer
            elif value is None:
                flat[index] = 0
            else:
                raise self._mismatch(index, value, device)
        for index, member in self.structs.items():
            value = flat[index]
            if type(value) is not Packed:
                flat[index] = member.pack(value, device)
            elif value.struct == member.name and (value.device or device) == device:
                flat[index] = value.data
            else:
                raise self._mismatch(index, value, device)
        return self.layout.pack(*flat)

    def _mismatch(self, index: int, value: Any, device: str) -> TypeError:
        field, kind = self._fields[index], getattr(value, "dtype", getattr(value, "struct", "?"))
        given = f"{type(value).__name__} of {kind} on {getattr(value, 'device', '?')}"
        return TypeError(f"{self.name}.{field.name} takes {field.type}{'*' * field.pointer} on {device}, not {given}")


@functools.cache
def struct_signature(name: str) -> Signature:
    return Signature(name, source.struct(name))


@functools.cache
def kernel_signature(name: str) -> Signature:
    return Signature(name, source.kernels()[name].parameters)

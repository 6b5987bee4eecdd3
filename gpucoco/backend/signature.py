"""Checks a launch's arguments against the kernel's declaration, and lays them out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np

from gpucoco.backend import source
from gpucoco.backend.arrays import Array, View

_DTYPES = {
    f"{kind}{8 * size}": np.dtype(f"{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_SCALARS = {"i64": "q", "f64": "d"}


class Signature:
    """A kernel's parameters or a struct's members. A struct is passed as a tuple of its members, in their order."""

    def __init__(self, name: str, fields: Sequence[source.Field]) -> None:
        self.name = name
        self.fields = fields
        members = [
            None if field.pointer or field.type in _SCALARS else struct_signature(field.type) for field in fields
        ]
        self.formats: list[str] = [  # one letter of the struct module per 8-byte word
            "".join(member.formats) if member else "Q" if field.pointer else _SCALARS[field.type]
            for field, member in zip(fields, members, strict=True)
        ]
        self._layout = Struct("=" + "".join(self.formats))
        self._checks = [
            (index, field, member, _DTYPES.get(field.type))
            for index, (field, member) in enumerate(zip(fields, members, strict=True))
            if field.pointer or member
        ][::-1]

    def flatten(self, values: Sequence[Any], device: str) -> list[Any]:
        """One number per pointer or scalar. Contiguity needs no check: every `Array` has it."""
        if len(values) != len(self.fields):
            raise TypeError(f"{self.name} takes {len(self.fields)} values, not {len(values)}")
        flat = list(values)
        for index, field, member, dtype in self._checks:  # last first, so that splicing keeps the indices
            value = flat[index]
            if member:
                flat[index : index + 1] = member.flatten(value, device)
            elif value is None:
                flat[index] = 0
            elif (
                (type(value) is Array and (dtype is None or value.dtype == dtype))
                or (type(value) is View and dtype is None and not field.writable)
            ) and value.device == device:
                flat[index] = value.pointer
            else:
                given = f"{type(value).__name__} of {getattr(value, 'dtype', '?')} on {getattr(value, 'device', '?')}"
                raise TypeError(f"{self.name}.{field.name} takes {field.type}* on {device}, not {given}")
        return flat

    def pack(self, values: Sequence[Any], device: str) -> bytes:
        return self._layout.pack(*self.flatten(values, device))


@functools.cache
def struct_signature(name: str) -> Signature:
    return Signature(name, source.struct(name))


@functools.cache
def kernel_signature(name: str) -> Signature:
    return Signature(name, source.kernels()[name].parameters)

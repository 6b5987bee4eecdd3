"""Checks a launch's arguments against the kernel's declaration, and lays them out."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpucoco.backend import source
from gpucoco.backend.arrays import Array, Packed

# A pointer to any other type, such as void or a struct, takes an array of any dtype.
_DTYPES = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_DTYPES["f64"] = np.dtype(np.float64)
_SCALAR_FORMATS = {"i64": "q", "u64": "Q", "f64": "d"}


class Signature:
    """A kernel's parameters or a struct's members.

    A struct is given as `Packed`, or as a dict. Its members are picked from the dict by name, so a table of columns can
    stand for any struct that names some of them.
    """

    def __init__(self, name: str, fields: Sequence[source.Field]) -> None:
        self.name = name
        self.names = tuple(field.name for field in fields)
        self._fields = fields
        self._known = frozenset(self.names)
        self._pointers = []
        self._structs: dict[int, Signature] = {}
        self.formats: list[str] = []  # Each field has one format of the struct module.
        for index, field in enumerate(fields):
            if field.pointer:
                self._pointers.append((index, _DTYPES.get(field.type), field.optional))
                self.formats.append("Q")
            elif field.type in _SCALAR_FORMATS:
                self.formats.append(_SCALAR_FORMATS[field.type])
            else:
                self._structs[index] = struct_signature(field.type)
                self.formats.append(f"{self._structs[index].layout.size}s")
        self.layout: struct.Struct = struct.Struct("=" + "".join(self.formats))

    def pack_arguments(self, arguments: Mapping[str, Any], device: str) -> bytes:
        """As `pack`, except that a name which the kernel does not have is an error."""
        if not self._known.issuperset(arguments):
            raise TypeError(f"{self.name} has no parameter {min(arguments.keys() - self._known)}")
        return self.pack(arguments, device)

    def pack(self, values: Mapping[str, Any], device: str) -> bytes:
        """Contiguity needs no check, since every `Array` has it."""
        flat: list[Any] = [*map(values.get, self.names)]
        for index, dtype, optional in self._pointers:
            value = flat[index]
            if (
                type(value) is Array
                and value.device == device
                and (value.dtype is dtype or dtype is None or value.dtype == dtype)
            ):
                flat[index] = value.pointer
            elif value is None and optional:
                flat[index] = 0
            else:
                raise self._mismatch(index, value, device)
        for index, member in self._structs.items():
            value = flat[index]
            if type(value) is Packed and value.struct == member.name and (value.device or device) == device:
                flat[index] = value.data
            elif type(value) is dict:
                flat[index] = member.pack(value, device)
            else:
                raise self._mismatch(index, value, device)
        try:
            return self.layout.pack(*flat)
        except struct.error as error:
            raise TypeError(f"{self.name} takes {', '.join(self.names)}, and a number is wrong: {error}") from None

    def _mismatch(self, index: int, value: Any, device: str) -> TypeError:
        field = self._fields[index]
        kind = getattr(value, "dtype", getattr(value, "struct", "?"))
        given = f"{type(value).__name__} of {kind} on {getattr(value, 'device', '?')}"
        return TypeError(f"{self.name}.{field.name} takes {field.type}{'*' * field.pointer} on {device}, not {given}")


@functools.cache
def struct_signature(name: str) -> Signature:
    return Signature(name, source.struct(name))


@functools.cache
def kernel_signature(name: str) -> Signature:
    return Signature(name, source.kernel(name).parameters)

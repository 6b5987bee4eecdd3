"""The kernels' source, and the declarations in it that Python needs: signatures, structs and enums."""

from __future__ import annotations

import functools
import importlib.resources
import re
from typing import NamedTuple

FILES = importlib.resources.files("gpucoco_kernels")


class Field(NamedTuple):
    """A kernel parameter or a struct member."""

    name: str
    type: str
    pointer: bool


class Kernel(NamedTuple):
    file: str
    parameters: tuple[Field, ...]


@functools.cache
def _texts() -> dict[str, str]:
    files = sorted(FILES.iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}


@functools.cache
def _code() -> dict[str, str]:
    return {name: re.sub(r"//.*", "", text) for name, text in _texts().items()}


def _body(keyword: str, name: str) -> str:
    """A declaration's members, after those of its base if it has one."""
    for code in _code().values():
        if (start := code.find(f"\n{keyword} {name} ")) >= 0:
            head, members = code[start : code.index("}", start)].split("{", 1)
            base = head.partition(":")[2].strip()
            return (_body(keyword, base) if base else "") + members
    raise LookupError(f"the kernels declare no {keyword} {name}")


def _fields(declarations: str, separator: str) -> tuple[Field, ...]:
    fields = []
    for declaration in filter(str.strip, declarations.split(separator)):
        type_name, name = re.sub(r"\bconst\b|__restrict__|\*", " ", declaration).split()
        fields.append(Field(name, type_name, "*" in declaration))
    return tuple(fields)


@functools.cache
def struct(name: str) -> tuple[Field, ...]:
    return _fields(_body("struct", name), ";")


@functools.cache
def enum(name: str) -> dict[str, int]:
    """An enum's members. A value may be left out, or be written as `N` or `1ll << N`."""
    members: dict[str, int] = {}
    value = -1
    for member, base, shift in re.findall(r"(\w+)(?: = (\d+)(?:ll << (\d+))?)?", _body("enum", name)):
        value = members[member] = int(base) << int(shift or 0) if base else value + 1
    return members


@functools.cache
def kernels() -> dict[str, Kernel]:
    return {
        name: Kernel(file, _fields(parameters, ","))
        for file, code in _code().items()
        for name, parameters in re.findall(r"\nKERNEL\((\w+),([^)]*)\)", code)
    }


def translation_unit(file: str) -> str:
    """A file with its headers pasted in, since CuPy's compile cache would not notice an edit to an included one."""
    pasted = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        text = _texts()[name].replace("#pragma once", "")
        return re.sub(r'#include "(\w+\.cuh)"', lambda include: paste(include[1]), text)

    return paste(file)

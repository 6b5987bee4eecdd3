"""The kernels' source, and the declarations in it that Python needs: signatures, structs and enums.

The reader takes a small part of C++, and refuses whatever lies outside it.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The CPU's library is loaded from the same folder, so that is a real one and no archive.
FILES = Path(importlib.import_module("gpucoco_kernels").__file__ or "").parent

_FIELD = re.compile(r"(OPTIONAL )?(?:const )?(\w+)(\*)?(?: __restrict__)? (\w+)")
_ENUM_MEMBER = re.compile(r"(\w+)(?: = (-?(?:0|[1-9]\d*|0x[\da-f]+))(?:ll)?(?: << (\d+))?)?")


class Field(NamedTuple):
    """A kernel's parameter or a struct's member. Only a pointer that is marked OPTIONAL may be null."""

    name: str
    type: str
    pointer: bool
    optional: bool


class Kernel(NamedTuple):
    file: str
    parameters: tuple[Field, ...]
    in_groups: bool  # A group of lanes works on each item.


def _walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".cu", ".cuh")):
            yield prefix + entry.name, entry.read_text("utf-8")
        elif entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/")


@functools.cache
def _texts() -> dict[str, str]:
    return dict(_walk(FILES))


@functools.cache
def _code() -> dict[str, str]:
    return {name: re.sub(r"//.*", "", text) for name, text in _texts().items()}


def _body(keyword: str, name: str) -> str:
    """A declaration's members, after those of its base if it has one."""
    start = f"\n{keyword} {name} "
    found = [code.partition(start)[2] for code in _code().values() if start in code]
    if len(found) != 1:
        raise LookupError(f"the kernels declare {keyword} {name} {len(found)} times")
    head, _, members = found[0].partition("}")[0].partition("{")
    base = head.removeprefix(":").strip()
    return (_body(keyword, base) if base else "") + members


def _parts(pattern: re.Pattern[str], text: str, separator: str) -> Iterator[re.Match[str]]:
    for part in filter(str.strip, text.split(separator)):
        understood = pattern.fullmatch(" ".join(part.split()))
        if understood is None:
            raise SyntaxError(f"Python cannot read the declaration {part.strip()!r}")
        yield understood


def read_fields(text: str, separator: str) -> tuple[Field, ...]:
    return tuple(Field(part[4], part[2], bool(part[3]), bool(part[1])) for part in _parts(_FIELD, text, separator))


def read_enum(text: str) -> dict[str, int]:
    """A value may be left out, or be a decimal or hexadecimal number, perhaps shifted left."""
    members = {}
    value = -1
    for part in _parts(_ENUM_MEMBER, text, ","):
        value = int(part[2], 0) << int(part[3] or 0) if part[2] else value + 1
        members[part[1]] = value
    return members


@functools.cache
def struct(name: str) -> tuple[Field, ...]:
    return read_fields(_body("struct", name), ";")


@functools.cache
def enum(name: str) -> dict[str, int]:
    return read_enum(_body("enum", name))


@functools.cache
def _kernel_declarations() -> dict[str, tuple[str, str, bool]]:
    pattern = re.compile(r"\n(GROUP_)?KERNEL\(\s*(\w+),([^)]*)\)")
    return {
        name: (file, text, bool(group)) for file, code in _code().items() for group, name, text in pattern.findall(code)
    }


def kernel_names() -> list[str]:
    return list(_kernel_declarations())


@functools.cache
def kernel(name: str) -> Kernel:
    file, parameters, in_groups = _kernel_declarations()[name]
    return Kernel(file, read_fields(parameters, ","), in_groups)


def translation_unit(file: str) -> str:
    """A file with its headers pasted in, since CuPy's compile cache would not notice an edit to an included one."""
    pasted = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        text = _texts()[name].replace("#pragma once", "")
        return re.sub(r'#include "([\w/]+\.cuh)"', lambda include: paste(include[1]), text)

    return paste(file)

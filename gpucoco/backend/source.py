"""The kernels' source, and the declarations in it that Python needs: signatures, structs and enums.

The reader takes a small part of C++, and refuses whatever lies outside it.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The CPU's library is loaded from the same folder, so that is a real one and no archive.
FILES = Path(importlib.import_module("gpucoco_kernels").__file__ or "").parent

_HEAD = re.compile(r"\n(struct|enum|KERNEL|GROUP_KERNEL)[ (]\s*(\w+)")
_LINE = re.compile(r".+")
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


@functools.cache
def _texts() -> dict[str, str]:
    """Each file, by its path among the kernels."""
    texts = {}
    for folder, _, names in os.walk(FILES):
        for path in (os.path.join(folder, name) for name in names if name.endswith((".cu", ".cuh"))):
            with open(path, "rb", buffering=0) as file:
                texts[path[len(str(FILES)) + 1 :].replace(os.sep, "/")] = file.read().decode().replace("\r", "")
    return dict(sorted(texts.items()))


@functools.cache
def _declarations() -> dict[tuple[str, str], list[tuple[str, int]]]:
    """{(keyword, name): the file of each such declaration, and where its text goes on after the name}."""
    found: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for file, text in _texts().items():
        for head in _HEAD.finditer(text):
            found.setdefault((head[1], head[2]), []).append((file, head.end()))
    return found


def _declaration(keyword: str, name: str, closing: str) -> tuple[str, str]:
    """Its file, and its code from the name up to the `closing` bracket, without comments."""
    found = _declarations().get((keyword, name), [])
    if len(found) != 1:
        raise LookupError(f"the kernels declare {keyword} {name} {len(found)} times")
    file, start = found[0]
    code = ""
    for line in _LINE.finditer(_texts()[file], start):
        code += line[0].partition("//")[0] + " "
        if closing in code:
            break
    return file, code.partition(closing)[0]


def _body(keyword: str, name: str) -> str:
    """A declaration's members, after those of its base if it has one."""
    head, _, members = _declaration(keyword, name, "}")[1].partition("{")
    base = head.strip().removeprefix(":").strip()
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


def kernel_names() -> list[str]:
    return [name for keyword, name in _declarations() if keyword.endswith("KERNEL")]


@functools.cache
def kernel(name: str) -> Kernel:
    in_groups = ("GROUP_KERNEL", name) in _declarations()
    file, parameters = _declaration("GROUP_KERNEL" if in_groups else "KERNEL", name, ")")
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

"""What the pickles of the public classes have in common. A pickle names only those classes, and has a version.

Version 0 is that of gpucoco 0.1.0, which wrote no version and named the modules that its classes lay in.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from gpucoco.errors import InvalidConfig

T = TypeVar("T", bound=type)

VERSION = 1
_KEY = "gpucoco_version"


def public(package: str = "gpucoco") -> Callable[[T], T]:
    """Makes pickles name a class by the package that exports it, so that its module is free to move."""

    def rename(cls: T) -> T:
        cls.__module__ = package
        return cls

    return rename


class PickledByFields:
    """A dataclass that is pickled as its constructor's arguments, so a field that is added later gets its default."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return versioned({field.name: getattr(self, field.name) for field in dataclasses.fields(self)})

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        pop_version(state)
        self.__init__(**{field.name: state[field.name] for field in dataclasses.fields(self) if field.name in state})


def versioned(state: dict[str, Any]) -> dict[str, Any]:
    return {_KEY: VERSION, **state}


def pop_version(state: dict[str, Any]) -> int:
    version = int(state.pop(_KEY, 0))
    if version > VERSION:
        raise InvalidConfig(f"this pickle has version {version}, and this gpucoco reads up to {VERSION}; upgrade it")
    return version

"""What the pickles of the public classes have in common.

A pickle names `restore` and no other part of gpucoco, so classes are free to move. Its state has a version.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, TypeVar

from gpucoco import legacy
from gpucoco.errors import InvalidConfig

T = TypeVar("T", bound=type)

VERSION = 2
_KEY = "gpucoco_version"


def restore(package: str, name: str) -> Any:
    """A blank instance of a public class, for a pickle to fill."""
    cls = getattr(importlib.import_module(package), name)
    return cls.__new__(cls)


def alias_moved_modules() -> None:
    """Lets a pickle find a class under the module that it once lay in. The new one is loaded only then."""

    def find(new: str, name: str) -> Any:
        if name.startswith("__"):  # Tools ask every loaded module for such names.
            raise AttributeError(name)
        return getattr(importlib.import_module(new), name)

    for old, new in legacy.MOVED.items():
        sys.modules[old] = module_from_spec(ModuleSpec(old, None))
        vars(sys.modules[old])["__getattr__"] = functools.partial(find, new)


def public(package: str = "gpucoco") -> Callable[[T], T]:
    """Has a class that this package exports be pickled through `restore`. A user's subclass is pickled as usual."""

    def decorate(cls: T) -> T:
        def reduce(self: Any, protocol: int) -> Any:
            if type(self) is not cls:
                return object.__reduce_ex__(self, protocol)
            return restore, (package, cls.__name__), self.__getstate__()

        cls.__reduce_ex__ = reduce  # type: ignore[assignment, method-assign]
        return cls

    return decorate


class PickledByFields:
    """A dataclass that is pickled as its constructor's arguments, so a field that is added later gets its default."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return versioned({field.name: getattr(self, field.name) for field in dataclasses.fields(self)})

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        state = upgraded(type(self).__name__, state)
        self.__init__(**{field.name: state[field.name] for field in dataclasses.fields(self) if field.name in state})


def versioned(state: dict[str, Any]) -> dict[str, Any]:
    return {_KEY: VERSION, **state}


def pop_version(state: dict[str, Any]) -> int:
    version = int(state.pop(_KEY, 0))
    if version > VERSION:
        raise InvalidConfig(f"this pickle has version {version}, and this gpucoco reads up to {VERSION}; upgrade it")
    return version


def upgraded(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """The state of the public class of that name, as the current version has it."""
    return legacy.upgrade(name, pop_version(state), state)

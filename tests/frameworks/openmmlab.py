"""Lets OpenMMLab's packages be imported beside mmcv-lite, which has no compiled operators."""

import sys
import types
from importlib.machinery import ModuleSpec


class _Operators(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return None  # Calling one fails.


def without_operators():
    module = sys.modules.setdefault("mmcv._ext", _Operators("mmcv._ext"))
    module.__spec__ = ModuleSpec("mmcv._ext", None)

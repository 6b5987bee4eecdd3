"""Packages that may be missing. Each then skips the tests that use it, and no others of their file."""

import importlib
import importlib.util

import pytest

# gpucoco imports these only when it draws, so a test meets their absence as an error from deep within a call.
DRAWING_PACKAGES = ("contourpy", "matplotlib")


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # Pytest looks at every global of a test file.
            raise AttributeError(attribute)
        pytest.skip(f"{self._name} is not installed")


def _module(name):
    try:
        return importlib.import_module(name)
    except (ImportError, SystemError):  # One that was built for NumPy 2 fails in the latter way beside NumPy 1.
        return _Missing(name)


def missing_for_drawing(error):
    """The package whose absence led to an error, if it is one that draws and is indeed not installed."""
    while error:
        if isinstance(error, ModuleNotFoundError):
            name = (error.name or "").partition(".")[0]
            return name if name in DRAWING_PACKAGES and not importlib.util.find_spec(name) else None
        error = error.__context__
    return None


ml_dtypes = _module("ml_dtypes")
shapely = _module("shapely")

# For a list of parameters.
BFLOAT16 = (
    pytest.param(None, id="bfloat16", marks=pytest.mark.skip(reason="ml_dtypes is not installed"))
    if isinstance(ml_dtypes, _Missing)
    else ml_dtypes.bfloat16
)

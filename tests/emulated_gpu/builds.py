"""Compiles the emulated GPU's shared libraries, and keeps them for later runs."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulated-gpu"


def build(source, *flags, link_with=()):
    """The path of a library made from C++ source. It is linked apart, so that no sanitizer brings its own runtime."""
    digest = hashlib.sha256(repr((source, flags, link_with)).encode()).hexdigest()
    library = CACHE / f"{digest[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            compiled = f"{folder}/code.o"
            linked = f"{folder}/code.so"
            command = ["g++", "-std=c++17", "-fPIC", *flags, "-c", "-xc++", "-", "-o", compiled]
            subprocess.run(command, input=source.encode(), check=True)
            subprocess.run(["g++", "-shared", compiled, *link_with, "-o", linked], check=True)
            os.replace(linked, library)
    return str(library)


def load(path):
    """Calls into the library keep the interpreter's lock, so two never run at once."""
    return ctypes.PyDLL(path)

"""Compiles the emulated GPU's shared libraries, and keeps them for later runs."""

import ctypes
import hashlib
import inspect
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulated-gpu"


def build(source, *flags, link_with=(), rewrite=None):
    """The path of a library made from C++ source. It is linked apart, so that no sanitizer brings its own runtime.

    `rewrite` is a function that changes the assembly on the way.
    """
    link_with = *link_with, "-lstdc++"  # For assembly, g++ does not add it.
    recipe = source, flags, link_with, rewrite and inspect.getsource(rewrite)
    library = CACHE / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            linked = f"{folder}/code.so"
            command = ["g++", "-std=c++17", "-fPIC", *flags, "-S", "-xc++", "-", "-o", "-"]
            assembly = subprocess.check_output(command, input=source, text=True)
            command = ["g++", "-shared", "-xassembler", "-", "-xnone", *link_with, "-o", linked]
            subprocess.run(command, input=rewrite(assembly) if rewrite else assembly, text=True, check=True)
            os.replace(linked, library)
    return str(library)


def load(path):
    """Calls into the library keep the interpreter's lock, so two never run at once."""
    return ctypes.PyDLL(path)

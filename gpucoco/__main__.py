"""Starts the command as a process of its own."""

import gc
import os
import sys


def run() -> int:
    """Python's collector would walk over the modules' objects many times as they load, and again at the exit."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing here uses.
    gc.disable()
    from gpucoco.cli import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())

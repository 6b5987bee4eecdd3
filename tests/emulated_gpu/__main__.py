"""Runs the gpucoco command on the emulated GPU, or with `-m MODULE` or `-c CODE` first, any Python program.

python -m tests.emulated_gpu eval gt.json dt.json --device cuda
"""

import runpy
import sys

from tests import emulated_gpu


def main():
    runtime = emulated_gpu.install()
    arguments = sys.argv[1:]
    if arguments[:1] not in (["-m"], ["-c"]):
        arguments = ["-m", "gpucoco", *arguments]
    option, program, *rest = arguments
    sys.argv = [program, *rest]
    try:
        if option == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    finally:
        runtime.streams.drain()  # Work that nobody waited for may still have a fault in it.


if __name__ == "__main__":
    main()

"""The `gpucoco` command. Exit status: 0; 1 with a one-line cause on stderr; 2 for a wrong call."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from gpucoco.cli import scoring
from gpucoco.cli.progress import ProgressBar
from gpucoco.errors import EvalError, EvalWarning
from gpucoco.profiling import observed_by


def _say(kind: str, message: object) -> None:
    print(f"gpucoco: {kind}:", *str(message).splitlines(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpucoco", description="COCO evaluation with pycocotools' numbers, quickly.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    scoring.add_commands(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = ProgressBar()

    def show_warning(message: object, *_: object, **__: object) -> None:
        progress.erase()
        _say("warning", message)

    with warnings.catch_warnings():
        warnings.simplefilter("default", EvalWarning)
        warnings.showwarning = show_warning
        try:
            with observed_by(progress) if sys.stderr.isatty() else contextlib.nullcontext():
                arguments.run(arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as head, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (EvalError, OSError, MemoryError) as error:
            _say("error", str(error) or "out of memory")
            return 1
        except KeyboardInterrupt:
            return 130
    return 0

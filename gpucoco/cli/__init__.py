"""The `gpucoco` command. Exit status: 0; 1 with a one-line cause on stderr; 2 for a wrong call; 3 for a failed gate."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from gpucoco import __version__
from gpucoco.cli import outputs, scoring
from gpucoco.cli.doctor import add_doctor_command
from gpucoco.cli.progress import ProgressBar
from gpucoco.errors import FLAGS, EvalError, EvalWarning
from gpucoco.profiling import observed_by


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats the words that it does not know, and a shell's * may have made those of file names."""
        super().error(outputs.printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, by default that of `sys.argv`, and returns the exit status."""
    parser = _Parser(prog="gpucoco", description="COCO evaluation with pycocotools' numbers, quickly.")
    parser.add_argument("--version", action="version", version=f"gpucoco {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    scoring.add_commands(commands)
    add_doctor_command(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Class names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = ProgressBar()

    def say(kind: str, message: object) -> None:
        outputs.print_note(" ".join([f"gpucoco: {kind}:", *str(message).splitlines()]))

    def show_warning(message: object, *_: object, **__: object) -> None:
        progress.erase()
        say("warning", message)

    with warnings.catch_warnings():
        warnings.simplefilter("default", EvalWarning)
        warnings.showwarning = show_warning
        token = FLAGS.set(vars(arguments).keys())
        try:
            outputs.check_outputs(arguments)
            with observed_by(progress) if sys.stderr.isatty() else contextlib.nullcontext():
                failures = arguments.run(arguments)
        except argparse.ArgumentError as error:
            parser.error(str(error))
        except (EvalError, OSError, MemoryError) as error:
            # A reader of stdout, such as head, may leave once it has seen enough.
            if not (isinstance(error, BrokenPipeError) and error.filename == outputs.STDOUT):
                say("error", str(error) or "out of memory")
            return 1
        except UnicodeEncodeError as error:
            say("error", f"the name {error.object!r:.200} cannot be written as {error.encoding}. Rename it")
            return 1
        except KeyboardInterrupt:
            return 130
        finally:
            FLAGS.reset(token)
    for failure in failures:
        outputs.print_note(f"gpucoco: failed: {failure}")
    return 3 if failures else 0

"""The `gpucoco` command. Exit status: 0; 1 with a one-line cause on stderr; 2 for a wrong call; 3 for a failed gate."""

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Sequence

import gpucoco
from gpucoco.cli import outputs
from gpucoco.cli.commands import COMMANDS
from gpucoco.cli.options import make_parser
from gpucoco.errors import FLAGS, EvalError, EvalWarning
from gpucoco.profiling import observed_by


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, by default that of `sys.argv`, and returns the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = make_parser(argv[0] if argv else None)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Class names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = outputs.ProgressBar()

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
            if getattr(arguments, "min_score_file", None) is not None:
                arguments.min_score = gpucoco.Thresholds.load(arguments.min_score_file)
            with observed_by(progress) if sys.stderr.isatty() else contextlib.nullcontext():
                failures = COMMANDS[arguments.command](arguments)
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

"""What a command writes: its files, which must not be its inputs, and its standard output and error."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from typing import Any

from gpucoco.analysis.tables import TABLE_NAMES, table_path
from gpucoco.data.encoding import to_json
from gpucoco.errors import InvalidConfig
from gpucoco.io.output import naming

STDOUT = "<stdout>"
# These are the control characters, those that break a line or turn its direction, and bytes that were no UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def input_paths(arguments: argparse.Namespace) -> list[str]:
    """The files that the command reads."""
    given = vars(arguments)
    paths = [given[name] for name in ("ground_truth", "results", "a", "b") if name in given]
    return [*paths, *given.get("partials", ())]


def output_paths(arguments: argparse.Namespace) -> list[str]:
    """The files that the command may write."""
    given = vars(arguments)
    paths = [given[name] for name in ("partial", "report") if given.get(name) is not None]
    if given.get("tables") is not None:
        names = arguments.table or TABLE_NAMES
        paths += [str(table_path(arguments.tables, name, arguments.table_format)) for name in names]
    return paths


def check_outputs(arguments: argparse.Namespace) -> None:
    """Refuses, before any work is done, an output that is one of the inputs under any name."""
    for output in filter(os.path.isfile, output_paths(arguments)):
        for source in input_paths(arguments):
            if os.path.samefile(output, source):
                raise InvalidConfig(f"{output}: writing it would replace the input {source!r}. Choose another output")


def printable(line: str) -> str:
    """The line with an escape in the place of each character by which a name could steer the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], line)


def print_note(line: str) -> None:
    """Prints one line to stderr."""
    print(printable(line), file=sys.stderr)


def print_result(*parts: object) -> None:
    """Prints the parts to stdout, with an empty line between them."""
    lines = "\n\n".join(map(str, parts)).split("\n")
    with naming(STDOUT):
        try:
            print("\n".join(map(printable, lines)), flush=True)
        except OSError:
            # Python would flush again at exit, and report the same failure as a crash.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def print_json(value: Any) -> None:
    """msgspec turns NaN into null, and the standard library then escapes all but ASCII, which suits every locale."""
    print_result(json.dumps(json.loads(to_json(value)), separators=(",", ":")))

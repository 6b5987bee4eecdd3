"""What a command writes: its files, which must not be its inputs, and its standard output and error."""

import argparse
import json
import os
import re
import sys
import time
from typing import Any

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.tables import DEFAULT_TABLES, table_path
from gpucoco.data.encoding import to_json
from gpucoco.errors import InvalidConfig
from gpucoco.io.output import naming
from gpucoco.profiling import OUTSIDE

STDOUT = "<stdout>"
QUIET_SECONDS = 0.5  # A shorter run shows nothing, and does not load tqdm.
REDRAW_SECONDS = 0.1
# Control characters, those that break a line or turn its direction, and bytes that were no UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Refuses, before any work is done, an output that is one of the inputs under any name."""
    given = vars(arguments)
    inputs = [given[name] for name in ("ground_truth", "results", "a", "b") if name in given]
    outputs = [given[name] for name in ("partial", "report") if given.get(name) is not None]
    if given.get("tables") is not None:
        names = arguments.table or DEFAULT_TABLES
        outputs += [str(table_path(arguments.tables, name, arguments.table_format)) for name in names]
    for output in filter(os.path.isfile, outputs):
        for source in (*inputs, *given.get("partials", ())):
            if os.path.samefile(output, source):
                raise InvalidConfig(f"{output}: writing it would replace the input {source!r}. Choose another output")


def printable(line: str) -> str:
    """The line with an escape in the place of each character by which a name could steer the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], line)


def print_note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def print_result(*parts: object) -> None:
    lines = "\n\n".join(map(str, parts)).split("\n")
    with naming(STDOUT):
        try:
            print("\n".join(map(printable, lines)), flush=True)
        except OSError:
            # Python would flush again at exit, and report the same failure as a crash.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def print_json(value: object) -> None:
    """msgspec turns NaN into null, and the standard library then escapes all but ASCII, which suits every locale."""
    print_result(json.dumps(json.loads(to_json(value)), separators=(",", ":")))


def aligned(table: ArrowTable) -> str:
    from tabulate import tabulate

    rows = [[printable(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in table.to_pylist()]
    as_given = [0, 1] if rows else False  # An id or a name may look like a number.
    return str(tabulate(rows, table.column_names, floatfmt=".3f", missingval="-", disable_numparse=as_given))


class ProgressBar:
    """Shows on a terminal which stage a long run is in. It is erased between stages, when commands print."""

    def __init__(self) -> None:
        self._stage = OUTSIDE
        self._began = time.monotonic()
        self._next_drawing = self._began + QUIET_SECONDS
        self._bar: Any = None

    def switch_to(self, name: str) -> str:
        """Enters a stage, and returns the one before."""
        previous = self._stage
        self._stage = name
        if name == OUTSIDE:
            self.erase()
        else:
            self.advance(0, 0)
        return previous

    def advance(self, done: int, total: int) -> None:
        """Redraws the bar, if that is due. A total of 0 shows only the stage's name."""
        if (now := time.monotonic()) < self._next_drawing or self._stage == OUTSIDE:
            return
        self._next_drawing = now + REDRAW_SECONDS
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(file=sys.stderr, leave=False, bar_format="{desc}")
        self._bar.n = done
        self._bar.total = total
        self._bar.bar_format = "{desc} {percentage:3.0f}%|{bar}|" if total else "{desc}"
        self._bar.set_description_str(f"{now - self._began:.0f} s: {self._stage}")

    def erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

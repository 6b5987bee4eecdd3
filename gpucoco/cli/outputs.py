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
_FIRST_ROWS = 10
QUIET_SECONDS = 0.5  # A shorter run shows nothing, and does not load tqdm.
REDRAW_SECONDS = 0.1
# Control characters, those that break a line or turn its direction, and bytes that were no UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def given_inputs(arguments: argparse.Namespace) -> dict[str, str | list[str]]:
    """The paths that the command reads, by their role."""
    roles = "ground_truth", "results", "baseline", "partials", "metadata", "min_score_file"
    folders = "gt_folder", "dt_folder", "baseline_folder"
    return {role: paths for role in roles + folders if (paths := getattr(arguments, role, None)) is not None}


def written_tables(arguments: argparse.Namespace) -> list[str]:
    return arguments.table or [*DEFAULT_TABLES, *["label_errors"] * arguments.label_errors]


def check_outputs(arguments: argparse.Namespace) -> None:
    """Refuses, before any work is done, an output that is one of the inputs under any name, or another output."""
    given = vars(arguments)
    inputs = [path for own in given_inputs(arguments).values() for path in ([own] if isinstance(own, str) else own)]
    outputs = [given[name] for name in ("partial", "report", "save_thresholds") if given.get(name) is not None]
    if given.get("tables") is not None:
        outputs += [
            str(table_path(arguments.tables, name, arguments.table_format))
            for name in dict.fromkeys(written_tables(arguments))
        ]
    files = [os.path.realpath(output) for output in outputs if os.path.isfile(output) or not os.path.exists(output)]
    for file in files:
        if files.count(file) > 1:
            raise InvalidConfig(f"{file}: two outputs would be written to it. Give each a name of its own")
    for output in filter(os.path.isfile, outputs):
        for source in inputs:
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


def aligned(table: ArrowTable, texts: int = 2) -> str:
    """The first `texts` columns are printed as they are, since an id or a name may look like a number."""
    from tabulate import tabulate

    rows = [[printable(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in table.to_pylist()]
    as_given = [*range(texts)] if rows else False
    # A threshold that is rounded would give other counts than those beside it.
    formats = ["" if name == "threshold" else ".3f" for name in table.column_names]
    return str(tabulate(rows, table.column_names, floatfmt=formats, missingval="-", disable_numparse=as_given))


def first_rows(heading: str, table: ArrowTable) -> str:
    if not len(table):
        return f"{heading}: none"
    cut = f", of which the worst {_FIRST_ROWS} follow" if len(table) > _FIRST_ROWS else ""
    return f"{heading}: {len(table):,}{cut}\n{aligned(table[:_FIRST_ROWS])}"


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

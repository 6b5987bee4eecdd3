"""Shares a large file of box results among processes, since msgspec holds the interpreter's lock while it decodes."""

from __future__ import annotations

import contextlib
import itertools
import sys
from pathlib import Path
from typing import IO

import msgspec

from gpucoco.backend.cpu import thread_count
from gpucoco.data.pieces import REPORT, FileText, JsonList
from gpucoco.profiling import report_progress

START_UP_BYTES = 12 << 20  # about what this process decodes while a worker starts
LEAST_SHARE_BYTES = 12 << 20
MOST_WORKERS = 15

# A fresh interpreter is safe beside threads and CUDA, where a fork is not, and unlike multiprocessing it does not run
# the caller's script again. The bare package stands in for gpucoco/__init__.py, whose imports would slow the start.
_PROGRAM = """
import sys
package = sys.modules["gpucoco"] = type(sys)("gpucoco")
package.__path__ = [sys.argv[1]]
sys.path.append(sys.argv[2])
from gpucoco.data.pieces import serve
serve(*map(int, sys.argv[3:]))
"""


def _cuts(records: JsonList) -> list[int]:
    """Where each worker's share begins, and where the last one ends."""
    is_python = Path(sys.executable or "").name.startswith("python")  # not a frozen or an embedding application
    shared = records.size - START_UP_BYTES
    count = min(thread_count(), MOST_WORKERS + 1, shared // LEAST_SHARE_BYTES)
    cuts = [records.size]
    for share in range(1, count if is_python and isinstance(records.text, FileText) else 0):
        if (cut := records.cut_after(START_UP_BYTES + shared * share // count)) == records.size:
            break
        cuts.append(cut)
    return sorted(set(cuts))


def _start(records: JsonList, start: int, end: int, stack: contextlib.ExitStack) -> IO[bytes] | None:
    import subprocess

    assert isinstance(records.text, FileText)
    folders = Path(__file__).parents[1], Path(msgspec.__file__).parents[1]
    arguments = map(str, (*folders, records.size, records.start, start, end))
    try:
        worker = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM, *arguments],
            stdin=records.text.descriptor,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:  # this process then reads the share itself
        return None
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker.stdout


def _collect(output: IO[bytes], start: int, rows: bytearray) -> int:
    """Appends a worker's rows and returns the cut that it reached. One that died has reached nothing."""
    if len(report := output.read(REPORT.size)) < REPORT.size:
        return start
    (reached, size), before = REPORT.unpack(report), len(rows)
    while block := output.read(1 << 18):
        rows += block
    if len(rows) - before == size:
        return int(reached)
    del rows[before:]
    return start


def pack_boxes(records: JsonList) -> tuple[bytearray, int]:
    """The leading records that `JsonList.pack_boxes` takes, and the cut where they end."""
    rows, at, cuts = bytearray(), records.start, _cuts(records)
    with contextlib.ExitStack() as stack:
        outputs = [_start(records, start, end, stack) for start, end in itertools.pairwise(cuts)]
        for output, end in zip([None, *outputs], cuts, strict=True):
            at = _collect(output, at, rows) if output else at
            for at in records.pack_boxes(at, end, rows):  # noqa: B020
                report_progress(at, end)
            if at < end:  # an untidy piece, or a wrong guess at a cut, which leaves the later shares unproven
                break
    return rows, at

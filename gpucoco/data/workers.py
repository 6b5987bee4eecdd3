"""Shares a large file of box results among processes, since msgspec holds the interpreter's lock while it decodes."""

from __future__ import annotations

import contextlib
import itertools
import sys
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.cpu import thread_count
from gpucoco.data.pieces import BOX_ROW, REPORT, FileText, JsonList
from gpucoco.profiling import report_progress

START_UP_BYTES = 12 << 20  # about what this process decodes while a worker starts
LEAST_SHARE_BYTES = 12 << 20
MOST_WORKERS = 15
_BOX_ROW = np.dtype([("image_id", np.int64), ("category_id", np.int64), ("score", np.float64), ("bbox", np.float64, 4)])
assert _BOX_ROW.itemsize == BOX_ROW.size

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


def _collect(output: Any, start: int, room: memoryview) -> tuple[int, int]:
    """Reads a worker's rows into `room`. Returns the cut that it reached and their size, or nothing if it died."""
    if len(report := output.read(REPORT.size)) == REPORT.size:
        reached, size = REPORT.unpack(report)
        if output.readinto(room[:size]) == size:
            return reached, size
    return start, 0


def pack_boxes(records: JsonList) -> tuple[NDArray[np.void], int]:
    """The leading records that `JsonList.pack_boxes` takes, and the cut where they end."""
    # A row is shorter than its record's text can be, and pages that are never written take no memory.
    room, filled = np.empty(records.size, np.uint8).data, 0
    at, cuts = records.start, _cuts(records)
    with contextlib.ExitStack() as stack:
        outputs = [_start(records, start, end, stack) for start, end in itertools.pairwise(cuts)]
        for output, end in zip([None, *outputs], cuts, strict=True):
            at, size = _collect(output, at, room[filled:]) if output else (at, 0)
            filled += size
            for stop, rows in records.pack_boxes(at, end):
                room[filled : filled + len(rows)] = rows
                at, filled = stop, filled + len(rows)
                report_progress(at, end)
            if at < end:  # an untidy piece, or a wrong guess at a cut, which leaves the later shares unproven
                break
    return np.frombuffer(room[:filled], _BOX_ROW), at

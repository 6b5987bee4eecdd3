"""Shares a large file of results among processes, since msgspec holds the interpreter's lock while it decodes."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from gpucoco.backend.cpu import thread_count
from gpucoco.geometry.masks.rle import PackedRles, Text
from gpucoco.io.json_chunks import BOX_ROW, REPORT, STREAMS, FileText, JsonLines, JsonList
from gpucoco.profiling import report_progress

START_UP_BYTES = 12 << 20  # This process decodes about so much while a worker starts.
LEAST_SHARE_BYTES = 12 << 20
MOST_WORKERS = 15
_BOX_ROW = np.dtype([("image_id", np.int64), ("category_id", np.int64), ("score", np.float64), ("bbox", np.float64, 4)])
assert _BOX_ROW.itemsize == BOX_ROW.size

# A fresh interpreter is safe beside threads and CUDA, where a fork is not, and unlike multiprocessing it does not run
# the caller's script again. A bare package replaces gpucoco/__init__.py, whose imports would slow the start.
_PROGRAM = """
import sys
package = sys.modules["gpucoco"] = type(sys)("gpucoco")
package.__path__ = [sys.argv[1]]
sys.path.append(sys.argv[2])
from gpucoco.io.json_chunks import serve
serve(*sys.argv[3:5], *map(int, sys.argv[5:]))
"""


def _cuts(records: JsonList) -> list[int]:
    """Where each worker's share begins, and where the last one ends."""
    is_python = Path(sys.executable or "").name.startswith("python")  # A frozen or an embedding application is not.
    shared = records.size - START_UP_BYTES
    count = min(thread_count(), MOST_WORKERS + 1, shared // LEAST_SHARE_BYTES)
    cuts = [records.size]
    for share in range(1, count if is_python and isinstance(records.text, FileText) else 0):
        if (cut := records.cut_after(START_UP_BYTES + shared * share // count)) == records.size:
            break
        cuts.append(cut)
    return sorted(set(cuts))


def _start(records: JsonList, start: int, end: int, with_masks: bool, stack: contextlib.ExitStack) -> IO[bytes] | None:
    import subprocess

    assert isinstance(records.text, FileText)
    folders = Path(__file__).parents[1], Path(msgspec.__file__).parents[1]
    is_lines = isinstance(records, JsonLines)
    path = os.path.realpath(records.text.file.name)
    arguments = map(
        str,
        (
            *folders,
            path,
            records.text.identity(),
            records.size,
            records.start,
            start,
            end,
            int(with_masks),
            int(is_lines),
        ),
    )
    try:
        worker = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pipesize=1 << 20,  # A large pipe means fewer switches between the two processes.
        )
    except OSError:  # This process then reads the share itself.
        return None
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker.stdout


def _collect(output: Any, start: int, buffers: list[memoryview]) -> tuple[int, list[memoryview]]:
    """Reads a worker's streams into the buffers. Returns the cut that it reached, and what is left of the buffers.

    A worker that died has reached nothing.
    """
    if len(report := output.read(REPORT.size)) == REPORT.size:
        reached, *sizes = REPORT.unpack(report)
        if [output.readinto(buffer[:size]) for buffer, size in zip(buffers, sizes, strict=True)] == sizes:
            return reached, [buffer[size:] for buffer, size in zip(buffers, sizes, strict=True)]
    return start, buffers


def _append(buffer: memoryview, part: bytes) -> memoryview:
    buffer[: len(part)] = part
    return buffer[len(part) :]


def read_tidy_results(records: JsonList, with_masks: bool) -> tuple[dict[str, Any], int]:
    """The leading records that `JsonList.pack` takes, as columns, and the cut where they end.

    Workers read shares of a large file. This process reads the first share, and whatever a worker failed to deliver.
    """
    # A stream is shorter than its records' text can be, and pages that are never written take no memory.
    streams = [np.empty(records.size if with_masks or not stream else 0, np.uint8) for stream in range(STREAMS)]
    reached = records.start
    cuts = _cuts(records)
    buffers = [stream.data for stream in streams]
    with contextlib.ExitStack() as stack:
        outputs = [_start(records, start, end, with_masks, stack) for start, end in itertools.pairwise(cuts)]
        for output, end in zip([None, *outputs], cuts, strict=True):
            if output:
                reached, buffers = _collect(output, reached, buffers)
            for stop, packed in records.pack(reached, end, with_masks):
                reached = stop
                buffers = list(map(_append, buffers, packed))
                report_progress(reached, end)
            if reached < end:  # A chunk is untidy or a cut was a wrong guess, so the later shares are unproven.
                break
    boxes, rles, characters = (stream[: len(stream) - len(rest)] for stream, rest in zip(streams, buffers, strict=True))
    columns: dict[str, Any] = {name: boxes.view(_BOX_ROW)[name] for name in _BOX_ROW.names or ()}
    if with_masks:
        sides = rles.view(np.int64).reshape(-1, 3)
        columns["segmentation"] = PackedRles(Text(characters, sides[:, 2]), sides[:, :2])
    return columns, reached

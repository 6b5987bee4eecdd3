"""Cuts a long JSON list into pieces for msgspec, so that only a few hundred records are Python objects at a time.

A cut is a comma that looks as if it lay between two records. Decoding checks the guess: a piece that begins at a true
cut is a valid list only if it also ends at one. Worker processes import this module, so it must not load NumPy.
"""

from __future__ import annotations

import functools
import os
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gpucoco.data import schema

PIECE_BYTES = 1 << 16  # its records stay in the CPU's cache
_WINDOW, _OVERLAP = 2048, 256  # of the search for a cut
BOX_ROW = struct.Struct("=qq5d")  # image, category, score, x, y, width, height
REPORT = struct.Struct("=qq")  # from a worker: the cut that it reached, and how many bytes of rows follow


class FileText(NamedTuple):
    """A regular file, read by position."""

    descriptor: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        stop, most = min(stop, self.size), 1 << 30  # the system reads under 2 GiB in one call
        return b"".join([os.pread(self.descriptor, min(most, stop - at), at) for at in range(start, stop, most)])


class MemoryText:
    def __init__(self, data: bytes | bytearray | memoryview | msgspec.Raw) -> None:
        self._data = memoryview(data).cast("B")
        self.size = len(self._data)

    def read(self, start: int, stop: int) -> memoryview:
        return self._data[start:stop]


Text = FileText | MemoryText


class JsonList:
    """The list that runs from the bracket at `start` to the end of the text."""

    def __init__(self, text: Text, start: int) -> None:
        self.text, self.start, self.size = text, start, text.size
        # Objects nested in a record seldom begin with the same key as the records.
        first_key = re.match(rb'\[\s*\{\s*("\w+")', text.read(start, start + _WINDOW))
        self._cut = re.compile(rb"\}\s*(,)\s*\{\s*" + (first_key[1] if first_key else b""))

    def cut_after(self, position: int) -> int:
        """The next cut, or the size of the text."""
        for at in range(position, self.size, _WINDOW - _OVERLAP):
            if found := self._cut.search(self.text.read(at, at + _WINDOW)):
                return at + found.start(1)
        return self.size

    def piece(self, start: int, stop: int) -> bytes:
        """The records between two cuts, as a list. Each byte keeps its distance from `start`."""
        return b"".join((b"[", self.text.read(start + 1, stop), b"]" if stop < self.size else b""))

    def pack_boxes(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """For each piece of box results, the cut where it ends and a BOX_ROW for each record.

        It stops at the cut `end`, or before the first piece that holds anything but whole-number ids, scores and boxes.
        """
        while start < end:
            stop = min(self.cut_after(start + PIECE_BYTES), end)
            try:
                rows = _packed(schema.list_decoder(schema.Result).decode(self.piece(start, stop)))
            except (ValueError, TypeError, RecursionError, struct.error, msgspec.MsgspecError):
                return
            yield (start := stop), rows


def _packed(results: list[Any]) -> bytes:
    pack = BOX_ROW.pack
    try:
        rows = [pack(r.image_id, r.category_id, r.score, x, y, w, h) for r in results for x, y, w, h in [r.bbox]]
    except struct.error:  # ids that went through a float array
        exact = functools.cache(schema.exact_id)
        rows = [pack(exact(r.image_id), exact(r.category_id), r.score, *r.bbox) for r in results]
    return b"".join(rows)


def serve(size: int, list_start: int, start: int, end: int) -> None:
    """A worker: packs its share of the file on its standard input, and writes its report and the rows."""
    reached, rows = start, bytearray()
    for stop, piece_rows in JsonList(FileText(0, size), list_start).pack_boxes(start, end):
        reached = stop
        rows += piece_rows
    sys.stdout.buffer.write(REPORT.pack(reached, len(rows)))
    sys.stdout.buffer.write(rows)
    sys.stdout.buffer.flush()

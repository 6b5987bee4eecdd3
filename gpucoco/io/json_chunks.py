"""Cuts a long JSON list into pieces for msgspec, so that only a few hundred records are Python objects at a time.

A cut is a comma that looks as if it lay between two records. Decoding checks the guess: a piece that begins at a true
cut is a valid list only if it also ends at one. Worker processes import this module, so it must not load NumPy.
"""

from __future__ import annotations

import functools
import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gpucoco.data.float_ids import exact_id
from gpucoco.io import schema

PIECE_BYTES = 1 << 16  # its records stay in the CPU's cache
_WINDOW, _OVERLAP = 2048, 256  # of the search for a cut
BOX_ROW = struct.Struct("=qq5d")  # image, category, score, x, y, width, height
RLE_ROW = struct.Struct("=3q")  # height, width, characters
STREAMS = 3  # box rows, RLE rows, and the RLEs' characters
REPORT = struct.Struct(f"={1 + STREAMS}q")  # from a worker: the cut that it reached, and the length of each stream


class FileChanged(Exception):
    """The file is no longer the one that was opened."""


class FileText(NamedTuple):
    """A regular file, read by position."""

    descriptor: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        most = 1 << 30  # The system reads under 2 GiB in one call.
        data = b"".join([os.pread(self.descriptor, min(most, stop - at), at) for at in range(start, stop, most)])
        if len(data) < stop - start:
            raise FileChanged
        return data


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

    def pack(self, start: int, end: int, with_masks: bool) -> Iterator[tuple[int, tuple[bytes, ...]]]:
        """For each piece of results, the cut where it ends, and its bytes for each of the STREAMS.

        It stops at the cut `end`, or before the first piece that holds anything but whole-number ids, scores, boxes
        and, if asked for, compressed RLEs.
        """
        decoder = schema.list_decoder(schema.MaskResult if with_masks else schema.Result)
        while start < end:
            stop = min(self.cut_after(start + PIECE_BYTES), end)
            try:
                results = decoder.decode(self.piece(start, stop))
                packed = _box_rows(results, with_masks), *(_masks(results) if with_masks else (b"", b""))
            except (ValueError, TypeError, RecursionError, struct.error, msgspec.MsgspecError):
                return
            yield (start := stop), packed


class JsonLines(JsonList):
    """Records on a line each, read as a list whose commas are the line breaks. `start` is the byte before the first."""

    def __init__(self, text: Text, start: int) -> None:
        self.text = text
        self.start = start
        self.size = text.size
        self._cut = re.compile(rb"\}[ \t\r]*(\n)\s*\{")

    def piece(self, start: int, stop: int) -> bytes:
        # A JSON string cannot hold a line break, so this never changes a value.
        return b"[%b]" % re.sub(rb"\}(?=[ \t\r]*\n\s*\{)\s", b"},", self.text.read(start + 1, stop))


def _box_rows(results: list[Any], optional: bool) -> bytes:
    pack = BOX_ROW.pack
    try:
        rows = [pack(r.image_id, r.category_id, r.score, x, y, w, h) for r in results for x, y, w, h in [r.bbox]]
    except (struct.error, TypeError):  # ids that went through a float array, or no box
        exact, no_box = functools.cache(exact_id), (math.nan,) * 4 if optional else ()
        rows = [pack(exact(r.image_id), exact(r.category_id), r.score, *(r.bbox or no_box)) for r in results]
    return b"".join(rows)


def _masks(results: list[Any]) -> tuple[bytes, bytes]:
    pack, rles = RLE_ROW.pack, [result.segmentation for result in results]
    rows = [pack(height, width, len(rle.counts)) for rle in rles for height, width in [rle.size]]
    return b"".join(rows), "".join([rle.counts for rle in rles]).encode("ascii")


def serve(size: int, list_start: int, start: int, end: int, with_masks: int, is_lines: int) -> None:
    """A worker: packs its share of the file on its standard input, and writes its report and the streams."""
    reached, streams = start, [bytearray() for _ in range(STREAMS)]
    records = (JsonLines if is_lines else JsonList)(FileText(0, size), list_start)
    for stop, packed in records.pack(start, end, bool(with_masks)):
        reached = stop
        for stream, part in zip(streams, packed, strict=True):
            stream += part
    sys.stdout.buffer.writelines([REPORT.pack(reached, *map(len, streams)), *streams])
    sys.stdout.buffer.flush()

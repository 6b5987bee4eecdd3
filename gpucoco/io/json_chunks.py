"""Cuts a long JSON list into chunks for msgspec, so that only a few hundred records are Python objects at a time.

A cut is a comma that looks as if it lay between two records. Decoding checks the guess: a chunk that begins at a true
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
from typing import Any, BinaryIO, NamedTuple

import msgspec

from gpucoco.data.float_ids import exact_id
from gpucoco.io import schema

CHUNK_BYTES = 1 << 16  # The records of so much text stay in the CPU's cache.
_SEARCH_BYTES = 2048  # The search for a cut reads this much at a time.
_OVERLAP_BYTES = 256  # Its reads overlap, so that a cut which straddles two of them is found.
# msgspec raises these for text that is no JSON or does not fit the schema.
REFUSED = msgspec.MsgspecError, UnicodeError, RecursionError

# Packed results are three streams of bytes: box rows, RLE rows, and the RLEs' characters.
STREAMS = 3
BOX_ROW = struct.Struct("=qq5d")  # A row has the image, the category, the score, x, y, the width and the height.
RLE_ROW = struct.Struct("=3q")  # A row has the height, the width and the number of characters.
REPORT = struct.Struct(f"={1 + STREAMS}q")  # A worker reports the cut that it reached, and each stream's length.


class FileChanged(Exception):
    """The file is no longer the one that was opened."""


class FileText(NamedTuple):
    """A regular file, read by position. One thread reads it, and each worker process opens the path again."""

    file: BinaryIO
    size: int

    def read(self, start: int, stop: int) -> bytes:
        length = max(0, min(stop, self.size) - start)
        self.file.seek(start)
        data = self.file.read(length)
        if len(data) < length:
            raise FileChanged
        return data

    def identity(self) -> str:
        """What tells this file from another that has since taken its path."""
        status = os.fstat(self.file.fileno())
        return f"{status.st_dev}:{status.st_ino}"


class MemoryText:
    """Bytes in memory, read as a `FileText` is."""

    def __init__(self, data: bytes | bytearray | memoryview | msgspec.Raw) -> None:
        self._data = memoryview(data).cast("B")
        self.size = len(self._data)

    def read(self, start: int, stop: int) -> memoryview:
        return self._data[start:stop]


Text = FileText | MemoryText


class JsonList:
    """The list that runs from the bracket at `start` to the end of the text."""

    def __init__(self, text: Text, start: int) -> None:
        self.text = text
        self.start = start
        self.size = text.size
        # Objects nested in a record seldom begin with the same key as the records.
        first_key = re.match(rb'\[\s*\{\s*("\w+")', text.read(start, start + _SEARCH_BYTES))
        self._cut = re.compile(rb"\}\s*(,)\s*\{\s*" + (first_key[1] if first_key else b""))

    def cut_after(self, position: int) -> int:
        """The next cut, or the size of the text."""
        for offset in range(position, self.size, _SEARCH_BYTES - _OVERLAP_BYTES):
            if found := self._cut.search(self.text.read(offset, offset + _SEARCH_BYTES)):
                return offset + found.start(1)
        return self.size

    def chunk(self, start: int, stop: int) -> bytes:
        """The records between two cuts, as a list. Each byte keeps its distance from `start`."""
        return b"".join((b"[", self.text.read(start + 1, stop), b"]" if stop < self.size else b""))

    def decode(self, kind: type[schema.Record], start: int, end: int) -> Iterator[tuple[int, list[Any]]]:
        """The quick route. For each chunk from the cut `start` on, it gives the cut where it ends, and its records.

        It stops at the cut `end`, or before the first chunk that does not fit the schema as it stands.
        """
        decoder = schema.list_decoder(kind)
        while start < end:
            stop = min(self.cut_after(start + CHUNK_BYTES), end)
            try:
                records = decoder.decode(self.chunk(start, stop))
            except REFUSED:
                return
            yield stop, records
            start = stop

    def pack(self, start: int, end: int, with_masks: bool) -> Iterator[tuple[int, tuple[bytes, ...]]]:
        """`decode` for results, with each chunk's records as the bytes of the STREAMS.

        It also stops before a chunk that holds anything but whole-number ids, scores, boxes and, if they are asked
        for, compressed RLEs.
        """
        for stop, results in self.decode(schema.MaskResult if with_masks else schema.Result, start, end):
            try:
                packed = _box_rows(results, with_masks), *(_masks(results) if with_masks else (b"", b""))
            except (ValueError, TypeError, struct.error):
                return
            yield stop, packed


class JsonLines(JsonList):
    """Records on a line each, read as a list whose commas are the line breaks. `start` is the byte before the first."""

    def __init__(self, text: Text, start: int) -> None:
        self.text = text
        self.start = start
        self.size = text.size
        self._cut = re.compile(rb"\}[ \t\r]*(\n)\s*\{")

    def chunk(self, start: int, stop: int) -> bytes:
        # A JSON string cannot hold a line break, so this never changes a value.
        lines = bytes(self.text.read(start + 1, stop)).replace(b"}\n{", b"},{")  # The usual case, and quick.
        return b"[%b]" % (re.sub(rb"\}(?=[ \t\r]*\n\s*\{)\s", b"},", lines) if b"\n" in lines else lines)


def _box_rows(results: list[Any], optional: bool) -> bytes:
    pack = BOX_ROW.pack
    try:
        rows = [pack(r.image_id, r.category_id, r.score, x, y, w, h) for r in results for x, y, w, h in [r.bbox]]
    except (struct.error, TypeError):  # The ids went through a float array, or a record has no box.
        exact = functools.cache(exact_id)
        no_box = (math.nan,) * 4 if optional else ()
        rows = [pack(exact(r.image_id), exact(r.category_id), r.score, *(r.bbox or no_box)) for r in results]
    return b"".join(rows)


def _masks(results: list[Any]) -> tuple[bytes, bytes]:
    pack = RLE_ROW.pack
    rles = [result.segmentation for result in results]
    rows = [pack(height, width, len(rle.counts)) for rle in rles for height, width in [rle.size]]
    return b"".join(rows), "".join([rle.counts for rle in rles]).encode("ascii")


def serve(
    path: str, identity: str, size: int, list_start: int, start: int, end: int, with_masks: int, is_lines: int
) -> None:
    """A worker: packs its share of a file, and writes its report and the streams to its standard output."""
    reached = start
    streams = [bytearray() for _ in range(STREAMS)]
    with open(path, "rb") as file:
        text = FileText(file, size)
        if text.identity() != identity:
            raise FileChanged
        records = (JsonLines if is_lines else JsonList)(text, list_start)
        for stop, packed in records.pack(start, end, bool(with_masks)):
            reached = stop
            for stream, part in zip(streams, packed, strict=True):
                stream += part
    sys.stdout.buffer.writelines([REPORT.pack(reached, *map(len, streams)), *streams])
    sys.stdout.buffer.flush()

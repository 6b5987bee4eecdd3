"""Opens what the caller gave, and reads its lists of records as columns, whether they are JSON text or objects."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import IOBase
from typing import Any

import msgspec

from gpucoco.data import columns, pieces, schema
from gpucoco.data.columns import Columns
from gpucoco.data.pieces import FileText, JsonList, MemoryText, Text
from gpucoco.errors import InvalidAnnotation
from gpucoco.profiling import report_progress

MOST_BYTES = 32 << 30
PARQUET = b"PAR1"
_HEAD_BYTES = 1 << 16
_BATCH_RECORDS = 2048
# What msgspec raises for text that is no JSON or does not fit the schema. The standard library then has a turn.
_REFUSED = msgspec.MsgspecError, UnicodeError, RecursionError


class Input:
    """A file or bytes. `opening` is its first character, "[" or "{", at `start`; or else PARQUET."""

    def __init__(self, text: Text, name: str) -> None:
        _check_size(text.size, name)
        head = bytes(text.read(0, _HEAD_BYTES))
        self.text, self.name = text, name
        self.start, self.opening = 0, _opening(head, name)
        if self.opening != PARQUET:
            if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
                self.text = MemoryText(str(text.read(0, text.size), encoding, "replace").encode())
            self.start = bytes(self.text.read(0, _HEAD_BYTES)).index(self.opening)

    def document(self, *kinds: type[schema.Document]) -> Mapping[str, Any]:
        """The lists of a JSON object, decoded as far as the first of the schemas that fits."""
        data = self.text.read(self.start, self.text.size)
        for kind in kinds:
            with suppress(*_REFUSED):
                lists = msgspec.structs.asdict(msgspec.json.decode(data, type=kind, strict=False))
                return {name: None if part == schema.NULL else part for name, part in lists.items()}
        document: Mapping[str, Any] = _parse(data, self.text, self.start, self.name)
        return document


def _opening(head: bytes, name: str) -> bytes:
    if head.startswith(PARQUET):
        return PARQUET
    text = head.decode(json.detect_encoding(head), "replace").lstrip(" \t\r\n")
    if text[:1] not in ("[", "{"):
        found = f"begins with {text[:20]!r}" if text else "is empty"
        raise InvalidAnnotation(f"{name}: it {found}; it must be COCO JSON, uncompressed, which begins with [ or {{")
    return text[0].encode()


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InvalidAnnotation(f"{name}: it is over the limit of {MOST_BYTES:,} bytes; split it by image")


@contextmanager
def opened(source: Any, kind: str) -> Iterator[tuple[Any, str]]:
    """An `Input` for a path or bytes, and anything else as it is; with a name for it in errors."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield Input(MemoryText(source), kind), kind
    elif isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        with open(source, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                yield Input(FileText(file.fileno(), status.st_size), name), name
                return
            data = bytearray(file.read(_HEAD_BYTES))
            _opening(bytes(data), name)  # before reading a stream that may never end
            while block := file.read(1 << 20):
                data += block
                _check_size(len(data), name)
        yield Input(MemoryText(data), name), name
    else:
        yield source, kind


class _Unfinished(Exception):
    """A piece ends inside a record."""


def _parse(data: bytes | memoryview, text: Text, start: int, where: str) -> Any:
    """The part of the text at `start`, as the standard library reads it: with the NaN and Infinity that it writes."""
    decoded = str(data, "utf-8", "replace")
    try:
        return json.loads(decoded)
    except json.JSONDecodeError as error:
        cut_short = error.pos == len(decoded) or error.msg.startswith("Unterminated string")
        if cut_short and start + len(data) < text.size:
            raise _Unfinished from None
        at = min(start + len(decoded[: error.pos].encode()), text.size)
        blocks = (bytes(text.read(block, min(at, block + (1 << 20)))) for block in range(0, at, 1 << 20))
        line = 1 + sum(block.count(b"\n") for block in blocks)
        near = str(text.read(max(0, at - 30), at + 30), "utf-8", "replace")
        ends_open = text.size - at < 10 and not near.rstrip().endswith(("]", "}"))
        problem = "it is cut off" if cut_short or ends_open else error.msg.removesuffix(" at")
        raise InvalidAnnotation(
            f"{where}: not valid JSON at line {line}, byte {at:,} of {text.size:,}, near {near!r}: {problem}. "
            "Write it again in full, as one JSON value"
        ) from None
    except RecursionError:
        raise InvalidAnnotation(f"{where}: the JSON is nested too deeply; COCO's formats need 5 levels") from None
    except ValueError:
        raise InvalidAnnotation(f"{where}: the JSON has a number of thousands of digits; write it as text") from None


def _json_batches(
    records: JsonList, kind: type[schema.Record], where: str, start: int, first: int
) -> Iterator[Columns]:
    length = pieces.PIECE_BYTES
    while start < records.size:
        stop = records.cut_after(start + length)
        piece = records.piece(start, stop)
        try:
            batch = columns.from_structs(decoded := schema.list_decoder(kind).decode(piece), kind)
        except _REFUSED:
            try:
                decoded = _parse(piece, records.text, start, where)
            except _Unfinished:
                length = 2 * (stop - start)
                continue
            batch = columns.from_objects(decoded, kind, where, first)
        yield batch
        start, first, length = stop, first + len(decoded), pieces.PIECE_BYTES
        report_progress(start, records.size)


def as_list(records: Any, where: str) -> JsonList | list[Any]:
    if isinstance(records, msgspec.Raw):
        text = MemoryText(records)
        if bytes(text.read(0, 1)) == b"[":
            return JsonList(text, 0)
    elif isinstance(records, JsonList | list):
        return records
    elif isinstance(records, Iterable) and not isinstance(records, Mapping | str | bytes | IOBase):
        return list(records)
    raise InvalidAnnotation(f"{where}: it must be a list of records")


def batches(
    records: JsonList | list[Any], kind: type[schema.Record], where: str, start: int | None = None, first: int = 0
) -> Iterator[Columns]:
    """The records, a batch at a time and one batch at least. JSON may be resumed at a cut, whose record is `first`."""
    if isinstance(records, JsonList):
        yield from _json_batches(records, kind, where, records.start if start is None else start, first)
        return
    is_decoded = bool(records) and isinstance(records[0], kind)
    for at in range(0, len(records) or 1, _BATCH_RECORDS):
        batch = records[at : at + _BATCH_RECORDS]
        yield columns.from_structs(batch, kind) if is_decoded else columns.from_objects(batch, kind, where, at)


def read_columns(records: Any, kind: type[schema.Record], where: str) -> Columns:
    return columns.joined(batches(as_list(records, where), kind, where))


def as_objects(records: Any, where: str) -> Any:
    """JSON text that was put by, decoded in full. Anything else is returned as it is."""
    if not isinstance(records, msgspec.Raw):
        return records
    try:
        return msgspec.json.decode(records)
    except _REFUSED:
        return _parse(memoryview(records), MemoryText(records), 0, where)


def each_as_objects(values: Sequence[Any], where: str) -> list[Any]:
    """`as_objects` of each. Pieces of text are quicker to decode as one list."""
    if {msgspec.Raw}.issuperset(map(type, values)):
        with suppress(*_REFUSED):
            return msgspec.json.decode(b"[%b]" % b",".join(values), type=list)
    return [as_objects(value, where) for value in values]

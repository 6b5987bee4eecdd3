"""Opens what the caller gave, and reads its lists of records as columns, whether they are JSON text or objects.

JSON has two routes. On the quick one, msgspec decodes the text straight into the schema. Text that it refuses is parsed
by the standard library, and `columns.coerce` then reads it value by value or names the record that is at fault.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO, IOBase
from typing import Any

import msgspec

from gpucoco.data import foreign
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import columns, json_chunks, limits, schema
from gpucoco.io.columns import Columns
from gpucoco.io.json_chunks import REFUSED, FileChanged, FileText, JsonLines, JsonList, MemoryText, Text
from gpucoco.profiling import report_progress

PARQUET = b"PAR1"
_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_BATCH_RECORDS = 2048


class Input:
    """A file or bytes, gunzipped. `opening` is its first character, "[" or "{", at `start`; or else PARQUET."""

    def __init__(self, text: Text, name: str) -> None:
        limits.check_size(text.size, name)
        if text.read(0, len(_GZIP)) == _GZIP:
            text = _gunzipped(text, name)
        head = bytes(text.read(0, _HEAD_BYTES))
        self.text = text
        self.name = name
        self.start = 0
        self.opening = _opening(head, name)
        if self.opening != PARQUET:
            if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
                self.text = MemoryText(str(text.read(0, text.size), encoding, "replace").encode())
            self.start = bytes(self.text.read(0, _HEAD_BYTES)).index(self.opening)

    def has_record_lines(self) -> bool:
        """Whether a second object follows the first on a new line, as in JSON Lines and in no single JSON value."""
        if self.opening != b"{":
            return False
        first_line, _, rest = bytes(self.text.read(self.start, self.start + _BLOCK_BYTES)).partition(b"\n")
        return first_line.rstrip().endswith(b"}") and rest.lstrip().startswith(b"{")

    def record_lines(self) -> JsonLines:
        return JsonLines(self.text, self.start - 1)

    def document(self, *kinds: type[schema.Document]) -> Mapping[str, Any]:
        """The lists of a JSON object, decoded as far as the first of the schemas that fits."""
        data = self.text.read(self.start, self.text.size)
        for kind in kinds:
            with suppress(*REFUSED):
                lists = msgspec.structs.asdict(msgspec.json.decode(data, type=kind, strict=False))
                return {name: None if part == schema.NULL else part for name, part in lists.items()}
        document: Mapping[str, Any] = _parse(data, self.text, self.start, self.name)
        return document


def path_of(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""


def _opening(head: bytes, name: str) -> bytes:
    if head.startswith(PARQUET):
        return PARQUET
    if other_format := foreign.format_of(head):
        raise InvalidAnnotation(f"{name}: it is {other_format}. Give COCO JSON, plain or compressed with gzip")
    text = head.decode(json.detect_encoding(head), "replace").lstrip(" \t\r\n")
    if text[:1] not in ("[", "{"):
        beginning = text[:20] if text[:20].isascii() else head[:20]
        found = f"begins with {beginning!r}" if text else "is empty"
        raise InvalidAnnotation(f"{name}: it {found}; it must be COCO JSON, which begins with [ or {{")
    return text[0].encode()


def _gunzipped(text: Text, name: str) -> MemoryText:
    from isal import igzip, isal_zlib  # It is twice as quick as zlib.

    data = bytearray()
    try:
        with igzip.open(BytesIO(text.read(0, text.size))) as file:  # type: ignore[no-untyped-call]
            while block := file.read(_BLOCK_BYTES):
                data += block
                limits.check_expansion(text.size, len(data), name)
    except (igzip.BadGzipFile, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
        raise InvalidAnnotation(f"{name}: not a readable gzip file: {error}. Write it again in full") from None
    return MemoryText(data)


@contextmanager
def _unchanged(descriptor: int, before: os.stat_result, name: str) -> Iterator[None]:
    """Refuses a file that is written to during the block. One that is renamed or deleted can still be read whole."""

    def check() -> None:
        now = os.fstat(descriptor)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise FileChanged

    try:
        try:
            yield
        except Exception:
            check()  # A change is then the cause of the error, whatever the reader made of it.
            raise
        check()
    except FileChanged:
        raise InvalidAnnotation(f"{name}: it changed while it was read. Wait until it is written in full") from None


@contextmanager
def opened(source: Any, kind: str) -> Iterator[tuple[Any, str]]:
    """An `Input` for a path or bytes, and anything else as it is; with a name for it in errors."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield Input(MemoryText(source), kind), kind
    elif isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        with open(name, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                with _unchanged(file.fileno(), status, name):
                    yield Input(FileText(file, status.st_size), name), name
                return
            data = bytearray(file.read(_HEAD_BYTES))
            if not data.startswith(_GZIP):
                _opening(bytes(data), name)  # Refuses a stream of another format, which may never end.
            while block := file.read(_BLOCK_BYTES):
                data += block
                limits.check_size(len(data), name)
        yield Input(MemoryText(data), name), name
    else:
        yield source, kind


class _Unfinished(Exception):
    """A chunk ends inside a record."""


def _parse(data: bytes | memoryview, text: Text, start: int, where: str) -> Any:
    """The part of the text at `start`, as the standard library reads it: with the NaN and Infinity that it writes."""
    decoded = str(data, "utf-8", "replace")
    try:
        return json.loads(decoded)
    except json.JSONDecodeError as error:
        cut_short = error.pos == len(decoded) or error.msg.startswith("Unterminated string")
        if cut_short and start + len(data) < text.size:
            raise _Unfinished from None
        offset = min(start + len(decoded[: error.pos].encode()), text.size)
        blocks = (
            bytes(text.read(block, min(offset, block + _BLOCK_BYTES))) for block in range(0, offset, _BLOCK_BYTES)
        )
        line = 1 + sum(block.count(b"\n") for block in blocks)
        near = str(text.read(max(0, offset - 30), offset + 30), "utf-8", "replace")
        ends_open = text.size - offset < 10 and not near.rstrip().endswith(("]", "}"))
        problem = "it is cut off" if cut_short or ends_open else error.msg.removesuffix(" at")
        raise InvalidAnnotation(
            f"{where}: not valid JSON at line {line}, byte {offset:,} of {text.size:,}, near {near!r}: {problem}. "
            "Write it again in full"
        ) from None
    except RecursionError:
        raise InvalidAnnotation(f"{where}: the JSON is nested too deeply; COCO's formats need 5 levels") from None
    except ValueError:
        raise InvalidAnnotation(f"{where}: the JSON has a number of thousands of digits; write it as text") from None


def _parse_chunk(records: JsonList, start: int, where: str) -> tuple[int, list[Any]]:
    """The cut where the chunk at `start` ends, and its values. The chunk grows until it ends at a true cut."""
    length = json_chunks.CHUNK_BYTES
    while True:
        stop = records.cut_after(start + length)
        with suppress(_Unfinished):
            return stop, _parse(records.chunk(start, stop), records.text, start, where)
        length = 2 * (stop - start)


def _json_batches(
    records: JsonList, kind: type[schema.Record], where: str, start: int, first: int
) -> Iterator[Columns]:
    while start < records.size:
        if tidy := next(records.decode(kind, start, records.size), None):
            start, decoded = tidy
            yield columns.from_structs(decoded, kind)
        else:
            start, decoded = _parse_chunk(records, start, where)
            yield columns.from_objects(decoded, kind, where, first)
        first += len(decoded)
        report_progress(start, records.size)


def as_list(records: Any, where: str) -> JsonList | list[Any]:
    """Undecoded JSON text or any iterable of records, in a form that `batches` takes."""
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
    for offset in range(0, len(records) or 1, _BATCH_RECORDS):
        batch = records[offset : offset + _BATCH_RECORDS]
        yield columns.from_structs(batch, kind) if is_decoded else columns.from_objects(batch, kind, where, offset)


def read_columns(records: Any, kind: type[schema.Record], where: str) -> Columns:
    return columns.joined(batches(as_list(records, where), kind, where))


def as_objects(records: Any, where: str) -> Any:
    """Decodes JSON text that was kept as it was given. Anything else is returned as it is."""
    if not isinstance(records, msgspec.Raw):
        return records
    try:
        return msgspec.json.decode(records)
    except REFUSED:
        return _parse(memoryview(records), MemoryText(records), 0, where)


def each_as_objects(values: Sequence[Any], where: str) -> list[Any]:
    """`as_objects` of each. Texts are quicker to decode as one list."""
    if {msgspec.Raw}.issuperset(map(type, values)):
        with suppress(*REFUSED):
            return msgspec.json.decode(b"[%b]" % b",".join(values), type=list)
    return [as_objects(value, where) for value in values]

"""The partial format: a short frame around one MessagePack document. docs/multi-rank.md describes it."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from gpucoco.data.encoding import to_json, to_msgpack
from gpucoco.data.foreign import format_of
from gpucoco.data.ids import Id
from gpucoco.errors import (
    PartialDatasetMismatch,
    PartialFormatMismatch,
    PartialParamsMismatch,
    PartialRankCollision,
    worded,
)
from gpucoco.profiling import stage
from gpucoco.state.images import ImageRules
from gpucoco.state.partial.merge import Contents
from gpucoco.state.store import Schema

MAGIC = b"\x89GPUCOCO"
VERSION = 3  # The newest. A partial is written in the oldest version that can hold it.
FRAME = struct.Struct("<8sIQ")  # The magic, the version and the document's XXH3-64.

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class StoredTable(msgspec.Struct, forbid_unknown_fields=True):
    """A table's little-endian columns, and each image's number of rows as int64."""

    counts: memoryview
    columns: dict[str, memoryview]


class Document(msgspec.Struct, forbid_unknown_fields=True):
    """`Contents` as bytes, behind a header."""

    header: msgspec.Raw
    images: memoryview
    image_ids: bytes | None  # JSON, which has integers of any size.
    duplicates_dropped: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    tables: dict[str, StoredTable]


class _AnyHeader(msgspec.Struct):
    task: str = "instances"


class PartialRules(ABC):
    """A task's part of the format. Its checks raise ValueError.

    Attributes:
        task_name: What is scored. A header has it as `task`, except that of instances.
        version: The format version that it writes.
        needs_ranks: Whether each partial of a merge must have a rank id of its own.
        identifying_columns: For the table of each side, the columns in which two copies of an image are compared.
        owned_rows: For each table without an `image` column, the table and column that count its rows.
    """

    task_name = "instances"
    version: int
    needs_ranks: bool
    identifying_columns: Mapping[str, Sequence[str]]
    owned_rows: Mapping[str, tuple[str, str]]

    @abstractmethod
    def header(self, rank_id: int | None) -> Any:
        """A `msgspec.Struct` of what must agree in a merge. It has `dataset_hash`, `params_hash` and `rank_id`."""

    @abstractmethod
    def schema_of(self, theirs: Any, ours: Any) -> Schema:
        """The tables of a partial with the header `theirs`, unless it is of another kind of evaluation."""

    @abstractmethod
    def upgrade(self, version: int, tables: dict[str, StoredTable]) -> None:
        """Adds the columns that an older version lacks."""

    @abstractmethod
    def check_rows(self, contents: Contents, theirs: Any, ours: Any) -> None:
        """Checks that an evaluator could have made these values, before any kernel indexes with them."""

    @abstractmethod
    def other_params(self, theirs: Any, ours: Any) -> str:
        """A clause that names the parameters in which two headers' hashes differ."""


def as_bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


@stage("write partial")
def write_partial(contents: Contents, rules: PartialRules, rank_id: int | None) -> bytes:
    """The same contents always give the same bytes."""
    tables = {
        table: StoredTable(
            as_bytes(contents.counts[table]), {name: as_bytes(column) for name, column in columns.items()}
        )
        for table, columns in contents.tables.items()
    }
    ids = None if contents.image_ids is None else bytes(to_json(contents.image_ids))
    header = msgspec.Raw(to_msgpack(rules.header(rank_id)))
    body = to_msgpack(Document(header, as_bytes(contents.images), ids, contents.duplicates_dropped, tables))
    return FRAME.pack(MAGIC, rules.version, xxhash.xxh3_64_intdigest(body)) + body


def _open(partial: bytes | memoryview) -> tuple[int, Document]:
    """The version and the document. Raises ValueError or a msgspec error."""
    if not isinstance(partial, bytes | bytearray | memoryview):
        raise ValueError(f"it is a {type(partial).__name__}, not bytes")
    if len(partial) < FRAME.size:
        raise ValueError(f"it is only {len(partial)} bytes long")
    magic, version, checksum = FRAME.unpack_from(partial)
    body = memoryview(partial)[FRAME.size :]
    if magic != MAGIC:
        other_format = format_of(bytes(partial[:512]))
        raise ValueError(f"it is {other_format}" if other_format else "it does not begin as a gpucoco partial does")
    if not 1 <= version <= VERSION:
        raise ValueError(f"it has format version {version}, and this gpucoco reads versions 1 to {VERSION}")
    if checksum != xxhash.xxh3_64_intdigest(body):
        raise ValueError("its checksum is wrong, so it was cut short or damaged")
    return version, msgspec.msgpack.decode(body, type=Document)


def rank_of(partial: bytes | memoryview) -> int | None:
    """The rank id of a partial that `read_partials` has accepted."""
    rank_id: int | None = msgspec.msgpack.decode(_open(partial)[1].header)["rank_id"]
    return rank_id


def require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"its {what} are out of range")


def between(values: NDArray[Any], low: float, end: float) -> bool:
    """False for NaN too."""
    return not values.size or bool(low <= values.min() and values.max() < end)


def _contents(document: Document, schema: Schema, rank_id: int | None) -> Contents:
    """The document's arrays, in place."""
    stored = {table: {"image", *entry.columns} for table, entry in document.tables.items()}
    if stored != {table: {"image", *columns} for table, columns in schema.items()}:
        raise ValueError("it does not have the expected tables and columns")
    return Contents(
        images=np.frombuffer(document.images, "<i4"),
        image_ids=None if document.image_ids is None else msgspec.json.decode(document.image_ids, type=list[Id]),
        counts={table: np.frombuffer(document.tables[table].counts, "<i8") for table in schema},
        tables={
            table: {
                name: np.frombuffer(document.tables[table].columns[name], dtype.base).reshape(-1, *dtype.shape)
                for name, dtype in columns.items()
                if name != "image"
            }
            for table, columns in schema.items()
        },
        duplicates_dropped=document.duplicates_dropped,
        rank_id=rank_id,
    )


def _check_counts(contents: Contents, rules: ImageRules) -> None:
    images = contents.images
    ids = contents.image_ids
    image_count = len(images if rules.listed is None else rules.listed)
    require(between(images, 0, image_count) and (images[1:] > images[:-1]).all(), "images")
    require(ids is None or (rules.listed is None and len(ids) == len(set(ids)) == len(images)), "image ids")
    for table, columns in contents.tables.items():
        counts = contents.counts[table]
        rows = len(next(iter(columns.values())))
        require(len(counts) == len(images) and between(counts, 0, rows + 1) and counts.sum() == rows, f"{table} counts")
        require(all(len(column) == rows for column in columns.values()), f"{table} column lengths")


@stage("read partials")
def read_partials(
    partials: Iterable[bytes | memoryview], rules: PartialRules, images: ImageRules, check_ranks: bool
) -> list[Contents]:
    """Opens partials for a merge. Each kind of mismatch is looked for in all of them before the next."""
    ours = rules.header(None)
    headers = []
    parts = []
    for number, partial in enumerate(partials):
        try:
            version, document = _open(partial)
            task = msgspec.msgpack.decode(document.header, type=_AnyHeader).task
            if task != rules.task_name:
                raise ValueError(f"its task is {task!r:.40}, and this evaluation's is {rules.task_name!r}")
            header = msgspec.msgpack.decode(document.header, type=type(ours))
            rules.upgrade(version, document.tables)
            contents = _contents(document, rules.schema_of(header, ours), header.rank_id)
            _check_counts(contents, images)
            rules.check_rows(contents, header, ours)
        except (ValueError, msgspec.MsgspecError) as error:
            raise PartialFormatMismatch(f"cannot be used: {error}", number) from None
        headers.append(header)
        parts.append(contents)
    for number, header in enumerate(headers):
        if header.dataset_hash != ours.dataset_hash:
            # The protocol and honor_ignore change what is read from the ground truth, so they may be the cause.
            same_params = header.params_hash == ours.params_hash
            also = "" if same_params else f", or just other parameters: {rules.other_params(header, ours)}"
            raise PartialDatasetMismatch(f"was made with other ground truth{also}. Use the same on every rank", number)
    for number, header in enumerate(headers):
        if header.params_hash != ours.params_hash:
            raise PartialParamsMismatch(
                f"was made with other parameters: {rules.other_params(header, ours)}. Use the same on every rank",
                number,
            )
    ranks = [header.rank_id for header in headers]
    for number, rank in enumerate(ranks if rules.needs_ranks and check_ranks else ()):
        if rank is None or ranks.index(rank) != number:
            problem = "has no rank id" if rank is None else f"repeats rank id {rank}"
            raise PartialRankCollision(
                f"{problem}; in strict mode give each its own with {worded('with_rank', '--rank')}", number
            )
    return parts

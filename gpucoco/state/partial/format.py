"""The partial format: a short frame around one MessagePack document. docs/partials.md describes it."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from gpucoco.config import Config, area_edges
from gpucoco.data.ids import Id
from gpucoco.errors import (
    PartialDatasetMismatch,
    PartialFormatMismatch,
    PartialParamsMismatch,
    PartialRankCollision,
)
from gpucoco.io.encoding import to_json, to_msgpack
from gpucoco.io.foreign import format_of
from gpucoco.profiling import stage
from gpucoco.state.partial.hashes import dataset_hash, params_hash
from gpucoco.state.partial.merge import Contents
from gpucoco.state.partial.mismatch import describe_other_params
from gpucoco.state.partial.validation import check_ranges
from gpucoco.state.schema import store_schema

MAGIC = b"\x89GPUCOCO"
VERSION = 2  # It only adds a column to the error analysis, so a partial without that is written as version 1.
FRAME = struct.Struct("<8sIQ")  # These are the magic, the version and the document's XXH3-64.

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Header(msgspec.Struct, forbid_unknown_fields=True):
    """What must agree before partials can be merged, and the rank that orders them."""

    iou_type: str
    parity: str
    retain_iou: bool
    error_analysis: bool
    grid: tuple[Count, Count, Count] | None  # This is K, A and I, or None with ground truth per batch.
    lanes: Count  # This is the number of criteria. The name is part of the format.
    size_classes: Count
    dataset_hash: str | None
    params_hash: str
    rank_id: Count | None


class StoredTable(msgspec.Struct, forbid_unknown_fields=True):
    """A table's little-endian columns, and each image's number of rows as int64."""

    counts: memoryview
    columns: dict[str, memoryview]


class Document(msgspec.Struct, forbid_unknown_fields=True):
    """`Contents` as bytes, behind a header."""

    header: Header
    images: memoryview
    image_ids: bytes | None  # They are JSON, which has integers of any size.
    duplicates_dropped: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    tables: dict[str, StoredTable]


def _header(config: Config, rank_id: int | None) -> Header:
    params = config.params
    return Header(
        iou_type=params.iou_type,
        parity=config.parity,
        retain_iou=params.retain_iou,
        error_analysis=params.error_analysis,
        grid=None if config.images is None else (len(config.categories or ()), len(params.areas), len(config.images)),
        lanes=len(params.areas) * len(params.iou_thresholds),
        size_classes=2 * len(area_edges(params)) + 1,
        dataset_hash=dataset_hash(config),
        params_hash=params_hash(config),
        rank_id=rank_id,
    )


def _raw(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


@stage("write partial")
def write_partial(contents: Contents, config: Config, rank_id: int | None) -> bytes:
    """The same contents always give the same bytes."""
    tables = {
        table: StoredTable(_raw(contents.counts[table]), {name: _raw(column) for name, column in columns.items()})
        for table, columns in contents.tables.items()
    }
    ids = None if contents.image_ids is None else bytes(to_json(contents.image_ids))
    body = to_msgpack(
        Document(_header(config, rank_id), _raw(contents.images), ids, contents.duplicates_dropped, tables)
    )
    version = VERSION if config.params.error_analysis else 1
    return FRAME.pack(MAGIC, version, xxhash.xxh3_64_intdigest(body)) + body


def _open(partial: bytes | memoryview) -> Document:
    """Raises ValueError or a msgspec error."""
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
    document = msgspec.msgpack.decode(body, type=Document)
    return _from_version_1(document) if version == 1 else document


def _from_version_1(document: Document) -> Document:
    """Adds `finder_score` as NaN, which stands for a score that was not recorded."""
    for table in document.tables.values():
        if "diagnosis" in table.columns:
            table.columns["finder_score"] = _raw(np.full(len(table.columns["diagnosis"]), np.nan))
    return document


def rank_of(partial: bytes | memoryview) -> int | None:
    """The rank id of a partial that `read_partials` has accepted."""
    return _open(partial).header.rank_id


def _check_same_kind(theirs: Header, ours: Header) -> None:
    """Raises ValueError."""
    compared = ["iou_type", "parity", "retain_iou", "error_analysis", "grid"]
    if theirs.params_hash == ours.params_hash:
        compared += ["lanes", "size_classes"]
    for name in compared:
        if getattr(theirs, name) != getattr(ours, name):
            problem = f"its {name} is {getattr(theirs, name)!r}, and this evaluation's is {getattr(ours, name)!r}"
            raise ValueError(problem + (f": {_grid_cause(theirs, ours)}" if name == "grid" else ""))


def _grid_cause(theirs: Header, ours: Header) -> str:
    if theirs.grid is None or ours.grid is None:
        return "only one of them has a dataset"
    if theirs.dataset_hash != ours.dataset_hash:
        return "it was made with other ground truth"
    axes = zip(("category_ids", "area_ranges", "image_ids"), theirs.grid, ours.grid, strict=True)
    return f"its {' and '.join(name for name, their_size, our_size in axes if their_size != our_size)} differ"


def _other_params(theirs: Header, ours: Header, config: Config) -> str:
    difference = describe_other_params(
        config, theirs.params_hash, theirs.size_classes == ours.size_classes, theirs.lanes
    )
    return f"other parameters: {difference}"


def _contents(document: Document, config: Config) -> Contents:
    """The document's arrays, in place. Raises ValueError or a msgspec error."""
    header = document.header
    schema = store_schema(
        criteria=header.lanes,
        retain_iou=header.retain_iou,
        error_analysis=header.error_analysis,
        own_ground_truth=header.grid is None,
    )
    stored = {table: {"image", *entry.columns} for table, entry in document.tables.items()}
    if stored != {table: {"image", *columns} for table, columns in schema.items()} or not header.lanes:
        raise ValueError("it does not have the expected tables and columns")
    contents = Contents(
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
        rank_id=header.rank_id,
    )
    check_ranges(
        contents, config, header.lanes, header.size_classes, same_params=header.params_hash == params_hash(config)
    )
    return contents


@stage("read partials")
def read_partials(
    partials: Iterable[bytes | memoryview], config: Config, *, check_ranks: bool = True
) -> list[Contents]:
    """Opens partials for a merge. Each kind of mismatch is looked for in all of them before the next."""
    ours = _header(config, None)
    headers = []
    parts = []
    for number, partial in enumerate(partials):
        try:
            document = _open(partial)
            _check_same_kind(document.header, ours)
            parts.append(_contents(document, config))
        except (ValueError, msgspec.MsgspecError) as error:
            raise PartialFormatMismatch(f"partial {number} cannot be used: {error}") from None
        headers.append(document.header)
    for number, header in enumerate(headers):
        if header.dataset_hash != ours.dataset_hash:
            # The protocol and honor_ignore change what is read from the ground truth, so they may be the cause.
            also = "" if header.params_hash == ours.params_hash else f", or just {_other_params(header, ours, config)}"
            raise PartialDatasetMismatch(
                f"partial {number} was made with other ground truth{also}. Use the same on every rank"
            )
    for number, header in enumerate(headers):
        if header.params_hash != ours.params_hash:
            raise PartialParamsMismatch(
                f"partial {number} was made with {_other_params(header, ours, config)}. Use the same on every rank"
            )
    ranks = [header.rank_id for header in headers]
    for number, rank in enumerate(ranks if config.strict and check_ranks else ()):
        if rank is None or ranks.index(rank) != number:
            problem = "has no rank id" if rank is None else f"repeats rank id {rank}"
            raise PartialRankCollision(f"partial {number} {problem}; in strict mode give each its own with with_rank")
    return parts

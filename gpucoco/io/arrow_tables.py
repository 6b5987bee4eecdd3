"""Results as columns under COCO's field names: a Parquet file, or an Arrow, pandas or Polars table."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpucoco.backend import MOST_ROWS
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import columns, limits, schema
from gpucoco.io.json_chunks import FileText, Text
from gpucoco.profiling import report_progress

BATCH_ROWS = 1 << 16
_SCALARS = ("image_id", "category_id", "score", "area")
_LISTS = {"bbox": 4, "corners": 8, "keypoints": None}  # Each has so many numbers, if that is fixed.


class ArrowTable(Protocol):
    """A table of Arrow, pandas, Polars or any other library that speaks Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def is_table(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__")


@contextmanager
def arrow_errors(name: str, remedy: str = "Write it again in full") -> Iterator[Any]:
    """pyarrow, with its errors turned into ours."""
    arrow = importlib.import_module("pyarrow")
    try:
        yield arrow
    except (InvalidAnnotation, MemoryError):
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InvalidAnnotation(f"{name}: not a readable table: {error}. {remedy}") from None


class Table(NamedTuple):
    """A table whose columns are read only when they are asked for."""

    names: Sequence[str]
    rows: int
    read: Callable[[list[str], int], Iterator[Any]]  # Gives some columns, in batches of at most so many rows.

    def batches(self, kind: type[schema.Record], where: str, size: int | None = None) -> Iterator[columns.Columns]:
        if self.rows > MOST_ROWS:
            raise InvalidAnnotation(f"{where}: {self.rows:,} rows are more than the limit of {MOST_ROWS:,}")
        required = ("file_name" if "file_name" in self.names else "image_id", "category_id", "score")
        if self.rows and (missing := [name for name in required if name not in self.names]):
            raise InvalidAnnotation(
                f"{where}: the column {missing[0]} is missing; a table needs image_id, category_id, score, and bbox, "
                "segmentation, keypoints or corners"
            )
        names = [name for name in kind.__struct_fields__ if name in self.names]
        first = 0
        if repeated := [name for name in names if self.names.count(name) > 1]:
            raise InvalidAnnotation(f"{where}: there are two columns named {repeated[0]}; remove one")
        with arrow_errors(where) as arrow:
            for batch in self.read(names, size or BATCH_ROWS) if self.rows else ():
                yield columns.coerce(functools.partial(_column, arrow, batch), kind, where, first)
                first += len(batch)
                report_progress(first, self.rows)
        if not first:
            yield columns.from_objects([], kind, where)


def _numbers(arrow: Any, column: Any) -> Any:
    """A column of plain numbers as an array, or else None."""
    if column.null_count or not (arrow.types.is_integer(column.type) or arrow.types.is_floating(column.type)):
        return None
    return np.from_dlpack(column)  # `to_numpy` would import pandas.


def _column(arrow: Any, batch: Any, name: str) -> Any:
    """An array where the column is tidy, otherwise Python values for the schema to coerce."""
    if name not in batch.schema.names:
        return [None] * len(batch)
    column = batch[name]
    array = None
    if name in _SCALARS:
        array = _numbers(arrow, column)
    elif name in _LISTS and len(column) and not column.null_count:
        width = None
        if arrow.types.is_fixed_size_list(column.type):
            width = column.type.list_size
            values = column.values.slice(column.offset * width, len(column) * width)
        elif arrow.types.is_list(column.type) or arrow.types.is_large_list(column.type):
            offsets = np.from_dlpack(column.offsets)
            lengths = np.diff(offsets)
            width = int(lengths[0]) if (lengths == lengths[0]).all() else None
            values = column.values[int(offsets[0]) : int(offsets[-1])]
        if width and _LISTS[name] in (width, None) and (array := _numbers(arrow, values)) is not None:
            array = array.reshape(-1, width)
    return column.to_pylist() if array is None else array


def from_memory(source: Any, name: str) -> Table:
    with arrow_errors(name, "Drop a column that mixes kinds of values, such as polygons and RLEs") as arrow:
        table = arrow.table(source)
    return Table(table.column_names, len(table), lambda names, size: table.select(names).to_reader(size))


def _decoded_bytes(footer: Any, names: Sequence[str]) -> int:
    """What some columns of a Parquet file take in memory. A value counts as 8 bytes, however well it was encoded."""
    total = 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema.partition(".")[0] in names:
                total += max(chunk.total_uncompressed_size, 8 * chunk.num_values, 8 * group.num_rows)
    return total


def from_parquet(text: Text, name: str) -> Table:
    with arrow_errors(name) as arrow:
        source = text.file if isinstance(text, FileText) else arrow.BufferReader(text.read(0, text.size))
        parquet = importlib.import_module("pyarrow.parquet")
        file = parquet.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)

        def read(names: list[str], size: int) -> Iterator[Any]:
            limits.check_expansion(text.size, _decoded_bytes(file.metadata, names), name)
            # The footer counts a text that repeats only once, so the batches are measured as well.
            decoded_bytes = 0
            for batch in file.iter_batches(size, columns=names):
                decoded_bytes += batch.nbytes
                limits.check_expansion(text.size, decoded_bytes, name)
                yield batch

        return Table(file.schema_arrow.names, file.metadata.num_rows, read)

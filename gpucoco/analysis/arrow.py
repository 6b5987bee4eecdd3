"""Arrow tables from NumPy columns, and their files. pyarrow is slow to import, so that waits until a table is made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

ArrowTable: TypeAlias = Any  # pyarrow.Table
FILE_FORMATS = ("parquet", "csv")


class Nullable(NamedTuple):
    """A column that is null where `missing` is true."""

    values: NDArray[Any]
    missing: NDArray[np.bool_]


class Coded(NamedTuple):
    """A column of few distinct texts."""

    codes: NDArray[np.int8]
    texts: Sequence[str]


class Taken(NamedTuple):
    """The column `values[positions]`. Each text is converted once, however many rows have it."""

    values: NDArray[Any]
    positions: NDArray[Any]


def nan_as_null(values: NDArray[np.float64]) -> Nullable:
    """A column that is null where the values are NaN."""
    return Nullable(values, np.isnan(values))


def cell_text(value: object) -> str:
    """A name or an id as a table has it. Arrow holds only UTF-8, so other bytes of a file's name are escaped."""
    return str(value).encode(errors="backslashreplace").decode()


def _array(column: NDArray[Any] | Nullable | Coded | Taken) -> Any:
    import pyarrow as pa

    if isinstance(column, Coded):
        return pa.DictionaryArray.from_arrays(column.codes, column.texts)
    if isinstance(column, Taken):
        return _array(column.values).take(column.positions)
    values, missing = column if isinstance(column, Nullable) else (column, None)
    if values.dtype == object:  # These are names, or ids that int64 cannot hold.
        texts = np.fromiter((None if value is None else cell_text(value) for value in values), object, len(values))
        return pa.array(texts, pa.string(), mask=missing)
    return pa.array(values, mask=missing)


def make_table(columns: Mapping[str, NDArray[Any] | Nullable | Coded | Taken]) -> ArrowTable:
    """A table of these columns. A column of Python objects becomes text."""
    import pyarrow as pa

    return pa.table({name: _array(column) for name, column in columns.items()})


def write_table(table: ArrowTable, file: BinaryIO, file_format: str) -> None:
    """Writes the table in one of `FILE_FORMATS`."""
    import pyarrow as pa
    from pyarrow import compute, csv, parquet

    def as_text(column: Any) -> Any:
        """A spreadsheet runs a cell that begins like a formula, even a quoted one, unless an apostrophe comes first."""
        is_text = pa.types.is_string(column.type)
        return compute.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r\n])", r"'\1") if is_text else column

    if file_format == "csv":
        csv.write_csv(pa.table(list(map(as_text, table.columns)), table.column_names), file)
    else:
        parquet.write_table(table, file)

"""Arrow tables from NumPy columns, and their files. pyarrow is slow to import, so that waits until a table is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.showing import for_notebook

ArrowTable: TypeAlias = Any  # pyarrow.Table
ArrowColumn: TypeAlias = Any  # pyarrow.Array
FILE_FORMATS = ("parquet", "csv")


def cell_text(value: object) -> str:
    """A name or an id as a table has it. Arrow holds only UTF-8, so other bytes of a file's name are escaped."""
    return str(value).encode(errors="backslashreplace").decode()


def arrow_column(values: NDArray[Any], missing: NDArray[np.bool_] | None = None) -> ArrowColumn:
    """It is null where `missing` is true. Python objects (names, or ids that int64 cannot hold) become text."""
    import pyarrow as pa

    if values.dtype == object:
        texts = np.fromiter((None if value is None else cell_text(value) for value in values), object, len(values))
        return pa.array(texts, pa.string(), mask=missing)
    return pa.array(values, mask=missing)


def make_table(columns: Mapping[str, NDArray[Any] | ArrowColumn], *, nan_is_null: bool = False) -> ArrowTable:
    import pyarrow as pa

    def converted(values: NDArray[Any]) -> ArrowColumn:
        return arrow_column(values, np.isnan(values) if nan_is_null and values.dtype.kind == "f" else None)

    table = pa.table(
        {name: converted(each) if isinstance(each, np.ndarray) else each for name, each in columns.items()}
    )
    return for_notebook(table)


def write_table(table: ArrowTable, file: BinaryIO, file_format: str) -> None:
    import pyarrow as pa
    from pyarrow import compute, csv, parquet

    def as_text(column: ArrowColumn) -> ArrowColumn:
        """A spreadsheet runs a cell that begins like a formula, even a quoted one, unless an apostrophe comes first."""
        is_text = pa.types.is_string(column.type)
        return compute.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r\n])", r"'\1") if is_text else column

    if file_format == "csv":
        csv.write_csv(pa.table(list(map(as_text, table.columns)), table.column_names), file)
    else:
        parquet.write_table(table, file)

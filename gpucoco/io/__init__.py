import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BoxFolder(os.PathLike[str]):
    """A folder of results with a text file for each image, whose boxes are in pixels. It stands in for a path.

    Attributes:
        path: The folder.
        box_format: "xyxy", "xywh" or "cxcywh".
    """

    path: str | os.PathLike[str]
    box_format: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@dataclass(frozen=True, eq=False)
class BoxTable:
    """A table of results whose columns do not tell the format of its boxes.

    Attributes:
        table: An Arrow, pandas or Polars table, or the path of a CSV or Parquet file.
        box_format: "xyxy", "xywh" or "cxcywh".
    """

    table: Any
    box_format: str

import os
from dataclasses import dataclass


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

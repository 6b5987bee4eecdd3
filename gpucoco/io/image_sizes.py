"""Reads an image's size from its header, with Pillow."""

from __future__ import annotations

import io
import struct
import warnings
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from gpucoco.io.lines import read_bytes

_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274  # TIFF's and EXIF's tags.
_QUARTER_TURNS = 5, 6, 7, 8
_BUFFER_BYTES = 4096
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"  # Pillow reads these from their start up to their pixels.
_UNREADABLE = SyntaxError, OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, struct.error


def _tiff_header(file: BinaryIO, head: bytes) -> tuple[int, int, Any]:
    """Pillow opens no TIFF of many bands or many pixels, but it reads the tags of any."""
    is_big = 43 in head[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if is_big else 8])
    file.seek(tags.next)
    tags.load(file)
    return int(tags[_HEIGHT]), int(tags[_WIDTH]), tags.get(_ORIENTATION)


def _opener(head: bytes) -> Any:
    """Pillow's class for a format. `Image.open` would refuse an aerial image for its many pixels."""
    if head.startswith(_JPEG):
        return JpegImagePlugin.JpegImageFile
    if head.startswith(_PNG):
        return PngImagePlugin.PngImageFile
    Image.init()
    return next(opener for opener, accepts in Image.OPEN.values() if accepts and accepts(head[:16]) is True)


def _header(file: BinaryIO, head: bytes) -> tuple[int, int, Any]:
    """The height, the width and the orientation. `head` is the file's first bytes."""
    if head[:4] in TiffImagePlugin.PREFIXES:
        return _tiff_header(file, head)
    image = _opener(head)(file, "")
    has_exif = "exif" in image.info or "Raw profile type exif" in image.info
    return image.height, image.width, _orientation(image) if has_exif else None


def _orientation(image: Image.Image) -> Any:
    try:
        return Image.Image.getexif(image).get(_ORIENTATION)  # A PNG's own method would decode the picture.
    except _UNREADABLE:  # Viewers show such a picture unturned.
        return None


def _size(file: BinaryIO, head: bytes) -> tuple[int, int]:
    try:
        height, width, orientation = _header(file, head)
    except (*_UNREADABLE, StopIteration, Image.DecompressionBombError):
        return 0, 0
    return (width, height) if orientation in _QUARTER_TURNS else (height, width)


def _size_in_head(head: bytes) -> tuple[tuple[int, int], bytes]:
    """The size and the header, which is empty unless it ends within these first bytes of a file."""
    file = io.BytesIO(head)
    size = _size(file, head) if head.startswith((_JPEG, _PNG)) else (0, 0)
    return size, head[: file.tell()] if size[0] and file.tell() < len(head) else b""


def read_sizes(paths: Sequence[str]) -> NDArray[np.int64]:
    """[I, 2]: each picture's height and width as it is shown, and so as it was labelled. They are 0 if unreadable."""
    sizes: list[tuple[int, int]] = []
    parsed = b""  # Frames of a video and resized exports share their whole header, which is then parsed once.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # It warns of flaws in metadata that is not used.
        for path in paths:
            head = read_bytes(path, _BUFFER_BYTES)
            if parsed and head.startswith(parsed):
                sizes.append(sizes[-1])
                continue
            size, parsed = _size_in_head(head)
            if not parsed:
                with open(path, "rb", _BUFFER_BYTES) as file:
                    size = _size(file, head)
            sizes.append(size)
    return np.array(sizes, np.int64).reshape(-1, 2)

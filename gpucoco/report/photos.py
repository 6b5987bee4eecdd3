"""Finds a dataset's image files, and cuts small JPEGs from them."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.io.descriptions import Description

Window = tuple[float, float, float, float]  # x, y, width and height, in the annotations' pixels.

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")  # Some of Pillow's other readers start programs.
_SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".bmp")
_PROBED_IMAGES = 5


def _names(dataset: Dataset, image: int) -> list[str]:
    """An image without a file name goes by its id, as in DOTA, or by its id in twelve digits, as in LVIS."""
    if name := dataset.file_names[image]:
        return [name, name.replace("\\", "/")]
    stem = str(dataset.image_ids[image])
    return [*(stem + suffix for suffix in _SUFFIXES), f"{stem:0>12}.jpg"]


def _file_in(folder: Path, dataset: Dataset, image: int) -> Path | None:
    """The image's file, if it is a regular one that lies in the folder once all links have been followed."""
    for name in _names(dataset, image):
        with contextlib.suppress(OSError, ValueError):  # A name may be too long, or hold a NUL.
            path = Path(os.path.realpath(folder / name, strict=True))
            if path.is_relative_to(os.path.realpath(folder)) and path.is_file():
                return path
    return None


def _usual_folders(source: Path) -> Iterator[Path]:
    """Where the common layouts keep the images of an annotation file or a folder of labels."""
    if source.suffix in (".yaml", ".yml"):
        with contextlib.suppress(InvalidAnnotation, OSError):
            yield from Description(str(source)).image_sources(None)
    folder = source if source.is_dir() else source.parent
    split = source.stem.rpartition("_")[2]  # val2017, for instances_val2017.json
    yield folder
    for base in (folder, folder.parent):
        yield from (base / name for name in ("images", "JPEGImages", split, f"images/{split}", "images/val"))
    yield Path(*("images" if part == "labels" else part for part in folder.parts))


def find_folder(dataset: Dataset, given: str | os.PathLike[str] | None) -> Path | None:
    """The folder that was given, or else the first usual one that has one of the dataset's first images."""
    if given is not None:
        if not os.path.isdir(given):
            raise InvalidConfig(f"images is {os.fspath(given)!r}, which is not a folder")
        return Path(given)
    if not os.path.exists(dataset.source):
        return None
    probed = range(min(_PROBED_IMAGES, len(dataset.images)))
    folders = _usual_folders(Path(os.path.abspath(dataset.source)))
    return next((folder for folder in folders if any(_file_in(folder, dataset, image) for image in probed)), None)


class Photo:
    """One of a dataset's images. A file that is missing, unreadable or outside the folder gives no JPEG.

    Attributes:
        size: The width and height that the annotations refer to, or None if nothing says.
    """

    def __init__(self, dataset: Dataset, image: int, folder: Path | None) -> None:
        height, width = dataset.image_sizes[image].tolist()
        self.size: tuple[int, int] | None = (width, height) if width > 0 and height > 0 else None
        self._path = folder and _file_in(folder, dataset, image)
        if self.size is None:
            with self._opened() as file:
                if file:
                    self.size = file.size[::-1] if _is_sideways(file) else file.size

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image | None]:
        """Pillow raises errors of many types for a damaged file, some of them only once the pixels are read."""
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore")
            file = None
            with contextlib.suppress(Exception):
                file = stack.enter_context(Image.open(self._path, formats=_FORMATS)) if self._path else None
            with contextlib.suppress(Exception):
                yield file

    def jpeg(self, window: Window, side: int, max_bytes: int) -> str | None:
        """A data URL of the window, of at most `side` pixels each way and at most `max_bytes` characters."""
        with self._opened() as file:
            if file and self.size:
                return _encoded(_cut(file, self.size, window, side), max_bytes)
        return None


def _is_sideways(file: Image.Image) -> bool:
    return file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _cut(file: Image.Image, size: tuple[int, int], window: Window, side: int) -> Image.Image:
    """EXIF orientation applies unless the annotations give the size as stored. A resized copy is scaled to fit."""
    x, y, width, height = window
    is_as_stored = _is_sideways(file) and file.size == size != size[::-1]
    scale = min(1.0, side / max(width, height))
    shrink = scale * max(size) / max(file.size)
    file.draft("RGB", (max(1, round(file.width * shrink)), max(1, round(file.height * shrink))))
    pixels = file if is_as_stored else ImageOps.exif_transpose(file)
    corners = np.array([[x, y], [x + width, y + height]]) * pixels.size / size
    pixels = pixels.crop(tuple(np.rint(corners).ravel().tolist()))
    if pixels.mode.startswith(("I", "F")):  # Converting would clip these to 8 bits.
        values = np.asarray(pixels, np.float64)
        pixels = Image.fromarray((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8))
    pixels = pixels.convert("RGB")
    pixels.thumbnail((side, side))
    return pixels


def _encoded(pixels: Image.Image, max_bytes: int) -> str:
    while True:
        file = io.BytesIO()
        pixels.save(file, "JPEG", quality=78, comment=b"")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        if len(url) <= max_bytes:
            return url
        pixels = pixels.resize((max(1, pixels.width * 3 // 4), max(1, pixels.height * 3 // 4)))

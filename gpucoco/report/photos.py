"""Finds the images' files, and cuts small JPEGs from them."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gpucoco.atomic import cached_property
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option
from gpucoco.instances.match import Matches
from gpucoco.io.descriptions import Description

FileNames: TypeAlias = Mapping[Id, str | os.PathLike[str]]
Window = tuple[float, float, float, float]  # x, y, width and height, in the annotations' pixels.

# Some of Pillow's other readers start programs. The last two need a recent Pillow or a plugin.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF", "HEIF")
_SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".bmp")
_PROBED_IMAGES = 5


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


def with_file_names(matches: Matches, file_names: FileNames | None) -> Matches:
    """The matches with the caller's names in the place of their own."""
    if file_names is None:
        return matches
    if not isinstance(file_names, Mapping) or not all(isinstance(n, str | os.PathLike) for n in file_names.values()):
        raise InvalidConfig("file_names must be a mapping from image ids to file names or paths")
    ids = matches.images.values
    given = {id: os.fspath(file_names[id]) for id in ids if id in file_names}
    if file_names and ids and not given:
        raise InvalidConfig(
            f"file_names has none of the images: its first key is {next(iter(file_names))!r}, "
            f"and the first image's id is {ids[0]!r}"
        )
    return replace(matches, captions=matches.captions._replace(file_names={**matches.captions.file_names, **given}))


class ImageFiles:
    """Each image's file name, size and file. An image is given by its position in the matches.

    A name leads only to a file within the folder. Without a folder, the names that the caller or a framework
    gave are paths.
    """

    def __init__(self, matches: Matches, folder: str | os.PathLike[str] | None) -> None:
        self._dataset = matches.spec.dataset
        self._ids = matches.images.values
        self._scored: list[int] = matches.scored_images.tolist()
        self._given_folder = folder
        self._captions = matches.captions
        self._file_names = matches.file_names

    def name(self, image: int) -> str | None:
        return self._file_names.get(self._ids[image])

    def size(self, image: int) -> tuple[int, int] | None:
        """The width and the height, if a dataset gives them."""
        if self._dataset is None:
            return None
        height, width = self._dataset.image_sizes[self._dataset.images.position(self._ids[image])].tolist()
        return (width, height) if width > 0 and height > 0 else None

    def path(self, image: int) -> Path | None:
        if self._given_folder is None and (name := self._captions.file_names.get(self._ids[image])):
            path = Path(self._captions.image_folder or "", name)
            if os.path.isfile(path):
                return path
        return self._folder and self._file_in(self._folder, image)

    def has_any(self) -> bool:
        """Whether any image has a file. A folder that was given must have one."""
        is_folder = self._given_folder is not None and os.path.isdir(self._given_folder)
        if (self._folder or self._captions.file_names) and any(map(self.path, self._scored)):
            return True
        if self._given_folder is None or (is_folder and not self._scored):
            return False
        given = f"{option('images')} is {os.fspath(self._given_folder)!r}"
        if not is_folder:
            raise InvalidConfig(f"{given}, which is not a folder")
        raise InvalidConfig(
            f"{given}, which holds none of the {len(self._scored):,} images, such as "
            f"{self._names(self._scored[0])[0]!r}. Give the folder that the file names are relative to; "
            "links that lead out of it are not followed"
        )

    @cached_property
    def _folder(self) -> Path | None:
        """The one that the caller or a framework gave, or else the first usual one that has one of the first images."""
        if self._given_folder is not None:
            return Path(self._given_folder)
        if self._captions.image_folder is not None:
            return Path(self._captions.image_folder)
        if self._dataset is None or not os.path.exists(self._dataset.source):
            return None
        probed = self._scored[:_PROBED_IMAGES]
        folders = _usual_folders(Path(os.path.abspath(self._dataset.source)))
        return next((folder for folder in folders if any(self._file_in(folder, image) for image in probed)), None)

    def _names(self, image: int) -> list[str]:
        """An image without a file name goes by its id: as it is, as in DOTA, or in twelve digits, as in LVIS."""
        if name := self.name(image):
            return [name, name.replace("\\", "/")]
        stem = str(self._ids[image])
        return [*(stem + suffix for suffix in (*_SUFFIXES, "")), f"{stem:0>12}.jpg"]

    def _file_in(self, folder: Path, image: int) -> Path | None:
        """The image's file, if it is a regular one that lies in the folder once all links have been followed."""
        for name in self._names(image):
            with contextlib.suppress(OSError, ValueError):  # A name may be too long, or hold a NUL.
                path = Path(os.path.realpath(folder / name, strict=True))
                if path.is_relative_to(os.path.realpath(folder)) and path.is_file():
                    return path
        return None


class Photo:
    """One image. A file that is missing, unreadable or outside the folder gives no JPEG.

    Attributes:
        size: The width and height that the annotations refer to, or None if nothing says.
    """

    def __init__(self, files: ImageFiles, image: int) -> None:
        self.size = files.size(image)
        self._path = files.path(image)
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
            formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
            with contextlib.suppress(Exception):
                file = stack.enter_context(Image.open(self._path, formats=formats)) if self._path else None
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

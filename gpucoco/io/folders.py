"""What the formats that keep a file for each image or class have in common."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import operator
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids
from gpucoco.data.names import IMAGE_SUFFIXES
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import limits
from gpucoco.profiling import report_progress

CLASS_LISTS = "classes", "labels"  # Labelling tools leave a text file of this stem beside the labels.
_NOT_LABELS = *CLASS_LISTS, "readme"
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows would otherwise change line ends, even in UTF-16.
_FIRST_READ_BYTES = 1 << 14
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def composed(name: str) -> str:
    """The name with each accent joined to its letter. macOS keeps the two apart in file names."""
    return unicodedata.normalize("NFC", name)


class AnyCase:
    """Finds a name as Windows and macOS would, on every system. An exact name comes before one that differs in case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @functools.cached_property
    def _by_folded(self) -> dict[str, str]:
        return {composed(name).casefold(): name for name in reversed(self._names)}

    def find(self, name: str) -> str | None:
        return name if name in self._names else self._by_folded.get(composed(name).casefold())


class Folder:
    """A folder's files, without hidden ones, whatever the case of their extensions.

    Names are composed and then ordered by code point, so neither the order nor a stem depends on the system.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.subfolders: list[str] = []
        self.by_suffix: dict[str, dict[str, str]] = {}  # Each lower-case extension has {stem: path}.
        self._finders: dict[str, AnyCase] = {}
        with os.scandir(path) as entries:
            named = [(composed(entry.name), entry) for entry in entries if entry.name[0] != "."]
        for name, entry in sorted(named, key=operator.itemgetter(0)):
            # A link to nothing counts as a file, so that a lost label is an error and not an empty image.
            if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry)):
                stem, _, suffix = name.rpartition(".")
                earlier = self.by_suffix.setdefault(suffix.lower(), {}).setdefault(stem, entry.path)
                if stem and earlier != entry.path:
                    raise InvalidAnnotation(f"{earlier}: {entry.name} is beside it; remove one of the two")
            elif entry.is_dir():
                self.subfolders.append(entry.name)

    def subfolder(self, *names: str) -> str | None:
        """The path of the first of these subfolders that exists, in upper or lower case."""
        found = next(filter(None, map(AnyCase(self.subfolders).find, names)), None)
        return found and os.path.join(self.path, found)

    def file(self, stem: str, suffix: str) -> str | None:
        """The path of the file of this name, in upper or lower case."""
        files = self.files(suffix)
        if stem in files:
            return files[stem]
        if suffix not in self._finders:
            self._finders[suffix] = AnyCase(files)
        found = self._finders[suffix].find(stem)
        return found and files[found]

    def files(self, suffix: str) -> dict[str, str]:
        """{stem: path}, in the order of the names."""
        return self.by_suffix.get(suffix, {})

    def images(self) -> list[str]:
        """The paths of the image files."""
        return [path for suffix in sorted(IMAGE_SUFFIXES) for path in self.files(suffix).values()]

    @functools.cached_property
    def label_files(self) -> dict[str, str]:
        """The text files, without lists of classes and notes."""
        files = self.files("txt")
        lowered = zip(map(str.lower, files), files.items(), strict=True)
        return dict(file for stem, file in lowered if stem not in _NOT_LABELS and not stem.startswith("readme."))


def read_bytes(path: str) -> bytes:
    """A whole file. This takes half the time that `open` does, which counts for thousands of small files."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        chunks = [os.read(descriptor, _FIRST_READ_BYTES)]
        if len(chunks[0]) == _FIRST_READ_BYTES:
            limits.check_size(os.fstat(descriptor).st_size, path)
        while chunk := os.read(descriptor, _FIRST_READ_BYTES * len(chunks)):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Other bytes become U+FFFD. They do no harm in a comment, so it is for the caller to `check_decoded` what it uses.
    """
    data = read_bytes(path)
    return data.decode("ascii" if data.isascii() and 0 not in data else json.detect_encoding(data), "replace")


def check_decoded(text: str, where: str) -> None:
    """Refuses text from a file in a local code page, since nothing says which one that is."""
    if _UNDECODED in text:
        raise InvalidAnnotation(f"{where}: {text[:60]!r} is not UTF-8 or UTF-16 text; save the file as UTF-8")


def read_list(path: str) -> list[str]:
    """The entries of a file that has one on each line. A name may begin with "#", so a comment begins with "# "."""
    entries = []
    for number, entry in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if entry and not entry.startswith("# "):
            check_decoded(entry, f"{path}: line {number}")
            entries.append(entry)
    return entries


class Lines:
    """The lines of some text files as one list of rows, without blank lines, comments and headers.

    Attributes:
        rows: [N]: the text of each row.
        file: [N]: the position in `paths` of each row's file.
    """

    def __init__(self, paths: Sequence[str], headers: tuple[str, ...] = ()) -> None:
        self.paths = paths
        lines: list[str] = []
        self._starts = [0]
        for path in paths:
            lines += read_text(path).splitlines()
            self._starts.append(len(lines))
            report_progress(len(self._starts) - 1, len(paths))
        lines = list(map(str.strip, lines))
        skipped = ("#", *headers)
        is_row = [line != "" and not line.startswith(skipped) for line in lines]
        self.rows = list(itertools.compress(lines, is_row))
        self._positions = np.flatnonzero(np.frombuffer(bytes(is_row), np.bool_))
        if not all(map(str.isascii, self.rows)):
            for row, text in enumerate(self.rows):
                if _UNDECODED in text:
                    check_decoded(text, "{}: line {}".format(*self.locate(row)))
        self.file = np.searchsorted(self._starts, self._positions, side="right") - 1

    def locate(self, row: int) -> tuple[str, int]:
        """A row's file, and its line there, counted from 1."""
        position = int(self._positions[row])
        file = bisect.bisect_right(self._starts, position) - 1
        return self.paths[file], position - self._starts[file] + 1

    def error(self, row: int, problem: str) -> InvalidAnnotation:
        """An error that names a row's file and line."""
        path, line = self.locate(row)
        return InvalidAnnotation(f"{path}: line {line}: {problem}")

    def refuse(self, is_bad: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        """Raises the problem, with the row's text, for the first row that is bad."""
        if is_bad.any():
            row = int(is_bad.argmax())
            raise self.error(row, f"{self.rows[row][:60]!r} {problem}")

    def numbers(self, texts: Sequence[str], first: int | None = None) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The numbers in a part of each row, or only its `first` ones, as a flat array; and [N]: how many each has."""
        if not texts:
            return np.empty(0), np.empty(0, np.intp)
        try:
            table = np.loadtxt(texts, np.float64, comments=None, usecols=range(first) if first else None, ndmin=2)
            return table.ravel(), np.full(len(texts), table.shape[1])
        except ValueError:  # The rows differ in length, or one has a word that is no number.
            pass
        arrays = []
        for row, text in enumerate(texts):
            try:
                arrays.append(np.array(text.split()[:first], np.float64))
            except ValueError as error:
                word = str(error).rpartition(": ")[2][:40]
                raise self.error(row, f"{word} is not a number; write numbers as 0.5, with spaces between") from None
        return np.concatenate(arrays), np.fromiter(map(len, arrays), np.intp, len(arrays))


@dataclass(kw_only=True, eq=False, repr=False)
class TextDetections(Detections):
    """Detections whose errors name the file and the line that a row came from."""

    lines: Lines

    def record_name(self, row: int) -> str:
        path, line = self.lines.locate(row)
        return f"{os.path.basename(path)}: line {line}"


def make_dataset(
    source: str,
    images: Mapping[Any, Mapping[str, Any]],
    categories: Mapping[Any, str],
    image: NDArray[Any],
    category_ids: Sequence[Id] | NDArray[Any],
    *,
    boxes: NDArray[np.float64],
    areas: NDArray[np.float64],
    ignore: NDArray[np.bool_] | None = None,
    corners: NDArray[np.float64] | None = None,
    segmentations: Sequence[Any] | None = None,
    keypoints: Sequence[Any] | None = None,
) -> Dataset:
    """A dataset without crowds, whose annotations are numbered from 1.

    Args:
        images: Each image's id, with its `file_name`, `height` and `width` where they are known.
        categories: Each category's id, with its name.
        image: [G]: each annotation's position in `images`.
        category_ids: [G]: each annotation's category.
    """
    image_ids = Ids(images)
    records = [{"id": id, **images[id]} for id in image_ids.values]
    sizes = [[record.get(side, 0) for record in records] for side in ("height", "width")]
    listed = Ids(categories)
    count = len(boxes)
    absent = [None] * count
    return Dataset(
        source=source,
        images=image_ids,
        image_sizes=np.array(sizes, np.int64).T.copy(),
        file_names=[record.get("file_name") for record in records],
        categories=listed,
        category_names=[categories[id] for id in listed.values],
        frequencies=[None] * len(listed),
        negative_pairs=None,
        incomplete_pairs=None,
        annotation_ids=np.arange(1, count + 1),
        image=np.array(image_ids.places(list(images)), np.int32)[image],
        category=listed.find(category_ids)
        if isinstance(category_ids, np.ndarray)
        else np.array(listed.places(category_ids), np.int32),
        boxes=boxes,
        areas=areas,
        iscrowd=np.zeros(count, np.bool_),
        ignore=np.zeros(count, np.bool_) if ignore is None else ignore,
        num_keypoints=np.full(count, -1),
        given_images=records,
        given_segmentations=segmentations or absent,
        given_keypoints=keypoints or absent,
        corners=corners,
    )

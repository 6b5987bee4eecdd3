"""What the formats that keep a file for each image or class have in common."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import os
from collections.abc import Mapping, Sequence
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


class Folder:
    """A folder's files, without hidden ones, whatever the case of their extensions."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.subfolders: list[str] = []
        self.by_suffix: dict[str, dict[str, str]] = {}  # Each lower-case extension has {stem: path}.
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                stem, _, suffix = entry.name.rpartition(".")
                if entry.name.startswith("."):
                    continue
                if entry.is_file():
                    earlier = self.by_suffix.setdefault(suffix.lower(), {}).setdefault(stem, entry.path)
                    if stem and earlier != entry.path:
                        raise InvalidAnnotation(f"{earlier}: {entry.name} is beside it; remove one of the two")
                elif entry.is_dir():
                    self.subfolders.append(entry.name)

    def files(self, suffix: str) -> dict[str, str]:
        """{stem: path}, in the order of the names."""
        return self.by_suffix.get(suffix, {})

    def images(self) -> list[str]:
        """The paths of the image files."""
        return [path for suffix in sorted(IMAGE_SUFFIXES) for path in self.files(suffix).values()]

    @functools.cached_property
    def label_files(self) -> dict[str, str]:
        """The text files, without lists of classes and notes."""
        others = (*CLASS_LISTS, "readme")
        return {stem: path for stem, path in self.files("txt").items() if stem.lower().partition(".")[0] not in others}


def read_bytes(path: str) -> bytes:
    """A whole file. This takes half the time that `open` does, which counts for thousands of small files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.read(descriptor, 1 << 14)
        if len(data) == 1 << 14:
            limits.check_size(os.fstat(descriptor).st_size, path)
        return b"".join([data, *iter(functools.partial(os.read, descriptor, max(len(data), 1) * 16), b"")])
    finally:
        os.close(descriptor)


def read_lines(path: str) -> list[str]:
    """A text file's lines. It may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = read_bytes(path)
    return data.decode(json.detect_encoding(data), "replace").splitlines()


def read_list(path: str) -> list[str]:
    """The entries of a file that has one on each line."""
    return [entry for line in read_lines(path) if (entry := line.strip())]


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
            lines += map(str.strip, read_lines(path))
            self._starts.append(len(lines))
            report_progress(len(self._starts) - 1, len(paths))
        skipped = ("#", *headers)
        is_row = [line != "" and not line.startswith(skipped) for line in lines]
        self.rows = list(itertools.compress(lines, is_row))
        self._positions = np.flatnonzero(is_row)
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

    def numbers(self, texts: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The numbers in a part of each row as one flat array, and [N]: how many each row has."""
        if not texts:
            return np.empty(0), np.empty(0, np.intp)
        try:
            table = np.loadtxt(texts, np.float64, comments=None, ndmin=2)
            return table.ravel(), np.full(len(texts), table.shape[1])
        except ValueError:  # The rows differ in length, or one has a word that is no number.
            pass
        arrays = []
        for row, text in enumerate(texts):
            try:
                arrays.append(np.array(text.split(), np.float64))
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
    images: Mapping[str, Mapping[str, Any]],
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
    records = [{"id": id, **images[str(id)]} for id in image_ids.values]
    sizes = [(record.get("height", 0), record.get("width", 0)) for record in records]
    listed = Ids(categories)
    count = len(boxes)
    absent = [None] * count
    return Dataset(
        source=source,
        images=image_ids,
        image_sizes=np.array(sizes, np.int64).reshape(-1, 2),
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

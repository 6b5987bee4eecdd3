"""DOTA's text files. An image's id is its stem, and a category's id is its name.

Ground truth has a file for each image, and results have one for each class. The Pascal VOC devkit's results are the
same as DOTA's upright ones.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, id_array, record_ids
from gpucoco.errors import InvalidAnnotation
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.folders import make_dataset, short_ids
from gpucoco.io.lines import Lines, TextDetections, is_number

HEADERS = "imagesource:", "gsd:", "acquisition dates:"
_DIFFICULTIES = "0", "1", "2"
_RESULTS_PREFIX = re.compile(r"task[12]_|(comp\d[-\w]*?_)?det_[a-z\d]+_", re.IGNORECASE)


def _class_and_difficulty(ending: str) -> tuple[str, str | None]:
    """From what follows the corners. The name is empty if that is malformed.

    A name may have spaces, as in "Boeing 747", but no word that could be a difficulty, a score or a comment.
    """
    words = ending.split()
    difficulty = words.pop() if len(words) > 1 and words[-1] in _DIFFICULTIES else None
    is_stray = (word[0] == "#" or (is_number(word) and not (word.isdigit() and len(word) > 1)) for word in words[1:])
    if not words or any(is_stray) or re.search("[,;]", ending) or (is_number(words[0]) and not words[0].isdigit()):
        return "", None
    return "" if difficulty is None and len(words) > 1 and is_number(words[-1]) else " ".join(words), difficulty


def _endings(lines: Lines) -> tuple[list[str], NDArray[np.intp]]:
    """The distinct texts that follow the corners, and [N]: each row's position among them."""
    endings: dict[str, int] = {}
    splits = (row.split(None, 8) for row in lines.rows)
    kind = np.array([endings.setdefault(words[8] if len(words) > 8 else "", len(endings)) for words in splits], np.intp)
    return list(endings), kind


def load(source: str, files: Mapping[str, str]) -> Dataset:
    """The ground truth in these files, {name: path}. A difficulty of 1 or 2 gives `ignore`."""
    lines = Lines(list(files.values()), HEADERS)
    tidy = lines.table(words=slice(8, None))
    endings, kind = (tidy.texts, tidy.kind) if tidy and tidy.texts else _endings(lines)
    labels = list(map(_class_and_difficulty, endings))
    # Where other lines have a difficulty, a further word on a line without one may be meant as that.
    graded = {name for name, difficulty in labels if difficulty}
    names = np.array(["" if graded and " " in name and name not in graded else name for name, _ in labels], object)
    wanted = "must be x1 y1 x2 y2 x3 y3 x4 y4, a class, and optionally a difficulty of 0, 1 or 2, with spaces between"
    lines.refuse((names == "")[kind], wanted)
    corners = tidy.numbers if tidy else lines.numbers(lines.rows, 8)[0].reshape(-1, 8)
    lines.refuse(~np.isfinite(corners).all(axis=1), "has a corner that is not finite")
    lines.refuse(np.bool_(len(corners) and corners.max() <= 1), "seems to be in fractions; DOTA's corners are pixels")
    boxes, areas = measure_corners(corners)
    return make_dataset(
        source,
        {id: {} for id in short_ids(files)},
        names.tolist(),
        lines.file,
        kind,
        boxes=boxes,
        areas=areas,
        ignore=np.array([difficulty in ("1", "2") for _, difficulty in labels], np.bool_)[kind],
        corners=corners,
        is_oriented=True,
    )


def class_files(files: Mapping[str, str], dataset: Dataset | None) -> dict[str, Id]:
    """{path: class} for the files that are named as Task1_plane.txt, comp4_det_test_plane.txt or plane.txt are."""
    names = dataset.category_names if dataset else ()
    # Ultralytics writes hyphens for the spaces in a name.
    spellings = {name.replace(" ", mark): name for mark in "-_ " for name in names}
    classes: dict[str, Id] = {}
    for name, path in files.items():
        stem = name.rpartition("/")[2]
        if prefix := _RESULTS_PREFIX.match(stem):
            classes[path] = spellings.get(stem[prefix.end() :], stem[prefix.end() :])
        elif stem in spellings and not is_number(stem):
            classes[path] = spellings[stem]
    return classes


def _listed_ids(names: list[str], dataset: Dataset | None) -> NDArray[Any]:
    """The ground truth's ids for these names, which spares a search for each row. Others are left to the intake."""
    with contextlib.suppress(InvalidAnnotation):
        if dataset and min(positions := dataset.images.places(names)) >= 0:
            return dataset.images.array[positions]
    return id_array(names)


def _images_and_numbers(lines: Lines, dataset: Dataset | None) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """[N], and [N, 5] or [N, 9]."""
    if (tidy := lines.table(words=slice(1))) and tidy.numbers.shape[1] in (5, 9):
        return _listed_ids(tidy.texts, dataset)[tidy.kind], tidy.numbers
    width = 5 if lines.rows and len(lines.rows[0].split(None, 9)) < 10 else 9
    # Thousands of short lists would keep the garbage collector busy, so each is dropped at once.
    words = [row.rsplit(None, width)[0] for row in lines.rows]
    texts = [row[len(word) :] for row, word in zip(lines.rows, words, strict=True)]
    # Several words are a stem with spaces only if the ground truth has it.
    bad = {word for word in set(words) if len(word.split()) > 1 and not (dataset and word in dataset.images.positions)}
    wanted = "must be an image, a score, and either eight numbers or four; and all lines must be of one kind"
    lines.refuse(np.array([not text or word in bad for word, text in zip(words, texts, strict=True)], np.bool_), wanted)
    numbers, counts = lines.numbers(texts)
    lines.refuse(counts != width, wanted)
    return record_ids(words), numbers.reshape(-1, width)


def read_results(source: str, classes: Mapping[str, Id], dataset: Dataset | None) -> TextDetections:
    """Each line has an image, a score, and either four corners or xmin, ymin, xmax and ymax."""
    last = {name: path for path, name in classes.items()}
    for path, name in classes.items():
        if last[name] != path:
            other = os.path.relpath(last[name], os.path.dirname(path))
            raise InvalidAnnotation(f"{path}: {other} is for the same class; remove one, or give one folder")
    lines = Lines(list(classes))
    images, table = _images_and_numbers(lines, dataset)
    corners = table[:, 1:] if table.shape[1] == 9 else None

    def has_fractions(column: int) -> bool:
        return bool(table[:, column].min() >= 0 and table[:, column].max() <= 1)

    lines.refuse(
        np.bool_(len(table) and has_fractions(-1) and not has_fractions(0)),
        "seems to end with its score, which belongs after the image",
    )
    lines.refuse(np.bool_(len(table) and table[:, 1:].max() < 1), "seems to be in fractions, and not pixels")
    if corners is None:  # A model may give a stray box of negative size, but not many.
        is_reversed = (table[:, 3] < table[:, 1]) | (table[:, 4] < table[:, 2])
        wanted = "has a maximum below its minimum; the order is image, score, xmin, ymin, xmax, ymax"
        lines.refuse(is_reversed & (4 * is_reversed.sum() > len(table)), wanted)
    boxes, areas = (table[:, 1:], None) if corners is None else measure_corners(corners)
    return TextDetections(
        image_ids=images,
        category_ids=id_array(list(classes.values()))[lines.file],
        scores=table[:, 0],
        boxes=boxes,
        box_format="xyxy" if corners is None else "xywh",
        areas=areas,
        corners=corners,
        source=source,
        lines=lines,
    )

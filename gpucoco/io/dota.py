"""DOTA's text files. An image's id is its stem, and a category's id is its name.

Ground truth has a file for each image, and results have one for each class. The Pascal VOC devkit's results are the
same as DOTA's upright ones.
"""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import id_array, record_ids
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.folders import Folder, make_dataset
from gpucoco.io.lines import Lines, TextDetections

HEADERS = "imagesource:", "gsd:", "acquisition dates:"
_RESULTS_PREFIX = re.compile(r"task[12]_|comp\d\w*?_det_[a-z\d]+_", re.IGNORECASE)
_NUMBER = re.compile(r"[-+.,\d][-+.,\deE]*|[-+]?(?i:nan|inf)")


def is_label(line: str) -> bool:
    """Whether a line is a header, or has a word where a DOTA label has its class. A YOLO line has only numbers.

    Commas and semicolons count as spaces here, so that a line which has them is refused as DOTA, and not as YOLO.
    """
    words = re.split(r"[\s,;]+", line.partition("#")[0].strip(" \t,;"))
    is_number = [bool(_NUMBER.fullmatch(word)) for word in words]
    return line.startswith(HEADERS) or (len(words) > 8 and all(is_number[:8]) and not all(is_number))


def _class_and_difficulty(ending: str) -> tuple[str, bool]:
    """From what follows the corners. The name is empty if that is malformed.

    A class's name may have spaces, so a last word that is a number must be the difficulty.
    """
    *name, last = ending.rsplit(None, 1) or [""]
    if name and last in ("0", "1", "2"):
        return name[0], last != "0"
    return "" if name and re.fullmatch(r"[-.\d]+", last) else ending, False


def load(folder: Folder) -> Dataset:
    """The ground truth in a folder such as labelTxt. A difficulty of 1 or 2 gives `ignore`."""
    lines = Lines(list(folder.label_files.values()), HEADERS)
    # Few lines differ after their corners, so each ending is read once. `kind` is [N]: its position in `endings`.
    endings: dict[str, int] = {}
    splits = (row.split(None, 8) for row in lines.rows)
    kind = np.array([endings.setdefault(words[8] if len(words) > 8 else "", len(endings)) for words in splits], np.intp)
    labels = list(map(_class_and_difficulty, endings))
    names = np.array([name for name, _ in labels], object)
    wanted = "must be x1 y1 x2 y2 x3 y3 x4 y4, a class, and optionally a difficulty of 0, 1 or 2, with spaces between"
    lines.refuse((names == "")[kind], wanted)
    corners = lines.numbers(lines.rows, 8)[0].reshape(-1, 8)
    lines.refuse(~np.isfinite(corners).all(axis=1), "has a corner that is not finite")
    boxes, areas = measure_corners(corners)
    return make_dataset(
        folder.path,
        {stem: {} for stem in folder.label_files},
        {name: name for name in set(names)},
        lines.file,
        names[kind].tolist(),
        boxes=boxes,
        areas=areas,
        ignore=np.array([is_difficult for _, is_difficult in labels], np.bool_)[kind],
        corners=corners,
    )


def class_files(folder: Folder) -> dict[str, str]:
    """{path: class} for files that are named as Task1_plane.txt, Task2_plane.txt or comp4_det_test_cat.txt are."""
    prefixes = ((_RESULTS_PREFIX.match(stem), stem, path) for stem, path in folder.label_files.items())
    return {path: stem[prefix.end() :] for prefix, stem, path in prefixes if prefix}


def _images_and_numbers(lines: Lines) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """[N], and [N, 5] or [N, 9]."""
    images, table = lines.table(named=True) or (None, np.empty((0, 0)))
    if images is not None and table.shape[1] in (5, 9):
        return images, table
    # Thousands of short lists would keep the garbage collector busy, so each is dropped at once.
    words = [row.split(None, 1)[0] for row in lines.rows]
    texts = [row[len(word) :] for row, word in zip(lines.rows, words, strict=True)]
    wanted = "must be an image, a score, and either eight numbers or four; and all lines must be of one kind"
    lines.refuse(np.array([not text for text in texts], np.bool_), wanted)
    numbers, counts = lines.numbers(texts)
    width = 5 if len(counts) and counts[0] == 5 else 9
    lines.refuse(counts != width, wanted)
    return record_ids(words), numbers.reshape(-1, width)


def read_results(folder: Folder) -> TextDetections:
    """Each line has an image, a score, and either four corners or xmin, ymin, xmax and ymax."""
    classes = class_files(folder)
    last = {name: path for path, name in classes.items()}
    for path, name in classes.items():
        if last[name] != path:
            raise InvalidAnnotation(f"{path}: {os.path.basename(last[name])} is for the same class; remove one")
    if others := [path for path in folder.label_files.values() if path not in classes]:
        warn(f"{folder.path}: {len(others):,} file(s) are not named for a class and are left out, such as {others[0]}")
    lines = Lines(list(classes))
    images, table = _images_and_numbers(lines)
    corners = table[:, 1:] if table.shape[1] == 9 else None
    boxes, areas = (table[:, 1:], None) if corners is None else measure_corners(corners)
    return TextDetections(
        image_ids=images,
        category_ids=id_array(list(classes.values()))[lines.file],
        scores=table[:, 0],
        boxes=boxes,
        box_format="xyxy" if corners is None else "xywh",
        areas=areas,
        corners=corners,
        source=folder.path,
        lines=lines,
    )

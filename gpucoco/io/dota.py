"""DOTA's text files. An image's id is its stem, and a category's id is its name.

Ground truth has a file for each image, and results have one for each class. The Pascal VOC devkit's results are the
same as DOTA's upright ones.
"""

from __future__ import annotations

import re

import numpy as np

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import id_array, record_ids
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.folders import Folder, Lines, TextDetections, make_dataset

HEADERS = "imagesource:", "gsd:"
_RESULTS_PREFIX = re.compile(r"task[12]_|comp\d\w*?_det_[a-z\d]+_", re.IGNORECASE)
# A class's name may have spaces, so a last word that is a number must be the difficulty.
_LABEL = re.compile(r"((?:\S+\s+){8})(?:(\S(?:.*\S)?)\s+([012])|((?!.*\s[-.\d]+$)\S.*))")


def is_label(line: str) -> bool:
    """Whether a line is a header, or has a word where a DOTA label has its class. A YOLO line has only numbers."""
    return line.startswith(HEADERS) or bool(re.match(r"([-+.\deE]+\s+){8}\S*[^-+.\deE\s]", line))


def load(folder: Folder) -> Dataset:
    """The ground truth in a folder such as labelTxt. A difficulty of 1 or 2 gives `ignore`."""
    lines = Lines(list(folder.label_files.values()), HEADERS)
    matches = list(map(_LABEL.fullmatch, lines.rows))
    wanted = "must be x1 y1 x2 y2 x3 y3 x4 y4, a class, and optionally a difficulty of 0, 1 or 2"
    lines.refuse(np.array([match is None for match in matches], np.bool_), wanted)
    labels = [match.groups("") for match in matches if match]
    corners = lines.numbers([label[0] for label in labels])[0].reshape(-1, 8)
    lines.refuse(~np.isfinite(corners).all(axis=1), "has a corner that is not finite")
    names = [label[1] or label[3] for label in labels]
    boxes, areas = measure_corners(corners)
    return make_dataset(
        folder.path,
        {stem: {} for stem in folder.label_files},
        {name: name for name in set(names)},
        lines.file,
        names,
        boxes=boxes,
        areas=areas,
        ignore=np.array([label[2] in ("1", "2") for label in labels], np.bool_),
        corners=corners,
    )


def class_files(folder: Folder) -> dict[str, str]:
    """{path: class} for files that are named as Task1_plane.txt, Task2_plane.txt or comp4_det_test_cat.txt are."""
    prefixes = ((_RESULTS_PREFIX.match(stem), stem, path) for stem, path in folder.label_files.items())
    return {path: stem[prefix.end() :] for prefix, stem, path in prefixes if prefix}


def read_results(folder: Folder) -> TextDetections:
    """Each line has an image, a score, and either four corners or xmin, ymin, xmax and ymax."""
    classes = class_files(folder)
    lines = Lines(list(classes))
    parts = [row.split(None, 1) for row in lines.rows]
    wanted = "must be an image, a score, and either eight numbers or four; and all lines must be of one kind"
    lines.refuse(np.array([len(part) < 2 for part in parts], np.bool_), wanted)
    numbers, counts = lines.numbers([part[1] for part in parts])
    width = 5 if len(counts) and counts[0] == 5 else 9
    lines.refuse(counts != width, wanted)
    table = numbers.reshape(-1, width)
    corners = table[:, 1:] if width == 9 else None
    boxes, areas = (table[:, 1:], None) if corners is None else measure_corners(corners)
    return TextDetections(
        image_ids=record_ids([part[0] for part in parts]),
        category_ids=id_array(list(classes.values()))[lines.file],
        scores=table[:, 0],
        boxes=boxes,
        box_format="xyxy" if corners is None else "xywh",
        areas=areas,
        corners=corners,
        source=folder.path,
        lines=lines,
    )

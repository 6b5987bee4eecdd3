"""A text file for each image, with a class and a box in pixels on each line. The caller names the box format.

ground truth    class box, and optionally the word "difficult"
results         class confidence box, or class box confidence
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import record_ids
from gpucoco.errors import InvalidConfig, box_format_option, worded
from gpucoco.io.folders import make_dataset, short_ids
from gpucoco.io.lines import Lines, TextDetections, is_number


def _names_and_numbers(lines: Lines, rows: list[str], count: int, wanted: str) -> tuple[list[str], NDArray[np.float64]]:
    """[N], and [N, count]. A name may have spaces, but a number after its first word is one too many."""
    names = [row.rsplit(None, count)[0] if len(row.split(None, count)) > count else "" for row in rows]
    bad = {name for name in set(names) if not name or any(map(is_number, name.split()[1:]))}
    lines.refuse(np.array([name in bad for name in names], np.bool_), wanted)
    numbers, _ = lines.numbers([row[len(name) :] for row, name in zip(rows, names, strict=True)])
    return [" ".join(name.split()) for name in names], numbers.reshape(-1, count)


def _as_xywh(lines: Lines, boxes: NDArray[np.float64], box_format: str) -> NDArray[np.float64]:
    if box_format not in BOX_FORMATS:
        raise InvalidConfig(f'box_format is {box_format!r}; it must be "xyxy", "xywh" or "cxcywh"')
    lines.refuse(~np.isfinite(boxes).all(axis=1), "has a number that is not finite")
    are_fractions = np.bool_(len(boxes) and np.abs(boxes).max() <= 1.5)
    lines.refuse(
        are_fractions,
        f"seems to be in fractions, but {worded('box_format', 'a box format')} is for pixels. YOLO's files need none",
    )
    first, second = boxes[:, :2], boxes[:, 2:]
    with np.errstate(all="ignore"):
        sides = second - first if box_format == "xyxy" else second
        boxes = np.c_[first - sides / 2 if box_format == "cxcywh" else first, sides]
    lines.refuse(
        (sides < 0).any(axis=1), f"has a negative width or height as {box_format}; check the {box_format_option()}"
    )
    return np.asarray(boxes)


def load(source: str, files: Mapping[str, str], box_format: str) -> Dataset:
    """The ground truth in these files, {name: path}. Difficult objects get `ignore`."""
    lines = Lines(list(files.values()))
    is_difficult = np.array([row.endswith((" difficult", "\tdifficult")) for row in lines.rows], np.bool_)
    rows = [row.removesuffix("difficult").rstrip() for row in lines.rows]
    wanted = "must be a class and four numbers. If the fifth is a confidence, give the ground truth first"
    names, numbers = _names_and_numbers(lines, rows, 4, wanted)
    boxes = _as_xywh(lines, numbers, box_format)
    images: dict[str, dict[str, str]] = {id: {} for id in short_ids(files)}
    areas = boxes[:, 2] * boxes[:, 3]
    classes = np.arange(len(names))
    return make_dataset(source, images, names, lines.file, classes, boxes=boxes, areas=areas, ignore=is_difficult)


def read_results(
    source: str, lines: Lines, images: NDArray[np.intp], dataset: Dataset, box_format: str
) -> TextDetections:
    """`images` has the position in the dataset of each file's image."""
    names, numbers = _names_and_numbers(lines, lines.rows, 5, "must be a class, a confidence and four numbers")
    is_fraction = (numbers >= 0) & (numbers <= 1)
    # The last of a box's numbers is a height or a lower edge, which is hardly ever within one pixel.
    column = 4 if 2 * is_fraction[:, 4].sum() > len(numbers) else 0
    lines.refuse(~is_fraction[:, column], "must have a confidence from 0 to 1, either before its box or after it")
    return TextDetections(
        image_ids=dataset.images.array[images[lines.file]],
        category_ids=record_ids(names),
        scores=numbers[:, column],
        boxes=_as_xywh(lines, np.delete(numbers, column, axis=1), box_format),
        box_format="xywh",
        source=source,
        lines=lines,
        has_class_indices=dataset.categories.numeric and all(map(str.isdigit, set(names))),
    )

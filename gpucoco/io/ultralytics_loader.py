"""What Ultralytics' loader makes of YOLO labels, as release 8.4.190 behaves. It holds their numbers in float32."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import EVERY_FIELD, Dataset, YoloFacts
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.io.descriptions import Description
from gpucoco.io.lines import read_bytes
from gpucoco.io.yolo_lines import LARGEST_FRACTION, NO_KEYPOINT, Shapes

_LOWEST, _HIGHEST = np.float32(-0.01), np.float32(1.01)
_SHORTEST_SIDE = 10
_PERSON = 17, 3
_BY_IMAGE = "image_sizes", "file_names", "_given_images"
_BY_ANNOTATION = (
    *("annotation_ids", "category", "boxes", "areas", "iscrowd", "ignore", "num_keypoints", "corners"),
    *("_given_segmentations", "_given_keypoints"),
)


def fault_of(path: str, description: Description | None) -> str | None:
    """Why the loader drops a label file that `Shapes` would refuse or read otherwise. None if it has no such fault."""
    pose, names = (description.pose, description.names) if description else (None, None)
    lines = [line.split() for line in read_bytes(path).decode("utf-8-sig", "replace").splitlines()]
    is_outlined = not pose and any(len(words) > 6 for words in lines)
    for number, words in enumerate(lines, 1):
        if not words:
            continue
        where = f"line {number} of its labels"
        try:
            label, *values = map(float, words)
        except ValueError:
            return f"{where} is not numbers in UTF-8"
        if len(values) % 2 if is_outlined else len(values) != 4 + (pose[0] * pose[1] if pose else 0):
            return f"{where} has too many or too few numbers"
        if not (label.is_integer() and label >= 0 and (names is None or label in names)):
            return f"{where} has a class that is not listed"
        bounded = values[4 :: pose[1]] + values[5 :: pose[1]] if pose else values
        if not all(value > NO_KEYPOINT for value in values) or max(bounded, default=0) > LARGEST_FRACTION:
            return f"{where} lies outside it"
        if len(values) >= 4 and (len(values) == 4 or pose) and min(values[2:4]) < 0:
            return f"{where} has a negative size"
    return None


def corrupt_images(shapes: Shapes, image: NDArray[np.intp], sizes: NDArray[np.int64]) -> dict[int, str]:
    """The position of each image that the loader drops, with the reason. `image` is [N]: that of each line."""
    centred = np.empty((len(image), 4), np.float32)
    centred[shapes.is_box] = shapes.centred
    if (is_polygon := ~shapes.is_box).any():  # It checks only the box around a polygon.
        boxes = shapes.boxes[is_polygon] / np.tile(shapes.scale[is_polygon], 2)
        centred[is_polygon] = np.c_[boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]
    rows = [np.flatnonzero(centred < _LOWEST) // 4]
    if shapes.pose:  # A pose's box has no upper bound.
        points = shapes.points.astype(np.float32)
        rows += [np.nonzero(points < _LOWEST)[0], np.nonzero(points[..., :2] > _HIGHEST)[0]]
    else:
        rows.append(np.flatnonzero(centred > _HIGHEST) // 4)
    mixed = np.intersect1d(image[is_polygon], image[shapes.is_box]) if is_polygon.any() else image[:0]
    reasons = {
        "its labels mix boxes and polygons": mixed,
        "a label lies outside it": image[np.concatenate(rows)],
        f"it is under {_SHORTEST_SIDE} pixels wide or high": np.flatnonzero(sizes.min(axis=1) < _SHORTEST_SIDE),
        "it cannot be read": np.flatnonzero(sizes.min(axis=1) <= 0),
    }
    return {position: reason for reason, images in reasons.items() for position in images.tolist()}


def repeated_lines(shapes: Shapes, image: NDArray[np.intp]) -> list[int]:
    """The lines that equal an earlier one of their image."""
    numbers = shapes.numbers.astype(np.float32) + np.float32(0)  # The sum makes -0 into 0.
    ends = shapes.ends
    keys = image.astype(np.int64) << 32 | numbers[ends[:-1] + 1].view(np.uint32)  # Few lines share their first x.
    ordered = np.sort(keys)
    suspects = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]], kind="sort"))
    first: dict[tuple[int, bytes], int] = {}
    lines = ((row, (int(image[row]), numbers[ends[row] : ends[row + 1]].tobytes())) for row in suspects.tolist())
    return [row for row, line in lines if first.setdefault(line, row) != row]


def _rows(column: Any, is_kept: NDArray[np.bool_]) -> Any:
    if column is None:
        return None
    return column[is_kept] if isinstance(column, np.ndarray) else list(itertools.compress(column, is_kept))


def as_read_by(dataset: Dataset, protocol: str | None) -> Dataset:
    """The dataset as the loader of that protocol reads it, which is mostly itself. One warning names any drops."""
    if protocol != "ultralytics" or dataset._yolo is None:
        return dataset
    return dataset._derived("as read", protocol, lambda: _as_read(dataset)) or dataset


def _as_read(dataset: Dataset) -> Dataset | None:
    """The dataset without the loader's drops, and with the validator's sigmas. None if that changes nothing."""
    facts = dataset._yolo
    assert facts is not None
    corrupt, repeated, pose = facts["corrupt_images"], facts["repeated_lines"], facts["pose"]
    sigmas = dataset.sigmas or ((1 / pose[0],) * pose[0] if pose and pose[0] and pose != _PERSON else None)
    if not corrupt and not repeated and sigmas == dataset.sigmas:
        return None
    dropped = [f"{len(repeated):,} repeated line(s)"] if repeated else []
    if corrupt:
        example = next(iter(corrupt.values()))
        if len(corrupt) == len(dataset.images):
            raise InvalidAnnotation(f"{dataset.source}: Ultralytics' loader drops every image, such as {example}")
        dropped.append(f"{len(corrupt):,} corrupt image(s) and their results, such as {example}")
    if dropped:
        warn(f"{dataset.source}: as in Ultralytics' loader, these are left out: {'; '.join(dropped)}")
    is_sound = np.array([id not in corrupt for id in dataset.image_ids], np.bool_)
    is_kept = is_sound[dataset.image]
    is_kept[repeated] = False
    return dataclasses.replace(
        dataset,
        images=Ids(_rows(dataset.image_ids, is_sound)),
        image=(np.cumsum(is_sound, dtype=np.int32) - 1)[dataset.image[is_kept]],
        **{name: _rows(getattr(dataset, name), is_sound) for name in _BY_IMAGE},
        **{name: _rows(getattr(dataset, name), is_kept) for name in _BY_ANNOTATION},
        _cache={},
        _unreadable=tuple(fault for fault in dataset._unreadable if fault[0] != EVERY_FIELD),
        sigmas=sigmas,
        _yolo=YoloFacts(pose=pose, corrupt_images={}, repeated_lines=[]),
        _before_drops=dataset if corrupt else None,
    )

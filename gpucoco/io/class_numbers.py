"""Settles what the class numbers of a YOLO model's results mean, when no `label_map` says so."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import spelled_number
from gpucoco.errors import option, worded

_COCO_IDS = np.delete(np.arange(91), [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83])
_AS_GIVEN = "as they are"
_SAMPLED_RESULTS = 500
_FEW_OBJECTS = 10


def has_class_indices(dataset: Dataset) -> bool:
    """Whether the category ids can be taken for a model's class indices.

    In other formats than YOLO's they must run from 0 without a gap. Roboflow puts an empty category before the classes.
    """
    if dataset._yolo is not None:
        return True
    numbers = list(map(spelled_number, dataset.category_ids))
    if set(numbers) != set(range(len(numbers))):
        return False
    return len(numbers) < 2 or not len(dataset.category) or numbers.index(0) in dataset.category


def check_indices(detections: Detections, dataset: Dataset) -> None:
    """Refuses class indices against ids of another kind, where some would pass for the wrong category."""
    if not has_class_indices(dataset):
        listed = ", ".join(map(repr, dataset.category_ids[:3])) + ", ..." * (len(dataset.categories) > 3)
        raise detections.error(
            f"its classes are positions in a model's list, but the ids of {dataset.source} are {listed}, which "
            f"need not be. Pass as {option('label_map')} the names or ids of the model's classes, in the model's order"
        )


def _found_objects(detections: Detections, dataset: Dataset) -> tuple[list[int], list[Any]]:
    """The rows of the best results that each lie on an object of their own, and those objects' class indices."""
    scores, boxes = np.asarray(detections.scores), np.asarray(detections.boxes)
    best = np.argsort(-scores, kind="stable")[:_SAMPLED_RESULTS]
    images = dataset.images.find(np.asarray(detections.image_ids)[best])
    objects = {image: np.flatnonzero(dataset.image == image) for image in set(images.tolist()) - {-1}}
    found: dict[int, int] = {}
    for row, image in zip(best.tolist(), images.tolist(), strict=True):
        if len(own := objects.get(image, ())):
            box, others = boxes[row], dataset.boxes[own]
            with np.errstate(all="ignore"):
                ends = np.minimum(box[:2] + box[2:], others[:, :2] + others[:, 2:])
                shared = np.maximum(ends - np.maximum(box[:2], others[:, :2]), 0).prod(axis=1)
                ious = shared / (box[2] * box[3] + others[:, 2] * others[:, 3] - shared)
            if ious.max() >= 0.5:
                found.setdefault(int(own[ious.argmax()]), row)
    return list(found.values()), [spelled_number(dataset.category_ids[dataset.category[gt]]) for gt in found]


def settled_classes(detections: Detections, dataset: Dataset, *, is_ultralytics: bool) -> NDArray[Any]:
    """The class indices of a results file. Ultralytics' save_json counts from 1, or gives COCO's own ids.

    Which numbers occur mostly leaves one reading. Otherwise the objects that the results lie on must tell clearly.

    Args:
        is_ultralytics: Whether the records have the form that it writes now. Until 8.3 they had that of any other tool.
    """
    labels = np.asarray(detections.category_ids)
    if labels.dtype != np.int64 or not len(labels) or labels.min() < 1:
        return labels
    if not has_class_indices(dataset):
        if is_ultralytics and None in map(spelled_number, dataset.category_ids):
            raise detections.error(
                f"Ultralytics counts classes from 1, and {dataset.source} has names. Pass "
                f"{worded('a label_map', '--label-map')} such as "
                + worded(
                    "{1: the model's first class, 2: its second, ...}", "1=the model's first class,2=its second,..."
                )
            )
        return labels
    readings: dict[str, NDArray[Any]] = {"from 1": labels - 1}
    if len(dataset.categories) == len(_COCO_IDS) and np.isin(labels, _COCO_IDS).all():
        readings["as COCO's ids"] = np.searchsorted(_COCO_IDS, labels)
    # The first wins ties.
    readings = readings | {_AS_GIVEN: labels} if is_ultralytics else {_AS_GIVEN: labels} | readings
    highest = max(filter(None, map(spelled_number, dataset.category_ids)), default=0)
    fitting = {name: indices for name, indices in readings.items() if indices.max() <= highest}
    if is_ultralytics and len(readings := fitting or readings) == 1:
        return next(iter(readings.values()))

    rows, classes = _found_objects(detections, dataset)
    is_right = {name: indices[rows] == classes for name, indices in readings.items()}
    best = max(is_right, key=lambda name: is_right[name].sum())
    wins = [(is_right[best] & ~other).sum() for name, other in is_right.items() if name != best]
    losses = [(other & ~is_right[best]).sum() for name, other in is_right.items() if name != best]
    is_clear = all(won >= 2 * lost for won, lost in zip(wins, losses, strict=True))
    if is_ultralytics:
        if is_clear and (best != _AS_GIVEN or min(wins) >= _FEW_OBJECTS):
            return readings[best]
    elif best == _AS_GIVEN or not is_clear or (_AS_GIVEN in fitting and wins[0] < _FEW_OBJECTS):
        return labels
    elif _AS_GIVEN not in fitting:
        return readings[best]
    raise detections.error(
        f"its classes may count from 1, as in Ultralytics' predictions.json, or be those of {dataset.source}. Pass "
        + worded(
            "a label_map: {1: 0, 2: 1, ...} for the first, or {0: 0, 1: 1, ...} for the second",
            "--label-map 1=0,2=1,... for the first, or 0=0,1=1,... for the second",
        )
    )

"""supervision's `Detections` and Ultralytics' `Results` as the arguments of an update."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from gpucoco.backend.arrays import copied_to_host, device_of
from gpucoco.data import objects
from gpucoco.data.batches import Batch
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation

B = TypeVar("B", bound=Batch)


def _images(source: Any) -> Collection[Any]:
    return source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else [source]


def holds_objects(source: object) -> bool:
    """Whether it is one image's object, a list of them, or {image id: object}."""
    return objects.is_image(next(iter(_images(source)), None))


def check_same_classes(detections: Any, targets: Any) -> None:
    """Without a dataset, classes go by their numbers."""
    objects.class_names_of(*(objects.as_dicts(list(_images(side)), keys=()) for side in (detections, targets)))


def as_batch(kind: type[B], source: Any, image_ids: Any, column: str, dataset: Dataset | None, by_name: bool) -> B:
    """`column` is the geometry that is scored. With a dataset, an image without an id goes by its file.

    With `by_name`, classes go by their names wherever both the object and the dataset have names.
    """
    if isinstance(source, Mapping):
        image_ids = list(source)
    keys = {column, "scores", "boxes", "corners"}
    dicts = objects.as_dicts(list(_images(source)), keys)
    if image_ids is None and dataset:
        if not all("file_name" in entry for entry in dicts):
            raise InvalidAnnotation("these detections do not name their images; pass image_ids, or {image id: object}")
        image_ids = [entry["file_name"] for entry in dicts]
        if image_ids[0] == "image0.jpg":  # what it calls an array
            raise InvalidAnnotation("these Results were not made from files; pass image_ids, or {image id: object}")
    if dataset and by_name and not all(name.isdecimal() for name in dataset.category_names):
        dicts = [_named(entry) for entry in dicts]
    return kind.from_dicts(dicts, image_ids)


def _named(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Text lies on the host, so the other columns follow."""
    if (names := entry.get(objects.CLASS_NAMES)) is None:
        return entry
    arrays = {key: value for key, value in entry.items() if hasattr(value, "shape")}
    moved = {key: copied_to_host(value, key) for key, value in arrays.items() if device_of(value, key) != "cpu"}
    labels = (arrays | moved)["labels"].tolist()
    return {**entry, **moved, "labels": [names.get(label, str(label)) for label in labels]}

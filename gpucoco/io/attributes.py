"""The fields of a dataset's annotations. A dataset keeps only those that are scored, so its files are read again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import ground_truth, schema, sources


def read_attributes(dataset: Dataset, coco: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """[G]: each annotation's fields. `coco` is the dict that the dataset was made from, if it was."""
    if coco is not None:
        records = list(coco["annotations"])
        boxes = _boxes_of(records)
    elif dataset._annotation_files and dataset._ids_are_stems:
        from gpucoco.io import voc

        records, boxes = voc.read_attributes(dataset._annotation_files)
    elif dataset._annotation_files:
        with sources.opened(dataset._annotation_files[0], "ground truth") as (content, name):
            records = sources.as_objects(content.document(schema.Document).get("annotations"), name) or []
        boxes = _boxes_of(records)
    else:
        records, boxes = [{}] * len(dataset.boxes), dataset.boxes
    # A record without a box of its own has one that was derived.
    if boxes.shape != dataset.boxes.shape or np.any((boxes != dataset.boxes) & ~np.isnan(boxes)):
        raise InvalidAnnotation(f"{dataset.source}: the annotations are no longer those that were evaluated")
    areas = np.where(np.isnan(dataset.areas), dataset.boxes[:, 2] * dataset.boxes[:, 3], dataset.areas)
    kept: dict[str, list[Any]] = {"area": areas.tolist()}
    if dataset.honors_ignore:
        kept["difficult"] = dataset.ignore.astype(int).tolist()
    return [
        _flat(record) | dict(zip(kept, own, strict=True)) for record, *own in zip(records, *kept.values(), strict=True)
    ]


def _boxes_of(records: list[Any]) -> NDArray[np.float64]:
    return ground_truth.load({"annotations": records}, None, None, None).boxes if records else np.empty((0, 4))


def _flat(record: Mapping[str, Any]) -> dict[str, Any]:
    """CVAT keeps an annotation's attributes in an object of their own."""
    nested = record.get("attributes")
    return {**(nested if isinstance(nested, Mapping) else {}), **record}

"""Writes detections as a standard COCO results file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend, backend_for
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset, DatasetSource
from gpucoco.data.encoding import to_json
from gpucoco.data.ids import Id, LabelMap, plain_id
from gpucoco.data.reach import within_reach
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry import GEOMETRIES
from gpucoco.geometry.base import Geometry
from gpucoco.instances.intake import read_slots
from gpucoco.io.output import replacing
from gpucoco.spec import read_label_map


def export(
    detections: Detections | Iterable[Detections],
    path: str | os.PathLike[str],
    *,
    label_map: LabelMap | None = None,
    dataset: DatasetSource | None = None,
) -> int:
    """Write one batch, or each batch of an iterable, and return the number of records. On an error nothing is written.

    A record has every geometry that its batch has. Boxes become xywh, and dense masks are encoded on their device.
    Numbers keep their exact values.

    Args:
        detections: One batch or an iterable of batches, in any layout and on any device. Each needs `image_ids`.
        path: The JSON file to write. An existing file is replaced only once the new one is complete.
        label_map: The detections' labels to category ids: a dict, or a sequence that labels index.
        dataset: Gives the images' sizes, for batches that have a frame or small masks but no `image_sizes`.

    Raises:
        InvalidAnnotation: A batch is malformed, or has a number that is not finite.
    """
    labels = read_label_map(label_map)
    loaded = None if dataset is None else Dataset.load(dataset)
    count = 0
    with replacing(path) as file:
        file.write(b"[")
        for batch in [detections] if isinstance(detections, Detections) else detections:
            if not isinstance(batch, Detections):
                raise InvalidAnnotation(f"export takes gpucoco.Detections, not {type(batch).__name__}")
            batch, device = within_reach(batch, "auto", lambda _: None)  # The records go to the host in any case.
            backend = backend_for(device)
            with backend.active():
                fields = record_fields(backend, batch, labels, loaded)
            if records := [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]:
                file.write(b",\n" if count else b"")
                file.write(memoryview(to_json(records))[1:-1])
                count += len(records)
        file.write(b"]\n")
    return count


def record_fields(
    backend: Backend,
    batch: Detections,
    label_map: Mapping[Id, Id] | None,
    dataset: Dataset | None,
    geometries: Iterable[type[Geometry]] = GEOMETRIES.values(),
) -> dict[str, list[Any]]:
    """The values of each field of the records, without the batch's padding."""
    reader = BatchReader(backend, batch)
    if not reader.rows:
        return {}
    if reader.image_ids is None:
        raise batch.error("image_ids must be given, since each record of a results file names its image")
    if not any(geometry.is_given(batch) for geometry in GEOMETRIES.values()):
        raise batch.error("boxes, masks, keypoints, corners or rotated_boxes must be given")
    read = read_slots(reader, any_category=0)  # Every whole number is a category here.
    slot = backend.download(read["image"])
    reader.wait_and_check()
    rows = np.flatnonzero(slot >= 0)
    fields = {
        "image_id": _ids(reader, "image_ids", slot[rows], None),
        "category_id": _ids(reader, "category_ids", rows, label_map),
        "score": [],
    }
    image_sizes = batch.image_sizes
    if image_sizes is None and dataset is not None and batch._resamples_masks:
        positions = dataset.images.find(backend.to_host(reader.image_ids, "image_ids"))
        image_sizes = np.pad(dataset.image_sizes, ((0, 1), (0, 0)))[positions]
    reader.locate(backend.upload(np.arange(reader.slots, dtype=np.int32)), image_sizes)
    for geometry in geometries:
        if geometry.is_given(batch) and geometry.record_field not in fields:
            fields[geometry.record_field] = geometry.export(reader, DeviceBatch(read), rows)
    reader.wait_and_check()
    return fields | {"score": backend.download(read["score"])[rows].tolist()}  # The masks may have changed them.


def _ids(reader: BatchReader, field: str, positions: NDArray[Any], renamed: Mapping[Id, Id] | None) -> list[Id]:
    ids = []
    for value in reader.backend.to_host(getattr(reader, field), field).reshape(-1)[positions].tolist():
        try:
            ids.append(plain_id(value) if renamed is None else renamed[plain_id(value)])
        except TypeError:
            raise reader.batch.error(f"{field} has {value!r}; an id must be an integer or text") from None
        except KeyError:
            raise reader.batch.error(f"{field} has {value!r}, which the label_map lacks") from None
    return ids

"""Writes detections as a standard COCO results file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend, backend_for
from gpucoco.data.batches import Detections
from gpucoco.data.encoding import to_json
from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.errors import InvalidAnnotation
from gpucoco.files import replacing
from gpucoco.masks.polygons import tidy_parts
from gpucoco.masks.rle import spell
from gpucoco.pipeline.geometry.boxes import read_boxes
from gpucoco.pipeline.geometry.masks import naming_records, read_forms
from gpucoco.pipeline.intake import Intake, start_intakes
from gpucoco.pipeline.lookup import Lookup
from gpucoco.pipeline.plan import read_label_map

Rows = NDArray[np.intp]


def export(
    detections: Detections | Iterable[Detections],
    path: str | os.PathLike[str],
    *,
    label_map: Mapping[Any, Id] | Sequence[Id] | None = None,
) -> int:
    """Write one batch, or each batch of an iterable, and return the number of records. On an error nothing is written.

    A record has every geometry that its batch has. Boxes become xywh, and dense masks are encoded on their device.
    Numbers keep their exact values.

    Args:
        label_map: The detections' labels to category ids: a dict, or a sequence that labels index.
    """
    labels, count = read_label_map(label_map), 0
    with replacing(path) as file:
        file.write(b"[")
        for batch in [detections] if isinstance(detections, Detections) else detections:
            if not isinstance(batch, Detections):
                raise InvalidAnnotation(f"export takes gpucoco.Detections, not {type(batch).__name__}")
            backend = backend_for(batch.device())
            with backend.active():
                fields = _fields(backend, batch, labels)
            if records := [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]:
                file.write(b",\n" if count else b"")
                file.write(memoryview(to_json(records))[1:-1])
                count += len(records)
        file.write(b"]\n")
    return count


def _fields(backend: Backend, batch: Detections, label_map: Mapping[Id, Id] | None) -> dict[str, list[Any]]:
    """The values of each field of the records, without the batch's padding."""
    status, (intake,) = start_intakes(backend, batch)
    if not intake.rows:
        return {}
    if intake.image_ids is None:
        raise batch.error("image_ids must be given, since each record of a results file names its image")
    if batch.boxes is None and batch.masks is None and batch.keypoints is None:
        raise batch.error("boxes, masks or keypoints must be given")
    # A row's "image" is its place in image_ids. Every whole number is a category here.
    slots = backend.upload(np.arange(intake.slots, dtype=np.int32))
    read = intake.new_rows(slots, "score", np.float64)
    labels = intake.labels(slots, Lookup(backend, Ids(()), np.empty(0, np.int64), 0), read)
    image, score = read["image"], read["score"]
    backend.launch("intake_detections", intake.rows, labels, intake.column("scores"), score, status)
    box = None if batch.boxes is None else read_boxes(intake, image)["box"]
    slot = backend.download(image)
    intake.check(backend.download(status)[0].tolist())
    rows = np.flatnonzero(slot >= 0)
    fields = {
        "image_id": _ids(intake, "image_ids", slot[rows], None),
        "category_id": _ids(intake, "category_ids", rows, label_map),
        "score": backend.download(score)[rows].tolist(),
    }
    if box is not None:
        fields["bbox"] = backend.download(box)[rows].tolist()
    if batch.masks is not None:
        fields["segmentation"] = _segmentations(intake, slot >= 0)
    if batch.keypoints is not None:
        fields["keypoints"] = _keypoints(intake, rows)
    return fields


def _ids(intake: Intake, field: str, places: NDArray[Any], renamed: Mapping[Id, Id] | None) -> list[Id]:
    ids = []
    for value in intake.backend.to_host(getattr(intake, field), field).reshape(-1)[places].tolist():
        try:
            ids.append(plain_id(value) if renamed is None else renamed[plain_id(value)])
        except TypeError:
            raise intake.batch.error(f"{field} has {value!r}; an id must be an integer or text") from None
        except KeyError:
            raise intake.batch.error(f"{field} has {value!r}, which the label_map lacks") from None
    return ids


def _segmentations(intake: Intake, kept: NDArray[np.bool_]) -> list[Any]:
    """Compressed RLEs, except that polygons stay polygons: their image's size is not known here."""
    backend = intake.backend
    with naming_records(intake):
        forms = read_forms(intake, kept)
        forms.sizes[forms.polygon_rows] = 1  # enough to have them checked
        masks = forms.to_runs(backend, intake.status, intake.batch.mask_threshold)
    intake.check(backend.download(intake.status)[0].tolist())
    written: list[Any] = [{**rle, "counts": rle["counts"].decode()} for rle in spell(backend, masks)]
    for row, polygons in zip(forms.polygon_rows.tolist(), forms.polygons, strict=True):
        written[row] = [part for part in tidy_parts(row, polygons) if len(part) >= 6]  # shorter ones cover nothing
    return [written[row] for row in np.flatnonzero(kept).tolist()]


def _keypoints(intake: Intake, rows: Rows) -> list[Any]:
    points = intake.backend.to_host(intake.batch.keypoints, "keypoints")
    leading, joints = points.shape[: len(intake.shape)], points.shape[len(intake.shape) :]
    is_shaped = joints[1:] == (3,) or (len(joints) == 1 and joints[0] % 3 == 0)
    if leading != intake.shape or not is_shaped or points.dtype.kind not in "iuf":
        shape = ", ".join(map(str, intake.shape))
        raise intake.batch.error(f"keypoints has shape {list(points.shape)}; it must be [{shape}, J, 3] numbers")
    points = points.reshape(intake.rows, -1)[rows].astype(np.float64)
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise intake.batch.error(f"{intake.describe_row(int(rows[finite.argmin()]))}: keypoints must be finite numbers")
    return list(points.tolist())

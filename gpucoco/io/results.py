"""Turns each form of results into `Detections`, by the rules of pycocotools' `loadRes`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import ArrayLike, Detections, as_array, on_device_of
from gpucoco.data.dataset import CocoObject, Dataset
from gpucoco.data.ids import record_ids
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import arrow_tables, columns, derived_boxes, formats, json_workers, schema, sources
from gpucoco.io.columns import Columns
from gpucoco.io.json_chunks import JsonList
from gpucoco.io.numbering import check_same_numbering, names_images_by_file, resolve_stems
from gpucoco.params import Params
from gpucoco.profiling import stage
from gpucoco.protocols import PROTOCOLS

ResultsSource: TypeAlias = (
    Detections
    | ArrayLike
    | arrow_tables.ArrowTable
    | Iterable[Mapping[str, Any]]
    | Mapping[str, Any]
    | CocoObject
    | str
    | os.PathLike[str]
    | bytes
)
_Records = JsonList | list[Any] | arrow_tables.Table


def as_detections(results: ResultsSource, params: Params, dataset: Dataset | None) -> Detections:
    """Reads `Detections`, an [N, 7] array, a table, records, or a path or bytes of JSON, JSON Lines or Parquet.

    Records may be wrapped as a dataset's annotations, or be those of a COCO object. A path may also be a folder of
    YOLO, DOTA or Pascal VOC text files.
    """
    if isinstance(results, Detections):
        return results
    if (hasattr(results, "shape") or hasattr(results, "__dlpack__")) and not (
        isinstance(results, memoryview) or arrow_tables.is_table(results)
    ):
        return _from_array(as_array(results, "results"))
    return _from_records(results, params, dataset)


def _from_array(rows: Any) -> Detections:
    """pycocotools' [N, 7]: image, x, y, width, height, score, category. Its area is a product in the array's dtype."""
    if tuple(rows.shape) == (0,):
        rows = rows.reshape(0, 7)
    if rows.ndim != 2 or rows.shape[1] != 7:
        raise InvalidAnnotation(
            f"results: the array has shape {list(rows.shape)}; it must be [N, 7]: image, x, y, width, height, score, "
            "category. For [N, 6] rows use Detections.from_rows"
        )
    with np.errstate(all="ignore"), on_device_of(rows):  # The intake names a record that is not finite.
        areas = rows[:, 3] * rows[:, 4] if str(rows.dtype).endswith("float32") else None
    return Detections(
        image_ids=rows[:, 0],
        boxes=rows[:, 1:5],
        box_format="xywh",
        scores=rows[:, 5],
        category_ids=rows[:, 6],
        areas=areas,
        source="results",
    )


@stage("read results")
def _from_records(source: Any, params: Params, dataset: Dataset | None) -> Detections:
    if (detections := formats.read_results(source, params, dataset)) is not None:
        return detections
    is_coco_object = isinstance(getattr(source, "dataset", None), Mapping)
    source = {"annotations": [], **source.dataset} if is_coco_object else source
    with sources.opened(source, "results") as (content, name):
        records, where = _records(content, name, dataset)
        first = _first_record(records, where)
        corner_field = "poly" if columns.is_given(first.get("poly")) and first.get("corners") is None else "corners"
        deciding = derived_boxes.deciding_field(first | {"corners": first.get(corner_field)}, where) or "bbox"
        image_field = "file_name" if dataset and names_images_by_file(first, dataset) else "image_id"
        fields = _joined(
            list(_Reader(where, params, deciding, image_field, corner_field, is_coco_object).batches(records))
        )
    if dataset:
        fields["image_id"] = resolve_stems(fields["image_id"], dataset, are_files=image_field == "file_name")
    return Detections(
        image_ids=fields["image_id"],
        category_ids=fields["category_id"],
        scores=fields["score"],
        boxes=fields["bbox"],
        box_format="xywh",
        areas=fields.get("area"),
        masks=fields.get("segmentation"),
        keypoints=fields.get("keypoints"),
        corners=fields.get("corners"),
        source=where,
    )


def _records(content: Any, name: str, dataset: Dataset | None) -> tuple[_Records, str]:
    """The list of results, and what to call it in errors."""
    if arrow_tables.is_table(content):
        return arrow_tables.from_memory(content, name), name
    if isinstance(content, sources.Input):
        if content.opening == sources.PARQUET:
            return arrow_tables.from_parquet(content.text, name), name
        if content.opening == b"[":
            return JsonList(content.text, content.start), name
        if content.has_record_lines():
            return content.record_lines(), name
        document = content.document(schema.Document)
        if document.get("annotations") is None and document.get("image_id") is not None:
            return content.record_lines(), name
        content = document
    if isinstance(content, Dataset):
        raise InvalidAnnotation("results: this is a Dataset. Give the ground truth first and the results second")
    if not isinstance(content, Mapping):
        return sources.as_list(content, name), name
    if content.get("annotations") is None:
        raise InvalidAnnotation(f'{name}: results must be a list of records, or an object with one as "annotations"')
    if dataset is not None:
        check_same_numbering(content, name, dataset)
    where = f"{name}: annotations"
    return sources.as_list(content["annotations"], where), where


def _first_record(records: _Records, where: str) -> dict[str, Any]:
    if isinstance(records, arrow_tables.Table):
        batches = records.batches(schema.FirstResult, where, size=1)
    else:
        batches = sources.batches(records[:1] if isinstance(records, list) else records, schema.FirstResult, where)
    return {name: values[0] for name, values in next(batches).items() if len(values)}


class _Reader:
    """Reads the field that is scored, and those that give the boxes and areas.

    Args:
        deciding: The field that gives every record its area, unless `Params.detection_area` says otherwise.
        image_field: The field that names each record's image.
        corner_field: The field that has the corners of oriented boxes.
        keeps_areas: Whether a record's own area comes first. Those of a COCO object have been through `loadRes`.
    """

    def __init__(
        self, where: str, params: Params, deciding: str, image_field: str, corner_field: str, keeps_areas: bool
    ) -> None:
        self.where = where
        self.params = params
        self.deciding = deciding
        self.image_field = image_field
        self.corner_field = corner_field
        self.keeps_areas = keeps_areas
        self.protocol = PROTOCOLS[params.protocol or "coco"]
        self.scored = params.geometry.record_field
        self.scores_masks = self.scored == "segmentation"
        # Masks that are not scored may still have to give boxes or areas to the geometry that is.
        self.measures_masks = not self.scores_masks and (deciding == "segmentation" or params.detection_area == "mask")
        self.uses_boxes = self.scored == "bbox" or params.detection_area == "box"

    def _schema(self) -> tuple[type[schema.Record], set[str]]:
        """The schema to read, and those of its fields that not every result has."""
        further = {self.scored} - {"bbox"}
        further |= {part.field for part in self.protocol.pose_parts}
        if self.protocol.score_field:
            further.add(self.protocol.score_field)
        if self.measures_masks:
            further.add("segmentation")
        if self.deciding in ("keypoints", "corners"):
            further.add(self.deciding)
        if self.keeps_areas:
            further.add("area")
        if self.uses_boxes:
            reads_own_boxes = self.deciding != "keypoints"  # Keypoints that decide replace the records' boxes.
        else:
            reads_own_boxes = self.deciding == "bbox" and not self.keeps_areas
        base: type[schema.Record] = schema.Result if reads_own_boxes else schema.ResultWithUnusedBox
        if self.image_field == "file_name":
            base = schema.ResultOnFile
        further = {self.corner_field if name == "corners" else name for name in further}
        return schema.extended(base, *sorted(further, reverse=True)), further

    def batches(self, records: _Records) -> Iterator[Columns]:
        """The records as arrays, in batches. Segmentations stay a list."""
        kind, further = self._schema()
        start = None
        first = 0
        can_be_packed = further <= {"segmentation"} and not self.measures_masks and self.image_field == "image_id"
        if isinstance(records, JsonList) and can_be_packed:
            packed, start = json_workers.read_tidy_results(records, self.scores_masks)
            first = len(packed["score"])
            yield self._as_arrays(packed, 0)
        if isinstance(records, arrow_tables.Table):
            batches = records.batches(kind, self.where)
        else:
            batches = sources.batches(records, kind, self.where, start, first)
        for batch in batches:
            yield self._as_arrays(batch, first)
            first += len(batch["score"])

    def _as_arrays(self, batch: Columns, first: int) -> Columns:
        params = self.params
        fields: Columns = {"image_id": record_ids(batch[self.image_field])}
        fields["category_id"] = record_ids(batch["category_id"])
        fields["score"] = columns.number_array(batch["score"])
        if self.protocol.score_field:
            own_scores = columns.number_array(batch[self.protocol.score_field])
            fields["score"] = np.where(np.isnan(own_scores), fields["score"], own_scores)
        # Whichever parts are scored, the area is that around the `keypoints` field.
        takes_extent = self.deciding == "keypoints" and bool(self.uses_boxes or self.protocol.pose_parts)
        if takes_extent:
            batch["bbox"] = list(map(derived_boxes.extent, batch["keypoints"]))
        boxes = columns.row_array(batch["bbox"], 4)
        if self.scores_masks:
            fields["segmentation"] = columns.segmentations(batch["segmentation"], self.where, first)
        if self.protocol.pose_parts:
            fields["keypoints"] = columns.joined_poses(batch, self.protocol.pose_parts)
        elif self.scored == "keypoints":
            joints = len(params.sigmas or params.geometry.default_sigmas or ())
            fields["keypoints"] = columns.row_array(batch["keypoints"], 3 * joints)

        areas = None
        given = columns.number_array(batch["area"]) if self.keeps_areas and params.detection_area is None else None
        if self.corner_field in batch:
            fields["corners"] = columns.row_array(batch[self.corner_field], 8)
            enclosing, polygon_areas = derived_boxes.measure_corners(fields["corners"])
            boxes = np.where(np.isnan(boxes).all(axis=1, keepdims=True), enclosing, boxes)
            areas = polygon_areas if params.detection_area is None else None
        if self.measures_masks or (self.deciding == "segmentation" and self.uses_boxes):
            masks = columns.segmentations(batch["segmentation"], self.where, first)
            boxes = boxes.copy()
            areas = derived_boxes.measure_rles(masks, boxes, self.where, first)
        elif (self.deciding == "bbox" or takes_extent) and self.scored not in ("bbox", "corners"):
            # The box of a record that has its own area is not used, so it is not checked.
            used_boxes = boxes if given is None else np.where(np.isnan(given)[:, None], boxes, np.nan)
            areas = self._box_areas(used_boxes, first)
        if given is not None:
            areas = given if areas is None else np.where(np.isnan(given), areas, given)
        return fields | {"bbox": boxes} | ({} if areas is None else {"area": areas})

    def _box_areas(self, boxes: NDArray[np.float64], first: int) -> NDArray[np.float64]:
        """NaN for a record without a box, which then takes its area from the geometry that is scored."""
        with np.errstate(all="ignore"):
            areas = boxes[:, 2] * boxes[:, 3]
            is_bad = ~np.isfinite(boxes[:, 0] + boxes[:, 1] + areas)
        if is_bad.any() and (is_bad := is_bad & ~np.isnan(boxes).all(axis=1)).any():
            row = int(is_bad.argmax())
            raise InvalidAnnotation(f"{self.where}: record {first + row}: bbox is not four finite numbers")
        return areas


def _joined(batches: list[Columns]) -> Columns:
    if len(batches) == 1:
        return batches[0]
    fields = {}
    for name in list(batches[0]):
        parts = [batch.pop(name) for batch in batches]
        fields[name] = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return fields

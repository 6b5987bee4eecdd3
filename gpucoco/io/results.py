"""Turns each form of results into `Detections`, by the rules of pycocotools' `loadRes`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import Detections, as_array, on_device_of
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import record_ids
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import arrow_tables as tables
from gpucoco.io import derived_boxes as stand_ins
from gpucoco.io import json_workers as workers
from gpucoco.io import records as columns
from gpucoco.io import schema, sources
from gpucoco.io.json_chunks import JsonList
from gpucoco.io.numbering import check_same_numbering
from gpucoco.io.records import Columns
from gpucoco.params import Params
from gpucoco.profiling import stage

Records = JsonList | list[Any] | tables.Table


def as_detections(results: Any, params: Params, dataset: Dataset | None) -> Detections:
    """From `Detections`, an [N, 7] array, a table, records, or a path or bytes of JSON, JSON Lines or Parquet.

    Records may be wrapped as a dataset's annotations, or be those of a COCO object.
    """
    if isinstance(results, Detections):
        return results
    if (hasattr(results, "shape") or hasattr(results, "__dlpack__")) and not (
        isinstance(results, memoryview) or tables.is_table(results)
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
    with np.errstate(all="ignore"), on_device_of(rows):  # the intake names the record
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
    is_coco_object = isinstance(getattr(source, "dataset", None), Mapping)
    source = {"annotations": [], **source.dataset} if is_coco_object else source
    with sources.opened(source, "results") as (content, name):
        records, where = _records(content, name, dataset)
        reading = _Reading(where, params, _leading_geometry(records, where), is_coco_object)
        found = _joined(list(reading.arrays(records)))
    return Detections(
        image_ids=found["image_id"],
        category_ids=found["category_id"],
        scores=found["score"],
        boxes=found["bbox"],
        box_format="xywh",
        areas=found.get("area"),
        masks=found.get("segmentation"),
        keypoints=found.get("keypoints"),
        source=where,
    )


def _records(content: Any, name: str, dataset: Dataset | None) -> tuple[Records, str]:
    """The list of results, and what to call it in errors."""
    if tables.is_table(content):
        return tables.from_memory(content, name), name
    if isinstance(content, sources.Input):
        if content.opening == sources.PARQUET:
            return tables.from_parquet(content.text, name), name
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


def _leading_geometry(records: Records, where: str) -> str:
    """The first of bbox, segmentation and keypoints that the first record has. It gives every record's area."""
    if isinstance(records, tables.Table):
        batches = records.batches(schema.LeadingResult, where, size=1)
    else:
        batches = sources.batches(records[:1] if isinstance(records, list) else records, schema.LeadingResult, where)
    first = {name: values[:1] for name, values in next(batches).items()}
    box = columns.coerce(first.__getitem__, schema.extended(schema.Record, "bbox"), where)["bbox"]
    if not np.isnan(columns.row_array(box, 4)).all():
        return "bbox"
    return next((name for name in ("segmentation", "keypoints") if any(map(columns.is_given, first[name]))), "bbox")


class _Reading(NamedTuple):
    where: str
    params: Params
    leading: str
    keeps_areas: bool  # a COCO object's records have been through loadRes, or were given areas by hand

    @property
    def scores_masks(self) -> bool:
        return self.params.iou_type in ("segm", "boundary")

    @property
    def measures_masks(self) -> bool:
        """Whether masks give boxes or areas to another geometry."""
        return not self.scores_masks and (self.leading == "segmentation" or self.params.detection_area == "mask")

    @property
    def needs_boxes(self) -> bool:
        """Whether the records' own boxes are scored or give the areas. Keypoints that lead replace them."""
        if self.params.iou_type == "bbox" or self.params.detection_area == "box":
            return self.leading != "keypoints"
        return self.leading == "bbox" and not self.keeps_areas

    def arrays(self, records: Records) -> Iterator[Columns]:
        """The records as arrays, in batches. Segmentations stay a list."""
        wanted = {
            "segmentation": self.scores_masks or self.measures_masks,
            "keypoints": "keypoints" in (self.params.iou_type, self.leading),
            "area": self.keeps_areas,
        }
        base = schema.Result if self.needs_boxes else schema.ResultWithUnusedBox
        kind = schema.extended(base, *(name for name in wanted if wanted[name]))
        start, first = None, 0
        if isinstance(records, JsonList) and not (self.measures_masks or wanted["keypoints"] or wanted["area"]):
            packed, start = workers.pack(records, self.scores_masks)
            first = len(packed["score"])
            yield self._as_arrays(packed, 0)
        if isinstance(records, tables.Table):
            batches = records.batches(kind, self.where)
        else:
            batches = sources.batches(records, kind, self.where, start, first)
        for batch in batches:
            yield self._as_arrays(batch, first)
            first += len(batch["score"])

    def _as_arrays(self, batch: Columns, first: int) -> Columns:
        params, boxes, areas = self.params, batch["bbox"], None
        if self.leading == "keypoints" and (params.iou_type == "bbox" or params.detection_area == "box"):
            boxes = list(map(stand_ins.extent, batch["keypoints"]))
        found: Columns = {name: record_ids(batch[name]) for name in ("image_id", "category_id")}
        found["score"], boxes = columns.number_array(batch["score"]), columns.row_array(boxes, 4)
        if self.scores_masks:
            found["segmentation"] = columns.segmentations(batch["segmentation"], self.where, first)
        if params.iou_type == "keypoints":
            found["keypoints"] = columns.row_array(
                batch["keypoints"], 3 * len(params.sigmas or params.geometry.default_sigmas or ())
            )
        given = columns.number_array(batch["area"]) if self.keeps_areas and params.detection_area is None else None
        if self.measures_masks or (self.leading == "segmentation" and params.detection_area == "box"):
            masks = columns.segmentations(batch["segmentation"], self.where, first)
            areas = stand_ins.measure_rles(masks, boxes := boxes.copy(), self.where, first)
        elif self.leading == "bbox" and params.iou_type != "bbox":
            # The box of a record that has its own area is not used, so it is not checked.
            used_boxes = boxes if given is None else np.where(np.isnan(given)[:, None], boxes, np.nan)
            areas = self._box_areas(used_boxes, first)
        if given is not None:
            areas = given if areas is None else np.where(np.isnan(given), areas, given)
        return found | {"bbox": boxes} | ({} if areas is None else {"area": areas})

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
    found = {}
    for name in list(batches[0]):
        parts = [batch.pop(name) for batch in batches]
        found[name] = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return found

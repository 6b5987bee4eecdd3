"""Turns each form of results into `Detections`, by the rules of pycocotools' `loadRes`."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import ArrayLike, Detections, as_array, on_device_of
from gpucoco.data.dataset import CocoObject, Dataset
from gpucoco.data.ids import LabelMap, record_ids
from gpucoco.errors import InvalidAnnotation, option
from gpucoco.io import (
    BoxTable,
    arrow_tables,
    class_numbers,
    columns,
    derived_boxes,
    flat_tables,
    image_objects,
    json_workers,
    schema,
    sources,
)
from gpucoco.io.columns import Columns
from gpucoco.io.json_chunks import JsonList
from gpucoco.io.numbering import check_same_numbering, is_ultralytics_record, names_images_by_file, resolve_stems
from gpucoco.params import Params
from gpucoco.profiling import stage
from gpucoco.protocols import PROTOCOLS

ResultsSource: TypeAlias = (
    Detections
    | ArrayLike
    | arrow_tables.ArrowTable
    | Iterable[Mapping[str, Any]]
    | Mapping[str, Any]
    | BoxTable
    | CocoObject
    | str
    | os.PathLike[str]
    | bytes
)
_Records = JsonList | list[Any] | arrow_tables.Table


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _RecordDetections(Detections):
    """Detections that were records, with what their form says of their origin."""

    is_ultralytics: bool
    is_file: bool


def read_results(
    results: ResultsSource,
    params: Params,
    dataset: Dataset | None,
    *,
    label_map: LabelMap | None,
    strict: bool,
    image_ids: Any = None,
) -> Detections:
    """`as_detections` for an evaluator, which refuses or settles what would mislead as `loadRes` takes it."""
    if isinstance(results, Detections):
        return results
    if image_objects.holds_objects(results):
        return image_objects.as_batch(
            Detections, results, image_ids, params.geometry.column, dataset, label_map is None
        )
    detections = as_detections(results, params, dataset, label_map)
    has_rows = len(detections.scores) if detections.valid is None else np.any(detections.valid)  # type: ignore[arg-type]
    if not has_rows:
        return detections
    params.geometry.check_results(detections, strict)
    if dataset is None or label_map is not None:
        return detections
    if getattr(detections, "has_class_indices", False):
        class_numbers.check_indices(detections, dataset)
    elif isinstance(detections, _RecordDetections) and (
        detections.is_ultralytics or (detections.is_file and dataset._yolo)
    ):
        detections.category_ids = class_numbers.settled_classes(
            detections, dataset, is_ultralytics=detections.is_ultralytics
        )
    return detections


def as_detections(
    results: ResultsSource, params: Params, dataset: Dataset | None, label_map: LabelMap | None = None
) -> Detections:
    """Reads `Detections`, an [N, 7] array, a table, records, or a path or bytes of JSON, JSON Lines or Parquet.

    Records may be wrapped as a dataset's annotations, or be those of a COCO object. A path may also be a folder of
    YOLO, DOTA or Pascal VOC text files.
    """
    if isinstance(results, Detections):
        return results
    if flat_tables.is_hugging_face(results):
        raise InvalidAnnotation("results: a Hugging Face dataset is read only as ground truth. Pass its to_pandas()")
    if (hasattr(results, "shape") or hasattr(results, "__dlpack__")) and not (
        isinstance(results, memoryview) or arrow_tables.is_table(results)
    ):
        return _from_array(as_array(results, "results"))
    if dataset is None or dataset._before_drops is None:
        return _from_records(results, params, dataset, label_map)
    return _without_dropped_images(
        _from_records(results, params, dataset._before_drops, label_map), dataset, dataset._before_drops
    )


def _without_dropped_images(detections: Detections, dataset: Dataset, whole: Dataset) -> Detections:
    """The rows on images that a protocol's loader has dropped become padding, so the others keep their numbers."""
    ids = np.array(detections.image_ids, object)
    positions = whole.images.find(ids)
    ids[positions >= 0] = whole.images.array[positions[positions >= 0]]
    is_kept = np.array([id in dataset.images.positions for id in whole.image_ids] + [True])[positions]
    if not is_kept.any():
        nothing = np.empty(0, np.int64)
        return Detections(image_ids=nothing, category_ids=nothing, scores=nothing, source=detections.source)
    ids[~is_kept] = ids[is_kept.argmax()]
    detections.image_ids = ids
    detections.valid = is_kept if detections.valid is None else is_kept & np.asarray(detections.valid)
    return detections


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
def _from_records(source: Any, params: Params, dataset: Dataset | None, label_map: LabelMap | None) -> Detections:
    table_name = None
    if flat := flat_tables.as_results(source, dataset, label_map):
        source, table_name = flat
    if os.path.isdir(sources.path_of(source)):
        from gpucoco.io import result_folders

        return result_folders.read_results(source, params, dataset)
    is_coco_object = isinstance(getattr(source, "dataset", None), Mapping)
    source = {"annotations": [], **source.dataset} if is_coco_object else source
    with sources.opened(source, "results") as (content, name):
        records, where = _records(content, table_name or name, dataset)
        first = _first_record(records, where)
        corner_field = "poly" if columns.is_given(first.get("poly")) and first.get("corners") is None else "corners"
        deciding = derived_boxes.deciding_field(first | {"corners": first.get(corner_field)}, where) or "bbox"
        image_field = "file_name" if dataset and names_images_by_file(first, dataset) else "image_id"
        has_corners = columns.is_given(first.get(corner_field))
        pose = dataset._yolo["pose"] if dataset and dataset._yolo else None
        points = first.get("keypoints", ())
        has_pairs = pose is not None and columns.is_given(points) and pose == (len(points) / 2, 2)
        reader = _Reader(where, params, deciding, image_field, corner_field, has_corners, has_pairs, is_coco_object)
        fields = _joined(list(reader.batches(records)))
    _check_scored_field(fields, first | {"corners": first.get(corner_field)}, params.geometry.record_field, where)
    is_ultralytics = is_ultralytics_record(first) and np.array_equal(fields["score"], fields["score"].round(5))
    if is_ultralytics and dataset and dataset._ids_are_stems and any("/" in str(id) for id in dataset.image_ids):
        raise InvalidAnnotation(
            f"{where}: it names images without their folders, but stems repeat in {dataset.source}. Give what "
            "Ultralytics writes with save_txt=True and save_conf=True"
        )
    if dataset:
        fields["image_id"] = resolve_stems(fields["image_id"], dataset, are_files=image_field == "file_name")
    return _RecordDetections(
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
        is_ultralytics=is_ultralytics,
        is_file=isinstance(content, sources.Input),
    )


def _check_scored_field(fields: Columns, first: Mapping[str, Any], name: str, where: str) -> None:
    """Refuses results that all lack what is scored, which would otherwise pass for numbers that are not finite."""
    column = fields.get(name)
    if first.get(name) is None and isinstance(column, np.ndarray) and len(column) and np.isnan(column).all():
        raise InvalidAnnotation(
            f"{where}: record 0: {name} is missing, as in every record. Give it under that name, or choose the "
            f"{option('iou_type')} of what the results have"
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
    if isinstance(records, JsonList):  # The first cut spares a whole chunk, unless it is a wrong guess.
        tidy = next(records.decode(schema.FirstResult, records.start, records.cut_after(records.start + 1)), None)
        records = tidy[1] if tidy else records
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
        has_corners: Whether the first record has that field. Boxes are then read with their corners.
        has_pairs: Whether keypoints have no visibility, as Ultralytics writes them for a kpt_shape of [J, 2].
        keeps_areas: Whether a record's own area comes first. Those of a COCO object have been through `loadRes`.
    """

    def __init__(
        self,
        where: str,
        params: Params,
        deciding: str,
        image_field: str,
        corner_field: str,
        has_corners: bool,
        has_pairs: bool,
        keeps_areas: bool,
    ) -> None:
        self.where = where
        self.params = params
        self.deciding = deciding
        self.image_field = image_field
        self.corner_field = corner_field
        self.has_pairs = has_pairs
        self.keeps_areas = keeps_areas
        self.protocol = PROTOCOLS[params.protocol or "coco"]
        self.scored = params.geometry.record_field
        self.uses_corners = "corners" in (deciding, self.scored)
        self.reads_corners = self.uses_corners or (has_corners and self.scored == "bbox")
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
        if self.deciding == "keypoints":
            further.add("keypoints")
        if self.reads_corners:
            further.add("corners")
        if self.keeps_areas:
            further.add("area")
        further = {self.corner_field if name == "corners" else name for name in further}
        base = schema.ResultOnFile if self.image_field == "file_name" else schema.Result
        kind = schema.extended(base, *sorted(further, reverse=True))
        if not self.uses_boxes or self.deciding == "keypoints":  # Keypoints that decide replace the records' boxes.
            kind = schema.lenient(kind, "bbox")
        if self.reads_corners and not self.uses_corners:
            kind = schema.lenient(kind, self.corner_field)
        return kind, further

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
            batch["bbox"] = derived_boxes.extents(batch["keypoints"])
        boxes = columns.row_array(batch["bbox"], 4)
        if self.scores_masks:
            fields["segmentation"] = columns.segmentations(batch["segmentation"], self.where, first)
        if self.protocol.pose_parts:
            fields["keypoints"] = columns.joined_poses(batch, self.protocol.pose_parts)
        elif self.scored == "keypoints":
            joints = len(params.sigmas or params.geometry.default_sigmas or ())
            points = columns.row_array(batch["keypoints"], (2 if self.has_pairs else 3) * joints)
            fields["keypoints"] = np.insert(points, range(2, 2 * joints + 1, 2), 2, 1) if self.has_pairs else points

        areas = None
        given = columns.number_array(batch["area"]) if self.keeps_areas and params.detection_area is None else None
        if self.corner_field in batch:
            fields["corners"] = columns.row_array(batch[self.corner_field], 8)
        if self.uses_corners:
            enclosing, polygon_areas = derived_boxes.measure_corners(fields["corners"])
            boxes = np.where(np.isnan(boxes).all(axis=1, keepdims=True), enclosing, boxes)
            areas = polygon_areas if params.detection_area is None else None
        if self.measures_masks or (self.deciding == "segmentation" and self.uses_boxes):
            masks = columns.segmentations(batch["segmentation"], self.where, first)
            boxes = boxes.copy()
            areas = derived_boxes.measure_rles(masks, boxes, self.where, first)
        elif (
            (self.deciding == "bbox" or takes_extent)
            and self.scored not in ("bbox", "corners")
            and params.detection_area != "mask"
        ):
            # The box of a record that has its own area is not used, so it is not checked.
            used_boxes = boxes if given is None else np.where(np.isnan(given)[:, None], boxes, np.nan)
            areas = self._box_areas(used_boxes, first)
        if given is not None:
            areas = given if areas is None else np.where(np.isnan(given), areas, given)
        return fields | {"bbox": boxes} | ({} if areas is None else {"area": areas})

    def _box_areas(self, boxes: NDArray[np.float64], first: int) -> NDArray[np.float64]:
        """NaN for a record without a sound box, which then takes its area from the geometry that is scored."""
        with np.errstate(all="ignore"):
            areas = boxes[:, 2] * boxes[:, 3]
            is_bad = ~np.isfinite(boxes[:, 0] + boxes[:, 1] + areas)
        if self.uses_boxes and (is_given := is_bad & ~np.isnan(boxes).all(axis=1)).any():
            row = int(is_given.argmax())
            raise InvalidAnnotation(f"{self.where}: record {first + row}: bbox is not four finite numbers")
        return np.where(is_bad, np.nan, areas)


def _joined(batches: list[Columns]) -> Columns:
    if len(batches) == 1:
        return batches[0]
    fields = {}
    for name in list(batches[0]):
        parts = [batch.pop(name) for batch in batches]
        fields[name] = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return fields

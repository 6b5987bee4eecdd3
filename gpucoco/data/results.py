"""Turns each form of results into `Detections`, by the rules of pycocotools' `loadRes`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data import columns, schema, sources, tables, workers
from gpucoco.data.batches import Detections, as_array
from gpucoco.data.columns import Columns
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import record_ids
from gpucoco.data.numbering import check_same_numbering
from gpucoco.data.pieces import BOX_ROW, JsonList
from gpucoco.errors import InvalidAnnotation
from gpucoco.params import COCO_SIGMAS, Params
from gpucoco.profiling import stage

_BOX_ROW = np.dtype([("image_id", np.int64), ("category_id", np.int64), ("score", np.float64), ("bbox", np.float64, 4)])
assert _BOX_ROW.itemsize == BOX_ROW.size
Records = JsonList | list[Any] | tables.Table


def as_detections(results: Any, params: Params, dataset: Dataset | None) -> Detections:
    """From `Detections`, an [N, 7] array, a table, records, or a path or bytes of JSON or Parquet.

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
    with np.errstate(all="ignore"):  # the intake names the record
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
        leading = _leading_geometry(records, where)
        masks_scored = params.iou_type in ("segm", "boundary")
        wanted = {
            "segmentation": masks_scored or params.detection_area == "mask" or leading == "segmentation",
            "keypoints": params.iou_type == "keypoints" or leading == "keypoints",
            "area": is_coco_object,  # such records have been through loadRes, or were given areas by hand
        }
        kind = schema.extended(schema.Result, *(name for name in wanted if wanted[name]))
        found = _joined(list(_arrays(records, kind, where, leading, params)))

    boxes, masks, areas = found["bbox"], found.get("segmentation"), None
    if leading == "bbox" and params.iou_type != "bbox":
        with np.errstate(all="ignore"):  # the intake names the record
            areas = boxes[:, 2] * boxes[:, 3]
    if leading == "bbox" and masks_scored and masks is not None:
        _outline_boxes(masks, boxes)
    if is_coco_object:
        areas = found["area"] if areas is None else np.where(np.isnan(found["area"]), areas, found["area"])
    return Detections(
        image_ids=found["image_id"],
        category_ids=found["category_id"],
        scores=found["score"],
        boxes=None if leading == "segmentation" and masks_scored else boxes,
        box_format="xywh",
        areas=areas,
        masks=masks,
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
        is_list = content.opening == b"["
        content = JsonList(content.text, content.start) if is_list else content.document(schema.Document)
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
    if not np.isnan(columns.row_array(first["bbox"], 4)).all():
        return "bbox"
    if any(columns.segmentations(first["segmentation"], where)):
        return "segmentation"
    return "keypoints" if any(columns.segmentations(list(first["keypoints"]), where)) else "bbox"


def _arrays(records: Records, kind: type[schema.Record], where: str, leading: str, params: Params) -> Iterator[Columns]:
    """The records as arrays, in batches. Segmentations stay a list."""
    start, first = None, 0
    if isinstance(records, JsonList) and kind is schema.Result:
        packed, start = workers.pack_boxes(records)
        rows = np.frombuffer(packed, _BOX_ROW)
        first = len(rows)
        yield {name: rows[name] for name in kind.__struct_fields__}
    if isinstance(records, tables.Table):
        batches = records.batches(kind, where)
    else:
        batches = sources.batches(records, kind, where, start, first)
    for batch in batches:
        if leading == "keypoints" and (params.iou_type == "bbox" or params.detection_area == "box"):
            batch["bbox"] = list(map(_extent, batch["keypoints"]))
        convert: dict[str, Callable[[Any], Any]] = {
            "image_id": record_ids,
            "category_id": record_ids,
            "score": columns.number_array,
            "area": columns.number_array,
            "bbox": functools.partial(columns.row_array, width=4),
            "keypoints": functools.partial(columns.row_array, width=3 * len(params.sigmas or COCO_SIGMAS)),
            "segmentation": functools.partial(columns.segmentations, where=where, first=first),
        }
        yield {name: convert[name](values) for name, values in batch.items()}
        first += len(batch["score"])


def _joined(batches: list[Columns]) -> Columns:
    if len(batches) == 1:
        return batches[0]
    found = {}
    for name in list(batches[0]):
        parts = [batch.pop(name) for batch in batches]
        found[name] = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]
    return found


def _extent(points: Sequence[float] | None) -> schema.Box | None:
    """The box around all the points, labelled or not."""
    if points is None or not len(points) or len(points) % 3 or math.isnan(sum(points[0::3]) + sum(points[1::3])):
        return None
    left, right, top, bottom = (float(end(points[axis::3])) for axis in (0, 1) for end in (min, max))
    return left, top, right - left, bottom - top


def _outline_boxes(masks: list[Any], boxes: NDArray[np.float64]) -> None:
    """A result that has a box and no mask is scored as the box's polygon."""
    for row in [row for row, mask in enumerate(masks) if mask is None]:
        left, top, width, height = boxes[row].tolist()
        right, bottom = left + width, top + height
        if math.isfinite(right + bottom):
            masks[row] = [[left, top, left, bottom, right, bottom, right, top]]

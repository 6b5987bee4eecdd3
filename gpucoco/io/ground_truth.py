"""Reads a COCO or LVIS annotation file into a `Dataset`, and later the fields that it keeps as they were given."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import ALL_AREAS_ZERO, Dataset, PosePart
from gpucoco.data.ids import Ids, record_ids
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.io import columns, derived_boxes, flat_tables, schema, sources
from gpucoco.io.columns import UNREADABLE, Columns, number_array, texts
from gpucoco.params import check_choice
from gpucoco.profiling import stage
from gpucoco.protocols import PROTOCOLS

_NOT_UTF8 = re.compile("[\ufffd\ud800-\udfff]")  # They stand for bytes that could not be decoded.


@stage("read ground truth")
def load(source: object, split: str | None, box_format: str | None, protocol: str | None) -> Dataset:
    check_choice("protocol", protocol, (*PROTOCOLS, None))
    if flat := flat_tables.as_ground_truth(source, split, box_format):
        return _doubted(_from_lists(*flat))
    path = sources.path_of(source)
    if not (split is box_format is None and path.endswith(".json") and os.path.isfile(path)):
        from gpucoco.io import formats  # The folders' readers take as long to load as a small file to score.

        if (dataset := formats.read_ground_truth(source, split, box_format, protocol)) is not None:
            return dataset
    with sources.opened(getattr(source, "dataset", source), "ground truth") as (content, name):
        dataset = _from_lists(content, name)
    if os.path.isfile(path):
        dataset._annotation_files = (os.path.abspath(path),)
    return _doubted(dataset)


def _doubted(dataset: Dataset) -> Dataset:
    for doubt in _doubts(dataset):
        warn(f"{dataset.source}: {doubt}")
    return dataset


def image_field(dataset: Dataset, name: str) -> list[Any]:
    records = sources.as_objects(dataset._given_images, dataset.source)
    ids = columns.from_objects(records, schema.Identified, dataset.source)["id"]
    values: list[Any] = [None] * len(dataset.images)
    for position, record in zip(dataset.images.find(record_ids(ids)).tolist(), records, strict=True):
        values[position] = record.get(name, values[position])
    return values


def keypoints(dataset: Dataset) -> list[Sequence[float] | None]:
    where = f"{dataset.source}: annotations"
    given = sources.each_as_objects(dataset._given_keypoints, where)
    lists = columns.coerce(lambda _: given, schema.extended(schema.Record, "keypoints"), where)["keypoints"]
    unlabelled = next(([0.0] * len(points) for points in lists if points), None)
    return [
        _without_gaps(points) if points else unlabelled if count <= 0 else None
        for points, count in zip(lists, dataset.num_keypoints.tolist(), strict=True)
    ]


def poses(dataset: Dataset, parts: Sequence[PosePart]) -> NDArray[np.float64]:
    where = f"{dataset.source}: annotations"
    absent = [None] * len(dataset.image)
    further = schema.extended(schema.Record, *(part.field for part in parts if part.field != "keypoints"))
    fields = columns.coerce(
        lambda name: sources.each_as_objects(dataset._given_parts.get(name, absent), where), further, where
    )
    return columns.joined_poses(fields | {"keypoints": dataset.keypoints}, parts)


def segmentations(given: Sequence[Any], where: str) -> list[Any]:
    values = columns.segmentations(sources.each_as_objects(given, where), where)
    return [
        value if type(source) is msgspec.Raw and type(value) is not dict else columns.as_json(value)
        for source, value in zip(given, values, strict=True)
    ]


def _boxes(annotations: Columns, where: str, unreadable: list[tuple[str, str]]) -> NDArray[np.float64]:
    boxes = columns.row_array(annotations["bbox"], 4)
    if np.isnan(boxes[:, 0]).any() and "bbox" not in dict(unreadable):
        pairs = zip(annotations["segmentation"], np.isnan(boxes[:, 0]).tolist(), strict=True)
        masks = [mask if absent else None for mask, absent in pairs]
        try:
            derived_boxes.measure_rles(segmentations(masks, where), boxes, where)
        except InvalidAnnotation as error:
            unreadable.append(("bbox", str(error)))
    return boxes


def _without_gaps(points: list[float]) -> list[float]:
    """A point that is not labelled may have null or NaN for its coordinates, which are never read."""
    if not math.isnan(sum(points)) or len(points) % 3:
        return points
    return [number if points[position // 3 * 3 + 2] != 0 else 0.0 for position, number in enumerate(points)]


def _lists(content: Any, name: str) -> Mapping[str, Any]:
    if isinstance(content, sources.Input) and content.opening == b"{" and not content.has_record_lines():
        content = content.document(schema.AnnotationFile, schema.Document)
    if isinstance(content, sources.Input | list):
        raise InvalidAnnotation(
            f"{name}: it is a list, a table or JSON Lines, as results are; ground truth is one JSON object with "
            "images, categories and annotations. Give the ground truth first and the results second"
        )
    if not isinstance(content, Mapping):
        raise InvalidAnnotation(
            f"{name} is of type {type(content).__name__}; it must be a path, JSON bytes, a dict or a COCO object"
        )
    if content.get("images") is None and content.get("annotations") is None:
        if content.get("shapes") is not None:
            raise InvalidAnnotation(f"{name}: it is LabelMe's JSON for one image. Convert all to one COCO JSON file")
        raise InvalidAnnotation(f"{name}: images and annotations are missing; give a COCO or LVIS annotation file")
    return content


def _listing(given: Columns, where: str, identifying: Sequence[str]) -> tuple[Ids, Columns]:
    """The images or the categories, once each and in order. Entries that share an id must agree on `identifying`."""
    ids = record_ids(given["id"]).tolist()
    if float in set(map(type, ids)):
        for row, id in enumerate(ids):
            if isinstance(id, float) and not id.is_integer():
                raise InvalidAnnotation(f"{where}: record {row}: id is {id}; it must be an integer or text")
        ids = [int(id) if isinstance(id, float) else id for id in ids]
    if _NOT_UTF8.search("".join([id for id in ids if type(id) is str])):  # Distinct ids may have merged.
        raise InvalidAnnotation(f"{where}: an id has characters that are not UTF-8; save the file as UTF-8")
    last = dict(zip(ids, range(len(ids)), strict=True))
    for row, id in enumerate(ids if len(last) < len(ids) else ()):
        for name, values in given.items():
            earlier = values[row]
            later = values[last[id]]
            if later is None or later != later:
                values[last[id]] = earlier
            elif name in identifying and earlier not in (None, later) and earlier == earlier:
                raise InvalidAnnotation(
                    f"{where}: records {row} and {last[id]} both have id {id!r}, but {name} is {earlier!r} in one and "
                    f"{later!r} in the other. Give each an id of its own"
                )
    listed = Ids(last)
    rows = [last[id] for id in listed.values]
    return listed, {name: [values[row] for row in rows] for name, values in given.items()}


def _whole(numbers: Sequence[float | None], otherwise: int) -> NDArray[np.int64]:
    """Counts and sizes. Anything but a whole number from 0 up is taken for a placeholder."""
    array = number_array(numbers)
    return np.where((array >= 0) & (array == np.floor(array)), np.minimum(array, 2.0**53), otherwise).astype(np.int64)


def _flags(values: Sequence[float | None]) -> NDArray[np.bool_]:
    return np.asarray(np.abs(number_array(values)) > 0)


def _pairs(lists: Sequence[list[schema.RawId] | None], categories: Ids) -> NDArray[np.int32] | None:
    if all(ids is None for ids in lists):
        return None
    image = np.repeat(np.arange(len(lists), dtype=np.int32), [len(ids or ()) for ids in lists])
    category = categories.find(record_ids([id for ids in lists for id in ids or ()]))
    return np.stack([image, category], axis=1)[category >= 0]


def _labels(ids: list[schema.RawId | None]) -> NDArray[Any]:
    array = record_ids(ids)
    if array.dtype == object:
        array[array != array] = None
    return array


def _body_parts(content: Any, annotations: Columns, source: str) -> Columns:
    """COCO-WholeBody's further fields, if the first annotation has them."""
    if not annotations["foot_kpts"] or (first := annotations["foot_kpts"][0]) is None or first is schema.NULL:
        return {}
    lists = content.document(schema.Document) if isinstance(content, sources.Input) else content
    return sources.read_columns(lists["annotations"], schema.BodyParts, f"{source}: annotations")


def _from_lists(content: Any, source: str) -> Dataset:
    lists = _lists(content, source)
    unreadable: list[tuple[str, str]] = []

    def read(records: Any, kind: type[schema.Record], name: str) -> Columns:
        given = sources.read_columns(records, kind, f"{source}: {name}")
        unreadable.extend(given.pop(UNREADABLE, ()))
        return given

    annotations = read(
        [] if lists.get("annotations") is None else lists["annotations"], schema.Annotation, "annotations"
    )

    def listed(name: str, id_field: str) -> Any:
        """A list that is absent altogether is whatever the annotations name. Text is copied out of the file's."""
        if (records := lists.get(name)) is None:
            return [{"id": id} for id in dict.fromkeys(annotations[id_field])]
        return records.copy() if isinstance(records, msgspec.Raw) else sources.as_list(records, f"{source}: {name}")

    given_images = listed("images", "image_id")
    image = read(given_images, schema.Image, "images")
    images, image = _listing(image, f"{source}: images", ("file_name", "width", "height"))
    category = read(listed("categories", "category_id"), schema.Category, "categories")
    categories, category = _listing(category, f"{source}: categories", ("name",))
    boxes = _boxes(annotations, f"{source}: annotations", unreadable)
    areas = number_array(annotations["area"])
    if (areas == -1).all():  # Some tools write -1 for "not given".
        areas = np.full_like(areas, np.nan)
    corners = None
    if any(annotations["corners"]):
        corners = columns.row_array(annotations["corners"], 8)
        enclosing, polygon_areas = derived_boxes.measure_corners(corners)
        boxes = np.where(np.isnan(boxes).all(axis=1, keepdims=True), enclosing, boxes)
        areas = np.where(np.isnan(areas), polygon_areas, areas)
    return Dataset(
        source=source,
        images=images,
        image_sizes=np.stack([_whole(image[side], 0) for side in ("height", "width")], axis=1),
        file_names=texts(image["file_name"]),
        categories=categories,
        category_names=[name or str(id) for name, id in zip(texts(category["name"]), categories.values, strict=True)],
        frequencies=texts(category["frequency"]),
        negative_pairs=_pairs(image["neg_category_ids"], categories),
        incomplete_pairs=_pairs(image["not_exhaustive_category_ids"], categories),
        annotation_ids=_labels(annotations["id"]),
        image=images.find(record_ids(annotations["image_id"])),
        category=categories.find(record_ids(annotations["category_id"])),
        boxes=boxes,
        areas=areas,
        iscrowd=_flags(annotations["iscrowd"]),
        ignore=_flags(annotations["ignore"]),
        num_keypoints=_whole(annotations["num_keypoints"], -1),
        _given_images=given_images,
        _given_segmentations=annotations["segmentation"],
        _given_keypoints=annotations["keypoints"],
        corners=corners,
        is_oriented=corners is not None and not np.isnan(corners).any(),
        _given_parts=_body_parts(content, annotations, source),
        _unreadable=tuple((name, message.removeprefix(f"{source}: ")) for name, message in unreadable),
    )


def _doubts(dataset: Dataset) -> Iterator[str]:
    if left_out := np.count_nonzero((dataset.image < 0) | (dataset.category < 0)):
        yield f"{left_out} annotation(s) on an image or category that is not listed are left out"
    if len(dataset.areas) > 1 and not dataset.areas.any() and (dataset.boxes[:, 2:] > 0).all():
        yield ALL_AREAS_ZERO

"""What a `COCO` holds until its dicts are read: the annotations or results in the form that they came in."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import os
from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.compat import mask
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import sources
from gpucoco.io.results import as_detections
from gpucoco.params import Params

Record = dict[str, Any]
DICTS = ("dataset", "anns", "imgs", "cats", "imgToAnns", "catToImgs")


class WrongResults(InvalidAnnotation, AssertionError):
    """pycocotools asserts these conditions, and its callers catch that."""


def unread_source(coco: Any) -> Any:
    """A COCO object's source, for as long as nobody can have changed what it describes."""
    source = getattr(coco, "_source", None)
    return source if source and vars(coco).keys().isdisjoint(DICTS) else None


def unread_columns(coco: Any) -> Dataset | None:
    source = unread_source(coco)
    return source.columns if isinstance(source, AnnotationFile) else None


def _read_json(path: str | os.PathLike[str]) -> bytes:
    """The file as one JSON value in UTF-8, so JSON Lines become a list. It is read now, since it may be temporary."""
    with sources.opened(os.fsdecode(path), "file") as (content, name):
        if content.opening == sources.PARQUET:
            raise InvalidAnnotation(f"{name}: it is a Parquet file, which gpucoco.evaluate reads and COCO does not")
        if content.has_record_lines():
            lines = content.record_lines()
            return bytes(lines.piece(lines.start, lines.size))
        return bytes(content.text.read(content.start, content.text.size))


def _parse(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidAnnotation(f"{name}: not valid JSON: {error}") from None


class AnnotationFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._text = _read_json(path)

    @functools.cached_property
    def columns(self) -> Dataset | None:
        """None if the file cannot be scored as a whole: it may hold captions, or a fault on an image not selected."""
        try:
            dataset = Dataset.load(self._text)
        except InvalidAnnotation:
            return None
        dataset.source = self._name
        return None if dataset.unreadable else dataset

    def expand(self) -> Record:
        dataset = _parse(self._text, self._name)
        if not isinstance(dataset, dict):
            raise InvalidAnnotation(f"{self._name}: holds a {type(dataset).__name__}; for results, use loadRes")
        return dataset


def array_records(rows: NDArray[Any]) -> list[Record]:
    """The numbers keep their dtype, so a float32 box gets a float32 area."""
    return [
        {"image_id": int(image), "bbox": [x, y, width, height], "score": score, "category_id": int(category)}
        for image, x, y, width, height, score, category in rows
    ]


class Results:
    """What `loadRes` was given: a path, an [N, 7] array or a list of records."""

    def __init__(self, truth: Any, given: Any) -> None:
        self._truth, self._name = truth, "results"
        self._content: Any = given
        self._boxes: Detections | None = None
        if isinstance(given, np.ndarray):
            self._content = given.copy()
            self._boxes = self._read(Params(), None)
        elif isinstance(given, str | os.PathLike):
            self._name = os.fspath(given)
            self._content = _read_json(given)
            if self._content.startswith(b"["):
                with contextlib.suppress(InvalidAnnotation):  # captions, say, which load but cannot be scored
                    self._boxes = self._read(Params(), None)
            if self._boxes is None:
                parsed = _parse(self._content, self._name)
                is_one_line = isinstance(parsed, dict) and "image_id" in parsed
                self._content = [parsed] if is_one_line else parsed
        if self._boxes is not None:
            ids = self._boxes.image_ids
            self._check_images(set(ids[:1].tolist()).union(ids[1:][ids[1:] != ids[:-1]].tolist()))
        elif isinstance(self._content, list) and all(isinstance(r, dict) and "image_id" in r for r in self._content):
            self._content = list(self._content)
            self._check_images({record["image_id"] for record in self._content})
        else:
            raise WrongResults(f"{self._name}: results must be a list of dicts, each with an image_id")

    def _check_images(self, ids: set[Any]) -> None:
        columns = unread_columns(self._truth)
        if unlisted := ids.difference(columns.images.positions if columns else self._truth.imgs):
            raise WrongResults(
                f"Results do not correspond to current coco set: {self._name} has image_id {unlisted.pop()!r}, which "
                "the ground truth does not list. Check that both come from the same split"
            )

    def _read(self, params: Params, dataset: Dataset | None) -> Detections:
        detections = as_detections(self._content, params, dataset)
        detections.source = self._name
        return detections

    def detections(self, params: Params, dataset: Dataset) -> Detections | None:
        """None if only the dicts that `expand` makes have what is scored."""
        read = self._boxes
        if params.iou_type == "bbox":
            read = read or self._read(params, dataset)
            return read if read.masks is None else None
        if params.iou_type == "segm" and read and read.masks is not None:  # records without boxes were read whole
            return dataclasses.replace(read, boxes=None)
        return None if isinstance(self._content, np.ndarray) else self._read(params, dataset)

    def expand(self) -> Record:
        """The records gain their ids, areas and so on in place. The first one decides how, for all."""
        records, truth = self._content, self._truth.dataset
        if not isinstance(records, list):
            records = _parse(records, self._name) if isinstance(records, bytes) else array_records(records)
        dataset = {"info": copy.deepcopy(truth.get("info", {})), "images": list(truth["images"])}
        first = records[0] if records else {}
        if "caption" in first:
            captioned = {record["image_id"] for record in records}
            dataset["images"] = [image for image in dataset["images"] if image["id"] in captioned]
            complete = None
        else:
            dataset["categories"] = copy.deepcopy(truth["categories"])
            rules = {"bbox": _from_box, "segmentation": _from_mask, "keypoints": _from_keypoints}
            complete = next((rule for key, rule in rules.items() if _has(first, key)), None)
        for number, record in enumerate(records):
            try:
                if complete:
                    complete(record, self._truth)
            except (KeyError, TypeError, ValueError) as error:
                raise InvalidAnnotation(
                    f"{self._name}: record {number} does not have the geometry that the first has ({error!r})"
                ) from None
            record["id"] = number + 1
        return dataset | {"annotations": records}


def _has(record: Record, key: str) -> bool:
    value = record.get(key)
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _from_box(record: Record, truth: Any) -> None:
    left, top, width, height = record["bbox"]
    right, bottom = left + width, top + height
    record.setdefault("segmentation", [[left, top, left, bottom, right, bottom, right, top]])
    record.update(area=width * height, iscrowd=0)


def _from_mask(record: Record, truth: Any) -> None:
    rle = truth.annToRLE(record)
    record.update(area=mask.area(rle), iscrowd=0)
    if not _has(record, "bbox"):
        record["bbox"] = mask.toBbox(rle)


def _from_keypoints(record: Record, truth: Any) -> None:
    points = np.reshape(record["keypoints"], (-1, 3))[:, :2]
    corner = points.min(axis=0)
    width, height = points.max(axis=0) - corner
    record.update(area=width * height, bbox=[*corner, width, height])

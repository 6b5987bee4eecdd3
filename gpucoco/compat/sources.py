"""What a `COCO` holds until its dicts are read: the annotations or results in the form that they came in."""

import contextlib
import copy
import itertools
import json
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.atomic import cached_property
from gpucoco.compat import mask
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import sources
from gpucoco.io.columns import is_given
from gpucoco.io.derived_boxes import deciding_field
from gpucoco.io.results import as_detections
from gpucoco.params import Params

Record = dict[str, Any]
DICTS = ("dataset", "anns", "imgs", "cats", "imgToAnns", "catToImgs")
_READ_AHEAD = Params()  # `loadRes` does not know what will be scored, so it reads a file or an array by the defaults.


class WrongResults(InvalidAnnotation, AssertionError):
    """pycocotools asserts these conditions, and its callers catch that."""


def unread_source(coco: Any) -> Any:
    """A COCO object's source, for as long as nobody can have changed what it describes."""
    source = getattr(coco, "_source", None)
    return source if source and vars(coco).keys().isdisjoint(DICTS) else None


def unread_columns(coco: Any) -> Dataset | None:
    source = unread_source(coco)
    columns = source.columns if isinstance(source, AnnotationFile) else None
    if columns and coco._unquotes_ids and not columns.images.numeric:
        return None  # Only the dicts have the ids as numbers.
    return columns


def unquoted(id: Any) -> Any:
    """The integer that an id spells, or else the id."""
    return int(id) if isinstance(id, str) and re.fullmatch(r"-?[0-9]{1,100}", id) else id


def _read_json(path: str | os.PathLike[str]) -> bytes:
    """The file as one JSON value in UTF-8, so JSON Lines become a list. It is read now, since it may be temporary."""
    with sources.opened(os.fsdecode(path), "file") as (content, name):
        if content.opening == sources.PARQUET:
            raise InvalidAnnotation(f"{name}: it is a Parquet file, which gpucoco.evaluate reads and COCO does not")
        if content.has_record_lines():
            lines = content.record_lines()
            return bytes(lines.chunk(lines.start, lines.size))
        return bytes(content.text.read(content.start, content.text.size))


def _parse(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidAnnotation(f"{name}: not valid JSON: {error}") from None


class AnnotationFile:
    """The text of the file that a `COCO` was made from."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._text = _read_json(path)

    @cached_property
    def columns(self) -> Dataset | None:
        """None if the file cannot be scored as a whole: it may hold captions, or a fault on an image not selected."""
        try:
            dataset = Dataset.load(self._text)
        except InvalidAnnotation:
            return None
        dataset.source = self._name
        return None if dataset._unreadable else dataset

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

    def __init__(self, ground_truth: Any, given: Any) -> None:
        self._ground_truth = ground_truth
        self._name = "results"
        self._content: Any = given
        self._columns: Detections | None = None
        if isinstance(given, np.ndarray):
            self._content = given.copy()
            self._columns = self._read(_READ_AHEAD, None)
        elif isinstance(given, str | os.PathLike):
            self._name = os.fspath(given)
            self._content = _read_json(given)
            if self._content.startswith(b"["):
                with contextlib.suppress(InvalidAnnotation):  # Captions, say, load but cannot be scored.
                    self._columns = self._read(_READ_AHEAD, None)
            if self._columns is None:
                parsed = _parse(self._content, self._name)
                is_one_line = isinstance(parsed, dict) and "image_id" in parsed
                self._content = [parsed] if is_one_line else parsed
        if self._columns is not None:
            ids = np.asarray(self._columns.image_ids)
            self._check_images(set(ids[:1].tolist()).union(ids[1:][ids[1:] != ids[:-1]].tolist()))
            return
        is_list = isinstance(self._content, list) and all(issubclass(t, dict) for t in set(map(type, self._content)))
        if not is_list or None in (image_ids := set(map(dict.get, self._content, itertools.repeat("image_id")))):
            raise WrongResults(f"{self._name}: results must be a list of dicts, each with an image_id")
        self._content = list(self._content)
        self._check_images(image_ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.upgraded("Results", state))

    def is_empty(self) -> bool:
        return not len(self._content if self._columns is None else np.asarray(self._columns.scores))

    def _check_images(self, ids: set[Any]) -> None:
        columns = unread_columns(self._ground_truth)
        listed = columns.images.positions if columns else self._ground_truth.imgs
        unlisted = ids.difference(listed)
        if getattr(self._ground_truth, "_unquotes_ids", False):
            unlisted = set(map(unquoted, unlisted)).difference(listed)
        if unlisted:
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
        if self._columns is not None and params.geometry is _READ_AHEAD.geometry:
            return self._columns
        return None if isinstance(self._content, np.ndarray) else self._read(params, dataset)

    def expand(self) -> Record:
        """The records gain their ids, areas and so on in place. The first one decides how, for all."""
        records = self._content
        ground_truth = self._ground_truth.dataset
        if not isinstance(records, list):
            records = _parse(records, self._name) if isinstance(records, bytes) else array_records(records)
        dataset = {"info": copy.deepcopy(ground_truth.get("info", {})), "images": list(ground_truth["images"])}
        first = records[0] if records else {}
        if "caption" in first:
            captioned = {record["image_id"] for record in records}
            dataset["images"] = [image for image in dataset["images"] if image["id"] in captioned]
            complete = None
        else:
            dataset["categories"] = copy.deepcopy(ground_truth["categories"])
            complete = _COMPLETIONS.get(deciding_field(first, self._name) or "")
        for number, record in enumerate(records):
            try:
                if complete:
                    complete(record, self._ground_truth)
            except (KeyError, TypeError, ValueError) as error:
                raise InvalidAnnotation(
                    f"{self._name}: record {number} does not have the geometry that the first has ({error!r})"
                ) from None
            record["id"] = number + 1
        return dataset | {"annotations": records}


def _from_box(record: Record, ground_truth: Any) -> None:
    left, top, width, height = record["bbox"]
    right = left + width
    bottom = top + height
    record.setdefault("segmentation", [[left, top, left, bottom, right, bottom, right, top]])
    record.update(area=width * height, iscrowd=0)


def _from_mask(record: Record, ground_truth: Any) -> None:
    rle = ground_truth.annToRLE(record)
    record.update(area=mask.area(rle), iscrowd=0)
    if not is_given(record.get("bbox")):
        record["bbox"] = mask.toBbox(rle)


def _from_keypoints(record: Record, ground_truth: Any) -> None:
    points = np.reshape(record["keypoints"], (-1, 3))[:, :2]
    corner = points.min(axis=0)
    width, height = points.max(axis=0) - corner
    record.update(area=width * height, bbox=[*corner, width, height])


_COMPLETIONS = {"bbox": _from_box, "segmentation": _from_mask, "keypoints": _from_keypoints}

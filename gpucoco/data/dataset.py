"""Ground truth that is known up front."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.data import columns, schema, sources, stand_ins
from gpucoco.data.columns import UNREADABLE, Columns, number_array, texts
from gpucoco.data.ids import Id, Ids, record_ids
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.params import Params
from gpucoco.profiling import stage

ALL_AREAS_ZERO = (
    "every annotation has area 0, which is scored as given, as pycocotools scores it. If 0 is a placeholder, remove "
    "the field, and areas are taken from the geometry"
)
_NOT_UTF8 = re.compile("[\ufffd\ud800-\udfff]")  # what stands in for bytes that could not be decoded


@pickling.public()
@dataclass(eq=False, repr=False)
class Dataset:
    """A COCO or LVIS annotation file, as columns. Make one with `Dataset.load`, and do not change it afterwards.

    Images and categories are in ascending order of id; annotations are in the file's order.
    """

    source: str
    images: Ids
    image_sizes: NDArray[np.int64]  # [I, 2] height and width, 0 if not given
    file_names: Sequence[str | None]
    categories: Ids
    category_names: Sequence[str]

    # The LVIS fields. Pairs are [n, 2] image and category positions.
    frequencies: Sequence[str | None]
    negative_pairs: NDArray[np.int32] | None
    incomplete_pairs: NDArray[np.int32] | None

    # One row per annotation.
    annotation_ids: NDArray[Any]  # int64, or objects with None for a missing id
    image: NDArray[np.int32]  # position in `images`, -1 if not listed there
    category: NDArray[np.int32]  # position in `categories`, -1 if not listed there
    boxes: NDArray[np.float64]  # [G, 4] xywh, NaN if not given
    areas: NDArray[np.float64]  # NaN if not given
    iscrowd: NDArray[np.bool_]
    ignore: NDArray[np.bool_]
    num_keypoints: NDArray[np.int64]  # -1 if not given

    # What most runs never read stays as it was given, JSON text or the caller's objects, until it is asked for.
    given_images: Any
    given_segmentations: Sequence[Any]
    given_keypoints: Sequence[Any]

    cache: dict[Any, Any] = field(default_factory=dict)  # what evaluators derive from the dataset and can share

    # (field, error message without the source) for bad values in fields that only some evaluations use. The columns
    # hold them as absent.
    unreadable: tuple[tuple[str, str], ...] = ()

    @staticmethod
    @stage("read ground truth")
    def load(source: Any) -> "Dataset":
        """Read a path, JSON bytes, a dict, or a pycocotools-like COCO object. A `Dataset` is returned as it is."""
        if isinstance(source, Dataset):
            return source
        with sources.opened(getattr(source, "dataset", source), "ground truth") as (content, name):
            dataset = _from_lists(_lists(content, name), name)
        for doubt in _doubts(dataset):
            warn(f"{name}: {doubt}")
        return dataset

    def check_fields(self, params: Params) -> None:
        """Refuses a bad value in any field that an evaluation with these resolved parameters uses."""
        if not self.unreadable:
            return
        is_lvis = params.protocol == "lvis"
        draws_masks = params.iou_type in ("segm", "boundary") or params.detection_area == "mask"
        is_used = {
            "bbox": params.iou_type in ("bbox", "keypoints"),
            "num_keypoints": params.iou_type == "keypoints",
            "ignore": params.honor_ignore or is_lvis,
            "width": draws_masks,
            "height": draws_masks,
            "neg_category_ids": is_lvis,
            "not_exhaustive_category_ids": is_lvis,
            "frequency": is_lvis,
        }
        for name, message in self.unreadable:
            if is_used.get(name):
                raise InvalidAnnotation(f"{self.source}: {message}")

    @property
    def image_ids(self) -> tuple[Id, ...]:
        return self.images.values

    @property
    def category_ids(self) -> tuple[Id, ...]:
        return self.categories.values

    def image_field(self, name: str) -> list[Any]:
        """Any field of the image records, such as "license": one value per image of `images`, None where absent."""
        records = sources.as_objects(self.given_images, self.source)
        ids = columns.from_objects(records, schema.Identified, self.source)["id"]
        values: list[Any] = [None] * len(self.images)
        for position, record in zip(self.images.find(record_ids(ids)).tolist(), records, strict=True):
            values[position] = record.get(name, values[position])
        return values

    @functools.cached_property
    def segmentations(self) -> list[Any]:
        """Per annotation: polygons, an RLE or None."""
        return _segmentations(self.given_segmentations, f"{self.source}: annotations")

    @functools.cached_property
    def keypoints(self) -> list[Sequence[float] | None]:
        """Per annotation: x, y and visibility of each point. An object that has none, and claims none, gets zeros."""
        where = f"{self.source}: annotations"
        given = sources.each_as_objects(self.given_keypoints, where)
        lists = columns.coerce(lambda _: given, schema.extended(schema.Record, "keypoints"), where)["keypoints"]
        unlabelled = next(([0.0] * len(points) for points in lists if points), None)
        return [
            _without_gaps(points) if points else unlabelled if count <= 0 else None
            for points, count in zip(lists, self.num_keypoints.tolist(), strict=True)
        ]

    @functools.cached_property
    def protocol(self) -> str:
        """ "lvis" if the images and categories have LVIS' fields, otherwise "coco"."""
        if self.negative_pairs is not None:
            return "lvis" if any(self.frequencies) else "coco"
        # An LVIS file whose neg_category_ids are all malformed must be refused, and not scored by COCO's rules.
        is_malformed = "neg_category_ids" in dict(self.unreadable) and {"r", "c", "f"} & set(self.frequencies)
        return "lvis" if is_malformed else "coco"

    def __repr__(self) -> str:
        counts = f"{len(self.images)} images, {len(self.categories)} categories, {len(self.image)} annotations"
        return f"Dataset({self.source!r}: {counts})"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "cache"}
        return pickling.versioned(state | {"images": self.image_ids, "categories": self.category_ids})

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = pickling.pop_version(state)
        for name in ("images", "categories"):
            state[name] = Ids(state[name] if version else state[name].values)
        Dataset.__init__(self, **state)


def _segmentations(given: Sequence[Any], where: str) -> list[Any]:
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
            stand_ins.measure_rles(_segmentations(masks, where), boxes, where)
        except InvalidAnnotation as error:
            unreadable.append(("bbox", str(error)))
    return boxes


def _without_gaps(points: list[float]) -> list[float]:
    """A point that is not labelled may have null or NaN for its coordinates, which are never read."""
    if not math.isnan(sum(points)) or len(points) % 3:
        return points
    return [number if points[place // 3 * 3 + 2] != 0 else 0.0 for place, number in enumerate(points)]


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
        raise InvalidAnnotation(f"{name}: images and annotations are missing; give a COCO or LVIS annotation file")
    return content


def _listing(given: Columns, where: str, telling: Sequence[str]) -> tuple[Ids, Columns]:
    """The images or the categories, once each and in order. Entries that share an id must agree on `telling`."""
    ids = record_ids(given["id"]).tolist()
    if float in set(map(type, ids)):
        for row, id in enumerate(ids):
            if isinstance(id, float) and not id.is_integer():
                raise InvalidAnnotation(f"{where}: record {row}: id is {id}; it must be an integer or text")
        ids = [int(id) if isinstance(id, float) else id for id in ids]
    if _NOT_UTF8.search("".join([id for id in ids if type(id) is str])):  # distinct ids may have merged
        raise InvalidAnnotation(f"{where}: an id has characters that are not UTF-8; save the file as UTF-8")
    last = dict(zip(ids, range(len(ids)), strict=True))
    for row, id in enumerate(ids if len(last) < len(ids) else ()):
        for name, values in given.items():
            earlier, later = values[row], values[last[id]]
            if later is None or later != later:
                values[last[id]] = earlier
            elif name in telling and earlier not in (None, later) and earlier == earlier:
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


def _from_lists(lists: Mapping[str, Any], source: str) -> Dataset:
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
        areas=np.full_like(areas, np.nan) if (areas == -1).all() else areas,  # a placeholder
        iscrowd=_flags(annotations["iscrowd"]),
        ignore=_flags(annotations["ignore"]),
        num_keypoints=_whole(annotations["num_keypoints"], -1),
        given_images=given_images,
        given_segmentations=annotations["segmentation"],
        given_keypoints=annotations["keypoints"],
        unreadable=tuple((name, message.removeprefix(f"{source}: ")) for name, message in unreadable),
    )


def _doubts(dataset: Dataset) -> Iterator[str]:
    if left_out := np.count_nonzero((dataset.image < 0) | (dataset.category < 0)):
        yield f"{left_out} annotation(s) on an image or category that is not listed are left out"
    if len(dataset.areas) > 1 and not dataset.areas.any() and (dataset.boxes[:, 2:] > 0).all():
        yield ALL_AREAS_ZERO

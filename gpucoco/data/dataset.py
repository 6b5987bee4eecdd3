"""Ground truth that is known up front."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data import schema
from gpucoco.data.ids import Id, Ids, id_array, plain_id
from gpucoco.errors import EvalWarning
from gpucoco.profiling import stage


@dataclass(eq=False, repr=False)
class Dataset:
    """A COCO or LVIS annotation file, as columns. Make one with `Dataset.load`, and do not change it afterwards.

    Images and categories are in ascending order of id; annotations are in the file's order.
    """

    source: str
    images: Ids
    image_sizes: NDArray[np.int64]  # [I, 2] height and width, 0 if not given
    file_names: Sequence[str | None]
    image_records: Any  # the "images" list as given: JSON text or Python objects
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
    segmentations: Sequence[Any]  # polygons, an RLE or None
    keypoints: Sequence[Sequence[float] | None]

    cache: dict[Any, Any] = field(default_factory=dict)  # what evaluators derive from the dataset and can share

    @staticmethod
    @stage("read ground truth")
    def load(source: Any) -> Dataset:
        """Read a path, JSON bytes, a dict, or a pycocotools-like COCO object. A `Dataset` is returned as it is."""
        if isinstance(source, Dataset):
            return source
        source = getattr(source, "dataset", source)
        truth, name = schema.decode(source, schema.GroundTruth, "ground truth")
        if isinstance(source, Mapping):
            images = source["images"]
        else:
            images = bytes(schema.decode(source, schema.ImageList, name)[0].images)
        dataset = _from_records(truth, name, images)
        if left_out := np.count_nonzero((dataset.image < 0) | (dataset.category < 0)):
            warnings.warn(
                f"{dataset.source}: {left_out} annotation(s) on an image or category that is not listed are left out",
                EvalWarning,
                stacklevel=3,
            )
        return dataset

    @property
    def image_ids(self) -> tuple[Id, ...]:
        return self.images.values

    @property
    def category_ids(self) -> tuple[Id, ...]:
        return self.categories.values

    def image_field(self, name: str) -> list[Any]:
        """Any field of the image records, such as "license": one value per image of `images`, None where absent."""
        records, _ = schema.decode(self.image_records, list[dict[str, Any]], self.source)
        values = {plain_id(record["id"]): record.get(name) for record in records}
        return [values[id] for id in self.image_ids]

    @functools.cached_property
    def protocol(self) -> str:
        """ "lvis" if the images and categories have LVIS' fields, otherwise "coco"."""
        return "lvis" if self.negative_pairs is not None and any(self.frequencies) else "coco"

    def __repr__(self) -> str:
        counts = f"{len(self.images)} images, {len(self.categories)} categories, {len(self.image)} annotations"
        return f"Dataset({self.source!r}: {counts})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cache": {}}


def _from_records(truth: schema.GroundTruth, source: str, given_images: Any) -> Dataset:
    image_records = {plain_id(image.id): image for image in truth.images}
    category_records = {plain_id(category.id): category for category in truth.categories}
    images, categories = Ids(image_records), Ids(category_records)
    image_list = [image_records[id] for id in images.values]
    category_list = [category_records[id] for id in categories.values]
    annotations = truth.annotations

    def pairs(lists: list[list[schema.RawId] | None]) -> NDArray[np.int32] | None:
        if all(ids is None for ids in lists):
            return None
        image = np.repeat(np.arange(len(lists), dtype=np.int32), [len(ids or ()) for ids in lists])
        category = categories.find(id_array([id for ids in lists for id in ids or ()]))
        return np.stack([image, category], axis=1)[category >= 0]

    return Dataset(
        source=source,
        images=images,
        image_sizes=np.array([(image.height or 0, image.width or 0) for image in image_list], np.int64).reshape(-1, 2),
        file_names=[image.file_name for image in image_list],
        image_records=given_images,
        categories=categories,
        category_names=[category.name or str(category.id) for category in category_list],
        frequencies=[category.frequency for category in category_list],
        negative_pairs=pairs([image.neg_category_ids for image in image_list]),
        incomplete_pairs=pairs([image.not_exhaustive_category_ids for image in image_list]),
        annotation_ids=id_array([a.id for a in annotations]),
        image=images.find(id_array([a.image_id for a in annotations])),
        category=categories.find(id_array([a.category_id for a in annotations])),
        boxes=np.array([a.bbox or (np.nan,) * 4 for a in annotations], np.float64).reshape(-1, 4),
        areas=np.array([a.area for a in annotations], np.float64),
        iscrowd=np.array([a.iscrowd for a in annotations], np.bool_),
        ignore=np.array([a.ignore for a in annotations], np.bool_),
        num_keypoints=np.array([-1 if a.num_keypoints is None else a.num_keypoints for a in annotations], np.int64),
        segmentations=[a.segmentation for a in annotations],
        keypoints=[a.keypoints for a in annotations],
    )

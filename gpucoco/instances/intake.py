"""Brings a batch onto the device as checked columns, with indices in the place of its ids."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend, Packed, Table
from gpucoco.backend.arrays import ABSENT, device_of
from gpucoco.data.ids import Id, Ids
from gpucoco.data.lookup import DROP, KEEP_ID, REFUSE, Lookup
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option
from gpucoco.geometry.base import Geometry, GroundTruth
from gpucoco.geometry.boxes import NO_BOXES
from gpucoco.profiling import stage
from gpucoco.spec import Spec


def image_lookup(backend: Backend, spec: Spec) -> Lookup:
    otherwise = REFUSE if spec.params.image_ids is None else DROP
    return spec.shared(backend, "images", lambda: Lookup(backend, spec.images, otherwise))


def _category_lookup(backend: Backend, spec: Spec, label_map: Mapping[Id, Id] | None) -> Lookup:
    categories = spec.categories
    otherwise = REFUSE
    if spec.strict or spec.unknown_categories == "ignore" or spec.params.category_ids is not None:
        # A detection that a protocol sets aside still takes up one of its image's places under the cap.
        otherwise = DROP if spec.set_aside is None else spec.set_aside
    if label_map is None:
        return Lookup(backend, categories, KEEP_ID if categories is None else otherwise)
    labels = Ids(label_map)
    ids = [label_map[label] for label in labels.values]
    if categories is not None:
        positions = np.array(categories.places(ids), np.int64)
        return Lookup(backend, labels, otherwise, np.where(positions >= 0, positions, otherwise))
    if not all(isinstance(id, int) and -(2**31) <= id < 2**31 for id in ids):
        raise InvalidConfig(
            f"without a dataset or {option('category_ids')}, {option('label_map')} must map to 32-bit integers"
        )
    return Lookup(backend, labels, otherwise, np.array(ids, np.int64))


def _new_columns(reader: BatchReader, slot_image: Array, with_boxes: bool) -> Table:
    """Room for what `_read_labels` writes. In a flat batch the slots' images are the rows' too."""
    empty, rows = reader.backend.empty, reader.rows
    columns = {"image": empty(rows, np.int32) if reader.per_image else slot_image, "category": empty(rows, np.int32)}
    columns |= {"facts": empty(rows, np.uint8)} if reader.is_ground_truth else {"score": empty(rows, np.float64)}
    return columns | {"box": empty((rows, 4), np.float64), "area": empty(rows, np.float64)} if with_boxes else columns


def _read_labels(
    reader: BatchReader,
    slot_image: Array,
    categories: Lookup,
    boxes: dict[str, Any] | None,
    out: DeviceBatch,
    **more: Packed,
) -> None:
    """Writes each row's image and category, its score or its facts, and its box if a `BoxInput` is given."""
    labels = reader.labels(slot_image, categories)
    if reader.is_ground_truth:
        kernel, more = "intake_ground_truth", {"iscrowd": ABSENT, "ignore": ABSENT, "facts": ABSENT} | more
    else:
        kernel, more = "intake_detections", {"scores": reader.column("scores")}
    given = {"labels": labels, "boxes": boxes or NO_BOXES, **more}
    reader.backend.launch(kernel, reader.rows, **given, out=out.columns, first=out.first, status=reader.status, cost=3)


def read_slots(reader: BatchReader, any_category: int = KEEP_ID) -> Table:
    """The labels alone. A row's image is its slot, and its category is its own label or else `any_category`."""
    slots = reader.backend.upload(np.arange(reader.slots, dtype=np.int32))
    columns = _new_columns(reader, slots, with_boxes=False)
    _read_labels(reader, slots, Lookup(reader.backend, None, any_category), None, DeviceBatch(columns))
    return columns


def _image_sizes(reader: BatchReader, sides: Sequence[BatchReader]) -> Any:
    """A side's own, or else the other's if its images are known to be the same ones in the same order."""
    if reader.batch.image_sizes is not None:
        return reader.batch.image_sizes
    lenders = (side for side in sides if side.batch.image_sizes is not None and side.per_image and reader.per_image)
    return next((side.batch.image_sizes for side in lenders if _have_same_ids(reader, side)), None)


def _have_same_ids(one: BatchReader, other: BatchReader) -> bool:
    """Ids on a device are not compared, since that would take a wait."""
    given = one.batch.image_ids, other.batch.image_ids
    if given[0] is None or given[1] is None or given[0] is given[1]:
        return True
    if any(device_of(ids, "image_ids") != "cpu" for ids in given):
        return False
    first, second = (one.backend.to_host(side.image_ids, "image_ids") for side in (one, other))
    return np.array_equal(first, second)


class Intake:
    def __init__(self, backend: Backend, spec: Spec, geometry: Geometry) -> None:
        self._backend = backend
        self._spec = spec
        self._geometry = geometry
        self._detection_categories = spec.shared(
            backend,
            "categories",
            lambda: _category_lookup(backend, spec, spec.label_map),
            spec.label_map,
            spec.unknown_categories,
        )

    @cached_property
    def _truth_categories(self) -> Lookup:
        """A dataset's annotations come with their indices already."""
        spec = self._spec
        return Lookup(self._backend, None, KEEP_ID) if spec.dataset else _category_lookup(self._backend, spec, None)

    @stage("intake")
    def read(
        self,
        readers: Sequence[BatchReader],
        slot_images: Sequence[Array],
        destinations: Sequence[DeviceBatch] | None = None,
        dataset_truth: GroundTruth | None = None,
        facts: Packed = ABSENT,
        never_wait: bool = False,
    ) -> tuple[list[DeviceBatch], Later | None]:
        """Reads a batch's detections and any targets, or a dataset's annotations with their further `facts`.

        `slot_images` has each reader's image indices. The rows are written to `destinations` if those are given.
        """
        geometry = self._geometry
        sides = []
        for side, reader in enumerate(readers):
            if reader.batch._resamples_masks:
                listed = functools.partial(self._listed_sizes, dataset_truth) if dataset_truth else None
                reader.locate(slot_images[side], _image_sizes(reader, readers), listed)
            boxes = geometry.box_input(reader)
            out = (
                destinations[side]
                if destinations
                else DeviceBatch(_new_columns(reader, slot_images[side], boxes is not None))
            )
            if reader.is_ground_truth:
                ignore = reader.optional_column("ignore") if self._spec.honors_ignore else ABSENT
                more = {"iscrowd": reader.optional_column("iscrowd"), "ignore": ignore, "facts": facts}
                _read_labels(reader, slot_images[side], self._truth_categories, boxes, out, **more)
            else:
                _read_labels(reader, slot_images[side], self._detection_categories, boxes, out)
            sides.append((reader, out))
        try:
            later = (geometry.read_later if never_wait else geometry.read)(sides, dataset_truth)
        except InvalidAnnotation as error:
            at_fault = (each for each in readers if str(error).startswith(str(each.batch.error(""))))
            raise next((reader.blame(error) for reader in at_fault), error) from None
        for reader, out in sides:
            geometry.read_areas(reader, out)
        return [out for _, out in sides], later

    def _listed_sizes(self, dataset_truth: GroundTruth) -> Array:
        return self._spec.shared(
            self._backend, "listed sizes", lambda: self._backend.upload(self._geometry.listed_sizes(dataset_truth))
        )

    def demote_non_finite(self, detections: DeviceBatch, rows: int) -> int:
        """Makes a false positive of each of a batch's detections that is not finite, and says how many. It waits."""
        backend = self._backend
        columns = {
            name: column[detections.first : detections.first + rows] for name, column in detections.columns.items()
        }
        flags = backend.zeros(rows, np.uint8)
        for column in columns.values():
            if column.dtype == np.float64:
                width = column.row_bytes // 8
                backend.launch("flag_non_finite", rows, image=columns["image"], values=column, width=width, flags=flags)
        for name, blank in self._geometry.matching_nothing.items():
            width = columns[name].row_bytes // 8
            backend.launch("blank_flagged", rows, flags=flags, values=columns[name], width=width, blank=blank)
        backend.launch("demote_flagged", rows, flags=flags, score=columns["score"], area=columns["area"])
        return int(np.count_nonzero(backend.download(flags)))

"""Panoptic id maps with what says which segment each id is, and the table of segments that follows for a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.batches import ArrayLike
from gpucoco.data.ids import Ids, LabelMap, id_array
from gpucoco.errors import InvalidAnnotation, worded
from gpucoco.label_maps.maps import LABEL_LIMIT, MapBatch

ENCODINGS = "detectron2", "mmdetection", "cityscapes"
VOID, UNLISTED = -1, -2  # in the place of a segment's row


@dataclass(frozen=True, eq=False)
class Segments:
    """One side of a batch for `PanopticEvaluator`: maps of segment ids, and either their `info` or their `encoding`.

    Attributes:
        ids: [B, H, W] or [B, 1, H, W] of any dtype and strides, or a list of images of any sizes. An image may also be
            uint8 [H, W, 3], as COCO's PNGs are: red + 256 green + 65536 blue.
        info: Each image's `segments_info`: dicts with `id`, and `category_id` or `label_id`. The ground truth's may
            have `iscrowd` and `area`. The ids 0 and -1 are void, unless they are listed.
        encoding: "detectron2" is label x divisor + instance, with -1 for void. "mmdetection" is label + divisor x
            instance, with the number of categories for void. "cityscapes" is label x divisor + instance, or the bare
            label for stuff and crowds, with any unknown label for void.
        label_divisor: The divisor of an encoding.
        label_map: The labels to category ids: a dict, or a sequence that labels index.
        fuse_stuff: All of an image's segments of one stuff category count as one. Boundary PQ does not take it.
    """

    ids: ArrayLike
    info: Sequence[Sequence[Mapping[str, Any]]] | None = None
    _: KW_ONLY
    encoding: str | None = None
    label_divisor: int = 1000
    label_map: LabelMap | None = None
    fuse_stuff: bool = False

    def __post_init__(self) -> None:
        if (self.info is None) == (self.encoding is None) or self.encoding not in (None, *ENCODINGS):
            raise InvalidAnnotation(
                f"Segments take either info, or an encoding, which is one of {', '.join(ENCODINGS)}"
            )
        if not isinstance(self.label_divisor, int | np.integer) or not 0 < self.label_divisor < LABEL_LIMIT:
            raise InvalidAnnotation(f"label_divisor is {self.label_divisor!r}; it must be a positive integer")

    @classmethod
    def from_outputs(
        cls, outputs: Sequence[Any], *, label_map: LabelMap | None = None, fuse_stuff: bool = False
    ) -> Segments:
        """From `outputs` with an entry for each image. `label_map` and `fuse_stuff` are the constructor's.

        An entry is detectron2's pair of ids and `segments_info`, or transformers' dict of `segmentation` and
        `segments_info`.
        """
        pairs = []
        for slot, output in enumerate(outputs if isinstance(outputs, list | tuple) else [None]):
            pair = (output.get("segmentation"), output.get("segments_info")) if isinstance(output, Mapping) else output
            if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] is None or pair[1] is None:
                raise InvalidAnnotation(
                    f"image {slot} of the batch must be a pair of ids and segments_info, or a dict of segmentation and "
                    "segments_info. For ids that encode their category, give gpucoco.Segments an encoding"
                )
            pairs.append(pair)
        return cls([ids for ids, _ in pairs], [info for _, info in pairs], label_map=label_map, fuse_stuff=fuse_stuff)


class Listed(NamedTuple):
    """A batch's segments, sorted by image and id."""

    key: NDArray[np.int64]
    label: NDArray[Any]
    is_crowd: NDArray[np.bool_]
    area: NDArray[np.float64]  # as stated, or NaN
    position: NDArray[np.intp]  # in the order given


class Reading(NamedTuple):
    """`Segments` without their ids. It shares nothing with the caller, who may reuse the lists."""

    listed: Listed | None
    encoding: str | None
    divisor: int
    label_map: Mapping[Any, Any] | None
    fuses_stuff: bool


class SegmentTable(NamedTuple):
    """A batch's segments, sorted by image and id, and for each pair of labels its segment's row, VOID or UNLISTED."""

    slot: NDArray[np.int64]
    id: NDArray[np.int64]
    category: NDArray[np.int32]  # A position in the categories.
    is_crowd: NDArray[np.bool_]
    stated_area: NDArray[np.float64]
    position: NDArray[np.intp]
    of_pair: NDArray[np.intp]


def _key(slot: Any, id: Any) -> NDArray[np.int64]:
    key: NDArray[np.int64] = slot << 32 | id + LABEL_LIMIT
    return key


def _slot_and_id(key: Any) -> tuple[Any, Any]:
    return key >> 32, (key & 0xFFFFFFFF) - LABEL_LIMIT


def as_batch(side: str, given: Segments | Sequence[Any]) -> MapBatch:
    segments = given if isinstance(given, Segments) else Segments.from_outputs(given)
    batch = MapBatch.of(side, segments.ids)
    labels = segments.label_map
    label_map = None if labels is None else dict(labels if isinstance(labels, Mapping) else enumerate(labels))
    listed = None if segments.info is None else _listed(batch, segments.info)
    batch.reading = Reading(
        listed, segments.encoding, int(segments.label_divisor), label_map, bool(segments.fuse_stuff)
    )
    return batch


def _listed(batch: MapBatch, info: Sequence[Sequence[Mapping[str, Any]]]) -> Listed:
    if len(info) != (images := np.size(batch.counts)):  # type: ignore[arg-type]
        raise batch.error(f"there are {images} images, but {len(info)} lists of segments")
    labels: list[Any] = []
    numbers: list[Any] = []  # the id, iscrowd and the area of one segment after another
    for slot, own in enumerate(info):
        try:
            for segment in own:
                labels.append(segment["category_id"] if "category_id" in segment else segment["label_id"])
                area = np.nan if segment.get("area") is None else segment["area"]
                numbers += float(segment["id"]), float(segment.get("iscrowd") or 0), float(area)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            problem = "its segments_info must be a list of dicts, each with a numeric id and a category_id or label_id"
            raise batch.image_error(slot, problem) from None
    ids, crowds, areas = np.array(numbers).reshape(-1, 3).T
    slots = np.arange(images, dtype=np.int64).repeat([*map(len, info)])
    for row in np.flatnonzero(~(abs(ids) < LABEL_LIMIT) | (ids != np.floor(ids)))[:1]:
        raise batch.image_error(slots[row], f"a segment's id is {ids[row]}; it must be whole, within ±{LABEL_LIMIT:,}")
    keys = _key(slots, ids.astype(np.int64))
    order = keys.argsort(kind="stable")
    listed = Listed(keys[order], id_array(labels)[order], crowds[order] != 0, areas[order], order)
    is_repeated = listed.key[1:] == listed.key[:-1]  # transformers lists fused stuff once for each of its parts.
    if not is_repeated.any():
        return listed
    is_unfused = np.array([each.get("was_fused") is False for own in info for each in own])[order]
    are_two = (listed.label[1:] != listed.label[:-1]) | is_unfused[1:]
    for row in np.flatnonzero(is_repeated & are_two)[:1]:
        slot, id = _slot_and_id(listed.key[row])
        remedy = "Give each segment an id of its own"
        if "was_fused" in info[slot][0]:
            remedy = (
                "transformers reuses ids after it has fused a segment. Pass it label_ids_to_fuse=set(), and give its "
                "output to Segments.from_outputs with fuse_stuff=True"
            )
        raise batch.image_error(slot, f"two segments are listed with the id {id}. {remedy}")
    return Listed(*(column[np.append(~is_repeated, True)] for column in listed))


def segment_table(
    batch: MapBatch, slots: NDArray[np.int64], ids: NDArray[np.int64], categories: Ids, is_thing: NDArray[np.bool_]
) -> SegmentTable:
    """`slots` and `ids` are those of the pairs."""
    reading: Reading = batch.reading
    keys = _key(slots, ids)
    listed = reading.listed or _decoded(np.unique(keys), reading, len(categories))
    category = categories.find(listed.label if reading.label_map is None else _mapped(listed.label, reading.label_map))
    if reading.encoding == "cityscapes":
        is_known = category >= 0
        listed = Listed(*(column[is_known] for column in listed))  # type: ignore[arg-type]
        category = category[is_known]
        listed = listed._replace(is_crowd=listed.is_crowd & is_thing[category])
    slot, id = _slot_and_id(listed.key)
    for row in np.flatnonzero(category < 0)[:1]:
        remedy = worded(
            "If the model numbers its classes differently, give Segments a label_map", "Check its category_id"
        )
        if reading.label_map is not None:
            remedy = "Check the label_map"
        label = listed.label[row : row + 1].tolist()[0]
        problem = f"segment {id[row]} has label {label!r}, which is not a known category"
        raise batch.image_error(slot[row], f"{problem}. {remedy}")
    rows = np.searchsorted(listed.key, keys)
    absent = np.where((ids == 0) | (ids == -1), VOID, UNLISTED) if reading.listed else VOID
    of_pair = np.where(np.append(listed.key, -1)[rows] == keys, rows, absent)
    table = SegmentTable(slot, id, category, listed.is_crowd, listed.area, listed.position, of_pair)
    return _with_stuff_fused(table, is_thing) if reading.fuses_stuff else table


def _with_stuff_fused(table: SegmentTable, is_thing: NDArray[np.bool_]) -> SegmentTable:
    """A fused segment has the lowest id of its parts. Crowds stay apart."""
    rows = np.arange(len(table.id))
    groups = np.where(is_thing[table.category] | table.is_crowd, -1 - rows, table.slot << 32 | table.category)
    _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
    kept, new_row = np.unique(firsts[group], return_inverse=True)
    fused = SegmentTable(*(column[kept] for column in table[:-1]), table.of_pair)  # type: ignore[arg-type, call-arg]
    of_pair = np.append(new_row, [UNLISTED, VOID])[table.of_pair]  # Those two index themselves, from the end.
    areas = np.bincount(new_row, table.stated_area, len(kept)).astype(np.float64)
    return fused._replace(stated_area=areas, of_pair=of_pair)


def _mapped(labels: NDArray[Any], label_map: Mapping[Any, Any]) -> NDArray[Any]:
    return id_array([label_map.get(label.item() if hasattr(label, "item") else label) for label in labels.tolist()])


def _decoded(keys: NDArray[np.int64], reading: Reading, category_count: int) -> Listed:
    """The segments of the ids that occur."""
    _, ids = _slot_and_id(keys)
    is_bare = (ids < reading.divisor) & (reading.encoding == "cityscapes")
    if reading.encoding == "mmdetection":
        labels = np.where(ids < 0, ids, ids % reading.divisor)
        kept = labels != category_count
    else:
        labels = np.where(is_bare, ids, ids // reading.divisor)
        kept = ids != -1
    return Listed(keys[kept], labels[kept], is_bare[kept], np.full(kept.sum(), np.nan), np.arange(kept.sum()))

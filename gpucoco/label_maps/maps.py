"""A batch of label maps or logits that stay in the caller's framework, and the same as the kernels read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, View, starts
from gpucoco.backend.arrays import device_of
from gpucoco.backend.source import enum, struct
from gpucoco.data.batches import Batch, as_array
from gpucoco.data.reader import BatchReader
from gpucoco.errors import InvalidAnnotation

MOST_PIXELS = 2**31 - 1  # of one image, since its counts are int32
LABEL_LIMIT = enum("LabelLimit")["LABEL_LIMIT"]
_TYPES = enum("ElementType")
assert " ".join(field.name for field in struct("PixelMap")).startswith("data type channels height width ")


@dataclass(kw_only=True, eq=False, repr=False)
class MapBatch(Batch):
    """One side of a batch, with a row for each image. `masks` is an array [B, ...], or a list of one for each image."""

    masks: Any
    names: Sequence[Any] | None = None  # What errors call the images.
    reading: Any = None  # What the task needs to know to read the labels. It holds none of the caller's arrays.

    KIND: ClassVar[str] = "label maps"
    COLUMNS: ClassVar[tuple[str, ...]] = ("masks",)

    @classmethod
    def of(cls, side: str, maps: Any, **fields: Any) -> MapBatch:
        if isinstance(maps, list | tuple):
            maps = [as_array(part, side) for part in maps]
            if len({device_of(part, side) for part in maps}) > 1:
                raise InvalidAnnotation(f"{side}: the images lie on several devices; put them on one")
        elif len((maps := as_array(maps, side)).shape) < 3:
            raise InvalidAnnotation(f"{side} has shape {list(maps.shape)}; it must be [B, H, W], or a list of images")
        rows = np.ones(len(maps) if isinstance(maps, list) else maps.shape[0], np.int64)
        return cls(masks=maps, category_ids=rows, counts=rows, source=side, **fields)

    @property
    def parts(self) -> list[Any]:
        return self.masks if isinstance(self.masks, list) else [self.masks]

    def image_error(self, slot: int, problem: str) -> InvalidAnnotation:
        name = f"image {slot} of the batch" if self.names is None else f"image {self.names[slot]!r}"
        return self.error(f"{name}: {problem}")


class DeviceMaps(NamedTuple):
    """Each image's `PixelMap`, on the host. `owner` keeps alive what they point to, unless a reader does."""

    rows: NDArray[np.int64]
    are_logits: bool = False
    owner: Array | None = None

    @property
    def channels(self) -> NDArray[np.int64]:
        return self.rows[:, 2]

    @property
    def sizes(self) -> NDArray[np.int64]:
        """[B, 2]: height and width."""
        return self.rows[:, 3:5]


Axes = tuple[int, int, int, int, int, int]  # a `PixelMap` from its channels on
Layout = Callable[[str, tuple[int, ...], tuple[int, ...]], Axes | None]  # from an image's dtype, shape and strides


def as_labels(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Axes | None:
    is_labels = len(shape) == 2 or (len(shape) == 3 and shape[0] == 1)
    return (1, shape[-2], shape[-1], 0, strides[-2], strides[-1]) if is_labels else None


def as_ids(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Axes | None:
    """Labels, or the colours of COCO's panoptic PNGs."""
    if dtype == "uint8" and shape[2:] == (3,):
        return 3, shape[0], shape[1], strides[2], strides[0], strides[1]
    return as_labels(dtype, shape, strides)


def as_logits(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Axes | None:
    return (*shape, *strides) if len(shape) == 3 and "float" in dtype and all(shape) else None  # type: ignore[return-value]


def read_maps(reader: BatchReader, layout: Layout, wanted: str) -> DeviceMaps:
    """`wanted` words the shapes that `layout` takes."""
    batch: MapBatch = reader.batch  # type: ignore[assignment]
    is_stacked = not isinstance(batch.masks, list)

    def described(slot: int, view: View) -> tuple[int, ...]:
        shape = view.shape[is_stacked:]
        if (axes := layout(view.dtype, shape, view.strides[is_stacked:])) is None:
            raise batch.image_error(slot, f"it is {view.dtype} of shape {list(shape)}; it must be {wanted}")
        if axes[1] * axes[2] > MOST_PIXELS:
            raise batch.image_error(slot, f"it has over {MOST_PIXELS:,} pixels; cut it into tiles")
        return view.pointer, view.element_type, *axes

    views = [reader.view("masks", part) for part in batch.parts]
    rows = np.array([*map(described, range(len(views)), views)], np.int64).reshape(-1, len(struct("PixelMap")))
    if is_stacked:
        rows = rows.repeat(reader.slots, axis=0)
        rows[:, 0] += np.arange(reader.slots, dtype=np.int64) * views[0].strides[0]
    return DeviceMaps(rows, layout is as_logits)


def new_maps(backend: Backend, sizes: NDArray[np.int64], dtype: str) -> DeviceMaps:
    """Room for images of these sizes, for a kernel to fill."""
    firsts = starts(sizes[:, 0] * sizes[:, 1])
    pixels = backend.empty(int(firsts[-1]), dtype)
    size = pixels.dtype.itemsize
    rows = np.tile(np.array([0, _TYPES[dtype.upper()], 1, 0, 0, 0, 0, size], np.int64), (len(sizes), 1))
    rows[:, 0] = pixels.pointer + firsts[:-1] * size
    rows[:, 3:5] = sizes
    rows[:, 6] = sizes[:, 1] * size
    return DeviceMaps(rows, owner=pixels)

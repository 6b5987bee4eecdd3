"""Dense masks to runs, and back."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, View, starts
from gpucoco.backend.arrays import device_of
from gpucoco.backend.source import enum
from gpucoco.geometry.masks.runs import STRIP_COLUMNS, BadMask, Builder, Integers, Masks

_TILE_ROWS = enum("MaskTile")["TILE_ROWS"]
# What to tell the user for the members of `enum Fault` that `pack_tiles` reports.
PIXEL_FAULTS = {
    "NAN_PIXEL": "has a pixel that is NaN, which no mask_threshold can decide. Replace it with a number",
    "PIXEL_OUT_OF_RANGE": (
        "has a floating-point pixel outside 0 to 1, so it does not hold probabilities. Threshold it first "
        "(masks > 0 for logits), or give Detections or Targets a mask_threshold"
    ),
}


class Stack(NamedTuple):
    """The caller's [..., H, W] array. Its masks, in C order, belong to the rows from `first_row` on."""

    array: Any
    first_row: int


def _float_bits(value: float, dtype: str) -> int:
    if dtype == "bfloat16":
        bits = _float_bits(value, "float32")
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, np.dtype(dtype).newbyteorder("<")).tobytes(), "little")


class _PixelRule(NamedTuple):
    """`struct PixelRule`, which explains the bounds. Each is a pair: as a signed integer, and as an unsigned one."""

    bytes: int
    blank: tuple[int, int]
    inverted: bool
    valid: tuple[int, int]
    infinity: int


def _bounds(as_signed: int, as_unsigned: int) -> tuple[int, int]:
    """The kernel takes int64, so an unsigned bound from 2^63 on is passed as the negative number with its bits."""
    return as_signed, as_unsigned - (as_unsigned >> 63 << 64)


def _integer_rule(dtype: np.dtype[Any], threshold: float | None) -> _PixelRule:
    """Without a threshold a pixel is set unless it is 0. So is a boolean with any threshold."""
    largest_unsigned = (1 << 8 * dtype.itemsize) - 1
    largest_signed = largest_unsigned >> 1
    if threshold is None or dtype.kind == "b":
        blank = _bounds(0, 0)
    elif threshold < np.iinfo(dtype).min:
        blank = _bounds(-1, 0)  # every pixel is set
    else:
        floor = math.floor(min(threshold, np.iinfo(dtype).max))
        blank = _bounds(floor, largest_unsigned) if dtype.kind == "i" else _bounds(min(floor, largest_signed), floor)
    return _PixelRule(dtype.itemsize, blank, False, _bounds(largest_signed, largest_unsigned), 0)


def _float_rule(dtype: str, threshold: float | None) -> _PixelRule:
    """The threshold is rounded to the masks' dtype, as `masks > threshold` rounds it."""
    size = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    sign = 1 << 8 * size - 1  # these are also the bits of -0.0
    infinity = _float_bits(np.inf, dtype)
    if threshold is None:
        blank = _bounds(_float_bits(0.5, dtype), sign)
        return _PixelRule(size, blank, False, _bounds(_float_bits(1, dtype), sign), infinity)
    bits = _float_bits(threshold, dtype)
    # A negative threshold sets the pixels whose unsigned bits are less than its own, so that rule is inverted.
    inverted = bits > sign
    blank = _bounds(sign - 1, bits - 1) if inverted else _bounds(bits % sign, sign | infinity)
    return _PixelRule(size, blank, inverted, _bounds(infinity, sign | infinity), infinity)


@functools.lru_cache(maxsize=64)
def _pixel_rule(dtype: str, threshold: float | None) -> _PixelRule:
    return _float_rule(dtype, threshold) if "float" in dtype else _integer_rule(np.dtype(dtype), threshold)


def _places(views: Sequence[View], first_rows: Sequence[int]) -> tuple[Integers, Integers]:
    """Each mask's row, and its `struct DenseMask`."""
    runs = []  # evenly spaced masks: how many, the first one's row, their distance, and the first one's place
    for view, row in zip(views, first_rows, strict=True):
        axes = [axis for axis in zip(view.shape[:-2], view.strides[:-2], strict=True) if axis[0] != 1]
        (images, image_stride), (count, stride) = [(1, 0), (1, 0), *axes][-2:]
        for image in range(images):
            runs.append((count, row + image * count, stride, view.pointer + image * image_stride, *view.strides[-2:]))
    table = np.array(runs, np.int64)
    first = starts(table[:, 0])
    within = np.arange(first[-1]) - first[:-1].repeat(table[:, 0])
    table = table.repeat(table[:, 0], axis=0)
    table[:, 3] += within * table[:, 2]
    return table[:, 1] + within, table[:, 3:]


def add_dense(
    builder: Builder, stacks: Sequence[Stack], kept: NDArray[np.bool_], threshold: float | None, status: Array
) -> None:
    """A refused pixel is reported in `status`. See `Batch.mask_threshold` for which pixels are set and refused."""
    backend = builder.backend
    by_dtype: dict[str, list[tuple[View, int]]] = {}
    for array, row in stacks:
        if (device := device_of(array, "masks")) not in ("cpu", backend.device):
            raise BadMask(row, f"is on {device}, but the other arrays are on {backend.device}; put them on one device")
        view = backend.view(array, "masks")
        by_dtype.setdefault(view.dtype, []).append((view, row))
    for dtype, views in by_dtype.items():
        rows, places = _places(*zip(*views, strict=True))
        rows, places = rows[wanted := kept[rows]], places[wanted]
        heights, widths = builder.sizes[rows].T
        strips = -(-widths // STRIP_COLUMNS)
        tiles = strips * -(-heights // _TILE_ROWS)
        piece = starts(tiles)[:-1] // backend.tiles_at_once
        cuts = [0, *(np.flatnonzero(piece[1:] != piece[:-1]) + 1).tolist(), len(rows)]
        rule = _pixel_rule(dtype, threshold)
        for part in itertools.starmap(slice, itertools.pairwise(cuts)):
            _add_piece(builder, rows[part], places[part], strips[part], tiles[part], rule, status)


def _add_piece(
    builder: Builder,
    rows: Integers,
    places: Integers,
    strips: Integers,
    tiles: Integers,
    rule: _PixelRule,
    status: Array,
) -> None:
    backend, first_strip, first_tile = builder.backend, starts(strips), starts(tiles)
    strip_count, tile_count = int(first_strip[-1]), int(first_tile[-1])
    group, run_counts = builder.group(rows, first_strip), backend.zeros(strip_count, np.uint32)
    words = backend.empty((tile_count, STRIP_COLUMNS), np.uint32)
    packed = backend.upload(first_tile), backend.zeros(tile_count, np.uint8), words
    backend.launch(
        "pack_tiles",
        tile_count,
        group,
        backend.upload(places),
        rule,
        packed,
        backend.tile_sweep,
        run_counts,
        status,
        cost=8,
    )
    first_run = backend.offsets(run_counts)
    runs = builder.allocate(int(backend.download(first_run[-1:])[0]))  # waits, so the caller's pixels have been read
    backend.launch("trace_tiles", strip_count, group, packed, first_run, runs, cost=32)


def paint(backend: Backend, masks: Masks, height: int, width: int) -> NDArray[np.uint8]:
    """[H, W, N] in Fortran order, from masks of that size."""
    count, parts = len(masks.table), backend.mask_shares
    pixels = backend.zeros((count, width, height), np.uint8)
    backend.launch("paint_masks", count * parts, *masks, parts, pixels, cost=2048)
    return backend.download(pixels).T

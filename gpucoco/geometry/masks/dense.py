"""Dense masks to runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Packed, View
from gpucoco.backend.arrays import device_of
from gpucoco.backend.source import enum, struct
from gpucoco.geometry.masks.runs import LONGEST_SIDE, STRIP_COLUMNS, Builder

_TILE_ROWS = enum("MaskTile")["TILE_ROWS"]
TILE_PIXELS = _TILE_ROWS * STRIP_COLUMNS
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}
_STACK_MEMBERS = [field.name for field in struct("DenseStack")]
_in_stack_order = operator.itemgetter(*_STACK_MEMBERS)

Steps = Generator[Array, NDArray[Any], None]  # A task yields an array, and is sent its values.


class Stack(NamedTuple):
    """The caller's [..., H, W] array. Its masks, in C order, belong to the rows from `first_row` up to `end_row`."""

    array: Any
    device: str
    first_row: int
    end_row: int
    size: tuple[int, ...]  # (H, W).


def as_stack(array: Any, shape: tuple[int, ...], first_row: int = 0) -> Stack:
    """The stack of an array of that shape."""
    return Stack(array, device_of(array, "masks"), first_row, first_row + math.prod(shape[:-2]), shape[-2:])


def _float_bits(value: float, dtype: str) -> int:
    if dtype == "bfloat16":
        bits = _float_bits(value, "float32")
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # To the nearest, and ties to even.
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, np.dtype(dtype).newbyteorder("<")).tobytes(), "little")


def rounded_down(threshold: float | None, dtype: str) -> float | None:
    """The threshold with which a test in the masks' dtype says what the exact test would."""
    if threshold is None or dtype not in _SIGNIFICANT_BITS or math.isinf(threshold):
        return threshold
    fraction, exponent = math.frexp(threshold)
    return math.ldexp(math.floor(math.ldexp(fraction, _SIGNIFICANT_BITS[dtype])), exponent - _SIGNIFICANT_BITS[dtype])


def _bounds(as_signed: int, as_unsigned: int) -> dict[str, int]:
    """`PixelBounds` are int64, so an unsigned bound from 2^63 on is passed as the negative number with its bits."""
    return {"as_signed": as_signed, "as_unsigned": as_unsigned - (as_unsigned >> 63 << 64)}


def _integer_rule(dtype: np.dtype[Any], threshold: float | None) -> dict[str, Any]:
    """Without a threshold a pixel is set unless it is 0. So is a boolean with any threshold."""
    largest_unsigned = (1 << 8 * dtype.itemsize) - 1
    largest_signed = largest_unsigned >> 1
    if threshold is None or dtype.kind == "b":
        blank = _bounds(0, 0)
    elif threshold < np.iinfo(dtype).min:
        blank = _bounds(-1, 0)  # Every pixel is set.
    else:
        whole = math.floor(min(threshold, np.iinfo(dtype).max))
        blank = _bounds(whole, largest_unsigned) if dtype.kind == "i" else _bounds(min(whole, largest_signed), whole)
    valid = _bounds(largest_signed, largest_unsigned)
    return {"bytes": dtype.itemsize, "blank": blank, "inverted": False, "valid": valid, "infinity": 0}


def _float_rule(dtype: str, threshold: float | None) -> dict[str, Any]:
    """The threshold is rounded to the masks' dtype, as `masks > threshold` rounds it."""
    size = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    sign = 1 << 8 * size - 1  # Also the bits of -0.0.
    infinity = _float_bits(np.inf, dtype)
    bits = _float_bits(0.5 if threshold is None else threshold, dtype)
    # A negative threshold sets the pixels whose unsigned bits are less than its own, so that rule is inverted.
    inverted = bits > sign
    if threshold is None:
        blank = _bounds(bits, sign)
        valid = _bounds(_float_bits(1, dtype), sign)
    else:
        blank = _bounds(sign - 1, bits - 1) if inverted else _bounds(bits % sign, sign | infinity)
        valid = _bounds(infinity, sign | infinity)
    return {"bytes": size, "blank": blank, "inverted": inverted, "valid": valid, "infinity": infinity}


@functools.lru_cache(maxsize=64)
def _pixel_rule(backend: Backend, dtype: str, threshold: float | None) -> Packed:
    rule = _float_rule(dtype, threshold) if "float" in dtype else _integer_rule(np.dtype(dtype), threshold)
    return backend.pack("PixelRule", **rule)


@functools.lru_cache(maxsize=256)
def leading_axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The length and the stride of an axis of images, and of an axis of each image's masks."""
    axes = [axis for axis in zip(shape[:-2], strides[:-2], strict=True) if axis[0] != 1]
    return [(1, 0), (1, 0), *axes][-2:]


def _launches(views: Sequence[tuple[View, int]], most_tiles: int) -> Iterator[tuple[list[int], int, int]]:
    """Cuts arrays and their first rows into launches of at most so many tiles, or else of one mask.

    Each launch has the members of its `DenseStack`s end to end, its number of strips and its number of tiles.
    """
    members: list[int] = []
    strips = 0
    tiles = 0
    for view, first_row in views:
        height, width = view.shape[-2:]
        if not (0 < height <= LONGEST_SIDE and 0 < width <= LONGEST_SIDE):
            continue  # `Forms` refuses that size, unless all its rows are left out.
        (images, image_stride), (count, stride) = leading_axes(view.shape, view.strides)
        mask_strips = -(-width // STRIP_COLUMNS)
        mask_tiles = mask_strips * -(-height // _TILE_ROWS)
        done = 0
        while done < images * count:
            if tiles and tiles + mask_tiles > most_tiles:
                yield members, strips, tiles
                members = []
                strips = 0
                tiles = 0
            image, first = divmod(done, count)
            taken = min(count - first, (most_tiles - tiles) // mask_tiles or 1)
            stack = {
                "address": view.pointer + image * image_stride + first * stride,
                "mask_stride": stride,
                "row_stride": view.strides[-2],
                "column_stride": view.strides[-1],
                "height": height,
                "width": width,
                "first_row": first_row + done,
                "first_strip": strips,
                "first_tile": tiles,
            }
            members += _in_stack_order(stack)
            done += taken
            strips += taken * mask_strips
            tiles += taken * mask_tiles
    if tiles:
        yield members, strips, tiles


class PackedTiles(NamedTuple):
    """One launch of `pack_tiles`."""

    tiles: Packed
    run_counts: Array  # uint32 [strips]

    @property
    def nbytes(self) -> int:
        return int(self.tiles.words.nbytes + self.tiles.filled.nbytes + 3 * self.run_counts.nbytes)


class Piece(NamedTuple):
    """Some masks whose runs have been counted on the device. `write` adds the runs, once it is told their number."""

    total: Array  # int64 [1]
    write: Callable[[Builder, int], object]
    nbytes: int  # It holds about so much on the device.


def by_dtype(backend: Backend, stacks: Sequence[Stack]) -> dict[str, list[tuple[View, int]]]:
    """A view of each stack, with its first row."""
    views: dict[str, list[tuple[View, int]]] = {}
    for stack in stacks:
        view = backend.view(stack.array, "masks")
        views.setdefault(view.dtype, []).append((view, stack.first_row))
    return views


def pack_tiles(
    backend: Backend,
    views: Sequence[tuple[View, int]],
    table: Array,
    image: Array,
    threshold: float | None,
    status: Array,
) -> Iterator[PackedTiles]:
    """Reads masks of one dtype, for the rows whose `image` is not -1. Each launch is made when it is asked for.

    A refused pixel is reported in `status`. See `Batch.mask_threshold` for which pixels are set and refused.
    """
    dtype = views[0][0].dtype
    rule = _pixel_rule(backend, dtype, threshold)
    set_value = backend.zeros(len(image), np.uint64) if threshold is None and "int" in dtype else None
    for members, strip_count, tile_count in _launches(views, backend.tiles_at_once):
        totals = dict.fromkeys(_STACK_MEMBERS, 0) | {"first_strip": strip_count, "first_tile": tile_count}
        tiles = backend.pack(
            "Tiles",
            stack_count=len(members) // len(_STACK_MEMBERS),
            stacks=backend.upload(np.array([*members, *totals.values()], np.int64)),
            filled=backend.zeros(tile_count, np.uint8),
            words=backend.empty((tile_count, STRIP_COLUMNS), np.uint32),
            masks=table,
            set_value=set_value,
        )
        counts = backend.zeros(strip_count, np.uint32)
        backend.launch(
            "pack_tiles", tile_count, tiles=tiles, rule=rule, image=image, run_counts=counts, status=status, cost=8
        )
        yield PackedTiles(tiles, counts)
        del tiles  # The next launch can then use its memory.


def trace(kernel: str, tiles: Packed, first_run: Array, builder: Builder, count: int, **more: Any) -> None:
    """Writes the runs of some tiles into a builder, whose table may be a copy of the one that they were packed with."""
    base = builder.filled
    runs = builder.allocate(count)
    own = tiles if tiles.masks is builder.table else tiles.members | {"masks": builder.table}
    builder.backend.launch(kernel, len(first_run) - 1, tiles=own, first_run=first_run, base=base, runs=runs, **more)


def dense_pieces(
    backend: Backend, stacks: Sequence[Stack], table: Array, image: Array, threshold: float | None, status: Array
) -> Iterator[Piece]:
    """Masks at their image's size. Once a piece's total has arrived, it needs the caller's pixels no more."""

    def counted(packed: PackedTiles) -> Piece:
        first_run = backend.offsets(packed.run_counts)
        return Piece(
            first_run[-1:], functools.partial(trace, "trace_tiles", packed.tiles, first_run, cost=32), packed.nbytes
        )

    for views in by_dtype(backend, stacks).values():
        yield from map(counted, pack_tiles(backend, views, table, image, threshold, status))


def add_pieces(builder: Builder, pieces: Iterable[Piece]) -> Steps:
    """Yields each total that it must wait for. It holds one piece at a time."""
    for piece in pieces:
        total = yield piece.total
        piece.write(builder, int(total[0]))
        del piece


def run_together(backend: Backend, tasks: Sequence[Steps], wanted: Sequence[Array] = ()) -> list[NDArray[Any]]:
    """Runs the tasks to their ends, with one wait for a step of each. The first wait also downloads `wanted`."""
    downloaded: list[NDArray[Any]] = []
    waiting = {task: array for task in tasks if (array := next(task, None)) is not None}
    while waiting or wanted:
        values = backend.download_all([*waiting.values(), *wanted])
        downloaded += values[len(waiting) :]
        wanted = ()
        for task, value in zip(list(waiting), values, strict=False):
            try:
                waiting[task] = task.send(value)
            except StopIteration:
                del waiting[task]
    return downloaded

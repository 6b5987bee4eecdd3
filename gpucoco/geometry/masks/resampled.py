"""A model's small masks, or its prototypes, to runs at the size of their images. resampled.cu says how."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpucoco.backend import Array, Backend, Packed, View
from gpucoco.backend.arrays import ABSENT
from gpucoco.backend.source import enum, struct
from gpucoco.data.batches import Detections, as_array
from gpucoco.data.reader import BatchReader
from gpucoco.geometry.boxes import NO_BOXES, box_input
from gpucoco.geometry.masks.dense import (
    TILE_PIXELS,
    PackedTiles,
    Piece,
    Stack,
    by_dtype,
    leading_axes,
    pack_tiles,
    rounded_down,
    trace,
)
from gpucoco.geometry.masks.runs import LONGEST_SIDE, Builder

_EXTENTS = enum("MaskExtent")
_BY_OPTION = {"input": "OVER_INPUT", "box": "OVER_BOX", "rounded box": "OVER_ROUNDED_BOX"}
_COMBINED_BYTES = 16 << 20  # Prototypes are combined for so many bytes of masks at a time.


class Resampler:
    """Reads one side of a batch. Making it checks the shapes, and launches the search for where each mask lies.

    Attributes:
        sizes: int32 [N, 2]: the height and width of each row's image, or 0 for a row that is left out.
    """

    def __init__(self, reader: BatchReader, stacks: Sequence[Stack], image: Array, table: Array) -> None:
        backend = self._backend = reader.backend
        batch = reader.batch
        self._image = image
        self._table = table
        self._status = reader.status
        self._threshold = batch.mask_threshold
        self._rescore_by = batch.rescore_by if isinstance(batch, Detections) else None
        grid_rows, grid_columns = (batch.mask_grid if isinstance(batch, Detections) else None) or (0, 0)
        if max(grid_rows, grid_columns) > LONGEST_SIDE:
            raise batch.error(f"mask_grid is {[grid_rows, grid_columns]}; its sides must be at most {LONGEST_SIDE:,}")
        self._grid = {"grid_rows": grid_rows, "grid_columns": grid_columns}
        extent = _BY_OPTION[batch.mask_extent]
        if batch._has_prototypes:
            extent = "CUT_TO_BOX"
        if batch._has_prototypes or self._rescore_by == "logits":
            self._threshold = self._threshold or 0.0
        self._has_border = extent in ("OVER_BOX", "OVER_ROUNDED_BOX")
        for stack in stacks:
            if not 0 < min(stack.size) <= max(stack.size) <= LONGEST_SIDE:
                problem = f"has the size {list(stack.size)}; its sides must be from 1 to {LONGEST_SIDE:,}"
                raise batch.error(f"{reader.describe_row(stack.first_row)}: masks {problem}")
        if extent == "OVER_ROUNDED_BOX" and len({stack.size for stack in stacks}) > 1:
            raise batch.error('masks differ in size, which mask_extent="rounded box" does not allow')
        node_rows, node_columns = stacks[0].size if stacks else (1, 1)
        self._extents = backend.empty((reader.rows, 2 * len(struct("ExtentAxis"))), np.int64)
        self.sizes = backend.empty((reader.rows, 2), np.int32)
        backend.launch(
            "find_extents",
            reader.rows,
            layout=reader.layout,
            placements=reader.placements(),
            boxes=NO_BOXES if extent == "OVER_INPUT" else box_input(reader),
            extent=_EXTENTS[extent],
            node_rows=node_rows,
            node_columns=node_columns,
            **self._grid,
            image=image,
            extents=self._extents,
            sizes=self.sizes,
            masks=table,
            status=reader.status,
            cost=8,
        )

    def pieces(self, reader: BatchReader, stacks: Sequence[Stack], *, own_copy: bool) -> Iterator[Piece]:
        """With `own_copy`, a piece needs none of the caller's arrays once it has been launched."""
        if reader.batch._has_prototypes:
            yield from self._combined_pieces(reader, own_copy)
            return
        for views in by_dtype(self._backend, stacks).values():
            yield from self._pieces_of([(_copied(self._backend, v), row) for v, row in views] if own_copy else views)

    def _pieces_of(self, views: Sequence[tuple[View, int]]) -> Iterator[Piece]:
        threshold = rounded_down(self._threshold, views[0][0].dtype)
        packed = pack_tiles(self._backend, views, self._table, self._image, threshold, self._status)
        return map(functools.partial(self._counted, views), packed)

    def _combined_pieces(self, reader: BatchReader, own_copy: bool) -> Iterator[Piece]:
        """The sums take many times the memory of the prototypes. A piece that must wait makes them a second time."""
        backend, rows = self._backend, reader.rows
        copies: list[View] = []

        def kept(view: View) -> View:
            if not own_copy or not 2 <= len(view.shape) <= 4:  # Any other shape is about to be refused.
                return view
            copies.append(_copied(backend, view))
            return copies[-1]

        prototypes = _read_prototypes(reader, kept)
        reader.column("coefficients", prototypes.channels)
        inputs = {
            "layout": reader.layout | {"counts": ABSENT, "valid": ABSENT},  # `image` has told padding apart.
            "prototypes": prototypes,
            "coefficients": kept(reader.view("coefficients")).column(len(reader.shape)),
        }
        at_once = max(1, _COMBINED_BYTES // (8 * prototypes.height * prototypes.width))
        nbytes = sum(math.prod(view.shape) * view.element_size for view in copies)
        for first_row in range(0, rows, at_once):
            combine = functools.partial(self._combine, inputs, first_row, min(at_once, rows - first_row))
            if not own_copy:
                yield from combine()
                continue
            for number, total in enumerate([piece.total for piece in combine()]):
                yield Piece(total, functools.partial(_write_again, combine, number), nbytes)
                nbytes = 0

    def _combine(self, inputs: dict[str, Any], first_row: int, rows: int) -> Iterator[Piece]:
        nodes = self._backend.zeros((rows, inputs["prototypes"].height, inputs["prototypes"].width), np.float64)
        self._backend.launch(
            "combine_prototypes",
            rows * inputs["prototypes"].height,
            **inputs,
            first_row=first_row,
            image=self._image,
            extents=self._extents,
            nodes=nodes,
            status=self._status,
            cost=64,
        )
        return self._pieces_of([(nodes.view(), first_row)])

    def _counted(self, views: Sequence[tuple[View, int]], packed: PackedTiles) -> Piece:
        backend = self._backend
        view = views[0][0]
        is_binary = view.dtype == "bool" or (self._threshold is None and "int" in view.dtype)
        how = backend.pack(
            "Resampling",
            extents=self._extents,
            type=view.element_type,
            is_binary=is_binary,
            threshold=0.5 if is_binary or self._threshold is None else self._threshold,
            has_border=self._has_border,
            **self._grid,
            nodes=views,  # It keeps them alive.
        )
        strips = len(packed.run_counts)
        backend.launch(
            "count_resampled_runs", strips, tiles=packed.tiles, how=how, run_counts=packed.run_counts, cost=256
        )
        first_run = backend.offsets(packed.run_counts)
        nbytes = packed.nbytes + len(packed.tiles.filled) * TILE_PIXELS * view.element_size
        return Piece(first_run[-1:], functools.partial(self._write, packed.tiles, how, first_run), nbytes)

    def _write(self, tiles: Packed, how: Packed, first_run: Array, builder: Builder, count: int) -> None:
        trace("trace_resampled_runs", tiles, first_run, builder, count, how=how, cost=512)
        if self._rescore_by is None:
            return
        if builder.probabilities is None:
            builder.probabilities = self._backend.zeros((len(builder.table), 2), np.uint64)
        self._backend.launch(
            "sum_probabilities",
            len(first_run) - 1,
            tiles=tiles,
            how=how,
            are_logits=self._rescore_by == "logits",
            sums=builder.probabilities,
            cost=4096,
        )


def _write_again(pieces: Callable[[], Iterator[Piece]], number: int, builder: Builder, count: int) -> None:
    next(itertools.islice(pieces(), number, None)).write(builder, count)


def rescored(builder: Builder, score: Array) -> Array:
    """Each score times its mask's mean probability, if the builder has been given those."""
    if builder.probabilities is None:
        return score
    weighed = builder.backend.empty(len(score), np.float64)
    builder.backend.launch(
        "weigh_scores", len(score), score=score, sums=builder.probabilities, masks=builder.table, weighed=weighed
    )
    return weighed


def _copied(backend: Backend, view: View) -> View:
    (images, image_stride), (masks, mask_stride) = leading_axes(view.shape, view.strides)
    rows, columns = view.shape[-2:]
    copy = backend.empty((images * masks, rows, columns), f"u{view.element_size}")
    backend.launch(
        "copy_nodes",
        images * masks * rows,
        address=view.pointer,
        bytes=view.element_size,
        masks=masks,
        rows=rows,
        columns=columns,
        image_stride=image_stride,
        mask_stride=mask_stride,
        row_stride=view.strides[-2],
        column_stride=view.strides[-1],
        copy=copy,
    )
    strides = tuple(view.element_size * math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape)))
    return copy.view()._replace(dtype=view.dtype, shape=view.shape, strides=strides)


def _read_prototypes(reader: BatchReader, kept: Callable[[View], View]) -> Packed:
    """The `Prototypes` of a batch: [B, C, h, w], a list of one [C, h, w] for each slot, or one for all the slots."""
    batch = reader.batch
    assert isinstance(batch, Detections)
    given = batch.prototypes
    if isinstance(given, list | tuple):  # An image without rows needs none.
        has_rows = np.ones(reader.slots, np.bool_) if reader.row_offsets is None else np.diff(reader.row_offsets) > 0
        views = []
        for slot in np.flatnonzero(has_rows[: len(given)]).tolist():
            if given[slot] is None:
                raise batch.error(f"{'image' if reader.per_image else 'row'} {slot} of the batch has no prototypes")
            views.append(kept(reader.view("prototypes", as_array(given[slot], "prototypes"))))
        count = len(given)
        addresses = np.zeros(reader.slots, np.int64)
        addresses[np.flatnonzero(has_rows)[: len(views)]] = [view.pointer for view in views]
    else:
        view = kept(reader.view("prototypes"))
        count, stride = (view.shape[0], view.strides[0]) if len(view.shape) > 3 else (reader.slots, 0)
        if len(view.shape) == 3 and reader.per_image and reader.slots > 1:
            count = 1
        addresses = view.pointer + stride * np.arange(reader.slots, dtype=np.int64)
        views = [view._replace(shape=view.shape[1:], strides=view.strides[1:]) if len(view.shape) > 3 else view]
    if count != reader.slots:
        raise batch.error(f"prototypes has {count} entries; it must have {reader.slots}: {reader.one_per_slot}")
    first = views[0]
    if len(first.shape) != 3 or not 0 < min(first.shape) <= max(first.shape) <= LONGEST_SIDE:
        raise batch.error(f"prototypes has shape {list(first.shape)} for an image; it must be [C, h, w]")
    if any(view[3:] != first[3:] for view in views):
        raise batch.error("the images' prototypes differ in shape, dtype or strides; stack them into [B, C, h, w]")
    channels = reader.view("coefficients").shape[-1:]
    if channels != first.shape[:1]:
        raise batch.error(
            f"prototypes has {first.shape[0]} channels, but coefficients has {list(channels)} for each row"
        )
    axes = dict(zip(("channels", "height", "width"), first.shape, strict=True))
    axes |= zip(("channel_stride", "row_stride", "column_stride"), first.strides, strict=True)
    return reader.backend.pack(
        "Prototypes", addresses=reader.backend.upload(addresses), type=first.element_type, **axes, owners=views
    )

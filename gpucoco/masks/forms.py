"""Sorts a batch's masks by the form they come in, and brings them all to runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, backend_for
from gpucoco.backend.arrays import device_of
from gpucoco.data.batches import as_array
from gpucoco.masks.dense import Stack, add_dense
from gpucoco.masks.polygons import add_polygons, read_outlines
from gpucoco.masks.rle import add_counts, add_strings
from gpucoco.masks.runs import LONGEST_SIDE, BadMask, Builder, Integers, Masks, refuse_any

_PLAIN = {dict, list, type(None)}


class BadLayout(Exception):
    """The masks do not go with the rows. The message completes a sentence about the field."""


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__dlpack__")


def _sides(row: int, size: Any) -> list[float]:
    try:
        sides = np.asarray(size, np.float64)
    except (TypeError, ValueError, OverflowError):
        sides = np.empty(0)
    if sides.shape != (2,):
        raise BadMask(row, f"has the size {size!r:.60}; it must be [height, width]")
    return list(sides)


def spread(masks: Any, shape: tuple[int, ...]) -> tuple[list[Stack], list[Any]]:
    """The dense arrays, and an entry for each row of a batch of `shape`: its COCO segmentation, or None.

    Without any segmentation the list may be empty.
    """
    rows = math.prod(shape)
    if _is_array(masks) and getattr(masks, "dtype", None) != np.dtype(object):
        array = as_array(masks, "masks")
        if tuple(array.shape[:-2]) not in (shape, (*shape, 1)):
            wanted = ", ".join(map(str, shape))
            raise BadLayout(f"has shape {list(array.shape)}; it must be [{wanted}, H, W] or [{wanted}, 1, H, W]")
        return [Stack(array, 0)], []
    if isinstance(masks, str | bytes | Mapping) or not hasattr(masks, "__len__"):
        raise BadLayout(
            f"is a {type(masks).__name__}; it must be an array, a list of arrays or a list of segmentations"
        )
    if len(shape) == 1:
        stacks, entries, count = _spread_list(list(masks), 0)
        if count != rows:
            raise BadLayout(f"has {count} masks, but there are {rows} rows")
        return stacks, entries
    if len(masks) != shape[0]:
        raise BadLayout(f"has {len(masks)} entries; in a padded batch it must have one for each of {shape[0]} images")
    stacks, entries = [], [None] * rows
    for image, part in enumerate(masks):
        first = image * shape[1]
        own_stacks, own_entries, count = _spread_list(list(part) if isinstance(part, list | tuple) else [part], first)
        if count > shape[1]:
            raise BadLayout(f"has {count} masks for image {image} of the batch, but there are {shape[1]} rows")
        stacks += own_stacks
        entries[first : first + len(own_entries)] = own_entries
    return stacks, entries


def _spread_list(given: list[Any], first_row: int) -> tuple[list[Stack], list[Any], int]:
    if set(map(type, given)) <= _PLAIN:
        return [], given, len(given)
    stacks: list[Stack] = []
    entries: list[Any] = []
    count = 0
    for entry in given:
        if not _is_array(entry):
            entries += [*[None] * (count - len(entries)), entry]
            count += 1
            continue
        shape = tuple((array := as_array(entry, "masks")).shape)
        if shape[:1] == (0,) and len(shape) != 2:
            continue
        if len(shape) < 2 or shape[1:-2] not in ((), (1,)):
            raise BadLayout(f"has an array of shape {list(shape)}; it must be [H, W], [n, H, W] or [n, 1, H, W]")
        stacks.append(Stack(array, first_row + count))
        count += math.prod(shape[:-2])
    return stacks, [*entries, *[None] * (count - len(entries))] if entries else [], count


class Forms:
    """The kept masks of a batch, by form.

    Attributes:
        sizes: [N, 2] height and width. They are 0 for a row that is not kept, and for a polygon until the caller has
            set them.
    """

    def __init__(
        self, stacks: Sequence[Stack], entries: Sequence[Any], kept: NDArray[np.bool_], fewest_points: int = 3
    ) -> None:
        self._stacks, self._kept, self._fewest_points = stacks, kept, fewest_points
        self.sizes = np.zeros((len(kept), 2), np.int64)
        self.polygon_rows = np.empty(0, np.int64)
        self._polygons: Sequence[Any] = ()
        self._encoded: list[tuple[Integers, Sequence[Any]]] = []  # rows and their counts, all of one type
        listed = kept.copy() if stacks else kept
        for array, row in stacks:
            size, rows = array.shape[-2:], slice(row, row + math.prod(array.shape[:-2]))
            if not 0 < min(size) <= max(size) <= LONGEST_SIDE and kept[rows].any():
                raise self._size_error(row, size)
            self.sizes[rows], listed[rows] = size, False
        if stacks:
            self.sizes[~kept] = 0
        if len(rows_left := np.flatnonzero(listed)):
            if not entries:
                raise self._missing_error(rows_left[0])
            self._sort(
                rows_left, entries if len(rows_left) == len(entries) else [entries[r] for r in rows_left.tolist()]
            )

    @staticmethod
    def _size_error(row: int, size: Any) -> BadMask:
        shown = ", ".join(f"{side:g}" for side in size)
        return BadMask(
            row, f"has the size [{shown}]; height and width must be whole numbers from 1 to {LONGEST_SIDE:,}"
        )

    @staticmethod
    def _missing_error(row: int) -> BadMask:
        return BadMask(row, 'is missing. Give it a mask, remove the record, or score boxes (iou_type "bbox")')

    def _sort(self, rows: Integers, entries: Sequence[Any]) -> None:
        if set(map(type, entries)) == {dict}:
            self._sort_encoded(rows, entries)
            return
        # A list that holds one RLE is that RLE.
        entries = [e[0] if type(e) is list and len(e) == 1 and type(e[0]) is dict else e for e in entries]
        is_polygon = np.array([isinstance(entry, list | tuple) for entry in entries])
        self.polygon_rows, self._polygons = (
            rows[is_polygon],
            [entries[at] for at in np.flatnonzero(is_polygon).tolist()],
        )
        if not is_polygon.all():
            self._sort_encoded(rows[~is_polygon], [entries[at] for at in np.flatnonzero(~is_polygon).tolist()])

    def _sort_encoded(self, rows: Integers, rles: Sequence[Any]) -> None:
        try:
            counts, sizes = list(map(itemgetter("counts"), rles)), list(map(itemgetter("size"), rles))
        except (TypeError, KeyError):
            for row, rle in zip(rows, rles, strict=True):
                if rle is None:
                    raise self._missing_error(row) from None
                if not isinstance(rle, Mapping) or not {"size", "counts"} <= rle.keys():
                    problem = f'is {rle!r:.60}; it must be a list of polygons, or an RLE with "size" and "counts"'
                    raise BadMask(row, problem) from None
            raise
        self.sizes[rows] = self._read_sizes(rows, sizes)
        if len(kinds := set(map(type, counts))) == 1:
            self._encoded.append((rows, counts))
            return
        for kind in sorted(kinds, key=str):
            places = [place for place, own in enumerate(counts) if type(own) is kind]
            self._encoded.append((rows[places], [counts[place] for place in places]))

    def _read_sizes(self, rows: Integers, sizes: list[Any]) -> NDArray[np.float64]:
        try:
            if set(map(list.__len__, sizes)) != {2}:
                raise ValueError
            sides = np.fromiter(chain.from_iterable(sizes), np.float64, 2 * len(sizes)).reshape(-1, 2)
        except (TypeError, ValueError, OverflowError):
            sides = np.array(list(map(_sides, rows, sizes)))
        if not (usable := (sides >= 1) & (sides <= LONGEST_SIDE) & (sides == np.floor(sides))).all():
            raise self._size_error(rows[place := usable.argmin() // 2], sides[place])
        return sides

    def to_runs(self, backend: Backend, status: Array, threshold: float = 0.5) -> Masks:
        """The runs must not be used unless `status` turns out to have no fault."""
        only_dense = self._stacks and not self._encoded and not self._polygons
        if only_dense and backend.device != "cpu" and all(device_of(s.array, "masks") == "cpu" for s in self._stacks):
            # Reading host memory takes less time than sending it, and the runs are small.
            return Masks(*(backend.upload(part.data) for part in self.to_runs(backend_for("cpu"), status, threshold)))
        builder = Builder(backend, self.sizes)
        if self._polygons:
            rows = self.polygon_rows
            refuse_any(
                rows,
                ~((self.sizes[rows] > 0) & (self.sizes[rows] <= LONGEST_SIDE)).all(axis=1),
                f"is a polygon, so its image needs a height and a width from 1 to {LONGEST_SIDE:,}. Add them",
            )
            add_polygons(builder, rows, read_outlines(rows, self._polygons, self._fewest_points))
        if self._stacks:
            add_dense(builder, self._stacks, self._kept, threshold)
        for rows, counts in self._encoded:
            if isinstance(counts[0], str | bytes):
                add_strings(builder, rows, counts, status)
            else:
                add_counts(builder, rows, counts)
        return builder.finish()

"""Sorts a batch's masks by the form they come in, and brings them all to runs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Table, backend_for
from gpucoco.data.batches import as_array
from gpucoco.errors import option
from gpucoco.geometry.masks import rle
from gpucoco.geometry.masks.dense import Stack, add_pieces, as_stack, dense_pieces, run_together
from gpucoco.geometry.masks.polygons import add_polygons, read_outlines
from gpucoco.geometry.masks.runs import LONGEST_SIDE, BadMask, Builder, Integers, Masks, new_table, refuse_any

_PLAIN = {dict, list, type(None)}


class BadLayout(Exception):
    """The masks do not go with the rows. The message completes a sentence about the field."""


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__dlpack__")


def _usable(sides: NDArray[np.float64]) -> bool:
    return bool((np.rint(np.minimum(np.maximum(sides, 1), LONGEST_SIDE)) == sides).all())


def _size_error(row: int, size: Any) -> BadMask:
    return BadMask(
        row, f"has the size {size!r:.60}; it must be [height, width], whole numbers from 1 to {LONGEST_SIDE:,}"
    )


def _tidy_rle(row: int, entry: Any) -> dict[str, Any]:
    """The RLE with a checked size, and with bytes for a string."""
    if entry is None:
        raise BadMask(
            row, f"is missing. Give it a mask, remove the record, or score boxes ({option('iou_type', 'bbox')})"
        )
    if not isinstance(entry, Mapping) or not {"size", "counts"} <= entry.keys():
        raise BadMask(row, f'is {entry!r:.60}; it must be a list of polygons, or an RLE with "size" and "counts"')
    try:
        sides = np.asarray(entry["size"], np.float64)
    except (TypeError, ValueError, OverflowError):
        sides = np.empty(0)
    if sides.shape != (2,) or not _usable(sides):
        raise _size_error(row, entry["size"])
    counts = entry["counts"].encode(errors="surrogatepass") if isinstance(entry["counts"], str) else entry["counts"]
    return {"size": sides.tolist(), "counts": bytes(counts) if isinstance(counts, bytes | bytearray) else counts}


def spread(masks: Any, shape: tuple[int, ...]) -> tuple[list[Stack], Sequence[Any]]:
    """The dense arrays, and an entry for each row of a batch of `shape`: its COCO segmentation, or None.

    Without any segmentation the list may be empty.
    """
    rows = math.prod(shape)
    if isinstance(masks, rle.PackedRles) and shape == (len(masks),):
        return [], masks
    if _is_array(masks) and getattr(masks, "dtype", None) != np.dtype(object):
        array = as_array(masks, "masks")
        if tuple(array.shape[:-2]) not in (shape, (*shape, 1)):
            wanted = ", ".join(map(str, shape))
            raise BadLayout(f"has shape {list(array.shape)}; it must be [{wanted}, H, W] or [{wanted}, 1, H, W]")
        return [as_stack(array, tuple(array.shape))], []
    if isinstance(masks, str | bytes | Mapping) or not hasattr(masks, "__len__"):
        raise BadLayout(
            f"is a {type(masks).__name__}; it must be an array, a list of arrays or a list of segmentations"
        )
    if len(shape) == 1:
        stacks, entries, count = _spread_list(masks if type(masks) is list else list(masks), 0)
        if count != rows:
            raise BadLayout(f"has {count} masks, but there are {rows} rows")
        return stacks, entries
    if len(masks) != shape[0]:
        raise BadLayout(f"has {len(masks)} entries; in a padded batch it must have one for each of {shape[0]} images")
    stacks = []
    entries = [None] * rows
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
        stacks.append(as_stack(array, shape, first_row + count))
        count = stacks[-1].end_row - first_row
    return stacks, [*entries, *[None] * (count - len(entries))] if entries else [], count


def _equal_neighbours(stacks: Sequence[Stack]) -> list[list[Any]]:
    """The first row, the end row and the size of each series of adjacent stacks of one size."""
    series: list[list[Any]] = []
    for stack in stacks:
        if series and series[-1][1] == stack.first_row and series[-1][2] == stack.size:
            series[-1][1] = stack.end_row
        else:
            series.append([stack.first_row, stack.end_row, stack.size])
    return series


class Forms:
    """The kept masks of a batch, by form.

    Attributes:
        sizes: [N, 2] height and width. They are 0 for a row that is not kept, and for a polygon until the caller has
            set them.
    """

    def __init__(
        self, stacks: Sequence[Stack], entries: Sequence[Any], kept: NDArray[np.bool_], fewest_points: int = 3
    ) -> None:
        self._stacks = stacks
        self._kept = kept
        self._fewest_points = fewest_points
        self.sizes = np.zeros((len(kept), 2), np.int64)
        self.polygon_rows = np.empty(0, np.int64)
        self.polygons: Sequence[Any] = ()
        self._strings: tuple[Integers, rle.Text] | None = None
        self._counted: dict[int, Any] = {}
        listed = kept.copy() if stacks else kept
        for first_row, end_row, (height, width) in _equal_neighbours(stacks):
            rows = slice(first_row, end_row)
            self.sizes[rows, 0] = height
            self.sizes[rows, 1] = width
            listed[rows] = False
            if not (0 < height <= LONGEST_SIDE and 0 < width <= LONGEST_SIDE) and kept[rows].any():
                raise _size_error(first_row + int(kept[rows].argmax()), [height, width])
        if stacks and not kept.all():
            self.sizes[~kept] = 0
        if len(rows_left := np.flatnonzero(listed)):
            entries = entries or [None] * len(kept)
            self._sort(rows_left, entries if len(rows_left) == len(kept) else [entries[r] for r in rows_left.tolist()])

    @classmethod
    def of_sizes(cls, sizes: NDArray[np.int32]) -> Forms:
        """For masks that are made at these sizes [N, 2]."""
        forms = cls([], [], np.zeros(len(sizes), np.bool_))
        forms.sizes[:] = sizes
        if (too_long := (sizes > LONGEST_SIDE).any(axis=1)).any():
            raise _size_error(int(too_long.argmax()), sizes[too_long.argmax()].tolist())
        return forms

    def _sort(self, rows: Integers, entries: Sequence[Any]) -> None:
        with contextlib.suppress(TypeError, LookupError, ValueError, OverflowError, RuntimeError):
            return self._take_strings(rows, entries)
        polygons = {}
        strings = {}
        for row, entry in zip(rows.tolist(), entries, strict=True):
            if type(entry) is list and len(entry) == 1 and type(entry[0]) is dict:
                entry = entry[0]
            if isinstance(entry, (list, tuple)):
                polygons[row] = entry
            elif isinstance((tidy := _tidy_rle(row, entry))["counts"], bytes):
                strings[row] = tidy
            else:
                self.sizes[row] = tidy["size"]
                self._counted[row] = tidy["counts"]
        self.polygon_rows = np.array(list(polygons), np.int64)
        self.polygons = list(polygons.values())
        if strings:
            self._take_strings(np.array(list(strings)), list(strings.values()))

    def _take_strings(self, rows: Integers, rles: Sequence[Any]) -> None:
        """Raises, and changes nothing, unless all are compressed RLEs in good order."""
        text, sizes, repeats = rle.gather(rles)
        sides = np.array(sizes, np.float64)
        if sides.shape != (len(sizes), 2) or not _usable(sides):
            raise ValueError
        positions = slice(None) if len(rows) == len(self.sizes) else rows
        self.sizes[positions] = sides.astype(np.int64).repeat(repeats, axis=0)
        self._strings = rows, text

    def measure(self, backend: Backend, status: Array, threshold: float | None = None) -> tuple[Masks, Table]:
        """`to_runs`, except that if all masks are compressed RLEs, it returns their strings instead of their runs."""
        if self._strings is None or self._stacks or self.polygons or self._counted:
            return self.to_runs(backend, status, threshold), {}
        masks = Builder(backend, new_table(backend, self.sizes)).finish()
        return masks, rle.measure_strings(backend, masks.table, *self._strings, status)

    def to_runs(self, backend: Backend, status: Array, threshold: float | None = None) -> Masks:
        """All the masks as runs, which must not be used unless `status` turns out to have no fault."""
        cpu = backend_for("cpu")
        only_dense = self._stacks and not (self.polygons or self._strings or self._counted)
        if only_dense and backend is not cpu and all(stack.device == cpu.device for stack in self._stacks):
            # Reading host memory takes less time than sending it, and the runs are small.
            found = cpu.zeros(status.shape, np.uint64)
            masks = self.to_runs(cpu, found, threshold)
            if cpu.download(found).any():
                backend.launch("adopt_faults", 1, found=backend.adopt(found, cpu), status=status)
            return Masks(backend.adopt(masks.table, cpu), backend.adopt(masks.runs, cpu))
        builder = Builder(backend, new_table(backend, self.sizes))
        if self.polygons:
            rows = self.polygon_rows
            refuse_any(
                rows,
                ~((self.sizes[rows] > 0) & (self.sizes[rows] <= LONGEST_SIDE)).all(axis=1),
                f"is a polygon, so its image needs a height and a width from 1 to {LONGEST_SIDE:,}. Add them",
            )
            add_polygons(builder, rows, self.sizes[rows], read_outlines(rows, self.polygons, self._fewest_points))
        for _, device, row, *_ in self._stacks:
            if device not in (cpu.device, backend.device):
                raise BadMask(
                    row, f"is on {device}, but the other arrays are on {backend.device}; put them on one device"
                )
        if self._stacks:
            image = backend.upload(self._kept.astype(np.int32) - 1)
            pieces = dense_pieces(backend, self._stacks, builder.table, image, threshold, status)
            run_together(backend, [add_pieces(builder, pieces)])
        if self._strings:
            rle.add_strings(builder, *self._strings, status)
        if self._counted:
            rows = np.array(list(self._counted))
            rle.add_counts(builder, rows, self.sizes[rows], list(self._counted.values()))
        return builder.finish()

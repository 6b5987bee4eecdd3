"""COCO's run-length encoding to runs, and back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, starts
from gpucoco.backend.status import decode_fault
from gpucoco.geometry.masks.runs import FIELDS, BadMask, Builder, Integers, Masks

BAD_TEXT = "has counts that are not a COCO run-length string. Write them as mask.encode gives them, decoded as ASCII"
BAD_SUM = "has run lengths that do not add up to its size, height times width. Encode the mask again"
_BLOCK = 512  # RLEs; their Python objects stay in the cache over the several passes


class Text(NamedTuple):
    """Compressed RLEs, end to end."""

    characters: NDArray[np.uint8]
    lengths: Integers


class PackedRles(Sequence[Any]):
    """A list of compressed RLEs whose dicts are made only on request."""

    def __init__(self, text: Text, sizes: Integers) -> None:
        self.text, self.sizes, self._starts = text, sizes, starts(text.lengths)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        size = self.sizes[row].tolist()
        return {
            "size": size,
            "counts": self.text.characters[self._starts[row] : self._starts[row + 1]].tobytes().decode(),
        }


def gather(rles: Sequence[Any]) -> tuple[Text, Any, Any]:
    """Also the sizes, and how many RLEs in a row have each. Raises unless the counts are all text or all bytes."""
    if isinstance(rles, PackedRles):
        return rles.text, rles.sizes, 1
    characters, lengths, filled = np.empty(0, np.uint8), np.empty(len(rles), np.int64), 0
    sizes, repeats = [], []
    for first in range(0, len(rles), _BLOCK):
        block = rles[first : first + _BLOCK]
        counts = [rle["counts"] for rle in block]
        joined = b"".join(counts) if type(counts[0]) is bytes else "".join(counts).encode("ascii")
        if (end := filled + len(joined)) > len(characters):
            # Twice the likely total, so that it is seldom copied. Pages that stay untouched cost nothing.
            room = min(2 * end * len(rles) // (first + len(block)), 8 * end + (256 << 20))
            characters, earlier = np.empty(room, np.uint8), characters
            characters[:filled] = earlier[:filled]
        characters.data[filled:end], filled = joined, end
        lengths[first : first + _BLOCK] = np.fromiter(map(len, counts), np.int64, len(counts))
        for size, same in groupby(block, itemgetter("size")):
            sizes.append(size)
            repeats.append(len(list(same)))
    if lengths.sum() != filled:  # an array of counts passed for bytes
        raise TypeError
    return Text(characters[:filled], lengths), sizes, repeats


class Strings(NamedTuple):
    """Compressed RLEs on a device, in chunks, whose masks have an area and a box but no runs yet."""

    string_rows: Array
    first_chunk: Array
    characters: Array
    first_character: Array
    chunk_states: Array

    def launch(self, backend: Backend, kernel: str, table: Array, base: int, *arguments: Any) -> None:
        group = len(self.string_rows), self.string_rows, self.first_chunk, table, base
        text, chunks = (self.characters, self.first_character, _chunk_length(backend)), len(self.chunk_states)
        cost = len(self.characters) // chunks // 4 + 1
        backend.launch(kernel, chunks, group, text, self.chunk_states, *arguments, cost=cost)


def _chunk_length(backend: Backend) -> int:
    return max(32, backend.chunk_rows)


def survey(backend: Backend, table: Array, rows: Integers, text: Text, status: Array) -> Strings:
    """Malformed strings are reported through `status`."""
    first_chunk = starts(np.maximum(text.lengths - 1, 0) // _chunk_length(backend) + 1)
    arrays: list[NDArray[Any]] = [rows, first_chunk, text.characters, starts(text.lengths)]
    strings = Strings._make((*map(backend.upload, arrays), backend.empty((first_chunk[-1], 4), np.uint64)))
    if first_chunk[-1] > len(rows):
        strings.launch(backend, "sum_rle_chunks", table, 0)
        backend.launch("chain_rle_chunks", len(rows), strings.first_chunk, strings.chunk_states)
    strings.launch(backend, "survey_rle_strings", table, 0, status)
    return strings


def add_strings(builder: Builder, rows: Integers, text: Text, status: Array) -> None:
    backend, base, room = builder.backend, builder.filled, np.zeros(len(builder.sizes), np.int64)
    room[rows] = text.lengths // 2  # a run takes at least two characters
    first_run, strings = starts(room), survey(backend, builder.table, rows, text, status)
    runs = builder.add(backend.zeros((first_run[-1], 2), np.uint32))  # Most masks leave part of their room unwritten.
    strings.launch(backend, "read_rle_strings", builder.table, base, backend.upload(first_run), runs)


def checked_counts(row: int, counts: Any, pixels: int) -> Integers:
    try:
        numbers = np.asarray(counts, np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(())
    if numbers.ndim != 1 or not ((numbers >= 0) & (numbers <= pixels) & (numbers == np.floor(numbers))).all():
        raise BadMask(
            row, "has counts that are neither a run-length string nor a list of whole numbers that fit its size"
        )
    if numbers.sum() != pixels:
        raise BadMask(row, BAD_SUM)
    return numbers.astype(np.int64)


def raise_fault(status: NDArray[np.uint64]) -> None:
    """For downloaded status words that only the codec has written to."""
    if word := int(status.flat[0]):
        fault, row = decode_fault(word)
        raise BadMask(row, BAD_TEXT if fault == "BAD_RLE_TEXT" else BAD_SUM)


def add_counts(builder: Builder, rows: Integers, count_lists: Sequence[Any]) -> None:
    backend, parts = builder.backend, builder.backend.mask_shares
    edges = [
        checked_counts(row, counts, pixels).cumsum(dtype=np.uint32)[: len(counts) // 2 * 2].reshape(-1, 2)
        for row, counts, pixels in zip(rows, count_lists, builder.sizes[rows].prod(axis=1).tolist(), strict=True)
    ]
    group = builder.group(rows, starts([len(own) for own in edges]))
    runs = builder.add(backend.upload(np.concatenate(edges)))
    backend.launch("adopt_runs", len(rows) * parts, group, runs, parts, cost=256)


def spell_counts(backend: Backend, counts: Integers) -> bytes:
    spellings = backend.empty(len(counts), np.uint64)
    backend.launch("spell_counts", len(counts), backend.upload(counts), spellings)
    return backend.download(spellings).tobytes().translate(None, b"\0")


def spell(backend: Backend, masks: Masks) -> list[dict[str, Any]]:
    """Each mask as {"size": [height, width], "counts": bytes}."""
    count, parts, runs = len(masks.table), backend.mask_shares, len(masks.runs)
    spellings = backend.zeros(2 * runs + count, np.uint64)  # The pool may have runs that belong to no mask.
    outputs = spellings[: 2 * runs], spellings[2 * runs :]
    backend.launch("spell_masks", count * parts, *masks, parts, *outputs, cost=512)
    text, table = backend.download(spellings).tobytes(), backend.download(masks.table)[:, : FIELDS["end"] + 1]
    return [
        {
            "size": [height, width],
            "counts": (text[16 * first : 16 * end] + text[tail : tail + 8]).translate(None, b"\0"),
        }
        for (height, width, first, end), tail in zip(table.tolist(), range(16 * runs, len(text), 8), strict=True)
    ]

"""COCO's run-length encoding to runs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Table, starts
from gpucoco.backend.source import struct
from gpucoco.backend.status import Status, decode_fault
from gpucoco.data.faults import FAULTS
from gpucoco.geometry.masks.runs import LONGEST_SIDE, BadMask, Builder, Integers, mask_group

_BLOCK = 512  # The Python objects of so many RLEs stay in the cache over the several passes.


class Text(NamedTuple):
    """Compressed RLEs, end to end."""

    characters: NDArray[np.uint8]
    lengths: Integers


class PackedRles(Sequence[Any]):
    """A list of compressed RLEs whose dicts are made only on request."""

    def __init__(self, text: Text, sizes: Integers) -> None:
        self.text = text
        self.sizes = sizes
        self._starts = starts(text.lengths)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        size = self.sizes[row].tolist()
        return {
            "size": size,
            "counts": self.text.characters[self._starts[row] : self._starts[row + 1]].tobytes().decode(),
        }


def gather(rles: Sequence[Any]) -> tuple[Text, Any, Any]:
    """The strings, the sizes, and how many consecutive RLEs have each. Raises unless all are text or all bytes."""
    if isinstance(rles, PackedRles):
        return rles.text, rles.sizes, 1
    characters = np.empty(0, np.uint8)
    lengths = np.empty(len(rles), np.int64)
    filled = 0
    sizes = []
    repeats = []
    for first in range(0, len(rles), _BLOCK):
        block = rles[first : first + _BLOCK]
        counts = [rle["counts"] for rle in block]
        joined = b"".join(counts) if type(counts[0]) is bytes else "".join(counts).encode("ascii")
        if (end := filled + len(joined)) > len(characters):
            # Twice the likely total, so it is seldom copied. Pages that stay untouched cost nothing.
            capacity = min(2 * end * len(rles) // (first + len(block)), 8 * end + (256 << 20))
            earlier = characters
            characters = np.empty(capacity, np.uint8)
            characters[:filled] = earlier[:filled]
        characters.data[filled:end] = joined
        filled = end
        lengths[first : first + _BLOCK] = np.fromiter(map(len, counts), np.int64, len(counts))
        for size, same in groupby(block, operator.itemgetter("size")):
            sizes.append(size)
            repeats.append(len(list(same)))
    if lengths.sum() != filled:  # An array of counts has passed for bytes.
        raise TypeError
    return Text(characters[:filled], lengths), sizes, repeats


def _chunk_length(backend: Backend) -> int:
    return max(32, backend.chunk_rows)


def _chunk_arguments(backend: Backend, strings: Table, table: Array, base: int = 0) -> dict[str, Any]:
    """What each kernel over the chunks of `measure_strings` takes."""
    characters = strings["characters"]
    return {
        "chunks": mask_group(table, strings["string_rows"], strings["first_chunk"], base),
        "text": {"characters": characters, "first": strings["first_character"], "chunk": _chunk_length(backend)},
        "states": strings["chunk_states"],
        "cost": len(characters) // len(strings["chunk_states"]) // 4 + 1,
    }


def measure_strings(backend: Backend, table: Array, rows: Integers, text: Text, status: Array) -> Table:
    """Gives these rows' masks their areas and boxes but no runs yet, and reports malformed strings in `status`.

    Returns the strings on the device, in chunks, for `read_runs`.
    """
    first_chunk = starts(np.maximum(text.lengths - 1, 0) // _chunk_length(backend) + 1)
    chunks = int(first_chunk[-1])
    positions = backend.upload_all([rows, first_chunk, starts(text.lengths)])
    strings = dict(zip(("string_rows", "first_chunk", "first_character"), positions, strict=True))
    strings["characters"] = backend.upload(text.characters)
    strings["chunk_states"] = backend.empty((chunks, len(struct("RleState"))), np.uint64)
    arguments = _chunk_arguments(backend, strings, table)
    if chunks > len(rows):
        backend.launch("sum_rle_chunks", chunks, **arguments)
        backend.launch("chain_rle_chunks", len(rows), first_chunk=strings["first_chunk"], states=arguments["states"])
    backend.launch("measure_rle_strings", chunks, **arguments, status=status)
    return strings


def read_runs(backend: Backend, strings: Table, table: Array, first_run: Array, runs: Array, base: int = 0) -> None:
    """Writes the runs of the measured masks to which `first_run` [N + 1] gives any space."""
    arguments = _chunk_arguments(backend, strings, table, base)
    backend.launch("read_rle_strings", len(strings["chunk_states"]), **arguments, first_run=first_run, runs=runs)


def add_strings(builder: Builder, rows: Integers, text: Text, status: Array) -> None:
    """Reads all these rows' strings, with no wait for their numbers of runs."""
    backend = builder.backend
    base = builder.filled
    most_runs = np.zeros(len(builder.table), np.int64)
    most_runs[rows] = text.lengths // 2  # A run takes at least two characters.
    first_run = starts(most_runs)
    strings = measure_strings(backend, builder.table, rows, text, status)
    runs = builder.add(backend.zeros((int(first_run[-1]), 2), np.uint32))  # Most masks leave some of these unwritten.
    read_runs(backend, strings, builder.table, backend.upload(first_run), runs, base)


def measure_one(cpu: Backend, given: Any) -> NDArray[np.float64] | None:
    """[5]: the tight box and the area of one sound compressed RLE, or None for anything else.

    Frameworks ask mask by mask, and this takes 4 microseconds where a batch of one takes 30.
    """
    try:
        height, width = map(operator.index, given["size"])
        counts = given["counts"] if type(given["counts"]) is bytes else given["counts"].encode()
    except (TypeError, KeyError, ValueError, AttributeError, IndexError):
        return None
    if not (0 < height <= LONGEST_SIDE and 0 < width <= LONGEST_SIDE):
        return None
    characters = cpu.upload(np.frombuffer(bytearray(counts), np.uint8))
    result = cpu.empty(5, np.float64)
    cpu.launch(
        "measure_one_rle", 1, characters=characters, length=len(counts), height=height, width=width, result=result
    )
    measured = cpu.download(result)
    return measured if measured[4] >= 0 else None


def _checked_counts(row: int, counts: Any, pixels: int) -> Integers:
    try:
        numbers = np.asarray(counts, np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(())
    if numbers.ndim != 1 or not ((numbers >= 0) & (numbers <= pixels) & (numbers == np.floor(numbers))).all():
        raise BadMask(
            row, "has counts that are neither a run-length string nor a list of whole numbers that fit its size"
        )
    if numbers.sum() != pixels:
        raise BadMask(row, FAULTS["BAD_RLE_SUM"].problem)
    return numbers.astype(np.int64)


def raise_fault(status: NDArray[np.uint64]) -> None:
    """Raises any fault in downloaded status words that only the codec has written to."""
    words = Status(*status.reshape(-1).tolist())
    if word := max(words.first_fault, words.first_non_finite):
        fault, row = decode_fault(word)
        raise BadMask(row, FAULTS[fault].problem)


def add_counts(builder: Builder, rows: Integers, sizes: Integers, count_lists: Sequence[Any]) -> None:
    """Reads these rows' uncompressed RLEs."""
    backend = builder.backend
    edges = [
        _checked_counts(row, counts, pixels).cumsum(dtype=np.uint32)[: len(counts) // 2 * 2].reshape(-1, 2)
        for row, counts, pixels in zip(rows, count_lists, sizes.prod(axis=1).tolist(), strict=True)
    ]
    own_rows, first_run = backend.upload_all([rows, starts([len(own) for own in edges])])
    group = mask_group(builder.table, own_rows, first_run, builder.filled)
    runs = builder.add(backend.upload(np.concatenate(edges)))
    backend.launch("adopt_runs", len(rows), group=group, runs=runs, cost=256)

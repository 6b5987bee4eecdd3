"""COCO's run-length encoding to runs, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucoco.backend import Array, Backend
from gpucoco.masks.runs import FIELDS, BadMask, Builder, Integers, Masks, shares, starts
from gpucoco.pipeline.faults import FAULTS


def add_strings(builder: Builder, rows: Integers, strings: Sequence[Any], status: Array) -> None:
    """The strings are all text or all bytes. Malformed ones are reported through `status`."""
    backend = builder.backend
    try:
        characters = "".join(strings).encode("ascii") if isinstance(strings[0], str) else b"".join(strings)
    except UnicodeEncodeError:
        row = next(row for row, string in zip(rows, strings, strict=True) if not string.isascii())
        raise BadMask(row, FAULTS["BAD_RLE_TEXT"][1]) from None
    lengths, chunk = np.fromiter(map(len, strings), np.int64, len(strings)), max(32, backend.chunk_rows)
    first_chunk = starts(np.maximum(lengths - 1, 0) // chunk + 1)
    group, chunks = builder.group(rows, first_chunk), int(first_chunk[-1])
    text = backend.upload(np.frombuffer(characters, np.uint8)), backend.upload(starts(lengths)), chunk
    states, cost = None, len(characters) // chunks + 1
    if chunks > len(rows):
        states = backend.empty((chunks, 4), np.uint64)
        backend.launch("sum_rle_chunks", chunks, group, text, states, cost=cost)
        backend.launch("chain_rle_chunks", len(rows), group, states)
    runs = builder.allocate(len(characters) // 2)
    backend.launch("read_rle_strings", chunks, group, text, states, runs, status, cost=cost)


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
        raise BadMask(row, FAULTS["BAD_RLE_SUM"][1])
    return numbers.astype(np.int64)


def add_counts(builder: Builder, rows: Integers, count_lists: Sequence[Any]) -> None:
    backend, parts = builder.backend, shares(builder.backend)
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
    count, parts, runs = len(masks.table), shares(backend), len(masks.runs)
    spellings = backend.empty(2 * runs + count, np.uint64)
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

"""Repeats an update's launches for the next batch of the same layout, with only the addresses and counters changed.

Most validation loops give hundreds of such batches, and checking and packing their arguments takes several times as
long as launching them.
"""

from __future__ import annotations

import functools
from struct import Struct
from typing import Any

import numpy as np

from gpucoco.backend import Backend, View
from gpucoco.backend.signature import kernel_signature
from gpucoco.data.batches import Batch
from gpucoco.data.ids import id_array
from gpucoco.errors import InvalidAnnotation
from gpucoco.stages.intake import BatchReader

_write_word = Struct("=Q").pack_into
# These are the kernels' words that hold each column's address.
_COLUMN_WORDS = {
    "image_ids": "ids.data",
    "category_ids": "labels.category_ids.data",
    "scores": "scores.data",
    "boxes": "boxes.column.data",
    "counts": "labels.counts.data",
    "valid": "labels.valid.data",
}
# These are the other words that change, each with its position among the values of `Replay.run`.
_OTHER_WORDS = {"claims.first_ticket": 0, "first": 1, "status": 2, "slot_image": 3, "labels.slot_image": 3}


@functools.cache
def _changing_words(kernel: str, columns: tuple[str, ...]) -> list[tuple[int, int]]:
    """The offset of each word of a kernel's arguments that changes, and the position of its value."""
    positions = _OTHER_WORDS | {_COLUMN_WORDS[name]: position for position, name in enumerate(columns, 4)}
    words = enumerate(kernel_signature(kernel).words())
    return [(8 * word, positions[name]) for word, name in words if name in positions]


class Replay:
    """The launches with which a reader brought a batch of boxes into a pending buffer.

    Attributes:
        reader: It describes the rows of every such batch, and holds no arrays.
        last_first: A batch that is written from a later row of the buffer would not fit it, or the budget.
    """

    def __init__(self, reader: BatchReader, last_first: int) -> None:
        self._backend: Backend = reader.backend
        self.reader = reader.detached()
        self.last_first = last_first
        self._box_format = reader.batch.box_format
        self._columns = [(name, type(getattr(reader.batch, name)), view[2:]) for name, view in reader.views.items()]
        self._absent = [name for name in (*_COLUMN_WORDS, "areas") if name not in reader.views]
        self._launches = [
            (kernel, items, bytearray(packed), _changing_words(kernel, tuple(reader.views)))
            for kernel, items, packed in reader.launches
        ]

    def views_of(self, batch: Batch) -> list[View] | None:
        """The batch's columns, or None if its layout is another."""
        if batch.box_format != self._box_format or batch.source:
            return None
        columns: dict[str, Any] = vars(batch)
        for name in self._absent:
            if columns[name] is not None:
                return None
        views = []
        for name, kind, layout in self._columns:
            value = columns[name]
            if type(value) is not kind:
                return None
            try:
                view = self._backend.view(id_array(value) if kind is list and name.endswith("_ids") else value, name)
            except InvalidAnnotation:
                return None
            if view[2:] != layout:
                return None
            views.append(view)
        return views

    def run(self, views: list[View], first_ticket: int, first: int, status: int) -> None:
        """`status` is the address of a zeroed `Status`."""
        backend = self._backend
        slot_image = backend.empty(self.reader.slots, np.int32)
        values = [first_ticket, first, status, slot_image.pointer] + [view.pointer for view in views]
        for kernel, items, packed, changing in self._launches:
            for offset, position in changing:
                _write_word(packed, offset, values[position])
            backend.launch_packed(kernel, items, packed)

"""Decides which of a metric's images are a sampler's repeats.

A loader's `image_id` may be a constant, a place in the batch, or unique only within one of several datasets. So images
are matched by position, and the ids are judged at the end, when all of them are known.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.distributed import exchange


class Image(NamedTuple):
    id: Id | None = None
    truth: int = 0  # a hash of its ground truth
    withdrawn: bool = False  # its update failed part of the way


class _Batch(NamedTuple):
    ids: torch.Tensor | list[Id]
    counts: list[int]
    objects: torch.Tensor


def read_ids(given: Sequence[Any]) -> torch.Tensor | list[Id] | None:
    """A copy of one `image_id` per image, left on its device. None unless each is a single number or text."""
    try:
        if not isinstance(given[0], torch.Tensor):
            return [plain_id(id) for id in given]
        return torch.stack(list(given)).reshape(len(given))
    except (TypeError, ValueError, RuntimeError):
        return None


class ImageLog:
    """The images given so far, in the evaluators' order: by rank, then by arrival."""

    def __init__(self) -> None:
        self._ranks: list[list[Image]] = [[]]
        self._unread: list[_Batch] = []  # reading a batch from a GPU would make `update` wait

    def add_named(self, ids: torch.Tensor | list[Id], counts: list[int], objects: torch.Tensor) -> None:
        """`objects` has a row of numbers for each object, and is kept."""
        self._unread.append(_Batch(ids, counts, objects))

    def add_unnamed(self, count: int, withdrawn: bool = False) -> None:
        self._read()[-1] += [Image(withdrawn=withdrawn)] * count

    def _read(self) -> list[list[Image]]:
        for ids, counts, objects in self._unread:
            rows, ends = objects.detach().cpu().double().numpy(), [0, *itertools.accumulate(counts)]
            hashes = [xxhash.xxh3_64_intdigest(rows[start:end].tobytes()) for start, end in itertools.pairwise(ends)]
            listed = ids if isinstance(ids, list) else [int(id) if id % 1 == 0 else None for id in ids.tolist()]
            self._ranks[-1] += map(Image, listed, hashes)
        self._unread = []
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        return {"_ranks": self._read(), "_unread": []}

    def gather(self, group: Any) -> ImageLog:
        gathered, (own,) = ImageLog(), self._read()
        gathered._ranks = [
            msgspec.json.decode(sent, type=list[Image]) for sent in exchange(msgspec.json.encode(own), group)
        ]
        return gathered

    def scored(self, score_sums: Callable[[], NDArray[Any]]) -> dict[Id, int]:
        """{name: position} of the images that count, in the order that breaks ties between equal scores.

        If the ids identify the images, that is each id's first image, by id. They do if every image has one, and images
        that share one have the same ground truth and, within a process, the same scores. (Across processes the scores
        may differ with the batch's padding.) Otherwise every image counts, and the ranks take turns as in torchmetrics.
        """
        ranks = self._read()
        images = [(rank, turn, image) for rank, own in enumerate(ranks) for turn, image in enumerate(own)]
        kept = [position for position, (_, _, image) in enumerate(images) if not image.withdrawn]
        first: dict[Any, int] = {}
        repeats = [(a, b) for b in kept if (a := first.setdefault(images[b][2].id, b)) != b]
        if None not in first and all(images[a][2] == images[b][2] for a, b in repeats):
            local = np.array([(a, b) for a, b in repeats if images[a][0] == images[b][0]]).T
            if not local.size or np.array_equal(*score_sums()[local]):
                return {id: first[id] for id in Ids(first).values}
        return dict(enumerate(sorted(kept, key=lambda position: images[position][1]) if ranks[1:] else kept))

"""Decides which of a metric's images are a sampler's repeats.

A loader's `image_id` may be a constant, a place in the batch, or unique only within one of several datasets. So images
are matched by position, and the ids are judged at the end, when all of them are known.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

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

    def scored(self) -> dict[Id, int]:
        """{name: position} of the images that count, in the order that breaks ties between equal scores.

        If every image has an id and a sampler's padding explains all repeats, that is each id's first image, by id.
        Otherwise every image counts, and the ranks take turns as in torchmetrics.
        """
        ranks = self._read()
        positions = itertools.count()
        kept = [
            [(at, image) for image, at in zip(own, positions, strict=False) if not image.withdrawn] for own in ranks
        ]
        in_turns = [entry for turn in itertools.zip_longest(*kept) for entry in turn if entry is not None]
        first: dict[Any, int] = {image.id: position for position, image in reversed(in_turns)}
        if None not in first and _repeats_are_padding([[image for _, image in own] for own in kept]):
            return {id: first[id] for id in Ids(first).values}
        return dict(enumerate(position for position, _ in in_turns))


def _repeats_are_padding(ranks: list[list[Image]]) -> bool:
    """Whether `DistributedSampler`, which Lightning uses too, could have made all the repeated ids.

    To even out the ranks it adds fewer images than there are ranks, so none in a single process. Each is the last of
    its rank, and is a copy of an image of another rank, with the same ground truth. The scores may differ, since they
    depend on the rest of the batch.
    """
    images = [image for own in ranks for image in own]
    distinct_ids = len({image.id for image in images})
    if distinct_ids == len(images):
        return True
    before_last = [image.id for own in ranks for image in own[:-1]]
    return (
        len(images) - distinct_ids < len(ranks)
        and len(set(images)) == distinct_ids  # images that share an id share their ground truth
        and len(set(before_last)) == len(before_last)
        and not any(own[-1] in own[:-1] for own in ranks if own)
    )

"""Decides which of a metric's images are a sampler's repeats.

A loader's `image_id` may be a constant, a position in the batch, or unique only within one of several datasets. So
images are matched by position, and the ids are judged at the end, when all of them are known.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from gpucoco.atomic import Change, assignment, publish
from gpucoco.backend.arrays import host_array, plain_tensor
from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.distributed import exchange
from gpucoco.torch.devices import all_on_host


class Image(NamedTuple):
    """What tells one image from another."""

    id: Id | None = None
    gt_hash: int = 0
    withdrawn: bool = False  # A metric that gpucoco 0.1.0 pickled may hold images of an update that failed.


class _Batch(NamedTuple):
    ids: torch.Tensor | list[Id] | None
    counts: list[int]
    gt_rows: torch.Tensor | None


def read_ids(given: Sequence[Any]) -> torch.Tensor | list[Id] | None:
    """A copy of one `image_id` per image, left on its device. None unless each is a single number or text."""
    try:
        if not isinstance(given[0], torch.Tensor):
            return [plain_id(id) for id in given]
        return torch.stack([plain_tensor(id, "image_id") for id in given]).reshape(len(given))
    except (TypeError, ValueError, RuntimeError):
        return None


class ImageLog:
    """The images given so far, in the evaluators' order: by rank, then by arrival."""

    _batches_read = 0

    def __init__(self, ranks: Sequence[Sequence[Sequence[Any]]] = ((),)) -> None:
        self._ranks = [[Image(*image) for image in own] for own in ranks]
        self._unread: list[_Batch] = []  # Reading a batch from a GPU would make `update` wait.

    def adding(self, ids: torch.Tensor | list[Id] | None, counts: list[int], gt_rows: torch.Tensor | None) -> Change:
        """`gt_rows` has a row of numbers for each annotation, and is kept. Without it or ids, images have no names."""
        return functools.partial(self._unread.append, _Batch(ids, counts, gt_rows))

    def leave_out(self, numbers: Sequence[int]) -> None:
        """Empties these batches, numbered from 0 as they were added, unless they have been read."""
        for number in numbers:
            if number >= self._batches_read:
                self._unread[number - self._batches_read] = _Batch(None, [], None)

    def _read(self) -> list[list[Image]]:
        images: list[Image] = []
        tensors = (part for batch in self._unread for part in batch if isinstance(part, torch.Tensor))
        copies = iter(all_on_host(tensors))
        for batch in self._unread:
            ids, counts, gt_rows = _Batch._make(next(copies) if torch.is_tensor(part) else part for part in batch)
            if ids is None or gt_rows is None:
                images += [Image()] * len(counts)
                continue
            rows = host_array(gt_rows, "targets").astype(float)
            runs = itertools.pairwise([0, *itertools.accumulate(counts)])
            hashes = [xxhash.xxh3_64_intdigest(rows[start:end].tobytes()) for start, end in runs]
            listed = ids if isinstance(ids, list) else [int(id) if id % 1 == 0 else None for id in ids.tolist()]
            images += map(Image, listed, hashes)
        counted = assignment(self, "_batches_read", self._batches_read + len(self._unread))
        publish(counted, functools.partial(self._ranks[-1].extend, images), functools.partial(self._unread.clear))
        return self._ranks

    def as_lists(self) -> list[list[tuple[Any, ...]]]:
        """What the constructor takes."""
        return [list(map(tuple, own)) for own in self._read()]

    def gather(self, group: Any, in_turns: bool = True) -> ImageLog:
        """Every rank's images, in a new log. Without `in_turns` they count as one rank's, rank after rank."""
        (own,) = self._read()
        ranks = [msgspec.json.decode(sent) for sent in exchange(msgspec.json.encode(own), group)]
        return ImageLog(ranks if in_turns else [list(itertools.chain(*ranks))])

    def scored(self) -> dict[Id, int]:
        """{name: position} of the images that count, in the order that breaks ties between equal scores.

        If every image has an id and a sampler's padding explains all repeats, that is each id's first image, by id.
        Otherwise every image counts, and the ranks take turns as in torchmetrics.
        """
        ranks = self._read()
        positions = itertools.count()
        kept = [
            [(position, image) for image, position in zip(own, positions, strict=False) if not image.withdrawn]
            for own in ranks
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

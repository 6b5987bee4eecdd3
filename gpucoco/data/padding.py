"""What a sampler's padding looks like. A repeated image is dropped only where this says that it is padding.

Padding evens out the ranks, and some samplers also fill up each rank's last batch. So it is little, and it comes last.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence, Set


def could_be_padding(repeats: int, given: int, ranks: int, *, fills_batches: bool = True) -> bool:
    """Whether so many repeats are few enough. Ranks that all count from 0 repeat at least a third of the ids."""
    return repeats < ranks or (fills_batches and 4 * repeats <= given)


def follows_padding(ids: Iterable[Hashable], seen: Set[Hashable], given: int) -> bool:
    """Whether a batch has new images, though the rank's `given` images so far include a repeat."""
    return given > len(seen) and any(id not in seen for id in ids)


def only_evens_out(ranks: Sequence[Sequence[tuple[Hashable, ...]]]) -> bool:
    """Whether `DistributedSampler` could have made every repeat. Each image is its id and then its ground truth.

    This is the test for ids that may not name images at all. Each repeat must be the last image of its rank, and a copy
    of one of another rank. Its scores may differ, since they depend on the rest of the batch.
    """
    images = [image for own in ranks for image in own]
    distinct = len({image[0] for image in images})
    before_last = [image[0] for own in ranks for image in own[:-1]]
    return distinct == len(images) or (
        could_be_padding(len(images) - distinct, len(images), len(ranks), fills_batches=False)
        and len(set(images)) == distinct
        and len(set(before_last)) == len(before_last)
        and not any(own[-1] in own[:-1] for own in ranks if own)
    )

"""Multi-rank evaluation on torch.distributed. Every rank of the group must make the same calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from gpucoco import Summary
from gpucoco.data.ids import Id
from gpucoco.errors import RankFailed
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.profiling import stage
from gpucoco.state.evaluator import Evaluator

E = TypeVar("E", bound=Evaluator)


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_alone(group: dist.ProcessGroup | None = None) -> bool:
    return not _in_group() or dist.get_world_size(group) == 1


def _transport_device(group: dist.ProcessGroup | None) -> torch.device:
    """Where tensors must lie for the group to send them. A group that names no backend has only its accelerator's."""
    entries = dist.get_backend_config(group).split(",")  # Such as "cuda:nccl". torch 2.0 also claims "cpu:nccl".
    kinds = [entry.partition(":")[0] for entry in entries if entry != "cpu:nccl"]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


@stage("gather")
def exchange(message: bytes, group: dist.ProcessGroup | None = None) -> list[memoryview]:
    """Every rank's bytes, by rank. No pickle is involved."""
    if not _in_group():
        return [memoryview(message)]
    device = _transport_device(group)

    def all_gather(mine: torch.Tensor) -> list[torch.Tensor]:
        everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
        dist.all_gather(everyones, mine, group=group)
        return [tensor.cpu() for tensor in everyones]

    lengths = [int(length) for length in all_gather(torch.tensor([len(message)], device=device))]
    padded = np.zeros(max(1, *lengths), np.uint8)
    padded[: len(message)] = np.frombuffer(message, np.uint8)
    received = all_gather(torch.from_numpy(padded).to(device))
    return [tensor.numpy()[:length].data for tensor, length in zip(received, lengths, strict=True)]


def exchange_json(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    return [msgspec.json.decode(sent) for sent in exchange(msgspec.json.encode(value), group)]


@contextmanager
def fail_together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """A context manager. If its block raises on one rank of `group`, the other ranks raise `RankFailed`.

    Ranks meet at the end of the block, which must make no collective calls of its own.
    """
    try:
        yield
    except Exception as error:
        exchange(f"{type(error).__name__}: {error}".encode(errors="replace"), group)
        raise
    for rank, failure in enumerate(exchange(b"", group)):
        if failure:
            raise RankFailed(f"rank {rank} failed with {bytes(failure).decode()}")


def gather(evaluator: E, group: dist.ProcessGroup | None = None) -> E:
    """A new evaluator with the images of every rank of `group`, on every rank. `evaluator` is unchanged.

    Of an image that several ranks have, as `DistributedSampler` arranges by padding, the lowest rank's copy is kept.
    Repeats that no padding explains are an error. Without a process group the result is a copy.
    """
    with fail_together(group):
        partial = evaluator.snapshot_to_partial(rank_id=dist.get_rank(group) if _in_group() else 0)
    partials = exchange(partial, group)
    options: dict[str, Any] = evaluator.options | {"duplicates": "first"}
    if evaluator.device != "cpu":
        options["device"] = evaluator.device
    with fail_together(group):
        return evaluator._merged(partials, options)


def snapshot(
    evaluator: StreamingEvaluator,
    group: dist.ProcessGroup | None = None,
    *,
    max_dets: Iterable[int] | None = None,
    image_ids: Iterable[Id] | Literal["submitted"] | None = None,
    category_ids: Iterable[Id] | None = None,
) -> Summary:
    """The `Summary` of every rank's `evaluator`, on every rank. All ranks of `group` must call it.

    `group` is a process group of torch.distributed, by default the whole world. The other options are those of
    `StreamingEvaluator.snapshot`. For label maps, call `gather` and then the result's own `snapshot`.
    """
    merged = gather(evaluator, group)
    with fail_together(group):
        return merged.finalize(max_dets=max_dets, image_ids=image_ids, category_ids=category_ids)

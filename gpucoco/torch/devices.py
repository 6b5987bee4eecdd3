"""How the torch classes share a device with a training loop. `within_reach` decides what goes to the host."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from gpucoco.backend import backend_for
from gpucoco.data.batches import Batch
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidAnnotation, WarnOnce
from gpucoco.evaluator import StreamingEvaluator

B = TypeVar("B", bound=Batch)


def joined(
    kind: type[B], dicts: Sequence[Mapping[str, Any]], keys: Collection[str], box_format: str, warn: WarnOnce
) -> B:
    """Per-image dicts as a batch on one device. Any of their tensors may have been left on the host."""
    try:
        columns = kind._join_dicts(dicts, keys)
    except InvalidAnnotation:  # One key's tensors may lie on several devices. Any other fault is raised again.
        columns = kind._join_dicts([_small_tensors_on_host(entry) for entry in dicts], keys)
    except (IndexError, TypeError) as error:
        raise InvalidAnnotation(f"{kind.KIND}: each tensor must have one row per object ({error})") from None
    batch = kind(box_format=box_format, **columns)
    try:
        batch.device()
    except InvalidAnnotation:
        return _brought_together(batch, warn)
    return within_reach(batch, "auto", warn)[0]


def _small_tensors_on_host(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    return {key: part.cpu() if key != "masks" and _holds_numbers(part) else part for key, part in entry.items()}


def _holds_numbers(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


def _is_on_host(column: Any) -> bool:
    if isinstance(column, list):
        return all(map(_is_on_host, column))
    return isinstance(column, np.ndarray) or (isinstance(column, torch.Tensor) and column.is_cpu)


def _brought_together(batch: B, warn: WarnOnce) -> B:
    """The host's columns follow the others only once those are within reach, since MPS would refuse a float64."""
    left = {name: column for name in batch.COLUMNS if _is_on_host(column := getattr(batch, name))}
    vars(batch).update(dict.fromkeys(left))
    batch, device = within_reach(batch, "auto", warn)

    def sent(column: Any) -> Any:
        if isinstance(column, list):
            return list(map(sent, column))
        tensor = torch.as_tensor(column)
        return tensor.to(device, non_blocking=not tensor.is_pinned())  # Pinned memory might be read after a reuse.

    vars(batch).update({name: sent(column) for name, column in left.items()})
    return batch


def all_on_host(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor on the host. Those of one device and dtype are copied together, which takes a single wait."""
    copies = list(tensors)
    alike = collections.defaultdict(list)
    for position, tensor in enumerate(copies):
        if not tensor.is_cpu:
            alike[tensor.device, tensor.dtype].append(position)
    for positions in alike.values():
        flat = [copies[position].reshape(-1) for position in positions]
        parts = torch.split(torch.cat(flat).cpu(), [part.numel() for part in flat])
        for position, part in zip(positions, parts, strict=True):
            copies[position] = part.reshape(copies[position].shape)
    return copies


def release_scratch(evaluators: Iterable[StreamingEvaluator]) -> None:
    """For the end of a validation. Training goes on, and torch cannot take back what gpucoco's pool has cached."""
    for device in {evaluator.device for evaluator in evaluators}:
        backend_for(device).release_memory()


_TOLD_OF_THE_COPY: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class WarnOncePerTraining(WarnOnce):
    """For evaluators that a training loop makes anew each epoch. Those of one `dataset` tell of a copy only once."""

    def __init__(self, dataset: object) -> None:
        super().__init__()
        self._dataset = dataset

    def __call__(self, findings: Iterable[tuple[str, str]]) -> None:
        if id(self._dataset) in _TOLD_OF_THE_COPY:
            self.given.add("unreachable")
        super().__call__(findings)
        if "unreachable" in self.given:
            with contextlib.suppress(TypeError):  # A path or a plain dict has no weak reference.
                _TOLD_OF_THE_COPY[id(self._dataset)] = self._dataset

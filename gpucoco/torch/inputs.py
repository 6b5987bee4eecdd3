"""The per-image dicts of `MeanAveragePrecision.update` as batches, by torchmetrics' rules."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from gpucoco.backend.arrays import plain_tensor
from gpucoco.data import objects
from gpucoco.data.batches import Detections, Targets
from gpucoco.data.frame import Frame
from gpucoco.data.ids import plain_id
from gpucoco.data.reach import B
from gpucoco.errors import InvalidAnnotation
from gpucoco.group import EvaluatorGroup, Names

Dicts = Sequence[Mapping[str, Any]]
_LARGE = "masks", "prototypes"
GEOMETRY_KEYS = {"bbox": "boxes", "segm": "masks"}


def evaluator_name(iou_type: str, average: str) -> str:
    return iou_type if average == "macro" else f"micro {iou_type}"


def for_average(name: str, side: B) -> B:
    """Micro averaging takes all classes for one."""
    if name in GEOMETRY_KEYS:
        return side
    return dataclasses.replace(side, category_ids=torch.zeros_like(torch.as_tensor(side.category_ids)))


def as_dicts(preds: Dicts, target: Dicts, geometry: Collection[str]) -> tuple[Dicts, Dicts]:
    if not isinstance(preds, Sequence) or not isinstance(target, Sequence) or len(preds) != len(target):
        raise InvalidAnnotation("preds and target must be lists of the same length, with one dict per image")
    return objects.as_dicts(preds, geometry), objects.as_dicts(target, geometry)


def read(
    preds: Dicts,
    target: Dicts,
    geometry: Collection[str],
    box_format: str,
    group: EvaluatorGroup,
    target_frame: Frame | None,
    options: Mapping[str, Any],
) -> tuple[Detections, Targets]:
    """`geometry` has "boxes", "masks" or both. The `options` are those of `Detections`."""
    keys = {"scores", *geometry, *(["boxes"] if options["mask_extent"] != "input" else [])}
    detections = _joined(Detections, preds, keys, group, box_format=box_format, **options)
    targets = _joined(Targets, target, {"iscrowd", "area", *geometry}, group, box_format=box_format, frame=target_frame)
    placed = [cast("list[int]", side.counts) for side in (detections, targets) if side._resamples_masks]
    if placed and preds and detections.image_sizes is targets.image_sizes is None:
        images = enumerate(zip(preds, target, map(any, zip(*placed, strict=True)), strict=True))
        detections.image_sizes = [_image_size(image, *each, bool(target_frame)) for image, each in images]
    for batch in (detections, targets):
        # torchmetrics takes centre boxes to corners first, and the round trip can change a width's last bit.
        if batch.box_format == "cxcywh" and batch.boxes is not None:
            batch.boxes, batch.box_format = corners(torch.as_tensor(batch.boxes)), "xyxy"
    # An area that is not positive counts as missing. If masks are scored at all, they stand in for it.
    counts_pixels = len(geometry) > 1 and targets.masks and not target_frame
    derived: Any = _pixel_counts(targets.masks).double() if counts_pixels else None
    if targets.areas is not None:
        given = torch.as_tensor(targets.areas)
        derived = torch.where(given > 0, given, torch.nan if derived is None else derived)
    targets.areas = derived
    return detections, targets


def _image_size(image: int, pred: Mapping[str, Any], entry: Mapping[str, Any], needed: bool, framed: bool) -> list[int]:
    """For a batch in which neither side's dicts all have an `image_size`. `framed` targets do not tell it."""
    for side in (pred, entry):
        if "image_size" in side:
            return cast("list[int]", torch.as_tensor(side["image_size"]).tolist())
    if not framed and len(shape := getattr(entry.get("masks"), "shape", ())) > 2:
        return list(shape[-2:])
    if needed:
        raise InvalidAnnotation(
            f"image {image} of the batch: a frame and small masks need its height and width. Give either of its dicts "
            f"an image_size{'' if framed else ', or its target masks of shape [N, H, W], where N may be 0'}"
        )
    return [1, 1]  # Nothing is placed on it.


def corners(boxes: torch.Tensor) -> torch.Tensor:
    """[N, 4] cxcywh as xyxy, rounded as torchvision rounds it."""
    if boxes.shape[1:] != (4,):  # They are empty, or the evaluator will refuse them.
        return boxes
    centres, halves = boxes[:, :2], 0.5 * boxes[:, 2:]
    return torch.cat([centres - halves, centres + halves], dim=1)


def _joined(kind: type[B], dicts: Dicts, keys: Collection[str], group: EvaluatorGroup, **options: Any) -> B:
    """A batch on one device, within the kernels' reach. Any of the dicts' tensors may have been left on the host."""
    try:
        columns = kind._join_dicts(dicts, keys)
    except InvalidAnnotation:  # One key's tensors may lie on several devices. Any other fault is raised again.
        columns = kind._join_dicts([_small_tensors_on_host(entry) for entry in dicts], keys)
    batch = kind(**objects.with_options(columns, options))
    try:
        return group.within_reach(batch)
    except InvalidAnnotation:
        left = {name: column for name in batch.COLUMNS if _is_on_host(column := getattr(batch, name))}
    # The host's columns follow the others only once those are within reach, since MPS would refuse a float64.
    vars(batch).update(dict.fromkeys(left))
    batch = group.within_reach(batch)
    vars(batch).update({name: _sent(column, batch.device()) for name, column in left.items()})
    return batch


def _small_tensors_on_host(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    small = (key for key, part in entry.items() if key not in _LARGE and torch.is_tensor(part) and not part.is_meta)
    return {**entry, **{key: entry[key].cpu() for key in small}}


def _is_on_host(column: Any) -> bool:
    if isinstance(column, list):
        return all(map(_is_on_host, column))
    return isinstance(column, np.ndarray) or (isinstance(column, torch.Tensor) and column.is_cpu)


def _sent(column: Any, device: str) -> Any:
    if isinstance(column, list):
        return [_sent(part, device) for part in column]
    tensor = torch.as_tensor(column)
    return tensor.to(device, non_blocking=not tensor.is_pinned())  # Pinned memory might be read after a reuse.


def _pixel_counts(masks: Any, step: int = 1) -> torch.Tensor:
    """Each mask's number of pixels, counting every `step`-th row and column."""
    if not all(getattr(part, "ndim", 0) >= 3 for part in masks):
        raise InvalidAnnotation("targets: masks must be one [N, H, W] tensor per image")
    sampled = (torch.as_tensor(part)[..., ::step, ::step] for part in masks)
    return torch.cat(
        [(p > 0.5 if p.is_floating_point() else p.bool()).flatten(1).sum(1, dtype=torch.int32) for p in sampled]
    )


def names(preds: Dicts, target: Dicts, targets: Targets) -> Names:
    """Copies, left on their device. Unless each `image_id` is one number or text, the images have no ids."""
    paths = [entry.get("file_name", pred.get("file_name")) for pred, entry in zip(preds, target, strict=True)]
    files = [os.fsdecode(path) if path is not None and isinstance(path, (str, os.PathLike)) else None for path in paths]
    try:
        given = [entry["image_id"] for entry in target]
        ids: Any
        if isinstance(given[0], torch.Tensor):
            ids = torch.stack([plain_tensor(id, "image_id") for id in given]).reshape(len(given))
        else:
            ids = [plain_id(id) for id in given]
        gt_rows = torch.empty(0)
        if (labels := torch.as_tensor(targets.category_ids)).numel():
            shapes = _pixel_counts(targets.masks, step=4) if targets.boxes is None else torch.as_tensor(targets.boxes)
            gt_rows = torch.column_stack([labels, shapes])
        return Names(ids, cast("list[int]", targets.counts), gt_rows, files)
    except (LookupError, RuntimeError, TypeError, ValueError):  # The evaluator names any fault of the ground truth.
        return Names(files=files)

"""Turns the batches of Ultralytics' validators into `Detections` and `Targets`, without a wait for the device.

A batch's GTs are flat, image after image. Their coordinates are fractions of the model's input, and boxes are centred.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpucoco import Detections, Frame, Targets
from gpucoco.data.reach import B

Tensors = dict[str, Any]  # one image's detections, or a batch
Columns = dict[str, Any]  # arguments of `Detections` or `Targets`
_RADIANS = {"angle_unit": "radians", "angle_direction": "clockwise"}
_MASK_STRIDE = 4  # The validator takes the input to be so many times the size of the prototypes.


class RawMasks(NamedTuple):
    """One image's masks before they are drawn. It has the signature of `ops.process_mask`, and takes its place."""

    prototypes: torch.Tensor  # [C, h, w]
    coefficients: torch.Tensor  # [N, C]
    boxes: torch.Tensor
    shape: Sequence[int]


def gt_counts(batch: Tensors) -> list[int]:
    """How many GTs each image has. It waits if the batch is on a device and has not been counted."""
    if "gt_counts" in batch:
        return list(batch["gt_counts"])
    counts: list[int] = np.bincount(
        batch["batch_idx"].cpu().numpy().astype(int), minlength=len(batch["im_file"])
    ).tolist()
    return counts


def pose_columns(preds: list[Tensors], batch: Tensors, joints: int) -> tuple[Columns, Columns]:
    """A model may give no third value for a keypoint. It is not read."""
    height, width = batch["img"].shape[2:]
    points = torch.cat([pred["keypoints"] for pred in preds])
    x, y, visibility = batch["keypoints"].reshape(-1, joints, 3).unbind(2)
    return (
        {"keypoints": points if points.shape[2] == 3 else torch.nn.functional.pad(points, (0, 1))},
        {"keypoints": torch.stack([x * width, y * height, visibility], 2)},
    )


def mask_columns(preds: list[Tensors], batch: Tensors, is_overlapped: bool) -> tuple[Columns, Columns]:
    """Overlapped GTs are one map for each image, in which its n-th GT has the value n + 1."""
    masks = [pred["masks"] for pred in preds]
    detections: Columns = {"masks": masks}
    if isinstance(masks[0], RawMasks):
        coefficients = torch.cat([each.coefficients for each in masks])
        prototypes = [each.prototypes.contiguous() for each in masks]  # Channels last would take thrice as long to sum.
        detections = {"prototypes": prototypes, "coefficients": coefficients}
    gt_masks = batch["masks"]
    if is_overlapped:
        counts = gt_counts(batch)
        narrow = torch.uint8 if max(counts) < 1 << 8 else torch.int32
        numbers = torch.cat([torch.arange(count, dtype=narrow) + 1 for count in counts])
        maps = gt_masks.to(narrow)[batch["batch_idx"].long()]
        gt_masks = maps == numbers.to(maps.device, non_blocking=True)[:, None, None]
    return detections, {"masks": gt_masks[: len(batch["batch_idx"])], "mask_threshold": 0.5}


def at_mask_size(detections: Detections, side: B) -> B:
    """A side as the validator compares masks: over the whole input, at the size of the detections' masks."""
    parts: Any = detections.masks if detections.prototypes is None else detections.prototypes
    height, width = parts[0].shape[1:]
    masks: Any = side.masks
    if masks is not None and (side is detections or masks.shape[1:] == (height, width)):
        return dataclasses.replace(side, frame=None, image_sizes=None)
    frame = Frame("stretch", (_MASK_STRIDE * height, _MASK_STRIDE * width))
    return dataclasses.replace(side, frame=frame, image_sizes=np.tile((height, width), (len(parts), 1)))


def _joined(parts: Sequence[Any]) -> Any:
    """A column of several batches. Any but a tensor or a list is an option, which they share."""
    if len(parts) == 1 or not isinstance(parts[0], list | torch.Tensor):
        return parts[0]
    return list(itertools.chain(*parts)) if isinstance(parts[0], list) else torch.cat(list(parts))


class Batches:
    """Batches that wait to be given to the evaluators together, which saves calls of torch too.

    Attributes:
        files: The path of each of their images.
    """

    def __init__(self, in_photographs: bool) -> None:
        """With `in_photographs`, the evaluators take shapes from the model's input to the original image."""
        self._in_photographs = in_photographs
        self._columns: list[tuple[Columns, Columns]] = []
        self._placements: list[tuple[float, ...]] = []
        self.files: list[str] = []

    def __len__(self) -> int:
        return len(self._columns)

    def add(self, preds: list[Tensors], batch: Tensors, shapes: tuple[Columns, Columns] = ({}, {})) -> None:
        """`shapes` has the two sides' masks or keypoints."""
        height, width = batch["img"].shape[2:]
        boxes, labels = batch["bboxes"], [pred["cls"] for pred in preds]
        detections = {
            "boxes": torch.cat([pred["bboxes"] for pred in preds]),
            "scores": torch.cat([pred["conf"] for pred in preds]),
            "category_ids": torch.cat(labels),
            "counts": [each.shape[0] for each in labels],
        }
        targets = {
            "boxes": boxes,
            "widths": boxes.new_full(boxes.shape[:1], width),  # Filling, unlike an upload, takes no wait.
            "heights": boxes.new_full(boxes.shape[:1], height),
            "category_ids": batch["cls"].reshape(-1),
            "counts": gt_counts(batch),
        }
        self._columns.append((detections | shapes[0], targets | shapes[1]))
        self.files += batch["im_file"]
        if self._in_photographs:
            for size, (gains, corner) in zip(batch["ori_shape"], batch["ratio_pad"], strict=True):
                self._placements.append((*size, *corner, min(gains), height, width))

    def _frame(self) -> Columns:
        """Both axes take one gain, so that OKS stays as it is. The loader's two differ by less than a pixel in all."""
        if not self._in_photographs:
            return {}
        sizes, corners, gains, inputs = np.hsplit(np.array(self._placements, float), [2, 4, 5])
        rectangles = np.hstack([corners, sizes[:, ::-1] * gains])
        return {"frame": Frame("letterbox", inputs.max(axis=0).tolist(), rectangles), "image_sizes": sizes.astype(int)}

    def sides(self) -> tuple[Detections, Targets]:
        """The GTs' boxes are rounded as the validator rounds them. Oriented boxes have an angle as a fifth value."""
        detections, targets = (
            {name: _joined([batch[name] for batch in side]) for name in side[0]}
            for side in zip(*self._columns, strict=True)
        )
        boxes, gt_boxes = detections.pop("boxes").float(), targets.pop("boxes")
        scale = torch.stack([targets.pop("widths"), targets.pop("heights")] * 2, 1)
        if boxes.shape[1] == 5:
            # YOLO26 can give a negative side, which the package's probabilistic IoU squares.
            boxes = torch.cat([boxes[:, :2], boxes[:, 2:4].abs(), boxes[:, 4:]], 1)
            gt_boxes = torch.cat([gt_boxes[:, :4] * scale, gt_boxes[:, 4:]], 1).reshape(-1, 5)
            detections |= {"rotated_boxes": boxes, **_RADIANS}
            targets |= {"rotated_boxes": gt_boxes, **_RADIANS}
        else:
            centres, halves = gt_boxes[:, :2], gt_boxes[:, 2:] / 2
            detections |= {"boxes": boxes, "box_format": "xyxy"}
            targets |= {"boxes": torch.cat([centres - halves, centres + halves], 1) * scale, "box_format": "xyxy"}
        frame = self._frame()
        return Detections(**detections, **frame), Targets(**targets, **frame)

"""A replacement for `pycocotools.mask`, with the same results. It copies arrays to the CPU, and runs there.

An RLE is {"size": [height, width], "counts": bytes}. Functions that take a list of RLEs take a single one too, and then
return a single result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import backend_for
from gpucoco.backend.arrays import copied_to_host, device_of, host_array
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.masks import codec, rle
from gpucoco.geometry.masks.dense import as_stack
from gpucoco.geometry.masks.forms import Forms
from gpucoco.geometry.masks.iou import describe_masks
from gpucoco.geometry.masks.polygons import box_outlines
from gpucoco.geometry.masks.runs import FIELDS, Masks

__all__ = ["area", "decode", "encode", "frPyObjects", "iou", "merge", "toBbox"]

Rle = dict[str, Any]
_CPU = backend_for("cpu")


def _on_host(given: Any, name: str) -> NDArray[Any]:
    return host_array(given if device_of(given, name) == "cpu" else copied_to_host(given, name), name)


def _to_runs(forms: Forms, with_runs: bool = True) -> Masks:
    status = _CPU.new_statuses()
    masks = forms.to_runs(_CPU, status) if with_runs else forms.measure(_CPU, status)[0]
    rle.raise_fault(status.data)
    return masks


def _read(rles: Any, with_runs: bool = True) -> Masks:
    rles = [rles] if isinstance(rles, Mapping) else list(rles)
    return _to_runs(Forms([], rles, np.ones(len(rles), np.bool_)), with_runs)


def _sizes(masks: Masks) -> NDArray[Any]:
    return _CPU.download(masks.table)[:, :2]


def _boxes(masks: Masks) -> NDArray[np.float64]:
    return _CPU.download(describe_masks(_CPU, masks)["box"])


def encode(bimask: Any) -> Any:
    """The RLE of a [H, W] mask, or a list of them for [H, W, N]. Any memory order and real dtype will do.

    An integer mask may hold 0 and one other value. A floating-point pixel must be from 0 to 1, and is set above 0.5.
    """
    pixels = _on_host(bimask, "bimask")
    if pixels.ndim not in (2, 3):
        raise InvalidAnnotation(f"bimask has shape {list(pixels.shape)}; it must be [H, W] or [H, W, N]")
    stack = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    if stack.size:
        forms = Forms([as_stack(stack, stack.shape)], [], np.ones(len(stack), np.bool_))
        rles = codec.encode_masks(_CPU, _to_runs(forms))
    else:
        rles = [{"size": list(mask.shape), "counts": b"0"} for mask in stack]
    return rles[0] if pixels.ndim == 2 else rles


def decode(rleObjs: Any) -> NDArray[np.uint8]:
    """[H, W, N] in Fortran order, from RLEs of one size."""
    masks = _read(rleObjs)
    sizes = _sizes(masks)
    if (sizes != sizes[:1]).any():
        raise InvalidAnnotation("the RLEs differ in size; decode them one at a time")
    pixels = codec.decode_masks(_CPU, masks, *(sizes[0].tolist() if len(sizes) else (0, 0)))
    return pixels[:, :, 0] if isinstance(rleObjs, Mapping) else pixels


def area(rleObjs: Any) -> Any:
    """uint32 [N]: the number of pixels in each mask."""
    if (measured := rle.measure_one(_CPU, rleObjs)) is not None:
        return np.uint32(measured.item(4))
    pixels = _CPU.download(_read(rleObjs, with_runs=False).table)[:, FIELDS["pixels"]].astype(np.uint32)
    return pixels[0] if isinstance(rleObjs, Mapping) else pixels


def toBbox(rleObjs: Any) -> NDArray[np.float64]:
    """[N, 4]: each mask's tight box as x, y, width and height."""
    if (measured := rle.measure_one(_CPU, rleObjs)) is not None:
        return measured[:4]
    boxes = _boxes(_read(rleObjs, with_runs=False))
    return boxes[0] if isinstance(rleObjs, Mapping) else boxes


def merge(rleObjs: Sequence[Rle], intersect: int = 0) -> Rle:
    """The union of the masks, or their intersection. With none, or with differing sizes, an RLE of size [0, 0]."""
    if len(rleObjs) == 1 and rle.measure_one(_CPU, rleObjs[0]) is not None:
        size = list(map(int, rleObjs[0]["size"]))
        counts = rleObjs[0]["counts"]
        return {"size": size, "counts": counts.encode() if isinstance(counts, str) else counts}
    masks = _read(rleObjs)
    sizes = _sizes(masks)
    if not len(sizes) or (sizes != sizes[0]).any():
        return {"size": [0, 0], "counts": b""}
    merged = codec.merge_masks(_CPU, masks, sizes[0], depth=len(sizes) if intersect else 1)
    return codec.encode_masks(_CPU, merged)[0]


def frPyObjects(pyobj: Any, h: int, w: int) -> Any:
    """RLEs from a list of polygons, of uncompressed RLEs or of xywh boxes. One of these alone gives one RLE."""
    if isinstance(pyobj, Mapping) or (len(pyobj) and np.isscalar(pyobj[0])):
        return frPyObjects([pyobj], h, w)[0]
    if not len(pyobj):
        return []
    if isinstance(pyobj[0], Mapping):
        sizes = _sizes(_read(pyobj, with_runs=False)).tolist()
        counts = (codec.encode_counts(_CPU, np.array(own["counts"], np.int64)) for own in pyobj)
        return [{"size": size, "counts": text} for size, text in zip(sizes, counts, strict=True)]
    outlines = box_outlines(_as_boxes(pyobj, "pyobj")) if len(pyobj[0]) == 4 else [[part] for part in pyobj]
    forms = Forms([], outlines, np.ones(len(outlines), np.bool_), fewest_points=0)
    forms.sizes[:] = h, w
    return codec.encode_masks(_CPU, _to_runs(forms))


def _as_boxes(given: Any, name: str) -> NDArray[np.float64]:
    boxes = _on_host(given, name)
    if boxes.shape[-1:] != (4,) or boxes.ndim > 2 or boxes.dtype.kind not in "iuf":
        raise InvalidAnnotation(f"{name} must be [N, 4] boxes, like its first entry or the other argument")
    return boxes.reshape(-1, 4).astype(np.float64)


def iou(dt: Any, gt: Any, pyiscrowd: Any) -> Any:
    """[D, G]: the IoU of two lists of RLEs or of xywh boxes; an empty list if either is empty.

    For a crowd the divisor is the detection's area. Masks whose sizes differ and whose tight boxes overlap get -1.
    """
    if not len(dt) or not len(gt):
        return []
    if len(pyiscrowd) != len(gt):
        raise InvalidAnnotation(
            f"iscrowd has {len(pyiscrowd)} entries; it must have one for each of the {len(gt)} in gt"
        )
    is_crowd = _on_host(pyiscrowd, "iscrowd").astype(np.bool_)
    flags = _CPU.upload(is_crowd * np.uint8(enum("Treatment")["IOU_OVER_DETECTION"]))

    def box_iou(boxes: NDArray[np.float64], gt_boxes: NDArray[np.float64]) -> NDArray[np.float64]:
        return codec.box_iou_matrix(_CPU, _CPU.upload(boxes), _CPU.upload(gt_boxes), flags)

    if not isinstance(dt[0], Mapping) or not isinstance(gt[0], Mapping):
        return box_iou(_as_boxes(dt, "dt"), _as_boxes(gt, "gt"))
    detections = _read(dt)
    gts = _read(gt)
    values = codec.mask_iou_matrix(_CPU, detections, gts, flags)
    if (differ := (_sizes(detections)[:, None] != _sizes(gts)).any(axis=2)).any():
        values[differ] = np.where(box_iou(_boxes(detections), _boxes(gts))[differ] > 0, -1, 0)
    return values

"""Between torchmetrics' per-image dicts and COCO's files."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpucoco.compat import COCO, mask
from gpucoco.data.encoding import to_json
from gpucoco.io.output import replacing
from gpucoco.torch.inputs import corners

Record = dict[str, Any]
Tensors = dict[str, torch.Tensor]
_COLUMNS = {  # {key of a dict: (field of a record, dtype)}
    "scores": ("score", torch.float32),
    "labels": ("category_id", torch.int32),
    "iscrowd": ("iscrowd", torch.int32),
    "area": ("area", torch.float32),
    "boxes": ("bbox", torch.float32),
}


def _xywh(boxes: torch.Tensor, box_format: str) -> torch.Tensor:
    """Goes by way of the corners and stays in the boxes' dtype, as the metric does."""
    first, second = (corners(boxes) if box_format == "cxcywh" else boxes).chunk(2, dim=1)
    return torch.cat([first, second if box_format == "xywh" else second - first], dim=1)


def as_records(entry: Mapping[str, Any], geometry: Collection[str], box_format: str) -> list[Record]:
    """One image's detections or GTs, without ids. `geometry` has "boxes", "masks" or both."""
    if not len(entry.get("labels", ())):
        return []
    given = {key: torch.as_tensor(entry[key]) for key in ("scores", "labels", "iscrowd", "area") if key in entry}
    fields = {_COLUMNS[key][0]: column.tolist() for key, column in given.items()}
    if "boxes" in geometry:
        fields["bbox"] = _xywh(torch.as_tensor(entry["boxes"]).reshape(-1, 4), box_format).tolist()
        areas = [width * height for _, _, width, height in fields["bbox"]]
    if "masks" in geometry:
        dense = torch.as_tensor(entry["masks"]).flatten(0, -3) > 0.5
        rles = mask.encode(np.asfortranarray(dense.permute(1, 2, 0).cpu().numpy(), np.uint8))
        fields["segmentation"] = [rle | {"counts": rle["counts"].decode()} for rle in rles]
        areas = mask.area(rles).tolist()
    fields["area"] = [own if own > 0 else area for own, area in zip(fields.get("area", areas), areas, strict=True)]
    fields["iscrowd"] = list(map(int, fields.get("iscrowd", [0] * len(areas))))
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


def write(name: str, images: Sequence[Sequence[list[Record]]]) -> None:
    """`images` has each image's detections and GTs. An image's id is its position, and records count from 1."""
    sides: tuple[list[Record], list[Record]] = ([], [])
    listed: list[Record] = [{"id": position} for position in range(len(images))]
    for image, pair in zip(listed, images, strict=True):
        for side, records in zip(sides, pair, strict=True):
            side += [{"id": id, "image_id": image["id"], **each} for id, each in enumerate(records, len(side) + 1)]
            if records and "segmentation" in records[0]:
                image["height"], image["width"] = records[0]["segmentation"]["size"]
    labels = sorted({record["category_id"] for side in sides for record in side})
    categories = [{"id": label, "name": str(label)} for label in labels]
    target = {"info": {}, "images": listed, "annotations": sides[1], "categories": categories}
    for suffix, contents in (("preds", sides[0]), ("target", target)):
        with replacing(f"{name}_{suffix}.json") as file:
            file.write(to_json(contents))


def read(
    preds: str | os.PathLike[str], target: str | os.PathLike[str], geometry: Collection[str]
) -> tuple[list[Tensors], list[Tensors]]:
    """The dicts of every image that has a GT, in the order of their first annotations."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(target)
        results = truth.loadRes(preds)

    def as_dict(records: list[Record], *keys: str) -> Tensors:
        columns = {key: _COLUMNS[key] for key in (*keys, *geometry) if key in _COLUMNS}
        entry = {key: torch.tensor([r[field] for r in records], dtype=dtype) for key, (field, dtype) in columns.items()}
        if "masks" in geometry:
            entry["masks"] = torch.from_numpy(np.array([truth.annToMask(record) for record in records], np.uint8))
        return entry

    return (
        [as_dict(results.imgToAnns.get(id, []), "scores", "labels") for id in truth.imgToAnns],
        [as_dict(records, "labels", "iscrowd", "area") for records in truth.imgToAnns.values()],
    )

"""One image's objects as other packages hold them, turned into dicts with torchvision's keys.

None of those packages is imported: an object is known by the name of its class and of its package.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from gpucoco.errors import InvalidAnnotation

BOX_FORMAT = "own_box_format"  # In a dict, it outranks the caller's `box_format`.
CLASS_NAMES = "own_class_names"  # {label: name}
# The other names that datasets on Hugging Face give to COCO's fields.
_OTHER_NAMES = {
    "category_id": ("category", "categories", "label"),
    "iscrowd": ("is_crowd",),
    "ignore": ("difficult",),
}
_KINDS = {"supervision.Detections", "ultralytics.Results", "torchvision.BoundingBoxes"}


def _find_kind(cls: type) -> str | None:
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next(filter(_KINDS.__contains__, names), None)


_kind = cast("Callable[[type], str | None]", functools.lru_cache(256)(_find_kind))  # To mypy no class is hashable.


def is_image(value: object) -> bool:
    """Whether it is supervision's `Detections` or Ultralytics' `Results`."""
    return _kind(type(value)) in _READERS


def own_box_format(boxes: Any) -> str | None:
    """That of torchvision's `BoundingBoxes`. Any other array has none."""
    if _kind(type(boxes)) != "torchvision.BoundingBoxes":
        return None
    if (name := boxes.format.name) not in ("XYXY", "XYWH", "CXCYWH"):
        raise InvalidAnnotation(f"boxes has the format {name}. Convert oriented boxes to XYXYXYXY, and give as corners")
    return str(name.lower())


def as_dicts(images: Sequence[Any], keys: Collection[str]) -> Sequence[Any]:
    """`keys` are those that will be read. Anything that is not known is returned as it is."""
    is_plain = all(type(each) is dict and "labels" in each for each in images)
    if is_plain and not any(map(_kind, {type(each.get("boxes")) for each in images})):
        return images
    return [_as_dict(each, keys) for each in images]


def _as_dict(image: Any, keys: Collection[str]) -> Any:
    if is_image(image):
        return _READERS[_kind(type(image))](image, keys) | {BOX_FORMAT: "xyxy"}
    if not isinstance(image, Mapping):
        return image
    if "labels" not in image and ("objects" in image or "bbox" in image):
        return _from_hugging_face(image)
    return {**image, BOX_FORMAT: own} if (own := own_box_format(image.get("boxes"))) else image


def shared_box_format(dicts: Sequence[Mapping[str, Any]], counts: Sequence[int]) -> str | None:
    formats = {entry.get(BOX_FORMAT) for entry, count in zip(dicts, counts, strict=True) if count}
    if len(formats) > 1:
        raise InvalidAnnotation("the images' boxes differ in format, or only some state theirs; convert all to one")
    return formats.pop() if formats else next(filter(None, (entry.get(BOX_FORMAT) for entry in dicts)), None)


def with_options(columns: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A batch's arguments. The caller's options come first, except that boxes keep a format of their own."""
    return {**columns, **options, **{name: columns[name] for name in columns.keys() & {"box_format"}}}


def class_names_of(detections: Sequence[Any], targets: Sequence[Any]) -> dict[int, str]:
    """{label: name}, as far as either side's objects have names. The two sides' numbers must then mean the same."""
    found, true = _named_labels(detections), _named_labels(targets)
    labels_of = {name: label for label, name in found}
    # Classes are often spelled differently, or share a name, so only a name with no number in common is proof.
    agreed = {name for _, name in set(found) & set(true)}
    for label, name in true:
        if name in labels_of and name not in agreed:
            raise InvalidAnnotation(
                f"{name!r} is class {labels_of[name]} in the detections, and {label} in the ground truth. Number them "
                "alike, or give a StreamingEvaluator the ground truth as a dataset, with which classes go by name"
            )
    return dict(found + true)


def _named_labels(dicts: Sequence[Any]) -> list[tuple[int, str]]:
    named = (entry[CLASS_NAMES] for entry in dicts if isinstance(entry, dict) and CLASS_NAMES in entry)
    distinct = {id(names): names for names in named}  # A model's images share theirs.
    return sorted({pair for names in distinct.values() for pair in names.items()})


def _given(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {key: column for key, column in columns.items() if column is not None}


def hugging_face_columns(objects: Any) -> dict[str, Any]:
    """An image's `objects`, which are a dict of lists or a list of dicts, as a dict of lists with COCO's names."""
    # Under `with_format`, an empty list is an empty array.
    if (isinstance(objects, list) or getattr(objects, "ndim", 0) == 1) and all(
        isinstance(each, Mapping) for each in objects
    ):
        objects = {name: [each.get(name) for each in objects] for name in set().union(*objects)}
    if objects is not None and not isinstance(objects, Mapping):
        return {}
    columns = _given(objects or {}) or {"bbox": [], "category_id": []}
    for name, others in _OTHER_NAMES.items():
        if found := next(filter(columns.__contains__, (name, *others)), None):
            columns[name] = columns.pop(found)
    return columns


def _from_hugging_face(row: Mapping[str, Any]) -> dict[str, Any]:
    columns = hugging_face_columns(row.get("objects", row))
    if not {"bbox", "category_id"} <= columns.keys():
        raise InvalidAnnotation("an image's dict must have 'labels', or objects with a bbox and a category")
    own = {"boxes": columns["bbox"], "labels": columns["category_id"]} | _of_ground_truth(columns)
    return own | {key: row[key] for key in ("image_id", "file_name") if key in row}


def _of_ground_truth(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {key: columns[key] for key in ("area", "iscrowd", "ignore") if key in columns}


def _from_supervision(found: Any, keys: Collection[str]) -> dict[str, Any]:
    if found.class_id is None and len(found):
        raise InvalidAnnotation("supervision's Detections have no class_id; set it")
    labels = np.empty(0, np.int64) if found.class_id is None else found.class_id
    columns = {"labels": labels, "boxes": found.xyxy, "scores": found.confidence, "corners": found.data.get("xyxyxyxy")}
    columns |= _of_ground_truth(found.data)  # Its reader of COCO files keeps them there.
    if found.mask is not None and "masks" in keys:
        columns["masks"] = np.asarray(found.mask)
    if (names := found.data.get("class_name")) is not None:
        columns[CLASS_NAMES] = dict(zip(labels.tolist(), map(str, names), strict=True))
    return _given(columns)


def _from_ultralytics(result: Any, keys: Collection[str]) -> dict[str, Any]:
    found = result.boxes if result.obb is None else result.obb
    if found is None:
        raise InvalidAnnotation("these Results of Ultralytics have no boxes; they come from a model of another task")
    columns = {"labels": found.cls, "scores": found.conf, "boxes": found.xyxy}
    columns |= {"file_name": result.path, CLASS_NAMES: result.names}
    if result.obb is not None:
        columns["corners"] = found.xyxyxyxy
    if result.keypoints is not None and "keypoints" in keys and len(found):
        points = sys.modules["torch"].as_tensor(result.keypoints.data)  # A model may give no visibility.
        columns["keypoints"] = sys.modules["torch"].nn.functional.pad(points, (0, 3 - points.shape[2]), value=1.0)
    if result.masks is not None and "masks" in keys and len(found):
        columns["masks"] = _without_letterbox(sys.modules["torch"].as_tensor(result.masks.data), result.orig_shape)
    return _given(columns)


def _without_letterbox(masks: Any, size: tuple[int, int]) -> Any:
    """Unless they are `retina_masks`, Ultralytics' masks cover the model's input. They get the image's size."""
    padded = masks.shape[1:]
    if tuple(padded) == tuple(size):
        return masks
    scale = min(padded[0] / size[0], padded[1] / size[1])
    filled = [max(round(side * scale), 1) for side in size]
    top, left = ((whole - part) // 2 for whole, part in zip(padded, filled, strict=True))
    torch = sys.modules["torch"]
    parts = masks[None, :, top : top + filled[0], left : left + filled[1]].split(16, dim=1)  # to bound the memory
    return torch.cat([torch.nn.functional.interpolate(part.float(), size, mode="bilinear")[0] > 0.5 for part in parts])


_READERS: dict[str | None, Any] = {
    "supervision.Detections": _from_supervision,
    "ultralytics.Results": _from_ultralytics,
}

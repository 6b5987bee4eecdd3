"""The COCO formats as one typed schema. msgspec decodes and coerces into it, from JSON text or Python objects."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpucoco.errors import InvalidAnnotation

T = TypeVar("T")
RawId = int | str | float
Box = tuple[float, float, float, float]


class Image(msgspec.Struct, gc=False):
    id: RawId
    width: int | None = None
    height: int | None = None
    file_name: str | None = None
    neg_category_ids: list[RawId] | None = None
    not_exhaustive_category_ids: list[RawId] | None = None


class Category(msgspec.Struct, gc=False):
    id: RawId
    name: str | None = None
    frequency: str | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: RawId
    category_id: RawId
    id: RawId | None = None
    bbox: Box | None = None
    area: float | None = None
    iscrowd: int | bool | None = None
    ignore: int | bool | None = None
    segmentation: Any = None
    keypoints: list[float] | None = None
    num_keypoints: int | None = None


class GroundTruth(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] = []


class ImageList(msgspec.Struct):
    images: msgspec.Raw


class Result(msgspec.Struct, gc=False):
    image_id: RawId
    category_id: RawId
    score: float
    bbox: Box | None = None
    segmentation: Any = None
    keypoints: list[float] | None = None


def decode(source: Any, schema: type[T], kind: str) -> tuple[T, str]:
    """Read a path, JSON bytes or Python objects. Returns the value, and a name for the source to use in errors."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else kind
    try:
        if isinstance(source, str | os.PathLike):
            source = Path(source).read_bytes()
        if isinstance(source, bytes | bytearray | memoryview):
            return msgspec.json.decode(bytes(source).removeprefix(codecs.BOM_UTF8), type=schema, strict=False), name
        plain = msgspec.to_builtins(source, builtin_types=[bytes], enc_hook=lambda value: value.tolist())
        return msgspec.convert(plain, schema, strict=False), name
    except msgspec.MsgspecError as error:
        raise InvalidAnnotation(f"{name}: not valid COCO JSON: {error}") from None

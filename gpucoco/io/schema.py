"""The COCO formats as one typed schema, for JSON text, Python objects and tables alike. Other fields are skipped."""

import functools
from typing import Any, ClassVar

import msgspec

RawId = int | str | float
Flag = float | bool
Box = tuple[float, float, float, float]
Corners = tuple[float, float, float, float, float, float, float, float]
NULL = msgspec.Raw(b"null")  # A Raw field is left as text until someone needs it.


class Record(msgspec.Struct, gc=False):
    # Some evaluations never use these fields. A value there that has no reading is noted, and read as absent.
    LENIENT: ClassVar[tuple[str, ...]] = ()


class Identified(Record):
    id: RawId


class Image(Identified):
    LENIENT = "width", "height", "file_name", "neg_category_ids", "not_exhaustive_category_ids"

    width: float | None = None
    height: float | None = None
    file_name: RawId | None = None
    neg_category_ids: list[RawId] | None = None
    not_exhaustive_category_ids: list[RawId] | None = None


class Category(Identified):
    LENIENT = "name", "frequency"

    name: RawId | None = None
    frequency: RawId | None = None


class Annotation(Record):
    LENIENT = "bbox", "ignore", "num_keypoints", "corners"

    image_id: RawId
    category_id: RawId
    id: RawId | None = None
    bbox: Box | None = None
    area: float | None = None
    iscrowd: Flag | None = None
    ignore: Flag | None = None
    num_keypoints: float | None = None
    corners: Corners | None = None
    segmentation: msgspec.Raw = NULL
    keypoints: msgspec.Raw = NULL
    foot_kpts: msgspec.Raw = NULL  # Only a file that has this is read again for its `BodyParts`.


class BodyParts(Record):
    foot_kpts: msgspec.Raw = NULL
    face_kpts: msgspec.Raw = NULL
    lefthand_kpts: msgspec.Raw = NULL
    righthand_kpts: msgspec.Raw = NULL


class Result(Record):
    image_id: RawId
    category_id: RawId
    score: float
    bbox: Box | None = None


class ResultOnFile(Record, kw_only=True):
    """A result that names its image by `file_name`, whatever its `image_id` may be."""

    file_name: RawId
    category_id: RawId
    score: float
    bbox: Box | None = None


class CompressedRle(Record):
    size: tuple[int, int]
    counts: str


class MaskResult(Result, kw_only=True):
    """A result with its mask as tools write it. Any other form is read as plain values, more slowly."""

    segmentation: CompressedRle


class FirstResult(Record, kw_only=True):
    """Enough of the first result to tell which geometries it has, and how it names its image."""

    image_id: Any
    category_id: Any
    score: Any
    bbox: Any = None
    segmentation: Any = None
    keypoints: Any = None
    corners: Any = None
    poly: Any = None
    file_name: Any = None


class Document(Record):
    """An annotation file, or results wrapped as one."""

    image_id: msgspec.Raw = NULL  # Only a file of JSON Lines that has a single record has this.
    images: msgspec.Raw = NULL
    categories: msgspec.Raw = NULL
    annotations: msgspec.Raw = NULL
    shapes: msgspec.Raw = NULL  # Only LabelMe's files have this.


class AnnotationFile(Document):
    """The same with its longest list decoded in the same pass."""

    annotations: list[Annotation] | None = None  # type: ignore[assignment]


_ON_REQUEST: dict[str, Any] = {
    "bbox": Box | None,
    "segmentation": Any,
    "keypoints": list[float] | None,
    "corners": Corners | None,
    "poly": Corners | None,  # Ultralytics' name for the corners.
    "area": float | None,
    **dict.fromkeys(BodyParts.__struct_fields__, list[float] | None),
    **{f"{part}_score": float | None for part in ("wholebody", "foot", "face", "lefthand", "righthand")},
}


@functools.cache
def extended(base: type[Record], *names: str) -> type[Record]:
    """A schema with further fields, which cost time to decode and which only some runs read."""
    further = [(name, _ON_REQUEST[name], None) for name in names]
    return msgspec.defstruct(base.__name__, further, bases=(base,)) if names else base  # type: ignore[return-value]


@functools.cache
def lenient(base: type[Record], name: str) -> type[Record]:
    """A schema in which one more field may have a bad value."""
    return type(base.__name__, (base,), {"LENIENT": (*base.LENIENT, name)})


@functools.cache
def fields(schema: type[Record]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(schema)


@functools.cache
def list_decoder(schema: type[Record]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(list[schema], strict=False)  # type: ignore[valid-type]

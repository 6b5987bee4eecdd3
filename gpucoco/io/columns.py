"""Brings untidy values to the schema's types, a field at a time, or names the first record that has no one reading."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import reprlib
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import WHOLE_BODY_JOINTS, PosePart
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.masks.rle import PackedRles
from gpucoco.io import schema

# Each field of a schema has a list. Results that came as NumPy's or Arrow's numbers have an array instead.
Columns = dict[str, Any]
UNREADABLE = "unreadable"  # The key of (field, error message) for each lenient field that had a bad value.
_PLACEHOLDERS = {"", "-", "n/a", "na", "nan", "none", "null", "unknown"}
_LISTS = list, tuple
_UNFIT = msgspec.ValidationError, RecursionError, TypeError, UnicodeError
_JSON_SCALARS = {int, float, str, bool, type(None)}


def _builtin(value: Any) -> Any:
    """Converts what msgspec does not know: NumPy's and torch's scalars and arrays."""
    if isinstance(value, np.floating):  # `float` is several times quicker than `tolist`.
        return float(value)
    if isinstance(value, np.integer):
        return int(value)
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def _builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=_builtin, builtin_types=(bytes, bytearray))


def _unwrapped(value: Any) -> Any:
    """The value without any lists of one around it. An empty list or dict, or a NaN, stands for nothing."""
    while isinstance(value, _LISTS) and len(value) == 1:
        value = value[0]
    return None if value in ([], (), {}) or value != value else value


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _PLACEHOLDERS


def _number(value: Any) -> Any:
    """msgspec reads only JSON's spellings of a number in text; float also reads " +.5" and "007"."""
    value = _unwrapped(value)
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        return None if _is_placeholder(value) else float(value)
    return value


def as_numbers(value: Any) -> Any:
    value = _unwrapped(value)
    if isinstance(value, str):
        value = None if _is_placeholder(value) else value.strip("[]() ").replace(",", " ").split()
    if not isinstance(value, _LISTS):
        return value
    numbers = [_number(part) for part in value]
    if all(number is None for number in numbers):
        return None
    return [math.nan if number is None else number for number in numbers]


def _points(width: int, value: Any) -> Any:
    """Points may be lists of `width` numbers each."""
    value = _unwrapped(value)
    if isinstance(value, _LISTS) and all(isinstance(point, _LISTS) and len(point) == width for point in value):
        value = [number for point in value for number in point]
    return as_numbers(value)


def _ids(value: Any) -> Any:
    return value if isinstance(value, _LISTS) else None if _is_placeholder(value) else _unwrapped(value)


# Each type of field has a function that tidies a value which msgspec refuses, and words for what the value must be.
_KINDS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    schema.RawId | None: (_unwrapped, "an integer or text"),
    float | None: (_number, "a number"),
    schema.Flag | None: (_number, "0 or 1"),
    schema.Box | None: (as_numbers, "four numbers: x, y, width, height"),
    schema.Corners | None: (functools.partial(_points, 2), "eight numbers: x and y of each corner"),
    list[float] | None: (functools.partial(_points, 3), "a list of x, y and visibility for each keypoint"),
    list[schema.RawId] | None: (_ids, "a list of category ids"),
}


class _Fault(NamedTuple):
    position: int  # Among the records of one batch.
    problem: str


def _stacked(values: Sequence[Any], name: str) -> NDArray[Any] | None:
    """A column of NumPy scalars of one type, or of boxes or poses that are all sound, as one array."""
    if name in ("bbox", "keypoints") and values and set(map(type, values)).issubset(_LISTS) and values[0]:
        with contextlib.suppress(OverflowError, RuntimeError, struct.error):
            return _packed(values, 4 if name == "bbox" else len(values[0]))
    if not values or not isinstance(values[0], np.ndarray if name == "bbox" else np.integer | np.floating):
        return None
    with contextlib.suppress(ValueError):
        if name in ("image_id", "category_id", "score", "bbox") and len(set(map(type, values))) == 1:
            array = np.array(values)
            return array if array.dtype.kind in "iuf" and (name != "bbox" or array.shape[1:] == (4,)) else None
    return None


def _converted(values: Sequence[Any], field: msgspec.structs.FieldInfo) -> tuple[Any, _Fault | None]:
    """The column, with None for each value that has no reading, and the first of those faults.

    msgspec converts a tidy column in one call. Any other is tidied value by value, which also finds the fault.
    """
    if field.type in (Any, msgspec.Raw):
        return values, None
    column = list[field.type]  # type: ignore[name-defined]
    with contextlib.suppress(*_UNFIT):
        try:
            return msgspec.convert(values, column, strict=False), None
        except _UNFIT:  # NumPy's and torch's numbers are tidy too, once they are Python's.
            values = _builtins(values)
            return msgspec.convert(values, column, strict=False), None
    tidy, _ = _KINDS[field.type | None]
    converted: list[Any] = [None] * len(values)
    fault = None
    for position, value in enumerate(values):
        try:
            converted[position] = msgspec.convert(tidy(_builtins(value)), field.type, strict=False)
        except _UNFIT:
            fault = fault or _Fault(position, _problem(value, field))
    return converted, fault


def _problem(value: Any, field: msgspec.structs.FieldInfo) -> str:
    _, wanted = _KINDS[field.type | None]
    if value is None and field.name == "score":
        wanted += ". Give the ground truth first and the results second, each result with its confidence"
    found = "missing" if value is None else reprlib.repr(value)
    return f"{field.name} is {found}; it must be {wanted}"


def coerce(given: Callable[[str], Sequence[Any]], kind: type[schema.Record], where: str, first: int = 0) -> Columns:
    """The schema's columns from `given(field)`. `first` is the number of the first record, for errors."""

    def message(fault: _Fault) -> str:
        return f"{where}: record {first + fault.position}: {fault.problem}"

    columns: Columns = {}
    faults = []
    stacks = issubclass(kind, schema.Result | schema.ResultOnFile)
    for field in schema.fields(kind):
        values = given(field.name)
        array = values if isinstance(values, np.ndarray) else _stacked(values, field.name) if stacks else None
        columns[field.name], fault = _converted(values, field) if array is None else (array, None)
        if fault and field.name in kind.LENIENT:
            columns.setdefault(UNREADABLE, []).append((field.name, message(fault)))
        elif fault:
            faults.append(fault)
    if faults:
        raise InvalidAnnotation(message(min(faults, key=lambda fault: fault.position)))
    return columns


def from_objects(records: Sequence[Any], kind: type[schema.Record], where: str, first: int = 0) -> Columns:
    """The columns of records that are dicts."""
    types: set[Any] = set(map(type, records))
    if not all(issubclass(record_type, Mapping) for record_type in types):
        position = next(position for position, record in enumerate(records) if not isinstance(record, Mapping))
        from_objects(records[:position], kind, where, first)  # Raises any earlier fault first.
        required = ", ".join(field.name for field in schema.fields(kind) if field.required)
        found = reprlib.repr(records[position])
        raise InvalidAnnotation(f"{where}: record {first + position} is {found}; it must be an object with {required}")
    get: Any = types.pop().get if len(types) == 1 else lambda record, name: record.get(name)  # The first is quicker.
    return coerce(lambda name: list(map(get, records, itertools.repeat(name))), kind, where, first)


def from_structs(records: list[schema.Record], kind: type[schema.Record]) -> Columns:
    """The columns of records that msgspec has decoded."""
    names = kind.__struct_fields__
    values = list(itertools.chain.from_iterable(map(msgspec.structs.astuple, records)))
    return {name: values[position :: len(names)] for position, name in enumerate(names)}


def joined(batches: Iterable[Columns]) -> Columns:
    """Several batches of lists as one."""
    columns: Columns = {}
    for batch in batches:
        for name, values in batch.items():
            columns.setdefault(name, []).extend(values)
    return columns


def texts(values: Sequence[Any]) -> list[str | None]:
    """Names that are fit to be printed, although JSON can hold half a character."""
    return [
        None if value is None or value != value else str(value).encode(errors="replace").decode() for value in values
    ]


def number_array(numbers: Sequence[float | None]) -> NDArray[np.float64]:
    """float64 [N], with NaN for None."""
    if isinstance(numbers, list) and numbers and numbers[0] is None and numbers.count(None) == len(numbers):
        return np.full(len(numbers), np.nan)
    return np.asarray(numbers, np.float64)


def row_array(rows: Sequence[Sequence[float] | None], width: int) -> NDArray[np.float64]:
    """[N, width], with NaN for a row that is absent or of another length."""
    if isinstance(rows, np.ndarray):
        return np.asarray(rows, np.float64) if rows.shape[1] == width else np.full((len(rows), width), np.nan)
    try:
        return _packed(rows, width)
    except (TypeError, struct.error):
        absent = [math.nan] * width
        return _packed([row if row and len(row) == width else absent for row in rows], width)


def _packed(rows: Sequence[Any], width: int) -> NDArray[np.float64]:
    """[N, width] from rows that all have so many numbers. It is three times as quick as NumPy's conversion."""
    packed = bytearray().join(itertools.starmap(struct.Struct(f"{width}d").pack, rows))
    return np.frombuffer(packed, np.float64).reshape(-1, width)


def joined_poses(fields: Columns, parts: Sequence[PosePart]) -> NDArray[np.float64]:
    """[N, 3J] from the parts' own fields, or else from `keypoints` that hold a whole body or exactly these parts."""
    poses = np.hstack([row_array(fields[part.field], 3 * len(part.joints)) for part in parts])
    for width, first in ((3 * WHOLE_BODY_JOINTS, 3 * parts[0].joints.start), (poses.shape[1], 0)):
        if (is_absent := np.isnan(poses).any(axis=1, keepdims=True)).any():
            poses = np.where(is_absent, row_array(fields["keypoints"], width)[:, first : first + poses.shape[1]], poses)
    return poses


def is_given(shape: Any) -> bool:
    """Whether a segmentation or a list of keypoints is more than a placeholder."""
    return hasattr(shape, "__len__") and len(shape) > 0 and not _is_placeholder(shape)


def segmentations(values: Sequence[Any], where: str, first: int = 0) -> Sequence[Any]:
    """Turns placeholders into None and arrays into lists. Their contents are checked where they are drawn."""
    if isinstance(values, PackedRles) or {dict, list, type(None)}.issuperset(map(type, values)):
        return values
    tidy = []
    for position, value in enumerate(values, first):
        if getattr(value, "ndim", 0) > 1 and len(value) > 1:  # Its rows would pass for polygons.
            raise InvalidAnnotation(
                f"{where}: record {position}: segmentation is an array of shape {list(value.shape)}; it must be an RLE "
                "or a list of polygons. Give dense masks as Detections(masks=...)"
            )
        value = value.tolist() if hasattr(value, "tolist") else value
        tidy.append(None if _is_placeholder(value) or (isinstance(value, float) and math.isnan(value)) else value)
    return tidy


def as_json(value: Any, depth: int = 4) -> Any:
    """A segmentation of Python objects as the JSON value that it stands for. What is plain already is not copied."""
    if type(value) in _JSON_SCALARS or (type(value) is list and _JSON_SCALARS.issuperset(map(type, value))):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode("latin-1")
    if depth and isinstance(value, Mapping):
        return {key: as_json(value[key], depth - 1) for key in ("size", "counts") if key in value}
    if depth and isinstance(value, _LISTS):
        return [as_json(part, depth - 1) for part in value]
    return value.tolist() if hasattr(value, "tolist") else reprlib.repr(value)

"""Pascal VOC: an XML file for each image. An image's id is that file's stem, and a category's id is its name.

As with JSON, there are two routes. The quick one parses a batch of files as one document, and takes each field of all
its objects with one query. A batch that it does not fit is read element by element, which also names any fault.
"""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import math
import os
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.cpu import thread_count
from gpucoco.data import foreign
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.io.columns import row_array
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.folders import make_dataset, short_ids
from gpucoco.io.lines import read_bytes
from gpucoco.profiling import report_progress

BATCH_FILES = 256
_MOST_THREADS = 4  # lxml parses and queries without the interpreter's lock, which is about half of the work.
# What may stand before the root of a file in UTF-8. .NET declares UTF-16 even where it writes UTF-8.
_DECLARATION = re.compile(
    rb"""(\xef\xbb\xbf)?"""
    rb"""(<\?xml version=["']1\.0["']( encoding=["'](?i:utf-8|utf-16)["'])?( standalone=["'](yes|no)["'])? ?\?>)?"""
)
_BYTE_ORDER_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE  # UTF-32-LE's begins as the first.
_SIDES = "xmin", "ymin", "xmax", "ymax"
_IMAGE_FIELDS = "filename", "size/width", "size/height"
_FLAGS = {
    "": False,
    "0": False,
    "0.0": False,
    "false": False,
    "unspecified": False,
    "1": True,
    "1.0": True,
    "true": True,
}


class _Batch(NamedTuple):
    """The images of some files, and their objects in order."""

    images: list[dict[str, Any]]
    counts: list[int]  # Each image has so many objects.
    names: list[str]
    difficult: list[bool]
    boxes: NDArray[np.float64]
    corners: Sequence[list[float] | None] = ()  # Only roLabelImg's rotated boxes have any.


def _error(path: str, element: Any, problem: str) -> InvalidAnnotation:
    return InvalidAnnotation(f"{path}: line {element.sourceline}: {problem}")


def _rotated_corners(path: str, robndbox: Any) -> list[float]:
    """roLabelImg gives a centre, a size, and an angle in radians that turns the box clockwise."""
    with contextlib.suppress(TypeError, ValueError):
        x, y, width, height, angle = (float(robndbox.findtext(field)) for field in ("cx", "cy", "w", "h", "angle"))
        if math.isfinite(x + y + width + height + angle) and min(width, height) >= 0:
            cos, sin = math.cos(angle), math.sin(angle)
            offsets = ((across * width / 2, down * height / 2) for across, down in ((-1, -1), (1, -1), (1, 1), (-1, 1)))
            return [value for u, v in offsets for value in (x + u * cos - v * sin, y + u * sin + v * cos)]
    raise _error(path, robndbox, "a robndbox needs finite numbers as cx, cy, w, h and angle, and no negative size")


def _box(path: str, bndbox: Any) -> tuple[float, float, float, float]:
    """xywh from the corners as they are written. Only a protocol counts pixels inclusively."""
    sides = {side.tag: side.text for side in reversed(bndbox)}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        left = float(sides["xmin"])
        top = float(sides["ymin"])
        width = float(sides["xmax"]) - left
        height = float(sides["ymax"]) - top
        if 0 <= width < math.inf and 0 <= height < math.inf:
            return left, top, width, height
    found = ", ".join(f"{side} is {sides[side]!r:.30}" if sides.get(side) else f"{side} is missing" for side in _SIDES)
    raise _error(path, bndbox, f"{found}; they must be finite numbers, and no maximum may be below its minimum")


def _object(path: str, element: Any) -> tuple[str, bool, Sequence[float] | None, list[float] | None]:
    """An object's class, whether it is difficult, its box and its corners. Those of its parts lie deeper.

    Of a field that comes twice the first counts, as in other readers. A second box would be lost, so it is refused.
    """
    fields = {child.tag: child for child in element.iterchildren("name", "difficult", reversed=True)}
    name = (fields["name"].text or "").strip() if "name" in fields else ""
    boxes = list(element.iterchildren("bndbox"))
    rotated = list(element.iterchildren("robndbox"))
    if not boxes and element.find("polygon/pt") is not None:
        raise _error(path, element, "it is LabelMe's XML, whose polygons are not read. Convert it to COCO JSON")
    if not name or not (boxes or rotated):
        raise _error(path, element, f"the object has no {'bndbox' if name else 'name'}; each needs a name and a bndbox")
    for second in boxes[1:] + rotated[1:]:
        raise _error(path, second, f"the object has a second {second.tag}; give each box an <object> of its own")
    flag = (fields["difficult"].text or "") if "difficult" in fields else ""
    if (difficult := _FLAGS.get(flag.strip().lower())) is None:
        raise _error(path, fields["difficult"], f"difficult is {flag!r:.30}; it must be 0 or 1")
    box = _box(path, boxes[0]) if boxes else None
    return name, difficult, box, _rotated_corners(path, rotated[0]) if rotated else None


def _image(file_name: str, width: str, height: str) -> dict[str, Any]:
    """Boxes are scored without the image's size, so one that is not two positive numbers counts as absent."""
    record: dict[str, Any] = {"file_name": file_name.strip() or None}
    try:
        size = {"width": int(float(width)), "height": int(float(height))}
    except (ValueError, OverflowError):
        return record
    return record | size if 0 < size["width"] < 2**31 and 0 < size["height"] < 2**31 else record


def _parse(data: bytes) -> Any:
    """Entities stay as they are, so nothing is expanded and nothing is fetched."""
    from lxml import etree

    # An editor that saves a file in another encoding writes a byte-order mark, and leaves the declaration as it was.
    if data.startswith(_BYTE_ORDER_MARKS):
        data = data.decode(json.detect_encoding(data)).encode("utf-8-sig")
    start = _DECLARATION.match(data)
    parser = etree.XMLParser(
        encoding="utf-8" if start and start[0] else None,
        resolve_entities=False,
        no_network=True,
        remove_blank_text=True,
        remove_comments=True,
        remove_pis=True,
    )
    return etree.fromstring(data, parser)


def _root(path: str, data: bytes) -> Any:
    from lxml import etree

    try:
        root = _parse(data)
    except etree.XMLSyntaxError as error:
        raise InvalidAnnotation(f"{path}: line {error.lineno}: not valid XML: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise InvalidAnnotation(f"{path}: not valid {error.encoding}: {error.reason}; save it as UTF-8") from None
    if root.tag != "annotation":
        kind = foreign.labels_format_of(data)
        found = f"it is {kind}" if kind else f"it begins with <{root.tag}>"
        raise _error(path, root, f"{found}; a Pascal VOC file begins with <annotation>")
    for entity in root.iter(etree.Entity):
        raise _error(path, entity.getparent(), f"the entity {entity.text} is never expanded; write out its text")
    for stray in root.iterfind("*//object"):
        raise _error(path, stray, f"the object is within <{stray.getparent().tag}>; it belongs in <annotation>")
    return root


def _read_by_element(paths: list[str], contents: list[bytes]) -> _Batch:
    images = []
    by_image = []
    for path, data in zip(paths, contents, strict=True):
        root = _root(path, data)
        images.append(_image(*(root.findtext(field, "") for field in _IMAGE_FIELDS)))
        by_image.append([_object(path, element) for element in root.iterchildren("object")])
    objects = [each for objects in by_image for each in objects]
    names, difficult, boxes, corners = map(list, zip(*objects, strict=True)) if objects else ([], [], [], [])
    return _Batch(images, list(map(len, by_image)), names, difficult, row_array(boxes, 4), corners)


def _read_by_query(contents: list[bytes]) -> _Batch:
    """Raises ValueError, KeyError or SyntaxError unless each field is in every file or object, or in none."""
    from lxml import etree

    bodies = (_DECLARATION.sub(b"", data, count=1) if not data.startswith(b"<a") else data for data in contents)
    root = _parse(b"<files><file>%b</file></files>" % b"</file><file>".join(bodies))
    if next(root.iter("robndbox"), None) is not None:
        raise ValueError
    query: Any = etree.XPathEvaluator(root, regexp=False, smart_strings=False)

    def texts(parents: str, field: str, count: int, default: str | None = None) -> list[str]:
        # No parent gives two texts, so if there are as many texts as parents, each belongs to its own.
        found: list[str] = query(f"{parents}/{field.replace('/', '[1]/')}[1]/text()[1]")
        if not found and default is not None:
            return [default] * count
        if len(found) != count:
            raise ValueError
        return found

    # No file has more objects than this, so if the total is right, every file's count is.
    counts = [data.count(b"<object") for data in contents]
    total = sum(counts)
    files = "file/annotation"
    objects = "file/annotation/object"
    shape = [query(f"count({path})") for path in ("file", "file/node()", f"{files}[1]", objects, f"{objects}/bndbox")]
    if shape != [len(contents)] * 3 + [total] * 2:
        raise ValueError
    names = list(map(str.strip, texts(objects, "name", total)))
    boxes = np.array([texts(objects, f"bndbox/{side}", total) for side in _SIDES], np.float64).T
    with np.errstate(all="ignore"):
        boxes[:, 2:] -= boxes[:, :2]
    if not all(names) or not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise ValueError
    images = list(map(_image, *(texts(files, field, len(contents), "") for field in _IMAGE_FIELDS)))
    difficult = list(map(_FLAGS.__getitem__, texts(objects, "difficult", total, "0")))
    return _Batch(images, counts, names, difficult, boxes)


def _read(paths: list[str], turn: threading.Lock) -> _Batch:
    with turn:  # Each system call passes the interpreter's lock on, so threads that read at once slow each other.
        contents = list(map(read_bytes, paths))
    with contextlib.suppress(KeyError, SyntaxError, ValueError):
        return _read_by_query(contents)
    return _read_by_element(paths, contents)


def load(source: str, files: Mapping[str, str]) -> Dataset:
    """The ground truth in these XML files, {name: path}. Difficult objects get `ignore`."""
    paths = list(files.values())
    groups = [paths[first : first + BATCH_FILES] for first in range(0, len(paths) or 1, BATCH_FILES)]
    batches = []
    with ThreadPoolExecutor(min(thread_count(), _MOST_THREADS)) as pool:
        for batch in pool.map(_read, groups, itertools.repeat(threading.Lock())):
            batches.append(batch)
            report_progress(len(batches), len(groups))
    names = [name for batch in batches for name in batch.names]
    counts = np.array([count for batch in batches for count in batch.counts], np.intp)
    boxes = np.concatenate([batch.boxes for batch in batches])
    areas = boxes[:, 2] * boxes[:, 3]
    corners = None
    if any(any(batch.corners) for batch in batches):
        given = row_array([each for batch in batches for each in batch.corners or [None] * len(batch.names)], 8)
        upright = np.cumsum(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        corners = np.where(np.isnan(given), upright, given)
        enclosing, areas = measure_corners(corners)
        boxes = np.where(np.isnan(boxes), enclosing, boxes)
    return make_dataset(
        source,
        dict(zip(short_ids(files), (image for batch in batches for image in batch.images), strict=True)),
        names,
        np.repeat(np.arange(len(counts)), counts),
        np.arange(len(names)),
        boxes=boxes,
        areas=areas,
        corners=corners,
        is_oriented=corners is not None,
        ignore=np.array([flag for batch in batches for flag in batch.difficult], np.bool_),
        _annotation_files=tuple(map(os.path.abspath, paths)),
    )


def read_attributes(paths: Sequence[str]) -> tuple[list[dict[str, Any]], NDArray[np.float64]]:
    """Each object's fields, such as `pose` and `truncated`, with CVAT's <attributes>; and its bndbox, or NaN."""
    records, boxes = [], []
    for path in paths:
        for element in _root(path, read_bytes(path)).iterchildren("object"):
            fields = [(child.tag, child.text) for child in element if not len(child)]
            fields += [
                (own.findtext("name"), own.findtext("value")) for own in element.iterfind("attributes/attribute")
            ]
            records.append({name: _value(text or "") for name, text in reversed(fields)})
            boxes.append(_object(path, element)[2])
    return records, row_array(boxes, 4)


def _value(text: str) -> int | str | None:
    text = text.strip()
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,17}", text) else text or None

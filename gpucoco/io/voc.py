"""Pascal VOC: an XML file for each image. An image's id is that file's stem, and a category's id is its name.

As with JSON, there are two routes. The quick one parses a batch of files as one document, and takes each field of all
its objects with one query. A batch that it does not fit is read element by element, which also names any fault.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.cpu import thread_count
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.io.columns import row_array
from gpucoco.io.folders import Folder, make_dataset, read_bytes, read_list
from gpucoco.profiling import report_progress

BATCH_FILES = 64
_MOST_THREADS = 4  # lxml parses and queries without the interpreter's lock, which is two thirds of the work.
_DECLARATION = re.compile(rb"""(\xef\xbb\xbf)?(<\?xml version=["']1.0["']( encoding=["'](?i:utf-8)["'])? ?\?>)?""")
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


def _error(path: str, element: Any, problem: str) -> InvalidAnnotation:
    return InvalidAnnotation(f"{path}: line {element.sourceline}: {problem}")


def _split_files(folder: Folder, split: str) -> dict[str, str]:
    """The files of the images that ImageSets/Main/<split>.txt lists."""
    files = folder.files("xml")
    listing = os.path.join(os.path.dirname(os.path.abspath(folder.path)), "ImageSets", "Main", f"{split}.txt")
    stems = [entry.split()[0] for entry in read_list(listing)]
    if missing := [stem for stem in stems if stem not in files]:
        raise InvalidAnnotation(f"{listing}: it lists {missing[0]!r}, which has no XML file in {folder.path}")
    return {stem: files[stem] for stem in stems}


def _box(path: str, bndbox: Any) -> tuple[float, float, float, float]:
    """xywh from the corners as they are written. Only a protocol counts pixels inclusively."""
    sides = {side.tag: side.text for side in bndbox}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        left = float(sides["xmin"])
        top = float(sides["ymin"])
        width = float(sides["xmax"]) - left
        height = float(sides["ymax"]) - top
        if 0 <= width < math.inf and 0 <= height < math.inf:
            return left, top, width, height
    found = ", ".join(f"{side} is {sides[side]!r:.30}" if sides.get(side) else f"{side} is missing" for side in _SIDES)
    raise _error(path, bndbox, f"{found}; they must be finite numbers, and no maximum may be below its minimum")


def _object(path: str, element: Any) -> tuple[str, bool, tuple[float, ...]]:
    """An object's class, whether it is difficult, and its box. The names and boxes of its parts lie deeper."""
    name = ""
    difficult = False
    box = None
    for child in element.iterchildren("name", "difficult", "bndbox"):
        tag = child.tag
        if tag == "bndbox":
            box = _box(path, child)
        elif tag == "name":
            name = (child.text or "").strip()
        elif (flag := _FLAGS.get((child.text or "").strip().lower())) is None:
            raise _error(path, child, f"difficult is {child.text!r:.30}; it must be 0 or 1")
        else:
            difficult = flag
    if not name or box is None:
        raise _error(path, element, f"the object has no {'bndbox' if name else 'name'}; each needs a name and a bndbox")
    return name, difficult, box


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

    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_blank_text=True, remove_comments=True)
    return etree.fromstring(data, parser)


def _read_by_element(paths: list[str], contents: list[bytes]) -> _Batch:
    from lxml import etree

    images = []
    by_image = []
    for path, data in zip(paths, contents, strict=True):
        try:
            root = _parse(data)
        except etree.XMLSyntaxError as error:
            raise InvalidAnnotation(f"{path}: line {error.lineno}: not valid XML: {error.msg}") from None
        if root.tag != "annotation":
            raise _error(path, root, f"it begins with <{root.tag}>; a Pascal VOC file begins with <annotation>")
        for entity in root.iter(etree.Entity):
            raise _error(path, entity.getparent(), f"the entity {entity.text} is never expanded; write out its text")
        images.append(_image(*(root.findtext(field, "") for field in _IMAGE_FIELDS)))
        by_image.append([_object(path, element) for element in root.iterchildren("object")])
    objects = [each for objects in by_image for each in objects]
    names, difficult, boxes = map(list, zip(*objects, strict=True)) if objects else ([], [], [])
    return _Batch(images, list(map(len, by_image)), names, difficult, row_array(boxes, 4))


def _read_by_query(contents: list[bytes]) -> _Batch:
    """Raises ValueError, KeyError or SyntaxError unless each field is once in every file or object, or in none."""
    bodies = (_DECLARATION.sub(b"", data, count=1) if not data.startswith(b"<a") else data for data in contents)
    root = _parse(b"<files><file>%b</file></files>" % b"</file><file>".join(bodies))

    def texts(path: str, count: int, default: str | None = None) -> list[str]:
        found: list[str] = root.xpath(f"file/annotation/{path}/text()", smart_strings=False)
        if not found and default is not None:
            return [default] * count
        if len(found) != count:
            raise ValueError
        return found

    counts = [data.count(b"<object>") for data in contents]
    total = sum(counts)
    shape = [root.xpath(f"count({path})") for path in ("file/node()", "file/annotation[1]", "file/annotation/object")]
    if shape != [len(contents), len(contents), total]:
        raise ValueError
    names = list(map(str.strip, texts("object/name", total)))
    boxes = np.array([texts(f"object/bndbox/{side}", total) for side in _SIDES], np.float64).T
    if not all(names) or not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError
    boxes[:, 2:] -= boxes[:, :2]
    images = list(map(_image, *(texts(field, len(contents), "") for field in _IMAGE_FIELDS)))
    return _Batch(images, counts, names, list(map(_FLAGS.__getitem__, texts("object/difficult", total, "0"))), boxes)


def _read(paths: list[str], contents: list[bytes]) -> _Batch:
    with contextlib.suppress(KeyError, SyntaxError, ValueError):
        return _read_by_query(contents)
    return _read_by_element(paths, contents)


def load(folder: Folder, split: str | None) -> Dataset:
    """The ground truth in a folder of XML files. Difficult objects get `ignore`."""
    files = folder.files("xml") if split is None else _split_files(folder, split)
    paths = list(files.values())
    groups = [paths[first : first + BATCH_FILES] for first in range(0, len(paths) or 1, BATCH_FILES)]
    batches = []
    with ThreadPoolExecutor(min(thread_count(), _MOST_THREADS)) as pool:
        for batch in pool.map(_read, groups, (list(map(read_bytes, group)) for group in groups)):
            batches.append(batch)
            report_progress(len(batches), len(groups))
    names = [name for batch in batches for name in batch.names]
    counts = np.array([count for batch in batches for count in batch.counts], np.intp)
    boxes = np.concatenate([batch.boxes for batch in batches])
    return make_dataset(
        folder.path,
        dict(zip(files, (image for batch in batches for image in batch.images), strict=True)),
        {name: name for name in set(names)},
        np.repeat(np.arange(len(counts)), counts),
        names,
        boxes=boxes,
        areas=boxes[:, 2] * boxes[:, 3],
        ignore=np.array([flag for batch in batches for flag in batch.difficult], np.bool_),
    )

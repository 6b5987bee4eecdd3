"""Tables with a column for each coordinate of a box, CSV files, and the `objects` of a Hugging Face dataset.

Each becomes a table or a document with COCO's names, which the usual readers then check.
"""

from __future__ import annotations

import csv
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import LabelMap
from gpucoco.data.objects import hugging_face_columns
from gpucoco.errors import InvalidAnnotation, worded
from gpucoco.io import BoxTable, arrow_tables, sources
from gpucoco.io.arrow_tables import Table
from gpucoco.io.columns import as_numbers
from gpucoco.io.numbering import files_outrank_ids
from gpucoco.params import check_choice

# Names are compared in lower case, without "_", "-" and spaces. Corners come first, since beside them a width and a
# height are the image's. None stands for a format that the names do not tell.
_SIDES = ("width", "height"), ("w", "h")
_BOX_COLUMNS: dict[tuple[str, ...], str | None] = {
    **dict.fromkeys([("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2")], "xyxy"),
    ("left", "top", "right", "bottom"): "xyxy",
    **{("bboxx", "bboxy", f"bbox{w}", f"bbox{h}"): "xywh" for w, h in _SIDES},
    **{(*corner, *sides): "xywh" for corner in [("xmin", "ymin"), ("left", "top")] for sides in _SIDES},
    **{(*centre, *sides): "cxcywh" for centre in [("xcenter", "ycenter"), ("cx", "cy")] for sides in _SIDES},
    **{("x", "y", *sides): None for sides in _SIDES},
}
_ROLES = {
    "image_id": ("imageid",),
    "file_name": ("filename", "file", "image", "imagename", "imagepath"),
    "category_id": ("categoryid", "classid", "category", "class", "label"),
    "category_name": ("categoryname", "classname", "labelname", "name"),
    "score": ("score", "confidence", "conf"),
    "iscrowd": ("iscrowd",),
    "ignore": ("ignore", "difficult"),
    "area": ("area",),
    "num_keypoints": ("numkeypoints",),
}
_OF_THE_IMAGE = "image", "img", "orig", "frame"  # How the names of an image's own width and height begin.
_CSV_SUFFIXES = ".csv", ".tsv"


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _column_for(role: str, names: Sequence[str], where: str) -> str | None:
    """COCO's own name outranks the others."""
    found = [name for name in names if name == role] or [name for name in names if _plain(name) in _ROLES[role]]
    if len(found) > 1:
        raise InvalidAnnotation(f"{where}: {found[0]} and {found[1]} could both be the {role}; rename one to {role}")
    return found[0] if found else None


def _box_columns(names: Sequence[str], box_format: str | None, where: str, how: str) -> tuple[list[str], str] | None:
    """The columns that hold the boxes, and their format. `how` says where the caller can name that."""
    plain = list(map(_plain, names))
    if "bbox" in names:
        return ["bbox"], box_format or "xywh"
    four = next((four for four in _BOX_COLUMNS if set(four) <= set(plain)), None)
    if four is None:
        return None
    given = [name for wanted in four for name, own in zip(names, plain, strict=True) if own == wanted]
    listed = ", ".join(given)
    if len(given) > 4:
        raise InvalidAnnotation(f"{where}: the columns {listed} give a coordinate twice; remove one")
    if "x3" in plain:
        raise InvalidAnnotation(f"{where}: {listed} and x3 are an oriented box's; give a list of all eight as corners")
    if four[2:] in _SIDES and (rival := _other_width(names, given[2])):
        raise InvalidAnnotation(
            f"{where}: {given[2]} and {rival} could both be the box's width. Remove the image's width and height, or "
            "call them image_width and image_height"
        )
    own = _BOX_COLUMNS[four]
    if own is None and box_format is None:
        raise InvalidAnnotation(f'{where}: {listed} may begin with a corner, "xywh", or the centre, "cxcywh". {how}')
    if own and box_format not in (None, own):
        raise InvalidAnnotation(f"{where}: the columns {listed} are {own!r}, but the box format is {box_format!r}")
    return given, str(own or box_format)


def _other_width(names: Sequence[str], width: str) -> str | None:
    """Another column, such as w or box_width, that has a height to go with it."""
    plain = {_plain(name): name for name in names if name != width and not _plain(name).startswith(_OF_THE_IMAGE)}
    pairs = ((own, own.removesuffix(w) + h) for own in plain for w, h in _SIDES if own.endswith(w))
    return next((plain[own] for own, height in pairs if height in plain), None)


def _as_xywh(boxes: Any, box_format: str) -> Any:
    """float64 [N, 4]"""
    corner, sides = boxes[:, :2], boxes[:, 2:]
    with np.errstate(all="ignore"):  # The readers name a box that is not finite.
        return np.hstack(
            [
                corner - sides / 2 if box_format == "cxcywh" else corner,
                sides - corner if box_format == "xyxy" else sides,
            ]
        )


def _whole(table: Table, names: list[str], where: str) -> dict[str, Any]:
    import pyarrow as pa

    with arrow_tables.arrow_errors(where):
        batches = list(table.read(list(dict.fromkeys(names)), arrow_tables.BATCH_ROWS)) if table.rows else []
        return {name: pa.chunked_array([b[name] for b in batches], None if batches else pa.null()) for name in names}


def _numbers(column: Any, name: str, where: str) -> Any:
    """float64, with NaN for an empty cell."""
    import pyarrow as pa

    try:
        return column.cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise InvalidAnnotation(f"{where}: the column {name} must hold numbers: {error}") from None


def _boxes(columns: Mapping[str, Any], names: list[str], box_format: str, where: str) -> Any:
    """xywh [N, 4], with NaN in a row that has no box."""
    if len(names) == 4:
        return _as_xywh(np.column_stack([_numbers(columns[name], name, where) for name in names]), box_format)
    return _listed_boxes(columns["bbox"].to_pylist(), box_format, where)


def _listed_boxes(cells: Sequence[Any], box_format: str, where: str) -> Any:
    """In a CSV file a list is text."""
    boxes = np.full((len(cells), 4), np.nan)
    for row, cell in enumerate(cells):
        try:
            if cell is not None:
                x, y, third, fourth = as_numbers(cell) if isinstance(cell, str) else cell
                boxes[row] = x, y, third, fourth
        except (TypeError, ValueError):
            raise InvalidAnnotation(f"{where}: record {row}: bbox is {cell!r:.100}; it must be four numbers") from None
    return _as_xywh(boxes, box_format)


def is_csv(source: object) -> bool:
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    if not path.lower().endswith(_CSV_SUFFIXES) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(64).lstrip()[:1] not in (b"[", b"{")  # JSON is read as such under any name.


def _read_csv(path: str) -> Table:
    """Every column is text, but for one of plain integers. "007" thus keeps its zeros.

    A row of empty cells, such as a spreadsheet writes for a row that was cleared, counts as an empty line.
    """
    import pyarrow as pa
    from pyarrow import compute
    from pyarrow import csv as arrow_csv

    from gpucoco.io.lines import check_decoded, read_text

    text = read_text(path)
    check_decoded(text[max(text.find("\ufffd") - 30, 0) :][:60], path)
    header = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=header.count)
    with arrow_tables.arrow_errors(path):
        names = next(csv.reader([header[: csv.field_size_limit()].partition("\r")[0]], delimiter=delimiter), [])
        table = arrow_csv.read_csv(
            pa.BufferReader(f"{text}\n".encode()),
            parse_options=arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            convert_options=arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )

    table = table.filter(functools.reduce(compute.or_, map(compute.is_valid, table.columns)))

    def tidied(column: Any) -> Any:
        column = compute.utf8_trim_whitespace(column.cast(pa.string()))
        if compute.all(compute.match_substring_regex(column, r"^(0|-?[1-9]\d{0,17})$")).as_py():
            return column.cast(pa.int64())
        if delimiter == ";":  # Spreadsheets choose it where the comma is the decimal point.
            column = compute.replace_substring_regex(column, r"^(-?\d+),(\d+([eE][+-]?\d+)?)$", r"\1.\2")
        return compute.replace_substring_regex(column, r"^'(\s*[=+\-@])", r"\1")  # as `Tables.write` guards a formula

    return arrow_tables.from_memory(pa.table(list(map(tidied, table.columns)), table.column_names), path)


def _opened(source: Any, kind: str) -> Iterator[tuple[Table, str]]:
    """The table, once, or nothing if the source is none. A file stays open until the generator ends."""
    if is_csv(source):
        yield _read_csv(os.fsdecode(source)), os.fsdecode(source)
    elif arrow_tables.is_table(source):
        yield arrow_tables.from_memory(source, kind), kind
    elif isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with open(source, "rb") as file:
            is_parquet = file.read(len(sources.PARQUET)) == sources.PARQUET
        if is_parquet:
            with sources.opened(source, kind) as (content, name):
                yield arrow_tables.from_parquet(content.text, name), name


def as_results(source: Any, dataset: Dataset | None, label_map: LabelMap | None) -> tuple[Any, str] | None:
    """An Arrow table with COCO's names, and what to call it. None if the source is no table, or already has those."""
    box_format = source.box_format if isinstance(source, BoxTable) else None
    given = source.table if isinstance(source, BoxTable) else source
    if box_format is not None:
        check_choice("box_format", box_format, tuple(BOX_FORMATS))
    how = worded("Say which with gpucoco.io.BoxTable", "Say which with --box-format")
    found = None
    for table, where in _opened(given, "results"):
        is_coco = {"category_id", "score"} <= {*table.names} and {"bbox", "segmentation", "keypoints"} & {*table.names}
        if is_coco and box_format is None and not is_csv(given):
            continue
        if boxes := _box_columns(table.names, box_format, where, how):
            found = _results_table(table, *boxes, dataset, label_map, where), where
        elif box_format or is_csv(given):
            raise _no_boxes(table, where)
    if found is None and isinstance(source, BoxTable):
        raise InvalidAnnotation("results: a BoxTable takes a table, or the path of a CSV or Parquet file")
    return found


def _no_boxes(table: Table, where: str) -> InvalidAnnotation:
    return InvalidAnnotation(
        f"{where}: no box is among the columns {', '.join(table.names):.200}. Name them xmin, ymin, xmax and ymax, or "
        "bbox_x, bbox_y, bbox_w and bbox_h"
    )


def _columns_by_role(table: Table, box_names: list[str], needed: Sequence[Sequence[str]], where: str) -> dict[str, Any]:
    """Those of `_ROLES` that the table has, and those of its boxes. Each entry of `needed` lists alternatives."""
    names = {role: name for role in _ROLES if (name := _column_for(role, table.names, where))}
    for roles in needed:
        if not names.keys() & set(roles):
            raise InvalidAnnotation(f"{where}: the column {' or '.join(roles)} is missing")
    columns = _whole(table, [*names.values(), *box_names], where)
    return {role: columns[name] for role, name in names.items()} | {name: columns[name] for name in box_names}


_IMAGE_AND_CLASS = ("image_id", "file_name"), ("category_id", "category_name")


def _results_table(
    table: Table, box_names: list[str], box_format: str, dataset: Dataset | None, label_map: LabelMap | None, where: str
) -> Any:
    import pyarrow as pa

    columns = _columns_by_role(table, box_names, [*_IMAGE_AND_CLASS, ["score"]], where)
    classes = columns.get("category_id", columns.get("category_name"))
    # A model's class numbers need not be the dataset's ids, so its names count if any of them is known.
    if dataset and "category_name" in columns and "category_id" not in table.names:
        with arrow_tables.arrow_errors(where):
            names = [
                name for name in _groupable(columns["category_name"]).unique().to_pylist() if isinstance(name, str)
            ]
        if any(dataset.categories.position(n) >= 0 if label_map is None else n in label_map for n in names):
            classes = columns["category_name"]
    boxes = _boxes(columns, box_names, box_format, where)
    images: dict[str, Any] = {role: columns[role] for role in ("image_id", "file_name") if role in columns}
    if dataset is None:  # No list of images turns a file's name into an id.
        images = {"image_id": next(iter(images.values()))}
    elif len(images) == 2:
        with arrow_tables.arrow_errors(where):
            plain = {role: _groupable(column) for role, column in images.items()}
            pairs = pa.table(plain).group_by(list(plain)).aggregate([]).to_pydict()
        if files_outrank_ids(pairs["image_id"], pairs["file_name"], dataset):
            del images["image_id"]
    return pa.table(
        {
            **images,
            "category_id": classes,
            "score": _numbers(columns["score"], "score", where),
            "bbox": pa.FixedSizeListArray.from_arrays(pa.array(boxes.ravel()), 4),
            **_further(table, where),
        }
    )


def _groupable(column: Any) -> Any:
    """Arrow cannot group Polars' text, or categoricals whose chunks differ. A list, such as [2], counts as absent."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        chunks = [chunk.dictionary.cast(pa.large_string()).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array(chunks, pa.large_string())
    if pa.types.is_nested(column.type):
        return pa.nulls(len(column))
    return column.cast(pa.large_string()) if str(column.type) == "string_view" else column


def _further(table: Table, where: str) -> dict[str, Any]:
    return _whole(table, [name for name in ("segmentation", "keypoints", "corners") if name in table.names], where)


def is_hugging_face(source: object) -> bool:
    return hasattr(source, "features") and hasattr(source, "with_format")


def as_ground_truth(source: Any, split: str | None, box_format: str | None) -> tuple[dict[str, Any], str] | None:
    """COCO's document, and what to call it. None if the source is no table."""
    if hasattr(source, "column_names") and isinstance(source, Mapping):  # a DatasetDict
        check_choice("split", split, tuple(source))
        source, split = source[split], None
    if is_hugging_face(source):
        _check_options(split, box_format)
        return _from_hugging_face(source, box_format), "ground truth"
    how = worded("Say which with box_format in Dataset.load", "Say which with --gt-box-format")
    found = None
    for table, where in _opened(source, "ground truth"):
        _check_options(split, box_format)
        if "objects" in table.names:
            wanted = [name for name in table.names if name in _IMAGE_FIELDS]
            rows = (row for batch in table.read(wanted, arrow_tables.BATCH_ROWS) for row in batch.to_pylist())
            with arrow_tables.arrow_errors(where):
                found = _from_objects(list(rows), None, box_format, where), where
        elif "score" in table.names:
            raise InvalidAnnotation(
                f"{where}: it is a table with scores, as results are. Give the ground truth first and the results "
                "second, or drop that column"
            )
        elif boxes := _box_columns(table.names, box_format, where, how):
            found = _from_rows(table, *boxes, where), where
        else:
            raise _no_boxes(table, where)
    return found


def _check_options(split: str | None, box_format: str | None) -> None:
    check_choice("split", split, (None,))
    check_choice("box_format", box_format, (*BOX_FORMATS, None))


def _from_rows(table: Table, box_names: list[str], box_format: str, where: str) -> dict[str, Any]:
    """A row with neither a box nor a class lists an image that has no objects."""
    columns = _columns_by_role(table, box_names, _IMAGE_AND_CLASS, where)
    boxes = _boxes(columns, box_names, box_format, where)
    lists = {role: columns[role].to_pylist() for role in columns if role in _ROLES}
    lists |= {name: column.to_pylist() for name, column in _further(table, where).items()}
    if {"id", "image_id"} <= {*table.names}:  # Without COCO's other names, an id could as well be the image's.
        lists["id"] = _whole(table, ["id"], where)["id"].to_pylist()
    image_ids = lists.get("image_id", lists.get("file_name", []))
    class_ids = lists.get("category_id", lists.get("category_name", []))
    copied = lists.keys() - {"image_id", "file_name", "category_id", "category_name", "score"}
    annotations = []
    for row, (image, label, box) in enumerate(zip(image_ids, class_ids, boxes.tolist(), strict=True)):
        has_box = any(number == number for number in box)
        if has_box != (label is not None and label == label):
            raise InvalidAnnotation(
                f"{where}: record {row}: it has a {'box but no class' if has_box else 'class but no box'}"
            )
        if has_box:
            own = {"id": row + 1, "image_id": image, "category_id": label, "bbox": box}
            annotations.append(own | {name: lists[name][row] for name in copied})
    absent = [None] * table.rows
    try:
        images = dict.fromkeys(zip(image_ids, lists.get("file_name", absent), strict=True))
        classes = dict.fromkeys(zip(class_ids, lists.get("category_name", absent), strict=True))
    except TypeError:
        raise InvalidAnnotation(f"{where}: each row must name its image and its class by a number or text") from None
    return {
        "images": [{"id": id, "file_name": name} for id, name in images],
        "categories": [{"id": id, "name": name} for id, name in classes if id is not None and id == id],
        "annotations": annotations,
    }


_IMAGE_FIELDS = "image_id", "file_name", "width", "height", "objects"


def _from_hugging_face(source: Any, box_format: str | None) -> dict[str, Any]:
    """No picture is decoded. The names of the classes are in the feature `objects`, if it has a `ClassLabel`."""
    if "objects" not in source.features or not hasattr(source, "__len__"):
        raise InvalidAnnotation(
            "ground truth: a Hugging Face dataset must have the column objects, and not be streamed"
        )
    wanted = [name for name in source.features if name in _IMAGE_FIELDS]
    has_paths = type(source.features.get("image")).__name__ == "Image" and "file_name" not in wanted
    rows = []
    for batch in source.with_format("arrow", columns=wanted + ["image"] * has_paths).iter(256):
        if has_paths:
            batch = batch.append_column("file_name", batch.select(["image"]).flatten()["image.path"])
            batch = batch.drop_columns("image")
        rows += batch.to_pylist()

    def inner(feature: Any) -> Any:
        return feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)

    label = hugging_face_columns(inner(source.features["objects"])).get("category_id")
    return _from_objects(rows, getattr(inner(label), "names", None), box_format, "ground truth")


def _from_objects(rows: list[Any], names: Sequence[str] | None, box_format: str | None, where: str) -> dict[str, Any]:
    """Each row is an image."""
    if box_format is None:
        raise InvalidAnnotation(
            f"{where}: datasets differ in what the bbox of their objects means. "
            + worded('Pass box_format, "xywh", "xyxy" or "cxcywh", to Dataset.load', "Pass --gt-box-format")
        )
    images = []
    annotations: list[dict[str, Any]] = []
    for position, row in enumerate(rows):
        columns = hugging_face_columns(row.pop("objects"))
        images.append(row | {"id": row.pop("image_id", position)})
        try:
            columns |= {"image_id": [images[-1]["id"]] * len(columns["bbox"]), "category_id": columns["category_id"]}
            annotations += [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]
        except (KeyError, TypeError, ValueError):
            raise InvalidAnnotation(
                f"{where}: image {position}: objects must have a bbox and a category for each object"
            ) from None
    if len({repr(image["id"]) for image in images}) < len(images):
        raise InvalidAnnotation(f"{where}: an image_id repeats. Remove that column, and rows are numbered from 0")
    boxes = _listed_boxes([each["bbox"] for each in annotations], box_format, f"{where}: objects")
    for each, box in zip(annotations, boxes.tolist(), strict=True):
        each["bbox"] = box
    categories = [{"id": id, "name": name} for id, name in enumerate(names)] if names else None
    return {"images": images, "annotations": annotations, "categories": categories}

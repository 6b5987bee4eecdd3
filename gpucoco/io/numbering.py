"""Checks and settles what the ids of results mean in the ground truth."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids, id_array, record_ids, spelled_number
from gpucoco.data.names import file_stem
from gpucoco.errors import InvalidAnnotation, worded
from gpucoco.io import schema, sources
from gpucoco.io.columns import texts


def _stem(file_name: str) -> str:
    """Tools differ in the folders and the extension that they keep."""
    name = unicodedata.normalize("NFC", file_name).replace("\\", "/").rpartition("/")[2]
    return re.sub(r"\.[a-z]\w{1,3}$", "", name.lower())


def _renamed(
    records: Any, kind: type[schema.Record], field: str, where: str, ids: Ids, names: Sequence[str | None]
) -> Iterator[tuple[str, str, str]]:
    """For each record whose id has another name in the ground truth: a message, its name and that one."""
    given = sources.read_columns([] if records is None else records, kind, where)
    positions = ids.find(record_ids(given["id"])).tolist()
    for row, (position, name) in enumerate(zip(positions, texts(given[field]), strict=True)):
        if name and position >= 0 and (listed := names[position]) and name != listed:
            id = ids.values[position]
            yield (
                f"{where}: record {row}: {field} is {name!r}, but id {id!r} is {listed!r} in the ground truth",
                name,
                listed,
            )


def check_same_numbering(wrapper: Mapping[str, Any], source: str, dataset: Dataset) -> None:
    """Refuses results that are wrapped as a dataset whose ids mean other pictures or classes than this one's."""
    files = set(dataset.file_names)
    where = f"{source}: images"
    images = _renamed(wrapper.get("images"), schema.Image, "file_name", where, dataset.images, dataset.file_names)
    for message, name, listed in images:
        if name in files or _stem(name) != _stem(listed):
            raise InvalidAnnotation(f"{message}. Give the results the ground truth's image ids")

    # Classes are often spelled differently, so only a name that belongs to another id is proof.
    names = dataset.category_names
    where = f"{source}: categories"
    classes = {name.casefold() for name in names}
    categories = _renamed(wrapper.get("categories"), schema.Category, "name", where, dataset.categories, names)
    for message, name, listed in categories:
        if name.casefold() in classes and name.casefold() != listed.casefold() and not name.isdecimal():
            raise InvalidAnnotation(
                f"{message}. Give the results the ground truth's category ids, or give only their annotations and "
                + worded("a label_map", "--label-map")
            )


def is_ultralytics_record(record: Mapping[str, Any]) -> bool:
    """Whether a result has a file's name without folders, and its stem for an id, as Ultralytics' save_json writes."""
    name = record.get("file_name")
    return isinstance(name, str) and "/" not in name and _is_stem(record.get("image_id"), name)


def _is_stem(id: object, file_name: str) -> bool:
    stem = file_stem(file_name)
    return id == stem or (type(id) is int and id == spelled_number(stem))


def names_images_by_file(first: Mapping[str, Any], dataset: Dataset) -> bool:
    """Whether the results' `file_name` is to be read instead of their `image_id`, going by the first record.

    That is so if they have no `image_id`, or if it is only the file's stem, as Ultralytics writes it, and the ground
    truth has other ids.
    """
    name = first.get("file_name")
    if not isinstance(name, str):
        return False
    if first.get("image_id") is None:
        return True
    if dataset._ids_are_stems:  # Only a stem that has become a number, and lost its zeros, needs the file's name.
        return _is_stem(first["image_id"], name) and dataset.images.position(first["image_id"]) < 0
    listed = zip(dataset.image_ids, dataset.file_names, strict=True)
    has_other_ids = any(file and not _is_stem(id, file) for id, file in listed)
    return _is_stem(first["image_id"], name) and has_other_ids and dataset.position_of_file(name) >= 0


def files_outrank_ids(ids: Sequence[Any], files: Sequence[Any], dataset: Dataset) -> bool:
    """Whether the ground truth has any of these files under another id. Ids may only count the images as they came."""
    for position, file in zip(map(dataset.images.position, ids), files, strict=True):
        is_listed_so = position >= 0 and dataset.file_names[position] == file
        if isinstance(file, str) and not is_listed_so and dataset.position_of_file(file) not in (-1, position):
            return True
    return False


def resolve_stems(ids: NDArray[Any], dataset: Dataset, *, are_files: bool) -> NDArray[Any]:
    """The ids, with the ground truth's own for file names that would pass for ids.

    Text is otherwise resolved when it is looked up. Integers are stems if none of them is a listed id, and no stem is
    another image's id.
    """
    if not are_files:
        if ids.dtype != np.int64 or not len(ids) or dataset.images.position(ids[0]) >= 0:
            return ids
        if dataset._image_names.numbers_clash or dataset.images.find(ids).max() >= 0:
            return ids
    values = ids.tolist()
    positions = {value: dataset.position_of_file(str(value)) for value in set(values)}
    resolved = {value: value if position < 0 else dataset.image_ids[position] for value, position in positions.items()}
    return id_array(list(map(resolved.__getitem__, values)))

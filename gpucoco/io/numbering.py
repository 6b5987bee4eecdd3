"""Refuses results that are wrapped as a dataset whose ids mean other pictures or classes than the ground truth's."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids, record_ids
from gpucoco.errors import InvalidAnnotation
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
    """Compares the wrapper's lists of images and categories with the dataset's."""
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
                f"{message}. Give the results the ground truth's category ids, or give only their annotations and a "
                "label_map"
            )

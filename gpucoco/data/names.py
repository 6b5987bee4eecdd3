"""Names that results may use instead of ids: the file names of images, and the names of categories."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from gpucoco.atomic import cached_property
from gpucoco.data.ids import Id, spelled_number
from gpucoco.errors import InvalidAnnotation

IMAGE_SUFFIXES = frozenset(
    ["avif", "bmp", "dng", "gif", "heic", "heif", "jp2", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp"]
)


def safe_text(name: str) -> str:
    """Text that any table or terminal can encode. A byte of a file name that is not UTF-8 becomes, say, %E9."""
    return name if name.isascii() else re.sub("[\ud800-\udfff]", lambda half: f"%{ord(half[0]) & 255:02X}", name)


def composed(name: str) -> str:
    """Safe text with each accent joined to its letter. macOS keeps the two apart in file names."""
    return name if name.isascii() else unicodedata.normalize("NFC", safe_text(name))


def without_suffix(path: str) -> str:
    """The path without its extension, if that is an image's. Stems often hold other dots."""
    stem, _, suffix = path.rpartition(".")
    return stem if stem and suffix.lower() in IMAGE_SUFFIXES else path


def file_stem(file_name: str) -> str:
    """The name without its folders and its suffix."""
    return without_suffix(file_name.replace("\\", "/").rpartition("/")[2])


def _stem_number(stem: str) -> int | None:
    """Tools turn the stem "000139" into 139."""
    return int(stem) if stem.isascii() and stem.isdigit() and len(stem) < 100 else None


class Names:
    """Finds a category's id by its name. An exact name comes before one that differs in case or spacing."""

    REMEDY = "Give the category's id instead"
    # The forms under which a name is compared, from the most exact to the least. Each is made from the one before.
    _FORMS: tuple[Callable[[Any], Id | None], ...] = composed, lambda name: " ".join(name.split()).casefold()

    def __init__(self, ids: Sequence[Id], names: Sequence[str | None]) -> None:
        self._ids = ids
        self._names = names

    @cached_property
    def _by_form(self) -> list[dict[Any, list[Id]]]:
        """For each of the forms, the ids that each name has in it."""
        owners: list[Id] = []
        names: list[Any] = []
        for id, name in zip(self._ids, self._names, strict=True):
            # An id that is text counts as a name too, since a Pascal VOC file's <filename> is often out of date.
            given = (name, id) if name and isinstance(id, str) else (name or str(id),)
            names += given
            owners += [id] * len(given)
        by_form: list[dict[Any, list[Id]]] = []
        for form in self._FORMS:
            earlier, names = names, list(map(form, names))
            if by_form and names == earlier:
                by_form.append(by_form[-1])
                continue
            by_form.append({})
            for name, id in zip(names, owners, strict=True):
                if name is not None and (ids := by_form[-1].setdefault(name, []))[-1:] != [id]:
                    ids.append(id)
        return by_form

    def ids_named(self, name: str) -> list[Id]:
        """The ids of all the entries that have this name, in its most exact form that any has."""
        key: Id | None = name
        for form, by_name in zip(self._FORMS, self._by_form, strict=True):
            if (key := form(key)) in by_name:
                return by_name[key]
        return []

    @cached_property
    def numbers_clash(self) -> bool:
        """Whether some name is a number that is also another entry's id."""
        by_number = {spelled_number(id): id for id in self._ids}
        distinct = (by_name for by_name, _ in itertools.groupby(self._by_form))
        numbers = ((spelled_number(name), ids) for by_name in distinct for name, ids in by_name.items())
        return any(number is not None and ids != [by_number.get(number, ids[0])] for number, ids in numbers)

    def id_of(self, name: str) -> Id | None:
        """The id that a name stands for, or None. A name that has several readings is refused.

        Where names clash with ids, a number is only ever an id, so that one file is never read partly each way.
        """
        ids = self.ids_named(name)
        if ids and (number := spelled_number(name)) is not None and self.numbers_clash:
            if name != str(number) and number not in map(spelled_number, ids) and name in self._exact_numbers:
                raise InvalidAnnotation(
                    f"{name!r} is the name of id {ids[0]!r}, but the ground truth's names and ids are both numbers, so "
                    f"it has two readings. {self.REMEDY}"
                )
            return None
        if len(ids) > 1:
            raise InvalidAnnotation(f"{name!r} is the name of both id {ids[0]!r} and id {ids[1]!r}. {self.REMEDY}")
        return ids[0] if ids else None

    @cached_property
    def _exact_numbers(self) -> set[Id]:
        return {name for by_name in self._by_form for name in by_name if spelled_number(name) is not None}


class FileNames(Names):
    """Finds an image's id by its path, its file name or its stem."""

    REMEDY = "Give the image's id, or its file name in full"
    _FORMS = (
        lambda name: composed(name).replace("\\", "/"),
        lambda path: path.rpartition("/")[2],
        without_suffix,
        _stem_number,
    )


class StemNames(FileNames):
    """For images whose ids are their stems. An id outranks a file name, which in Pascal VOC is often out of date."""

    @cached_property
    def _id_set(self) -> frozenset[Id]:
        return frozenset(self._ids)

    @cached_property
    def stems_repeat(self) -> bool:
        """Whether the ids begin with their folders, since only those tell the images apart."""
        return any("/" in str(id) for id in self._ids)

    def ids_named(self, name: str) -> list[Id]:
        path = without_suffix(composed(name).replace("\\", "/"))
        id = path if self.stems_repeat else path.rpartition("/")[2]
        return [id] if id in self._id_set else super().ids_named(name)

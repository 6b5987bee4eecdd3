"""What the formats that keep a file for each image or class have in common: finding the files, and a `Dataset`."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.data import foreign
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids
from gpucoco.data.names import IMAGE_SUFFIXES, composed
from gpucoco.errors import InvalidAnnotation
from gpucoco.io.lines import is_number, read_bytes, read_text

LABEL_SUFFIXES = "txt", "xml", "json", "csv"
SPLIT_NAME = re.compile(r"(train(ing|val)?|val(id(ation)?)?|minival|test(ing|-dev)?)\d*", re.IGNORECASE)
_NOTE_NAME = re.compile(rf"\w*classes|labels|names|notes?|licen[cs]e|readme(\..*)?|{SPLIT_NAME.pattern}", re.IGNORECASE)
_OBJECT_MARKS = re.compile(rb'<(object|box|polygon)\b|"(shapes|annotations|objects|bbox|boxes|points|category_id)"')


class AnyCase:
    """Finds a name as Windows and macOS would, on every system. An exact name comes before one that differs in case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        return {composed(name).casefold(): name for name in reversed(self._names)}

    def find(self, name: str) -> str | None:
        return name if name in self._names else self._by_folded.get(composed(name).casefold())


class Folder:
    """A folder's files, without hidden ones, whatever the case of their extensions.

    Names are composed and then ordered by code point, so neither the order nor a stem depends on the system.
    """

    def __init__(self, path: str, prefix: str = "") -> None:
        self.path = path
        self.prefix = prefix  # Within a `tree`, this leads from its top to here, as "night/".
        self.subfolders: list[str] = []
        self.by_suffix: dict[str, dict[str, str]] = collections.defaultdict(dict)  # Each extension has {stem: path}.
        self._finders: dict[str, AnyCase] = {}
        with os.scandir(path) as entries:
            listed = [entry for entry in entries if entry.name[0] != "."]
        names = [entry.name if entry.name.isascii() else composed(entry.name) for entry in listed]
        for position in sorted(range(len(names)), key=names.__getitem__):
            entry = listed[position]
            stem, _, suffix = names[position].rpartition(".")
            suffix = suffix.lower()
            if not entry.is_file(follow_symlinks=False):
                if os.path.isdir(entry):
                    self.subfolders.append(entry.name)
                    continue
                # A link to nothing counts as a file, so that a lost label is an error and not an empty image.
                if os.path.exists(entry) and (suffix in IMAGE_SUFFIXES or suffix in LABEL_SUFFIXES):
                    check_file(entry.path)
            if stem and (earlier := self.by_suffix[suffix].setdefault(stem, entry.path)) != entry.path:
                raise InvalidAnnotation(f"{earlier}: {entry.name} is beside it; remove one of the two")

    def subfolder(self, *names: str) -> str | None:
        """The path of the first of these subfolders that exists, in upper or lower case."""
        found = next(filter(None, map(AnyCase(self.subfolders).find, names)), None)
        return found and os.path.join(self.path, found)

    def file(self, stem: str, suffix: str) -> str | None:
        """The path of the file of this name, in upper or lower case."""
        files = self.files(suffix)
        if stem in files:
            return files[stem]
        if suffix not in self._finders:
            self._finders[suffix] = AnyCase(files)
        found = self._finders[suffix].find(stem)
        return found and files[found]

    def files(self, suffix: str) -> dict[str, str]:
        """{stem: path}, in the order of the names."""
        return self.by_suffix.get(suffix, {})

    def images(self) -> list[tuple[str, str]]:
        """The stem and the path of each image file."""
        return [file for suffix in sorted(IMAGE_SUFFIXES) for file in self.files(suffix).items()]

    @cached_property
    def tree(self) -> list[Folder]:
        """This folder and all below it, once each. Links come last, so a folder keeps its own name if it has one."""
        folders = [self]
        seen = {os.path.realpath(self.path)}
        waiting: tuple[collections.deque[tuple[str, str]], ...] = collections.deque(), collections.deque()
        for folder in folders:
            for name in folder.subfolders:
                path = os.path.join(folder.path, name)
                waiting[os.path.islink(path)].append((path, f"{folder.prefix}{composed(name)}/"))
            while any(waiting):
                path, prefix = (waiting[0] or waiting[1]).popleft()
                if (real := os.path.realpath(path)) not in seen:
                    seen.add(real)
                    folders.append(Folder(path, prefix))
                    break
        return folders

    def all_files(self, suffix: str) -> dict[str, str]:
        """`files` of the whole tree. A stem in a subfolder begins with that, as "night/street"."""
        if not self.subfolders:
            return dict(self.files(suffix))
        return {folder.prefix + stem: path for folder in self.tree for stem, path in folder.files(suffix).items()}

    def all_texts(self) -> dict[str, str]:
        """The tree's text files, without notes and lists. A file of such a name that holds labels is none."""
        files = self.all_files("txt")
        notes = [name for name in files if _NOTE_NAME.fullmatch(name, name.rfind("/") + 1)]
        for name in notes:
            if not could_be_labels(files[name]):
                del files[name]
        return files


def check_file(path: str) -> None:
    """Refuses what is absent, and a pipe or a device, on which a read would wait for ever."""
    if not os.path.isfile(path):
        raise InvalidAnnotation(f"{path}: {'it is not a file' if os.path.exists(path) else 'there is no such file'}")


def could_be_labels(path: str) -> bool:
    """False only for what plainly has no objects: text without a line that is mostly numbers, or other XML or JSON."""
    if path.lower().endswith((".xml", ".json")):
        return bool(_OBJECT_MARKS.search(read_bytes(path).replace(b"\0", b"")))
    rows = (re.split(r"[\s,;]+", line.strip(), maxsplit=16) for line in read_text(path).splitlines())
    return any(sum(map(is_number, words)) >= max(4, len(words) / 2) for words in rows if words[0][:1] != "#")


def refuse_unread(paths: Iterable[str], problem: str) -> None:
    """Refuses the first of these files, which are not read, that could hold labels."""
    for path in filter(could_be_labels, paths):
        kind = foreign.labels_format_of(read_bytes(path))
        raise InvalidAnnotation(f"{path}: {f'it is {kind}, and ' if kind else ''}{problem}")


def short_ids(names: Iterable[str]) -> list[str]:
    """The images' ids: their stems, unless those repeat and only their folders tell them apart."""
    names = list(names)
    stems = [name.rpartition("/")[2] for name in names]
    return stems if len(set(stems)) == len(stems) else names


def make_dataset(
    source: str,
    images: Mapping[Any, Mapping[str, Any]],
    categories: Mapping[int, str] | Sequence[str],
    image: NDArray[Any],
    classes: NDArray[Any],
    *,
    boxes: NDArray[np.float64],
    areas: NDArray[np.float64],
    ignore: NDArray[np.bool_] | None = None,
    segmentations: Sequence[Any] | None = None,
    keypoints: Sequence[Any] | None = None,
    **facts: Any,
) -> Dataset:
    """A dataset without crowds, whose annotations are numbered from 1.

    Args:
        images: Each image's id, with its `file_name`, `height` and `width` where they are known.
        categories: Each class index with its name; or names, which may repeat and are then the ids too.
        image: [G]: each annotation's position in `images`.
        classes: [G]: each annotation's index in `categories`.
        ignore: [G]: whether it is difficult, in a format that says so.
        facts: Further fields of `Dataset`.
    """
    image_ids = Ids(images)
    records = [{"id": id, **images[id]} for id in image_ids.values]
    sizes = [[record.get(side, 0) for record in records] for side in ("height", "width")]
    if isinstance(categories, Mapping):
        listed = Ids(categories)
        names = [categories[int(id)] for id in listed.values]
        category = listed.find(classes)
    else:
        spellings = {name: composed(name) for name in set(categories)}
        listed = Ids(spellings.values())
        names = list(map(str, listed.values))
        positions = {name: listed.positions[id] for name, id in spellings.items()}
        category = np.fromiter(map(positions.__getitem__, categories), np.int32, len(categories))[classes]
    count = len(boxes)
    absent = [None] * count
    return Dataset(
        source=source,
        images=image_ids,
        image_sizes=np.array(sizes, np.int64).T.copy(),
        file_names=[record.get("file_name") for record in records],
        categories=listed,
        category_names=names,
        frequencies=[None] * len(listed),
        negative_pairs=None,
        incomplete_pairs=None,
        annotation_ids=np.arange(1, count + 1),
        image=np.array(image_ids.places(list(images)), np.int32)[image],
        category=category,
        boxes=boxes,
        areas=areas,
        iscrowd=np.zeros(count, np.bool_),
        ignore=np.zeros(count, np.bool_) if ignore is None else ignore,
        num_keypoints=np.full(count, -1),
        _given_images=records,
        _given_segmentations=segmentations or absent,
        _given_keypoints=keypoints or absent,
        honors_ignore=ignore is not None,
        _ids_are_stems=True,
        **facts,
    )

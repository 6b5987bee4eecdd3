"""What the formats that keep a file for each image or class have in common."""

from __future__ import annotations

import functools
import operator
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids
from gpucoco.data.names import IMAGE_SUFFIXES
from gpucoco.errors import InvalidAnnotation

CLASS_LISTS = "classes", "labels"  # Labelling tools leave a text file of this stem beside the labels.
_NOT_LABELS = *CLASS_LISTS, "readme"


def composed(name: str) -> str:
    """The name with each accent joined to its letter. macOS keeps the two apart in file names."""
    return unicodedata.normalize("NFC", name)


class AnyCase:
    """Finds a name as Windows and macOS would, on every system. An exact name comes before one that differs in case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @functools.cached_property
    def _by_folded(self) -> dict[str, str]:
        return {composed(name).casefold(): name for name in reversed(self._names)}

    def find(self, name: str) -> str | None:
        return name if name in self._names else self._by_folded.get(composed(name).casefold())


class Folder:
    """A folder's files, without hidden ones, whatever the case of their extensions.

    Names are composed and then ordered by code point, so neither the order nor a stem depends on the system.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.subfolders: list[str] = []
        self.by_suffix: dict[str, dict[str, str]] = {}  # Each lower-case extension has {stem: path}.
        self._finders: dict[str, AnyCase] = {}
        with os.scandir(path) as entries:
            named = [(composed(entry.name), entry) for entry in entries if entry.name[0] != "."]
        for name, entry in sorted(named, key=operator.itemgetter(0)):
            # A link to nothing counts as a file, so that a lost label is an error and not an empty image.
            if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry)):
                stem, _, suffix = name.rpartition(".")
                earlier = self.by_suffix.setdefault(suffix.lower(), {}).setdefault(stem, entry.path)
                if stem and earlier != entry.path:
                    raise InvalidAnnotation(f"{earlier}: {entry.name} is beside it; remove one of the two")
            elif entry.is_dir():
                self.subfolders.append(entry.name)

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

    def images(self) -> list[str]:
        """The paths of the image files."""
        return [path for suffix in sorted(IMAGE_SUFFIXES) for path in self.files(suffix).values()]

    @functools.cached_property
    def label_files(self) -> dict[str, str]:
        """The text files, without lists of classes and notes."""
        files = self.files("txt")
        lowered = zip(map(str.lower, files), files.items(), strict=True)
        return dict(file for stem, file in lowered if stem not in _NOT_LABELS and not stem.startswith("readme."))


def make_dataset(
    source: str,
    images: Mapping[Any, Mapping[str, Any]],
    categories: Mapping[Any, str],
    image: NDArray[Any],
    category_ids: Sequence[Id] | NDArray[Any],
    *,
    boxes: NDArray[np.float64],
    areas: NDArray[np.float64],
    ignore: NDArray[np.bool_] | None = None,
    corners: NDArray[np.float64] | None = None,
    segmentations: Sequence[Any] | None = None,
    keypoints: Sequence[Any] | None = None,
) -> Dataset:
    """A dataset without crowds, whose annotations are numbered from 1.

    Args:
        images: Each image's id, with its `file_name`, `height` and `width` where they are known.
        categories: Each category's id, with its name.
        image: [G]: each annotation's position in `images`.
        category_ids: [G]: each annotation's category.
    """
    image_ids = Ids(images)
    records = [{"id": id, **images[id]} for id in image_ids.values]
    sizes = [[record.get(side, 0) for record in records] for side in ("height", "width")]
    listed = Ids(categories)
    count = len(boxes)
    absent = [None] * count
    return Dataset(
        source=source,
        images=image_ids,
        image_sizes=np.array(sizes, np.int64).T.copy(),
        file_names=[record.get("file_name") for record in records],
        categories=listed,
        category_names=[categories[id] for id in listed.values],
        frequencies=[None] * len(listed),
        negative_pairs=None,
        incomplete_pairs=None,
        annotation_ids=np.arange(1, count + 1),
        image=np.array(image_ids.places(list(images)), np.int32)[image],
        category=listed.find(category_ids)
        if isinstance(category_ids, np.ndarray)
        else np.array(listed.places(category_ids), np.int32),
        boxes=boxes,
        areas=areas,
        iscrowd=np.zeros(count, np.bool_),
        ignore=np.zeros(count, np.bool_) if ignore is None else ignore,
        num_keypoints=np.full(count, -1),
        given_images=records,
        given_segmentations=segmentations or absent,
        given_keypoints=keypoints or absent,
        corners=corners,
        is_oriented=corners is not None and segmentations is None,
        honors_ignore=ignore is not None,
    )

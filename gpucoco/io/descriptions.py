"""The files that say what a YOLO dataset is: a data.yaml, Darknet's obj.data, or a list of classes."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpucoco.atomic import cached_property
from gpucoco.data.names import composed
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import limits
from gpucoco.io.folders import SPLIT_NAME, AnyCase, Folder, check_file, could_be_labels
from gpucoco.io.lines import check_decoded, read_list, read_text

SUFFIXES = ".yaml", ".yml", ".data"
VALIDATION = "val", "valid", "validation"
_USUAL_NAMES = "data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data"
_CLASS_LISTS = "classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels"
_LISTS_CLASSES = re.compile(r"^names\s*[:=]", re.MULTILINE)
_Entries = tuple[dict[str, Any], dict[str, int]]  # Each key's value, and each key's line.


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """About how long a YAML node's text would be with its aliases written out."""
    if id(node) not in sizes:
        if node.id == "scalar":
            sizes[id(node)] = 1 + len(node.value)
        else:
            parts = node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
            sizes[id(node)] = 1 + sum(_expanded_size(part, sizes) for part in parts)
    return sizes[id(node)]


def _too_large(path: str) -> InvalidAnnotation:
    return InvalidAnnotation(
        f"{path}: it is over the limit of {limits.MOST_YAML_BYTES:,} bytes, with any aliases written out. List the "
        "images in a text file"
    )


def _yaml_entries(path: str, text: str) -> _Entries:
    """Values are read only as text, lists and dicts, so nothing in the file is ever built or run."""
    import yaml

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        entries = yaml.BaseLoader("").construct_document(root) if root else None
        size = _expanded_size(root, {}) if root else 0
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if isinstance(error, ValueError | OverflowError):
            problem = "an escape stands for no character"
        if "escape" in problem:
            problem += "; write a path's backslashes as /, or put it in single quotes"
        line = f"line {mark.line + 1}: " if mark else ""
        raise InvalidAnnotation(f"{path}: {line}not valid YAML: {problem}") from None
    if size > limits.MOST_YAML_BYTES:
        raise _too_large(path)
    if not isinstance(entries, dict):
        raise InvalidAnnotation(f"{path}: it must be a YOLO dataset's description, with val and names")
    return entries, {key.value: key.start_mark.line + 1 for key, _ in root.value}


def _darknet_entries(text: str) -> _Entries:
    rows = [line.partition("=") for line in text.splitlines()]
    keys = ["nc" if key.strip() == "classes" else key.strip() for key, _, _ in rows]
    values = (value.strip() for _, _, value in rows)
    return dict(zip(keys, values, strict=True)), {key: line for line, key in enumerate(keys, 1)}


def _is_index(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 7


def _places(written: str, bases: Sequence[Path], least: int) -> Iterator[Path]:
    """Where a path may lead if it is not found as it is written: under one of the bases, without its first folders.

    Tools write paths as seen from where the dataset once lay. No folder that names a split is left off, and `least`
    parts must remain, since a lone "images" may hold every split. Fewer will do after the dataset's own folder.
    """
    parts = [part for part in written.split("/") if part not in ("", ".")]
    own_names = "..", "data", *(os.path.basename(os.path.abspath(base)) for base in bases)
    for cut in range(max(1, len(parts) - 32), len(parts) + 1):
        if SPLIT_NAME.fullmatch(parts[cut - 1]) and parts[cut - 1] not in own_names:
            break
        if len(parts) - cut >= least or parts[cut - 1] in own_names:
            yield from (base.joinpath(*parts[cut:]) for base in bases)


class Description:
    """A data.yaml or an obj.data.

    Attributes:
        names: Each class index with its name, or None if the file lists no classes.
        pose: The number of keypoints and how many numbers each has, or None.
        sigmas: One for each keypoint, or None.
        splits: The entries that list images.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._here = Path(path).parent
        if os.stat(path).st_size > limits.MOST_YAML_BYTES:
            raise _too_large(path)
        check_file(path)
        is_darknet = path.lower().endswith(".data")
        entries, self._lines = _darknet_entries(read_text(path)) if is_darknet else _yaml_entries(path, read_text(path))
        self._entries = {key: value for key, value in entries.items() if value not in ("", "~", "null", [])}
        self.splits = [key for key in self._entries if SPLIT_NAME.fullmatch(key) or key == "default"]
        self.names = self._names()
        self.pose = self._pose()
        self.sigmas = self._sigmas()

    def _error(self, key: str, problem: str) -> InvalidAnnotation:
        return InvalidAnnotation(f"{self.path}: line {self._lines[key]}: {key} {problem}")

    def _names(self) -> dict[int, str] | None:
        names = self._entries.get("names")
        if names is None:
            if (count := self._entries.get("nc")) is None:
                return None
            if not _is_index(count):
                raise self._error("nc", "must be the number of classes")
            names = list(map(str, range(int(count))))
        if isinstance(names, str) and names.lower().endswith((".names", ".txt", ".labels", ".list")):
            check_file(listing := str(self._find("names", names)))
            names = read_list(listing)
        if isinstance(names, list):
            names = {str(index): name for index, name in enumerate(names)}
        if not isinstance(names, dict) or not all(_is_index(key) and isinstance(names[key], str) for key in names):
            raise self._error("names", "must be a list of names, or a name for each class index")
        for name in names.values():
            check_decoded(name, f"{self.path}: names")
        return {int(index): composed(name) for index, name in names.items()}

    def _pose(self) -> tuple[int, int] | None:
        if (shape := self._entries.get("kpt_shape")) is None:
            return None
        if not isinstance(shape, list) or shape[1:] not in (["2"], ["3"]) or not _is_index(shape[0]):
            raise self._error("kpt_shape", "must be [keypoints, 2] or [keypoints, 3]")
        return int(shape[0]), int(shape[1])

    def _sigmas(self) -> tuple[float, ...] | None:
        if (given := self._entries.get("kpt_oks_sigmas")) is None:
            return None
        try:
            sigmas = tuple(float(sigma) for part in given for sigma in (part if isinstance(part, list) else [part]))
        except (TypeError, ValueError):
            sigmas = ()
        if not self.pose or len(sigmas) != self.pose[0] or not all(0 < sigma < math.inf for sigma in sigmas):
            raise self._error("kpt_oks_sigmas", "must be a positive number for each keypoint of kpt_shape")
        return sigmas

    def _key_of(self, split: str | None) -> str:
        """The entry that lists a split's images. A dataset of one split needs no choice."""
        wanted = (split or "val", *VALIDATION) if split in (None, *VALIDATION) else (str(split),)
        if key := next(filter(None, map(AnyCase(self._entries).find, wanted)), None):
            return key
        if split is None and len(self.splits) == 1:
            return self.splits[0]
        others = f", or pass as split one of {', '.join(self.splits)}" if self.splits else ""
        raise InvalidAnnotation(f"{self.path}: {split or 'val'} is missing; add it{others}")

    @cached_property
    def _bases(self) -> list[Path]:
        """Where relative paths begin. `path` often names the place where the dataset once lay."""
        if not isinstance(root := self._entries.get("path", "."), str):
            raise self._error("path", "must be a path")
        root = os.path.expanduser(root.replace("\\", "/")) if "\0" not in root else root
        if root == ".":
            return [self._here]
        return [self._here / root, Path(root), *filter(os.path.isdir, _places(root, [self._here], 1)), self._here]

    def _listed(self, key: str) -> list[Any]:
        return self._entries[key] if isinstance(self._entries[key], list) else [self._entries[key]]

    @cached_property
    def _taken(self) -> set[Path]:
        """What the splits name as it is written. An entry that is missing must not be shortened to one of these."""
        written = (str(entry).replace("\\", "/") for key in self.splits for entry in self._listed(key))
        return {base / entry for entry in written for base in self._bases}

    def _find(self, key: str, entry: object) -> Path:
        if not isinstance(entry, str):
            raise self._error(key, "must be a path")
        check_decoded(entry, f"{self.path}: {key}")
        written = entry.replace("\\", "/")
        least = 1 if written.lower().endswith((".txt", ".names", ".list")) else 2
        moved = (place for place in _places(written, self._bases, least) if place not in self._taken)
        found = next(filter(os.path.exists, itertools.chain((base / written for base in self._bases), moved)), None)
        if found is None:
            sought = str(self._bases[0] / written)
            raise self._error(key, f"is {entry!r}, but {sought!r} does not exist. gpucoco downloads nothing")
        return found

    def image_sources(self, split: str | None) -> list[Path]:
        """A split's folders of images, single images, and text files that list images."""
        key = self._key_of(split)
        return list(dict.fromkeys(self._find(key, entry) for entry in self._listed(key)))

    def listed_images(self, listing: Path) -> Iterator[str]:
        """The paths that a text file lists, which may begin beside it, at the dataset's root or where the caller is."""
        check_file(str(listing))
        bases = [listing.parent, *self._bases]
        folders: dict[str, str] = {}  # The first image of each folder shows where that is.
        for entry in read_list(str(listing)):
            folder, _, name = entry.strip('"').replace("\\", "/").rpartition("/")  # Windows quotes a copied path.
            if folder not in folders:
                places = [*(base / folder for base in bases), *_places(folder, bases, 1), Path(folder)]
                found = max(places, key=lambda place: (os.path.lexists(place / name), os.path.isdir(place)))
                folders[folder] = os.path.normpath(found)
            yield os.path.join(folders[folder], name)


def description_in(folder: Folder) -> Description | None:
    """The folder's description of a usual name, or else its only one of any name."""
    paths = [path for name in _USUAL_NAMES if (path := folder.file(*name.split(".")))][:1]
    if not paths:
        others = (path for suffix in SUFFIXES for path in folder.files(suffix[1:]).values())
        small = (path for path in others if os.path.isfile(path) and os.path.getsize(path) <= limits.MOST_YAML_BYTES)
        paths = [path for path in small if _LISTS_CLASSES.search(read_text(path))]
    if len(paths) > 1:
        raise InvalidAnnotation(f"{paths[0]}: {paths[1]} describes a dataset too; give one of the two files")
    return Description(paths[0]) if paths else None


def _files_above(folder: str, names: Sequence[str]) -> Iterator[str]:
    parents = Path(os.path.abspath(folder)).parents[:2]
    return filter(os.path.isfile, (str(parent / name) for parent in parents for name in names))


def description_near(folder: Folder) -> Description | None:
    """The description in a folder of labels, or up to two levels above it."""
    return description_in(folder) or next(map(Description, _files_above(folder.path, _USUAL_NAMES)), None)


def class_list_near(folder: Folder) -> str | None:
    """The list of classes in a folder of labels, or up to two levels above it."""
    own = [folder.file(*name.split(".")) for name in _CLASS_LISTS] + [*folder.files("names").values()]
    paths = [*filter(None, own), *_files_above(folder.path, _CLASS_LISTS)]
    return next((path for path in paths if os.path.isfile(path) and not could_be_labels(path)), None)

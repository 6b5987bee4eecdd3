"""The splits of a dataset that has no description: its subfolders, or text files that list its images."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from gpucoco.data.names import file_stem
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option
from gpucoco.io.folders import SPLIT_NAME, AnyCase, Folder, could_be_labels, short_ids
from gpucoco.io.lines import read_list

_CLASS_LIST = re.compile(r".+_(train|val|trainval|test)$")
_AFTER_IMAGE = re.compile(r"\s(-1|0|1|\S+\.xml)$")  # A class's list adds a flag, and PaddleDetection's the XML file.
_File = TypeVar("_File")


def folders_in(folder: Folder) -> list[str]:
    return list(filter(SPLIT_NAME.fullmatch, folder.subfolders))


def lists_in(folder: Folder) -> dict[str, str]:
    """{split: path} of the lists in Pascal VOC's ImageSets, or else of two or more such as train.txt and val.txt."""
    if sets := folder.subfolder("ImageSets"):
        inner = Folder(sets)
        return Folder(inner.subfolder("Main", "Segmentation") or sets).files("txt")
    texts = folder.files("txt")
    lists = {name: texts[name] for name in filter(SPLIT_NAME.fullmatch, texts) if not could_be_labels(texts[name])}
    return lists if len(lists) > 1 else {}


def refuse(split: str | None) -> None:
    if split is not None:
        raise InvalidConfig(
            f"{option('split')} is {split!r}, but only a data.yaml, lists of images or subfolders name splits"
        )


class Choice(NamedTuple):
    """The split that the caller named, if any, and the dataset's lists."""

    split: str | None
    lists: Mapping[str, str]

    def of(self, files: dict[str, _File], source: str) -> dict[str, _File]:
        """The split's share of these files, {name: file}. Training images would count as misses, so none is assumed."""
        names = [name for name in self.lists if not _CLASS_LIST.match(name)]
        if self.split is None:
            if any(0 < len(read_list(self.lists[name])) < len(files) for name in names):
                raise InvalidAnnotation(
                    f"{source}: lists such as {self.lists[names[0]]} divide these images. Pass as split one of "
                    f"{', '.join(names)}; or give the labels' own folder, without the lists, to score all of them"
                )
            return files
        if not self.lists:
            refuse(self.split)
        if not (found := AnyCase(self.lists).find(self.split)):
            raise InvalidAnnotation(f"{source}: there is no {self.split}.txt; pass as split one of {', '.join(names)}")
        by_id = dict(zip(short_ids(files), files, strict=True))
        ids = AnyCase(by_id)
        chosen = {}
        for entry in read_list(self.lists[found]):
            forms = entry, file_stem(entry), file_stem(_AFTER_IMAGE.sub("", entry).rstrip())  # A stem may have spaces.
            if (id := next(filter(None, map(ids.find, forms)), None)) is None:
                raise InvalidAnnotation(f"{self.lists[found]}: it lists {entry!r}, which has no file in {source}")
            chosen[by_id[id]] = files[by_id[id]]
        return chosen

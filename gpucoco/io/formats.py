"""Decides once what a folder of ground truth is: by the file that describes it, or else by its layout and its files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from gpucoco.data import foreign
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation, InvalidConfig, worded
from gpucoco.io import descriptions, dota, pixel_boxes, splits, voc, yolo
from gpucoco.io.folders import Folder, could_be_labels, refuse_unread
from gpucoco.io.lines import is_number, read_bytes, read_text
from gpucoco.io.sources import path_of

_LABEL_FOLDERS = "Annotations", "labelTxt", "labels"


def read_ground_truth(
    source: object, split: str | None, box_format: str | None, protocol: str | None
) -> Dataset | None:
    """None if the source is neither a folder nor a description."""
    path = path_of(source)
    folder = Folder(path) if os.path.isdir(path) else None
    if folder is None and box_format is not None:
        raise InvalidConfig(
            f"{worded('box_format', '--gt-box-format')} is {box_format!r}, but only text files and tables take one"
        )
    if folder is None and path.lower().endswith(descriptions.SUFFIXES):
        return _read_described(descriptions.Description(path), split, protocol)
    if folder is None:
        splits.refuse(split)
        return None
    # A copy of the description that lies among the labels only names their classes.
    is_labels = "labels" in os.path.abspath(path).lower().split(os.sep)[-2:] and not folder.subfolder("labels")
    description = None if box_format or is_labels else descriptions.description_in(folder)
    if description and description.splits:
        return _read_described(description, split, protocol)
    lists = splits.lists_in(folder)
    labels, left = _labels_within(folder, split, lists)
    if left != split:  # The lists need not divide the images of a split's own folder.
        lists = {}
    elif split is not None and not lists:
        lists = splits.lists_in(Folder(os.path.dirname(os.path.abspath(labels.path))))
    for inner in [] if lists else labels.tree[1:]:
        if len(splits.folders_in(inner)) > 1 or splits.lists_in(inner):
            raise InvalidAnnotation(
                f"{inner.path}: it holds several splits; give their dataset's own folder, and a split"
            )
    return _read_labels(labels, splits.Choice(left, lists), box_format, protocol)


def _read_described(description: descriptions.Description, split: str | None, protocol: str | None) -> Dataset:
    """Roboflow gives a data.yaml to DOTA's text too, which then lies in labelTxt beside a split's images."""
    sources = description.image_sources(split)
    if len(sources) == 1 and sources[0].name == "images":
        labels = Folder(str(sources[0].parent)).subfolder("labels", "labelTxt")
        if labels and labels.lower().endswith("labeltxt"):
            return dota.load(labels, Folder(labels).all_texts())
    return yolo.load_description(description, sources, protocol)


def _labels_within(folder: Folder, split: str | None, lists: dict[str, str]) -> tuple[Folder, str | None]:
    """The folder of one split's labels in a usual layout; and the split, if no subfolder stood for it."""
    names = splits.folders_in(folder)
    wanted = (split, *descriptions.VALIDATION) if split in descriptions.VALIDATION else (split,)
    if split is not None and not folder.subfolder("ImageSets") and (path := folder.subfolder(*filter(None, wanted))):
        return _labels_within(Folder(path), None, {})
    if len(names) > 1 and split not in lists:
        raise InvalidAnnotation(f"{folder.path}: it holds several splits; pass as split one of {', '.join(names)}")
    has_own = folder.files("xml") or any(stem in folder.files("txt") for stem, _ in folder.images())
    if not has_own and (path := folder.subfolder(*_LABEL_FOLDERS)):
        return _labels_within(Folder(path), split, lists)
    is_wrapper = len(names) == 1 and names == folder.subfolders and not has_own
    if is_wrapper and not any(map(could_be_labels, folder.files("txt").values())):
        return _labels_within(Folder(os.path.join(folder.path, names[0])), split, lists)
    return folder, split


def _read_labels(folder: Folder, choice: splits.Choice, box_format: str | None, protocol: str | None) -> Dataset:
    """Labels may come in two formats side by side. The one that is read must have every image that the other has."""
    xmls = folder.all_files("xml")
    texts = {name: path for name, path in folder.all_texts().items() if path not in choice.lists.values()}
    is_voc = bool(xmls) and not box_format
    if is_voc and xmls.keys() <= texts.keys():
        has_more_texts = any(could_be_labels(path) for name, path in texts.items() if name not in xmls)
        is_voc = not has_more_texts and not descriptions.class_list_near(folder)
    read = xmls if is_voc else texts
    # A COCO file that lies beside the labels is another export of them, whereas LabelMe's holds one image's.
    jsons = {name: path for name, path in folder.all_files("json").items() if name not in read}
    jsons = {name: path for name, path in jsons.items() if not read or foreign.labels_format_of(read_bytes(path))}
    others = [jsons, texts if is_voc else xmls]
    unread = (path for files in others for name, path in files.items() if name not in read)
    if not read:
        refuse_unread(unread, "a folder is read only as YOLO, Pascal VOC or DOTA labels. Give one COCO JSON file")
        raise InvalidAnnotation(
            f"{folder.path}: this folder has no .xml or .txt labels. Give a COCO JSON file, a data.yaml, or the folder "
            "that holds one split's labels"
        )
    kind = "Pascal VOC XML" if is_voc else "text files"
    refuse_unread(unread, f"the other labels here are {kind}. Save all in one format, or move this file away")
    if is_voc:
        return voc.load(folder.path, choice.of(xmls, folder.path))
    if box_format:
        return pixel_boxes.load(folder.path, choice.of(texts, folder.path), box_format)
    if _is_dota(folder, texts):
        return dota.load(folder.path, choice.of(texts, folder.path))
    return yolo.load_folder(folder, choice, protocol)


def first_row(files: Mapping[str, str]) -> tuple[str, str, list[str]]:
    """Where the first line of labels in these files is, its text, and its first words.

    Commas and semicolons count as spaces here, so that a line which has them is refused by its own format's rules.
    """
    for path in files.values():
        for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
            words = re.split(r"[\s,;]+", line.partition("#")[0].strip(" \t,;"), maxsplit=32)[:32]
            if line.startswith(dota.HEADERS) or sum(map(is_number, words)) >= 4:
                return f"{path}: line {number}", line, words
    return "", "", []


def is_in_pixels(words: list[str]) -> bool:
    """Whether a line has a class and a box in pixels, with or without a confidence."""
    numbers = [word for word in words[1:] if is_number(word)]
    return len(numbers) in (4, 5) and any(map(_is_large, numbers[:4]))


def _is_large(word: str) -> bool:
    return bool(re.match(r"0*([3-9]|[1-9]\d+)(\.\d*)?$", word))


def _is_dota(folder: Folder, texts: Mapping[str, str]) -> bool:
    """Whether the first label has a word, or pixels, where YOLO's have only fractions after their class."""
    where, line, words = first_row(texts)
    if is_in_pixels(words) and "," not in line:
        raise InvalidAnnotation(
            f"{where}: {line[:60]!r} has a box in pixels. Name its "
            + worded('box_format, "xyxy", "xywh" or "cxcywh", in Dataset.load', "format with --gt-box-format")
        )
    if not line or line.startswith(dota.HEADERS):
        return bool(line) or "labeltxt" in folder.path.lower()
    if len(words) < 9 or not all(map(is_number, words[:8])):
        return False
    # Nine numbers in pixels could also be a YOLO class and four corners.
    has_dota_length = len(words) == 10 or (len(words) == 9 and "labeltxt" in folder.path.lower())
    return not all(map(is_number, words)) or (has_dota_length and any(map(_is_large, words[1:8])) and "," not in line)

"""Tells YOLO, Pascal VOC and DOTA apart by a path and by what lies in it."""

from __future__ import annotations

import os

from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.io import dota, voc, yolo
from gpucoco.io.folders import Folder
from gpucoco.io.lines import read_text
from gpucoco.params import Params

_GROUND_TRUTH_FOLDERS = "Annotations", "labelTxt", "labels"


def _inner(folder: Folder, names: tuple[str, ...]) -> Folder:
    """The first of these subfolders, in upper or lower case, or else the folder itself."""
    path = folder.subfolder(*names)
    return Folder(path) if path else folder


def _path_of(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""


def read_ground_truth(source: object, split: str | None) -> Dataset | None:
    """None if the source is neither a folder nor a YAML file."""
    path = _path_of(source)
    folder = Folder(path) if os.path.isdir(path) else None
    if folder is None and path.lower().endswith((".yaml", ".yml")):
        return yolo.load_description(yolo.Description(path), split)
    if folder is not None:
        description = yolo.description_in(folder)
        if description and description.key_of(split) and not folder.label_files:
            return yolo.load_description(description, split)
        if not folder.files("xml"):
            folder = _inner(folder, _GROUND_TRUTH_FOLDERS)
        if len(folder.files("xml")) >= max(1, len(folder.label_files)):
            return voc.load(folder, split)
    if split is not None:
        raise InvalidConfig(f"split is {split!r}, but only a YOLO data.yaml or a Pascal VOC folder has splits")
    if folder is None:
        return None
    if not folder.label_files:
        raise InvalidAnnotation(
            f"{folder.path}: this folder has no .xml or .txt labels. Give a COCO JSON file, a data.yaml, or the folder "
            "that holds one split's labels"
        )
    lines = (line.strip() for file in folder.label_files.values() for line in read_text(file).splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return dota.load(folder) if dota.is_label(first) else yolo.load_folder(folder)


def read_results(source: object, params: Params, dataset: Dataset | None) -> Detections | None:
    """None if the source is not a folder."""
    path = _path_of(source)
    if not os.path.isdir(path):
        return None
    folder = _inner(Folder(path), ("labels",))  # A run of Ultralytics keeps its predictions there.
    if not folder.label_files and (folder.by_suffix or folder.subfolders):
        raise InvalidAnnotation(
            f"{folder.path}: this folder has no .txt predictions. Give a results file, or the folder that holds them"
        )
    is_by_class = len(dota.class_files(folder)) > len(folder.label_files) // 2
    if is_by_class and not (dataset and max(map(dataset.position_of_file, folder.label_files)) >= 0):
        return dota.read_results(folder)
    return yolo.read_results(folder, params, dataset)

"""Decides what a folder of results is, and gives each of its files an image or a class."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpucoco.data.dataset import Dataset
from gpucoco.data.names import without_suffix
from gpucoco.errors import InvalidAnnotation, worded
from gpucoco.io import BoxFolder, dota, pixel_boxes, yolo
from gpucoco.io.folders import LABEL_SUFFIXES, Folder, refuse_unread
from gpucoco.io.formats import first_row, is_in_pixels
from gpucoco.io.lines import Lines, TextDetections
from gpucoco.io.sources import path_of
from gpucoco.params import Params


def _joined_names(dataset: Dataset) -> dict[str, int]:
    """Ultralytics' validator calls night/street.jpg night_street. A name that two images share has -1."""
    paths = [without_suffix(name or "").replace("\\", "/").split("/") for name in dataset.file_names]
    folders = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    positions: dict[str, int] = {}
    for position, path in enumerate(paths):
        name = "_".join(path[shared:])
        positions[name] = -1 if name in positions else position
    return positions


def _images_of(files: Mapping[str, str], dataset: Dataset | None) -> dict[str, int]:
    """{path: position} of the files that are named for an image. One way of naming holds for all of them."""
    if dataset is None:
        return {}
    # A stem is a file's name even where it is a number, so it is taken for an id only if no image has that name.
    images = {path: position for name, path in files.items() if (position := dataset.position_of_file(name)) >= 0}
    if len(images) == len(files):
        return images
    joined = _joined_names(dataset)
    others = {path: position for name, path in files.items() if (position := joined.get(name, -1)) >= 0}
    return others if len(others) > len(images) else images


def read_results(source: object, params: Params, dataset: Dataset | None) -> TextDetections:
    path = path_of(source)
    folder = Folder(path)
    files = folder.all_files("txt")
    if run := folder.subfolder("labels"):  # A run of Ultralytics keeps its predictions there, and other text beside.
        inner = os.path.basename(run) + "/"
        if not _images_of({name: file for name, file in files.items() if not name.startswith(inner)}, dataset):
            beside = folder.files("json").values()
            folder = Folder(run)
            files = folder.all_files("txt")
            refuse_unread(() if files else beside, f"{run} has no predictions. Give this file, if they are here")
    images = _images_of(files, dataset)
    classes = {} if images else dota.class_files(files, dataset)
    unread = [file for file in files.values() if file not in images and file not in classes]
    if classes:
        refuse_unread(unread, "it is not named for a class, as Task1_plane.txt is. Rename it, or move it away")
        return dota.read_results(folder.path, classes, dataset)
    if dataset is None:
        raise InvalidAnnotation(f"{folder.path}: results by image need a dataset, which lists the images")
    if params.image_ids is None:
        for file in unread:
            if where := first_row({"": file})[0]:
                raise InvalidAnnotation(
                    f"{where}: it is on an image that the ground truth does not list. Check that both are of the same "
                    "split"
                )
    others = [_images_of(folder.all_files(suffix), dataset) for suffix in LABEL_SUFFIXES if suffix != "txt"]
    given = set(images.values())
    refuse_unread(
        (file for found in others for file, position in found.items() if position not in given),
        "a folder of results is read only as text. Save these as text too, or give all as one COCO JSON file",
    )
    if not images and not (unread and params.image_ids is not None) and any(each.by_suffix for each in folder.tree):
        raise InvalidAnnotation(
            f"{folder.path}: this folder has no .txt predictions. Give a results file, or the folder that holds them"
        )
    if len(given) < len(images):
        last = {position: file for file, position in images.items()}
        file = next(file for file, position in images.items() if last[position] != file)
        raise InvalidAnnotation(f"{file}: {last[images[file]]} is for the same image; remove one, or give one folder")
    return _read_by_image(
        folder.path, images, params, dataset, source.box_format if isinstance(source, BoxFolder) else None
    )


def _read_by_image(
    source: str, images: Mapping[str, int], params: Params, dataset: Dataset, box_format: str | None
) -> TextDetections:
    lines = Lines(list(images))
    positions = np.array(list(images.values()), np.intp)
    if box_format is not None:
        detections = pixel_boxes.read_results(source, lines, positions, dataset, box_format)
    else:
        where, line, words = first_row({file: file for file in images})
        if is_in_pixels(words) and "," not in line and not words[0].replace(".", "").isdigit():
            raise InvalidAnnotation(
                f"{where}: {line[:60]!r} has a box in pixels. Name its "
                + worded("box_format with gpucoco.io.BoxFolder", "format with --box-format")
            )
        detections = yolo.read_results(source, lines, positions, params, dataset)
    is_empty = np.bincount(lines.file, minlength=len(positions)) == 0
    return _with_empty_images(detections, dataset.images.array[positions[is_empty]], params, dataset)


def _with_empty_images(detections: TextDetections, ids: Any, params: Params, dataset: Dataset) -> TextDetections:
    """An empty file gives its image too, through a row of padding after the others."""
    if not len(ids):
        return detections
    rows = len(detections.lines.file)
    columns: dict[str, Any] = {
        name: getattr(detections, name) for name in ("category_ids", "scores", "boxes", "keypoints", "corners", "areas")
    }
    masks: Any = detections.masks
    if not rows:  # No line says what kind of shapes the model gives, so they are whatever is scored.
        joints = len(params.sigmas or params.geometry.default_sigmas or ())
        columns["keypoints"] = np.empty((0, 3 * joints)) if joints else None
        columns["corners"] = np.empty((0, 8)) if dataset.is_oriented or "corners" in params.result_columns else None
    padded: dict[str, Any] = {
        name: np.concatenate([column, np.zeros((len(ids), *column.shape[1:]), column.dtype)])
        for name, column in columns.items()
        if column is not None
    }
    padded["valid"] = np.arange(rows + len(ids)) < rows
    return dataclasses.replace(
        detections,
        image_ids=np.concatenate([np.asarray(detections.image_ids), ids]),
        masks=masks and masks + [None] * len(ids),
        **padded,
    )

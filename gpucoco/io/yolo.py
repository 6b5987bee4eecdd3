"""YOLO's datasets: images, and a text file of labels for each. An image's id is its stem, and a class's its index."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import EVERY_FIELD, Dataset, YoloFacts
from gpucoco.data.names import IMAGE_SUFFIXES, composed, file_stem
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.io import splits, ultralytics_loader
from gpucoco.io.descriptions import Description, class_list_near, description_near
from gpucoco.io.folders import (
    LABEL_SUFFIXES,
    Folder,
    check_file,
    could_be_labels,
    make_dataset,
    refuse_unread,
    short_ids,
)
from gpucoco.io.lines import Lines, TextDetections, read_list
from gpucoco.io.yolo_lines import Pose, Shapes
from gpucoco.params import Params

_IMAGE_FOLDERS = "images", "JPEGImages"


class _Images(NamedTuple):
    """Images of one folder, as (stem, path), and the folder of their labels if that exists."""

    folder: Folder
    files: list[tuple[str, str]]
    labels: Folder | None


def _swapped(folder: str, old: tuple[str, ...], new: tuple[str, ...]) -> str | None:
    """The folder whose path has one of `new` in place of the last of `old`, in upper or lower case, if it exists."""
    parts = Path(os.path.abspath(folder)).parts
    positions = [position for position, part in enumerate(parts) if part.lower() in map(str.lower, old)]
    if not positions:
        return None
    spellings = (spell(name) for name in new for spell in (str, str.lower, str.title, str.upper))
    swapped = (os.path.join(*parts[: positions[-1]], name, *parts[positions[-1] + 1 :]) for name in spellings)
    return next(filter(os.path.isdir, swapped), None)


def _pair_trees(images: Folder, labels: Folder) -> list[_Images]:
    by_prefix = {folder.prefix.casefold(): folder for folder in labels.tree} | {f.prefix: f for f in labels.tree}
    return [
        _Images(folder, folder.images(), by_prefix.get(folder.prefix) or by_prefix.get(folder.prefix.casefold()))
        for folder in images.tree
    ]


def load_description(description: Description, sources: Sequence[Path], protocol: str | None) -> Dataset:
    """The ground truth of one split. Labels lie in the same path with labels for images, or else beside them."""
    listing: Callable[[str], Folder] = functools.cache(Folder)
    chosen: dict[str, dict[str, str]] = {}  # Each folder of images has {path: stem}.
    label_trees: list[Folder] = []
    folders: dict[str, Folder] = {}

    def labels_of(folder: Folder) -> Folder:
        path = _swapped(folder.path, _IMAGE_FOLDERS, ("labels",))
        return listing(path) if path else folder

    for source in map(str, sources):
        if os.path.isdir(source):
            top = listing(os.path.abspath(source))
            label_trees += labels_of(top).tree
            for folder in top.tree:
                folders[folder.path] = folder
                chosen[folder.path] = {path: stem for stem, path in folder.images()}
            continue
        is_image = source.rpartition(".")[2].lower() in IMAGE_SUFFIXES
        for path in map(os.path.abspath, [source] if is_image else description.listed_images(Path(source))):
            if not os.path.lexists(path):
                raise InvalidAnnotation(f"{path}: there is no such image, and YOLO labels are fractions of its size")
            check_file(path)
            parent, name = os.path.split(path)
            chosen.setdefault(parent, {})[path] = file_stem(composed(name))
    groups = []
    for parent, files in chosen.items():
        folder = folders.get(parent) or listing(parent)
        groups.append(_Images(folder, [(stem, path) for path, stem in files.items()], labels_of(folder)))
    return _load(description.path, groups, label_trees, description, protocol)


def load_folder(labels: Folder, choice: splits.Choice, protocol: str | None) -> Dataset:
    """The ground truth in a folder of labels. A description near it says what the classes and the keypoints are."""
    path = _swapped(labels.path, ("labels",), _IMAGE_FOLDERS)
    groups = _pair_trees(Folder(path) if path else labels, labels)
    kept = choice.of({group.folder.prefix + stem: None for group in groups for stem, _ in group.files}, labels.path)
    groups = [g._replace(files=[file for file in g.files if g.folder.prefix + file[0] in kept]) for g in groups]
    return _load(labels.path, groups, [] if choice.split else labels.tree, description_near(labels), protocol)


def _label_files(images: _Images) -> list[str | None]:
    """Each image's file. A stem may differ in case, unless it is exactly another image's."""
    if (labels := images.labels) is None:
        return [None] * len(images.files)
    texts = labels.files("txt")
    files = [texts.get(stem) for stem, _ in images.files]
    if None in files:
        taken = {texts.get(stem) for stem, _ in images.folder.images()}
        near = (file or labels.file(stem, "txt") for file, (stem, _) in zip(files, images.files, strict=True))
        files = [file or (None if other in taken else other) for file, other in zip(files, near, strict=True)]
    return files


def _account_for_files(
    source: str, groups: Sequence[_Images], label_trees: Sequence[Folder], files: Sequence[str | None]
) -> None:
    """Refuses a file that is not read but could be the labels of an image that has none, and names other strays."""
    images = [file for group in groups for file in group.files]
    backgrounds = {stem: path for (stem, path), file in zip(images, files, strict=True) if file is None}
    read = set(files)
    if backgrounds:
        others = {stem for group in groups for stem, _ in group.folder.images()} - backgrounds.keys()
        folders = [*label_trees, *(folder for group in groups for folder in (group.folder, group.labels) if folder)]
        for folder in {folder.path: folder for folder in folders}.values():
            for suffix, stem, path in ((each, *file) for each in LABEL_SUFFIXES for file in folder.files(each).items()):
                # Beside the labels, JSON of another name is another export of all of them.
                could_be_own = file_stem(stem) in backgrounds or suffix in ("txt", "xml")
                if could_be_own and stem not in others and read.isdisjoint((path, os.path.abspath(path))):
                    image = backgrounds.get(file_stem(stem)) or next(iter(backgrounds.values()))
                    refuse_unread(
                        [path],
                        f"it may hold the labels of {image}, which has no label file. If so, save them in YOLO's "
                        "format where the other labels lie, under the image's stem; if not, move this file away",
                    )
    strays = (path for folder in label_trees for path in folder.files("txt").values() if path not in read)
    if orphans := sorted(filter(could_be_labels, strays)):
        warn(f"{source}: {len(orphans):,} label file(s) have no image and are left out, such as {orphans[0]!r}")


def _image_names(groups: Sequence[_Images]) -> tuple[list[str], list[str]]:
    """Each image's id, and its path from the folder that all the images lie under, joined by "/" on every system."""
    top = os.path.commonpath([os.path.abspath(group.folder.path) for group in groups])
    names: list[str] = []
    file_names: list[str] = []
    for group in groups:
        below = os.path.relpath(group.folder.path, top)
        prefix = "" if below == "." else composed(below).replace(os.sep, "/") + "/"
        names += [prefix + stem for stem, _ in group.files]
        file_names += [f"{prefix}{stem}.{path.rpartition('.')[2]}" for stem, path in group.files]
    if len(last := dict(zip(names, file_names, strict=True))) < len(names):
        name, file = next((name, file) for name, file in zip(names, file_names, strict=True) if last[name] != file)
        raise InvalidAnnotation(
            f"{os.path.join(top, file)}: {last[name]} has the same stem, and so the same labels; remove one"
        )
    return short_ids(names), file_names


def _read_shapes(
    files: Mapping[int, str], sizes: NDArray[np.int64], description: Description | None
) -> tuple[Shapes, NDArray[np.intp]]:
    """The shapes in some images' files, which are listed by the images' positions; and [N]: each shape's image."""
    labelled = np.fromiter(files, np.intp, len(files))
    lines = Lines(list(files.values()))
    poses = [description.pose] if description and description.pose else []
    shapes = Shapes(lines, np.maximum(sizes[labelled], 1), lambda: poses, has_scores=False)
    if description and description.names is not None:
        is_unlisted = ~np.isin(shapes.labels, list(description.names))
        lines.refuse(is_unlisted, f"has a class that {description.path} does not list")
    return shapes, labelled[lines.file]


def _read_as_its_loader(
    files: Mapping[int, str], sizes: NDArray[np.int64], description: Description | None
) -> tuple[Shapes, NDArray[np.intp], dict[int, str]]:
    """`_read_shapes` without the files that Ultralytics' loader cannot take, and what is wrong with each of those."""
    try:
        shapes, image = _read_shapes(files, sizes, description)
        if shapes.lines.are_plain():  # Sound files are spared a second reading.
            return shapes, image, {}
    except InvalidAnnotation:
        pass
    faults = {row: fault for row, file in files.items() if (fault := ultralytics_loader.fault_of(file, description))}
    sound = {row: file for row, file in files.items() if row not in faults}
    if not any(map(could_be_labels, sound.values())):  # No label would be left, so the first fault is the answer.
        return *_read_shapes(files, sizes, description), {}
    return *_read_shapes(sound, sizes, description), faults


def _class_names(shapes: Shapes, description: Description | None, labels: Folder) -> Mapping[int, str]:
    if description and description.names is not None:
        return description.names
    listing = class_list_near(labels)
    listed = dict(enumerate(map(composed, read_list(listing)))) if listing else {}
    return {label: str(label) for label in np.unique(shapes.labels).tolist()} | listed


def _load(
    source: str, groups: list[_Images], label_trees: list[Folder], description: Description | None, protocol: str | None
) -> Dataset:
    """Images with their labels. `label_trees` are the folders in which every label file should have one of them."""
    from gpucoco.io.image_sizes import read_sizes

    groups = [group for group in groups if group.files]
    paths = [path for group in groups for _, path in group.files]
    if not paths:
        raise InvalidAnnotation(
            f"{source}: no images were found, and YOLO labels are fractions of their sizes. Put them beside the "
            "labels, or in the same path with images in place of labels"
        )
    ids, file_names = _image_names(groups)
    files = [file for group in groups for file in _label_files(group)]
    labelled = {row: file for row, file in enumerate(files) if file}
    if not labelled:
        raise InvalidAnnotation(
            f"{source}: none of the {len(paths):,} images has a YOLO label file. Put those beside the images, or in "
            "the same path with labels in place of images. For Pascal VOC or DOTA labels, give their own folder"
        )
    _account_for_files(source, groups, label_trees, files)
    sizes = read_sizes(paths)
    if protocol == "ultralytics":
        shapes, image, faults = _read_as_its_loader(labelled, sizes, description)
    else:
        (shapes, image), faults = _read_shapes(labelled, sizes, description), {}
    corrupt = faults | ultralytics_loader.corrupt_images(shapes, image, sizes)
    # Only Ultralytics' protocol does without an image that cannot be read, or whose labels cannot.
    broken = "its size cannot be read. YOLO labels are fractions of that size; mend or remove the image"
    unreadable = [(EVERY_FIELD, f"{paths[row]}: {broken}") for row in np.flatnonzero(sizes.min(axis=1) <= 0)[:1]]
    unreadable += [(EVERY_FIELD, f"{paths[row]}: {fault}; mend its label file") for row, fault in faults.items()][:1]
    if problem := shapes.lacks_corners():
        unreadable.append(("corners", problem))
    records = (
        {"file_name": name, "width": width, "height": height}
        for name, (height, width) in zip(file_names, sizes.tolist(), strict=True)
    )
    return make_dataset(
        source,
        dict(zip(ids, records, strict=True)),
        _class_names(shapes, description, next(group.labels for group in groups if group.labels)),
        image,
        shapes.labels,
        boxes=shapes.boxes,
        areas=shapes.areas,
        corners=shapes.corners,
        segmentations=shapes.segmentations(),
        keypoints=None if shapes.keypoints is None else shapes.keypoints.tolist(),
        is_oriented=shapes.are_oriented(),
        sigmas=description and description.sigmas,
        _unreadable=tuple(unreadable),
        _yolo=YoloFacts(
            pose=shapes.pose,
            corrupt_images={ids[row]: f"{file_names[row]!r}: {reason}" for row, reason in corrupt.items()},
            repeated_lines=ultralytics_loader.repeated_lines(shapes, image),
        ),
    )


def _poses_of(dataset: Dataset) -> list[Pose]:
    """The poses that predictions may have. With one keypoint, a missing number would pass for the other kind."""
    if dataset._yolo:
        own = dataset._yolo["pose"]
    else:
        own = (joints, 3) if (joints := len(next(filter(None, dataset.keypoints), ())) // 3) else None
    return [] if own is None else [own] if own[0] == 1 else [own, (own[0], 5 - own[1])]


def read_results(
    source: str, lines: Lines, images: NDArray[np.intp], params: Params, dataset: Dataset
) -> TextDetections:
    """Predictions. `images` has the position in the dataset of each file's image."""
    sizes = dataset.image_sizes[images]
    shapes = Shapes(lines, sizes, lambda: _poses_of(dataset), has_scores=True)
    if not dataset._yolo:
        is_unsized = sizes.min(axis=1)[lines.file] <= 0
        lines.refuse(is_unsized, "is in fractions of the image's size, which the ground truth does not give")
    if "corners" in params.result_columns and (problem := shapes.lacks_corners()):
        raise InvalidAnnotation(problem)
    return TextDetections(
        image_ids=dataset.images.array[images[lines.file]],
        category_ids=shapes.labels,
        scores=shapes.scores,
        boxes=shapes.boxes,
        box_format="xywh",
        masks=shapes.segmentations() if "masks" in params.result_columns else None,
        keypoints=shapes.keypoints,
        corners=shapes.corners,
        areas=shapes.areas if shapes.corners is not None and params.detection_area is None else None,
        source=source,
        lines=lines,
        has_class_indices=True,
    )

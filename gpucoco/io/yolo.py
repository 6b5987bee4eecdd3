"""YOLO's text files: one for each image, with a line for each shape in fractions of the image's size.

An image's id is its stem, and a category's id is its index. A line has that index and then one of these:

    a box        x y w h, where x and y are the centre's
    a polygon    x1 y1 x2 y2 x3 y3 ...; with four points it is also an oriented box
    a pose       a box, and then x y or x y visibility for each keypoint

A prediction ends with its confidence.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import starts
from gpucoco.data.dataset import Dataset
from gpucoco.data.names import file_stem
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.folders import CLASS_LISTS, Folder, composed, make_dataset
from gpucoco.io.lines import Lines, TextDetections, check_decoded, read_list, read_text
from gpucoco.params import Params

_DESCRIPTIONS = "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"
_IMAGE_FOLDERS = "images", "JPEGImages"
_LARGEST_FRACTION = 2  # A label may stick out of its image, but larger numbers are pixels.
_IN_PIXELS = "seems to be in pixels; divide by the image's width and height"

# The dataset's description


class Description:
    """A data.yaml. Its values are read only as text, lists and dicts, so nothing in it is ever built or run.

    Attributes:
        names: Each class index with its name, or None if the file lists no classes.
        pose: The number of keypoints and how many numbers each has, or None.
    """

    def __init__(self, path: str) -> None:
        import yaml

        self.path = path
        try:
            self._root = yaml.compose(read_text(path), yaml.BaseLoader)
            entries = yaml.BaseLoader("").construct_document(self._root) if self._root else None
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            if "escape" in problem:
                problem += "; write a path's backslashes as /, or put it in single quotes"
            raise InvalidAnnotation(
                f"{path}: {f'line {mark.line + 1}: ' if mark else ''}not valid YAML: {problem}"
            ) from None
        if not isinstance(entries, dict):
            raise InvalidAnnotation(f"{path}: it must be a YOLO dataset's description, with val and names")
        self._entries = {key: value for key, value in entries.items() if value not in ("", "~", "null")}
        self.names = self._names()
        self.pose = self._pose()

    def _error(self, key: str, problem: str) -> InvalidAnnotation:
        line = [name.start_mark.line + 1 for name, _ in self._root.value if name.value == key][-1]
        return InvalidAnnotation(f"{self.path}: line {line}: {key} {problem}")

    def _names(self) -> dict[int, str] | None:
        names = self._entries.get("names")
        if names is None:
            if (count := self._entries.get("nc")) is None:
                return None
            if not _is_index(count):
                raise self._error("nc", "must be the number of classes")
            names = list(map(str, range(int(count))))
        if isinstance(names, list):
            names = {str(index): name for index, name in enumerate(names)}
        if not isinstance(names, dict) or not all(_is_index(key) and isinstance(names[key], str) for key in names):
            raise self._error("names", "must be a list of names, or a name for each class index")
        for name in names.values():
            check_decoded(name, f"{self.path}: names")
        return {int(index): name for index, name in names.items()}

    def _pose(self) -> tuple[int, int] | None:
        if (shape := self._entries.get("kpt_shape")) is None:
            return None
        if not isinstance(shape, list) or shape[1:] not in (["2"], ["3"]) or not _is_index(shape[0]):
            raise self._error("kpt_shape", "must be [keypoints, 2] or [keypoints, 3]")
        return int(shape[0]), int(shape[1])

    def key_of(self, split: str | None) -> str | None:
        """The entry that lists a split's images, or None if there is none."""
        keys = ("val", "valid", "validation") if split in (None, "val") else (split,)
        return next((key for key in keys if key in self._entries), None)

    def image_sources(self, split: str | None) -> Iterator[Path]:
        """The folders of a split's images, and the text files that list any."""
        if (key := self.key_of(split)) is None:
            raise InvalidAnnotation(f"{self.path}: {split or 'val'} is missing; add it, or name another split")
        entries = self._entries[key] if isinstance(self._entries[key], list) else [self._entries[key]]
        root = self._entries.get("path", ".")
        if not all(isinstance(entry, str) for entry in (root, *entries)):
            raise self._error(key if isinstance(root, str) else "path", "must be a path")
        # `path` often names the place where the dataset once lay, and Roboflow begins each entry with a needless "../".
        here = Path(self.path).parent
        root = root.replace("\\", "/")
        for entry in (entry.replace("\\", "/") for entry in entries):
            check_decoded(entry, f"{self.path}: {key}")
            bases = here / root, *([Path(root)] if root != "." else []), here
            tried = [base / each for each in (entry, entry.removeprefix("../")) for base in bases]
            if (found := next(filter(os.path.exists, tried), None)) is None:
                raise self._error(key, f"is {entry!r}, but {tried[0]} does not exist. gpucoco downloads nothing")
            yield found


def _is_index(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 7


def description_in(folder: Folder) -> Description | None:
    """The folder's data.yaml or dataset.yaml."""
    paths = (folder.file(*name.split(".")) for name in _DESCRIPTIONS)
    return next((Description(path) for path in paths if path), None)


# Images and their label files


def _swapped(folder: str, old: tuple[str, ...], new: tuple[str, ...]) -> str | None:
    """The folder whose path has one of `new` in place of the last of `old`, in upper or lower case, if it exists."""
    parts = Path(os.path.abspath(folder)).parts
    positions = [position for position, part in enumerate(parts) if part.lower() in map(str.lower, old)]
    if not positions:
        return None
    spellings = (spell(name) for name in new for spell in (str, str.lower, str.title, str.upper))
    swapped = (os.path.join(*parts[: positions[-1]], name, *parts[positions[-1] + 1 :]) for name in spellings)
    return next(filter(os.path.isdir, swapped), None)


def _images_under(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """A folder's images and those of its subfolders. `above` keeps a link to an outer folder from being followed."""
    if (real := os.path.realpath(path)) not in above:
        folder = Folder(path)
        yield from folder.images()
        for name in folder.subfolders:
            yield from _images_under(os.path.join(path, name), (*above, real))


def _listed_images(listing: Path) -> Iterator[str]:
    for entry in read_list(str(listing)):
        entry = entry.strip('"').replace("\\", "/")  # Windows puts quotes around a path that is copied.
        beside = os.path.normpath(listing.parent / entry)
        yield beside if os.path.exists(beside) or not os.path.exists(entry) else os.path.abspath(entry)


def _image_records(paths: list[str], file_names: list[str]) -> Iterator[dict[str, Any]]:
    """The size is that of the picture as it is shown, and so as it was labelled: after any EXIF rotation."""
    import imagesize

    for path, file_name in zip(paths, file_names, strict=True):
        width, height = imagesize.get(os.fsencode(path), exif_rotation=True)  # It takes only a str for a URL.
        if width <= 0 or height <= 0:
            problem = "its size cannot be read" if os.path.exists(path) else "there is no such image"
            raise InvalidAnnotation(
                f"{path}: {problem}. YOLO labels are fractions of that size; mend or remove the image"
            )
        yield {"file_name": file_name, "width": int(width), "height": int(height)}


def _image_names(paths: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Each image's stem, id and file name.

    Where stems repeat, the last two begin with the folders that tell the images apart, joined by "/" on every system.
    """
    names = [composed(path.rpartition(os.sep)[2]) for path in paths]
    ids = stems = list(map(file_stem, names))
    if len(set(ids)) < len(ids):
        common = os.path.commonpath([os.path.abspath(path) for path in paths])
        names = [composed(os.path.relpath(path, common).replace(os.sep, "/")) for path in paths]
        ids = [os.path.splitext(name)[0] for name in names]
    last = dict(zip(ids, paths, strict=True))
    for id, path in zip(ids, paths, strict=True):
        if last[id] != path:
            raise InvalidAnnotation(f"{path}: {last[id]} has the same stem, and so the same labels; remove one")
    return stems, ids, names


# Lines


class _Shapes:
    """The shapes that some lines hold, in pixels.

    Args:
        sizes: [N, 2]: the height and width of each line's image.
        pose: The number of keypoints and how many numbers each has, if the lines are poses.

    Attributes:
        labels: [N]: the class indices.
        scores: [N]: the confidences of predictions.
        boxes: [N, 4]: xywh. A polygon has the box around it.
        areas: [N]: that of the polygon or else the box. A pose's is NaN, which leaves it to the IoU type.
        corners: [N, 8], if every line has four points.
        keypoints: [N, 3J], if the lines are poses.
    """

    def __init__(
        self,
        lines: Lines,
        numbers: NDArray[np.float64],
        counts: NDArray[np.intp],
        sizes: NDArray[np.int64],
        pose: tuple[int, int] | None,
        *,
        has_scores: bool,
    ) -> None:
        ends = starts(counts)
        first = ends[:-1] + 1  # This is the position in `numbers` of each line's first coordinate.
        lengths = counts - 1 - has_scores
        labels = numbers[ends[:-1]]
        is_index = (labels >= 0) & (labels < 2**31) & (labels == np.floor(labels))
        lines.refuse(~is_index, "must begin with a class index, which is a whole number from 0")
        ending = ", and then a confidence, which Ultralytics writes with save_conf=True" if has_scores else ""
        if pose:
            is_box = np.ones(len(counts), np.bool_)
            wanted = f"must be a class, a box and {pose[0]} keypoints of {pose[1]} numbers each{ending}"
            lines.refuse(lengths != 4 + pose[0] * pose[1], wanted)
        else:
            # A model gives one kind of shape, and the outline of a tiny mask may have fewer than three points.
            are_outlines = has_scores and bool((lengths > 4).any())
            is_box = (lengths == 4) & (not are_outlines)
            is_short = lengths < (0 if are_outlines else 4)
            lines.refuse(is_short | (lengths % 2 == 1), f"must be a class, and x y w h or a polygon's points{ending}")
        if not has_scores and len(counts):
            magnitudes = np.abs(numbers)
            magnitudes[ends[:-1]] = 0
            largest = np.maximum.reduceat(magnitudes, ends[:-1])
            lines.refuse(~np.isfinite(largest), "has a number that is not finite")
            lines.refuse(largest > _LARGEST_FRACTION, _IN_PIXELS)
        if has_scores:  # A model may put a stray shape anywhere, but not most of them.
            is_far = (lengths > 0) & (numbers[np.minimum(first, ends[1:] - 1)] > _LARGEST_FRACTION)
            lines.refuse(is_far & (2 * is_far.sum() > len(counts)), _IN_PIXELS)
        self.labels = labels.astype(np.int64)
        self.scores = numbers[ends[1:] - 1]
        scale = sizes[:, ::-1].astype(np.float64)

        self.boxes = np.zeros((len(counts), 4))
        centred = numbers[first[is_box, None] + np.arange(4)]
        centred[:, :2] -= centred[:, 2:] / 2
        self.boxes[is_box] = centred * np.tile(scale[is_box], 2)
        if not has_scores:
            lines.refuse((self.boxes[:, 2:] < 0).any(axis=1), "has a negative width or height")
        self.areas = self.boxes[:, 2] * self.boxes[:, 3]

        self.keypoints = None
        if pose:
            given = numbers.reshape(len(counts), 5 + pose[0] * pose[1] + has_scores)[:, 5 : 5 + pose[0] * pose[1]]
            given = given.reshape(len(counts), *pose)
            # Where a keypoint has no visibility, negative coordinates mark it as not labelled.
            visible = given[..., 2:] if pose[1] == 3 else 2.0 * (given >= 0).all(axis=2, keepdims=True)
            points = np.concatenate([given[..., :2] * scale[:, None], visible], axis=2)
            self.keypoints = points.reshape(len(counts), 3 * pose[0])
            self.areas[:] = np.nan

        self.corners = None
        self._polygons: list[tuple[NDArray[np.intp], NDArray[np.float64]]] = []
        for length in np.unique(lengths[~is_box & (lengths > 0)]).tolist():
            rows = np.flatnonzero(~is_box & (lengths == length))
            points = numbers[first[rows, None] + np.arange(length)] * np.tile(scale[rows], length // 2)
            self.boxes[rows], self.areas[rows] = measure_corners(points)
            self._polygons.append((rows, points))
            if length == 8 and len(rows) == len(counts):
                self.corners = points

    def segmentations(self) -> list[Any] | None:
        """Each line's polygon, or None if no line has one. A box among polygons has its outline."""
        if not self._polygons:
            return None
        outlines = np.cumsum(self.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)[:, [0, 1, 0, 3, 2, 3, 2, 1]]
        polygons = outlines.tolist()
        for rows, points in self._polygons:
            points = np.tile(points, 3) if points.shape[1] < 6 else points  # A polygon needs three points.
            for row, polygon in zip(rows.tolist(), points.tolist(), strict=True):
                polygons[row] = polygon
        return [[polygon] for polygon in polygons]


def _evident_pose(numbers: NDArray[np.float64], counts: NDArray[np.intp]) -> tuple[int, int] | None:
    """Without a description, labels are poses if all have one length and every third number is a visibility."""
    if not len(counts) or (counts != counts[0]).any() or counts[0] < 8 or (counts[0] - 5) % 3:
        return None
    visibility = numbers.reshape(len(counts), -1)[:, 7::3]
    return (visibility.shape[1], 3) if np.isin(visibility, (0, 1, 2)).all() else None


# Ground truth


def load_description(description: Description, split: str | None) -> Dataset:
    """The ground truth of one split of a data.yaml."""
    sources = list(description.image_sources(split))
    found = (_images_under(str(source)) if source.is_dir() else _listed_images(source) for source in sources)
    paths = list(dict.fromkeys(path for paths in found for path in paths))
    folders = dict.fromkeys(map(_folder_of, paths))
    labels = {path: _swapped(path, _IMAGE_FOLDERS, ("labels",)) or path or "." for path in folders}
    return _load(description.path, paths, labels, description, whole_folders=all(map(Path.is_dir, sources)))


def load_folder(folder: Folder) -> Dataset:
    """The ground truth in a folder of labels. A data.yaml in it, or up to two levels above it, names the classes."""
    paths = Folder(_swapped(folder.path, ("labels",), _IMAGE_FOLDERS) or folder.path).images()
    parents = Path(os.path.abspath(folder.path)).parents[:2]
    above = (str(parent / name) for parent in parents for name in _DESCRIPTIONS)
    description = description_in(folder) or next(map(Description, filter(os.path.isfile, above)), None)
    labels = dict.fromkeys(map(_folder_of, paths[:1]), folder.path)
    return _load(folder.path, paths, labels, description, whole_folders=True)


def _folder_of(path: str) -> str:
    """This is quicker than `dirname`, and holds because every image's path was joined or normalised by `os.path`."""
    return path.rpartition(os.sep)[0]


def _label_files(folders: list[Folder], stems: list[str]) -> list[str | None]:
    """Each image's file in its folder of labels. A stem may differ in case, unless it is exactly another image's."""
    exact = [folder.files("txt").get(stem) for folder, stem in zip(folders, stems, strict=True)]
    taken = set(exact)
    loose = (file or folder.file(stem, "txt") for file, folder, stem in zip(exact, folders, stems, strict=True))
    return [file or (None if near in taken else near) for file, near in zip(exact, loose, strict=True)]


def _load(
    source: str, paths: list[str], labels: Mapping[str, str], description: Description | None, *, whole_folders: bool
) -> Dataset:
    """The images at `paths`, with their labels. An image without a label file is a background.

    Args:
        labels: The folder of labels for each folder of images.
        whole_folders: Whether each label file there should have one of these images.
    """
    if not paths:
        raise InvalidAnnotation(
            f"{source}: no images were found, and YOLO labels are fractions of their sizes. Put them beside the "
            "labels, or in the same path with images in place of labels"
        )
    stems, ids, file_names = _image_names(paths)
    records = list(_image_records(paths, file_names))
    folders = {images: Folder(path) for images, path in labels.items()}
    files = _label_files([folders[_folder_of(path)] for path in paths], stems)
    labelled = np.flatnonzero([file is not None for file in files])
    if not len(labelled):
        raise InvalidAnnotation(
            f"{source}: none of the {len(paths):,} images has a label file. Put the labels beside the images, or in "
            "the same path with labels in place of images"
        )
    unused = {path for folder in folders.values() for path in folder.label_files.values()}.difference(files)
    if unused and whole_folders:
        warn(f"{source}: {len(unused):,} label file(s) have no image and are left out, such as {min(unused)}")
    lines = Lines([file for file in files if file])
    image = labelled[lines.file]
    sizes = np.array([(record["height"], record["width"]) for record in records])
    numbers, counts = lines.numbers(lines.rows)
    pose = (description and description.pose) or _evident_pose(numbers, counts)
    shapes = _Shapes(lines, numbers, counts, sizes[image], pose, has_scores=False)
    if description and description.names is not None:
        names: Mapping[int, str] = description.names
        lines.refuse(~np.isin(shapes.labels, list(names)), f"has a class that {description.path} does not list")
    else:
        texts = folders[_folder_of(paths[0])].files("txt")
        lists = [path for stem, path in texts.items() if stem.lower() in CLASS_LISTS]
        names = {label: str(label) for label in np.unique(shapes.labels).tolist()}
        names |= dict(enumerate(read_list(lists[0]) if lists else ()))
    return make_dataset(
        source,
        dict(zip(ids, records, strict=True)),
        names,
        image,
        shapes.labels,
        boxes=shapes.boxes,
        areas=shapes.areas,
        corners=shapes.corners,
        segmentations=shapes.segmentations(),
        keypoints=None if shapes.keypoints is None else shapes.keypoints.tolist(),
    )


# Results


def _predicted_pose(counts: NDArray[np.intp], dataset: Dataset) -> tuple[int, int] | None:
    """Predictions are poses if the ground truth has keypoints, and the lines have room for just as many."""
    if not len(counts) or counts[0] <= 6:
        return None
    joints = len(next(filter(None, dataset.keypoints), ())) // 3
    return next(((joints, width) for width in (3, 2) if (counts == 6 + joints * width).mean() > 0.5), None)


def read_results(folder: Folder, params: Params, dataset: Dataset | None) -> TextDetections:
    """A folder of predictions. Each file's stem names its image, whose size the ground truth gives."""
    if dataset is None:
        raise InvalidAnnotation(f"{folder.path}: YOLO predictions need a dataset, which gives the images' sizes")
    # A stem is a file's name even where it is a number, so it is taken for an id only if no image has that name.
    images = {path: dataset.position_of_file(stem) for stem, path in folder.label_files.items()}
    if params.image_ids is not None:
        images = {path: position for path, position in images.items() if position >= 0}
    lines = Lines(list(images))
    tidy = lines.table(named=False)
    image = np.array(list(images.values()), np.intp)[lines.file]
    lines.refuse(image < 0, "is on an image that the ground truth does not list. Check that both are of the same split")
    sizes = dataset.image_sizes[image]
    lines.refuse((sizes <= 0).any(axis=1), "is in fractions of the image's size, which the ground truth does not give")
    numbers, counts = (tidy[1].ravel(), np.full(len(image), tidy[1].shape[1])) if tidy else lines.numbers(lines.rows)
    with np.errstate(all="ignore"):  # The intake names a line that is not finite.
        shapes = _Shapes(lines, numbers, counts, sizes, _predicted_pose(counts, dataset), has_scores=True)
        needs_masks = params.geometry.column == "masks" or params.detection_area == "mask"
        masks = shapes.segmentations() if needs_masks else None
    return TextDetections(
        image_ids=dataset.images.array[image],
        category_ids=shapes.labels,
        scores=shapes.scores,
        boxes=shapes.boxes,
        box_format="xywh",
        masks=masks,
        keypoints=shapes.keypoints,
        corners=shapes.corners,
        areas=shapes.areas if shapes.corners is not None and params.detection_area is None else None,
        source=folder.path,
        lines=lines,
    )

"""Chooses the images and the crops that a report shows, and fits them into its size."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.errors import ConfusionMatrix, mix_ups
from gpucoco.analysis.outcomes import OUTCOMES
from gpucoco.atomic import cached_property
from gpucoco.backend.source import enum
from gpucoco.report.photos import Photo, Window, find_folder
from gpucoco.report.shapes import Drawn, Shapes

_TYPES = enum("ErrorType")
_FLAGS = enum("DiagnosisFlag")
_CROPS = 24  # A gallery has at most so many crops, and one of a confusion a third of that.
_CONFUSIONS = 5
_CROP_MARGIN = 1.3
_LEAST_CROP = 48  # A crop covers at least so many pixels each way.
_PHOTO_LIMITS = {"side": 800, "max_bytes": 200_000}
_CROP_LIMITS = {"side": 224, "max_bytes": 24_000}
_WINDOW_BYTES = 200  # What a picture's window may take in the page.
_ERRORS = {
    "WRONG_CLASS": ("Wrong class", "on an object of another class"),
    "WRONG_PLACE": ("Poor location", "overlaps an object of its class too little"),
    "WRONG_BOTH": ("Both wrong", "near an object of another class"),
    "DUPLICATE": ("Duplicate", "a better-scoring detection has the object"),
    "BACKGROUND": ("Background", "near no object"),
}


class Picture(NamedTuple):
    """`views` has the shapes to draw for each model. Only a crop has a caption, and it is about its first shape."""

    image: int
    views: list[list[Drawn]]
    caption: str | None = None


def as_json(value: object) -> str:
    """Without a `<`, no name can end the element that holds the data."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Album:
    """The photographs under the pictures."""

    def __init__(self, shapes: Shapes, images: str | os.PathLike[str] | None) -> None:
        self._shapes = shapes
        self._folder = find_folder(shapes.dataset, images)

    def remarks(self) -> str:
        remarks = ["Click a picture to enlarge it."]
        if self._folder:
            remarks.append("An image that is missing, unreadable or outside the folder has a blank ground.")
        else:
            remarks.append("No folder of images was given or found, so the ground is blank.")
        if self._shapes.has_only_boxes:
            remarks.append("Detections are drawn as their boxes, since the results were not given.")
        return " ".join(remarks)

    def render_picture(self, picture: Picture, spare_bytes: float) -> dict[str, Any] | None:
        """The picture as the page's script takes it. If it might not fit, it is None and no file is opened."""
        dataset = self._shapes.dataset
        image_id = self._shapes.matches.images.values[picture.image]
        position = dataset.images.position(image_id)
        limits = _CROP_LIMITS if picture.caption else _PHOTO_LIMITS
        rendered = {
            "id": str(image_id),
            "file": dataset.file_names[position] or f"image {image_id}",
            "views": picture.views,
            "caption": picture.caption,
        }
        if len(as_json(rendered)) + limits["max_bytes"] * bool(self._folder) + _WINDOW_BYTES > spare_bytes:
            return None
        photo = Photo(dataset, position, self._folder)
        bounds = np.array([shape["bounds"] for view in picture.views for shape in view]).reshape(-1, 4)
        size = photo.size or bounds[:, 2:].max(axis=0, initial=1).tolist()
        window = _crop_window(bounds, size) if picture.caption else (0, 0, size[0], size[1])
        return rendered | {"window": window, "photo": photo.jpeg(window, **limits)}

    def fill(self, galleries: Sequence[Gallery], spare_bytes: float) -> dict[str, list[dict[str, Any]]]:
        """The galleries take turns, so that a small report has the first pictures of each."""
        filled: dict[str, list[dict[str, Any]]] = {gallery.key: [] for gallery in galleries}
        for turn in itertools.zip_longest(*(gallery.pictures for gallery in galleries)):
            for gallery, picture in zip(galleries, turn, strict=True):
                if picture and (rendered := self.render_picture(picture, spare_bytes)):
                    filled[gallery.key].append(rendered)
                    spare_bytes -= len(as_json(rendered)) + 1
        return filled


def _crop_window(bounds: NDArray[np.float64], size: Sequence[float]) -> Window:
    """A square around the shapes, moved and cut to lie within the image."""
    low = bounds[:, :2].min(axis=0)
    high = bounds[:, 2:].max(axis=0)
    sides = np.minimum(np.ceil(max(_LEAST_CROP, _CROP_MARGIN * (high - low).max())), size)
    x, y = np.clip(np.floor((low + high - sides) / 2), 0, size - sides).tolist()
    return x, y, float(sides[0]), float(sides[1])


@dataclass(frozen=True)
class Gallery:
    """Pictures in order of interest. Each is made only when its turn comes."""

    key: str
    pictures: Iterator[Picture]
    heading: str = ""
    note: str = ""
    layout: str = "crops"

    def __str__(self) -> str:
        heading = f"<h3>{escape(self.heading)} <small>{escape(self.note)}</small></h3>" if self.heading else ""
        return f'{heading}<div class="gallery {self.layout}" id="{self.key}"></div>'


def whole_images(models: Sequence[Shapes], images: Sequence[int]) -> Gallery:
    pictures = (Picture(image, [shapes.on_image(image) for shapes in models]) for image in images)
    return Gallery("images", pictures, layout="pairs" if len(models) > 1 else "")


def _classes_in_turn(rows: NDArray[np.intp], category: NDArray[Any]) -> NDArray[np.intp]:
    """Each class's first row, then each class's second, and so on, so that the class filter has something to show."""
    by_class = np.argsort(category[rows], kind="stable")
    grouped = category[rows][by_class]
    turn = np.empty(len(rows), np.intp)
    turn[by_class] = np.arange(len(rows)) - np.searchsorted(grouped, grouped)
    return rows[np.argsort(turn, kind="stable")]


class Crops:
    """The galleries of single mistakes. `threshold` is the score from which the report first shows detections."""

    def __init__(self, shapes: Shapes, threshold: float) -> None:
        self._shapes = shapes
        self._threshold = threshold
        self._kept = "in all" if np.isneginf(threshold) else f"at scores from {threshold:.3g}"
        self._detections = shapes.detections

    @cached_property
    def _false_positives(self) -> NDArray[np.intp]:
        """Best score first."""
        rows = np.flatnonzero(self._detections["outcome"] == OUTCOMES["FALSE_POSITIVE"])
        return rows[np.argsort(-self._detections["score"][rows], kind="stable")]

    def _of_type(self, name: str, least_score: float = -np.inf) -> NDArray[np.intp]:
        rows = self._false_positives
        is_type = self._detections["diagnosis"][rows] & _FLAGS["ERROR_TYPE_BITS"] == _TYPES[name]
        return np.compress(is_type & (self._detections["score"][rows] >= least_score), rows)

    def _crop(self, row: int, category: int | None = None) -> Picture:
        """A detection, with the GT of `category`, or else with the one that its error is about."""
        shapes = self._shapes
        error = self._detections["diagnosis"][row] & _FLAGS["ERROR_TYPE_BITS"]
        if category is None and error != _TYPES["WRONG_BOTH"]:
            category = self._detections["blamed_category"][row]
        gt = None if error == _TYPES["BACKGROUND"] else shapes.nearest_gt(row, category)
        drawn = [shapes.detection(row)]
        caption = f"{shapes.class_names[drawn[0]['class']]} {self._detections['score'][row]:.2f}"
        if gt is not None:
            drawn.append(shapes.gt(gt) | {"kind": "object"})
            if drawn[1]["class"] != drawn[0]["class"]:
                caption += f", labelled {shapes.class_names[drawn[1]['class']]}"
        return Picture(int(self._detections["image"][row]), [drawn], caption)

    def error_types(self) -> Iterator[Gallery]:
        """Errors that reach the threshold come first."""
        for name, (heading, note) in _ERRORS.items():
            rows = self._of_type(name)
            kept = np.count_nonzero(self._detections["score"][rows] >= self._threshold)
            if len(rows):
                chosen = [*_classes_in_turn(rows[:kept], self._detections["category"])[:_CROPS], *rows[kept:][:_CROPS]]
                note = f"{note}; {kept:,} {self._kept}"
                yield Gallery(name.lower(), map(self._crop, chosen[:_CROPS]), heading, note)

    def misses(self) -> Iterator[Gallery]:
        """The GTs that nothing finds at the threshold, largest first."""
        shapes = self._shapes
        gts = shapes.gts
        rows = np.flatnonzero(gts["counts"] & ((gts["score"] < self._threshold) | np.isinf(gts["score"])))
        rows = rows[np.argsort(-gts["box"][rows, 2:].max(axis=1), kind="stable")]

        def crop(row: int) -> Picture:
            drawn = shapes.gt(row)
            found = "never found" if drawn["score"] is None else f"found at {drawn['score']:.2g}"
            return Picture(int(gts["image"][row]), [[drawn]], f"{shapes.class_names[drawn['class']]}, {found}")

        if len(rows):
            note = f"no true positive, for whatever reason; {len(rows):,} {self._kept}"
            yield Gallery("missed", map(crop, _classes_in_turn(rows, gts["category"])[:_CROPS]), "Not found", note)

    def confusions(self, matrix: ConfusionMatrix) -> Iterator[Gallery]:
        rows = self._false_positives
        rows = rows[self._detections["diagnosis"][rows] & _FLAGS["PAIRED"] > 0]
        paired, own = (self._detections[name][rows] for name in ("paired_category", "category"))
        for number, (true, detected) in enumerate(mix_ups(matrix)[:_CONFUSIONS]):
            chosen = rows[(paired == true) & (own == detected)][: _CROPS // 3]
            pictures = map(self._crop, chosen, itertools.repeat(true))
            heading = f"{self._shapes.class_names[true]} detected as {self._shapes.class_names[detected]}"
            yield Gallery(f"confusion-{number}", pictures, heading, f"{matrix.counts[true, detected]:,} {self._kept}")

    @cached_property
    def confident_score(self) -> float:
        """The score that three quarters of the true positives from the threshold up reach."""
        scores = self._detections["score"][self._detections["outcome"] == OUTCOMES["TRUE_POSITIVE"]]
        scores = scores[scores >= self._threshold]
        return float(np.quantile(scores, 0.25, method="lower")) if len(scores) else np.inf

    def label_errors(self) -> Iterator[Gallery]:
        """Confident detections with no object, or on one of another class."""
        for name, heading in (("BACKGROUND", "Perhaps not labelled"), ("WRONG_CLASS", "Perhaps the wrong label")):
            if len(rows := self._of_type(name, self.confident_score)):
                note = f"{_ERRORS[name][1]}; {len(rows):,} in all"
                yield Gallery(f"label-{name.lower()}", map(self._crop, rows[:_CROPS]), heading, note)

"""Chooses the images and the crops that a report shows, and fits them into its size."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import OUTCOMES
from gpucoco.atomic import cached_property
from gpucoco.backend.source import enum
from gpucoco.report.photos import ImageFiles, Photo, Window
from gpucoco.report.shapes import Drawn, Shapes
from gpucoco.report.slider import Slider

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
    "BACKGROUND": ("Background", "near no labelled object"),
}


class Picture(NamedTuple):
    """`views` has the shapes to draw for each model. A crop is about its first shape."""

    image: int
    views: list[list[Drawn]]
    is_crop: bool = False
    note: str = ""


def as_json(value: object) -> str:
    """Without a `<`, no name can end the element that holds the data."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Album:
    """The photographs under the pictures."""

    def __init__(self, shapes: Shapes, files: ImageFiles) -> None:
        self._shapes = shapes
        self._files = files
        self._has_photos = files.has_any()

    def remarks(self) -> str:
        remarks = []
        if not self._has_photos:
            remarks.append("No image files were given or found, so the ground is blank.")
        if self._shapes.has_only_boxes:
            remarks.append("Detections are drawn as their boxes, since the results were not given.")
        if self._shapes.has_only_gt_boxes:
            remarks.append("Objects are drawn as their boxes, since there is no dataset.")
        if not self._shapes.gts["has_box"].all():
            remarks.append("Some objects are not drawn, since gpucoco 0.2.0 did not record their boxes.")
        return " ".join(remarks)

    def render_picture(self, picture: Picture, spare_bytes: float) -> dict[str, Any] | None:
        """The picture as the page's script takes it. If it might not fit, it is None and no file is opened."""
        image_id = self._shapes.matches.images.values[picture.image]
        limits = _CROP_LIMITS if picture.is_crop else _PHOTO_LIMITS
        rendered = {
            "id": str(image_id),
            "file": self._files.name(picture.image) or f"image {image_id}",
            "views": picture.views,
            "isCrop": picture.is_crop,
            "note": picture.note,
        }
        if len(as_json(rendered)) + limits["max_bytes"] * self._has_photos + _WINDOW_BYTES > spare_bytes:
            return None
        photo = Photo(self._files, picture.image)
        bounds = np.array([shape["bounds"] for view in picture.views for shape in view]).reshape(-1, 4)
        size = photo.size or bounds[:, 2:].max(axis=0, initial=1).tolist()
        window = _crop_window(bounds, size) if picture.is_crop else (0, 0, size[0], size[1])
        jpeg = photo.jpeg(window, **limits)
        return rendered | {"window": window, "photo": jpeg, "lacksFile": self._has_photos and not jpeg}

    def fill(self, galleries: Sequence[Gallery], spare_bytes: float) -> dict[str, list[dict[str, Any]]]:
        """The galleries take turns, so that a small report has the first pictures of each."""
        filled: dict[str, list[dict[str, Any]]] = {gallery.key: [] for gallery in galleries}
        for turn in itertools.zip_longest(*(map(gallery.picture_of, gallery.rows) for gallery in galleries)):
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
    """The pictures of some rows, in order of interest. Each is made only when its turn comes.

    `counts` tells the page's script how many such mistakes there are: a `Slider.tally`, perhaps with another class
    that it goes `with`; or the model's `misses`; or the label errors of a `kind`.
    """

    key: str
    rows: Sequence[int]
    picture_of: Callable[[int], Picture]
    heading: str = ""
    note: str = ""
    counts: Mapping[str, object] | None = None
    layout: str = "crops"

    def __str__(self) -> str:
        small = f'<small>{escape(self.note and self.note + "; ")}<span id="count-{self.key}"></span></small>'
        heading = f"<h3>{escape(self.heading)} {small}</h3>" if self.heading else ""
        return f'<div>{heading}<div class="gallery {self.layout}" id="{self.key}"></div></div>'


def whole_images(models: Sequence[Shapes], images: Sequence[int]) -> Gallery:
    """`images` are positions among the last model's. Another may list them in another order."""

    def picture_of(image: int) -> Picture:
        id = models[-1].matches.images.values[image]
        return Picture(image, [shapes.on_image(shapes.matches.images.position(id)) for shapes in models])

    return Gallery("images", images, picture_of, layout={1: "", 2: "pairs"}.get(len(models), "many"))


def _classes_in_turn(rows: NDArray[np.intp], category: NDArray[Any]) -> NDArray[np.intp]:
    """Each class's first row, then each class's second, and so on, so that the class filter has something to show."""
    by_class = np.argsort(category[rows], kind="stable")
    grouped = category[rows][by_class]
    turn = np.empty(len(rows), np.intp)
    turn[by_class] = np.arange(len(rows)) - np.searchsorted(grouped, grouped)
    return rows[np.argsort(turn, kind="stable")]


class Crops:
    """The galleries of single mistakes, chosen where the slider starts."""

    def __init__(self, shapes: Shapes, slider: Slider) -> None:
        self._shapes = shapes
        self._slider = slider
        self._detections = shapes.detections

    @cached_property
    def _false_positives(self) -> NDArray[np.intp]:
        """Best score first."""
        rows = np.flatnonzero(self._detections["outcome"] == OUTCOMES["FALSE_POSITIVE"])
        return rows[np.argsort(-self._detections["score"][rows], kind="stable")]

    def _of_type(self, name: str) -> NDArray[np.intp]:
        rows = self._false_positives
        return np.compress(self._detections["diagnosis"][rows] & _FLAGS["ERROR_TYPE_BITS"] == _TYPES[name], rows)

    def _are_kept(self, rows: NDArray[np.intp]) -> NDArray[np.bool_]:
        return self._slider.keeps(self._detections["category"][rows], self._detections["score"][rows])

    def _tally(self, rows: NDArray[np.intp]) -> dict[str, object]:
        return {"tally": self._slider.tally(self._detections["category"][rows], self._detections["score"][rows])}

    def _crop(self, row: int) -> Picture:
        """A detection, with the GT that its error is about."""
        shapes = self._shapes
        error = self._detections["diagnosis"][row] & _FLAGS["ERROR_TYPE_BITS"]
        category = None if error == _TYPES["WRONG_BOTH"] else self._detections["blamed_category"][row]
        gt = None if error == _TYPES["BACKGROUND"] else shapes.nearest_gt(row, category)
        drawn = [shapes.detection(row), *([] if gt is None else [shapes.gt(gt) | {"kind": "object"}])]
        return Picture(int(self._detections["image"][row]), [drawn], is_crop=True)

    def error_types(self) -> Iterator[Gallery]:
        """Errors that reach the threshold come first."""
        for name, (heading, note) in _ERRORS.items():
            rows = self._of_type(name)
            kept = self._are_kept(rows)
            if len(rows):
                chosen = np.append(_classes_in_turn(rows[kept], self._detections["category"]), rows[~kept])
                yield Gallery(name.lower(), chosen[:_CROPS].tolist(), self._crop, heading, note, self._tally(rows))

    def misses(self) -> Iterator[Gallery]:
        """The GTs that nothing finds at the threshold, largest first."""
        gts = self._shapes.gts
        is_missed = ~self._slider.keeps(gts["class"], gts["score"])
        rows = np.flatnonzero(gts["counts"] & gts["has_box"] & is_missed)
        rows = rows[np.argsort(-gts["box"][rows, 2:].max(axis=1), kind="stable")]

        def crop(row: int) -> Picture:
            return Picture(int(gts["image"][row]), [[self._shapes.gt(row)]], is_crop=True)

        if len(rows):
            chosen = _classes_in_turn(rows, gts["class"])[:_CROPS].tolist()
            yield Gallery("missed", chosen, crop, "Not found", "for whatever reason", {"misses": True})

    def confusions(self) -> Iterator[Gallery]:
        """Errors of the wrong class, by pair of classes. Pairs rank by their errors at the threshold, then in all."""
        rows = self._of_type("WRONG_CLASS")
        classes = np.stack([self._detections[name][rows] for name in ("blamed_category", "category")], axis=1)
        pairs, pair, totals = np.unique(classes, axis=0, return_inverse=True, return_counts=True)
        pair = pair.ravel()
        kept = np.bincount(pair[self._are_kept(rows)], minlength=len(pairs))
        for number, chosen in enumerate(np.lexsort((-totals, -kept))[:_CONFUSIONS]):
            own = rows[pair == chosen]
            heading = "{} detected as {}".format(*self._shapes.class_names[pairs[chosen]])
            counts = self._tally(own) | {"with": int(pairs[chosen, 0])}
            yield Gallery(f"confusion-{number}", own[: _CROPS // 3].tolist(), self._crop, heading, "", counts)

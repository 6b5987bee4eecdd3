"""The figures of a summary of label maps under the bootstrap's draws of its images."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.label_maps.summary import MapSummary, rows_of

_NUMBERS_AT_ONCE = 1 << 20


class MapResampler:
    """Every figure follows from a few totals for each class, so a draw only adds those up again.

    A draw has the bits of evaluating the images in order of id, each as often as it was drawn. So the order in which
    they arrived does not matter.

    Attributes:
        present: The classes that have ground truth.
    """

    def __init__(self, summary: MapSummary) -> None:
        self._summary = summary = summary._at(summary._by_id)
        self._totals = [_total_of_draw(summary, *each) for each in summary._summands()]
        self.present = np.flatnonzero(summary._truth())
        self.draws_at_once = max(1, _NUMBERS_AT_ONCE // max(1, len(summary.image_ids), summary._class_count))

    def figures(self, summary: MapSummary) -> NDArray[np.float64]:
        """The metrics, and then the figure of each class that is `present`: NaN if it has no ground truth here."""
        by_class = np.where(summary._truth() > 0, summary.classes[summary._terms.class_column], np.nan)
        return np.concatenate([[*summary.metrics.values()], by_class[self.present]])

    def score(self, drawn: NDArray[np.uint32]) -> NDArray[np.float64]:
        """The `figures` of each draw, from how often each image was drawn [draws, images]."""
        totals = (np.array([total(times) for total in self._totals], np.float64) for times in drawn)
        return np.array([self.figures(self._summary._with_totals(each)) for each in totals])


def _total_of_draw(
    summary: MapSummary, classes: NDArray[Any], amounts: NDArray[Any]
) -> Callable[[NDArray[np.uint32]], NDArray[Any]]:
    """A function from how often each image was drawn [I] to each class's total of the `amounts` [K]."""
    count, images = summary._class_count, np.arange(len(summary.image_ids))
    image, classes, amounts = (column[amounts != 0] for column in (summary.counts["image"], classes, amounts))
    if amounts.dtype.kind != "f":  # Counts add up exactly in any order, so an image needs one row for each class.
        cells, cell = np.unique(image.astype(np.int64) * count + classes, return_inverse=True)
        (image, classes), amounts = np.divmod(cells, count), np.bincount(cell, amounts)
        return lambda times: np.bincount(classes, amounts * times[image], count)
    firsts = np.searchsorted(image, np.arange(len(images) + 1))

    def add_in_order(times: NDArray[np.uint32]) -> NDArray[Any]:
        rows = rows_of(firsts, images.repeat(times.astype(np.intp)))
        return np.bincount(classes[rows], amounts[rows], count)

    return add_in_order


class MapModel:
    """One side of a comparison: its summary, its draws, and the `setup` that the other side must share."""

    min_score = shown_score = None

    def __init__(self, summary: MapSummary) -> None:
        self.summary = summary
        self.resampler = resampler = MapResampler(summary)
        self.score = resampler.score
        self.errors = summary._terms.errors
        self.names = list(summary.metrics)
        self.observed = resampler.figures(summary)
        named = summary.per_class.take(resampler.present)
        self.classes = {name: named[name] for name in ("category_id", "category_name")}
        self.images_per_class = _images_per_class(summary)[resampler.present]
        self.outcomes = summary._per_image()
        settings = {name: value for name, value in summary.settings.items() if name != "class_names"}
        if "categories" in settings:
            settings["categories"] = [(each["id"], each["isthing"]) for each in settings["categories"]]
        self.setup = {
            "tasks or settings": settings,
            "images": self.outcomes["image_id"].tolist(),
            "ground truth": (summary.fingerprints[summary._by_id].tolist(), summary._truth().tolist()),
        }


def _images_per_class(summary: MapSummary) -> NDArray[np.int64]:
    """[K]: on how many images each class has ground truth."""
    count, summands = summary._class_count, summary._summands()
    first_cell = summary.counts["image"].astype(np.int64) * count
    true = (summands[kind] for kind in summary._terms.true_totals)
    cells = np.unique(np.concatenate([(first_cell + classes)[amounts != 0] for classes, amounts in true]))
    return np.bincount(cells % count, minlength=count)

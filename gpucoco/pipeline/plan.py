"""Settles, on the host, what an evaluation covers and how it treats each id."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend
from gpucoco.backend.arrays import host_array
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.errors import InvalidConfig
from gpucoco.params import Params, check_choice
from gpucoco.pipeline.lookup import DROP, KEEP_ID, REFUSE, Lookup

T = TypeVar("T")


def read_label_map(label_map: Any) -> dict[Id, Id] | None:
    """From {label: category id}, or a sequence of category ids that labels index."""
    if label_map is None:
        return None
    try:
        if not isinstance(label_map, Mapping):
            label_map = dict(enumerate(label_map.tolist() if hasattr(label_map, "tolist") else label_map))
        return {plain_id(label): plain_id(id) for label, id in label_map.items()}
    except (TypeError, ValueError) as error:
        raise InvalidConfig(f"label_map must map labels to category ids: {error}") from None


def _selected(listed: Ids, wanted: Sequence[Id], keep_order: bool = False) -> Ids:
    """The wanted ids, spelled as they are listed where they are."""
    if wanted == listed.values:
        return listed
    places = zip(listed.places(wanted), wanted, strict=True)
    return Ids([listed.values[place] if place >= 0 else id for place, id in places], keep_order=keep_order)


@dataclass(frozen=True, eq=False)
class Plan:
    dataset: Dataset | None
    params: Params  # resolved
    parity: str
    label_map: dict[Id, Id] | None
    unknown_categories: str
    duplicates: str
    non_finite: str = "error"

    def __post_init__(self) -> None:
        check_choice("parity", self.parity, ("corrected", "strict"))
        check_choice("unknown_categories", self.unknown_categories, ("error", "ignore"))
        check_choice("duplicates", self.duplicates, ("error", "first"))
        check_choice("non_finite", self.non_finite, ("error", "false_positive"))
        if self.dataset:
            self.dataset.check_fields(self.params)
        if self.lvis and (self.dataset is None or self.dataset.protocol != "lvis"):
            raise InvalidConfig(
                'protocol="lvis" needs a dataset whose images have neg_category_ids and whose categories have frequency'
            )
        wanted = self.params.image_ids
        if wanted and self.dataset and -1 in (places := self.dataset.images.places(wanted)):
            unlisted = wanted[places.index(-1)]
            raise InvalidConfig(f"image_ids has {unlisted!r}, which {self.dataset.source} does not list")

    def check_selected_categories(self) -> None:
        """pycocotools takes an unlisted category for one with no ground truth, which hides a slip in the list."""
        wanted = self.params.category_ids
        if not wanted or not self.dataset or self.strict or self.unknown_categories == "ignore":
            return
        if -1 in (places := self.dataset.categories.places(wanted)):
            raise InvalidConfig(
                f"category_ids has {wanted[places.index(-1)]!r}, which {self.dataset.source} does not list. Remove it, "
                'or pass unknown_categories="ignore"'
            )

    @property
    def strict(self) -> bool:
        return self.parity == "strict"

    @property
    def lvis(self) -> bool:
        return self.params.protocol == "lvis"

    @functools.cached_property
    def images(self) -> Ids | None:
        """The images evaluated; None if they arrive with the batches."""
        if self.dataset is None:
            return None
        wanted = self.params.image_ids
        return self.dataset.images if wanted is None else _selected(self.dataset.images, wanted)

    @functools.cached_property
    def categories(self) -> Ids | None:
        """The categories evaluated; None if they are whichever labels turn up.

        Without `use_cats` they stay in the caller's order, which decides ties as in the reference.
        """
        wanted = self.params.category_ids
        if wanted is None:
            return None if self.dataset is None else self.dataset.categories
        keep_order = not self.params.use_cats
        if self.dataset is None:
            return Ids(wanted, keep_order=keep_order)
        return _selected(self.dataset.categories, wanted, keep_order)

    @property
    def category_count(self) -> int | None:
        """How many category indices rows may have. LVIS has one more, for the detections that it sets aside."""
        return None if self.categories is None else len(self.categories) + self.lvis

    @functools.cached_property
    def main_lane(self) -> int:
        """The lane whose matched objects are recorded: area "all" at IoU 0.5, or else the first of each."""
        thresholds, areas = list(self.params.iou_thresholds), list(self.params.areas)
        area = areas.index("all") if "all" in areas else 0
        return area * len(thresholds) + (thresholds.index(0.5) if 0.5 in thresholds else 0)

    @property
    def cell_cap(self) -> int:
        """The most detections that are scored in a cell. LVIS has a cap per image instead."""
        return MOST_ROWS if self.lvis else min(self.params.caps[-1], MOST_ROWS)

    def shared(self, backend: Backend, name: str, build: Callable[[], T], *also: object) -> T:
        """`build()`, which depends only on the parameters, the parity and `also`, and gives something read-only.

        The dataset keeps the last one of each name, device and IoU type for the next evaluator.
        """
        if self.dataset is None:
            return build()
        slot, settings = (name, backend, self.params.iou_type), (self.params, self.parity, also)
        kept: tuple[object, T] | None = self.dataset.cache.get(slot)
        if kept is None or kept[0] != settings:
            kept = self.dataset.cache[slot] = settings, build()
        return kept[1]

    def image_lookup(self, backend: Backend) -> Lookup:
        images, otherwise = self.images, REFUSE if self.params.image_ids is None else DROP
        assert images is not None
        return self.shared(backend, "images", lambda: Lookup(backend, images, np.arange(len(images)), otherwise))

    def category_lookup(self, backend: Backend, label_map: Mapping[Id, Id] | None) -> Lookup:
        lenient = self.strict or self.unknown_categories == "ignore" or self.params.category_ids is not None
        # An LVIS detection in another category still takes up one of its image's 300 places.
        otherwise = REFUSE if not lenient else len(self.categories or ()) if self.lvis else DROP
        if label_map is None:
            if self.categories is None:
                return Lookup(backend, Ids(()), np.empty(0, np.int64), KEEP_ID)
            return Lookup(backend, self.categories, np.arange(len(self.categories)), otherwise)
        labels = Ids(label_map)
        ids = [label_map[label] for label in labels.values]
        if self.categories is None:
            return Lookup(backend, labels, _int32_labels(ids), otherwise)
        places = np.array([self.categories.position(id) for id in ids], np.int64)
        return Lookup(backend, labels, np.where(places >= 0, places, otherwise), otherwise)


def _int32_labels(ids: list[Id]) -> NDArray[Any]:
    if not all(isinstance(id, int) and -(2**31) <= id < 2**31 for id in ids):
        raise InvalidConfig("without a dataset or category_ids, label_map must map to 32-bit integers")
    return host_array(ids, "label_map")

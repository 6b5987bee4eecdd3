"""Everything matched so far, as accumulation and analysis read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig
from gpucoco.params import distinct_ids
from gpucoco.pipeline.grid import Grid
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Table, stored_struct

ImageIds: TypeAlias = Iterable[Id] | Literal["submitted"] | None


@dataclass(frozen=True)
class Matches:
    """Read-only. `image` and `category` columns index `images` and `categories`.

    An image's rows are contiguous in every table, by cell and then by rank or by the order given; the images themselves
    are in no particular order. `state.schema` lists the columns. Detections beyond the largest cap are present, and
    those that LVIS sets aside have category `len(categories)`.
    """

    backend: Backend
    plan: Plan
    grid: Grid
    images: Ids
    categories: Ids
    tables: dict[str, Table]  # "detections", "objects", and "ious" with retain_iou
    wide_scores: bool
    chosen: NDArray[np.int32] | None = None  # the ascending positions of the images to score; None for all

    @property
    def stored(self) -> tuple[Array, ...]:
        return stored_struct(self.tables["detections"])

    def positions(self, name: str, ids: Iterable[Id]) -> NDArray[np.int32]:
        """The ascending positions of some `image_ids` or `category_ids`, all of which must have been evaluated."""
        wanted = distinct_ids(name, ids)
        listed = self.images if name == "image_ids" else self.categories
        if -1 in (places := listed.places(wanted)):
            raise InvalidConfig(f"{name} has {wanted[places.index(-1)]!r}, which is not among those evaluated")
        return np.array(sorted(set(places)), np.int32)

    def image_weights(self, positions: NDArray[np.int32]) -> Array:
        """Weights that count these images once and no others."""
        weights = np.zeros(len(self.images), np.uint32)
        weights[positions] = 1
        return self.backend.upload(weights)

    def on_images(self, image_ids: ImageIds, submitted: Callable[[], NDArray[np.int32]]) -> Matches:
        """These matches with only some of their images chosen."""
        if image_ids is None:
            return self
        as_given = isinstance(image_ids, str) and image_ids == "submitted"
        chosen = submitted() if as_given else self.positions("image_ids", image_ids)
        return replace(self, chosen=chosen if self.chosen is None else np.intersect1d(chosen, self.chosen))

    @functools.cached_property
    def chosen_weights(self) -> Array | None:
        return None if self.chosen is None else self.image_weights(self.chosen)

    @property
    def scored_images(self) -> NDArray[np.int32]:
        return np.arange(len(self.images), dtype=np.int32) if self.chosen is None else self.chosen

"""Everything matched so far, as accumulation and analysis read it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig
from gpucoco.params import distinct_ids
from gpucoco.pipeline.grid import Grid
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Table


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

    def positions(self, name: str, ids: Iterable[Id]) -> NDArray[np.int32]:
        """The ascending positions of some `image_ids` or `category_ids`, all of which must have been evaluated."""
        wanted = distinct_ids(name, ids)
        listed = self.images if name == "image_ids" else self.categories
        places = np.array([listed.position(id) for id in wanted], np.int32)
        if (places < 0).any():
            raise InvalidConfig(f"{name} has {wanted[places.argmin()]!r}, which is not among those evaluated")
        return np.unique(places)

    def image_weights(self, positions: NDArray[np.int32]) -> Array:
        """Weights that count these images once and no others."""
        return self.backend.upload(np.bincount(positions, minlength=len(self.images)).astype(np.uint32))

"""What the results of semantic and panoptic segmentation have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.backend import starts
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True, eq=False, repr=False)
class MapSummary(pickling.PickledByFields):
    """Every figure is computed from `counts` when it is first read. One that is undefined is NaN.

    Attributes:
        settings: The evaluator's arguments that say what is scored.
        image_ids: In the order in which the images were given. Without ids they are numbered from 0.
        counts: NumPy columns of one length, by name. `image` is a position in `image_ids`, and ascends.
        fingerprints: [I]: a hash of each image's true labels and their areas.
    """

    settings: Mapping[str, Any]
    image_ids: Sequence[Id]
    counts: Mapping[str, NDArray[Any]]
    fingerprints: NDArray[np.uint64]

    def on_images(self, image_ids: Iterable[Id]) -> Self:
        """The summary of these `image_ids`, in this order. An image that is named twice counts twice."""
        if isinstance(image_ids, str):
            raise InvalidConfig(f"image_ids is {image_ids!r}; it must be a list of ids")
        wanted = list(image_ids)
        places = np.array(Ids(self.image_ids, keep_order=True).places(wanted), np.intp)
        if (places < 0).any():
            raise InvalidConfig(f"image_ids has {wanted[places.argmin()]!r}, an image that was not given")
        firsts = np.searchsorted(self.counts["image"], np.arange(len(self.image_ids) + 1))
        lengths = np.diff(firsts)[places]
        rows = np.arange(lengths.sum()) + (firsts[places] - starts(lengths)[:-1]).repeat(lengths)
        counts = {name: column[rows] for name, column in self.counts.items()}
        counts["image"] = np.arange(len(places), dtype=np.int32).repeat(lengths)
        ids = [self.image_ids[place] for place in places.tolist()]
        return replace(self, image_ids=ids, counts=counts, fingerprints=self.fingerprints[places])


def ratio(numerator: Any, denominator: Any, otherwise: float = np.nan) -> NDArray[np.float64]:
    quotient = np.full(np.shape(denominator), otherwise)
    np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))
    return quotient


def shown(figure: float) -> str:
    return "    -" if np.isnan(figure) else f"{figure:.3f}"

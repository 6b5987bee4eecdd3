"""What the results of semantic and panoptic segmentation have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.tables import greatest_rows
from gpucoco.atomic import cached_property
from gpucoco.backend import starts
from gpucoco.data.ids import Id, Ids, id_array
from gpucoco.errors import InvalidConfig

if TYPE_CHECKING:
    from typing_extensions import Self


class Terms(NamedTuple):
    """What the analyses need to know of a task.

    Attributes:
        headline: The first of the metrics.
        class_figure: What the headline averages.
        unit: What the ground truth is counted in.
        true_totals: The rows of the totals that add up to a class's ground truth.
        errors: The columns for each image that add up to its errors.
    """

    headline: str
    class_figure: str
    unit: str
    true_totals: list[int]
    errors: tuple[str, ...]
    errors_in_words: str

    @property
    def class_column(self) -> str:
        return self.class_figure.lower()


@dataclass(frozen=True, eq=False, repr=False)
class MapSummary(pickling.PickledByFields):
    """Every figure is computed from `counts` when it is first read. One that is undefined is NaN.

    Attributes:
        settings: The evaluator's arguments that say what is scored.
        image_ids: In the order in which the images were given. Without ids they are numbered from 0.
        counts: NumPy columns of one length, by name. `image` is a position in `image_ids`, and ascends.
        fingerprints: [I]: a hash of each image's true labels and their areas.
        image_fields: What the files say of each image, by its id: `file_name`, and other fields to slice by.
    """

    settings: Mapping[str, Any]
    image_ids: Sequence[Id]
    counts: Mapping[str, NDArray[Any]]
    fingerprints: NDArray[np.uint64]
    image_fields: Mapping[Id, Mapping[str, Any]] = field(default_factory=dict)

    _terms: ClassVar[Terms]

    @cached_property
    @abstractmethod
    def classes(self) -> dict[str, NDArray[Any]]:
        """[K] columns."""

    @cached_property
    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """The figures, by name."""

    @cached_property
    @abstractmethod
    def per_class(self) -> ArrowTable:
        """`classes` as an Arrow table."""

    @property
    @abstractmethod
    def _class_count(self) -> int: ...

    @abstractmethod
    def _summands(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """For each kind of total: the class to which each row of `counts` adds, and how much."""

    @abstractmethod
    def _averaged(self) -> NDArray[np.bool_]:
        """[K]: the classes that the headline figure averages."""

    @abstractmethod
    def _image_outcomes(self) -> dict[str, NDArray[np.int64]]:
        """[I] columns, of which the first counts the ground truth."""

    @cached_property
    def _totals(self) -> NDArray[np.float64]:
        """[kinds, K], from which every figure follows. Rows are added one at a time, in order, and counts are exact."""
        return np.array([np.bincount(*each, self._class_count) for each in self._summands()], np.float64)

    def _with_totals(self, totals: NDArray[np.float64]) -> Self:
        """For the figures of a bootstrap's draw. Its `counts` are not the draw's."""
        other = replace(self)
        vars(other)["_totals"] = totals
        return other

    def _truth(self) -> NDArray[np.int64]:
        """[K]: the pixels or segments of the ground truth."""
        return np.asarray(self._totals[self._terms.true_totals].sum(axis=0), np.int64)

    def _only_predicted(self) -> list[str]:
        """The names of the classes that are averaged although they have no ground truth."""
        return [*map(str, self.per_class["category_name"].filter(self._averaged() & (self._truth() == 0)).to_pylist())]

    def _by_image(self, amounts: NDArray[Any]) -> NDArray[np.int64]:
        return np.bincount(self.counts["image"], amounts, len(self.image_ids)).astype(np.int64)

    @cached_property
    def _by_id(self) -> NDArray[np.intp]:
        """The images' positions, in order of id."""
        return np.argsort(Ids(self.image_ids).places(self.image_ids), kind="stable")

    def _per_image(self) -> dict[str, NDArray[Any]]:
        """[I] columns, in order of id."""
        names = np.fromiter((self.image_fields.get(id, {}).get("file_name") for id in self.image_ids), object)
        columns = {"image_id": id_array(self.image_ids), "file_name": names, **self._image_outcomes()}
        return {name: column[self._by_id] for name, column in columns.items()}

    def _worst_images(self, most: int) -> ArrowTable:
        columns = self._per_image()
        return greatest_rows(columns, np.sum([columns[name] for name in self._terms.errors], axis=0), most)

    def _summary(self) -> Self:
        return self

    @cached_property
    def _distinct_ids(self) -> Ids:
        return Ids(self.image_ids, keep_order=True)

    @cached_property
    def _first_places(self) -> NDArray[np.intp]:
        """Where each of the distinct ids first comes."""
        return np.unique(self._distinct_ids.places(self.image_ids), return_index=True)[1]

    @cached_property
    def _first_rows(self) -> NDArray[np.intp]:
        return np.searchsorted(self.counts["image"], np.arange(len(self.image_ids) + 1))

    def on_images(self, image_ids: Iterable[Id]) -> Self:
        """The summary of these `image_ids`, in this order. An image that is named twice counts twice."""
        return self._at(self._places(image_ids))

    def _places(self, image_ids: Iterable[Id]) -> NDArray[np.intp]:
        if isinstance(image_ids, str) or not isinstance(image_ids, Iterable):
            raise InvalidConfig(f"image_ids is {image_ids!r}; it must be a list of ids")
        wanted = list(image_ids)
        distinct = np.array([*map(self._distinct_ids.position, wanted)], np.intp)
        if (distinct < 0).any():
            raise InvalidConfig(f"image_ids has {wanted[distinct.argmin()]!r}, an image that was not given")
        return self._first_places[distinct]

    def _at(self, places: NDArray[np.intp]) -> Self:
        firsts = self._first_rows
        rows = rows_of(firsts, places)
        counts = {name: column[rows] for name, column in self.counts.items()}
        counts["image"] = np.arange(len(places), dtype=np.int32).repeat(firsts[places + 1] - firsts[places])
        ids = [self.image_ids[place] for place in places.tolist()]
        return replace(self, image_ids=ids, counts=counts, fingerprints=self.fingerprints[places])


def rows_of(firsts: NDArray[np.intp], places: NDArray[np.intp]) -> NDArray[np.intp]:
    """The rows of the images at `places`, image after image. `firsts` [I + 1] are where each one's begin."""
    lengths = firsts[places + 1] - firsts[places]
    return np.asarray(np.arange(lengths.sum()) + (firsts[places] - starts(lengths)[:-1]).repeat(lengths))


def ratio(numerator: Any, denominator: Any, otherwise: float = np.nan) -> NDArray[np.float64]:
    quotient = np.full(np.shape(denominator), otherwise)
    np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))
    return quotient


def shown(figure: float) -> str:
    return "    -" if np.isnan(figure) else f"{figure:.3f}"

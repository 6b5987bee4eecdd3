"""What an evaluator tells of itself."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from gpucoco.analysis.methods import Analyses
from gpucoco.config import Config
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id
from gpucoco.params import Params
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.manager import State


@dataclass(frozen=True)
class GridMeta:
    """The axes of an evaluation, from `StreamingEvaluator.grid_meta`.

    Attributes:
        n_categories: K, which is 1 without `use_cats`.
        n_area_ranges: A.
        n_images: I.
        category_id_to_index: Each category's position on the K axis.
        image_id_to_index: Each image's position among those evaluated.
    """

    n_categories: int
    n_area_ranges: int
    n_images: int
    category_id_to_index: Mapping[Id, int]
    image_id_to_index: Mapping[Id, int]


class Counters(Analyses):
    """The properties of `StreamingEvaluator`. With deferred checks the counts wait, but raise nothing."""

    _config: Config
    _given_budget: MemoryBudget
    _rank_id: int | None
    _state: State

    @abstractmethod
    def _checked(self) -> State: ...

    @property
    def batches_left_out(self) -> tuple[int, ...]:
        """The numbers of the deferred batches that were bad. Updates are numbered from 0, and anew after `reset`."""
        return tuple(number for number, _ in self._checked().totals.left_out)

    @property
    def dataset(self) -> Dataset | None:
        """The ground truth, or None if it comes with the batches."""
        return self._config.dataset

    @property
    def params(self) -> Params:
        """The parameters, with their defaults filled in."""
        return self._config.params

    @property
    def device(self) -> str:
        """The device that holds the matches now: "cpu" or "cuda:N"."""
        return self._state.manager.backend.device

    @property
    def rank_id(self) -> int | None:
        """The label of this evaluator's partials, from `with_rank`."""
        return self._rank_id

    @property
    def budget(self) -> MemoryBudget:
        """The budget, with the device's default filled in."""
        return MemoryBudget(self._state.manager.budget_bytes, self._given_budget.soft_warn_fraction)

    @property
    def detections_seen(self) -> int:
        """How many detections are held, counted before `max_dets` applies."""
        return self._checked().totals.detections

    @property
    def duplicates_dropped(self) -> int:
        """How many repeated images `duplicates="first"` has left out."""
        return self._checked().totals.duplicates_dropped

    @property
    def images_seen(self) -> int:
        """How many images have at least one detection."""
        state = self._checked()
        with state.manager.backend.active():
            return state.manager.images_seen(state)

    @property
    def images_pending(self) -> int:
        """How many of the dataset's images have no detection yet."""
        return 0 if self._config.images is None else len(self._config.images) - self.images_seen

    @property
    def memory_breakdown(self) -> dict[str, int]:
        """Bytes held for "scores", "match_flags" and "cells" (all else, ground truth and retained IoUs included)."""
        state = self._state
        with state.manager.backend.active():
            return state.manager.memory_breakdown(state)

    @property
    def memory_used_bytes(self) -> int:
        """The bytes held on the device between calls."""
        return sum(self.memory_breakdown.values())

    @property
    def grid_meta(self) -> GridMeta:
        """The axes, as a `GridMeta`. Without a dataset, it describes the images and labels given so far."""
        images, categories = self._config.images, self._config.categories
        if images is None or categories is None:
            with self.matches() as matches:
                images, categories = matches.images, matches.categories
        category_index: dict[Id, int] = dict(categories.positions) if self.params.use_cats else {-1: 0}
        return GridMeta(
            len(category_index), len(self.params.areas), len(images), category_index, dict(images.positions)
        )

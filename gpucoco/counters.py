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
    """The sizes of the category, area and image axes (K, A, I), and where each id lies on them."""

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
        """The deferred batches that were bad. Those that `update` has taken are numbered from 0, anew after `reset`."""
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
        """Where the state lies now."""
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
        """How many detections are held, counted before the cap."""
        return self._checked().totals.detections

    @property
    def duplicates_dropped(self) -> int:
        """How many repeated images `duplicates="first"` has left out."""
        return self._checked().totals.duplicates_dropped

    @property
    def images_seen(self) -> int:
        """Images with at least one detection."""
        state = self._checked()
        with state.manager.backend.active():
            return state.manager.images_seen(state)

    @property
    def images_pending(self) -> int:
        """The dataset's images that have no detection yet."""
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
        """Without a dataset, it describes the images and labels given so far."""
        images, categories = self._config.images, self._config.categories
        if images is None or categories is None:
            with self.matches() as matches:
                images, categories = matches.images, matches.categories
        category_index: dict[Id, int] = dict(categories.positions) if self.params.use_cats else {-1: 0}
        return GridMeta(
            len(category_index), len(self.params.areas), len(images), category_index, dict(images.positions)
        )

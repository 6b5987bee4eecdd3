"""The evaluator. Every other interface is a thin layer over it."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpucoco.analysis.cells import Cells
from gpucoco.analysis.methods import Analyses
from gpucoco.analysis.tables import Tables, make_tables
from gpucoco.backend import Backend, backend_for
from gpucoco.backend.base import staying_warm
from gpucoco.backend.tensors import never_compiled
from gpucoco.data.batches import Targets
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id
from gpucoco.data.results import as_detections
from gpucoco.errors import EvalWarning, InvalidAnnotation, InvalidConfig
from gpucoco.params import Params
from gpucoco.pipeline.curves import Curves
from gpucoco.pipeline.matches import ImageIds, Matches
from gpucoco.pipeline.plan import Plan, read_label_map
from gpucoco.pipeline.ranking import Ranking
from gpucoco.pipeline.truth import warn_of_corrections
from gpucoco.retained import RetainedIous
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.contents import Contents
from gpucoco.state.manager import StateManager
from gpucoco.state.partial import read_partials, write_partial
from gpucoco.summary import Summary


@dataclass(frozen=True)
class UpdateReport:
    """What one update added. Detections are counted before the cap, and without those that were dropped."""

    n_detections_accepted: int
    n_images_in_batch: int
    soft_warn_triggered: bool


@dataclass(frozen=True)
class GridMeta:
    """The sizes of the category, area and image axes (K, A, I), and where each id lies on them."""

    n_categories: int
    n_area_ranges: int
    n_images: int
    category_id_to_index: Mapping[Id, int]
    image_id_to_index: Mapping[Id, int]


class StreamingEvaluator(Analyses):
    """Matches detections batch by batch, and scores them at any time. Batching and order never change a bit.

    Args:
        dataset: Anything that `Dataset.load` takes, or None to give ground truth with each update.
        params: What to evaluate. Default: boxes on the dataset's standard grid.
        parity: "corrected" mends pycocotools' few known defects; "strict" reproduces them.
        device: "cpu", "cuda", "cuda:N", or "auto": the CPU until arrays on a GPU arrive, then that GPU.
        budget: The limit on the memory held.
        label_map: The detections' labels to category ids: a dict, or a sequence that labels index.
        unknown_categories: "error" or "ignore", for detections in a category that the dataset does not list.
        duplicates: "error" or "first", for an image that is given again.

    An evaluator is not safe to call from several threads at once; separate evaluators are.
    """

    def __init__(
        self,
        dataset: Any = None,
        params: Params | None = None,
        *,
        parity: str = "corrected",
        device: Any = "auto",
        budget: MemoryBudget | None = None,
        label_map: Mapping[Any, Id] | Sequence[Id] | None = None,
        unknown_categories: str = "error",
        duplicates: str = "error",
    ) -> None:
        loaded = None if dataset is None else Dataset.load(dataset)
        if not isinstance(params, Params | None) or not isinstance(budget, MemoryBudget | None):
            raise InvalidConfig("params must be a gpucoco.Params, and budget a gpucoco.MemoryBudget")
        params = (params or Params()).resolved(loaded.protocol if loaded else "coco")
        self._plan = Plan(loaded, params, parity, read_label_map(label_map), unknown_categories, duplicates)
        self._device, self._given_budget = str(device), budget or MemoryBudget()
        self._rank_id: int | None = None
        self._finalized = self._warned = False
        self._retained: RetainedIous | None = None
        self._start_on(backend_for("cpu" if self._device == "auto" else self._device))
        warn_of_corrections(self._plan)

    def _start_on(self, backend: Backend, contents: Contents | None = None) -> None:
        """Replace the state with an empty one or with these contents, or fail and keep it."""
        with backend.active():
            budget = self._given_budget.on(backend)
            state = StateManager(backend, self._plan, budget.bytes or 0)
            if contents is not None:
                state.load([contents])
        self._state, self._budget = state, budget

    def _active(self) -> AbstractContextManager[object]:
        if self._finalized:
            raise InvalidConfig("this evaluator was finalized; call reset() to use it again")
        return self._state.backend.active()

    # Feeding

    @never_compiled
    def update(self, detections: Any, targets: Targets | None = None, *, image_ids: Any = None) -> UpdateReport:
        """Add a batch of images. After any error the evaluator is as it was before.

        Args:
            detections: `Detections`, an [N, 7] array, a list of records, or results JSON as bytes or a path.
            targets: The same images' ground truth, when the evaluator has no dataset.
            image_ids: Images that belong to this batch even if no row names them.
        """
        plan = self._plan
        if not isinstance(targets, type(None) if plan.dataset else Targets):
            raise InvalidConfig(
                "update takes gpucoco.Targets if, and only if, the evaluator was made without a dataset"
            )
        batch = as_detections(detections, plan.params, plan.dataset)
        named = None
        if image_ids is not None:
            nothing = np.zeros(len(image_ids), np.int64)
            named = Targets(image_ids=image_ids, counts=nothing, category_ids=nothing[:0], source="image_ids")
        before = self._state, self._budget
        try:
            self._follow(batch.device())
            if targets is not None:
                self._follow(targets.device())
            with self._active():
                accepted, images = self._state.add(batch, targets, named)
        except BaseException:
            self._state, self._budget = before  # it may have followed the batch to a GPU
            raise
        self._retained = None
        return UpdateReport(accepted, images, self._warn_if_near_budget())

    def _follow(self, device: str) -> None:
        """Host arrays suit any device; those on a GPU must be on ours."""
        if device == "cpu" or device == self.device:
            return
        if self._device != "auto" or self.device != "cpu":
            raise InvalidAnnotation(
                f"the arrays are on {device}, but this evaluator runs on {self.device}; move either"
            )
        self._move(backend_for(device))

    def _warn_if_near_budget(self) -> bool:
        used, limit = self._state.memory_used(), self._budget.bytes or 0
        if self._warned or used < self._budget.soft_warn_fraction * limit:
            return False
        self._warned = True
        warnings.warn(f"the evaluator holds {used:,} bytes of its budget of {limit:,}", EvalWarning, stacklevel=3)
        return True

    def with_rank(self, rank_id: int) -> Self:
        """Label this evaluator's partials. Call it before the first detection."""
        if self.detections_seen:
            raise InvalidConfig("with_rank must be called before the first detection is given")
        self._rank_id = _checked_rank(rank_id)
        return self

    def to(self, device: Any) -> Self:
        """Move to another device, with everything given so far."""
        self._move(backend_for("cpu" if str(device) == "auto" else str(device)))
        self._device = str(device)
        return self

    def _move(self, backend: Backend) -> None:
        previous = self._state.backend
        if backend is not previous:
            with previous.active():
                contents = self._state.export()
            self._start_on(backend, contents)
            self._retained = None
            previous.release_memory()

    def reset(self) -> None:
        """Empty the evaluator for the next epoch, also after `finalize`. Its prepared ground truth is kept."""
        with self._state.backend.active():
            self._retained = None
            self._state.clear()
            self._state.backend.release_memory()
        self._finalized = self._warned = False

    # Results

    @contextmanager
    def matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        """The stored matches, with their device active. For building analyses; not a stable interface."""
        with self._active():
            yield self._state.matches().on_images(image_ids, self._state.submitted)

    def _curves(self, max_dets: Any = None, image_ids: Any = None, category_ids: Any = None) -> Curves:
        with self.matches(image_ids) as matches:
            return Curves(Ranking(matches, max_dets, category_ids), matches.chosen_weights)

    @never_compiled
    def snapshot(
        self,
        *,
        max_dets: Iterable[int] | None = None,
        image_ids: ImageIds = None,
        category_ids: Iterable[Id] | None = None,
    ) -> Summary:
        """Score what has been given so far. The dataset's other images count as misses.

        The options accumulate again from the stored matches, with no new matching: at caps up to the largest in the
        parameters, on some of the images ("submitted" means those given so far), or on some of the categories.
        """
        return Summary(self._plan, self._curves(max_dets, image_ids, category_ids), self.device)

    def finalize(self, **options: Any) -> Summary:
        """`snapshot`, and then give the memory back. Only `reset` makes the evaluator usable again."""
        summary = self.snapshot(**options)
        summary.leave_device()
        self._close()
        return summary

    def snapshot_with_tables(
        self,
        tables: Iterable[str] | None = None,
        *,
        with_boxes: bool = False,
        per_pair_min_iou: float = 0.1,
        per_pair_max_rows: int = 10_000_000,
        image_ids: ImageIds = None,
    ) -> tuple[Summary, Tables]:
        """`snapshot`, and the tables: per_image and per_class, and with `retain_iou` per_detection and per_pair."""
        with self.matches(image_ids) as matches:
            curves = Curves(Ranking(matches), matches.chosen_weights)
            made = make_tables(matches, curves, tables, with_boxes, per_pair_min_iou, per_pair_max_rows)
            return Summary(self._plan, curves, self.device), made

    def finalize_with_tables(self, tables: Iterable[str] | None = None, **options: Any) -> tuple[Summary, Tables]:
        """`snapshot_with_tables`, and then give the memory back."""
        summary, made = self.snapshot_with_tables(tables, **options)
        summary.leave_device()
        self._close()
        return summary, made

    def snapshot_with_cells(self, *, image_ids: ImageIds = None) -> tuple[Summary, Cells]:
        """`snapshot`, and the matches behind it, which outlast later updates and `reset`."""
        with self.matches(image_ids) as matches:
            curves = Curves(Ranking(matches), matches.chosen_weights)
            return Summary(self._plan, curves, self.device), Cells(matches, self._state.submitted())

    def _close(self) -> None:
        self.reset()
        self._finalized = True

    # Partials

    def snapshot_to_partial(self, rank_id: int | None = None) -> bytes:
        """The state as bytes for `from_partials`, labelled with `rank_id` or else with the evaluator's own."""
        with self._active():
            return write_partial(
                self._state.export(), self._plan, self._rank_id if rank_id is None else _checked_rank(rank_id)
            )

    def finalize_to_partial(self) -> bytes:
        """`snapshot_to_partial`, and then give the memory back."""
        partial = self.snapshot_to_partial()
        self._close()
        return partial

    @classmethod
    def from_partials(
        cls, dataset: Any, params: Params | None, partials: Iterable[bytes | memoryview], **options: Any
    ) -> Self:
        """A live evaluator equal to one that was given everything in the partials. Options are the constructor's."""
        merged = cls(dataset, params, **options)
        with merged._active():
            merged._state.load(read_partials(partials, merged._plan))
            merged._warn_if_near_budget()
        return merged

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that this evaluator was made with."""
        names = ("parity", "label_map", "unknown_categories", "duplicates")
        return {"device": self._device, "budget": self._given_budget, **{n: getattr(self._plan, n) for n in names}}

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint may be loaded on another GPU or on none, so the copy takes the device of its next batch."""
        options = {**self.options, "device": "cpu" if self._device == "cpu" else "auto"}
        partial = None if self._finalized else self.snapshot_to_partial()
        return {
            "dataset": self.dataset,
            "params": self.params,
            "options": options,
            "partial": partial,
            "rank_id": self._rank_id,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        StreamingEvaluator.__init__(self, saved["dataset"], saved["params"], **saved["options"])
        self._rank_id, self._finalized = saved["rank_id"], saved["partial"] is None
        if not self._finalized:
            with self._active():
                self._state.load(read_partials([saved["partial"]], self._plan, check_ranks=False))

    def __copy__(self) -> Self:
        """An independent evaluator on the same device, sharing the dataset."""
        twin = type(self).__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "options": {**self.options, "device": self.device}})
        twin._device = self._device
        return twin

    def __del__(self) -> None:
        """A model may need the memory. The state has to go first, since only blocks that are free can be released."""
        if "_state" in vars(self) and not sys.is_finalizing():
            backend = self._state.backend
            vars(self).clear()
            backend.release_memory()

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    # Counters

    @property
    def dataset(self) -> Dataset | None:
        return self._plan.dataset

    @property
    def params(self) -> Params:
        """The parameters, with their defaults filled in."""
        return self._plan.params

    @property
    def device(self) -> str:
        """Where the state lies now."""
        return self._state.backend.device

    @property
    def rank_id(self) -> int | None:
        return self._rank_id

    @property
    def budget(self) -> MemoryBudget:
        """The budget, with the device's default filled in."""
        return self._budget

    @property
    def detections_seen(self) -> int:
        return self._state.detections_seen

    @property
    def duplicates_dropped(self) -> int:
        """How many repeated images `duplicates="first"` has left out."""
        return self._state.duplicates_dropped

    @property
    def images_seen(self) -> int:
        """Images with at least one detection."""
        with self._state.backend.active():
            return self._state.images_seen()

    @property
    def images_pending(self) -> int:
        """The dataset's images that have no detection yet."""
        return 0 if self._plan.images is None else len(self._plan.images) - self.images_seen

    @property
    def memory_breakdown(self) -> dict[str, int]:
        """Bytes held for "scores", "match_flags" and "cells" (all else, ground truth and retained IoUs included)."""
        with self._state.backend.active():
            return self._state.memory_breakdown()

    @property
    def memory_used_bytes(self) -> int:
        return sum(self.memory_breakdown.values())

    @property
    def grid_meta(self) -> GridMeta:
        """Without a dataset, it describes the images and labels given so far."""
        images, categories = self._plan.images, self._plan.categories
        if images is None or categories is None:
            with self.matches() as matches:
                images, categories = matches.images, matches.categories
        category_index: dict[Id, int] = dict(categories.positions) if self.params.use_cats else {-1: 0}
        return GridMeta(
            len(category_index), len(self.params.areas), len(images), category_index, dict(images.positions)
        )

    @property
    def retained_ious(self) -> RetainedIous | None:
        """`retained_ious[category_id, image_id]` is that cell's IoU matrix. None without `Params(retain_iou=True)`."""
        if self.params.retain_iou and self._retained is None:
            with self.matches() as matches:
                self._retained = RetainedIous(matches)
        return self._retained

    def __repr__(self) -> str:
        state = "finalized" if self._finalized else f"{self.images_seen:,} images, {self.detections_seen:,} detections"
        rank = "" if self._rank_id is None else f", rank {self._rank_id}"
        return f"StreamingEvaluator({self.params.iou_type}, {self._plan.parity}, on {self.device}{rank}: {state})"


def _checked_rank(rank_id: Any) -> int:
    if not isinstance(rank_id, int | np.integer) or not 0 <= rank_id < 2**31:
        raise InvalidConfig(f"rank_id is {rank_id!r}; it must be a non-negative integer")
    return operator.index(rank_id)


@never_compiled
def evaluate(dataset: Any, detections: Any, params: Params | None = None, **options: Any) -> Summary:
    """Score detections, in any form that `StreamingEvaluator.update` takes, with that class's options."""
    if dataset is None:
        raise InvalidConfig("evaluate needs a dataset; for ground truth per batch use StreamingEvaluator")
    with staying_warm():
        evaluator = StreamingEvaluator(dataset, params, **options)
        evaluator.update(detections)
        summary = evaluator.snapshot()
        del evaluator
    return summary

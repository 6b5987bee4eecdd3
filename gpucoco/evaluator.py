"""The evaluator, on which every other interface stands."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpucoco import pickling
from gpucoco.analysis.cells import Cells
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.retained import RetainedIous
from gpucoco.analysis.tables import Tables, make_tables
from gpucoco.atomic import Change, assignment
from gpucoco.backend import Device, backend_for
from gpucoco.backend.arrays import never_compiled
from gpucoco.backend.base import staying_warm
from gpucoco.data.batches import ArrayLike, Targets
from gpucoco.data.dataset import DatasetSource
from gpucoco.data.ids import Id, LabelMap
from gpucoco.errors import InvalidConfig
from gpucoco.feeding import Feeding, UpdateReport, in_turn
from gpucoco.io.results import ResultsSource
from gpucoco.mistakes import (
    coverage_findings,
)
from gpucoco.params import Params
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import ImageIds, Matches
from gpucoco.stages.summarize import Summary
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.deferred import error_for
from gpucoco.state.manager import State
from gpucoco.state.partial.format import read_partials, write_partial

if TYPE_CHECKING:
    from typing_extensions import Self

_KEPT_SCRATCH_BYTES = 16 << 20


class PreparedUpdate(NamedTuple):
    """An update that has been read and checked. It takes effect when `change` is given to `atomic.publish`."""

    report: UpdateReport
    change: Change


@pickling.public()
class StreamingEvaluator(Feeding):
    """Matches detections batch by batch, and scores them at any time. Batching and order never change a bit.

    Args:
        dataset: Anything that `Dataset.load` takes, or None to give ground truth with each update.
        params: What to evaluate, as `Params`. Default: boxes, by the rules of COCO, or of LVIS for an LVIS file.
        parity: "corrected" mends pycocotools' few known defects; "strict" reproduces them.
        device: "cpu", "cuda", "cuda:N", or "auto": the CPU until arrays on a GPU arrive, then that GPU.
            Arrays on an accelerator that the kernels cannot use are copied to the host, with a warning.
        budget: The limit on the memory held, as a `MemoryBudget`.
        label_map: The detections' labels to category ids: a dict, or a sequence that labels index.
        unknown_categories: "error" or "ignore", for a category that the dataset does not list.
        duplicates: "error" or "first", for an image that is given again.
        non_finite: "error" or "false_positive", for a detection that has a NaN or an infinity.
        checks: "immediate", or "deferred": a box update then does not wait for the device. A bad batch is left out
            whole, and its error is raised by `check`, or else by the next call that would give a figure or a partial.

    Threads that share an evaluator take turns.
    """

    def __init__(
        self,
        dataset: DatasetSource | None = None,
        params: Params | None = None,
        *,
        parity: str = "corrected",
        device: Device = "auto",
        budget: MemoryBudget | None = None,
        label_map: LabelMap | None = None,
        unknown_categories: str = "error",
        duplicates: str = "error",
        non_finite: str = "error",
        checks: str = "immediate",
    ) -> None:
        self._set_up(
            dataset,
            params,
            parity=parity,
            device=device,
            budget=budget,
            label_map=label_map,
            unknown_categories=unknown_categories,
            duplicates=duplicates,
            non_finite=non_finite,
            checks=checks,
        )
        self._config.check_selected_categories()

    # Feeding

    @in_turn
    def update(
        self, detections: ResultsSource, targets: Targets | None = None, *, image_ids: ArrayLike | None = None
    ) -> UpdateReport:
        """Add a batch of images. After any error, Ctrl-C included, the evaluator has all of the batch or none of it.

        Args:
            detections: `Detections`, an [N, 7] array, COCO's records, a table, or results as a path or as bytes.
            targets: The same images' ground truth as `Targets`, when the evaluator has no dataset.
            image_ids: Images that belong to this batch even if no row names them.
        """
        report, self._state = self._after_update(detections, targets, image_ids)
        return report

    @in_turn
    def prepare_update(self, detections: ResultsSource, targets: Targets | None = None) -> PreparedUpdate:
        """`update` in two steps, for a class that feeds several evaluators at once. Not a stable interface."""
        report, state = self._after_update(detections, targets, None)
        return PreparedUpdate(report, assignment(self, "_state", state))

    @in_turn
    def with_rank(self, rank_id: int) -> Self:
        """Label this evaluator's partials with `rank_id`, and return it. Call it before the first detection."""
        if self.detections_seen:
            raise InvalidConfig("with_rank must be called before the first detection is given")
        self._rank_id = _checked_rank(rank_id)
        return self

    @in_turn
    def to(self, device: Device) -> Self:
        """Move to another `device`, with everything given so far, and return this evaluator."""
        previous = self._state.manager.backend
        self._state = self._moved(backend_for("cpu" if str(device) == "auto" else str(device)))
        self._device = str(device)
        if previous is not self._state.manager.backend:
            self._retained = None
            previous.release_memory()
        return self

    @in_turn
    def reset(self) -> None:
        """Empty the evaluator for the next epoch, also after `finalize`. Its prepared ground truth is kept."""
        self._clear(finalized=False)

    # Results

    @in_turn
    def check(self) -> None:
        """Wait for the deferred batches, and raise `InvalidAnnotation` for the bad ones. Each is raised once."""
        totals = self._checked().totals
        if totals.reported < len(totals.left_out):
            self._state = self._state._replace(totals=totals._replace(reported=len(totals.left_out)))
            raise error_for(totals.left_out[totals.reported :])

    @in_turn
    def warn_of_missing_images(self) -> None:
        """Warn if many of the dataset's images have not been given. `finalize` and `evaluate` call it."""
        self._live_state()
        state = self._checked()
        if state.totals.images < self._config.image_count:
            with state.manager.backend.active():
                self.warn_once(coverage_findings(self._config, state.images.given(state.image_mark)))

    @in_turn
    def _matches(self, image_ids: ImageIds) -> tuple[State, Matches]:
        self.check()
        state = self._settled()
        with state.manager.backend.active():
            return state, state.manager.matches(state).on_images(
                image_ids, lambda: state.images.given(state.image_mark)
            )

    @contextmanager
    def matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        """The stored matches, with their device active. For building analyses; not a stable interface."""
        state, matches = self._matches(image_ids)
        with matches.backend.active():
            evidence = state.evidence.findings()  # It arrives during whatever the caller waits for.
            yield matches
            with self._lock:
                self._warn_of_mistakes(state, evidence)
        with staying_warm(_KEPT_SCRATCH_BYTES):  # Training may go on, and torch cannot take back what our pool caches.
            matches.backend.release_memory()

    @in_turn
    def snapshot(
        self,
        *,
        max_dets: Iterable[int] | None = None,
        image_ids: ImageIds = None,
        category_ids: Iterable[Id] | None = None,
    ) -> Summary:
        """Score what has been given so far, as a `Summary`. The dataset's other images count as misses.

        The options need no new matching.

        Args:
            max_dets: Other caps on the detections, none above the largest in the parameters.
            image_ids: Score only these images. "submitted" means those given so far.
            category_ids: Score only these categories.
        """
        with self.matches(image_ids) as matches:
            curves = Curves(Ranking(matches, max_dets, category_ids), matches.chosen_weights)
            return Summary(self._config, curves, matches.backend.device)

    @in_turn
    def finalize(
        self,
        *,
        max_dets: Iterable[int] | None = None,
        image_ids: ImageIds = None,
        category_ids: Iterable[Id] | None = None,
    ) -> Summary:
        """`snapshot`, and then give the memory back. Only `reset` makes the evaluator usable again."""
        summary = self.snapshot(max_dets=max_dets, image_ids=image_ids, category_ids=category_ids)
        self._close(summary, image_ids)
        return summary

    @in_turn
    def snapshot_with_tables(
        self,
        tables: Iterable[str] | None = None,
        *,
        min_score: MinScore = None,
        with_boxes: bool = False,
        per_pair_min_iou: float = 0.1,
        per_pair_max_rows: int = 10_000_000,
        image_ids: ImageIds = None,
    ) -> tuple[Summary, Tables]:
        """`snapshot`, and `tables`. Both leave out the detections below `min_score`."""
        with self.matches(image_ids) as everything:
            matches = from_score(everything, min_score)
            curves = Curves(Ranking(matches), matches.chosen_weights)
            made = make_tables(matches, curves, tables, with_boxes, per_pair_min_iou, per_pair_max_rows)
            return Summary(self._config, curves, self.device), made

    @in_turn
    def finalize_with_tables(
        self,
        tables: Iterable[str] | None = None,
        *,
        min_score: MinScore = None,
        with_boxes: bool = False,
        per_pair_min_iou: float = 0.1,
        per_pair_max_rows: int = 10_000_000,
        image_ids: ImageIds = None,
    ) -> tuple[Summary, Tables]:
        """`snapshot_with_tables`, and then give the memory back. The options are those of `tables`."""
        summary, made = self.snapshot_with_tables(
            tables,
            min_score=min_score,
            with_boxes=with_boxes,
            per_pair_min_iou=per_pair_min_iou,
            per_pair_max_rows=per_pair_max_rows,
            image_ids=image_ids,
        )
        self._close(summary, image_ids)
        return summary, made

    @in_turn
    def snapshot_with_cells(self, *, image_ids: ImageIds = None) -> tuple[Summary, Cells]:
        """`snapshot`, and the matches behind it as `Cells`, which outlast later updates and `reset`."""
        with self.matches(image_ids) as matches:
            curves = Curves(Ranking(matches), matches.chosen_weights)
            given = self._state.images.given(self._state.image_mark)
            return Summary(self._config, curves, self.device), Cells(matches, given)

    def _close(self, summary: Summary, image_ids: ImageIds) -> None:
        if image_ids is None:
            self.warn_of_missing_images()
        summary.leave_device()
        self._clear(finalized=True)

    # Partials

    @in_turn
    def snapshot_to_partial(self, rank_id: int | None = None) -> bytes:
        """A partial: the matches as bytes, for `from_partials`. Its label is `rank_id`, or else the evaluator's own."""
        rank_id = self._rank_id if rank_id is None else _checked_rank(rank_id)
        self.check()
        state = self._settled()
        with state.manager.backend.active():
            self._warn_of_mistakes(state, state.evidence.findings())  # A partial does not carry the evidence.
        return write_partial(self._export(), self._config, rank_id)

    @in_turn
    def finalize_to_partial(self) -> bytes:
        """`snapshot_to_partial`, and then give the memory back."""
        partial = self.snapshot_to_partial()
        self._clear(finalized=True)
        return partial

    @classmethod
    def from_partials(
        cls,
        dataset: DatasetSource | None,
        params: Params | None,
        partials: Iterable[bytes | memoryview],
        *,
        only_padding: bool = False,
        parity: str = "corrected",
        device: Device = "auto",
        budget: MemoryBudget | None = None,
        label_map: LabelMap | None = None,
        unknown_categories: str = "error",
        duplicates: str = "error",
        non_finite: str = "error",
        checks: str = "immediate",
    ) -> Self:
        """A live evaluator equal to one that was given everything in the `partials`. Options are the constructor's.

        With `only_padding`, `duplicates="first"` refuses repeats that a sampler's padding cannot explain.
        """
        merged = cls.__new__(cls)
        merged._set_up(
            dataset,
            params,
            parity=parity,
            device=device,
            budget=budget,
            label_map=label_map,
            unknown_categories=unknown_categories,
            duplicates=duplicates,
            non_finite=non_finite,
            checks=checks,
        )
        backend = merged._state.manager.backend
        merged._state = merged._state_on(backend, read_partials(partials, merged._config), only_padding)
        with backend.active():
            merged._warn_if_near_budget(merged._state)
        return merged

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that this evaluator was made with."""
        names = ("parity", "label_map", "unknown_categories", "duplicates", "non_finite", "checks")
        return {"device": self._device, "budget": self._given_budget, **{n: getattr(self._config, n) for n in names}}

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint may be loaded on another GPU or on none, so the copy takes the device of its next batch."""
        self.check()
        saved = {
            "dataset": self.dataset,
            "params": self.params,
            "options": {**self.options, "device": "cpu" if self._device == "cpu" else "auto"},
            "partial": None if self._state.finalized else write_partial(self._export(), self._config, self._rank_id),
            "rank_id": self._rank_id,
        }
        return pickling.versioned(saved)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        pickling.pop_version(saved)
        self._set_up(saved["dataset"], saved["params"], **saved["options"])
        self._rank_id = saved["rank_id"]
        if saved["partial"] is None:
            self._state = self._state._replace(finalized=True)
        else:
            parts = read_partials([saved["partial"]], self._config, check_ranks=False)
            self._state = self._state_on(self._state.manager.backend, parts)

    def __copy__(self) -> Self:
        """An independent evaluator on the same device, sharing the dataset."""
        twin = type(self).__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "options": {**self.options, "device": self.device}})
        twin._device = self._device
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    @property
    def retained_ious(self) -> RetainedIous | None:
        """`retained_ious[category_id, image_id]` is an IoU matrix, [D, G]. None without `Params(retain_iou=True)`."""
        if not self.params.retain_iou:
            return None
        with self._lock:
            if self._retained is None or self._retained[0] is not self._state.totals:
                with self.matches() as matches:
                    self._retained = self._state.totals, RetainedIous(matches)
            return self._retained[1]

    def __repr__(self) -> str:
        state = "finalized"
        if not self._state.finalized:
            state = f"{self.images_seen:,} images, {self.detections_seen:,} detections"
        rank = "" if self._rank_id is None else f", rank {self._rank_id}"
        return f"StreamingEvaluator({self.params.iou_type}, {self._config.parity}, on {self.device}{rank}: {state})"


def _checked_rank(rank_id: object) -> int:
    if not isinstance(rank_id, int | np.integer) or not 0 <= rank_id < 2**31:
        raise InvalidConfig(f"rank_id is {rank_id!r}; it must be a non-negative integer")
    return operator.index(rank_id)


@never_compiled
def evaluate(
    dataset: DatasetSource,
    detections: ResultsSource,
    params: Params | None = None,
    *,
    parity: str = "corrected",
    device: Device = "auto",
    budget: MemoryBudget | None = None,
    label_map: LabelMap | None = None,
    unknown_categories: str = "error",
    duplicates: str = "error",
    non_finite: str = "error",
    checks: str = "immediate",
) -> Summary:
    """Score detections in one call, and return their `Summary`. The options are those of `StreamingEvaluator`.

    Args:
        dataset: The ground truth, in any form that `Dataset.load` takes.
        detections: The results, in any form that `StreamingEvaluator.update` takes.
        params: What to evaluate, as `Params`. Default: boxes, by the rules of COCO, or of LVIS for an LVIS file.
    """
    if dataset is None:
        raise InvalidConfig("evaluate needs a dataset; for ground truth per batch use StreamingEvaluator")
    with staying_warm():
        evaluator = StreamingEvaluator(
            dataset,
            params,
            parity=parity,
            device=device,
            budget=budget,
            label_map=label_map,
            unknown_categories=unknown_categories,
            duplicates=duplicates,
            non_finite=non_finite,
            checks=checks,
        )
        evaluator.update(detections)
        summary = evaluator.snapshot()
        evaluator.warn_of_missing_images()
        del evaluator
    return summary

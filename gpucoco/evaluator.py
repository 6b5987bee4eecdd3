"""The evaluator, on which every other interface stands."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gpucoco import pickling
from gpucoco.analysis.cells import Cells
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.retained import RetainedIous
from gpucoco.analysis.tables import Tables, make_tables
from gpucoco.atomic import Change, Lock, assignment
from gpucoco.backend import Backend, Device, backend_at, backend_for
from gpucoco.backend.arrays import never_compiled
from gpucoco.backend.base import staying_warm
from gpucoco.backend.status import Note
from gpucoco.config import Config, read_label_map
from gpucoco.counters import Counters
from gpucoco.data.batches import ArrayLike, Detections, Targets
from gpucoco.data.dataset import Dataset, DatasetSource
from gpucoco.data.ids import Id, LabelMap
from gpucoco.errors import InvalidAnnotation, InvalidConfig
from gpucoco.io.results import ResultsSource, as_detections
from gpucoco.mistakes import (
    Findings,
    WarnOnce,
    coverage_findings,
    estimated_areas,
    ground_truth_findings,
    warn_of_corrections,
)
from gpucoco.params import Params
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import ImageIds, Matches
from gpucoco.stages.summarize import Summary
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.deferred import checked, error_for
from gpucoco.state.manager import Manager, State
from gpucoco.state.partial.format import read_partials, write_partial
from gpucoco.state.partial.merge import Contents, plan_merge

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="StreamingEvaluator")
_DEFAULT_PARAMS = Params()


def _in_turn(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Threads that share an evaluator take turns at this method, and `torch.compile` leaves it alone."""

    @functools.wraps(method)
    def run(self: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            return method(self, *args, **kwargs)

    return never_compiled(run)


@dataclass(frozen=True)
class UpdateReport:
    """What one `StreamingEvaluator.update` added.

    A deferred update has not read its batch, so it reports the rows given, and the images of a padded or ragged batch.

    Attributes:
        n_detections_accepted: The detections that were not dropped, counted before `max_dets` applies.
        n_images_in_batch: The images that were added.
        soft_warn_triggered: Whether this update gave the warning that the `MemoryBudget` is nearly used up.
    """

    n_detections_accepted: int
    n_images_in_batch: int
    soft_warn_triggered: bool


def _report(before: State, after: State, near_budget: bool) -> UpdateReport:
    if after.unchecked is not None:
        reader = after.unchecked.readers[0]
        return UpdateReport(reader.rows, reader.slots if reader.per_image else 0, near_budget)
    return UpdateReport(
        after.totals.detections - before.totals.detections, after.totals.images - before.totals.images, near_budget
    )


class PreparedUpdate(NamedTuple):
    """An update that has been read and checked. It takes effect when `change` is given to `atomic.publish`."""

    report: UpdateReport
    change: Change


@pickling.public()
class StreamingEvaluator(Counters):
    """Matches detections batch by batch, and scores them at any time. Batching and order never change a bit.

    Args:
        dataset: Anything that `Dataset.load` takes, or None to give ground truth with each update.
        params: What to evaluate, as `Params`. Default: boxes, by the rules of COCO, or of LVIS for an LVIS file.
        parity: "corrected" mends pycocotools' few known defects; "strict" reproduces them.
        device: "cpu", "cuda", "cuda:N", or "auto": the CPU until arrays on a GPU arrive, then that GPU.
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

    def _set_up(
        self,
        dataset: DatasetSource | None,
        params: Params | None,
        *,
        device: Device,
        budget: MemoryBudget | None,
        label_map: LabelMap | None,
        **choices: str,
    ) -> None:
        """All of the constructor that a merge or a pickle needs too. Those take whatever selection was once taken."""
        loaded = dataset if dataset is None or isinstance(dataset, Dataset) else Dataset.load(dataset)
        if not isinstance(params, Params | None) or not isinstance(budget, MemoryBudget | None):
            raise InvalidConfig("params must be a gpucoco.Params, and budget a gpucoco.MemoryBudget")
        params = (params or _DEFAULT_PARAMS).resolved(loaded.protocol if loaded else "coco")
        self._config = Config(loaded, params, label_map=read_label_map(label_map), **choices)
        self._device = str(device)
        self._given_budget = budget or MemoryBudget()
        self._rank_id = None
        self._retained: tuple[object, RetainedIous] | None = None
        self._lock = Lock()
        self.warn_once = WarnOnce()
        if self._device != "auto" or label_map is not None:  # Either may be refused, which should happen now.
            self._state = self._state_on(backend_for("cpu" if self._device == "auto" else self._device))
        warn_of_corrections(self._config)

    @functools.cached_property
    def _state(self) -> State:  # type: ignore[override]
        """Under `device="auto"` the first update makes the state where its batch lies, unless it is needed before."""
        return self._state_on(backend_for("cpu"))

    def _state_on(self, backend: Backend, parts: Sequence[Contents] = (), only_padding: bool = False) -> State:
        """A new state that holds the union of the parts."""
        with backend.active():
            manager = Manager(backend, self._config, self._given_budget)
            return manager.load(plan_merge(parts, self._config, only_padding)) if parts else manager.empty_state()

    def _live_state(self) -> State:
        if self._state.finalized:
            raise InvalidConfig("this evaluator was finalized; call reset() to use it again")
        return self._state

    # Feeding

    @_in_turn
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

    @_in_turn
    def prepare_update(self, detections: ResultsSource, targets: Targets | None = None) -> PreparedUpdate:
        """`update` in two steps, for a class that feeds several evaluators at once. Not a stable interface."""
        report, state = self._after_update(detections, targets, None)
        return PreparedUpdate(report, assignment(self, "_state", state))

    def _after_update(
        self, detections: ResultsSource, targets: Targets | None, image_ids: ArrayLike | None
    ) -> tuple[UpdateReport, State]:
        before: State | None = vars(self).get("_state")
        is_plain = type(detections) is Detections and targets is None and image_ids is None
        if (
            before
            and before.replay
            and is_plain
            and (after := self._step(before.manager.add_again, before, detections))
        ):
            return _report(before, after, False), after
        return self._after_any_update(detections, targets, image_ids)

    def _step(self, add: Callable[..., T], state: State, *batches: object) -> T:
        backend = state.manager.backend
        try:
            with backend.active():
                return add(state, *batches)
        finally:
            backend.hand_back(self._config.checks == "deferred")

    def _after_any_update(
        self, detections: ResultsSource, targets: Targets | None, image_ids: Any
    ) -> tuple[UpdateReport, State]:
        config = self._config
        if not isinstance(targets, type(None) if config.dataset else Targets):
            raise InvalidConfig(
                "update takes gpucoco.Targets if, and only if, the evaluator was made without a dataset"
            )
        batch = (
            detections
            if isinstance(detections, Detections)
            else as_detections(detections, config.params, config.dataset)
        )
        named = None
        if image_ids is not None:
            nothing = np.zeros(len(image_ids), np.int64)
            named = Targets(image_ids=image_ids, counts=nothing, category_ids=nothing[:0], source="image_ids")
        device = batch.device()
        before = (
            self._following(self._live_state(), device)
            if "_state" in vars(self)
            else self._state_on(backend_at(device))
        )
        if targets is not None:
            before = self._following(before, targets.device())
        while (after := self._step(before.manager.add, before, batch, targets, named)) is None:
            before = self._checked()
        if after.totals.notes & Note.MISSING_AREA and config.estimates_areas:
            self.warn_once([estimated_areas(config, "targets: some")])
        near_budget = self._warn_if_near_budget(after)
        return _report(before, after, near_budget), after

    def _following(self, state: State, device: str) -> State:
        """The state on a batch's device. Host arrays suit any device; those on a GPU must be on ours."""
        own = state.manager.backend.device
        if device in ("cpu", own):
            return state
        if self._device != "auto" or own != "cpu":
            raise InvalidAnnotation(f"the arrays are on {device}, but this evaluator runs on {own}; move either")
        return self._moved(backend_for(device))

    def _moved(self, backend: Backend) -> State:
        if backend is self._state.manager.backend:
            return self._state
        state = self._checked()
        moved = self._state_on(backend, [self._export()] if state.totals.images else [])
        return moved._replace(totals=state.totals, finalized=state.finalized)

    def _warn_if_near_budget(self, state: State) -> bool:
        used = state.manager.memory_used(state)
        limit = state.manager.budget_bytes
        if used < self._given_budget.soft_warn_fraction * limit or "budget" in self.warn_once.given:
            return False
        self.warn_once([("budget", f"the evaluator holds {used:,} bytes of its budget of {limit:,}")])
        return True

    @_in_turn
    def with_rank(self, rank_id: int) -> Self:
        """Label this evaluator's partials with `rank_id`, and return it. Call it before the first detection."""
        if self.detections_seen:
            raise InvalidConfig("with_rank must be called before the first detection is given")
        self._rank_id = _checked_rank(rank_id)
        return self

    @_in_turn
    def to(self, device: Device) -> Self:
        """Move to another `device`, with everything given so far, and return this evaluator."""
        previous = self._state.manager.backend
        self._state = self._moved(backend_for("cpu" if str(device) == "auto" else str(device)))
        self._device = str(device)
        if previous is not self._state.manager.backend:
            self._retained = None
            previous.release_memory()
        return self

    @_in_turn
    def reset(self) -> None:
        """Empty the evaluator for the next epoch, also after `finalize`. Its prepared ground truth is kept."""
        self._clear(finalized=False)

    def _clear(self, *, finalized: bool) -> None:
        manager = self._state.manager
        with manager.backend.active():
            self._state = manager.empty_state()._replace(finalized=finalized)
        self._retained = None
        self.warn_once.start_epoch()
        manager.backend.release_memory()

    # Results

    @_in_turn
    def _checked(self) -> State:
        if self._state.unchecked is not None:
            with self._state.manager.backend.active():
                self._state = checked(self._state)
        return self._state

    @_in_turn
    def check(self) -> None:
        """Wait for the deferred batches, and raise `InvalidAnnotation` for the bad ones. Each is raised once."""
        totals = self._checked().totals
        if totals.reported < len(totals.left_out):
            self._state = self._state._replace(totals=totals._replace(reported=len(totals.left_out)))
            raise error_for(totals.left_out[totals.reported :])

    def _settled(self) -> State:
        """The state with nothing pending and its columns joined. Each step is published, which frees the last one's."""
        manager = self._live_state().manager
        self._checked()
        with manager.backend.active():
            self._state = manager.match_pending(self._state)
            for table, name in self._state.store.scattered_columns():
                self._state = self._state._replace(store=self._state.store.with_column_joined(table, name))
        return self._state

    def _export(self) -> Contents:
        state = self._settled()
        with state.manager.backend.active():
            return state.manager.export(state)

    def _warn_of_mistakes(self, state: State, evidence: Findings) -> None:
        totals = state.totals
        if totals.non_finite:
            message = f"{totals.non_finite:,} detection(s) were not finite, and count as false positives"
            self.warn_once([("non-finite", message)])
        self.warn_once(evidence)
        box_format = state.evidence.box_formats[1]
        self.warn_once(ground_truth_findings(self._config, totals.notes, totals.ground_truth, box_format))

    @_in_turn
    def warn_of_missing_images(self) -> None:
        """Warn if many of the dataset's images have not been given. `finalize` and `evaluate` call it."""
        self._live_state()
        state = self._checked()
        if state.totals.images < self._config.image_count:
            with state.manager.backend.active():
                self.warn_once(coverage_findings(self._config, state.images.given(state.image_mark)))

    @_in_turn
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

    @_in_turn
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

    @_in_turn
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

    @_in_turn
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

    @_in_turn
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

    @_in_turn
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

    @_in_turn
    def snapshot_to_partial(self, rank_id: int | None = None) -> bytes:
        """A partial: the matches as bytes, for `from_partials`. Its label is `rank_id`, or else the evaluator's own."""
        rank_id = self._rank_id if rank_id is None else _checked_rank(rank_id)
        self.check()
        state = self._settled()
        with state.manager.backend.active():
            self._warn_of_mistakes(state, state.evidence.findings())  # A partial does not carry the evidence.
        return write_partial(self._export(), self._config, rank_id)

    @_in_turn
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

    @_in_turn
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

    def __del__(self) -> None:
        """A model may need the memory. The state has to go first, since only blocks that are free can be released."""
        if "_state" in vars(self) and not sys.is_finalizing():
            backend = self._state.manager.backend
            vars(self).clear()
            backend.release_memory()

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

"""The evaluator, on which every other interface stands."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypedDict, TypeVar

import numpy as np

from gpucoco import pickling
from gpucoco.analyses import Analyses, Cells
from gpucoco.analysis.by_cell import RetainedIous
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.tables import Tables, make_tables
from gpucoco.atomic import Change, Lock, assignment
from gpucoco.backend import Backend, Device, backend_at, backend_for
from gpucoco.backend.arrays import copied_to_host, device_of, never_compiled
from gpucoco.backend.base import staying_warm
from gpucoco.backend.status import Note
from gpucoco.data.batches import ArrayLike, Batch, Targets
from gpucoco.data.dataset import Dataset, DatasetSource
from gpucoco.data.ids import Id, LabelMap
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidAnnotation, InvalidConfig, OutOfBudget, PartialError, WarnOnce, warn, worded
from gpucoco.geometry import DEFAULT_IOU_TYPE, iou_type_for
from gpucoco.instances.figures import figure_names
from gpucoco.instances.match import ImageIds, Matches
from gpucoco.instances.mistakes import (
    Findings,
    coverage_findings,
    ground_truth_findings,
    warn_of_corrections,
)
from gpucoco.instances.summary import Summary, curves_of, summarize
from gpucoco.instances.task import Instances
from gpucoco.io.image_objects import as_batch, holds_objects
from gpucoco.io.results import ResultsSource, read_results
from gpucoco.io.ultralytics_loader import as_read_by
from gpucoco.params import Params
from gpucoco.spec import Spec, make_spec, read_label_map
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.manager import State, StateManager
from gpucoco.state.partial.format import rank_of
from gpucoco.state.queue import error_for

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["GridMeta", "Options", "StreamingEvaluator", "UpdateReport", "evaluate", "figure_names", "rank_of"]

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="StreamingEvaluator")
_DEFAULT_PARAMS = Params()


class Options(TypedDict, total=False):
    """The keyword options of `StreamingEvaluator`."""

    parity: str
    device: Device
    budget: MemoryBudget | None
    label_map: LabelMap | None
    unknown_categories: str
    duplicates: str
    non_finite: str
    checks: str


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


class PreparedUpdate(NamedTuple):
    """An update that has been read and checked. It takes effect when `change` is given to `atomic.publish`."""

    report: UpdateReport
    change: Change


def in_turn(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Threads that share an evaluator take turns at this method, and `torch.compile` leaves it alone."""

    @functools.wraps(method)
    def run(self: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            return method(self, *args, **kwargs)

    return never_compiled(run)


@pickling.public()
class StreamingEvaluator(Analyses):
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
        checks: "immediate", or "deferred": an update then does not wait for its own batch. A bad batch is left out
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
        choices = {"unknown_categories": unknown_categories, "duplicates": duplicates, "non_finite": non_finite}
        self._set_up(dataset, params, device, budget, label_map, parity=parity, checks=checks, **choices)
        self._spec.check_selected_categories()

    def _set_up(
        self,
        dataset: DatasetSource | None,
        params: Params | None,
        device: Device = "auto",
        budget: MemoryBudget | None = None,
        label_map: LabelMap | None = None,
        **choices: str,
    ) -> None:
        """All of the constructor that a merge or a pickle needs too. Those take whatever selection was once taken."""
        if not isinstance(params, Params | None) or not isinstance(budget, MemoryBudget | None):
            raise InvalidConfig("params must be a gpucoco.Params, and budget a gpucoco.MemoryBudget")
        self._given_params = params or _DEFAULT_PARAMS
        loaded = None if dataset is None else Dataset.load(dataset, protocol=self._given_params.protocol)
        self._given_dataset = loaded
        loaded = loaded and as_read_by(loaded, self._given_params.protocol)
        self._first_spec = make_spec(loaded, self._given_params, label_map=read_label_map(label_map), **choices)
        self._given_device = str(device)
        self._given_budget = budget or MemoryBudget()
        self._rank_id: int | None = None
        self._retained: tuple[object, RetainedIous] | None = None
        self._lock = Lock()
        self._warn_once = WarnOnce()
        # Under "auto" the first update makes the state where its batch lies. A device or a label map may be refused,
        # which should happen now.
        self._published: State | None = None
        if self._given_device != "auto" or label_map is not None:
            self._published = self._empty_state(_backend_to_start_on(device), self._spec)
        warn_of_corrections(self._spec)

    # Updates

    @in_turn
    def update(
        self, detections: ResultsSource, targets: Targets | None = None, *, image_ids: ArrayLike | None = None
    ) -> UpdateReport:
        """Add a batch of images. After any error, Ctrl-C included, the evaluator has all of the batch or none of it.

        Args:
            detections: `Detections`, an [N, 7] array, COCO's records, a table, or results as a path or as bytes. Also
                supervision's `Detections` or Ultralytics' `Results`: one, a list, or {image id: object}.
            targets: The same images' ground truth as `Targets`, when the evaluator has no dataset.
            image_ids: Images that belong to this batch even if no row names them; or those objects' images.
        """
        batches, device = self._as_batches(detections, targets, image_ids)
        before = self._state_for(batches, device)
        before, after = self._accept(before, batches)
        report = self._report(before, after)
        self._published = after  # Until this line the evaluator has none of the batch.
        return report

    @in_turn
    def _prepare_update(self, detections: ResultsSource, targets: Targets | None = None) -> PreparedUpdate:
        """`update` without its last step, for a group of evaluators that must all take a batch or none."""
        batches, device = self._as_batches(detections, targets, None)
        before, after = self._accept(self._state_for(batches, device), batches)
        return PreparedUpdate(self._report(before, after), assignment(self, "_published", after))

    def _as_batches(
        self, detections: ResultsSource, targets: Targets | None, image_ids: Any
    ) -> tuple[list[Batch], str]:
        """An update's arguments as batches that the kernels can reach, and the GPU that any of them lies on."""
        spec = self._spec
        params = replace(spec.params, iou_type=DEFAULT_IOU_TYPE) if self._follows_the_data() else spec.params
        if holds_objects(targets):
            targets = as_batch(Targets, targets, image_ids, params.geometry.column, None, by_name=False)
        if not isinstance(targets, type(None) if spec.dataset else Targets):
            raise InvalidConfig(
                "update takes gpucoco.Targets if, and only if, the evaluator was made without a dataset"
            )
        found = read_results(
            detections,
            params,
            spec.dataset,
            has_label_map=spec.label_map is not None,
            strict=spec.strict,
            image_ids=image_ids,
        )
        batches: list[Batch] = []
        device = "cpu"
        for given in filter(None, (found, targets)):
            batch, own = within_reach(given, self._given_device, self._warn_once)
            if "cpu" not in (own, device) and own != device:
                raise InvalidAnnotation(f"the targets are on {own}, but the detections are on {device}; move either")
            batches.append(batch)
            device = device if own == "cpu" else own
        if image_ids is not None:
            if device_of(image_ids, "image_ids") not in ("cpu", device):
                image_ids = copied_to_host(image_ids, "image_ids")
            nothing = np.zeros(len(image_ids), np.int64)
            batches.append(Targets(image_ids=image_ids, counts=nothing, category_ids=nothing[:0], source="image_ids"))
        return batches, device

    def _follows_the_data(self) -> bool:
        """Whether the IoU type was left open, and no rows have settled it yet."""
        state = self._published
        if state and state.has_rows:
            return False
        return len(self._first_spec.possible_iou_types) > 1

    def _state_for(self, batches: Sequence[Batch], device: str) -> State:
        """The state on a batch's device, for the IoU type that the batch calls for. Host arrays suit any device."""
        spec = self._spec
        if self._follows_the_data():
            spec = spec.with_iou_type(iou_type_for(spec.dataset, batches))
        if self._published is None:
            return self._empty_state(backend_at(device), spec)
        backend = self._live_state().manager.backend
        if device not in ("cpu", backend.device):
            if self._given_device != "auto" or backend.device != "cpu":
                raise InvalidAnnotation(
                    f"the arrays are on {device}, but this evaluator runs on {self.device}; move either"
                )
            backend = backend_at(device)
        return self._moved(backend, spec)

    def _accept(self, state: State, batches: Sequence[Batch]) -> tuple[State, State]:
        """The states just before the batch and after it. Earlier batches may have had to be settled first."""
        manager = state.manager
        may_defer = self._spec.checks == "deferred"
        try:
            with manager.backend.active():
                if may_defer and manager.can_defer(batches):
                    state = self._settled() if state.queue and not state.queue.is_pending else state
                    # An earlier batch that is to be left out may be the cause. If not, it is raised again below.
                    with suppress(InvalidAnnotation, OutOfBudget):
                        if queued := manager.enqueue(state, batches, defer=True):
                            return state, queued
                state = self._settled() if state.queue else state
                queued = manager.enqueue(state, batches)
                assert queued is not None
                return state, manager.settle(queued)
        finally:
            manager.backend.hand_back(is_unread=may_defer)

    def _report(self, before: State, after: State) -> UpdateReport:
        """Also gives the update's warnings, any of which may be raised as an error."""
        if after.totals.notes & Note.MISSING_AREA:
            spec = _task(after).spec
            self._warn_once(spec.geometry.missing_area_findings(spec.for_geometry, lambda: "targets: some"))
        if after.queue is None:
            rows, images = after.totals.rows[0] - before.totals.rows[0], after.totals.images - before.totals.images
        else:
            reader = after.queue.readers[0]
            rows, images = reader.rows, reader.slots if reader.per_image else 0
        return UpdateReport(rows, images, self._warn_if_near_budget(after))

    def _warn_if_near_budget(self, state: State) -> bool:
        used = state.manager.memory_used(state)
        limit = state.manager.budget_bytes
        if used < self._given_budget.soft_warn_fraction * limit or "budget" in self._warn_once.given:
            return False
        self._warn_once([("budget", f"the evaluator holds {used:,} bytes of its budget of {limit:,}")])
        return True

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
        self._published = self._moved(_backend_to_start_on(device), self._spec)
        self._given_device = str(device)
        if previous is not self._state.manager.backend:
            self._retained = None
            previous.release_memory()
        return self

    @in_turn
    def reset(self) -> None:
        """Empty the evaluator for the next epoch, also after `finalize`. Its prepared ground truth is kept."""
        self._clear(finalized=False)

    # The state

    @property
    def _state(self) -> State:
        if self._published is None:
            self._published = self._empty_state(backend_for("cpu"), self._first_spec)
        return self._published

    @property
    def _spec(self) -> Spec:
        return self._first_spec if self._published is None else _task(self._published).spec

    def _manager(self, backend: Backend, spec: Spec) -> StateManager:
        return StateManager(Instances(backend, spec), self._given_budget)

    def _empty_state(self, backend: Backend, spec: Spec) -> State:
        with backend.active():
            return self._manager(backend, spec).empty_state()

    def _live_state(self) -> State:
        if self._state.finalized:
            raise InvalidConfig("this evaluator was finalized; call reset() to use it again")
        return self._state

    @in_turn
    def _settled(self) -> State:
        state = self._state
        if state.queue is not None:
            with state.manager.backend.active():
                self._published = state.manager.settle(state)
        return self._state

    def _stored(self) -> State:
        """The state with every row in the store, and its columns joined. Publishing each step frees the last one's."""
        manager = self._live_state().manager
        with manager.backend.active():
            self._published = manager.score_pending(self._settled())
            for table, name in self._state.store.scattered_columns():
                self._published = self._state._replace(store=self._state.store.with_column_joined(table, name))
        return self._state

    def _moved(self, backend: Backend, spec: Spec) -> State:
        """The state on another device. While it has no rows, it may take another IoU type too."""
        state = self._state
        if backend is state.manager.backend and spec is _task(state).spec:
            return state
        state = self._stored() if self._settled().totals.images else self._state
        with state.manager.backend.active():
            parts = [state.manager.export(state)] if state.totals.images else []
            evidence = state.progress.evidence.saved()
        with backend.active():
            moved = self._manager(backend, spec).load(parts)
        moved.progress.evidence.restore(evidence)
        return moved._replace(totals=state.totals, finalized=state.finalized)

    def _clear(self, *, finalized: bool) -> None:
        manager = self._state.manager
        with manager.backend.active():
            self._published = manager.empty_state()._replace(finalized=finalized)
        self._retained = None
        self._warn_once.start_epoch()
        manager.backend.release_memory()

    def __del__(self) -> None:
        """A model may need the memory. The state has to go first, since only blocks that are free can be released."""
        if vars(self).get("_published") and not sys.is_finalizing():
            backend = self._state.manager.backend
            vars(self).clear()
            backend.release_memory()

    # Results

    @in_turn
    def check(self) -> None:
        """Wait for the deferred batches, and raise `InvalidAnnotation` for the bad ones. Each is raised once."""
        totals = self._settled().totals
        if totals.reported < len(totals.left_out):
            self._published = self._state._replace(totals=totals._replace(reported=len(totals.left_out)))
            raise error_for(totals.left_out[totals.reported :])

    @in_turn
    def warn_of_missing_images(self) -> None:
        """Warn if many of the dataset's images have not been given. `finalize` and `evaluate` call it."""
        self._live_state()
        state = self._settled()
        if state.totals.images < self._spec.image_count:
            with state.manager.backend.active():
                self._warn_once(coverage_findings(self._spec, state.images.given(state.image_mark)))

    @in_turn
    def _stored_matches(self, image_ids: ImageIds) -> tuple[State, Matches]:
        self.check()
        state = self._stored()
        with state.manager.backend.active():
            return state, _task(state).matches(state).on_images(image_ids, lambda: state.images.given(state.image_mark))

    @contextmanager
    def _open_matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        """The stored matches, with their device active."""
        state, matches = self._stored_matches(image_ids)
        with matches.backend.active():
            evidence = state.progress.evidence.findings()  # It arrives during whatever the caller waits for.
            yield matches
            with self._lock:
                self._warn_of_mistakes(state, evidence)
        matches.backend.release_scratch()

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
        with self._open_matches(image_ids) as matches:
            return summarize(matches, max_dets, category_ids)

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
        with self._open_matches(image_ids) as everything:
            matches = from_score(everything, min_score)
            curves = curves_of(matches)
            made = make_tables(matches, curves, tables, with_boxes, per_pair_min_iou, per_pair_max_rows)
            return Summary(self._spec, curves, self.device), made

    @in_turn
    def finalize_with_tables(self, /, tables: Iterable[str] | None = None, **options: Any) -> tuple[Summary, Tables]:
        """`snapshot_with_tables`, and then give the memory back. The `options` are those of `tables`."""
        summary, made = self.snapshot_with_tables(tables, **options)
        self._close(summary, options.get("image_ids"))
        return summary, made

    @in_turn
    def snapshot_with_cells(self, *, image_ids: ImageIds = None) -> tuple[Summary, Cells]:
        """`snapshot`, and the matches behind it as `Cells`, which outlast later updates and `reset`."""
        with self._open_matches(image_ids) as matches:
            return summarize(matches), Cells(matches, self._state.images.given(self._state.image_mark))

    def _close(self, summary: Summary, image_ids: ImageIds) -> None:
        if image_ids is None:
            self.warn_of_missing_images()
        summary._leave_device()
        self._clear(finalized=True)

    def _warn_of_mistakes(self, state: State, evidence: Findings) -> None:
        totals = state.totals
        if totals.non_finite:
            message = f"{totals.non_finite:,} detection(s) were not finite, and count as false positives"
            self._warn_once([("non-finite", message)])
        self._warn_once(evidence)
        box_format = state.progress.evidence.box_formats[1]
        self._warn_once(ground_truth_findings(self._spec, totals.notes, totals.rows[1], box_format))

    # Partials and pickles

    @in_turn
    def snapshot_to_partial(self, rank_id: int | None = None) -> bytes:
        """A partial: the matches as bytes, for `from_partials`. Its label is `rank_id`, or else the evaluator's own."""
        rank_id = self._rank_id if rank_id is None else _checked_rank(rank_id)
        self.check()
        state = self._stored()
        with state.manager.backend.active():
            self._warn_of_mistakes(state, state.progress.evidence.findings())  # A partial does not carry the evidence.
            return state.manager.to_partial(state, rank_id)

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
        **options: Unpack[Options],
    ) -> Self:
        """A live evaluator equal to one that was given everything in the `partials`. `options` are the constructor's.

        With `only_padding`, `duplicates="first"` refuses repeats that a sampler's padding cannot explain.
        """
        merged = cls.__new__(cls)
        merged._set_up(dataset, params, **options)
        merged._published = merged._state_of_partials(list(partials), only_padding=only_padding)
        merged._warn_if_near_budget(merged._state)
        return merged

    def _state_of_partials(self, partials: Sequence[bytes | memoryview], **how: bool) -> State:
        """Tries each spec that an evaluator with these arguments may have had when it wrote them."""
        first = self._first_spec
        specs = [first, *map(first.with_iou_type, first.possible_iou_types[1:])]
        # Up to release 0.2.0 a dataset set no defaults, and lost nothing to Ultralytics' loader.
        plain = self._given_params._resolved(first.protocol.name)
        has_changed = self._given_dataset is not first.dataset or all(plain != spec.params for spec in specs)
        try:
            earlier = [replace(first, dataset=self._given_dataset, params=plain)] if has_changed else []
        except InvalidAnnotation:  # The dataset cannot be scored without those drops.
            earlier = []
        backend = _backend_to_start_on(self._given_device)
        errors = []
        for spec in specs + earlier:
            try:
                with backend.active():
                    state = self._manager(backend, spec).from_partials(partials, **how)
            except PartialError as error:
                errors.append(error)
                continue
            if spec in earlier:
                warn(
                    "these partials were matched without the dataset's own defaults (its difficult objects, sigmas, "
                    "or what Ultralytics' loader drops), as release 0.2.0 did. Evaluate again for today's figures"
                )
            return state
        raise errors[0]

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint may be loaded on another GPU or on none, so the copy takes the device of its next batch."""
        self.check()
        state = self._state if self._state.finalized else self._stored()
        is_open = self._follows_the_data() and self._spec is self._first_spec  # The IoU type then stays open.
        with state.manager.backend.active():
            saved = {
                "dataset": self.dataset,
                "params": self._given_params if is_open else self.params,
                "options": {**self.options, "device": "cpu" if self._given_device == "cpu" else "auto"},
                "partial": None if state.finalized else state.manager.to_partial(state, self._rank_id),
                "rank_id": self._rank_id,
                # What the warnings rest on, which a partial does not hold.
                "evidence": state.progress.evidence.saved(),
                "totals": {name: getattr(state.totals, name) for name in ("rows", "non_finite", "notes")},
            }
        return pickling.versioned(saved)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = pickling.upgraded("StreamingEvaluator", saved)
        self._set_up(saved["dataset"], saved["params"], **saved["options"])
        self._rank_id = saved["rank_id"]
        if saved["partial"] is None:
            self._published = self._state._replace(finalized=True)
            return
        state = self._state_of_partials([saved["partial"]], check_ranks=False)
        if saved["evidence"]:
            state.progress.evidence.restore(saved["evidence"])
        self._published = state._replace(totals=state.totals._replace(**saved["totals"]))

    def __copy__(self) -> Self:
        """An independent evaluator on the same device, sharing the dataset."""
        twin = type(self).__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "options": {**self.options, "device": self.device}})
        twin._given_device = self._given_device
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    # What the evaluator tells of itself. With deferred checks the counts wait, but raise nothing.

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that this evaluator was made with."""
        names = ("parity", "label_map", "unknown_categories", "duplicates", "non_finite", "checks")
        choices = {name: getattr(self._spec, name) for name in names}
        return {"device": self._given_device, "budget": self._given_budget, **choices}

    @property
    def batches_left_out(self) -> tuple[int, ...]:
        """The numbers of the deferred batches that were bad. Updates are numbered from 0, and anew after `reset`."""
        return tuple(number for number, _ in self._settled().totals.left_out)

    @property
    def dataset(self) -> Dataset | None:
        """The ground truth, or None if it comes with the batches."""
        return self._spec.dataset

    @property
    def params(self) -> Params:
        """The parameters, with their defaults filled in."""
        return self._spec.params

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
        return self._settled().totals.rows[0]

    @property
    def duplicates_dropped(self) -> int:
        """How many repeated images `duplicates="first"` has left out."""
        return self._settled().totals.duplicates_dropped

    @property
    def images_seen(self) -> int:
        """How many images have at least one detection."""
        state = self._settled()
        with state.manager.backend.active():
            return state.manager.images_seen(state)

    @property
    def images_pending(self) -> int:
        """How many of the dataset's images have no detection yet."""
        return 0 if self._spec.images is None else len(self._spec.images) - self.images_seen

    @property
    def memory_breakdown(self) -> dict[str, int]:
        """Bytes held for "scores", "match_flags" and "cells" (all else, ground truth and retained IoUs included)."""
        state = self._state
        with state.manager.backend.active():
            return state.manager.memory_breakdown(state)

    @property
    def memory_used_bytes(self) -> int:
        """The bytes held on the device between calls."""
        state = self._state
        with state.manager.backend.active():
            return state.manager.memory_used(state)

    @property
    def grid_meta(self) -> GridMeta:
        """The axes, as a `GridMeta`. Without a dataset, it describes the images and labels given so far."""
        images, categories = self._spec.images, self._spec.categories
        if images is None or categories is None:
            with self._open_matches() as matches:
                images, categories = matches.images, matches.categories
        category_index: dict[Id, int] = dict(categories.positions) if self.params.use_cats else {-1: 0}
        return GridMeta(
            len(category_index), len(self.params.areas), len(images), category_index, dict(images.positions)
        )

    @property
    def retained_ious(self) -> RetainedIous | None:
        """`retained_ious[category_id, image_id]` is an IoU matrix, [D, G]. None without `Params(retain_iou=True)`."""
        if not self.params.retain_iou:
            return None
        with self._lock:
            if self._retained is None or self._retained[0] is not self._state.totals:
                with self._open_matches() as matches:
                    self._retained = self._state.totals, RetainedIous(matches)
            return self._retained[1]

    def __repr__(self) -> str:
        state = "finalized"
        if not self._state.finalized:
            state = f"{self.images_seen:,} images, {self.detections_seen:,} detections"
        rank = "" if self._rank_id is None else f", rank {self._rank_id}"
        return f"StreamingEvaluator({self.params.iou_type}, {self._spec.parity}, on {self.device}{rank}: {state})"


def _task(state: State) -> Instances:
    task: Instances = state.manager.task  # type: ignore[assignment]
    return task


def _backend_to_start_on(device: Device) -> Backend:
    return backend_for("cpu" if str(device) == "auto" else str(device))


def _checked_rank(rank_id: object) -> int:
    if not isinstance(rank_id, int | np.integer) or not 0 <= rank_id < 2**31:
        raise InvalidConfig(f"{worded('rank_id', '--rank')} is {rank_id!r}; it must be a non-negative integer")
    return operator.index(rank_id)


@never_compiled
def evaluate(
    dataset: DatasetSource, detections: ResultsSource, params: Params | None = None, **options: Unpack[Options]
) -> Summary:
    """Score detections in one call, and return their `Summary`. The `options` are those of `StreamingEvaluator`.

    Args:
        dataset: The ground truth, in any form that `Dataset.load` takes.
        detections: The results, in any form that `StreamingEvaluator.update` takes.
        params: What to evaluate, as `Params`. Default: boxes, by the rules of COCO, or of LVIS for an LVIS file.
    """
    if dataset is None:
        raise InvalidConfig("evaluate needs a dataset; for ground truth per batch use StreamingEvaluator")
    with staying_warm():
        evaluator = StreamingEvaluator(dataset, params, **options)
        evaluator.update(detections)
        summary = evaluator.snapshot()
        evaluator.warn_of_missing_images()
        del evaluator
    return summary

"""The evaluator, on which every other interface stands."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from gpucoco import pickling
from gpucoco.analyses import Analyses, Cells
from gpucoco.analysis.by_cell import RetainedIous
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.tables import Tables, make_tables
from gpucoco.atomic import Change, assignment
from gpucoco.backend import Backend, Device
from gpucoco.backend.arrays import copied_to_host, device_of, never_compiled
from gpucoco.backend.base import staying_warm
from gpucoco.backend.status import Note
from gpucoco.data.batches import ArrayLike, Batch, Targets
from gpucoco.data.dataset import Dataset, DatasetSource
from gpucoco.data.ids import Id, LabelMap
from gpucoco.errors import InvalidAnnotation, InvalidConfig, PartialError, warn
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
from gpucoco.io.image_objects import as_batch, check_same_classes, holds_objects
from gpucoco.io.results import ResultsSource, read_results
from gpucoco.params import Params
from gpucoco.spec import Spec, make_spec, read_label_map
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.evaluator import Evaluator, backend_to_start_on, in_turn
from gpucoco.state.manager import State, StateManager

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["GridMeta", "Options", "StreamingEvaluator", "UpdateReport", "evaluate", "figure_names", "rank_of"]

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


@pickling.public()
class StreamingEvaluator(Analyses, Evaluator):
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
        if loaded and loaded._yolo:
            from gpucoco.io.ultralytics_loader import as_read_by

            loaded = as_read_by(loaded, self._given_params.protocol)
        self._first_spec = make_spec(loaded, self._given_params, label_map=read_label_map(label_map), **choices)
        self._start(device, budget, self._first_spec.checks)
        self._retained: tuple[object, RetainedIous] | None = None
        if self._given_device != "auto" or label_map is not None:  # Either may be refused, which should happen now.
            self._published = self._empty_state(backend_to_start_on(device))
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
        if targets is not None and holds_objects(targets):
            if spec.label_map is None and holds_objects(detections):
                check_same_classes(detections, targets)
            targets = as_batch(Targets, targets, image_ids, params.geometry.column, None, by_name=False)
        if not isinstance(targets, type(None) if spec.dataset else Targets):
            raise InvalidConfig(
                "update takes gpucoco.Targets if, and only if, the evaluator was made without a dataset"
            )
        found = read_results(
            detections,
            params,
            spec.dataset,
            label_map=spec.label_map,
            strict=spec.strict,
            image_ids=image_ids,
        )
        batches, device = self._within_reach(filter(None, (found, targets)), "detections")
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
        """The state on a batch's device, for the IoU type that the batch calls for."""
        spec = self._spec
        if self._follows_the_data():
            spec = spec.with_iou_type(iou_type_for(spec.dataset, batches))
        return self._state_on(device, None if spec is self._spec else functools.partial(Instances, spec=spec))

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

    # The state

    @property
    def _spec(self) -> Spec:
        return self._first_spec if self._published is None else _task(self._published).spec

    def _task_on(self, backend: Backend) -> Instances:
        return Instances(backend, self._spec)

    def _drop_caches(self) -> None:
        self._retained = None

    # Results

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

    def _before_partial(self, state: State) -> None:
        self._warn_of_mistakes(state, state.progress.evidence.findings())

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

    def _merged(self, partials: Sequence[bytes | memoryview], options: dict[str, Any]) -> Self:
        return self.from_partials(self.dataset, self.params, partials, only_padding=True, **options)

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
        backend = backend_to_start_on(self._given_device)
        errors = []
        for spec in specs + earlier:
            try:
                with backend.active():
                    state = StateManager(Instances(backend, spec), self._given_budget).from_partials(partials, **how)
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

    # What the evaluator tells of itself. With deferred checks the counts wait, but raise nothing.

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that this evaluator was made with."""
        names = ("parity", "label_map", "unknown_categories", "duplicates", "non_finite")
        return super().options | {name: getattr(self._spec, name) for name in names}

    @property
    def dataset(self) -> Dataset | None:
        """The ground truth, or None if it comes with the batches."""
        return self._spec.dataset

    @property
    def params(self) -> Params:
        """The parameters, with their defaults filled in."""
        return self._spec.params

    @property
    def detections_seen(self) -> int:
        """How many detections are held, counted before `max_dets` applies."""
        return self._settled().totals.rows[0]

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


def rank_of(partial: bytes | memoryview) -> int | None:
    from gpucoco.state.partial import format

    return format.rank_of(partial)


def _task(state: State) -> Instances:
    task: Instances = state.manager.task  # type: ignore[assignment]
    return task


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

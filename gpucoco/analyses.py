"""The analyses as methods, of an evaluator and of the cells copied from one."""

from __future__ import annotations

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis import operating_points
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.operating_points import MinScore, OperatingPoints, from_score, score_limits
from gpucoco.analysis.outcomes import checked_count
from gpucoco.analysis.tables import Tables, flat_figures, greatest_rows, image_outcomes, make_tables, per_class
from gpucoco.atomic import cached_property
from gpucoco.backend import MOST_ROWS, backend_for
from gpucoco.data.batches import Detections
from gpucoco.data.ids import Id, Ids
from gpucoco.instances.match import Captions, ImageIds, Matches
from gpucoco.instances.summary import Summary, curves_of
from gpucoco.io.results import ResultsSource
from gpucoco.spec import Spec, make_grid

if TYPE_CHECKING:
    from gpucoco.analysis.by_cell import CellRuns
    from gpucoco.analysis.calibration import Calibration
    from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes
    from gpucoco.analysis.lrp import Lrp
    from gpucoco.analysis.slice_fields import Bins, Metadata
    from gpucoco.analysis.slices import SliceBy, Slices
    from gpucoco.analysis.thresholds import Thresholds


_TABLES = ("detections", "ground_truth", "ious")
_SPEC_ARGUMENTS = ("dataset", "params", "parity", "label_map", "non_finite")


class Analyses(ABC):
    """The analyses, which a `StreamingEvaluator` and `Cells` both have as methods. docs/analysis.md defines them.

    `image_ids` selects images, as in `StreamingEvaluator.snapshot`. `iou` is one of the IoU thresholds: by default 0.5,
    or else the first. `min_score` leaves out the detections below it, and "best" is the score with the best F1.
    Where it is not said to be one number, it may be {class name or id: score}, such as `Thresholds`.
    """

    @abstractmethod
    def _open_matches(self, image_ids: ImageIds = None) -> AbstractContextManager[Matches]:
        """The stored matches, with their device active."""

    def tables(
        self,
        tables: Iterable[str] | None = None,
        *,
        min_score: MinScore = None,
        with_boxes: bool = False,
        per_pair_min_iou: float = 0.1,
        per_pair_max_rows: int = 10_000_000,
        image_ids: ImageIds = None,
    ) -> Tables:
        """`Tables` with a row per image and per class, and with `retain_iou` per detection, pair and missed GT.

        Args:
            tables: Some of "per_image", "per_class", "per_detection", "per_pair", "missed" and "label_errors".
                Default: all that are available, but the last.
            with_boxes: Add each box to "per_detection" and "missed".
            per_pair_min_iou: Pairs with a lower IoU are left out of "per_pair".
            per_pair_max_rows: More rows than this in "per_pair" raise `PerPairOverflow`.
        """
        with self._open_matches(image_ids) as matches:
            kept = from_score(matches, min_score)
            return make_tables(kept, curves_of(kept), tables, with_boxes, per_pair_min_iou, per_pair_max_rows)

    def per_class_metrics(self, *, min_score: MinScore = None, image_ids: ImageIds = None) -> dict[str, float]:
        """The per-class table's figures for a logger: {"ap/person": 0.5, ...}. Undefined ones are left out."""
        return flat_figures(self.tables(["per_class"], min_score=min_score, image_ids=image_ids).per_class)

    def flat_metrics(self, prefix: str = "", *, image_ids: ImageIds = None) -> dict[str, float]:
        """One dict for a logger: the summary, `per_class_metrics`, and the threshold with the best F1.

        The keys are like "AP", "ap/person" and "best/threshold", each after `prefix`. Undefined figures are left out.
        """
        with self._open_matches(image_ids) as matches:
            curves = curves_of(matches)
            summary = Summary(matches.spec, curves, matches.backend.device)
            figures = {name: value for name, value in summary.metrics.items() if value >= 0}
            figures |= flat_figures(make_table(per_class(matches, curves)))
            best = operating_points.find_operating_points(matches, None, None, None).best
        if best["threshold"] is not None:
            figures |= {f"best/{name}": best[name] for name in ("threshold", "f1", "precision", "recall")}
        return {prefix + name: float(value) for name, value in figures.items()}

    def worst_images(self, n: int = 10, *, min_score: MinScore = "best", image_ids: ImageIds = None) -> ArrowTable:
        """The `n` images with the most false positives and misses, worst first. Those with neither are left out."""
        n = checked_count("n", n, MOST_ROWS)
        with self._open_matches(image_ids) as matches:
            columns = image_outcomes(from_score(matches, min_score))
        return greatest_rows(columns, columns["fp"] + columns["fn"], n)

    def label_errors(self, *, min_score: MinScore = "best", image_ids: ImageIds = None) -> ArrowTable:
        """Annotations that are probably missing, of the wrong class or badly placed, likeliest first.

        The suspects come from the false positives that reach `min_score`. Needs `Params(retain_iou=True)`.
        """
        from gpucoco.analysis.label_errors import find_label_errors

        with self._open_matches(image_ids) as matches:
            return make_table(find_label_errors(matches, min_score))

    def calibration(
        self,
        *,
        iou: float | None = None,
        n_bins: int = 15,
        binning: str = "quantile",
        min_score: float = 0.05,
        per_class: bool = False,
        image_ids: ImageIds = None,
    ) -> Calibration:
        """The `Calibration` of the scores from `min_score` up, which must be a number here.

        Args:
            n_bins: How many bins to sort the scores into.
            binning: "quantile" for bins of equal count, or "equal_width".
            per_class: Give each class's figures too.
        """
        from gpucoco.analysis.calibration import calibrate

        with self._open_matches(image_ids) as matches:
            return calibrate(matches, iou, n_bins, binning, min_score, per_class)

    def operating_points(
        self,
        *,
        iou: float | None = None,
        thresholds: Sequence[float] | None = None,
        min_precision: float | None = None,
        image_ids: ImageIds = None,
    ) -> OperatingPoints:
        """`OperatingPoints`: precision, recall and F1 at score thresholds, and at the best one.

        Args:
            thresholds: The scores at which to trace the curves. Default: 101 even steps.
            min_precision: Also find the lowest threshold that reaches this precision.
        """
        with self._open_matches(image_ids) as matches:
            return operating_points.find_operating_points(matches, iou, thresholds, min_precision)

    def thresholds(
        self,
        *,
        min_precision: float | None = None,
        min_recall: float | None = None,
        iou: float | None = None,
        image_ids: ImageIds = None,
    ) -> Thresholds:
        """`Thresholds`: a score for each class, by default that of its best F1.

        Args:
            min_precision: Instead, the lowest score at which the class reaches this precision.
            min_recall: Instead, the highest score at which it reaches this recall.
        """
        from gpucoco.analysis.thresholds import choose_thresholds

        with self._open_matches(image_ids) as matches:
            return choose_thresholds(matches, iou, min_precision, min_recall)

    def per_class_points(self, *, min_score: MinScore = "best", image_ids: ImageIds = None) -> ArrowTable:
        """Each class's `threshold`, `precision`, `recall`, `f1`, `tp`, `fp` and `fn` at `min_score`."""
        with self._open_matches(image_ids) as matches:
            return make_table(operating_points.points_at(matches, min_score)[1], nan_is_null=True)

    def lrp(self, *, image_ids: ImageIds = None) -> Lrp:
        """The optimal `Lrp` error and its components. Needs `Params(lrp=True)`."""
        from gpucoco.analysis.lrp import optimal_lrp

        with self._open_matches(image_ids) as matches:
            return optimal_lrp(matches)

    def slice_by(
        self,
        slices: SliceBy,
        *,
        bins: Bins = None,
        metadata: Metadata = None,
        min_score: MinScore = None,
        image_ids: ImageIds = None,
    ) -> Slices[Summary]:
        """`Slices`: a summary for each set of images or annotations.

        Args:
            slices: {name: image ids}; a field of the images or of the annotations; or a list of fields to cross.
            bins: {field: edges}, or {field: how many bins of equal count}.
            metadata: Further fields, as a CSV file or {column: values}, by `file_name`, `image_id` or
                `ground_truth_id`. Or the COCO dict that the dataset was made from, for its annotations' fields.
        """
        from gpucoco.analysis.slices import members_of, summarize_slices

        with self._open_matches(image_ids) as matches:
            return summarize_slices(from_score(matches, min_score), members_of(matches, slices, bins, metadata))

    def slice_table(
        self,
        slices: SliceBy,
        *,
        bins: Bins = None,
        metadata: Metadata = None,
        n_bootstrap: int = 200,
        seed: int = 0,
        confidence: float = 0.95,
        min_score: MinScore = None,
        image_ids: ImageIds = None,
    ) -> ArrowTable:
        """A row for each slice: its size, its AP with an interval, and that of the whole set and of random slices.

        `slices`, `bins` and `metadata` are as in `slice_by`; `n_bootstrap`, `seed` and `confidence` as in `compare`.
        """
        from gpucoco.analysis.reweighting import Bootstrap
        from gpucoco.analysis.slices import members_of, tabulate_slices

        bootstrap = Bootstrap(n_bootstrap, seed, confidence)
        with self._open_matches(image_ids) as matches:
            members = members_of(matches, slices, bins, metadata)
            return tabulate_slices(from_score(matches, min_score), members, bootstrap)

    def error_types(self, *, min_score: MinScore = None, image_ids: ImageIds = None) -> ErrorTypes:
        """TIDE's six `ErrorTypes`, and the AP that each costs. Needs `Params(error_analysis=True)`."""
        from gpucoco.analysis.errors import weigh_errors

        with self._open_matches(image_ids) as matches:
            return weigh_errors(matches, score_limits(matches, min_score))

    def confusion_matrix(self, *, min_score: MinScore = None, image_ids: ImageIds = None) -> ConfusionMatrix:
        """The `ConfusionMatrix`: what each class was detected as. Needs `Params(error_analysis=True)`."""
        from gpucoco.analysis.errors import count_confusions

        with self._open_matches(image_ids) as matches:
            return count_confusions(matches, score_limits(matches, min_score))

    def write_report(
        self,
        path: str | os.PathLike[str],
        *,
        title: str | None = None,
        images: str | os.PathLike[str] | None = None,
        file_names: Mapping[Any, str | os.PathLike[str]] | None = None,
        results: ResultsSource | Sequence[Detections] | None = None,
        min_score: MinScore = "best",
        pictures: int = 24,
        max_mb: float = 10,
        image_ids: ImageIds = None,
    ) -> None:
        """Write one self-contained HTML page about this evaluation to `path`. Needs the `report` extra.

        Its pictures need `Params(retain_iou=True)`, and its crops of errors `error_analysis` too.

        Args:
            title: The page's heading.
            images: The folder that the file names are relative to. Default: the usual ones near the dataset.
            file_names: {image id: file name or path}, in the place of the dataset's names or without a dataset.
            results: What `update` was given, or a list of the batches. Without it, detections are drawn as boxes.
            min_score: The threshold at which the pictures are chosen, and at which the slider starts.
            pictures: How many of the worst images to draw. 0 leaves out the crops too.
            max_mb: Pictures are left out to keep the file within so many million bytes.
        """
        from gpucoco.report.contents import write_evaluation  # It loads matplotlib, which is optional.
        from gpucoco.report.page import Page

        with self._open_matches(image_ids) as matches:
            write_evaluation(Page(path, title, images, pictures, max_mb, file_names), matches, results, min_score)


class Cell(NamedTuple):
    """One image's D detections of one class, best first and within `max_dets`, and its G GTs in the order given.

    Attributes:
        scores: [D]: the detections' scores.
        matched: [A, T, D]: whether a detection matched, at each area range and IoU threshold.
        ignored: [A, T, D]: whether it counts neither for nor against the model there.
        gt_ignored: [A, G]: whether a GT is ignored in each area range.
    """

    scores: NDArray[np.float64]
    matched: NDArray[np.bool_]
    ignored: NDArray[np.bool_]
    gt_ignored: NDArray[np.bool_]


@pickling.public()
class Cells(Analyses, Mapping[tuple[Id, Id], Cell]):
    """The matches as of one snapshot, from `snapshot_with_cells` or an adapter's `analyses`. `compare` takes it.

    `cells[category_id, image_id]` is a `Cell`, for each category and image that has a detection or a GT.
    """

    def __init__(self, matches: Matches, submitted: NDArray[np.int32]) -> None:
        self._submitted = submitted
        self._matches = matches  # The store's arrays never change, so sharing them is as good as a copy.

    @contextmanager
    def _open_matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        with self._matches.backend.active():
            yield self._matches.on_images(image_ids, lambda: self._submitted)
        self._matches.backend.release_scratch()

    @cached_property
    def _host(self) -> tuple[dict[tuple[Id, Id], int], CellRuns, list[NDArray[Any]]]:
        """Each cell's position in the runs, the runs, and the fields of all cells end to end; `matched` as bits."""
        from gpucoco.analysis.by_cell import ByCell

        with self._open_matches() as matches:
            store = ByCell(matches)
            fields = [*map(store.detection_column, ("score", "matched")), store.ignored(), store.gt_ignored()]
            return {name: position for position, name in enumerate(store.runs.names)}, store.runs, fields

    def __getitem__(self, cell: tuple[Id, Id]) -> Cell:
        positions, runs, (scores, bits, ignored, gt_ignored) = self._host
        rows, gts = (slice(*side[positions[cell]]) for side in (runs.detections, runs.ground_truth))
        ignored = ignored[..., rows].copy()
        matched = np.unpackbits(bits[rows], axis=1, count=self._matches.grid.criterion_count, bitorder="little").T
        return Cell(scores[rows].copy(), matched.reshape(ignored.shape) > 0, ignored, gt_ignored[:, gts].copy())

    def __iter__(self) -> Iterator[tuple[Id, Id]]:
        return iter(self._host[0])

    def __len__(self) -> int:
        return len(self._host[0])

    def __getstate__(self) -> dict[str, Any]:
        """The copy lies on the CPU."""
        with self._open_matches() as matches:
            download = matches.backend.download
            tables = {
                name: {key: download(column) for key, column in getattr(matches, name).items()} for name in _TABLES
            }
        return pickling.versioned(
            {
                "spec": {name: getattr(matches.spec, name) for name in _SPEC_ARGUMENTS},
                "tables": tables,
                "ids": {axis: getattr(matches, axis).values for axis in ("images", "categories")},
                "captions": matches.captions._asdict(),
                "wide_scores": matches.wide_scores,
                "chosen": matches.chosen,
                "submitted": self._submitted,
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.upgraded("Cells", state)
        cpu = backend_for("cpu")
        spec = Spec(**state["spec"])
        parts: dict[str, Any] = {name: state[name] for name in ("wide_scores", "chosen")}
        for name, table in state["tables"].items():
            parts[name] = {key: cpu.upload(column) for key, column in table.items()}
        for axis, ids in state["ids"].items():
            parts[axis] = Ids(ids, keep_order=True, names=getattr(getattr(spec, axis), "names", None))
        matches = Matches(cpu, spec, make_grid(cpu, spec.params), captions=Captions(**state["captions"]), **parts)
        Cells.__init__(self, matches, state["submitted"])


def cells_in_order(matches: Matches, images: Mapping[Id, int]) -> Cells:
    """The cells of {id: position}, with ties as in `summarize_in_order`. The images left out get ids that are free."""
    from gpucoco.analysis.summaries import in_order

    free = (id for id in itertools.count() if id not in images)
    ids = Ids([*images, *itertools.islice(free, len(matches.images) - len(images))], keep_order=True)
    ordered = replace(in_order(matches, list(images.values())), images=ids)
    return Cells(ordered, ordered.scored_images)

"""Panoptic segmentation: each segment's outcome, and the panoptic quality that follows from them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.atomic import cached_property
from gpucoco.backend import Backend, Device
from gpucoco.data.batches import ArrayLike
from gpucoco.data.ids import Id, Ids, id_array, plain_id
from gpucoco.data.reader import BatchReader
from gpucoco.errors import InvalidConfig, option
from gpucoco.label_maps.analyses import MapAnalyses
from gpucoco.label_maps.evaluator import MapEvaluator, check_choice
from gpucoco.label_maps.maps import DeviceMaps, MapBatch, as_ids, read_maps
from gpucoco.label_maps.pairs import Pairs, with_rims
from gpucoco.label_maps.segments import UNLISTED, VOID, Segments, SegmentTable, as_batch, segment_table
from gpucoco.label_maps.summary import MapSummary, Terms, ratio, shown
from gpucoco.label_maps.task import MapTask
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.evaluator import in_turn
from gpucoco.state.partial.merge import HostTable
from gpucoco.state.store import ColumnTypes

TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE = range(3)
_GROUPS = {"All": "", "Things": "_things", "Stuff": "_stuff"}
_QUALITIES = "PQ", "SQ", "RQ"
FIGURES = tuple(quality + suffix for suffix in _GROUPS.values() for quality in _QUALITIES)
_SPARE_LABELS = 16  # for void, and for ids of the ground truth that it does not list


def _areas(segments: SegmentTable, pixels: NDArray[Any]) -> NDArray[np.float64]:
    """The sum for each segment of a number for each pair."""
    areas = np.bincount(segments.of_pair - UNLISTED, pixels, len(segments.id) - UNLISTED)[-UNLISTED:]
    return areas.astype(np.float64, copy=False)


class Panoptic(MapTask):
    name = "panoptic"
    columns: ClassVar[ColumnTypes] = {
        "category": np.dtype(np.int32),
        "outcome": np.dtype(np.uint8),
        "iou": np.dtype(np.float64),
        "target": np.dtype(np.int32),
        "predicted": np.dtype(np.int32),
    }

    def __init__(self, backend: Backend, settings: Mapping[str, Any], keep_first: bool) -> None:
        self._categories = Ids((each["id"] for each in settings["categories"]), keep_order=True)
        self._is_thing = np.array([each["isthing"] for each in settings["categories"]], np.bool_)
        self._strict = settings["parity"] == "strict"
        self.has_rims = settings["boundary"]
        self._dilation_ratio = settings["dilation_ratio"]
        super().__init__(backend, keep_first)

    def settings(self) -> dict[str, Any]:
        return {
            "categories": [*zip(self._categories.values, self._is_thing.tolist(), strict=True)],
            "dilation_ratio": self._dilation_ratio if self.has_rims else None,
            "parity": "strict" if self._strict else "corrected",
        }

    def limits(self) -> Mapping[str, tuple[float, float]]:
        return {"category": (0, len(self._categories)), "outcome": (0, FALSE_NEGATIVE + 1)}

    def most_labels(self, side: MapBatch) -> int | None:
        if (listed := side.reading.listed) is None:
            return None
        return (int(np.bincount(listed.key >> 32).max(initial=0)) + _SPARE_LABELS) << self.has_rims

    def maps(self, predictions: BatchReader, targets: BatchReader) -> tuple[DeviceMaps, DeviceMaps]:
        maps = [read_maps(side, as_ids, "ids [H, W], or uint8 colours [H, W, 3]") for side in (predictions, targets)]
        if self.has_rims:
            maps = [with_rims(self.backend, each, self._dilation_ratio) for each in maps]
        return maps[0], maps[1]

    def check_labels(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> None:
        self._predicted_segments(pairs, predictions)

    def _predicted_segments(self, pairs: Pairs, predictions: MapBatch) -> SegmentTable:
        ids = pairs.predicted >> self.has_rims
        found = segment_table(predictions, pairs.slot, ids, self._categories, self._is_thing)
        for row in np.flatnonzero(found.of_pair == UNLISTED)[:1]:
            problem = f"it has pixels of id {ids[row]}, which its segments_info does not list"
            raise predictions.image_error(pairs.slot[row], problem)
        return found

    def tally(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> HostTable:
        """A row for each true positive, by ascending ids; then for each false positive, and each false negative."""
        found = self._predicted_segments(pairs, predictions)
        truth = segment_table(targets, pairs.slot, pairs.target >> self.has_rims, self._categories, self._is_thing)
        found_area = _areas(found, pairs.pixels)
        for row in np.flatnonzero(found_area == 0)[:1]:
            problem = f"its segments_info lists id {found.id[row]}, which no pixel has"
            raise predictions.image_error(found.slot[row], problem)
        true_area = _areas(truth, pairs.pixels)
        if self._strict:
            true_area = np.where(np.isnan(truth.stated_area), true_area, truth.stated_area)
        elif not true_area.all():  # Either fault alone has a use: a segment that was left out, or one lost by resizing.
            for row in np.flatnonzero((true_area == 0) & np.isin(truth.slot, pairs.slot[truth.of_pair == UNLISTED]))[
                :1
            ]:
                problem = (
                    f"its segments_info lists id {truth.id[row]}, which no pixel has, and lacks ids that pixels have"
                )
                raise targets.image_error(truth.slot[row], f"{problem}. Check that the two belong together")

        # The overlaps of two segments of one category. With rims, an overlap has up to four pairs of labels.
        rows = np.flatnonzero((truth.of_pair >= 0) & (found.of_pair >= 0))
        rows = rows[truth.category[truth.of_pair[rows]] == found.category[found.of_pair[rows]]]
        overlaps, overlap = np.unique(truth.of_pair[rows] << 32 | found.of_pair[rows], return_inverse=True)
        true, predicted = overlaps >> 32, overlaps & 0xFFFFFFFF
        shared = np.bincount(overlap, pairs.pixels[rows], len(overlaps))
        is_on_void = truth.of_pair == VOID
        on_void = _areas(found, pairs.pixels * is_on_void)
        iou = ratio(shared, found_area[predicted] + true_area[true] - shared - on_void[predicted], np.inf)
        if self.has_rims:
            true_rim, found_rim = pairs.pixels * (pairs.target & 1), pairs.pixels * (pairs.predicted & 1)
            shared_rim = np.bincount(overlap, np.minimum(true_rim, found_rim)[rows], len(overlaps))
            either = _areas(found, found_rim * ~is_on_void)[predicted] + _areas(truth, true_rim)[true] - shared_rim
            iou = np.minimum(iou, ratio(shared_rim, either))
        is_match = (iou > 0.5) & ~truth.is_crowd[true]

        on_crowd = np.bincount(predicted, shared * self._excusing_crowds(truth)[true], len(found.id))
        is_false = ~((on_void + on_crowd) / found_area > 0.5)
        is_missed = ~truth.is_crowd
        true, predicted = true[is_match], predicted[is_match]
        is_false[predicted] = is_missed[true] = False
        false, missed = np.flatnonzero(is_false), np.flatnonzero(is_missed)
        columns: HostTable = {
            "slot": np.concatenate([truth.slot[true], found.slot[false], truth.slot[missed]]),
            "category": np.concatenate([truth.category[true], found.category[false], truth.category[missed]]),
            "outcome": np.arange(3).repeat([len(true), len(false), len(missed)]),
            "iou": np.concatenate([iou[is_match], np.zeros(len(false) + len(missed))]),
            "target": np.concatenate([truth.id[true], np.full(len(false), -1), truth.id[missed]]),
            "predicted": np.concatenate([found.id[predicted], found.id[false], np.full(len(missed), -1)]),
        }
        order = columns["slot"].argsort(kind="stable")
        return {name: column[order] for name, column in columns.items()}

    def _excusing_crowds(self, truth: SegmentTable) -> NDArray[np.bool_]:
        """panopticapi remembers only the last listed crowd of each category in an image."""
        if not self._strict:
            return truth.is_crowd
        crowds = sorted(np.flatnonzero(truth.is_crowd).tolist(), key=truth.position.__getitem__)
        last = {(truth.slot[row], truth.category[row]): row for row in crowds}
        return np.isin(np.arange(len(truth.id)), list(last.values()))


@pickling.public()
class PanopticSummary(MapSummary, MapAnalyses):
    """The result of a `PanopticEvaluator`. Printing it gives panopticapi's table.

    Its `counts` have a row for each outcome in each image: `image`; `category`, a position in the categories;
    `outcome`, which is 0 for a true positive, 1 for a false positive and 2 for a false negative; `iou`; and the ids of
    the `target` and the `predicted` segment, or -1.
    """

    _terms = Terms("PQ", "PQ", "segments", [TRUE_POSITIVE, FALSE_NEGATIVE], ("fp", "fn"), "false positives and misses")

    @property
    def _class_count(self) -> int:
        return len(self.settings["categories"])

    def _summands(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        amounts = [*(self.counts["outcome"] == outcome for outcome in range(3)), self.counts["iou"]]
        return [(self.counts["category"], each) for each in amounts]

    def _averaged(self) -> NDArray[np.bool_]:
        return self.groups["All"]

    def _image_outcomes(self) -> dict[str, NDArray[np.int64]]:
        tp, fp, fn = (self._by_image(amounts) for _, amounts in self._summands()[:3])
        return {"n_gt": tp + fn, "tp": tp, "fp": fp, "fn": fn}

    @cached_property
    def classes(self) -> dict[str, NDArray[Any]]:
        """[K] columns: `isthing`, `pq`, `sq`, `rq`, `tp`, `fp`, `fn` and `iou_sum`. A class with no outcome has NaN."""
        categories = self.settings["categories"]
        (tp, fp, fn), iou_sum = self._totals[:3].astype(np.int64), self._totals[3]
        weight = tp + 0.5 * fp + 0.5 * fn
        return {
            "isthing": np.array([each["isthing"] for each in categories], np.bool_),
            "pq": ratio(iou_sum, weight),
            "sq": np.where(weight > 0, ratio(iou_sum, tp, 0.0), np.nan),
            "rq": ratio(tp, weight),
            "tp": tp,
            "fp": fp,
            "fn": fn,
            "iou_sum": iou_sum,
        }

    @cached_property
    def groups(self) -> dict[str, NDArray[np.bool_]]:
        """[K] for "All", "Things" and "Stuff": the classes that are averaged, which are those with any outcome."""
        occurs, is_thing = ~np.isnan(self.classes["rq"]), self.classes["isthing"]
        return dict(zip(_GROUPS, (occurs, occurs & is_thing, occurs & ~is_thing), strict=True))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """ "PQ", "SQ" and "RQ", and each with "_things" and "_stuff"."""
        metrics = {}
        for group, chosen in self.groups.items():
            for quality in _QUALITIES:
                figures = self.classes[quality.lower()][chosen].tolist()
                total = functools.reduce(operator.add, figures, 0.0)  # The built-in sum would compensate its rounding.
                metrics[quality + _GROUPS[group]] = total / len(figures) if figures else np.nan
        return metrics

    @cached_property
    def per_class(self) -> ArrowTable:
        """`classes` as an Arrow table, with each `category_id` and `category_name`. An undefined figure is null."""
        categories = self.settings["categories"]
        ids = id_array([each["id"] for each in categories])
        names = np.array([each["name"] for each in categories], object)
        return make_table({"category_id": ids, "category_name": names, **self.classes}, nan_is_null=True)

    def __repr__(self) -> str:
        lines = [f"{'Boundary' * self.settings['boundary']:<8}    PQ     SQ     RQ  classes"]
        for group, suffix in _GROUPS.items():
            figures = "  ".join(shown(self.metrics[quality + suffix]) for quality in _QUALITIES)
            lines.append(f"{group:<8} {figures}  {self.groups[group].sum():>7,}")
        return "\n".join(lines)


@pickling.public()
class PanopticEvaluator(MapEvaluator[PanopticSummary]):
    """Matches segments batch by batch, and gives their panoptic quality at any time.

    IoUs are added in the order in which the images were given, as panopticapi does on one worker.

    Args:
        categories: COCO's dicts of `id`, `isthing` and perhaps `name`; or a dict from each id to whether it is a thing.
        boundary: Boundary PQ: two segments' IoU is the smaller of their own and their rims'.
        dilation_ratio: The width of a rim, as a share of the image's diagonal.
        parity: "corrected" counts the ground truth's areas, and lets every crowd excuse a prediction. "strict" trusts
            a stated `area`, and takes only the last crowd of a category, as panopticapi does.
        device: As for `StreamingEvaluator`, like `budget`, `duplicates` and `checks`.
    """

    _summary_class = PanopticSummary

    def __init__(
        self,
        categories: Sequence[Mapping[str, Any]] | Mapping[Id, bool],
        *,
        boundary: bool = False,
        dilation_ratio: float = 0.02,
        parity: str = "corrected",
        device: Device = "auto",
        budget: MemoryBudget | None = None,
        duplicates: str = "error",
        checks: str = "immediate",
    ) -> None:
        check_choice("parity", parity, "corrected", "strict")
        if not isinstance(dilation_ratio, float | int | np.floating) or not 0 < dilation_ratio <= 1:
            raise InvalidConfig(f"{option('dilation_ratio')} is {dilation_ratio!r}; it must be above 0 and at most 1")
        settings = {
            "categories": _read_categories(categories),
            "boundary": bool(boundary),
            "dilation_ratio": float(dilation_ratio),
            "parity": parity,
        }
        self._set_up(settings, device, budget, duplicates, checks)

    def _task_on(self, backend: Backend) -> Panoptic:
        return Panoptic(backend, self._settings, self._duplicates == "first")

    @in_turn
    def update(
        self,
        predictions: Segments | Sequence[Any],
        targets: Segments | Sequence[Any],
        *,
        image_ids: ArrayLike | None = None,
    ) -> None:
        """Add a batch of images. After any error, Ctrl-C included, the evaluator has all of the batch or none of it.

        Args:
            predictions: `Segments`, or a list that `Segments.from_outputs` takes.
            targets: The ground truth, likewise.
            image_ids: An integer or a text for each image. Give them in every batch or in none.
        """
        sides = as_batch("predictions", predictions), as_batch("targets", targets)
        if self._settings["boundary"] and any(side.reading.fuses_stuff for side in sides):
            raise InvalidConfig("boundary PQ finds rims by id, so in place of fuse_stuff give each stuff class one id")
        self._add(*sides, image_ids)


def _read_categories(given: Any) -> tuple[dict[str, Any], ...]:
    listed = [{"id": id, "isthing": thing} for id, thing in given.items()] if isinstance(given, Mapping) else given
    try:
        categories = tuple(
            {
                "id": plain_id(each["id"]),
                "isthing": {0: False, 1: True}[each["isthing"]],
                "name": str(each.get("name", each["id"])),
            }
            for each in listed
        )
    except (AttributeError, LookupError, TypeError):
        raise InvalidConfig("each of the categories must have an id, and an isthing of 0 or 1") from None
    if not categories or len({each["id"] for each in categories}) < len(categories):
        raise InvalidConfig("there must be categories, and no two may have the same id")
    return categories

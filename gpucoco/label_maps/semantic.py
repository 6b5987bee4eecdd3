"""Semantic segmentation: each image's confusion counts, and the figures that follow from them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.atomic import cached_property
from gpucoco.backend import Backend, Device
from gpucoco.data.batches import ArrayLike, as_array
from gpucoco.data.frame import Frame
from gpucoco.data.reader import BatchReader
from gpucoco.errors import InvalidConfig, option, worded
from gpucoco.label_maps.analyses import MapAnalyses
from gpucoco.label_maps.evaluator import MapEvaluator, check_choice
from gpucoco.label_maps.maps import DeviceMaps, MapBatch, as_labels, as_logits, read_maps
from gpucoco.label_maps.pairs import Pairs, label_logits
from gpucoco.label_maps.summary import MapSummary, Terms, ratio, shown
from gpucoco.label_maps.task import MapTask
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.evaluator import in_turn
from gpucoco.state.partial.merge import HostTable
from gpucoco.state.store import ColumnTypes

MOST_CLASSES = 2**15 - 1  # The labels of logits are int16.
_FEWEST_SHIFTED = 4  # Fewer classes may be taken for their neighbours by chance.
FIGURES = "mIoU", "mAcc", "mDice", "fwIoU", "pAcc"
_MEANS = {"either": "in the ground truth or the predictions", "ground_truth": "in the ground truth"}


class Resizing(NamedTuple):
    """How a batch's logits become labels."""

    align_corners: bool
    threshold: float | None


class Semantic(MapTask):
    name = "semantic"
    columns: ClassVar[ColumnTypes] = dict.fromkeys(("target", "predicted", "pixels"), np.dtype(np.int32))

    def __init__(self, backend: Backend, settings: Mapping[str, Any], keep_first: bool) -> None:
        self._classes: int = settings["num_classes"]
        self._ignored: int | None = settings["ignore_label"]
        self._lowest = int(settings["reduce_zero_label"])  # The true label of class 0.
        super().__init__(backend, keep_first)

    def settings(self) -> dict[str, Any]:
        return {"num_classes": self._classes, "ignore_label": self._ignored, "reduce_zero_label": bool(self._lowest)}

    def limits(self) -> Mapping[str, tuple[float, float]]:
        return {"target": (0, self._classes), "predicted": (0, self._classes), "pixels": (1, np.inf)}

    def most_labels(self, side: MapBatch) -> int:
        return self._classes + 2

    def maps(self, predictions: BatchReader, targets: BatchReader) -> tuple[DeviceMaps, DeviceMaps]:
        batch: MapBatch = predictions.batch  # type: ignore[assignment]
        truth = read_maps(targets, as_labels, "labels [H, W]")
        if batch.reading is None:
            return read_maps(predictions, as_labels, "labels [H, W], or floating-point logits [K, h, w]"), truth
        logits = read_maps(predictions, as_logits, "floating-point logits [K, h, w], like the batch's first image")
        align_corners, threshold = batch.reading
        for slot in np.flatnonzero(logits.channels != (self._classes if threshold is None else 1))[:1].tolist():
            channels = logits.channels[slot]
            problem = f"its logits have {channels} channel(s), but num_classes is {self._classes}"
            if threshold is not None:
                problem = f"its logits have {channels} channels, but a threshold goes with one"
            elif channels == 1:
                problem += ". For two classes in one channel, give a threshold: 0 for logits, 0.5 for probabilities"
            raise batch.image_error(slot, problem)
        every_image = self.backend.zeros(predictions.slots, np.int32)  # A repeat is counted too, and then dropped.
        predictions.locate(every_image, np.maximum(truth.sizes, 1))
        threshold = -np.inf if threshold is None else threshold
        how = {"align_corners": align_corners, "threshold": threshold}
        labels = label_logits(self.backend, logits, predictions.placements(), truth.sizes, **how)
        return labels, truth

    def _is_ignored(self, target: NDArray[np.int64]) -> NDArray[np.bool_]:
        is_ignored: NDArray[np.bool_] = (target == 0) & bool(self._lowest)
        return is_ignored if self._ignored is None else is_ignored | (target == self._ignored)

    def check_labels(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> None:
        last = self._classes - 1
        is_ignored = self._is_ignored(pairs.target)
        is_bad = ~is_ignored & ((pairs.target < self._lowest) | (pairs.target > last + self._lowest))
        for row in np.flatnonzero(is_bad)[:1]:
            label = int(pairs.target[row])
            cause = f"Check {option('num_classes')}; or if that marks unlabelled pixels, pass "
            if label < 0 or label in (255, 65535):
                cause = "If it marks unlabelled pixels, pass "
            cause += option("ignore_label", label)
            if label == self._classes and not self._lowest:
                cause = f"If 0 marks unlabelled pixels, as in ADE20K, pass {option('reduce_zero_label', True)}. {cause}"
            elif label == 255 and self._classes <= 2:
                cause += f". If it marks the foreground, {worded('divide by 255', 'save the masks with 1 for it')}"
            problem = f"it has label {label}, but the classes are {self._lowest} to {last + self._lowest}. {cause}"
            raise targets.image_error(int(pairs.slot[row]), problem)
        is_bad = (pairs.predicted < 0) | (pairs.predicted > last)
        if self._ignored is not None:
            is_bad &= ~(is_ignored & (pairs.predicted == self._ignored))
        for row in np.flatnonzero(is_bad)[:1]:
            label = int(pairs.predicted[row])
            cause = f"Check {option('num_classes')}"
            if label == self._ignored:
                cause = "Only the ground truth can have a pixel ignored, so predict a class for each that it labels"
            elif label == self._classes:
                cause += ", and that predictions count from 0" + ", even where the ground truth does not" * self._lowest
            problem = f"it has label {label}, but the classes are 0 to {last}. {cause}"
            raise predictions.image_error(
                int(pairs.slot[row]), "its logits have a NaN" if predictions.reading else problem
            )

    def tally(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> HostTable:
        self.check_labels(pairs, predictions, targets)
        counted = pairs.where(~self._is_ignored(pairs.target))
        return counted._replace(target=counted.target - self._lowest)._asdict()


@pickling.public()
class SemanticSummary(MapSummary, MapAnalyses):
    """The result of a `SemanticEvaluator`. Printing it gives the figures, and says which classes the means cover.

    Its `counts` have a row for each pair of classes in each image: `image`, `target`, `predicted` and `pixels`.
    """

    _terms = Terms("mIoU", "IoU", "pixels", [1], ("wrong",), "wrong pixels")

    @property
    def _class_count(self) -> int:
        return int(self.settings["num_classes"])

    def _summands(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        target, predicted, pixels = (self.counts[name] for name in ("target", "predicted", "pixels"))
        return [(target, pixels * (target == predicted)), (target, pixels), (predicted, pixels)]

    def _averaged(self) -> NDArray[np.bool_]:
        return self.in_mean

    def _image_outcomes(self) -> dict[str, NDArray[np.int64]]:
        correct, pixels, _ = (self._by_image(amounts) for _, amounts in self._summands())
        return {"pixels": pixels, "correct": correct, "wrong": pixels - correct}

    def _class_names(self) -> NDArray[Any]:
        return np.array(self.settings["class_names"] or [*map(str, range(self._class_count))], object)

    def _where(self) -> str:
        return _MEANS[self.settings["mean_over"]]

    @cached_property
    def classes(self) -> dict[str, NDArray[Any]]:
        """[K] columns: `iou`, `accuracy`, `precision`, `dice`, and the pixels `correct`, `target` and `predicted`."""
        correct, target, predicted = self._totals.astype(np.int64)
        return {
            "iou": ratio(correct, target + predicted - correct),
            "accuracy": ratio(correct, target),
            "precision": ratio(correct, predicted),
            "dice": ratio(2 * correct, target + predicted),
            "correct": correct,
            "target": target,
            "predicted": predicted,
        }

    @cached_property
    def in_mean(self) -> NDArray[np.bool_]:
        """[K]: the classes that mIoU and mDice average. One whose true label is ignored is never among them."""
        is_in: NDArray[np.bool_] = self.classes["target"] > 0
        if self.settings["mean_over"] == "either":
            labels = np.arange(len(is_in)) + self.settings["reduce_zero_label"]
            is_in |= (self.classes["predicted"] > 0) & (labels != self.settings["ignore_label"])
        return is_in

    @cached_property
    def metrics(self) -> dict[str, float]:
        """ "mIoU", "mAcc" (over the ground truth's classes), "mDice", "fwIoU" and "pAcc" (the pixel accuracy)."""
        classes = self.classes
        is_true = classes["target"] > 0
        pixels = classes["target"].sum()

        def mean(name: str, chosen: NDArray[np.bool_]) -> Any:
            return ratio(np.where(chosen, classes[name], 0).sum(), chosen.sum())  # These are np.nanmean's bits.

        weighted = (classes["iou"][is_true] * (classes["target"][is_true] / pixels)).sum() if pixels else np.nan
        means = mean("iou", self.in_mean), mean("accuracy", is_true), mean("dice", self.in_mean)
        return dict(zip(FIGURES, map(float, (*means, weighted, ratio(classes["correct"].sum(), pixels))), strict=True))

    @cached_property
    def confusion(self) -> NDArray[np.int64]:
        """[K, K]: the pixels of each true class (a row) that were predicted as each class (a column)."""
        size = self.settings["num_classes"]
        cells = self.counts["target"].astype(np.int64) * size + self.counts["predicted"]
        return np.bincount(cells, self.counts["pixels"], size * size).astype(np.int64).reshape(size, size)

    @cached_property
    def per_class(self) -> ArrowTable:
        """`classes` as an Arrow table, with each `category_id` and `category_name`. An undefined figure is null."""
        ids, names = np.arange(self._class_count), self._class_names()
        return make_table({"category_id": ids, "category_name": names, **self.classes}, nan_is_null=True)

    def __repr__(self) -> str:
        lines = [f"{name:<5} = {shown(figure)}" for name, figure in self.metrics.items()]
        classes = f"{self.in_mean.sum():,} of {len(self.in_mean):,} classes that occur"
        scope = f"{len(self.image_ids):,} images. mIoU and mDice average the {classes}"
        return "\n".join([*lines, f"{scope} {self._where()}."])


@pickling.public()
class SemanticEvaluator(MapEvaluator[SemanticSummary]):
    """Counts the confusion of classes batch by batch, from label maps or from logits, and scores it at any time.

    Args:
        num_classes: K. The classes are 0 to K - 1.
        ignore_label: The ground truth's label for pixels that do not count, often 255.
        reduce_zero_label: The ground truth's 0 is ignored too, and its other labels are one above their class.
        mean_over: "either" averages the classes that occur on either side, and "ground_truth" those that occur there.
        class_names: K names, for the table of classes.
        device: As for `StreamingEvaluator`, like `budget`, `duplicates` and `checks`.
    """

    _summary_class = SemanticSummary

    def __init__(
        self,
        num_classes: int,
        *,
        ignore_label: int | None = None,
        reduce_zero_label: bool = False,
        mean_over: str = "either",
        class_names: Sequence[str] | None = None,
        device: Device = "auto",
        budget: MemoryBudget | None = None,
        duplicates: str = "error",
        checks: str = "immediate",
    ) -> None:
        if not isinstance(num_classes, int | np.integer) or not 0 < num_classes <= MOST_CLASSES:
            raise InvalidConfig(f"{option('num_classes')} is {num_classes!r}; it must be from 1 to {MOST_CLASSES:,}")
        if not isinstance(ignore_label, int | np.integer | None):
            raise InvalidConfig(f"ignore_label is {ignore_label!r}; it must be an integer or None")
        if class_names is not None and (isinstance(class_names, str | Mapping) or len(class_names) != num_classes):
            raise InvalidConfig(f"{option('class_names')} must be a list of {num_classes:,} names, one for each class")
        check_choice("mean_over", mean_over, *_MEANS)
        settings = {
            "num_classes": operator.index(num_classes),
            "ignore_label": None if ignore_label is None else operator.index(ignore_label),
            "reduce_zero_label": bool(reduce_zero_label),
            "mean_over": mean_over,
            "class_names": None if class_names is None else tuple(map(str, class_names)),
        }
        self._set_up(settings, device, budget, duplicates, checks)

    def _task_on(self, backend: Backend) -> Semantic:
        return Semantic(backend, self._settings, self._duplicates == "first")

    def _likely_mistakes(self, summary: SemanticSummary) -> Iterable[tuple[str, str]]:
        target, predicted, pixels = (summary.counts[name] for name in ("target", "predicted", "pixels"))
        true = np.bincount(target, pixels)
        reduces = self._settings["reduce_zero_label"]
        for shift, side in ((-1, "below"), (1, "above")):
            shifted = np.count_nonzero(2 * np.bincount(target, pixels * (predicted - target == shift)) > true)
            if shifted >= _FEWEST_SHIFTED and 2 * shifted > np.count_nonzero(true):
                remedy = "Check that both sides number their classes alike"
                if reduces == (shift > 0):
                    asked = option("reduce_zero_label", True)
                    remedy += (
                        f", and whether {asked} is right" if reduces else f". For ADE20K and the like, pass {asked}"
                    )
                yield "labels", f"{shifted:,} classes are mostly predicted as the class {side} their own. {remedy}"

    @in_turn
    def update(
        self,
        predictions: ArrayLike,
        targets: ArrayLike,
        *,
        image_ids: ArrayLike | None = None,
        frame: Frame | None = None,
        align_corners: bool = False,
        threshold: float | None = None,
    ) -> None:
        """Add a batch of images. After any error, Ctrl-C included, the evaluator has all of the batch or none of it.

        Args:
            predictions: Labels like the targets; or floating-point logits [B, K, h, w] of any size, or a list of
                [K, h, w]. Logits are resized bilinearly to their target, and the first of the best classes wins.
            targets: Labels [B, H, W] or [B, 1, H, W] of any dtype and strides, or a list of images of any sizes.
            image_ids: An integer or a text for each image. Give them in every batch or in none.
            frame: The `Frame` in which each image lay in the input that the logits cover.
            align_corners: As in torch's `interpolate`.
            threshold: For two classes in one channel of logits: a pixel above it is of class 1.
        """
        batch = MapBatch.of("predictions", predictions, frame=frame)
        first = next(iter(batch.parts), np.empty(0))
        dtype = str(as_array(first, "predictions").dtype)
        if len(first.shape) == 3 + (first is batch.masks) and "float" in dtype:
            batch.reading = Resizing(bool(align_corners), None if threshold is None else float(threshold))
        elif batch.parts and (frame is not None or threshold is not None):
            raise batch.error(
                "a frame and a threshold go with floating-point logits [B, K, h, w], but these are labels"
            )
        if batch.reading and threshold is None and self._settings["num_classes"] == 1:
            raise InvalidConfig("one channel of logits tells two classes apart; give num_classes=2 and a threshold")
        if threshold is not None and (self._settings["num_classes"] != 2 or np.isnan(threshold)):
            raise InvalidConfig("a threshold must be a number, and goes with num_classes=2")
        self._add(batch, MapBatch.of("targets", targets), image_ids)

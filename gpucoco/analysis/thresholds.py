"""A score threshold for each class: choosing them, and their file."""

from __future__ import annotations

import os
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis import outcomes
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.operating_points import Sweep, best_columns, checked_rate, point_columns, precise_cuts
from gpucoco.data.encoding import to_json
from gpucoco.errors import InvalidConfig, option
from gpucoco.instances.match import Matches
from gpucoco.io import sources
from gpucoco.io.output import replacing
from gpucoco.profiling import stage
from gpucoco.showing import Tabulated


class Thresholds(dict[str, float | None], Tabulated):
    """Each class's score threshold by its name, to give as `min_score`. None keeps no detection of the class.

    Attributes:
        iou: The IoU threshold of the matches.
        rule: What was asked of each class, in words.
        per_class: Each class's operating point there, and whether the rule is `met`.
    """

    iou: float
    rule: str
    per_class: ArrowTable
    _similarity = "IoU"

    def as_json(self) -> dict[str, Any]:
        """What `save` writes."""
        return {"rule": self.rule, "iou": self.iou, "min_scores": dict(self), "per_class": self.per_class.to_pylist()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write them to `path` as JSON. The thresholds keep all their digits."""
        with replacing(path) as file:
            file.write(msgspec.json.format(to_json(self.as_json())) + b"\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> dict[str, float | None]:
        """The `min_scores` of the file at `path`, to give as `min_score`."""
        with sources.opened(path, "thresholds") as (content, name):
            document = content.document() if content.opening == b"{" else {}
        try:
            return msgspec.convert(document.get("min_scores"), dict[str, float | None])
        except msgspec.ValidationError as error:
            raise InvalidConfig(f'{name}: {error}; thresholds are like {{"min_scores": {{"cat": 0.5}}}}') from None


def _recalling_cuts(sweep: Sweep, gt_counts: NDArray[np.int64], min_recall: float) -> NDArray[np.int64]:
    """[K]: the cut just after the true positive that reaches the recall, or else after the last; -1 without any."""
    tp_before = sweep.read(sweep.tp_before, np.arange(len(sweep.score) + 1))
    earlier, found = tp_before[sweep.bounds[:-1]], np.diff(tp_before[sweep.bounds])
    needed = np.floor(min_recall * gt_counts)
    needed += outcomes.ratio(needed, gt_counts) < min_recall  # The quotient decides, as it does in a gate.
    return np.where(found > 0, np.searchsorted(tp_before, earlier + needed.clip(1, found)), -1)


@stage("operating points")
def choose_thresholds(
    matches: Matches, iou: float | None, min_precision: float | None, min_recall: float | None
) -> Thresholds:
    if min_precision is not None and min_recall is not None:
        raise InvalidConfig(f"a threshold is chosen by {option('min_precision')} or {option('min_recall')}, not both")
    chosen = Thresholds()
    criterion = outcomes.criterion_at(matches.spec, iou)
    gt_counts = outcomes.count_objects(matches, "category")
    overall = Sweep.overall(matches, criterion)
    sweep = overall.by_class()
    fallback = best_columns(overall, gt_counts.sum(keepdims=True))["threshold"].item()
    if min_precision is not None:
        rate, least, fallback = "precision", checked_rate("min_precision", min_precision), np.nan
        cuts = precise_cuts(sweep, least)
    elif min_recall is not None:
        rate, least = "recall", checked_rate("min_recall", min_recall)
        cuts = _recalling_cuts(sweep, gt_counts, least)
    else:
        rate, least, cuts = "f1", 0, sweep.best_cuts(gt_counts)
    scores = np.full(len(cuts), fallback)
    scores[cuts >= 0] = sweep.read(sweep.score, cuts[cuts >= 0] - 1) + 0.0
    columns = point_columns(sweep, gt_counts, scores[:, None], sweep.own_cuts(scores))
    classes = outcomes.classes_of(matches)
    chosen.update(zip(classes.labels(), np.where(np.isnan(scores), np.array(None), scores).tolist(), strict=True))
    chosen.iou = outcomes.iou_of(matches.spec, criterion)
    chosen._similarity = matches.spec.geometry.similarity_name
    chosen.rule = "best F1" if rate == "f1" else f"{rate} of at least {least:g}"
    met = (cuts >= 0) & (columns[rate] >= least)
    chosen.per_class = make_table(classes.columns() | columns | {"met": met}, nan_is_null=True)
    return chosen

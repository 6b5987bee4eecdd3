"""The analyses as methods, of an evaluator and of the cells copied from one. docs/analysis.md defines them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gpucoco.analysis.calibration import Calibration, calibrate
from gpucoco.analysis.errors import ConfusionMatrix, ErrorTypes, count_confusions, weigh_errors
from gpucoco.analysis.operating_points import OperatingPoints, find_operating_points
from gpucoco.analysis.slices import summarize_slices
from gpucoco.data.ids import Id
from gpucoco.stages.match import ImageIds, Matches
from gpucoco.stages.summarize import Summary


class Analyses(ABC):
    """Each takes `image_ids` as `snapshot` does. `iou` is one of the thresholds: by default 0.5, or else the first."""

    @abstractmethod
    def matches(self, image_ids: ImageIds = None) -> AbstractContextManager[Matches]:
        """The stored matches, with their device active."""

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
        """ECE, MCE and the reliability table of the scores from `min_score` up. `binning` may be "equal_width"."""
        with self.matches(image_ids) as matches:
            return calibrate(matches, iou, n_bins, binning, min_score, per_class)

    def operating_points(
        self, *, iou: float | None = None, thresholds: Sequence[float] | None = None, image_ids: ImageIds = None
    ) -> OperatingPoints:
        """Precision, recall and F1 at score thresholds (default: 101 even steps), and at the best one."""
        with self.matches(image_ids) as matches:
            return find_operating_points(matches, iou, thresholds)

    def slice_by(self, slices: str | Mapping[Any, Iterable[Id]], *, image_ids: ImageIds = None) -> dict[Any, Summary]:
        """A summary for each of {name: image ids}, or for each value of a field of the dataset's images."""
        with self.matches(image_ids) as matches:
            return summarize_slices(matches, slices)

    def error_types(self, *, image_ids: ImageIds = None) -> ErrorTypes:
        """TIDE's six types of error, and the AP that each costs. Needs `Params(error_analysis=True)`."""
        with self.matches(image_ids) as matches:
            return weigh_errors(matches)

    def confusion_matrix(self, *, min_score: float | None = None, image_ids: ImageIds = None) -> ConfusionMatrix:
        """What each class's GTs were detected as. Needs `Params(error_analysis=True)`."""
        with self.matches(image_ids) as matches:
            return count_confusions(matches, min_score)

    def write_report(
        self, path: str | os.PathLike[str], *, title: str | None = None, image_ids: ImageIds = None
    ) -> None:
        """Write one self-contained HTML page about this evaluation. Needs matplotlib."""
        from gpucoco.analysis.report import write_report

        with self.matches(image_ids) as matches:
            write_report(matches, path, title)

"""One batch's pairs of labels, for the drop-ins, which keep their package's own state and rules."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpucoco.atomic import cached_property
from gpucoco.backend import Backend
from gpucoco.data.batches import ArrayLike
from gpucoco.label_maps.maps import MapBatch
from gpucoco.label_maps.pairs import Pairs
from gpucoco.label_maps.semantic import Semantic, SemanticEvaluator, SemanticSummary
from gpucoco.state.partial.merge import HostTable


class _AnyLabels(Semantic):
    name = "label pairs"

    def tally(self, pairs: Pairs, predictions: MapBatch, targets: MapBatch) -> HostTable:
        return pairs._asdict()


class _Counter(SemanticEvaluator):
    def _task_on(self, backend: Backend) -> Semantic:
        return _AnyLabels(backend, self._settings, keep_first=False)

    def _likely_mistakes(self, summary: SemanticSummary) -> tuple[()]:
        return ()


class CountsPairs:
    """For a class that counts batch after batch. It is warned once if its arrays are out of the kernels' reach."""

    @cached_property
    def _warnings_given(self) -> set[str]:
        return set()

    def _count_pairs(self, predictions: ArrayLike, targets: ArrayLike) -> Pairs:
        """Takes what `SemanticEvaluator.update` does, but neither ignores nor refuses a label.

        Logits must be one array [B, K, h, w], and one channel means class 1 above 0. Near a NaN, the label is -1.
        """
        shape: Sequence[int] = getattr(predictions, "shape", ())
        channels = shape[1] if len(shape) == 4 else 2
        counter = _Counter(max(channels, 2))
        counter._warn_once.given = self._warnings_given
        counter.update(predictions, targets, threshold=0.0 if channels == 1 else None)
        counts = counter.snapshot().counts
        return Pairs(*(counts[name].astype(np.int64) for name in ("image", "target", "predicted", "pixels")))

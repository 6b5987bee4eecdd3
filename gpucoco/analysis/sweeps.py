"""The true and false positives of one criterion in order of score, and their counts above any threshold."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import judged_rows, select
from gpucoco.backend import Array, index_key, score_key
from gpucoco.instances.match import Matches


class Sweep:
    """Stored rows by segment and descending score. The segments are the classes, or one holds all."""

    def __init__(self, matches: Matches, rows: Array, score: Array, is_tp: Array, starts: Array) -> None:
        backend = self._backend = matches.backend
        self._matches = matches
        self._rows = rows
        self._is_tp = is_tp
        self.score = score
        self.segments = len(starts) - 1
        self.bounds = backend.download(starts).astype(np.int64)  # [segments + 1]
        self.tp_before = backend.offsets(is_tp)
        self._struct = backend.pack(
            "Sweep", segments=self.segments, starts=starts, score=score, tp_before=self.tp_before
        )

    @classmethod
    def overall(cls, matches: Matches, criterion: int, min_score: float | None = None) -> Sweep:
        """The true and false positives of all classes, in one segment."""
        backend = matches.backend
        scores = matches.detections["score"]
        flags = {name: backend.empty(len(scores), np.uint8) for name in ("is_sample", "is_tp")}
        judged = judged_rows(matches, min_score=min_score)
        backend.launch("flag_samples", len(scores), rows=judged, grid=matches.grid, criterion=criterion, **flags)
        rows = select(backend, flags["is_sample"]).places
        score = backend.take(scores, rows)
        order = backend.order([score_key(score, matches.wide_scores)], len(rows))
        rows = backend.take(rows, order)
        starts = backend.upload(np.array([0, len(rows)], np.int32))
        return cls(matches, rows, backend.take(score, order), backend.take(flags["is_tp"], rows), starts)

    def by_class(self) -> Sweep:
        """The same samples, with a segment for each class."""
        backend = self._backend
        matches = self._matches
        if not matches.spec.params.use_cats:
            return self
        classes = len(matches.categories)
        key = index_key(backend.take(matches.detections["category"], self._rows), classes)
        order = backend.order([key], len(self._rows))
        rows, score, is_tp = (backend.take(column, order) for column in (self._rows, self.score, self._is_tp))
        return Sweep(matches, rows, score, is_tp, backend.segment_starts(key, order, classes))

    def read(self, column: Array, positions: NDArray[Any]) -> NDArray[Any]:
        """`column[positions]`, on the host."""
        backend = self._backend
        taken = backend.take(column, backend.upload(positions.astype(np.int32).ravel()))
        return backend.download(taken).reshape(positions.shape)

    def cuts(self, thresholds: NDArray[np.float64]) -> NDArray[np.int64]:
        """[segments, thresholds]: where the samples with at least that score end. They begin at `bounds`."""
        backend = self._backend
        count = len(thresholds)
        cuts = backend.empty((self.segments, count), np.int32)
        given = backend.upload(thresholds)
        items = self.segments * count
        backend.launch("find_cuts", items, sweep=self._struct, thresholds=given, count=count, cuts=cuts, cost=16)
        return backend.download(cuts).astype(np.int64)

    def best_cuts(self, gt_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """[segments]: the cut with the greatest F1, or -1 without a true positive."""
        backend = self._backend
        counts = backend.upload(gt_counts)
        best = backend.zeros(self.segments, np.uint64)
        cuts = backend.upload(np.full(self.segments, -1, np.int64).view(np.uint64))
        backend.launch("find_best_f1", len(self.score), sweep=self._struct, gt_counts=counts, best=best)
        backend.launch("find_best_cut", len(self.score), sweep=self._struct, gt_counts=counts, best=best, cuts=cuts)
        return backend.download(cuts).view(np.int64)

    def score_sums(self, cuts: NDArray[np.int64]) -> NDArray[np.float64]:
        """The sum of the scores between neighbouring cuts. The scores must lie from 0 to 1."""
        backend = self._backend
        digits = {name: backend.empty(len(self.score), np.uint32) for name in ("high", "low")}
        backend.launch("split_scores", len(self.score), score=self.score, **digits)
        high, low = (np.abs(np.diff(self.read(backend.offsets(digit), cuts))) for digit in digits.values())
        sums: NDArray[np.float64] = high * 2.0**-31 + low * 2.0**-62
        return sums

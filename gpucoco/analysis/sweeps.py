"""The true and false positives of one lane in order of score, and their counts above any threshold."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import judged_rows, select
from gpucoco.backend import Array, index_key, score_key
from gpucoco.stages.match import Matches


class Sweep:
    """Stored rows by segment and descending score. The segments are the classes, or one holds all."""

    def __init__(self, matches: Matches, rows: Array, score: Array, found: Array, starts: Array) -> None:
        self._matches, self._backend, self._rows, self._found = matches, matches.backend, rows, found
        self.score, self._starts, self.segments = score, starts, len(starts) - 1
        self.bounds = self._backend.download(starts).astype(np.int64)  # [segments + 1]
        self.found_before = self._backend.offsets(found)

    @classmethod
    def overall(cls, matches: Matches, lane: int, min_score: float | None = None) -> Sweep:
        backend, scores = matches.backend, matches.detections["score"]
        counted, found = (backend.empty(len(scores), np.uint8) for _ in range(2))
        judged = judged_rows(matches, min_score=min_score)
        backend.launch("flag_samples", len(scores), judged, matches.grid, lane, counted, found)
        rows = select(backend, counted).places
        score = backend.take(scores, rows)
        order = backend.order([score_key(score, matches.wide_scores)], len(rows))
        rows, starts = backend.take(rows, order), backend.upload(np.array([0, len(rows)], np.int32))
        return cls(matches, rows, backend.take(score, order), backend.take(found, rows), starts)

    def by_class(self) -> Sweep:
        backend, matches = self._backend, self._matches
        if not matches.config.params.use_cats:
            return self
        classes = len(matches.categories)
        key = index_key(backend.take(matches.detections["category"], self._rows), classes)
        order = backend.order([key], len(self._rows))
        rows, score, found = (backend.take(column, order) for column in (self._rows, self.score, self._found))
        return Sweep(matches, rows, score, found, backend.segment_starts(key, order, classes))

    @property
    def _struct(self) -> tuple[Any, ...]:
        """`struct Sweep` of sweeps.cu."""
        return self.segments, self._starts, self.score, self.found_before

    def read(self, column: Array, places: NDArray[Any]) -> NDArray[Any]:
        backend = self._backend
        taken = backend.take(column, backend.upload(places.astype(np.int32).ravel()))
        return backend.download(taken).reshape(places.shape)

    def cuts(self, thresholds: NDArray[np.float64]) -> NDArray[np.int64]:
        """[segments, thresholds]: where the samples with at least that score end. They begin at `bounds`."""
        backend = self._backend
        cuts = backend.empty((self.segments, len(thresholds)), np.int32)
        items = self.segments * len(thresholds)
        backend.launch("find_cuts", items, self._struct, backend.upload(thresholds), len(thresholds), cuts, cost=16)
        return backend.download(cuts).astype(np.int64)

    def best_cuts(self, objects: NDArray[np.int64]) -> NDArray[np.int64]:
        """[segments]: the cut with the greatest F1, or -1 without a true positive."""
        backend, count = self._backend, len(self.score)
        arguments = self._struct, backend.upload(objects), backend.zeros(self.segments, np.uint64)
        cuts = backend.upload(np.full(self.segments, -1, np.int64).view(np.uint64))
        backend.launch("find_best_f1", count, *arguments)
        backend.launch("find_best_cut", count, *arguments, cuts)
        return backend.download(cuts).view(np.int64)

    def score_sums(self, cuts: NDArray[np.int64]) -> NDArray[np.float64]:
        """The sum of the scores between neighbouring cuts. The scores must lie from 0 to 1."""
        backend, count = self._backend, len(self.score)
        digits = [backend.empty(count, np.uint32) for _ in range(2)]
        backend.launch("split_scores", count, self.score, *digits)
        high, low = (np.abs(np.diff(self.read(backend.offsets(digit), cuts))) for digit in digits)
        sums: NDArray[np.float64] = high * 2.0**-31 + low * 2.0**-62
        return sums

"""The one sort of the stored matches that serves every area range, threshold and cap."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, index_key, score_key
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.params import sorted_caps
from gpucoco.pipeline.matches import Matches
from gpucoco.profiling import stage

MOST_RESULT_ENTRIES = 2**30  # of `precision`: 8 GiB


class Ranking:
    """The detections by category, descending score, image and rank. Any number of `Curves` can share it."""

    @stage("accumulate")
    def __init__(
        self, matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
    ) -> None:
        self.matches = matches
        backend, params, rows = matches.backend, matches.plan.params, matches.tables["detections"]
        self.caps = params.caps if max_dets is None else self._lower_caps(max_dets)
        self.category_ids, category_axis = self._category_axis(category_ids)
        self.category_axis = backend.upload(category_axis)
        categories, count = len(self.category_ids), len(rows["image"])
        entries = matches.grid.lanes * len(params.recall_thresholds) * categories * len(self.caps)
        if entries > MOST_RESULT_ENTRIES:
            raise InvalidConfig(f"the grid has {entries:,} entries, over the limit of {MOST_RESULT_ENTRIES:,}")

        segment, tag = backend.empty(count, np.int32), backend.empty(count, np.uint32)
        cell_caps = [MOST_ROWS] if matches.plan.lvis else self.caps  # LVIS' cap is per image, and already applied
        caps = backend.upload(np.array(cell_caps, np.int64))
        backend.launch(
            "tag_rows", count, matches.stored, matches.grid, caps, len(caps), self.category_axis, segment, tag
        )
        # Within an image the store is in rank order, and the sort is stable.
        by_segment = index_key(segment, categories)
        keys = [
            by_segment,
            score_key(rows["score"], matches.wide_scores),
            index_key(rows["image"], len(matches.images)),
        ]
        self.order = backend.order(keys, count)
        self.starts = backend.segment_starts(by_segment, self.order, categories)  # [K + 1]; unscored rows follow
        self.tag = backend.take(tag, self.order)

    def _lower_caps(self, max_dets: Iterable[int]) -> tuple[int, ...]:
        caps, plan = sorted_caps(max_dets), self.matches.plan
        if caps[-1] > plan.params.caps[-1] or (plan.lvis and caps != plan.params.caps):
            raise InvalidConfig(
                f"max_dets={list(caps)} needs new matching, since this evaluator matched with {list(plan.params.caps)}"
            )
        return caps

    def _category_axis(self, wanted: Iterable[Id] | None) -> tuple[tuple[Id, ...], NDArray[np.int32]]:
        """The ids along the results' K axis, and each stored category's place on it."""
        stored = self.matches.categories
        axis = np.arange(len(stored) + 1, dtype=np.int32)
        axis[-1] = -1  # for those that LVIS sets aside
        if not self.matches.plan.params.use_cats:
            if wanted is not None:
                raise InvalidConfig("without use_cats, selecting categories needs new matching: pass them in Params")
            axis[:-1] = 0
            return (-1,), axis
        if wanted is None:
            return stored.values, axis
        places, axis[:] = self.matches.positions("category_ids", wanted), -1
        axis[places] = np.arange(len(places))
        return tuple(stored.array[places].tolist()), axis

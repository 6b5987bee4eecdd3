"""The recall and precision of a ranking, on some or all of its images."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend
from gpucoco.instances.accumulate import Ranking, Tracer, list_hits
from gpucoco.instances.ap_rules import ap_terms, at_best_f1, score_curves
from gpucoco.profiling import stage

Floats = NDArray[np.float64]


def _count_ground_truth(ranking: Ranking, image_weight: Array | None) -> Array:
    """uint32 [K, A]: the GTs that are not ignored."""
    matches = ranking.matches
    columns = {name: matches.ground_truth[name] for name in ("image", "category", "size")}
    counts = matches.backend.zeros((len(ranking.category_ids), matches.grid.area_count), np.uint32)
    matches.backend.launch(
        "count_ground_truth",
        len(columns["size"]),
        **columns,
        image_weight=image_weight,
        category_axis=ranking.axes.for_tags["category_axis"],
        grid=matches.grid,
        counts=counts,
        cost=0,  # Several CPU threads would fight over the common categories' counters.
    )
    return counts


class Curves:
    """The curves of a ranking, on the images whose `image_weight` (uint32 [I]) is not 0; by default on all.

    Making it waits for nothing. Its first result does, and from then on it keeps only the hits, and not the store.
    """

    @stage("accumulate")
    def __init__(
        self,
        ranking: Ranking,
        image_weight: Array | None = None,
        *,
        with_subsets: bool = True,
        with_further: bool = True,
    ) -> None:
        matches = ranking.matches
        subsets = matches.subset_weights(image_weight) if with_subsets else {}
        self.of_subsets = {name: Curves(ranking, weights, with_subsets=False) for name, weights in subsets.items()}
        self.backend = matches.backend
        self.axes = ranking.axes
        self.caps = ranking.caps
        self.category_ids = ranking.category_ids
        self._areas = matches.grid.area_count
        count = functools.partial(_count_ground_truth, ranking, image_weight)
        sizes = matches.ground_truth["size"]
        self._gt_counts = (
            count()
            if image_weight is not None
            else matches.spec.shared(self.backend, "gt counts", count, sizes, self.axes)
        )
        self._spec = matches.spec
        has_further = with_further and matches.spec.protocol.figures == "best f1"
        self.further = (
            at_best_f1(self.backend, score_curves(ranking, image_weight, self._gt_counts)) if has_further else {}
        )
        self._source: tuple[Ranking, Array | None] | None = ranking, image_weight
        # Few GTs are matched by more than two detections over all the criteria, and few detections match crowds.
        self._find_hits(min(len(ranking.order), 2 * len(sizes) + len(ranking.order) // 16 + 1024))

    def _find_hits(self, capacity: int) -> None:
        assert self._source is not None
        hits, _, arrays = list_hits(*self._source, capacity)
        columns = self.backend.pack(
            "CurveSet", count=self._areas * len(self.caps), gt_counts=self._gt_counts, ahead=arrays["ahead"], scope=0
        )
        self.tracer = Tracer(self.backend, hits, columns, self.axes.points)
        self._total = arrays["total"]

    def compute(self, queue: Callable[[Tracer], list[Array]]) -> list[NDArray[Any]]:
        """Downloads the arrays that `queue` makes of the curves, in one wait unless the hits outran the guess."""
        with self.backend.active():
            total, *results = self.backend.download_all([self._total, *queue(self.tracer)])
            self.hit_count = int(total[0])
            if self.hit_count > len(self.tracer.hits.score):
                self._find_hits(self.hit_count)
                return self.compute(queue)
        self._source = None
        return results

    def shaped(self, values: Floats) -> Floats:
        """Splits the last axis, of scopes, into area ranges and caps."""
        return values.reshape(*values.shape[:-1], self._areas, len(self.caps))

    @cached_property
    def gt_counts(self) -> NDArray[np.uint32]:
        """[K, A]: the GTs that are not ignored."""
        return self.compute(lambda _: [self._gt_counts])[0]

    @cached_property
    def recall(self) -> Floats:
        """[T, K, A, M]"""
        return self.shaped(self.compute(lambda tracer: [tracer.recall])[0])

    def columns_of_cap(self, cap: int) -> range:
        return range(cap % len(self.caps), self._areas * len(self.caps), len(self.caps))

    def precision(self) -> list[Floats]:
        """At the largest cap, for each area range: [T, R, its categories that have GTs]."""
        return self._by_area(lambda tracer: [tracer.trace(self.columns_of_cap(-1))["precision"]])

    def ap_terms(self) -> list[Floats]:
        """Like `precision`, with the values whose mean is the protocol's AP along the second axis."""
        return self._by_area(lambda tracer: [ap_terms(self._spec, tracer, self.columns_of_cap(-1))])

    def class_figures(self) -> dict[str, Floats]:
        """The protocol's further figures of each class."""
        downloaded = self.compute(lambda _: [*self.further.values()]) if self.further else []
        return dict(zip(self.further, downloaded, strict=True))

    def _by_area(self, queue: Callable[[Tracer], list[Array]]) -> list[Floats]:
        (traced,) = self.compute(queue)
        return [traced[..., area].compress(self.gt_counts[:, area] > 0, axis=-1) for area in range(self._areas)]

    def full_arrays(self) -> list[Floats]:
        """Precision and scores as the reference has them: [T, R, K, A, M], with -1 where there are no GTs."""
        every_column = range(self._areas * len(self.caps))
        return [
            *map(self.shaped, self.compute(lambda tracer: [*tracer.trace(every_column, with_scores=True).values()]))
        ]

    def moved_to(self, backend: Backend) -> Curves:
        """A copy on another device. Only the part of each array that holds hits is moved."""
        self.compute(lambda _: [])
        hits = self.tracer.hits.members
        count = self.hit_count
        planes = hits["planes"] | {"words": hits["planes"]["words"][: -(-count // 64)]}
        trimmed = {
            "hits": self.backend.pack("Hits", **hits | {"planes": planes, "score": hits["score"][:count]}),
            "columns": self.backend.pack(
                "CurveSet", **self.tracer.columns.members | {"ahead": self.tracer.columns.ahead[:count]}
            ),
        }
        moved = copy.copy(self)
        moved.tracer = copy.copy(self.tracer)
        vars(moved.tracer).update(backend.adopt(vars(self.tracer) | trimmed, self.backend), backend=backend)
        moved.backend = backend
        moved.of_subsets = {}
        moved.further = {}
        moved.axes = self.axes._replace(for_tags={}, points=moved.tracer.points)
        moved._gt_counts = moved.tracer.columns.gt_counts
        moved._total = backend.upload(np.array([count]))
        return moved

"""The rules that turn curves into figures, and the result of an evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.atomic import cached_property
from gpucoco.backend import Array, backend_for
from gpucoco.backend.source import struct
from gpucoco.data.ids import Id
from gpucoco.instances.accumulate import Ranking, Tracer
from gpucoco.instances.ap_rules import ap_terms
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import list_figures, place_of
from gpucoco.instances.match import Matches
from gpucoco.params import Params
from gpucoco.profiling import stage
from gpucoco.protocols import PROTOCOLS, Figure
from gpucoco.showing import Shown
from gpucoco.spec import Spec

# np.mean adds this many terms pairwise, and then such blocks one after another.
_SUM_BLOCK = 8192 if np.lib.NumpyVersion(np.__version__) < "2.3.0" else 2**40


def mean_or_undefined(values: NDArray[np.float64]) -> float:
    """np.mean's own sum, whose pairwise order decides the last bit; so give it the reference's values in its order."""
    return float(np.add.reduce(values.ravel())) / values.size if values.size else -1.0


class MeanTable:
    """Says which values make each figure, for the kernels of summary.cu. It is constant, and can be kept.

    Without `weighted`, the curves' columns are the scopes, and precision is traced for the columns `traced`. With it,
    the figures all have one scope, and the columns are its weightings.
    """

    def __init__(self, spec: Spec, curves: Curves, figures: Sequence[Figure], *, weighted: bool = False) -> None:
        caps = curves.caps
        points = len(spec.params.recall_thresholds) if spec.protocol.ap_rule == "points" else 1
        places = [place_of(figure, spec, caps, curves.category_ids) for figure in figures]
        traced_caps = {
            place.cap for figure, place in zip(figures, places, strict=True) if place and figure.kind == "AP"
        }
        scopes = range(len(spec.params.areas) * len(caps))
        self.traced = curves.columns_of_cap(*traced_caps) if len(traced_caps) == 1 else scopes if traced_caps else None
        self._count = len(figures)
        self._leaves = 0
        self._most_categories = 0
        lists = [np.empty(0, np.intp)]
        listed = 0
        means = []
        for figure, place in zip(figures, places, strict=True):
            rows = categories = lists[0]
            scope = column = 0
            if place:
                rows = np.arange(len(spec.params.iou_thresholds))[place.thresholds]
                every_category = np.arange(len(curves.category_ids))
                categories = every_category if place.categories is None else every_category[place.categories]
                categories = categories.repeat(caps.count(figure.cap))  # The reference takes a repeated cap each time.
                scope = column = 0 if weighted else place.area * len(caps) + place.cap
                if figure.kind == "AP":
                    rows = np.add.outer(rows * points, np.arange(points)).ravel()
                    column = 0 if weighted else (self.traced or scopes).index(scope)
            blocks, depth = _tree_shape(len(rows) * len(categories))
            mean = {
                "of_recall": figure.kind == "AR",
                "column": column,
                "recall_column": scope,
                "first_row": listed,
                "rows": len(rows),
                "first_category": listed + len(rows),
                "categories": len(categories),
                "first_leaf": self._leaves,
                "blocks": blocks,
                "depth": depth,
            }
            means.append([mean[field.name] for field in struct("Mean")])
            lists += rows, categories
            listed += len(rows) + len(categories)
            self._leaves += blocks << depth
            self._most_categories = max(self._most_categories, len(categories))
        self._each, self._lists = curves.backend.upload_all(
            [np.array(means, np.int64), np.concatenate(lists).astype(np.int32)]
        )

    def means(self, tracer: Tracer, precision: Array | None, weightings: int = 1) -> Array:
        """float64 [figures, weightings]. Categories without GTs are left out, and a figure with none is NaN."""
        backend = tracer.backend
        means = backend.pack(
            "Means",
            count=self._count,
            each=self._each,
            lists=self._lists,
            block_terms=_SUM_BLOCK,
            weightings=weightings,
            categories=tracer.categories,
            recall=tracer.recall,
            recall_columns=tracer.recall.shape[-1],
            precision=precision,
            precision_columns=0 if precision is None else precision.shape[-1],
            most_categories=self._most_categories,
            defined=backend.empty((self._count, weightings, 1 + self._most_categories), np.int32),
            leaves=backend.empty((self._leaves, weightings), np.float64),
        )
        results = backend.empty((self._count, weightings), np.float64)
        items = self._count * weightings
        backend.launch("list_defined", items, means=means, cost=1 + self._most_categories // 4)
        leaves = self._leaves * weightings
        backend.launch("sum_few_leaves" if leaves <= backend.few_items else "sum_leaves", leaves, means=means, cost=16)
        backend.launch("join_leaves", items, means=means, results=results, cost=1 + self._leaves // self._count)
        return results


def _tree_shape(terms: int) -> tuple[int, int]:
    """How many blocks np.mean cuts at most so many terms into, and how often it halves a block."""
    part = min(terms, _SUM_BLOCK)
    depth = 0
    while part > 128:
        part = part // 2 + 8  # The larger half has no more terms than this.
        depth += 1
    return max(1, -(-terms // _SUM_BLOCK)), depth


def _plan_summary(spec: Spec, curves: Curves) -> tuple[list[Figure], list[Figure], MeanTable]:
    stats, further = list_figures(spec.params, curves.caps, spec.strict)
    return stats, [*stats, *further], MeanTable(spec, curves, [*stats, *further])


def _take_figures(
    spec: Spec, curves: Curves, figures: list[Figure], table: MeanTable
) -> tuple[dict[Figure, float], NDArray[np.float64]]:
    """The value of each figure of the table, and the curves' recall, in one wait."""

    def queue(tracer: Tracer) -> list[Array]:
        terms = None if table.traced is None else ap_terms(spec, tracer, table.traced)
        return [table.means(tracer, terms), tracer.recall, *curves.further.values()]

    means, recall, *further = curves.compute(queue)
    values = {figure: mean if mean == mean else -1.0 for figure, (mean,) in zip(figures, means.tolist(), strict=True)}
    for kind, by_class in zip(curves.further, further, strict=True):
        values |= {figure: mean_or_undefined(by_class[by_class >= 0]) for figure in figures if figure.kind == kind}
    return values, recall


@pickling.public()
class Summary(Shown):
    """The figures and curves of one evaluation. `print` it for the familiar lines.

    Attributes:
        stats: float64, in the order of pycocotools (12 figures; 10 for keypoints) or of the protocol. -1 is undefined.
        metrics: The same by name ("AP", "AP50", "APs", "AR100", ...), with those of further caps and area ranges.
        recall: [T, K, A, M] over IoU thresholds, categories, area ranges and caps.
        precision: [T, R, K, A, M], with R recall points. Computed when first read.
        scores: Like `precision`: the score at which each recall point is reached.
        category_ids: The category at each position of the K axis.
        max_dets: The cap at each position of the M axis. LVIS results have no such axis.
        params: The parameters, with their defaults filled in.
        device: Where the evaluation ran.
    """

    @stage("summarize")
    def __init__(self, spec: Spec, curves: Curves, device: str) -> None:
        self.params: Params = spec.params
        self.device = device
        self.category_ids = curves.category_ids
        self.max_dets = curves.caps
        with curves.backend.active():
            stats, figures, table = spec.shared(
                curves.backend, "figures", lambda: _plan_summary(spec, curves), curves.axes
            )

        values, recall = _take_figures(spec, curves, figures, table)
        for name, of_subset in curves.of_subsets.items():
            own = [figure for figure in figures if figure.images == name]
            with curves.backend.active():
                table = MeanTable(spec, of_subset, own)
            values |= _take_figures(spec, of_subset, own, table)[0]
        self.recall = curves.shaped(recall) if spec.protocol.cap_scope == "cell" else recall
        self.figures = list(stats)
        self._set_values(values)
        self._curves: Curves | None = curves

    def _set_values(self, values: dict[Figure, float]) -> None:
        self.metrics = {figure.name: value for figure, value in values.items()}
        self.stats: NDArray[np.float64] = np.array([values[figure] for figure in self.figures])

    @cached_property
    def _arrays(self) -> list[NDArray[np.float64]]:
        assert self._curves is not None
        backend = self._curves.backend
        arrays = self._curves.full_arrays()
        self._curves = None
        backend.release_scratch()
        return arrays if self.recall.ndim == 4 else [array[..., 0] for array in arrays]

    @property
    def precision(self) -> NDArray[np.float64]:
        return self._arrays[0]

    @property
    def scores(self) -> NDArray[np.float64]:
        return self._arrays[1]

    def _leave_device(self) -> None:
        """Hold no device memory from now on. The CPU traces the same curves if they are read."""
        if self._curves is not None and self._curves.backend.device != "cpu":
            with self._curves.backend.active():
                self._curves = self._curves.moved_to(backend_for("cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return pickling.versioned({"_arrays": self._arrays, **vars(self), "figures": list(map(tuple, self.figures))})

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.pop_version(state)
        vars(self).update(state, figures=list(itertools.starmap(Figure, state["figures"])))

    def _line(self, figure: Figure, value: float) -> str:
        title = {"AP": "Average Precision  (AP)", "AR": "Average Recall     (AR)"}.get(
            figure.kind, figure.name.capitalize()
        )
        first, last = self.params.iou_thresholds[0], self.params.iou_thresholds[-1]
        iou = f"{first:0.2f}:{last:0.2f}" if figure.iou is None else f"{figure.iou:0.2f}"
        scope = PROTOCOLS[self.params.protocol or "coco"].describe(figure)
        return f" {title:<23} @[ IoU={iou:<9} | {scope}] = {value:0.3f}"

    def __str__(self) -> str:
        return "\n".join(map(self._line, self.figures, self.stats))

    def __repr__(self) -> str:
        figures = ", ".join(
            f"{name}={self.metrics[name]:.3f}" for name in ("AP", "AP50", "AP75") if name in self.metrics
        )
        return f"Summary({self.params.iou_type}, {figures}, device={self.device!r})"


def curves_of(
    matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
) -> Curves:
    """The curves of the chosen images, perhaps at lower caps or of some categories."""
    return Curves(Ranking(matches, max_dets, category_ids), matches.chosen_weights)


def summarize(
    matches: Matches, max_dets: Iterable[int] | None = None, category_ids: Iterable[Id] | None = None
) -> Summary:
    return Summary(matches.spec, curves_of(matches, max_dets, category_ids), matches.backend.device)

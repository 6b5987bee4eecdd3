"""Stage 5: the rules that turn curves into figures, and the result of an evaluation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.backend import backend_for
from gpucoco.config import Config
from gpucoco.data.ids import Id
from gpucoco.params import COCO_AREAS, Params
from gpucoco.profiling import stage
from gpucoco.protocols import PROTOCOLS, Figure
from gpucoco.stages.accumulate import Curves, Floats


def list_figures(config: Config, caps: tuple[int, ...]) -> tuple[list[Figure], list[Figure]]:
    """The figures of `stats`, in the reference's order, and the further ones that `metrics` adds.

    Two figures have the same name only if they are the same figure, as when a cap is repeated.
    """
    stats = config.protocol.figures(config.geometry, caps, config.strict)
    main_cap = stats[1].cap
    further = tuple(cap for cap in caps if cap != main_cap) if config.geometry.reports_recall_by_iou else caps[3:]
    taken = {figure.name for figure in stats if figure.iou}  # For keypoints, AR50 is the recall at OKS 0.5.
    by_cap = [Figure(f"AP_at_{cap}", "AP", cap) for cap in further]
    by_cap += [Figure(f"AR_at_{cap}" if f"AR{cap}" in taken else f"AR{cap}", "AR", cap) for cap in further]
    suffixes = _area_suffixes([area for area in config.params.areas if area not in COCO_AREAS], further)
    by_area = [Figure(f"{kind}_{suffixes[area]}", kind, main_cap, area) for kind in ("AP", "AR") for area in suffixes]
    return stats, [*by_area, *by_cap]


def _area_suffixes(labels: list[str], further_caps: tuple[int, ...]) -> dict[str, str]:
    """Each label's part of its figures' names. That is the label, unless it reads like a further cap's "at_300"."""
    suffixes = {label: label for label in labels}
    for label in suffixes.keys() & {f"at_{cap}" for cap in further_caps}:
        while suffixes[label] in labels:
            suffixes[label] += "_area"
    return suffixes


class Place(NamedTuple):
    """Where a figure's values lie, as indices along the axes of the results."""

    cap: int
    area: int
    thresholds: slice | list[int]
    categories: NDArray[np.bool_] | None  # None for all


def place_of(figure: Figure, config: Config, caps: tuple[int, ...], category_ids: Sequence[Id]) -> Place | None:
    """None if the grid lacks the figure."""
    params = config.params
    if figure.cap not in caps or figure.area not in params.areas:
        return None
    thresholds: slice | list[int] = slice(None)
    if figure.iou is not None:
        equal = [place for place, iou in enumerate(params.iou_thresholds) if iou == figure.iou]
        thresholds = slice(equal[0], equal[0] + 1) if len(equal) == 1 else equal  # a slice takes no copy
    categories = None
    if figure.frequency and (dataset := config.dataset):
        listed = dict(zip(dataset.category_ids, dataset.frequencies, strict=True))
        categories = np.array([listed.get(id) == figure.frequency for id in category_ids], np.bool_)
    return Place(caps.index(figure.cap), [*params.areas].index(figure.area), thresholds, categories)


def mean_or_undefined(values: NDArray[np.float64]) -> float:
    """np.mean's own sum, whose pairwise order decides the last bit; so give it the reference's values in its order."""
    return float(np.add.reduce(values.ravel())) / values.size if values.size else -1.0


def _mean(figure: Figure, config: Config, curves: Curves, precision_at: Callable[[int], list[Floats]]) -> float:
    """Categories without objects are left out."""
    if (place := place_of(figure, config, curves.caps, curves.category_ids)) is None:
        return -1.0
    defined = curves.objects[:, place.area] > 0
    if figure.kind == "AP":
        values = precision_at(place.cap)[place.area][place.thresholds]
    else:
        values = curves.recall[place.thresholds, :, place.area, place.cap].compress(defined, axis=-1)
    if place.categories is not None:
        values = values.compress(place.categories[defined], axis=-1)
    copies = curves.caps.count(figure.cap)
    return mean_or_undefined(values.repeat(copies) if copies > 1 else values)


@pickling.public()
class Summary:
    """The figures and curves of one evaluation. `print` it for the familiar lines.

    Attributes:
        stats: float64, in the order of pycocotools (12 figures; 10 for keypoints) or lvis (13). -1 means undefined.
        metrics: The same by name ("AP", "AP50", "APs", "AR100", ...), with those of further caps and area ranges.
        recall: [T, K, A, M] over IoU thresholds, categories, area ranges and caps.
        precision: [T, R, K, A, M], with R recall points. Computed when first read.
        scores: Like `precision`: the score at which each recall point is reached.
        category_ids: The K axis.
        max_dets: The M axis. LVIS results have no such axis.
        params: The parameters, with their defaults filled in.
        device: Where the evaluation ran.
    """

    @stage("summarize")
    def __init__(self, config: Config, curves: Curves, device: str) -> None:
        self.params: Params = config.params
        self.device = device
        self.category_ids, self.max_dets = curves.category_ids, curves.caps
        self.recall = curves.recall if config.protocol.caps_cells else curves.recall[..., 0]
        self.figures, extras = list_figures(config, curves.caps)
        precision_at = functools.cache(curves.precision)
        self._set_values({figure: _mean(figure, config, curves, precision_at) for figure in (*self.figures, *extras)})
        self._curves: Curves | None = curves

    def _set_values(self, values: dict[Figure, float]) -> None:
        self.metrics = {figure.name: value for figure, value in values.items()}
        self.stats: NDArray[np.float64] = np.array([values[figure] for figure in self.figures])

    @functools.cached_property
    def _arrays(self) -> list[NDArray[np.float64]]:
        assert self._curves is not None
        arrays, self._curves = self._curves.full_arrays(), None
        return arrays if self.recall.ndim == 4 else [array[..., 0] for array in arrays]

    @property
    def precision(self) -> NDArray[np.float64]:
        return self._arrays[0]

    @property
    def scores(self) -> NDArray[np.float64]:
        return self._arrays[1]

    def leave_device(self) -> None:
        """Hold no device memory from now on. The CPU traces the same curves if they are read."""
        if self._curves is not None:
            with self._curves.backend.active():
                self._curves = self._curves.moved_to(backend_for("cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return pickling.versioned({"_arrays": self._arrays, **vars(self), "figures": list(map(tuple, self.figures))})

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.pop_version(state)
        vars(self).update(state, figures=list(map(Figure._make, state["figures"])))

    def _line(self, figure: Figure, value: float) -> str:
        title = "Average Precision " if figure.kind == "AP" else "Average Recall    "
        first, last = self.params.iou_thresholds[0], self.params.iou_thresholds[-1]
        iou = f"{first:0.2f}:{last:0.2f}" if figure.iou is None else f"{figure.iou:0.2f}"
        scope = PROTOCOLS[self.params.protocol or "coco"].describe(figure)
        return f" {title} ({figure.kind}) @[ IoU={iou:<9} | {scope}] = {value:0.3f}"

    def __str__(self) -> str:
        return "\n".join(map(self._line, self.figures, self.stats))

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={self.metrics[name]:.3f}" for name in ("AP", "AP50", "AP75"))
        return f"Summary({self.params.iou_type}, {figures}, device={self.device!r})"

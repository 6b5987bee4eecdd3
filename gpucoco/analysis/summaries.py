"""Summaries beyond `snapshot`'s: under other parameters, in another order of images, or of the caller's arrays."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, backend_for, starts
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig
from gpucoco.instances.accumulate import Ranking, Tracer, make_axes
from gpucoco.instances.ap_rules import at_best_f1, score_curves
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import list_figures, place_of
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary, mean_or_undefined, summarize
from gpucoco.params import Params
from gpucoco.spec import Spec, make_grid, sizes_in_areas


def summarize_under(
    matches: Matches, params: Params, *, parity: str, image_ids: Sequence[Id], category_ids: Iterable[Id] | None
) -> Summary:
    """Accumulates some images and categories again. `params` may change the recall points and lower the caps."""
    everything = list(image_ids) == list(matches.images.values)
    chosen = None if everything else matches.positions("image_ids", image_ids)
    spec = Spec(matches.spec.dataset, params, parity)
    return summarize(dataclasses.replace(matches, spec=spec, chosen=chosen), category_ids=category_ids)


def summarize_in_order(matches: Matches, positions: Sequence[int]) -> Summary:
    """Scores the images at these positions. Among equal scores, the image that is listed earlier comes first."""
    return summarize(in_order(matches, positions))


def in_order(matches: Matches, positions: Sequence[int]) -> Matches:
    """Renumbers the images so that these come first, and chooses them."""
    everything = np.arange(len(matches.images), dtype=np.int32)
    if np.array_equal(positions, everything):
        return matches
    order = np.append(positions, np.setdiff1d(everything, positions))
    numbers = matches.backend.upload(np.argsort(order).astype(np.int32))
    detections, ground_truth = (
        table | {"image": matches.backend.take(numbers, table["image"])}
        for table in (matches.detections, matches.ground_truth)
    )
    chosen = everything[: len(positions)]
    return dataclasses.replace(matches, detections=detections, ground_truth=ground_truth, chosen=chosen)


@dataclasses.dataclass(frozen=True)
class ClassCurves:
    """What a protocol says of each of the K classes that have GTs in the main area range."""

    category_ids: NDArray[Any]  # [K]
    ap: NDArray[np.float64]  # [K, T]
    figures: dict[str, NDArray[np.float64]]  # [K] for each of the protocol's further figures.
    samples: list[NDArray[np.float64]]  # [K, S] for each of the curves from which it takes those.
    precision: NDArray[np.float64]  # [K, R] at the first threshold, and at the recall points that were asked for.


def class_curves(matches: Matches, recall_points: Sequence[float]) -> ClassCurves:
    """Accumulates the chosen images once, under the largest cap. `recall_points` are only for `precision`."""
    ranking = Ranking(matches)
    curves = Curves(ranking, matches.chosen_weights, with_further=False)  # They follow from `by_score`.
    area = matches.spec.main_area
    ap = curves.ap_terms()[area].mean(axis=1).T
    has_gts = curves.gt_counts[:, area] > 0
    finer = Spec(matches.spec.dataset, dataclasses.replace(matches.spec.params, recall_thresholds=recall_points))
    points = make_axes(dataclasses.replace(matches, spec=finer), curves.caps, None).points

    gt_counts = matches.backend.upload(curves.gt_counts)
    by_score = {}
    if matches.spec.protocol.figures == "best f1":
        by_score = score_curves(ranking, matches.chosen_weights, gt_counts)
        curves.further = at_best_f1(matches.backend, by_score)

    def queue(tracer: Tracer) -> list[Array]:
        at_points = copy.copy(tracer)
        at_points.points = points
        return [at_points.trace(curves.columns_of_cap(-1)[area : area + 1])["precision"][:1], *by_score.values()]

    precision, *samples = curves.compute(queue)
    figures = {name: values[has_gts] for name, values in curves.class_figures().items()}
    ids = np.array(curves.category_ids)[has_gts]
    return ClassCurves(ids, ap, figures, [each[has_gts] for each in samples], precision[0, :, :, 0].T[has_gts])


@dataclasses.dataclass(frozen=True)
class MatchedCells:
    """C cells that were matched elsewhere, with D detections (best first in each cell) and G GTs in all."""

    shape: tuple[int, int]  # categories, images
    cells: NDArray[np.intp]  # [C]: category * images + image, ascending
    detection_counts: NDArray[np.int64]  # [C]
    gt_counts: NDArray[np.int64]  # [C]
    scores: NDArray[np.float64]  # [D]
    matched: NDArray[np.bool_]  # [T, D]
    ignored: NDArray[np.bool_]  # [T, D]
    gt_ignored: NDArray[np.bool_]  # [G]


def summarize_cells(given: MatchedCells, params: Params, *, parity: str, device: str) -> Summary:
    """The curves at the caps and recall points of `params`. The cells say what is ignored, so A is 1."""
    params = dataclasses.replace(params, area_ranges={"all": (0, 1)}, use_cats=True, protocol="coco")
    backend = backend_for("cpu" if device == "auto" else device)
    categories, images = given.shape
    category, image = np.divmod(given.cells.astype(np.int32), max(1, images))
    size_inside = np.uint16(sizes_in_areas(params).argmax())

    def table(counts: NDArray[np.int64], **columns: NDArray[Any]) -> dict[str, Array]:
        columns |= {"image": image.repeat(counts), "category": category.repeat(counts)}
        return {name: backend.upload(column) for name, column in columns.items()}

    counts = given.detection_counts
    with backend.active():
        detections = table(
            counts,
            score=given.scores,
            rank=(np.arange(len(given.scores)) - starts(counts)[:-1].repeat(counts)).astype(np.int32),
            size=np.full(len(given.scores), size_inside),
            matched=np.packbits(given.matched | given.ignored, axis=0, bitorder="little").T,
            ignored=np.packbits(given.ignored, axis=0, bitorder="little").T,
        )
        matches = Matches(
            backend=backend,
            spec=Spec(None, params, parity),
            grid=make_grid(backend, params),
            images=Ids(range(images)),
            categories=Ids(range(categories)),
            detections=detections,
            ground_truth=table(given.gt_counts, size=~given.gt_ignored * size_inside),
            ious={},
            wide_scores=True,
        )
        return summarize(matches)


class SummaryOfArrays(Summary):
    """The lines and figures for a `precision` and a `recall` that the caller may have changed. -1 is left out."""

    def __init__(
        self,
        arrays: Mapping[str, NDArray[np.float64]],
        params: Params,
        *,
        parity: str,
        dataset: Dataset | None,
        category_ids: Sequence[Id],
    ) -> None:
        spec = Spec(dataset, params, parity)
        shape = len(params.iou_thresholds), len(category_ids), len(params.areas), len(params.caps)
        if arrays["recall"].shape != shape:
            raise InvalidConfig("eval does not have the shape that params describe; call accumulate() again")
        self.params = params
        self.figures = list_figures(params, params.caps, spec.strict)[0]
        means = {}
        for figure in self.figures:
            values = np.empty(0)
            if place := place_of(figure, spec, params.caps, category_ids):
                values = arrays["precision" if figure.kind == "AP" else "recall"][..., place.area, :][place.thresholds]
                values = values[..., np.equal(params.caps, figure.cap)]
                values = values if place.categories is None else values.compress(place.categories, axis=-2)
            means[figure] = mean_of_defined(values)
        self._set_values(means)


def mean_of_defined(values: NDArray[np.float64]) -> float:
    """The reference's mean of a slice of precision or recall: over the values that are not -1, or else -1."""
    return mean_or_undefined(values[values > -1])

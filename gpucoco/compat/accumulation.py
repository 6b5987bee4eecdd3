"""Brings what callers may assign, `evalImgs` and `eval`, to gpucoco's own accumulation and summary."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend
from gpucoco.compat.sources import Record
from gpucoco.config import Config, make_grid, sizes_in_areas
from gpucoco.data.ids import Id, Ids
from gpucoco.errors import InvalidConfig
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import Matches
from gpucoco.stages.summarize import Summary, list_figures, mean_or_undefined, place_of

Arrays = dict[str, NDArray[np.float64]]


def arrays_of(summary: Summary) -> Arrays:
    """With an M axis, under the LVIS protocol too."""
    arrays = {name: getattr(summary, name) for name in ("precision", "recall", "scores")}
    return {name: array[..., None] if summary.params.protocol == "lvis" else array for name, array in arrays.items()}


def accumulate_entries(entries: NDArray[Any], config: Config, backend: Backend) -> Arrays:
    """From `evalImgs` as objects [K, A, I], at the config's caps and recall points.

    An entry says for itself what is ignored, so each (category, area range) is stored as a category of its own, in one
    area range that holds every row.
    """
    categories, areas, images = entries.shape
    params = dataclasses.replace(config.params, area_ranges={"all": (0, 1)}, use_cats=True, protocol="coco")
    config, thresholds = dataclasses.replace(config, params=params), len(params.iou_thresholds)
    flat = entries.ravel().tolist()
    places = np.flatnonzero([entry is not None for entry in flat])
    filled: list[Record] = [flat[place] for place in places.tolist()]
    category, image = np.divmod(places.astype(np.int32), max(1, images))

    def joined(key: str, *rows: int) -> NDArray[Any]:
        return np.concatenate([np.empty((*rows, 0), bool), *(entry[key] for entry in filled)], axis=-1)

    try:
        counts, object_counts = (np.array([len(e[key]) for e in filled], np.int64) for key in ("dtScores", "gtIgnore"))
        score = np.array([score for entry in filled for score in entry["dtScores"]], np.float64)
        matched, ignored = (joined(key, thresholds) != 0 for key in ("dtMatches", "dtIgnore"))
        counted = joined("gtIgnore") == 0
        if not matched.shape == ignored.shape == (thresholds, len(score)) or len(counted) != object_counts.sum():
            raise ValueError("their lengths differ")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidConfig(
            f"each entry of evalImgs must be None, or have dtScores [D], dtMatches and dtIgnore [{thresholds}, D] and "
            f"gtIgnore [G] ({error!r})"
        ) from None

    def table(counts: NDArray[Any], inside: Any, **columns: NDArray[Any]) -> dict[str, NDArray[Any]]:
        size = np.broadcast_to(inside, counts.sum()) * np.uint16(sizes_in_areas(params).argmax())
        return {"image": image.repeat(counts), "category": category.repeat(counts), "size": size, **columns}

    rank = (np.arange(len(score)) - (np.cumsum(counts) - counts).repeat(counts)).astype(np.int32)
    flags = {"matched": matched | ignored, "ignored": ignored}
    flags = {name: np.packbits(lanes, axis=0, bitorder="little").T for name, lanes in flags.items()}
    tables = {
        "detections": table(counts, True, score=score, rank=rank, **flags),
        "objects": table(object_counts, counted),
    }
    with backend.active():
        uploaded = {name: {n: backend.upload(c) for n, c in columns.items()} for name, columns in tables.items()}
        axes = Ids(range(images)), Ids(range(categories * areas))
        matches = Matches(
            backend,
            config,
            make_grid(backend, params),
            *axes,
            uploaded["detections"],
            uploaded["objects"],
            {},
            wide_scores=True,
        )
        arrays = arrays_of(Summary(config, Curves(Ranking(matches)), backend.device))
    return {name: a.reshape(*a.shape[:-3], categories, areas, a.shape[-1]) for name, a in arrays.items()}


class SummaryOfArrays(Summary):
    """The lines and figures for an `eval` that the caller has seen, and so may have changed. -1 is left out."""

    def __init__(self, config: Config, category_ids: Sequence[Id], arrays: Mapping[str, Any]) -> None:
        self.params = params = config.params
        shape = len(params.iou_thresholds), len(category_ids), len(params.areas), len(params.caps)
        if arrays["recall"].shape != shape:
            raise InvalidConfig("eval does not have the shape that params describe; call accumulate() again")
        self.figures = list_figures(config, params.caps)[0]
        means = {}
        for figure in self.figures:
            values = np.empty(0)
            if place := place_of(figure, config, params.caps, category_ids):
                values = arrays["precision" if figure.kind == "AP" else "recall"][..., place.area, :][place.thresholds]
                values = values[..., np.equal(params.caps, figure.cap)]
                values = values if place.categories is None else values.compress(place.categories, axis=-2)
            means[figure] = mean_or_undefined(values[values > -1])
        self._set_values(means)

"""Summaries of sets of images. Each takes time and memory in proportion to its own images."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend, Table, index_key
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.curves import Curves
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary
from gpucoco.profiling import stage
from gpucoco.showing import Shown

_LARGE_SHARE = 1 / 8  # From this share of the detections on, sifting one ranking of all is quicker than sorting anew.


class Slices(dict[Any, Summary], Shown):
    """A dict of each slice's `Summary`, by the slice's name."""


@stage("slices")
def summarize_slices(matches: Matches, slices: str | Mapping[Any, Iterable[Id]]) -> Slices:
    if isinstance(slices, str):
        members = _by_field(matches, slices)
    elif isinstance(slices, Mapping):
        members = {name: matches.positions("image_ids", ids) for name, ids in slices.items()}
    else:
        raise InvalidConfig(f"slice_by takes an image field's name or {{name: image ids}}, not {slices!r:.100}")
    backend = matches.backend
    detections = _RowsByImage(backend, matches.detections, len(matches.images))
    ground_truth = _RowsByImage(backend, matches.ground_truth, len(matches.images))
    ranking_of_all = functools.cache(lambda: Ranking(matches))
    every_image = matches.image_weights(matches.scored_images)
    is_scored = np.zeros(len(matches.images), np.bool_)
    is_scored[matches.scored_images] = True
    summaries = Slices()
    for name, positions in members.items():
        images = positions[is_scored[positions]]
        if detections.counts[images].sum() > _LARGE_SHARE * len(matches.detections["image"]):
            curves = Curves(ranking_of_all(), matches.image_weights(images))
        else:
            own = replace(matches, detections=detections.take(images), ground_truth=ground_truth.take(images))
            curves = Curves(Ranking(own), every_image)
        summaries[name] = Summary(matches.spec, curves, backend.device)
    return summaries


class _RowsByImage:
    """Takes some images' rows from a stored table. Within an image they keep their order, which decides ties."""

    def __init__(self, backend: Backend, table: Table, image_count: int) -> None:
        self._backend = backend
        self._table = table
        by_image = index_key(table["image"], image_count)
        self._order = backend.order([by_image], len(table["image"]))
        self._starts = backend.download(backend.segment_starts(by_image, self._order, image_count))
        self.counts = np.diff(self._starts)

    def take(self, images: NDArray[np.int32]) -> Table:
        counts = self.counts[images]
        places = np.arange(counts.sum()) + np.repeat(self._starts[images] - (counts.cumsum() - counts), counts)
        rows = self._backend.take(self._order, self._backend.upload(places.astype(np.int32)))
        return {name: self._backend.take(column, rows) for name, column in self._table.items()}


def _by_field(matches: Matches, field: str) -> dict[Any, NDArray[np.int32]]:
    """An image is in the slice of its value, or of each of them if it has a list. Those without one are under None."""
    dataset = matches.spec.dataset
    if dataset is None:
        raise InvalidConfig("without a dataset images have no fields; pass slice_by {name: image ids}")
    values = dict(zip(dataset.image_ids, dataset.image_field(field), strict=True))
    if values and all(value is None for value in values.values()):
        raise InvalidConfig(f"no image of {dataset.source} has the field {field!r}")
    members = defaultdict(list)
    for position in matches.scored_images.tolist():
        value = values[id := matches.images.values[position]]
        for name in (value or [None]) if isinstance(value, list | tuple) else [value]:
            if not isinstance(name, Hashable):
                raise InvalidConfig(
                    f"image {id!r} has {field} = {value!r:.100}; slice by a number, text or list of them"
                )
            members[name if name == name else None].append(position)  # NaN is a missing value.
    return {name: np.unique(np.array(positions, np.int32)) for name, positions in members.items()}

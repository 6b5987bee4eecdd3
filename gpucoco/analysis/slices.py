"""Summaries of sets of images, from one sort."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.profiling import stage
from gpucoco.showing import Shown
from gpucoco.stages.accumulate import Curves, Ranking
from gpucoco.stages.match import Matches
from gpucoco.stages.summarize import Summary


class Slices(dict[Any, Summary], Shown):
    """A dict of each slice's `Summary`, by the slice's name."""


@stage("slices")
def summarize_slices(matches: Matches, slices: str | Mapping[Any, Iterable[Id]]) -> Slices:
    """See `Analyses.slice_by`."""
    if isinstance(slices, str):
        members = _by_field(matches, slices)
    elif isinstance(slices, Mapping):
        members = {name: matches.positions("image_ids", ids) for name, ids in slices.items()}
    else:
        raise InvalidConfig(f"slice_by takes an image field's name or {{name: image ids}}, not {slices!r:.100}")
    ranking = Ranking(matches)
    summaries = Slices()
    for name, positions in members.items():
        weights = matches.image_weights(np.intersect1d(positions, matches.scored_images))
        summaries[name] = Summary(matches.config, Curves(ranking, weights), matches.backend.device)
    return summaries


def _by_field(matches: Matches, field: str) -> dict[Any, NDArray[np.int32]]:
    """An image is in the slice of its value, or of each of them if it has a list. Those without one are under None."""
    dataset = matches.config.dataset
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
    return {name: np.array(positions, np.int32) for name, positions in members.items()}

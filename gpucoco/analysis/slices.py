"""Summaries of sets of images or annotations. One of images takes time and memory for its own images."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.reweighting import Bootstrap, Resampler
from gpucoco.analysis.slice_fields import Bins, Fields, Members, Metadata
from gpucoco.analysis.tables import class_means
from gpucoco.backend import Array, Backend, Table, index_key
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig, option, worded
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import place_of
from gpucoco.instances.match import Matches, match_greedily
from gpucoco.instances.rules import keep_nearest
from gpucoco.instances.summary import Summary, curves_of
from gpucoco.profiling import stage
from gpucoco.showing import Shown

S = TypeVar("S")
SliceBy: TypeAlias = str | Sequence[str] | Mapping[Any, Iterable[Id]]
_MOST_TABULATED = 1000
_LARGE_SHARE = 1 / 8  # From this share of the detections on, sifting one ranking of all is quicker than sorting anew.


class Slices(dict[Any, S], Shown):
    """A dict of each slice's `Summary`, by the slice's name."""


def members_of(matches: Matches, slices: SliceBy, bins: Bins, metadata: Metadata) -> dict[Any, Members]:
    if isinstance(slices, Mapping):
        is_scored = np.zeros(len(matches.images), np.bool_)
        is_scored[matches.scored_images] = True
        given = {name: matches.positions("image_ids", ids) for name, ids in slices.items()}
        return {name: Members(positions[is_scored[positions]]) for name, positions in given.items()}
    names = field_names(slices, bins)
    return Fields(matches.spec.dataset, matches.images, metadata).members(names, bins, matches.scored_images)


def field_names(slices: str | Sequence[str], bins: Bins) -> Sequence[str]:
    names = [slices] if isinstance(slices, str) else slices
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise InvalidConfig(
            f"slice_by takes a field's name, a list of them or {{name: image ids}}, not {slices!r:.100}"
        )
    if unused := (bins or {}).keys() - set(names):
        raise InvalidConfig(f"{option('bins')} has {unused.pop()!r}, which is not sliced by")
    return names


def _rank_each(matches: Matches, members: Iterable[Members], *, may_share: bool) -> Iterator[tuple[Ranking, Array]]:
    """Each slice's ranking and its images' weights. Unless it `may_share`, the ranking has chosen just those images."""
    backend = matches.backend
    detections = _RowsByImage(backend, matches.detections, len(matches.images))
    ground_truth = _RowsByImage(backend, matches.ground_truth, len(matches.images))
    ranking_of_all = functools.cache(lambda: Ranking(matches))
    every_image = matches.image_weights(matches.scored_images)
    for images, gts in members:
        if gts is not None:
            own = replace(_ignoring_others(matches, gts), chosen=images)
            yield Ranking(own), own.image_weights(images)
        elif may_share and detections.counts[images].sum() > _LARGE_SHARE * len(matches.detections["image"]):
            yield ranking_of_all(), matches.image_weights(images)
        else:
            own = replace(matches, detections=detections.take(images), ground_truth=ground_truth.take(images))
            yield Ranking(own if may_share else replace(own, chosen=images)), every_image


def _ignoring_others(matches: Matches, annotations: NDArray[np.int32]) -> Matches:
    """Matches again on the retained IoUs, with every other annotation ignored as one outside an area range is."""
    if not matches.spec.params.retain_iou:
        keeper = worded("Params(retain_iou=True)", "--retain-iou")
        raise InvalidConfig(f"slices of annotations are matched again, on the IoUs that only {keeper} keeps")
    backend = matches.backend
    ids, size = (backend.download(matches.ground_truth[name]) for name in ("id", "size"))
    ground_truth = matches.ground_truth | {"size": backend.upload(size * np.isin(ids, annotations))}
    struct = backend.pack("GroundTruth", count=len(ids), **ground_truth)
    similarities = ByCell(matches).similarities(matches.ious["iou"])
    protocol = matches.spec.protocol
    if protocol.match_rule == "nearest":
        similarities = keep_nearest(backend, matches.grid, struct, similarities)
    flags = match_greedily(
        backend, matches.grid, struct, similarities, 0, with_partners=False, earlier_gt_wins=protocol.earlier_gt_wins
    )
    return replace(matches, detections=matches.detections | flags, ground_truth=ground_truth)


@stage("slices")
def summarize_slices(matches: Matches, members: Mapping[Any, Members]) -> Slices[Summary]:
    ranked = _rank_each(matches, members.values(), may_share=True)
    summaries = (Summary(matches.spec, Curves(*each), matches.backend.device) for each in ranked)
    return Slices(zip(members, summaries, strict=True))


def check_tabulated(members: Mapping[Any, object]) -> None:
    if len(members) > _MOST_TABULATED:
        raise InvalidConfig(
            f"there are {len(members):,} slices, over the limit of {_MOST_TABULATED:,}; "
            f"group numbers with {option('bins')}"
        )


@stage("slices")
def tabulate_slices(matches: Matches, members: Mapping[Any, Members], bootstrap: Bootstrap) -> ArrowTable:
    check_tabulated(members)
    spec = matches.spec
    device = matches.backend.device
    whole = curves_of(matches)
    headline = Summary(spec, whole, device).figures[0]
    place = place_of(headline, spec, whole.caps, whole.category_ids)
    class_ap = np.full(len(whole.category_ids), np.nan)
    if place:
        class_ap[whole.gt_counts[:, place.area] > 0] = class_means(whole.ap_terms()[place.area][place.thresholds])
    counts, figures = np.zeros((3, len(members)), np.int64), np.full((4, len(members)), np.nan)
    for row, (ranking, weights) in enumerate(_rank_each(matches, members.values(), may_share=False)):
        curves = Curves(ranking, weights)
        value = Summary(spec, curves, device).stats[0]
        objects = curves.gt_counts[:, spec.main_area]
        images = ranking.matches.scored_images
        counts[:, row] = len(images), objects.sum(), np.count_nonzero(objects)
        if value >= 0:
            resampler = Resampler(ranking, curves, [headline])
            draws = [
                resampler.score(drawn, images)[:, :1] for drawn in bootstrap.draws(len(images), resampler.draws_at_once)
            ]
            interval = bootstrap.interval(np.concatenate(draws))[:, 0] if len(images) > 1 else (np.nan, np.nan)
            figures[:, row] = value, *interval, class_ap[objects > 0].mean()
    return slice_rows(members, counts, figures, headline.name, "annotations")


def slice_rows(
    members: Iterable[Any], counts: NDArray[np.int64], figures: NDArray[np.float64], headline: str, unit: str
) -> ArrowTable:
    """`counts` [3, slices] and `figures` [4, slices] are the columns after the slice's name."""
    names = (name if isinstance(name, tuple) else (name,) for name in members)
    texts = [" & ".join("(none)" if part is None else str(part) for part in name) for name in names]
    columns = {"slice": np.array(texts, object), **dict(zip(("images", unit, "classes"), counts, strict=True))}
    columns |= zip((headline, "ci_lo", "ci_hi", "whole_set"), figures, strict=True)
    return make_table(columns, nan_is_null=True)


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

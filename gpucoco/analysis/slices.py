"""Summaries of sets of images or annotations. One of images takes time and memory for its own images."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.reweighting import Bootstrap, Resampler
from gpucoco.analysis.slice_fields import Bins, Fields, Members, Metadata
from gpucoco.analysis.tables import class_means
from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend, Table, index_key
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig, option, worded
from gpucoco.geometry.base import Similarities
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import place_of
from gpucoco.instances.match import Matches, match_greedily
from gpucoco.instances.rules import keep_nearest
from gpucoco.instances.summary import Summary
from gpucoco.profiling import stage
from gpucoco.showing import Shown

S = TypeVar("S")
SliceBy: TypeAlias = str | Sequence[str] | Mapping[Any, Iterable[Id]]
_MOST_TABULATED = 1000
_RANDOM_SLICES = 10  # Their mean adds 5% to the standard error of a slice's difference from it.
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
    fields = Fields(matches.spec.dataset, matches.images, metadata)
    return fields.members(names, bins, matches.scored_images, matches.categories)


def field_names(slices: str | Sequence[str], bins: Bins) -> Sequence[str]:
    names = [slices] if isinstance(slices, str) else slices
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise InvalidConfig(
            f"slice_by takes a field's name, a list of them or {{name: image ids}}, not {slices!r:.100}"
        )
    if unused := (bins or {}).keys() - set(names):
        raise InvalidConfig(f"{option('bins')} has {unused.pop()!r}, which is not sliced by")
    return names


class _Ranker:
    """Ranks slices, and keeps what several of them need."""

    def __init__(self, matches: Matches) -> None:
        self._matches = matches
        self._detections = _RowsByImage(matches.backend, matches.detections, len(matches.images))
        self._ground_truth = _RowsByImage(matches.backend, matches.ground_truth, len(matches.images))
        self._every_image = matches.image_weights(matches.scored_images)

    @cached_property
    def ranking_of_all(self) -> Ranking:
        return Ranking(self._matches)

    def rank(self, members: Members, *, may_share: bool) -> tuple[Ranking, Array]:
        """A slice's ranking and its images' weights. Unless it `may_share`, the ranking has chosen only those."""
        matches = self._matches
        images, annotations = members
        if annotations is not None:
            own = replace(self._ignoring_others(annotations), chosen=images)
            return Ranking(own), own.image_weights(images)
        if may_share and self._detections.counts[images].sum() > _LARGE_SHARE * len(matches.detections["image"]):
            return self.ranking_of_all, matches.image_weights(images)
        own = replace(matches, detections=self._detections.take(images), ground_truth=self._ground_truth.take(images))
        return Ranking(own if may_share else replace(own, chosen=images)), self._every_image

    @cached_property
    def _similarities(self) -> Similarities:
        matches = self._matches
        if not matches.spec.params.retain_iou:
            keeper = worded("Params(retain_iou=True)", "--retain-iou")
            raise InvalidConfig(f"slices of annotations are matched again, on the IoUs that only {keeper} keeps")
        return ByCell(matches).similarities(matches.ious["iou"])

    def _ignoring_others(self, annotations: NDArray[np.int32]) -> Matches:
        """Matches again on the retained IoUs, with every other annotation ignored as one outside an area range is."""
        matches, similarities = self._matches, self._similarities
        backend = matches.backend
        ids, size = (backend.download(matches.ground_truth[name]) for name in ("id", "size"))
        ground_truth = matches.ground_truth | {"size": backend.upload(size * np.isin(ids, annotations))}
        struct = backend.pack("GroundTruth", count=len(ids), **ground_truth)
        protocol = matches.spec.protocol
        if protocol.match_rule == "nearest":
            similarities = keep_nearest(backend, matches.grid, struct, similarities)
        flags = match_greedily(
            backend,
            matches.grid,
            struct,
            similarities,
            0,
            with_partners=False,
            earlier_gt_wins=protocol.earlier_gt_wins,
        )
        return replace(matches, detections=matches.detections | flags, ground_truth=ground_truth)


@stage("slices")
def summarize_slices(matches: Matches, members: Mapping[Any, Members]) -> Slices[Summary]:
    ranker = _Ranker(matches)
    ranked = (ranker.rank(own, may_share=True) for own in members.values())
    summaries = (Summary(matches.spec, Curves(*each), matches.backend.device) for each in ranked)
    return Slices(zip(members, summaries, strict=True))


def check_tabulated(members: Mapping[Any, object]) -> None:
    if len(members) > _MOST_TABULATED:
        raise InvalidConfig(
            f"there are {len(members):,} slices, over the limit of {_MOST_TABULATED:,}; "
            f"group numbers with {option('bins')}"
        )


class _Headline:
    """The summary's first figure on slices, beside that of the whole set."""

    def __init__(self, matches: Matches) -> None:
        self._matches = matches
        self._ranker = _Ranker(matches)
        spec = matches.spec
        whole = Curves(self._ranker.ranking_of_all, matches.chosen_weights)
        self.figure = Summary(spec, whole, matches.backend.device).figures[0]
        self._class_ap = np.full(len(whole.category_ids), np.nan)
        if place := place_of(self.figure, spec, whole.caps, whole.category_ids):
            has_objects = whole.gt_counts[:, place.area] > 0
            self._class_ap[has_objects] = class_means(whole.ap_terms()[place.area][place.thresholds])
        self._luck_by_size: dict[int, float] = {}

    def _measure(self, curves: Curves) -> tuple[float, float, NDArray[Any]]:
        """The figure, the whole set's over the same classes, and each class's objects [K]. NaN is undefined."""
        spec = self._matches.spec
        value = Summary(spec, curves, self._matches.backend.device).stats[0]
        objects = curves.gt_counts[:, spec.main_area]
        return (value, self._class_ap[objects > 0].mean(), objects) if value >= 0 else (np.nan, np.nan, objects)

    def row(self, members: Members, bootstrap: Bootstrap) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """A slice's counts and figures, in the order of the table."""
        ranking, weights = self._ranker.rank(members, may_share=False)
        curves = Curves(ranking, weights)
        value, whole_set, objects = self._measure(curves)
        images = members.images
        counts = len(images), int(objects.sum()), int(np.count_nonzero(objects))
        if np.isnan(value):
            return counts, (np.nan,) * 5
        interval = np.full(2, np.nan)
        if len(images) > 1:
            resampler = Resampler(ranking, curves, [self.figure], by_class=False)
            parts = bootstrap.draws(len(images), resampler.draws_at_once)
            interval = bootstrap.interval_about(
                value, np.concatenate([resampler.score(own, images)[:, 0] for own in parts])
            )
        return counts, (value, *interval, whole_set, np.clip(whole_set + self._luck(members, bootstrap.seed), 0, 1))

    def _luck(self, like: Members, seed: int) -> float:
        """By how much random slices of this size beat the whole set over their own classes, on average.

        AP is higher on few objects than on many, and a slice of annotations has all the false positives of its images.
        """
        size = len(like.images)
        if like.annotations is None and size in self._luck_by_size:
            return self._luck_by_size[size]
        rng = np.random.default_rng(seed)
        gains = []
        for _ in range(_RANDOM_SLICES):
            curves = Curves(*self._ranker.rank(self._random_slice(like, rng), may_share=True))
            value, whole_set, _ = self._measure(curves)
            if not np.isnan(value):
                gains.append(value - whole_set)
        luck = float(np.mean(gains)) if gains else np.nan
        if like.annotations is None:
            self._luck_by_size[size] = luck
        return luck

    @cached_property
    def _objects(self) -> list[NDArray[Any]]:
        """The position in the dataset, the kind and the image of each annotation on the chosen images, by kind.

        A kind is a class, and whether the annotation counts.
        """
        store = ByCell(self._matches)
        kinds, images = 2 * store.gt_classes() + store.gt_counted(), store.gt_column("image")
        chosen = np.flatnonzero(np.isin(images, self._matches.scored_images))
        chosen = chosen[np.argsort(kinds[chosen], kind="stable")]
        return [column[chosen] for column in (store.gt_column("id"), kinds, images)]

    def _random_slice(self, like: Members, rng: np.random.Generator) -> Members:
        """As many of the chosen images; or of their annotations, as many of each kind."""
        if like.annotations is None:
            return Members(np.sort(rng.choice(self._matches.scored_images, len(like.images), replace=False)))
        positions, kinds, images = self._objects
        chosen = np.lexsort((rng.random(len(kinds)), kinds))[np.isin(positions, like.annotations)]
        return Members(np.unique(images[chosen]), np.sort(positions[chosen]))


@stage("slices")
def tabulate_slices(matches: Matches, members: Mapping[Any, Members], bootstrap: Bootstrap) -> ArrowTable:
    check_tabulated(members)
    headline = _Headline(matches)
    counts, figures = np.zeros((3, len(members)), np.int64), np.full((5, len(members)), np.nan)
    for row, own in enumerate(members.values()):
        counts[:, row], figures[:, row] = headline.row(own, bootstrap)
    return slice_rows(members, counts, figures, headline.figure.name, "annotations")


def slice_rows(
    members: Iterable[Any], counts: NDArray[np.int64], figures: NDArray[np.float64], headline: str, unit: str
) -> ArrowTable:
    """`counts` [3, slices] and `figures` [4 or 5, slices] are the columns after the slice's name."""
    names = (name if isinstance(name, tuple) else (name,) for name in members)
    texts = [" & ".join("(none)" if part is None else str(part) for part in name) for name in names]
    columns = {"slice": np.array(texts, object), **dict(zip(("images", unit, "classes"), counts, strict=True))}
    columns |= zip((headline, "ci_lo", "ci_hi", "whole_set", "by_chance"), figures, strict=False)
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

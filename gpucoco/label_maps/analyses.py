"""Worst images, slices and the report, as methods of the evaluators of label maps and of their summaries."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.analysis.outcomes import checked_count
from gpucoco.analysis.reweighting import Bootstrap
from gpucoco.analysis.slice_fields import Bins, Fields, Metadata
from gpucoco.analysis.slices import SliceBy, Slices, check_tabulated, field_names, slice_rows
from gpucoco.backend import MOST_ROWS
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.label_maps.resampling import MapResampler
from gpucoco.label_maps.summary import MapSummary
from gpucoco.profiling import stage
from gpucoco.showing import write_map_report


class MapAnalyses(ABC):
    """The analyses of semantic and panoptic segmentation, which their evaluators and their summaries both have.

    `image_ids` selects images, each of which counts once.
    """

    @abstractmethod
    def _summary(self) -> MapSummary:
        """That of every image."""

    def _chosen(self, image_ids: Iterable[Id] | None) -> MapSummary:
        summary = self._summary() if image_ids is None else self._summary().on_images(image_ids)
        is_distinct = len(summary._first_places) == len(summary.image_ids)
        return summary if is_distinct else summary._at(summary._first_places)

    def worst_images(self, n: int = 10, *, image_ids: Iterable[Id] | None = None) -> ArrowTable:
        """The `n` images with the most wrong pixels, or false and missed segments. Those with none are left out."""
        return self._chosen(image_ids)._worst_images(checked_count("n", n, MOST_ROWS))

    def slice_by(
        self, slices: SliceBy, *, bins: Bins = None, metadata: Metadata = None, image_ids: Iterable[Id] | None = None
    ) -> Slices[MapSummary]:
        """`Slices`: a summary for each set of images. The arguments are as in `StreamingEvaluator.slice_by`."""
        summary = self._chosen(image_ids)
        members = self._members(summary, slices, bins, metadata)
        return Slices({name: summary._at(places) for name, places in members.items()})

    @stage("slices")
    def slice_table(
        self,
        slices: SliceBy,
        *,
        bins: Bins = None,
        metadata: Metadata = None,
        n_bootstrap: int = 1000,
        seed: int = 0,
        confidence: float = 0.95,
        image_ids: Iterable[Id] | None = None,
    ) -> ArrowTable:
        """A row for each slice: its size, its mIoU or PQ with an interval, and the whole set's over the same classes.

        The arguments are as in `StreamingEvaluator.slice_table`.
        """
        bootstrap = Bootstrap(n_bootstrap, seed, confidence)
        whole = self._chosen(image_ids)
        members = self._members(whole, slices, bins, metadata)
        check_tabulated(members)
        terms = whole._terms
        counts, figures = np.zeros((3, len(members)), np.int64), np.full((4, len(members)), np.nan)
        for row, places in enumerate(members.values()):
            own = whole._at(places)
            counts[:, row] = len(places), own._truth().sum(), own._averaged().sum()
            if counts[2, row]:
                elsewhere = whole.classes[terms.class_column][own._averaged()].mean()
                figures[:, row] = own.metrics[terms.headline], *_interval(own, bootstrap), elsewhere
        return slice_rows(members, counts, figures, terms.headline, terms.unit)

    def _members(
        self, summary: MapSummary, slices: SliceBy, bins: Bins, metadata: Metadata
    ) -> dict[Any, NDArray[np.intp]]:
        """Each slice's ascending positions in the summary's images."""
        images = summary._distinct_ids
        if isinstance(slices, Mapping):
            every = self._summary()  # An id may be of an image that was given but not chosen.
            in_summary = np.array([images.positions.get(id, -1) for id in every.image_ids], np.intp)
            given = {name: np.unique(in_summary[every._places(ids)]) for name, ids in slices.items()}
            return {name: places[places >= 0] for name, places in given.items()}
        names = field_names(slices, bins)
        dataset = None
        if summary.image_fields:
            records = [{**summary.image_fields.get(id, {}), "id": id} for id in images.values]
            dataset = Dataset.load({"images": records, "annotations": [], "categories": []})
        fields = Fields(dataset, images, metadata)
        if any(fields.read(name)[1] for name in names):
            raise InvalidConfig("slices of label maps are sets of images; give the metadata by image_id or file_name")
        members = fields.members(names, bins, np.arange(len(images), dtype=np.int32))
        return {name: own.images.astype(np.intp) for name, own in members.items()}

    def write_report(
        self,
        path: str | os.PathLike[str],
        *,
        title: str | None = None,
        slices: Mapping[str, ArrowTable] | None = None,
        image_ids: Iterable[Id] | None = None,
    ) -> None:
        """Write one self-contained HTML page about this evaluation to `path`. Needs the `report` extra.

        Args:
            title: The page's heading.
            slices: {what was sliced by: its `slice_table`}, to show too.
        """
        slices = {} if slices is None else slices
        if not isinstance(slices, Mapping) or not all(
            "whole_set" in getattr(each, "column_names", ()) for each in slices.values()
        ):
            raise InvalidConfig('slices must be a dict of results of slice_table, such as {"weather": table}')
        write_map_report(path, title, self._chosen(image_ids), slices)


def _interval(summary: MapSummary, bootstrap: Bootstrap) -> NDArray[np.float64]:
    """That of the headline figure. One image has none."""
    if len(summary.image_ids) < 2:
        return np.full(2, np.nan)
    resampler = MapResampler(summary)
    draws = bootstrap.draws(len(summary.image_ids), resampler.draws_at_once)
    return bootstrap.interval(np.concatenate([resampler.score(drawn)[:, :1] for drawn in draws]))[:, 0]

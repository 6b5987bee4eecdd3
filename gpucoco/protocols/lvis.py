"""LVIS."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend, Key, Table
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidConfig
from gpucoco.geometry.base import Geometry
from gpucoco.profiling import stage
from gpucoco.protocols.coco import Figure, Protocol

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params


class Lvis(Protocol):
    """The federated rules: a detection is scored only where its category is known to be present or absent."""

    name = "lvis"
    has_crowds = False
    always_honors_ignore = True
    caps_cells = False  # There is one cap, and it applies to each image.
    extra_categories = 1
    frequencies = ("r", "c", "f")
    dataset_fields = ("ignore", "neg_category_ids", "not_exhaustive_category_ids", "frequency")

    def default_caps(self, geometry: type[Geometry]) -> tuple[int, ...]:
        return (300,)

    def check_params(self, params: Params) -> None:
        if len(params.caps) != 1 or params.geometry.reports_recall_by_iou or not params.use_cats:
            raise InvalidConfig(
                "the LVIS protocol takes one cap in max_dets, categories, and boxes or masks; "
                'pass protocol="coco" to score this dataset by COCO\'s rules'
            )

    def check_dataset(self, dataset: Dataset | None) -> None:
        if dataset is None or dataset.protocol != self.name:
            raise InvalidConfig(
                'protocol="lvis" needs a dataset whose images have neg_category_ids and whose categories have frequency'
            )

    def is_evaluated(self, dataset: Dataset) -> NDArray[np.bool_]:
        return ~(dataset.areas <= 0)

    def prepare(self, backend: Backend, config: Config, cells: NDArray[np.int32]) -> Table:
        """The cells in which detections are scored, and whether each may have GTs that were not labelled."""

        def keys(pairs: NDArray[np.int32]) -> NDArray[np.int64]:
            pairs = pairs[(pairs >= 0).all(axis=1)]
            return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]

        def listed_keys(pairs: NDArray[np.int32] | None) -> NDArray[np.int64]:
            return keys(cells[:0] if pairs is None else np.stack(config.indices_of(*pairs.T), axis=1))

        assert config.dataset is not None
        judged = np.union1d(keys(cells), listed_keys(config.dataset.negative_pairs))
        return {
            "image": backend.upload((judged >> 32).astype(np.int32)),
            "category": backend.upload(judged.astype(np.int32)),
            "incomplete": backend.upload(np.isin(judged, listed_keys(config.dataset.incomplete_pairs)).view(np.uint8)),
        }

    @stage("federate")
    def screen(self, backend: Backend, config: Config, given: Table, by_image: list[Key], prepared: Table) -> Table:
        count = len(given["image"])
        scored = {"category": backend.empty(count, np.int32), "area": backend.empty(count, np.float64)}
        backend.launch(
            "federate",
            count,
            order=backend.order(by_image, count),
            given=given,
            judged={"count": len(prepared["image"]), **prepared},
            cap=min(config.params.caps[0], MOST_ROWS),
            set_aside=len(config.categories or ()),
            **scored,
            cost=4,
        )
        return given | scored

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        yield dataset.frequencies
        for pairs in (dataset.negative_pairs, dataset.incomplete_pairs):
            if pairs is not None:
                yield np.unique(pairs, axis=0)

    def describe(self, figure: Figure) -> str:
        area = figure.area if figure.area == "all" else figure.area[0]
        return f"area={area:>6} | maxDets={figure.cap:>3} catIds={figure.frequency or 'all':>3}"

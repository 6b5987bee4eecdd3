"""The protocols. Each is one object that holds all the rules in which benchmarks differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend, Key, Table
from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidConfig
from gpucoco.geometry.base import Geometry
from gpucoco.profiling import stage

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params

_FACTS = enum("Fact")
_FLAGS = enum("Treatment")


class Figure(NamedTuple):
    """The mean of one slice of precision ("AP") or of recall ("AR")."""

    name: str
    kind: str
    cap: int
    area: str = "all"
    iou: float | None = None
    frequency: str | None = None


class Protocol:
    """COCO's rules, which other protocols change."""

    name = "coco"
    has_crowds = True
    always_honors_ignore = False
    caps_cells = True  # The caps apply to each cell, and the results have an axis for them.
    extra_categories = 0  # Detections may be set aside under this many further category indices.
    frequencies: tuple[str, ...] = ()  # There is an AP for the categories of each of these.
    dataset_fields: tuple[str, ...] = ()  # These optional fields of an annotation file are read.

    def default_caps(self, geometry: type[Geometry]) -> tuple[int, ...]:
        return geometry.default_caps

    def check_params(self, params: Params) -> None:
        """Raises InvalidConfig for parameters that the protocol has no rules for."""

    def check_dataset(self, dataset: Dataset | None) -> None:
        """Raises InvalidConfig for ground truth that lacks what the protocol needs."""

    def is_evaluated(self, dataset: Dataset) -> NDArray[np.bool_] | bool:
        """[G]: whether each annotation takes part at all."""
        return True

    def treatments(self, honor_ignore: bool) -> NDArray[np.uint8]:
        """The `Treatment` flags of a GT, for each combination of its `Fact` bits. Only this decides what is ignored."""
        facts = np.arange(2 * max(_FACTS.values()))
        crowd = (facts & _FACTS["IS_CROWD"] > 0) & self.has_crowds
        marked = (facts & _FACTS["HAS_IGNORE"] > 0) & (honor_ignore or self.always_honors_ignore)
        flags = crowd * (_FLAGS["REUSABLE"] | _FLAGS["IOU_OVER_DETECTION"])
        flags |= (crowd | marked | (facts & _FACTS["HAS_NO_KEYPOINTS"] > 0)) * _FLAGS["IGNORED"]
        flags |= (facts & _FACTS["HAS_ID_ZERO"] > 0) * _FLAGS["UNCOUNTED"]
        return np.asarray(flags, np.uint8)

    def ignores(self, *, is_crowd: bool, has_no_keypoints: bool) -> bool:
        """What `treatments` says of one GT whose `ignore` field is not read."""
        facts = is_crowd * _FACTS["IS_CROWD"] | has_no_keypoints * _FACTS["HAS_NO_KEYPOINTS"]
        return bool(self.treatments(honor_ignore=False)[facts] & _FLAGS["IGNORED"])

    def prepare(self, backend: Backend, config: Config, cells: NDArray[np.int32]) -> Table:
        """The arrays that `screen` needs. `cells` [G, 2] has the image and category index of each GT, or -1."""
        return {}

    def screen(self, backend: Backend, config: Config, given: Table, by_image: list[Key], prepared: Table) -> Table:
        """A batch's detections, with the category and area under which they are to be ranked."""
        return given

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        """What the protocol reads of a dataset beyond its annotations."""
        yield from ()

    def figures(self, geometry: type[Geometry], caps: tuple[int, ...], strict: bool) -> list[Figure]:
        """The figures of `stats`, in the reference's order."""
        sizes = geometry.area_labels[1:]

        def block(kind: str, headline_cap: int, cap: int) -> list[Figure]:
            by_iou = [Figure(f"{kind}50", kind, cap, iou=0.5), Figure(f"{kind}75", kind, cap, iou=0.75)]
            return [Figure(kind, kind, headline_cap), *by_iou, *by_size(kind, cap)]

        def by_size(kind: str, cap: int) -> list[Figure]:
            return [Figure(kind + size[0], kind, cap, size) for size in sizes]

        # The reference asks for the literal default cap, and gives -1 if that was not evaluated.
        literal = geometry.default_caps[-1]
        if geometry.reports_recall_by_iou:
            cap = literal if literal in caps or strict else caps[-1]
            return block("AP", cap, cap) + block("AR", cap, cap)
        cap = caps[:3][-1]
        precision = block("AP", literal if len(caps) >= 3 and (literal in caps or strict) else cap, cap)
        precision += [Figure(f"AP{frequency}", "AP", cap, frequency=frequency) for frequency in self.frequencies]
        return precision + [Figure(f"AR{each}", "AR", each) for each in caps[:3]] + by_size("AR", cap)

    def describe(self, figure: Figure) -> str:
        """The end of a figure's printed line, as the reference has it."""
        return f"area={figure.area:>6} | maxDets={figure.cap:>3} "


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


PROTOCOLS = {protocol.name: protocol for protocol in (Protocol(), Lvis())}

"""COCO's protocol. Its class names every rule in which benchmarks differ, and the others derive from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Array, Backend, Key, Packed, Table
from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset, PosePart
from gpucoco.geometry.base import Geometry

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params
    from gpucoco.stages.accumulate import Ranking, Tracer

_FACTS = enum("Fact")
_FLAGS = enum("Treatment")
NO_CAP = MOST_ROWS


class Figure(NamedTuple):
    """The mean of one slice of precision ("AP") or of recall ("AR"), or else of a class figure that `kind` names."""

    name: str
    kind: str
    cap: int
    area: str = "all"
    iou: float | None = None
    frequency: str | None = None
    images: str | None = None  # This names one of the protocol's `image_subsets`.


class Protocol:
    """COCO's rules, which other protocols change."""

    name = "coco"
    has_crowds = True
    always_honors_ignore = False
    caps_cells = True  # The caps apply to each cell, and the results have an axis for them.
    extra_categories = 0  # Detections may be set aside under this many further category indices.
    frequencies: tuple[str, ...] = ()  # There is an AP for the categories of each of these.
    dataset_fields: tuple[str, ...] = ()  # These optional fields of an annotation file are read.
    earlier_gt_wins = False  # This decides between two GTs that are equally similar to a detection.
    precision_epsilon = 2.0**-52  # This is added to the divisor of precision.
    averages_points = True  # AP is the mean precision at the recall points. Otherwise `ap_terms` gives it whole.
    reads_num_keypoints = True  # Otherwise the visibilities alone say whether a pose has labelled keypoints.
    reads_pose_areas = True  # Otherwise a pose's area is always the geometry's share of its box.
    reads_detected_visibility = False  # Detected poses then have the column `labelled` too.
    pose_parts: tuple[PosePart, ...] = ()  # If there are any, these fields of a record make up its pose.
    score_field: str | None = None  # A result that has this field is ranked by it, and not by its `score`.
    default_iou_type = "bbox"

    def defaults(self) -> dict[str, Any]:
        """The fields of `Params` whose default is not COCO's, apart from the caps."""
        return {}

    def default_caps(self, geometry: type[Geometry]) -> tuple[int, ...]:
        return geometry.default_caps

    def check_params(self, params: Params) -> None:
        """Raises InvalidConfig for parameters that the protocol has no rules for."""

    def check_dataset(self, dataset: Dataset | None) -> None:
        """Raises InvalidConfig for ground truth that lacks what the protocol needs."""

    def is_evaluated(self, dataset: Dataset) -> NDArray[np.bool_] | bool:
        """[G]: whether each annotation takes part at all."""
        return True

    def treat(self, has: Callable[[str], NDArray[np.bool_]]) -> dict[str, NDArray[np.bool_]]:
        """Which GTs get each `Treatment`, from which have each `Fact`. Only this decides what is ignored."""
        crowd = has("IS_CROWD") & self.has_crowds
        return {
            "REUSABLE": crowd,
            "IOU_OVER_DETECTION": crowd,
            "IGNORED": crowd | has("HAS_IGNORE") | has("HAS_NO_KEYPOINTS"),
            "UNCOUNTED": has("HAS_ID_ZERO"),
        }

    def treatments(self, honor_ignore: bool) -> NDArray[np.uint8]:
        """The `Treatment` flags of a GT, for each combination of its `Fact` bits."""
        facts = np.arange(2 * max(_FACTS.values()))
        if not (honor_ignore or self.always_honors_ignore):
            facts &= ~_FACTS["HAS_IGNORE"]
        treated = self.treat(lambda fact: facts & _FACTS[fact] > 0)
        return np.asarray(sum(gts * _FLAGS[treatment] for treatment, gts in treated.items()), np.uint8)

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

    def scored_boxes(self, backend: Backend, config: Config, boxes: Array) -> Array:
        """The boxes of either side, float64 [N, 4] xywh, as their overlap is measured."""
        return boxes

    def eligible(self, backend: Backend, grid: Packed, spans: Table, gts: Packed, similarities: Packed) -> Table:
        """The part of each detection's span whose GTs it may take. The arguments are those of `match_greedily`."""
        return spans

    def recall_points(self, params: Params) -> NDArray[np.float64]:
        """[R]: each point of a curve is the best precision at this recall or more."""
        return np.array(params.recall_thresholds)

    def ap_terms(self, tracer: Tracer, traced: range, params: Params) -> Array:
        """[T, terms, K, traced columns]: a curve's AP is the mean of its terms. They are negative without GTs."""
        return tracer.trace(traced)["precision"]

    def score_curves(self, ranking: Ranking, image_weight: Array | None, gt_counts: Array) -> Table:
        """The functions of the score from which `class_figures` are taken, by kind: float64 [K, scores]."""
        return {}

    def class_figures(self, ranking: Ranking, image_weight: Array | None, gt_counts: Array) -> Table:
        """Each class's figures beyond AP and AR, by kind: float64 [K], -1 without GTs. `gt_counts` is [K, A]."""
        return {}

    def image_subsets(self, config: Config) -> dict[str, NDArray[np.bool_]]:
        """[I]: the sets of evaluated images that have figures of their own."""
        return {}

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        """What the protocol reads of a dataset beyond its annotations."""
        yield from ()

    def figures(self, params: Params, caps: tuple[int, ...], strict: bool) -> list[Figure]:
        """The figures of `stats`, in the reference's order."""
        geometry = params.geometry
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

    def further_caps(self, geometry: type[Geometry], caps: tuple[int, ...], main_cap: int) -> tuple[int, ...]:
        """The caps at which `metrics` adds an AP and an AR to the figures."""
        return tuple(cap for cap in caps if cap != main_cap) if geometry.reports_recall_by_iou else caps[3:]

    def describe(self, figure: Figure) -> str:
        """The end of a figure's printed line, as the reference has it."""
        return f"area={figure.area:>6} | maxDets={cap_label(figure.cap):>3} "


def cap_label(cap: int) -> str:
    """A cap as lines and columns name it."""
    return "all" if cap == NO_CAP else str(cap)

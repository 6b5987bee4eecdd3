"""The choices in which benchmarks differ. A protocol only names them; `instances/rules.py` carries them out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS
from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset, PosePart
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option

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
    images: str | None = None  # One of the protocol's `crowd_levels`.


@dataclass(frozen=True, kw_only=True, eq=False)
class Protocol:
    """One benchmark's rules. The defaults are COCO's.

    Attributes:
        defaults: The fields of `Params` whose default is not COCO's.
        caps: The default caps, if they are not the geometry's.
        cap_scope: What a cap counts the detections of. With "image" there is one cap, and the results have no M axis.
        treatments: For each `Treatment`, the `Fact`s of which any one gives it to a GT. Only this decides what is
            ignored.
        always_honors_ignore: Whether a GT's `ignore` is read whatever `Params.honor_ignore` says.
        is_federated: Whether a detection is scored only where its category is known to be present or absent. The
            others are set aside under one further category index, and GTs without an area take no part.
        match_rule: A detection takes the most similar GT that is free, or its "nearest" GT or none.
        earlier_gt_wins: Decides between two GTs that are equally similar to a detection.
        counts_last_pixels: Whether both corners of a plain box are pixels that belong to it.
        ap_rule: AP is the mean precision at the recall "points"; the whole area under the "envelope"; or a "trapezoid"
            over the best precision at any recall strictly above each point.
        precision_epsilon: Added to the divisor of precision.
        figures: COCO's; an AP for each IoU threshold; or three APs, and precision and recall at the best mean F1.
        frequencies: There is an AP for the categories of each of these.
        crowd_levels: There is an AP for the images of each level, by name. A level begins at this crowd index.
        dataset_fields: The optional fields of an annotation file that are read.
        reads_num_keypoints: Otherwise the visibilities alone say whether a pose has labelled keypoints.
        reads_pose_areas: Otherwise a pose's area is always a share of its box.
        reads_detected_visibility: Whether a detected pose that has no visible keypoint takes no part.
        pose_parts: If there are any, these fields of a record make up its pose.
        score_field: A result that has this field is ranked by it, and not by its `score`.
    """

    name: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    caps: tuple[int, ...] | None = None
    cap_scope: Literal["cell", "image"] = "cell"
    treatments: Mapping[str, tuple[str, ...]]
    always_honors_ignore: bool = False
    is_federated: bool = False
    match_rule: Literal["free", "nearest"] = "free"
    earlier_gt_wins: bool = False
    counts_last_pixels: bool = False
    ap_rule: Literal["points", "envelope", "trapezoid"] = "points"
    precision_epsilon: float = 2.0**-52
    figures: Literal["coco", "by threshold", "best f1"] = "coco"
    frequencies: tuple[str, ...] = ()
    crowd_levels: Mapping[str, float] = field(default_factory=dict)
    dataset_fields: tuple[str, ...] = ()
    reads_num_keypoints: bool = True
    reads_pose_areas: bool = True
    reads_detected_visibility: bool = False
    pose_parts: tuple[PosePart, ...] = ()
    score_field: str | None = None

    def gt_flags(self, honor_ignore: bool) -> NDArray[np.uint8]:
        """The `Treatment` flags of a GT, for each combination of its `Fact` bits."""
        facts = np.arange(2 * max(_FACTS.values()))
        if not honor_ignore:
            facts &= ~_FACTS["HAS_IGNORE"]
        given = {
            _FLAGS[treatment]: sum(map(_FACTS.__getitem__, any_of)) for treatment, any_of in self.treatments.items()
        }
        return np.asarray(sum(flag * (facts & any_of > 0) for flag, any_of in given.items()), np.uint8)

    def ignores(self, *, is_crowd: bool, has_no_keypoints: bool) -> bool:
        """What `gt_flags` says of one GT whose `ignore` field is not read."""
        causes = self.treatments["IGNORED"]
        return (is_crowd and "IS_CROWD" in causes) or (has_no_keypoints and "HAS_NO_KEYPOINTS" in causes)

    def check_dataset(self, dataset: Dataset | None) -> None:
        """Raises InvalidConfig for ground truth that lacks what the protocol needs."""
        if self.is_federated and (dataset is None or dataset.protocol != self.name):
            raise InvalidConfig(
                f"{option('protocol', 'lvis')} needs a dataset whose images have neg_category_ids and whose categories "
                "have frequency"
            )
        if self.pose_parts and dataset and len(dataset.image) and np.isnan(dataset.poses(self.pose_parts)).all():
            fields = ", ".join(part.field for part in self.pose_parts)
            raise InvalidConfig(
                f"{option('protocol', self.name)} needs annotations with {fields}; {dataset.source} has none"
            )

    def levels_of(self, dataset: Dataset) -> NDArray[np.uint8]:
        """[I]: the position in `crowd_levels` of each of the dataset's images."""

        def read() -> NDArray[np.uint8]:
            indices = dataset.image_field("crowdIndex")
            for id, index in zip(dataset.image_ids, indices, strict=True):
                if not isinstance(index, int | float | np.number) or index != index:
                    found = "missing" if index is None else f"{index!r:.100}"
                    raise InvalidAnnotation(
                        f"{dataset.source}: image {id!r}: crowdIndex is {found}; {option('protocol', self.name)} needs "
                        "a number"
                    )
            return np.searchsorted([*self.crowd_levels.values()][1:], indices, side="right").astype(np.uint8)

        return dataset._derived("crowd levels", self, read)

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        """What the protocol reads of a dataset beyond its annotations. Partials store the hash of it."""
        if self.is_federated:
            yield dataset.frequencies
            listed = dataset.negative_pairs, dataset.incomplete_pairs
            yield from (np.unique(pairs, axis=0) for pairs in listed if pairs is not None)
        if self.crowd_levels:
            yield self.levels_of(dataset)
        if self.pose_parts:
            yield dataset.poses(self.pose_parts)[np.lexsort((dataset.category, dataset.image))]

    def describe(self, figure: Figure) -> str:
        """The end of a figure's printed line, as the benchmark's own code has it."""
        if self.frequencies:
            area = figure.area if figure.area == "all" else figure.area[0]
            return f"area={area:>6} | maxDets={figure.cap:>3} catIds={figure.frequency or 'all':>3}"
        cap = f"maxDets={cap_label(figure.cap):>3} "
        return f"type={figure.images:>6} | {cap}" if figure.images else f"area={figure.area:>6} | {cap}"


def cap_label(cap: int) -> str:
    """A cap as lines and columns name it."""
    return "all" if cap == NO_CAP else str(cap)

"""COCO-WholeBody: one protocol for the whole body, and one for each of its parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gpucoco.data.dataset import Dataset, PosePart
from gpucoco.errors import InvalidConfig
from gpucoco.protocols.poses import PoseBenchmark

if TYPE_CHECKING:
    from gpucoco.params import Params

_PARTS = {
    "body": PosePart("keypoints", range(17)),
    "foot": PosePart("foot_kpts", range(17, 23)),
    "face": PosePart("face_kpts", range(23, 91)),
    "lefthand": PosePart("lefthand_kpts", range(91, 112)),
    "righthand": PosePart("righthand_kpts", range(112, 133)),
}

# These are the benchmark's published sigmas, in thousandths.
_BODY = "26 25 25 35 35 79 79 72 72 62 62 107 107 87 87 89 89"
_FEET = "68 66 66 92 94 94"
_FACE = (
    "42 43 44 43 40 35 31 25 20 23 29 32 37 38 43 41 45 13 12 11 11 12 12 11 11 13 15 9 7 7 7 12 9 8 16 10 17 11 9 11 "
    "9 7 13 8 11 12 10 34 8 8 9 8 8 7 10 8 9 9 9 7 7 8 11 8 8 8 10 8"
)
_HAND = "29 22 35 37 47 26 25 24 35 18 24 22 26 17 21 21 32 20 19 22 31"
_SIGMAS = [int(sigma) / 1000 for part in (_BODY, _FEET, _FACE, _HAND, _HAND) for sigma in part.split()]


class WholeBody(PoseBenchmark):
    """A GT is ignored if none of the scored keypoints is labelled. Results may have a score for each part."""

    reads_num_keypoints = False

    def __init__(self, name: str, parts: tuple[PosePart, ...], score_field: str | None) -> None:
        self.name = name
        self.pose_parts = parts
        self.score_field = score_field
        self.sigmas = tuple(_SIGMAS[joint] for part in parts for joint in part.joints)

    def check_params(self, params: Params) -> None:
        super().check_params(params)
        if len(params.sigmas or ()) != len(self.sigmas):
            raise InvalidConfig(f'protocol="{self.name}" has {len(self.sigmas)} keypoints, and needs as many sigmas')

    def check_dataset(self, dataset: Dataset | None) -> None:
        if dataset is not None and len(dataset.image) and np.isnan(dataset.poses(self.pose_parts)).all():
            fields = ", ".join(part.field for part in self.pose_parts)
            raise InvalidConfig(f'protocol="{self.name}" needs annotations with {fields}; {dataset.source} has none')

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        yield dataset.poses(self.pose_parts)[np.lexsort((dataset.category, dataset.image))]


WHOLE_BODY = (
    WholeBody("wholebody", tuple(_PARTS.values()), "wholebody_score"),
    *(
        WholeBody(f"wholebody_{name}", (part,), None if name == "body" else f"{name}_score")
        for name, part in _PARTS.items()
    ),
)

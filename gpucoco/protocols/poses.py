"""What the pose benchmarks that xtcocotools scores have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Backend, Key, Table
from gpucoco.errors import InvalidConfig
from gpucoco.protocols.coco import Protocol

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params


class PoseBenchmark(Protocol):
    """COCO's rules for keypoints, with another skeleton. A detection that has no visible keypoint takes no part."""

    default_iou_type = "keypoints"
    reads_detected_visibility = True
    sigmas: tuple[float, ...]

    def defaults(self) -> dict[str, Any]:
        return {"iou_type": "keypoints", "sigmas": self.sigmas}

    def check_params(self, params: Params) -> None:
        if params.iou_type != self.default_iou_type:
            raise InvalidConfig(f'protocol="{self.name}" scores poses, so pass iou_type="{self.default_iou_type}"')

    def treat(self, has: Callable[[str], NDArray[np.bool_]]) -> dict[str, NDArray[np.bool_]]:
        """Unlike pycocotools, xtcocotools counts a match with annotation 0."""
        return {treatment: gts for treatment, gts in super().treat(has).items() if treatment != "UNCOUNTED"}

    def screen(self, backend: Backend, config: Config, given: Table, by_image: list[Key], prepared: Table) -> Table:
        scored_area = backend.empty(len(given["area"]), np.float64)
        backend.launch(
            "set_aside_invisible",
            len(given["image"]),
            **{name: given[name] for name in ("image", "labelled", "points", "score", "area")},
            joints=given["points"].shape[1],
            far_away=config.geometry.matching_nothing["points"],
            scored_area=scored_area,
            cost=4,
        )
        return given | {"area": scored_area}

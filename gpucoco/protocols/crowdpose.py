"""CrowdPose."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.protocols.coco import Figure
from gpucoco.protocols.poses import PoseBenchmark

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.params import Params

_LEVELS = ("easy", "medium", "hard")
_LEVEL_STARTS = (0.2, 0.8)  # From these crowd indices on, an image is medium and hard.
_SIGMAS = (0.79, 0.79, 0.72, 0.72, 0.62, 0.62, 1.07, 1.07, 0.87, 0.87, 0.89, 0.89, 0.79, 0.79)


class CrowdPose(PoseBenchmark):
    """Poses of 14 keypoints, scaled by their boxes. There is an AP for the images of each level of crowding."""

    name = "crowdpose"
    reads_pose_areas = False
    sigmas = tuple(sigma / 10 for sigma in _SIGMAS)

    def image_subsets(self, config: Config) -> dict[str, NDArray[np.bool_]]:
        if config.dataset is None or config.images is None:
            return {}
        levels = _levels(config.dataset)[config.dataset.images.find(config.images.array)]
        return {name: levels == level for level, name in enumerate(_LEVELS)}

    def hashed(self, dataset: Dataset) -> Iterator[Any]:
        yield _levels(dataset)

    def figures(self, params: Params, caps: tuple[int, ...], strict: bool) -> list[Figure]:
        overall = [figure for figure in super().figures(params, caps, strict) if figure.area == "all"]
        return overall + [Figure(f"AP_{level}", "AP", overall[0].cap, images=level) for level in _LEVELS]

    def describe(self, figure: Figure) -> str:
        return f"type={figure.images:>6} | maxDets={figure.cap:>3} " if figure.images else super().describe(figure)


def _levels(dataset: Dataset) -> NDArray[np.uint8]:
    """[I]: the position in _LEVELS of each of the dataset's images."""
    if "crowd levels" not in dataset.cache:
        indices = dataset.image_field("crowdIndex")
        for id, index in zip(dataset.image_ids, indices, strict=True):
            if not isinstance(index, int | float | np.number) or index != index:
                found = "missing" if index is None else f"{index!r:.100}"
                raise InvalidAnnotation(
                    f'{dataset.source}: image {id!r}: crowdIndex is {found}; protocol="crowdpose" needs a number'
                )
        dataset.cache["crowd levels"] = np.searchsorted(_LEVEL_STARTS, indices, side="right").astype(np.uint8)
    return np.asarray(dataset.cache["crowd levels"])

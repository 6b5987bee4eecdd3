"""What the protocols that score every detection, whatever its size, have in common."""

import math
from typing import Any

from gpucoco.geometry.base import Geometry
from gpucoco.protocols.coco import NO_CAP, Protocol


class Uncapped(Protocol):
    """There are no caps and no area ranges unless the caller asks for some. The figures use the largest cap."""

    has_crowds = False
    earlier_gt_wins = True
    precision_epsilon = 0.0

    def defaults(self) -> dict[str, Any]:
        return {"area_ranges": {"all": (-math.inf, math.inf)}}  # Even a box of negative size is a false positive.

    def default_caps(self, geometry: type[Geometry]) -> tuple[int, ...]:
        return (NO_CAP,)

    def further_caps(self, geometry: type[Geometry], caps: tuple[int, ...], main_cap: int) -> tuple[int, ...]:
        return tuple(cap for cap in caps if cap != main_cap)

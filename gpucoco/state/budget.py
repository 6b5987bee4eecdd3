"""The limit on what an evaluator holds."""

import functools
from dataclasses import dataclass

from gpucoco import pickling
from gpucoco.backend import Backend
from gpucoco.errors import InvalidConfig


@pickling.public()
@dataclass(frozen=True)
class MemoryBudget(pickling.PickledByFields):
    """How much an evaluator may hold on its device between calls.

    Attributes:
        bytes: The limit. Default: 8 GiB or half the device's or the container's memory, whichever is least.
        soft_warn_fraction: Warn once when this much of it is in use.
    """

    bytes: int | None = None
    soft_warn_fraction: float = 0.8

    def __post_init__(self) -> None:
        if self.bytes is not None and not self.bytes > 0:
            raise InvalidConfig(f"the budget's bytes is {self.bytes!r}; it must be positive")
        if not 0 < self.soft_warn_fraction <= 1:
            raise InvalidConfig(f"soft_warn_fraction is {self.soft_warn_fraction!r}; it must be above 0 and at most 1")

    def on(self, backend: Backend) -> "MemoryBudget":
        """This budget with the device's default filled in."""
        return MemoryBudget(int(self.bytes or _default_bytes(backend)), self.soft_warn_fraction)


@functools.cache
def _default_bytes(backend: Backend) -> int:
    return min(8 << 30, backend.total_memory() // 2)

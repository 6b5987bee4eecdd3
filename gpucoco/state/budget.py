"""The limit on what an evaluator holds."""

from dataclasses import dataclass

from gpucoco import pickling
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

"""What it means for a peer's figures to agree with ours. Every tolerance is one of these, and is printed."""

from dataclasses import dataclass, replace

import numpy as np


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Agreement:
    """A figure may differ by `absolute` plus `relative` times the peer's."""

    compared: str  # This names the figures, and any that are left out.
    absolute: float = 0
    relative: float = 0
    why: str = ""  # This is the reason for the tolerance, and for leaving figures out.
    first: int | None = None  # Only so many figures are compared.
    headline_optional: bool = False  # The first figure is left out for a peer that gives it as -1.

    @property
    def tolerance(self):
        parts = [f"{self.absolute:g}"] * bool(self.absolute) + [f"{self.relative:.0%}"] * bool(self.relative)
        return " + ".join(parts) or "exact"

    def __str__(self):
        text = f"{self.compared}: {self.tolerance}. {self.why}".strip()
        if self.headline_optional:
            text += " AP is left out for a peer that gives -1 for it, as pycocotools does without a cap of 100."
        return text

    def check(self, peer, ours, theirs):
        """The largest difference. Raises Disagreement if the shapes differ or a figure is out of tolerance."""
        if isinstance(ours, tuple):  # Large arrays are compared one by one, without a copy.
            return max(self.check(peer, *pair) for pair in zip(ours, theirs, strict=True))
        ours = np.atleast_1d(np.asarray(ours, float))[: self.first]
        theirs = np.atleast_1d(np.asarray(theirs, float))[: self.first]
        if ours.shape != theirs.shape:
            raise Disagreement(f"{self.compared}: {peer} gives the shape {theirs.shape}, gpucoco {ours.shape}")
        differs = ours != theirs
        if self.headline_optional and theirs[0] == -1:
            differs[0] = False
        ours = ours[differs]
        theirs = theirs[differs]
        wrong = ~np.isclose(ours, theirs, rtol=self.relative, atol=self.absolute)
        if wrong.any():
            raise Disagreement(
                f"{self.compared} ({self.tolerance}): at {np.argwhere(differs)[wrong][:3].tolist()}, "
                f"{peer} gives {theirs[wrong][:3].tolist()}, gpucoco {ours[wrong][:3].tolist()}"
            )
        return float(np.abs(ours - theirs).max(initial=0))


def summed(compared):
    """For means of equal terms."""
    return Agreement(compared, 1e-12, why="The peers add up in their own order.")


SUMMARY_FIGURES = Agreement("The summary figures")


def summary_figures(caps):
    return replace(SUMMARY_FIGURES, headline_optional=len(caps) > 1 and 100 not in caps)

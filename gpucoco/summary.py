"""Summaries that were pickled without a version name their classes in this module."""

from gpucoco.instances.summary import Summary
from gpucoco.protocols import Figure

__all__ = ["Figure", "Summary"]

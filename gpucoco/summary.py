"""Summaries that were pickled without a version name their classes in this module."""

from gpucoco.protocols import Figure
from gpucoco.stages.summarize import Summary

__all__ = ["Figure", "Summary"]

"""Pickles of a `CocoEvaluator` of release 0.2.0 name this module."""

from gpucoco.errors import WarnOnce  # noqa: F401

"""Pickles of gpucoco 0.1.0 name this module."""

from gpucoco.torch.legacy import Saved as Tally  # noqa: F401

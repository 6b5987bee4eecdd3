"""Pickles of gpucoco 0.1.0 name this module."""

from gpucoco.group import Image  # noqa: F401
from gpucoco.torch.legacy import Saved as ImageLog  # noqa: F401

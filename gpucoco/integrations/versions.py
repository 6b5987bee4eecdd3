"""The releases of each framework whose own figures the integrations give."""

from __future__ import annotations

import importlib
import importlib.metadata

from packaging.version import Version  # Every one of these frameworks depends on it.

from gpucoco.errors import InvalidConfig

# The oldest release that works, and the first that is not known to.
SUPPORTED = {
    "detectron2": ("0.6", "0.7"),
    "lightning": ("2.1", "3"),
    "mmdet": ("3.3", "3.4"),
    "pytorch_lightning": ("2.1", "3"),
    "rfdetr": ("1.13", "1.14"),  # The callback's private methods are overridden.
    "transformers": ("5.0", "6"),
    "ultralytics": ("8.4.176", "8.5"),  # Earlier releases match by IoU first.
}


def check_version(package: str) -> None:
    """Raises `InvalidConfig` for a release outside the range. A development build counts as the release it leads to."""
    installed = getattr(importlib.import_module(package), "__version__", None) or importlib.metadata.version(package)
    oldest, too_new = SUPPORTED[package]
    if not Version(oldest) <= Version(Version(installed).base_version) < Version(too_new):
        raise InvalidConfig(
            f"gpucoco gives the figures of {package} from {oldest} up to, but not including, {too_new}, and "
            f"{installed} is installed. Run: pip install '{package}>={oldest},<{too_new}'"
        )

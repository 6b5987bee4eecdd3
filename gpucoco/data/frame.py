"""How images lay in a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucoco.backend.arrays import copied_to_host, device_of, host_array
from gpucoco.errors import InvalidAnnotation

KINDS = "stretch", "letterbox", "pad"
_SLACK = 1e-6  # of the input's size, for rectangles that were computed in float32


@dataclass(frozen=True, eq=False)
class Frame:
    """How each image of a batch lay in the model's input. With it, a batch's shapes are in the input's coordinates.

    Attributes:
        kind: "stretch" fills the input. "letterbox" scales the image to fit and centres it, and "pad" scales it to fit
            at the top left. Nothing is rounded.
        size: The input's height and width. `Frame("stretch", (1, 1))` means fractions of the image.
        rectangles: [B, 4], one for each entry of `image_ids`: the x, y, width and height of the part of the input that
            the image fills. They take the place of `kind`, for a loader that rounds in its own way. They are read on
            the host.
    """

    kind: str
    size: Sequence[float]
    rectangles: Any = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InvalidAnnotation(f'frame: kind is {self.kind!r}; it must be "stretch", "letterbox" or "pad"')
        size = _numbers(self.size, "size")
        if size.shape != (2,) or not ((size > 0) & (size < np.inf)).all():
            raise InvalidAnnotation(f"frame: size is {size.tolist()}; it must be a positive height and width")
        object.__setattr__(self, "size", tuple(size.tolist()))
        if self.rectangles is None:
            return
        rectangles = _numbers(self.rectangles, "rectangles")
        rectangles = rectangles.reshape(0, 4) if rectangles.shape == (0,) else rectangles
        if rectangles.shape[1:] != (4,):
            raise InvalidAnnotation(f"frame: rectangles has shape {list(rectangles.shape)}; it must be [B, 4]")
        corner, extent = rectangles[:, :2] / size[::-1], rectangles[:, 2:] / size[::-1]
        if not (fits := ((corner >= -_SLACK) & (extent > 0) & (corner + extent <= 1 + _SLACK)).all(axis=1)).all():
            image = fits.argmin()
            raise InvalidAnnotation(
                f"frame: image {image} of the batch: rectangles is {rectangles[image].tolist()}; it must "
                f"be an x, y, width and height within the input, which is {size[0]:g} high and {size[1]:g} wide"
            )
        object.__setattr__(self, "rectangles", rectangles)


def _numbers(value: Any, name: str) -> np.ndarray[Any, np.dtype[np.float64]]:
    field = f"frame: {name}"
    try:
        on_host = value if device_of(value, field) == "cpu" else copied_to_host(value, field)
        return host_array(on_host, field).astype(float)
    except (TypeError, ValueError):
        raise InvalidAnnotation(f"{field} is {value!r:.100}; it must be numbers") from None

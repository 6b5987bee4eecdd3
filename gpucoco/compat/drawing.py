"""What `COCO.showAnns` draws."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colors, patches, pyplot


def draw(coco: Any, annotation: dict[str, Any], with_box: bool) -> None:
    axes = pyplot.gca()
    axes.set_autoscale_on(False)
    colour = f"C{len(axes.get_children()) % 10}"
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, list):
        for outline in segmentation:
            corners = np.reshape(outline, (-1, 2))
            axes.add_patch(patches.Polygon(corners, facecolor=(colour, 0.4), edgecolor=colour, linewidth=2))
    elif segmentation:
        axes.imshow(coco.annToMask(annotation)[..., None] * np.array(colors.to_rgba(colour, 0.5)))
    if annotation.get("keypoints") is not None:
        x, y, visibility = np.reshape(annotation["keypoints"], (-1, 3)).T
        for limb in np.array(coco.cats[annotation["category_id"]].get("skeleton", []), int) - 1:
            if (visibility[limb] > 0).all():
                axes.plot(x[limb], y[limb], color=colour, linewidth=3)
        shown = visibility > 0
        axes.scatter(x[shown], y[shown], color=colour, edgecolors=np.where(visibility[shown] > 1, colour, "black"))
    if with_box:
        left, top, width, height = annotation["bbox"]
        axes.add_patch(patches.Rectangle((left, top), width, height, fill=False, edgecolor=colour, linewidth=2))

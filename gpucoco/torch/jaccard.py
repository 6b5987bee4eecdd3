"""torchmetrics' `MulticlassJaccardIndex`, with the pixels counted by gpucoco."""

from __future__ import annotations

import numpy as np
import torch
from torchmetrics import classification

from gpucoco import pickling
from gpucoco.backend.arrays import never_compiled
from gpucoco.errors import InvalidAnnotation
from gpucoco.label_maps.counting import CountsPairs
from gpucoco.label_maps.maps import MOST_PIXELS
from gpucoco.label_maps.pairs import Pairs


def _as_images(labels: torch.Tensor) -> list[torch.Tensor]:
    """The pixels are pooled, so they make as few images as will hold them."""
    rows = (labels.long() if labels.is_floating_point() else labels).reshape(-1, labels.shape[-1])
    return list(torch.split(rows, max(1, MOST_PIXELS // rows.shape[1])))


@pickling.public("gpucoco.torch")
class MulticlassJaccardIndex(CountsPairs, classification.MulticlassJaccardIndex):
    """A subclass of torchmetrics' class, with the same arguments, state and results. Only `update` is its own.

    A label out of range is always an error. torchmetrics may count it for another class.
    """

    def _pairs(self, preds: torch.Tensor, target: torch.Tensor) -> Pairs:
        if preds.shape != target.shape:
            if target.ndim == 3 and not target.is_floating_point():
                pairs = self._count_pairs(preds, target)
                if (pairs.predicted >= 0).all():  # Otherwise there is a NaN, which torch takes for the best score.
                    return pairs
            preds = preds.max(dim=1).indices  # On a CPU, argmax takes several times as long.
        return self._count_pairs(_as_images(preds), _as_images(target))

    @never_compiled
    def update(self, preds: torch.Tensor, target: torch.Tensor) -> None:
        """Add a batch. `target` is labels [N, ...], and `preds` is labels too, or scores [N, K, ...]."""
        classes = self.num_classes
        are_scores = preds.is_floating_point() and preds.shape == (*target.shape[:1], classes, *target.shape[1:])
        if not (are_scores or preds.shape == target.shape) or not target.ndim or not target.numel():
            return super().update(preds, target)  # It words the errors.
        pairs = self._pairs(preds.detach(), target)
        if self.ignore_index is not None:
            pairs = pairs.where(pairs.target != self.ignore_index)
        for name, labels, remedy in (
            ("target", pairs.target, f"Check num_classes, and ignore_index, which is {self.ignore_index}"),
            ("preds", pairs.predicted, "Check num_classes; only the target can have a pixel ignored"),
        ):
            for label in labels[(labels < 0) | (labels >= classes)][:1]:
                raise InvalidAnnotation(f"{name} has label {label}, but the classes are 0 to {classes - 1}. {remedy}")
        counted = torch.from_numpy(np.stack([pairs.target, pairs.predicted, pairs.pixels])).to(self.confmat.device)
        self.confmat.index_put_((counted[0], counted[1]), counted[2], accumulate=True)

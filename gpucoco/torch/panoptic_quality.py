"""torchmetrics' `PanopticQuality`, by its own rules, with the pixels counted by gpucoco."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics import detection

from gpucoco import pickling
from gpucoco.backend.arrays import never_compiled
from gpucoco.errors import InvalidAnnotation
from gpucoco.label_maps.counting import CountsPairs
from gpucoco.label_maps.maps import LABEL_LIMIT

Integers = NDArray[np.int64]
_VOID = -1  # in the place of a class


class _Segments(NamedTuple):
    """One side's segments in a batch. All of an image's void is one, and so is each of its stuff classes."""

    class_: Integers  # A position in the metric's state, or _VOID.
    of_pair: NDArray[np.intp]

    def areas(self, pixels: Integers) -> Integers:
        """The sum for each segment of a number for each pair of labels."""
        return np.bincount(self.of_pair, pixels, len(self.class_)).astype(np.int64)


def _joined(side: torch.Tensor) -> tuple[torch.Tensor, Callable[[Integers], NDArray[Any]]]:
    """[B, H, W]: one label for each (category, instance); and the function from labels back to categories."""
    category, instance = side.detach().reshape(len(side), -1, *side.shape[-2:]).unbind(-1)
    if not side.is_floating_point():
        category, instance = (each.long().contiguous() for each in (category, instance))
        lowest, highest, first, last = torch.stack([*category.aminmax(), *instance.aminmax()]).tolist()
        span = last - first + 1
        if (max(-lowest, highest) + 1) * span < LABEL_LIMIT:
            return (instance - first).add_(category, alpha=span), lambda labels: labels // span
    # Instances such as COCO's, of 24 bits, leave no room for a category. Their ranks do.
    categories, category = torch.unique(category, return_inverse=True)
    instances, instance = torch.unique(instance, return_inverse=True)
    keys, ranks = torch.unique(category * len(instances) + instance, return_inverse=True)
    by_rank = np.array(categories[keys // len(instances)].tolist())
    return ranks, by_rank.__getitem__


def _ratio(numerator: Integers, denominator: Integers) -> NDArray[np.float64]:
    """Rounded as torch divides integers, which is in float32 by default."""
    return (torch.from_numpy(numerator) / torch.from_numpy(denominator)).double().numpy()


@pickling.public("gpucoco.torch")
class PanopticQuality(CountsPairs, detection.PanopticQuality):
    """A subclass of torchmetrics' class, with the same arguments, state and results. Only `update` is its own.

    Its rules are not COCO's. For those, use `gpucoco.PanopticEvaluator`.
    """

    def _segments(self, slots: Integers, labels: Integers, categories: NDArray[Any]) -> _Segments:
        """The arguments have a value for each pair of labels."""
        distinct, which = np.unique(categories, return_inverse=True)
        classes = np.array([self.cat_id_to_continuous_id.get(each, _VOID) for each in distinct.tolist()])[which]
        is_thing = np.isin(distinct, list(self.things))[which]
        keys = slots << 32 | np.where(is_thing, labels + LABEL_LIMIT, 2 * LABEL_LIMIT + 1 + classes)
        _, firsts, of_pair = np.unique(keys, return_index=True, return_inverse=True)
        return _Segments(classes[firsts], of_pair)

    @never_compiled
    def update(self, preds: torch.Tensor, target: torch.Tensor) -> None:
        """Add a batch. Each side is [B, ..., 2], with each pixel's category and instance."""
        are_tensors = isinstance(preds, torch.Tensor) and isinstance(target, torch.Tensor)
        if not (are_tensors and preds.shape == target.shape and preds.shape[2:][-1:] == (2,) and preds.numel()):
            return super().update(preds, target)  # It words the errors.
        (found_labels, found_category), (true_labels, true_category) = _joined(preds), _joined(target)
        slots, true_ids, found_ids, pixels = self._count_pairs(found_labels, true_labels)
        found = self._segments(slots, found_ids, found_category(found_ids))
        truth = self._segments(slots, true_ids, true_category(true_ids))
        found_class, true_class = found.class_[found.of_pair], truth.class_[truth.of_pair]
        if not self.allow_unknown_preds_category and (found_class == _VOID).any():
            unknown = np.unique(found_category(found_ids[found_class == _VOID]))[:10].tolist()
            raise InvalidAnnotation(
                f"Unknown categories found: preds has {unknown}. Add them to things or stuffs, or pass "
                "allow_unknown_preds_category=True to make them void"
            )
        found_area, true_area = found.areas(pixels), truth.areas(pixels)
        on_void, under_void = found.areas(pixels * (true_class == _VOID)), truth.areas(pixels * (found_class == _VOID))

        rows = np.flatnonzero((found_class == true_class) & (true_class != _VOID))
        overlaps, overlap = np.unique(truth.of_pair[rows] << 32 | found.of_pair[rows], return_inverse=True)
        true, predicted = overlaps >> 32, overlaps & 0xFFFFFFFF
        shared = np.bincount(overlap, pixels[rows], len(overlaps)).astype(np.int64)
        iou = _ratio(shared, (found_area - on_void)[predicted] + (true_area - under_void)[true] - shared)
        is_match = iou > 0.5
        is_false = (found.class_ != _VOID) & (_ratio(on_void, found_area) <= 0.5)
        is_missed = (truth.class_ != _VOID) & (_ratio(under_void, true_area) <= 0.5)
        is_false[predicted[is_match]] = is_missed[true[is_match]] = False

        # Float64 adds float32 values between 0.5 and 1 exactly, so their order changes no bit.
        size = len(self.iou_sum)
        matched = truth.class_[true[is_match]]
        sums = [np.bincount(matched, iou[is_match], size)]
        sums += [np.bincount(each, None, size) for each in (matched, found.class_[is_false], truth.class_[is_missed])]
        states = self.iou_sum, self.true_positives, self.false_positives, self.false_negatives
        for state, added in zip(states, torch.from_numpy(np.stack(sums)).to(self.iou_sum.device), strict=True):
            state += added.to(state.dtype)

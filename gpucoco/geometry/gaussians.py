"""Probabilistic IoU of oriented boxes, by which Ultralytics scores them."""

from __future__ import annotations

import math

import numpy as np

from gpucoco.backend import Array, Packed, Table
from gpucoco.data.reader import DeviceBatch
from gpucoco.geometry.base import GroundTruth
from gpucoco.geometry.oriented import OrientedBoxes


def _shapes(detections: DeviceBatch, ground_truth: GroundTruth) -> Table:
    return detections.columns | {"gt_corners": ground_truth.columns["corners"]}


class Gaussians(OrientedBoxes):
    """Each oriented box stands for the Gaussian that has its centre and its covariance."""

    name = "probiou"

    @property
    def _reach(self) -> float:
        """Along any axis, a pair that reaches `threshold` is at most so many times its two standard deviations apart.

        Its Bhattacharyya coefficient is at least t (2 - t), and at most exp(-gap^2 / (4 * the summed variances)).
        """
        return 2 * math.sqrt(1e-6 - math.log(self.threshold * (2 - self.threshold)))  # The margin is for rounding.

    def bounds(self, ground_truth: Table) -> Array:
        if self.threshold <= 0:
            return super().bounds(ground_truth)
        bounds = self.backend.empty(ground_truth["box"].shape, np.float64)
        corners = ground_truth["corners"]
        self.backend.launch("bound_gaussians", len(bounds), corners=corners, reach=self._reach, bounds=bounds, cost=2)
        return bounds

    def list_pairs(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> None:
        self.backend.launch(
            "list_pairs_by_gaussian",
            len(ious.order),
            list=pairs,
            index=ious.index,
            shapes=_shapes(detections, ground_truth),
            reach=self._reach,
            cost=4,
        )

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        iou = self.backend.empty(pairs.total, np.float64)
        shapes = _shapes(detections, ground_truth)
        self.backend.launch("measure_gaussians", pairs.total, list=pairs, shapes=shapes, iou=iou, cost=8)
        return iou

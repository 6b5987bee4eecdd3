"""Object keypoint similarity."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Packed
from gpucoco.backend.arrays import ABSENT
from gpucoco.data.batches import Targets
from gpucoco.pipeline.geometry.base import Candidates, Geometry, PairList
from gpucoco.pipeline.geometry.boxes import read_boxes
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.rows import BoxIous, Rows


class Keypoints(Geometry):
    @property
    def _sigmas(self) -> tuple[float, ...]:
        return tuple(self.plan.params.sigmas or ())

    def read(self, intake: Intake, rows: Rows) -> None:
        backend, count, image, joints = self.backend, intake.rows, rows["image"], self._joints(intake)
        shapes = {"points": (count, len(self._sigmas), 2), "box": (count, 4), "area": (count,)}
        columns = {name: backend.empty(shape, np.float64) for name, shape in shapes.items()}
        cost = len(self._sigmas)
        backend.launch("intake_keypoints", count, joints, image, *columns.values(), intake.status, cost=cost)
        is_truth = isinstance(intake.batch, Targets)
        if is_truth:
            labelled = columns["labelled"] = backend.empty((count, len(self._sigmas)), np.uint8)
            backend.launch("intake_visibility", count, joints, image, labelled, rows["flags"], intake.status, cost=cost)
        if is_truth or self.plan.params.detection_area == "box":
            columns |= read_boxes(intake, image, self.plan.strict)
        rows.columns |= columns

    def _joints(self, intake: Intake) -> tuple[Packed, int, int]:
        """`struct Joints` of keypoints.cu."""
        joints, given = len(self._sigmas), intake.batch.keypoints
        if not intake.rows:
            return ABSENT, joints, 0
        if intake.batch.source and isinstance(given, list):  # records, of which those that are scored must fit
            given = _rectangular(given, 3 * joints)
        view, row_axes = intake.view("keypoints", given), len(intake.shape)
        if view.shape == (*intake.shape, joints, 3):
            return view.column(row_axes), joints, view.strides[-1]
        if view.shape == (*intake.shape, 3 * joints):
            *row_strides, stride = view.strides
            return view._replace(strides=(*row_strides, 3 * stride)).column(row_axes), joints, stride
        raise intake.batch.error(
            f"keypoints has shape {list(view.shape)}, but with {joints} sigmas it must be "
            f"{[*intake.shape, joints, 3]}. For another skeleton, pass sigmas, one per keypoint"
        )

    def box_floor(self) -> float:
        """Skeletons that match may have boxes that do not overlap."""
        return 0.0

    def bounds(self, objects: Rows) -> Array:
        if self.floor <= 0:
            return super().bounds(objects)
        backend, joints = self.backend, len(self._sigmas)
        exponent = 1e-6 - math.log(self.floor)  # with a margin for rounding, which matters near a floor of 1
        reaches = backend.upload(np.sqrt(2 * exponent * _variances(self._sigmas)[0]))
        bounds = backend.empty((len(objects), 4), np.float64)
        backend.launch("bound_keypoints", len(objects), _figures(objects), joints, reaches, bounds, cost=joints)
        return bounds

    def list_pairs(self, pair_list: PairList, ious: BoxIous, detections: Rows, objects: Rows) -> None:
        if self.floor <= 0:
            super().list_pairs(pair_list, ious, detections, objects)
        else:
            arguments = pair_list, ious.spatial_index, detections["points"], len(self._sigmas)
            self.backend.launch("list_pairs_by_joints", len(ious.order), *arguments, cost=4)

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        backend, count = self.backend, candidates.pairs
        if self.plan.strict and not self.plan.params.use_cats:  # the reference looks in a category that does not exist
            return backend.zeros(count, np.float64)
        similarity, variances = backend.empty(count, np.float64), backend.upload(_variances(self._sigmas))
        backend.launch(
            "measure_keypoints",
            count,
            *(*candidates.listed(backend), detections["points"], _figures(objects)),
            *(len(self._sigmas), variances, self.floor, similarity),
            cost=4 * len(self._sigmas),
        )
        return similarity


def _figures(objects: Rows) -> tuple[Array, ...]:
    """`struct Figures` of keypoints.cu."""
    return tuple(objects[name] for name in ("points", "labelled", "box", "area"))


@functools.lru_cache(maxsize=8)
def _variances(sigmas: tuple[float, ...]) -> NDArray[np.float64]:
    variances = (np.array(sigmas) * 2) ** 2
    return np.stack([variances, 1 / variances])


def _rectangular(records: list[Any], length: int) -> Any:
    """A record of another length becomes NaN, which the intake refuses by its number."""
    unusable = [np.nan] * length
    return np.array([unusable if record is None or len(record) != length else record for record in records], np.float64)

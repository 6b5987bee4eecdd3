"""Object keypoint similarity (OKS)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Packed, Table
from gpucoco.backend.arrays import ABSENT
from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.base import DeviceBatch, Geometry, GroundTruth, Side
from gpucoco.geometry.boxes import box_input, read_boxes

if TYPE_CHECKING:
    from gpucoco.config import Config
    from gpucoco.stages.intake import BatchReader

_PERSON_SIGMAS = (0.26, 0.25, 0.25, 0.35, 0.35, 0.79, 0.79, 0.72, 0.72, 0.62, 0.62, 1.07, 1.07, 0.87, 0.87, 0.89, 0.89)


class Keypoints(Geometry):
    """Rows get a column `points` [J, 2], and ground truth also `labelled` [J]."""

    name = "keypoints"
    column = "keypoints"
    record_field = "keypoints"
    dataset_fields = ("num_keypoints",)
    parameters = ("sigmas",)
    default_sigmas = tuple(sigma / 10 for sigma in _PERSON_SIGMAS)
    default_caps = (20,)
    area_labels = ("all", "medium", "large")
    reports_recall_by_iou = True
    area_share = 0.53  # xtcocotools takes this share for pose sets that have no areas, such as CrowdPose.
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0, "points": 1e30}

    @classmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        return {"keypoints": dataset.keypoints}

    @classmethod
    def dataset_facts(cls, dataset: Dataset) -> NDArray[np.uint8]:
        facts = enum("Fact")
        counted = dataset.num_keypoints
        return np.uint8((counted == 0) * facts["HAS_NO_KEYPOINTS"] | (counted > 0) * facts["COUNTS_KEYPOINTS"])  # type: ignore[return-value]

    @classmethod
    def hashed(cls, dataset: Dataset, rows: NDArray[np.intp]) -> Iterator[Any]:
        yield dataset.boxes[rows]
        yield [dataset.keypoints[row] for row in rows]

    @classmethod
    def corrections(cls, config: Config) -> Iterator[tuple[str, str]]:
        if not config.params.use_cats:
            yield (
                "use_cats",
                'without categories pycocotools matches no keypoints; gpucoco does. parity="strict" copies its zeros',
            )

    @functools.cached_property
    def _variances(self) -> NDArray[np.float64]:
        """[J]: the square of twice each sigma."""
        return np.asarray((np.array(self.config.params.sigmas) * 2) ** 2)

    @functools.cached_property
    def _variances_on_device(self) -> Array:
        """[2, J]: the variances and their reciprocals."""
        return self.backend.upload(np.stack([self._variances, 1 / self._variances]))

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        backend = self.backend
        joints = len(self._variances)
        for reader, batch in sides:
            rows = reader.rows
            columns = batch.columns
            columns["points"] = backend.empty((rows, joints, 2), np.float64)
            columns["box"] = backend.empty((rows, 4), np.float64)
            columns["area"] = backend.empty(rows, np.float64)
            if reader.is_ground_truth or self.config.protocol.reads_detected_visibility:
                columns["labelled"] = backend.empty((rows, joints), np.uint8)
            given = self._keypoint_input(reader)
            backend.launch("intake_keypoints", rows, given=given, out=columns, status=reader.status, cost=joints)
            if reader.is_ground_truth and reader.batch.areas is not None and not self.config.derives_areas:
                self._read_needed_boxes(reader, columns)
            elif reader.is_ground_truth or self.config.params.detection_area == "box":
                columns |= read_boxes(reader, columns["image"], self.config.strict)

    def _read_needed_boxes(self, reader: BatchReader, columns: Table) -> None:
        """For ground truth with areas. Malformed boxes count as absent, which only a pose that needs one refuses."""
        try:
            boxes = box_input(reader, self.config.strict)
        except InvalidAnnotation:
            boxes = {"column": ABSENT, "format": 0, "is_ground_truth": 1, "refuse_negative": 0}
        given = {"boxes": boxes, "areas": reader.column("areas"), "joints": len(self._variances)}
        self.backend.launch("intake_pose_boxes", reader.rows, **given, out=columns, status=reader.status)

    def _keypoint_input(self, reader: BatchReader) -> dict[str, Any]:
        joints = len(self._variances)
        if not reader.rows:
            return {"column": ABSENT, "joints": joints, "value_stride": 0}
        given = reader.batch.keypoints
        if reader.batch.source and isinstance(given, list):
            # A record of another length becomes NaN, which is refused by its number if the record is scored.
            unusable = [np.nan] * (3 * joints)
            given = np.array([unusable if each is None or len(each) != 3 * joints else each for each in given], float)
        view = reader.view("keypoints", given)
        value_stride = view.strides[-1] if view.strides else 0
        if view.shape == (*reader.shape, 3 * joints):
            view = view._replace(strides=(*view.strides[:-1], 3 * value_stride))
        elif view.shape != (*reader.shape, joints, 3):
            raise reader.batch.error(
                f"keypoints has shape {list(view.shape)}, but with {joints} sigmas it must be "
                f"{[*reader.shape, joints, 3]}. For another skeleton, pass sigmas, one per keypoint"
            )
        return {"column": view.column(len(reader.shape)), "joints": joints, "value_stride": value_stride}

    def box_threshold(self) -> float:
        """Skeletons that match may have boxes that do not overlap."""
        return 0.0

    def bounds(self, ground_truth: Table) -> Array:
        if self.threshold <= 0:
            return super().bounds(ground_truth)
        backend = self.backend
        joints = len(self._variances)
        exponent = 1e-6 - math.log(self.threshold)  # The margin is for rounding, which matters near a threshold of 1.
        reaches = backend.upload(np.sqrt(2 * exponent * self._variances))
        bounds = backend.empty(ground_truth["box"].shape, np.float64)
        backend.launch(
            "bound_keypoints",
            len(bounds),
            poses=ground_truth,
            joints=joints,
            reaches=reaches,
            bounds=bounds,
            cost=joints,
        )
        return bounds

    def list_pairs(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> None:
        if self.threshold <= 0:
            return super().list_pairs(pairs, ious, detections, ground_truth)
        points = detections.columns["points"]
        joints = len(self._variances)
        self.backend.launch(
            "list_pairs_by_joints", len(ious.order), list=pairs, index=ious.index, points=points, joints=joints, cost=4
        )

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        backend = self.backend
        if self.config.strict and not self.config.params.use_cats:
            # The reference looks in a category that is not there.
            return backend.zeros(pairs.total, np.float64)
        oks = backend.empty(pairs.total, np.float64)
        backend.launch(
            "measure_keypoints",
            pairs.total,
            list=pairs,
            points=detections.columns["points"],
            poses=ground_truth.columns,
            joints=len(self._variances),
            variances=self._variances_on_device,
            threshold=self.threshold,
            oks=oks,
            cost=4 * len(self._variances),
        )
        return oks

    @classmethod
    def export(cls, reader: BatchReader, image: Array, rows: NDArray[np.intp]) -> list[Any]:
        points = reader.backend.to_host(reader.batch.keypoints, "keypoints")
        joints = points.shape[len(reader.shape) :]
        is_shaped = joints[1:] == (3,) or (len(joints) == 1 and joints[0] % 3 == 0)
        if points.shape[: len(reader.shape)] != reader.shape or not is_shaped or points.dtype.kind not in "iuf":
            shape = ", ".join(map(str, reader.shape))
            raise reader.batch.error(f"keypoints has shape {list(points.shape)}; it must be [{shape}, J, 3] numbers")
        points = points.reshape(reader.rows, -1)[rows].astype(np.float64)
        if not (finite := np.isfinite(points).all(axis=1)).all():
            raise reader.batch.error(
                f"{reader.describe_row(int(rows[finite.argmin()]))}: keypoints must be finite numbers"
            )
        return list(points.tolist())

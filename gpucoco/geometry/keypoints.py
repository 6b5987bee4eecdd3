"""Object keypoint similarity (OKS)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Packed, Table
from gpucoco.backend.arrays import ABSENT
from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.errors import InvalidAnnotation, option
from gpucoco.geometry.base import Geometry, GroundTruth, Outline, Settings, Side
from gpucoco.geometry.boxes import NO_BOXES, box_input, read_boxes
from gpucoco.protocols import Figure, Protocol

_PERSON_SIGMAS = (0.26, 0.25, 0.25, 0.35, 0.35, 0.79, 0.79, 0.72, 0.72, 0.62, 0.62, 1.07, 1.07, 0.87, 0.87, 0.89, 0.89)
# Pairs of COCO's 17 keypoints: the face, the arms, the trunk and the legs.
_PERSON_LIMBS = (
    *((3, 1), (1, 0), (0, 2), (2, 4)),
    *((9, 7), (7, 5), (5, 6), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12)),
    *((11, 13), (13, 15), (12, 14), (14, 16)),
)


def invisible_pose_findings(invisible: int, poses: int) -> Iterator[tuple[str, str]]:
    """A few such poses are a model's way to say that it saw nothing."""
    if invisible >= max(1, 0.9 * poses):
        yield (
            "invisible",
            f"{invisible:,} of the {poses:,} detected poses have no visibility above 0, and are left out, as in "
            "xtcocotools. Set each keypoint's third number to its confidence, or to 1",
        )


class Keypoints(Geometry):
    """Rows get a column `points` [J, 2], and ground truth also `labelled` [J]."""

    name = "keypoints"
    similarity_name = "OKS"
    column = "keypoints"
    record_field = "keypoints"
    dataset_fields = ("num_keypoints",)
    default_sigmas = tuple(sigma / 10 for sigma in _PERSON_SIGMAS)
    default_caps = (20,)
    area_labels = ("all", "medium", "large")
    area_share = 0.53  # xtcocotools takes this share for pose sets that have no areas, such as CrowdPose.
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0, "points": 1e30}

    @classmethod
    def fits(cls, protocol: Protocol) -> bool:
        return not protocol.is_federated

    @classmethod
    def own_parameters(cls, settings: Settings) -> dict[str, Any]:
        return {"sigmas": settings.sigmas}

    @classmethod
    def coco_figures(cls, caps: tuple[int, ...], strict: bool) -> tuple[list[Figure], list[Figure]]:
        cap = cls.default_caps[-1] if cls.default_caps[-1] in caps or strict else caps[-1]
        return cls._block("AP", cap, cap), cls._block("AR", cap, cap)

    @classmethod
    def further_caps(cls, caps: tuple[int, ...], main_cap: int) -> tuple[int, ...]:
        return tuple(cap for cap in caps if cap != main_cap)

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
    def accepting_negative_sizes(cls, boxes: NDArray[np.float64]) -> NDArray[np.float64]:
        return boxes  # A pose needs only an area.

    @classmethod
    def corrections(cls, settings: Settings) -> Iterator[tuple[str, str]]:
        if not settings.use_cats:
            yield (
                "use_cats",
                f"without categories pycocotools matches no keypoints; gpucoco does. {option('parity', 'strict')} "
                "copies its zeros",
            )

    @classmethod
    def missing_area_findings(cls, settings: Settings, subject: Callable[[], str | None]) -> Iterator[tuple[str, str]]:
        if settings.protocol.reads_pose_areas and (named := subject()):
            yield (
                "estimated areas",
                f"{named} object(s) have no area, which scales keypoint distances. {cls.area_share} of the box is "
                "used, as in xtcocotools. Give areas to choose another scale",
            )

    @cached_property
    def _variances(self) -> NDArray[np.float64]:
        """[J]: the square of twice each sigma."""
        return np.asarray((np.array(self.settings.sigmas) * 2) ** 2)

    @cached_property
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
            if reader.is_ground_truth or self.settings.protocol.reads_detected_visibility:
                columns["labelled"] = backend.empty((rows, joints), np.uint8)
            given = self._keypoint_input(reader)
            backend.launch("intake_keypoints", rows, given=given, out=columns, status=reader.status, cost=joints)
            if reader.is_ground_truth and reader.batch.areas is not None and self.settings.protocol.reads_pose_areas:
                self._read_needed_boxes(reader, columns)
            elif reader.is_ground_truth or self.settings.detection_area == "box":
                columns |= read_boxes(reader, columns["image"], self.settings.strict)

    def _read_needed_boxes(self, reader: BatchReader, columns: Table) -> None:
        """For ground truth with areas. Malformed boxes count as absent, which only a pose that needs one refuses."""
        try:
            boxes = box_input(reader, self.settings.strict)
        except InvalidAnnotation:
            boxes = NO_BOXES | {"is_ground_truth": 1}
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
        if view.shape not in ((*reader.shape, 3 * joints), (*reader.shape, joints, 3)):
            raise reader.batch.error(
                f"keypoints has shape {list(view.shape)}, but with {joints} sigmas it must be "
                f"{[*reader.shape, joints, 3]}. For another skeleton, pass {option('sigmas')}, one per keypoint"
            )
        column, value_stride = reader.points(view, parts=joints, values=3)
        return {"column": column, "joints": joints, "value_stride": value_stride}

    def read_areas(self, reader: BatchReader, out: DeviceBatch) -> None:
        if not reader.is_ground_truth:
            super().read_areas(reader, out)
        elif self.settings.protocol.reads_pose_areas:
            self._take_areas(
                reader, out, reader.optional_column("areas"), np.nan if self.settings.strict else self.area_share
            )
        else:
            self._take_areas(reader, out, ABSENT, self.area_share)

    def filter_detections(self, detections: Table) -> Table:
        if not self.settings.protocol.reads_detected_visibility:
            return detections
        scored_area = self.backend.empty(len(detections["area"]), np.float64)
        self.backend.launch(
            "set_aside_invisible",
            len(scored_area),
            **{name: detections[name] for name in ("image", "labelled", "points", "score", "area")},
            joints=len(self._variances),
            far_away=self.matching_nothing["points"],
            scored_area=scored_area,
            cost=4,
        )
        return detections | {"area": scored_area}

    def bounds(self, ground_truth: Table) -> Array:
        """Skeletons that match may have boxes that do not overlap, so each is bounded by its joints' reach."""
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
        points = detections.columns["points"]
        joints = len(self._variances)
        self.backend.launch(
            "list_pairs_by_joints", len(ious.order), list=pairs, index=ious.index, points=points, joints=joints, cost=4
        )

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        backend = self.backend
        if self.settings.strict and not self.settings.use_cats:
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
    def export(cls, reader: BatchReader, read: DeviceBatch, rows: NDArray[np.intp]) -> list[Any]:
        points = reader.backend.to_host(reader.batch.keypoints, "keypoints")
        joints = points.shape[len(reader.shape) :]
        is_shaped = joints[1:] == (3,) or (len(joints) == 1 and joints[0] % 3 == 0)
        if points.shape[: len(reader.shape)] != reader.shape or not is_shaped or points.dtype.kind not in "iuf":
            shape = ", ".join(map(str, reader.shape))
            raise reader.batch.error(f"keypoints has shape {list(points.shape)}; it must be [{shape}, J, 3] numbers")
        if reader.batch.frame is not None:
            in_image = reader.in_image_pixels(reader.view("keypoints"), parts=math.prod(joints) // 3, values=3)
            points = reader.backend.download(in_image.owner)
        points = points.reshape(reader.rows, -1)[rows].astype(np.float64)
        if not (finite := np.isfinite(points).all(axis=1)).all():
            raise reader.batch.error(
                f"{reader.describe_row(int(rows[finite.argmin()]))}: keypoints must be finite numbers"
            )
        return list(points.tolist())

    @classmethod
    def outline(cls, shape: Any) -> Outline:
        """Points with visibility 0 are left out, unless a detector gives that for all of its points."""
        joints = np.nan_to_num(np.asarray(shape, np.float64).reshape(-1, 3))
        points, visible = joints[:, :2], joints[:, 2] > 0
        shown = np.where(visible.any(), visible, points.any(axis=1))
        limbs = [points[list(limb)] for limb in _PERSON_LIMBS if len(joints) == 17 and shown[list(limb)].all()]
        return Outline(limbs, is_closed=False, dots=list(points[shown]))

    @classmethod
    def dataset_shapes(cls, dataset: Dataset, protocol: Protocol) -> Any:
        return dataset.poses(protocol.pose_parts) if protocol.pose_parts else dataset.keypoints

    @classmethod
    def takes_part(cls, shape: Any, protocol: Protocol) -> bool:
        return not protocol.reads_detected_visibility or bool((np.ravel(shape)[2::3] > 0).any())

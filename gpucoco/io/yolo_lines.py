"""The grammar of YOLO's lines. Each has a class index and then, in fractions of the image's size, one of these:

    a box        x y w h, where x and y are the centre's
    a polygon    x1 y1 x2 y2 x3 y3 ...; with four points it is also an oriented box
    a pose       a box, and then x y or x y visibility for each keypoint

A prediction ends with its confidence, from 0 to 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import starts
from gpucoco.errors import worded
from gpucoco.io.derived_boxes import measure_corners
from gpucoco.io.lines import Lines

Pose = tuple[int, int]  # The number of keypoints, and how many numbers each has.
LARGEST_FRACTION = 2  # A label may stick out of its image, but larger numbers are pixels.
LARGEST_STRAY = 8  # A model that does not clip its boxes may go so far now and then.
NO_KEYPOINT = -1
_SAVE_CONF = "a confidence, which Ultralytics writes with save_conf=True"
_TRACK_ID = "Save predictions with save_conf=True and without track ids"
_KPT_SHAPE = "the ground truth needs keypoints, with their kpt_shape in a data.yaml"


def _in_pixels() -> str:
    return (
        "seems to be in pixels, but YOLO's numbers are fractions of the image's size. For boxes in pixels, "
        + worded(
            "name their box_format: in Dataset.load for a folder of labels, or with gpucoco.io.BoxFolder for results",
            "name their format: with --gt-box-format for a folder of labels, or with --box-format for results",
        )
    )


def _sticks_out(boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """[N]: whether each centred box [N, 4] has a negative size, or lies clearly beyond its image."""
    is_out = np.zeros(len(boxes), np.bool_)
    for centre, side in (boxes.T[::2], boxes.T[1::2]):
        is_out |= (np.abs(centre - 0.5) + side / 2 > 0.52) | (side < 0)
    return is_out


class Shapes:
    """The shapes that some lines hold, in pixels. A line that does not fit is refused with the likely cause.

    Args:
        sizes: [I, 2]: the height and width of the image of each of the lines' files.
        allowed_poses: Gives the poses that the ground truth allows for. It may have to decode them, which boxes spare.

    Attributes:
        numbers: All the lines' numbers, of which line n has those from `ends[n]` up to `ends[n + 1]`.
        labels: [N]: the class indices.
        scores: [N]: the confidences of predictions.
        boxes: [N, 4]: xywh. A polygon has the box around it.
        areas: [N]: that of the polygon or else the box. A pose's is NaN, which leaves it to the IoU type.
        corners: [N, 8], if every line has four points.
        keypoints: [N, 3J], if the lines are poses.
    """

    def __init__(
        self, lines: Lines, sizes: NDArray[np.int64], allowed_poses: Callable[[], Sequence[Pose]], *, has_scores: bool
    ) -> None:
        self.lines = lines
        self._has_scores = has_scores
        self.numbers, counts = lines.all_numbers()
        self.ends = starts(counts)
        self._first = self.ends[:-1] + 1  # The position in `numbers` of each line's first coordinate.
        self.lengths = counts - 1 - has_scores
        self.scale = sizes[:, ::-1].astype(np.float64).take(lines.file, axis=0)
        self.scores = self.numbers[self.ends[1:] - 1]
        labels = self.numbers[self.ends[:-1]]
        is_index = (labels >= 0) & (labels < 2**31) & (labels == np.floor(labels))
        lines.refuse(~is_index, "must begin with a class index, which is a whole number from 0")
        self.labels = labels.astype(np.int64)
        poses = () if has_scores and (self.lengths <= 4).all() else allowed_poses()
        with np.errstate(all="ignore"):  # The intake names a prediction that is not finite.
            self.pose = self._choose_pose(poses)
            self.is_box = self._check_lengths(poses)
            self._check_values()
            self._measure()

    def _columns(self, rows: Any, count: int) -> NDArray[np.float64]:
        """[rows, count]: the first coordinates of some lines."""
        return np.asarray(self.numbers[self._first[rows, None] + np.arange(count)])

    def _table(self) -> NDArray[np.float64] | None:
        """[N, W]: the lines' numbers after the class, if they all have equally many."""
        is_even = len(self.lengths) and (self.lengths == self.lengths[0]).all()
        return self.numbers.reshape(len(self.lengths), -1)[:, 1:] if is_even else None

    def _choose_pose(self, poses: Sequence[Pose]) -> Pose | None:
        if self._has_scores:  # A detector's boxes may be scored against poses too.
            return next((pose for pose in poses if (self.lengths[:1] == 4 + pose[0] * pose[1]).any()), None)
        if poses:
            return poses[0]
        # Without a description, labels are poses if every third number after the box is a visibility.
        if (table := self._table()) is None or table.shape[1] < 7 or (table.shape[1] - 4) % 3:
            return None
        return (table.shape[1] // 3 - 1, 3) if np.isin(table[:, 6::3], (0, 1, 2)).all() else None

    def _check_lengths(self, poses: Sequence[Pose]) -> NDArray[np.bool_]:
        """[N]: whether each line begins with a box."""
        lengths = self.lengths
        is_box = np.ones(len(lengths), np.bool_)
        if self.pose or (poses and (lengths[:1] > 5).any()):
            joints, width = self.pose or poses[0]
            wanted = f"a box and {joints} keypoints of {width} numbers each"
            spare = lengths - 4 - joints * width
        else:
            wanted = "and x y w h or a polygon's points"
            is_box = lengths == 4
            spare = np.where(lengths < 4, -1, lengths & 1)
            if self._has_scores and ((lengths > 4) & (spare == 0)).any():
                self._refuse_boxes_among_outlines(is_box)
                is_box[:] = False
                spare = lengths % 2  # The outline of a tiny mask may have fewer than three points.
        if spare.any():
            row = int(np.flatnonzero(spare)[0])
            ending = f", and then {_SAVE_CONF}" if self._has_scores else ""
            problem = f"must be a class, {wanted}{ending}"
            if spare[row] == 1 and not self._has_scores:
                problem += ". Its last number may be a confidence or a track id; give the ground truth first"
            elif spare[row] == 1 and self.scores[row] >= 1 and self.scores[row] % 1 == 0:
                problem = f"seems to end with a track id, after its confidence. {_TRACK_ID}"
            self.lines.refuse(spare != 0, problem)
        return is_box

    def _refuse_boxes_among_outlines(self, has_four: NDArray[np.bool_]) -> None:
        """A model gives one kind of shape. An outline of two points runs along a row, a column or a diagonal."""
        points = self._columns(has_four, 4)
        across, down = np.abs((points[:, 2:] - points[:, :2]) * self.scale[has_four]).T
        is_box = has_four.copy()
        is_box[has_four] = np.minimum(np.minimum(across, down), np.abs(across - down)) > 1
        self.lines.refuse(is_box, "is a box, but other lines are polygons. Keep each model's predictions apart")

    def _check_values(self) -> None:
        lines = self.lines
        numbers = self.numbers
        if not len(numbers):
            return
        if not self._has_scores and not np.isfinite(numbers).all():
            lines.refuse(
                np.logical_or.reduceat(~np.isfinite(numbers), self.ends[:-1]), "has a number that is not finite"
            )
        self._refuse_pixels()
        if self._has_scores:
            lines.refuse(
                np.isfinite(self.scores) & ((self.scores < 0) | (self.scores > 1)),
                f"must end with a confidence from 0 to 1, and not with a track id or a percentage. {_TRACK_ID}",
            )
        elif not self.is_box.all():
            is_marked = np.minimum.reduceat(numbers, self.ends[:-1]) == NO_KEYPOINT
            lines.refuse(is_marked & ~self.is_box, f"has -1, which marks a missing keypoint. If so, {_KPT_SHAPE}")
        if self.pose is None and (table := self._table()) is not None:
            if self.is_box.all():
                self._refuse_other_orders(table)
            else:
                self._refuse_undeclared_poses(table[:, : self.lengths[0]])

    def _refuse_pixels(self) -> None:
        """Predictions a few times their image's size are fractions too, if nine in ten of the folder's plainly are."""
        is_large = (self.numbers > LARGEST_FRACTION) | (self.numbers < -LARGEST_FRACTION)
        is_large[self.ends[:-1]] = False
        if not is_large.any():
            return
        positions = np.flatnonzero(is_large & np.isfinite(self.numbers))  # The intake names what is not finite.
        rows = np.searchsorted(self.ends, positions, side="right") - 1
        # A model may put one stray point anywhere.
        is_beyond = np.bincount(rows, minlength=len(self.lengths)) > 2 * self._has_scores
        if self._has_scores and 10 * is_beyond.sum() <= len(is_beyond):
            far = rows[np.abs(self.numbers[positions]) > LARGEST_STRAY]
            is_beyond &= np.bincount(far, minlength=len(is_beyond)) > 0
        self.lines.refuse(is_beyond, _in_pixels())

    def _refuse_other_orders(self, table: NDArray[np.float64]) -> None:
        """Refuses boxes of which many leave their images as they are read, and hardly any in another order."""
        is_out = _sticks_out(table[:, :4])
        if is_out.sum() < max(3, len(table) / 10):
            return
        orders = {"corners": np.c_[(table[:, :2] + table[:, 2:4]) / 2, table[:, 2:4] - table[:, :2]]}
        if self._has_scores:
            orders["its confidence second"] = table[:, 1:]
        for order, boxes in orders.items():
            wanted = "class, centre x, centre y, width, height" + ", confidence" * self._has_scores
            fits = 20 * _sticks_out(boxes).sum() < is_out.sum()
            self.lines.refuse(is_out & fits, f"seems to have {order}; YOLO's order is {wanted}")

    def _refuse_undeclared_poses(self, table: NDArray[np.float64]) -> None:
        """Read as a polygon, a pose has its box's size for a second point, which lies far from all the others."""

        def share_in_box(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
            across = np.abs(x - table[:, :1]) <= 0.6 * table[:, 2:3]
            return float((across & (np.abs(y - table[:, 1:2]) <= 0.6 * table[:, 3:4])).mean())

        for width in (2, 3):
            if (joints := table[:, 5::width].shape[1]) >= 3 and share_in_box(table[:, 2:3], table[:, 3:4]) < 0.5:
                x, y = (table[:, 4 + axis :: width][:, :joints] for axis in (0, 1))
                is_pose = np.bool_(share_in_box(x, y) > 0.8)
                self.lines.refuse(is_pose, f"seems to be a box and keypoints, for which {_KPT_SHAPE}")

    def _measure(self) -> None:
        count = len(self.lengths)
        scale = self.scale
        table = self._table() if self.is_box.all() else None
        boxed = slice(None) if table is not None else self.is_box
        self.centred = self._columns(boxed, 4) if table is None else table[:, :4]
        self.boxes = np.zeros((count, 4))
        for axis in (0, 1):  # NumPy is several times quicker on one column than on two.
            centre, side = self.centred.T[axis::2]
            self.boxes[boxed, axis] = (centre - side / 2) * scale[boxed, axis]
            self.boxes[boxed, axis + 2] = side * scale[boxed, axis]
        if not self._has_scores:
            self.lines.refuse((self.boxes[:, 2] < 0) | (self.boxes[:, 3] < 0), "has a negative width or height")
        self.areas = self.boxes[:, 2] * self.boxes[:, 3]

        self.keypoints = None
        if self.pose:
            joints, width = self.pose
            self.points = self._columns(slice(None), 4 + joints * width)[:, 4:].reshape(count, joints, width)
            # Where a keypoint has no visibility, negative coordinates mark it as not labelled.
            visible = self.points[..., 2:] if width == 3 else 2.0 * (self.points >= 0).all(axis=2, keepdims=True)
            points = np.concatenate([self.points[..., :2] * scale[:, None], visible], axis=2)
            self.keypoints = points.reshape(count, 3 * joints)
            self.areas[:] = np.nan

        self.corners = None
        self._polygons: list[tuple[NDArray[np.intp], NDArray[np.float64]]] = []
        for length in np.unique(self.lengths[~self.is_box & (self.lengths > 0)]).tolist():
            rows = np.flatnonzero(~self.is_box & (self.lengths == length))
            points = self._columns(rows, length) * np.tile(scale[rows], length // 2)
            self.boxes[rows], self.areas[rows] = measure_corners(points)
            self._polygons.append((rows, points))
            if length == 8 and len(rows) == count:
                self.corners = points

    def lacks_corners(self) -> str | None:
        """Why the lines cannot be scored as oriented boxes, or None if they can."""
        if self.corners is not None or not len(self.lengths):
            return None
        row = int((self.is_box | (self.lengths != 8)).argmax())
        return str(self.lines.error(row, "it must have four corners to be scored as an oriented box"))

    def are_oriented(self) -> bool:
        """Whether the lines are oriented boxes: four corners each, which mostly make about a parallelogram."""
        if self.corners is None:
            return False
        a, b, c, d = self.corners.reshape(-1, 4, 2).transpose(1, 0, 2)
        return bool((np.hypot(*(a + c - b - d).T) <= 0.15 * np.hypot(*(a - c).T)).mean() > 0.5)

    def segmentations(self) -> list[Any] | None:
        """Each line's polygon, or None if no line has one. A box among polygons has its outline."""
        if not self._polygons:
            return None
        outlines = np.cumsum(self.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)[:, [0, 1, 0, 3, 2, 3, 2, 1]]
        polygons = outlines.tolist()
        for rows, points in self._polygons:
            points = np.tile(points, 3) if points.shape[1] < 6 else points  # A polygon needs three points.
            for row, polygon in zip(rows.tolist(), points.tolist(), strict=True):
                polygons[row] = polygon
        return [[polygon] for polygon in polygons]

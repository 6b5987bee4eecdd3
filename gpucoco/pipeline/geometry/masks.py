"""Mask IoU and boundary IoU."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.batches import Detections
from gpucoco.masks.forms import BadLayout, Forms, spread
from gpucoco.masks.iou import MaskPairs, boundary_iou, mask_iou, read_needed_runs, tight_boxes
from gpucoco.masks.polygons import box_outlines
from gpucoco.masks.rle import Strings
from gpucoco.masks.runs import LONGEST_SIDE, BadMask, Integers, refuse_any
from gpucoco.pipeline.geometry.base import Candidates, Geometry, PairList
from gpucoco.pipeline.geometry.boxes import read_boxes
from gpucoco.pipeline.intake import Intake
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import BoxIous, Rows


@contextmanager
def naming_records(intake: Intake) -> Iterator[None]:
    """Words the codec's errors as the intake's."""
    field = intake.batch.field_name("masks")
    try:
        yield
    except BadLayout as error:
        raise intake.batch.error(f"{field} {error}") from None
    except BadMask as error:
        raise intake.batch.error(f"{intake.describe_row(error.row)}: {field} {error.problem}") from None


def read_forms(intake: Intake, kept: NDArray[np.bool_]) -> Forms:
    batch = intake.batch
    if not intake.rows:
        return Forms([], [], kept)
    # As in loadRes, a result that has a box and no mask is scored as the box's outline.
    boxes_stand_in = isinstance(batch, Detections) and batch.source and batch.boxes is not None
    if batch.masks is None and not boxes_stand_in:
        raise BadLayout('must be given to score masks, and for detection_area="mask"')
    stacks, entries = ([], [None] * intake.rows) if batch.masks is None else spread(batch.masks, intake.shape)
    if boxes_stand_in and not stacks and isinstance(entries, list) and not all(entries):
        entries = entries.copy()
        boxes = intake.backend.to_host(batch.boxes, "boxes").reshape(-1, 4)
        outlined = np.flatnonzero(np.array([entry is None for entry in entries]) & ~np.isnan(boxes).any(axis=1))
        for row, outline in zip(outlined.tolist(), box_outlines(boxes[outlined]), strict=True):
            entries[row] = outline
    return Forms(stacks, entries, kept)


class _Side(NamedTuple):
    """Detections or ground truth whose masks are sorted by form."""

    intake: Intake
    rows: Rows
    image: NDArray[np.int32]
    forms: Forms


def _adopt_sizes(sizes: Integers, sides: Sequence[_Side], first_image: int) -> None:
    """Gives each image that has no size that of its first mask that has one."""
    for side in sides:
        rows = np.flatnonzero(side.forms.sizes[:, 0])
        rows = rows[sizes[side.image[rows] - first_image, 0] == 0]
        images, first = np.unique(side.image[rows], return_index=True)
        sizes[images - first_image] = side.forms.sizes[rows[first]]


def _overrule_records(sizes: Integers, objects: _Side) -> None:
    """Gives an image the size of its objects' RLEs if they all agree, since pycocotools never reads its record then.

    A polygon has the size 0 so far, so an image with one keeps the size of its record, on which the polygon is drawn.
    """
    kept = objects.image >= 0
    image, own = objects.image[kept], objects.forms.sizes[kept]
    agreed = np.zeros_like(sizes)
    agreed[image] = own
    agreed[image[(own != agreed[image]).any(axis=1)]] = 0
    np.copyto(sizes, agreed, where=agreed > 0)


class Segmentations(Geometry):
    """Rows get a column `mask`, which points into the pool `runs`. All masks of an image have one size."""

    def __init__(self, backend: Backend, plan: Plan, floor: float) -> None:
        super().__init__(backend, plan, floor)
        self._targets: tuple[weakref.ref[Intake], weakref.ref[Rows]] | None = None

    def read(self, intake: Intake, rows: Rows) -> None:
        rows.columns["area"] = self.backend.upload(np.full(intake.rows, np.nan))
        if isinstance(intake.batch, Detections):
            self._read_batch(intake, rows)
        elif self.plan.dataset is None:
            # Polygons take their image's size from its detections, so targets wait for those. The update holds them.
            self._targets = weakref.ref(intake), weakref.ref(rows)
        else:
            side = self._side(intake, rows)
            sizes = self._listed_sizes.copy()
            _overrule_records(sizes, side)
            if not sizes.all():
                _adopt_sizes(sizes, [side], 0)
            has_objects = np.bincount(side.image[side.image >= 0], minlength=len(sizes)) > 0
            self.plan.dataset.cache[self._sizes_slot] = sizes, has_objects
            self._reduce(side, sizes, 0)

    @functools.cached_property
    def _sizes_slot(self) -> tuple[object, ...]:
        return "mask sizes", self.plan.params.image_ids, self.plan.params.category_ids, self.plan.lvis, self.plan.parity

    @functools.cached_property
    def _listed_sizes(self) -> Integers:
        """Of the evaluated images; 0 where the dataset does not give both sides."""
        dataset, images = self.plan.dataset, self.plan.images
        assert dataset is not None
        assert images is not None
        sizes = (
            dataset.image_sizes if images is dataset.images else dataset.image_sizes[dataset.images.find(images.array)]
        )
        return sizes * (sizes > 0).all(axis=1, keepdims=True)

    @functools.cached_property
    def _truth_sizes(self) -> tuple[Integers, NDArray[np.bool_]]:
        """Each image's size [I, 2] and whether it has objects [I], as found when the dataset's masks were prepared."""
        assert self.plan.dataset is not None
        unprepared = self._listed_sizes, np.zeros(len(self._listed_sizes), np.bool_)
        found: tuple[Integers, NDArray[np.bool_]] = self.plan.dataset.cache.get(self._sizes_slot, unprepared)
        return found

    def _dataset_sizes(self, detections: _Side, first: int, end: int) -> Integers:
        """Of the images from `first` up to `end`. The record of a rotated photo may have height and width swapped.

        The objects' RLEs tell that where there are any. On an image without objects the detections do.
        """
        sizes = self._truth_sizes[0][first:end]
        has_objects = self._truth_sizes[1][first:end]
        if has_objects.all():
            return sizes
        detected = np.zeros_like(sizes)
        _adopt_sizes(detected, [detections], first)
        swapped = ~has_objects & (detected == sizes[:, ::-1]).all(axis=1)
        return np.where(swapped[:, None], detected, sizes)

    def _side(self, intake: Intake, rows: Rows) -> _Side:
        image = self.backend.download(rows["image"])  # waits
        with naming_records(intake):
            return _Side(intake, rows, image, read_forms(intake, image >= 0))

    def _read_batch(self, intake: Intake, rows: Rows) -> None:
        sides = [self._side(intake, rows)]
        if self._targets is not None:
            target_intake, target_rows = self._targets[0](), self._targets[1]()
            assert target_intake is not None
            assert target_rows is not None
            sides.insert(0, self._side(target_intake, target_rows))
        images = np.concatenate([side.image[side.image >= 0] for side in sides])
        first, end = (int(images.min()), int(images.max()) + 1) if len(images) else (0, 1)
        if self.plan.dataset is None:
            sizes = np.zeros((end - first, 2), np.int64)
        else:
            sizes = self._dataset_sizes(sides[-1], first, end)
        if not sizes.all():
            _adopt_sizes(sizes := sizes.copy(), sides, first)
            self._check_unsized(sides[-1], sizes[:, 0] == 0, first)
            sizes[sizes == 0] = LONGEST_SIDE  # an image with nothing but polygons, which no edge cuts off
        for side in sides:
            self._reduce(side, sizes, first)
        if self.plan.params.detection_area == "box" and intake.batch.boxes is not None:
            rows.columns["area"] = read_boxes(intake, rows["image"])["area"]
        self._add_columns(sides[-1])

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        """Mask IoU does not need an image's size."""

    def _add_columns(self, detections: _Side) -> None:
        """Mask IoU needs no more."""

    def _reduce(self, side: _Side, image_sizes: Integers, first_image: int) -> None:
        intake, rows, image, forms = side
        kept, is_detections = np.flatnonzero(image >= 0), isinstance(intake.batch, Detections)
        with naming_records(intake):
            drawn_on = image[forms.polygon_rows]
            canvas = image_sizes[drawn_on - first_image]
            if self.plan.dataset is not None:  # a polygon is drawn at its record's size, even one that RLEs overrule
                np.copyto(canvas, self._listed_sizes[drawn_on], where=self._listed_sizes[drawn_on] > 0)
            forms.sizes[forms.polygon_rows] = canvas
            own, wanted = forms.sizes.take(kept, axis=0), image_sizes.take(image[kept] - first_image, axis=0)
            if (differs := own != wanted).any():
                place = differs.argmax() // 2
                raise BadMask(
                    kept[place],
                    f"has the size {own[place].tolist()}, but its image or the ground truth there has "
                    f"{wanted[place].tolist()} (height, width). Resize masks to the original image",
                )
            arguments = self.backend, intake.status, intake.batch.mask_threshold
            masks, strings = forms.survey(*arguments) if is_detections else (forms.to_runs(*arguments), None)
        area_of_box = is_detections and self.plan.params.detection_area == "box"
        rows.columns |= {"mask": masks.table, "box": tight_boxes(self.backend, masks, rows["area"], area_of_box)}
        rows.pools |= {"runs": masks.runs, **(strings._asdict() if strings else {})}

    def box_floor(self) -> float:
        """Masks that match may have tight boxes that barely overlap."""
        return sys.float_info.min if self.floor > 0 else 0.0

    def _mask_pairs(self, candidates: Candidates, detections: Rows, objects: Rows) -> MaskPairs:
        sides = (array for rows in (detections, objects) for array in (rows["mask"], rows.pools["runs"]))
        listed = MaskPairs._make((*candidates.listed(self.backend), *sides, objects["flags"], self.floor))
        if "characters" not in detections.pools:
            return listed
        return read_needed_runs(self.backend, listed, Strings._make(detections.pools[name] for name in Strings._fields))

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        return mask_iou(self.backend, self._mask_pairs(candidates, detections, objects))


class Boundaries(Segmentations):
    """Detections also get `reach`, the width of a boundary in their image."""

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        rows = detections.forms.polygon_rows
        with naming_records(detections.intake):
            refuse_any(
                rows,
                unsized[detections.image[rows] - first_image],
                "is a polygon on an image of unknown size, but boundary IoU needs the size. Give the image's height "
                "and width in a dataset, or give either side as RLEs or dense masks",
            )

    def _add_columns(self, detections: _Side) -> None:
        heights, widths = detections.forms.sizes.T
        reach = np.rint(self.plan.params.dilation_ratio * np.sqrt(heights**2 + widths**2))
        detections.rows.columns["reach"] = self.backend.upload(np.maximum(reach, 1).astype(np.int32))

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        return boundary_iou(self.backend, self._mask_pairs(candidates, detections, objects), detections["reach"])


class SizedByMask(Geometry):
    """Another geometry, whose detections get the areas of their masks."""

    def __init__(self, scored: Geometry) -> None:
        super().__init__(scored.backend, scored.plan, scored.floor)
        self._scored, self._masks = scored, Segmentations(scored.backend, scored.plan, scored.floor)
        self.is_box_iou = scored.is_box_iou

    def read(self, intake: Intake, rows: Rows) -> None:
        self._scored.read(intake, rows)
        batch = intake.batch
        if not isinstance(batch, Detections):
            return
        if batch.masks is None and batch.source and getattr(batch.areas, "dtype", None) == np.float64:
            # The reader of records has measured their RLEs and let them go.
            unmeasured = np.isnan(batch.areas) & (self.backend.download(rows["image"]) >= 0)
            with naming_records(intake):
                refuse_any(np.arange(intake.rows), unmeasured, 'must be an RLE, for detection_area="mask"')
            rows.columns["area"] = self.backend.upload(batch.areas)
        else:
            self._masks.read(intake, measured := Rows({"image": rows["image"]}))
            rows.columns["area"] = measured["area"]

    def box_floor(self) -> float:
        return self._scored.box_floor()

    def bounds(self, objects: Rows) -> Array:
        return self._scored.bounds(objects)

    def list_pairs(self, pair_list: PairList, ious: BoxIous, detections: Rows, objects: Rows) -> None:
        self._scored.list_pairs(pair_list, ious, detections, objects)

    def measure(self, candidates: Candidates, detections: Rows, objects: Rows) -> Array:
        return self._scored.measure(candidates, detections, objects)

"""Mask IoU and boundary IoU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Packed
from gpucoco.data.dataset import Dataset
from gpucoco.geometry.base import DeviceBatch, Geometry, GroundTruth, Side
from gpucoco.geometry.boxes import read_boxes
from gpucoco.geometry.masks.forms import BadLayout, Forms, spread
from gpucoco.geometry.masks.iou import MaskPairs, boundary_iou, mask_iou, read_needed_runs, tight_boxes
from gpucoco.geometry.masks.polygons import box_outlines, tidy_parts
from gpucoco.geometry.masks.rle import Strings, spell
from gpucoco.geometry.masks.runs import LONGEST_SIDE, BadMask, Integers, refuse_any

if TYPE_CHECKING:
    from gpucoco.stages.intake import BatchReader


@contextmanager
def naming_records(reader: BatchReader) -> Iterator[None]:
    """Words the codec's errors as the intake's."""
    field = reader.batch.field_name("masks")
    try:
        yield
    except BadLayout as error:
        raise reader.batch.error(f"{field} {error}") from None
    except BadMask as error:
        raise reader.batch.error(f"{reader.describe_row(error.row)}: {field} {error.problem}") from None


def read_forms(reader: BatchReader, kept: NDArray[np.bool_]) -> Forms:
    batch = reader.batch
    if not reader.rows:
        return Forms([], [], kept)
    # As in loadRes, a result that has a box and no mask is scored as the box's outline.
    boxes_stand_in = not reader.is_ground_truth and batch.source and batch.boxes is not None
    if batch.masks is None and not boxes_stand_in:
        raise BadLayout('must be given to score masks, and for detection_area="mask"')
    stacks, entries = ([], [None] * reader.rows) if batch.masks is None else spread(batch.masks, reader.shape)
    if boxes_stand_in and not stacks and isinstance(entries, list) and not all(entries):
        entries = entries.copy()
        boxes = reader.backend.to_host(batch.boxes, "boxes").reshape(-1, 4)
        outlined = np.flatnonzero(np.array([entry is None for entry in entries]) & ~np.isnan(boxes).any(axis=1))
        for row, outline in zip(outlined.tolist(), box_outlines(boxes[outlined]), strict=True):
            entries[row] = outline
    return Forms(stacks, entries, kept)


class _Side(NamedTuple):
    """Detections or ground truth whose masks are sorted by form."""

    reader: BatchReader
    rows: DeviceBatch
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

    name = "segm"
    column = "masks"
    record_field = "segmentation"
    dataset_fields = ("width", "height")
    matching_nothing: ClassVar[dict[str, float]] = {"box": 0.0, "mask": 0.0}

    @classmethod
    def dataset_columns(cls, dataset: Dataset) -> dict[str, Any]:
        return {"masks": dataset.segmentations}

    @classmethod
    def hashed(cls, dataset: Dataset, rows: NDArray[np.intp]) -> Iterator[Any]:
        yield dataset.image_sizes
        yield [dataset.segmentations[row] for row in rows]

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        # The targets come first, so that their masks decide an image's size.
        by_form = [self._side(reader, rows) for reader, rows in sides][::-1]
        if by_form[-1].reader.is_ground_truth:
            self._read_dataset(by_form[0])
        else:
            self._read_batch(by_form, dataset_truth)

    def _read_dataset(self, side: _Side) -> None:
        """Also notes each image's size [I, 2], and whether it has GTs [I]."""
        sizes = self._listed_sizes.copy()
        _overrule_records(sizes, side)
        if not sizes.all():
            _adopt_sizes(sizes, [side], 0)
        side.rows.image_sizes = sizes, np.bincount(side.image[side.image >= 0], minlength=len(sizes)) > 0
        self._reduce(side, sizes, 0)

    @functools.cached_property
    def _listed_sizes(self) -> Integers:
        """Of the evaluated images; 0 where the dataset does not give both sides."""
        dataset, images = self.config.dataset, self.config.images
        assert dataset is not None
        assert images is not None
        sizes = (
            dataset.image_sizes if images is dataset.images else dataset.image_sizes[dataset.images.find(images.array)]
        )
        return sizes * (sizes > 0).all(axis=1, keepdims=True)

    def _dataset_sizes(self, detections: _Side, dataset_truth: GroundTruth, first: int, end: int) -> Integers:
        """Of the images from `first` up to `end`. The record of a rotated photo may have height and width swapped.

        The objects' RLEs tell that where there are any. On an image without objects the detections do.
        """
        known = dataset_truth.image_sizes or (self._listed_sizes, np.zeros(len(self._listed_sizes), np.bool_))
        sizes: Integers = known[0][first:end]
        has_objects = known[1][first:end]
        if has_objects.all():
            return sizes
        detected = np.zeros_like(sizes)
        _adopt_sizes(detected, [detections], first)
        swapped = ~has_objects & (detected == sizes[:, ::-1]).all(axis=1)
        return np.where(swapped[:, None], detected, sizes)

    def _side(self, reader: BatchReader, rows: DeviceBatch) -> _Side:
        rows.columns["area"] = self.backend.upload(np.full(reader.rows, np.nan))
        image = self.backend.download(rows.columns["image"])  # waits
        with naming_records(reader):
            return _Side(reader, rows, image, read_forms(reader, image >= 0))

    def _read_batch(self, sides: Sequence[_Side], dataset_truth: GroundTruth | None) -> None:
        reader, rows, *_ = sides[-1]
        images = np.concatenate([side.image[side.image >= 0] for side in sides])
        first, end = (int(images.min()), int(images.max()) + 1) if len(images) else (0, 1)
        if dataset_truth is None:
            sizes = np.zeros((end - first, 2), np.int64)
        else:
            sizes = self._dataset_sizes(sides[-1], dataset_truth, first, end)
        if not sizes.all():
            _adopt_sizes(sizes := sizes.copy(), sides, first)
            self._check_unsized(sides[-1], sizes[:, 0] == 0, first)
            sizes[sizes == 0] = LONGEST_SIDE  # an image with nothing but polygons, which no edge cuts off
        for side in sides:
            self._reduce(side, sizes, first)
        if self.config.params.detection_area == "box" and reader.batch.boxes is not None:
            rows.columns["area"] = read_boxes(reader, rows.columns["image"])["area"]
        self._add_columns(sides[-1])

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        """Mask IoU does not need an image's size."""

    def _add_columns(self, detections: _Side) -> None:
        """Mask IoU needs no more."""

    def _reduce(self, side: _Side, image_sizes: Integers, first_image: int) -> None:
        reader, rows, image, forms = side
        kept, is_detections = np.flatnonzero(image >= 0), not reader.is_ground_truth
        with naming_records(reader):
            drawn_on = image[forms.polygon_rows]
            canvas = image_sizes[drawn_on - first_image]
            if self.config.dataset is not None:  # a polygon is drawn at its record's size, even one that RLEs overrule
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
            arguments = self.backend, reader.status, reader.batch.mask_threshold
            masks, strings = forms.survey(*arguments) if is_detections else (forms.to_runs(*arguments), None)
        area_of_box = is_detections and self.config.params.detection_area == "box"
        rows.columns |= {
            "mask": masks.table,
            "box": tight_boxes(self.backend, masks, rows.columns["area"], area_of_box),
        }
        rows.pools |= {"runs": masks.runs, **(strings._asdict() if strings else {})}

    def areas(self, reader: BatchReader, image: Array, dataset_truth: GroundTruth | None) -> Array:
        """float64 [N]: the number of pixels in each detection's mask."""
        batch = reader.batch
        if batch.masks is None and batch.source and getattr(batch.areas, "dtype", None) == np.float64:
            # The reader of records has measured their RLEs and let them go.
            unmeasured = np.isnan(np.asarray(batch.areas)) & (self.backend.download(image) >= 0)
            with naming_records(reader):
                refuse_any(np.arange(reader.rows), unmeasured, 'must be an RLE, for detection_area="mask"')
            return self.backend.upload(np.asarray(batch.areas))
        measured = DeviceBatch({"image": image})
        self.read([(reader, measured)], dataset_truth)
        return measured.columns["area"]

    def box_threshold(self) -> float:
        """Masks that match may have tight boxes that barely overlap."""
        return sys.float_info.min if self.threshold > 0 else 0.0

    def _mask_pairs(self, pairs: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> MaskPairs:
        sides = (array for rows in (detections, ground_truth) for array in (rows.columns["mask"], rows.pools["runs"]))
        listed = MaskPairs._make((pairs.detection, pairs.gt, *sides, ground_truth.columns["flags"], self.threshold))
        if "characters" not in detections.pools:
            return listed
        return read_needed_runs(self.backend, listed, Strings._make(detections.pools[name] for name in Strings._fields))

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        return mask_iou(self.backend, self._mask_pairs(pairs, detections, ground_truth))

    @classmethod
    def export(cls, reader: BatchReader, image: Array, rows: NDArray[np.intp]) -> list[Any]:
        """Compressed RLEs, except that polygons stay polygons: their image's size is not known here."""
        backend = reader.backend
        with naming_records(reader):
            forms = read_forms(reader, backend.download(image) >= 0)
            forms.sizes[forms.polygon_rows] = 1  # That is enough to have them checked.
            masks = forms.to_runs(backend, reader.status, reader.batch.mask_threshold)
        reader.wait_and_check()
        written: list[Any] = [{**rle, "counts": rle["counts"].decode()} for rle in spell(backend, masks)]
        for row, polygons in zip(forms.polygon_rows.tolist(), forms.polygons, strict=True):
            written[row] = [part for part in tidy_parts(row, polygons) if len(part) >= 6]  # Shorter ones cover nothing.
        return [written[row] for row in rows.tolist()]


class Boundaries(Segmentations):
    """Detections also get `reach`, the width of a boundary in their image."""

    name = "boundary"
    parameters = ("dilation_ratio",)

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        rows = detections.forms.polygon_rows
        with naming_records(detections.reader):
            refuse_any(
                rows,
                unsized[detections.image[rows] - first_image],
                "is a polygon on an image of unknown size, but boundary IoU needs the size. Give the image's height "
                "and width in a dataset, or give either side as RLEs or dense masks",
            )

    def _add_columns(self, detections: _Side) -> None:
        heights, widths = detections.forms.sizes.T
        reach = np.rint(self.config.params.dilation_ratio * np.sqrt(heights**2 + widths**2))
        detections.rows.columns["reach"] = self.backend.upload(np.maximum(reach, 1).astype(np.int32))

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        return boundary_iou(
            self.backend, self._mask_pairs(pairs, detections, ground_truth), detections.columns["reach"]
        )


@functools.cache
def sized_by_mask(scored: type[Geometry]) -> type[Geometry]:
    """The same geometry, except that its detections get the areas of their masks."""

    class SizedByMask(scored):  # type: ignore[valid-type, misc]
        reads_only_boxes = False

        def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
            super().read(sides, dataset_truth)
            reader, rows = sides[0]
            if not reader.is_ground_truth:
                masks = Segmentations(self.backend, self.config, self.threshold)
                rows.columns["area"] = masks.areas(reader, rows.columns["image"], dataset_truth)

    return scored if issubclass(scored, Segmentations) else SizedByMask

"""Mask IoU and boundary IoU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Packed, backend_for
from gpucoco.backend.arrays import device_of
from gpucoco.data.batches import Batch, Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.reader import BatchReader, DeviceBatch, Later
from gpucoco.errors import option
from gpucoco.geometry.base import Geometry, GroundTruth, Outline, Settings, Side
from gpucoco.geometry.boxes import read_boxes
from gpucoco.geometry.masks.codec import encode_masks
from gpucoco.geometry.masks.dense import Piece, Stack, add_pieces, dense_pieces, run_together
from gpucoco.geometry.masks.forms import BadLayout, Forms, spread
from gpucoco.geometry.masks.iou import boundary_iou, describe_masks, mask_iou, mask_pairs, read_needed_runs
from gpucoco.geometry.masks.polygons import box_outlines, tidy_parts
from gpucoco.geometry.masks.resampled import Resampler, rescored
from gpucoco.geometry.masks.runs import FIELDS, LONGEST_SIDE, BadMask, Builder, Integers, Masks, refuse_any

_TRACED_POINTS = 96  # A mask is traced on a grid of at most so many points each way.


@contextmanager
def naming_records(reader: BatchReader) -> Iterator[None]:
    """Words the codec's errors as the intake's."""
    try:
        yield
    except BadLayout as error:
        raise reader.batch.error(f"{reader.batch.field_name('masks')} {error}") from None
    except BadMask as error:
        record = reader.describe_row(error.row)
        raise reader.batch.error(f"{record}: {reader.batch.field_name('masks')} {error.problem}") from None


def _spread_batch(reader: BatchReader) -> tuple[list[Stack], Sequence[Any]]:
    """`spread`, for a batch. As in loadRes, a result that has a box and no mask is scored as the box's outline."""
    batch = reader.batch
    if not reader.rows or batch._has_prototypes:
        return [], []
    has_result_boxes = not reader.is_ground_truth and batch.source and batch.boxes is not None
    with naming_records(reader):
        if batch.masks is None and not has_result_boxes:
            raise BadLayout(f"must be given to score masks, and for {option('detection_area', 'mask')}")
        stacks, entries = ([], [None] * reader.rows) if batch.masks is None else spread(batch.masks, reader.shape)
    if has_result_boxes and not stacks and isinstance(entries, list) and not all(entries):
        entries = entries.copy()
        boxes = reader.backend.to_host(batch.boxes, "boxes").reshape(-1, 4)
        outlined = np.flatnonzero(np.array([entry is None for entry in entries]) & ~np.isnan(boxes).any(axis=1))
        for row, outline in zip(outlined.tolist(), box_outlines(boxes[outlined]), strict=True):
            entries[row] = outline
    return stacks, entries


class _ImageNotes(NamedTuple):
    """What the host knows of the images of some ground truth. Only a dataset's has rows in its arrays."""

    most_gts: int  # No image has more GTs.
    sizes: Integers = np.empty((0, 2), np.int64)  # [I + 1, 2] The last is zero, for the rows whose image is -1.
    gt_counts: Integers = np.empty(0, np.int64)  # [I]


def _dataset_notes(sizes: Integers, gt_counts: Integers) -> _ImageNotes:
    return _ImageNotes(int(gt_counts.max(initial=0)), np.pad(sizes, ((0, 1), (0, 0))), gt_counts)


class _Launched(NamedTuple):
    """Detections or ground truth, as far as their masks can be read without a wait."""

    reader: BatchReader
    rows: DeviceBatch
    stacks: Sequence[Stack]
    entries: Sequence[Any]
    table: Array | None = None  # Arrays on the device are read into this, in `pieces`.
    pieces: Iterable[Piece] = ()
    sizes: Array | None = None  # [N, 2], if the masks are made at the size of their images.
    given_area: Array | None = None

    def awaited(self) -> list[Array]:
        return [self.rows.columns["image"], *([] if self.sizes is None else [self.sizes])]


class _Side(NamedTuple):
    """The same with its masks sorted by form."""

    reader: BatchReader
    rows: DeviceBatch
    image: NDArray[np.int32]
    forms: Forms
    masks: Masks | None  # Those that have been read already.
    given_area: Array | None
    is_resampled: bool


def _launch(reader: BatchReader, rows: DeviceBatch, *, own_copy: bool = False) -> _Launched:
    backend = reader.backend
    stacks, entries = _spread_batch(reader)
    is_resampled = reader.batch._resamples_masks and reader.rows > 0
    only_arrays = bool(stacks or is_resampled) and entries.count(None) == len(entries)
    if is_resampled and not only_arrays:
        raise reader.batch.error("masks has RLEs or polygons, which cannot be resampled; give them without a frame")
    if not is_resampled and not (only_arrays and {stack.device for stack in stacks} == {backend.device}):
        return _Launched(reader, rows, stacks, entries)
    table = backend.zeros((reader.rows, len(FIELDS)), np.uint64)
    image = rows.columns["image"]
    if not is_resampled:
        pieces = dense_pieces(backend, stacks, table, image, reader.batch.mask_threshold, reader.status)
        return _Launched(reader, rows, stacks, entries, table, pieces)
    resampler = Resampler(reader, stacks, image, table)
    pieces = resampler.pieces(reader, stacks, own_copy=own_copy)
    return _Launched(reader, rows, stacks, entries, table, pieces, resampler.sizes)


def _sorted_by_form(launched: _Launched, builder: Builder | None, arrived: Iterator[NDArray[Any]]) -> _Side:
    """`builder` has the runs of the pieces, and `arrived` gives what was `awaited`."""
    reader, rows = launched[:2]
    image = next(arrived)
    with naming_records(reader):
        forms = (
            Forms(launched.stacks, launched.entries, image >= 0)
            if launched.sizes is None
            else Forms.of_sizes(next(arrived))
        )
        if launched.sizes is not None and launched.entries:  # Refuses a row for which a list has no mask.
            Forms(launched.stacks, [], image >= 0)
    if builder and "score" in rows.columns:
        rows.columns["score"] = rescored(builder, rows.columns["score"])
    masks = builder.finish() if builder else None
    return _Side(reader, rows, image, forms, masks, launched.given_area, launched.sizes is not None)


def _read_now(launched: Sequence[_Launched]) -> list[_Side]:
    """One wait serves all the sides, unless one has several pieces."""
    backend = launched[0].reader.backend
    builders = [None if each.table is None else Builder(backend, each.table) for each in launched]
    tasks = [add_pieces(builder, each.pieces) for builder, each in zip(builders, launched, strict=True) if builder]
    arrived = iter(run_together(backend, tasks, [array for each in launched for array in each.awaited()]))
    return [_sorted_by_form(each, builder, arrived) for each, builder in zip(launched, builders, strict=True)]


def _adopt_sizes(sizes: Integers, sides: Sequence[_Side], first_image: int) -> None:
    """Gives each image that has no size that of its first mask that has one."""
    for side in sides:
        rows = np.flatnonzero(side.forms.sizes[:, 0])
        rows = rows[sizes[side.image[rows] - first_image, 0] == 0]
        images, first = np.unique(side.image[rows], return_index=True)
        sizes[images - first_image] = side.forms.sizes[rows[first]]


def _sizes_agree(sides: Sequence[_Side], notes: _ImageNotes | None) -> bool:
    """Whether each mask has a size of its own that is also its image's. Then no size needs settling or refusing."""
    if any(side.forms.polygons for side in sides):
        return False
    if notes is not None:
        return all(notes.sizes.take(side.image, axis=0).tobytes() == side.forms.sizes.tobytes() for side in sides)
    image = np.concatenate([side.image for side in sides], dtype=np.intp)
    sizes = np.concatenate([side.forms.sizes[:, 0] << 32 | side.forms.sizes[:, 1] for side in sides])
    image_sizes = np.empty(image.max(initial=0) + 2, np.int64)  # The last is for the rows whose image is -1.
    image_sizes[image] = sizes
    return image_sizes[image].tobytes() == sizes.tobytes()


def _overrule_records(sizes: Integers, gts: _Side) -> None:
    """Gives an image the size of its GTs' RLEs if they all agree, since pycocotools never reads its record then.

    A polygon has the size 0 so far, so an image with one keeps the size of its record, on which the polygon is drawn.
    """
    kept = gts.image >= 0
    image = gts.image[kept]
    own = gts.forms.sizes[kept]
    agreed = np.zeros_like(sizes)
    agreed[image] = own
    agreed[image[(own != agreed[image]).any(axis=1)]] = 0
    np.copyto(sizes, agreed, where=agreed > 0)


def _trace(rle: Mapping[str, Any]) -> list[NDArray[np.float64]]:
    """The borders of a mask. It is sampled from its runs, so the time does not grow with the image."""
    import contourpy  # It comes with the `report` extra.

    cpu = backend_for("cpu")
    masks = Forms([], [rle], np.ones(1, np.bool_)).to_runs(cpu, cpu.new_statuses())
    height, first, end = (int(cpu.download(masks.table)[0, FIELDS[name]]) for name in ("height", "first", "end"))
    runs = cpu.download(masks.runs)[first:end].astype(np.int64)  # [n, 2]: they count pixels column by column.
    if not len(runs):
        return []
    columns, rows = np.divmod(runs - [0, 1], height)
    wraps = (columns[:, 0] != columns[:, 1]).any()
    spans = (columns.min(), columns.max() + 1), ((0, height) if wraps else (rows.min(), rows.max() + 1))
    steps = [max(1.0, (high - low) / _TRACED_POINTS) for low, high in spans]
    x, y = (np.arange(low + step / 2, high, step) for (low, high), step in zip(spans, steps, strict=True))
    inside = np.zeros((len(y) + 2, len(x) + 2))  # The empty frame closes every border.
    inside[1:-1, 1:-1] = np.searchsorted(runs.ravel(), x.astype(int)[:, None] * height + y.astype(int), "right").T & 1
    borders = []
    for line in contourpy.contour_generator(z=inside, line_type="Separate").lines(0.5):
        points = np.concatenate([line[-2:-1], line])  # A line ends where it begins, so each point has two neighbours.
        turns = (points[:-2] + points[2:] != 2 * points[1:-1]).any(axis=1)
        borders.append((points[1:-1][turns] - 1) * steps + [x[0], y[0]])
    return borders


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

    @classmethod
    def is_given(cls, batch: Batch) -> bool:
        return batch.masks is not None or batch._has_prototypes

    @classmethod
    def check_results(cls, detections: Detections, strict: bool) -> None:
        masks = detections.masks
        if not strict and (masks is None or (isinstance(masks, list) and not any(masks))):
            raise detections.error(
                f"no result has a segmentation. Give masks, or score boxes ({option('iou_type', 'bbox')}). "
                f"Only {option('parity', 'strict')} takes each box for a mask, as pycocotools does"
            )

    def listed_sizes(self, dataset_truth: GroundTruth) -> Integers:
        sizes: Integers = (dataset_truth.image_sizes or self._notes_without_masks).sizes
        return sizes

    def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
        self._complete(_read_now([self._with_areas(_launch(*side)) for side in sides]), dataset_truth)

    def can_defer(self, batch: Batch) -> bool:
        """RLEs and polygons are the host's work, and so are dense masks that lie there."""
        given: Any = batch.prototypes if isinstance(batch, Detections) and batch._has_prototypes else batch.masks
        backend = self.backend
        parts = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return all(
            hasattr(part, "shape")
            and part.dtype != object
            and device_of(part, "masks") == backend.device
            and backend.can_hand_back(part)
            for part in parts
        )

    def read_later(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> Later:
        """Keeps a bit for each dense pixel, or a copy of the small masks, until the number of runs is known."""
        backend = self.backend
        launched = []
        for side in sides:
            each = self._with_areas(_launch(*side, own_copy=True))
            if each.table is None and each.reader.rows:
                raise each.reader.batch.error("masks must be arrays, to be deferred")
            stacks = [stack._replace(array=None) for stack in each.stacks]
            launched.append(each._replace(reader=each.reader.detached(), stacks=stacks, pieces=list(each.pieces)))

        def finish(values: Sequence[NDArray[Any]]) -> list[DeviceBatch]:
            """It writes only to new arrays, so that it can be run again after an interruption."""
            arrived = iter(values)
            by_form = []
            for each in launched:
                builder = None if each.table is None else Builder(backend, backend.concatenate([each.table]))
                for piece in each.pieces:
                    assert builder is not None
                    piece.write(builder, int(next(arrived)[0]))
                by_form.append(
                    _sorted_by_form(each._replace(rows=DeviceBatch(dict(each.rows.columns))), builder, arrived)
                )
            self._complete(by_form, dataset_truth)
            return [side.rows for side in by_form]

        awaited = [array for each in launched for array in (*(piece.total for piece in each.pieces), *each.awaited())]
        return Later(awaited, finish, sum(piece.nbytes for each in launched for piece in each.pieces))

    def _with_areas(self, launched: _Launched) -> _Launched:
        """Reads the areas that do not come from the masks, while the caller's arrays are at hand."""
        reader, rows = launched[:2]
        if not reader.is_ground_truth and self.settings.detection_area == "box" and reader.batch.boxes is not None:
            return launched._replace(given_area=read_boxes(reader, rows.columns["image"])["area"])
        if not self._takes_areas(reader):
            return launched
        area = self.backend.upload(np.full(reader.rows, np.nan))
        super().read_areas(reader, DeviceBatch(rows.columns | {"area": area}))
        return launched._replace(given_area=area)

    def read_areas(self, reader: BatchReader, out: DeviceBatch) -> None:
        """They have been read with the masks."""

    def _complete(self, by_form: Sequence[_Side], dataset_truth: GroundTruth | None) -> None:
        first = by_form[0]
        notes = None if dataset_truth is None else dataset_truth.image_sizes or self._notes_without_masks
        if first.reader.is_ground_truth:
            self._settle_dataset_sizes(first)
        elif not _sizes_agree(by_form, notes):
            self._settle_batch_sizes(by_form, notes)
        for side in reversed(by_form):
            self._add_columns(side)
        for targets in by_form[1:]:
            image = targets.image[targets.image >= 0]
            targets.rows.image_sizes = _ImageNotes(int(np.bincount(image - image.min()).max()) if len(image) else 0)

    def _settle_dataset_sizes(self, side: _Side) -> None:
        sizes = self._listed_sizes.copy()
        _overrule_records(sizes, side)
        if not sizes.all():
            _adopt_sizes(sizes, [side], 0)
        gt_counts = np.bincount(side.image[side.image >= 0], minlength=len(sizes))
        side.rows.image_sizes = _dataset_notes(sizes, gt_counts)
        self._impose_sizes(side, sizes, 0)

    @cached_property
    def _listed_sizes(self) -> Integers:
        """[I, 2]: the evaluated images' sizes, or 0 where the dataset does not give both sides."""
        dataset = self.settings.dataset
        images = self.settings.images
        assert dataset is not None
        assert images is not None
        sizes = dataset._sizes_of(images)
        return sizes * (sizes > 0).all(axis=1, keepdims=True)

    @cached_property
    def _notes_without_masks(self) -> _ImageNotes:
        """The notes for a dataset whose masks are not read, since only the detections' areas come from masks."""
        return _dataset_notes(self._listed_sizes, np.zeros(len(self._listed_sizes), np.int64))

    def _dataset_sizes(self, detections: _Side, notes: _ImageNotes, first: int, end: int) -> Integers:
        """The sizes of the images from `first` up to `end`. A rotated photo's record may have its sides swapped.

        The GTs' RLEs tell that where there are any. On an image without GTs the detections do.
        """
        sizes = notes.sizes[:-1][first:end]
        has_gts = notes.gt_counts[first:end] > 0
        if has_gts.all():
            return sizes
        detected = np.zeros_like(sizes)
        _adopt_sizes(detected, [detections], first)
        swapped = ~has_gts & (detected == sizes[:, ::-1]).all(axis=1)
        return np.where(swapped[:, None], detected, sizes)

    def _settle_batch_sizes(self, sides: Sequence[_Side], notes: _ImageNotes | None) -> None:
        detections = sides[0]
        targets_first = sides[::-1]  # The targets' masks decide an image's size.
        images = np.concatenate([side.image[side.image >= 0] for side in sides])
        first = int(images.min()) if len(images) else 0
        end = int(images.max(initial=0)) + 1
        if notes is None:
            sizes = np.zeros((end - first, 2), np.int64)
        else:
            sizes = self._dataset_sizes(detections, notes, first, end)
        if not sizes.all():
            sizes = sizes.copy()
            _adopt_sizes(sizes, targets_first, first)
            self._check_unsized(detections, sizes[:, 0] == 0, first)
            sizes[sizes == 0] = LONGEST_SIDE  # Such an image has nothing but polygons, which no edge cuts off.
        for side in targets_first:
            self._impose_sizes(side, sizes, first)

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        """Mask IoU does not need an image's size."""

    def _impose_sizes(self, side: _Side, image_sizes: Integers, first_image: int) -> None:
        """Gives each polygon its image's size, and refuses any other mask that does not have it."""
        forms = side.forms
        drawn_on = side.image[forms.polygon_rows]
        canvas = image_sizes[drawn_on - first_image]
        if self.settings.dataset is not None:  # A polygon is drawn at its record's size, even one that RLEs overrule.
            np.copyto(canvas, self._listed_sizes[drawn_on], where=self._listed_sizes[drawn_on] > 0)
        forms.sizes[forms.polygon_rows] = canvas
        kept = np.flatnonzero(side.image >= 0)
        own = forms.sizes.take(kept, axis=0)
        wanted = image_sizes.take(side.image[kept] - first_image, axis=0)
        if (differs := own != wanted).any():
            position = differs.argmax() // 2
            if side.is_resampled:
                if not side.reader.is_detached:  # A size that is missing or no size at all has been reported there.
                    side.reader.wait_and_check(allow_non_finite=True)
                raise side.reader.batch.error(
                    f"{side.reader.describe_row(kept[position])}: image_sizes gives {own[position].tolist()}, but the "
                    f"ground truth has {wanted[position].tolist()} (height, width). Give the original image's size"
                )
            with naming_records(side.reader):
                raise BadMask(
                    kept[position],
                    f"has the size {own[position].tolist()}, but its image or the ground truth there has "
                    f"{wanted[position].tolist()} (height, width). Resize masks to the original image, or give a frame",
                )

    def _add_columns(self, side: _Side) -> None:
        reader, rows, _, forms, masks, given_area, _ = side
        backend = self.backend
        threshold = reader.batch.mask_threshold
        if masks is None:
            with naming_records(reader):
                if reader.is_ground_truth:
                    masks = forms.to_runs(backend, reader.status, threshold)
                else:
                    masks, rows.pools = forms.measure(backend, reader.status, threshold)
        area_of_box = not reader.is_ground_truth and self.settings.detection_area == "box"
        rows.columns |= {"mask": masks.table, **describe_masks(backend, masks, area_of_box, given_area)}
        rows.pools["runs"] = masks.runs

    def areas(self, reader: BatchReader, image: Array, dataset_truth: GroundTruth | None) -> Array:
        """float64 [N]: the number of pixels in each detection's mask."""
        batch = reader.batch
        if batch.masks is None and batch.source and getattr(batch.areas, "dtype", None) == np.float64:
            # The reader of records has measured their RLEs and let them go.
            unmeasured = np.isnan(np.asarray(batch.areas)) & (self.backend.download(image) >= 0)
            with naming_records(reader):
                refuse_any(
                    np.arange(reader.rows), unmeasured, f"must be an RLE, for {option('detection_area', 'mask')}"
                )
            return self.backend.upload(np.asarray(batch.areas))
        measured = DeviceBatch({"image": image})
        self.read([(reader, measured)], dataset_truth)
        return measured.columns["area"]

    def box_threshold(self) -> float:
        """Masks that match may have tight boxes that barely overlap."""
        return sys.float_info.min if self.threshold > 0 else 0.0

    def most_pairs(self, ground_truth: GroundTruth, rows: int) -> int:
        return int(rows * ground_truth.image_sizes.most_gts)

    def measures_without_waiting(self, rows: int, ground_truth: GroundTruth | DeviceBatch) -> bool:
        return self.threshold > 0 and bool(rows * ground_truth.image_sizes.most_gts <= self.backend.spare_pairs)

    def _mask_pairs(self, pairs: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Packed:
        listed = mask_pairs(
            self.backend,
            Masks(detections.columns["mask"], detections.pools["runs"]),
            Masks(ground_truth.columns["mask"], ground_truth.pools["runs"]),
            ground_truth.columns["flags"],
            count=pairs.offsets[-1:],
            detection=pairs.detection,
            gt=pairs.gt,
            threshold=self.threshold,
        )
        return read_needed_runs(self.backend, listed, detections.pools) if "characters" in detections.pools else listed

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        return mask_iou(self.backend, self._mask_pairs(pairs, detections, ground_truth))

    @classmethod
    def export(cls, reader: BatchReader, read: DeviceBatch, rows: NDArray[np.intp]) -> list[Any]:
        """Compressed RLEs, except that polygons stay polygons: their image's size is not known here."""
        backend = reader.backend
        (side,) = _read_now([_launch(reader, read)])
        forms, masks = side.forms, side.masks
        if masks is None:
            with naming_records(reader):
                forms.sizes[forms.polygon_rows] = 1  # Enough to have them checked.
                masks = forms.to_runs(backend, reader.status, reader.batch.mask_threshold)
        reader.wait_and_check()
        written: list[Any] = [{**rle, "counts": rle["counts"].decode()} for rle in encode_masks(backend, masks)]
        for row, polygons in zip(forms.polygon_rows.tolist(), forms.polygons, strict=True):
            written[row] = [part for part in tidy_parts(row, polygons) if len(part) >= 6]  # Shorter ones cover nothing.
        return [written[row] for row in rows.tolist()]

    @classmethod
    def outline(cls, shape: Any) -> Outline:
        if isinstance(shape, Mapping):
            return Outline(_trace(shape), is_filled=True)
        return Outline([part[: len(part) // 2 * 2] for part in map(np.ravel, shape) if len(part) >= 6], is_filled=True)


class Boundaries(Segmentations):
    """Detections also get `reach`, the width of a boundary in their image."""

    name = "boundary"

    @classmethod
    def own_parameters(cls, settings: Settings) -> dict[str, Any]:
        return {"dilation_ratio": settings.dilation_ratio}

    def measures_without_waiting(self, rows: int, ground_truth: GroundTruth | DeviceBatch) -> bool:
        return False  # The eroded masks are allocated by their number of runs.

    def _check_unsized(self, detections: _Side, unsized: NDArray[np.bool_], first_image: int) -> None:
        rows = detections.forms.polygon_rows
        with naming_records(detections.reader):
            refuse_any(
                rows,
                unsized[detections.image[rows] - first_image],
                "is a polygon on an image of unknown size, but boundary IoU needs the size. Give the image's height "
                "and width in a dataset, or give either side as RLEs or dense masks",
            )

    def _add_columns(self, side: _Side) -> None:
        super()._add_columns(side)
        if not side.reader.is_ground_truth:
            heights, widths = side.forms.sizes.T
            reach = np.rint(self.settings.dilation_ratio * np.sqrt(heights**2 + widths**2))
            side.rows.columns["reach"] = self.backend.upload(np.maximum(reach, 1).astype(np.int32))

    def measure(self, pairs: Packed, ious: Packed, detections: DeviceBatch, ground_truth: GroundTruth) -> Array:
        return boundary_iou(
            self.backend, self._mask_pairs(pairs, detections, ground_truth), detections.columns["reach"]
        )


@functools.cache
def sized_by_mask(scored: type[Geometry]) -> type[Geometry]:
    """The same geometry, except that its detections get the areas of their masks."""

    class SizedByMask(scored):  # type: ignore[valid-type, misc]
        def pending_columns(self) -> tuple[()]:
            return ()

        def can_defer(self, batch: Batch) -> bool:
            return False

        def read(self, sides: Sequence[Side], dataset_truth: GroundTruth | None) -> None:
            super().read(sides, dataset_truth)
            reader, rows = sides[0]
            if not reader.is_ground_truth:
                masks = Segmentations(self.backend, self.settings, self.threshold)
                rows.columns["area"] = masks.areas(reader, rows.columns["image"], dataset_truth)

    return scored if issubclass(scored, Segmentations) else SizedByMask

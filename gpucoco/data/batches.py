"""A batch of detections or of ground truth, as columns that stay in the caller's framework and on its device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, cast

import numpy as np

from gpucoco.backend import backend_for
from gpucoco.backend.arrays import copied_to_host, device_of, host_array, is_tensor, never_compiled, plain_tensor
from gpucoco.backend.source import enum
from gpucoco.data import objects
from gpucoco.data.frame import Frame
from gpucoco.data.ids import Id
from gpucoco.errors import DeviceUnavailable, InvalidAnnotation

if TYPE_CHECKING:
    from typing_extensions import Self

BOX_FORMATS = {name.lower(): code for name, code in enum("BoxFormat").items()}
_ANGLE_CONVENTIONS = {"angle_unit": ("degrees", "radians"), "angle_direction": ("clockwise", "counterclockwise")}
_GEOMETRY_COLUMNS = "boxes", "masks", "keypoints", "corners", "rotated_boxes"
PER_SLOT = "image_ids", "counts", "image_sizes"  # They may lie on the host whatever the other columns' device.
_MASK_EXTENTS = "input", "box", "rounded box"
_ANY_DEVICE = contextlib.nullcontext()
_RECORD_FIELDS = {
    "image_ids": "image_id",
    "category_ids": "category_id",
    "scores": "score",
    "boxes": "bbox",
    "masks": "segmentation",
    "areas": "area",
}


class SupportsDLPack(Protocol):
    """An array of NumPy, CuPy, torch, JAX or any other producer of DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


ArrayLike: TypeAlias = SupportsDLPack | Sequence[Any]  # A sequence holds numbers or text, or further sequences.


def _namespace(array: Any) -> Any:
    """The module whose `concatenate` keeps this array where it is."""
    if isinstance(array, np.ndarray):
        return np
    if is_tensor(array):
        return sys.modules["torch"]
    if type(array).__module__.partition(".")[0] == "cupy":
        return sys.modules["cupy"]
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else None


def as_array(value: Any, field: str) -> Any:
    """Something that can be sliced and concatenated, on the same device."""
    if is_tensor(value):
        return plain_tensor(value, field)
    if _namespace(value) is not None:
        return value
    if (device := device_of(value, field)) == "cpu":
        return host_array(value, field)
    with backend_for(device).selected():
        return sys.modules["cupy"].from_dlpack(value)


def on_device_of(array: Any) -> contextlib.AbstractContextManager[object]:
    """CuPy computes on the current device, whereas other frameworks follow their arrays."""
    is_cupy = type(array).__module__.partition(".")[0] == "cupy"
    return backend_for(device_of(array, "")).selected() if is_cupy else _ANY_DEVICE


def _lengths(parts: Sequence[Any], field: str) -> list[int]:
    """A missing part has length 0."""
    try:
        with contextlib.suppress(AttributeError):  # A tensor's `shape` is several times quicker to read than its `len`.
            return [part.shape[0] for part in parts]
        arrays = (as_array(part, field) if hasattr(part, "__dlpack__") else part for part in parts)
        return [0 if array is None else len(array) for array in arrays]
    except (IndexError, TypeError):
        raise InvalidAnnotation(f"{field} must have one row per object in each image, and not be a scalar") from None


def join(parts: Sequence[Any], field: str, lengths: Sequence[int] | None = None) -> Any:
    """Concatenate per-image arrays in their own framework. Empty ones may have any shape and dtype."""
    filled = (
        list(itertools.compress(parts, lengths or _lengths(parts, field))) or [p for p in parts if p is not None][:1]
    )
    if not filled:
        return np.empty(0)
    if len(filled) == 1:
        return as_array(filled[0], field)
    # Most parts can be joined as they are, which spares a look at each. Lists and torch's wrapper tensors cannot.
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError), on_device_of(filled[0]):
        return as_array(_namespace(filled[0]).concatenate(filled), field)
    filled = [as_array(part, field) for part in filled]
    try:
        with on_device_of(filled[0]):
            return _namespace(filled[0]).concatenate(filled)
    except DeviceUnavailable:  # CuPy can still copy. The result goes back, so that `within_reach` decides and warns.
        with filled[0].device:
            return sys.modules["cupy"].asarray(join([copied_to_host(part, field) for part in filled], field))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidAnnotation(f"the images' {field} differ in shape, framework or device: {error}") from None


def _join_ids(ids: Sequence[Any]) -> Any:
    """Joins image ids that were given as one small array per image."""
    if is_tensor(ids[0]):
        with contextlib.suppress(RuntimeError, TypeError):  # The general route copes, or names the fault.
            return sys.modules["torch"].stack(ids).reshape(-1)
    return join([id.reshape(-1) for id in ids], "image_ids")


@functools.cache
def _getter(columns: tuple[str, ...]) -> Callable[[Batch], tuple[Any, ...]]:
    return operator.attrgetter(*columns, *PER_SLOT)


@dataclass(kw_only=True, eq=False, repr=False)
class Batch:
    """What `Detections` and `Targets` have in common.

    Columns are arrays of NumPy, CuPy, torch or any DLPack producer, of any real dtype and strides, in one of three
    layouts:

    - flat: `[N, ...]` columns with `image_ids` [N];
    - ragged: `[N, ...]` columns, image after image, with `counts` [B] and `image_ids` [B];
    - padded: `[B, N, ...]` columns with `image_ids` [B], and optionally `counts` [B] or a boolean `valid` [B, N].

    `image_ids`, `counts` and `image_sizes` may be on the host whatever the other columns' device. With ground truth
    given per batch, ragged and padded batches need no `image_ids`.

    Attributes:
        category_ids: [N]: each row's category id, or its label if the evaluator has a `label_map`.
        image_ids: Integers or text, one for each row or for each image, as the layout says.
        boxes: [N, 4] in `box_format`, which is "xyxy", "xywh" or "cxcywh".
        masks: Dense [N, H, W] or [N, 1, H, W], a list of such arrays (one per image), or N COCO segmentations.
        mask_threshold: A pixel of a floating-point or integer mask is set if it is greater than this. Without it, an
            integer mask may hold 0 and one other value, which is set, and a float must be from 0 to 1 and is set above
            0.5. NaN is always refused.
        keypoints: [N, J, 3] or [N, 3J]: x, y and visibility.
        corners: [N, 8] or [N, 4, 2]: x and y of each corner of an oriented box, in order around it.
        rotated_boxes: [N, 5]: an oriented box as its centre's x and y, its width, its height and its angle.
        angle_unit: "degrees" or "radians". With `rotated_boxes` it must be given, like `angle_direction`.
        angle_direction: "clockwise" or "counterclockwise": how a positive angle turns a box, with y pointing down.
        areas: Places each row in an area range, instead of its geometry. NaN stands for "not given".
        counts: [B]: how many rows each image has.
        valid: [B, N]: false for the rows of a padded batch that are padding.
        frame: A `Frame`. Boxes, corners and keypoints are then in the model's input, and masks of any size cover it.
        image_sizes: [B, 2], one for each entry of `image_ids`: the original height and width. A frame and small masks
            need them, unless the dataset or the batch's other side has them.
        mask_extent: What each dense mask covers: the "input"; its own "box", as detectron2 and mmdetection paste it;
            or its "rounded box", as torchvision does.
        source: Names the file or list that the rows came from; errors then use COCO's field names.
    """

    category_ids: ArrayLike
    image_ids: ArrayLike | None = None
    boxes: ArrayLike | None = None
    box_format: str | None = None
    masks: ArrayLike | None = None
    mask_threshold: float | None = None
    keypoints: ArrayLike | None = None
    corners: ArrayLike | None = None
    rotated_boxes: ArrayLike | None = None
    angle_unit: str | None = None
    angle_direction: str | None = None
    areas: ArrayLike | None = None
    counts: ArrayLike | None = None
    valid: ArrayLike | None = None
    frame: Frame | None = None
    image_sizes: ArrayLike | None = None
    mask_extent: str = "input"
    source: str | None = None

    KIND: ClassVar[str]
    DICT_KEYS: ClassVar[dict[str, str]]  # {column: its key in a per-image dict}
    COLUMNS: ClassVar[tuple[str, ...]]  # All must lie on one device.

    def __post_init__(self) -> None:
        if isinstance(self.image_ids, (list, tuple)) and self.image_ids and hasattr(self.image_ids[0], "__dlpack__"):
            self.image_ids = _join_ids(self.image_ids)
        if isinstance(sizes := self.image_sizes, (list, tuple)) and sizes and hasattr(sizes[0], "__dlpack__"):
            self.image_sizes = join([as_array(size, "image_sizes")[None] for size in sizes], "image_sizes")
        self.box_format = objects.own_box_format(self.boxes) or self.box_format
        if self.boxes is not None and self.box_format not in BOX_FORMATS:
            raise InvalidAnnotation(
                f'{self.KIND}: box_format is {self.box_format!r}; with boxes it must be "xyxy", "xywh" or "cxcywh"'
            )
        if self.rotated_boxes is not None:
            if self.corners is not None:
                raise self.error("corners and rotated_boxes are two forms of one thing; give only one")
            for name, (one, other) in _ANGLE_CONVENTIONS.items():
                if (given := getattr(self, name)) not in (one, other):
                    raise self.error(f'{name} is {given!r}; with rotated_boxes it must be "{one}" or "{other}"')
        if self.mask_threshold is not None:
            self.mask_threshold = float(self.mask_threshold)
            if np.isnan(self.mask_threshold):
                raise self.error("mask_threshold is nan; it must be a number, or None")
        if not isinstance(self.frame, Frame | None):
            raise self.error(f"frame is {self.frame!r:.100}; it must be a gpucoco.Frame")
        if self.mask_extent != "input":
            if self.mask_extent not in _MASK_EXTENTS:
                raise self.error(f'mask_extent is {self.mask_extent!r}; it must be "input", "box" or "rounded box"')
            if (self.mask_threshold or 0) < 0:
                raise self.error("mask_threshold is negative, which would set every pixel outside a mask's box")

    @property
    def _has_prototypes(self) -> bool:
        return False

    @property
    def _resamples_masks(self) -> bool:
        return self.frame is not None or self.mask_extent != "input"

    def __repr__(self) -> str:
        columns = {name: getattr(self, name) for name in ("image_ids", "counts", *self.COLUMNS)}
        shapes = (
            f"{name}={list(getattr(c, 'shape', None) or [len(c)])}" for name, c in columns.items() if c is not None
        )
        return f"{type(self).__name__}({', '.join(shapes)})"

    def field_name(self, column: str) -> str:
        """What errors call a column."""
        return _RECORD_FIELDS.get(column, column) if self.source else column

    def record_name(self, row: int) -> str:
        """What errors call a row of a flat batch."""
        return f"record {row}"

    def error(self, problem: str) -> InvalidAnnotation:
        """An error that names this batch."""
        return InvalidAnnotation(f"{self.source or self.KIND}: {problem}")

    def has_rows(self) -> bool:
        """Whether there is any row, be it only padding."""
        ids = self.category_ids
        return bool(ids) if isinstance(ids, list | tuple) else 0 not in as_array(ids, "category_ids").shape

    def device(self) -> str:
        """The device on which the columns lie. They must all lie on one."""
        for column in _getter(self.COLUMNS)(self):  # An update asks several times, and most batches end here.
            if column is None or type(column) is np.ndarray or getattr(column, "is_cpu", False):
                continue
            if type(column) is not list or (column and hasattr(column[0], "shape")) or self._has_prototypes:
                break
        else:
            return "cpu"
        first_name = ""
        first_device = "cpu"
        for name in self.COLUMNS:
            if (column := getattr(self, name)) is None:
                continue
            if name in ("masks", "prototypes") and isinstance(column, list | tuple):
                parts = column[:1] if name == "masks" else column
                if (column := next((part for part in parts if hasattr(part, "shape")), None)) is None:
                    continue  # RLEs and polygons go with any device.
            device = device_of(column, name)
            if not first_name:
                first_name = name
                first_device = device
            elif device != first_device:
                raise self.error(f"{name} is on {device} but {first_name} is on {first_device}; put them on one device")
        for name in PER_SLOT:
            if (device := device_of(getattr(self, name), name)) not in ("cpu", first_device):
                raise self.error(f"{name} is on {device} but {first_name} is on {first_device}; put them on one device")
        return first_device

    @classmethod
    @never_compiled
    def from_dicts(
        cls,
        dicts: Sequence[Mapping[str, Any]] | Mapping[Any, Mapping[str, Any]],
        image_ids: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """From `dicts` with torchvision's keys: a list of one per image, or {image id: dict}.

        The keys are `labels`; `boxes`, `masks`, `keypoints`, `corners` or `rotated_boxes`; `scores` for detections;
        optionally `iscrowd`, `area` and `ignore` for ground truth. An empty dict is an image with no rows. Without
        `image_ids`, the dicts' `image_id` is used if they all have one, and likewise `image_size`. Detections may have
        `prototypes` and `coefficients`. The `options` are the constructor's, such as `box_format` and `frame`.

        An image may also be supervision's `Detections`, Ultralytics' `Results`, or a row or the `objects` of a Hugging
        Face dataset. The first two, and torchvision's `BoundingBoxes`, have their own `box_format`.
        """
        if isinstance(dicts, Mapping):
            image_ids = list(dicts)
            dicts = list(dicts.values())
        dicts = objects.as_dicts(dicts, cls.DICT_KEYS.values())
        columns = cls._join_dicts(dicts, cls.DICT_KEYS.values())
        if image_ids is None and dicts and all("image_id" in entry for entry in dicts):
            image_ids = [entry["image_id"] for entry in dicts]
        return cls(image_ids=image_ids, **objects.with_options(columns, options))

    @classmethod
    def _join_dicts(cls, dicts: Sequence[Mapping[str, Any]], keys: Collection[str]) -> dict[str, Any]:
        """`counts` and the columns for these keys of per-image dicts, as arguments for the constructor."""
        for index, entry in enumerate(dicts):
            if not isinstance(entry, (dict, Mapping)) or ("labels" not in entry and entry):
                raise InvalidAnnotation(f"{cls.KIND}: image {index} of the batch must be a dict with 'labels'")
        labels = [entry.get("labels") for entry in dicts]
        counts = _lengths(labels, f"{cls.KIND}: labels")
        columns = {"counts": counts, "category_ids": join(labels, "labels", counts)}
        present = {"scores"}.union(*dicts)
        takes_prototypes = "masks" in keys and "prototypes" in present and "prototypes" in cls.COLUMNS
        if takes_prototypes:
            keys = {*keys, "boxes", "coefficients"}
        for name, key in cls.DICT_KEYS.items():
            if name in columns or key not in present or key not in keys:
                continue
            parts = [entry.get(key) for entry in dicts]
            if (lengths := _lengths(parts, f"{cls.KIND}: {key}")) != counts or not any(counts):
                if key != "scores" and all(part is None for part in parts):
                    continue
                for index, (length, count) in enumerate(zip(lengths, counts, strict=True)):
                    if parts[index] is None and count and key in _FILLERS:
                        parts[index] = _filled_like(labels[index], _FILLERS[key])
                    elif length != count:
                        raise InvalidAnnotation(
                            f"{cls.KIND}: image {index} of the batch has {count} labels but {length} {key}"
                        )
            columns[name] = _join_masks(parts, counts) if name == "masks" else join(parts, key, counts)
        if takes_prototypes and ("coefficients" in columns or "masks" not in columns):
            columns["prototypes"] = [entry.get("prototypes") for entry in dicts]
        if "image_size" in present and all("image_size" in entry for entry in dicts):
            columns["image_sizes"] = [entry["image_size"] for entry in dicts]
        if objects.BOX_FORMAT in present and (own := objects.shared_box_format(dicts, counts)):
            columns["box_format"] = own
        return columns


# Where only some images have one of these optional keys, the others get this value.
_FILLERS = {"iscrowd": 0.0, "ignore": 0.0, "area": np.nan}


def _filled_like(labels: Any, value: float) -> Any:
    labels = as_array(labels, "labels")
    namespace = _namespace(labels)
    with on_device_of(labels):
        return namespace.full_like(labels, value, dtype=namespace.float32)


def _join_masks(parts: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    """Dense masks stay apart, since sizes differ and a copy would be large. Segmentations become one list."""
    return [mask for part in itertools.compress(parts, counts) for mask in ([part] if hasattr(part, "shape") else part)]


@dataclass(kw_only=True, eq=False, repr=False)
class Detections(Batch):
    """A batch of detections. See `Batch` for the layouts and the shared columns.

    Attributes:
        scores: [N]: the confidences. Within an image, the earlier of two rows with equal scores ranks first.
        prototypes: [B, C, h, w], or a list of one [C, h, w] for each entry of `image_ids`. In the place of `masks`,
            each row's mask is the sum of these, weighted by its coefficients, above 0, and cut to its box.
        coefficients: [N, C]: those weights.
        rescore_by: "logits" or "probabilities", whichever the masks hold. When masks are scored, each score is then
            multiplied by the mean probability of its mask's pixels, as in Mask2Former.
        mask_grid: (height, width). The masks are thresholded and rescored at this size, and go from there to the
            image's by torch's "nearest", as in transformers' processors for Mask2Former and MaskFormer.
    """

    scores: ArrayLike
    prototypes: ArrayLike | None = None
    coefficients: ArrayLike | None = None
    rescore_by: str | None = None
    mask_grid: tuple[int, int] | None = None

    KIND = "detections"
    DICT_KEYS: ClassVar[dict[str, str]] = {
        "category_ids": "labels",
        **{name: name for name in ("scores", *_GEOMETRY_COLUMNS, "coefficients")},
    }
    COLUMNS = (*DICT_KEYS, "prototypes", "areas", "valid")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rescore_by not in (None, "logits", "probabilities"):
            raise self.error(f'rescore_by is {self.rescore_by!r}; it must be "logits", "probabilities" or None')
        if self.prototypes is not None and (self.masks is not None or self.mask_extent != "input"):
            raise self.error("prototypes take the place of masks, and cover the input; give no masks or mask_extent")
        if self.prototypes is None and self.coefficients is not None:
            raise self.error("coefficients need prototypes")
        if (grid := self.mask_grid) is not None:
            is_pair = isinstance(grid, list | tuple) and len(grid) == 2
            if not (is_pair and all(isinstance(side, int | np.integer) and side > 0 for side in grid)):
                raise self.error(f"mask_grid is {grid!r:.100}; it must be a height and a width, as positive integers")
            if self.prototypes is not None or self.mask_extent != "input":
                raise self.error("mask_grid is for masks that cover the input; give no prototypes or mask_extent")
        is_fraction = self.mask_threshold is None or 0 < self.mask_threshold < 1
        if self.rescore_by == "probabilities" and (self.prototypes is not None or not is_fraction):
            raise self.error(
                'rescore_by="probabilities" needs masks from 0 to 1, and any mask_threshold between those. For logits '
                'or prototypes pass rescore_by="logits"'
            )

    @property
    def _has_prototypes(self) -> bool:
        return self.prototypes is not None

    @property
    def _resamples_masks(self) -> bool:
        return super()._resamples_masks or self._has_prototypes or bool(self.rescore_by or self.mask_grid)

    @classmethod
    @never_compiled
    def from_rows(
        cls,
        rows: ArrayLike,
        image_ids: ArrayLike | Id | None = None,
        *,
        box_format: str,
        counts: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """From `rows` of a box, a score and a class: [N, 6], padded [B, N, 6], or a list of one [n, 6] per image.

        Columns after the sixth are the coefficients if `prototypes` are given, and are otherwise ignored. `image_ids`
        may be one id for all of [N, 6]. The `options` are the constructor's, such as `frame`.
        """
        if isinstance(rows, list | tuple) and all(hasattr(part, "shape") for part in rows):
            counts = _lengths(rows, "detections: rows")
            rows = join(rows, "rows")
        array = as_array(rows, "rows")
        if tuple(array.shape) == (0,):
            array = array.reshape(0, 6)
        if array.ndim not in (2, 3) or array.shape[-1] < 6:
            raise InvalidAnnotation(f"detections: rows has shape {list(array.shape)}; it must be [N, 6] or [B, N, 6]")
        if array.ndim == 2 and counts is None and (image_ids is None or isinstance(image_ids, int | str | np.integer)):
            image_ids = None if image_ids is None else [image_ids]
            counts = [len(array)]
        return cls(
            image_ids=cast("ArrayLike | None", image_ids),
            counts=counts,
            boxes=array[..., :4],
            box_format=box_format,
            scores=array[..., 4],
            category_ids=array[..., 5],
            **({"coefficients": array[..., 6:]} if options.get("prototypes") is not None else {}) | options,
        )


@dataclass(kw_only=True, eq=False, repr=False)
class Targets(Batch):
    """A batch of ground truth. See `Batch` for the layouts and the shared columns.

    Attributes:
        iscrowd: [N]: nonzero for a crowd.
        ignore: [N]: nonzero for a GT to ignore. It is read only with `Params(honor_ignore=True)` or VOC's rules.
    """

    iscrowd: ArrayLike | None = None
    ignore: ArrayLike | None = None

    KIND = "targets"
    DICT_KEYS: ClassVar[dict[str, str]] = {
        "category_ids": "labels",
        "areas": "area",
        **{name: name for name in (*_GEOMETRY_COLUMNS, "iscrowd", "ignore")},
    }
    COLUMNS = (*DICT_KEYS, "valid")

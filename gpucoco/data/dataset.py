"""Ground truth that is known up front."""

import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.atomic import cached_property
from gpucoco.data.ids import Id, Ids
from gpucoco.data.names import FileNames, Names, StemNames, safe_text
from gpucoco.errors import InvalidAnnotation

T = TypeVar("T")

WHOLE_BODY_JOINTS = 133
EVERY_FIELD = "*"  # What is unreadable under this name blocks every evaluation.
ALL_AREAS_ZERO = (
    "every annotation has area 0, which is scored as given, as pycocotools scores it. If 0 is a placeholder, remove "
    "the field, and areas are taken from the geometry"
)


class CocoObject(Protocol):
    """A `COCO` of pycocotools, or an object like one."""

    @property
    def dataset(self) -> Mapping[str, Any]: ...


DatasetSource: TypeAlias = "Dataset | str | os.PathLike[str] | bytes | Mapping[str, Any] | CocoObject"


class PosePart(NamedTuple):
    """A field of COCO-WholeBody's records, and which of a whole body's keypoints it holds."""

    field: str
    joints: range


class YoloFacts(TypedDict):
    """What only YOLO labels say. Their category ids are a model's class indices."""

    pose: tuple[int, int] | None  # The number of keypoints, and how many numbers each has.
    corrupt_images: dict[Id, str]  # Ultralytics' loader drops these images, each for the reason given.
    repeated_lines: list[int]  # It also drops the annotations at these positions.


def _reader() -> Any:
    """The one way up to `io`: for `Dataset.load`, and for the part of its work that it leaves until it is needed."""
    from gpucoco.io import ground_truth

    return ground_truth


@pickling.public()
@dataclass(eq=False, repr=False)
class Dataset:
    """Ground truth of any format, as columns. Make one with `Dataset.load`, and do not change it afterwards.

    Images (I) and categories (K) are in ascending order of id. Annotations (G) are in the file's order.

    Attributes:
        source: What errors call the dataset, which is its path if it has one.
        image_sizes: [I, 2]: height and width, or 0 if not given.
        file_names: [I]: None if not given.
        category_names: [K]: a category without a name is called by its id.
        frequencies: [K]: LVIS' "r", "c" or "f", or None.
        negative_pairs: [n, 2]: the image and category positions of LVIS' `neg_category_ids`, or None without any.
        incomplete_pairs: The same for `not_exhaustive_category_ids`.
        annotation_ids: [G]: int64, or Python objects with None for a missing id.
        image: [G]: the position in `image_ids`, or -1 if it is not listed there.
        category: [G]: the position in `category_ids`, or -1 if it is not listed there.
        boxes: [G, 4]: xywh, or NaN if not given.
        areas: [G]: NaN if not given.
        iscrowd: [G]: whether the annotation is a crowd.
        ignore: [G]: whether it is marked to be ignored, or is difficult in Pascal VOC or DOTA.
        num_keypoints: [G]: -1 if not given.
        corners: [G, 8]: x1, y1, ..., x4, y4 of an oriented box, or NaN if not given. None if no annotation has any.
        is_oriented: Whether the annotations are oriented boxes by their format, and not boxes or segments.
        honors_ignore: Whether `ignore` is Pascal VOC's or DOTA's `difficult`, which every protocol honours.
        sigmas: [J]: a data.yaml's `kpt_oks_sigmas`, or None.
    """

    source: str
    images: Ids
    image_sizes: NDArray[np.int64]
    file_names: Sequence[str | None]
    categories: Ids
    category_names: Sequence[str]
    frequencies: Sequence[str | None]
    negative_pairs: NDArray[np.int32] | None
    incomplete_pairs: NDArray[np.int32] | None
    annotation_ids: NDArray[Any]
    image: NDArray[np.int32]
    category: NDArray[np.int32]
    boxes: NDArray[np.float64]
    areas: NDArray[np.float64]
    iscrowd: NDArray[np.bool_]
    ignore: NDArray[np.bool_]
    num_keypoints: NDArray[np.int64]

    # What most runs never read stays as it was given, JSON text or the caller's objects, until it is asked for.
    _given_images: Any
    _given_segmentations: Sequence[Any]
    _given_keypoints: Sequence[Any]
    _given_parts: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # COCO-WholeBody's fields

    corners: NDArray[np.float64] | None = None
    is_oriented: bool = False
    honors_ignore: bool = False
    sigmas: tuple[float, ...] | None = None

    # The field, and the error without its source, of each bad value in a field that only some evaluations use. The
    # columns hold such a value as absent.
    _unreadable: tuple[tuple[str, str], ...] = ()
    _ids_are_stems: bool = False  # Each image's id is the stem of its files, as in every format but JSON.
    _annotation_files: tuple[str, ...] = ()  # A COCO file, or Pascal VOC's, in which a slice may find further fields.
    _yolo: YoloFacts | None = None
    _before_drops: "Dataset | None" = None  # The dataset that had the images which Ultralytics' loader drops.
    _cache: dict[Any, Any] = field(default_factory=dict)  # for `_derived`

    def __post_init__(self) -> None:
        self.source = safe_text(self.source)
        names = StemNames if self._ids_are_stems else FileNames
        self.images.names = self._image_names = names(self.image_ids, self.file_names)
        self.categories.names = Names(self.category_ids, self.category_names)

    @staticmethod
    def load(
        source: DatasetSource, *, split: str | None = None, box_format: str | None = None, protocol: str | None = None
    ) -> "Dataset":
        """Read ground truth. A `Dataset` is returned as it is.

        Args:
            source: COCO or LVIS annotations as a path, JSON bytes, a dict or a pycocotools-like COCO object; a YOLO
                data.yaml or obj.data; a folder of YOLO, Pascal VOC or DOTA labels; a table or a CSV file of boxes; or a
                Hugging Face dataset.
            split: An entry of a data.yaml, by default "val"; a list of images, as in VOC's ImageSets; or a subfolder.
            box_format: "xyxy", "xywh" or "cxcywh", for text files in pixels, and tables whose columns do not tell it.
            protocol: With "ultralytics", a YOLO label file that its loader calls corrupt is not refused here. That
                protocol then leaves the image out, and any other refuses the dataset.

        Raises:
            InvalidAnnotation: The source is malformed or ambiguous. The message names the file and the record or line.
        """
        is_loaded = isinstance(source, Dataset) and split is None and box_format is None
        return source if is_loaded else _reader().load(source, split, box_format, protocol)  # type: ignore[return-value]

    def _derived(self, slot: Hashable, key: object, build: Callable[[], T]) -> T:
        """`build()`, which the dataset keeps for later evaluators. Each slot holds one value, for the latest `key`."""
        kept: tuple[object, T] | None = self._cache.get(slot)
        if kept is None or kept[0] != key:
            self._cache.pop(slot, None)
            del kept  # The old value may be large, so it goes before the new one is built.
            kept = self._cache[slot] = key, build()
        return kept[1]

    def _sizes_of(self, images: Ids) -> NDArray[np.int64]:
        """The `image_sizes` of a selection of the images."""
        return self.image_sizes if images is self.images else self.image_sizes[self.images.find(images.array)]

    def position_of_file(self, name: str) -> int:
        """The position in `images` of the image with this file name or stem, or else with this id; or -1."""
        named = [] if name in self.images.positions else self._image_names.ids_named(name)
        return self.images.position(named[0] if len(named) == 1 else name)

    def check_fields(self, names: Collection[str]) -> None:
        """Refuses a bad value in any of these optional fields."""
        for name, message in self._unreadable:
            if name in names or name == EVERY_FIELD:
                raise InvalidAnnotation(f"{self.source}: {message}")

    @property
    def image_ids(self) -> tuple[Id, ...]:
        """The listed images' ids, ascending."""
        return self.images.values

    @property
    def category_ids(self) -> tuple[Id, ...]:
        """The listed categories' ids, ascending."""
        return self.categories.values

    def image_field(self, name: str) -> list[Any]:
        """The field `name` of the image records, such as "license", in the order of `image_ids`. None where absent."""
        return list(_reader().image_field(self, name))

    @cached_property
    def segmentations(self) -> list[Any]:
        """Per annotation: polygons, an RLE or None."""
        return list(_reader().segmentations(self._given_segmentations, f"{self.source}: annotations"))

    @cached_property
    def keypoints(self) -> list[Sequence[float] | None]:
        """Per annotation: x, y and visibility of each point. One that has none, and claims none, gets zeros."""
        return list(_reader().keypoints(self))

    def poses(self, parts: tuple[PosePart, ...]) -> NDArray[np.float64]:
        """[G, 3J]: these parts of each annotation, joined. They are NaN where they are not given."""
        return np.asarray(self._derived(parts, None, lambda: _reader().poses(self, parts)))

    @property
    def scored_boxes(self) -> NDArray[np.float64]:
        """[G, 4]: the boxes as they are scored.

        Exporters give a shape with no points the bounds [inf, inf, -inf, -inf]. In pycocotools such a box overlaps
        nothing, so it becomes a box of size 0.
        """
        empty = (self.boxes[:, 2] == -np.inf) & (self.boxes[:, 3] == -np.inf)
        return np.where(empty[:, None], 0.0, self.boxes) if empty.any() else self.boxes

    @cached_property
    def protocol(self) -> str:
        """The default protocol: "lvis" if the images and categories have LVIS' fields, and otherwise "coco"."""
        if self.negative_pairs is not None:
            return "lvis" if any(self.frequencies) else "coco"
        # An LVIS file whose neg_category_ids are all malformed must be refused, and not scored by COCO's rules.
        is_malformed = "neg_category_ids" in dict(self._unreadable) and {"r", "c", "f"} & set(self.frequencies)
        return "lvis" if is_malformed else "coco"

    def __repr__(self) -> str:
        counts = f"{len(self.images)} images, {len(self.categories)} categories, {len(self.image)} annotations"
        return f"Dataset({self.source!r}: {counts})"

    def __getstate__(self) -> dict[str, Any]:
        state = {name.lstrip("_"): getattr(self, name) for name in self.__dataclass_fields__ if name != "_cache"}
        return pickling.versioned(state | {"images": self.image_ids, "categories": self.category_ids})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.upgraded("Dataset", state)
        state |= {name: Ids(state[name]) for name in ("images", "categories")}
        stored = {name: name.lstrip("_") for name in self.__dataclass_fields__}
        Dataset.__init__(self, **{name: state[key] for name, key in stored.items() if key in state})

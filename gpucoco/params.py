"""What to evaluate: the grid, the IoU type and the protocol."""

import dataclasses
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpucoco import pickling
from gpucoco.atomic import cached_property
from gpucoco.data.ids import Id, plain_ids
from gpucoco.errors import InvalidConfig, option
from gpucoco.geometry import DEFAULT_IOU_TYPE, GEOMETRIES, geometry_for
from gpucoco.geometry.base import Geometry
from gpucoco.protocols import PROTOCOLS, Protocol

T = TypeVar("T")

COCO_AREAS = {"all": (0.0, 1e10), "small": (0.0, 1024.0), "medium": (1024.0, 9216.0), "large": (9216.0, 1e10)}

_COCO_DEFAULTS = {
    "iou_type": DEFAULT_IOU_TYPE.encode().decode(),  # An object of its own, which no caller's "bbox" is.
    "iou_thresholds": tuple(np.linspace(0.5, 0.95, 10).tolist()),
    "recall_thresholds": tuple(np.linspace(0, 1, 101).tolist()),
}

MOST_ENTRIES = {"iou_thresholds": 1001, "recall_thresholds": 100_001, "area_ranges": 256, "max_dets": 256}


def one_iou_type(wanted: str | None, evaluated: Sequence[str]) -> str:
    """The IoU type that is asked for, which may be left open if only one is evaluated."""
    chosen = evaluated[0] if wanted is None and len(evaluated) == 1 else wanted
    check_choice("iou_type", chosen, tuple(evaluated))
    return str(chosen)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InvalidConfig(f"{option(name)} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def _entries(name: str, values: Any, convert: Callable[[Iterable[Any]], Iterable[T]], kind: str) -> tuple[T, ...]:
    try:
        if isinstance(values, str):
            raise TypeError
        entries = tuple(convert(values.tolist() if hasattr(values, "tolist") else values))
    except (TypeError, ValueError):
        raise InvalidConfig(f"{option(name)} must be a list of {kind}, not {values!r:.200}") from None
    if name in MOST_ENTRIES and not 0 < len(entries) <= MOST_ENTRIES[name]:
        raise InvalidConfig(f"{option(name)} has {len(entries)} entries; it must have 1 to {MOST_ENTRIES[name]}")
    return entries


def _within(values: list[T], valid: bool) -> list[T]:
    if not valid:
        raise ValueError
    return values


def _numbers(values: Iterable[Any], lowest: float, highest: float) -> list[float]:
    numbers = list(map(float, values))
    inside = lowest <= min(numbers, default=lowest) and max(numbers, default=highest) <= highest
    return _within(numbers, inside and not math.isnan(sum(numbers)))


def _fractions(values: Iterable[Any]) -> list[float]:
    return _numbers(values, 0, 1)


def _positive(values: Iterable[Any]) -> list[float]:
    return _numbers(values, math.ulp(0), sys.float_info.max)


def _ranges(pairs: Iterable[Any]) -> list[tuple[float, float]]:
    ranges = [(float(low), float(high)) for low, high in pairs]
    return _within(ranges, all(low <= high for low, high in ranges))


def _caps(values: Iterable[Any]) -> list[int]:
    caps = sorted(map(operator.index, values))
    return _within(caps, all(0 < cap < 2**63 for cap in caps))


def _named_labels(names: Any) -> list[tuple[Id, str]]:
    by_label = names if isinstance(names, Mapping) else dict(enumerate(names))
    pairs = list(zip(plain_ids(by_label), by_label.values(), strict=True))
    return _within(pairs, all(isinstance(name, str) for name in by_label.values()))


def names_by_label(names: Mapping[Any, str] | Sequence[str]) -> dict[Id, str]:
    return dict(_entries("class_names", names, _named_labels, "names"))


def sorted_caps(max_dets: Iterable[int]) -> tuple[int, ...]:
    return _entries("max_dets", max_dets, _caps, "positive integers")


def distinct_ids(name: str, ids: Iterable[Id]) -> tuple[Id, ...]:
    return tuple(dict.fromkeys(_entries(name, ids, plain_ids, "ids")))


@pickling.public()
@dataclass(frozen=True, kw_only=True)
class Params(pickling.PickledByFields):
    """The parameters of an evaluation. None stands for the default. An evaluator's `params` has them all filled in.

    The defaults are the protocol's, or else the dataset's, or else pycocotools' for the IoU type.

    Attributes:
        iou_type: "bbox", "segm", "keypoints", "boundary", or for oriented boxes "obb" or "probiou". Default:
            "keypoints" under a pose protocol, "obb" if both sides are oriented boxes, and otherwise "bbox".
        iou_thresholds: Used as given, in any order. Default: 0.5 to 0.95 in steps of 0.05.
        recall_thresholds: Likewise. Default: 0 to 1 in steps of 0.01.
        area_ranges: {label: (low, high)}, both ends included. A plain list of pairs is labelled "all", "small",
            "medium", "large", "area4" and so on (keypoints have no "small").
        max_dets: The caps: how many of the best detections count in each image and category. They are sorted.
            Default: 1, 10 and 100, or 20 for keypoints. LVIS has one cap, 300, for a whole image.
        use_cats: If false, detections match ground truth of any category.
        image_ids: Evaluate only these images, and drop other detections.
        category_ids: Evaluate only these categories.
        class_names: {label: name}, or a list that labels index. Without a dataset, these are the categories. With one,
            they rename its categories.
        protocol: One of those in docs/protocols.md. Default: "coco" or "lvis", whichever the dataset is.
        sigmas: One per keypoint. Default: those of a YOLO data.yaml, or COCO's 17.
        dilation_ratio: The width of a boundary, as a fraction of the image's diagonal.
        detection_area: "box" or "mask": what places an unmatched detection in an area range. Default: as pycocotools'
            `loadRes` for files and records, the geometry being scored for tensors.
        honor_ignore: Ignore annotations whose `ignore` field is set, as well as crowds. Default: only where that
            field is Pascal VOC's or DOTA's `difficult`. The protocols of Pascal VOC and LVIS always ignore them.
        retain_iou: Keep every IoU, for `retained_ious`, the report's pictures, and three of the tables.
        error_analysis: Also match across classes, for `error_types` and `confusion_matrix`.
        lrp: Keep the IoU of each detection's match, for `lrp`.
    """

    # The first three are None only until `__post_init__`.
    iou_type: str = None  # type: ignore[assignment]
    iou_thresholds: Sequence[float] = None  # type: ignore[assignment]
    recall_thresholds: Sequence[float] = None  # type: ignore[assignment]
    area_ranges: Mapping[str, Sequence[float]] | Sequence[Sequence[float]] | None = None
    max_dets: Sequence[int] | None = None
    use_cats: bool = True
    image_ids: Sequence[Id] | None = None
    category_ids: Sequence[Id] | None = None
    class_names: Mapping[Any, str] | Sequence[str] | None = None
    protocol: str | None = None
    sigmas: Sequence[float] | None = None
    dilation_ratio: float = 0.02
    detection_area: str | None = None
    honor_ignore: bool | None = None
    retain_iou: bool = False
    error_analysis: bool = False
    lrp: bool = False
    # The defaults that were filled in. `dataclasses.replace` hands them on, so that they stay defaults in its copy.
    _filled: dataclasses.InitVar[Any] = None

    def __post_init__(self, _filled: Mapping[str, Any] | None) -> None:
        check_choice("protocol", self.protocol, (*PROTOCOLS, None))
        protocol = PROTOCOLS[self.protocol or "coco"]
        values = vars(self)
        values |= {name: None for name, default in (_filled or {}).items() if values[name] is default}
        filled = {
            name: value for name, value in {**_COCO_DEFAULTS, **protocol.defaults}.items() if values[name] is None
        }
        values |= filled
        check_choice("iou_type", self.iou_type, [*GEOMETRIES])
        check_choice("detection_area", self.detection_area, ("box", "mask", None))
        for name in ("use_cats", "honor_ignore", "retain_iou", "error_analysis"):
            if isinstance(values[name], str):  # Even "false" would count as true.
                raise InvalidConfig(f"{name} is the text {values[name]!r}; it must be True or False")
        tidy: dict[str, Any] = {
            name: bool(getattr(self, name)) for name in ("use_cats", "retain_iou", "error_analysis", "lrp")
        }
        if self.honor_ignore is not None:
            tidy["honor_ignore"] = bool(self.honor_ignore)
        if self.error_analysis and not self.use_cats:
            raise InvalidConfig(f"{option('error_analysis')} tells classes apart, so it needs {option('use_cats')}")
        for name in ("iou_thresholds", "recall_thresholds"):
            if values[name] is not _COCO_DEFAULTS[name]:
                tidy[name] = _entries(name, getattr(self, name), _fractions, "numbers from 0 to 1")
        if self.lrp and tidy.get("iou_thresholds", self.iou_thresholds)[0] == 1:
            raise InvalidConfig(f"{option('lrp')} needs the first of {option('iou_thresholds')} to be below 1")
        if not 0 <= self.dilation_ratio <= 1:
            raise InvalidConfig(f"{option('dilation_ratio')} is {self.dilation_ratio!r}; it must be from 0 to 1")
        tidy["dilation_ratio"] = float(self.dilation_ratio)
        if self.area_ranges is not None:
            tidy["area_ranges"] = OrderedDict(self.areas)  # Order then counts when parameters are compared.
        if self.max_dets is not None:
            tidy["max_dets"] = sorted_caps(self.max_dets)
        if self.sigmas is not None:
            tidy["sigmas"] = _entries("sigmas", self.sigmas, _positive, "positive numbers")
        for name in ("image_ids", "category_ids"):
            if getattr(self, name) is not None:
                tidy[name] = distinct_ids(name, getattr(self, name))
        if self.class_names is not None:
            tidy["class_names"] = names_by_label(self.class_names)
        values |= tidy
        values["_filled"] = {name: values[name] for name in filled}
        self._check_fit(protocol)

    def _check_fit(self, protocol: Protocol) -> None:
        """Refuses parameters that the protocol has no rules for."""
        if protocol.is_federated and (len(self.caps) != 1 or not self.use_cats or not self.geometry.fits(protocol)):
            raise InvalidConfig(
                f"the LVIS protocol takes one cap in {option('max_dets')}, categories, and boxes or masks; "
                f"pass {option('protocol', 'coco')} to score this dataset by COCO's rules"
            )
        if not self.geometry.fits(protocol):
            raise InvalidConfig(
                f"{option('protocol', protocol.name)} scores poses, so pass {option('iou_type', 'keypoints')}"
            )
        if protocol.pose_parts and len(self.sigmas or ()) != (joints := len(protocol.defaults["sigmas"])):
            raise InvalidConfig(
                f"{option('protocol', protocol.name)} has {joints} keypoints, and needs as many {option('sigmas')}"
            )
        if protocol.figures == "best f1" and (0.5 not in self.iou_thresholds or "all" not in self.areas):
            raise InvalidConfig(
                'the ultralytics protocol takes precision and recall at IoU 0.5 in the area range "all", so '
                f"{option('iou_thresholds')} and area_ranges must include those"
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(vars(self)["_filled"])

    def __hash__(self) -> int:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return hash(tuple(frozenset(value.items()) if isinstance(value, Mapping) else value for value in values))

    def _is_given(self, name: str) -> bool:
        return getattr(self, name) is not None and name not in vars(self)["_filled"]

    @property
    def geometry(self) -> type[Geometry]:
        """The class that holds the IoU type's fields and defaults."""
        return geometry_for(self.iou_type, self.detection_area)

    @property
    def dataset_fields(self) -> list[str]:
        """The optional fields of an annotation file that these parameters read, whatever the protocol."""
        sizes = GEOMETRIES["segm"].dataset_fields if self.detection_area == "mask" else ()
        return [*self.geometry.dataset_fields, *sizes, *["ignore"] * bool(self.honor_ignore)]

    @property
    def result_columns(self) -> list[str]:
        """The shapes that a reader of results must fill in, by their names in `Detections`."""
        return [self.geometry.column, *[GEOMETRIES["segm"].column] * (self.detection_area == "mask")]

    @cached_property
    def areas(self) -> dict[str, tuple[float, float]]:
        """The area ranges in force, by label."""
        defaults = {label: COCO_AREAS[label] for label in self.geometry.area_labels}
        given = defaults if self.area_ranges is None else self.area_ranges
        ranges = _entries(
            "area_ranges", given.values() if isinstance(given, Mapping) else given, _ranges, "(low, high) pairs"
        )
        if isinstance(given, Mapping):
            return dict(zip(map(str, given), ranges, strict=True))
        return dict(zip([*defaults, *(f"area{n}" for n in range(len(defaults), len(ranges)))], ranges, strict=False))

    @property
    def caps(self) -> tuple[int, ...]:
        """The caps in force, ascending."""
        return tuple(self.max_dets or PROTOCOLS[self.protocol or "coco"].caps or self.geometry.default_caps)

    def _resolved(self, protocol: str, **of_dataset: Any) -> "Params":
        """These parameters with every default filled in, given a dataset's protocol and the defaults that it sets."""
        key = protocol, *of_dataset.items()
        if key not in self._resolutions:
            protocol = self.protocol or protocol
            open_to_dataset = of_dataset.keys() - PROTOCOLS[protocol].defaults
            taken = {name: of_dataset[name] for name in open_to_dataset if not self._is_given(name)}
            chosen = dataclasses.replace(self, protocol=protocol, **taken)
            sigmas = chosen.geometry.default_sigmas and (chosen.sigmas or chosen.geometry.default_sigmas)
            self._resolutions[key] = dataclasses.replace(
                chosen,
                area_ranges=chosen.areas,
                max_dets=chosen.caps,
                sigmas=sigmas,
                honor_ignore=bool(chosen.honor_ignore),
                _filled=None,
            )
        return self._resolutions[key]

    @cached_property
    def _resolutions(self) -> dict[object, "Params"]:
        return {}

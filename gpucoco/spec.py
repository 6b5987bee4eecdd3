"""Settles, on the host, what an evaluation covers: its images, its categories and its grid of criteria."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend, Packed
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.data.names import Names
from gpucoco.errors import InvalidConfig, option
from gpucoco.geometry import open_iou_types
from gpucoco.geometry.base import Settings
from gpucoco.params import Params, check_choice
from gpucoco.protocols import PROTOCOLS

T = TypeVar("T")


def read_label_map(label_map: Any) -> dict[Id, Id] | None:
    """From {label: category id}, or from a sequence of category ids that labels index."""
    if label_map is None:
        return None
    try:
        if not isinstance(label_map, Mapping):
            label_map = dict(enumerate(label_map.tolist() if hasattr(label_map, "tolist") else label_map))
        return {plain_id(label): plain_id(id) for label, id in label_map.items()}
    except (TypeError, ValueError) as error:
        raise InvalidConfig(f"{option('label_map')} must map labels to category ids: {error}") from None


def _selected(listed: Ids | None, wanted: Sequence[Id] | None, keep_order: bool = False) -> Ids | None:
    """The wanted ids, spelled as the dataset lists them where it does."""
    if wanted is None or (listed is not None and wanted == listed.values):
        return listed
    if listed is not None:
        found = zip(listed.places(wanted), wanted, strict=True)
        wanted = [listed.values[position] if position >= 0 else id for position, id in found]
    return Ids(wanted, keep_order=keep_order, names=None if listed is None else listed.names)


def _check_names_fit(dataset: Dataset, given: dict[Id, str]) -> None:
    """A model's list of names counts from 0, and would shift those of a dataset whose ids do not.

    A list that has a name for every id, as one that begins with "background" does, shifts nothing unless its names
    say so.
    """
    own = dict(zip(dataset.category_ids, dataset.category_names, strict=True))
    unlisted = next((label for label in given if label not in own), None)
    id_named = {name: id for id, name in own.items()}
    moves_a_name = any(name != own.get(label) and name in id_named for label, name in given.items() if label in own)
    if unlisted is not None and (moves_a_name or not own.keys() <= given.keys()):
        raise InvalidConfig(
            f"{option('class_names')} gives {given[unlisted]!r} to category {unlisted!r}, which {dataset.source} does "
            "not list, so "
            f"the others may be shifted too. Give each name with its category id; the first is {next(iter(own), 1)!r}"
        )


@dataclass(eq=False)
class Spec:
    """An evaluator's arguments, checked, and what follows from them. Nothing changes it once it is made.

    Attributes:
        params: With their defaults filled in.
        possible_iou_types: Those among which the first rows decide, if the caller named none.
        images: The images that are evaluated, or None if they arrive with the batches.
        categories: The categories that are evaluated, or None if they are whichever labels turn up.
        category_count: How many category indices rows may have, those of the protocol's own included.
        cell_cap: The most detections that are scored in a cell.
        set_aside: The category index of the detections that a federated protocol does not score, or else None.
        image_subsets: [I] each: the sets of evaluated images that have figures of their own.
        main_criterion: The one whose matched GTs are recorded: area "all" at IoU 0.5, or else the first of each.
    """

    dataset: Dataset | None
    params: Params
    parity: str = "corrected"
    label_map: dict[Id, Id] | None = None
    unknown_categories: str = "error"
    duplicates: str = "error"
    non_finite: str = "error"
    checks: str = "immediate"
    possible_iou_types: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("parity", self.parity, ("corrected", "strict"))
        check_choice("unknown_categories", self.unknown_categories, ("error", "ignore"))
        check_choice("duplicates", self.duplicates, ("error", "first"))
        check_choice("non_finite", self.non_finite, ("error", "false_positive"))
        check_choice("checks", self.checks, ("immediate", "deferred"))
        dataset = self.dataset
        params = self.params
        self.strict = self.parity == "strict"
        self.protocol = PROTOCOLS[params.protocol or "coco"]
        self.geometry = params.geometry
        self.caps = params.caps
        self.honors_ignore = params.honor_ignore or self.protocol.always_honors_ignore
        self.cell_cap = min(self.caps[-1], MOST_ROWS) if self.protocol.cap_scope == "cell" else MOST_ROWS
        if dataset is not None:
            dataset.check_fields([*self.protocol.dataset_fields, *params.dataset_fields])
            self._check_listed("image_ids", params.image_ids, dataset.images)
        self.protocol.check_dataset(dataset)

        self.images = _selected(dataset.images, params.image_ids) if dataset else None
        self.image_count = len(self.images or ())
        # Without `use_cats` the categories stay in the caller's order, which decides ties as in the reference.
        self.categories = _selected(self._listed_categories(), params.category_ids, not params.use_cats)
        self.category_count = None if self.categories is None else len(self.categories) + self.protocol.is_federated
        self.set_aside = len(self.categories or ()) if self.protocol.is_federated else None

        self.image_subsets: dict[str, NDArray[np.bool_]] = {}
        if self.protocol.crowd_levels and dataset and self.images is not None:
            levels = self.protocol.levels_of(dataset)[dataset.images.find(self.images.array)]
            self.image_subsets = {name: levels == level for level, name in enumerate(self.protocol.crowd_levels)}
        self.for_geometry = Settings(
            dataset=dataset,
            images=self.images,
            protocol=self.protocol,
            strict=self.strict,
            use_cats=params.use_cats,
            sigmas=params.sigmas or (),
            dilation_ratio=params.dilation_ratio,
            detection_area=params.detection_area,
        )

        thresholds = list(params.iou_thresholds)
        self.main_area = list(params.areas).index("all") if "all" in params.areas else 0
        self.main_criterion = self.main_area * len(thresholds) + (thresholds.index(0.5) if 0.5 in thresholds else 0)

    def with_iou_type(self, iou_type: str) -> Spec:
        return (
            self if iou_type == self.params.iou_type else replace(self, params=replace(self.params, iou_type=iou_type))
        )

    def _listed_categories(self) -> Ids | None:
        """The dataset's categories, or else those of `Params.class_names`, under the names in force."""
        dataset = self.dataset
        if self.params.class_names is None:
            return dataset.categories if dataset else None
        if dataset is not None:
            _check_names_fit(dataset, dict(self.params.class_names))  # type: ignore[arg-type]
        names = self.category_names
        return Ids(dataset.category_ids if dataset else names, names=Names(list(names), list(names.values())))

    @property
    def category_names(self) -> dict[Id, str]:
        """The name of each category id that has one."""
        dataset = self.dataset
        names = dict(zip(dataset.category_ids, dataset.category_names, strict=True)) if dataset else {}
        given = self.params.class_names
        return names | dict(given) if isinstance(given, Mapping) else names

    def _check_listed(self, name: str, wanted: Sequence[Id] | None, listed: Ids, advice: str = "") -> None:
        assert self.dataset is not None
        if wanted and -1 in (positions := listed.places(wanted)):
            raise InvalidConfig(
                f"{option(name)} has {wanted[positions.index(-1)]!r}, which {self.dataset.source} does not list{advice}"
            )

    def check_selected_categories(self) -> None:
        """pycocotools takes an unlisted category for one with no ground truth, which hides a slip in the list."""
        if self.dataset and not self.strict and self.unknown_categories != "ignore":
            advice = f". Remove it, or pass {option('unknown_categories', 'ignore')}"
            self._check_listed("category_ids", self.params.category_ids, self.dataset.categories, advice)

    def indices_of(self, image: NDArray[np.int32], category: NDArray[np.int32]) -> list[NDArray[np.int32]]:
        """Turns positions in the dataset's lists into positions among the images and categories evaluated, or -1."""
        assert self.dataset is not None
        assert self.images is not None
        assert self.categories is not None
        axes = (image, self.dataset.images, self.images), (category, self.dataset.categories, self.categories)
        return [
            positions if evaluated is listed else np.append(evaluated.find(listed.array), np.int32(-1))[positions]
            for positions, listed, evaluated in axes
        ]

    def shared(self, backend: Backend, name: str, build: Callable[[], T], *also: object) -> T:
        """`build()`, which depends only on the parameters, the parity and `also`, and gives something read-only.

        The dataset keeps the last one of each name, device and IoU type for the next evaluator.
        """
        if self.dataset is None:
            return build()
        return self.dataset._derived((name, backend, self.params.iou_type), (self.params, self.parity, also), build)


def make_spec(dataset: Dataset | None, params: Params, **choices: Any) -> Spec:
    """Fills in the defaults, some of which the dataset sets."""
    protocol = PROTOCOLS[params.protocol or (dataset.protocol if dataset else "coco")]
    is_settled = params._is_given("iou_type") or "iou_type" in protocol.defaults
    iou_types = () if is_settled else open_iou_types(dataset)
    defaults: dict[str, Any] = {"iou_type": iou_types[0]} if iou_types else {}
    if dataset is not None:
        if dataset.sigmas:
            defaults["sigmas"] = dataset.sigmas
        if dataset.honors_ignore and not protocol.always_honors_ignore and dataset.ignore.any():
            defaults["honor_ignore"] = True
    return Spec(dataset, params._resolved(protocol.name, **defaults), possible_iou_types=iou_types, **choices)


def area_edges(params: Params) -> list[float]:
    """The distinct ends of the area ranges, ascending. grid.cuh says how they make size classes."""
    return sorted({end for ends in params.areas.values() for end in ends})


def sizes_in_areas(params: Params) -> NDArray[np.bool_]:
    """[size classes, A]: whether each size class lies in each area range."""
    edges = area_edges(params)
    inside = np.zeros((2 * len(edges) + 1, len(params.areas)), np.bool_)
    for area, (low, high) in enumerate(params.areas.values()):
        inside[2 * edges.index(low) + 1 : 2 * edges.index(high) + 2, area] = True
    return inside


def _as_words(bits: NDArray[np.bool_]) -> NDArray[np.uint64]:
    padded = np.zeros((len(bits), -(-bits.shape[1] // 64) * 64), np.bool_)
    padded[:, : bits.shape[1]] = bits
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint64)


def make_grid(backend: Backend, params: Params, only: int | None = None) -> Packed:
    """The `Grid` of all the criteria, or of `only` one.

    For the host it also has `criterion_count`, `size_classes`, `sizes_in_areas`, and `lowest_threshold`.
    """
    thresholds = np.minimum(params.iou_thresholds, 1 - 1e-10)  # The reference lets this stand for a threshold of 1.
    in_areas = sizes_in_areas(params)
    if only is not None:
        area, threshold = divmod(only, len(thresholds))
        in_areas = in_areas[:, [area]]
        thresholds = thresholds[[threshold]]
    area_count = in_areas.shape[1]
    is_reached = np.argsort(np.argsort(thresholds)) < np.arange(len(thresholds) + 1)[:, None]
    reached = _as_words(np.tile(is_reached, area_count))
    first_size = in_areas.argmax(axis=0)
    return backend.pack(
        "Grid",
        threshold_count=len(thresholds),
        area_count=area_count,
        words=reached.shape[1],
        flag_bytes=-(-area_count * len(thresholds) // 8),
        edge_count=len(in_areas) // 2,
        thresholds=backend.upload(np.sort(thresholds)),
        reached=backend.upload(reached),
        edges=backend.upload(np.array(area_edges(params))),
        inside=backend.upload(_as_words(np.repeat(in_areas, len(thresholds), axis=1))),
        area_sizes=backend.upload(np.array([first_size, first_size + in_areas.sum(axis=0) - 1], np.int32).T),
        criterion_count=area_count * len(thresholds),
        size_classes=len(in_areas),
        sizes_in_areas=in_areas,
        lowest_threshold=float(thresholds.min()),
    )

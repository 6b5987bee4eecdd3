"""Ranks a batch's detections within their cells, finds the GTs that each might match, and matches them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend, Key, Packed, Table, index_key, score_key
from gpucoco.backend.source import enum
from gpucoco.data.ids import Id, Ids
from gpucoco.data.reader import DeviceBatch
from gpucoco.errors import InvalidConfig
from gpucoco.geometry.base import Geometry, GroundTruth, Similarities
from gpucoco.instances.ground_truth import number_rows
from gpucoco.instances.rules import federate, keep_nearest
from gpucoco.params import distinct_ids
from gpucoco.profiling import stage
from gpucoco.spec import Spec

ImageIds: TypeAlias = Iterable[Id] | Literal["submitted"] | None
_ROWS_PER_RANKING = enum("Ranking")["ROWS_PER_RANKING"]
_ROWS_PER_SPARE = enum("Spare")["ROWS_PER_SPARE"]
_RANKED_COLUMNS = {"image": np.int32, "category": np.int32, "score": np.float64, "rank": np.int32, "size": np.uint16}


@stage("candidates")
def find_spans(
    backend: Backend,
    ranked: Table,
    ious: Packed,
    ground_truth: GroundTruth,
    *,
    use_cats: bool,
    cap: int,
    threshold: float,
) -> Table:
    """`span_first` and `span_length`: the range of the index that holds the GTs which each ranked row might match."""
    count = len(ious.order)
    spans = {"span_first": backend.empty(count, np.int32), "span_length": backend.empty(count, np.int32)}
    backend.launch(
        "find_spans",
        count,
        ranked=ranked,
        ious=ious,
        ground_truth=ground_truth.struct,
        use_cats=use_cats,
        cap=cap,
        threshold=threshold,
        **spans,
        cost=4,
    )
    return spans


def match_greedily(
    backend: Backend,
    grid: Packed,
    ground_truth: Packed,
    similarities: Similarities,
    recorded_criterion: int,
    *,
    with_partners: bool,
    with_finders: bool = False,
    with_ious: bool = False,
    earlier_gt_wins: bool = False,
) -> Table:
    """`matched` and `ignored`, as in `struct Matching`.

    `with_partners` adds `partner`: 1 + the GT that each detection takes at the `recorded_criterion`, or 0.
    `with_finders` adds `gt_matched_by`: 1 + the row that uses up each GT there, or 0.
    `with_ious` adds `match_iou`.
    """
    spans = similarities.spans
    count = len(spans["span_length"])
    results = {name: backend.zeros((count, grid.flag_bytes), np.uint8) for name in ("matched", "ignored")}
    gts = ground_truth.count
    components = gts + -(-count // _ROWS_PER_SPARE)
    zeroed = backend.zeros(gts * grid.words + components, np.uint64)
    if with_partners:
        results["partner"] = backend.zeros(count, np.int32)
    if with_ious:
        results["match_iou"] = backend.zeros((count, grid.area_count), np.float64)
    if with_finders:
        results["gt_matched_by"] = backend.zeros(gts, np.int32)
    matching = backend.pack(
        "Matching",
        **spans,
        **results,
        taken=zeroed[: gts * grid.words],
        components=zeroed[gts * grid.words :],
        next=backend.empty(count, np.int32),
        recorded_criterion=recorded_criterion,
        earlier_gt_wins=earlier_gt_wins,
    )
    shared = {"matching": matching, "ground_truth": ground_truth, "similarities": similarities.struct}
    backend.launch(f"link_{similarities.form}", count, **shared, threshold=grid.lowest_threshold)
    backend.launch("join_lists", gts, matching=matching)
    backend.launch(f"match_{similarities.form}", components, **shared, grid=grid, cost=16)
    return results


class MatchedBatch(NamedTuple):
    """A batch's new rows for the store, by image, cell and rank. Those beyond the largest cap have matched nothing."""

    tables: dict[str, Table]  # "detections", and "ious" if they are retained.
    order: Array  # The given row of each.
    gt_matched_by: Array | None  # [G]: 1 + the row that finds each GT at the main criterion, for the error analysis.
    across_categories: list[Key]  # Keys that would rank the given rows within whole images.


@stage("match")
def match(
    spec: Spec,
    geometry: Geometry,
    grid: Packed,
    detections: DeviceBatch,
    ground_truth: GroundTruth,
    *,
    image_count: int,
    wide_scores: bool,
    first_id: int,
    reserve_pairs: Callable[[int], object],
) -> MatchedBatch:
    backend = geometry.backend
    params = spec.params
    protocol = spec.protocol
    given = detections.columns
    count = detections.kept
    image = index_key(given["image"], image_count)
    score = score_key(given["score"], wide_scores)
    scored = geometry.filter_detections(given)
    if protocol.is_federated:
        scored = federate(backend, spec, scored, [image, score], ground_truth.judged_cells)
    category = index_key(scored["category"], spec.category_count)
    # Without categories, the reference lists an image's detections category by category, which decides ties.
    across_categories = [image, score, category]
    keys = [image, category, score] if params.use_cats else across_categories
    order = backend.order(keys, len(given["image"]))[:count]
    ranked = {name: backend.empty(count, dtype) for name, dtype in _RANKED_COLUMNS.items()}
    backend.launch(
        "rank_detections",
        -(-count // _ROWS_PER_RANKING),
        given=scored,
        order=order,
        use_cats=params.use_cats,
        grid=grid,
        count=count,
        ranked=ranked,
        cost=_ROWS_PER_RANKING,
    )

    boxes = geometry.scored_boxes(given["box"])
    ious = backend.pack("BoxIous", order=order, boxes=boxes, index=ground_truth.indexes[0])
    threshold = geometry.box_threshold()
    spans = find_spans(
        backend, ranked, ious, ground_truth, use_cats=params.use_cats, cap=spec.cell_cap, threshold=threshold
    )
    measured = geometry.similarities(
        detections, ground_truth, ious, spans, reserve_pairs if params.retain_iou else None
    )
    is_narrowed = protocol.match_rule == "nearest"
    ranked |= match_greedily(
        backend,
        grid,
        ground_truth.struct,
        keep_nearest(backend, grid, ground_truth.struct, measured) if is_narrowed else measured,
        spec.main_criterion,
        with_partners=params.retain_iou,
        with_finders=params.error_analysis,
        with_ious=params.lrp,
        earlier_gt_wins=protocol.earlier_gt_wins,
    )
    tables = {"detections": ranked}
    if params.retain_iou:
        assert measured.values is not None
        backend.launch("number_partners_in_cells", count, cell_first=spans["span_first"], partner=ranked["partner"])
        ranked["id"] = number_rows(backend, order, first_id)
        ranked["area"] = backend.take(given["area"], order)
        ranked["box"] = backend.take(given["box"], order)
        ranked["pairs"] = spans["span_length"]
        tables["ious"] = {"iou": measured.values}
    return MatchedBatch(tables, order, ranked.pop("gt_matched_by", None), across_categories)


class Captions(NamedTuple):
    """What a framework calls the classes and the images. Unlike `Params.class_names`, it changes no figure."""

    class_names: Mapping[Id, str] = {}
    file_names: Mapping[Id, str] = {}
    image_folder: str | None = None  # The file names are relative to it.


@dataclass(frozen=True)
class Matches:
    """Everything matched so far, as accumulation and the analyses read it. `state.schema` lists the columns.

    The `image` and `category` columns index `images` and `categories`. An image's rows are contiguous in every table,
    by cell and then by rank or by the order given. The images themselves are in no particular order. Detections beyond
    the largest cap are present, and those that the protocol sets aside have the category `len(categories)`.
    """

    backend: Backend
    spec: Spec
    grid: Packed
    images: Ids
    categories: Ids
    detections: Table
    ground_truth: Table
    ious: Table  # Empty without `retain_iou`.
    wide_scores: bool
    chosen: NDArray[np.int32] | None = None  # The ascending positions of the images to score, or None for all.
    captions: Captions = field(default_factory=Captions)

    @property
    def class_names(self) -> dict[Id, str]:
        """The name of each category id that has one."""
        return self.spec.category_names | dict(self.captions.class_names)

    @property
    def file_names(self) -> dict[Id, str | None]:
        """The file of each image id that has one."""
        dataset = self.spec.dataset
        listed = {} if dataset is None else dict(zip(dataset.image_ids, dataset.file_names, strict=True))
        return listed | dict(self.captions.file_names)

    def positions(self, name: str, ids: Iterable[Id]) -> NDArray[np.int32]:
        """The ascending positions of some `image_ids` or `category_ids`, all of which must have been evaluated."""
        wanted = distinct_ids(name, ids)
        listed = self.images if name == "image_ids" else self.categories
        if -1 in (positions := listed.places(wanted)):
            raise InvalidConfig(f"{name} has {wanted[positions.index(-1)]!r}, which is not among those evaluated")
        return np.array(sorted(set(positions)), np.int32)

    def image_weights(self, positions: NDArray[np.int32]) -> Array:
        """Weights that count these images once and no others."""
        weights = np.zeros(len(self.images), np.uint32)
        weights[positions] = 1
        return self.backend.upload(weights)

    def subset_weights(self, image_weight: Array | None) -> dict[str, Array]:
        """For each of the protocol's subsets of the images, these weights with 0 outside it."""
        subsets = {}
        for name, members in self.spec.image_subsets.items():
            subsets[name] = self.backend.upload(members.astype(np.uint32))
            if image_weight is not None:
                self.backend.launch("multiply_weights", len(members), factor=image_weight, weight=subsets[name])
        return subsets

    def on_images(self, image_ids: ImageIds, submitted: Callable[[], NDArray[np.int32]]) -> Matches:
        """These matches with only some of their images chosen."""
        if image_ids is None:
            return self
        as_given = isinstance(image_ids, str) and image_ids == "submitted"
        chosen = submitted() if as_given else self.positions("image_ids", image_ids)
        return replace(self, chosen=chosen if self.chosen is None else np.intersect1d(chosen, self.chosen))

    @cached_property
    def chosen_weights(self) -> Array | None:
        return None if self.chosen is None else self.image_weights(self.chosen)

    @property
    def scored_images(self) -> NDArray[np.int32]:
        return np.arange(len(self.images), dtype=np.int32) if self.chosen is None else self.chosen

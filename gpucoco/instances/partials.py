"""What a partial of matched instances has in its header, and which values its columns may hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.source import enum
from gpucoco.instances.hashes import dataset_hash, params_hash
from gpucoco.instances.mismatch import describe_other_params
from gpucoco.instances.schema import CATEGORY_COLUMNS, store_schema
from gpucoco.params import MOST_ENTRIES
from gpucoco.spec import Spec, area_edges
from gpucoco.state.partial.format import Count, PartialRules, StoredTable, as_bytes, between, require
from gpucoco.state.partial.merge import Contents, HostTable
from gpucoco.state.store import Schema

_FINITE = (float(np.finfo(np.float64).min), np.inf)


class Header(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What must agree before partials can be merged, and the rank that orders them."""

    iou_type: str
    parity: str
    retain_iou: bool
    error_analysis: bool
    grid: tuple[Count, Count, Count] | None  # K, A and I, or None with ground truth per batch.
    lanes: Count  # The number of criteria. The name is part of the format.
    size_classes: Count
    dataset_hash: str | None
    params_hash: str
    rank_id: Count | None
    lrp_areas: Count = 0  # The number of area ranges with `lrp`. Without it the field is not written.


class InstancePartials(PartialRules):
    identifying_columns: Mapping[str, Sequence[str]] = {"detections": ("score",), "objects": ("category", "size")}
    owned_rows: Mapping[str, tuple[str, str]] = {"ious": ("detections", "pairs")}

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.version = 2 if spec.params.error_analysis else 1  # Version 2 only adds `finder_score`.
        if spec.params.retain_iou and spec.dataset is None:
            self.version = 3  # It only adds the objects' `box`.
        self.needs_ranks = spec.strict

    def header(self, rank_id: int | None) -> Header:
        spec = self._spec
        params = spec.params
        axes = len(spec.categories or ()), len(params.areas), len(spec.images or ())
        return Header(
            iou_type=params.iou_type,
            parity=spec.parity,
            retain_iou=params.retain_iou,
            error_analysis=params.error_analysis,
            grid=None if spec.images is None else axes,
            lanes=len(params.areas) * len(params.iou_thresholds),
            size_classes=2 * len(area_edges(params)) + 1,
            dataset_hash=dataset_hash(spec),
            params_hash=params_hash(spec),
            rank_id=rank_id,
            lrp_areas=len(params.areas) * params.lrp,
        )

    def schema_of(self, theirs: Header, ours: Header) -> Schema:
        compared = ["iou_type", "parity", "retain_iou", "error_analysis", "grid"]
        if bool(theirs.lrp_areas) != bool(ours.lrp_areas):
            raise ValueError(f"its lrp is {bool(theirs.lrp_areas)}, and this evaluation's is {bool(ours.lrp_areas)}")
        if theirs.params_hash == ours.params_hash:
            compared += ["lanes", "size_classes", "lrp_areas"]
        for name in compared:
            if getattr(theirs, name) != getattr(ours, name):
                problem = f"its {name} is {getattr(theirs, name)!r}, and this evaluation's is {getattr(ours, name)!r}"
                raise ValueError(problem + (f": {_grid_cause(theirs, ours)}" if name == "grid" else ""))
        require(theirs.lanes and theirs.lrp_areas <= MOST_ENTRIES["area_ranges"], "criteria")
        return store_schema(
            criteria=theirs.lanes,
            retain_iou=theirs.retain_iou,
            error_analysis=theirs.error_analysis,
            own_ground_truth=theirs.grid is None,
            lrp_areas=theirs.lrp_areas,
        )

    def upgrade(self, version: int, tables: dict[str, StoredTable]) -> None:
        for table in tables.values():
            if version == 1 and "diagnosis" in table.columns:  # NaN stands for a score that was not recorded.
                table.columns["finder_score"] = as_bytes(np.full(len(table.columns["diagnosis"]), np.nan))
        objects = tables.get("objects")
        if version < 3 and objects and "id" in objects.columns:  # Likewise for a box.
            objects.columns["box"] = as_bytes(np.full((len(objects.columns["id"]) // 8, 4), np.nan))

    def check_rows(self, contents: Contents, theirs: Header, ours: Header) -> None:
        limits: dict[str, tuple[float, float]] = {
            "size": (0, theirs.size_classes),
            "id": (1, 2**48),
            "iou": (0, np.inf),
            "match_iou": (0, np.inf),
        }
        limits |= {"score": _FINITE, "area": _FINITE}
        # Other parameters may select other categories. Such a partial is refused later, with a better cause.
        if theirs.params_hash == ours.params_hash and self._spec.category_count is not None:
            limits |= dict.fromkeys(CATEGORY_COLUMNS, (0, self._spec.category_count))
        for columns in contents.tables.values():
            for name in limits.keys() & columns.keys():
                require(between(columns[name], *limits[name]), f"{name} values")
        _check_detections(contents.tables["detections"], contents.counts, theirs.lanes)

    def other_params(self, theirs: Header, ours: Header) -> str:
        same_size_classes = theirs.size_classes == ours.size_classes
        return describe_other_params(self._spec, theirs.params_hash, same_size_classes, theirs.lanes)


def _grid_cause(theirs: Header, ours: Header) -> str:
    if theirs.grid is None or ours.grid is None:
        return "only one of them has a dataset"
    if theirs.dataset_hash != ours.dataset_hash:
        return "it was made with other ground truth"
    axes = zip(("category_ids", "area_ranges", "image_ids"), theirs.grid, ours.grid, strict=True)
    return f"its {' and '.join(name for name, their_size, our_size in axes if their_size != our_size)} differ"


def _check_detections(columns: HostTable, counts: dict[str, NDArray[np.int64]], criteria: int) -> None:
    rank = columns["rank"]
    matched = columns["matched"]
    per_image = counts["detections"]
    ends = np.cumsum(per_image)
    require(not rank[(ends - per_image)[per_image > 0]].any(), "ranks")
    require(((rank[1:] == 0) | (rank[1:] == rank[:-1] + 1)).all(), "ranks")
    require(not (columns["ignored"].ravel() & ~matched.ravel()).any(), "match flags")
    require(criteria % 8 == 0 or between(matched[:, -1], 0, 1 << criteria % 8), "match flags")
    if "pairs" in columns:
        pairs = columns["pairs"]
        partner = columns["partner"]
        pairs_before = np.append(0, np.cumsum(pairs, dtype=np.int64))
        require(between(pairs, 0, np.inf) and (pairs_before[ends] == np.cumsum(counts["ious"])).all(), "pair counts")
        require(((rank[1:] == 0) | (pairs[1:] == 0) | (pairs[1:] == pairs[:-1])).all(), "pair counts")
        require(((partner >= 0) & (partner <= pairs)).all(), "matched objects")
    if "diagnosis" in columns:
        is_possible = _possible_diagnoses()
        require(is_possible[columns["diagnosis"]].all(), "diagnoses")
        # A threshold above a finder's score makes the error fixable, which only two types can be.
        with_finder = columns["diagnosis"][columns["finder_score"] < np.inf]
        require(is_possible[with_finder | enum("DiagnosisFlag")["FIXABLE"]].all(), "finders' scores")


def _possible_diagnoses() -> NDArray[np.bool_]:
    types = enum("ErrorType")
    flags = enum("DiagnosisFlag")
    errors = [
        *range(types["ERROR_TYPES"]),
        *(types[name] | flags["FIXABLE"] for name in ("WRONG_CLASS", "WRONG_PLACE")),
    ]
    return np.isin(np.arange(256), np.add.outer(errors, [0, flags["PAIRED"], flags["ABSORBED"]]))

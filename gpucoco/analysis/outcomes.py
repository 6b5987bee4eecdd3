"""What every analysis needs of the matches: lanes, classes, and rows selected or counted by their outcome."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.config import Config
from gpucoco.errors import InvalidConfig
from gpucoco.stages.match import Matches


def judged_rows(matches: Matches, *, cap: int | None = None, min_score: float | None = None) -> tuple[Any, ...]:
    """`struct Judged` of outcomes.cuh: the chosen images' detections, within the cap (default: the largest)."""
    config = matches.config
    return (
        *(matches.detections[name] for name in ("image", "category", "score", "rank", "size", "matched", "ignored")),
        matches.chosen_weights,
        config.cell_cap if cap is None or not config.protocol.caps_cells else min(cap, config.cell_cap),
        len(matches.categories),
        config.params.use_cats,
        -math.inf if min_score is None else checked_number("min_score", min_score),
    )


def checked_number(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or math.isnan(value):
        raise InvalidConfig(f"{name} is {value!r}; it must be a number")
    return float(value)


def checked_count(name: str, value: Any, most: int) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise InvalidConfig(f"{name} is {value!r}; it must be an integer from 1 to {most:,}")
    return int(value)


def main_area(config: Config) -> int:
    return config.main_criterion // len(config.params.iou_thresholds)


def iou_of(config: Config, lane: int) -> float:
    return config.params.iou_thresholds[lane % len(config.params.iou_thresholds)]


def lane_at(config: Config, iou: float | None) -> int:
    """The main area range's lane at this threshold; without one, the main lane."""
    if iou is None:
        return config.main_criterion
    thresholds = config.params.iou_thresholds
    distance = np.abs(np.subtract(thresholds, checked_number("iou", iou)))
    if distance.min() > 1e-9:  # the default grid's 0.9 is 0.8999999999999999
        evaluated = ", ".join(f"{threshold:g}" for threshold in thresholds)
        raise InvalidConfig(f"iou is {iou!r}, but the thresholds evaluated are {evaluated}; add it to iou_thresholds")
    return main_area(config) * len(thresholds) + int(distance.argmin())


class Classes(NamedTuple):
    """The results' category axis."""

    ids: NDArray[Any]
    names: NDArray[np.object_]

    def columns(self, places: Any = slice(None)) -> dict[str, NDArray[Any]]:
        return {"category_id": self.ids[places], "category_name": self.names[places]}


def classes_of(matches: Matches) -> Classes:
    if not matches.config.params.use_cats:
        return Classes(np.array([-1]), np.array(["all"], object))
    dataset = matches.config.dataset
    names = {} if dataset is None else dict(zip(dataset.category_ids, dataset.category_names, strict=True))
    return Classes(
        matches.categories.array, np.array([names.get(id, str(id)) for id in matches.categories.values], object)
    )


class Selection(NamedTuple):
    places: Array  # int32 [S] ascending
    before: Array  # int64 [N + 1]: how many places are selected before each


def select(backend: Backend, flags: Array) -> Selection:
    before = backend.offsets(flags)
    places = backend.empty(int(backend.download(before[-1:])[0]), np.int32)
    backend.launch("list_flagged", len(flags), before, places)
    return Selection(places, before)


def list_outcomes(matches: Matches, judged: tuple[Any, ...], rows: Array, lane: int, lanes: int = 1) -> Array:
    """uint8 [lanes * rows]: `enum Outcome` of some stored rows, in consecutive lanes."""
    outcome = matches.backend.empty(lanes * len(rows), np.uint8)
    matches.backend.launch(
        "list_outcomes", len(rows), judged, matches.grid, lane, lanes, rows, len(rows), outcome, cost=4 * lanes
    )
    return outcome


def _groups(matches: Matches, table: str, by: str) -> tuple[Array | None, int]:
    rows = matches.detections if table == "detections" else matches.ground_truth
    if by == "image":
        return rows["image"], len(matches.images)
    return (rows["category"], len(matches.categories)) if matches.config.params.use_cats else (None, 1)


def count_objects(matches: Matches, by: str) -> NDArray[np.int64]:
    """The objects that count in the main area range, per "image" or "category"."""
    backend, objects = matches.backend, matches.ground_truth
    group, groups = _groups(matches, "objects", by)
    counts = backend.zeros(groups, np.uint64)
    columns = objects["image"], objects["size"], matches.chosen_weights
    backend.launch(
        "tally_objects", len(columns[0]), *columns, matches.grid, matches.config.main_criterion, group, counts, cost=0
    )
    return backend.download(counts).view(np.int64)


def count_detections(
    matches: Matches, by: str, other_lane: int, min_score: float | None = None
) -> dict[str, NDArray[np.int64]]:
    """The counters of `enum Tally`, per "image" or "category", in the main lane and another of its area range."""
    backend, (*names, _) = matches.backend, enum("Tally")
    group, groups = _groups(matches, "detections", by)
    counts = backend.zeros((groups, len(names)), np.uint64)
    backend.launch(
        "tally_detections",
        len(matches.detections["image"]),
        *(
            judged_rows(matches, min_score=min_score),
            matches.grid,
            matches.config.main_criterion,
            other_lane,
            group,
            counts,
        ),
        cost=2 if by == "image" else 0,  # CPU threads would fight over the common categories' counters
    )
    return dict(zip(names, np.ascontiguousarray(backend.download(counts).view(np.int64).T), strict=True))


def ratio(numerator: Any, denominator: Any) -> NDArray[np.float64]:
    """NaN where the denominator is 0."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))
    return quotient

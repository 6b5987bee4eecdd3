"""What every analysis needs of the matches: criteria, classes, and rows selected or counted by their outcome."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucoco.analysis.arrow import ArrowColumn, arrow_column
from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidConfig, option
from gpucoco.instances.match import Matches
from gpucoco.spec import Spec

OUTCOMES = enum("Outcome")
ScoreLimits: TypeAlias = float | NDArray[np.float64] | None  # The least score of all classes, or of each [K].


def judged_rows(matches: Matches, *, min_score: ScoreLimits = None) -> dict[str, Any]:
    """The members of `Judged`: the chosen images' detections, within the largest cap."""
    spec = matches.spec
    by_class = None
    if isinstance(min_score, np.ndarray):
        by_class, min_score = matches.backend.upload(np.resize(min_score, len(matches.categories))), None
    return {
        **matches.detections,
        "image_weight": matches.chosen_weights,
        "cap": spec.cell_cap,
        "categories": len(matches.categories),
        "use_cats": spec.params.use_cats,
        "min_score": -math.inf if min_score is None else checked_number("min_score", min_score),
        "class_min_score": by_class,
    }


def checked_number(name: str, value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or math.isnan(value):
        raise InvalidConfig(f"{option(name)} is {value!r}; it must be a number")
    return float(value)


def checked_count(name: str, value: object, most: int) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise InvalidConfig(f"{option(name)} is {value!r}; it must be an integer from 1 to {most:,}")
    return int(value)


def iou_of(spec: Spec, criterion: int) -> float:
    return spec.params.iou_thresholds[criterion % len(spec.params.iou_thresholds)]


def criterion_at(spec: Spec, iou: float | None) -> int:
    """The main area range's criterion at this threshold; without one, the main criterion."""
    if iou is None:
        return spec.main_criterion
    thresholds = spec.params.iou_thresholds
    distance = np.abs(np.subtract(thresholds, checked_number("iou", iou)))
    if distance.min() > 1e-7:  # The default grid's 0.9 is 0.8999999999999999, and torchmetrics' grid is float32.
        evaluated = ", ".join(f"{threshold:g}" for threshold in thresholds)
        raise InvalidConfig(
            f"iou is {iou!r}, but the thresholds evaluated are {evaluated}; add it to {option('iou_thresholds')}"
        )
    return spec.main_area * len(thresholds) + int(distance.argmin())


def distinct_names(names: Sequence[str], ids: Sequence[object]) -> list[str]:
    """A name that classes share gets the id of each."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({id})" for name, id in zip(names, ids, strict=True)]


class Classes(NamedTuple):
    """The results' category axis."""

    ids: NDArray[Any]
    names: NDArray[np.object_]

    def columns(self, positions: slice | NDArray[Any] = slice(None)) -> dict[str, NDArray[Any]]:
        return {"category_id": self.ids[positions], "category_name": self.names[positions]}

    def labels(self) -> list[str]:
        return distinct_names(self.names.tolist(), self.ids.tolist())

    def repeated(self, positions: NDArray[Any]) -> dict[str, ArrowColumn]:
        """`columns` for many rows of each class, whose name is then converted only once."""
        return {name: arrow_column(values).take(positions) for name, values in self.columns().items()}


def classes_of(matches: Matches) -> Classes:
    """Without `use_cats` there is one class, whose id is -1. A class without a name is named by its id."""
    if not matches.spec.params.use_cats:
        return Classes(np.array([-1]), np.array(["all"], object))
    names = matches.class_names
    return Classes(
        matches.categories.array, np.array([names.get(id, str(id)) for id in matches.categories.values], object)
    )


def select(backend: Backend, flags: Array) -> tuple[Array, Array]:
    """Of N flags of 0 or 1: where the ones are (int32), and how many lie before each position (int64 [N + 1]).

    It waits for the device.
    """
    before, total = backend.offsets_and_total(flags)
    positions = backend.empty(total, np.int32)
    backend.launch("list_flagged", len(flags), before=before, positions=positions)
    return positions, before


def list_outcomes(matches: Matches, judged: dict[str, Any], rows: Array, criterion: int, criteria: int = 1) -> Array:
    """uint8 [criteria * rows]: the `Outcome` of some stored rows, at consecutive criteria from `criterion` on."""
    outcome = matches.backend.empty(criteria * len(rows), np.uint8)
    matches.backend.launch(
        "list_outcomes",
        len(rows),
        rows=judged,
        grid=matches.grid,
        first_criterion=criterion,
        criteria=criteria,
        listed=rows,
        count=len(rows),
        outcome=outcome,
        cost=4 * criteria,
    )
    return outcome


def count_objects(
    matches: Matches, by: Literal["image", "category"], criterion: int | None = None
) -> NDArray[np.int64]:
    """The number of GTs that count in the criterion's area range, by default the main one."""
    backend = matches.backend
    ground_truth = matches.ground_truth
    is_pooled = by == "category" and not matches.spec.params.use_cats
    counts = backend.zeros(1 if is_pooled else len(matches.images if by == "image" else matches.categories), np.uint64)
    backend.launch(
        "tally_ground_truth",
        len(ground_truth["image"]),
        image=ground_truth["image"],
        size=ground_truth["size"],
        image_weight=matches.chosen_weights,
        grid=matches.grid,
        criterion=matches.spec.main_criterion if criterion is None else criterion,
        counter=None if is_pooled else ground_truth[by],
        counts=counts,
        cost=0,  # CPU threads would fight over the common categories' counters.
    )
    return backend.download(counts).view(np.int64)


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> NDArray[np.float64]:
    """The quotient, which is NaN where the denominator is 0."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))
    return quotient

"""Checks that a partial's contents could have come from an evaluator, before any kernel indexes with them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.source import enum
from gpucoco.config import Config
from gpucoco.state.partial.merge import Columns, Contents
from gpucoco.state.schema import CATEGORY_COLUMNS


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"its {what} are out of range")


def _between(values: NDArray[Any], low: float, end: float) -> bool:
    """False for NaN too."""
    return not values.size or bool(low <= values.min() and values.max() < end)


def check_ranges(contents: Contents, config: Config, criteria: int, size_classes: int, *, same_params: bool) -> None:
    """Raises ValueError. What depends on the parameters is checked only if they agree; else the partial is refused."""
    images = contents.images
    ids = contents.image_ids
    image_count = len(images) if config.images is None else len(config.images)
    _require(_between(images, 0, image_count) and (images[1:] > images[:-1]).all(), "images")
    _require(ids is None or (config.images is None and len(ids) == len(set(ids)) == len(images)), "image ids")
    for table, columns in contents.tables.items():
        counts = contents.counts[table]
        rows = len(next(iter(columns.values())))
        _require(
            len(counts) == len(images) and _between(counts, 0, rows + 1) and counts.sum() == rows, f"{table} counts"
        )
        _require(all(len(column) == rows for column in columns.values()), f"{table} column lengths")
        limits = {"size": (0, size_classes), "id": (1, 2**48), "iou": (0, np.inf), "score": _FINITE, "area": _FINITE}
        if same_params and config.category_count is not None:
            limits |= dict.fromkeys(CATEGORY_COLUMNS, (0, config.category_count))
        for name in limits.keys() & columns.keys():
            _require(_between(columns[name], *limits[name]), f"{name} values")
    _check_detections(contents.tables["detections"], contents.counts, criteria)


_FINITE = (np.finfo(np.float64).min, np.inf)


def _check_detections(columns: Columns, counts: dict[str, NDArray[np.int64]], criteria: int) -> None:
    rank = columns["rank"]
    matched = columns["matched"]
    per_image = counts["detections"]
    ends = np.cumsum(per_image)
    _require(not rank[(ends - per_image)[per_image > 0]].any(), "ranks")
    _require(((rank[1:] == 0) | (rank[1:] == rank[:-1] + 1)).all(), "ranks")
    _require(not (columns["ignored"].ravel() & ~matched.ravel()).any(), "match flags")
    _require(criteria % 8 == 0 or _between(matched[:, -1], 0, 1 << criteria % 8), "match flags")
    if "pairs" in columns:
        pairs = columns["pairs"]
        partner = columns["partner"]
        pairs_before = np.append(0, np.cumsum(pairs, dtype=np.int64))
        _require(_between(pairs, 0, np.inf) and (pairs_before[ends] == np.cumsum(counts["ious"])).all(), "pair counts")
        _require(((rank[1:] == 0) | (pairs[1:] == 0) | (pairs[1:] == pairs[:-1])).all(), "pair counts")
        _require(((partner >= 0) & (partner <= pairs)).all(), "matched objects")
    if "diagnosis" in columns:
        is_possible = _possible_diagnoses()
        _require(is_possible[columns["diagnosis"]].all(), "diagnoses")
        # A threshold above a finder's score makes the error fixable, which only two types can be.
        with_finder = columns["diagnosis"][columns["finder_score"] < np.inf]
        _require(is_possible[with_finder | enum("DiagnosisFlag")["FIXABLE"]].all(), "finders' scores")


def _possible_diagnoses() -> NDArray[np.bool_]:
    types = enum("ErrorType")
    flags = enum("DiagnosisFlag")
    errors = [
        *range(types["ERROR_TYPES"]),
        *(types[name] | flags["FIXABLE"] for name in ("WRONG_CLASS", "WRONG_PLACE")),
    ]
    return np.isin(np.arange(256), np.add.outer(errors, [0, flags["PAIRED"], flags["ABSORBED"]]))

"""Hashes of the ground truth and the parameters: of all that can change a figure, and of nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from gpucoco.backend.source import enum
from gpucoco.config import Config
from gpucoco.data.dataset import Dataset
from gpucoco.io.encoding import to_json
from gpucoco.stages.ground_truth import annotation_rows, dataset_facts

# Stored partials hold hashes of exactly these bits. The others follow from them, or from the geometry.
_HASHED_TREATMENTS = sum(enum("Treatment")[name] for name in ("REUSABLE", "IGNORED", "UNCOUNTED", "UNMATCHABLE"))
_HASHED_FACTS = enum("Fact")["COUNTS_KEYPOINTS"]


def _digest(*values: Any) -> str:
    digest = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype.str}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            digest.update(to_json(value))
    return digest.hexdigest()


def params_hash(config: Config) -> str:
    """The hash of the parameters that must agree in a merge."""
    return _digest(scoring_hash(config), config.params.error_analysis)


def scoring_hash(config: Config) -> str:
    """The hash of the parameters that can change a summary."""
    params = config.params
    lists_categories = params.category_ids is not None or config.dataset is None
    return _digest(
        [params.iou_thresholds, params.recall_thresholds, list(params.areas.items()), params.caps],
        [params.use_cats, params.protocol, params.sigmas, params.honor_ignore, params.detection_area],
        config.geometry.own_parameters(config.for_geometry).get("dilation_ratio"),
        None if params.image_ids is None else sorted(map(str, params.image_ids)),
        config.categories.values if config.categories is not None and lists_categories else None,
    )


def dataset_hash(config: Config) -> str | None:
    """The hash of all that is scored of the dataset, or None without one."""
    dataset = config.dataset
    if dataset is None:
        return None
    key = config.protocol, config.params.honor_ignore, config.parity
    return dataset._derived(("hash", config.geometry), key, lambda: _digest(*_scored_content(config, dataset)))


def _scored_content(config: Config, dataset: Dataset) -> Iterator[Any]:
    listed = (dataset.image >= 0) & (dataset.category >= 0)
    rows = annotation_rows(config, dataset, listed)
    rows = np.flatnonzero(listed) if rows is None else rows
    rows = rows[np.lexsort((dataset.category[rows], dataset.image[rows]))]  # Order counts only within a cell.
    facts = dataset_facts(config, dataset)
    flags = config.protocol.gt_flags(config.honors_ignore)[facts] & _HASHED_TREATMENTS | facts & _HASHED_FACTS
    yield [dataset.image_ids, dataset.category_ids]
    yield from (column[rows] for column in (dataset.image, dataset.category, dataset.areas, flags))
    yield from config.geometry.hashed(dataset, rows)
    yield from config.protocol.hashed(dataset)

"""Hashes of the ground truth and the parameters: of all that can change a figure, and of nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from gpucoco.backend.source import enum
from gpucoco.data.dataset import Dataset
from gpucoco.data.encoding import to_json
from gpucoco.instances.ground_truth import annotation_rows, dataset_facts
from gpucoco.spec import Spec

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


def params_hash(spec: Spec) -> str:
    """The hash of the parameters that must agree in a merge."""
    params = spec.params
    lists_categories = params.category_ids is not None or spec.dataset is None
    scoring = _digest(
        *_rules(spec),
        None if params.image_ids is None else sorted(map(str, params.image_ids)),
        spec.categories.values if spec.categories is not None and lists_categories else None,
    )
    return _digest(scoring, params.error_analysis)


def rules_hash(spec: Spec) -> str:
    """The hash of the parameters that must agree in a comparison, which looks at the images and classes itself."""
    pooled = None if spec.params.use_cats or spec.categories is None else spec.categories.values
    return _digest(*_rules(spec), pooled)


def _rules(spec: Spec) -> list[Any]:
    params = spec.params
    return [
        [params.iou_thresholds, params.recall_thresholds, list(params.areas.items()), params.caps],
        [params.use_cats, params.protocol, params.sigmas, params.honor_ignore, params.detection_area],
        spec.geometry.own_parameters(spec.for_geometry).get("dilation_ratio"),
    ]


def dataset_hash(spec: Spec) -> str | None:
    """The hash of all that is scored of the dataset, or None without one."""
    dataset = spec.dataset
    if dataset is None:
        return None
    key = spec.protocol, spec.params.honor_ignore, spec.parity
    return dataset._derived(("hash", spec.geometry), key, lambda: _digest(*_scored_content(spec, dataset)))


def _scored_content(spec: Spec, dataset: Dataset) -> Iterator[Any]:
    listed = (dataset.image >= 0) & (dataset.category >= 0)
    rows = annotation_rows(spec, dataset, listed)
    rows = np.flatnonzero(listed) if rows is None else rows
    rows = rows[np.lexsort((dataset.category[rows], dataset.image[rows]))]  # Order counts only within a cell.
    facts = dataset_facts(spec, dataset)
    flags = spec.protocol.gt_flags(spec.honors_ignore)[facts] & _HASHED_TREATMENTS | facts & _HASHED_FACTS
    yield [dataset.image_ids, dataset.category_ids]
    yield from (column[rows] for column in (dataset.image, dataset.category, dataset.areas, flags))
    yield from spec.geometry.hashed(dataset, rows)
    yield from spec.protocol.hashed(dataset)

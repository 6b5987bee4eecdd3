"""Hashes of the ground truth and the parameters: of all that can change a figure, and of nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from gpucoco.data.dataset import Dataset
from gpucoco.data.encoding import to_json
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.truth import annotation_rows, object_flags


def _digest(*values: Any) -> str:
    digest = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype.str}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            digest.update(to_json(value))
    return digest.hexdigest()


def params_hash(plan: Plan) -> str:
    return _digest(scoring_hash(plan), plan.params.error_analysis)


def scoring_hash(plan: Plan) -> str:
    """Of the parameters that can change a summary."""
    params = plan.params
    return _digest(
        [params.iou_thresholds, params.recall_thresholds, list(params.areas.items()), params.caps],
        [params.use_cats, params.protocol, params.sigmas, params.honor_ignore, params.detection_area],
        params.dilation_ratio if params.iou_type == "boundary" else None,
        None if params.image_ids is None else sorted(map(str, params.image_ids)),
        None if params.category_ids is None or plan.categories is None else plan.categories.values,
    )


def dataset_hash(plan: Plan) -> str | None:
    dataset, params = plan.dataset, plan.params
    if dataset is None:
        return None
    slot = "hash", params.iou_type, params.protocol, params.honor_ignore, plan.parity
    if slot not in dataset.cache:
        dataset.cache[slot] = _digest(*_scored_content(plan, dataset))
    return str(dataset.cache[slot])


def _scored_content(plan: Plan, dataset: Dataset) -> Iterator[Any]:
    listed = (dataset.image >= 0) & (dataset.category >= 0)
    rows = annotation_rows(plan, dataset, listed)
    rows = np.flatnonzero(listed) if rows is None else rows
    rows = rows[np.lexsort((dataset.category[rows], dataset.image[rows]))]  # order counts only within a cell
    yield [dataset.image_ids, dataset.category_ids]
    yield from (
        column[rows] for column in (dataset.image, dataset.category, dataset.areas, object_flags(plan, dataset))
    )
    if plan.params.iou_type in ("segm", "boundary"):
        yield dataset.image_sizes
        yield [dataset.segmentations[row] for row in rows]
    else:
        yield dataset.boxes[rows]
    if plan.params.iou_type == "keypoints":
        yield [dataset.keypoints[row] for row in rows]
    if plan.lvis:
        yield dataset.frequencies
        yield from (
            np.unique(pairs, axis=0)
            for pairs in (dataset.negative_pairs, dataset.incomplete_pairs)
            if pairs is not None
        )

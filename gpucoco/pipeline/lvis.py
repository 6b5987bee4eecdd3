"""LVIS' federated rules: a detection is scored only where its category is known to be present or absent."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend, Key
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows, Table
from gpucoco.profiling import stage


def judged_cells(
    backend: Backend, present: NDArray[np.int32], absent: NDArray[np.int32], incomplete: NDArray[np.int32]
) -> Table:
    """The cells in which detections are scored, from [n, 2] image and category indices; -1 means not evaluated."""

    def keys(pairs: NDArray[np.int32]) -> NDArray[np.int64]:
        pairs = pairs[(pairs >= 0).all(axis=1)]
        return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]

    judged = np.union1d(keys(present), keys(absent))
    return {
        "judged_image": backend.upload((judged >> 32).astype(np.int32)),
        "judged_category": backend.upload(judged.astype(np.int32)),
        "judged_incomplete": backend.upload(np.isin(judged, keys(incomplete)).astype(np.uint8)),
    }


@stage("federate")
def federate(backend: Backend, plan: Plan, given: Rows, by_image_and_score: list[Key], objects: Rows) -> Rows:
    """The rows with the category and area under which they are to be ranked."""
    count, pools = len(given), objects.pools
    order = backend.order(by_image_and_score, count)
    category, area = backend.empty(count, np.int32), backend.empty(count, np.float64)
    cells = pools["judged_image"], pools["judged_category"], None, pools["judged_incomplete"], None
    backend.launch(
        "federate",
        count,
        *(order, given["image"], given["category"], given["area"], (len(pools["judged_image"]), *cells)),
        *(min(plan.params.caps[0], MOST_ROWS), len(plan.categories or ()), category, area),
        cost=4,
    )
    return Rows({**given.columns, "category": category, "area": area}, given.kept)

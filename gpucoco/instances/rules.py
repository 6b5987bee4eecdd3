"""The protocols' rules of matching that take launches of their own."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import MOST_ROWS, Backend, Key, Packed, Table
from gpucoco.geometry.base import Similarities
from gpucoco.profiling import stage
from gpucoco.spec import Spec


def judged_cells(backend: Backend, spec: Spec, cells: NDArray[np.int32]) -> Table:
    """The cells that a federated protocol scores, and whether each may have GTs that were not labelled.

    `cells` [G, 2] has the image and category index of each GT, or -1.
    """

    def keys(pairs: NDArray[np.int32]) -> NDArray[np.int64]:
        pairs = pairs[(pairs >= 0).all(axis=1)]
        return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]

    def listed_keys(pairs: NDArray[np.int32] | None) -> NDArray[np.int64]:
        return keys(cells[:0] if pairs is None else np.stack(spec.indices_of(*pairs.T), axis=1))

    assert spec.dataset is not None
    judged = np.union1d(keys(cells), listed_keys(spec.dataset.negative_pairs))
    return {
        "image": backend.upload((judged >> 32).astype(np.int32)),
        "category": backend.upload(judged.astype(np.int32)),
        "incomplete": backend.upload(np.isin(judged, listed_keys(spec.dataset.incomplete_pairs)).view(np.uint8)),
    }


@stage("federate")
def federate(backend: Backend, spec: Spec, given: Table, by_image: list[Key], judged: Table) -> Table:
    """A batch's detections, with the category and the area under which they are to be ranked."""
    count = len(given["image"])
    scored = {"category": backend.empty(count, np.int32), "area": backend.empty(count, np.float64)}
    backend.launch(
        "federate",
        count,
        order=backend.order(by_image, count),
        given=given,
        judged={"count": len(judged["image"]), **judged},
        cap=min(spec.params.caps[0], MOST_ROWS),
        set_aside=spec.set_aside,
        **scored,
        cost=4,
    )
    return given | scored


def keep_nearest(backend: Backend, grid: Packed, gts: Packed, similarities: Similarities) -> Similarities:
    """Narrows each detection's span to its most similar GT."""
    count = len(similarities.spans["span_length"])
    nearest = {name: backend.empty(count, np.int32) for name in ("span_first", "span_length")}
    backend.launch(
        f"keep_nearest_{similarities.form}",
        count,
        spans=similarities.spans,
        ground_truth=gts,
        threshold=grid.lowest_threshold,
        similarities=similarities.struct,
        nearest=nearest,
    )
    return similarities._replace(spans=nearest)

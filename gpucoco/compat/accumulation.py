"""Brings what callers may assign, `evalImgs` and `eval`, to gpucoco's own accumulation and summary."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import Summary
from gpucoco.analysis.summaries import MatchedCells, summarize_cells
from gpucoco.compat.sources import Record
from gpucoco.errors import InvalidConfig
from gpucoco.params import Params

Arrays = dict[str, NDArray[np.float64]]


def arrays_of(summary: Summary) -> Arrays:
    """`precision`, `recall` and `scores`, with an M axis even if the protocol has none."""
    arrays = {name: getattr(summary, name) for name in ("precision", "recall", "scores")}
    return {name: array[..., None] if summary.recall.ndim == 3 else array for name, array in arrays.items()}


def accumulate_entries(entries: NDArray[Any], params: Params, *, parity: str, device: str) -> Arrays:
    """The arrays of `eval` from the entries of `evalImgs` [K, A, I], at the caps and recall points of `params`.

    An entry says for itself what is ignored, so each (category, area range) is scored as a category of its own.
    """
    categories, areas, images = entries.shape
    thresholds = len(params.iou_thresholds)
    flat = entries.ravel().tolist()
    cells = np.flatnonzero([entry is not None for entry in flat])
    filled: list[Record] = [flat[cell] for cell in cells.tolist()]

    def flags(key: str, *rows: int) -> NDArray[np.bool_]:
        return np.asarray(np.concatenate([np.empty((*rows, 0), bool), *(e[key] for e in filled)], axis=-1) != 0)

    try:
        given = MatchedCells(
            shape=(categories * areas, images),
            cells=cells,
            detection_counts=np.array([len(entry["dtScores"]) for entry in filled], np.int64),
            gt_counts=np.array([len(entry["gtIgnore"]) for entry in filled], np.int64),
            scores=np.array([score for entry in filled for score in entry["dtScores"]], np.float64),
            matched=flags("dtMatches", thresholds),
            ignored=flags("dtIgnore", thresholds),
            gt_ignored=flags("gtIgnore"),
        )
        detections_agree = given.matched.shape == given.ignored.shape == (thresholds, len(given.scores))
        if not detections_agree or len(given.gt_ignored) != given.gt_counts.sum():
            raise ValueError("their lengths differ")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidConfig(
            f"each entry of evalImgs must be None, or have dtScores [D], dtMatches and dtIgnore [{thresholds}, D] and "
            f"gtIgnore [G] ({error!r})"
        ) from None
    arrays = arrays_of(summarize_cells(given, params, parity=parity, device=device))
    return {name: a.reshape(*a.shape[:-3], categories, areas, a.shape[-1]) for name, a in arrays.items()}

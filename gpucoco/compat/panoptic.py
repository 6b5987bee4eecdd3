"""panopticapi's `pq_compute`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

StrPath = str | os.PathLike[str]
_QUALITIES = "pq", "sq", "rq"
_SUFFIXES = {"All": "", "Things": "_things", "Stuff": "_stuff"}


def pq_compute(
    gt_json_file: StrPath,
    pred_json_file: StrPath,
    gt_folder: StrPath | None = None,
    pred_folder: StrPath | None = None,
    *,
    parity: str = "corrected",
) -> dict[str, Any]:
    """Print panopticapi's table, and return its dict of "All", "Things", "Stuff" and "per_class".

    `parity` is that of `PanopticEvaluator`. The figures have the bits of panopticapi on one worker, except where
    "corrected" mends a defect. A group with no classes has NaN.
    """
    from gpucoco.label_maps.files import evaluate_panoptic  # Users of `COCOeval` need not wait for it.

    summary = evaluate_panoptic(gt_json_file, pred_json_file, gt_folder=gt_folder, dt_folder=pred_folder, parity=parity)
    results: dict[str, Any] = {}
    print(f"{'':10}|    PQ     SQ     RQ     N\n{'-' * 38}")
    for group, suffix in _SUFFIXES.items():
        figures = {name: summary.metrics[name.upper() + suffix] for name in _QUALITIES}
        results[group] = figures | {"n": int(summary.groups[group].sum())}
        print(f"{group:10}|", "  ".join(f"{100 * each:5.1f}" for each in figures.values()), f"{results[group]['n']:5}")
    by_class = np.nan_to_num([summary.classes[name] for name in _QUALITIES], posinf=np.inf).T.tolist()
    results["per_class"] = {
        category["id"]: dict(zip(_QUALITIES, row, strict=True))
        for category, row in zip(summary.settings["categories"], by_class, strict=True)
    }
    return results

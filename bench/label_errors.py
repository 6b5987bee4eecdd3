"""Plants label errors in a dataset, and counts how many `label_errors` finds: python -m bench.label_errors GT DT."""

import collections
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import gpucoco
from gpucoco.analysis.label_errors import KINDS
from gpucoco.compat import mask

PLANTED_PER_KIND = 10
SEEDS = 20
SURE = 0.99


def evaluated(truth: dict[str, Any], results: list[Any]) -> gpucoco.StreamingEvaluator:
    evaluator = gpucoco.StreamingEvaluator(truth, gpucoco.Params(retain_iou=True))
    evaluator.update(results)
    return evaluator


def plant(truth: dict[str, Any], seed: int) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]:
    """The spoilt ground truth, and each error's kind and original annotation. A shift leaves an IoU of a third."""
    rng = np.random.default_rng(seed)
    annotations = dict(enumerate(truth["annotations"]))
    planted = []
    for turn, row in enumerate(rng.permutation(len(annotations))[: len(KINDS) * PLANTED_PER_KIND].tolist()):
        kind, original = KINDS[turn % len(KINDS)], annotations.pop(row)
        x, y, width, height = original["bbox"]
        others = [each["id"] for each in truth["categories"] if each["id"] != original["category_id"]]
        if kind == "wrong class":
            annotations[row] = original | {"category_id": int(rng.choice(others))}
        elif kind == "badly placed":
            annotations[row] = original | {"bbox": [x + rng.choice([-0.5, 0.5]) * width, y, width, height]}
        planted.append((kind, original))
    return truth | {"annotations": list(annotations.values())}, planted


def points_at(suspect: dict[str, Any], original: dict[str, Any]) -> bool:
    """Whether a suspect names the annotation, or suggests its class and its box."""
    box = [suspect[f"bbox_{side}"] for side in "xywh"]
    cell = (suspect["image_id"], suspect["suggested_category_id"]) == (original["image_id"], original["category_id"])
    return suspect["ground_truth_id"] == original["id"] or (cell and mask.iou([box], [original["bbox"]], [0]) >= 0.5)


def count(truth: dict[str, Any], results: list[Any], seeds: int = SEEDS) -> dict[str, collections.Counter[str]]:
    """The counts for each kind, and for the "suspects", summed over the seeds."""
    clean = evaluated(truth, results)
    rows = clean.tables(["per_detection"], min_score="best").per_detection.to_pylist()
    finder = {row["matched_gt_id_at_50"]: row["score"] for row in rows}
    before = set(clean.label_errors()["detection_id"].to_pylist())
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for seed in range(seeds):
        spoilt, planted = plant(truth, seed)
        suspects = evaluated(spoilt, results).label_errors().to_pylist()
        for kind, original in planted:
            named = {suspect["kind"] for suspect in suspects if points_at(suspect, original)}
            is_sure = finder.get(original["id"], 0) > SURE
            facts = {"planted": True, "detected": original["id"] in finder, "listed": named, "as such": kind in named}
            facts |= {"sure": is_sure, "sure and listed": is_sure and named}
            counts[kind].update(name for name, holds in facts.items() if holds)
        for suspect in suspects:
            is_planted = any(points_at(suspect, original) for _, original in planted)
            counts["suspects"][
                "planted" if is_planted else "before" if suspect["detection_id"] in before else "new"
            ] += 1
    return counts


if __name__ == "__main__":
    for name, counted in count(*(json.loads(Path(path).read_text()) for path in sys.argv[1:3])).items():
        print(name, dict(counted))

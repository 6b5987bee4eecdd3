"""How often a random slice seems to stand out: python -m bench.random_slices GT DT"""

import sys

import numpy as np
from tabulate import tabulate

import gpucoco

SIZES = 5, 10, 33, 50
TABLES = 30  # Each has a seed of its own, and so other random slices behind `by_chance`.
SLICES_PER_TABLE = 5


def main(ground_truth, results):
    evaluator = gpucoco.StreamingEvaluator(ground_truth)
    evaluator.update(results)
    ids, rng = evaluator.dataset.image_ids, np.random.default_rng(0)
    rows = []
    for size in SIZES:
        tables = []
        for seed in range(TABLES):
            slices = {name: rng.choice(ids, size, replace=False).tolist() for name in range(SLICES_PER_TABLE)}
            tables.append(evaluator.slice_table(slices, seed=seed))
        ap, low, high, whole, chance = (np.concatenate([own[at] for own in tables]) for at in range(4, 9))
        rows.append([size, np.mean(ap > whole), np.mean(ap > chance), np.mean((low > chance) | (high < chance))])
    print(tabulate(rows, ["images", "above whole_set", "above by_chance", "excludes by_chance"], floatfmt=".0%"))


if __name__ == "__main__":
    main(*sys.argv[1:])

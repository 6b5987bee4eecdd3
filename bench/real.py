"""Public data from ../shared/real, copied until it has as many images as a validation set."""

import collections
import json
import os
from pathlib import Path

import numpy as np

from bench.harness import Unavailable

JITTER = 0.01  # Each score is lowered by up to this share of it, so that an image's copies do not tie.


def tiled(source, images, seed):
    """The ground truth, and the results as records that are grouped by image. Image ids count from 1."""
    folder = Path(os.environ.get("GPUCOCO_SHARED") or Path(__file__).resolve().parents[2] / "shared") / "real" / source
    if not folder.is_dir():
        raise Unavailable(f"the public data is not at {folder}")
    truth, results = (json.loads((folder / name).read_bytes()) for name in ("gt.json", "dt.json"))
    originals = {id: truth["images"][(id - 1) % len(truth["images"])] for id in range(1, images + 1)}

    def copies(records):
        by_image = collections.defaultdict(list)
        for record in records:
            by_image[record["image_id"]].append(record)
        return [record | {"image_id": id} for id, image in originals.items() for record in by_image[image["id"]]]

    results = copies(results)
    factors = np.random.default_rng(seed).uniform(1 - JITTER, 1, len(results)).tolist()
    truth = {
        "info": {},
        "images": [{"id": id, "width": image["width"], "height": image["height"]} for id, image in originals.items()],
        "categories": truth["categories"],
        "annotations": [annotation | {"id": id} for id, annotation in enumerate(copies(truth["annotations"]), 1)],
    }
    return truth, [
        result | {"score": result["score"] * factor} for result, factor in zip(results, factors, strict=True)
    ]


def columns(records, *fields):
    """The ids, and other fields in the float32 that a detector emits."""
    ids = {name: np.array([record[name] for record in records]) for name in ("image_id", "category_id")}
    return ids | {name: np.array([record[name] for record in records], np.float32) for name in fields}

"""Evaluators that were given one scene by different routes, and pycocotools' view of each detection."""

import dataclasses

import numpy as np

from gpucoco import Detections, Params, StreamingEvaluator, Targets
from tests.scenes import as_dicts, image_ids, on_images

ROUTES = ("at once", "streamed", "merged", "per batch")


def fed(truth, results, params=None, route="at once", **options):
    """All but "at once" take several updates, with a snapshot after each. "per batch" is merged too, and for boxes."""
    params, ids = params or Params(), image_ids(truth)
    if route == "at once":
        evaluator = StreamingEvaluator(truth, params, **options)
        evaluator.update(results)
        return evaluator
    dataset = None if route == "per batch" else truth
    if dataset is None and params.category_ids is None:
        params = dataclasses.replace(params, category_ids=sorted(category["id"] for category in truth["categories"]))
    ranks = [StreamingEvaluator(dataset, params, **options) for _ in range(1 if route == "streamed" else 2)]
    for number, batch in enumerate(ids[start : start + 2] for start in range(0, len(ids), 2)):
        evaluator = ranks[number % len(ranks)]
        if dataset is None:
            evaluator.update(*as_batch(truth, results, batch))
        else:
            evaluator.update(on_images(results, batch), image_ids=batch)
        evaluator.snapshot()
    if route == "streamed":
        return ranks[0]
    partials = [evaluator.snapshot_to_partial(rank) for rank, evaluator in enumerate(ranks)]
    return StreamingEvaluator.from_partials(dataset, params, partials, **options)


def as_batch(truth, results, ids):
    predicted = [{name: entry[name] for name in ("labels", "boxes", "scores")} for entry in as_dicts(results, ids)]
    return (
        Detections.from_dicts(predicted, ids, box_format="xywh"),
        Targets.from_dicts(as_dicts(truth["annotations"], ids), box_format="xywh"),
    )


def cells_of(run, area=0):
    """The entries of `evalImgs` for one area range, by category and image."""
    return [cell for cell in run.evalImgs if cell is not None and cell["aRng"] == run.params.areaRng[area]]


def samples_of(run, threshold=0):
    """The score, correctness and category id of every detection that is not ignored."""
    rows = [
        (score, matched > 0, cell["category_id"])
        for cell in cells_of(run)
        for score, matched, ignored in zip(
            cell["dtScores"], cell["dtMatches"][threshold], cell["dtIgnore"][threshold], strict=True
        )
        if not ignored
    ]
    return map(np.array, zip(*rows, strict=True))

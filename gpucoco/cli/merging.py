"""Merges partial files, and makes sure that no shard is missing unnoticed."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpucoco.analysis.outcomes import count_objects
from gpucoco.cli.options import dataset_from, evaluator_options, params_from
from gpucoco.cli.outputs import print_note
from gpucoco.errors import PartialError
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.state.partial.format import rank_of


def merge_files(arguments: argparse.Namespace) -> StreamingEvaluator:
    """An evaluator that holds the union of the partials. An error names the file at fault."""
    paths = arguments.partials
    partials = [Path(path).read_bytes() for path in paths]
    options = evaluator_options(arguments) | {"duplicates": arguments.duplicates}
    try:
        merged = StreamingEvaluator.from_partials(dataset_from(arguments), params_from(arguments), partials, **options)
    except PartialError as error:
        if error._position is None:
            raise
        raise PartialError(f"{paths[error._position]}: {error}") from None
    if not arguments.allow_missing_ranks:
        _check_ranks(list(map(rank_of, partials)), arguments.shards)
        if arguments.shards is None:
            _check_coverage(merged)
    with merged._open_matches("submitted") as matches:
        coverage = f"{len(matches.scored_images):,} of {len(matches.images):,} images"
    print_note(f"merged {len(partials):,} partial(s), which cover {coverage}")
    return merged


def _check_ranks(rank_ids: Sequence[int | None], shards: int | None) -> None:
    ranks = {rank for rank in rank_ids if rank is not None}
    first_missing = next(rank for rank in itertools.count() if rank not in ranks)
    given = len(ranks) + rank_ids.count(None)
    remedy = "so its images would count as misses. Add it, or pass --allow-missing-ranks"
    if first_missing < len(ranks):
        raise PartialError(f"no partial has rank {first_missing}, though the ranks go up to {max(ranks)}, {remedy}")
    if shards is not None and given < shards:
        absent = "a partial is missing" if None in rank_ids else f"no partial has rank {first_missing}"
        raise PartialError(f"{given:,} of the {shards:,} shards were given: {absent}, {remedy}")
    if shards is not None and given > shards:
        raise PartialError(f"--shards is {shards:,}, but {given:,} were given. Leave out those of another run")


def _check_coverage(merged: StreamingEvaluator) -> None:
    """A partial does not say how many shards there are, and a results file names no image that has no detections.

    So the images of a lost last shard, which may be a short one, cannot be told from those on which nothing was found.
    """
    with merged._open_matches("submitted") as matches:
        covered = matches.scored_images
    with merged._open_matches() as matches:
        annotated = np.flatnonzero(count_objects(matches, "image"))
    if len(absent := np.setdiff1d(annotated, covered)):
        raise PartialError(
            f"no partial covers {len(absent):,} of the {len(annotated):,} images with ground truth, such as "
            f"{matches.images.values[absent[0]]!r}, so a shard may be missing. Add it, or if those images just have no "
            "detections, say with --shards N how many shards were run. --allow-missing-ranks counts them as misses "
            "either way"
        )

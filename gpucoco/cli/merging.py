"""Merges partial files, and makes sure that no shard is missing unnoticed."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from gpucoco.adapting import rank_of
from gpucoco.cli.options import dataset_from, evaluator_options, params_from
from gpucoco.errors import PartialError
from gpucoco.evaluator import StreamingEvaluator


def merge_files(arguments: argparse.Namespace) -> StreamingEvaluator:
    """An evaluator that holds the union of the partials. An error names the file at fault."""
    paths = arguments.partials
    partials = [Path(path).read_bytes() for path in paths]
    options = evaluator_options(arguments) | {"duplicates": arguments.duplicates}
    try:
        merged = StreamingEvaluator.from_partials(dataset_from(arguments), params_from(arguments), partials, **options)
    except PartialError as error:
        message = re.sub(r"^partial (\d+)", lambda found: f"{paths[int(found[1])]}: {found[0]}", str(error))
        raise type(error)(message) from None
    if not arguments.allow_missing_ranks:
        _check_no_gap(map(rank_of, partials))
    with merged.matches("submitted") as matches:
        coverage = f"{len(matches.scored_images):,} of {len(matches.images):,} images"
    print(f"merged {len(partials):,} partial(s), which cover {coverage}", file=sys.stderr)
    return merged


def _check_no_gap(rank_ids: Iterable[int | None]) -> None:
    ranks = {rank for rank in rank_ids if rank is not None}
    first_missing = next(rank for rank in itertools.count() if rank not in ranks)
    if first_missing < len(ranks):
        raise PartialError(
            f"no partial has rank {first_missing}, though the ranks go up to {max(ranks)}, so its images would count "
            "as misses. Add it, or pass --allow-missing-ranks"
        )

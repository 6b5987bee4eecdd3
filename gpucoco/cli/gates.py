"""The conditions for the command to succeed: bounds on figures, no drop from a baseline, and no missing shard."""

from __future__ import annotations

import argparse
import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpucoco.analysis.operating_points import MinScore
from gpucoco.analysis.outcomes import count_objects, distinct_names
from gpucoco.analysis.tables import flat_figures
from gpucoco.errors import PartialError
from gpucoco.evaluator import StreamingEvaluator, figure_names
from gpucoco.params import Params

if TYPE_CHECKING:
    from gpucoco.comparison import Comparison


_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
RATES = ("precision", "recall", "f1")  # Read at a score threshold, under every protocol.


class Requirement(NamedTuple):
    """A bound on one figure of the summary, or on one of the `RATES`; or on a class's, as in "recall/person"."""

    name: str
    relation: str
    bound: float

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.bound!r}"


def requirement(text: str) -> Requirement:
    found = re.fullmatch(rf"\s*([^<>=\s/]+(?:/.*\S)?)\s*({'|'.join(_RELATIONS)})\s*(\d+\.?\d*|\.\d+)\s*", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 'AP>=0.4', whose quotes keep the > from the shell")
    if float(found[3]) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} has a bound above 1, but the figures run from 0 to 1")
    return Requirement(found[1], found[2], float(found[3]))


def check_names(requirements: Sequence[Requirement] | None, params: Params, parity: str) -> None:
    """Refuses a name that has no figure. While the dataset has yet to choose the protocol, either's names will do."""
    if not requirements:
        return
    protocols = [params.protocol] if params.protocol else ["coco", "lvis"]
    possible = [names for protocol in protocols if (names := figure_names(params, protocol, parity))]
    known = dict.fromkeys(itertools.chain(*possible))
    for name, _, _ in requirements:
        if name not in known and name not in RATES and "/" not in name:
            certain = [each for each in known if all(each in names for names in possible)]
            offered = ", ".join(dict.fromkeys([*certain, *RATES]))
            others = ' (--json lists them all, in "metrics")' * (len(certain) < len(known))
            raise argparse.ArgumentError(None, f"--require: there is no figure {name!r}{others}; choose from {offered}")


def check_class_names(requirements: Sequence[Requirement] | None, evaluator: StreamingEvaluator) -> None:
    """Refuses a figure or a class that the per-class table lacks. The evaluator may still be empty."""
    if not (names := [name for name, _, _ in requirements or () if "/" in name]):
        return
    columns = evaluator.tables(["per_class"]).per_class.to_pydict()
    classes = distinct_names(columns.pop("category_name"), columns.pop("category_id"))
    figures = [name for name in dict.fromkeys([*RATES, *columns]) if name not in ("n_gt", "n_dt")]
    for figure, _, label in (name.partition("/") for name in names):
        if figure not in figures:
            raise argparse.ArgumentError(
                None, f"--require: a class has no {figure!r}; choose from {', '.join(figures)}"
            )
        if label not in classes:
            import difflib

            nearest = ", ".join(map(repr, difflib.get_close_matches(label, classes, cutoff=0)))
            raise argparse.ArgumentError(None, f"--require: there is no class {label!r}; the nearest are {nearest}")


def class_figures(
    requirements: Sequence[Requirement] | None, evaluator: StreamingEvaluator, min_score: MinScore
) -> dict[str, float]:
    """Each class's defined figures, if any is required. As with the pooled `RATES`, a protocol's own may come first."""
    if not any("/" in name for name, _, _ in requirements or ()):
        return {}
    rates = flat_figures(evaluator.per_class_points(min_score="best" if min_score is None else min_score))
    others = evaluator.per_class_metrics(min_score=min_score)
    return (
        rates | others
        if min_score is None
        else {k: v for k, v in others.items() if k.split("/")[0] not in RATES} | rates
    )


def unmet(
    requirements: Iterable[Requirement], metrics: Mapping[str, float], point: Mapping[str, Any], *, is_chosen: bool
) -> list[str]:
    """A line for each requirement that fails, as any does whose figure is undefined.

    The `RATES` are those of the operating `point`. Unless the user chose it, a summary's own rates come first.
    """
    failures = []
    for each in requirements:
        at_point = each.name in RATES and (is_chosen or each.name not in metrics)
        value: Any = point[each.name] if at_point else metrics.get(each.name)
        is_defined = value is not None and value >= 0
        if not (is_defined and _RELATIONS[each.relation](value, each.bound)):
            where = f" at scores from {point['threshold']!r}" if at_point and point["threshold"] is not None else ""
            failures.append(f"{each} is required, but {each.name} is {value if is_defined else 'undefined'}{where}")
    return failures


def drops(comparison: Comparison) -> list[str]:
    """A line for the headline figure, and for each class, that fell by more than the choice of images explains."""
    headline = comparison.metrics.to_pylist()[0]
    failures = []
    if headline["difference"] is None or headline["ci_hi"] is None:
        failures.append("{metric} or its interval is undefined, so a drop cannot be ruled out".format(**headline))
    elif headline["ci_hi"] < 0:
        line = "{metric} fell from {a:.4f} to {b:.4f}, and its interval [{ci_lo:+.4f}, {ci_hi:+.4f}] is below 0"
        failures.append(line.format(**headline))
    if (classes := len(comparison.per_class)) > 1:  # A lone class is the headline figure over again.
        line = (
            "{} of {category_name!r} fell from {a:.4f} to {b:.4f}, beyond chance among {:,} classes (p = {p_fall:.1g})"
        )
        failures += [
            line.format(comparison.class_figure, classes, **row) for row in comparison.fallen_classes.to_pylist()
        ]
    return failures


def check_ranks(rank_ids: Sequence[int | None], shards: int | None) -> None:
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


def check_coverage(merged: StreamingEvaluator) -> None:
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

"""The conditions that a result must meet for the command to succeed."""

from __future__ import annotations

import argparse
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpucoco.adapting import figure_names
from gpucoco.analysis.comparison import Comparison
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS

_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Requirement(NamedTuple):
    """A bound on one figure of the summary."""

    name: str
    relation: str
    bound: float

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.bound!r}"


def requirement(text: str) -> Requirement:
    """Reads AP>=0.4."""
    found = re.fullmatch(rf"\s*([^<>=\s]+)\s*({'|'.join(_RELATIONS)})\s*(\d+\.?\d*|\.\d+)\s*", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 'AP>=0.4', whose quotes keep the > from the shell")
    if float(found[3]) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} has a bound above 1, but the figures run from 0 to 1")
    return Requirement(found[1], found[2], float(found[3]))


def check_names(requirements: Sequence[Requirement] | None, params: Params, parity: str) -> None:
    """Refuses a name that the summary will not have. While the protocol is open, any protocol's names will do."""
    if not requirements:
        return
    protocols = [params.protocol] if params.protocol else PROTOCOLS
    known = dict.fromkeys(name for protocol in protocols for name in figure_names(params, protocol, parity))
    for name, _, _ in requirements:
        if name not in known:
            raise argparse.ArgumentError(
                None, f"--require: there is no figure {name!r}; choose from {', '.join(known)}"
            )


def unmet(requirements: Iterable[Requirement], metrics: Mapping[str, float]) -> list[str]:
    """A line for each requirement that fails, as any does whose figure is undefined."""
    failures = []
    for each in requirements:
        value = metrics.get(each.name, -1)
        if value < 0 or not _RELATIONS[each.relation](value, each.bound):
            failures.append(f"{each} is required, but {each.name} is {'undefined' if value < 0 else repr(value)}")
    return failures


def drops(comparison: Comparison) -> list[str]:
    """A line if AP fell by more than the choice of images explains, or if that cannot be told."""
    (row,) = (row for row in comparison.metrics.to_pylist() if row["metric"] == "AP")
    if row["difference"] is None or row["ci_hi"] is None:
        return ["AP or its interval is undefined, so a drop cannot be ruled out"]
    if row["ci_hi"] < 0:
        return [
            "AP fell from {a:.4f} to {b:.4f}, and its interval [{ci_lo:+.4f}, {ci_hi:+.4f}] is below 0".format(**row)
        ]
    return []

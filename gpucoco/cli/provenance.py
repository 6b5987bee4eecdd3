"""What an output says of its inputs: telling names, and the record of the run in --json."""

import argparse
import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from gpucoco import __version__
from gpucoco.analysis.outcomes import distinct_names
from gpucoco.cli.outputs import given_inputs
from gpucoco.data.names import safe_text
from gpucoco.evaluator import StreamingEvaluator

# The flags that can change a figure, beside those that set `Params`.
_SETTINGS = (
    *("parity", "label_map", "unknown_categories", "non_finite", "duplicates", "split", "box_format", "gt_box_format"),
    *("min_score", "min_precision", "min_recall", "n_bootstrap", "seed", "confidence", "bins"),
)


def _shared_length(sequences: Iterable[Sequence[str]]) -> int:
    return len([*itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*sequences, strict=False))])


def telling_names(paths: Sequence[str]) -> list[str]:
    """Each path without the parts that all begin or end with. Equal ones are numbered from 1."""
    parts = [PurePath(os.path.abspath(path)).parts for path in paths]
    if len(set(parts)) == 1:
        parts = [own[-1:] for own in parts]
    else:
        begin = _shared_length(own[:-1] for own in parts)
        end = _shared_length(own[:begin:-1] for own in parts)
        parts = [own[begin : len(own) - end] for own in parts]
    return distinct_names([safe_text("/".join(own)) for own in parts], range(1, len(parts) + 1))


def record(evaluator: StreamingEvaluator, arguments: argparse.Namespace) -> dict[str, Any]:
    params = {field.name: getattr(evaluator.params, field.name) for field in dataclasses.fields(evaluator.params)}
    return record_with(params, arguments)


def record_with(params: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name, value in vars(arguments).items() if name in _SETTINGS}
    whole = {"version": __version__, "inputs": given_inputs(arguments), "parameters": params | settings}
    return {name: _encodable(part) for name, part in whole.items()}


def _encodable(value: Any) -> Any:
    """A path or a name on the command line may have bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {_encodable(key): _encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_encodable, value)]
    return safe_text(value) if isinstance(value, str) else value

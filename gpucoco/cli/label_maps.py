"""The subcommands `semantic` and `panoptic`. Each returns a line for every gate that failed."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpucoco import MemoryBudget
from gpucoco.analysis.arrow import ArrowTable
from gpucoco.cli.gates import unmet
from gpucoco.cli.outputs import aligned, print_json, print_result
from gpucoco.errors import InvalidConfig
from gpucoco.label_maps import panoptic, semantic
from gpucoco.label_maps.files import evaluate_panoptic, evaluate_semantic


def score_semantic(arguments: argparse.Namespace) -> list[str]:
    _check_names(arguments, semantic.FIGURES)
    options = _options(arguments, "num_classes", "ignore_label", "reduce_zero_label", "mean_over", "class_names")
    summary = evaluate_semantic(arguments.ground_truth, arguments.results, **options)
    convention = {"mean_over": arguments.mean_over, "classes_in_mean": int(summary.in_mean.sum())}
    return _print(summary, arguments, convention, "dice")


def score_panoptic(arguments: argparse.Namespace) -> list[str]:
    _check_names(arguments, panoptic.FIGURES)
    options = _options(arguments, "gt_folder", "dt_folder", "boundary", "parity")
    if arguments.dilation_ratio is not None:
        if not arguments.boundary:
            raise InvalidConfig("--dilation-ratio is for boundary PQ; add --boundary")
        options["dilation_ratio"] = arguments.dilation_ratio
    summary = evaluate_panoptic(arguments.ground_truth, arguments.results, **options)
    classes = {group: int(chosen.sum()) for group, chosen in summary.groups.items()}
    return _print(summary, arguments, {"boundary": arguments.boundary, "classes_in_mean": classes}, "pq")


def _options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*names, "device")} | {"budget": MemoryBudget(arguments.budget)}


def _check_names(arguments: argparse.Namespace, figures: Sequence[str]) -> None:
    for name, _, _ in arguments.require or ():
        if name not in figures:
            raise argparse.ArgumentError(
                None, f"--require: there is no figure {name!r}; choose from {', '.join(figures)}"
            )


def _print(
    summary: semantic.SemanticSummary | panoptic.PanopticSummary,
    arguments: argparse.Namespace,
    convention: dict[str, Any],
    telling_column: str,
) -> list[str]:
    """The text leaves out the classes that never occur, in which `telling_column` is undefined."""
    failures = unmet(arguments.require or (), summary.metrics, {}, is_chosen=False)
    tables: dict[str, ArrowTable] = {"per_class": summary.per_class} if arguments.per_class else {}
    if arguments.json:
        printed = {"metrics": summary.metrics, "images": len(summary.image_ids), **convention}
        printed |= {name: table.to_pylist() for name, table in tables.items()}
        print_json(printed | ({"failed": failures} if arguments.require else {}))
    else:
        print_result(summary, *(aligned(table.filter(table[telling_column].is_valid())) for table in tables.values()))
    return failures

"""The subcommands `semantic` and `panoptic`. Each returns a line for every gate that failed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gpucoco import MemoryBudget
from gpucoco.analysis.outcomes import checked_count
from gpucoco.analysis.reweighting import Bootstrap
from gpucoco.backend import MOST_ROWS
from gpucoco.cli import decisions
from gpucoco.cli.comparisons import comparison_json, comparison_text
from gpucoco.cli.gates import drops, unmet
from gpucoco.cli.outputs import aligned, print_json, print_note, print_result, printable
from gpucoco.cli.provenance import record_with, telling_names
from gpucoco.comparison import Comparison, compare
from gpucoco.errors import InvalidConfig
from gpucoco.label_maps import panoptic, semantic
from gpucoco.label_maps.files import evaluate_panoptic, evaluate_semantic

_Summary: TypeAlias = semantic.SemanticSummary | panoptic.PanopticSummary


def score_semantic(arguments: argparse.Namespace) -> list[str]:
    _check_flags(arguments, semantic.FIGURES)
    options = _options(arguments, "num_classes", "ignore_label", "reduce_zero_label", "mean_over", "class_names")
    summary = evaluate_semantic(arguments.ground_truth, arguments.results, **options)
    convention = {"mean_over": arguments.mean_over, "classes_in_mean": int(summary.in_mean.sum())}
    baseline = None
    if arguments.baseline is not None:
        baseline = evaluate_semantic(arguments.ground_truth, arguments.baseline, **options)
    return _print(summary, baseline, arguments, convention, "dice")


def score_panoptic(arguments: argparse.Namespace) -> list[str]:
    _check_flags(arguments, panoptic.FIGURES)
    if arguments.baseline_folder is not None and arguments.baseline is None:
        raise InvalidConfig("--baseline-folder holds the PNGs of --baseline; add that")
    options = _options(arguments, "gt_folder", "dt_folder", "boundary", "parity")
    if arguments.dilation_ratio is not None:
        if not arguments.boundary:
            raise InvalidConfig("--dilation-ratio is for boundary PQ; add --boundary")
        options["dilation_ratio"] = arguments.dilation_ratio
    summary = evaluate_panoptic(arguments.ground_truth, arguments.results, **options)
    classes = {group: int(chosen.sum()) for group, chosen in summary.groups.items()}
    baseline = None
    if arguments.baseline is not None:
        options["dt_folder"] = arguments.baseline_folder
        baseline = evaluate_panoptic(arguments.ground_truth, arguments.baseline, **options)
    return _print(summary, baseline, arguments, {"boundary": arguments.boundary, "classes_in_mean": classes}, "pq")


def _options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*names, "device")} | {"budget": MemoryBudget(arguments.budget)}


def _check_flags(arguments: argparse.Namespace, figures: Sequence[str]) -> None:
    """Refuses a slip before any file is read."""
    decisions.check_slice_flags(arguments)
    Bootstrap(arguments.n_bootstrap, arguments.seed, arguments.confidence)
    if arguments.worst_images is not None:
        checked_count("worst_images", arguments.worst_images, MOST_ROWS)
    if arguments.fail_on_drop and arguments.baseline is None:
        raise InvalidConfig("--fail-on-drop needs the predictions to compare with; add --baseline DT")
    for name, _, _ in arguments.require or ():
        if name not in figures:
            raise argparse.ArgumentError(
                None, f"--require: there is no figure {name!r}; choose from {', '.join(figures)}"
            )


def _comparison_section(
    comparison: Comparison, names: Sequence[str], summaries: Sequence[_Summary], per_class: bool
) -> decisions.Section:
    """A class without ground truth has no row in the tables, and yet it can move the means."""
    unfounded = [summary._only_predicted() for summary in summaries]
    text = comparison_text(comparison, names[0], names[1], per_class)
    if any(unfounded):
        listed = (printable(", ".join(own)) or "none" for own in unfounded)
        text += "\n\nClasses that are only predicted, and averaged as 0\na: {}\nb: {}".format(*listed)
    value = {"names": names, **comparison_json(comparison, per_class), "only_predicted": unfounded}
    return decisions.Section("comparison", value, text)


def _print(
    summary: _Summary,
    baseline: _Summary | None,
    arguments: argparse.Namespace,
    convention: dict[str, Any],
    telling_column: str,
) -> list[str]:
    """The text leaves out the classes that never occur, in which `telling_column` is undefined."""
    failures = unmet(arguments.require or (), summary.metrics, {}, is_chosen=False)
    sections = []
    if arguments.per_class:
        occurring = summary.per_class.filter(summary.per_class[telling_column].is_valid())
        sections.append(decisions.Section("per_class", summary.per_class.to_pylist(), aligned(occurring)))
    if arguments.worst_images is not None:
        worst = summary.worst_images(arguments.worst_images)
        sections.append(decisions.Section("worst_images", worst.to_pylist(), aligned(worst)))
    if slices := decisions.slice_tables(summary, arguments):
        sections.append(decisions.slice_section(slices, arguments))
    if baseline is not None:
        comparison = compare(baseline, summary, arguments.n_bootstrap, arguments.seed, confidence=arguments.confidence)
        a, b = names = telling_names([arguments.baseline, arguments.results])
        sections.append(_comparison_section(comparison, names, (baseline, summary), arguments.per_class))
        failures += drops(comparison) if arguments.fail_on_drop else []
    if arguments.report is not None:
        if baseline is None:
            summary.write_report(arguments.report, title=Path(arguments.results).name, slices=slices)
        else:
            comparison.write_report(arguments.report, title=f"A: {a}, B: {b}")
        print_note(f"wrote {arguments.report}")
    if arguments.json:
        printed = {"metrics": summary.metrics, "images": len(summary.image_ids), **convention}
        printed |= {section.key: section.value for section in sections}
        settings = {name: value for name, value in summary.settings.items() if name != "categories"}
        printed |= record_with(settings, arguments)
        print_json(printed | ({"failed": failures} if arguments.require or arguments.fail_on_drop else {}))
    else:
        print_result(summary, *(section.text for section in sections))
    return failures

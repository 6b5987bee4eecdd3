"""The parts of the output that lead from a score to a decision: thresholds, labels to check, slices and oLRP."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from gpucoco.analysis.arrow import ArrowTable
from gpucoco.cli.outputs import aligned, first_rows, print_note
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidConfig, option
from gpucoco.evaluator import StreamingEvaluator

if TYPE_CHECKING:
    from gpucoco.label_maps.analyses import MapAnalyses

_SUSPECT_COLUMNS = ["kind", "file_name", "image_id", "ground_truth_id", "category_name", "suggested_category_name"]


class Section(NamedTuple):
    """A part of the output: its key and value with --json, and otherwise its text."""

    key: str
    value: Any
    text: str


def check_flags(arguments: argparse.Namespace) -> None:
    """Refuses, before any file is read, a flag that would have no effect."""
    if arguments.min_precision is not None and arguments.min_recall is not None:
        raise InvalidConfig("a threshold is chosen by --min-precision or --min-recall, not both")
    check_slice_flags(arguments)


def check_slice_flags(arguments: argparse.Namespace) -> None:
    for name in ("bins", "metadata"):
        if getattr(arguments, name) is not None and not arguments.slice_by:
            raise InvalidConfig(f"{option(name)} is for slices; add --slice-by FIELD")
    if unused := dict(arguments.bins or ()).keys() - set(_sliced_fields(arguments)):
        raise InvalidConfig(f"--bins has {min(unused)!r}, which no --slice-by names")


def _sliced_fields(arguments: argparse.Namespace) -> list[str]:
    return [name for names in arguments.slice_by or () for name in names]


def slices_annotations(arguments: argparse.Namespace, dataset: Dataset) -> bool:
    """Whether a slice needs the retained IoUs. A field that nothing has is refused, before the results are read."""
    if not arguments.slice_by:
        return False
    from gpucoco.analysis.slice_fields import Fields

    fields = Fields(dataset, dataset.images, arguments.metadata, warns=False)
    return True in [fields.read(name)[1] for name in _sliced_fields(arguments)]


def sections(evaluator: StreamingEvaluator, arguments: argparse.Namespace) -> Iterator[Section]:
    """Those that the flags ask for. It also writes the thresholds, once the others have been made."""
    min_score = arguments.min_score
    if arguments.lrp:
        lrp = evaluator.lrp()
        text = f"{lrp}\n{aligned(lrp.per_class)}" if arguments.per_class else str(lrp)
        yield Section("lrp", {"iou": lrp.iou, **lrp.metrics, "per_class": lrp.per_class.to_pylist()}, text)
    if arguments.label_errors:
        suspects = evaluator.label_errors(min_score="best" if min_score is None else min_score)
        text = first_rows("Labels to check", suspects.select([*_SUSPECT_COLUMNS, "score"]))
        yield Section("label_errors", suspects.to_pylist(), text)
    if arguments.slice_by:
        yield slice_section(slice_tables(evaluator, arguments), arguments)
    if isinstance(min_score, dict):
        points = evaluator.per_class_points(min_score=min_score)
        yield Section("per_class_points", points.to_pylist(), f"Each class at its threshold\n{aligned(points)}")
    if arguments.thresholds or arguments.save_thresholds is not None or arguments.min_recall is not None:
        chosen = evaluator.thresholds(min_precision=arguments.min_precision, min_recall=arguments.min_recall)
        if arguments.save_thresholds is not None:
            chosen.save(arguments.save_thresholds)
            print_note(f"wrote {arguments.save_thresholds}")
        yield Section("thresholds", chosen.as_json(), f"Thresholds: {chosen.rule}\n{aligned(chosen.per_class)}")


def slice_tables(evaluator: StreamingEvaluator | MapAnalyses, arguments: argparse.Namespace) -> dict[str, ArrowTable]:
    return {
        ",".join(names): evaluator.slice_table(
            names,
            bins={name: bins for name, bins in arguments.bins or () if name in names},
            metadata=arguments.metadata,
            n_bootstrap=arguments.n_bootstrap,
            seed=arguments.seed,
            confidence=arguments.confidence,
        )
        for names in arguments.slice_by or ()
    }


def slice_section(tables: dict[str, ArrowTable], arguments: argparse.Namespace) -> Section:
    legend = f"with {100 * arguments.confidence:g}% intervals; whole_set is all the data on the slice's classes"
    if any("by_chance" in table.column_names for table in tables.values()):
        legend += ",\nand by_chance is what a random slice of its size would get"
    text = "\n\n".join(f"Slices by {name}, {legend}\n{aligned(table, texts=1)}" for name, table in tables.items())
    return Section("slices", {name: table.to_pylist() for name, table in tables.items()}, text)

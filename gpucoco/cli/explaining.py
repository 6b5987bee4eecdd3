"""The options that explain a summary, and the command that compares two results files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from gpucoco.analysis.arrow import FILE_FORMATS, ArrowTable
from gpucoco.analysis.comparison import compare
from gpucoco.analysis.operating_points import pooled_point_at, pooled_points
from gpucoco.analysis.outcomes import iou_of
from gpucoco.analysis.tables import RETAINED_TABLES, TABLE_NAMES
from gpucoco.cli.gates import RATES, check_names, drops, requirement, unmet
from gpucoco.cli.options import (
    GT_HELP,
    add_evaluation_options,
    dataset_from,
    evaluator_options,
    iou_type_chosen_by_data,
    params_from,
    score,
)
from gpucoco.cli.outputs import print_json, print_note, print_result, printable
from gpucoco.cli.reporting import add_report_options, draws_pictures, report_options, update_for_report
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.io.results import ResultsSource
from gpucoco.params import Params

_WORSE_ROWS = 10


def add_explaining_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `print_and_explain` reads."""
    group = parser.add_argument_group("explaining the score")
    group.add_argument("--per-class", action="store_true", help="print each class's figures too")
    group.add_argument("--tables", metavar="DIR", help="write the tables into this folder")
    group.add_argument("--table", choices=TABLE_NAMES, action="append", help="only this table; may be repeated")
    group.add_argument("--table-format", choices=FILE_FORMATS, default="parquet")
    group.add_argument("--error-analysis", action="store_true", help="match across classes too, and print error types")
    group.add_argument("--retain-iou", action="store_true", help="keep similarities in a partial, for merge --tables")
    group.add_argument("--worst-images", type=int, metavar="N", help="print the N images with the most errors")
    group.add_argument("--min-score", type=score, metavar="S|best", help="for precision, recall and analyses")
    group.add_argument("--min-precision", type=float, metavar="P", help="print the lowest threshold that reaches P")
    parser.add_argument(
        "--require", type=requirement, action="append", metavar="'AP>=0.4'", help="else exit with 3; may be repeated"
    )
    add_report_options(parser)


def params_to_explain(arguments: argparse.Namespace) -> Params:
    """The parameters, keeping whatever the tables and the report need."""
    params = params_from(arguments)
    check_names(arguments.require, params, arguments.parity)
    needs_ious = arguments.tables is not None and set(arguments.table or TABLE_NAMES) & set(RETAINED_TABLES)
    return params_from(
        arguments,
        retain_iou=draws_pictures(arguments) or params.retain_iou or bool(needs_ious),
        error_analysis=params.error_analysis or (arguments.report is not None and params.use_cats),
    )


def print_and_explain(
    evaluator: StreamingEvaluator, arguments: argparse.Namespace, title: str, results: ResultsSource | None = None
) -> list[str]:
    """Returns the requirements that failed. Files come first, so that an error leaves stdout empty."""
    check_names(arguments.require, evaluator.params, arguments.parity)
    min_score = arguments.min_score
    with evaluator._open_matches() as matches:
        iou = iou_of(matches.spec, matches.spec.main_criterion)
        best, precise = pooled_points(matches, arguments.min_precision)
        point = pooled_point_at(matches, min_score) if isinstance(min_score, float) else best
    if arguments.tables is not None:
        written = evaluator.tables(arguments.table, min_score=min_score)
        written.write(arguments.tables, arguments.table_format)
        print_note(f"wrote {', '.join(written)} to {arguments.tables}")
    if arguments.report is not None:
        options: dict[str, Any] = report_options(arguments) | {"min_score": "best" if min_score is None else min_score}
        evaluator.write_report(arguments.report, title=title, results=results, **options)
        print_note(f"wrote {arguments.report}")
    summary = evaluator.snapshot()
    tables = dict(evaluator.tables(["per_class"], min_score=min_score)) if arguments.per_class else {}
    if arguments.worst_images is not None:
        threshold = best["threshold"] if min_score is None else min_score
        tables["worst_images"] = evaluator.worst_images(arguments.worst_images, min_score=threshold)
    errors = evaluator.error_types(min_score=min_score) if arguments.error_analysis else None
    failures = unmet(arguments.require or (), summary.metrics, point, is_chosen=min_score is not None)
    iou_type = iou_type_chosen_by_data(evaluator, arguments)
    if not arguments.json:
        points = _point_line(f"Best F1 at IoU {iou:g}", best)
        if point is not best:
            points += "\n" + _point_line("At --min-score", point)
        if arguments.min_precision is not None:
            points += "\n" + _point_line(f"Lowest threshold with precision {arguments.min_precision:g}", precise)
        print_result(
            summary, *_scored_as(iou_type), points, *map(_aligned, tables.values()), *([errors] if errors else [])
        )
        return failures
    printed = {"stats": summary.stats.tolist(), "metrics": summary.metrics, "best": {"iou": iou, **best}}
    if iou_type:
        printed["iou_type"] = iou_type
    if point is not best:
        printed["at_min_score"] = {"iou": iou, **point}
    if arguments.min_precision is not None:
        printed["at_precision"] = precise and {"iou": iou, **precise}
    printed |= {name: table.to_pylist() for name, table in tables.items()}
    if errors:
        printed["errors"] = {"delta_ap": errors.delta_ap, "counts": errors.counts}
    print_json(printed | ({"failed": failures} if arguments.require else {}))
    return failures


def _scored_as(iou_type: str | None) -> list[str]:
    return [f"Scored with --iou-type {iou_type}, which the ground truth and the results both have"] if iou_type else []


def _point_line(heading: str, point: dict[str, Any] | None) -> str:
    """The threshold has all its digits, since one that is rounded up would drop the detections that have it."""
    if point is None or point["threshold"] is None:
        return f"{heading}: none"
    rates = {name: "-" if point[name] is None else f"{point[name]:.3f}" for name in RATES}
    return "{}: precision {precision}, recall {recall}, F1 {f1}, at scores from {!r}".format(
        heading, point["threshold"], **rates
    )


def _aligned(table: ArrowTable) -> str:
    from tabulate import tabulate

    rows = [[printable(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in table.to_pylist()]
    as_given = [0, 1] if rows else False  # An id or a name may look like a number.
    return str(tabulate(rows, table.column_names, floatfmt=".3f", missingval="-", disable_numparse=as_given))


def add_compare_command(commands: Any) -> None:
    """Adds compare to the subparsers."""
    parser = commands.add_parser("compare", help="compare two results files, with bootstrap intervals")
    parser.add_argument("ground_truth", metavar="GT", help=GT_HELP)
    parser.add_argument("a", metavar="A", help="the baseline's results")
    parser.add_argument("b", metavar="B", help="the other model's; differences are B - A")
    parser.add_argument("--n-bootstrap", type=int, default=1000, metavar="N", help="draws; default: 1000")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--confidence", type=float, default=0.95)
    parser.add_argument("--per-class", action="store_true", help="compare each class's AP too")
    parser.add_argument("--min-score", type=score, default="best", metavar="S|best", help="for the images' errors")
    parser.add_argument("--fail-on-drop", action="store_true", help="exit with 3 if AP, or a class's, really fell")
    add_evaluation_options(parser)
    add_report_options(parser)
    parser.set_defaults(run=_compare)


def _compare(arguments: argparse.Namespace) -> list[str]:
    dataset = dataset_from(arguments)
    params = params_from(arguments, retain_iou=draws_pictures(arguments))
    a, b = (StreamingEvaluator(dataset, params, **evaluator_options(arguments)) for _ in range(2))
    results = update_for_report(a, arguments.a, arguments), update_for_report(b, arguments.b, arguments)
    comparison = compare(
        a, b, arguments.n_bootstrap, arguments.seed, confidence=arguments.confidence, min_score=arguments.min_score
    )
    if arguments.report is not None:
        title = f"A: {Path(arguments.a).name}, B: {Path(arguments.b).name}"
        comparison.write_report(arguments.report, a, b, title=title, results=results, **report_options(arguments))
        print_note(f"wrote {arguments.report}")
    failures = drops(comparison) if arguments.fail_on_drop else []
    tables = {"per_class": comparison.per_class} if arguments.per_class else {}
    iou_type = iou_type_chosen_by_data(a, arguments)
    if arguments.json:
        metrics = {row.pop("metric"): row for row in comparison.metrics.to_pylist()}
        tables |= {"worse_classes": comparison.worse_classes, "worse_images": comparison.worse_images}
        printed = {"metrics": metrics, "min_scores": comparison.min_scores} | (
            {"iou_type": iou_type} if iou_type else {}
        )
        printed |= {name: table.to_pylist() for name, table in tables.items()}
        print_json(printed | ({"failed": failures} if arguments.fail_on_drop else {}))
    else:
        kept = ("all scores" if low is None else f"scores from {low:.3g}" for low in comparison.min_scores)
        classes = _worse("Classes that got worse", comparison.worse_classes)
        images = _worse("Images with more errors (a with {}, b with {})".format(*kept), comparison.worse_images)
        print_result(comparison, *_scored_as(iou_type), *map(_aligned, tables.values()), classes, images)
    return failures


def _worse(heading: str, table: ArrowTable) -> str:
    if not len(table):
        return f"{heading}: none"
    cut = f", of which the worst {_WORSE_ROWS} follow" if len(table) > _WORSE_ROWS else ""
    return f"{heading}: {len(table):,}{cut}\n{_aligned(table[:_WORSE_ROWS])}"

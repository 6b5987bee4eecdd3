"""The options that explain a summary, and the command that compares two results files."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import Any

from gpucoco.analysis.arrow import FILE_FORMATS, ArrowTable
from gpucoco.analysis.comparison import compare
from gpucoco.analysis.tables import RETAINED_TABLES, TABLE_NAMES, Tables
from gpucoco.cli.options import add_evaluation_options, evaluator_options, params_from
from gpucoco.cli.outputs import print_json, print_result
from gpucoco.data.dataset import Dataset
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.params import Params


def add_explaining_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `print_and_explain` reads."""
    group = parser.add_argument_group("explaining the score")
    group.add_argument("--per-class", action="store_true", help="print each class's figures too")
    group.add_argument("--tables", metavar="DIR", help="write the tables into this folder")
    group.add_argument("--table", choices=TABLE_NAMES, action="append", help="only this table; may be repeated")
    group.add_argument("--table-format", choices=FILE_FORMATS, default="parquet")
    group.add_argument("--report", metavar="FILE.html", help="write a report; needs matplotlib")
    group.add_argument("--error-analysis", action="store_true", help="match across classes too, and print error types")
    group.add_argument("--retain-iou", action="store_true", help="keep similarities in a partial, for merge --tables")


def params_to_explain(arguments: argparse.Namespace) -> Params:
    """The parameters, keeping whatever the tables and the report need."""
    params = params_from(arguments)
    needs_ious = arguments.tables is not None and set(arguments.table or TABLE_NAMES) & set(RETAINED_TABLES)
    return dataclasses.replace(
        params,
        retain_iou=params.retain_iou or bool(needs_ious),
        error_analysis=params.error_analysis or (arguments.report is not None and params.use_cats),
    )


def print_and_explain(evaluator: StreamingEvaluator, arguments: argparse.Namespace, title: str) -> None:
    """Files come first, so that a failure leaves stdout empty."""
    if arguments.tables is not None:
        tables = evaluator.snapshot_with_tables(arguments.table)[1]
        tables.write(arguments.tables, arguments.table_format)
        print(f"wrote {', '.join(tables)} to {arguments.tables}", file=sys.stderr)
    if arguments.report is not None:
        evaluator.write_report(arguments.report, title=title)
        print(f"wrote {arguments.report}", file=sys.stderr)
    summary, tables = (
        evaluator.snapshot_with_tables(["per_class"]) if arguments.per_class else (evaluator.snapshot(), Tables())
    )
    errors = evaluator.error_types() if arguments.error_analysis else None
    if not arguments.json:
        print_result(summary, *map(_aligned, tables.values()), *([errors] if errors else []))
        return
    printed = {"stats": summary.stats.tolist(), "metrics": summary.metrics}
    printed |= {name: table.to_pylist() for name, table in tables.items()}
    if errors:
        printed["errors"] = {"delta_ap": errors.delta_ap, "counts": errors.counts}
    print_json(printed)


def _aligned(table: ArrowTable) -> str:
    from tabulate import tabulate

    def printable(value: Any) -> Any:
        """A name must not break the line or steer the terminal."""
        return repr(value) if isinstance(value, str) and not value.isprintable() else value

    rows = [list(map(printable, row.values())) for row in table.to_pylist()]
    as_given = [0, 1] if rows else False  # An id or a name may look like a number.
    return str(tabulate(rows, table.column_names, floatfmt=".3f", missingval="-", disable_numparse=as_given))


def add_compare_command(commands: Any) -> None:
    """Adds compare to the subparsers."""
    parser = commands.add_parser("compare", help="compare two results files, with bootstrap intervals")
    parser.add_argument("ground_truth", metavar="GT")
    parser.add_argument("a", metavar="A", help="the baseline's results")
    parser.add_argument("b", metavar="B", help="the other model's; differences are B - A")
    parser.add_argument("--n-bootstrap", type=int, default=1000, metavar="N", help="draws; default: 1000")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--confidence", type=float, default=0.95)
    parser.add_argument("--per-class", action="store_true", help="compare each class's AP too")
    add_evaluation_options(parser)
    parser.set_defaults(run=_compare)


def _compare(arguments: argparse.Namespace) -> None:
    dataset = Dataset.load(arguments.ground_truth)
    a, b = (StreamingEvaluator(dataset, params_from(arguments), **evaluator_options(arguments)) for _ in range(2))
    a.update(arguments.a)
    b.update(arguments.b)
    comparison = compare(a, b, arguments.n_bootstrap, arguments.seed, confidence=arguments.confidence)
    tables = {"per_class": comparison.per_class} if arguments.per_class else {}
    if arguments.json:
        metrics = {row.pop("metric"): row for row in comparison.metrics.to_pylist()}
        print_json({"metrics": metrics} | {name: table.to_pylist() for name, table in tables.items()})
    else:
        print_result(comparison, *map(_aligned, tables.values()))

"""The commands that print a summary: eval, merge and demo."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from gpucoco import synthetic
from gpucoco.cli.explaining import add_compare_command, add_explaining_options, params_to_explain, print_and_explain
from gpucoco.cli.gates import check_names
from gpucoco.cli.merging import merge_files
from gpucoco.cli.options import GT_HELP, add_evaluation_options, dataset_from, evaluator_options, params_from
from gpucoco.cli.outputs import print_note
from gpucoco.cli.reporting import update_for_report
from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.io.output import replacing


def add_commands(commands: Any) -> None:
    """Adds every command that scores to the subparsers."""
    evaluate = commands.add_parser("eval", help="score results")
    evaluate.add_argument("ground_truth", metavar="GT", help=GT_HELP)
    evaluate.add_argument(
        "results",
        metavar="DT",
        help="results as JSON, JSON Lines or Parquet, or a folder of YOLO, VOC or DOTA text files",
    )
    evaluate.add_argument("--partial", metavar="OUT", help="write the matches to OUT for merge, instead of scoring")
    evaluate.add_argument("--rank", type=int, help="this shard's number, for --partial")
    evaluate.set_defaults(run=_evaluate)

    merge = commands.add_parser("merge", help="score the union of partials, made with the same options")
    merge.add_argument("ground_truth", metavar="GT", help=GT_HELP)
    merge.add_argument("partials", metavar="PARTIAL", nargs="+")
    merge.add_argument("--duplicates", choices=("error", "first"), default="error", help="for an image in two partials")
    merge.add_argument("--shards", type=int, metavar="N", help="how many were run; needed if images have no results")
    merge.add_argument("--allow-missing-ranks", action="store_true", help="merge although a shard may be missing")
    merge.set_defaults(run=_merge)

    demo = commands.add_parser("demo", help="score a generated example")
    demo.set_defaults(run=_demo)
    for parser in (evaluate, merge, demo):
        add_evaluation_options(parser)
        add_explaining_options(parser)
    add_compare_command(commands)


def _evaluate(arguments: argparse.Namespace) -> list[str]:
    for name in ("per_class", "tables", "report", "require", "worst_images", "min_score", "min_precision"):
        value = getattr(arguments, name)
        if arguments.partial is not None and value is not None and value is not False:
            raise InvalidConfig(f"--partial scores nothing; pass --{name.replace('_', '-')} to merge")
    params = params_to_explain(arguments)  # A wrong flag is refused before any file is read.
    evaluator = StreamingEvaluator(dataset_from(arguments), params, **evaluator_options(arguments))
    check_names(arguments.require, evaluator.params, arguments.parity)
    results = update_for_report(evaluator, arguments.results, arguments)
    if arguments.partial is None:
        evaluator.warn_of_missing_images()
        return print_and_explain(evaluator, arguments, Path(arguments.results).name, results)
    with replacing(arguments.partial) as file:
        file.write(evaluator.snapshot_to_partial(arguments.rank))
    print_note(f"wrote {evaluator.detections_seen:,} matched detections to {arguments.partial}")
    return []


def _merge(arguments: argparse.Namespace) -> list[str]:
    check_names(arguments.require, params_from(arguments), arguments.parity)
    merged = merge_files(arguments)
    merged.warn_of_missing_images()
    return print_and_explain(merged, arguments, Path(arguments.ground_truth).name)


def _demo(arguments: argparse.Namespace) -> list[str]:
    shape = synthetic.Shape(images=1_000, categories=80, objects_per_image=7.3, detections_per_image=100)
    ground_truth, results = synthetic.generate(shape)
    dataset = synthetic.as_annotation_file(shape, ground_truth, results)
    evaluator = StreamingEvaluator(dataset, params_to_explain(arguments), **evaluator_options(arguments))
    evaluator.update(synthetic.as_detections(results))
    print_note(f"{evaluator.detections_seen:,} generated detections on {shape.images:,} images, on {evaluator.device}")
    return print_and_explain(evaluator, arguments, "Generated example")

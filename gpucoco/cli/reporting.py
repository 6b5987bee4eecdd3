"""The report's flags, which eval, merge, demo and compare share."""

from __future__ import annotations

import argparse
import os
from typing import Any

from gpucoco.errors import InvalidConfig
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.io import BoxFolder
from gpucoco.io.results import ResultsSource
from gpucoco.io.sources import opened


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """Adds --report, and the flags that `report_options` reads."""
    group = parser.add_argument_group("the report")
    group.add_argument("--report", metavar="FILE.html", help="write a report; needs matplotlib")
    group.add_argument("--images", metavar="DIR", help="the folder of the images; default: the usual ones near GT")
    group.add_argument("--pictures", type=int, default=24, metavar="N", help="images to draw, or 0; default: 24")
    group.add_argument("--report-mb", type=float, default=10, metavar="MB", help="the report's size limit; default: 10")


def draws_pictures(arguments: argparse.Namespace) -> bool:
    """Whether there is to be a report with pictures. A slip in --images is refused here, before the evaluation."""
    if arguments.images is not None and arguments.report is None:
        raise InvalidConfig("--images is for the report; add --report FILE.html")
    if arguments.images is not None and not os.path.isdir(arguments.images):
        raise InvalidConfig(f"--images is {arguments.images!r}, which is not a folder")
    return arguments.report is not None and arguments.pictures > 0


def report_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `write_report` that have flags."""
    return {"images": arguments.images, "pictures": arguments.pictures, "max_mb": arguments.report_mb}


def update_for_report(evaluator: StreamingEvaluator, path: str, arguments: argparse.Namespace) -> ResultsSource:
    """Gives the evaluator some results, and returns them in a form that the pictures can read again."""
    results: ResultsSource = path
    if arguments.box_format is not None:
        if os.path.exists(path) and not os.path.isdir(path):
            raise InvalidConfig(f"{path}: --box-format is for a folder of text files. A file has x, y, width, height")
        results = BoxFolder(path, arguments.box_format)
    elif draws_pictures(arguments) and not (os.path.isfile(path) or os.path.isdir(path)):
        with opened(path, "results") as (content, _):  # A pipe can be read only once, and is then held in memory.
            results = content
    evaluator.update(results)
    return results

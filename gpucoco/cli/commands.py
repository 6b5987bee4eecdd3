"""What each subcommand does. Each returns a line for every gate that failed."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from gpucoco import MemoryBudget
from gpucoco.analysis.operating_points import MinScore, points_at, pooled_points
from gpucoco.analysis.outcomes import iou_of
from gpucoco.analysis.tables import RETAINED_TABLES
from gpucoco.cli import decisions, provenance
from gpucoco.cli.gates import (
    RATES,
    check_class_names,
    check_coverage,
    check_names,
    check_ranks,
    class_figures,
    drops,
    unmet,
)
from gpucoco.cli.outputs import aligned, print_json, print_note, print_result, written_tables
from gpucoco.data.dataset import Dataset
from gpucoco.errors import InvalidConfig, PartialError, option
from gpucoco.evaluator import StreamingEvaluator, rank_of
from gpucoco.io import BoxFolder, BoxTable
from gpucoco.io.output import replacing
from gpucoco.io.results import ResultsSource
from gpucoco.io.sources import opened
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS

_SCORING_FLAGS = (
    *("per_class", "tables", "report", "require", "worst_images", "label_errors", "slice_by"),
    *("min_score", "min_precision", "min_recall", "thresholds", "save_thresholds"),
)


def _evaluate_several_types(arguments: argparse.Namespace) -> list[str]:
    """Each type's output is what a run of its own would print. The ground truth is read once."""
    for name in ("partial", "report", "tables", "save_thresholds"):
        if getattr(arguments, name) is not None:
            raise InvalidConfig(f"{option(name)} holds one IoU type; run the command once for each")
    runs = {name: argparse.Namespace(**vars(arguments) | {"iou_type": name}) for name in arguments.iou_type.split(",")}
    params = {name: _params_to_explain(own) for name, own in runs.items()}
    dataset = _dataset(arguments)
    results = _results(arguments.results, arguments, read_twice=True)
    evaluators = {name: _evaluator_to_explain(dataset, params[name], own) for name, own in runs.items()}
    for evaluator in evaluators.values():
        evaluator.update(results)
    evaluator.warn_of_missing_images()
    printed: dict[str, Any] = {}
    failures = []
    for position, (name, own) in enumerate(runs.items()):
        if not arguments.json:
            print_result("\n" * bool(position) + f"IoU type: {name}")
        own_failures = _print_and_explain(evaluators[name], own, name, on_json=partial(printed.__setitem__, name))
        failures += [f"{name}: {failure}" for failure in own_failures]
    if arguments.json:
        print_json(printed)
    return failures


def _evaluate(arguments: argparse.Namespace) -> list[str]:
    if "," in (arguments.iou_type or ""):
        return _evaluate_several_types(arguments)
    for name in _SCORING_FLAGS:
        value = getattr(arguments, name)
        if arguments.partial is not None and value is not None and value is not False:
            raise InvalidConfig(f"--partial scores nothing; pass {option(name)} to merge")
    params = _params_to_explain(arguments)  # A wrong flag is refused before any file is read.
    evaluator = _evaluator_to_explain(_dataset(arguments), params, arguments)
    results = _update_for_report(evaluator, arguments.results, arguments)
    if arguments.partial is None:
        evaluator.warn_of_missing_images()
        return _print_and_explain(evaluator, arguments, Path(arguments.results).name, results)
    with replacing(arguments.partial) as file:
        file.write(evaluator.snapshot_to_partial(arguments.rank))
    print_note(f"wrote {evaluator.detections_seen:,} matched detections to {arguments.partial}")
    return []


def _merge(arguments: argparse.Namespace) -> list[str]:
    params = _params(arguments)
    check_names(arguments.require, params, arguments.parity)
    decisions.check_flags(arguments)
    partials = [Path(path).read_bytes() for path in arguments.partials]
    options = _options(arguments) | {"duplicates": arguments.duplicates}
    try:
        merged = StreamingEvaluator.from_partials(_dataset(arguments), params, partials, **options)
    except PartialError as error:
        if error._position is None:
            raise
        raise PartialError(f"{arguments.partials[error._position]}: {error}") from None
    if not arguments.allow_missing_ranks:
        check_ranks(list(map(rank_of, partials)), arguments.shards)
        if arguments.shards is None:
            check_coverage(merged)
    with merged._open_matches("submitted") as matches:
        coverage = f"{len(matches.scored_images):,} of {len(matches.images):,} images"
    print_note(f"merged {len(partials):,} partial(s), which cover {coverage}")
    check_class_names(arguments.require, merged)
    merged.warn_of_missing_images()
    return _print_and_explain(merged, arguments, Path(arguments.ground_truth).name)


def _demo(arguments: argparse.Namespace) -> list[str]:
    from gpucoco import synthetic

    shape = synthetic.Shape(images=1_000, categories=80, objects_per_image=7.3, detections_per_image=100)
    ground_truth, results = synthetic.generate(shape)
    dataset = synthetic.as_annotation_file(shape, ground_truth, results)
    evaluator = _evaluator_to_explain(Dataset.load(dataset), _params_to_explain(arguments), arguments)
    evaluator.update(synthetic.as_detections(results))
    print_note(f"{evaluator.detections_seen:,} generated detections on {shape.images:,} images, on {evaluator.device}")
    return _print_and_explain(evaluator, arguments, "Generated example")


def _compare(arguments: argparse.Namespace) -> list[str]:
    from gpucoco.cli.comparisons import comparison_json, comparison_text
    from gpucoco.comparison import compare_all

    if len(arguments.results) < 2:
        raise argparse.ArgumentError(None, "compare needs the baseline's results and at least one other model's")
    is_pair = len(arguments.results) == 2
    dataset = _dataset(arguments)
    params = _params(arguments, retain_iou=_draws_pictures(arguments))
    baseline, *_ = names = provenance.telling_names(arguments.results)
    models = {name: StreamingEvaluator(dataset, params, **_options(arguments)) for name in names}
    results = [_update_for_report(*each, arguments) for each in zip(models.values(), arguments.results, strict=True)]
    options = {name: getattr(arguments, name) for name in ("n_bootstrap", "seed", "confidence", "min_score")}
    comparisons = compare_all(models, **options)
    if arguments.report is not None:
        given = dict(zip(names, results, strict=True))
        comparisons.write_report(arguments.report, models, results=given, **_report_options(arguments))
        print_note(f"wrote {arguments.report}")
    gated = comparisons.items() if arguments.fail_on_drop else ()
    failures = [line if is_pair else f"{name}: {line}" for name, each in gated for line in drops(each)]
    iou_type = _iou_type_chosen_by_data(models[baseline], arguments)
    if not arguments.json:
        parts = [comparison_text(each, baseline, name, arguments.per_class) for name, each in comparisons.items()]
        print_result(*parts, *_scored_as(iou_type), *([] if is_pair else [aligned(comparisons.ranking, texts=1)]))
        return failures
    by_name = {name: comparison_json(each, arguments.per_class) for name, each in comparisons.items()}
    printed = {"names": names, **(by_name[names[1]] if is_pair else {"comparisons": by_name})}
    if iou_type:
        printed["iou_type"] = iou_type
    printed |= provenance.record(models[baseline], arguments)
    print_json(printed | ({"failed": failures} if arguments.fail_on_drop else {}))
    return failures


def _doctor(arguments: argparse.Namespace) -> list[str]:
    from gpucoco.doctor import examine

    for topic, finding in examine(arguments.device):
        print_result(f"{topic:<8} {finding}")
    return []


def _label_maps(arguments: argparse.Namespace) -> list[str]:
    from gpucoco.cli.label_maps import score_panoptic, score_semantic

    return score_semantic(arguments) if arguments.command == "semantic" else score_panoptic(arguments)


COMMANDS = {"eval": _evaluate, "merge": _merge, "demo": _demo, "compare": _compare, "doctor": _doctor}
COMMANDS |= {"semantic": _label_maps, "panoptic": _label_maps}

# From flags to the library's arguments


def _params(arguments: argparse.Namespace, **switches: Any) -> Params:
    """Each field of `Params` is read from the flag of the same name. What was not given is left to the evaluator."""
    names = {field.name for field in dataclasses.fields(Params)}
    given = {name: value for name, value in vars(arguments).items() if name in names and value is not None}
    if given.get("honor_ignore") is False and PROTOCOLS[given.get("protocol", "coco")].always_honors_ignore:
        raise InvalidConfig(f"--protocol {arguments.protocol} always reads ignore, so it takes no --no-honor-ignore")
    return Params(**given | switches)


def _params_to_explain(arguments: argparse.Namespace) -> Params:
    """The parameters, keeping whatever the tables and the report need."""
    params = _params(arguments)
    check_names(arguments.require, params, arguments.parity)
    decisions.check_flags(arguments)
    needs_ious = arguments.tables is not None and set(written_tables(arguments)) & set(RETAINED_TABLES)
    return _params(
        arguments,
        retain_iou=_draws_pictures(arguments) or params.retain_iou or bool(needs_ious) or arguments.label_errors,
        error_analysis=params.error_analysis or (arguments.report is not None and params.use_cats),
    )


def _evaluator_to_explain(dataset: Dataset, params: Params, arguments: argparse.Namespace) -> StreamingEvaluator:
    """An empty evaluator. The fields and classes that the flags name are checked here, before the results are read."""
    if decisions.slices_annotations(arguments, dataset):
        params = dataclasses.replace(params, retain_iou=True)
    evaluator = StreamingEvaluator(dataset, params, **_options(arguments))
    check_names(arguments.require, evaluator.params, arguments.parity)
    check_class_names(arguments.require, evaluator)
    return evaluator


def _dataset(arguments: argparse.Namespace) -> Dataset:
    return Dataset.load(
        arguments.ground_truth, split=arguments.split, box_format=arguments.gt_box_format, protocol=arguments.protocol
    )


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "parity", "device", "label_map", "unknown_categories", "non_finite"
    return {name: getattr(arguments, name) for name in names} | {"budget": MemoryBudget(arguments.budget)}


def _draws_pictures(arguments: argparse.Namespace) -> bool:
    """Whether there is to be a report with pictures. A slip in --images is refused here, before the evaluation."""
    if arguments.images is not None and arguments.report is None:
        raise InvalidConfig("--images is for the report; add --report FILE.html")
    if arguments.images is not None and not os.path.isdir(arguments.images):
        raise InvalidConfig(f"--images is {arguments.images!r}, which is not a folder")
    return arguments.report is not None and arguments.pictures > 0


def _report_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"images": arguments.images, "pictures": arguments.pictures, "max_mb": arguments.report_mb}


def _results(path: str, arguments: argparse.Namespace, *, read_twice: bool) -> ResultsSource:
    if arguments.box_format is not None:
        if path.lower().endswith((".csv", ".tsv", ".parquet")):
            return BoxTable(path, arguments.box_format)
        if os.path.exists(path) and not os.path.isdir(path):
            raise InvalidConfig(f"{path}: --box-format is for text files and tables. JSON has x, y, width, height")
        return BoxFolder(path, arguments.box_format)
    if read_twice and not (os.path.isfile(path) or os.path.isdir(path)):
        with opened(path, "results") as (content, _):  # A pipe can be read only once, and is then held in memory.
            return cast("bytes", content)
    return path


def _update_for_report(evaluator: StreamingEvaluator, path: str, arguments: argparse.Namespace) -> ResultsSource:
    """Gives the evaluator some results, and returns them in a form that the pictures can read again."""
    results = _results(path, arguments, read_twice=_draws_pictures(arguments))
    evaluator.update(results)
    return results


# Printing


def _print_and_explain(
    evaluator: StreamingEvaluator,
    arguments: argparse.Namespace,
    title: str,
    results: ResultsSource | None = None,
    on_json: Callable[[Any], None] = print_json,
) -> list[str]:
    """Returns the requirements that failed. Files come first, so that an error leaves stdout empty."""
    check_names(arguments.require, evaluator.params, arguments.parity)
    min_score = arguments.min_score
    with evaluator._open_matches() as matches:
        iou = iou_of(matches.spec, matches.spec.main_criterion)
        best, precise = pooled_points(matches, arguments.min_precision)
        point = points_at(matches, min_score)[0] if isinstance(min_score, float | dict) else best
    sections = list(decisions.sections(evaluator, arguments))
    if arguments.tables is not None:
        written = evaluator.tables(arguments.table, min_score=min_score)
        if "label_errors" in written_tables(arguments):
            written["label_errors"] = evaluator.label_errors(min_score="best" if min_score is None else min_score)
        written.write(arguments.tables, arguments.table_format)
        print_note(f"wrote {', '.join(written)} to {arguments.tables}")
    if arguments.report is not None:
        start: MinScore = "best" if min_score is None else min_score
        evaluator.write_report(
            arguments.report, title=title, results=results, min_score=start, **_report_options(arguments)
        )
        print_note(f"wrote {arguments.report}")
    summary = evaluator.snapshot()
    tables = dict(evaluator.tables(["per_class"], min_score=min_score)) if arguments.per_class else {}
    if arguments.worst_images is not None:
        threshold = best["threshold"] if min_score is None else min_score
        tables["worst_images"] = evaluator.worst_images(arguments.worst_images, min_score=threshold)
    errors = evaluator.error_types(min_score=min_score) if arguments.error_analysis else None
    figures = summary.metrics | class_figures(arguments.require, evaluator, min_score)
    failures = unmet(arguments.require or (), figures, point, is_chosen=min_score is not None)
    iou_type = _iou_type_chosen_by_data(evaluator, arguments)
    if not arguments.json:
        points = _point_line(f"Best F1 at {evaluator.params.geometry.similarity_name} {iou:g}", best)
        if point is not best:
            points += "\n" + _point_line("At --min-score", point, by_class=isinstance(min_score, dict))
        if arguments.min_precision is not None:
            points += "\n" + _point_line(f"Lowest threshold with precision {arguments.min_precision:g}", precise)
        print_result(
            summary,
            *_scored_as(iou_type),
            points,
            *map(aligned, tables.values()),
            *([errors] if errors else []),
            *(section.text for section in sections),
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
    printed |= {section.key: section.value for section in sections} | provenance.record(evaluator, arguments)
    on_json(printed | ({"failed": failures} if arguments.require else {}))
    return failures


def _iou_type_chosen_by_data(evaluator: StreamingEvaluator, arguments: argparse.Namespace) -> str | None:
    """The IoU type after the update, unless the flags alone would have given it."""
    by_flags = _params(arguments)._resolved("coco").iou_type
    return None if evaluator.params.iou_type == by_flags else evaluator.params.iou_type


def _scored_as(iou_type: str | None) -> list[str]:
    return [f"Scored with --iou-type {iou_type}, which the ground truth and the results both have"] if iou_type else []


def _point_line(heading: str, point: dict[str, Any] | None, by_class: bool = False) -> str:
    """The threshold has all its digits, since one that is rounded up would drop the detections that have it."""
    if point is None or (point["threshold"] is None and not by_class):
        return f"{heading}: none"
    rates = {name: "-" if point[name] is None else f"{point[name]:.3f}" for name in RATES}
    where = "each class's own threshold" if by_class else f"scores from {point['threshold']!r}"
    return "{}: precision {precision}, recall {recall}, F1 {f1}, at {}".format(heading, where, **rates)

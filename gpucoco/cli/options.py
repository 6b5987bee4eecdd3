"""The options that say what to evaluate, shared by every command."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from gpucoco import MemoryBudget
from gpucoco.analysis.operating_points import MinScore
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.geometry import GEOMETRIES
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS

GT_HELP = "a COCO or LVIS annotation file, a YOLO data.yaml, or a folder of YOLO, Pascal VOC or DOTA labels"


def integers(text: str) -> list[int]:
    """Reads 1,10,100."""
    return [int(part) for part in text.split(",")]


def numbers(text: str) -> list[float]:
    """Reads 0.5,0.75."""
    return [float(part) for part in text.split(",")]


def score(text: str) -> MinScore:
    """Reads 0.5, or best."""
    return "best" if text == "best" else float(text)


def ids(text: str) -> list[str]:
    """Reads ID,ID. The ids stay text, which finds numbered ones too."""
    return text.split(",")


def label_map(text: str) -> dict[str, str]:
    """Reads LABEL=ID,LABEL=ID."""
    return {label: id for label, id in (pair.split("=") for pair in text.split(","))}  # noqa: C416


def class_names(text: str) -> list[str] | dict[Id, str]:
    """Reads NAME,NAME or LABEL=NAME,LABEL=NAME."""
    return _with_numbered_labels(label_map(text)) if "=" in text else text.split(",")


def _with_numbered_labels(by_label: dict[str, str]) -> dict[Id, str]:
    return {int(label) if label.lstrip("-").isdecimal() else label: value for label, value in by_label.items()}


def add_evaluation_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `params_from` and `evaluator_options` read."""
    group = parser.add_argument_group("what to evaluate")
    group.add_argument("--iou-type", choices=GEOMETRIES, help="default: bbox; obb or keypoints where called for")
    group.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        metavar="NAME",
        help=f"{', '.join(PROTOCOLS)}; default: coco, or lvis for an LVIS file",
    )
    group.add_argument("--split", help="an entry of a data.yaml (default: val), or a list in VOC's ImageSets/Main")
    group.add_argument("--box-format", choices=BOX_FORMATS, help="for results that are text files with boxes in pixels")
    group.add_argument("--gt-box-format", choices=BOX_FORMATS, help="the same for the ground truth")
    group.add_argument(
        "--class-names", type=class_names, metavar="NAME,NAME", help="the names of labels 0, 1, ...; or LABEL=NAME,..."
    )
    group.add_argument("--max-dets", type=integers, metavar="1,10,100", help="caps on detections per image and class")
    group.add_argument("--iou-thresholds", type=numbers, metavar="0.5,0.75")
    group.add_argument("--image-ids", type=ids, metavar="ID,ID", help="only these images")
    group.add_argument("--category-ids", type=ids, metavar="ID,ID", help="only these categories")
    group.add_argument("--no-cats", dest="use_cats", action="store_false", help="match across categories")
    group.add_argument("--sigmas", type=numbers, metavar="S,S", help="one per keypoint; default: COCO's 17")
    group.add_argument("--dilation-ratio", type=float, help="for boundary IoU; default: 0.02")
    group.add_argument("--detection-area", choices=("box", "mask"), help="default: the box if the results have one")
    group.add_argument(
        "--honor-ignore",
        action=argparse.BooleanOptionalAction,
        help="ignore objects whose ignore field is set; default: only the difficult ones of VOC and DOTA",
    )
    group.add_argument("--label-map", type=label_map, metavar="LABEL=ID,...", help="renumber the results' categories")
    group.add_argument("--unknown-categories", choices=("error", "ignore"), default="error")
    group.add_argument("--non-finite", choices=("error", "false_positive"), default="error", help="for NaN or infinity")
    group.add_argument("--parity", choices=("corrected", "strict"), default="corrected", help="strict copies defects")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--budget", type=int, metavar="BYTES", help="the most memory to hold for matches")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def params_from(arguments: argparse.Namespace, **switches: Any) -> Params:
    """Each field of `Params` is read from the flag of the same name. What was not given is left to the evaluator."""
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Params)}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Params(**settings | switches)


def iou_type_chosen_by_data(evaluator: StreamingEvaluator, arguments: argparse.Namespace) -> str | None:
    """The IoU type after the update, unless the flags alone would have given it."""
    by_flags = params_from(arguments)._resolved("coco").iou_type
    return None if evaluator.params.iou_type == by_flags else evaluator.params.iou_type


def dataset_from(arguments: argparse.Namespace) -> Dataset:
    """The ground truth that the command names."""
    return Dataset.load(arguments.ground_truth, split=arguments.split, box_format=arguments.gt_box_format)


def evaluator_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `StreamingEvaluator`."""
    return {
        "parity": arguments.parity,
        "device": arguments.device,
        "budget": MemoryBudget(arguments.budget),
        "label_map": arguments.label_map and _with_numbered_labels(arguments.label_map),
        "unknown_categories": arguments.unknown_categories,
        "non_finite": arguments.non_finite,
    }

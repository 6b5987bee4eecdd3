"""The command's grammar: its subcommands, their flags, and how a flag's text is read."""

import argparse
import os
from typing import Any, NoReturn

from gpucoco import __version__
from gpucoco.analysis.arrow import FILE_FORMATS
from gpucoco.analysis.operating_points import MinScore
from gpucoco.analysis.tables import TABLE_NAMES
from gpucoco.cli.gates import requirement
from gpucoco.cli.outputs import printable
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.ids import Id
from gpucoco.geometry import GEOMETRIES
from gpucoco.protocols import PROTOCOLS

_GT = "a COCO or LVIS annotation file, a YOLO data.yaml, or a folder of YOLO, Pascal VOC or DOTA labels"
_DT = "results as JSON, JSON Lines or Parquet, or a folder of YOLO, VOC or DOTA text files"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats the words that it does not know, and a shell's * may have made those of file names."""
        super().error(printable(message))


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def score(text: str) -> MinScore:
    return "best" if text == "best" else float(text)


class _ScoreOrFile(argparse.Action):
    """Text that is no score names a file of thresholds, which `main` reads once the outputs have been checked."""

    def __call__(self, parser: argparse.ArgumentParser, into: argparse.Namespace, text: Any, flag: Any = None) -> None:
        try:
            into.min_score, into.min_score_file = score(text), None
        except ValueError:
            if not (text.lower().endswith(".json") or os.path.exists(text)):
                raise argparse.ArgumentError(self, f"{text!r} is neither a number, best, nor a file") from None
            into.min_score_file = text


def field_bins(text: str) -> tuple[str, int | list[float]]:
    """FIELD=EDGE,EDGE or FIELD/COUNT."""
    name, has_edges, edges = text.rpartition("=")
    if has_edges:
        return name, numbers(edges)
    name, count = text.rsplit("/", 1)
    return name, int(count)


def ids(text: str) -> list[str]:
    """The ids stay text, which finds numbered ones too."""
    return text.split(",")


def iou_types(text: str) -> str:
    if unknown := set(text.split(",")).difference(GEOMETRIES):
        raise argparse.ArgumentTypeError(f"invalid choice: {min(unknown)!r} (choose from {', '.join(GEOMETRIES)})")
    return ",".join(dict.fromkeys(text.split(",")))


def label_map(text: str) -> dict[Id, str]:
    pairs = (pair.split("=") for pair in text.split(","))
    return {int(label) if label.lstrip("-").isdecimal() else label: value for label, value in pairs}


def class_names(text: str) -> list[str] | dict[Id, str]:
    return label_map(text) if "=" in text else text.split(",")


def make_parser(command: str | None = None) -> argparse.ArgumentParser:
    """If `command` is one of them, the others are left without their shared options, which saves a millisecond."""
    root = _Parser(prog="gpucoco", description="COCO evaluation with pycocotools' numbers, quickly.")
    root.add_argument("--version", action="version", version=f"gpucoco {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    evaluate = commands.add_parser("eval", help="score results")
    evaluate.add_argument("ground_truth", metavar="GT", help=_GT)
    evaluate.add_argument("results", metavar="DT", help=_DT)
    evaluate.add_argument("--partial", metavar="OUT", help="write the matches to OUT for merge, instead of scoring")
    evaluate.add_argument("--rank", type=int, help="this shard's number, for --partial")

    merge = commands.add_parser("merge", help="score the union of partials, made with the same options")
    merge.add_argument("ground_truth", metavar="GT", help=_GT)
    merge.add_argument("partials", metavar="PARTIAL", nargs="+")
    merge.add_argument("--duplicates", choices=("error", "first"), default="error", help="for an image in two partials")
    merge.add_argument("--shards", type=int, metavar="N", help="how many were run; needed if images have no results")
    merge.add_argument("--allow-missing-ranks", action="store_true", help="merge although a shard may be missing")

    demo = commands.add_parser("demo", help="score a generated example")

    compare = commands.add_parser("compare", help="compare results with a baseline's, with bootstrap intervals")
    compare.add_argument("ground_truth", metavar="GT", help=_GT)
    compare.add_argument("results", metavar="DT", nargs="+", help="two or more; the first is the baseline")
    compare.epilog = "Label maps are compared by the commands semantic and panoptic, with --baseline."
    _add_bootstrap_options(compare, draws=1000)
    compare.add_argument("--per-class", action="store_true", help="compare each class's AP too")
    compare.add_argument("--min-score", type=score, default="best", metavar="S|best", help="for the images' errors")
    compare.add_argument("--fail-on-drop", action="store_true", help="exit with 3 if AP, or a class's, really fell")

    named = commands.choices.get(command or "")
    for parser in (each for each in (evaluate, merge, demo, compare) if named in (each, None)):
        _add_evaluation_options(parser, several_types=parser is evaluate)
        if parser is not compare:
            _add_explaining_options(parser)
        _add_report_options(parser)

    _add_label_map_options(
        commands.add_parser("semantic", help="score semantic segmentation: two folders of PNGs"),
        commands.add_parser("panoptic", help="score panoptic segmentation in COCO's format"),
    )

    doctor = commands.add_parser("doctor", help="say which device would be used, compile the kernels, and check them")
    doctor.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N; a GPU that is named must work")
    return root


def _add_label_map_options(semantic: argparse.ArgumentParser, panoptic: argparse.ArgumentParser) -> None:
    semantic.add_argument("ground_truth", metavar="GT", help="a folder with a grey or palette PNG for each image")
    semantic.add_argument("results", metavar="DT", help="a folder with the predictions, under the same names")
    semantic.add_argument("--num-classes", type=int, required=True, metavar="K", help="the classes are 0 to K - 1")
    semantic.add_argument("--ignore-label", type=int, metavar="255", help="marks unlabelled pixels in GT")
    semantic.add_argument("--reduce-zero-label", action="store_true", help="GT's 0 is ignored, and its 1 is class 0")
    semantic.add_argument(
        "--mean-over", choices=("either", "ground_truth"), default="either", help="where a class must occur to count"
    )
    semantic.add_argument("--class-names", type=ids, metavar="NAME,NAME", help="the names of classes 0, 1, ...")
    panoptic.add_argument("ground_truth", metavar="GT", help="the ground truth's JSON")
    panoptic.add_argument("results", metavar="DT", help="the predictions' JSON")
    panoptic.add_argument("--gt-folder", metavar="DIR", help="the PNGs of GT; default: its path without .json")
    panoptic.add_argument("--dt-folder", metavar="DIR", help="the same for DT")
    panoptic.add_argument("--baseline-folder", metavar="DIR", help="the same for --baseline")
    panoptic.add_argument("--boundary", action="store_true", help="boundary PQ")
    panoptic.add_argument("--dilation-ratio", type=float, help="for --boundary; default: 0.02")
    panoptic.add_argument(
        "--parity", choices=("corrected", "strict"), default="corrected", help="strict copies defects"
    )
    for parser, gate in ((semantic, "'mIoU>=0.4'"), (panoptic, "'PQ>=0.4'")):
        parser.add_argument("--per-class", action="store_true", help="print each class's figures too")
        parser.add_argument("--worst-images", type=int, metavar="N", help="print the N images with the most errors")
        parser.add_argument("--baseline", metavar="DT", help="other predictions, to compare with")
        parser.add_argument("--fail-on-drop", action="store_true", help="exit with 3 after a real fall from those")
        parser.add_argument("--report", metavar="FILE.html", help="write a report; needs matplotlib")
        _add_slice_options(parser, draws=1000)
        parser.add_argument("--require", type=requirement, action="append", metavar=gate, help="else exit with 3")
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
        parser.add_argument("--budget", type=int, metavar="BYTES", help="the most memory to hold for counts")
        parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_evaluation_options(parser: argparse.ArgumentParser, several_types: bool) -> None:
    """Each flag has the name of the field of `Params`, or of the evaluator's option, that it sets."""
    group = parser.add_argument_group("what to evaluate")
    group.add_argument(
        "--iou-type",
        type=iou_types if several_types else str,
        choices=None if several_types else GEOMETRIES,
        metavar="TYPE,TYPE" if several_types else "TYPE",
        help=f"{', '.join(GEOMETRIES)}; default: bbox, or obb or keypoints where called for",
    )
    group.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        metavar="NAME",
        help=f"{', '.join(PROTOCOLS)}; default: coco, or lvis for an LVIS file",
    )
    group.add_argument("--split", help="an entry of a data.yaml, a list of images, or a subfolder")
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


def _add_bootstrap_options(parser: argparse._ActionsContainer, draws: int) -> None:
    parser.add_argument(
        "--n-bootstrap", type=int, default=draws, metavar="N", help=f"draws for intervals; default: {draws}"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the draws; default: 0")
    parser.add_argument("--confidence", type=float, default=0.95, help="of the intervals; default: 0.95")


def _add_explaining_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("explaining the score")
    group.add_argument("--per-class", action="store_true", help="print each class's figures too")
    group.add_argument("--tables", metavar="DIR", help="write the tables into this folder")
    group.add_argument("--table", choices=TABLE_NAMES, action="append", help="only this table; may be repeated")
    group.add_argument("--table-format", choices=FILE_FORMATS, default="parquet")
    group.add_argument("--error-analysis", action="store_true", help="match across classes too, and print error types")
    group.add_argument("--retain-iou", action="store_true", help="keep similarities in a partial, for merge --tables")
    group.add_argument("--worst-images", type=int, metavar="N", help="print the N images with the most errors")
    group.add_argument("--label-errors", action="store_true", help="list the labels that are probably wrong")
    group.add_argument("--lrp", action="store_true", help="print the optimal LRP error")
    group = parser.add_argument_group("score thresholds")
    group.add_argument(
        "--min-score", action=_ScoreOrFile, metavar="S|best|FILE", help="for precision, recall and analyses"
    )
    group.add_argument("--min-precision", type=float, metavar="P", help="print the lowest threshold that reaches P")
    group.add_argument("--min-recall", type=float, metavar="R", help="print each class's highest one that reaches R")
    group.add_argument("--thresholds", action="store_true", help="print each class's: at its best F1, or for P or R")
    group.add_argument("--save-thresholds", metavar="FILE.json", help="also write them, for --min-score")
    _add_slice_options(parser, draws=200)
    parser.add_argument(
        "--require", type=requirement, action="append", metavar="'AP>=0.4'", help="else exit with 3; may be repeated"
    )


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the report")
    group.add_argument("--report", metavar="FILE.html", help="write a report; needs matplotlib")
    group.add_argument("--images", metavar="DIR", help="the folder of the images; default: the usual ones near GT")
    group.add_argument("--pictures", type=int, default=24, metavar="N", help="images to draw, or 0; default: 24")
    group.add_argument("--report-mb", type=float, default=10, metavar="MB", help="the report's size limit; default: 10")


def _add_slice_options(parser: argparse.ArgumentParser, draws: int) -> None:
    group = parser.add_argument_group("slices")
    group.add_argument("--slice-by", type=ids, action="append", metavar="FIELD,FIELD", help="of images or annotations")
    group.add_argument(
        "--bins", type=field_bins, action="append", metavar="FIELD=EDGE,EDGE|FIELD/N", help="for numbers"
    )
    group.add_argument("--metadata", metavar="FILE.csv", help="more fields, by file_name, image_id or ground_truth_id")
    _add_bootstrap_options(group, draws)

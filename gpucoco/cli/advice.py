"""Rewords the library's errors and warnings for the command line, where options are flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable

_POSITIONALS = {"ground_truth", "results", "partials", "a", "b", "run"}

# These spellings do not follow the rule that some_option is --some-option. The keys are regular expressions.
_PHRASES = {
    r"(gpucoco\.)?MemoryBudget(\([^()]*\))?": "--budget",
    r"with_rank|rank_id": "--rank",
    r"a label_map": "--label-map",
    r"use_cats=False": "--no-cats",
    r"use_cats(=True)?": "categories (no --no-cats)",
    r'snapshot\(image_ids="submitted"\)|image_ids="submitted"': "--image-ids",
    r"raise per_pair_min_iou or per_pair_max_rows, or ask only for the other tables": "choose others with --table",
    r"box_format with gpucoco\.io\.BoxFolder": "format with --box-format",
    r'box_format, "xyxy", "xywh" or "cxcywh", in Dataset\.load': "format with --gt-box-format",
    r"box_format(?= is ')": "--gt-box-format",
    # Only a folder of text has a choice of box formats.
    r'box_format="xywh"': "boxes as x, y, width, height",
    r'box_format="\w+"': "boxes converted to x, y, width, height",
    r"box_format": "box format (x, y, width, height in a file; --box-format or --gt-box-format for a folder of text)",
}
_VALUE = r'"[^"]*"|\[[^\]]*\]|\.\.\.|[\w+-]+(?:\.[\w+-]+)?'
_QUOTED = r"""b?'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def _flag(name: str, value: str | None = None) -> str:
    flag = "--" + name.replace("_", "-")
    if value in (None, "True", "..."):
        return flag
    if value in ("False", "None"):
        return f"no {flag}"
    return flag + " " + str(value).strip('"[]').replace(", ", ",")


def in_flags(message: str, arguments: argparse.Namespace, paths: Iterable[str]) -> str:
    """The message with each of the command's options spelled as its flag. Paths and quoted values stay as they are."""
    options = vars(arguments).keys() - _POSITIONALS
    option = "|".join(options)
    # On its own, a name such as "device" is an ordinary word, and "per_class" is a table.
    identifier = "|".join(name for name in options if name == "sigmas" or ("_" in name and name != "per_class"))
    # A path that is a single word may also be a word of the message, so it counts only where a colon follows.
    longest_first = sorted(paths, key=len, reverse=True)
    path = "|".join(re.escape(path) + ("(?=:)" if path.isidentifier() else "") for path in longest_first if path)
    setting = rf"({option})=({_VALUE})"
    alternatives = [
        rf"(?P<kept>{_QUOTED}|{path or '(?!)'})",
        rf"(?P<phrase>{'|'.join(_PHRASES)})",
        rf"(?P<settings>(?:gpucoco\.)?Params\((?:{setting}(?:, )?)+\)|{setting})",
        rf"(?P<name>{identifier}|^(?:{option})(?= is ))",
    ]

    def reworded(found: re.Match[str]) -> str:
        if found["kept"]:
            return found[0]
        if found["phrase"]:
            return next(words for phrase, words in _PHRASES.items() if re.compile(phrase).match(message, found.start()))
        if found["settings"]:
            return " ".join(_flag(*pair) for pair in re.findall(setting, found[0])).replace(
                "no --use-cats", "--no-cats"
            )
        return _flag(found[0])

    return re.sub(rf"(?<![\w-])(?:{'|'.join(alternatives)})(?!\w)", reworded, message)

"""Words the faults that the intake's kernels report, as the members of `enum Fault` in status.cuh."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from gpucoco.backend.status import decode_fault
from gpucoco.data.float_ids import exact_below
from gpucoco.errors import InvalidAnnotation
from gpucoco.geometry.keypoints import Keypoints
from gpucoco.geometry.masks import dense, rle

if TYPE_CHECKING:
    from gpucoco.stages.intake import BatchReader

_NON_FINITE_ADVICE = '. To count such a detection as wrong instead, pass non_finite="false_positive"'

# Each has the field, and what is wrong with it.
FAULTS = {
    "NO_AREA": (
        "areas",
        'is missing, which parity="strict" refuses as pycocotools does. Add it, or use the default parity, which takes '
        f"{Keypoints.area_share} of the box",
    ),
    "NO_POSE_BOX": ("boxes", "must be four numbers, since this pose has no area or no labelled keypoint"),
    "UNKNOWN_IMAGE": (
        "image_ids",
        "is {value!r}, an image that the ground truth does not list. Check that both come from the same split, or "
        "select images with Params(image_ids=...)",
    ),
    "REPEATED_IMAGE": (
        "image_ids",
        'is {value!r}, an image that was already given. Give each image once, or pass duplicates="first"',
    ),
    "BAD_COUNT": ("counts", "is {value!r}; it must be an integer from 0 to the padded length"),
    "UNKNOWN_CATEGORY": (
        "category_ids",
        "is {value!r}, which is not a known category. If the model numbers its classes differently, pass a label_map; "
        'to drop such rows, pass unknown_categories="ignore"',
    ),
    "BAD_SCORE": ("scores", "is {value!r}; it must be a finite number"),
    "BAD_AREA": ("areas", "is {value!r}; it must be a finite number"),
    "BAD_BOX": ("boxes", "is missing or not finite ({value!r}); it must be four finite numbers with a finite area"),
    "NEGATIVE_BOX": (
        "boxes",
        "is {value!r}, which has a negative size. Check the box_format, or score it as pycocotools does with "
        'parity="strict"',
    ),
    "BAD_KEYPOINTS": (
        "keypoints",
        "must be three finite numbers (x, y, visibility) for each sigma. For a skeleton other than COCO's 17 "
        "points, pass sigmas, one per keypoint",
    ),
    "BAD_CORNERS": ("corners", "is missing or not finite; it must be x and y of four corners, each within 1e100"),
    "BAD_ROTATED_BOX": ("rotated_boxes", "is {value!r}; it must be finite, within 1e100, and its angle within 1e6"),
    "NEGATIVE_ROTATED_BOX": ("rotated_boxes", "is {value!r}; its width and height must not be negative"),
    "BAD_RLE_TEXT": ("masks", rle.BAD_TEXT),
    "BAD_RLE_SUM": ("masks", rle.BAD_SUM),
    **{fault: ("masks", problem) for fault, problem in dense.PIXEL_FAULTS.items()},
}

# A record's box or area may have been computed from its other fields, and NaN fills in for what it lacks. Quoting
# either would show numbers that are not in the file.
RECORD_PROBLEMS = {
    "BAD_BOX": "is missing or malformed; it must be four finite numbers with a finite area",
    "BAD_AREA": "is infinite or not a number; it must be finite, whether it is given or comes from the geometry",
}


def raise_fault(reader: BatchReader, first_fault: int, first_non_finite: int) -> NoReturn:
    """Raises the earlier of the faults in two words of a status."""
    is_non_finite = first_non_finite > first_fault
    advice = _NON_FINITE_ADVICE if is_non_finite and not reader.is_ground_truth else ""
    raise describe_fault(reader, *decode_fault(max(first_fault, first_non_finite)), advice)


def describe_fault(reader: BatchReader, name: str, record: int, advice: str = "") -> InvalidAnnotation:
    batch = reader.batch
    field, problem = FAULTS[name]
    if batch.source:
        problem = RECORD_PROBLEMS.get(name, problem)
    of_slot = field in ("image_ids", "counts")
    where = f"image {record} of the batch" if of_slot and reader.per_image else reader.describe_row(record)
    if reader.is_detached:  # The caller may have overwritten the value by now, so it is not quoted.
        problem = re.sub(r"is \{value!r\}(, which |; it )| \(\{value!r\}\)|\{value!r\}, ", "", problem)
    elif "{value" in problem:
        given = getattr(reader, field, getattr(batch, field))
        value = reader.backend.to_host(given, field)[record if of_slot else np.unravel_index(record, reader.shape)]
        value = value.tolist() if hasattr(value, "tolist") else value
        dtype = getattr(given, "dtype", None)
        if field.endswith("_ids") and isinstance(value, float) and abs(value) >= exact_below(dtype):
            problem = f"is {value!r}, but {dtype} cannot hold ids that large exactly. Give them as integers"
        problem = problem.format(value=value)
    return batch.error(f"{where}: {batch.field_name(field)} {problem}{advice}")

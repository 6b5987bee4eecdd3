"""The words for the faults that kernels report, which are the members of `enum Fault` in status.cuh."""

from collections.abc import Callable
from typing import NamedTuple

from gpucoco.errors import box_format_option, option, worded


def non_finite_advice() -> str:
    return f". To count such a detection as wrong instead, pass {option('non_finite', 'false_positive')}"


class Lead(NamedTuple):
    """How a message begins: with the bad value, or without it once the caller's arrays are gone."""

    quoting: str
    plain: str


class Fault(NamedTuple):
    column: str
    problem: str
    lead: Lead = Lead("", "")
    advice: Callable[[], str] = str  # What follows the problem and names an option, which depends on the caller.


_IT = Lead("is {!r}; it ", "")
_IS = Lead("is {!r}, ", "is ")
_WHICH = Lead("is {!r}, which ", "")
_GOOD_BOX = "must be four finite numbers with a finite area"

FAULTS = {
    "NO_AREA": Fault(
        "areas",
        "is missing",
        advice=lambda: (
            f", which {option('parity', 'strict')} refuses as pycocotools does. Add it, or use the default "
            "parity, which takes a share of the box"
        ),
    ),
    "NO_POSE_BOX": Fault("boxes", "must be four numbers, since this pose has no area or no labelled keypoint"),
    "UNKNOWN_IMAGE": Fault(
        "image_ids",
        "an image that the ground truth does not list. Check that both come from the same split",
        _IS,
        lambda: f", or select images with {worded('Params(image_ids=...)', '--image-ids')}",
    ),
    "REPEATED_IMAGE": Fault(
        "image_ids",
        "an image that was already given. Give each image once",
        _IS,
        lambda: f", or pass {option('duplicates', 'first')}",
    ),
    "NO_IMAGE_SIZE": Fault(
        "image_sizes",
        "is missing, and no dataset gives this image a height and a width. A frame and small masks need them",
    ),
    "BAD_IMAGE_SIZE": Fault("image_sizes", "must be a height and a width, in whole pixels", _IT),
    "BAD_COEFFICIENTS": Fault("coefficients", "must be finite numbers"),
    "BAD_PROTOTYPES": Fault("prototypes", "has a number within this record's box that is not finite"),
    "BAD_COUNT": Fault("counts", "must be an integer from 0 to the padded length", _IT),
    "UNKNOWN_CATEGORY": Fault(
        "category_ids",
        "is not a known category",
        _WHICH,
        lambda: (
            f". If the model numbers its classes differently, pass {worded('a label_map', '--label-map')}; "
            f"to drop such rows, pass {option('unknown_categories', 'ignore')}"
        ),
    ),
    "BAD_SCORE": Fault("scores", "must be a finite number", _IT),
    "BAD_AREA": Fault("areas", "must be a finite number", _IT),
    "BAD_BOX": Fault("boxes", _GOOD_BOX, Lead("is missing or not finite ({!r}); it ", "is missing or not finite; it ")),
    "NEGATIVE_BOX": Fault(
        "boxes",
        "has a negative size",
        _WHICH,
        lambda: f". Check the {box_format_option()}, or score it as pycocotools does with {option('parity', 'strict')}",
    ),
    "BAD_KEYPOINTS": Fault(
        "keypoints",
        "must be three finite numbers (x, y, visibility) for each sigma",
        advice=lambda: f". For a skeleton other than COCO's 17 points, pass {option('sigmas')}, one per keypoint",
    ),
    "BAD_CORNERS": Fault("corners", "is missing or not finite; it must be x and y of four corners, each within 1e100"),
    "BAD_ROTATED_BOX": Fault("rotated_boxes", "must be finite, within 1e100, and its angle within 1e6", _IT),
    "NEGATIVE_ROTATED_BOX": Fault("rotated_boxes", "width and height must not be negative", Lead("is {!r}; its ", "")),
    "BAD_RLE_TEXT": Fault(
        "masks",
        "has counts that are not a COCO run-length string. Write them as mask.encode gives them, decoded as ASCII",
    ),
    "BAD_RLE_SUM": Fault(
        "masks", "has run lengths that do not add up to its size, height times width. Encode the mask again"
    ),
    "NAN_PIXEL": Fault(
        "masks", "has a pixel that is NaN, which no mask_threshold can decide. Replace it with a number"
    ),
    "PIXEL_OUT_OF_RANGE": Fault(
        "masks",
        "has a floating-point pixel outside 0 to 1, so it does not hold probabilities. Threshold it first "
        "(masks > 0 for logits), or give Detections or Targets a mask_threshold",
    ),
    "SEVERAL_PIXEL_VALUES": Fault(
        "masks",
        "has integer pixels of several values other than 0, so it is no binary mask. Threshold it first (masks > 127 "
        "for probabilities scaled to 255, masks == id for a map of ids), or give Detections or Targets a "
        "mask_threshold (0 sets every positive pixel)",
    ),
}

# A record's box or area may have been computed from its other fields, and NaN fills in for what it lacks. Quoting
# either would show numbers that are not in the file.
RECORD_FAULTS = FAULTS | {
    "BAD_BOX": Fault("boxes", f"is missing or malformed; it {_GOOD_BOX}"),
    "BAD_AREA": Fault(
        "areas", "is infinite or not a number; it must be finite, whether it is given or comes from the geometry"
    ),
}

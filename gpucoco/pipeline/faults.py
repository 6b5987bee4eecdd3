"""What to tell the user for each member of `enum Fault` in status.cuh: the field, and what is wrong with it."""

from gpucoco.masks import dense, rle

PERSON_SHARE_OF_BOX = 0.53  # This is xtcocotools' area for pose sets that are published without one, such as CrowdPose.

FAULTS = {
    "NO_AREA": (
        "areas",
        'is missing, which parity="strict" refuses as pycocotools does. Add it, or use the default parity, which takes '
        f"{PERSON_SHARE_OF_BOX} of the box",
    ),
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

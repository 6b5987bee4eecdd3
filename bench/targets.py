"""The ratios to reach. These cases are those that run by default, and no other has a target."""

# One or two for each interface and each kind of input.
TARGETS = {
    "evaluate/small": 2,
    "evaluate/coco": 7,
    "evaluate/rfdetr": 8,
    "evaluate/real-detr": 2,
    "stream-16/rfdetr": 2,
    "merge/rfdetr": 2,
    "metric/rfdetr": 4,
    "coco-evaluator/rfdetr": 2,
    "compat/coco": 2,
    "lvis/small": 2,
    "ultralytics/rfdetr": 2,
    "error-types/coco": 2,
    "keypoints/coco": 2,
    "oriented/coco": 2,
    "masks/dense": 2,
    "masks/rle": 2,
    **{f"raw-masks/{form}{size}": 15 for size in ("", "-1080p") for form in ("logits", "box", "prototypes")},
    "raw-masks/logits-noisy": 1,
    "semantic/logits": 8,
    "semantic/uint8": 3,
    "semantic/int64": 1.3,
    "panoptic/arrays": 8,
    "panoptic/png": 1,
    "files/coco": 1,
    "yolo-predictions/coco": 1,
    "formats/voc": 1,
    "command/small": 0.8,
}
ALSO_WITH_CURVES = "evaluate/coco", "evaluate/rfdetr"  # On the CPU, their targets hold with the curves read too.
ON_GPU = {"evaluate/rfdetr": 50, "masks/dense": 30}  # These are for an H100.


def targets_of(case, on_gpu):
    """The ratio to reach to the figures, and that with `precision` and `scores` read. Either may be None."""
    if on_gpu:
        return (TARGETS | ON_GPU).get(case), None
    return TARGETS.get(case), TARGETS[case] if case in ALSO_WITH_CURVES else None

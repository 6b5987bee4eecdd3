"""The benchmarks, each as the rules in which it differs from COCO."""

import math
from dataclasses import replace

import numpy as np

from gpucoco.data.dataset import PosePart
from gpucoco.protocols.protocol import NO_CAP, Figure, Protocol, cap_label

__all__ = ["PROTOCOLS", "Figure", "Protocol", "cap_label"]

_CROWDS = {
    "REUSABLE": ("IS_CROWD",),
    "IOU_OVER_DETECTION": ("IS_CROWD",),
    "IGNORED": ("IS_CROWD", "HAS_IGNORE", "HAS_NO_KEYPOINTS"),
}
_COCO = Protocol(name="coco", treatments=_CROWDS | {"UNCOUNTED": ("HAS_ID_ZERO",)})

_LVIS = Protocol(
    name="lvis",
    caps=(300,),
    cap_scope="image",
    treatments={"IGNORED": ("HAS_IGNORE", "HAS_NO_KEYPOINTS"), "UNCOUNTED": ("HAS_ID_ZERO",)},
    always_honors_ignore=True,
    is_federated=True,
    frequencies=("r", "c", "f"),
    dataset_fields=("ignore", "neg_category_ids", "not_exhaustive_category_ids", "frequency"),
)

# Pascal VOC and Ultralytics score every detection. Even a box of negative size is a false positive.
_EVERY_SIZE = {"area_ranges": {"all": (-math.inf, math.inf)}}
_UNCAPPED = replace(_COCO, defaults=_EVERY_SIZE, caps=(NO_CAP,), earlier_gt_wins=True, precision_epsilon=0.0)

# A difficult GT excuses any number of detections. Converters to COCO's format write it as a crowd.
_DIFFICULT = "HAS_IGNORE", "IS_CROWD", "HAS_NO_KEYPOINTS"
_VOC07 = replace(  # With oriented boxes these are DOTA's rules.
    _UNCAPPED,
    name="voc07",
    defaults=_EVERY_SIZE | {"iou_thresholds": (0.5,), "recall_thresholds": np.linspace(0, 1, 11)},
    treatments={"IGNORED": _DIFFICULT, "REUSABLE": _DIFFICULT},
    always_honors_ignore=True,
    match_rule="nearest",
    counts_last_pixels=True,
    figures="by threshold",
    dataset_fields=("ignore",),
)
_VOC = replace(_VOC07, name="voc", defaults=_EVERY_SIZE | {"iou_thresholds": (0.5,)}, ap_rule="envelope")

_ULTRALYTICS = replace(  # As release 8.4.190 behaves.
    _UNCAPPED,
    name="ultralytics",
    # Its labels leave crowds out. A pose without labelled keypoints is a GT that cannot be found.
    treatments={"IGNORED": ("IS_CROWD", "HAS_IGNORE"), "UNMATCHABLE": ("IS_CROWD", "HAS_NO_KEYPOINTS")},
    ap_rule="trapezoid",
    figures="best f1",
    reads_num_keypoints=False,
    reads_pose_areas=False,
)

# xtcocotools scores the pose benchmarks. Unlike pycocotools, it counts a match with annotation 0.
_POSES = replace(_COCO, treatments=_CROWDS, reads_detected_visibility=True)

_CROWDPOSE_SIGMAS = 0.79, 0.79, 0.72, 0.72, 0.62, 0.62, 1.07, 1.07, 0.87, 0.87, 0.89, 0.89, 0.79, 0.79
_CROWDPOSE = replace(
    _POSES,
    name="crowdpose",
    defaults={"iou_type": "keypoints", "sigmas": tuple(sigma / 10 for sigma in _CROWDPOSE_SIGMAS)},
    crowd_levels={"easy": 0.0, "medium": 0.2, "hard": 0.8},
    reads_pose_areas=False,
)

_BODY_PARTS = {
    "body": PosePart("keypoints", range(17)),
    "foot": PosePart("foot_kpts", range(17, 23)),
    "face": PosePart("face_kpts", range(23, 91)),
    "lefthand": PosePart("lefthand_kpts", range(91, 112)),
    "righthand": PosePart("righthand_kpts", range(112, 133)),
}

# COCO-WholeBody's published sigmas, in thousandths.
_BODY = "26 25 25 35 35 79 79 72 72 62 62 107 107 87 87 89 89"
_FEET = "68 66 66 92 94 94"
_FACE = (
    "42 43 44 43 40 35 31 25 20 23 29 32 37 38 43 41 45 13 12 11 11 12 12 11 11 13 15 9 7 7 7 12 9 8 16 10 17 11 9 11 "
    "9 7 13 8 11 12 10 34 8 8 9 8 8 7 10 8 9 9 9 7 7 8 11 8 8 8 10 8"
)
_HAND = "29 22 35 37 47 26 25 24 35 18 24 22 26 17 21 21 32 20 19 22 31"
_WHOLE_BODY_SIGMAS = [int(sigma) / 1000 for part in (_BODY, _FEET, _FACE, _HAND, _HAND) for sigma in part.split()]


def _whole_body(name: str, parts: tuple[PosePart, ...], score_field: str | None) -> Protocol:
    sigmas = tuple(_WHOLE_BODY_SIGMAS[joint] for part in parts for joint in part.joints)
    defaults = {"iou_type": "keypoints", "sigmas": sigmas}
    return replace(
        _POSES, name=name, defaults=defaults, reads_num_keypoints=False, pose_parts=parts, score_field=score_field
    )


_WHOLE_BODY = [_whole_body("wholebody", tuple(_BODY_PARTS.values()), "wholebody_score")] + [
    _whole_body(f"wholebody_{name}", (part,), None if name == "body" else f"{name}_score")
    for name, part in _BODY_PARTS.items()
]

PROTOCOLS = {each.name: each for each in (_COCO, _LVIS, _VOC, _VOC07, _ULTRALYTICS, _CROWDPOSE, *_WHOLE_BODY)}

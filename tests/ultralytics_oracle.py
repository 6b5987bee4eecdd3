"""Ultralytics' own validators as an oracle, with everything switched off that would use the network."""

import contextlib
import functools
import io
import os
import tempfile
import types
from pathlib import Path

import numpy as np

FIGURES = ["AP", "AP50", "AP75", "precision", "recall"]


@functools.cache
def package():
    """Raises ImportError without the package. Its settings go to a folder of their own."""
    folder = tempfile.TemporaryDirectory()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=folder.name)
    import torch

    # Importing it changes these for the whole process.
    environment = os.environ.copy()
    functions = {name: getattr(torch, name) for name in ("load", "save")}
    with np.printoptions(), contextlib.redirect_stdout(io.StringIO()):
        from ultralytics import utils

        utils.SETTINGS.update(sync=False)
        from ultralytics.models import yolo
        from ultralytics.utils.metrics import OKS_SIGMA, ap_per_class

        kinds = {
            "bbox": yolo.detect.DetectionValidator,
            "segm": yolo.segment.SegmentationValidator,
            "keypoints": yolo.pose.PoseValidator,
        }
        validators = {
            name: kind(save_dir=Path(folder.name), args={"overlap_mask": False}) for name, kind in kinds.items()
        }
    validators["keypoints"].sigma = OKS_SIGMA
    vars(torch).update(functions)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    return types.SimpleNamespace(validators=validators, ap_per_class=ap_per_class, folder=folder)


def score(images, iou_type="bbox"):
    """The five figures, and the per-class ones, of (predictions, labels) as a validator takes them."""
    validator = package().validators[iou_type]
    key = {"bbox": "tp", "segm": "tp_m", "keypoints": "tp_p"}[iou_type]
    correct = np.concatenate([validator._process_batch(*image)[key] for image in images])
    scores, classes = (np.concatenate([found[name].numpy() for found, _ in images]) for name in ("conf", "cls"))
    labels = np.concatenate([labelled["cls"].numpy() for _, labelled in images])
    _, _, precision, recall, _, ap, *_ = package().ap_per_class(correct, scores, classes, labels)
    by_class = {"ap": ap.mean(axis=1), "ap50": ap[:, 0], "ap75": ap[:, 5], "precision": precision, "recall": recall}
    return [values.mean() for values in by_class.values()], by_class

"""The shares of the evaluator's time and of the whole validation that gpucoco saves, for docs/frameworks.md.

    build/frameworks/NAME/bin/python -m bench.validation_share NAME

It runs the cases `in-NAME/*`, which replay a model's outputs, and times their post-processing apart. The forward pass
of a usual model, with random weights, is timed once and added to both sides: two whole validations would differ more
by chance than by their evaluators. Loading the images and the loss are left out. All is CPU time on one thread.
"""

import argparse
import contextlib
import functools
import os
import pkgutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from bench.cases import trainers
from bench.harness import Setting, measured
from bench.stock_share import Clock


def rf_detr(name):
    from rfdetr import config
    from rfdetr.training import RFDETRModelModule

    settings = getattr(config, f"{name}Config")(pretrain_weights=None, device="cpu")
    training = config.TrainConfig(dataset_dir=".", output_dir=".")
    model = RFDETRModelModule(settings, training, load_encoder_weights=False).model
    return model, (settings.resolution, settings.resolution)


def detr():
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone)), (480, 640)


def mask2former():
    import transformers

    backbone = transformers.SwinConfig(out_features=[f"stage{n}" for n in range(1, 5)])
    settings = transformers.Mask2FormerConfig(backbone_config=backbone)
    return transformers.Mask2FormerForUniversalSegmentation(settings), (384, 384)


def r_cnn(name):
    """torchvision's needs no compiled operators of the framework. It ends with its own post-processing."""
    import torchvision

    return torchvision.models.get_model(name, weights_backbone=None, box_score_thresh=0), (480, 640)


class Validation(NamedTuple):
    images: int
    model: Callable  # It makes the model, and gives the size of its input too.
    post_processing: str | None = None  # the function that the case calls for it, as "module:Class.method"


_RF_DETR = "rfdetr.models.postprocess:PostProcess.forward"
_R_CNNS = {"boxes": "fasterrcnn_resnet50_fpn", "masks": "maskrcnn_resnet50_fpn", "lvis": "fasterrcnn_resnet50_fpn"}
VALIDATIONS = {
    "rfdetr/boxes": Validation(trainers.BOXES.images, functools.partial(rf_detr, "RFDETRNano"), _RF_DETR),
    "rfdetr/masks": Validation(trainers.RAW_MASKS.images, functools.partial(rf_detr, "RFDETRSegMedium"), _RF_DETR),
    "transformers/boxes": Validation(
        trainers.QUERIES.images, detr, "transformers:DetrImageProcessor.post_process_object_detection"
    ),
    "transformers/masks": Validation(
        trainers.RAW_MASKS.images,
        mask2former,
        "transformers:Mask2FormerImageProcessor.post_process_instance_segmentation",
    ),
    **{
        f"{framework}/{name}": Validation(images, functools.partial(r_cnn, _R_CNNS[name]))
        for framework in ("detectron2", "mmdetection")
        for name, (*_, images) in trainers.LOOPS.items()
    },
}


@torch.inference_mode()
def forward_seconds(make_model):
    """For one image, after a first one."""
    model, size = make_model()
    pixels = torch.rand(1, 3, *size)
    model.eval()(pixels)
    clock = Clock()
    clock.timed(model)(pixels)
    return clock.seconds


def seconds_of(run, post_processing, setting):
    """The seconds of the whole job and of its post-processing, and its figures."""
    clock, whole = Clock(), Clock()
    with contextlib.ExitStack() as stack:
        if post_processing:
            path, _, name = post_processing.rpartition(".")
            owner = pkgutil.resolve_name(path)
            stack.enter_context(mock.patch.object(owner, name, clock.timed(getattr(owner, name))))
        seconds, figures = measured(whole.timed(run), setting)
    # A case without post-processing runs the framework's whole loop, and itself counts the evaluator's calls.
    return whole.seconds if post_processing else seconds, clock.seconds, figures


def row(name, setting, repeats):
    """Milliseconds for an image, and the three shares."""
    images, make_model, post_processing = VALIDATIONS[name]
    case = trainers.CASES[f"in-{name}"](setting)
    measured(case.ours, setting)  # The first run loads the kernels.
    runs = [
        [seconds_of(run, post_processing, setting) for run in (case.peers["stock"], case.ours)] for _ in range(repeats)
    ]
    case.agreement.check("stock", runs[0][1][2], runs[0][0][2])
    (stock, stock_post), (ours, our_post) = (
        [statistics.median(turn[side][part] for turn in runs) / images for part in (0, 1)] for side in (0, 1)
    )
    model = forward_seconds(make_model)
    shares = 1 - (ours - our_post) / (stock - stock_post), 1 - ours / stock, (stock - ours) / (model + stock)
    times = model, stock_post, stock - stock_post, our_post, ours - our_post
    return " | ".join([name, *(f"{1e3 * each:.2f}" for each in times), *(f"{each:.2%}" for each in shares)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", metavar="NAME", help=f"the start of any of {', '.join(VALIDATIONS)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not (names := [name for name in VALIDATIONS if name.startswith(arguments.prefix)]):
        parser.error(f"no such case: {arguments.prefix}")
    os.environ["GPUCOCO_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print("ms for an image: model | stock post-processing | stock evaluator | our post-processing | our evaluator")
    print("then the share saved of: the evaluator | all from the model's output to the figure | the whole validation")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(time, "perf_counter", time.process_time):
        for name in names:
            print(row(name, Setting("cpu", (), 0, Path(folder)), arguments.repeats), flush=True)


if __name__ == "__main__":
    main()

"""The training frameworks' own evaluation against ours, from a batch of outputs to the logged figures.

Run each with the Python that tests/frameworks/run.py makes for it, such as build/frameworks/rfdetr/bin/python.
"""

import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

from bench.agreement import Agreement, summed
from bench.harness import Case, Unavailable
from gpucoco.synthetic import Shape
from tests import ultralytics_oracle

BATCH = 16
BOXES = Shape(5_000, 80, 7.3, 300)
POSES = Shape(2_000, 1, 3.0, 100)
MASKS = Shape(96, 80, 7.3, 100)
QUERIES = Shape(1_000, 80, 7.3, 100)
LOGGED = Agreement("Every logged figure")


def in_batches(images):
    return [images[start : start + BATCH] for start in range(0, len(images), BATCH)]


def on_device(setting, **columns):
    return {key: column.to(setting.device) for key, column in columns.items()}


def share_gone(ours, stock, agreement, with_masks=False):
    """The targets are that 90% of the stock time is gone for boxes, and 75% for masks."""
    return Case(
        ours,
        {"stock": stock},
        target=4 if with_masks else 10,
        agreement=agreement,
        notes=lambda seconds: {"gone": f"{1 - seconds['gpucoco'] / seconds['stock']:.1%}"},
    )


def rfdetr(with_masks, setting):
    """The callback's hooks, with its default backend. Masks have the size of the image."""
    import torch
    from rfdetr.training.callbacks import COCOEvalCallback

    from gpucoco.integrations import rfdetr
    from tests.frameworks import replayed

    images = []
    for pred, target in zip(*replayed.images(MASKS if with_masks else BOXES, setting.seed), strict=True):
        result = pred | {"boxes": pred["boxes"] * replayed.SIZE}
        truth = target | {"boxes": replayed.centred(target["boxes"]), "orig_size": torch.tensor([480, 640])}
        if with_masks:
            result["masks"] = replayed.masks(pred["boxes"], 480, 640)[:, None]
            truth["masks"] = replayed.masks(target["boxes"], 480, 640)
        images.append((on_device(setting, **result), on_device(setting, **truth)))

    def run(kind):
        trainer = SimpleNamespace(callback_metrics={}, callbacks=[], is_global_zero=False)
        module = mock.Mock()
        callback = kind(segmentation=with_masks, log_per_class_metrics=False, in_notebook=False)
        callback.setup(trainer, module, "validate")
        callback.on_validation_epoch_start(trainer, module)
        for position, batch in enumerate(in_batches(images)):
            results, targets = map(list, zip(*batch, strict=True))
            callback.on_validation_batch_end(trainer, module, {"results": results, "targets": targets}, None, position)
        callback.on_validation_epoch_end(trainer, module)
        return list(map(float, trainer.callback_metrics.values()))

    return share_gone(lambda: run(rfdetr.COCOEvalCallback), lambda: run(COCOEvalCallback), LOGGED, with_masks)


def transformers(setting):
    """Both sides include the image processor's post-processing. The stock one is torchmetrics on pycocotools."""
    from gpucoco.integrations import transformers
    from gpucoco.torch import MeanAveragePrecision
    from tests.frameworks.transformers import loop

    logits, boxes, labels = loop.scene(QUERIES)
    labels = [on_device(setting, **image) for image in labels]
    batches = list(zip(*map(in_batches, (logits.to(setting.device), boxes.to(setting.device), labels)), strict=True))
    names = dict(enumerate(map(str, range(80))))

    def ours():
        trainer = SimpleNamespace(processing_class=loop.PROCESSOR, threshold=0.0)
        metric = MeanAveragePrecision(class_metrics=True)
        for step, (*outputs, own) in enumerate(batches):
            transformers.DetectionTrainer._match(trainer, metric, outputs, own, range(step * BATCH, (step + 1) * BATCH))
        return [value for _, value in sorted(transformers._figures(metric.compute(), names).items())]

    return share_gone(ours, lambda: [value for _, value in sorted(loop.stock_metrics(batches, names).items())], LOGGED)


def ultralytics(task, setting):
    """The validator's hooks as in an epoch of training: images of 640 by 480, masks a quarter of that, and no plots."""
    import torch

    ultralytics_oracle.package()  # This imports it with its use of the network switched off.
    from tests.frameworks import replayed
    from tests.frameworks.ultralytics import loop

    shape = {"detect": BOXES, "segment": Shape(96, 80, 7.3, 300), "pose": POSES}[task]

    def as_batch(images):
        preds = []
        for _, pred, _ in images:
            own = {"bboxes": pred["boxes"] * replayed.SIZE, "conf": pred["scores"], "cls": pred["labels"].float()}
            if task == "segment":
                own["masks"] = replayed.masks(pred["boxes"], 120, 160).byte()
            if task == "pose":
                own["keypoints"] = torch.nn.functional.pad(loop.keypoints(own["bboxes"], 17), (0, 1), value=1)
            preds.append(on_device(setting, **own))
        boxes, labels = (torch.cat([target[key] for *_, target in images]) for key in ("boxes", "labels"))
        counts = torch.tensor([len(target["labels"]) for *_, target in images])
        batch = {"bboxes": replayed.centred(boxes), "cls": labels.float()[:, None], "img": torch.empty(0, 3, 480, 640)}
        batch["batch_idx"] = torch.repeat_interleave(counts).float()
        if task == "segment":
            batch["masks"] = replayed.masks(boxes, 120, 160).float()
        if task == "pose":
            batch["keypoints"] = torch.nn.functional.pad(loop.keypoints(boxes, 17), (0, 1), value=2)
        unused = dict.fromkeys(["ori_shape", "ratio_pad"], [None] * BATCH)
        return preds, on_device(setting, **batch) | unused | {"im_file": [f"{id}.jpg" for id, *_ in images]}

    images = zip(range(shape.images), *replayed.images(shape, setting.seed), strict=True)
    batches = list(map(as_batch, in_batches(list(images))))

    def run(kind):
        validator = kind(save_dir=setting.folder, args={"plots": False, "overlap_mask": False})
        validator.data = {"kpt_shape": [17, 3]}
        validator.device = torch.device(setting.device)
        validator.init_metrics(SimpleNamespace(names=dict(enumerate(map(str, range(shape.categories))))))
        for preds, batch in batches:
            validator.update_metrics(preds, batch)
        validator.gather_stats()
        return list(validator.get_stats().values())

    stock, ours = loop.classes(task, "Validator")
    agreement = Agreement("The validator's figures", 1e-5, why="It leaves equal scores in no particular order.")
    return share_gone(lambda: run(ours), lambda: run(stock), agreement, task == "segment")


def whole_loop(framework, protocol, with_masks, images, setting):
    from bench import stock_share

    jobs = stock_share.jobs(framework, protocol, with_masks, images, setting.seed)
    return share_gone(*jobs, summed("The logged APs"), with_masks)


def if_installed(framework, build, setting):
    if not importlib.util.find_spec(PACKAGES.get(framework, framework)):
        raise Unavailable(f"{framework} is not installed; docs/frameworks.md says how to make its environment")
    return build(setting)


PACKAGES = {"mmdetection": "mmdet"}
LOOPS = {"boxes": ("COCO", False, 1_000), "masks": ("COCO", True, 100), "lvis": ("LVIS", False, 250)}
_ALL = {
    "rfdetr/boxes": functools.partial(rfdetr, False),
    "rfdetr/masks": functools.partial(rfdetr, True),
    "transformers/boxes": transformers,
    **{f"ultralytics/{task}": functools.partial(ultralytics, task) for task in ("detect", "segment", "pose")},
    **{
        f"{framework}/{name}": functools.partial(whole_loop, framework, *options)
        for framework in ("detectron2", "mmdetection")
        for name, options in LOOPS.items()
    },
}
CASES = {f"in-{name}": functools.partial(if_installed, name.partition("/")[0], build) for name, build in _ALL.items()}

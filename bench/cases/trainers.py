"""The training frameworks' own evaluation against ours, from a batch of outputs to the logged figures.

Run each with the Python that tests/frameworks/run.py makes for it, such as build/frameworks/rfdetr/bin/python.
"""

import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

from bench.agreement import Agreement, summed
from bench.harness import Case, SelfTimed, Unavailable, timed
from gpucoco.synthetic import Shape
from tests import ultralytics_oracle

BATCH = 16
BOXES = Shape(5_000, 80, 7.3, 300)
POSES = Shape(2_000, 1, 3.0, 100)
RAW_MASKS = Shape(32, 80, 7.3, 100)
QUERIES = Shape(1_000, 80, 7.3, 100)
LOGGED = Agreement("Every logged figure")


def in_batches(images):
    return [images[start : start + BATCH] for start in range(0, len(images), BATCH)]


def on_device(setting, **columns):
    return {key: column.to(setting.device) for key, column in columns.items()}


def share_gone(ours, stock, agreement):
    return Case(
        ours,
        {"stock": stock},
        agreement=agreement,
        notes=lambda seconds: {"gone": f"{1 - seconds['gpucoco'] / seconds['stock']:.1%}"},
    )


def rfdetr(with_masks, setting):
    """The callback's hooks, with its default backend. The model's masks are 108 by 108.

    The post-processor counts only with masks: for boxes both sides run the same.
    """
    import torch
    from rfdetr.models.postprocess import PostProcess
    from rfdetr.training.callbacks import COCOEvalCallback

    from gpucoco.integrations import rfdetr
    from tests.frameworks import replayed
    from tests.frameworks.rfdetr import loop

    shape = RAW_MASKS if with_masks else BOXES
    batches = []
    for preds, target in zip(*map(in_batches, replayed.images(shape, setting.seed)), strict=True):
        truths = []
        for own in target:
            truth = own | {"boxes": replayed.centred(own["boxes"]), "orig_size": torch.tensor([480, 640])}
            truth["iscrowd"] = torch.zeros_like(own["labels"])  # Its loader leaves crowds out of the targets.
            if with_masks:
                truth["masks"] = replayed.masks(own["boxes"], 432, 432)
            truths.append(on_device(setting, **truth))
        outputs = loop.as_outputs(preds, shape.categories, (108, 108) if with_masks else None)
        batches.append((on_device(setting, **outputs), truths))

    def validate(kind, post_seconds):
        trainer = SimpleNamespace(callback_metrics={}, callbacks=[], is_global_zero=False, datamodule=None)
        module = mock.Mock(postprocess=PostProcess(shape.detections_per_image))
        callback = kind(segmentation=with_masks, log_per_class_metrics=False, in_notebook=False)
        callback.setup(trainer, module, "validate")
        callback.on_validation_start(trainer, module)
        callback.on_validation_epoch_start(trainer, module)
        for position, (outputs, targets) in enumerate(batches):
            sizes = torch.stack([each["orig_size"] for each in targets])
            seconds, results = timed(functools.partial(module.postprocess, outputs, sizes), setting)
            post_seconds.append(seconds)
            callback.on_validation_batch_end(trainer, module, {"results": results, "targets": targets}, None, position)
        callback.on_validation_epoch_end(trainer, module)
        return list(map(float, trainer.callback_metrics.values()))

    def run(kind):
        post_seconds = []
        seconds, figures = timed(lambda: validate(kind, post_seconds), setting)
        return SelfTimed(seconds if with_masks else seconds - sum(post_seconds), figures)

    return share_gone(lambda: run(rfdetr.COCOEvalCallback), lambda: run(COCOEvalCallback), LOGGED)


def transformers(with_masks, setting):
    """Both sides include the post-processing. The stock one is the image processor, and torchmetrics on pycocotools."""
    from gpucoco.integrations import transformers
    from tests.frameworks.transformers import loop

    names = dict(enumerate(map(str, range(80))))
    if with_masks:
        *outputs, labels = loop.mask_scene(RAW_MASKS, (96, 96), (480, 640))
        read = functools.partial(transformers._mask_batch, "Mask2Former", 0.0)
        stock = functools.partial(loop.stock_mask_metrics, "Mask2Former")
    else:
        *outputs, labels = loop.scene(QUERIES)
        read, stock = functools.partial(transformers._box_batch, loop.PROCESSOR, 0.0), loop.stock_metrics
    columns = [*(each.to(setting.device) for each in outputs), [on_device(setting, **image) for image in labels]]
    batches = list(zip(*map(in_batches, columns), strict=True))

    def ours():
        metric = transformers._Metric(iou_type="segm" if with_masks else "bbox", class_metrics=True, checks="deferred")
        for batch in batches:
            metric.update(*read(batch[:2], batch[2]))
        return [value for _, value in sorted(transformers._figures(metric.compute(), names).items())]

    return share_gone(ours, lambda: [value for _, value in sorted(stock(batches, names).items())], LOGGED)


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
    return share_gone(lambda: run(ours), lambda: run(stock), agreement)


def whole_loop(framework, protocol, with_masks, images, setting):
    from bench import stock_share

    jobs = stock_share.jobs(framework, protocol, with_masks, images, setting.seed)
    return share_gone(*jobs, summed("The logged APs"))


def if_installed(framework, build, setting):
    if not importlib.util.find_spec(PACKAGES.get(framework, framework)):
        raise Unavailable(f"{framework} is not installed; docs/frameworks.md says how to make its environment")
    return build(setting)


PACKAGES = {"mmdetection": "mmdet"}
LOOPS = {"boxes": ("COCO", False, 1_000), "masks": ("COCO", True, 100), "lvis": ("LVIS", False, 250)}
_ALL = {
    "rfdetr/boxes": functools.partial(rfdetr, False),
    "rfdetr/masks": functools.partial(rfdetr, True),
    "transformers/boxes": functools.partial(transformers, False),
    "transformers/masks": functools.partial(transformers, True),
    **{f"ultralytics/{task}": functools.partial(ultralytics, task) for task in ("detect", "segment", "pose")},
    **{
        f"{framework}/{name}": functools.partial(whole_loop, framework, *options)
        for framework in ("detectron2", "mmdetection")
        for name, options in LOOPS.items()
    },
}
CASES = {f"in-{name}": functools.partial(if_installed, name.partition("/")[0], build) for name, build in _ALL.items()}

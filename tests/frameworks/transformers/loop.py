"""A tiny DETR with replayed outputs in transformers' `Trainer`. As a script it is one rank of a comparison."""

import sys
from types import SimpleNamespace

import torch
import transformers
from torchmetrics.detection import MeanAveragePrecision
from transformers.image_transforms import center_to_corners_format

from gpucoco.integrations.transformers import DetectionTrainer
from gpucoco.synthetic import Shape
from tests.frameworks import replayed

SEGMENT = {"labels": "label_id", "scores": "score"}
MASK_OUTPUTS = {
    **dict.fromkeys(["Mask2Former", "MaskFormer"], ("class_queries_logits", "masks_queries_logits")),
    "RfDetr": ("logits", "pred_masks"),
}
OWN_BACKBONE = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}  # for release 5.0
PROCESSOR = transformers.DetrImageProcessor()


def scene(shape):
    """Logits [I, D, K + 1], boxes [I, D, 4], and each image's labels as the image processor gives them."""
    preds, target = replayed.images(shape)
    scores, classes = (torch.stack([pred[key] for pred in preds]) for key in ("scores", "labels"))
    logits = torch.nn.functional.one_hot(classes, shape.categories + 1) * (1 + 4 * scores[..., None])
    labels = [
        {"class_labels": own["labels"], "boxes": replayed.centred(own["boxes"]), "orig_size": torch.tensor([480, 640])}
        | {"image_id": torch.tensor([900 - 7 * position])}
        for position, own in enumerate(target)
    ]
    return logits, torch.stack([replayed.centred(pred["boxes"]) for pred in preds]), labels


LOGITS, BOXES, LABELS = scene(Shape(21, 4, 5.0, 20, score_decimals=1))
NAMES = {label: f"class {label}" for label in range(4)}


def stock_metrics(batches, names=NAMES, threshold=0.0):
    """The figures by torchmetrics, as the library's example reports them, from batches of logits, boxes and labels."""
    metric = MeanAveragePrecision(class_metrics=True, sync_on_compute=False)
    for logits, boxes, labels in batches:
        sizes = torch.stack([torch.as_tensor(image["orig_size"]) for image in labels])
        outputs = SimpleNamespace(logits=torch.as_tensor(logits), pred_boxes=torch.as_tensor(boxes))
        target = [
            {
                "boxes": center_to_corners_format(torch.as_tensor(image["boxes"])) * size[[1, 0, 1, 0]],
                "labels": torch.as_tensor(image["class_labels"]),
            }
            for image, size in zip(labels, sizes, strict=True)
        ]
        metric.update(PROCESSOR.post_process_object_detection(outputs, threshold, sizes), target)
    return as_logged(metric.compute(), names)


def mask_scene(shape, mask_size, image_size):
    """Class logits [I, Q, K + 1], mask logits [I, Q, h, w], and each image's labels, with its masks."""
    preds, target = replayed.images(shape)
    logits = torch.stack([replayed.mask_logits(pred["boxes"], *mask_size) for pred in preds])
    classes, _, labels = scene(shape)
    for image, own in zip(labels, target, strict=True):
        image["masks"] = replayed.masks(own["boxes"], *image_size).float()
    return classes, logits, labels


def stock_mask_metrics(family, batches, names=NAMES):
    """As the library's example for instance segmentation takes them."""
    metric = MeanAveragePrecision(iou_type="segm", class_metrics=True, sync_on_compute=False)
    process = getattr(transformers, f"{family}ImageProcessor")().post_process_instance_segmentation
    for logits, mask_logits, labels in batches:
        outputs = SimpleNamespace(**dict(zip(MASK_OUTPUTS[family], (logits, mask_logits), strict=True)))
        sizes = [image["masks"].shape[-2:] for image in labels]
        results = process(outputs, 0.0, target_sizes=sizes, return_binary_maps=True)
        preds = [
            {"masks": result["segmentation"].bool()}
            | {key: torch.tensor([each[name] for each in result["segments_info"]]) for key, name in SEGMENT.items()}
            for result in results
        ]
        metric.update(preds, [{"masks": image["masks"].bool(), "labels": image["class_labels"]} for image in labels])
    return as_logged(metric.compute(), names)


def as_logged(result, names):
    figures = {key: value for key, value in result.items() if value.ndim == 0}
    for kind in ("map", "mar_100"):
        pairs = zip(result["classes"].tolist(), result[f"{kind}_per_class"], strict=True)
        figures |= {f"{kind}_{names[label]}": value for label, value in pairs}
    return {key: round(value.item(), 4) for key, value in figures.items()}


def trainer(kind, folder, images, compute_metrics=None, **options):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, num_queries=20, id2label=NAMES, **sizes, **OWN_BACKBONE)
    )

    def replay(module, args, kwargs, outputs):
        positions = kwargs["pixel_values"][:, 0, 0, 0].long()
        outputs.logits = LOGITS[positions]
        outputs.pred_boxes = BOXES[positions]

    def collate(positions):
        pixels = torch.tensor(positions, dtype=torch.float32)[:, None, None, None].repeat(1, 3, 16, 16)
        return {"pixel_values": pixels, "labels": [LABELS[position] for position in positions]}

    model.register_forward_hook(replay, with_kwargs=True)
    options |= {"use_cpu": True, "report_to": "none", "remove_unused_columns": False, "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments(folder, eval_do_concat_batches=False, **options)
    return kind(
        model,
        arguments,
        collate,
        train_dataset=images,
        eval_dataset=images,
        processing_class=PROCESSOR,
        compute_metrics=compute_metrics,
    )


def small_rf_detr():
    layers = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "out_indices": [1]}
    backbone = transformers.RfDetrDinov2Config(image_size=64, patch_size=8, num_windows=1, **layers)
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 8, "num_queries": 20, "group_detr": 1}
    return transformers.RfDetrConfig(backbone_config=backbone, id2label=NAMES, **sizes)


def mask_trainer(family, folder, scene):
    """A tiny model of the family, which replays a `mask_scene`."""
    stages = {"hidden_sizes": [32] * 4, "depths": [1] * 4, "out_features": [f"stage{n}" for n in range(1, 5)]}
    options = {"backbone_config": transformers.ResNetConfig(embedding_size=8, **stages), "id2label": NAMES}
    if family == "Mask2Former":
        sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
        sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 20, "train_num_points": 16}
        model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(**options, **sizes))
    elif family == "RfDetr":
        model = transformers.RfDetrForInstanceSegmentation(small_rf_detr())
    else:
        decoder = transformers.DetrConfig(
            backbone_config=options["backbone_config"], decoder_layers=1, d_model=32, **OWN_BACKBONE
        )
        sizes = {"fpn_feature_size": 32, "mask_feature_size": 32, "decoder_config": decoder}
        model = transformers.MaskFormerForInstanceSegmentation(transformers.MaskFormerConfig(**options, **sizes))

    def replay(module, args, kwargs, outputs):
        positions = kwargs["pixel_values"][:, 0, 0, 0].long()
        for name, replayed_output in zip(MASK_OUTPUTS[family], scene, strict=False):
            outputs[name] = replayed_output[positions]

    def collate(positions):
        pixels = torch.tensor(positions, dtype=torch.float32)[:, None, None, None].repeat(1, 3, 64, 64)
        labels = [scene[2][position] for position in positions]
        if family == "RfDetr":
            return {"pixel_values": pixels, "labels": labels}
        masks, classes = ([image[key] for image in labels] for key in ("masks", "class_labels"))
        return {"pixel_values": pixels, "mask_labels": masks, "class_labels": classes}

    model.register_forward_hook(replay, with_kwargs=True)
    options = {"use_cpu": True, "report_to": "none", "remove_unused_columns": False, "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments(folder, **options)
    return DetectionTrainer(model, arguments, collate, eval_dataset=list(range(len(scene[0]))))


def figures(logged):
    return {key.removeprefix("eval_"): value for key, value in logged.items() if key.startswith("eval_ma")}


def compare_at_each_length(ours):
    for count in (
        21,
        18,
        16,
        3,
    ):  # Of two ranks, the second has padding, both have, neither has, and one has only that.
        expected = stock_metrics([(LOGITS[:count], BOXES[:count], LABELS[:count])])
        assert figures(ours.evaluate(list(range(count)))) == expected


if __name__ == "__main__":
    rank = trainer(DetectionTrainer, sys.argv[1], None, ddp_backend="gloo")
    assert rank.accelerator.num_processes == 2
    compare_at_each_length(rank)

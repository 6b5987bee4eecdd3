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

PROCESSOR = transformers.DetrImageProcessor()


def scene(shape):
    """Logits [I, D, K + 1], boxes [I, D, 4], and each image's labels as the image processor gives them."""
    preds, target = replayed.images(shape)
    scores, classes = (torch.stack([pred[key] for pred in preds]) for key in ("scores", "labels"))
    logits = torch.nn.functional.one_hot(classes, shape.categories + 1) * (1 + 4 * scores[..., None])
    labels = [
        {"class_labels": own["labels"], "boxes": replayed.centred(own["boxes"]), "orig_size": torch.tensor([480, 640])}
        for own in target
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
    result = metric.compute()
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
        transformers.DetrConfig(backbone_config=backbone, num_queries=20, id2label=NAMES, **sizes)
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

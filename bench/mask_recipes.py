"""How far mask AP moves between a framework's own post-processing and gpucoco's single resize.

    python -m bench.mask_recipes FRAMEWORK instances.json

Run it where the framework is installed. bench/README.md gives the method, and docs/iou-types.md the figures.
"""

from __future__ import annotations

import argparse
import collections
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from torch.nn import functional

import gpucoco
from gpucoco import Frame

STRIDE = 4  # input pixels for each logit
CLASSES = 91


class Image(NamedTuple):
    """One detection for each object, at the image's size."""

    masks: torch.Tensor  # [N, H, W]
    boxes: torch.Tensor  # [N, 4] xyxy
    labels: torch.Tensor
    scores: torch.Tensor

    @property
    def size(self) -> tuple[int, int]:
        return self.masks.shape[1], self.masks.shape[2]

    def logits(self, input_size: tuple[int, int], rectangle: tuple[int, int, int, int]) -> torch.Tensor:
        """From -6 to 6 by how much of each cell the mask covers, with noise of deviation 1."""
        x, y, width, height = rectangle
        canvas = torch.zeros(len(self.masks), *input_size)
        canvas[:, y : y + height, x : x + width] = resized(self.masks, (height, width))
        covered = functional.avg_pool2d(canvas, STRIDE)
        return 12 * covered - 6 + torch.randn_like(covered)

    def class_logits(self) -> torch.Tensor:
        """Their softmax has each score at its label, and the rest at the last class, which is the background."""
        probabilities = functional.one_hot(self.labels, CLASSES + 1) * self.scores[:, None]
        probabilities[:, -1] = 1 - self.scores
        return probabilities.log()


Columns = Iterator[tuple[str, dict[str, Any]]]  # a name, and what its `Detections` take besides the image's own


def resized(masks: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return functional.interpolate(masks[None].float(), size, mode="bilinear")[0]


def transformers(image: Image) -> Columns:
    from transformers import Mask2FormerImageProcessor

    logits = image.logits((384, 384), (0, 0, 384, 384))
    outputs = SimpleNamespace(class_queries_logits=image.class_logits()[None], masks_queries_logits=logits[None])
    (own,) = Mask2FormerImageProcessor().post_process_instance_segmentation(
        outputs, threshold=0, target_sizes=[image.size], return_binary_maps=True
    )
    labels, scores = ([segment[key] for segment in own["segments_info"]] for key in ("label_id", "score"))
    yield "own", {"masks": own["segmentation"] if labels else [], "category_ids": labels, "scores": scores}
    raw = {"masks": logits, "mask_threshold": 0, "rescore_by": "logits", "frame": Frame("stretch", (1, 1))}
    yield "gpucoco, mask_grid", raw | {"mask_grid": (384, 384)}
    yield "gpucoco, no mask_grid", raw


def mmdetection(image: Image) -> Columns:
    from mmcv.image import rescale_size
    from mmdet.models import MaskFormerFusionHead

    width, height = rescale_size(image.size[::-1], (1333, 800))
    padded = -(-height // 32) * 32, -(-width // 32) * 32
    logits = image.logits(padded, (0, 0, width, height))
    config = {"panoptic_on": False, "instance_on": True, "max_per_image": len(logits)}
    sample = SimpleNamespace(metainfo={"img_shape": (height, width), "ori_shape": image.size})
    own = MaskFormerFusionHead(CLASSES, 0, config).predict(
        image.class_logits()[None], resized(logits, padded)[None], [sample], rescale=True
    )[0]["ins_results"]
    yield "own", {"masks": own.masks, "category_ids": own.labels, "scores": own.scores}
    raw = {"masks": logits, "mask_threshold": 0, "rescore_by": "logits"}
    yield "gpucoco, rectangles", raw | {"frame": Frame("pad", padded, [[0, 0, width, height]])}
    yield "gpucoco, no rectangles", raw | {"frame": Frame("pad", padded)}


def rfdetr(image: Image) -> Columns:
    from rfdetr.models.postprocess import PostProcess

    logits = image.logits((432, 432), (0, 0, 432, 432))
    scores = image.class_logits()[:, :-1].exp().logit()
    outputs = {"pred_logits": scores[None], "pred_boxes": image.boxes[None], "pred_masks": logits[None]}
    (own,) = PostProcess(len(logits))(outputs, torch.tensor([image.size]))
    yield "own", {"masks": own["masks"], "category_ids": own["labels"], "scores": own["scores"]}
    yield "gpucoco", {"masks": logits, "mask_threshold": 0, "frame": Frame("stretch", (1, 1))}


def ultralytics(image: Image) -> Columns:
    from ultralytics.utils import ops

    for side in (640, 512):
        size = side, side
        height, width = (round(each * side / max(image.size)) for each in image.size)
        x, y = (side - width) // 2, (side - height) // 2
        prototypes, weights = image.logits(size, (x, y, width, height)), torch.eye(len(image.masks))
        boxes = image.boxes * torch.tensor([width / image.size[1], height / image.size[0]] * 2) + torch.tensor(
            [x, y] * 2
        )
        in_image = ops.scale_boxes(size, boxes.clone(), image.size)
        yield (
            f"{side}: own, retina_masks",
            {"masks": ops.process_mask_native(prototypes, weights, in_image, image.size)},
        )
        in_input = ops.process_mask_native(prototypes, weights, boxes, size)
        yield f"{side}: own, save_json", {"masks": ops.scale_masks(in_input[None], image.size)[0].byte()}
        raw = {"prototypes": prototypes, "coefficients": weights, "boxes": boxes, "box_format": "xyxy"}
        yield f"{side}: gpucoco, rectangles", raw | {"frame": Frame("letterbox", size, [[x, y, width, height]])}
        yield f"{side}: gpucoco, no rectangles", raw | {"frame": Frame("letterbox", size)}


def detected(truth: COCO, image_id: int, rng: np.random.Generator) -> Image | None:
    """Each object that is no crowd, moved by a normal 5% of its width and of its height, with a random score."""
    objects = [each for each in truth.imgToAnns[image_id] if not each["iscrowd"]]
    if not objects:
        return None
    boxes = np.array([each["bbox"] for each in objects])
    shifts = np.rint(rng.normal(0, 0.05, (len(objects), 2)) * boxes[:, 2:]).astype(int)
    masks = [np.roll(truth.annToMask(each), shift, (1, 0)) for each, shift in zip(objects, shifts, strict=True)]
    corners = np.hstack([boxes[:, :2] + shifts, boxes[:, :2] + boxes[:, 2:] + shifts])
    labels = torch.tensor([each["category_id"] for each in objects])
    scores = torch.tensor(rng.uniform(0.1, 0.9, len(objects))).float()
    return Image(torch.tensor(np.stack(masks)), torch.tensor(corners).float(), labels, scores)


def main() -> None:
    recipes: dict[str, Callable[[Image], Columns]] = {
        recipe.__name__: recipe for recipe in (transformers, mmdetection, rfdetr, ultralytics)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=recipes)
    parser.add_argument("instances")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    truth, dataset = COCO(arguments.instances), gpucoco.Dataset.load(arguments.instances)
    params = gpucoco.Params(iou_type="segm", detection_area="mask")
    evaluators: dict[str, Any] = collections.defaultdict(lambda: gpucoco.StreamingEvaluator(dataset, params))
    for image_id in truth.imgs:
        if image := detected(truth, image_id, rng):
            for name, columns in recipes[arguments.framework](image):
                columns = {"category_ids": image.labels, "scores": image.scores} | columns
                counts = [len(columns["scores"])]
                evaluators[name].update(gpucoco.Detections(image_ids=[image_id], counts=counts, **columns))
    for name, evaluator in evaluators.items():
        metrics = evaluator.snapshot().metrics
        print(f"{name:30}", *(f"{key} {100 * metrics[key]:.2f}" for key in ("AP", "AP50", "AP75", "APs", "APm", "APl")))


if __name__ == "__main__":
    main()

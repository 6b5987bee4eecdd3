"""Generated pictures of boxes and ellipses, and a detector small enough to learn them in seconds on a CPU."""

import torch
from torch import nn
from torch.nn import functional

SIZE, STRIDE = 64, 8
CLASSES = ("box", "ellipse")  # labels 1 and 2


class Shapes(torch.utils.data.Dataset):
    """Items are (picture, target), as in torchvision's detection datasets. Each quarter may hold a shape."""

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.items = [self._draw(image_id, generator) for image_id in range(count)]

    @staticmethod
    def _draw(image_id, generator):
        quarters = torch.randperm(4, generator=generator)[: 1 + image_id % 3]
        sides = torch.randint(14, 28, (len(quarters), 2), generator=generator)
        margins = (torch.rand(len(quarters), 2, generator=generator) * (SIZE // 2 - sides)).long()
        corners = torch.stack([quarters % 2, quarters // 2], 1) * (SIZE // 2) + margins
        labels = torch.randint(1, 3, (len(quarters),), generator=generator)
        picture, pixels = 0.2 * torch.rand(SIZE, SIZE, generator=generator), torch.arange(SIZE) + 0.5
        for corner, side, label in zip(corners, sides, labels, strict=True):
            x, y = ((pixels - corner[:, None]) / side[:, None] * 2 - 1).square()
            picture[(torch.maximum(x, y[:, None]) if label == 1 else x + y[:, None]) <= 1] = 1
        boxes = torch.cat([corners, corners + sides], 1).float()
        return picture[None], {"boxes": boxes, "labels": labels, "image_id": image_id}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def annotation_file(self):
        """The ground truth in COCO's format."""
        targets = [target for _, target in self.items]
        objects = [
            {"image_id": target["image_id"], "category_id": label, "bbox": [x, y, right - x, bottom - y]}
            for target in targets
            for (x, y, right, bottom), label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)
        ]
        return {
            "images": [{"id": target["image_id"], "width": SIZE, "height": SIZE} for target in targets],
            "categories": [{"id": id, "name": name} for id, name in enumerate(CLASSES, 1)],
            "annotations": [annotation | {"id": id} for id, annotation in enumerate(objects, 1)],
        }


def collate(items):
    pictures, targets = zip(*items, strict=True)
    return torch.stack(pictures), list(targets)


class Detector(nn.Module):
    """Each cell of an 8 x 8 grid predicts the class and the box of a shape whose centre lies in it."""

    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1), (32, 32, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(32, len(CLASSES) + 4, 1))
        steps = (torch.arange(SIZE // STRIDE) + 0.5) * STRIDE
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1))

    def forward(self, pictures):
        """Class logits [B, 64, 2] and xyxy boxes [B, 64, 4]."""
        logits, near, far = self.layers(pictures).flatten(2).transpose(1, 2).split([len(CLASSES), 2, 2], dim=2)
        return logits - 3, torch.cat([self.centres - STRIDE * (1 + near), self.centres + STRIDE * (1 + far)], dim=2)


def loss(outputs, targets):
    logits, boxes = outputs
    wanted_boxes, labels = (torch.cat([t[key] for t in targets]).to(boxes.device) for key in ("boxes", "labels"))
    image = [number for number, target in enumerate(targets) for _ in target["labels"]]
    column, row = ((wanted_boxes[:, :2] + wanted_boxes[:, 2:]) / 2 // STRIDE).long().T
    cell, wanted = row * (SIZE // STRIDE) + column, torch.zeros_like(logits)
    wanted[image, cell, labels - 1] = 1
    classes = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(labels)
    return classes + functional.l1_loss(boxes[image, cell], wanted_boxes) / 2


def detections(outputs):
    """One dict per image, left on the model's device."""
    logits, boxes = outputs
    scores, classes = logits.sigmoid().max(dim=2)
    return [{"boxes": b, "scores": s, "labels": c} for b, s, c in zip(boxes, scores, classes + 1, strict=True)]

"""From a model's own masks to the summary figures, against enlarging them in torch and then giving them densely."""

import functools

import numpy as np

import gpucoco
from bench.agreement import Agreement
from bench.cases.masks import outlines
from bench.harness import Case, Goal, our_peak_bytes
from gpucoco import synthetic
from gpucoco.synthetic import HEIGHT, WIDTH, Shape

PER_IMAGE = 100
NODES = 160  # a quarter of an input of 640 x 640, as in YOLO and Mask2Former
BOX_NODES = 28
CHANNELS = 32
LEAST_PEAK = 32 << 20
ROUNDED = Agreement("The summary figures", 1e-3, why="torch interpolates in float32, which moves a few pixels.")


def wavy_logits(x, y):
    """Positive within the outline that `outlines` draws. `x` and `y` go from 0 to 1 across the box."""
    x, y = x - 0.5, y - 0.5
    return (20 * (0.4 + 0.1 * np.sin(3 * np.arctan2(y, x)) - np.hypot(x, y))).clip(-10).astype(np.float32)


def centres(count):
    return (np.arange(count, dtype=np.float32) + 0.5) / count


def model_output(form, fractions, noise, rng):
    """The columns that hold the masks, for xywh boxes [B, N, 4] in fractions of the image."""
    left, top, width, height = (fractions[..., side, None, None].astype(np.float32) for side in range(4))
    x = centres(BOX_NODES if form == "box" else NODES)
    y = x[:, None]
    if form == "prototypes":  # Smooth waves, of which the first is flat, so that a mask fills most of its box.
        along_x, along_y, phase = rng.uniform(-40, 40, (3, len(fractions), CHANNELS, 1, 1)).astype(np.float32)
        prototypes = np.cos(along_x * x + along_y * y + phase)
        prototypes[:, 0] = 1
        prototypes += noise * rng.standard_normal(prototypes.shape, np.float32)
        coefficients = rng.standard_normal((*fractions.shape[:2], CHANNELS), np.float32)
        coefficients[..., 0] = 3
        return {"prototypes": prototypes, "coefficients": coefficients}
    logits = wavy_logits(x + 0 * left, y) if form == "box" else wavy_logits((x - left) / width, (y - top) / height)
    logits += noise * rng.standard_normal(logits.shape, np.float32)
    return {"masks": 1 / (1 + np.exp(-logits)) if form == "box" else logits}


def enlarged(form, columns, boxes, size):
    """One image's boolean masks, by the quickest of the frameworks' recipes. `boxes` are xyxy."""
    import torch
    from torch.nn.functional import grid_sample, interpolate

    x, y = (torch.arange(size[axis], device=boxes.device) for axis in (1, 0))
    left, top, right, bottom = boxes[:, :, None].unbind(1)
    if form == "box" and boxes.is_cuda:
        across, down = (x + 0.5 - left) / (right - left) * 2 - 1, (y + 0.5 - top) / (bottom - top) * 2 - 1
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), dim=3)
        return grid_sample(columns["masks"][:, None], grid, align_corners=False)[:, 0] > 0.5
    if form == "box":  # On a CPU, detectron2 samples only around each box.
        masks = torch.zeros((len(boxes), *size), dtype=torch.bool)
        for mask, small, (x0, y0, x1, y1) in zip(masks, columns["masks"], boxes.tolist(), strict=True):
            rows, across = slice(max(int(y0) - 1, 0), int(y1) + 2), slice(max(int(x0) - 1, 0), int(x1) + 2)
            grid = (
                ((x[across] + 0.5 - x0) / (x1 - x0) * 2 - 1)[None],
                ((y[rows] + 0.5 - y0) / (y1 - y0) * 2 - 1)[:, None],
            )
            grid = torch.stack(torch.broadcast_tensors(*grid), dim=2)
            mask[rows, across] = grid_sample(small[None, None], grid[None], align_corners=False)[0, 0] > 0.5
        return masks
    logits = (
        columns["masks"] if form == "logits" else torch.tensordot(columns["coefficients"], columns["prototypes"], 1)
    )
    masks = interpolate(logits[None], size, mode="bilinear")[0] > 0
    if form == "prototypes":
        masks &= ((x >= left) & (x < right))[:, None]
        masks &= ((y >= top) & (y < bottom))[:, :, None]
    return masks


def raw(form, size, images, setting, noise=0.0, per_image=PER_IMAGE):
    rng, shape = np.random.default_rng(setting.seed), Shape(images, 80, 7.3, per_image)
    objects, results = synthetic.generate(shape, setting.seed)
    truth = synthetic.as_annotation_file(shape, objects, results)
    scale = np.tile(np.divide(size[::-1], (WIDTH, HEIGHT)), 2)
    for image in truth["images"]:
        image["height"], image["width"] = size
    for annotation, outline in zip(truth["annotations"], outlines(objects["bbox"] * scale, rng), strict=True):
        annotation["segmentation"] = [outline]
    dataset, params = gpucoco.Dataset.load(truth), gpucoco.Params(iou_type="segm", detection_area="mask")
    padded = {name: column.reshape(images, per_image, *column.shape[1:]) for name, column in results.items()}
    boxes = (padded["bbox"] * scale).astype(np.float32)
    boxes[..., 2:] += boxes[..., :2]
    output = model_output(form, padded["bbox"] / np.tile((WIDTH, HEIGHT), 2), noise, rng)
    output, boxes = {name: setting.put(column) for name, column in output.items()}, setting.put(boxes)
    ids, labels, scores = padded["image_id"][:, 0], setting.put(padded["category_id"]), setting.put(padded["score"])
    options = {
        "logits": {"frame": gpucoco.Frame("stretch", (1, 1)), "mask_threshold": 0},
        "box": {"boxes": boxes, "box_format": "xyxy", "mask_extent": "box"},
        "prototypes": {"boxes": boxes, "box_format": "xyxy"},
    }[form]

    def ours():
        batch = gpucoco.Detections(image_ids=ids, category_ids=labels, scores=scores, **output, **options)
        return gpucoco.evaluate(dataset, batch, params, device=setting.device).stats

    def through_torch():
        import torch

        evaluator = gpucoco.StreamingEvaluator(dataset, params, device=setting.device)
        for image in range(images):  # One at a time, since an image's floats alone take up to 830 MB.
            own = {name: torch.from_dlpack(column[image]) for name, column in output.items()}
            masks = enlarged(form, own, torch.from_dlpack(boxes[image]), size)
            one = {"image_ids": ids[image : image + 1], "counts": [per_image]}
            evaluator.update(gpucoco.Detections(**one, category_ids=labels[image], scores=scores[image], masks=masks))
        return evaluator.snapshot().stats

    def notes(_):
        if noise or (peak := our_peak_bytes(ours, setting)) is None:  # Noise has more runs than nodes.
            return {}
        allowed = max(sum(column.nbytes for column in output.values()), LEAST_PEAK)
        return {"peak over the input or 32 MB": Goal(peak / allowed, 1, at_most=True)}

    return Case(ours, {"torch, then dense": through_torch}, ROUNDED, notes)


FORMS = "logits", "box", "prototypes"
CASES = {
    **{f"raw-masks/{form}": functools.partial(raw, form, (480, 640), 8) for form in FORMS},
    **{f"raw-masks/{form}-1080p": functools.partial(raw, form, (1080, 1920), 4) for form in FORMS},
    **{f"raw-masks/{form}-noisy": functools.partial(raw, form, (480, 640), 4, noise=10) for form in FORMS},
}

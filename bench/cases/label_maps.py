"""Semantic and panoptic segmentation of 640 x 480 images, from arrays, from logits and from PNG files."""

import functools
import json

import numpy as np
from PIL import Image

import gpucoco
from bench.agreement import Agreement
from bench.harness import Case
from gpucoco.backend.cpu import thread_count

HEIGHT, WIDTH = 480, 640
CLASSES, THINGS = 133, 80  # as in COCO's panoptic task
BATCH = 16
IGNORED = 255
MEAN = Agreement("mIoU", 1e-12, why="The peers add the classes in another order.")
QUALITY = Agreement("PQ", 1e-12, why="The peers add the IoUs in another order.")


def scenes(setting, images):
    """True and predicted segment ids [B, H, W], 0 for void, and each id's class [B, 25] on either side.

    An image has 24 ellipses over a background, which gives a row about as many runs as COCO's have.
    """
    rng = np.random.default_rng(setting.seed)
    ids = np.ones((2, images, HEIGHT, WIDTH), np.uint8)
    for image in range(images):
        for id in range(24):
            ellipse = np.append(rng.uniform(0, (HEIGHT, WIDTH)), rng.uniform(10, 200 - 7 * id, 2))
            for side, (y, x, tall, wide) in enumerate((ellipse, ellipse + rng.normal(0, 2, 4))):
                rows = np.arange(max(0, int(y - tall)), min(HEIGHT, int(y + tall)))
                reach = wide * np.sqrt(np.maximum(0, 1 - ((rows - y) / tall) ** 2))
                is_inside = abs(np.arange(WIDTH, dtype=np.float32) - np.float32(x)) < np.float32(reach[:, None])
                ids[side, image, rows[:1].sum() : rows[:1].sum() + len(rows)][is_inside] = id + 1 if id != 12 else side
    true_classes = rng.integers(0, CLASSES, (images, 25))
    classes = np.where(rng.random((images, 25)) < 0.85, true_classes, rng.integers(0, CLASSES, (images, 25)))
    return ids[0], ids[1], true_classes, classes


def semantic_maps(setting, images):
    truth, found, true_classes, classes = scenes(setting, images)
    true_classes[:, 0] = IGNORED
    return (
        np.array([*map(np.take, table.astype(np.uint8), ids)])
        for table, ids in ((true_classes, truth), (classes, found))
    )


def batches(setting, *arrays, size=BATCH):
    return [[setting.put(array[first : first + size]) for array in arrays] for first in range(0, len(arrays[0]), size)]


def our_miou(fed):
    evaluator = gpucoco.SemanticEvaluator(CLASSES, ignore_label=IGNORED)
    for predictions, targets in fed:
        evaluator.update(predictions, targets)
    return [evaluator.snapshot().metrics["mIoU"]]


def chosen(setting, **jobs):
    return {peer: job for peer, job in jobs.items() if peer in setting.peers}


def hotcoco_miou(feed):
    from hotcoco.semantic import SemanticEval

    evaluator = SemanticEval(CLASSES, ignore_index=IGNORED)
    feed(evaluator)
    return [evaluator.report()["metrics"]["mIoU"]]


def from_maps(dtype, images, setting):
    targets, predictions = (side.astype(dtype) for side in semantic_maps(setting, images))
    fed = batches(setting, predictions, targets)

    def feed(evaluator):
        for predictions, targets in fed:
            evaluator.update(setting.fetch(targets), setting.fetch(predictions))

    def vernier():
        from vernier import semantic

        found, truth = ([image for batch in side for image in setting.fetch(batch)] for side in zip(*fed, strict=True))
        found, truth = ([image.astype(np.uint8, copy=False) for image in side] for side in (found, truth))
        dataset = semantic.Dataset.from_arrays(dict(enumerate(truth)), CLASSES, IGNORED)
        given = semantic.Predictions.from_arrays(dict(enumerate(found)))
        return [semantic.Evaluator().evaluate(dataset, given, num_threads=thread_count()).miou]

    jobs = chosen(setting, hotcoco=lambda: hotcoco_miou(feed), vernier=vernier)
    return Case(lambda: our_miou(fed), jobs, MEAN)


def from_logits(images, setting):
    """A quarter of the size. The class of a pixel's segment stands out from noise, as a trained model's does."""
    import torch

    targets, predictions = semantic_maps(setting, images)
    small = predictions[:, None, 2::4, 2::4]
    logits = np.random.default_rng(setting.seed).standard_normal((images, CLASSES, *small.shape[2:]), np.float32)
    np.put_along_axis(logits, small.astype(int), np.take_along_axis(logits, small.astype(int), 1) + 8, 1)
    fed = batches(setting, logits, targets, size=2)

    def in_torch(memory_format):
        """Only the resizing and the arg-max are torch's."""
        torch.set_num_threads(thread_count())

        def labels(logits):
            given = torch.from_dlpack(logits).contiguous(memory_format=memory_format)
            return torch.nn.functional.interpolate(given, (HEIGHT, WIDTH), mode="bilinear").max(dim=1).indices

        return our_miou((labels(logits), targets) for logits, targets in fed)

    jobs = {
        "torch": lambda: in_torch(torch.contiguous_format),
        "torch, channels last": lambda: in_torch(torch.channels_last),
    }
    return Case(lambda: our_miou(fed), jobs, Agreement("mIoU", 1e-5, why="torch resizes in float32."))


def write_pngs(folder, images):
    folder.mkdir()
    paths = [folder / f"{number}.png" for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return dict(enumerate(paths))


def semantic_files(images, setting):
    folders = setting.folder / "gt", setting.folder / "dt"
    paths = [*map(write_pngs, folders, semantic_maps(setting, images))]

    def ours():
        summary = gpucoco.evaluate_semantic(*folders, CLASSES, ignore_label=IGNORED, device=setting.device)
        return [summary.metrics["mIoU"]]

    def vernier():
        from vernier.semantic import Evaluator

        options = {"n_classes": CLASSES, "ignore_label": IGNORED, "num_threads": thread_count()}
        return [Evaluator().evaluate_from_pngs(*paths, **options).miou]

    def hotcoco():
        return hotcoco_miou(lambda evaluator: evaluator.update_folders(*map(str, folders)))

    return Case(ours, chosen(setting, hotcoco=hotcoco, vernier=vernier), MEAN)


CATEGORIES = [{"id": label + 1, "isthing": int(label < THINGS), "name": str(label)} for label in range(CLASSES)]


def panoptic_sides(setting, images):
    """The ground truth and the predictions, each as uint32 ids and their segments_info."""
    truth, found, true_classes, classes = scenes(setting, images)
    spread = 654_321  # COCO's ids use all three colours.
    return [
        (
            ids.astype(np.uint32) * np.uint32(spread),
            [
                [
                    {"id": id * spread, "category_id": int(own[id]) + 1, "iscrowd": 0, "area": area}
                    for id, area in enumerate(np.bincount(image.ravel()).tolist())
                    if id and area
                ]
                for image, own in zip(ids, table, strict=True)
            ],
        )
        for ids, table in ((truth, true_classes), (found, classes))
    ]


def panoptic_arrays(images, setting):
    (truth, true_info), (found, info) = panoptic_sides(setting, images)
    fed = batches(setting, found, truth)

    def ours():
        evaluator = gpucoco.PanopticEvaluator(CATEGORIES)
        for first, (predictions, targets) in zip(range(0, images, BATCH), fed, strict=True):
            own = slice(first, first + BATCH)
            evaluator.update(gpucoco.Segments(predictions, info[own]), gpucoco.Segments(targets, true_info[own]))
        return [evaluator.snapshot().metrics["PQ"]]

    # vernier's JSON is made outside its timing.
    texts = [json.dumps(each).encode() for each in (dict(enumerate(true_info)), dict(enumerate(info)), CATEGORIES)]

    def vernier():
        from vernier import panoptic

        found, truth = ([image for batch in side for image in setting.fetch(batch)] for side in zip(*fed, strict=True))
        dataset = panoptic.Dataset.from_arrays(dict(enumerate(truth)), texts[0], texts[2])
        given = panoptic.Predictions.from_arrays(dict(enumerate(found)), texts[1])
        return [panoptic.Evaluator().evaluate(dataset, given, num_threads=thread_count()).pq]

    return Case(ours, chosen(setting, vernier=vernier), QUALITY)


def panoptic_files(images, setting):
    files = []
    for name, (ids, info) in zip(("gt", "dt"), panoptic_sides(setting, images), strict=True):
        paths = write_pngs(setting.folder / name, ids[..., None].view(np.uint8)[..., :3])
        document = {
            "images": [{"id": id, "height": HEIGHT, "width": WIDTH, "file_name": f"{id}.jpg"} for id in paths],
            "annotations": [{"image_id": id, "file_name": paths[id].name, "segments_info": info[id]} for id in paths],
            "categories": CATEGORIES,
        }
        files.append(setting.folder / f"{name}.json")
        files[-1].write_text(json.dumps(document), "utf-8")

    def hotcoco():
        from hotcoco.panoptic import pq_compute

        return [pq_compute(*map(str, files))["All"]["pq"]]

    def ours():
        return [gpucoco.evaluate_panoptic(*files, device=setting.device).metrics["PQ"]]

    return Case(ours, chosen(setting, hotcoco=hotcoco), QUALITY)


CASES = {
    "semantic/uint8": functools.partial(from_maps, np.uint8, 128),
    "semantic/int64": functools.partial(from_maps, np.int64, 64),
    "semantic/logits": functools.partial(from_logits, 4),
    "semantic/png": functools.partial(semantic_files, 128),
    "semantic/small": functools.partial(from_maps, np.uint8, 4),
    "panoptic/arrays": functools.partial(panoptic_arrays, 64),
    "panoptic/png": functools.partial(panoptic_files, 64),
}

"""Masks to the summary figures: a wavy outline in each box of the generator, as polygons in the ground truth."""

import dataclasses
import functools
import importlib
import json
import math
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gpucoco
from bench import peers, real
from bench.harness import Case
from bench.workloads import image_rows
from gpucoco import synthetic
from gpucoco.backend.cpu import thread_count
from gpucoco.compat import mask as codec
from gpucoco.synthetic import HEIGHT, WIDTH, Shape

BATCH_IMAGES = 16
CAPS = [1, 10, 100]


def outlines(boxes, rng):
    angles = np.linspace(0, 2 * np.pi, 28, endpoint=False)
    radii = 0.4 + 0.1 * np.sin(3 * angles) + rng.normal(0, 0.015, (len(boxes), len(angles)))
    points = 0.5 + radii[..., None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return (boxes[:, None, :2] + points * boxes[:, None, 2:]).reshape(len(boxes), -1).round(2).tolist()


@dataclasses.dataclass
class Scene:
    truth: dict
    results: dict  # columns under COCO's field names
    rles: list

    def images(self, size=1):
        return image_rows(self.results["image_id"], size)

    def detections(self, setting):
        """Makes a batch from rows and their masks. Areas come from boxes, the only rule that all peers have."""
        names = {"image_ids": "image_id", "category_ids": "category_id", "scores": "score", "boxes": "bbox"}
        columns = {name: setting.put(self.results[field]) for name, field in names.items()}
        return lambda rows, masks: gpucoco.Detections(
            **{name: column[rows] for name, column in columns.items()}, box_format="xywh", masks=masks
        )

    def peer_inputs(self):
        """Makes a peer's results from all the masks. The rest of them is made here, outside the timing."""
        records = synthetic.as_records(self.results)
        columns = {name: self.results[field].astype(float) for name, field in (("boxes", "bbox"), ("scores", "score"))}
        columns["labels"] = self.results["category_id"]
        arrays = [
            (rows, {"image_id": records[rows.start]["image_id"], **{name: c[rows] for name, c in columns.items()}})
            for rows in self.images()
        ]

        def with_masks(peer, masks):
            if peer == "vernier":
                return [{**image, "rles": masks[rows]} for rows, image in arrays]
            for record, mask in zip(records, masks, strict=True):
                record["segmentation"] = mask
            return records

        return functools.lru_cache(lambda peer: with_masks(peer, self.rles)), with_masks


def scene(shape, seed, size=(HEIGHT, WIDTH)):
    rng, (objects, results) = np.random.default_rng(seed), synthetic.generate(shape, seed)
    truth = synthetic.as_annotation_file(shape, objects, results)
    for image in truth["images"]:
        image["height"], image["width"] = size
    for annotation, outline in zip(truth["annotations"], outlines(objects["bbox"], rng), strict=True):
        annotation["segmentation"] = [outline]
    blocks = np.array_split(results["bbox"], math.ceil(shape.images / 100))
    rles = [rle for boxes in blocks for rle in codec.frPyObjects(outlines(boxes, rng), *size)]
    return Scene(truth, results, rles)


def tiled(images, seed):
    """COCO's own outlines. The results are its authors' demonstration file, about 7 for an image, and no model's."""
    truth, records = real.tiled("coco_val2014_segm", images, seed)
    rles = [record["segmentation"] | {"counts": record["segmentation"]["counts"].encode()} for record in records]
    return Scene(truth, real.columns(records, "score") | {"bbox": codec.toBbox(rles)}, rles)


def reading_seconds(stacks, setting):
    """The least time in which the device reads every pixel once, on all its threads."""
    words = [stack.reshape(-1)[: stack.size // 8 * 8].view(np.uint64) for stack in stacks]
    with ThreadPoolExecutor(1 if setting.on_gpu else thread_count()) as pool:

        def read():
            list(pool.map(lambda own: own.max(), words))
            setting.synchronize()

        return min(timeit.repeat(read, number=1, repeat=5))


def dense(shape, setting, size=(HEIGHT, WIDTH), dtype=np.bool_):
    """One [N, H, W] array per image, in batches. The peers copy and encode them inside their timing."""
    given = scene(shape, setting.seed, size)
    stacks = [
        setting.put(codec.decode(given.rles[rows]).transpose(2, 0, 1).astype(dtype, order="C"))
        for rows in given.images()
    ]
    dataset, params = gpucoco.Dataset.load(given.truth), gpucoco.Params(iou_type="segm", detection_area="box")
    batch, (_, with_masks) = given.detections(setting), given.peer_inputs()

    def ours():
        evaluator = gpucoco.StreamingEvaluator(dataset, params, device=setting.device)
        for number, rows in enumerate(given.images(BATCH_IMAGES)):
            evaluator.update(batch(rows, stacks[number * BATCH_IMAGES : (number + 1) * BATCH_IMAGES]))
        return evaluator.snapshot()

    def peer_results(peer):
        def encode(stack):
            pixels = setting.fetch(stack if dtype == np.bool_ else stack > 0.5).view(np.uint8)
            if peer == "vernier":  # it encodes them itself
                return list(pixels)
            module = importlib.import_module(peers.COCO_STYLE[peer][0].partition(".")[0])
            pixels = pixels.transpose(1, 2, 0)
            return module.mask.encode(pixels if peer == "hotcoco" else np.asfortranarray(pixels))

        with ThreadPoolExecutor(thread_count()) as pool:
            return with_masks(peer, [mask for masks in pool.map(encode, stacks) for mask in masks])

    return peers.both_ratios(
        ours,
        peers.contenders(setting, given.truth, peer_results, CAPS, "segm"),
        CAPS,
        notes=lambda seconds: {"over one read": f"{seconds['gpucoco'] / reading_seconds(stacks, setting):.2f}x"},
    )


def federate(truth, rng):
    ids = [category["id"] for category in truth["categories"]]
    for place, category in enumerate(truth["categories"]):
        category["frequency"] = "fcr"[3 * place // len(ids)]
    present = {(annotation["image_id"], annotation["category_id"]) for annotation in truth["annotations"]}
    for image in truth["images"]:
        drawn = dict.fromkeys(rng.choice(ids, 8).tolist())
        image["neg_category_ids"] = [id for id in drawn if (image["id"], id) not in present]
        image["not_exhaustive_category_ids"] = []
    for annotation in truth["annotations"]:
        annotation["iscrowd"] = 0


def encoded(size, setting, iou_type="segm", lvis=False, cold=False, source=scene):
    """Compressed RLEs on the host. With `cold`, we rasterise the ground truth in every run, as in a first epoch."""
    given = source(size, setting.seed)
    if lvis:
        federate(given.truth, np.random.default_rng(setting.seed))
    dataset, params = gpucoco.Dataset.load(given.truth), gpucoco.Params(iou_type=iou_type, detection_area="box")
    detections, (peer_results, _) = given.detections(setting)(slice(None), given.rles), given.peer_inputs()

    def ours():
        if cold:
            dataset._cache.clear()
        return gpucoco.evaluate(dataset, detections, params)

    caps = [300] if lvis else CAPS
    # hotcoco has no boundary IoU, and ultrafast-pycocotools takes minutes over it.
    only = ["vernier"] if iou_type == "boundary" else None
    jobs = peers.contenders(setting, given.truth, peer_results, caps, iou_type, lvis, only=only)
    return peers.both_ratios(ours, jobs, caps)


def files(shape, setting):
    """From both files on disk, with results as detectron2 writes them: a box and an RLE each."""
    given, results = scene(shape, setting.seed), setting.folder / "dt.json"
    records = zip(synthetic.as_records(given.results), given.rles, strict=True)
    results.write_text(
        json.dumps([record | {"segmentation": rle} for record, rle in records], default=bytes.decode), "utf-8"
    )
    truth = peers.write_truth(given.truth, setting)

    def job(peer):
        source = results.read_bytes() if peer == "vernier" else str(results)
        return peers.score(peer, peers.load_truth(peer, truth), source, CAPS, "segm")

    return Case(
        ours=lambda: gpucoco.evaluate(truth, results, gpucoco.Params(iou_type="segm"), device=setting.device).stats,
        peers={peer: functools.partial(job, peer) for peer in setting.peers},
    )


SMALL, COCO = Shape(100, 80, 7.3, 100), Shape(2_000, 80, 7.3, 100)
CASES = {
    "masks/dense": functools.partial(dense, Shape(32, 80, 7.3, 100)),
    "masks/dense-large-objects": functools.partial(dense, Shape(16, 80, 7.3, 100, typical_side=300)),
    "masks/dense-odd-size": functools.partial(dense, Shape(16, 80, 7.3, 100), size=(483, 641)),
    "masks/dense-float32": functools.partial(dense, Shape(8, 80, 7.3, 100), dtype=np.float32),
    "masks/rle-small": functools.partial(encoded, SMALL),
    "masks/rle": functools.partial(encoded, COCO),
    "masks/rle-first-epoch": functools.partial(encoded, COCO, cold=True),
    "masks/rle-crowded": functools.partial(encoded, Shape(300, 1, 100.0, 100, typical_side=40)),
    "masks/real-outlines": functools.partial(encoded, 5_000, source=tiled),
    "masks/files": functools.partial(files, COCO),
    "masks/lvis": functools.partial(encoded, Shape(1_000, 1_203, 12.0, 300), lvis=True),
    "masks/boundary": functools.partial(encoded, Shape(500, 80, 7.3, 100), iou_type="boundary"),
}

"""Boxes from arrays to the summary figures: in one call, batch by batch, and through partials."""

import dataclasses
import functools
import itertools
import statistics
import time
import timeit

import numpy as np

import gpucoco
from bench import peers
from bench.agreement import summary_figures
from bench.harness import Case
from bench.workloads import NAMES, TILED, image_rows, workload
from gpucoco import synthetic
from gpucoco.backend.cpu import thread_count


def on_device(columns, setting):
    return {name: setting.put(column) for name, column in columns.items()}


def one_call(work, setting, truth=None, params=None):
    """Peers get pycocotools' [N, 7] array ready made; on a GPU they copy it to the host first."""
    truth, params = truth or work.truth, params or work.params
    dataset, rows = gpucoco.Dataset.load(truth), setting.put(work.rows())
    detections = synthetic.as_detections(on_device(work.results, setting))

    caps = list(params.caps)
    jobs = peers.contenders(setting, truth, lambda peer: setting.fetch(rows), caps, lvis=dataset.protocol == "lvis")

    def notes(seconds):
        evaluator = gpucoco.StreamingEvaluator(dataset, params)
        evaluator.update(detections)
        evaluator.snapshot()
        found = {"held": f"{evaluator.memory_used_bytes / len(rows):.0f} B/detection"}
        if setting.on_gpu and jobs:
            copy = min(timeit.repeat(lambda: setting.fetch(rows), number=1, repeat=3))
            peer = min(seconds[name] for name in jobs)
            found["without the peer's copy"] = f"{(peer - copy) / seconds['gpucoco']:.1f}x"
        return found

    return peers.both_ratios(lambda: gpucoco.evaluate(dataset, detections, params), jobs, caps, notes=notes)


def evaluate(name, setting):
    return one_call(workload(name, setting.seed), setting)


def from_host(name, setting):
    """NumPy arrays evaluated on the device. Its time on the two devices shows from what size an upload pays."""
    work = workload(name, setting.seed)
    dataset, detections = gpucoco.Dataset.load(work.truth), synthetic.as_detections(work.results)
    return Case(lambda: gpucoco.evaluate(dataset, detections, work.params, device=setting.device).stats, peers={})


def federated(work, seed):
    """Each image lists eight absent categories, and one present category in ten as not exhaustively labelled."""
    rng = np.random.default_rng(seed)
    present = {image["id"]: set() for image in work.truth["images"]}
    for annotation in work.truth["annotations"]:
        present[annotation["image_id"]].add(annotation["category_id"])
    images = [
        image
        | {
            "neg_category_ids": sorted(set(rng.integers(1, work.shape.categories, 8).tolist()) - present[image["id"]]),
            "not_exhaustive_category_ids": [id for id in sorted(present[image["id"]]) if rng.random() < 0.1],
        }
        for image in work.truth["images"]
    ]
    return {
        "images": images,
        "categories": [
            c | {"frequency": "fcr"[3 * (c["id"] - 1) // work.shape.categories]} for c in work.truth["categories"]
        ],
        "annotations": [annotation | {"iscrowd": 0} for annotation in work.truth["annotations"]],
    }


def lvis(name, setting):
    work = workload(name, setting.seed)
    return one_call(work, setting, federated(work, setting.seed), gpucoco.Params(protocol="lvis"))


def in_batches(work, setting, size):
    """[B, N] batches as a detector emits them, with ids on the host. They are flat if the images' counts differ."""
    if len(work.results["score"]) != work.shape.images * work.shape.detections_per_image:
        columns = on_device(work.results, setting)
        slices = image_rows(work.results["image_id"], size)
        return [{name: column[rows] for name, column in columns.items()} for rows in slices]
    shape = work.shape.images, work.shape.detections_per_image
    columns = {name: column.reshape(*shape, *column.shape[1:]) for name, column in work.results.items()}
    ids, columns = columns.pop("image_id")[:, 0], on_device(columns, setting)
    return [
        {"image_id": ids[at : at + size].tolist(), **{name: column[at : at + size] for name, column in columns.items()}}
        for at in range(0, shape[0], size)
    ]


def streaming_peers(work, setting, size):
    """{peer: function from the numbers of some batches to its evaluator, fed with them}, for the peers that stream."""
    all_rows = setting.put(work.rows())
    batches = [all_rows[rows] for rows in image_rows(work.results["image_id"], size)]
    images = [work.truth["images"][at : at + size] for at in range(0, work.shape.images, size)]
    starts = np.searchsorted(work.objects["image_id"], [some[0]["id"] for some in images]).tolist()
    objects = [work.truth["annotations"][begin:end] for begin, end in itertools.pairwise([*starts, None])]
    feeders = {}
    if "hotcoco" in setting.peers:
        import hotcoco

        def feed_hotcoco(numbers):
            params = hotcoco.Params("bbox")
            params.max_dets = work.caps
            evaluator = hotcoco.StreamingEval(work.truth["categories"], params=params)
            for number in numbers:
                evaluator.update(images[number], objects[number], setting.fetch(batches[number]))
            return evaluator

        feeders["hotcoco"] = feed_hotcoco
    if "vernier" in setting.peers:
        from vernier.instance import BackgroundEvaluator

        truth = peers.load_truth("vernier", peers.write_truth(work.truth, setting))

        def feed_vernier(numbers):
            evaluator = BackgroundEvaluator(
                truth, parity_mode="strict", max_dets=work.caps, num_threads=thread_count(), worker_nice=0
            )
            for number in numbers:
                evaluator.submit(setting.fetch(batches[number]))
            return evaluator

        feeders["vernier"] = feed_vernier
    return feeders


def stream(name, size, setting, checks="immediate"):
    """At the standard caps, since vernier's background evaluator gives other figures with a cap above 100."""
    work = dataclasses.replace(workload(name, setting.seed), caps=[1, 10, 100])
    dataset, batches, update_seconds = gpucoco.Dataset.load(work.truth), in_batches(work, setting, size), []

    def ours():
        evaluator = gpucoco.StreamingEvaluator(dataset, work.params, checks=checks)
        update_seconds.clear()
        for batch in batches:
            start = time.perf_counter()
            evaluator.update(synthetic.as_detections(batch))
            update_seconds.append(time.perf_counter() - start)
        return evaluator.finalize().stats

    def notes(seconds):
        ours()
        quarter = -(-len(batches) // 4)
        first, last = (
            1e6 * statistics.mean(part) for part in (update_seconds[1:][:quarter], update_seconds[-quarter:])
        )
        median = 1e6 * statistics.median(update_seconds)
        return {"update": f"median {median:.0f} us; mean {first:.0f} us in the first quarter, {last:.0f} in the last"}

    feeders, everything = streaming_peers(work, setting, size), range(len(batches))
    jobs = {
        "hotcoco": lambda: peers.finish(feeders["hotcoco"](everything).finalize()),
        "vernier": lambda: feeders["vernier"](everything).finalize().stats,
    }
    return Case(ours, {peer: jobs[peer] for peer in feeders}, notes=notes)


def merge(name, setting):
    """From the bytes of 8 ranks to the figures."""
    work, ranks = workload(name, setting.seed), 8
    dataset, batches = gpucoco.Dataset.load(work.truth), in_batches(work, setting, 4)
    shards = [gpucoco.StreamingEvaluator(dataset, work.params).with_rank(rank) for rank in range(ranks)]
    for number, batch in enumerate(batches):
        shards[number % ranks].update(synthetic.as_detections(batch))
    partials = [shard.snapshot_to_partial() for shard in shards]
    detections = synthetic.as_detections(on_device(work.results, setting))

    def notes(seconds):
        batch_run = statistics.median(
            timeit.repeat(lambda: gpucoco.evaluate(dataset, detections, work.params), number=1)
        )
        writing = timeit.timeit(shards[0].snapshot_to_partial, number=1)
        return {"over one batch run": f"{seconds['gpucoco'] / batch_run:.2f}", "writing one": f"{writing * 1e3:.1f} ms"}

    jobs = {}
    if "hotcoco" in setting.peers:
        from hotcoco import StreamingEval

        feed = streaming_peers(work, setting, 4)["hotcoco"]
        states = [feed(range(rank, len(batches), ranks)).to_bytes() for rank in range(ranks)]
        jobs["hotcoco"] = lambda: peers.finish(StreamingEval.merge(map(StreamingEval.from_bytes, states)).finalize())

    def ours():
        return (
            gpucoco.StreamingEvaluator.from_partials(dataset, work.params, partials, device=setting.device)
            .snapshot()
            .stats
        )

    return Case(ours, jobs, summary_figures(work.caps), notes)


CASES = {
    **{f"evaluate/{name}": functools.partial(evaluate, name) for name in NAMES},
    **{f"from-host/{name}": functools.partial(from_host, name) for name in ("small", "coco", "rfdetr")},
    **{f"lvis/{name}": functools.partial(lvis, name) for name in ("small", "many-classes")},
    **{
        f"stream-{size}/{name}": functools.partial(stream, name, size)
        for name, sizes in (("small", (1, 16)), ("rfdetr", (1, 16, 256)), ("ten-times", (16,)))
        for size in sizes
    },
    **{f"stream-16/{name}": functools.partial(stream, name, 16) for name in TILED},
    "stream-16-deferred/rfdetr": functools.partial(stream, "rfdetr", 16, checks="deferred"),
    **{f"merge/{name}": functools.partial(merge, name) for name in ("small", "rfdetr")},
}

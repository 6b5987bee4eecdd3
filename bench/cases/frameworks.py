"""The drop-in classes, from what a training loop or a script hands them to the summary figures."""

import dataclasses
import functools
import itertools
import statistics
import time
import timeit

import numpy as np

from bench import peers
from bench.agreement import Agreement, summary_figures
from bench.cases.boxes import federated
from bench.harness import Case
from bench.workloads import workload
from gpucoco import compat, synthetic

BATCH = 16
MAP_KEYS = ("map", "map_50", "map_75", "map_small", "map_medium", "map_large")
MAP_KEYS += ("mar_1", "mar_10", "mar_{cap}", "mar_small", "mar_medium", "mar_large")


def tensor_batches(work, setting):
    """(image ids, preds, target) for each batch, as lists of dicts of float32 and int64 tensors with xyxy boxes."""
    import torch

    ids = [image["id"] for image in work.truth["images"]]

    def dicts(columns, **keys):
        boxes = columns["bbox"].astype(np.float32)
        runs = itertools.pairwise([0, *np.searchsorted(columns["image_id"], ids, "right")])
        columns = {key: columns[name] for key, name in keys.items()}
        columns["boxes"] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        return [{key: torch.tensor(c[a:b], device=setting.device) for key, c in columns.items()} for a, b in runs]

    preds = dicts(work.results, labels="category_id", scores="score")
    objects = work.objects | {"area": work.objects["area"].astype(np.float32)}
    target = dicts(objects, labels="category_id", area="area", iscrowd="iscrowd")
    return [tuple(side[at : at + BATCH] for side in (ids, preds, target)) for at in range(0, len(ids), BATCH)]


def host_rows(batches):
    """A peer's quickest way from the dicts to its [N, 7] array: one concatenation and one copy per field."""
    import torch

    preds = [entry for _, some, _ in batches for entry in some]
    boxes, scores, labels = (torch.cat([entry[key] for entry in preds]) for key in ("boxes", "scores", "labels"))
    boxes[:, 2:] -= boxes[:, :2]
    ids = np.repeat([id for some, _, _ in batches for id in some], [entry["boxes"].shape[0] for entry in preds])
    return np.column_stack([ids, *(column.cpu().numpy() for column in (boxes, scores, labels))])


def timed_updates(update, batches, seconds):
    seconds.clear()
    for batch in batches:
        start = time.perf_counter()
        update(*batch)
        seconds.append(time.perf_counter() - start)


def update_note(ours, seconds):
    ours()
    return {f"update of {BATCH} dicts": f"median {1e6 * statistics.median(seconds):.0f} us"}


def metric_job(kind, work, batches, seconds, **options):
    def run():
        metric = kind(max_detection_thresholds=work.caps, **options)
        metric.warn_on_many_detections = False
        timed_updates(lambda ids, preds, target: metric.update(preds, target), batches, seconds)
        result = metric.compute()
        return [float(result[key.format(cap=work.caps[-1])]) for key in MAP_KEYS]

    return run


def metric(name, setting):
    """The peers get the same detections, but their ground truth already loaded, and use the float64 grids."""
    from gpucoco.torch import MeanAveragePrecision

    work, seconds = workload(name, setting.seed), []
    batches = tensor_batches(work, setting)
    ours = metric_job(MeanAveragePrecision, work, batches, seconds)
    return Case(
        ours,
        peers.contenders(setting, work.truth, lambda peer: host_rows(batches), work.caps),
        agreement=dataclasses.replace(
            summary_figures(work.caps), absolute=2e-3, why="The metric has torchmetrics' float32 grids of thresholds."
        ),
        notes=lambda _: update_note(ours, seconds),
    )


def metric_against_torchmetrics(name, setting):
    from torchmetrics import detection

    from gpucoco.torch import MeanAveragePrecision

    work = workload(name, setting.seed)
    batches = tensor_batches(work, setting)
    theirs = metric_job(detection.MeanAveragePrecision, work, batches, [], backend="faster_coco_eval")
    ours = metric_job(MeanAveragePrecision, work, batches, [], backend="faster_coco_eval")
    return Case(ours, {"torchmetrics": theirs}, Agreement("torchmetrics' twelve figures"))


def coco_evaluator(name, setting):
    from gpucoco.torch import CocoEvaluator

    work, seconds = workload(name, setting.seed), []
    batches, evaluator = tensor_batches(work, setting), CocoEvaluator(work.truth, ["bbox"])
    evaluator.coco_eval["bbox"].params.maxDets = work.caps

    def ours():
        evaluator.cleanup()
        timed_updates(lambda ids, preds, _: evaluator.update(dict(zip(ids, preds, strict=True))), batches, seconds)
        evaluator.synchronize_between_processes()
        evaluator.accumulate()
        evaluator.summarize()
        return evaluator.coco_eval["bbox"].stats

    contenders = peers.contenders(setting, work.truth, lambda peer: host_rows(batches), work.caps)
    return Case(ours, contenders, summary_figures(work.caps), lambda _: update_note(ours, seconds))


def compat_case(name, setting, kind=compat.COCOeval):
    work = workload(name, setting.seed)
    truth, rows = compat.COCO(peers.write_truth(work.truth, setting)), work.rows()

    def run(truth):
        evaluation = kind(truth, truth.loadRes(rows), "bbox", device=setting.device)
        evaluation.params.maxDets = work.caps
        evaluation.evaluate()
        peers.finish(evaluation)
        return evaluation

    def notes(seconds):
        as_dicts = compat.COCO(work.truth)
        from_dicts = min(timeit.repeat(lambda: run(as_dicts), number=1, repeat=3))
        return {"with ground truth as dicts": f"{from_dicts * 1e3:.0f} ms"}

    def read_curves():
        curves = run(truth).eval
        return curves["precision"], curves["scores"]

    contenders = peers.contenders(setting, work.truth, lambda peer: rows, work.caps)
    curves = peers.curves_options(read_curves, contenders)
    return Case(lambda: run(truth).stats, contenders, summary_figures(work.caps), notes, **curves)


def compat_lvis(name, setting):
    """The lvis package's three classes, from a list of records."""
    work = workload(name, setting.seed)
    truth = federated(work, setting.seed)
    loaded = compat.LVIS(str(peers.write_truth(truth, setting)))
    records = synthetic.as_records(work.results)

    def ours():
        evaluation = compat.LVISEval(loaded, compat.LVISResults(loaded, records), "bbox")
        evaluation.run()
        return list(evaluation.get_results().values())

    given = synthetic.as_records(work.results)
    return Case(ours, peers.contenders(setting, truth, lambda peer: given, [300], lvis=True))


def compat_batches(name, setting):
    """torchvision's own evaluator class: results and `evalImgs` for each batch, merged and assigned at the end."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    work = workload(name, setting.seed)
    path, records = peers.write_truth(work.truth, setting), synthetic.as_records(work.results)
    ids, step = [image["id"] for image in work.truth["images"]], work.shape.detections_per_image

    def job(truth_class, evaluator_class):
        truth = truth_class(path)

        def run():
            evaluation, blocks = evaluator_class(truth, iouType="bbox"), []
            for at in range(0, len(ids), BATCH):
                evaluation.cocoDt = truth.loadRes([dict(r) for r in records[at * step : (at + BATCH) * step]])
                evaluation.params.imgIds = ids[at : at + BATCH]
                evaluation.evaluate()
                blocks.append(np.asarray(evaluation.evalImgs).reshape(-1, 4, len(evaluation.params.imgIds)))
            evaluation.evalImgs = list(np.concatenate(blocks, axis=2).flatten())
            evaluation.params.imgIds = evaluation._paramsEval.imgIds = ids
            return peers.finish(evaluation)

        return run

    return Case(
        job(compat.COCO, compat.COCOeval),
        {"pycocotools": job(COCO, COCOeval)},
        Agreement("pycocotools' twelve figures"),
    )


CASES = {
    f"{interface}/{name}": functools.partial(build, name)
    for interface, build, names in (
        ("metric", metric, ("small", "rfdetr")),
        ("metric-torchmetrics", metric_against_torchmetrics, ("small", "rfdetr")),
        ("coco-evaluator", coco_evaluator, ("small", "rfdetr")),
        ("compat", compat_case, ("small", "coco", "rfdetr")),
        ("compat-faster", functools.partial(compat_case, kind=compat.COCOeval_faster), ("small", "coco")),
        ("compat-lvis", compat_lvis, ("small", "coco")),
        ("compat-batches", compat_batches, ("small", "ties")),
    )
    for name in names
}

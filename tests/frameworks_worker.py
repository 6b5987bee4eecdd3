"""What each rank of test_coco_evaluator.py runs. It saves what it saw to the folder that it is given."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from gpucoco.torch import CocoEvaluator, MeanAveragePrecision
from tests.distributed_worker import join_group
from tests.scenes import image_ids, scene
from tests.torch_scenes import metric_inputs, predictions

TRUTH, RESULTS = scene(8, images=11)
IDS = image_ids(TRUTH)


def evaluator_result(indices, device):
    evaluator = CocoEvaluator(TRUTH, ["bbox"])
    for index in indices:
        evaluator.update(predictions(RESULTS, [IDS[index]], device))
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval["bbox"]


def metric_result(indices, device, ids):
    """It also computes before the last image, which must leave each rank's own state as it was."""
    preds, target = metric_inputs(8, images=11, device=device)
    metric = MeanAveragePrecision(class_metrics=True).to(device)
    for part in (slice(-1), slice(-1, None)):
        for turn, index in list(enumerate(indices))[part]:
            metric.update([preds[index]], [target[index] | ({} if ids is None else {"image_id": ids[turn]})])
        metric.update([], [])
        result = metric.compute()
    return result


def analysed(indices, device):
    """The tables and error counts of the metric, and of the evaluator before and after it has synchronized."""
    preds, target = metric_inputs(8, images=11, device=device)
    metric = MeanAveragePrecision(retain_iou=True, error_analysis=True).to(device)
    evaluator = CocoEvaluator(TRUTH, ["bbox"], retain_iou=True, error_analysis=True)
    for index in indices:
        metric.update([preds[index]], [target[index] | {"image_id": IDS[index]}])
        evaluator.update(predictions(RESULTS, [IDS[index]], device))
    all_cells = [metric.analyses(), evaluator.analyses()]
    evaluator.synchronize_between_processes()
    return [
        (
            cells.tables().per_image.to_pylist(),
            cells.per_class_metrics(min_score="best"),
            sorted(cells.tables(min_score="best").missed["image_id"].to_pylist()),
            cells.error_types().counts,
        )
        for cells in (*all_cells, evaluator.analyses())
    ]


def main(folder, backend):
    rank, world, device = join_group(backend)
    padded, uneven = list(DistributedSampler(IDS, seed=1)), range(rank, len(IDS), world)
    only_on_rank_0 = range(0 if rank else len(IDS))
    seen = {
        "analyses": analysed(padded, device),
        "evaluators": [evaluator_result(indices, device) for indices in (padded, only_on_rank_0)],
        "metrics": [
            metric_result(padded, device, ids=torch.tensor(padded, device=device)),
            metric_result(uneven, device, ids=None),
            metric_result(uneven, device, ids=range(len(uneven))),  # each rank counts from 0
            metric_result(only_on_rank_0, device, ids=only_on_rank_0),
        ],
    }
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

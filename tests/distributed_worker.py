"""What each rank of test_distributed.py runs. It saves what it saw to the folder that it is given."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import gpucoco.distributed
from gpucoco import Detections, EvalError, Params, StreamingEvaluator, Targets
from tests.scenes import as_dicts, image_ids, scene

TRUTH, RESULTS = scene(8, images=11)
IDS = image_ids(TRUTH)


def fed(dataset, ids, device, params=None):
    evaluator = StreamingEvaluator(dataset, params or Params(category_ids=[c["id"] for c in TRUTH["categories"]]))
    for start in range(0, len(ids), 2):
        detections, targets = (
            kind.from_dicts(
                as_dicts(records, ids[start : start + 2], lambda array: torch.from_numpy(array).to(device)),
                ids[start : start + 2],
                box_format="xywh",
            )
            for kind, records in ((Detections, RESULTS), (Targets, TRUTH["annotations"]))
        )
        evaluator.update(detections, None if dataset else targets)
    return evaluator


def failure(action):
    try:
        action()
    except EvalError as error:
        return type(error).__name__, str(error)


def join_group(backend):
    """This rank, the number of ranks, and its device."""
    dist.init_process_group(backend)
    rank, world = dist.get_rank(), dist.get_world_size()
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    return rank, world, device


def main(folder, backend):
    rank, world, device = join_group(backend)
    padded = [IDS[index] for index in DistributedSampler(IDS, seed=1)]
    last_is_empty = IDS if world == 1 else [] if rank == world - 1 else IDS[rank :: world - 1]

    def bad_update():
        with gpucoco.distributed.fail_together():
            fed(TRUTH, padded + [5000] * (rank == world - 1), device)

    def finalized_on_rank_0():
        evaluator = fed(TRUTH, padded, device)
        if rank == 0:
            evaluator.finalize()
        gpucoco.distributed.snapshot(evaluator)

    maps = gpucoco.SemanticEvaluator(len(IDS))
    for index in DistributedSampler(IDS, seed=1):
        maps.update(*torch.full((2, 1, 2, 3), index, device=device), image_ids=[index])

    seen = {
        "confusion": gpucoco.distributed.gather(maps).snapshot().confusion,
        "bad update": failure(bad_update),
        "finalized": failure(finalized_on_rank_0),
        "other params": failure(
            lambda: gpucoco.distributed.gather(fed(TRUTH, padded, device, Params(max_dets=[rank + 1])))
        ),
        "summaries": [
            gpucoco.distributed.snapshot(fed(dataset, ids, device))
            for dataset in (TRUTH, None)
            for ids in (padded, last_is_empty)
        ],
    }
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
